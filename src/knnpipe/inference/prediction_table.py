"""Build the table that ``predict`` returns: one row of predictions, intervals and neighbors for each input row."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.matrix import get_missing_mask
from knnpipe.datasets.schema import Schema
from knnpipe.errors import SettingsError, format_names
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.input_batches import parse_read_options, read_input_batches, select_passthrough_columns
from knnpipe.io.frames import DATE_INDEX, convert_to_pandas
from knnpipe.models.base import NeighborContributions, Neighborhoods, Samples
from knnpipe.models.learned.kriging import KrigingNeighborhoods
from knnpipe.models.prediction import Prediction
from knnpipe.neighbors.metrics import get_metric
from knnpipe.notices import Notice
from knnpipe.preprocessing.scalings import get_scaling
from knnpipe.utils.labels import rename_conflicts

_MAX_CHUNK_ELEMENTS = 2**22  # Rows per chunk, times the largest of the numbers of columns, classes and neighbors.
# A row is out of distribution ("far") beyond these multiples:
_MAX_EXTRAPOLATION = 6  # Of `ConformalCalibration.scale`, for the learned model's extrapolation.
_MAX_NORM_RATIO = 1.5  # Of the largest norm of a standardized training row.
_LABEL_COLUMN_PATTERN = re.compile(r"predicted|next|guess|actual_\d+")


def resolve_model_name(models: FittedModels, name: str | None) -> str:
    """Return the key of ``models.estimators`` for a user's model name, or the selected model's for None."""
    if not isinstance(name, str | None):
        raise SettingsError(
            f"model must be one of {format_names(models.estimators)}, but its type is {type(name).__name__}."
            " To pass X and y separately, call evaluate((X, y))."
        )
    key = (name or models.selected).lower()
    if key not in models.estimators:
        raise SettingsError(
            f"model is {name!r}, but this experiment has {format_names(models.estimators)}."
            " A model of compare_with is not saved: to score one on other rows, rerun with test_data."
        )
    return key


@dataclass(frozen=True)
class PredictionRequest:
    """The options of one call of ``predict``. `predict_batches` adds to its notices as it reads the input."""

    models: FittedModels
    model_name: str | None
    interval: float | None  # The coverage level of the prediction intervals or sets.
    n_neighbors: int  # The number of neighbors to list.
    notes: list[Notice] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        resolve_model_name(self.models, self.model_name)
        n_rows = len(self.models.row_numbers)
        if not 0 <= self.n_neighbors <= n_rows:
            raise SettingsError(f"neighbors is {self.n_neighbors}, but must be from 0 to the {n_rows:,} training rows.")


def predict_frame(request: PredictionRequest, data: Any, raw_options: Mapping[str, Any]) -> pd.DataFrame:
    """Return the whole prediction table, with the target's label type and, for a data frame, its index."""
    data = convert_to_pandas(data)
    table, *later_chunks = predict_batches(request, data, raw_options)
    if later_chunks:
        table = pd.concat([table, *later_chunks], ignore_index=True)
    for warning in request.warnings:
        warnings.warn(str(warning), stacklevel=3)
    n_passthrough = table.columns.get_loc("predicted")
    label_columns = filter(_LABEL_COLUMN_PATTERN.fullmatch, table.columns[n_passthrough:])
    table = restore_label_types(table, request.models.schema, label_columns)
    if not isinstance(data, pd.DataFrame):
        return table
    table.index = data.index
    for name in table.columns[:n_passthrough]:
        if name in data.columns:
            table[name] = data[name]  # This restores its dtype.
        elif name in data.index.names or name == DATE_INDEX:
            del table[name]
    return table


