"""95% confidence intervals for test scores and their paired differences, from one block bootstrap.

- Built-in classification scores have Wilson intervals at the effective sample size. The differences of those that count
  predicted classes have MOVER intervals, as does a difference from a score whose replicates are all equal.
- The MSE, the RMSE and the MAE have studentized bootstrap intervals.
- Every other score and difference has an expanded percentile interval.

A classification score has a known range, and is often at one end of it, where every replicate is equal. Wilson's
interval has a positive width there. A regression loss is skewed, which the studentized bootstrap corrects. A user's
score has no known range, and may not be smooth enough to studentize. `knnpipe.scoring.bounds` has the formulas.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnpipe.models.prediction import Prediction
from knnpipe.scoring.bootstrap import draw_bootstrap
from knnpipe.scoring.bounds import (
    compute_critical_value,
    compute_mover_bounds,
    compute_percentile_bounds,
    compute_studentized_bounds,
)
from knnpipe.scoring.proportions import ProportionIntervals
from knnpipe.scoring.scores import SCORES, ScoringContext

_MIN_BLOCKS = 5  # With fewer test blocks, the bounds are NaN.
_N_REPLICATES = 1000
_LARGE_TEST_ROWS = 2000  # Above this count, intervals are narrow and replicates are slow, so fewer are drawn.
_N_LARGE_TEST_REPLICATES = 400
# A user's score takes one Python call per replicate. These replace the two counts above.
_N_USER_SCORE_REPLICATES = 400
_N_LARGE_TEST_USER_SCORE_REPLICATES = 200
# Outer folds share training rows, so their errors are correlated. The factor is from benchmarks/interval_coverage.py.
_NESTED_VARIANCE = 1.5
_LOSS_EXPONENTS = {"mse": 2, "mae": 1}  # The scores that have studentized intervals.
# Two models' values of these are so highly correlated that MOVER would be up to twice as wide as needed.
_PROBABILITY_SCORES = ("roc_auc", "average_precision", "log_loss", "brier")


class ValidationResiduals(NamedTuple):
    """A regression model's out-of-fold residuals. A small test often lacks the rare large errors that these have."""

    residuals: np.ndarray
    blocks: np.ndarray


@dataclass(frozen=True)
class ResampledScore:
    """One score of one model, with what is needed to compare it with another on the same replicates."""

    interval: np.ndarray  # The estimate, the lower bound and the upper bound.
    replicates: np.ndarray  # (n_replicates,)
    critical_value: float  # NaN if there are too few blocks for an interval.
    variance_factor: float  # The ratio of the estimate's variance to that of `replicates`.
    uses_mover: bool  # Whether a difference's bounds are always computed from those of `interval`.

    def compute_difference(self, other: ResampledScore) -> np.ndarray:
        """Return this score minus ``other``, and the bounds of the paired interval."""
        difference = self.interval[0] - other.interval[0]
        if np.isnan(self.critical_value):
            return np.array([difference, np.nan, np.nan])
        if self.uses_mover or _is_constant(self.replicates) or _is_constant(other.replicates):
            correlation = _compute_correlation(self.replicates, other.replicates)
            return _build_interval(difference, compute_mover_bounds(self.interval, other.interval, correlation))
        bounds = compute_percentile_bounds(self.replicates - other.replicates, self.critical_value)
        return _build_interval(difference, bounds, self.variance_factor)


