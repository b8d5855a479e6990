"""Correct a base prediction with the residuals of the K nearest rows, by simple kriging.

    prediction = base + Σ w × (neighbor's target − neighbor's base),   where (C + λI) w = c.

C holds the kernel values among the neighbors, c their kernel values with the query, and λ is the noise variance. So
clustered neighbors share their weight, and the fit can follow a trend. The embedding has several parts, each with
its own kernel, and their weights are averaged.

Duplicate rows are one *point*, with their mean residual and λ divided by their count, which gives the same weights
as the separate rows would. Rows tied at the K-th distance share the remaining count equally.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from knnpipe.models.base import NeighborContributions, Samples
from knnpipe.models.learned.calibration import ProbabilityCalibrator
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.models.learned.kernels import Kernel
from knnpipe.models.learned.kriging_solver import MAX_TIED_POINTS, Systems, solve_systems
from knnpipe.models.prediction import ClassWeighting, Prediction, compute_class_weights
from knnpipe.models.voting import TIE_TOLERANCE
from knnpipe.neighbors.candidates import Matches
from knnpipe.neighbors.index import NeighborIndex
from knnpipe.neighbors.query import Neighbors, query_index, query_with_ties
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.duplicates import find_duplicates
from knnpipe.utils.jit import as_readonly, compile_fastmath_kernel
from knnpipe.utils.limits import MAX_KRIGING_K


class DistinctPoints(NamedTuple):
    """The distinct embedded training rows, each with the statistics of its duplicates."""

    coordinates: np.ndarray  # (n_points, n_components)
    sizes: np.ndarray  # The number of rows.
    residuals: np.ndarray  # (n_points, n_outputs) the mean over the rows.
    variances: np.ndarray  # Of the rows' residuals, in regression.


class Queries(NamedTuple):
    coordinates: np.ndarray
    bounds: np.ndarray  # (n_queries, 2) the start and stop of each query's neighbors.
    base_predictions: np.ndarray  # (n_queries, n_outputs), before shrinkage.
    extrapolation: np.ndarray  # In regression, the part of the base prediction that lies beyond the training range.


type _KernelInputs = tuple[Queries, np.ndarray, np.ndarray, DistinctPoints]  # With the neighbors and their distances.


@dataclass(frozen=True)
class KrigingNeighborhoods:
    """The neighbors of some queries, with the fitted parameters that kriging needs."""

    queries: Queries
    neighbors: np.ndarray  # Indices into `points`, in order of distance within each query's bounds.
    distances: np.ndarray
    points: DistinctPoints
    class_counts: np.ndarray
    target_mean: np.ndarray
    shrinkage: float
    kernels: list[Kernel]
    calibrator: ProbabilityCalibrator
    threads: int = 1

    def shrink_base_predictions(self) -> np.ndarray:
        return self.target_mean + self.shrinkage * (self.queries.base_predictions - self.target_mean)

    def compute_weights(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of each of `neighbors`, and each query's unexplained fraction of the variance."""
        queries, points = self.queries, self.points
        systems = Systems(
            queries.coordinates, queries.bounds, self.neighbors, self.distances, points.coordinates, points.sizes
        )
        return solve_systems(systems, min(k, MAX_KRIGING_K), self.kernels, self.threads)

    @property
    def _inputs(self) -> _KernelInputs:
        queries, points = Queries(*map(as_readonly, self.queries)), DistinctPoints(*map(as_readonly, self.points))
        return queries, as_readonly(self.neighbors), as_readonly(self.distances), points

    def vote(self, k: int, weights: str, class_weightings: Sequence[ClassWeighting] = (0.0,)) -> Prediction:
        """Return the kriged prediction. ``weights`` is always "kriging"."""
        kriging_weights, variances = self.compute_weights(k)
        outputs = self.shrink_base_predictions()
        residual_sds = np.zeros(len(outputs))
        _add_residuals(self._inputs, kriging_weights, outputs, residual_sds)
        if len(self.class_counts):
            probabilities = self.calibrator.predict_proba(outputs, self.queries.base_predictions)
            class_weights = compute_class_weights(self.class_counts, class_weightings)
            prediction = Prediction.from_probabilities(probabilities, class_weights)
        else:
            error_scale = residual_sds * np.sqrt(variances) + self.queries.extrapolation
            prediction = replace(Prediction.from_values(outputs[:, 0]), error_scale=error_scale)
        return replace(prediction, nearest_distance=self.distances[self.queries.bounds[:, 0]])


