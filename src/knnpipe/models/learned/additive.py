"""Additive functions of the encoded features, and the basis functions of the additive model.

A numeric feature has a linear term and a smooth term, which is a cosine basis over its ranks. A categorical feature has
an indicator per level. Each term has its own penalty. In a wide table, only the features with a significant univariate
score get terms, and the principal components of the others share one.
"""

from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple, Self

import numpy as np

from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import (
    FeatureLayout,
    argsort_descending,
    compute_midrank_quantiles,
    compute_principal_components,
    score_features,
)
from knnpipe.utils.jit import as_readonly, compile_kernel

N_KNOTS = 64
_MAX_FEATURES = 40
_MAX_ENCODED_COLUMNS = 300
_MAX_TOTAL_COSINES = 400
_MAX_COMPONENTS = 200
_AMPLITUDE_DECAY = 1.5  # The k-th cosine has amplitude k ** -_AMPLITUDE_DECAY.


@dataclass
class AdditiveFunction:
    """A vector-valued function: a linear function of all columns, plus a linear spline of each of some columns.

    A spline is constant beyond its first and last knots.
    """

    intercepts: np.ndarray  # (n_outputs,)
    slopes: np.ndarray  # (n_features, n_outputs)
    spline_columns: np.ndarray  # (n_splines,)
    knots: np.ndarray  # (n_splines, N_KNOTS), non-decreasing.
    knot_values: np.ndarray  # (n_splines, N_KNOTS, n_outputs)

    def evaluate(self, matrix: np.ndarray) -> np.ndarray:
        """Return the outputs for each row, as (n_rows, n_outputs).

        It avoids BLAS, which rounds differently depending on the row index, because equal rows must stay equal.
        """
        slopes, knots, knot_values = (
            as_readonly(array, float) for array in (self.slopes, self.knots, self.knot_values)
        )
        columns = as_readonly(self.spline_columns, np.int64)
        out = np.tile(self.intercepts.astype(float), (len(matrix), 1))
        # The kernel does not check bounds, and a model file may have been edited.
        if not (
            slopes.shape == (matrix.shape[1], out.shape[1])
            and knot_values.shape == (len(columns), N_KNOTS, out.shape[1])
            and knots.shape == (len(columns), N_KNOTS)
            and np.isin(columns, np.arange(len(slopes))).all()
        ):
            raise ValueError(f"The additive function's arrays are inconsistent with {matrix.shape[1]} features.")
        active_slopes = as_readonly(np.flatnonzero(slopes.any(axis=1)))
        active_splines = as_readonly(np.flatnonzero(knot_values.any(axis=(1, 2))))
        _add_terms(as_readonly(matrix, float), active_slopes, slopes, active_splines, columns, knots, knot_values, out)
        return out

    def project_outputs(self, matrix: np.ndarray) -> Self:
        """Return the function ``x -> self(x) @ matrix``."""
        return replace(
            self,
            intercepts=self.intercepts @ matrix,
            slopes=self.slopes @ matrix,
            knot_values=self.knot_values @ matrix,
        )

    def select_columns(self, columns: np.ndarray) -> Self:
        """Return the function that has only the terms of ``columns``, and no intercepts."""
        return replace(
            self,
            intercepts=0 * self.intercepts,
            slopes=self.slopes * np.isin(np.arange(len(self.slopes)), columns)[:, None],
            knot_values=self.knot_values * np.isin(self.spline_columns, columns)[:, None, None],
        )

    def compute_feature_std(self, matrix: np.ndarray, feature_indices: np.ndarray, n_features: int) -> np.ndarray:
        """Return the standard deviation of each feature's contribution, with variances summed over the outputs.

        ``feature_indices`` maps each column of ``matrix`` to a feature, and the result has shape (n_features,).
        """
        has_one_column = np.bincount(feature_indices)[feature_indices] == 1
        is_linear = has_one_column & ~np.isin(np.arange(len(feature_indices)), self.spline_columns)
        linear = np.flatnonzero(is_linear)
        std = np.zeros(n_features)
        std[feature_indices[linear]] = matrix[:, linear].std(axis=0) * np.linalg.norm(self.slopes[linear], axis=1)
        for feature in np.unique(feature_indices[~is_linear]):
            contribution = self.select_columns(np.flatnonzero(feature_indices == feature)).evaluate(matrix)
            std[feature] = contribution.var(axis=0).sum() ** 0.5
        return std


