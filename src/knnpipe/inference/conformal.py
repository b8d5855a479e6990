"""Split conformal prediction intervals and sets, calibrated on out-of-fold predictions.

The nonconformity score is ``|residual| / (error_scale + scale)`` in regression, and one minus the true class's
probability in classification. Class sets are label-conditional (Mondrian). See Vovk, Gammerman and Shafer,
*Algorithmic Learning in a Random World* (2005).
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.errors import SettingsError
from knnpipe.models.base import Samples
from knnpipe.models.prediction import Prediction

COVERAGE_LEVELS = (0.5, 0.8, 0.9, 0.95)
_MAX_SET_ELEMENTS = 2**22  # Prediction sets are dense, so coverage is measured on a subsample above this size.
# A row is out of distribution if its nearest distance exceeds this multiple of this quantile of the validation rows'.
_DISTANCE_FACTOR = 2
_DISTANCE_QUANTILE = 0.99


@dataclass(frozen=True)
class ConformalCalibration:
    """The nonconformity scores of one model's calibration rows."""

    nonconformity_scores: np.ndarray  # In ascending order.
    labels: np.ndarray  # Each score's class. If it is empty, all classes share one threshold.
    periods: np.ndarray  # Each score's fold, if the rows are in time order.
    rows_per_group: float  # The finite-sample correction counts a group as one observation.
    scale: float  # Half the mean absolute residual, which is added to every row's error_scale.
    class_weights: np.ndarray  # Those of the model's vote. It is empty for regression.
    max_nearest_distance: float  # A row whose nearest training row is beyond this is out of distribution.

    def can_cover(self, level: float) -> bool:
        """Return whether there are enough scores for the coverage ``level``."""
        return _has_finite_quantile(len(self.nonconformity_scores), level)

    def predict_interval(self, prediction: Prediction, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bound, for the coverage ``level``."""
        half_width = self._compute_marginal_threshold(level) * (prediction.error_scale + self.scale)
        return prediction.predicted[0] - half_width, prediction.predicted[0] + half_width

    def predict_sets(self, prediction: Prediction, values: np.ndarray, level: float) -> np.ndarray:
        """Return a mask of shape (n_rows, n_classes) of the prediction sets, which include the predicted class.

        ``values`` holds the predicted rows' features, which break ties between equal probabilities.
        """
        probabilities = self._apply_class_weights(prediction).to_probability_matrix(len(self.class_weights))
        is_member = 1 - probabilities + _compute_jitter(values)[:, None] <= self._compute_class_thresholds(level)
        is_member[np.arange(len(probabilities)), prediction.predicted[0]] = True
        return is_member

    def measure_coverage(self, prediction: Prediction, target: np.ndarray, samples: Samples) -> np.ndarray:
        """Return totals over the predicted ``samples``, of shape (len(COVERAGE_LEVELS), 3).

        They are the row count, the count of targets within their interval or set, and the total width or set size.
        A level for which there are too few calibration rows has NaN.
        """
        n_classes = len(self.class_weights)
        stride = len(target) * n_classes // _MAX_SET_ELEMENTS + 1
        prediction = prediction.filter_rows(np.arange(len(target)) % stride == 0)
        target = target[::stride]
        coverage = np.full((len(COVERAGE_LEVELS), 3), np.nan)
        for index, level in enumerate(filter(self.can_cover, COVERAGE_LEVELS)):
            if n_classes:
                is_member = self.predict_sets(prediction, samples.values[samples.rows[::stride]], level)
                is_target = target[:, None] == np.arange(n_classes)
                coverage[index] = len(target), (is_member & is_target).sum(), is_member.sum()
            else:
                lower, upper = self.predict_interval(prediction, level)
                coverage[index] = len(target), ((lower <= target) & (target <= upper)).sum(), (upper - lower).sum()
        return coverage

    def add_rows(self, prediction: Prediction, dataset: Dataset, rows: np.ndarray, periods: np.ndarray | None) -> Self:
        """Return a calibration that also has the scores of ``rows``. Their ``periods`` follow the existing ones."""
        labels, all_periods, target = self.labels, self.periods, dataset.target[rows]
        if len(self.class_weights):
            probabilities = self._apply_class_weights(prediction).get_class_probability(target)
            new_scores = 1 - probabilities + _compute_jitter(dataset.values[rows])
        else:
            new_scores = np.abs(target - prediction.predicted[0]) / (prediction.error_scale + self.scale)
        scores = np.append(self.nonconformity_scores, new_scores)
        order = np.argsort(scores, kind="stable")
        if len(self.class_weights):
            labels = np.append(labels, target)[order]
        if periods is not None:
            all_periods = np.append(self.periods, periods + self.periods.max(initial=-1) + 1)[order]
        return replace(self, nonconformity_scores=scores[order], labels=labels, periods=all_periods)

    def _compute_marginal_threshold(self, level: float) -> float:
        if not 0 < level < 1:
            raise SettingsError(f"interval is {level:g}, but must be between 0 and 1, such as 0.9.")
        n_scores = len(self.nonconformity_scores)
        if not self.can_cover(level):
            max_level = math.floor(1e4 * n_scores / (n_scores + 1)) / 1e4
            raise SettingsError(f"interval is {level:g}, but {n_scores} validation rows support at most {max_level:g}.")
        return self._compute_threshold(np.ones(n_scores, bool), level)

    def _compute_class_thresholds(self, level: float) -> np.ndarray:
        """Return each class's threshold. For a class with too few rows, it is at least the marginal threshold."""
        thresholds = np.full(len(self.class_weights), self._compute_marginal_threshold(level))
        for label in np.unique(self.labels):
            is_in_class = self.labels == label
            threshold = self._compute_threshold(is_in_class, level)
            has_enough_rows = _has_finite_quantile(int(is_in_class.sum()), level)
            thresholds[label] = threshold if has_enough_rows else max(threshold, thresholds[label])
        return thresholds

    def _compute_threshold(self, is_used: np.ndarray, level: float) -> float:
        """Return the quantile of the used scores or, to allow for drift, that of their worst period if it is larger."""
        threshold = self._compute_quantile(self.nonconformity_scores[is_used], level)
        for period in np.unique(self.periods):
            scores = self.nonconformity_scores[is_used & (self.periods == period)]
            if len(scores) * (1 - level) >= 1:
                threshold = max(threshold, self._compute_quantile(scores, level))
        return threshold

    def _compute_quantile(self, sorted_scores: np.ndarray, level: float) -> float:
        rank = math.ceil((len(sorted_scores) + self.rows_per_group) * level)
        return float(sorted_scores[min(rank, len(sorted_scores)) - 1])

    def _apply_class_weights(self, prediction: Prediction) -> Prediction:
        weighted = prediction.entry_probabilities * self.class_weights[prediction.entry_classes]
        row_sums = np.bincount(prediction.entry_rows, weighted)
        return replace(prediction, entry_probabilities=weighted / row_sums[prediction.entry_rows])


def _has_finite_quantile(n_scores: int, level: float) -> bool:
    """Return whether the rank of the conformal quantile at ``level`` is at most ``n_scores``."""
    return math.ceil((n_scores + 1) * level) <= n_scores


def _compute_jitter(values: np.ndarray) -> np.ndarray:
    """Return a small pseudo-random tie-breaker for each row, which is a hash of its values and thus reproducible.

    K votes yield so few distinct probabilities that, without it, coverage would be far above the nominal level.
    """
    projections = np.einsum("ij,j->i", np.nan_to_num(values), 1 + np.sqrt(np.arange(2, values.shape[1] + 2)) % 1)
    return 1e-7 * (np.frexp(projections)[0] * 1234567.891 % 1)


def fit_conformal_calibration(
    prediction: Prediction, dataset: Dataset, rows: np.ndarray, class_weights: np.ndarray, periods: np.ndarray | None
) -> ConformalCalibration:
    """Calibrate a model on its out-of-fold predictions.

    Parameters
    ----------
    prediction : Prediction
        The out-of-fold predictions for ``rows``.
    dataset : Dataset
    rows : ndarray of shape (n_rows,)
        Indices into ``dataset``.
    class_weights : ndarray of shape (n_classes,)
        Empty for regression.
    periods : ndarray of shape (n_rows,) or None
        Each row's fold, if the folds are in time order.
    """
    distances = prediction.nearest_distance[prediction.nearest_distance > 0]
    distance_quantile = float(np.quantile(distances, _DISTANCE_QUANTILE)) if len(distances) else 0.0
    mean_residual = 0.0 if len(class_weights) else float(np.abs(dataset.target[rows] - prediction.predicted[0]).mean())
    calibration = ConformalCalibration(
        nonconformity_scores=np.empty(0),
        labels=np.empty(0, np.int32),
        periods=np.empty(0, np.int32),
        rows_per_group=1.0 if dataset.groups is None else len(rows) / len(np.unique(dataset.groups[rows])),
        scale=mean_residual / 2 or 1e-300,
        class_weights=class_weights,
        max_nearest_distance=_DISTANCE_FACTOR * distance_quantile,
    )
    return calibration.add_rows(prediction, dataset, rows, periods)
