"""Cross-validation scores agree with scikit-learn and with reference values, and depend only on what they should."""

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import BASIC_MODELS, SMALL_GRID, make_table
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from knnpipe import tune

SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler, "robust": RobustScaler}


def compute_regression_scores(model, X, y):
    predicted = model.predict(X)
    return {
        "mse": metrics.mean_squared_error(y, predicted),
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r2": metrics.r2_score(y, predicted),
    }


def compute_classification_scores(model, X, y, positive):
    predicted, probabilities = model.predict(X), model.predict_proba(X)
    labels = model.classes_ if positive is None else np.array([int(positive)])
    is_actual = y[:, None] == labels
    scores = {
        "roc_auc": metrics.roc_auc_score(is_actual, probabilities[:, labels]),
        "average_precision": metrics.average_precision_score(is_actual, probabilities[:, labels]),
        "log_loss": metrics.log_loss(y, probabilities),
        "brier": metrics.brier_score_loss(y, probabilities),
    }
    second_highest, highest = np.sort(probabilities)[:, -2:].T
    if (highest == second_highest).any():  # scikit-learn breaks a tied vote differently, so its labels are no oracle.
        return scores
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, predicted, labels=labels, average="macro", zero_division=0
    )
    return scores | {
        "sensitivity": recall,
        "specificity": np.mean([np.mean(predicted[y != label] != label) for label in labels]),
        "precision": precision,
        "f1": f1,
        "accuracy": metrics.accuracy_score(y, predicted),
        "error": metrics.zero_one_loss(y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
    }


def compute_expected_scores(model, X, y, positive):
    if hasattr(model, "predict_proba"):
        return compute_classification_scores(model, X, y, positive)
    return compute_regression_scores(model, X, y)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    ("seed", "scaling", "metric"), [(0, "standard", "l2"), (1, "minmax", "cosine"), (2, "robust", "l1")]
)
def test_run_scores_match_scikit_learn(n_classes, seed, scaling, metric):
    frame = make_table(150, n_classes, seed)
    X, y = frame.filter(like="x").to_numpy(), frame.y.to_numpy()
    experiment = tune(frame, "y", k_values=[1, 7], scalings=scaling, metrics=metric, folds=3, models="knn", seed=seed)
    estimator_class = KNeighborsClassifier if n_classes else KNeighborsRegressor
    runs = experiment.cv_runs.groupby(["fold", "weights", "k"])
    assert len(runs) == 12
    for (fold, weights, k), run in runs:
        is_validation = (experiment.splits.fold == fold).to_numpy()
        is_training = (experiment.splits.part != "test").to_numpy() & ~is_validation
        scaled = SCALERS[scaling]().fit(X[is_training]).transform(X)
        model = estimator_class(k, weights=weights, metric=metric).fit(scaled[is_training], y[is_training])
        positive = experiment.summary["positive"]
        expected = compute_expected_scores(model, scaled[is_validation], y[is_validation], positive)
        actual = run.set_index("score").value[list(expected)].to_dict()
        assert actual == pytest.approx(expected, rel=1e-7, abs=1e-9)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_linear_baseline_matches_scikit_learn(n_classes):
    frame = make_table(300, n_classes)
    X, y = frame.filter(like="x").to_numpy(), frame.y.to_numpy()
    experiment = tune(frame, "y", folds=2, **SMALL_GRID)
    is_test = (experiment.splits.part == "test").to_numpy()
    scaled = StandardScaler().fit(X[~is_test]).transform(X)
    model = (LogisticRegression() if n_classes else LinearRegression()).fit(scaled[~is_test], y[~is_test])
    expected = compute_expected_scores(model, scaled[is_test], y[is_test], experiment.summary["positive"])
    assert experiment.summary["test"]["linear"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("k", "mean", "sd", "test_mse"),
    [(1, 5.0359, 0.4314, 3.6563), (5, 4.4605, 0.5368, 3.7571), (25, 4.4786, 0.4718, 3.8554)],
)
def test_galton_mse_matches_reference_values(k, mean, sd, test_mse):
    settings = {"split_column": "part", "fold_column": "fold", "weights": "uniform", "models": BASIC_MODELS}
    experiment = tune(RESOURCES / "galton_fixed_split.csv", "childHeight", k_values=k, **settings)
    mse = experiment.cv_summary.query("score == 'mse'").set_index("model")
    assert_allclose(mse.loc[["knn", "linear"], ["mean", "sd"]], [[mean, sd], [4.1955, 0.4112]], atol=5e-5)
    assert experiment.summary["test"]["knn"]["mse"] == pytest.approx(test_mse, abs=5e-5)
    assert experiment.summary["test"]["linear"]["mse"] == pytest.approx(3.8020, abs=5e-5)
    assert experiment.summary["selected"]["model"] == "linear"


