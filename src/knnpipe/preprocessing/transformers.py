"""Transformers of the encoded matrix: quantile, SNV, PCA, feature selection and outlier clipping.

Parsing the config imports this module through `SCALINGS`, so everything but NumPy is imported lazily.
"""

import math
from typing import NamedTuple, Protocol, Self

import numpy as np

from knnpipe.errors import SettingsError
lazy from knnpipe.preprocessing.training_set import TrainingSet
lazy from knnpipe.utils import blas

UNIFORM_TO_UNIT_STD = 12**0.5  # The standard deviation of a uniform variable on [0, 1] is 1 / sqrt(12).
_MAX_QUANTILES = 1000
MIN_SNV_FEATURES = 3
_PCA_SAMPLE_SIZE = 1000  # In rows. A matrix with at most this many columns gets five times as many.

_TAIL_QUANTILE = 0.02
_OUTLIER_THRESHOLD = 3  # In multiples of the distance between the two tail quantiles.
_EXTRAPOLATION_MARGIN = 5  # In multiples of the inlier range.
_TIME_SERIES_EXTRAPOLATION_MARGIN = 20  # Trends make large extrapolations more plausible.
_MAX_QUANTILE_ROWS = 2000


class FeatureLayout(NamedTuple):
    """The columns of an encoded matrix: the table's numeric features, the derived features, then one-hot columns."""

    n_original_numeric: int
    n_numeric: int  # Includes the derived features.
    feature_groups: np.ndarray  # A label from 0 per column. Only the one-hot columns of one feature share a label.


class Transformer(Protocol):
    """A preprocessing step that follows `FeatureEncoder`.

    Both methods may overwrite ``matrix``. Fitted attributes are annotated in the class body and end in ``_``.
    """

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        """Fit to ``matrix``, the encoded rows of ``training``, of shape (n_rows, n_features)."""

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        """Return the transformed rows. The result for a row must not depend on the other rows."""


class IdentityTransformer:
    """The transformer of a scaling that needs only the encoder."""

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        return matrix


class QuantileTransformer:
    """``rank``: map each numeric feature to its training quantile, rescaled to mean 0 and variance 1."""

    knots_: list[np.ndarray]  # Per numeric feature, increasing training values.
    quantiles_: list[np.ndarray]  # The quantile at each knot.

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        self.knots_, self.quantiles_ = [], []
        for column in matrix.T[: layout.n_numeric]:
            values, quantiles = compute_midrank_quantiles(column)
            indices = np.unique(np.linspace(0, len(values) - 1, _MAX_QUANTILES).round().astype(int))
            self.knots_.append(values[indices])
            self.quantiles_.append(quantiles[indices])
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        for column, (knots, quantiles) in enumerate(zip(self.knots_, self.quantiles_, strict=True)):
            matrix[:, column] = (np.interp(matrix[:, column], knots, quantiles) - 0.5) * UNIFORM_TO_UNIT_STD
        return matrix


