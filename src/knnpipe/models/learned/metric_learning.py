"""Metric learning by stochastic gradient descent on the leave-one-out error of kriging.

Each step uses local mini-batches: the rows nearest to a random row. A uniform sample would be too sparse to resolve
fine structure, such as geographic location. With C the covariance matrix of a batch and r its residuals, the
leave-one-out errors are C⁻¹r divided by the diagonal of C⁻¹ (Dubrule, 1983), so one inverse gives all errors and their
gradient. A block of dependent rows is left out together, which replaces the diagonal by the block diagonal.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from knnpipe.models.learned.kernels import Kernel, backpropagate_covariance, fill_covariance, transpose_and_pad
from knnpipe.utils import blas

_BATCH_SIZE = 128
_BATCHES_PER_ITERATION = 2
_RESAMPLING_INTERVAL = 10  # The batches for this many iterations are drawn at once, under the current metric.
_MIN_ITERATIONS = 80
_MAX_ITERATIONS = 140
_ROWS_PER_ITERATION = 40
_MAX_FULL_FITS = 12  # More fits than this, one per forecast step, share the iterations of this many.
_MIN_SHARED_ITERATIONS = 20

_SCALE_LEARNING_RATE = 0.08
_MIXING_LEARNING_RATE = 0.03
_KERNEL_LEARNING_RATES = np.array([0.12, 0.18, 0.24])  # For `LearnedMetric.kernel_parameters`.
_SHRINKAGE_LEARNING_RATE = 0.12
_MIN_FULL_RATE_ROWS = 3000  # With fewer rows, the scale and mixing rates are proportionally lower, against overfitting.

_INITIAL_NOISE = 0.3
_MIN_NOISE = 1e-4
_UNIT_DISTANCE_RANK = 24  # Initially, the neighbor of this rank is at a distance of about 1.
_HUBER_THRESHOLD = 2.0  # In standard deviations of the residuals.
_BATCH_WEIGHT_DECAY = 4.0  # The weight of a batch's outermost row is exp(-this) times that of its center.
_MAX_CALIBRATION_BATCHES = 128
_CALIBRATION_ROWS_PER_BATCH = 16


@dataclass(frozen=True)
class KrigingTargets:
    """Targets and base predictions, minus the target mean. Each has shape (n_rows, 1) or (n_rows, n_classes)."""

    targets: np.ndarray
    in_sample: np.ndarray  # The base prediction of a row as a neighbor.
    out_of_fold: np.ndarray  # The base prediction of a row as a query.
    blocks: np.ndarray  # (n_rows,). The rows of a block are left out together.

    @cached_property
    def residual_std(self) -> float:
        return float((self.targets - self.out_of_fold).std() or 1)

    @cached_property
    def has_blocks(self) -> bool:
        return bool(1 < self.blocks.max() < len(self.blocks) - 1)

    def compute_residuals(self, rows: np.ndarray, shrinkage: float) -> np.ndarray:
        return (self.targets[rows] - shrinkage * self.in_sample[rows]) / self.residual_std


class _Adam:
    """Adam (Kingma and Ba, 2015). ``damping`` reduces the step of a parameter whose gradient is relatively small."""

    def __init__(self, damping: float = 0.0) -> None:
        self.damping = damping
        self.first_moment: Any = 0.0  # A float or an array, as the gradient is.
        self.second_moment: Any = 0.0
        self.n_steps = 0

    def compute_step(self, gradient: np.ndarray | float) -> np.ndarray:
        self.n_steps += 1
        self.first_moment += (gradient - self.first_moment) * 0.2
        self.second_moment += (gradient**2 - self.second_moment) * 0.05
        variance = (self.second_moment + self.damping * np.mean(self.second_moment)) / (1 - 0.95**self.n_steps)
        return self.first_moment / (1 - 0.8**self.n_steps) / (np.sqrt(variance) + 1e-12)


class LearnedMetric:
    """A trainable linear transformation of ``points`` and its kernel. With the l1 distance, it is diagonal."""

    def __init__(self, points: np.ndarray, is_l1: bool, rng: np.random.Generator) -> None:
        self.points = (points - points.mean(axis=0)).astype(np.float32)
        self.is_l1 = is_l1
        self.log_scales = np.zeros(points.shape[1])
        self.mixing_matrix = np.eye(points.shape[1])
        # The log of a scale common to all components, the log of the noise, and the logit of the smoothness.
        self.kernel_parameters = np.array([-np.log(self._estimate_length_scale(rng)), np.log(_INITIAL_NOISE), 0.0])
        self._scale_optimizer = _Adam(damping=0.1)
        self._mixing_optimizer = _Adam(damping=0.1)
        self._kernel_optimizer = _Adam()

    def _estimate_length_scale(self, rng: np.random.Generator) -> float:
        points, order = self.points, 1 if self.is_l1 else 2
        rank = min(_UNIT_DISTANCE_RANK, len(points) - 1)
        distances = (np.linalg.norm(points - points[i], order, axis=1) for i in rng.permutation(len(points))[:12])
        radius = np.mean([np.partition(row, rank)[rank] for row in distances])
        # The radius is 0 if there are many duplicate rows.
        return float(max(radius, 0.05 * np.linalg.norm(points, order, axis=1).mean(), 1e-6))

    @property
    def _scales(self) -> np.ndarray:
        return np.exp(self.log_scales + self.kernel_parameters[0])[:, None]

    @property
    def matrix(self) -> np.ndarray:
        return self._scales * self.mixing_matrix

    @property
    def kernel(self) -> Kernel:
        _, log_noise, smoothness_logit = self.kernel_parameters
        smoothness = 0.0 if self.is_l1 else 1 / (1 + math.exp(-smoothness_logit))
        return Kernel(len(self.log_scales), self.is_l1, smoothness, math.exp(log_noise) + _MIN_NOISE)

    def transform_points(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        matrix = self.matrix.astype(np.float32)
        return self.points[rows] * matrix.diagonal() if self.is_l1 else self.points[rows] @ matrix

    def compute_gradients(
        self, batch: np.ndarray, targets: KrigingTargets, shrinkage: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss gradients with respect to `matrix` and to (log noise, smoothness logit, shrinkage)."""
        kernel = self.kernel
        loo = _LeaveOneOut(self, batch, targets, shrinkage)
        errors = loo.errors
        if errors.shape[1] == 1:  # Regression uses the Huber loss.
            errors = errors.clip(-_HUBER_THRESHOLD, _HUBER_THRESHOLD)
        if len(batch) < len(self.points):  # The outer rows of a batch lack some of their neighbors.
            errors = errors * np.exp(-_BATCH_WEIGHT_DECAY * np.linspace(0, 1, len(batch), dtype=np.float32))[:, None]
        dual_gradient = loo.solve_block_diagonal(errors)
        residual_gradient = loo.precision @ dual_gradient
        covariance_gradient = (
            loo.multiply_block_diagonal(dual_gradient, loo.residual_errors) @ loo.precision
            - residual_gradient @ loo.dual_coefficients.T
        )
        covariance_gradient = (covariance_gradient + covariance_gradient.T) / 2
        noise_gradient = np.trace(covariance_gradient) * (kernel.noise - _MIN_NOISE)
        point_gradient = np.empty((kernel.n_components, len(batch)), np.float32)
        smoothness_gradient = backpropagate_covariance(
            loo.points, kernel, loo.distances, covariance_gradient, point_gradient
        )
        smoothness_gradient *= kernel.smoothness * (1 - kernel.smoothness)
        base_gradient = (residual_gradient * targets.in_sample[batch]).sum() / targets.residual_std
        shrinkage_gradient = (errors * loo.optimism).sum() - base_gradient
        matrix_gradient = (point_gradient @ self.points[batch]).T.astype(float)
        return matrix_gradient, np.array([noise_gradient, smoothness_gradient, shrinkage_gradient])

    def update_parameters(self, matrix_gradient: np.ndarray, kernel_gradient: np.ndarray, decay: float) -> None:
        """Take one optimizer step. ``kernel_gradient`` is with respect to the log noise and the smoothness logit."""
        scale_gradient = (matrix_gradient * self.matrix).sum(axis=1)
        rate = decay * min(len(self.points) / _MIN_FULL_RATE_ROWS, 1)
        if not self.is_l1:
            mixing_step = self._mixing_optimizer.compute_step(matrix_gradient * self._scales)
            self.mixing_matrix -= rate * _MIXING_LEARNING_RATE / len(self.mixing_matrix) ** 0.5 * mixing_step
        self.log_scales -= rate * _SCALE_LEARNING_RATE * self._scale_optimizer.compute_step(scale_gradient)
        kernel_step = self._kernel_optimizer.compute_step(np.append(scale_gradient.sum(), kernel_gradient))
        self.kernel_parameters -= decay * _KERNEL_LEARNING_RATES * kernel_step


