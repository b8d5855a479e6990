"""The conclusion of an experiment, the comparison of its models, and their plain-text form for the terminal."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knnpipe.datasets.coordinates import SPATIAL_GROUPS
from knnpipe.datasets.dataset import ROW_ORDER
from knnpipe.errors import format_count
from knnpipe.models import KNN
from knnpipe.notices import Notice
from knnpipe.report.summary import Difference, Number, Summary
from knnpipe.report.wording import (
    describe_split,
    format_hyperparameters,
    format_list,
    format_model_label,
    format_model_name,
    format_selected_model,
    format_threshold,
    quote_name,
)
from knnpipe.scoring.scores import PER_CLASS_SCORES, Score
from knnpipe.utils.formatting import format_score

_NEGLIGIBLE_FRACTION = 1e-3  # Of the loss. A smaller difference is ignored, even if it is significant.
# The results of `compare_scores`. They are stored in comparison.csv, and displayed by `CONCLUSION_LABELS`.
BETTER = "better"
WORSE = "worse"
EQUIVALENT = "the same"
NOT_SIGNIFICANT = "cannot be told apart"
INSUFFICIENT_DATA = "too little test data"
CONCLUSION_LABELS = {
    BETTER: "significantly better",
    WORSE: "significantly worse",
    EQUIVALENT: "negligible",
    NOT_SIGNIFICANT: "not significant",
    INSUFFICIENT_DATA: "insufficient test data",
}


class ComparisonRow(NamedTuple):
    """The test score of a model or an experiment, and how it compares with a reference."""

    name: str
    value: Number
    low: Number
    high: Number
    is_reference: bool
    conclusion: str  # As displayed. Empty for the reference.
    difference: Difference  # This score minus the reference's.


def compare_scores(paired_difference: Difference, reference_value: Number, score: Score) -> str:
    """Return the conclusion, such as `BETTER`, that a difference in ``score`` from ``reference_value`` supports."""
    difference, low, high = paired_difference
    if difference is None or low is None or high is None or reference_value is None:
        return INSUFFICIENT_DATA
    loss = abs(score.optimum - reference_value)
    tolerance = _NEGLIGIBLE_FRACTION * loss if math.isfinite(loss) else 0
    if low <= 0 <= high and max(-low, high) > tolerance:
        return NOT_SIGNIFICANT
    if abs(difference) <= tolerance:
        return EQUIVALENT
    return BETTER if difference * score.sign > 0 else WORSE


def compare_models(summary: Summary) -> list[ComparisonRow]:
    """Return one row per model. The first is the reported model, which is the reference of the others."""
    score = summary.score
    rows = []
    for model in dict.fromkeys([summary.reported_model, *summary.test.scores]):
        is_reference = model == summary.reported_model
        margin, margin_low, margin_high = summary.test.reported_differences.get(model, [None] * 3)
        # Negation swaps the interval's ends. Subtracting from 0 avoids a negative zero.
        difference = [None if term is None else 0.0 - term for term in (margin, margin_high, margin_low)]
        value, reference_value = summary.all_scores[model][score], summary.reported_scores[score]
        if value is not None and reference_value is not None and math.isclose(value, reference_value, rel_tol=1e-12):
            difference[0] = difference[0] and 0.0  # Only rounding error remains.
        is_compared = not is_reference and (value is not None or reference_value is None)
        conclusion = compare_scores(difference, reference_value, summary.get_score()) if is_compared else ""
        label = CONCLUSION_LABELS.get(conclusion, "")
        if conclusion == WORSE and model in summary.fit.truncated_models:
            label += " (fit truncated)"
        name = format_model_label(summary, model)
        low, high = summary.all_intervals[model][score]
        rows.append(ComparisonRow(name, value, low, high, is_reference, label, difference))
    return rows


def build_conclusion(summary: Summary, critical_warnings: Iterable[Notice]) -> list[str]:
    """Return the paragraphs that open the report: the selection, the test score and its caveats, then the details."""
    split = describe_split(summary.split, bool(summary.target.classes))
    paragraphs = [
        _describe_selection(summary),
        _describe_test_score(summary, split.test_rows),
        *map(str, critical_warnings),
        *_describe_unseen_groups(summary),
    ]
    if summary.split.is_inferred:
        paragraphs.append(split.justification)
    if not summary.has_intervals:
        paragraphs.append(
            f"The test set has too few {split.resampling_unit} ({summary.test.n_blocks}) for a confidence interval."
        )
    if summary.threshold.value is not None:
        paragraphs.append(_describe_threshold(summary, summary.threshold.value))
    elif summary.selection.class_weight_power:
        paragraphs.append(_describe_class_weights(summary))
    if summary.nested:  # The validation scores belong to the saved model, which the nested score does not describe.
        return [*paragraphs, f"{_describe_saved_model(summary)} {_describe_validation_scores(summary)}"]
    return [*paragraphs, f"{_describe_validation_scores(summary)} {_describe_saved_model(summary)}"]


def _describe_selection(summary: Summary) -> str:
    target = quote_name(summary.target.name, 60)
    if not summary.nested:
        return f"The selected model for {target} is {format_selected_model(summary)}."
    candidates = summary.nested.fold_candidates
    counts = Counter(candidate.model for candidate in candidates)
    models = format_list([f"{format_model_name(summary, model)} in {count}" for model, count in counts.most_common()])
    text = f"Nested cross-validation for {target} selected {models} of {len(candidates)} outer folds"
    k_values = sorted({candidate.k for candidate in candidates if candidate.k})
    if len(k_values) > 1:
        return f"{text}, with K from {k_values[0]} to {k_values[-1]}."
    return f"{text}, with K = {k_values[0]}." if k_values else f"{text}."


def _describe_validation_scores(summary: Summary) -> str:
    """Return the selected model's validation score and, if it is another model, that of the best plain k-NN."""
    selection = summary.selection

    def format_statistics(model: str) -> str:
        statistics = selection.validation_scores[model]
        return " ± ".join(map(format_score, [statistics.mean, *([] if statistics.std is None else [statistics.std])]))

    text = f"The validation {summary.get_score().label}"
    if selection.validation_scores[selection.selected_model].std is not None:
        text += " (mean ± s.d. over folds)"
    role = "saved" if summary.nested else "selected"
    text += f" is {format_statistics(selection.selected_model)} for the {role} model"
    if selection.selected_model == KNN:
        return f"{text}."
    # The one-standard-error rule need not select the candidate with the best mean.
    name = f"{'' if summary.grid.selection_rule == 'one_se' else 'the best '}{format_model_name(summary, KNN)}"
    return f"{text}, and {format_statistics(KNN)} for {name} ({format_hyperparameters(selection.best_knn)})."