def predict_batches(request: PredictionRequest, data: Any, raw_options: Mapping[str, Any]) -> Iterator[pd.DataFrame]:
    """Yield the prediction table of a file or data frame in consecutive chunks, with labels as strings."""
    models = request.models
    predictors = [_TablePredictor(step_models, request) for step_models in models.by_step]
    for batch in read_input_batches(data, models, parse_read_options(raw_options), request.warnings):
        request.notes[:] = batch.parser.table.notices
        passthrough = select_passthrough_columns(batch.parser.table, models.schema)
        start = 0
        for chunk in batch.predict(lambda step, values: predictors[step - 1].predict_chunks(values)):
            for index, (name, source) in enumerate(zip(rename_conflicts(passthrough, chunk), passthrough, strict=True)):
                chunk.insert(index, name, passthrough[source].array[start : start + len(chunk)])
            yield chunk
            start += len(chunk)


def predict_matrix(request: PredictionRequest, values: np.ndarray) -> pd.DataFrame:
    """Return the prediction table of a feature matrix. In a forecast, ``request.models`` are those of one step."""
    return pd.concat(_TablePredictor(request.models, request).predict_chunks(values), ignore_index=True)


def split_samples(models: FittedModels, name: str, values: np.ndarray, n_neighbors: int = 0) -> Iterator[Samples]:
    """Yield chunks of rows that the model ``name`` predicts in bounded memory. An empty matrix yields one chunk."""
    row_size = max(values.shape[1], len(models.schema.classes), models.get_knn(name).k, n_neighbors)
    chunk_size = _MAX_CHUNK_ELEMENTS // row_size + 1
    for start in range(0, max(len(values), 1), chunk_size):
        yield Samples(values, np.arange(start, min(start + chunk_size, len(values))))


