"""The formulas of 95% confidence bounds, given the bootstrap replicates of a score.

Every function returns the lower and the upper bound along the first axis. Undefined (NaN) replicates are ignored.
"""

from statistics import NormalDist

import numpy as np

from knnpipe.utils import blas

_QUANTILES = np.array([0.025, 0.975])
_SIGNS = np.array([-1, 1])
_MIN_ERROR_RATIO = 1e-6  # Keeps the pivot finite if a replicate sampled only blocks with equal losses.


def compute_critical_value(block_count: int) -> float:
    """Return Student's t quantile, times the factor that corrects the bias of a bootstrap standard error.

    It replaces 1.96, as in the expanded percentile interval of Hesterberg (2014).
    """
    degrees_of_freedom = block_count - 1
    quantile = blas.import_library("scipy.special").stdtrit(degrees_of_freedom, _QUANTILES[1])
    return float(quantile * (block_count / degrees_of_freedom) ** 0.5)


def compute_percentile_bounds(replicates: np.ndarray, critical_value: float) -> np.ndarray:
    """Return the quantiles of ``replicates`` at the normal tail probabilities of ``critical_value``."""
    tail_probability = NormalDist().cdf(-critical_value)
    return _compute_quantiles(replicates, np.array([tail_probability, 1 - tail_probability]))


def compute_studentized_bounds(
    totals: np.ndarray, sizes: np.ndarray, n_test_blocks: int, n_replicates: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the bootstrap-t bounds of the mean loss of the first ``n_test_blocks`` blocks.

    ``totals`` and ``sizes`` have each block's summed loss and row count. The estimate and its standard error come from
    the test blocks, and the distribution of the t statistic from all blocks, which show more of the tail. One outlier
    can make the bounds arbitrarily wide, so they are clipped to the range of the blocks' mean losses.
    """
    scale = totals.max()  # Prevents overflow in the squares.
    totals = totals / scale

    def compute_mean_and_error(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_count = sizes[blocks].sum(axis=0)
        mean = totals[blocks].sum(axis=0) / row_count
        return mean, np.linalg.norm(totals[blocks] - mean * sizes[blocks], axis=0) / row_count

    estimate, standard_error = compute_mean_and_error(np.arange(n_test_blocks))
    means, errors = compute_mean_and_error(rng.integers(len(totals), size=(n_test_blocks, n_replicates)))
    pivots = (means - totals.sum() / sizes.sum()) / np.maximum(errors, _MIN_ERROR_RATIO * standard_error)
    bounds = estimate - standard_error * _compute_quantiles(pivots, _QUANTILES[::-1])
    return scale * bounds.clip((totals / sizes).min(), (totals / sizes).max())


def compute_wilson_bounds(proportion: float | np.ndarray, sample_size: np.ndarray, critical_value: float) -> np.ndarray:
    """Return the Wilson score interval, elementwise. ``sample_size`` may be fractional or infinite."""
    shrinkage = critical_value**2 / sample_size
    half_width = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    return (proportion + shrinkage / 2 + np.multiply.outer(_SIGNS, half_width)) / (1 + shrinkage)


def compute_mover_bounds(first: np.ndarray, second: np.ndarray, correlation: float) -> np.ndarray:
    """Return the bounds of a difference by the method of variance estimates recovery (Zou and Donner, 2008).

    ``first`` and ``second`` each hold an estimate, its lower bound and its upper bound. With Wilson bounds, this is
    the interval of Newcombe (1998) for paired proportions.
    """
    first_margins = np.abs(first[1:] - first[0])
    second_margins = np.abs(second[:0:-1] - second[0])
    squared_margins = (first_margins - second_margins) ** 2 + 2 * (1 - correlation) * first_margins * second_margins
    return first[0] - second[0] + _SIGNS * np.sqrt(squared_margins)


def _compute_quantiles(values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    values = values[~np.isnan(values)]
    return np.quantile(values, probabilities) if len(values) else np.full(len(probabilities), np.nan)