def compute_midrank_quantiles(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique values and their empirical quantiles. Equal values get their average rank."""
    values, counts = np.unique(column, return_counts=True)
    return values, (counts.cumsum() - counts / 2) / len(column)


class StandardNormalVariate:
    """``snv``: standardize each row's numeric features, which removes the offset and gain of a spectrum."""

    n_features_: int

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        self.n_features_ = layout.n_original_numeric
        if self.n_features_ < MIN_SNV_FEATURES:
            raise SettingsError(
                f"scalings=snv requires at least {MIN_SNV_FEATURES} non-constant numeric features, such as a "
                f"spectrum, but the data has {self.n_features_}. Remove snv from scalings."
            )
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        standardize_rows(matrix[:, : self.n_features_])
        return matrix


def standardize_rows(spectra: np.ndarray) -> np.ndarray:
    """Give each row mean 0 and, unless it is constant, variance 1, in place."""
    spectra -= spectra.mean(axis=1, keepdims=True)
    row_std = spectra.std(axis=1, keepdims=True)
    spectra /= np.where(row_std > 0, row_std, 1)
    return spectra


class PCA:
    """``pca<N>``: project onto the first ``n_components`` principal components, or all if there are fewer."""

    mean_: np.ndarray  # (n_features,)
    components_: np.ndarray  # (n_components, n_features)

    def __init__(self, n_components: int) -> None:
        self.n_components = n_components

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        decomposition = blas.import_library("sklearn.decomposition")
        with blas.limit_threads():
            pca = decomposition.PCA(min(self.n_components, *matrix.shape), copy=False, random_state=0).fit(matrix)
        self.mean_ = pca.mean_
        self.components_ = np.ascontiguousarray(pca.components_)
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        matrix -= self.mean_
        # BLAS rounds differently depending on the row index, and equal rows must stay equal.
        return np.einsum("ij,kj->ik", matrix, self.components_)


def decompose_gram_matrix(centered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero eigenvalues of ``centered.T @ centered``, descending, and the eigenvectors as columns."""
    is_tall = len(centered) > centered.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered if is_tall else centered @ centered.T)
    order = np.flatnonzero(eigenvalues > 1e-13 * eigenvalues.max())[::-1]
    eigenvalues, eigenvectors = eigenvalues[order], eigenvectors[:, order]
    return eigenvalues, eigenvectors if is_tall else centered.T @ (eigenvectors / eigenvalues**0.5)


def compute_principal_components(matrix: np.ndarray, max_components: int) -> np.ndarray:
    """Return 1 to ``max_components`` principal components of a row sample, as (n_features, n_components).

    Call it under `blas.limit_threads`.
    """
    max_rows = _PCA_SAMPLE_SIZE if matrix.shape[1] > _PCA_SAMPLE_SIZE else 5 * _PCA_SAMPLE_SIZE
    sample = matrix[:: math.ceil(len(matrix) / max_rows)]
    components = decompose_gram_matrix(sample - sample.mean(axis=0))[1][:, :max_components]
    return components if components.size else np.eye(matrix.shape[1], 1)


class TopFeatureSelector:
    """``top<N>``: select the ``n_features`` features with the highest `score_features`."""

    selected_columns_: np.ndarray

    def __init__(self, n_features: int) -> None:
        self.n_features = n_features

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        self.selected_columns_ = np.zeros(1, int)  # If every feature is constant, the matrix is one column of zeros.
        if len(layout.feature_groups):
            selected = argsort_descending(score_features(matrix, layout, training), decimals=9)[: self.n_features]
            self.selected_columns_ = np.flatnonzero(np.isin(layout.feature_groups, selected))
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.take(self.selected_columns_, axis=1)


def argsort_descending(values: np.ndarray, decimals: int = 12) -> np.ndarray:
    """Return the indices that sort ``values`` in descending order. Values equal to ``decimals`` keep their order."""
    return np.argsort(-values.round(decimals), kind="stable")


def score_features(matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> np.ndarray:
    """Return the univariate adjusted R² of each feature group of a standardized matrix.

    A numeric feature is fitted by a quadratic, which detects a U-shaped effect, and a categorical one by its level
    means. Without the adjustment for degrees of freedom, a feature with many levels would score high by chance.
    """
    linear = matrix[:, : layout.n_numeric]
    quadratic = linear**2 - 1
    quadratic -= linear * (quadratic * linear).mean(axis=0)  # Now orthogonal to the linear and constant terms.
    scores = _compute_adjusted_r2(matrix, training)
    scores[: layout.n_numeric] += _compute_adjusted_r2(quadratic, training)
    return np.bincount(layout.feature_groups, scores)


def _compute_adjusted_r2(matrix: np.ndarray, training: TrainingSet) -> np.ndarray:
    """Return the fraction of the target's variance that each column explains, minus its expectation by chance."""
    target = training.target
    n_rows = len(target)
    if training.n_classes:
        priors = np.bincount(target) / n_rows
        class_sums = np.zeros((len(priors), matrix.shape[1]))
        for label in np.flatnonzero(priors):
            class_sums[label] = matrix[target == label].sum(axis=0)
        cross_products = class_sums - np.outer(priors, class_sums.sum(axis=0))
        total_sum_of_squares = n_rows * (1 - priors @ priors)
    else:
        cross_products = np.einsum("i,ij->j", target - target.mean(), matrix)[None]
        total_sum_of_squares = n_rows * target.var()
    squared_norms = np.einsum("ij,ij->j", matrix, matrix)
    is_nonzero = squared_norms > 1e-9 * n_rows
    r2 = (cross_products**2).sum(axis=0) / np.where(is_nonzero, squared_norms, 1) / (total_sum_of_squares or 1)
    return np.where(is_nonzero, r2 - 1 / n_rows, 0)


class OutlierClipper:
    """Limit the effect of data-entry errors, such as a misplaced decimal point, on a model that extrapolates.

    `transform` leaves values within ``bounds_`` unchanged, and replaces others by the nearest end of ``inlier_range_``.
    """

    inlier_range_: np.ndarray  # (2, n_numeric): the minimum and maximum of the training values, excluding outliers.
    bounds_: np.ndarray  # (2, n_numeric): the inlier range, widened by the extrapolation margin.

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        numeric = matrix[:, : layout.n_numeric]
        sample = numeric[:: len(numeric) // _MAX_QUANTILE_ROWS + 1]
        lower_tail, upper_tail = np.quantile(sample, [_TAIL_QUANTILE, 1 - _TAIL_QUANTILE], axis=0)
        threshold = np.where(upper_tail > lower_tail, _OUTLIER_THRESHOLD * (upper_tail - lower_tail), np.inf)
        is_low = numeric < lower_tail - threshold
        is_high = numeric > upper_tail + threshold
        low = numeric.min(axis=0, where=~is_low, initial=np.inf)
        high = numeric.max(axis=0, where=~is_high, initial=-np.inf)
        margin = (_TIME_SERIES_EXTRAPOLATION_MARGIN if training.schema.time else _EXTRAPOLATION_MARGIN) * (high - low)
        self.inlier_range_ = np.array([low, high])
        # A side with training outliers has no margin, so that they are clipped both in fitting and in prediction.
        self.bounds_ = np.array([low - margin * ~is_low.any(axis=0), high + margin * ~is_high.any(axis=0)])
        return self

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        numeric = matrix[:, : self.bounds_.shape[1]]
        np.copyto(numeric, self.inlier_range_[0], casting="same_kind", where=numeric < self.bounds_[0])
        np.copyto(numeric, self.inlier_range_[1], casting="same_kind", where=numeric > self.bounds_[1])
        return matrix


def clip_to_limits(matrix: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Clip the numeric columns of ``matrix`` in place to ``limits``, of shape (2, n_numeric), and return it."""
    numeric = matrix[:, : limits.shape[1]]
    np.clip(numeric, *limits, out=numeric)
    return matrix
