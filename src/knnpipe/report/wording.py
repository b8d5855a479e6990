"""Phrases for models, candidates and splits, shared by the terminal output, the figures and the report."""

from collections.abc import Sequence
from typing import NamedTuple

from knnpipe.datasets.dataset import ROW_ORDER
from knnpipe.errors import shorten_text
from knnpipe.model_selection.splitters import SPLITTERS
from knnpipe.models import BASELINES, NEIGHBOR_MODELS, SELECTED, get_model_info
from knnpipe.models.base import Candidate
from knnpipe.preprocessing.scalings import get_scaling
from knnpipe.report.summary import SplitSummary, Summary
from knnpipe.utils.formatting import format_number, format_percent

_MAX_LISTED_ITEMS = 15
_MAJORITY_CLASS_STRATEGY = "commonest class"  # The stored name of DummyClassifier's strategy "most_frequent".
_DUMMY_LABELS = {_MAJORITY_CLASS_STRATEGY: "most frequent class", "last season's value": "seasonal naive"}


def quote_name(name: str, max_length: int = 40) -> str:
    """Return ``name`` in quotes, shortened to ``max_length`` characters."""
    return repr(shorten_text(name, max_length))


def format_list(items: Sequence[object]) -> str:
    """Return "a, b and c", or the count and range of a long sequence."""
    texts = list(map(str, items))
    if len(texts) > _MAX_LISTED_ITEMS:
        return f"{len(texts)} values from {texts[0]} to {texts[-1]}"
    return texts[0] if len(texts) == 1 else f"{', '.join(texts[:-1])} and {texts[-1]}"


def capitalize_sentence(text: str) -> str:
    """Return ``text`` with a capital first letter, unless it starts with "k-NN"."""
    return text if text.startswith("k-NN") else text[0].upper() + text[1:]


def format_hyperparameters(candidate: Candidate) -> str:
    """Return the hyperparameters of a k-NN candidate as a phrase."""
    info = NEIGHBOR_MODELS[candidate.model]
    if info.distance:
        return f"K = {candidate.k}, {info.distance} and {info.weights} weights"
    scaling = get_scaling(str(candidate.scaling)).label or candidate.scaling
    weights = "inverse-distance" if candidate.weights == "distance" else str(candidate.weights).replace("_", "-")
    return f"K = {candidate.k}, {candidate.metric} distance, {weights} weights and {scaling} scaling"


def format_model_name(summary: Summary, model: str) -> str:
    """Return the name of ``model`` for use in a sentence."""
    if model == "dummy":
        # Under a threshold criterion, the one class that it predicts need not be the majority class.
        is_constant = summary.threshold.criterion and summary.fit.dummy_rule == _MAJORITY_CLASS_STRATEGY
        strategy = str(summary.fit.dummy_rule)
        return f"the dummy ({'constant class' if is_constant else _DUMMY_LABELS.get(strategy, strategy)})"
    if model == SELECTED:
        return "the model selected in each outer fold"
    if model in BASELINES and (names := BASELINES[model].task_labels):
        return names[bool(summary.target.classes)]
    is_only_neighbor_model = summary.test.scores.keys() & NEIGHBOR_MODELS == {model}
    return "k-NN" if is_only_neighbor_model else get_model_info(model).label


def format_model_label(summary: Summary, model: str) -> str:
    """Return the name of ``model`` for use in a table."""
    return get_model_info(model).label if model == SELECTED else format_model_name(summary, model).removeprefix("the ")


def format_selected_model(summary: Summary) -> str:
    """Return the name of the selected model, with its hyperparameters if it is a k-NN."""
    selected = summary.selection.selected
    name = format_model_name(summary, selected.model)
    return f"{name} with {format_hyperparameters(selected)}" if selected.k else name


def format_test_size(summary: Summary) -> str:
    """Return the number of test predictions, with its noun."""
    return f"{summary.row_counts.test_predictions:,} test {'forecasts' if summary.forecast.is_multi_step else 'rows'}"