def _format_reported_score(summary: Summary, score: str) -> str:
    value = format_score(summary.reported_scores[score])
    low, high = summary.all_intervals[summary.reported_model][score]
    return value if low is None else f"{value} (95% CI {format_score(low)} to {format_score(high)})"


def _describe_test_score(summary: Summary, rows_template: str) -> str:
    counts = summary.row_counts
    group = summary.split.group_column
    rows = f"{counts.test:,} rows" if summary.nested else f"{counts.test:,} held-out test rows"
    rows = rows_template.format(rows=rows, group=quote_name(group or ""))
    groupings = (entry.grouping for entry in summary.selection.unseen_group_scores)
    if columns := [quote_name(name) for name in groupings if name not in (SPATIAL_GROUPS, ROW_ORDER)]:
        rows += f" {'and' if group else 'with'} known values of {format_list(columns)}"
    if summary.forecast.is_multi_step:
        rows += f", forecast 1 to {summary.forecast.n_steps} steps ahead ({counts.test_predictions:,} forecasts)"

    value = _format_reported_score(summary, summary.score)
    label = summary.get_score().label
    if summary.target.positive_class and summary.score in PER_CLASS_SCORES and summary.score != "specificity":
        label += f" for {quote_name(summary.target.positive_class)}"
    if summary.nested:
        return (
            f"On {rows}, the nested cross-validation {label} is {value}. It evaluates the selection procedure, not"
            " one set of hyperparameters."
        )
    return f"On {rows}, its {label} is {value}."


def _describe_unseen_groups(summary: Summary) -> Iterator[str]:
    score = summary.get_score()
    # Under a threshold criterion, the score is only meaningful together with the sensitivity.
    label = f"{score.label} (at the same decision threshold)" if summary.threshold.criterion else score.label
    seen_score = summary.selection.validation_scores[summary.selection.selected_model].mean
    owner = "saved model's " if summary.nested else ""
    for entry in summary.selection.unseen_group_scores:
        if entry.grouping == SPATIAL_GROUPS:
            opening, use, setting = "With spatial blocks as folds", "new regions", "spatial_blocks"
        elif entry.grouping == ROW_ORDER:
            opening = "The target is autocorrelated in row order. With blocks of consecutive rows as folds"
            use, setting = "later rows or new groups", "time or group"
        else:
            opening = f"On new values of {quote_name(entry.grouping)}"
            use, setting = "new values", f"group: {entry.grouping}"
        sentence = (
            f"{opening}, the {owner}validation {label} is {format_score(entry.score)}, compared with"
            f" {format_score(seen_score)} with the original folds."
        )
        if entry.score is None or seen_score is None or score.sign * (entry.score - seen_score) < 0:
            sentence += f" If the model will be applied to {use}, set {setting}."
        yield sentence


