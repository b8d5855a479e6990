"""The dense and sparse search indexes, and the choice of a search strategy."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array
lazy from sklearn.metrics import pairwise_distances

from knnpipe.errors import DataError, SettingsError
from knnpipe.neighbors import kd_tree
from knnpipe.neighbors.brute_force import MAX_BATCH_QUERIES, MAX_BUFFER_SIZE, FloatScan, QuantizedScan
from knnpipe.neighbors.candidates import DONE, RETRY, TOO_MANY_FALSE_POSITIVES, Matches, QueryBlock, Strategy
from knnpipe.neighbors.distance import Points, compute_norms
from knnpipe.neighbors.inverted_file import InvertedFile
from knnpipe.neighbors.kd_tree import KDTreeSearch
from knnpipe.neighbors.metrics import COSINE, DOT, L1, L2, PAIRWISE, get_metric
from knnpipe.neighbors.microkernels import QUERY_STATE, SIMD_QUERIES
from knnpipe.utils.duplicates import Duplicates, find_duplicates, find_frequent_duplicates
from knnpipe.utils.haversine import great_circle
from knnpipe.utils.jit import as_readonly
from knnpipe.utils.system import get_default_threads, map_blocks

SPARSE_METRICS = ("l1", "l2", "cosine", "dot")
MAX_NORM = 1e150  # Squares overflow above this, and underflow below its inverse.
_MAX_QUANTIZED_FEATURES = 60_000  # Up to this count, sums of 8-bit codes are exact in float32.
_MAX_TREE_FEATURES = 5  # Above this, the quantized scan is faster. The limit is one higher for a small k.
_MAX_SMALL_K = 10
_MIN_INDEXED_ROWS = 512
_MIN_INVERTED_FILE_ROWS = 8000
_MIN_INVERTED_FILE_QUERIES = 1000
_SPARSE_BLOCK_PAIRS = 2**22
_SPARSE_L2_MARGIN = 1e-6  # Relative to the query's norm. It exceeds the error of computing l2 from inner products.

type Collector[T] = Callable[[np.ndarray, Matches], T]
type SearchIndex = NeighborIndex | SparseIndex


def _make_initial_states() -> np.ndarray:
    """Return the initial state of a query, which accepts any row, and that of padding, which accepts none."""
    states = np.zeros(2, QUERY_STATE)
    for field in ("max_distance", "min_dropped_distance", "threshold", "threshold32"):
        states[field] = np.inf, -np.inf
    return states


_INITIAL_STATES = _make_initial_states()


def check_matrix(values: ArrayLike, name: str, allow_empty: bool = True, n_features: int | None = None) -> np.ndarray:
    """Return a read-only 2-D array that the kernels accept, copying only if needed. Errors refer to it as ``name``."""
    try:
        matrix = np.asarray(values)
        if matrix.dtype.kind == "c":
            raise TypeError("complex values are not supported")
        # Each dtype needs its own compilation, which only a large matrix amortizes.
        keep_dtype = matrix.dtype in (np.float32, np.uint8) and matrix.size > 2**23
        matrix = as_readonly(matrix, None if keep_dtype else np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a matrix of real numbers: {error}") from None
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise DataError(f"{name} must be 2-dimensional with at least one column, but its shape is {matrix.shape}.")
    if not (allow_empty or len(matrix)):
        raise DataError(f"{name} must have at least one row, but its shape is {matrix.shape}.")
    if n_features not in (None, matrix.shape[1]):
        raise DataError(f"{name} has {matrix.shape[1]} columns, but train has {n_features}. They must be equal.")
    return matrix


def choose_strategy(n_rows: int, n_features: int, metric: int, n_queries: int, k: int) -> type[Strategy]:
    """Return the strategy that is expected to be fastest for ``n_rows`` distinct rows. All give the same result."""
    if n_rows < _MIN_INDEXED_ROWS:
        return FloatScan
    can_quantize = metric in (L1, L2, COSINE, DOT) and n_features <= _MAX_QUANTIZED_FEATURES
    max_tree_features = _MAX_TREE_FEATURES + (k <= _MAX_SMALL_K) if can_quantize else kd_tree.MAX_FEATURES
    if metric != DOT and n_features <= max_tree_features:
        return KDTreeSearch
    if not can_quantize:
        return FloatScan
    is_large = n_rows >= _MIN_INVERTED_FILE_ROWS and n_queries >= _MIN_INVERTED_FILE_QUERIES
    return InvertedFile if is_large else QuantizedScan


def compute_finite_norms(matrix: np.ndarray, name: str, threads: int) -> np.ndarray:
    """Return the Euclidean norm of each row, or raise DataError if one is NaN or above `MAX_NORM`."""
    norms = np.empty(len(matrix))
    zeros = np.zeros(matrix.shape[1])
    block_size = 2**20 // len(zeros) + 1
    map_blocks(lambda i, j: compute_norms(matrix[i:j], zeros, norms[i:j]), len(matrix), block_size, threads)
    if not norms.max() <= MAX_NORM:
        raise DataError(f"{name} must contain only finite values (no NaN), and no row of norm above {MAX_NORM:g}.")
    return norms


def _invert_norms(norms: np.ndarray) -> np.ndarray:
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 1 / MAX_NORM)


class NeighborIndex:
    """An exact index of dense rows. It builds each strategy's data structure on first use.

    Parameters
    ----------
    train : array-like of shape (n_rows, n_features)
    metric : str
    threads : int, optional
        By default, the number of CPUs that the process may use.
    groups : array of shape (n_rows,), optional
        The group of each row, for queries that exclude a group. A row with duplicates in other groups is never
        excluded, so the caller must subtract the duplicates that are in the query's group.

    Attributes
    ----------
    matrix : array of shape (n_rows, n_features)
        The training rows. The index references them, and they must not be modified.
    duplicates : Duplicates or None
        If set, `search` returns only the first of each set of identical rows.
    """

    def __init__(self, train: ArrayLike, metric: str, threads: int | None = None, groups: np.ndarray | None = None):
        self.matrix = check_matrix(train, "train", allow_empty=False)
        self._metric = get_metric(metric)
        self.threads = threads or get_default_threads()
        self._norms = compute_finite_norms(self.matrix, "train", self.threads)
        is_cosine = self._metric.code == COSINE
        inverse_norms = _invert_norms(self._norms) if is_cosine else np.empty(0)
        self.duplicates: Duplicates | None
        if self._metric.code == PAIRWISE:  # A function's rounding may depend on a row's position, but duplicates tie.
            self.duplicates = find_duplicates(self.matrix)
        else:
            self.duplicates = find_frequent_duplicates(self.matrix, inverse_norms if is_cosine else None)
        rows = self.duplicates.distinct if self.duplicates else np.arange(len(self.matrix), dtype=np.int32)
        row_groups = np.array([] if groups is None else groups, np.int32)
        if groups is not None and self.duplicates:
            row_groups[self.duplicates.first[groups != groups[self.duplicates.first]]] = -1
        self._points = Points(self.matrix, inverse_norms, rows, row_groups, self._metric.code, self._metric.p)
        self._strategies: dict[type[Strategy], Strategy] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_strategies": {}}  # The layout of the codes depends on the CPU.

    def as_queries(self, queries: ArrayLike) -> np.ndarray:
        return check_matrix(queries, "queries", n_features=self.matrix.shape[1])

    def search[T](
        self,
        queries: np.ndarray,
        k: int,
        collect: Collector[T],
        query_indices: np.ndarray | None = None,
        tolerance: float = 0.0,
        groups: np.ndarray | None = None,
    ) -> list[T]:
        """Find the k nearest distinct rows of each query, and return the results of ``collect`` for each block.

        Parameters
        ----------
        queries : array of shape (n_queries, n_features)
            The result of `as_queries`.
        k : int
        collect : callable
            ``collect(query_indices, matches)`` runs on the thread of each block of queries, so that only a few
            queries' ties are in memory at once. Each query is passed to it once, in an unspecified order.
        query_indices : int64 array, optional
            The queries to search for, by default all. Only for an index that has ``duplicates``.
        tolerance : float
            If positive, rows within this relative difference of the k-th distance are returned too.
        groups : array of shape (n_queries,), optional
            The group whose rows each query excludes. Only for an index that was built with groups.
        """
        n_rows, n_features = len(self._points.rows), self.matrix.shape[1]
        query_indices = np.arange(len(queries)) if query_indices is None else query_indices
        initial_type = choose_strategy(n_rows, n_features, self._metric.code, len(query_indices), k)
        if initial_type is QuantizedScan and InvertedFile in self._strategies:  # Its build cost is already paid.
            initial_type = InvertedFile
        k = min(k, n_rows)
        initial_capacity = 3 * k + 256 + min(n_features, 1500)  # More features give more false positives.

        def run_attempt(strategy_type: type[Strategy], indices: np.ndarray, attempt: int) -> np.ndarray:
            """Search for the queries at ``indices``, append to ``results``, and return their statuses."""
            strategy = self._get_strategy(strategy_type)
            capacity = min(initial_capacity * 8**attempt, n_rows + 1)
            max_matches = capacity if tolerance else k

            def search_block(start: int, stop: int) -> tuple[np.ndarray, T]:
                block = indices[start:stop]
                size = len(block) * max_matches + capacity
                matches = Matches(np.zeros(len(block) + 1, np.int64), np.empty(size), np.empty(size, np.int32))
                vectors, norms, states = self._prepare_block(queries[block], -1 if groups is None else groups[block])
                strategy.search_block(QueryBlock(vectors, norms, states, capacity, k, tolerance, attempt == 0, matches))
                if self._metric.is_geodesic:
                    n_matches = matches.offsets.max()
                    matches.distances[:n_matches] = great_circle(matches.distances[:n_matches])
                status = states["status"][: len(block)].copy()
                is_done = status == DONE  # The other queries have no matches, and are retried.
                offsets = matches.offsets[np.append(True, is_done)]
                return status, collect(block[is_done], matches._replace(offsets=offsets))

            block_size = self._choose_block_size(strategy_type is KDTreeSearch, len(indices), k, max_matches)
            statuses, collected = zip(*map_blocks(search_block, len(indices), block_size, self.threads), strict=True)
            results.extend(collected)
            return np.concatenate(statuses)

        # Retry the queries whose results are not proven exact, until none remains.
        results: list[T] = []
        attempts = [(initial_type, query_indices, 0)]
        while attempts:
            strategy_type, indices, attempt = attempts.pop()
            if len(indices):
                indices = self._get_strategy(strategy_type).order_queries(queries, indices)
                status = run_attempt(strategy_type, indices, attempt)
                if (status == DONE).all():
                    continue
                attempts.append((FloatScan, indices[status == TOO_MANY_FALSE_POSITIVES], attempt))
                attempts.append((strategy_type, indices[status == RETRY], attempt + 1))
        return results

    def _get_strategy(self, strategy_type: type[Strategy]) -> Strategy:
        if strategy_type not in self._strategies:
            points = self._points._replace(matrix=as_readonly(self.matrix))  # Unpickling makes arrays writable.
            self._strategies[strategy_type] = strategy_type(points, self._norms, self.threads)
        return self._strategies[strategy_type]

    def _choose_block_size(self, is_tree: bool, n_queries: int, k: int, max_matches: int) -> int:
        """Return a block size that balances the threads, amortizes Python's overhead, and fits in the cache."""
        n_rows, n_features = len(self._points.rows), self.matrix.shape[1]
        max_size = 4096 if is_tree else max(MAX_BATCH_QUERIES, min(2**31 // (n_rows * n_features), 2048))
        max_size = max(min(max_size, MAX_BUFFER_SIZE // max_matches, 2**21 // n_features), SIMD_QUERIES)
        cost = n_queries * (20 + k) * 20 if is_tree else n_queries * n_rows
        threads = self.threads if cost > 2**19 else 1
        n_blocks = math.ceil(n_queries / (max_size * threads)) * threads
        return math.ceil(n_queries / (n_blocks * SIMD_QUERIES)) * SIMD_QUERIES

    def _prepare_block(self, queries: np.ndarray, groups: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the padded vectors, the norms and the initial states of a `QueryBlock`."""
        n_queries, n_features = queries.shape
        vectors = np.zeros((n_queries + SIMD_QUERIES, n_features))
        vectors[:n_queries] = queries
        norms = compute_finite_norms(as_readonly(vectors[:n_queries]), "queries", 1)
        if self._metric.code == COSINE:
            vectors[:n_queries] *= _invert_norms(norms)[:, None]
        states = _INITIAL_STATES.repeat((n_queries, SIMD_QUERIES))
        states["group"][:n_queries] = groups
        return vectors, norms, states


class SparseIndex:
    """A brute-force index of a sparse matrix that is too large to densify."""

    duplicates: Duplicates | None = None

    def __init__(self, train: csr_array, metric: str) -> None:
        if metric not in SPARSE_METRICS:
            raise SettingsError(f"A sparse matrix this large does not support {metric}. Use l1, l2, cosine or dot.")
        self.matrix = train
        self.metric = metric

    def as_queries(self, queries: csr_array) -> csr_array:
        return queries

    def search[T](
        self,
        queries: csr_array,
        k: int,
        collect: Collector[T],
        query_indices: np.ndarray | None = None,
        tolerance: float = 0.0,
        groups: np.ndarray | None = None,
    ) -> list[T]:
        """See `NeighborIndex.search`. Near-ties of the k-th distance are returned even with a tolerance of 0."""
        n_queries = queries.shape[0]
        n_blocks = min(n_queries * self.matrix.shape[0] // _SPARSE_BLOCK_PAIRS + 1, n_queries)
        blocks = np.array_split(np.arange(n_queries), n_blocks)
        return [collect(block, self._search_block(queries[block], k, tolerance)) for block in blocks]

    def _search_block(self, queries: csr_array, k: int, tolerance: float) -> Matches:
        if self.metric == "dot":
            pairwise = -(queries @ self.matrix.T).toarray()
        else:
            pairwise = pairwise_distances(queries, self.matrix, self.metric)
        kth = np.partition(pairwise, k - 1, axis=1)[:, [k - 1]]
        margin = 0.0
        if self.metric == "l2":
            margin = _SPARSE_L2_MARGIN * np.sqrt(queries.multiply(queries).sum(axis=1)).reshape(-1, 1)
        query_indices, rows = np.nonzero(pairwise <= kth + (tolerance + 1e-12) * np.abs(kth) + margin)
        distances = pairwise[query_indices, rows]
        if self.metric == "l2":  # Recompute the candidates' distances from direct differences.
            differences = queries[query_indices] - self.matrix[rows]
            distances = np.sqrt(differences.multiply(differences).sum(axis=1))
        elif self.metric == "cosine":
            distances[distances < 1e-14] = 0
        order = np.lexsort((rows, distances, query_indices))
        offsets = np.searchsorted(query_indices, np.arange(len(pairwise) + 1))
        return Matches(offsets, distances[order], rows[order].astype(np.int32))