class BlockBootstrap:
    """Bootstrap replicates of test rows, which models share so that their differences are paired.

    See `compute_score_intervals` for the parameters. ``is_nested`` says that the rows are pooled from outer folds.
    """

    def __init__(
        self, scoring: ScoringContext, target: np.ndarray, blocks: np.ndarray, seed: int, is_nested: bool = False
    ) -> None:
        self.n_blocks = int(blocks.max()) + 1
        is_large = len(target) > _LARGE_TEST_ROWS
        self.n_replicates = _N_LARGE_TEST_REPLICATES if is_large else _N_REPLICATES
        if scoring.user_score:
            self.n_replicates = _N_LARGE_TEST_USER_SCORE_REPLICATES if is_large else _N_USER_SCORE_REPLICATES
        self._scoring = scoring
        self._target = target
        self._blocks = blocks
        self._seed = seed
        self._weights = draw_bootstrap(blocks, self.n_replicates, np.random.default_rng(seed))
        self._critical_value = compute_critical_value(self.n_blocks) if self.n_blocks >= _MIN_BLOCKS else np.nan
        self._variance_factor = _NESTED_VARIANCE if is_nested else 1

    @np.errstate(all="ignore")
    def resample_scores(
        self, prediction: Prediction, validation: ValidationResiduals | None = None
    ) -> dict[str, ResampledScore]:
        """Return every score of ``prediction`` under its first class weighting, in the order of ``scoring.names``."""
        scoring, target = self._scoring, self._target
        prediction = prediction.select_weighting(0)
        observed = scoring.build_statistics(target, prediction)
        resampled = scoring.build_statistics(target, prediction, self._weights)
        estimates = scoring.extract_scores(observed, allow_failure=True)[0, :, 0]
        all_replicates = scoring.extract_scores(resampled)[0]
        critical_value = self._critical_value * self._variance_factor**0.5
        proportions = ProportionIntervals(scoring, observed, resampled, self._blocks, critical_value)

        scores: dict[str, ResampledScore] = {}
        for name, estimate, replicates in zip(scoring.names, estimates, all_replicates, strict=True):
            is_proportion = bool(scoring.n_classes) and name in SCORES
            if np.isnan(self._critical_value):
                interval = np.array([estimate, np.nan, np.nan])
            elif is_proportion:
                interval = _build_interval(estimate, proportions.compute_bounds(name, estimate, replicates))
            elif name == "rmse":
                interval = scores["mse"].interval ** 0.5
            else:
                bounds = compute_percentile_bounds(replicates, self._critical_value)
                if scoring.n_classes and _is_constant(replicates):
                    bounds = proportions.compute_perturbed_bounds(name)
                elif name in _LOSS_EXPONENTS and not _is_constant(replicates) and np.isfinite(estimate):
                    bounds = self._compute_studentized_bounds(name, prediction, validation)
                interval = _build_interval(estimate, bounds, self._variance_factor)
            definition = scoring.get_score(name)
            interval[1:] = interval[1:].clip(definition.minimum, definition.maximum)
            uses_mover = is_proportion and name not in _PROBABILITY_SCORES
            scores[name] = ResampledScore(
                interval, replicates.copy(), self._critical_value, self._variance_factor, uses_mover
            )
        return scores

    def _compute_studentized_bounds(
        self, name: str, prediction: Prediction, validation: ValidationResiduals | None
    ) -> np.ndarray:
        """Return the bounds of the mean loss ``name``."""
        residuals, blocks = self._target - prediction.predicted[0], self._weights.blocks
        n_test_blocks = int(blocks.max()) + 1
        if validation:  # Its blocks are merged in the same proportion as those of a large test.
            n_merged = math.ceil((validation.blocks.max() + 1) * n_test_blocks / self.n_blocks)
            residuals = np.append(residuals, validation.residuals)
            blocks = np.append(blocks, n_test_blocks + validation.blocks % n_merged)
        totals = np.bincount(blocks, np.abs(residuals) ** _LOSS_EXPONENTS[name])
        rng = np.random.default_rng(self._seed)
        return compute_studentized_bounds(totals, np.bincount(blocks), n_test_blocks, self.n_replicates, rng)


def compute_score_intervals(
    scoring: ScoringContext, target: np.ndarray, prediction: Prediction, blocks: np.ndarray, seed: int = 0
) -> np.ndarray:
    """Return every score of one model on test rows, with its 95% confidence interval.

    Parameters
    ----------
    scoring : ScoringContext
    target : ndarray of shape (n_rows,)
        Values, or int32 class indices.
    prediction : Prediction
        Only its first class weighting is scored.
    blocks : ndarray of shape (n_rows,)
        The 0-based index of each row's independent block, without gaps, as from `Dataset.assign_blocks`.
    seed : int

    Returns
    -------
    ndarray of shape (3, n_scores)
        The estimate, lower bound and upper bound of each of ``scoring.names``. The bounds are NaN if the score is
        undefined or there are fewer than 5 blocks.
    """
    return build_interval_table(BlockBootstrap(scoring, target, blocks, seed).resample_scores(prediction))


def build_interval_table(scores: Mapping[str, ResampledScore]) -> np.ndarray:
    """Return the estimate and the bounds of each of ``scores``, with shape (3, n_scores)."""
    return np.column_stack([score.interval for score in scores.values()])


def build_difference_table(first: Mapping[str, ResampledScore], second: Mapping[str, ResampledScore]) -> np.ndarray:
    """Return the same as `build_interval_table` for the scores of ``first`` minus those of ``second``."""
    return np.column_stack([score.compute_difference(second[name]) for name, score in first.items()])


def _build_interval(estimate: float, bounds: np.ndarray, variance_factor: float = 1) -> np.ndarray:
    """Return ``estimate`` and ``bounds``, extended to contain it and scaled about it for ``variance_factor``."""
    lower, upper = estimate + (bounds - estimate) * variance_factor**0.5
    return np.array([estimate, np.minimum(lower, estimate), np.maximum(upper, estimate)])


def _is_constant(replicates: np.ndarray) -> bool:
    """Return whether the defined replicates are equal, up to rounding error."""
    return math.isclose(np.fmin.reduce(replicates), np.fmax.reduce(replicates))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation over the replicates where both are defined, or 0 if either is constant."""
    pairs = np.array([first, second])[:, ~np.isnan(first + second)]
    if not pairs.size or any(map(_is_constant, pairs)):
        return 0.0
    deviations = pairs - pairs.mean(axis=1, keepdims=True)
    deviations /= np.abs(deviations).max(axis=1, keepdims=True)  # Prevents underflow in the squares.
    return min(deviations.prod(axis=0).sum() / np.sqrt((deviations**2).sum(axis=1).prod()), 1.0)
