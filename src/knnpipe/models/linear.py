"""The linear baseline: ridge or logistic regression, with a penalty that is tuned on the training rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from knnpipe.models.base import Baseline, ModelInfo, Samples
from knnpipe.models.prediction import ClassWeighting, Prediction
from knnpipe.notices import Notice
lazy from knnpipe.models.logistic import LogisticProblem, compute_log_loss, compute_softmax
lazy from knnpipe.preprocessing.training_set import TrainingSet
lazy from knnpipe.preprocessing.transformers import OutlierClipper, clip_to_limits, decompose_gram_matrix
lazy from knnpipe.utils import blas

# Ridge regression. The penalties are per row. The first is effectively least squares: it only makes the solution
# unique when columns are collinear.
_RIDGE_PENALTIES = np.geomspace(1e-9, 1e3, 37)
_MIN_RELATIVE_GAIN = 0.005  # In squared error, for a penalty to be preferred to least squares.
_N_RIDGE_FOLDS = 5
_MAX_LOO_ELEMENTS = 2**23  # A larger matrix is validated on a row sample.
_MAX_CROSS_VALIDATED_ELEMENTS = 2**20  # A larger matrix is validated on one inner fold.

# Logistic regression.
_MAX_OPERATIONS = 3e9  # Per logistic fit, which is about two seconds.
_MIN_ITERATIONS = 30
_MAX_ITERATIONS = 1000
_TUNING_ITERATIONS = 25
_PENALTY_BASE = 4.0
_PENALTY_EXPONENTS = range(-4, 8)
_MAX_LOSS_RATIO = 0.999  # The penalty search continues while each step multiplies the loss by less than this.
_N_LOGISTIC_FOLDS = 4
_MAX_ROWS_FOR_ALL_FOLDS = 1500  # With more rows, tuning uses one inner fold.
_SUFFICIENT_ROWS_PER_COEFFICIENT = 500  # A subsample of this size is as accurate as all rows.
_MAX_FLOAT64_OPERATIONS = 1e6  # Per iteration. A larger fit runs in float32, which is faster.


class LinearModel(Baseline):
    """Ridge regression, or L2-penalized logistic regression, on standardized features with outliers clipped."""

    info = ModelInfo(
        label="linear",
        task_labels=("linear regression", "logistic regression"),
        method="with an L2 penalty tuned within each fit",
        color="C8",
        linestyle="-.",
        precedence=3,
        scaling="standard",
    )

    coefficients_: np.ndarray  # (n_encoded_features, n_classes or 1)
    intercepts_: np.ndarray
    clipping_: OutlierClipper | None = None  # Models of formats 1 and 2 have none.

    @property
    def preprocessor_name(self) -> str:
        """The features are standardized, but a linear fit decides whether to keep the time trend."""
        return "linear"

    def _fit(self, training: TrainingSet) -> None:
        with blas.limit_threads():
            if training.n_classes:
                self._fit_logistic(training)
            else:
                X = self.preprocessor.transform(training.values, training.rows, is_training=True)
                X = self._fit_clipping(X, training)
                coefficients, intercept = _fit_ridge(X, training)
                self.coefficients_ = coefficients[:, None]
                self.intercepts_ = np.array([intercept])

    def _fit_clipping(self, X: np.ndarray, training: TrainingSet) -> np.ndarray:
        """Fit the clipping bounds, and return ``X`` clipped in place."""
        self.clipping_ = OutlierClipper().fit(X, self.preprocessor.encoder.layout, training)
        return self.clipping_.transform(X)

    def _fit_logistic(self, training: TrainingSet) -> None:
        n_classes = training.n_classes
        n_features = self.preprocessor.encoder.n_features_out
        operations_per_row = n_features * (1 + n_classes / 8) + 30 * n_classes
        max_rows = max(int(_MAX_OPERATIONS / _MIN_ITERATIONS / operations_per_row), 10 * n_classes)
        sample = np.random.default_rng(0).permutation(len(training.rows))[:max_rows]
        classes, y = np.unique(training.target[sample], return_inverse=True)
        self.coefficients_ = np.zeros((n_features, n_classes))
        self.intercepts_ = np.where(np.isin(np.arange(n_classes), classes), 0, -np.inf)
        if len(classes) == 1:
            return

        dtype = np.float32 if len(sample) * operations_per_row > _MAX_FLOAT64_OPERATIONS else float
        X = np.ones((len(sample), n_features + 1), dtype)  # The last column is for the intercept.
        X[:, :-1] = self.preprocessor.transform(training.values, training.rows[sample], is_training=True)
        self._fit_clipping(X, training)
        tuning_rows = slice(max(max_rows // 8, 10 * n_classes))
        folds = training.assign_inner_folds(_N_LOGISTIC_FOLDS)[sample]
        best = _tune_logistic_penalty(X[tuning_rows], y[tuning_rows], len(classes), folds[tuning_rows])
        max_iter = int(np.clip(_MAX_OPERATIONS / operations_per_row / len(sample), _MIN_ITERATIONS, _MAX_ITERATIONS))
        solution = LogisticProblem(X, y, len(classes)).solve(best.penalties, max_iter, best.coefficients)
        fitted_classes = classes[-solution.coefficients.shape[1] :]  # Of two classes, only the second has a column.
        self.coefficients_[:, fitted_classes] = solution.coefficients[:-1]
        self.intercepts_[fitted_classes] = solution.coefficients[-1]
        if len(sample) < min(len(training.rows), _SUFFICIENT_ROWS_PER_COEFFICIENT * (n_features + 1)):
            self.notice = Notice("logistic_subsampled", row_count=len(sample))
        elif not solution.is_converged:
            self.notice = Notice("logistic_not_converged", iteration_count=max_iter)

    def _transform(self, samples: Samples) -> np.ndarray:
        X = self.preprocessor.transform(samples.values, samples.rows)
        return self.clipping_.transform(X) if self.clipping_ else X

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        # einsum, not BLAS, so that a row's result depends neither on the thread count nor on the other rows.
        return np.einsum("ij,kj->ik", X, np.ascontiguousarray(self.coefficients_.T)) + self.intercepts_

    def predict_values(self, samples: Samples) -> np.ndarray:
        return self._compute_scores(self._transform(samples))[:, 0]

    def predict_proba(self, samples: Samples) -> np.ndarray:
        return compute_softmax(self._compute_scores(self._transform(samples)))

    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction:
        """In regression, ``error_scale`` is the part of the prediction that lies beyond the training range."""
        prediction = super().predict(samples, class_weightings)
        if len(self.class_counts_) or not self.clipping_:
            return prediction
        X = self.preprocessor.transform(samples.values, samples.rows)
        extrapolated = self._compute_scores(clip_to_limits(X, self.clipping_.bounds_))
        within_range = self._compute_scores(clip_to_limits(X, self.clipping_.inlier_range_))
        return replace(prediction, error_scale=np.abs(extrapolated - within_range)[:, 0])

    def compute_terms(self, row: np.ndarray) -> np.ndarray:
        """Return one row's coefficient × encoded value, as (n_encoded + 1, n_outputs) with the intercepts last."""
        X = self._transform(Samples.from_matrix(row[None]))
        return np.vstack([X.T * self.coefficients_, self.intercepts_])

    def predict_leave_one_out(
        self, training: TrainingSet, class_weightings: Sequence[ClassWeighting]
    ) -> Prediction | None:
        """Ridge regression without one row has a closed form. One penalty serves all rows, as one K does."""
        if training.n_classes or not training.is_independent or self.preprocessor.encoder.is_target_encoded:
            return None
        X = self._transform(Samples(training.values, training.rows))
        with blas.limit_threads():
            residuals = Ridge(X, training.target).compute_loo_residuals(slice(None))
        return Prediction.from_values(training.target - residuals[:, _select_ridge_penalty(residuals)])