class KrigingSearcher:
    """The embedded training rows, with their residuals from the base prediction."""

    def __init__(
        self, training: TrainingSet, preprocessor: Preprocessor[LearnedEmbedding], threads: int | None
    ) -> None:
        self._preprocessor = preprocessor
        self._threads = threads
        self._class_counts = training.schema.count_classes(training.target)
        self._coordinates = preprocessor.transform(training.values, training.rows, is_training=True)
        embedding = preprocessor.transformer
        # These are not cross-fitted, so a neighbor and a query of one level have the same effect in their base.
        base_predictions = embedding.predict_base(preprocessor.encode(training.values, training.rows))
        self._residuals = training.target_matrix - embedding.target_mean_
        self._residuals -= embedding.shrinkage_ * (base_predictions - embedding.target_mean_)

        duplicates = find_duplicates(self._coordinates)
        distinct = self._coordinates[duplicates.distinct]
        self._row_points = np.searchsorted(duplicates.distinct, duplicates.first)
        sizes = np.bincount(self._row_points)
        sums = np.column_stack([np.bincount(self._row_points, column) for column in self._residuals.T])
        means = sums / sizes[:, None]
        deviations = self._residuals[:, 0] - means[self._row_points, 0]
        variances = np.bincount(self._row_points, deviations**2) / sizes
        self._points = DistinctPoints(distinct.astype(np.float32), sizes.astype(np.int32), means, variances)
        self._point_index = NeighborIndex(distinct, "l2", threads)

    @cached_property
    def _row_index(self) -> NeighborIndex:
        has_duplicates = len(self._points.sizes) < len(self._coordinates)
        return NeighborIndex(self._coordinates, "l2", self._threads) if has_duplicates else self._point_index

    def list_neighbors(self, samples: Samples, n_neighbors: int) -> Neighbors:
        return query_index(self._row_index, self._preprocessor.transform(samples.values, samples.rows), n_neighbors)

    def search(self, samples: Samples, max_k: int) -> KrigingNeighborhoods:
        values, rows = samples.values, samples.rows
        coordinates = self._preprocessor.transform(values, rows)
        max_k = min(max_k, MAX_KRIGING_K, len(self._points.sizes))
        max_points = max_k + MAX_TIED_POINTS + 1  # The extra point shows that a tie is too large.

        def truncate_matches(_: np.ndarray, matches: Matches) -> tuple[np.ndarray, ...]:
            counts = np.diff(matches.offsets)
            ranks = np.arange(matches.offsets[-1]) - np.repeat(matches.offsets[:-1], counts)
            used = np.flatnonzero(ranks < max_points)
            return counts.clip(max=max_points), matches.rows[used], matches.distances[used]

        bounds, arrays = query_with_ties(self._point_index, coordinates, max_k, TIE_TOLERANCE, truncate_matches)
        neighbors, distances = arrays
        points = self._points
        if len(neighbors) < len(points.sizes):  # With few queries, store only the points that they use.
            used_points, neighbors = np.unique(neighbors, return_inverse=True)
            points = DistinctPoints(*(array[used_points] for array in points))
        embedding = self._preprocessor.transformer
        extrapolation = np.empty(0)
        if not len(self._class_counts):
            extrapolation = embedding.compute_extrapolation(self._preprocessor.encode(values, rows))
        base_predictions = embedding.predict_base(self._preprocessor.encode(values, rows))
        return KrigingNeighborhoods(
            queries=Queries(coordinates.astype(np.float32), bounds, base_predictions, extrapolation),
            neighbors=neighbors.astype(np.int32),
            distances=distances,
            points=points,
            class_counts=self._class_counts,
            target_mean=embedding.target_mean_,
            shrinkage=embedding.shrinkage_,
            kernels=embedding.kernels,
            calibrator=embedding.calibrator,
        )

    def compute_contributions(
        self, neighborhoods: KrigingNeighborhoods, nearest: Neighbors, k: int, _weights: str
    ) -> NeighborContributions:
        """Divide each point's weight among its rows.

        ``nearest`` and ``neighborhoods`` are both sorted by distance, so the i-th distinct point in the former is the
        i-th neighbor in the latter.
        """
        point_weights = neighborhoods.compute_weights(k)[0]
        row_weights = point_weights / neighborhoods.points.sizes[neighborhoods.neighbors]
        weights = np.zeros(nearest.indices.shape)
        base_weights = np.empty(len(weights))
        for query, (start, stop) in enumerate(neighborhoods.queries.bounds):
            point_ranks = pd.factorize(self._row_points[nearest.indices[query]])[0]
            is_used = point_ranks < stop - start
            weights[query, is_used] = row_weights[start + point_ranks[is_used]]
            base_weights[query] = 1 - point_weights[start:stop].sum()
        if len(self._class_counts):
            base_classes = neighborhoods.queries.base_predictions.argmax(axis=1)
            return NeighborContributions(*nearest, weights, base_classes, base_weights)
        base_values = neighborhoods.shrink_base_predictions()[:, 0]
        return NeighborContributions(*nearest, weights, base_values, base_weights, self._residuals[nearest.indices, 0])


@compile_fastmath_kernel
def _add_residuals(inputs: _KernelInputs, weights: np.ndarray, outputs: np.ndarray, out_sds: np.ndarray) -> None:
    """Add the weighted residuals to ``outputs``, and write their standard deviation, weighted by exp(−distance)."""
    queries, neighbors, distances, points = inputs
    for query in range(len(outputs)):
        output = outputs[query]
        total = first_moment = second_moment = 0.0
        for i in range(queries.bounds[query, 0], queries.bounds[query, 1]):
            if weights[i] == 0:
                continue
            point = neighbors[i]
            residuals = points.residuals[point]
            for j in range(len(output)):
                output[j] += weights[i] * residuals[j]
            weight = points.sizes[point] * math.exp(distances[queries.bounds[query, 0]] - distances[i])
            total += weight
            first_moment += weight * residuals[0]
            second_moment += weight * (residuals[0] ** 2 + points.variances[point])
        out_sds[query] = math.sqrt(max(second_moment / total - (first_moment / total) ** 2, 0.0)) if total else 0.0
