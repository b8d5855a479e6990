"""The learned model: its components against NumPy references, and its accuracy, robustness and explanations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import make_table
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import brier_score_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from knnpipe import KNNClassifier, KNNRegressor, load_model, tune
from knnpipe.datasets.schema import Schema
from knnpipe.models.learned import metric_learning
from knnpipe.models.learned.additive import N_KNOTS, AdditiveFunction, Basis
from knnpipe.models.learned.calibration import ProbabilityCalibrator
from knnpipe.models.learned.gam import GAM
from knnpipe.models.learned.metric_learning import KrigingTargets, LearnedMetric
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import FeatureLayout

BOTH_MODELS = {"models": ["knn", "learned"], "metrics": "l2", "weights": "uniform"}
SMALL_GRID = BOTH_MODELS | {"folds": 2, "k_values": [5, 51]}


@pytest.fixture
def few_iterations(monkeypatch):
    """Shorten metric learning, for tests that do not depend on its convergence."""
    monkeypatch.setattr(metric_learning, "_MIN_ITERATIONS", 20)
    monkeypatch.setattr(metric_learning, "_MAX_ITERATIONS", 20)


def make_friedman(n_rows, n_features, seed=0):
    """Return Friedman's first problem: five informative features, two of which interact, and noise features."""
    X = pd.DataFrame(np.random.default_rng(seed).random((n_features, n_rows)).T).add_prefix("x")
    signal = 10 * np.sin(np.pi * X.x0 * X.x1) + 20 * (X.x2 - 0.5) ** 2 + 10 * X.x3 + 5 * X.x4
    return X.assign(y=signal + np.random.default_rng(seed + 1).normal(size=n_rows))


def compute_covariance(points, kernel):
    distances = cdist(points, points, "cityblock" if kernel.is_l1 else "euclidean")
    return (1 + kernel.smoothness * distances) * np.exp(-distances)


def fit_gam(X, y):
    n_features = X.shape[1]
    training = TrainingSet.from_matrix(Schema.from_numeric(n_features, []), X, y, may_have_missing=False)
    gam = GAM()
    gam.fit_predict(Basis(X, FeatureLayout(n_features, n_features, np.arange(n_features)), training), training)
    return gam


def test_additive_function_matches_numpy_interpolation():
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(0, 2, (100, 3)), rng.normal(size=(3, 2))
    knots, knot_values = np.sort(rng.normal(size=N_KNOTS)), rng.normal(size=(N_KNOTS, 2))
    function = AdditiveFunction(np.array([1.0, 2.0]), slopes, np.array([1]), knots[None], knot_values[None])
    splines = np.column_stack([np.interp(X[:, 1], knots, values) for values in knot_values.T])
    assert_allclose(function.evaluate(X), [1, 2] + X @ slopes + splines)
    with pytest.raises(ValueError, match="inconsistent with 2 features"):
        function.evaluate(X[:, :2])


def test_gam_recovers_smooth_terms_and_shrinks_noise_feature():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1000, 3))
    signal = np.sin(2 * X[:, 0]) + X[:, 1]
    gam = fit_gam(X, signal + rng.normal(0, 0.3, 1000))
    assert np.std(gam.predict(X) - signal) < 0.06
    assert gam.function_.compute_feature_std(X, np.arange(3), 3)[2] < 0.02


def test_gam_selects_log_link_for_multiplicative_effects():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    assert fit_gam(X, np.exp(0.5 * X.sum(axis=1) + rng.normal(0, 0.05, 500))).link_.power == 0


def test_calibrator_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    votes, base_probabilities = rng.dirichlet(np.ones(3), (2, 5000))
    expected = softmax(4 * votes, axis=1)
    labels = rng.multinomial(1, expected).argmax(axis=1)
    calibrator = ProbabilityCalibrator.from_votes(votes, base_probabilities, labels)
    assert np.abs(calibrator.predict_proba(votes, base_probabilities) - expected).mean() < 0.01


