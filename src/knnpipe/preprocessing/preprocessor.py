"""The fitted pipeline of a `FeatureEncoder` and a `Transformer`."""

from dataclasses import replace

import numpy as np

from knnpipe.neighbors.index import NeighborIndex
from knnpipe.neighbors.query import query_index
from knnpipe.preprocessing.encoding import FeatureEncoder
from knnpipe.preprocessing.scalings import get_scaling, parse_scaling_name
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import Transformer, decompose_gram_matrix
from knnpipe.utils import blas

# The validation of trend features.
_TREND_TRAINING_FRACTION = 0.75
_MIN_TREND_ROWS = 12
_MAX_TREND_ROWS = 4000
_MAX_TREND_CLASSES = 50
_MIN_TREND_GAIN = 0.1  # Relative, in squared error. The cost of a spurious trend grows with the extrapolation.
_TREND_K = 7


class Preprocessor[T: Transformer]:
    """A fitted encoder and transformer, under the name of their scaling.

    In each method, ``values`` has the columns of `Dataset.values`, and ``rows`` are the indices of the rows to process.
    With ``is_training``, they are rows of the fit that a model will learn from, so their target encodings are
    cross-fitted.
    """

    name: str
    encoder: FeatureEncoder
    transformer: T

    def __init__(self, name: str, encoder: FeatureEncoder, transformer: T) -> None:
        self.name = name
        self.encoder = encoder
        self.transformer = transformer

    def transform(self, values: np.ndarray, rows: np.ndarray, is_training: bool = False) -> np.ndarray:
        """Return the rows in the space in which distances are computed."""
        return self.transformer.transform(self.encode(values, rows, is_training))

    def encode(self, values: np.ndarray, rows: np.ndarray, is_training: bool = False) -> np.ndarray:
        """Return the encoder's output, which is the transformer's input."""
        return self.encoder.transform(values, rows, is_training)

    def get_target_offset(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the value to subtract from each target and add to each prediction. It is 0 except for ``relative``."""
        column = self.encoder.scaler_.reference_column
        return np.zeros(len(rows)) if column < 0 else self.encoder.impute_column(values, rows, column)


def fit_preprocessor(name: str, training: TrainingSet) -> Preprocessor:
    """Fit the preprocessor of the scaling ``name``, such as ``standard``, ``pca10`` or ``gower``."""
    scaling = get_scaling(name)
    if scaling.transformer_class is None:
        raise ValueError(f"name={name!r} has no transformer in this package. Use fit_learned_preprocessor.")
    encoder = fit_encoder(name, training)
    arguments = [parse_scaling_name(name)[1]] if scaling.is_sized else []
    transformer = scaling.transformer_class(*arguments)
    if scaling.has_transformer:  # Otherwise, the training rows need not be encoded.
        matrix = encoder.transform(training.values, training.rows, is_training=True)
        transformer.fit(matrix, encoder.layout, training)
    return Preprocessor(name, encoder, transformer)


def fit_encoder(name: str, training: TrainingSet) -> FeatureEncoder:
    """Fit the encoder of the scaling ``name``. It drops the trend features unless they reduce the validation loss."""
    schema = training.schema
    trend_columns = [schema.feature_names.index(feature) for feature in schema.trend_features]
    is_optional = 0 < len(trend_columns) < len(schema.feature_names)
    is_excluded = is_optional and not _is_trend_useful(training, trend_columns, get_scaling(name).extrapolates)
    return FeatureEncoder(name, trend_columns if is_excluded else ()).fit(training)


def _is_trend_useful(training: TrainingSet, trend_columns: list[int], extrapolates: bool) -> bool:
    """Return whether the features that increase with time improve a surrogate model on the latest training rows.

    A trend may continue or reverse, so these features increase the error about as often as they reduce it.
    """
    if len(training.rows) < _MIN_TREND_ROWS:
        return False
    rows = np.sort(training.sample_rows(_MAX_TREND_ROWS).rows)  # Row indices are in time order.
    n_earlier = int(_TREND_TRAINING_FRACTION * len(rows))
    earlier = replace(training, rows=rows[:n_earlier], blocks=np.arange(n_earlier))
    targets = training.all_targets[rows, None]
    if training.n_classes:
        targets = 1.0 * (targets == np.arange(min(training.n_classes, _MAX_TREND_CLASSES)))
    predict = _predict_with_ridge if extrapolates else _predict_with_knn

    def compute_loss(excluded_columns: list[int]) -> float:
        encoder = FeatureEncoder("standard", excluded_columns).fit(earlier)
        matrix = encoder.transform(training.values, earlier.rows, is_training=True)
        predictions = predict(matrix, targets[:n_earlier], encoder.transform(training.values, rows[n_earlier:]))
        return float(((predictions - targets[n_earlier:]) ** 2).sum())

    return compute_loss([]) < (1 - _MIN_TREND_GAIN) * compute_loss(trend_columns)


def _predict_with_knn(matrix: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> np.ndarray:
    neighbors = query_index(NeighborIndex(matrix, "l2", 1), queries, _TREND_K)
    return targets[neighbors.indices].mean(axis=1)


def _predict_with_ridge(matrix: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> np.ndarray:
    mean = matrix.mean(axis=0)
    centered = matrix - mean
    with blas.limit_threads():
        eigenvalues, eigenvectors = decompose_gram_matrix(centered)
        coefficients = eigenvectors @ (eigenvectors.T @ (centered.T @ targets) / (eigenvalues[:, None] + 1))
        return targets.mean(axis=0) + (queries - mean) @ coefficients