@pytest.mark.parametrize(("n_classes", "task"), [(0, "regression"), (3, "classification")])
def test_scores_of_one_k_do_not_depend_on_other_k_values(n_classes, task):
    frame = make_table(120, n_classes).round()  # Rounding creates tied distances.
    settings = {"task": task, "models": "knn,learned", "validation_size": 0.3}
    alone, in_grid = (
        tune(frame, "y", k_values=k_values, **settings).cv_runs.query("k == 5").reset_index(drop=True)
        for k_values in (5, [1, 5, 25])
    )
    assert set(alone.model) == {"knn", "learned"}
    assert_frame_equal(alone, in_grid, rtol=1e-12)


def test_scores_do_not_depend_on_row_or_column_order(penguins):
    frame = penguins.assign(part=np.where(penguins.index % 4, "train", "test"), fold=penguins.index % 3)
    shuffled = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    settings = {"split_column": "part", "fold_column": "fold", "models": "knn", "k_values": [1, 5, 25]}
    expected = tune(frame, "species", **settings).cv_runs
    assert_frame_equal(tune(shuffled, "species", **settings).cv_runs, expected, rtol=1e-9)


def test_training_score_includes_query_among_neighbors():
    rmse = tune(make_table(), "y", **SMALL_GRID).cv_summary.query("score == 'rmse' and model == 'knn'").set_index("k")
    assert rmse.train_mean[1] == 0
    assert 0 < rmse.train_mean[5] < rmse["mean"][5]


@pytest.mark.parametrize("group", [None, "site"])
def test_leave_one_out_matches_refitting(group):
    frame = make_table(80, signal=9).assign(site=np.arange(80) % 11)
    experiment = tune(frame, "y", folds="loo", group=group, features=["x0", "x1", "x2"], **SMALL_GRID)
    training = frame[experiment.splits.part != "test"]
    X, y = StandardScaler().fit_transform(training.filter(like="x")), training.y.to_numpy()
    options = {"cv": LeaveOneGroupOut(), "groups": training.site} if group else {"cv": LeaveOneOut()}
    models = KNeighborsRegressor(1), KNeighborsRegressor(5), LinearRegression(), DummyRegressor()
    expected = [metrics.mean_squared_error(y, cross_val_predict(model, X, y, **options)) for model in models]
    assert_allclose(experiment.cv_summary.query("score == 'mse'")["mean"], expected, rtol=1e-6)


def test_leave_one_out_supports_classification(penguins, short_metric_learning):
    errors = tune(penguins, "species", folds="loo", metrics="l2", k_values=[1, 5]).summary["validation"]
    assert errors["knn"]["mean"] < 0.03
    assert errors["linear"]["mean"] < 0.03
    assert errors["dummy"]["mean"] == pytest.approx(1 - 114 / 258)


def test_gower_distance_is_mean_of_column_differences():
    partitions = ["train", "train", "validation", "test"]
    frame = pd.DataFrame({"x": [0, 10, 4, 7.5], "c": list("abab"), "y": [1.5, 2, 3, 4], "part": partitions})
    model = tune(frame, "y", split_column="part", metrics="gower", k_values=1).model
    prediction = model.predict(pd.DataFrame({"x": [1], "c": ["b"]}), "knn", neighbors=3)
    assert prediction.filter(like="distance").iloc[0].tolist() == pytest.approx([0.9 / 2, 1.1 / 2, 1.3 / 2])
