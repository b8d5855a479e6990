"""`Experiment.estimator` agrees with `Experiment.model`, and works with scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_airline_series, make_table
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import PartialDependenceDisplay, partial_dependence, permutation_importance
from sklearn.model_selection import cross_val_score

from knnpipe import KnnpipeError, tune

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SETTINGS = {"models": "knn", "k_values": 9, "metrics": "l2", "weights": "uniform", "folds": 2}


def make_inputs(n_classes, is_frame=True):
    table = make_table(160, n_classes, signal=3)
    X = table.drop(columns="y")
    X.loc[::9, "x1"] = np.nan
    colors = pd.Categorical(np.random.default_rng(1).choice(["red", "blue", None], len(X)))
    return (X.assign(color=colors), table.y) if is_frame else (X.to_numpy(), table.y.to_numpy())


@pytest.mark.parametrize("is_frame", [True, False])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_estimator_matches_model_and_supports_inspection(n_classes, is_frame):
    X, y = make_inputs(n_classes, is_frame)
    experiment = tune(X, y, **SETTINGS)
    estimator = pickle.loads(pickle.dumps(experiment.estimator))
    assert_array_equal(estimator.predict(X), experiment.model.predict(X).predicted)
    assert permutation_importance(estimator, X, y, n_repeats=1, random_state=0).importances_mean.argmax() == 0
    curve = partial_dependence(estimator, X, [0], grid_resolution=3).average[-1]
    assert curve[0] < curve[-1]
    assert cross_val_score(estimator, X, y, cv=2).min() > 0.45


def test_partial_dependence_display_accepts_categorical_column(penguins):
    X, y = penguins.drop(columns="body_mass_g"), penguins.body_mass_g
    estimator = tune(X, y, **SETTINGS).estimator
    display = PartialDependenceDisplay.from_estimator(
        estimator, X, ["species"], categorical_features=["species"], ax=Figure().subplots()
    )
    assert display.pd_results[0].average.argmax() == 2  # Gentoo is the heaviest.


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        [10, 9],
        [0.0, 1.0],
        ["1", "0"],
        [" no", "yes "],
        pd.Categorical(["z", "a"], ["z", "b", "a"], True),
    ],
)
def test_labels_have_type_of_target(labels):
    X, codes = make_inputs(2)
    y = pd.Series(labels).take(codes).reset_index(drop=True)
    estimator = tune(X, y, **SETTINGS).estimator
    assert_array_equal(estimator.classes_, np.unique(y))
    assert type(estimator.predict(X).tolist()[0]) is type(y.tolist()[0])
    assert estimator.score(X, y) > 0.75
    assert_array_equal(estimator.classes_[estimator.predict_proba(X).argmax(axis=1)], estimator.predict(X))


@pytest.mark.parametrize("settings", [{}, {"miss_cost": 5}, {"min_sensitivity": 0.9}, {"models": ["knn", "learned"]}])
def test_clone_refitted_on_same_rows_matches_estimator(settings, short_metric_learning):
    X, codes = make_inputs(2)
    y = pd.Series(pd.Categorical.from_codes(codes, ["z", "a"], ordered=True))
    experiment = tune(X, y, **SETTINGS | settings)
    unfitted = clone(experiment.estimator)
    with pytest.raises(NotFittedError):
        unfitted.predict(X)
    rows = experiment.model.row_numbers
    refitted = unfitted.fit(X.iloc[rows], y.iloc[rows])
    assert_allclose(refitted.predict_proba(X), experiment.estimator.predict_proba(X), atol=0.02)
    assert_array_equal(refitted.predict(X), experiment.model.predict(X).predicted)


def test_refit_learns_new_levels():
    X, y = make_inputs(2)
    estimator = clone(tune(X, y, **SETTINGS).estimator)
    X = X.assign(x0=0.0, x1=0.0, x2=0.0, color=np.where(y, "green", "gray"))
    assert estimator.fit(X, y).score(X, y) == 1


def test_calibration_accepts_estimator():
    X, codes = make_inputs(2)
    y = np.where(codes, "high", "low")
    estimator = tune(X, y, **SETTINGS).estimator
    for calibrated in (
        CalibratedClassifierCV(estimator, cv=2),
        CalibratedClassifierCV(estimator, cv=2, ensemble=False),
        CalibratedClassifierCV(FrozenEstimator(estimator)),
    ):
        assert calibrated.fit(X, y).score(X, y) > 0.75


def test_forecast_has_no_estimator():
    experiment = tune(make_airline_series(), "y", time="month", lags=2, **SETTINGS)
    with pytest.raises(KnnpipeError, match="With lags"):
        experiment.estimator  # noqa: B018


def test_estimator_of_array_takes_frame_by_position():
    table = make_table(60)
    X = table[["x0", "x1"]]
    estimator = tune(X.to_numpy(), table.y, models="knn", k_values=5, metrics="l2", folds=2).estimator
    expected = estimator.predict(X.to_numpy())
    assert_array_equal(estimator.predict(X), expected)
    assert_array_equal(estimator.predict(pd.DataFrame(X.to_numpy())), expected)
    assert_array_equal(estimator.predict(X.set_axis(["c1", "c2"], axis=1)[["c2", "c1"]]), expected)