@pytest.mark.parametrize("is_l1", [True, False])
@pytest.mark.parametrize("block_size", [1, 4])
def test_gradient_matches_finite_difference_of_leave_block_out_loss(is_l1, block_size):
    rng = np.random.default_rng(0)
    points, rows, shrinkage = rng.normal(size=(40, 3)), np.arange(40), 0.5
    in_sample, out_of_fold = rng.normal(size=(2, 40, 2)) / 4
    targets = KrigingTargets(np.tanh(points[:, :2]), in_sample, out_of_fold, rows // block_size)
    metric = LearnedMetric(points, is_l1, rng)

    def compute_loss(matrix):
        covariance = compute_covariance(points @ matrix, metric.kernel) + metric.kernel.noise * np.eye(40)
        residuals = targets.compute_residuals(rows, shrinkage)
        errors = shrinkage * (in_sample - out_of_fold) / targets.residual_std + residuals
        for block in np.unique(targets.blocks):
            mask = targets.blocks == block
            errors[mask] -= covariance[mask][:, ~mask] @ np.linalg.solve(covariance[~mask][:, ~mask], residuals[~mask])
        return (errors**2).sum() / 2

    step = np.diag([1e-6, 0, 0])
    expected = (compute_loss(metric.matrix + step) - compute_loss(metric.matrix - step)) / 2e-6
    assert metric.compute_gradients(rows, targets, shrinkage)[0][0, 0] == pytest.approx(expected, rel=0.01)


def test_prediction_matches_dense_kriging_with_fractional_ties():
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(150, 2)).astype(float)
    y = np.sin(X).sum(axis=1) * X[:, 0] + rng.normal(size=150) / 5
    model = KNNRegressor(20, scaling="learned").fit(X, y)
    preprocessor = model.estimators_[0].preprocessor
    embedding = preprocessor.transformer
    query = np.array([[1.3, 2.1]])
    values, rows = np.vstack([X, query]), np.arange(151)
    points = preprocessor.transform(values, rows)
    mean = embedding.target_mean_
    base = mean + embedding.shrinkage_ * (embedding.predict_base(preprocessor.encode(values, rows))[:, 0] - mean)
    distances = np.linalg.norm(points[:-1] - points[-1], axis=1)
    kth = np.sort(distances)[19]
    fractions = np.where(distances == kth, (20 - (distances < kth).sum()) / (distances == kth).sum(), 1.0)
    neighbors = np.flatnonzero(distances <= kth)
    assert fractions.min() < 1
    corrections = []
    points_by_kernel = np.split(points[[*neighbors, -1]], [embedding.kernels[0].n_components], axis=1)
    for kernel_points, kernel in zip(points_by_kernel, embedding.kernels, strict=True):
        covariance = compute_covariance(kernel_points, kernel)
        noise = np.diag(kernel.noise / fractions[neighbors])
        weights = np.linalg.solve(covariance[:-1, :-1] + noise, covariance[:-1, -1])
        corrections.append(weights @ (y - base[:-1])[neighbors])
    assert model.predict(query)[0] == pytest.approx(base[-1] + np.mean(corrections), rel=1e-5)


def test_informative_features_are_found_among_500_noise_features():
    narrow, wide = (tune(make_friedman(1200, n_features), "y", **SMALL_GRID).summary for n_features in (5, 505))
    narrow_rmse = narrow["test"]["learned"]["rmse"]
    assert 1.1 * narrow_rmse < 1.45
    assert narrow_rmse < 0.75 * narrow["test"]["knn"]["rmse"]
    assert wide["test"]["learned"]["rmse"] < 1.1 * narrow_rmse
    assert set(list(wide["learned_shares"])[:5]) == {f"x{j}" for j in range(5)}


@pytest.mark.parametrize("n_features", [4, 300])
@pytest.mark.parametrize("split", [{}, {"folds": "loo"}, {"group": "site"}])
@pytest.mark.slow
def test_pure_noise_validates_at_chance(n_features, split):
    errors = []
    for seed in range(3):
        data = make_table(240, 2, seed, signal=0, n_features=n_features).assign(site=np.arange(240) % 24)
        errors.append(tune(data, "y", k_values=15, **BOTH_MODELS, **split).summary["validation"]["learned"]["mean"])
    assert np.mean(errors) == pytest.approx(0.5, abs=0.07)


@pytest.fixture(scope="module")
def friedman_experiment():
    return tune(make_friedman(400, 6), "y", **SMALL_GRID | {"k_values": 7})


def test_base_prediction_and_neighbor_contributions_sum_to_prediction(friedman_experiment):
    predictions = friedman_experiment.model.predict(make_friedman(30, 6, seed=5), "learned", neighbors=7)
    weights, residuals = (predictions.filter(regex=f"^{name}_").to_numpy() for name in ("weight", "residual"))
    assert_allclose(predictions["guess"] + (weights * residuals).sum(axis=1), predictions.predicted)
    assert_allclose(weights.sum(axis=1) + predictions["guess_share"], 1)


def test_noise_feature_has_smallest_weight(friedman_experiment):
    weights = friedman_experiment.tables["learned_distance"].groupby("feature").distance_share.first()
    assert weights.sum() == pytest.approx(1)
    assert weights.idxmin() == "x5"


@pytest.mark.usefixtures("few_iterations")
def test_linear_trend_is_extrapolated_and_flagged():
    model = tune(make_table(300, signal=20), "y", **SMALL_GRID).model
    prediction = model.predict({"x0": 30, "x1": 0, "x2": 0}, "learned")
    assert prediction.predicted[0] == pytest.approx(600, rel=0.05)
    assert prediction.far[0]


@pytest.mark.usefixtures("few_iterations")
def test_results_do_not_depend_on_thread_count_or_saving(tmp_path):
    data = make_friedman(1400, 7)
    data["y"] = pd.qcut(data.y, [0, 0.1, 0.6, 1], labels=list("abc"))
    serial, parallel = (tune(data, "y", threads, **SMALL_GRID) for threads in (1, 2))
    assert_frame_equal(serial.cv_runs, parallel.cv_runs, check_exact=True)
    assert serial.summary["balance"]["learned"] > 0
    serial.model.save(tmp_path / "model.npz")
    assert_frame_equal(load_model(tmp_path).predict(data[5:50]), parallel.model.predict(data)[5:50], check_exact=True)