def concatenate_outputs(functions: list[AdditiveFunction]) -> AdditiveFunction:
    """Return the function with the outputs of all ``functions``, which must have the same knots."""
    return replace(
        functions[0],
        intercepts=np.concatenate([function.intercepts for function in functions]),
        slopes=np.hstack([function.slopes for function in functions]),
        knot_values=np.concatenate([function.knot_values for function in functions], axis=2),
    )


@compile_kernel
def _add_terms(
    matrix: np.ndarray,
    active_slopes: np.ndarray,
    slopes: np.ndarray,
    active_splines: np.ndarray,
    spline_columns: np.ndarray,
    knots: np.ndarray,
    knot_values: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(matrix)):
        total = out[i]
        for column in active_slopes:
            value, slope = matrix[i, column], slopes[column]
            for j in range(len(total)):
                total[j] += value * slope[j]
        for spline in active_splines:
            value, positions = matrix[i, spline_columns[spline]], knots[spline]
            low = 0
            step = N_KNOTS // 2
            while step:  # A branchless binary search.
                low += step * (positions[low + step] <= value)
                step //= 2
            high = min(low + 1, N_KNOTS - 1)
            fraction = 0.0
            if positions[high] > positions[low]:
                fraction = min(max((value - positions[low]) / (positions[high] - positions[low]), 0.0), 1.0)
            left, right = knot_values[spline, low], knot_values[spline, high]
            for j in range(len(total)):
                total[j] += left[j] + fraction * (right[j] - left[j])


class TermType(IntEnum):
    LINEAR = auto()
    SMOOTH = auto()
    CATEGORICAL = auto()
    PRINCIPAL_COMPONENTS = auto()


class Term(NamedTuple):
    """A set of basis functions that share a penalty."""

    term_type: TermType
    columns: np.ndarray  # Of the encoded matrix.
    functions: np.ndarray  # (N_KNOTS, n_functions) knot values if smooth, and otherwise (n_columns, n_functions).
    spline_index: int = -1  # If smooth, the index into `Basis.spline_columns`.


