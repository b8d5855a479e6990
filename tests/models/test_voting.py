"""The tie-aware vote of the ``knn`` model, against a NumPy reference and worked examples."""

import tracemalloc

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from knnpipe import KNNClassifier, KNNRegressor
from knnpipe.datasets.schema import Schema
from knnpipe.models.base import Samples
from knnpipe.models.neighborhoods import VotingSearcher
from knnpipe.models.weights import WEIGHTS
from knnpipe.preprocessing.preprocessor import fit_preprocessor
from knnpipe.preprocessing.training_set import TrainingSet


def make_searcher(X, y, metric, n_classes=0, groups=None):
    schema = Schema.from_numeric(X.shape[1], "abcd"[:n_classes])
    training = TrainingSet.from_matrix(schema, X, y, may_have_missing=False)
    return VotingSearcher(training, fit_preprocessor("none", training), metric, groups=groups)


def make_tied_rows(rng, n_rows, n_features):
    """Return rows on a coarse grid, so that many distances are equal."""
    X = rng.integers(-2, 3, (n_rows, n_features)) * 0.1
    X[:2] = [[-0.2], [0.2]]  # No column is constant.
    return X


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    n_rows=st.sampled_from([12, 60, 700]),  # The last has enough distinct rows for a k-d tree or a quantized scan.
    n_features=st.sampled_from([1, 2, 5, 12]),
    k=st.integers(1, 9),
    n_extra_neighbors=st.sampled_from([0, 3]),
    metric=st.sampled_from(["l1", "l2", "cosine", "chebyshev", "l3", "dot"]),
    weights=st.sampled_from(list(WEIGHTS)),
)
def test_vote_on_tied_rows_matches_reference(seed, n_rows, n_features, k, n_extra_neighbors, metric, weights):
    rng = np.random.default_rng(seed)
    weights = "uniform" if metric == "dot" else weights
    n_queries = 2 if weights == "optimal" else 8  # The reference for optimal weights is quadratic in n_rows.
    X = make_tied_rows(rng, n_rows, n_features)
    y = rng.normal(size=n_rows)
    labels = rng.permutation(np.arange(n_rows) % 3).astype(np.int32)
    queries = rng.integers(-2, 3, (n_queries, n_features)) * 0.1
    samples, max_k = Samples.from_matrix(queries), k + n_extra_neighbors

    regression = make_searcher(X, y, metric).search(samples, max_k).vote(k, weights)
    assert_allclose(regression.predicted[0], reference.predict_values(X, y, queries, k, metric, weights), atol=1e-9)

    classification = make_searcher(X, labels, metric, n_classes=3).search(samples, max_k).vote(k, weights)
    expected_probabilities, expected_classes = reference.predict_classes(X, labels, queries, k, metric, weights)
    assert_allclose(classification.to_probability_matrix(3), expected_probabilities, atol=1e-9)
    assert_array_equal(classification.predicted[0], expected_classes)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    n_rows=st.sampled_from([40, 900]),
    n_features=st.sampled_from([1, 4, 10]),
    group_size=st.sampled_from([1, 10]),
)
def test_vote_excludes_query_group(seed, n_rows, n_features, group_size):
    rng = np.random.default_rng(seed)
    X = make_tied_rows(rng, n_rows, n_features)
    y = rng.normal(size=n_rows)
    groups = (rng.permutation(n_rows) // group_size).astype(np.int32)
    neighborhoods = make_searcher(X, y, "l1", groups=groups).search(Samples.from_matrix(X), 7, groups)
    predicted = neighborhoods.vote(4, "distance").predicted[0]
    for row in range(15):
        is_other_group = groups != groups[row]
        expected = reference.predict_values(X[is_other_group], y[is_other_group], [X[row]], 4, "l1", "distance")
        assert predicted[row] == pytest.approx(expected[0])


def test_tie_tolerance_is_relative_to_each_kth_distance():
    X = 1 + np.array([0, 0.6, 0.9, 1.2, 1.5, 1.7, 5])[:, None] * 1e-9
    neighborhoods = make_searcher(X, 2.0 ** np.arange(7), "l1").search(Samples.from_matrix(np.zeros((1, 1))), 2)
    assert [neighborhoods.vote(k, "uniform").predicted[0, 0] for k in (1, 2)] == pytest.approx([7 / 3, 31 / 5])


@pytest.mark.parametrize("step", [1, -1])
def test_rows_tied_at_kth_distance_get_equal_weights(step):
    model = KNNClassifier(1).fit([[-1], [1]][::step], ["a", "b"][::step])
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("nearest_label", ["b", "z"])
def test_tied_vote_selects_class_of_nearest_row(nearest_label):
    assert KNNClassifier(2).fit([[1], [5]], [nearest_label, "c"]).predict([[0]]) == [nearest_label]


def test_tied_vote_at_equal_distances_selects_more_frequent_class():
    assert KNNClassifier(2).fit([[-1], [1], [9]], ["a", "b", "b"]).predict([[0]]) == ["b"]


@pytest.mark.parametrize("columns", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_rounding_error_does_not_break_tie(columns):
    X = np.array([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1]])[:, columns]
    assert KNNRegressor(1, "l1").fit(X, [0, 10]).predict([[0, 0, 0]]) == [5]


def test_distance_weights_use_only_rows_at_zero_distance():
    assert KNNRegressor(3, weights="distance").fit([[0], [0], [1]], [2, 4, 100]).predict([[0]]) == [3]


def test_memory_is_not_quadratic_in_duplicate_rows():
    X, y = np.ones((5000, 4)), ["a"] * 1500 + ["b"] * 3500
    KNNClassifier(3).fit(X, y).predict(X[:2])  # Compile before tracing allocations.
    tracemalloc.start()
    probabilities = KNNClassifier(3).fit(X, y).predict_proba(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(probabilities[:, 0], 0.3)
    assert peak_bytes < 5e6


def test_distinct_tied_rows_are_merged_into_few_aggregates():
    X = (np.arange(4096)[:, None] >> np.arange(12) & 1) * 2.0 - 1  # The vertices of a hypercube.
    labels = (np.arange(4096) < 1024).astype(np.int32)
    neighborhoods = make_searcher(X, labels, "l2", n_classes=2).search(Samples.from_matrix(np.zeros((1, 12))), 5)
    assert len(neighborhoods.aggregates.size) <= 7
    assert_allclose(neighborhoods.vote(3, "distance").to_probability_matrix(2), [[0.75, 0.25]])


def test_zero_queries_give_empty_prediction():
    neighborhoods = make_searcher(np.eye(3), np.arange(3.0), "l2").search(Samples.from_matrix(np.empty((0, 3))), 2)
    assert neighborhoods.vote(2, "uniform").predicted.shape == (1, 0)


@pytest.mark.parametrize("scaling", ["standard", "minmax", "robust", "none"])
def test_column_that_varies_only_by_rounding_error_is_ignored(scaling):
    X = np.array([[0, 0.3], [1, 0.1 + 0.2], [2, 0.3], [4, 0.1 + 0.2]])
    model = KNNRegressor(2, weights="distance", scaling=scaling).fit(X, [0, 1, 2, 4])
    assert_allclose(model.predict([[0.9, 0.3], [2.5, 7]]), [0.9, 2.0 * 0.75 + 2.5 * 0.25])