class Ridge:
    """The ridge solutions for all candidate penalties, from one eigendecomposition.

    Attributes
    ----------
    coefficients : ndarray of shape (n_features, n_penalties)
    intercepts : ndarray of shape (n_penalties,)
    """

    def __init__(self, matrix: np.ndarray, target: np.ndarray) -> None:
        feature_means = matrix.mean(axis=0)
        self._matrix = matrix - feature_means
        self._target = target - target.mean()
        eigenvalues, self._eigenvectors = decompose_gram_matrix(self._matrix)
        self._inverse_eigenvalues = 1 / (eigenvalues[:, None] + len(matrix) * _RIDGE_PENALTIES)
        projections = self._eigenvectors.T @ (self._matrix.T @ self._target)
        self.coefficients = self._eigenvectors @ (projections[:, None] * self._inverse_eigenvalues)
        self.intercepts = target.mean() - feature_means @ self.coefficients

    def compute_loo_residuals(self, rows: slice) -> np.ndarray:
        """Return the closed-form leave-one-out residuals of ``rows``, as (n_rows, n_penalties)."""
        matrix = self._matrix[rows]
        leverages = (matrix @ self._eigenvectors) ** 2 @ self._inverse_eigenvalues + 1 / len(self._matrix)
        return (self._target[rows, None] - matrix @ self.coefficients) / np.maximum(1 - leverages, 1e-13)