def format_threshold(summary: Summary, threshold: float) -> str:
    """Return the decision threshold, followed by a clause on how it was selected.

    The setting ``miss_cost`` is the cost of a false negative, as a multiple of the cost of a false positive.
    """
    origin = ", tuned on validation rows" if summary.selection.class_weight_power else ""
    if sensitivity := summary.threshold.criterion.get("min_sensitivity"):
        origin = f", tuned on validation rows for an expected sensitivity of at least {format_percent(sensitivity)}"
    elif cost_ratio := summary.threshold.criterion.get("miss_cost"):
        ratio = format_number(cost_ratio)
        origin = f", which minimizes the validation cost if a false negative costs as much as {ratio} false positives"
    return format_number(threshold, 3) + origin


class SplitDescription(NamedTuple):
    """The phrases that describe a split."""

    assignment: str  # How rows are assigned, such as "in order of date".
    test_rows: str = "{rows}"  # A template that qualifies the test rows.
    resampling_unit: str = "groups"  # What the bootstrap treats as independent.
    justification: str = ""  # For an inferred split: the evidence, and the setting that overrides it.


# An implicit group is one that no column defines. The keys are values of `group_type` in summary.json: "copies" are
# exact duplicates, "twins" are near-duplicates, and "sites" are rows with equal coordinates. Each value has the group's
# members, the evidence for grouping them, and the template of the test rows.
_IMPLICIT_GROUPS = {
    "copies": ("duplicate rows", "There are more duplicate rows than expected by chance, so duplicates", "{rows}"),
    "twins": ("near-duplicate rows", "Rows have near-duplicates, as replicates do, so near-duplicates", "{rows}"),
    "sites": ("rows with equal coordinates", "Coordinates repeat, so the rows of each site", "{rows} at new sites"),
}


def describe_split(split: SplitSummary, is_classification: bool) -> SplitDescription:
    """Return the phrases for ``split``, which `knnpipe check`, the conclusion and the methods section share."""
    random = "at random, stratified by class" if is_classification else "at random"
    if time := split.time_column:
        order = "the row order" if time == ROW_ORDER else quote_name(time)
        return SplitDescription(
            "in row order" if time == ROW_ORDER else f"in order of {time}",
            "the latest {rows}",
            "time blocks",
            f"The target is autocorrelated along {order}, so the split is chronological. To"
            " evaluate interpolation between known times, set time: none.",
        )
    if group := split.group_column:
        return SplitDescription(
            f"{random}, grouped by {group}",
            "{rows} with new values of {group}",
            justification=f"{quote_name(group)} was inferred to be a group identifier, so the split is grouped. To"
            " evaluate on new rows of known groups, set group: none.",
        )
    if split.spatial_blocks:
        assignment = f"{random}, grouped by spatial blocks of {split.spatial_blocks}"
        return SplitDescription(assignment, "{rows} in new spatial blocks")
    if split.has_implicit_groups:
        members, evidence, test_rows = _IMPLICIT_GROUPS[split.group_type]
        justification = f"{evidence} were grouped in the split. If they are independent samples, set group: none."
        return SplitDescription(f"{random}, keeping {members} together", test_rows, justification=justification)
    return SplitDescription("predefined" if split.has_predefined_test else random, resampling_unit="rows")


def describe_validation(split: SplitSummary) -> str:
    """Return a phrase for the validation scheme, such as "5-fold cross-validation"."""
    has_groups = split.time_column or split.group_column or split.has_implicit_groups
    text = SPLITTERS[split.splitter_name].description.format(
        n_folds=split.n_folds, unit="one-group" if has_groups else "one"
    )
    if split.has_predefined_folds:
        text += " on predefined folds"
    if split.n_repeats > 1:
        text += f", repeated {split.n_repeats} times"
    return f"{text}, from {split.external_splitter}" if split.external_splitter else text
