"""The scikit-learn estimators follow its conventions and agree with its k-NN."""

import doctest
import pickle
import subprocess
import sys
from importlib import import_module

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, random_array
from sklearn.datasets import load_wine
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from knnpipe import KNNClassifier, KnnpipeError, KNNRegressor


@pytest.mark.parametrize(
    "estimator",
    [
        KNNClassifier(),
        KNNRegressor(),
        KNNRegressor(scaling="learned"),
        KNNClassifier(scaling="learned"),
        KNNClassifier(3, "l1", "gaussian", "robust"),
    ],
    ids=repr,
)
def test_estimator_passes_scikit_learn_checks(estimator, short_metric_learning):
    assert {result["status"] for result in check_estimator(estimator, on_skip=None)} <= {"passed", "skipped"}


def test_grid_search_over_pipeline_matches_scikit_learn():
    X, y = load_wine(return_X_y=True)

    def score_grid(estimator, parameter):
        pipeline = Pipeline([("scaler", StandardScaler()), ("knn", estimator)])
        return GridSearchCV(pipeline, {parameter: [1, 5, 9]}).fit(X, y).cv_results_["mean_test_score"]

    expected = score_grid(KNeighborsClassifier(weights="distance"), "knn__n_neighbors")
    assert_allclose(score_grid(KNNClassifier(weights="distance"), "knn__k"), expected)


@pytest.mark.parametrize("n_features", [2, 30])
def test_fitted_estimator_is_picklable_and_copies_training_data(n_features):
    X = np.random.default_rng(0).normal(size=(900, n_features))
    model, queries = KNNRegressor(3).fit(X, X[:, 0].copy()), X[:20] + 0.1
    expected = model.predict(queries)
    X[:] = 0
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(queries), expected)


def test_package_import_defers_numerical_libraries():
    code = "import sys, knnpipe; print({'numpy', 'numba', 'pandas', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("n_features", [30, 3000])
@pytest.mark.parametrize("metric", ["l1", "l2", "cosine"])
def test_sparse_multioutput_regression_matches_scikit_learn(n_features, metric):
    X = random_array((300, n_features), density=20 / n_features, rng=0, format="csr")
    y = np.random.default_rng(0).normal(size=(300, 2))
    model = KNNRegressor(4, metric, "distance").fit(X[:250], y[:250])
    reference = KNeighborsRegressor(4, metric=metric, weights="distance").fit(X[:250], y[:250])
    assert_allclose(model.predict(X[250:]), reference.predict(X[250:]))
    assert_allclose(model.kneighbors(), reference.kneighbors())
    for arguments in ({}, {"X": X[250:], "n_neighbors": 2, "mode": "distance"}):
        assert_allclose(
            model.kneighbors_graph(**arguments).toarray(), reference.kneighbors_graph(**arguments).toarray()
        )


def test_estimator_predicts_from_read_only_memory_map(tmp_path, short_metric_learning):
    X = np.random.default_rng(0).normal(size=(2000, 12)).round()
    for model in (KNNRegressor(scaling="learned"), KNNRegressor(), KNNClassifier(metric="cosine")):
        for features in (X, X[:, :3]):
            joblib.dump(model.fit(features, X[:, 0]), tmp_path / "model")
            loaded = joblib.load(tmp_path / "model", mmap_mode="r")
            assert_allclose(loaded.predict(features[:50]), model.predict(features[:50]))
            assert_allclose(loaded.kneighbors(features[:50]), model.kneighbors(features[:50]))


@pytest.mark.parametrize("estimator", [KNNClassifier(), KNNRegressor()])
def test_sparse_targets_match_dense_targets(estimator):
    X = np.random.default_rng(0).normal(size=(40, 2))
    y = (X > 0).astype(int)
    expected = estimator.fit(X, y).predict(X)
    assert_allclose(estimator.fit(X, csr_array(y)).predict(X), expected)


def test_kneighbors_of_training_rows_rejects_k_equal_to_row_count():
    model = KNNRegressor(5).fit(np.eye(5), np.arange(5))
    with pytest.raises(KnnpipeError, match="k=5, but each training row has only 4 others"):
        model.kneighbors()


def test_kneighbors_accepts_uint8_k():
    X = np.arange(300.0)[:, None]
    model = KNNRegressor().fit(X, X[:, 0])
    for queries in (X, None):
        assert_allclose(model.kneighbors(queries, np.uint8(255)), model.kneighbors(queries, 255))


@pytest.mark.parametrize("name", ["knnpipe", "knnpipe.errors", "knnpipe.estimators", "knnpipe.estimators.neighbors"])
def test_docstring_examples_pass(name, short_metric_learning):
    results = doctest.testmod(import_module(name))
    assert results.attempted > 0
    assert results.failed == 0


def test_haversine_rejects_latitude_out_of_range():
    model = KNNRegressor(1, "haversine")
    with pytest.raises(KnnpipeError, match=r"latitude \(-90 to 90\)"):
        model.fit([[95, 0], [0, 0]], [0, 1])
    model.fit([[90, 0], [0, 120]], [0, 1])
    assert model.predict([[89, 170], [1, 121]]).tolist() == [0, 1]
    for method in (model.predict, model.kneighbors):
        with pytest.raises(KnnpipeError, match=r"latitude \(-90 to 90\)"):
            method([[-120, 0]])


def test_sequential_feature_selector_accepts_missing_values():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
    y = X.b.copy()
    X.iloc[0] = np.nan  # One fold has missing values in its validation rows only.
    selector = SequentialFeatureSelector(KNNRegressor(), n_features_to_select=1, cv=2).fit(X, y)
    assert selector.get_feature_names_out().tolist() == ["b"]


@pytest.mark.parametrize("n_incomplete_rows", [0, 5])
def test_array_with_missing_values_matches_data_frame(n_incomplete_rows):
    X = np.random.default_rng(0).exponential(size=(60, 3))
    y = X.sum(axis=1)
    X[:n_incomplete_rows, 0] = X[50:55, 0] = X[55:, 1] = np.nan
    expected = KNNRegressor().fit(pd.DataFrame(X[:50]), y[:50]).predict(pd.DataFrame(X[50:]))
    assert_allclose(KNNRegressor().fit(X[:50], y[:50]).predict(X[50:]), expected)


@pytest.mark.parametrize("name", ["k", "metric", "weights", "scaling", "threads"])
def test_parameter_of_wrong_type_raises(name):
    with pytest.raises(KnnpipeError, match=rf"{name}=\['a'\] must be"):
        KNNRegressor(**{name: ["a"]}).fit(np.eye(5), np.arange(5))