def _select_ridge_penalty(residuals: np.ndarray) -> int:
    """Return the index of the best penalty, given validation residuals of shape (n_rows, n_penalties)."""
    errors = (residuals**2).sum(axis=0)
    return 0 if errors[0] * (1 - _MIN_RELATIVE_GAIN) <= errors.min() else int(errors.argmin())


def _fit_ridge(matrix: np.ndarray, training: TrainingSet) -> tuple[np.ndarray, float]:
    """Return the coefficients, of shape (n_features,), and the intercept. ``matrix`` has the rows of ``training``.

    The penalty is selected by leave-one-out error, or by grouped cross-validation if the rows are dependent.
    """
    target = training.target
    ridge = Ridge(matrix, target)
    if training.is_independent:
        residuals = ridge.compute_loo_residuals(slice(None, None, matrix.size // _MAX_LOO_ELEMENTS + 1))
    else:
        folds = training.assign_inner_folds(_N_RIDGE_FOLDS)
        n_folds = 1 if matrix.size > _MAX_CROSS_VALIDATED_ELEMENTS else _N_RIDGE_FOLDS
        fold_residuals = []
        for fold in np.unique(folds)[:n_folds]:
            in_fold = folds == fold
            inner = Ridge(matrix[~in_fold], target[~in_fold])
            fold_residuals.append(target[in_fold, None] - matrix[in_fold] @ inner.coefficients - inner.intercepts)
        residuals = np.vstack(fold_residuals)
    best = _select_ridge_penalty(residuals)
    return ridge.coefficients[:, best], float(ridge.intercepts[best])


class _PenaltyTrial(NamedTuple):
    loss: float  # On the inner validation rows.
    penalties: np.ndarray
    coefficients: np.ndarray  # From the last inner fold, as a warm start for the final fit.


def _tune_logistic_penalty(X: np.ndarray, y: np.ndarray, n_classes: int, folds: np.ndarray) -> _PenaltyTrial:
    """Increase or decrease the logistic penalty for as long as the inner validation loss falls."""
    n_folds = _N_LOGISTIC_FOLDS if len(X) < _MAX_ROWS_FOR_ALL_FOLDS else 1
    validation_masks = [folds == fold for fold in np.unique(folds)[:n_folds]]
    problems = [LogisticProblem(X[~mask], y[~mask], n_classes) for mask in validation_masks]
    warm_starts: list[np.ndarray | None] = [None] * len(problems)

    @cache
    def try_penalty(exponent: int) -> _PenaltyTrial:
        penalties = np.append(np.full(X.shape[1] - 1, _PENALTY_BASE**exponent), 0)
        loss = 0.0
        for fold, mask in enumerate(validation_masks):
            coefficients = problems[fold].solve(penalties, _TUNING_ITERATIONS, warm_starts[fold]).coefficients
            warm_starts[fold] = coefficients
            loss += compute_log_loss(compute_softmax(X[mask] @ coefficients.astype(X.dtype)), y[mask])
        return _PenaltyTrial(loss, penalties, coefficients)

    exponent = 1
    direction = -1 if try_penalty(1).loss > try_penalty(0).loss else 1
    while (
        exponent + direction in _PENALTY_EXPONENTS
        and try_penalty(exponent + direction).loss < _MAX_LOSS_RATIO * try_penalty(exponent).loss
    ):
        exponent += direction
    return try_penalty(exponent)
