"""Explanations formatted for a page: a row next to its nearest neighbors, and the terms of its prediction."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.datasets.matrix import decode_rows
from knnpipe.errors import DataError
from knnpipe.inference.explanations import Explanation, explain_matrix
from knnpipe.inference.fitted import FittedModels
from knnpipe.inspection.partial_dependence import compute_feature_weights
from knnpipe.model_selection.results import ExperimentResults
from knnpipe.models import NEIGHBOR_MODELS, get_model_info
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.report.prediction_breakdown import BreakdownBuilder, PredictionBreakdown, TableRow
from knnpipe.utils.formatting import format_number

_MAX_NEIGHBORS = 5
_MAX_FEATURES = 20
_MAX_PAGE_ROWS = 500
_HIGHLIGHT_THRESHOLD = 0.5  # In standard deviations of the feature.
_SAMPLE_SIZE = 500  # Training rows, from which features are ranked and their standard deviations estimated.
_MAX_YEAR = 10_000  # A smaller number may be a year, so it gets no thousands separator.
_DATE_COMPONENT = re.compile(r" \((days|\w+ (sin|cos))\)")


@dataclass(frozen=True)
class RowExplanation:
    """The explanation of one row, as text."""

    title: str
    neighbors: list[int]  # Row numbers in the training file.
    feature_rows: list[TableRow]  # The display columns, and then the features.
    breakdown: PredictionBreakdown
    footnote: str
    is_out_of_distribution: bool


def format_explanations(explanations: Iterable[Explanation]) -> list[RowExplanation]:
    """Return the formatted explanation of each row in the batches ``explanations``, ordered by row number."""
    by_row: dict[int, RowExplanation] = {}
    for explanation in explanations:
        if len(by_row) + len(explanation.rows) > _MAX_PAGE_ROWS:
            raise DataError(f"An HTML page holds at most {_MAX_PAGE_ROWS} rows. Pass fewer rows, or write a .csv file.")
        by_row |= dict(zip(explanation.rows.tolist(), _format_batch(explanation), strict=True))
    return [by_row[row] for row in sorted(by_row)]


def explain_example_rows(results: ExperimentResults) -> list[RowExplanation]:
    """Return explanations of the test row with the largest loss, and of the rows at the two tertiles of the loss."""
    if results.plan.n_outer_folds:  # The saved model was fitted on every row.
        return []
    dataset = results.dataset
    classes = dataset.schema.classes
    model_name = results.model.selected
    prediction = results.test.predictions[model_name]
    if classes:
        losses = -prediction.get_class_probability(results.test_target)
    else:
        losses = np.abs(results.test_target - prediction.predicted[0])
    by_loss = dataset.select_step(results.test_rows[np.argsort(losses, kind="stable")], 1)
    rows = pd.unique(by_loss[[-1, 2 * len(by_loss) // 3, len(by_loss) // 3]])
    row_numbers = dataset.row_numbers[rows]
    display_columns = {name: labels.to_strings(row_numbers) for name, labels in dataset.source.display_columns.items()}
    batch = explain_matrix(results.model, model_name, row_numbers, dataset.values[rows], display_columns)

    noun = "one-step forecast" if dataset.schema.n_steps > 1 else "test row"
    examples = []
    for index, (example, actual) in enumerate(zip(_format_batch(batch), dataset.target[rows], strict=True)):
        actual_text = f"“{classes[actual]}”" if classes else format_number(actual)
        description = f"A typical {noun}" if index else f"The {noun} with the largest error"
        title = f"{description}: {example.title.lower()} (actual value: {actual_text})"
        examples.append(replace(example, title=title))
    return examples


def _format_batch(explanation: Explanation) -> list[RowExplanation]:
    model = explanation.model
    sample = model.values[:: len(model.values) // _SAMPLE_SIZE + 1]
    training = pd.DataFrame(decode_rows(model.schema, sample))
    features = _select_features(explanation, sample, list(training))
    stds = training.std(numeric_only=True)
    longitudes = model.schema.coordinates[1:]
    for longitude in longitudes:  # The rows may straddle the antimeridian.
        stds[longitude] = min(stds[longitude], (training[longitude] % 360).std())
    queries = explanation.get_query_values()
    footnote = _build_footnote(explanation, len(features), training.shape[1])
    builder = BreakdownBuilder(explanation, sample)
    is_baseline = explanation.name not in NEIGHBOR_MODELS

    formatted = []
    for index, row_number in enumerate(explanation.rows.tolist()):
        weights = explanation.contributions.weights[index]
        listed_count = len(weights) if is_baseline else max(int(np.count_nonzero(weights)), 1)
        neighbors = explanation.contributions.neighbors[index, : min(listed_count, _MAX_NEIGHBORS)]
        neighbor_values = explanation.get_neighbor_values(neighbors)
        feature_rows = []
        for name in model.display_columns:
            if name not in features:
                value = _format_value(queries[name][index]) if name in queries else ""
                feature_rows.append(TableRow(name, value, list(map(_format_value, neighbor_values[name]))))
        feature_rows += [
            _compare_feature(name, queries[name][index], neighbor_values[name], stds.get(name), name in longitudes)
            for name in features
        ]
        breakdown = builder.build_breakdown(index, neighbors)
        is_far = bool(explanation.uncertainty["far"].iloc[index])
        neighbor_rows = model.row_numbers[neighbors].tolist()
        formatted.append(RowExplanation(f"Row {row_number}", neighbor_rows, feature_rows, breakdown, footnote, is_far))
    return formatted


def _build_footnote(explanation: Explanation, displayed_count: int, feature_count: int) -> str:
    model = explanation.model
    sentences = []
    if displayed_count < feature_count:
        sentences.append(f"{displayed_count} of {feature_count:,} features are shown.")
    if model.schema.is_forecast:
        sentences.append("t is the time that is forecast, and t-1 is the latest observation at the forecast origin.")
    name, selected = (_format_model_name(model, key) for key in (explanation.name, model.selected))
    if explanation.name == model.selected:
        sentences.append(f"This explains the selected model, {name}.")
    else:
        sentences.append(f"This explains {name}. The selected model is {selected}.")
    if explanation.name not in NEIGHBOR_MODELS:
        sentences.append("The prediction does not use the neighbors. Those of plain k-NN are shown for comparison.")
    elif explanation.contributions.base_prediction is not None:
        adjustment = "clipped to about the range of the training targets and shrunk toward their mean"
        if model.schema.classes:
            adjustment = "shrunk toward the class frequencies"
        sentences.append(
            f"The base prediction is that of the additive model (GAM), {adjustment}. Its terms are rescaled so that the"
            " intercept and the feature contributions sum to it. The neighbors' weights can be negative."
        )
        if not model.schema.classes:
            sentences.append("A residual is a target minus its base prediction.")
    return " ".join(sentences)


def _format_model_name(models: FittedModels, name: str) -> str:
    info, k = get_model_info(name), models.candidates[name].k
    if info.task_labels:
        return info.task_labels[bool(models.schema.classes)]
    return f"{info.label} with K = {k}" if k else f"the {info.label} baseline"


def _select_features(explanation: Explanation, sample: np.ndarray, names: list[str]) -> list[str]:
    """Return the features to display, ordered by their learned weights if the learned k-NN was fitted."""
    model = explanation.model
    if LEARNED in model.preprocessors:
        weights = compute_feature_weights(model.preprocessors[LEARNED], model.schema, sample)
        # A date column is ranked by its highest-weighted component.
        ranked = [name if name in names else _DATE_COMPONENT.sub("", name) for name in weights]
        names = [name for name in dict.fromkeys(ranked) if name in names]
    return names[:_MAX_FEATURES]


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return "(missing)"
    if isinstance(value, str):
        return value
    return format_number(value).replace(",", "") if abs(value) < _MAX_YEAR else format_number(value)


def _compare_feature(name: str, value: Any, neighbor_values: Any, std: float | None, is_longitude: bool) -> TableRow:
    """Return the table row of a feature. ``std`` is None unless it is numeric."""
    texts = list(map(_format_value, neighbor_values))
    is_different = np.array([text != _format_value(value) for text in texts])
    if std is not None:
        differences = neighbor_values - value
        if is_longitude:
            differences = (differences + 180) % 360 - 180
        is_close = np.abs(differences) < _HIGHLIGHT_THRESHOLD * std  # False if either value is missing.
        is_different = is_different & ~is_close
    return TableRow(name, _format_value(value), texts, np.flatnonzero(is_different).tolist())