class _LeaveOneOut:
    """The errors of predicting each block of a batch from the other blocks, and the terms of their gradient."""

    def __init__(self, metric: LearnedMetric, batch: np.ndarray, targets: KrigingTargets, shrinkage: float) -> None:
        lapack = blas.import_library("scipy.linalg").lapack
        self.points = transpose_and_pad(metric.transform_points(batch))
        self.distances = np.empty((len(batch), self.points.shape[1]), np.float32)
        covariance = np.zeros((len(batch), len(batch)))
        fill_covariance(self.points, metric.kernel, self.distances, covariance)
        cholesky = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)[0]
        inverse_cholesky = lapack.dtrtri(cholesky, lower=True, overwrite_c=True)[0].astype(np.float32)
        inverse_cholesky[np.abs(inverse_cholesky) < 1e-12] = 0  # Avoids subnormal products, which are very slow.
        self.precision = inverse_cholesky.T @ inverse_cholesky
        self.dual_coefficients = self.precision @ targets.compute_residuals(batch, shrinkage).astype(np.float32)
        blocks = targets.blocks[batch]
        self._is_same_block = blocks[:, None] == blocks if targets.has_blocks else None
        if self._is_same_block is not None:
            jitter = np.eye(len(batch), dtype=np.float32) * 1e-9
            self._block_inverse = np.linalg.inv(self.precision * self._is_same_block + jitter)
        self.residual_errors = self.solve_block_diagonal(self.dual_coefficients)
        optimism = (targets.in_sample[batch] - targets.out_of_fold[batch]) / targets.residual_std
        self.optimism = optimism.astype(np.float32)
        self.errors = self.residual_errors + shrinkage * self.optimism

    def solve_block_diagonal(self, values: np.ndarray) -> np.ndarray:
        """Return ``inv(block_diagonal(precision)) @ values``."""
        if self._is_same_block is None:
            return values / self.precision.diagonal()[:, None]
        return self._block_inverse @ values

    def multiply_block_diagonal(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return ``precision @ block_diagonal(left @ right.T)``."""
        if self._is_same_block is None:
            return self.precision * (left * right).sum(axis=1)
        return self.precision @ (left @ right.T * self._is_same_block)


def _draw_local_batches(
    points: np.ndarray, targets: KrigingTargets, n_batches: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the rows nearest to each of ``n_batches`` random rows, nearest first, or one batch if all rows fit in it.

    One block contributes at most a quarter of the batch size.
    """
    n_rows = len(points)
    if n_rows <= _BATCH_SIZE:
        return [np.arange(n_rows)]
    # The noise breaks ties between duplicate rows at random.
    squared_norms = np.einsum("ij,ij->i", points, points) + 1e-4 * rng.random(n_rows, np.float32)
    n_candidates = min(n_rows - 1, _BATCH_SIZE * (16 if targets.has_blocks else 1))
    batches = []
    for distances in squared_norms - 2 * points[rng.integers(n_rows, size=n_batches)] @ points.T:
        rows = np.argpartition(distances, n_candidates)[:n_candidates]
        rows = rows[np.argsort(distances[rows])]
        if targets.has_blocks:
            block_order = np.argsort(targets.blocks[rows], kind="stable")
            blocks = targets.blocks[rows][block_order]
            rank_in_block = np.arange(n_candidates) - np.searchsorted(blocks, blocks)
            rows = rows[np.sort(block_order[rank_in_block < _BATCH_SIZE // 4])]
        batches.append(rows[:_BATCH_SIZE])
    return batches


def optimize_metrics(
    embeddings: list[np.ndarray], targets: KrigingTargets, n_fits: int
) -> tuple[list[LearnedMetric], float]:
    """Return a metric for each initial embedding, and the shrinkage of the base prediction.

    Each embedding has shape (n_rows, n_components), and the first uses the l1 distance. ``n_fits`` is the number of
    fits that share the iteration budget.
    """
    rng = np.random.default_rng(0)
    metrics = [LearnedMetric(points, is_l1=index == 0, rng=rng) for index, points in enumerate(embeddings)]
    shrinkage, shrinkage_optimizer = 1.0, _Adam()
    max_iterations = int(np.clip(len(targets.blocks) // _ROWS_PER_ITERATION, _MIN_ITERATIONS, _MAX_ITERATIONS))
    n_iterations = int(np.clip(max_iterations * _MAX_FULL_FITS // n_fits, _MIN_SHARED_ITERATIONS, max_iterations))
    for iteration in range(n_iterations):
        if iteration % _RESAMPLING_INTERVAL == 0:
            n_batches = _RESAMPLING_INTERVAL * _BATCHES_PER_ITERATION
            batches_by_metric = [
                _draw_local_batches(metric.transform_points(), targets, n_batches, rng) for metric in metrics
            ]
        decay = min(2 - 2 * iteration / n_iterations, 1)  # The learning rates fall linearly to 0 in the second half.
        shrinkage_gradient = 0.0
        for metric, batches in zip(metrics, batches_by_metric, strict=True):
            current_batches = batches[iteration % _RESAMPLING_INTERVAL :: _RESAMPLING_INTERVAL] or batches
            gradients = [metric.compute_gradients(batch, targets, shrinkage) for batch in current_batches]
            matrix_gradient, scalar_gradients = (np.sum(terms, axis=0) for terms in zip(*gradients, strict=True))
            metric.update_parameters(matrix_gradient, scalar_gradients[:2], decay)
            shrinkage_gradient += scalar_gradients[2]
        step = decay * _SHRINKAGE_LEARNING_RATE * shrinkage_optimizer.compute_step(shrinkage_gradient)
        shrinkage = float(np.clip(shrinkage - step, 0, 1))
    return metrics, shrinkage


def predict_leave_one_out(
    metrics: list[LearnedMetric], targets: KrigingTargets, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a row sample, and its centered predictions from the rows of other blocks."""
    points = np.hstack([metric.transform_points() for metric in metrics])
    n_batches = min(_MAX_CALIBRATION_BATCHES, len(points) // 6)
    rows, predictions = [], []
    for batch in _draw_local_batches(points, targets, n_batches, np.random.default_rng(0)):
        # Only the innermost rows of a batch have all their neighbors in it.
        inner = slice(None if len(batch) == len(points) else _CALIBRATION_ROWS_PER_BATCH)
        errors = np.mean([_LeaveOneOut(metric, batch, targets, shrinkage).errors for metric in metrics], axis=0)
        rows.append(batch[inner])
        predictions.append((targets.targets[batch] - targets.residual_std * errors)[inner])
    unique_rows, first_indices = np.unique(np.concatenate(rows), return_index=True)
    return unique_rows, np.concatenate(predictions)[first_indices]
