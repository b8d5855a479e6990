"""The indexes of the metrics that have no kernel: SciPy's metrics, and functions of the user."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from knnpipe.config.external import import_object
from knnpipe.errors import DataError, SettingsError
from knnpipe.neighbors.candidates import Matches
from knnpipe.neighbors.index import Collector, NeighborIndex, check_matrix, compute_finite_norms
from knnpipe.neighbors.metrics import get_metric
from knnpipe.utils import blas
from knnpipe.utils.system import map_blocks

# Block sizes do not depend on the thread count, so a function's rounding errors do not either.
_MAX_BLOCK_PAIRS = 2**21
_MIN_BLOCK_QUERIES = 4
_MAX_BLOCK_QUERIES = 64
_ROW_BLOCK_ELEMENTS = 2**16  # Fits in the cache, and bounds a function's (queries, rows, features) temporary array.
_MAX_NEGATIVE_ERROR = 1e-6  # A formula such as 1 - cos can round to this far below 0, in float32.
_MIN_RELATIVE_SPREAD = 1e-14  # Values that differ by less than this fraction of their magnitude are constant.
_MIN_RELATIVE_SINGULAR_VALUE = 1e-7


def _is_constant(matrix: np.ndarray, axis: int) -> np.ndarray:
    minimum, maximum = matrix.min(axis=axis).astype(float), matrix.max(axis=axis).astype(float)
    return maximum - minimum <= _MIN_RELATIVE_SPREAD * np.maximum(-minimum, maximum)


# For each metric that normalizes rows: a mask of the rows that cannot be normalized, their distance from all other
# rows, and the largest distance that rounding can produce between proportional rows.
_NORMALIZING_METRICS = {
    "correlation": (lambda matrix: _is_constant(matrix, axis=1), 1.0, 1e-14),
    "jensenshannon": (lambda matrix: ~matrix.any(axis=1), np.sqrt(np.log(2)), 1e-7),
}


class WhitenedIndex(NeighborIndex):
    """The index of ``seuclidean`` and ``mahalanobis``, which are Euclidean distances between whitened rows.

    The variances and covariances are those of the training rows. A direction in which they do not vary is ignored,
    as with the pseudo-inverse of their correlation matrix.
    """

    def __init__(self, train: ArrayLike, metric: str, threads: int | None = None, groups: np.ndarray | None = None):
        matrix = check_matrix(train, "train", allow_empty=False)
        compute_finite_norms(matrix, "train", 1)
        self._mean = matrix.mean(axis=0, dtype=float)
        centered = matrix - self._mean
        norms = np.sqrt(np.einsum("ij,ij->j", centered, centered))
        is_varying = ~_is_constant(matrix, axis=0) & (norms > 0)
        inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=is_varying)
        self._factors = inverse_norms * np.sqrt(len(matrix) - 1)
        self._rotation = None
        if get_metric(metric).whitening == "covariance" and is_varying.any():
            centered *= inverse_norms
            with blas.limit_threads():
                _, singular_values, components = np.linalg.svd(np.linalg.qr(centered, "r"), full_matrices=False)
            is_kept = singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
            self._rotation = components[is_kept].T / singular_values[is_kept]
        super().__init__(self._whiten(matrix), metric, threads, groups)

    def as_queries(self, queries: ArrayLike) -> np.ndarray:
        matrix = check_matrix(queries, "queries", n_features=len(self._mean))
        return check_matrix(self._whiten(matrix), "queries")

    def _whiten(self, matrix: np.ndarray) -> np.ndarray:
        with blas.limit_threads():
            scaled = (matrix - self._mean) * self._factors
            # Unlike a matrix product, vecmat rounds each row independently of the other rows.
            return scaled if self._rotation is None else np.vecmat(scaled, self._rotation)


class PairwiseIndex(NeighborIndex):
    """A brute-force index that calls `scipy.spatial.distance.cdist`, or the user's function, on blocks of rows."""

    def __init__(self, train: ArrayLike, metric: str, threads: int | None = None, groups: np.ndarray | None = None):
        super().__init__(train, metric, threads, groups)
        name = self._metric.function
        self._check_sign(self.matrix, "training rows")
        if name in _NORMALIZING_METRICS and self.matrix.shape[1] < 2:
            raise SettingsError(f"metrics includes {name}, which requires at least 2 features, but there is 1.")
        if self._metric.is_boolean:
            is_boolean = ((self.matrix == 0) | (self.matrix == 1)).all(axis=0)
            is_quantity = ~is_boolean & ~_is_constant(self.matrix, axis=0)
            if is_quantity.any() and self.matrix.all(axis=0)[is_quantity].all():
                raise DataError(
                    f"metrics includes {name}, which only distinguishes 0 from nonzero, but the non-Boolean numeric"
                    " features are never 0. Convert them to 0 and 1, remove them, or use a metric such as gower."
                )

    def _check_sign(self, matrix: np.ndarray, description: str) -> None:
        if self._metric.is_nonnegative and matrix.min(initial=0) < 0:
            raise DataError(
                f"metrics includes {self._metric.function}, which requires non-negative features, but the"
                f" {description} contain {matrix.min():g}. Use the scaling nonnegative or minmax, or another metric."
            )

    def search[T](
        self,
        queries: np.ndarray,
        k: int,
        collect: Collector[T],
        query_indices: np.ndarray | None = None,
        tolerance: float = 0.0,
        groups: np.ndarray | None = None,
    ) -> list[T]:
        """See `NeighborIndex.search`. Ties of the k-th distance are returned even with a tolerance of 0."""
        indices = np.arange(len(queries)) if query_indices is None else query_indices
        rows = self._points.rows
        k = min(k, len(rows))
        if self._metric.is_imported:
            compute_distances = partial(self._call_user_function, import_object(self._metric.function))
        else:
            compute_distances = partial(self._call_cdist, blas.import_library("scipy.spatial.distance").cdist)
        row_block_size = _ROW_BLOCK_ELEMENTS // self.matrix.shape[1] + 1

        def search_block(start: int, stop: int) -> T:
            block = indices[start:stop]
            vectors = check_matrix(queries[block], "queries")
            compute_finite_norms(vectors, "queries", 1)
            self._check_sign(vectors, "queries")
            distances = np.empty((len(block), len(rows)))
            with blas.limit_threads():
                for first in range(0, len(rows), row_block_size):
                    columns = slice(first, first + row_block_size)
                    # Both arguments are copies, so a function that modifies them changes nothing else.
                    row_vectors = self.matrix.take(rows[columns], axis=0).astype(float, copy=False)
                    distances[:, columns] = compute_distances(vectors.astype(float), row_vectors)
            if groups is not None:
                distances[groups[block, None] == self._points.groups[rows]] = np.inf
            return collect(block, _select_matches(distances, rows, k, tolerance))

        block_size = min(max(_MAX_BLOCK_PAIRS // len(rows), _MIN_BLOCK_QUERIES), _MAX_BLOCK_QUERIES)
        with blas.limit_threads():  # This holds the process-wide limit between blocks.
            return map_blocks(search_block, len(indices), block_size, self.threads)

    def _call_cdist(self, cdist: Callable, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return SciPy's distances, with a defined value wherever its formula divides 0 by 0."""
        name = self._metric.function
        if self._metric.is_boolean:
            queries, rows = queries != 0, rows != 0
        distances = cdist(queries, rows, name)
        if name in _NORMALIZING_METRICS:
            find_degenerate_rows, degenerate_distance, max_rounding_error = _NORMALIZING_METRICS[name]
            is_degenerate_query, is_degenerate_row = find_degenerate_rows(queries), find_degenerate_rows(rows)
            distances[distances < max_rounding_error] = 0
            distances[:, is_degenerate_row] = degenerate_distance
            distances[is_degenerate_query] = np.where(is_degenerate_row, 0, degenerate_distance)
        # Any remaining NaN is between two zero rows, or is the square root of a negative rounding error.
        return np.fmax(distances, 0, out=distances)

    def _call_user_function(self, function: Callable, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the function's validated distances."""
        prefix = f"metrics includes {self._metric.function!r}, which"
        expected_shape = len(queries), len(rows)
        usage = (
            f"For matrices of shapes {queries.shape} and {rows.shape}, it must return one of shape {expected_shape}."
        )
        try:
            distances = np.asarray(function(queries, rows))
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:  # User code may raise anything.
            raise SettingsError(f"{prefix} raised {type(error).__name__}: {error}. {usage}") from error
        if distances.shape != expected_shape or distances.dtype.kind not in "biuf":
            raise SettingsError(f"{prefix} returned shape {distances.shape} and dtype {distances.dtype}. {usage}")
        is_valid = (distances >= -_MAX_NEGATIVE_ERROR) & (distances < np.inf)
        if not is_valid.all():
            raise SettingsError(
                f"{prefix} returned the distance {distances[~is_valid][0]:g}. Distances must be finite and"
                " non-negative. The function receives scaled features: for the original values, set scalings to none."
            )
        return np.maximum(distances, 0)


def _select_matches(distances: np.ndarray, rows: np.ndarray, k: int, tolerance: float) -> Matches:
    """Return the finite ``distances``, of shape (n_queries, n_rows), up to each query's k-th and its ties."""
    limits = np.partition(distances, k - 1, axis=1)[:, [k - 1]] * (1 + tolerance)
    is_match = distances <= np.minimum(limits, np.finfo(float).max)
    query_indices, columns = np.divmod(np.flatnonzero(is_match), len(rows))
    matched_distances = distances[query_indices, columns]
    order = np.lexsort((matched_distances, query_indices))  # The sort is stable, so ties remain ordered by row.
    offsets = np.searchsorted(query_indices, np.arange(len(distances) + 1))
    return Matches(offsets, matched_distances[order], rows[columns[order]])
