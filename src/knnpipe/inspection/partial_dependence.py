"""The feature weights of the learned model, and the partial dependence of its base prediction."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.schema import Schema
from knnpipe.models.learned.additive import AdditiveFunction
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.transformers import argsort_descending

_GRID_SIZE = 40
_MAX_LEVELS = 8
_MAX_BACKGROUND_ROWS = 50


class PartialDependence(NamedTuple):
    """The base prediction after shrinkage as a function of one feature, averaged over a sample of rows."""

    values: list[str] | np.ndarray  # Levels or numbers.
    predictions: np.ndarray  # (n_values, n_classes), or (n_values, 1) in regression.


class FeatureWeight(NamedTuple):
    """The standard deviation of a feature's contribution, as a fraction of the sum over all features."""

    distance: float  # In the embedding.
    base: float  # In the base prediction.
    partial_dependence: Callable[[], PartialDependence] | None  # Computed on demand. None for a text column.


def compute_feature_weights(
    preprocessor: Preprocessor[LearnedEmbedding], schema: Schema, values: np.ndarray
) -> dict[str, FeatureWeight]:
    """Return the weights by feature name, largest first, measured on ``values`` of shape (n_rows, n_columns)."""
    embedding = preprocessor.transformer
    matrix = embedding.standardize_features(preprocessor.encode(values, np.arange(len(values))))
    source_indices = preprocessor.encoder.source_indices_

    def compute_fractions(function: AdditiveFunction) -> np.ndarray:
        deviations = function.compute_feature_std(matrix, source_indices, len(schema.feature_names))
        return deviations / (deviations.sum() or 1)

    distance = compute_fractions(embedding.embedding_)
    base = compute_fractions(embedding.gam_.function_)
    weights = {}
    for column in argsort_descending(distance + base).tolist():
        source = schema.source_columns[column]
        if not get_column_type(source).is_text:
            partial_dependence = partial(_compute_partial_dependence, preprocessor, schema, values, column)
            weights[schema.feature_names[column]] = FeatureWeight(distance[column], base[column], partial_dependence)
        elif schema.feature_names[column].endswith("(word 1)") and not source.levels:  # It has a text's weight.
            weights[source.name] = FeatureWeight(distance[column], base[column], None)
    return weights


def _compute_partial_dependence(
    preprocessor: Preprocessor[LearnedEmbedding], schema: Schema, values: np.ndarray, column: int
) -> PartialDependence:
    source = schema.source_columns[column]
    feature = values[:, column].astype(float)
    if get_column_type(source).is_nominal:
        codes, counts = np.unique(feature, return_counts=True)
        grid = np.sort(codes[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]])
        labels: list[str] | np.ndarray = [("(missing)", *source.levels)[int(code)] for code in grid]
    else:
        observed = feature[~np.isnan(feature)] if np.isfinite(feature).any() else np.zeros(1)
        unique_values = np.unique(observed.clip(*np.quantile(observed, [0.01, 0.99], method="nearest")))
        indices = np.unique(np.linspace(0, len(unique_values) - 1, _GRID_SIZE).round().astype(int))
        labels = grid = unique_values[indices]
    background = values[:: len(values) // _MAX_BACKGROUND_ROWS + 1].astype(float)
    queries = np.tile(background, (len(grid), 1))
    queries[:, column] = grid.repeat(len(background))
    if source.n_tokens:  # A level's tokens are copied from a row that has it.
        token_columns = np.array([other.name == source.name for other in schema.source_columns])
        level_rows = (feature == grid[:, None]).argmax(axis=1)
        queries[:, token_columns] = values[level_rows.repeat(len(background))][:, token_columns]
    embedding = preprocessor.transformer
    unshrunk = embedding.predict_base(preprocessor.encode(queries, np.arange(len(queries))))
    predictions = embedding.shrink_predictions(unshrunk)
    return PartialDependence(labels, predictions.reshape(len(grid), len(background), -1).mean(axis=1))