class Basis:
    """The terms of the additive model, and their design matrix on the training rows.

    Attributes
    ----------
    design : ndarray of shape (n_rows, n_functions)
        The centered value of each basis function.
    term_indices : ndarray of shape (n_functions,)
        The index into ``terms`` of each basis function.
    knots, knot_quantiles : ndarray of shape (n_splines, N_KNOTS)
        The knots of each of ``spline_columns``, and their quantiles in the training rows.
    """

    def __init__(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> None:
        self.n_features = matrix.shape[1]
        features, other_columns = _select_features(matrix, layout, training)
        self.spline_columns = np.array([columns[0] for columns in features if columns[0] < layout.n_numeric], np.int64)
        max_cosines = _MAX_TOTAL_COSINES // max(len(self.spline_columns), 1) // (training.n_classes // 30 + 1)
        n_cosines = min(int(np.clip(len(matrix) ** 0.5 / 4, 6, 32)), max_cosines)
        self.knots, self.knot_quantiles = np.zeros((2, len(self.spline_columns), N_KNOTS))
        terms = []
        for spline, column in enumerate(self.spline_columns):
            self.knots[spline], self.knot_quantiles[spline], cosines = _build_cosine_basis(matrix[:, column], n_cosines)
            terms.append(Term(TermType.LINEAR, np.array([column]), np.ones((1, 1))))
            if cosines.size:
                terms.append(Term(TermType.SMOOTH, np.array([column]), cosines, spline))
        for columns in features:
            if columns[0] >= layout.n_numeric:
                terms.append(Term(TermType.CATEGORICAL, columns, np.eye(len(columns))))
        if len(other_columns):
            components = compute_principal_components(matrix[:, other_columns], _MAX_COMPONENTS)
            terms.append(Term(TermType.PRINCIPAL_COMPONENTS, other_columns, components))
        # There are no terms if every feature is constant.
        self.terms = terms or [Term(TermType.LINEAR, np.zeros(1, int), np.ones((1, 1)))]
        self.term_indices = np.repeat(np.arange(len(self.terms)), [term.functions.shape[1] for term in self.terms])
        self.design = np.hstack([self._evaluate_term(term, matrix) for term in self.terms])
        self._design_mean = self.design.mean(axis=0)
        self.design -= self._design_mean

    def _evaluate_term(self, term: Term, matrix: np.ndarray) -> np.ndarray:
        if term.term_type != TermType.SMOOTH:
            return matrix[:, term.columns] @ term.functions
        positions = np.interp(matrix[:, term.columns[0]], self.knots[term.spline_index], np.arange(N_KNOTS))
        low = np.minimum(positions.astype(int), N_KNOTS - 2)
        return term.functions[low] + (positions - low)[:, None] * np.diff(term.functions, axis=0)[low]

    def build_zero_function(self, n_outputs: int) -> AdditiveFunction:
        slopes, knot_values = np.zeros((self.n_features, n_outputs)), np.zeros((*self.knots.shape, n_outputs))
        return AdditiveFunction(np.zeros(n_outputs), slopes, self.spline_columns, self.knots, knot_values)

    def build_function(self, coefficients: np.ndarray, intercepts: np.ndarray) -> AdditiveFunction:
        """Return ``design @ coefficients + intercepts`` as a function of the encoded row."""
        function = self.build_zero_function(coefficients.shape[1])
        function.intercepts += intercepts - self._design_mean @ coefficients
        for index, term in enumerate(self.terms):
            weights = term.functions @ coefficients[self.term_indices == index]
            if term.term_type == TermType.SMOOTH:
                function.knot_values[term.spline_index] += weights
            else:
                function.slopes[term.columns] += weights
        return function


def _select_features(
    matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the encoded columns of each feature that gets its own terms, and all remaining columns."""
    n_columns = np.bincount(layout.feature_groups)
    features = [np.flatnonzero(layout.feature_groups == group) for group in range(len(n_columns))]
    if len(features) <= _MAX_FEATURES and n_columns.sum() <= _MAX_ENCODED_COLUMNS:
        return features, np.empty(0, int)
    scores = score_features(matrix, layout, training)
    best = argsort_descending(scores, decimals=9)[:_MAX_FEATURES]
    # Approximates the largest χ² statistic among this many uninformative features, which grows with the level count.
    log_count = np.log(len(features))
    threshold = 2 * log_count + np.sqrt(8 * log_count * (n_columns[best] > 2) * n_columns[best])
    n_effective_rows = len(matrix) if training.is_independent else (len(matrix) * (training.blocks.max() + 1)) ** 0.5
    best = best[n_effective_rows * scores[best] > threshold / max(training.n_classes - 1, 1) ** 0.5]
    selected = [features[index] for index in np.sort(best[n_columns[best].cumsum() <= _MAX_ENCODED_COLUMNS])]
    return selected, np.setdiff1d(np.arange(matrix.shape[1]), np.concatenate([[], *selected]))


def _build_cosine_basis(column: np.ndarray, max_cosines: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the knots, their quantiles, and the cosines' values at the knots as (N_KNOTS, n_cosines).

    A value's position is the mean of its ranks among the rows and among the unique values, so that a zero-inflated
    column still has knots in its tail.
    """
    values, quantiles = compute_midrank_quantiles(column)
    positions = quantiles + np.arange(len(values)) / len(values)
    positions = (positions - positions[0]) / (np.ptp(positions) or 1)
    indices = np.minimum(np.arange(N_KNOTS), len(values) - 1)
    if len(values) > N_KNOTS:
        indices = np.searchsorted(positions, np.linspace(0, 1, N_KNOTS))
    n_cosines = min(max_cosines, len(values) - 1) if len(values) > 2 else 0  # The linear term fits two values exactly.
    frequencies = np.arange(1.0, n_cosines + 1)
    cosines = np.cos(np.pi * positions[indices, None] * frequencies) * frequencies**-_AMPLITUDE_DECAY
    return values[indices], quantiles[indices], cosines
