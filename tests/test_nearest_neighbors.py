"""`NearestNeighbors` agrees with scikit-learn's."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, csr_matrix, random_array
from sklearn import config_context, neighbors
from sklearn.utils.estimator_checks import check_estimator

from knnpipe import KnnpipeError, NearestNeighbors, find_neighbors


def test_index_passes_scikit_learn_checks():
    assert {result["status"] for result in check_estimator(NearestNeighbors(), on_skip=None)} <= {"passed", "skipped"}


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine"])
@pytest.mark.parametrize("n_sparse_features", [0, 30, 3000])
def test_queries_match_scikit_learn(metric, n_sparse_features):
    X = np.random.default_rng(0).normal(size=(620, 20))
    if n_sparse_features:
        X = random_array((120, n_sparse_features), density=0.5, rng=0, format="csr")
    index = NearestNeighbors(4, metric).fit(X[20:])
    reference = neighbors.NearestNeighbors(n_neighbors=4, metric=metric).fit(X[20:])
    for arguments in ({}, {"X": X[:1]}, {"X": X[:20], "n_neighbors": 2}):
        assert_allclose(index.kneighbors(**arguments), reference.kneighbors(**arguments))
        for mode in ("connectivity", "distance"):
            expected = reference.kneighbors_graph(**arguments, mode=mode).toarray()
            assert_allclose(index.kneighbors_graph(**arguments, mode=mode).toarray(), expected)


@pytest.mark.parametrize("metric", ["haversine", "mahalanobis", "braycurtis"])
def test_training_queries_match_find_neighbors(metric):
    X = np.random.default_rng(0).uniform(0, 80, size=(50, 2))
    expected = find_neighbors(X, X, 4, metric)
    distances, indices = NearestNeighbors(3, metric).fit(X).kneighbors()
    assert_allclose(indices, expected.indices[:, 1:])
    assert_allclose(distances, expected.distances[:, 1:])


def test_index_is_picklable_and_copies_rows():
    X = np.random.default_rng(0).normal(size=(600, 20))
    index, queries = NearestNeighbors().fit(X), X[:5].copy()
    X[:] = 0
    indices = pickle.loads(pickle.dumps(index)).kneighbors(queries, 1, return_distance=False)
    assert indices.ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("interface", "expected"), [("sparray", csr_array), ("spmatrix", csr_matrix)])
def test_graph_type_follows_sparse_interface(interface, expected):
    with config_context(sparse_interface=interface):
        assert type(NearestNeighbors(1).fit(np.eye(3)).kneighbors_graph()) is expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"k": 0}, "k=0 must be"),
        ({"k": 4}, "k=4 must be"),
        ({"metric": "gower"}, "requires column types"),
        ({"metric": "haversine"}, "latitude"),
        ({"threads": "2"}, "threads='2'"),
    ],
)
def test_invalid_parameter_raises(parameters, message):
    with pytest.raises(KnnpipeError, match=message):
        NearestNeighbors(**parameters).fit(np.eye(3)).kneighbors(np.eye(3))
