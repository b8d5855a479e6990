"""Validation in time order uses only earlier rows."""

import numpy as np
import pandas as pd
import pytest
import reference
import yaml
from conftest import ROOT
from samples import SMALL_GRID

from knnpipe import KnnpipeError, tune


def compute_rmse(actual, predicted):
    return np.mean((actual - predicted) ** 2) ** 0.5


def test_each_fold_trains_on_earlier_rows_only(weather):
    frame = weather.sample(frac=1, random_state=0).reset_index(drop=True)
    experiment = tune(frame, "temp_max", time="date", features="temp_min", scalings="none", **SMALL_GRID)
    splits = experiment.splits
    assert frame.date[splits.part == "test"].min() > frame.date[splits.part != "test"].max()
    X, y = frame[["temp_min"]].to_numpy(), frame.temp_max.to_numpy()
    for run in experiment.cv_runs.query("k == 5 and score == 'rmse'").itertuples():
        is_validation = splits.fold == run.fold
        is_earlier = frame.date < frame.date[is_validation].min()
        predicted = reference.predict_values(X[is_earlier], y[is_earlier], X[is_validation], 5)
        assert run.value == pytest.approx(compute_rmse(y[is_validation], predicted))


def test_absolute_and_relative_lag_features_match_reference(weather):
    settings = yaml.safe_load((ROOT / "config/examples/us_temperatures.yaml").read_text())
    experiment = tune(weather, **settings | {"target": "temp_max", "validation_size": 100, "test_size": 100})
    row_counts = experiment.splits.part.value_counts().to_dict()
    assert row_counts == {"train": 295, "validation": 100, "test": 100, "dropped": 5}

    series = weather[["precipitation", "temp_max", "temp_min", "wind"]].to_numpy()
    X = np.hstack([series[5 - lag : -lag] for lag in range(1, 6)])
    y, previous = series[5:, 1], series[4:-1, 1]
    training, validation = slice(295), slice(295, 395)
    rmse = experiment.cv_summary.query("score == 'rmse'").set_index(["model", "scaling", "k"])["mean"].sort_index()
    for scaling, offset in (("none", np.zeros(len(y))), ("relative", previous)):
        features, target = X - offset[:, None], y - offset
        predicted = reference.predict_values(features[training], target[training], features[validation], 9)
        assert rmse["knn", scaling, 9] == pytest.approx(compute_rmse(target[validation], predicted))
    assert rmse["dummy"].item() == pytest.approx(compute_rmse(y[validation], previous[validation]))


def test_forecast_ignores_own_row_and_later_rows(weather, short_metric_learning):
    settings = {"time": "date", "lags": 3, "k_values": [1, 5], "folds": 2}
    before = tune(weather, "temp_max", **settings).test_predictions
    weather.loc[450:, ["temp_max", "temp_min", "wind"]] += 50
    after = tune(weather, "temp_max", **settings).test_predictions
    assert after.query("row <= 450").predicted.tolist() == before.query("row <= 450").predicted.tolist()


def test_forecast_rejects_duplicate_time(weather):
    with pytest.raises(KnnpipeError, match="row 500.*one row for each time"):
        tune(pd.concat([weather, weather.tail(1)]), "temp_max", time="date", lags=3)


def test_dummy_forecasts_previous_class(weather):
    experiment = tune(weather, "weather", time="date", lags=2, folds=2, **SMALL_GRID)
    predictions = experiment.test_predictions.query("model == 'dummy'")
    assert predictions.predicted.tolist() == weather.weather[predictions.row - 1].tolist()
