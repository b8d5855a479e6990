"""Means and standard deviations of scores, which may be NaN or too large to square.

The MSE of a target near `MAX_ABS_VALUE` is about 1e200. Standard deviations are therefore computed on values that are
divided by a power of two, which introduces no rounding error.
"""

import numpy as np


def compute_std(values: np.ndarray, ddof: int = 0) -> np.ndarray:
    """Return `np.std` along the first axis, without overflow or underflow."""
    scale = _find_scale(values, axis=0)
    return (values / scale).std(axis=0, ddof=ddof) * scale


def compute_nanmean(values: np.ndarray, axis: int) -> np.ndarray:
    """Return `np.nanmean`, without its warning for an all-NaN slice."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)


def compute_nanstd(values: np.ndarray, axis: int) -> np.ndarray:
    """Return `np.nanstd` with ``ddof=1``, without overflow or underflow. It is NaN for fewer than two values."""
    scale = _find_scale(values, axis)
    deviations = (values - np.expand_dims(compute_nanmean(values, axis), axis)) / np.expand_dims(scale, axis)
    counts = (~np.isnan(values)).sum(axis)
    return np.sqrt(compute_nanmean(deviations**2, axis) * counts / np.where(counts > 1, counts - 1, np.nan)) * scale


def _find_scale(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the largest magnitude along ``axis``, rounded down to a power of two."""
    return np.ldexp(0.5, np.frexp(np.fmax.reduce(np.abs(values), axis))[1])
