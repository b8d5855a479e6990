"""Wilson intervals for classification scores, each taken as a proportion p of its range.

The *effective sample size* is the number of independent binary trials whose proportion would have the score's bootstrap
variance: p (1 - p) / variance (Korn and Graubard, 1998). For the error rate of independent rows, it is the
row count. At p = 0 or 1 the variance is 0, and the number of blocks that the score depends on is used.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from knnpipe.scoring.bounds import compute_wilson_bounds
from knnpipe.scoring.scores import PER_CLASS_SCORES, ScoringContext
from knnpipe.scoring.statistics import MIN_PROBABILITY, ScoreStatistics
from knnpipe.utils.moments import compute_nanstd

_ENDPOINT_TOLERANCE = 1e-12  # A proportion this close to 0 or 1 differs from it by rounding error.


@dataclass
class ProportionIntervals:
    """The confidence bounds of one model's classification scores."""

    scoring: ScoringContext
    observed: ScoreStatistics  # Of the test rows, under one class weighting.
    resampled: ScoreStatistics  # Of their bootstrap replicates.
    blocks: np.ndarray  # (n_rows,)
    critical_value: float

    def compute_bounds(self, name: str, estimate: float, replicates: np.ndarray) -> np.ndarray:
        """Return the lower and the upper bound of the built-in score ``name``.

        A small class whose rows are all right or all wrong adds no bootstrap variance to a sum over classes. The bounds
        therefore also include the effect of moving any one class's term to its own bound.
        """
        maximum = self._get_maximum(name)
        bounds = maximum * self._compute_wilson_bounds(estimate / maximum, replicates / maximum, self._block_count)
        if name not in (*PER_CLASS_SCORES, "balanced_accuracy", "cost"):
            return bounds
        term_name = name if name in PER_CLASS_SCORES else "sensitivity"
        terms = getattr(self.observed, term_name).ravel()
        term_replicates = getattr(self.resampled, term_name).reshape(len(terms), -1)
        term_bounds = self._compute_wilson_bounds(terms, term_replicates, self._count_class_blocks(term_name))
        shifts = np.nan_to_num((term_bounds - terms) * self._compute_class_coefficients(name, terms))
        return np.array([min(bounds[0], estimate + shifts.min()), max(bounds[1], estimate + shifts.max())])

    def compute_perturbed_bounds(self, name: str) -> np.ndarray:
        """Return bounds for a user's score whose replicates are all equal, as they are if no row is misclassified.

        For one class at a time, as many rows change between right and wrong as the Wilson bound of 0 errors allows.
        """
        target, prediction = self.observed.target, self.observed.prediction
        scores = []
        for label in np.unique(target):
            rows = np.flatnonzero(target == label)
            _, error_rate = compute_wilson_bounds(0, self._target_block_counts[0][label], self.critical_value)
            rows = rows[: int(np.ceil(error_rate * len(rows)))]
            predicted = prediction.predicted.copy()
            predicted[0, rows] = np.where(predicted[0, rows] == label, (label + 1) % self.scoring.n_classes, label)
            scores.append(self.scoring.compute_score(target, replace(prediction, predicted=predicted), name))
        return np.array([np.fmin.reduce(scores), np.fmax.reduce(scores)])

    def _compute_wilson_bounds(
        self, proportion: float | np.ndarray, replicates: np.ndarray, block_count: int | np.ndarray
    ) -> np.ndarray:
        proportion = np.clip(proportion, 0, 1)
        trial_variance = proportion * (1 - proportion)
        effective_size = trial_variance / compute_nanstd(replicates, -1) ** 2
        sample_size = np.where(trial_variance > _ENDPOINT_TOLERANCE, effective_size, block_count)
        return compute_wilson_bounds(proportion, sample_size, self.critical_value)

    def _get_maximum(self, name: str) -> float:
        """Return the largest possible value of the score ``name``."""
        maxima = {
            "log_loss": -np.log(MIN_PROBABILITY),
            "brier": 1 if self.scoring.positive >= 0 else 2,
            "cost": max(self.scoring.miss_cost or 1, 1),
        }
        return maxima.get(name, 1)

    def _compute_class_coefficients(self, name: str, terms: np.ndarray) -> np.ndarray:
        """Return the derivative of the score ``name`` with respect to each class's term."""
        is_positive = np.arange(len(terms)) == self.scoring.positive
        if name == "cost":
            prevalence = self.observed.class_counts.ravel() / self.observed.total_weight
            return -prevalence * np.where(is_positive, self.scoring.miss_cost or 1, 1)
        if is_positive.any() and name in PER_CLASS_SCORES:
            return 1.0 * is_positive
        is_averaged = ~np.isnan(terms)
        is_averaged[list(self.scoring.rare_classes)] = False
        return is_averaged / is_averaged.sum()

    def _count_class_blocks(self, name: str) -> np.ndarray:
        """Return, for each class, the number of blocks that have a row in the denominator of the score ``name``."""
        with_class, with_other_class = self._target_block_counts
        if name == "precision":
            with_prediction, _ = self._count_label_blocks(self.observed.prediction.predicted[0])
            return np.where(with_prediction > 0, with_prediction, with_class)
        if name == "roc_auc":
            # The effective sample size that the variance of Newcombe (2006) gives at an area of 0 or 1.
            return 4 * with_class * with_other_class / (with_class + with_other_class + 2)
        return with_other_class if name == "specificity" else with_class

    @cached_property
    def _block_count(self) -> int:
        return int(self.blocks.max()) + 1

    @cached_property
    def _target_block_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return self._count_label_blocks(self.observed.target)

    def _count_label_blocks(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each class, the numbers of blocks that contain it and that contain another, in ``labels``."""
        n_classes = self.scoring.n_classes
        blocks, classes = np.divmod(np.unique(self.blocks.astype(np.int64) * n_classes + labels), n_classes)
        is_only_class = np.bincount(blocks)[blocks] == 1
        single_class_counts = np.bincount(classes[is_only_class], minlength=n_classes)
        return np.bincount(classes, minlength=n_classes), self._block_count - single_class_counts
