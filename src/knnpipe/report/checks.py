"""Checks on the results of an experiment. Each yields the warnings and notes that apply."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from knnpipe.inspection.results import InspectedResults
from knnpipe.models import KNN, NEIGHBOR_MODELS
from knnpipe.notices import Notice
from knnpipe.report.summary import Summary
from knnpipe.report.wording import format_model_name

_MIN_TEST_ROWS = 100
_MAX_LISTED_ROWS = 5
_MIN_ROWS_PER_OUTLIER = 20  # More frequent large errors are a heavy tail, not data-entry errors.
_MIN_OUTLIER_RATIO = 25  # An outlier's squared error, relative to the mean of the other rows.
_TOLERANCE = 1e-12
_COVERAGE_LEVEL = 0.9
_MIN_COVERAGE = 0.75  # Sampling error does not explain a lower coverage at _COVERAGE_LEVEL.
# Accuracy is misleading if it exceeds balanced accuracy by this margin, and the majority class alone earns this
# fraction of it.
_MAX_ACCURACY_MARGIN = 0.1
_MAX_MAJORITY_CONTRIBUTION = 0.75
_LARGE_MAJORITY = 0.8  # Above this fraction of the rows, that is noted even if accuracy is not the selection score.


def check_results(summary: Summary, results: InspectedResults) -> list[Notice]:
    """Return the warnings and notes on the results, in the order in which the report lists those of one severity."""
    notices = list(_check_grid_edge(summary, results))
    if summary.target.classes:
        notices += [*_check_classes(summary), *_check_sensitivity(summary, results)]
    else:
        notices += [*_check_coverage(summary), *_check_residuals(results)]
    notices += [*_check_trend(results), *_check_feature_outliers(results), *_check_sample_sizes(summary)]
    if summary.target.classes:
        notices += _check_imbalance(summary)
    return [*notices, *_check_outer_folds(summary)]


def _check_outer_folds(summary: Summary) -> Iterator[Notice]:
    """Warn if the nested score describes other models than the saved one."""
    saved = summary.selection.selected_model
    if summary.nested and all(candidate.model != saved for candidate in summary.nested.fold_candidates):
        value = summary.test.scores[saved][summary.score]
        yield Notice("saved_model_not_in_outer_folds", model=format_model_name(summary, saved), value=value)


def _check_grid_edge(summary: Summary, results: InspectedResults) -> Iterator[Notice]:
    """Warn if the selected K is at an edge of the grid, and no other K is within one standard error of it."""
    selected = summary.selection.selected
    if selected.k is None:
        return
    k_values = summary.grid.k_values[selected.model]
    near_best = [results.cv_results.candidates[i] for i in np.flatnonzero(results.selection.is_within_one_se)]
    if len(k_values) < 2 or {other.k for other in near_best if other.model == selected.model} != {selected.k}:
        return
    can_increase = selected.k == k_values[-1] < results.plan.metadata.min_training_rows
    can_decrease = selected.k == k_values[0] > 1
    if selected.model != KNN:
        # Its weights decay with distance, so its default grid suffices, and too large a K does little harm.
        can_increase &= (
            bool(results.plan.config.grid.k_values) and selected.k < NEIGHBOR_MODELS[selected.model].default_k[-1]
        )
        can_decrease = False
    if can_increase or can_decrease:
        yield Notice("k_at_grid_edge", k=selected.k, direction="larger" if can_increase else "smaller")


def _check_coverage(summary: Summary) -> Iterator[Notice]:
    for coverage in summary.test.coverage[summary.selection.selected_model]:
        if summary.split.time_column and coverage.nominal == _COVERAGE_LEVEL and coverage.empirical < _MIN_COVERAGE:
            is_forecast = summary.forecast.is_enabled
            yield Notice("low_coverage", level=coverage.nominal, coverage=coverage.empirical, is_forecast=is_forecast)


def _check_residuals(results: InspectedResults) -> Iterator[Notice]:
    """Warn if a few test rows account for at least half of the squared error."""
    actual = results.test_target
    predicted = results.test.predictions[results.test.reported_model].predicted[0]
    losses = (actual - predicted) ** 2
    order = np.argsort(-losses, kind="stable")
    outlier_count = int(np.searchsorted(losses[order].cumsum(), losses.sum() / 2)) + 1
    if outlier_count > min(_MAX_LISTED_ROWS, len(losses) // _MIN_ROWS_PER_OUTLIER):
        return
    outliers, others = np.split(order, [outlier_count])
    is_perfect = losses.sum() < _TOLERANCE * actual.var()
    if is_perfect or losses[outliers].min() <= _MIN_OUTLIER_RATIO * losses[others].mean():
        return
    row_numbers = results.dataset.row_numbers[results.test_rows]
    yield Notice(
        "residual_outliers",
        residuals=[(int(row_numbers[i]), float(actual[i]), float(predicted[i])) for i in outliers],
        fraction=losses[outliers].sum() / losses.sum(),
        other_rmse=losses[others].mean() ** 0.5,
    )


def _check_classes(summary: Summary) -> Iterator[Notice]:
    """Warn of classes that are never predicted, or are absent from the training rows or the test rows."""
    target = summary.target
    model = summary.selection.selected_model
    training_counts = dict(zip(target.classes, target.class_counts, strict=True))
    rows = [row for row in summary.test.per_class if row["model"] == model and row["class"] not in target.rare_classes]
    tested = [row for row in rows if row["rows"]]
    never_predicted = [row["class"] for row in tested if training_counts[row["class"]] and not row["predicted"]]
    if never_predicted and model != "dummy":
        yield Notice(
            "class_never_predicted",
            classes=never_predicted,
            model=format_model_name(summary, model),
            is_weighted=bool(summary.selection.class_weight_power or summary.threshold.criterion),
        )
    if unseen := [row["class"] for row in tested if not training_counts[row["class"]]]:
        yield Notice("class_not_in_training", classes=unseen)
    if untested := [row["class"] for row in rows if not row["rows"]]:
        yield Notice("class_not_in_test", classes=untested)


def _check_sensitivity(summary: Summary, results: InspectedResults) -> Iterator[Notice]:
    min_sensitivity = summary.threshold.criterion.get("min_sensitivity")
    if min_sensitivity is None:
        return
    selected_index = results.selection.best[summary.selection.selected_model]
    sensitivity = results.cv_results.mean[selected_index, results.plan.scoring.names.index("sensitivity")]
    positive_count = int((results.dataset.target[results.splits.assignment[0] >= 0] == results.plan.positive).sum())
    if positive_count / (positive_count + 1) < min_sensitivity - _TOLERANCE:
        yield Notice("too_few_positives", min_sensitivity=min_sensitivity, row_count=positive_count)
    if results.cv_results.sensitivity_deficits[selected_index]:
        yield Notice("sensitivity_not_reached", min_sensitivity=min_sensitivity, sensitivity=sensitivity)
    # The models' specificities are comparable only together with their sensitivities.
    sensitivities = [
        (format_model_name(summary, model), scores["sensitivity"])
        for model, scores in summary.test.scores.items()
        if model != "dummy"
    ]
    if len(sensitivities) > 1:
        yield Notice("sensitivity_by_model", sensitivities=sensitivities)


def _check_imbalance(summary: Summary) -> Iterator[Notice]:
    """Report an accuracy that is mostly due to the majority class of the training rows."""
    scores = summary.test.scores[summary.selection.selected_model]
    accuracy = scores["accuracy"] or 0
    test_counts = [row["rows"] for row in summary.test.per_class[: len(summary.target.classes)]]
    majority_fraction = test_counts[np.argmax(summary.target.class_counts)] / sum(test_counts)
    is_imbalanced = accuracy - (scores["balanced_accuracy"] or 1) > _MAX_ACCURACY_MARGIN
    is_misleading = is_imbalanced and majority_fraction > _MAX_MAJORITY_CONTRIBUTION * accuracy
    selects_by_accuracy = summary.score in ("error", "accuracy")
    if is_misleading and (selects_by_accuracy or majority_fraction > _LARGE_MAJORITY):
        yield Notice(
            "misleading_accuracy" if selects_by_accuracy else "class_imbalance",
            majority_fraction=majority_fraction,
            accuracy=accuracy,
            sensitivity=scores["sensitivity"],
            specificity=scores["specificity"],
        )


def _check_trend(results: InspectedResults) -> Iterator[Notice]:
    model = results.model
    schema = model.schema
    preprocessor = model.preprocessors.get(str(model.estimators[model.selected].preprocessor_name))
    if not schema.trend_features or preprocessor is None:
        return
    if schema.feature_names.index(schema.trend_features[0]) not in preprocessor.encoder.source_indices_:
        yield Notice("trend_excluded", columns=schema.trend_features)


def _check_feature_outliers(results: InspectedResults) -> Iterator[Notice]:
    """Report the rows that have both a high outlier score and a value that is separated from its column's other values.

    The score alone also flags the tail of a normal or skewed distribution, which is no evidence of an error.
    """
    dataset = results.first_step[0]

    @cache
    def find_separated_rows(name: str) -> np.ndarray:
        indices = [index for index, column in enumerate(dataset.schema.source_columns) if column.name == name]
        return np.any([find_separated_values(dataset.values[:, index]) for index in indices], axis=0)

    outliers = [
        (int(dataset.row_numbers[row]), name)
        for row, name in results.outliers.flagged
        if find_separated_rows(name)[row]
    ]
    if listed := outliers[:_MAX_LISTED_ROWS]:
        yield Notice("feature_outliers", outliers=listed, other_count=len(outliers) - len(listed))


def find_separated_values(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values beyond an empty interval that is wider than the spread of the values before it.

    This is Dixon's ratio with a threshold of 0.5, extended to several outliers in each tail. NaN is ignored.
    """
    is_separated = np.zeros(len(values), bool)
    for signed in (values.astype(float), -values.astype(float)):
        ordered = np.sort(signed[~np.isnan(signed)])
        tail_size = max(len(ordered) // _MIN_ROWS_PER_OUTLIER, 1)
        central, tail = ordered[tail_size:-tail_size], ordered[-tail_size - 1 :]
        if len(central) and central[0] < central[-1]:
            lower_edges = tail[:-1][np.diff(tail) > tail[:-1] - central[0]]
            is_separated |= signed > lower_edges.min(initial=np.inf)
    return is_separated


def _check_sample_sizes(summary: Summary) -> Iterator[Notice]:
    split = summary.split
    if summary.row_counts.test < _MIN_TEST_ROWS and not (split.n_outer_folds or split.has_predefined_test):
        yield Notice("small_test_set", row_count=summary.row_counts.test)
    if summary.target.rare_classes:
        yield Notice("rare_classes", classes=summary.target.rare_classes)
