import pickle
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from knnpipe.errors import SettingsError
from knnpipe.neighbors.brute_force import FloatScan, QuantizedScan
from knnpipe.neighbors.index import NeighborIndex, SparseIndex, choose_strategy
from knnpipe.neighbors.inverted_file import InvertedFile
from knnpipe.neighbors.kd_tree import KDTreeSearch
from knnpipe.neighbors.metrics import CHEBYSHEV, DOT, L2
from knnpipe.neighbors.query import make_index, query_index


@pytest.fixture
def train():
    return np.random.default_rng(0).normal(size=(2000, 30))


@pytest.mark.parametrize(
    ("n_rows", "n_features", "metric", "n_queries", "k", "expected"),
    [
        (511, 3, L2, 1, 5, FloatScan),
        (512, 3, L2, 1, 5, KDTreeSearch),
        (512, 3, DOT, 1, 5, QuantizedScan),
        (512, 6, L2, 1, 10, KDTreeSearch),
        (512, 6, L2, 1, 11, QuantizedScan),
        (512, 8, CHEBYSHEV, 1, 5, KDTreeSearch),
        (512, 9, CHEBYSHEV, 1, 5, FloatScan),
        (512, 60_001, L2, 1, 5, FloatScan),
        (8000, 20, L2, 999, 5, QuantizedScan),
        (8000, 20, L2, 1000, 5, InvertedFile),
    ],
)
def test_choose_strategy(n_rows, n_features, metric, n_queries, k, expected):
    assert choose_strategy(n_rows, n_features, metric, n_queries, k) is expected


def test_make_index_dispatches_on_matrix_type():
    assert isinstance(make_index(np.eye(3), "l2"), NeighborIndex)
    assert isinstance(make_index(csr_array(np.eye(3)), "l2"), SparseIndex)


def test_index_does_not_copy_float64_matrix(train):
    assert np.shares_memory(NeighborIndex(train, "l2").matrix, train)


def test_index_quantizes_rows_once(train):
    index = NeighborIndex(train, "l2")
    query_index(index, train[:1], 1)
    with patch.object(QuantizedScan, "__init__", side_effect=AssertionError):
        assert query_index(index, train[7:8], 1).indices.tolist() == [[7]]


def test_pickled_index_omits_cpu_specific_codes(train):
    index = NeighborIndex(train, "l2")
    expected = query_index(index, train[:5], 3)
    serialized = pickle.dumps(index)
    assert b"QuantizedScan" not in serialized
    assert_array_equal(query_index(pickle.loads(serialized), train[:5], 3).indices, expected.indices)


def test_cosine_index_deduplicates_parallel_rows():
    index = NeighborIndex(np.random.default_rng(0).normal(size=(9000, 1)), "cosine")
    assert len(index.duplicates.distinct) <= 6


def test_default_thread_count_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert NeighborIndex(np.eye(3), "l2", None).threads == 1
    assert NeighborIndex(np.eye(3), "l2", 2).threads == 2


def test_query_excludes_its_own_group():
    rows, groups = np.array([[0.0], [1.0], [3.0], [7.0]]), np.array([0, 0, 1, 1])
    result = query_index(NeighborIndex(rows, "l2", groups=groups), rows, 1, groups)
    assert result.indices.ravel().tolist() == [2, 2, 1, 1]


def test_search_retries_until_all_ties_fit():
    # All 600 rows tie at distance 1, which exceeds the initial buffer capacity.
    angles = np.linspace(0, 6, 600)
    index = NeighborIndex(np.column_stack([np.cos(angles), np.sin(angles)]), "l2")
    counts = index.search(np.zeros((1, 2)), 1, lambda _, matches: matches.offsets[-1], tolerance=1e-9)
    assert counts == [0, 600]


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine", "dot"])
def test_sparse_index_matches_dense_index(train, metric):
    rows = np.where(train[:210] > 0, train[:210], 0)
    expected = query_index(NeighborIndex(rows[10:], metric), rows[:10], 5)
    result = query_index(SparseIndex(csr_array(rows[10:]), metric), csr_array(rows[:10]), 5)
    assert_array_equal(result.indices, expected.indices)
    assert_allclose(result.distances, expected.distances)


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine"])
def test_sparse_index_returns_zero_distance_for_identical_row(train, metric):
    rows = csr_array(train[:50])
    assert not query_index(SparseIndex(rows, metric), rows, 1).distances.any()


def test_sparse_index_rejects_unsupported_metric():
    with pytest.raises(SettingsError, match="does not support chebyshev"):
        SparseIndex(csr_array(np.eye(3)), "chebyshev")
