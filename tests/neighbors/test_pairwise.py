"""The search under SciPy's metrics and under a function of the user."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from knnpipe import KNNClassifier, KnnpipeError, KNNRegressor, find_neighbors
from knnpipe.neighbors.metrics import METRICS

SCIPY_METRICS = [name for name, metric in METRICS.items() if metric.function or metric.whitening]
BOOLEAN_METRICS = [name for name, metric in METRICS.items() if metric.is_boolean]


@pytest.fixture
def register_metric(monkeypatch):
    def register(function):
        monkeypatch.setitem(globals(), "Distance", function)
        return f"{__name__}:Distance"

    return register


def make_counts(n_rows, seed=0):
    counts = np.random.default_rng(seed).poisson(1.5, (n_rows, 9)).astype(float)
    counts[:, 0] += 1
    return counts


def get_parameters(metric, train):
    if metric == "mahalanobis":
        return {"VI": np.linalg.inv(np.cov(train.T))}
    return {"V": train.var(axis=0, ddof=1)} if metric == "seuclidean" else {}


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_search_matches_cdist_across_blocks(metric, monkeypatch):
    monkeypatch.setattr("knnpipe.neighbors.pairwise._ROW_BLOCK_ELEMENTS", 500)
    train, queries = make_counts(300), make_counts(70, seed=1)
    arguments = (queries > 0, train > 0) if metric in BOOLEAN_METRICS else (queries, train)
    expected = np.nan_to_num(cdist(*arguments, metric, **get_parameters(metric, train)))
    indices, distances = find_neighbors(train, queries, 7, metric)
    assert_allclose(distances, np.sort(expected)[:, :7], atol=1e-7)
    assert_allclose(distances, np.take_along_axis(expected, indices, 1), atol=1e-7)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_ties_are_listed_by_row(metric):
    train = make_counts(200) > 1
    expected = np.argsort(cdist(train[:30], train, metric), kind="stable")[:, :9]
    assert_array_equal(find_neighbors(train, train[:30], 9, metric).indices, expected)


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_prediction_is_independent_of_row_order_and_of_other_queries(metric):
    train, queries = np.tile(make_counts(60), (2, 1)), make_counts(20, seed=1)
    target = np.random.default_rng(0).normal(size=120)
    order = np.random.default_rng(1).permutation(120)
    model = KNNRegressor(5, metric).fit(train, target)
    expected = model.predict(queries)
    assert_allclose(KNNRegressor(5, metric).fit(train[order], target[order]).predict(queries), expected, atol=1e-12)
    assert_array_equal([model.predict(query[None])[0] for query in queries], expected)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "correlation", "mahalanobis", "seuclidean"])
def test_estimators_match_scikit_learn(metric, weights):
    rng = np.random.default_rng(0)
    train, queries, labels = rng.random((150, 6)), rng.random((40, 6)), rng.integers(3, size=150)
    parameters = get_parameters(metric, train)
    if not parameters:
        train[:, 2] = 0  # A constant column affects these metrics.
    options = {"metric": metric, "weights": weights, "algorithm": "brute", "metric_params": parameters}
    assert_allclose(
        KNNClassifier(5, metric, weights).fit(train, labels).predict_proba(queries),
        KNeighborsClassifier(5, **options).fit(train, labels).predict_proba(queries),
    )
    assert_allclose(
        KNNRegressor(5, metric, weights).fit(train, labels).predict(queries),
        KNeighborsRegressor(5, **options).fit(train, labels).predict(queries),
    )


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_whitening_ignores_units_and_constant_columns(metric):
    train = np.random.default_rng(0).normal(size=(50, 3))
    changed = np.column_stack([train * [1e-9, 1, 1e9], np.full(50, 0.1)])
    expected = find_neighbors(train, train[:5], 4, metric).distances
    assert_allclose(find_neighbors(changed, changed[:5], 4, metric).distances, expected)


def test_mahalanobis_ignores_collinear_column():
    train = np.random.default_rng(0).normal(size=(50, 3))
    extended = np.column_stack([train, train.sum(axis=1)])
    expected = find_neighbors(train, train[:5], 4, "mahalanobis").distances
    assert_allclose(find_neighbors(extended, extended[:5], 4, "mahalanobis").distances, expected)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_whitening_accepts_one_training_row(metric):
    assert find_neighbors([[1, 2]], [[3, 4]], 1, metric).distances.tolist() == [[0]]


@pytest.mark.parametrize(
    ("metric", "value", "expected"),
    [("correlation", 0.1, 1), ("braycurtis", 0, 1), ("dice", 0, 1), ("jensenshannon", 0, np.sqrt(np.log(2)))],
)
def test_degenerate_row_has_defined_distances(metric, value, expected):
    rows = np.array([[value] * 3, [0, 1, 2]])
    assert_allclose(find_neighbors(rows, rows, 2, metric).distances, [[0, expected], [0, expected]])


@pytest.mark.parametrize("metric", ["correlation", "jensenshannon"])
def test_proportional_rows_tie_at_zero(metric):
    rows = np.outer(np.linspace(0.1, 7, 40), [0.3, 1.7, 2.9, 0.11])
    assert not find_neighbors(rows, rows, 40, metric).distances.any()


@pytest.mark.parametrize(
    ("metric", "train", "queries", "message"),
    [
        ("braycurtis", [[1, -2]], [[1, 2]], "non-negative"),
        ("jensenshannon", [[1, 2]], [[1, -2]], "non-negative"),
        ("jaccard", [[1.5, 0], [2.5, 1]], [[1, 0]], "never 0"),
        ("correlation", [[1], [2]], [[1]], "at least 2 features"),
        ("canberra", [[1, 2]], [[1, np.nan]], "finite"),
        ("mahalanobis", [[1, 2], [np.inf, 3]], [[1, 2]], "finite"),
        ("mahalanobis", [[1, 2], [2, 3]], [[1]], "1 columns"),
    ],
)
def test_invalid_input_is_rejected(metric, train, queries, message):
    with pytest.raises(KnnpipeError, match=message):
        find_neighbors(train, queries, 1, metric)


def test_estimator_rejects_centering_for_nonnegative_metric():
    with pytest.raises(KnnpipeError, match="scaling='standard' does not apply"):
        KNNRegressor(1, "braycurtis", scaling="standard").fit([[1], [2]], [1, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: cdist(b, a), r"returned shape \(5, 2\)"),
        (lambda a, b: None, "dtype object"),
        (lambda a, b: cdist(a, b) * 1j, "dtype complex"),
        (lambda a, b: cdist(a, b) - 1, "distance -1"),
        (lambda a, b: cdist(a, b) * np.nan, "distance nan"),
        (lambda a, b: cdist(a, b) + np.inf, "distance inf"),
        (lambda a, b: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_invalid_function_is_named_in_error(register_metric, function, message):
    with pytest.raises(KnnpipeError, match=f"metrics includes '.*:Distance'.*{message}"):
        find_neighbors(make_counts(5), make_counts(2), 1, register_metric(function))


def test_negative_rounding_error_is_zero(register_metric):
    metric = register_metric(lambda a, b: cdist(a, b) - 1e-15)
    assert find_neighbors([[1], [2]], [[1]], 1, metric).distances.tolist() == [[0]]


def test_function_cannot_modify_matrices(register_metric, monkeypatch):
    def compute_and_overwrite(queries, rows):
        distances = cdist(queries, rows)
        queries[:] = rows[:] = 0
        return distances

    monkeypatch.setattr("knnpipe.neighbors.pairwise._ROW_BLOCK_ELEMENTS", 100)
    train = make_counts(100)
    distances = find_neighbors(train, train, 3, register_metric(compute_and_overwrite)).distances
    assert_allclose(distances, find_neighbors(train, train, 3).distances)
    assert_array_equal(train, make_counts(100))


def test_function_gets_constant_columns_at_their_index(register_metric):
    metric = register_metric(lambda a, b: cdist(a[:, [1]], b[:, [1]]))
    model = KNNRegressor(1, metric).fit([[7, 0, 5], [7, 5, 0]], [0, 1])
    assert model.predict([[7, 4, 4]]).tolist() == [1]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr("knnpipe.neighbors.pairwise._MAX_BLOCK_PAIRS", 2**14)
    rows = np.random.default_rng(0).random((2000, 2))  # Under hamming, all of these tie.
    find_neighbors(rows[:9], rows[:9], 3, "hamming")
    tracemalloc.start()
    find_neighbors(rows, rows, 3, "hamming", threads=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2000**2 * 8 / 10
