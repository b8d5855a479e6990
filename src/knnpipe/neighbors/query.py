"""The k nearest neighbors of each query, as dense arrays or, to include ties, as ragged arrays."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array

from knnpipe.errors import SettingsError
from knnpipe.neighbors.candidates import Matches
from knnpipe.neighbors.index import NeighborIndex, SearchIndex, SparseIndex, check_matrix
from knnpipe.neighbors.metrics import get_metric
from knnpipe.neighbors.pairwise import PairwiseIndex, WhitenedIndex
from knnpipe.utils.duplicates import find_frequent_duplicates
from knnpipe.utils.haversine import RADIUS, check_degrees, to_unit_vectors
from knnpipe.utils.jit import compile_kernel


class Neighbors(NamedTuple):
    """Two arrays of shape (n_queries, k), ordered by distance and then by row index."""

    indices: np.ndarray
    distances: np.ndarray


def find_neighbors(
    train: ArrayLike, queries: ArrayLike, k: int, metric: str = "l2", threads: int | None = None
) -> Neighbors:
    """Find each query's k nearest training rows, exactly as float64 brute force would.

    Parameters
    ----------
    train : array or data frame of shape (n_rows, n_features)
    queries : array or data frame of shape (n_queries, n_features)
    k : int
        From 1 to the number of training rows.
    metric : str
        ``l1``, ``l2``, ``cosine`` (1 − cos; a zero vector is at distance 1 from every row), ``dot`` (minus the inner
        product), ``chebyshev``, ``l<p>`` for a Minkowski distance, or ``haversine`` (km, from degrees of
        latitude and longitude). Also any metric name of `scipy.spatial.distance.cdist`, or
        ``package.module:function``, which takes two matrices and returns their pairwise distances.
    threads : int, optional
        By default, every CPU that the process may use.

    Returns
    -------
    Neighbors
        ``indices`` and ``distances``, each of shape (n_queries, k), ordered by distance and then by row.
    """
    train, queries = convert_points(train, metric, "train"), convert_points(queries, metric, "queries")
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise SettingsError(f"threads={threads!r} must be None or a positive integer.")
    return query_index(make_index(check_matrix(train, "train"), metric, threads), queries, k)


def make_index(
    train: np.ndarray | csr_array, metric: str, threads: int | None = None, groups: np.ndarray | None = None
) -> SearchIndex:
    """Return the index for a matrix and a metric. That of a sparse matrix ignores ``threads`` and ``groups``."""
    if not isinstance(train, np.ndarray):
        return SparseIndex(train, metric)
    if get_metric(metric).function:
        return PairwiseIndex(train, metric, threads, groups)
    index_class = WhitenedIndex if get_metric(metric).whitening else NeighborIndex
    return index_class(train, metric, threads, groups)


def convert_points(points: Any, metric: str, name: str) -> Any:
    """Return the rows as the index of ``metric`` takes them: for haversine, 3-D points in km, and else unchanged."""
    if not get_metric(metric).is_geodesic:
        if get_metric(metric).preprocessor:
            raise SettingsError(f"metric={metric!r} requires column types. Use tune, KNNClassifier or KNNRegressor.")
        return points
    degrees = check_matrix(points, name)
    check_degrees(degrees, name)
    return RADIUS * to_unit_vectors(degrees)


def query_index(index: SearchIndex, queries: Any, k: int, groups: np.ndarray | None = None) -> Neighbors:
    """Return the k nearest rows of an index for each query, including duplicate rows.

    Parameters
    ----------
    index : SearchIndex
    queries : array-like, or sparse matrix for a sparse index, of shape (n_queries, n_features)
    k : int
        From 1 to the number of indexed rows.
    groups : array of shape (n_queries,), optional
        The group whose rows each query excludes. It requires an index with groups and without duplicates.
    """
    n_rows = index.matrix.shape[0]
    if not isinstance(k, Integral) or not 1 <= int(k) <= n_rows:
        raise SettingsError(f"k={k!r} must be an integer from 1 to the number of training rows ({n_rows}).")
    queries = index.as_queries(queries)
    result = Neighbors(np.empty((queries.shape[0], k), np.int64), np.empty((queries.shape[0], k)))
    duplicate_queries = find_frequent_duplicates(queries) if index.duplicates else None
    next_row = index.duplicates.following if index.duplicates else np.empty(0, np.int32)
    next_query = duplicate_queries.following if duplicate_queries else np.empty(0, np.int32)

    def collect_block(query_indices: np.ndarray, matches: Matches) -> None:
        _expand_duplicates(query_indices, matches, next_row, next_query, result)

    distinct_queries = duplicate_queries.distinct.astype(np.int64) if duplicate_queries else None
    index.search(queries, int(k), collect_block, distinct_queries, groups=groups)
    return result


def query_with_ties(
    index: SearchIndex,
    queries: Any,
    k: int,
    tolerance: float,
    convert: Callable[[np.ndarray, Matches], tuple[np.ndarray, ...]],
    groups: np.ndarray | None = None,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Find each query's k nearest distinct rows, and all rows within a relative ``tolerance`` of the k-th distance.

    ``convert(query_indices, matches)`` reduces each block of matches. It returns the number of elements that it
    retains for each query, followed by parallel arrays of those elements. ``groups`` is as in `query_index`.

    Returns
    -------
    bounds : array of shape (n_queries, 2)
        The start and stop of each query's elements. Duplicate queries may share theirs.
    arrays : list of arrays
        The parallel arrays, concatenated over the blocks.
    """
    queries = index.as_queries(queries)
    duplicates = find_frequent_duplicates(queries) if index.duplicates and groups is None else None
    distinct_queries = duplicates.distinct.astype(np.int64) if duplicates else None

    def collect_block(query_indices: np.ndarray, matches: Matches) -> tuple[np.ndarray, ...]:
        return query_indices, *convert(query_indices, matches)

    blocks = index.search(queries, k, collect_block, distinct_queries, tolerance, groups)
    if not blocks:  # There are no queries, but the arrays still need their dtypes.
        blocks = [collect_block(np.empty(0, int), Matches(np.zeros(1, np.int64), np.empty(0), np.empty(0, np.int32)))]
    query_indices, counts, *arrays = map(np.concatenate, zip(*blocks, strict=True))
    bounds = np.empty((queries.shape[0], 2), np.int64)
    bounds[query_indices] = np.column_stack([counts.cumsum() - counts, counts.cumsum()])
    return bounds[duplicates.first] if duplicates else bounds, arrays


