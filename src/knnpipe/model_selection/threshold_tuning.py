"""Tune each candidate's decision threshold on its pooled out-of-fold probabilities.

For ``miss_cost``, the threshold minimizes the pooled cost. For ``min_sensitivity``, it is an order statistic: a new
positive row falls below the r-th lowest of n exchangeable positive rows with probability at most r / (n + 1). Rows of
one group are not exchangeable with a new group's, and selecting by specificity favors a candidate whose r-th lowest
probability is high by chance. A jackknife over the groups, which repeats the selection, counts the misses that these
two effects add, and r is (1 − min_sensitivity) × (n + 1) less that count.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple, Self

import numpy as np

from knnpipe.model_selection.probability_scale import (
    ProbabilityTable,
    compute_positive_probabilities,
    convert_scale,
    estimate_scale,
)
from knnpipe.models.prediction import Prediction
from knnpipe.scoring.scores import PROBABILITY_SCORES, ScoringContext

_MAX_SAMPLED_POSITIVES = 2000  # Per fold, for choosing r. The threshold itself is taken from all rows.
_MAX_JACKKNIFE_RANKS = 32
_ANY_NONZERO_THRESHOLD = 1e-12
_MAX_THRESHOLD = 0.999999
_ROUND_DOWN = Context(prec=6, rounding=ROUND_FLOOR)  # To the digits of summary.json, without losing a positive row.
_TIE_REJECTION_FACTOR = 1 + 2e-5  # It exceeds the effect of `_ROUND_DOWN`.
_COUNT_TOLERANCE = 1e-6  # For example, (1 − 0.9) × 30 is below 3 in floating point.


class FoldProbabilities(NamedTuple):
    """What threshold tuning needs of one candidate in one fold."""

    validation: ProbabilityTable
    training: ProbabilityTable
    positive_probabilities: np.ndarray  # Of a sample of the positive validation rows, the same for every candidate.
    positive_groups: np.ndarray


@dataclass(frozen=True)
class TunedThreshold:
    """A candidate's threshold, on the mean of the probability scales of its folds."""

    value: float
    fold_scales: np.ndarray  # (n_folds, n_quantiles)
    # The fraction of the positive rows that no threshold finds, beyond what ``min_sensitivity`` allows.
    sensitivity_deficit: float = 0.0

    def convert_to(self, scale: np.ndarray) -> float:
        """Return the threshold for a fit that has ``scale``."""
        mean_scale = self.fold_scales.mean(axis=0)
        threshold = float(convert_scale(self.value, mean_scale, scale))
        # Duplicate rows can tie over many quantiles. They are rejected if their mid-rank is, as in the pooled folds.
        if np.count_nonzero(scale == threshold) > 1 and convert_scale(threshold, scale, mean_scale) < self.value:
            threshold *= _TIE_REJECTION_FACTOR
        return min(float(_ROUND_DOWN.create_decimal(repr(threshold))), _MAX_THRESHOLD) or _ANY_NONZERO_THRESHOLD

    @property
    def fold_values(self) -> np.ndarray:
        """The threshold for each fold's fit."""
        return np.array([self.convert_to(scale) for scale in self.fold_scales])