@pytest.mark.parametrize("estimator_class", [KNNRegressor, KNNClassifier])
def test_learned_estimator_outperforms_standard_scaling(estimator_class):
    X = make_friedman(800, 12)
    y = X.pop("y") > 14 if estimator_class is KNNClassifier else X.pop("y")
    learned_score, standard_score = (
        estimator_class(25, scaling=scaling).fit(X[:600], y[:600]).score(X[600:], y[600:])
        for scaling in ("learned", "standard")
    )
    assert learned_score > standard_score + 0.03


DEGENERATE_TABLES = {
    "nine_rows": make_table(9),
    "constant_features": make_table(60).assign(x0=1, x1=1, x2=1),
    "almost_constant_target": make_table(60).assign(y=[0.0] * 58 + [1.5, 2.5]),
    "singleton_classes": make_table(60).assign(y=["a"] * 58 + ["b", "c"]),
    "noise_free_target": make_table(60).assign(y=lambda data: 3 * data.x0),
    "huge_target": make_table(60).assign(y=lambda data: 1e90 * np.exp(data.x0)),
    "more_features_than_rows": make_table(20, n_features=200),
    "duplicate_rows": make_table(3000).round(-1),
}


@pytest.mark.parametrize("name", DEGENERATE_TABLES)
def test_degenerate_table_gets_finite_predictions(name):
    predictions = tune(DEGENERATE_TABLES[name], "y", folds=2, group="none", **BOTH_MODELS).test_predictions
    assert np.isfinite(predictions.select_dtypes("number")).all(axis=None)


def tune_with_outlier(model, row, **replacements):
    """Return clean data, and an experiment with some values of ``row`` replaced. Rows from 300 are test rows."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(170, 10, 400), "b": rng.normal(size=400)})
    data = data.assign(y=data.a / 2 + data.b + rng.normal(size=400), part=["train"] * 300 + ["test"] * 100)
    corrupted = data.copy()
    corrupted.loc[row, list(replacements)] = list(replacements.values())
    return data, tune(corrupted, "y", split_column="part", **SMALL_GRID | {"models": ["knn", model]})


@pytest.mark.parametrize("model", ["learned", "linear"])
@pytest.mark.usefixtures("few_iterations")
def test_training_outlier_is_clipped(model):
    _, experiment = tune_with_outlier(model, row=7, a=17_000)
    assert experiment.summary["test"][model]["rmse"] < 1.25


@pytest.mark.parametrize("model", ["learned", "linear"])
@pytest.mark.usefixtures("few_iterations")
def test_query_outlier_is_clipped_and_flagged(model):
    data, experiment = tune_with_outlier(model, row=350, a=17_000, y=75)
    assert "test error comes from row 350 (75, predicted" in experiment.summary["notices"][0]
    predictions = experiment.model.predict({"a": [170, 17_000], "b": [0, 0]}, model, interval=0.9)
    assert predictions.far.tolist() == [False, True]
    assert predictions.predicted[1] < 1.1 * data.y.max()
    assert predictions.lower[1] < data.y.min()
    assert predictions.upper[0] - predictions.lower[0] < 5


def test_multiplicative_extrapolation_is_bounded():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(800, 4))).add_prefix("x")
    data["y"] = np.exp(12 + 0.2 * data.sum(axis=1) + 0.15 * rng.normal(size=800))
    model = tune(data, "y", **SMALL_GRID).model
    prediction = model.predict(dict.fromkeys(data.columns[:4], 3.5), "learned", interval=0.9)
    assert prediction.predicted[0] < 1.25 * data.y.max()
    assert prediction.far[0]
    assert prediction.lower[0] < data.y.median()


def test_small_probabilities_are_calibrated_and_nonzero():
    X = make_friedman(4000, 5)
    y = (X.pop("y") > 20).to_numpy(int)
    probabilities = KNNClassifier(51, scaling="learned").fit(X[:3000], y[:3000]).predict_proba(X[3000:])
    true_class_probabilities = probabilities[np.arange(1000), y[3000:]]
    assert probabilities.min() > 0
    assert (probabilities[:, 1] < 0.01).sum() > 500
    assert (true_class_probabilities < 0.01).sum() <= 3


def test_learned_outperforms_knn_on_smooth_target():
    X = make_friedman(800, 5).drop(columns="y")
    X_train, X_test, y_train, y_test = train_test_split(X, np.sin(6 * X.x0 * X.x1), random_state=0)

    def compute_rmse(k, scaling):
        return root_mean_squared_error(y_test, KNNRegressor(k, scaling=scaling).fit(X_train, y_train).predict(X_test))

    assert compute_rmse(51, "learned") < 0.2 * min(compute_rmse(k, "standard") for k in (5, 51))


def test_learned_outperforms_knn_on_separable_classes():
    X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

    def compute_brier(k, scaling):
        return brier_score_loss(y_test, KNNClassifier(k, scaling=scaling).fit(X_train, y_train).predict_proba(X_test))

    assert compute_brier(51, "learned") < min(compute_brier(k, "standard") for k in (3, 51))
