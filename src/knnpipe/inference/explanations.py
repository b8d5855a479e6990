"""Explain predictions by the training rows that contribute to them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.matrix import decode_rows
from knnpipe.errors import DataError
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.input_batches import parse_read_options, read_input_batches
from knnpipe.inference.prediction_table import PredictionRequest, decode_target, predict_matrix, resolve_model_name
from knnpipe.models import NEIGHBOR_MODELS
from knnpipe.models.base import NeighborContributions, Samples
from knnpipe.models.prediction import Prediction
from knnpipe.notices import Notice
from knnpipe.utils.labels import rename_conflicts

_DEFAULT_LEVEL = 0.9
_N_BASELINE_NEIGHBORS = 5
_N_EXTRA_NEIGHBORS = 20  # Beyond 2 * K, so that rows tied with the K-th neighbor are listed too.
_MAX_ELEMENTS = 200_000_000  # Rows × neighbors × features.


@dataclass(frozen=True)
class Explanation:
    """The predictions of some rows, with the contribution of each of their neighbors."""

    model: FittedModels
    name: str  # The key of the explained estimator in `model`.
    rows: np.ndarray  # The explained rows' numbers.
    values: np.ndarray  # Their feature matrix.
    display_columns: dict[str, list[str | None]]  # Their values in the ``show`` columns.
    prediction: Prediction
    contributions: NeighborContributions
    level: float  # The nominal coverage of the prediction intervals or sets.
    uncertainty: pd.DataFrame  # The columns of ``predict`` named far and, if calibrated, lower and upper, or set.

    def get_neighbor_values(self, neighbors: np.ndarray) -> dict[str, Any]:
        """Return the display columns and the decoded features of the training rows ``neighbors``."""
        display_columns = {
            name: pd.array(labels.to_strings(neighbors), "str") for name, labels in self.model.display_columns.items()
        }
        return display_columns | decode_rows(self.model.schema, self.model.values[neighbors])

    def get_query_values(self) -> pd.DataFrame:
        """Return the display columns and the decoded features of the explained rows."""
        schema = self.model.schema
        table = pd.DataFrame(self.display_columns | decode_rows(schema, self.values))
        for name, column, codes in zip(schema.feature_names, schema.source_columns, self.values.T, strict=False):
            if get_column_type(column).is_nominal and (codes < 0).any():
                labels = self.display_columns.get(name, ["(new level)"] * len(table))
                table[name] = table[name].mask(codes < 0, pd.Series(labels))
        return table

    def to_table(self) -> pd.DataFrame:
        """Return one row for each pair of an explained row and a neighbor that has a weight or is the nearest."""
        contributions, classes = self.contributions, self.model.schema.classes
        is_listed = (contributions.weights != 0) | (self.name not in NEIGHBOR_MODELS)
        is_listed[:, 0] = True
        queries, ranks = np.nonzero(is_listed)
        neighbors = contributions.neighbors[is_listed]
        columns = {
            "row": self.rows[queries],
            "rank": ranks + 1,
            "neighbor": self.model.row_numbers[neighbors],
            "weight": contributions.weights[is_listed],
            "actual": decode_target(classes, self.model.target[neighbors]),
            "distance": contributions.distances[is_listed],
            "predicted": decode_target(classes, self.prediction.predicted[0])[queries],
        }
        if classes:
            columns["probability"] = self.prediction.get_class_probability(self.prediction.predicted[0])[queries]
        if contributions.base_prediction is not None:
            columns["guess"] = decode_target(classes, contributions.base_prediction)[queries]
        if contributions.residuals is not None:
            columns["residual"] = contributions.residuals[is_listed]
        columns |= {name: column.array.take(queries) for name, column in self.uncertainty.items()}
        features = self.get_neighbor_values(neighbors)
        return pd.DataFrame(columns | dict(zip(rename_conflicts(features, columns), features.values(), strict=True)))


def explain_matrix(
    models: FittedModels,
    name: str,
    rows: np.ndarray,
    values: np.ndarray,
    display_columns: dict[str, list[str | None]],
    interval: float | None = None,
) -> Explanation:
    """Explain the predictions of ``models.estimators[name]`` for a feature matrix. See `Explanation` for the arguments.

    A baseline uses no neighbors, so those of plain k-NN are listed for comparison, with weight 0. ``interval`` is the
    nominal coverage. By default it is 0.9, and intervals or sets are omitted if there are too few calibration rows.
    """
    samples, n_training_rows = Samples.from_matrix(values), len(models.row_numbers)
    estimator, knn = models.estimators[name], models.get_knn(name)
    if estimator is knn:
        if len(rows) * knn.k * values.shape[1] > _MAX_ELEMENTS:
            raise DataError(
                f"The explanation of {len(rows):,} rows with k={knn.k} exceeds the limit of {_MAX_ELEMENTS:,} values."
                " Explain fewer rows."
            )
        neighbors = knn.kneighbors(samples, knn.k)
        prediction = knn.predict_from_neighbors(neighbors, knn.k)
        n_listed = min(2 * knn.k + _N_EXTRA_NEIGHBORS, n_training_rows)
        contributions = knn.compute_contributions(samples, neighbors, n_listed)
    else:
        prediction = estimator.predict(samples)
        nearest = knn.searcher.list_neighbors(samples, min(_N_BASELINE_NEIGHBORS, n_training_rows))
        contributions = NeighborContributions(*nearest, np.zeros(nearest.indices.shape))
    if interval is None and models.calibrations[name].can_cover(_DEFAULT_LEVEL):
        interval = _DEFAULT_LEVEL
    table = predict_matrix(PredictionRequest(models, name, interval, n_neighbors=0), values)
    uncertainty = table.filter(["lower", "upper", "set", "far"])
    level = interval or _DEFAULT_LEVEL
    return Explanation(models, name, rows, values, display_columns, prediction, contributions, level, uncertainty)


def explain_rows(
    models: FittedModels,
    data: Any,
    model_name: str | None,
    raw_options: Mapping[str, Any],
    warnings: list[Notice],
    interval: float | None = None,
) -> Iterator[Explanation]:
    """Yield an explanation for each batch and forecast step of a file or data frame, read as ``predict`` reads it.

    Rows are numbered from 0. Warnings about the input are appended to ``warnings``. See `explain_matrix` for
    ``interval``.
    """
    name = resolve_model_name(models, model_name)
    options = parse_read_options(raw_options)
    start = 0
    for batch in read_input_batches(data, models, options, warnings):
        parser = batch.parser
        # The matrix has no label for a new level, which is normal in a high-cardinality column.
        names = [*models.display_columns, *(column.name for column in models.schema.token_columns)]
        display_names = [column for column in names if parser.table.find_index(column) is not None]
        for step, step_models in enumerate(models.by_step, 1):
            rows, values = batch.get_samples(step)
            display_columns = {column: parser.get_raw_labels(column).to_strings(rows) for column in display_names}
            yield explain_matrix(step_models, name, start + rows, values, display_columns, interval)
        start += len(parser.table)


def build_explanation_table(explanations: Iterable[Explanation]) -> pd.DataFrame:
    """Return the tables of ``explanations`` as one, sorted by row, with labels as strings."""
    table = pd.concat([explanation.to_table() for explanation in explanations])
    return table.sort_values("row", kind="stable", ignore_index=True)
