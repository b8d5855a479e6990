"""`NearestNeighbors`, and the neighbor queries that it shares with the k-NN estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from knnpipe.errors import SettingsError
from knnpipe.neighbors.index import SPARSE_METRICS
from knnpipe.neighbors.metrics import normalize_metric_name
from knnpipe.neighbors.query import Neighbors, convert_points, make_index, query_index
from knnpipe.utils.limits import check_size
from knnpipe.utils.system import resolve_threads

MAX_DENSIFIED_FEATURES = 1000  # A wider sparse matrix is searched faster as it is.
_MAX_BATCH_ELEMENTS = 2**22  # Queries × their neighbors or their features.


class BaseNeighbors(BaseEstimator, ABC):
    """An estimator that indexes its training rows. Subclasses implement `_find_neighbors`."""

    k: int
    n_samples_fit_: int
    _is_sparse: bool  # Whether the training rows are stored as a sparse matrix.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_samples_fit_")

    @abstractmethod
    def _find_neighbors(self, X: Any, k: int) -> Neighbors:
        """Return the k nearest training rows of each row of X or, if X is None, of each training row."""

    def _match_sparsity(self, X: Any) -> Any:
        """Return X sparse or dense, as the training rows are stored."""
        if self._is_sparse:
            return csr_array(X)
        return X.toarray() if issparse(X) else X

    def _iter_matrices(self, X: Any, k: int) -> Iterator[Any]:
        """Yield validated queries in batches of bounded memory, with the sparsity of the training rows."""
        is_densified = issparse(X) and not self._is_sparse
        batch_size = _MAX_BATCH_ELEMENTS // (max(k, X.shape[1]) if is_densified else k) + 1
        for start in range(0, X.shape[0], batch_size):
            yield self._match_sparsity(X[start : start + batch_size])

    def kneighbors(
        self, X: Any = None, k: int | None = None, return_distance: bool = True, *, n_neighbors: int | None = None
    ) -> Any:
        """Find the nearest training rows of each query.

        Exactly k are listed, in order of distance and then of row number. So a row that ties with the last
        one may be omitted here, although it has weight in the vote.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_queries, n_features), optional
            By default the queries are the training rows, and none is its own neighbor.
        k : int, optional
            By default, the estimator's own.
        return_distance : bool, default True
            If false, only ``indices`` is returned.
        n_neighbors : int, optional
            scikit-learn's name for ``k``.

        Returns
        -------
        distances : ndarray of shape (n_queries, k)
            After any scaling. A scaling that learns from the target uses the first of several targets.
        indices : ndarray of shape (n_queries, k)
            Indices of the training rows.

        Examples
        --------
        >>> from knnpipe import KNNRegressor
        >>> model = KNNRegressor(k=2).fit([[0], [1], [3]], [0, 10, 30])
        >>> model.kneighbors([[2.5]])
        (array([[0.5, 1.5]]), array([[2, 1]]))
        """
        if not self.__sklearn_is_fitted__():  # check_is_fitted builds the tags, which is slow for a single query.
            check_is_fitted(self)
        if k is None:
            k = self.k if n_neighbors is None else n_neighbors
        _check_neighbor_count(k)
        indices, distances = self._query_training_rows(int(k)) if X is None else self._find_neighbors(X, int(k))
        return (distances, indices) if return_distance else indices

    def _query_training_rows(self, k: int) -> Neighbors:
        n_samples = self.n_samples_fit_
        if k >= n_samples:
            raise SettingsError(f"k={k}, but each training row has only {n_samples - 1} others. Lower k, or pass X.")
        indices, distances = self._find_neighbors(None, k + 1)
        is_other = indices != np.arange(n_samples)[:, None]
        is_other[is_other.all(axis=1), -1] = False  # The row itself is not listed if it has over k duplicates.
        return Neighbors(indices[is_other].reshape(-1, k), distances[is_other].reshape(-1, k))

    def kneighbors_graph(
        self, X: Any = None, k: int | None = None, mode: str = "connectivity", *, n_neighbors: int | None = None
    ) -> csr_matrix | csr_array:
        """Return the neighbors that `kneighbors` lists, as a sparse matrix.

        Parameters
        ----------
        X, k, n_neighbors
            As in `kneighbors`.
        mode : {"connectivity", "distance"}, default "connectivity"
            Whether the nonzero elements are ones or distances.

        Returns
        -------
        csr_matrix or csr_array of shape (n_queries, n_training_rows)
            As scikit-learn's setting ``sparse_interface`` selects.

        Examples
        --------
        >>> from knnpipe import KNNRegressor
        >>> model = KNNRegressor(k=2).fit([[0], [1], [3]], [0, 10, 30])
        >>> model.kneighbors_graph([[2.5]]).toarray()
        array([[0., 1., 1.]])
        """
        if mode not in ("connectivity", "distance"):
            raise SettingsError(f"mode={mode!r} must be 'connectivity' or 'distance'.")
        distances, indices = self.kneighbors(X, k, n_neighbors=n_neighbors)
        data = distances.ravel() if mode == "distance" else np.ones(indices.size)
        indptr = np.arange(0, indices.size + 1, indices.shape[1])
        sparse_type = csr_array if get_config()["sparse_interface"] == "sparray" else csr_matrix
        return sparse_type((data, indices.ravel(), indptr), (len(indices), self.n_samples_fit_))


class NearestNeighbors(BaseNeighbors):
    """A reusable index for exact nearest-neighbor queries, as ``sklearn.neighbors.NearestNeighbors``.

    Parameters
    ----------
    k : int, default 5
        The default number of neighbors: scikit-learn's ``n_neighbors``.
    metric : str, default "l2"
        Any metric of `find_neighbors`.
    threads : int, optional
        scikit-learn's ``n_jobs``. By default, every CPU that the process may use.

    Examples
    --------
    >>> from knnpipe import NearestNeighbors
    >>> index = NearestNeighbors(k=2).fit([[0], [1], [3]])
    >>> index.kneighbors([[2.5]])
    (array([[0.5, 1.5]]), array([[2, 1]]))
    """

    def __init__(self, k: int = 5, metric: str = "l2", threads: int | None = None):
        self.k = k
        self.metric = metric
        self.threads = threads

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index a copy of the rows.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_rows, n_features)
            Finite numbers, which are not scaled.
        y : ignored

        Returns
        -------
        self
        """
        _check_neighbor_count(self.k)
        X = validate_data(self, X, dtype=[np.float64, np.float32], order="C", accept_sparse="csr", copy=True)
        metric = normalize_metric_name(self.metric)
        self._is_sparse = issparse(X) and X.shape[1] > MAX_DENSIFIED_FEATURES and metric in SPARSE_METRICS
        if issparse(X):
            X = X.astype(np.float64)
            if not self._is_sparse:
                check_size("As a dense matrix, X", *X.shape)
        self._fit_X = self._match_sparsity(X)
        self._index = make_index(convert_points(self._fit_X, metric, "X"), metric, resolve_threads(self.threads))
        self.effective_metric_ = metric
        self.n_samples_fit_ = X.shape[0]
        return self

    def _find_neighbors(self, X: Any, k: int) -> Neighbors:
        X = self._fit_X if X is None else self._validate_queries(X)
        batches = (convert_points(batch, self.effective_metric_, "X") for batch in self._iter_matrices(X, k))
        return concatenate_neighbors(query_index(self._index, batch, k) for batch in batches)

    def _validate_queries(self, X: Any) -> Any:
        # validate_data takes as long as a search of a few thousand rows, so a matrix that it would accept skips it.
        is_matrix = type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,)
        if is_matrix and len(X) and not hasattr(self, "feature_names_in_") and np.isfinite(X).all():
            return X
        return validate_data(self, X, reset=False, dtype=np.float64, accept_sparse="csr")


def concatenate_neighbors(batches: Iterable[Neighbors]) -> Neighbors:
    """Join the neighbors of consecutive batches of queries."""
    first, *others = batches
    return Neighbors(*map(np.concatenate, zip(first, *others, strict=True))) if others else first


def _check_neighbor_count(k: object) -> None:
    if not isinstance(k, Integral) or int(k) < 1:
        raise SettingsError(f"k={k!r} must be a positive integer.")