@compile_kernel
def _expand_duplicates(
    query_indices: np.ndarray, matches: Matches, next_row: np.ndarray, next_query: np.ndarray, result: Neighbors
) -> None:
    """Write the matches to ``result``, restoring duplicate rows and duplicate queries.

    ``next_row`` and ``next_query`` are linked lists of duplicates that end in -1, or are empty if there are none.
    """
    k = result.indices.shape[1]
    for i, q in enumerate(query_indices):
        start, stop = matches.offsets[i], matches.offsets[i + 1]
        if start == stop:
            continue
        rows, distances = matches.rows[start:stop], matches.distances[start:stop]
        out_indices = result.indices[q]
        out_distances = result.distances[q]
        first = 0
        if not len(next_row):
            for j in range(k):
                out_indices[j] = rows[j]
                out_distances[j] = distances[j]
            continue
        for j in range(k):  # Merge, by row index, the lists that have the same distance. `rows` holds their heads.
            while rows[first] < 0:
                first += 1
            best = first
            for other in range(first + 1, len(rows)):
                if distances[other] != distances[first]:
                    break
                if 0 <= rows[other] < rows[best]:
                    best = other
            out_indices[j] = rows[best]
            out_distances[j] = distances[best]
            rows[best] = next_row[rows[best]]
        duplicate = next_query[q] if len(next_query) else -1
        while duplicate >= 0:
            for j in range(k):
                result.indices[duplicate, j] = out_indices[j]
                result.distances[duplicate, j] = out_distances[j]
            duplicate = next_query[duplicate]