class _TablePredictor:
    """Compute the requested columns from a feature matrix, with the models of one forecast step."""

    def __init__(self, models: FittedModels, request: PredictionRequest) -> None:
        self.models = models
        self.request = request
        self.classes = models.schema.classes
        self.name = resolve_model_name(models, request.model_name)
        self.knn = models.get_knn(self.name)  # It provides the neighbors and the column "far", for a baseline too.

    def predict_chunks(self, values: np.ndarray) -> Iterator[pd.DataFrame]:
        """Yield the table of each chunk of `split_samples`."""
        return map(self._predict_chunk, split_samples(self.models, self.name, values, self.request.n_neighbors))

    def _predict_chunk(self, samples: Samples) -> pd.DataFrame:
        estimator, knn = self.models.estimators[self.name], self.knn
        neighbors = knn.kneighbors(samples, knn.k)
        knn_prediction = knn.predict_from_neighbors(neighbors, knn.k)
        prediction = knn_prediction if estimator is knn else estimator.predict(samples)
        columns = build_prediction_columns(self.classes, prediction)
        if self.request.interval is not None:
            columns |= self._build_interval_columns(samples, prediction, self.request.interval)
        is_distant = self._find_distant_rows(samples, neighbors, knn_prediction.nearest_distance)
        columns["far"] = is_distant | self._find_unseen_values(samples.values[samples.rows])
        if self.request.n_neighbors:
            contributions = knn.compute_contributions(samples, neighbors, self.request.n_neighbors)
            columns |= self._build_neighbor_columns(contributions)
        return pd.DataFrame(columns)

    def _build_interval_columns(self, samples: Samples, prediction: Prediction, level: float) -> dict[str, Any]:
        calibration = self.models.calibrations[self.name]
        if not self.classes:
            lower, upper = calibration.predict_interval(prediction, level)
            return {"lower": lower, "upper": upper}
        sets = calibration.predict_sets(prediction, samples.values[samples.rows], level)
        unique_sets, set_indices = np.unique(sets, axis=0, return_inverse=True)
        labels = pd.array(["|".join(compress(self.classes, is_member)) for is_member in unique_sets], "str")
        return {"set": labels.take(set_indices.ravel())}

    def _build_neighbor_columns(self, contributions: NeighborContributions) -> dict[str, Any]:
        columns = {}
        if contributions.base_prediction is not None:
            columns["guess"] = decode_target(self.classes, contributions.base_prediction)
            columns["guess_share"] = contributions.base_weight
        for index, neighbors in enumerate(contributions.neighbors.T):
            rank = index + 1
            columns[f"neighbor_{rank}"] = self.models.row_numbers[neighbors]
            columns[f"distance_{rank}"] = contributions.distances[:, index]
            columns[f"weight_{rank}"] = contributions.weights[:, index]
            columns[f"actual_{rank}"] = decode_target(self.classes, self.models.target[neighbors])
            if contributions.residuals is not None:
                columns[f"residual_{rank}"] = contributions.residuals[:, index]
        return columns

    def _find_distant_rows(self, samples: Samples, neighbors: Neighborhoods, distances: np.ndarray) -> np.ndarray:
        """Return a mask of the rows far from all training rows, given their ``distances`` to the nearest one."""
        candidate = self.knn.candidate
        calibration = self.models.calibrations[candidate.model]
        metric = get_metric(str(candidate.metric))
        is_distant = (distances > calibration.max_nearest_distance) & metric.supports_weights
        can_hide_norm = metric.is_angular or metric.function or get_scaling(str(candidate.scaling)).has_transformer
        if can_hide_norm:
            is_distant |= self.models.compute_norms(samples) > _MAX_NORM_RATIO * self.models.max_training_norm
        if isinstance(neighbors, KrigingNeighborhoods) and not self.classes:
            is_distant |= neighbors.queries.extrapolation > _MAX_EXTRAPOLATION * calibration.scale
        return is_distant

    def _find_unseen_values(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows with an unseen level, or a missing value where no training row had one."""
        schema = self.models.schema
        # New levels are normal in a high-cardinality column.
        is_closed = [get_column_type(column).is_nominal and not column.n_tokens for column in schema.source_columns]
        is_unseen = (values[:, np.flatnonzero(is_closed)] < 0).any(axis=1)
        if (is_missing := get_missing_mask(schema, values)).any():
            is_unseen |= (is_missing & ~self.models.has_missing).any(axis=1)
        return is_unseen


def decode_target(classes: tuple[str, ...], target: np.ndarray) -> Any:
    """Return the labels of the class indices ``target``, or ``target`` itself if there are no classes."""
    return pd.array(classes, "str").take(target) if classes else target


def build_prediction_columns(classes: tuple[str, ...], prediction: Prediction) -> dict[str, Any]:
    """Return the column ``predicted`` and, for each class, ``p_<class>``."""
    probabilities = prediction.to_probability_matrix(len(classes))
    probability_columns = {f"p_{label}": probabilities[:, index] for index, label in enumerate(classes)}
    return {"predicted": decode_target(classes, prediction.predicted[0]), **probability_columns}


def restore_label_types(table: pd.DataFrame, schema: Schema, column_names: Iterable[str]) -> pd.DataFrame:
    """Convert the string labels in the named columns to the training target's type, in place, and return ``table``."""
    if schema.classes and not schema.has_text_labels and (label_values := _parse_labels(schema.classes)):
        for name in column_names:
            table[name] = table[name].map(label_values)
    return table


def get_typed_labels(schema: Schema) -> tuple[Any, ...]:
    """Return the label of each class, with the training target's type."""
    label_values = _parse_labels(schema.classes) if schema.classes and not schema.has_text_labels else {}
    return tuple(label_values.get(label, label) for label in schema.classes)


@cache
def _parse_labels(classes: tuple[str, ...]) -> dict[str, Any]:
    """Return each label's value as pandas would read it, if all are numbers or booleans, and otherwise nothing."""
    numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
    if tuple(map(str, numbers)) == classes:
        return dict(zip(classes, numbers, strict=True))
    if {label.lower() for label in classes} == {"true", "false"}:
        return {label: label.lower() == "true" for label in classes}
    return {}
