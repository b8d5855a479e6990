"""The standard normal variate, for the models that do not take their scaling from ``scalings``."""

from typing import ClassVar, Self

import numpy as np

from knnpipe.datasets.column_types import get_column_type
from knnpipe.preprocessing.scalings import Scaling
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import MIN_SNV_FEATURES, decompose_gram_matrix, standardize_rows
from knnpipe.utils import blas

_MAX_SAMPLE_ROWS = 1000
_RIDGE_PENALTIES = np.geomspace(1e-7, 10, 17)  # Per row.


class RowStandardizer:
    """The `FeatureExtractor` that standardizes each row's numeric features, as the scaling ``snv`` does."""

    replaces_columns: ClassVar[bool] = True
    medians_: np.ndarray

    @classmethod
    def find_columns(cls, training: TrainingSet, scaling: Scaling) -> np.ndarray:
        """If ``snv`` is one of several scalings, it applies only if it lowers the error of ridge regression."""
        schema = training.schema
        if not scaling.follows_snv or schema.snv == "never":
            return np.empty(0, int)
        sample = training.sample_rows(_MAX_SAMPLE_ROWS)
        values = sample.values[sample.rows, : len(schema.source_columns)].astype(float)
        other_names = (*schema.coordinates, *schema.trend_features)
        is_numeric = [
            get_column_type(source).is_numeric and source.name not in other_names for source in schema.source_columns
        ]
        columns = np.flatnonzero(is_numeric & (np.fmax.reduce(values) > np.fmin.reduce(values)))
        if len(columns) < MIN_SNV_FEATURES:
            return columns[:0]
        if schema.snv == "always":
            return columns
        spectra = cls().fit(columns, sample).impute_values(values[:, columns])
        raw_error = _compute_ridge_error(spectra, sample.target_matrix)
        return (
            columns
            if _compute_ridge_error(standardize_rows(spectra), sample.target_matrix) < raw_error
            else columns[:0]
        )

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def fit(self, columns: np.ndarray, training: TrainingSet) -> Self:
        rows = training.sample_rows(_MAX_SAMPLE_ROWS).rows
        self.medians_ = np.nanmedian(training.values[np.ix_(rows, columns)], axis=0)
        return self

    def impute_values(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), self.medians_, values).astype(float, order="C")

    def transform(self, values: np.ndarray) -> np.ndarray:
        return standardize_rows(self.impute_values(values))


def _compute_ridge_error(matrix: np.ndarray, targets: np.ndarray) -> float:
    """Return the lowest leave-one-out squared error of ridge regression on the standardized columns."""
    matrix = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0).clip(1e-300)
    targets = targets - targets.mean(axis=0)
    errors = []
    with blas.limit_threads():
        eigenvalues, eigenvectors = decompose_gram_matrix(matrix)
        components = matrix @ eigenvectors
        for penalty in len(matrix) * _RIDGE_PENALTIES:
            shrunken = components / (eigenvalues + penalty)
            leverages = (shrunken * components).sum(axis=1, keepdims=True) + 1 / len(matrix)
            residuals = (targets - shrunken @ (components.T @ targets)) / (1 - leverages).clip(1e-13)
            errors.append((residuals**2).sum())
    return float(min(errors))