@dataclass(frozen=True)
class PooledProbabilities:
    """A candidate's out-of-fold probabilities, on the mean scale of its folds."""

    fold_scales: np.ndarray
    values: np.ndarray  # The distinct probabilities in ascending order, from 0.
    # (n_values + 1,) the rows below each value, and then all rows.
    false_negatives: np.ndarray
    true_negatives: np.ndarray
    sampled_positives: np.ndarray  # The probabilities of the sampled positive rows.

    @classmethod
    def from_folds(cls, model: str, folds: Sequence[FoldProbabilities], positive: int) -> Self:
        scales = np.array([estimate_scale(model, fold.training, positive) for fold in folds])

        def pool_folds(arrays: Iterable[np.ndarray]) -> np.ndarray:
            mean_scale = scales.mean(axis=0)
            converted = [convert_scale(array, scale, mean_scale) for array, scale in zip(arrays, scales, strict=True)]
            return np.concatenate(converted)

        probabilities = pool_folds(fold.validation.probabilities for fold in folds)
        values = np.unique(np.append(probabilities, 0))
        bins = np.searchsorted(values, probabilities, "right")
        counts = np.concatenate([fold.validation.counts for fold in folds])
        is_positive = np.concatenate([fold.validation.target for fold in folds]) == positive
        false_negatives = np.bincount(bins, counts * is_positive, len(values) + 1).cumsum()
        true_negatives = np.bincount(bins, counts * ~is_positive, len(values) + 1).cumsum()
        sampled_positives = pool_folds(fold.positive_probabilities for fold in folds)
        return cls(scales, values, false_negatives, true_negatives, sampled_positives)

    def minimize_cost(self, miss_cost: float) -> TunedThreshold:
        """Return the threshold with the lowest cost. Among equal costs, it is the middle one."""
        costs = miss_cost * self.false_negatives - self.true_negatives
        stop = -1 if self.values[-1] >= _MAX_THRESHOLD else None  # No threshold rejects a probability of 1.
        costs = costs[1:stop]
        minima = 1 + np.flatnonzero(costs <= costs.min() + _COUNT_TOLERANCE)
        return TunedThreshold(self._get_midpoint(minima[len(minima) // 2]), self.fold_scales)

    def limit_miss_rate(self, max_miss_rate: float) -> TunedThreshold:
        """Return the highest threshold that misses at most that fraction of the positive rows, or else the lowest."""
        n_positives = max(self.false_negatives[-1], 1)
        max_misses = max_miss_rate * n_positives + _COUNT_TOLERANCE
        index = max(int(np.searchsorted(self.false_negatives, max_misses, "right")) - 1, 1)
        deficit = max(self.false_negatives[index] - max_misses, 0) / n_positives
        return TunedThreshold(self._get_midpoint(index), self.fold_scales, deficit)

    def rate_sampled_positives(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sampled positive rows' probabilities, and the true negatives with each as the threshold."""
        return self.sampled_positives, self.true_negatives[np.searchsorted(self.values, self.sampled_positives)]

    def _get_midpoint(self, index: int) -> float:
        """Return a threshold between ``values[index]`` and the next lower value, clear of any tie at either."""
        return float(np.append(self.values, 1)[index - 1 : index + 1].mean())


def collect_fold_probabilities(
    validation: tuple[np.ndarray, Prediction],
    training: tuple[np.ndarray, Prediction],
    rows: np.ndarray,
    groups: np.ndarray,
    scoring: ScoringContext,
) -> FoldProbabilities:
    """Condense a fold's (target, prediction) pairs. ``rows`` and ``groups`` are those of the validation rows."""
    target, prediction = validation
    probabilities, other_classes = compute_positive_probabilities(prediction, scoring.n_classes, scoring.positive)
    order = np.argsort(rows)
    positives = order[target[order] == scoring.positive]
    sampled = positives[:: len(positives) // _MAX_SAMPLED_POSITIVES + 1]
    return FoldProbabilities(
        ProbabilityTable.from_rows(probabilities, other_classes, target),
        tabulate_prediction(*training, scoring),
        probabilities[sampled],
        groups[sampled],
    )


def tabulate_prediction(target: np.ndarray, prediction: Prediction, scoring: ScoringContext) -> ProbabilityTable:
    probabilities, other_classes = compute_positive_probabilities(prediction, scoring.n_classes, scoring.positive)
    return ProbabilityTable.from_rows(probabilities, other_classes, target)


def choose_max_miss_rate(
    candidates: Iterable[PooledProbabilities], groups: np.ndarray, min_sensitivity: float
) -> float:
    """Return the fraction of the positive validation rows that a threshold may miss, (r − 1) / n.

    ``candidates`` are those among which one is selected. ``groups`` has the group of each sampled positive row.
    """
    max_misses = (1 - min_sensitivity) * (len(groups) + 1) + _COUNT_TOLERANCE
    if max_misses < 2 or len(groups) < 2:
        return 0.0
    probabilities, true_negatives = np.stack([pooled.rate_sampled_positives() for pooled in candidates], axis=1)
    jackknife = _SelectionJackknife(probabilities, true_negatives, groups)
    # At one rank, the count is lowest just when one candidate is far ahead by chance, so nearby ranks are averaged.
    max_rank = min(2 * math.floor(max_misses), len(groups) - 1)
    ranks = range(1, max_rank + 1, math.ceil(max_rank / _MAX_JACKKNIFE_RANKS))
    rank = math.floor(max_misses - np.mean([jackknife.count_excess_misses(rank) for rank in ranks]))
    return max(rank - 1, 0) / len(groups)


class _SelectionJackknife:
    """Repeats the tuning and the selection without each group. Both matrices are (n_candidates, n_positives)."""

    def __init__(self, probabilities: np.ndarray, true_negatives: np.ndarray, groups: np.ndarray) -> None:
        self._probabilities = probabilities
        self._groups = np.unique(groups, return_inverse=True)[1]
        order = np.argsort(probabilities, axis=1, kind="stable")
        self._thresholds = np.take_along_axis(probabilities, order, axis=1)
        self._sorted_groups = self._groups[order]
        # A threshold of 0 is infeasible. Such candidates rank last, by the positive rows that they cannot find.
        n_zeros = (probabilities == 0).sum(axis=1, keepdims=True)
        self._min_misses = int(n_zeros.min())
        self._objectives = np.where(self._thresholds > 0, np.take_along_axis(true_negatives, order, axis=1), -n_zeros)
        # For each sorted row, the number of lower rows that are in other groups.
        by_group = np.argsort(self._sorted_groups, axis=1, kind="stable")
        grouped = np.sort(self._groups)
        rank_in_group = np.arange(len(grouped)) - np.searchsorted(grouped, grouped)
        self._n_lower = np.empty_like(by_group)
        np.put_along_axis(self._n_lower, by_group, by_group - rank_in_group, axis=1)

    def count_excess_misses(self, rank: int) -> int:
        """Count the misses when the threshold is the ``rank``-th lowest row of the other groups, beyond ``rank``."""
        n_groups, n_rows = self._groups.max() + 1, len(self._groups)
        pairs = zip(self._sorted_groups, self._n_lower < rank, strict=True)
        n_skipped = np.array([np.bincount(groups[is_lower], minlength=n_groups) for groups, is_lower in pairs])
        indices = np.minimum(rank - 1 + n_skipped, n_rows - 1)  # (n_candidates, n_groups)
        selected = np.take_along_axis(self._objectives, indices, axis=1).argmax(axis=0)[self._groups]
        thresholds = self._thresholds[selected, indices[selected, self._groups]]
        probabilities = self._probabilities[selected, np.arange(n_rows)]
        n_misses = int(np.count_nonzero((probabilities < thresholds) | (probabilities == 0)))
        return max(n_misses - max(rank, self._min_misses), 0)


def rescore_at_threshold(
    scores: np.ndarray, table: ProbabilityTable, threshold: float, scoring: ScoringContext
) -> np.ndarray:
    """Return ``scores``, of shape (n_scores,), with those of the predicted classes recomputed at ``threshold``."""
    target, predicted = table.classify_rows(threshold, scoring.positive)
    names = [name for name in scoring.names if name not in PROBABILITY_SCORES]
    rescored = scores.copy()
    new_scores = scoring.compute_scores(target, Prediction.from_values(predicted), names, allow_failure=True)
    rescored[np.isin(scoring.names, names)] = new_scores[0, :, 0]
    return rescored
