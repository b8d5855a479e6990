"""The covariance kernel of kriging, k(d) = (1 + smoothness · d) · exp(−d), and its gradient.

It interpolates between the Matérn kernels with ν = 1/2 and ν = 3/2. Points are stored transposed, as
(n_components, n_points), so that the inner loops are vectorized over points.
"""

import math
from typing import NamedTuple

import numpy as np

from knnpipe.utils.jit import compile_fastmath_kernel, compile_helper

_VECTOR_WIDTH = 32  # The number of elements in one iteration of a vectorized loop.
_MAX_DISTANCE = 40.0  # The covariance is negligible beyond it, and `_compute_negative_exp` is accurate up to it.


class Kernel(NamedTuple):
    n_components: int
    is_l1: bool
    smoothness: float  # In [0, 1]. It must be 0 with the l1 distance, or the kernel is not positive definite.
    noise: float  # The variance that is added to the diagonal of the covariance matrix.


@compile_helper
def _compute_negative_exp(distance: float) -> float:
    """Return exp(−distance) as the 64th power of a Taylor polynomial. Unlike `math.exp`, it can be vectorized."""
    x = min(distance, _MAX_DISTANCE) * (-1 / 64)
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * tail)))
    for _ in range(6):
        y *= y
    return y


def transpose_and_pad(points: np.ndarray) -> np.ndarray:
    """Return ``points.T`` in float32, padded with zeros in both dimensions so that no loop has a remainder."""
    padded = np.zeros((4 * math.ceil(points.shape[1] / 4), len(points) + _VECTOR_WIDTH), np.float32)
    padded[: points.shape[1], : len(points)] = points.T
    return padded


@compile_helper
def compute_distances_from(points: np.ndarray, start: int, stop: int, is_l1: bool, out: np.ndarray) -> None:
    """Write the distances from point ``start`` to points ``start:stop`` to the beginning of ``out``.

    ``points`` comes from `transpose_and_pad`. The count is rounded up to a multiple of the vector width.
    """
    count = -(-(stop - start) // _VECTOR_WIDTH) * _VECTOR_WIDTH
    for j in range(count):
        out[j] = 0
    for component in range(0, len(points), 4):  # Unrolling saves loads and stores of `out`.
        a = points[component, start:]
        b = points[component + 1, start:]
        c = points[component + 2, start:]
        d = points[component + 3, start:]
        a0, b0, c0, d0 = a[0], b[0], c[0], d[0]
        if is_l1:
            for j in range(count):
                out[j] += abs(a[j] - a0) + abs(b[j] - b0) + abs(c[j] - c0) + abs(d[j] - d0)
        else:
            for j in range(count):
                out[j] += _square(a[j] - a0) + _square(b[j] - b0) + _square(c[j] - c0) + _square(d[j] - d0)
    if not is_l1:
        for j in range(count):
            out[j] = math.sqrt(out[j])


@compile_helper
def _square(value: float) -> float:
    return value * value


@compile_helper
def evaluate_kernel(distance: float, smoothness: float) -> float:
    return (1 + smoothness * min(distance, _MAX_DISTANCE)) * _compute_negative_exp(distance)


@compile_fastmath_kernel
def fill_covariance(points: np.ndarray, kernel: Kernel, distances: np.ndarray, out: np.ndarray) -> None:
    """Write the covariance matrix's upper triangle, and the distance from point i to i + j to ``distances[i, j]``."""
    n_points = len(out)
    for i in range(n_points):
        row_distances, covariances = distances[i], out[i, i:]
        compute_distances_from(points, i, n_points, kernel.is_l1, row_distances)
        for j in range(n_points - i):
            covariances[j] = evaluate_kernel(row_distances[j], kernel.smoothness)
        covariances[0] += kernel.noise


@compile_fastmath_kernel
def backpropagate_covariance(
    points: np.ndarray, kernel: Kernel, distances: np.ndarray, covariance_gradient: np.ndarray, out: np.ndarray
) -> float:
    """Write the gradient with respect to ``points`` to ``out``, and return that with respect to the smoothness.

    ``distances`` comes from `fill_covariance`. ``covariance_gradient`` must be symmetric, and is overwritten.
    """
    n_points, smoothness = len(covariance_gradient), kernel.smoothness
    smoothness_gradient = 0.0
    for i in range(n_points):
        row_distances, weights = distances[i], covariance_gradient[i, i:]
        for j in range(n_points - i):
            decayed = 2 * weights[j] * _compute_negative_exp(row_distances[j])
            smoothness_gradient += decayed * row_distances[j]
            derivative = -1.0 if kernel.is_l1 else (smoothness - 1) / max(row_distances[j], 0.01) - smoothness
            weights[j] = decayed * derivative
        for j in range(i + 1, n_points):
            covariance_gradient[j, i] = covariance_gradient[i, j]
    one = np.float32(1)
    for component in range(len(out)):
        coordinates = points[component]
        for i in range(n_points):
            weights, origin = covariance_gradient[i], coordinates[i]
            total = np.float32(0)
            if kernel.is_l1:
                for j in range(n_points):
                    total += weights[j] * (one * (origin > coordinates[j]) - one * (origin < coordinates[j]))
            else:
                for j in range(n_points):
                    total += weights[j] * (origin - coordinates[j])
            out[component, i] = total
    return smoothness_gradient