def _describe_threshold(summary: Summary, threshold: float) -> str:
    sensitivity = _format_reported_score(summary, "sensitivity")
    specificity = _format_reported_score(summary, "specificity")
    positive = quote_name(str(summary.target.positive_class))
    if summary.nested:
        return (
            f"With each outer fold's decision threshold, sensitivity for {positive} is {sensitivity} and specificity"
            f" is {specificity}. The saved model's threshold is {format_threshold(summary, threshold)}."
        )
    return (
        f"The decision threshold on the probability of {positive} is {format_threshold(summary, threshold)}. Test"
        f" sensitivity is {sensitivity} and specificity is {specificity}."
    )


def _describe_class_weights(summary: Summary) -> str:
    weighted, unweighted = (
        f"{format_score(scores['balanced_accuracy'])} and accuracy is {format_score(scores['accuracy'])}"
        for scores in (summary.reported_scores, summary.test.unweighted_scores)
    )
    return (
        f"With the tuned class weights, test balanced accuracy is {weighted}. Without them, balanced accuracy is"
        f" {unweighted}."
    )


def _describe_saved_model(summary: Summary) -> str:
    counts = summary.row_counts
    if summary.nested:
        return (
            f"The saved model is {format_selected_model(summary)}, selected and fitted on all {counts.fitted:,} rows."
        )
    if counts.fitted == counts.non_test:
        return f"The saved model is the tested model, fitted on the {counts.non_test:,} non-test rows."
    return f"The saved model was refitted on all {counts.fitted:,} rows."


def format_conclusion(summary: Summary) -> list[str]:
    """Return the conclusion, the model comparison and the notices as lines of plain text."""
    return [
        *summary.messages.conclusion,
        *_format_model_comparison(summary),
        *(f"Warning: {message}" for message in summary.messages.warnings),
        *(f"Note: {message}" for message in summary.messages.notes),
    ]


def _format_model_comparison(summary: Summary) -> list[str]:
    """Return the comparison as aligned columns between blank lines, or no lines if there is only one model."""
    rows = compare_models(summary)
    if len(rows) < 2:
        return []
    table = [["model", summary.get_score().label, "95% CI", "difference from the selected model"]]
    for row in rows:
        interval = "" if row.low is None else f"{format_score(row.low)} to {format_score(row.high)}"
        comparison = row.conclusion
        if comparison and (difference := row.difference[0]) is not None:
            comparison = f"{'+' if difference > 0 else ''}{format_score(difference)}, {comparison}"
        table.append([row.name, format_score(row.value), interval, comparison])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["", *("  " + "   ".join(map(str.ljust, texts, widths, strict=True)).rstrip() for texts in table), ""]


def format_terminal_summary(summary: Summary, report_path: str) -> str:
    """Return the text that a single run prints when it ends."""
    target, features = summary.target, summary.features
    type_counts = Counter(column.type_name for column in features.columns if column.name not in features.coordinates)
    columns = [f"{count:,} {type_name}" for type_name, count in type_counts.items()]
    if features.coordinates:
        columns.append("1 coordinate pair")
    task = f"Classification into {len(target.classes):,} classes" if target.classes else "Regression"
    if target.positive_class:
        task += f" ({quote_name(target.positive_class)} is positive)"
    opening = f"{task}, from {summary.row_counts.usable:,} rows. Columns: {', '.join(columns)}."
    return "\n".join([opening, *format_conclusion(summary), f"Report: {report_path}"])


def format_experiment_line(experiment: str, summary: Summary, comparison: str) -> str:
    """Return the line that a study prints for one experiment. ``comparison`` relates it to the best, or is empty."""
    score = f"{summary.get_score().label} {format_score(summary.reported_scores[summary.score])}"
    clauses = [f"{experiment}: {format_model_name(summary, summary.reported_model)}, test {score}", comparison]
    if summary.messages.warning_count:
        clauses.append(f"see its {format_count(summary.messages.warning_count, 'warning')}")
    return "; ".join(filter(None, clauses)) + "."
