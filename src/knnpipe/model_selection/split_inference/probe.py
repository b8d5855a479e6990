"""Measure how much a random split understates the loss, with a cheap probe model on a bounded sample.

The probe predicts the mean, or fits an additive ridge regression. It may then add a local correction: the mean residual
of the row's group, or of its nearest neighbors. A split's loss is the cross-validated RMSE of the best variant. The
*loss ratio* is the loss under a candidate split divided by the loss under a random one.
"""

from collections.abc import Callable, Sequence

import numpy as np

from knnpipe.model_selection.split_inference.variables import Variable, encode_column, factorize_values
from knnpipe.utils import blas
from knnpipe.utils.groups import shuffle_groups

MAX_PROBE_ROWS = 1500
_MAX_FEATURES = 24
_MIN_SAMPLED_GROUPS = 60
_FOLD_COUNT = 5
_NEIGHBOR_COUNT = 5
_MAX_BASIS_SIZE = 72  # Shared among the numeric features' piecewise linear effects.
_MAX_INTERVALS = 8
_ALPHAS = (3, 0.03)
_NEGLIGIBLE_ERROR = 1e-4  # As a fraction of the variance. It keeps the ratio of two near-zero losses at 1.

# (training mask, training residuals) -> the predicted residuals of the other rows.
type Correction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Probe:
    """The probe model for one target. Group samples assume that the rows are in random order."""

    def __init__(self, columns: Sequence[Variable], target: Variable) -> None:
        features = [column for column in columns if column.is_feature and column.name != target.name]
        self.features = features[:: len(features) // (_MAX_FEATURES + 1) + 1]
        self.target = target
        self._encoded: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def measure_groups(self, codes: np.ndarray, is_ordered: bool = False) -> float:
        """Return the loss ratio of a grouped split. With ``is_ordered``, a new code's effect is interpolated."""
        shuffled_codes = shuffle_groups(codes, seed=0)
        group_count = max(_MIN_SAMPLED_GROUPS, 1.1 * MAX_PROBE_ROWS * (codes.max() + 1) / len(codes))
        rows = np.flatnonzero(shuffled_codes < group_count)[:MAX_PROBE_ROWS]
        groups = factorize_values(codes[rows])

        def predict_group_mean(is_training: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            training_groups, indices, counts = np.unique(groups[is_training], return_inverse=True, return_counts=True)
            queries = groups[~is_training]
            means = [np.bincount(indices, column) / (counts + 0.5) for column in residuals.T]
            effects = np.column_stack([np.interp(queries, training_groups, column) for column in means])
            return effects if is_ordered else effects * np.isin(queries, training_groups)[:, None]

        folds = factorize_values(shuffled_codes[rows]) % _FOLD_COUNT
        if is_ordered:  # The extremes stay in training, since extrapolation is hard for any numeric feature.
            folds[(groups == 0) | (groups == groups.max())] = -1
        return self._compare_splits(rows, folds, predict_group_mean)

    def measure_blocks(self, rows: np.ndarray) -> float:
        """Return the loss ratio of contiguous blocks of ``rows``, which are in order and at most `MAX_PROBE_ROWS`."""
        encoded = [encode_column(feature.take(rows)) for feature in self.features]
        points = np.column_stack([block / (block.std() or 1) / block.shape[1] ** 0.5 for block in encoded])
        distance = blas.import_library("scipy.spatial.distance")
        distances = distance.cdist(points, points, "sqeuclidean")

        def predict_neighbor_mean(is_training: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            neighbors = np.argpartition(distances[~is_training][:, is_training], _NEIGHBOR_COUNT)
            return residuals[neighbors[:, :_NEIGHBOR_COUNT]].mean(axis=1)

        folds = np.arange(len(rows)) * _FOLD_COUNT // len(rows)
        return self._compare_splits(rows, folds, predict_neighbor_mean)

    def compute_residuals(self, rows: np.ndarray) -> np.ndarray:
        """Return the additive model's training residuals, of shape (rows, outputs)."""
        basis, targets = self._encode_rows(rows)
        with blas.limit_threads():
            return targets - _predict_ridge(basis, targets, np.ones(len(rows), bool))[0]

    def _encode_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the basis and the targets. The last result is cached, as a small table has only one sample."""
        if self._encoded is None or not np.array_equal(self._encoded[0], rows):
            interval_count = min(_MAX_INTERVALS, _MAX_BASIS_SIZE // max(len(self.features), 1))
            blocks = [_expand_feature(feature.take(rows), interval_count) for feature in self.features]
            basis = np.column_stack([np.empty((len(rows), 0)), *blocks])
            self._encoded = rows, basis, encode_column(self.target.take(rows))
        return self._encoded[1:]

    def _compare_splits(self, rows: np.ndarray, folds: np.ndarray, correct: Correction) -> float:
        basis, targets = self._encode_rows(rows)
        floor = _NEGLIGIBLE_ERROR * targets.var(axis=0).sum()
        is_validated = folds >= 0
        if not floor or len(np.unique(folds[is_validated])) < 2:
            return 1.0
        random_folds = folds.copy()
        random_folds[is_validated] = np.random.default_rng(0).permutation(folds[is_validated])
        with blas.limit_threads():
            candidate_error, random_error = (
                _cross_validate(basis, targets, assignment, correct) + floor for assignment in (folds, random_folds)
            )
        return round((candidate_error / random_error) ** 0.5, 6)


def _expand_feature(feature: Variable, interval_count: int) -> np.ndarray:
    """Return one-hot columns, or one ramp from 0 to 1 for each interval between the feature's quantiles."""
    encoded = encode_column(feature)
    if feature.is_categorical:
        return encoded
    knots = np.unique(np.quantile(encoded, np.linspace(0, 1, interval_count + 1)))
    return ((encoded - knots[:-1]) / np.diff(knots)).clip(0, 1)


def _predict_ridge(basis: np.ndarray, targets: np.ndarray, is_training: np.ndarray) -> list[np.ndarray]:
    """Fit on the training rows, and return the predictions of all rows for each of `_ALPHAS`."""
    centered = basis - basis[is_training].mean(axis=0)
    training, mean = centered[is_training], targets[is_training].mean(axis=0)
    gram, moments = training.T @ training, training.T @ (targets[is_training] - mean)
    return [mean + centered @ np.linalg.solve(gram + alpha * np.eye(len(gram)), moments) for alpha in _ALPHAS]


def _cross_validate(basis: np.ndarray, targets: np.ndarray, folds: np.ndarray, correct: Correction) -> float:
    """Return the mean squared error of the probe's best variant. Rows of fold -1 always train."""
    errors = []
    for fold in np.unique(folds[folds >= 0]):
        is_training = folds != fold
        predictions = [targets[is_training].mean(axis=0), *_predict_ridge(basis, targets, is_training)]
        residuals = np.hstack([targets - prediction for prediction in predictions])
        corrections = correct(is_training, residuals[is_training])
        remainders = residuals[~is_training] - np.multiply.outer([0, 0.5, 1], corrections)
        errors.append((remainders**2).sum(axis=1).reshape(-1, targets.shape[1]).sum(axis=1))
    return float(np.sum(errors, axis=0).min()) / len(targets)
