"""Conventions of the training data that must carry over to results and predictions."""

import numpy as np
import pandas as pd
import pytest
from io_samples import FRAME

from knnpipe import load_model, tune

SMALL_GRID = {"models": "knn", "metrics": "l2", "k_values": [1, 5], "folds": 2}


def test_naive_time_is_in_the_training_time_zone():
    times = pd.date_range("2024-06-01", periods=240, freq="h", tz="+05:30")
    frame = pd.DataFrame({"t": times.astype(str), "y": np.sin(np.arange(240) / 4)})
    model = tune(frame, target="y", time="t", lags=3, horizon=8, **SMALL_GRID).model
    assert model.predict(pd.DataFrame({"t": ["2024-06-11 00:00:00"]})).step.tolist() == [1]


def test_column_of_one_or_missing_is_a_feature(tmp_path):
    rng = np.random.default_rng(0)
    is_checked = rng.random(300) < 0.4
    frame = pd.DataFrame({"x": rng.normal(size=300), "smoker": np.where(is_checked, 1, np.nan)})
    tune(frame.assign(y=frame.x + 10 * is_checked), target="y", metrics="l2", folds=2, k_values=15).model.save(
        tmp_path / "model.npz"
    )
    model = load_model(tmp_path / "model.npz")
    for name in ["knn", "learned", "linear"]:
        predictions = model.predict(pd.DataFrame({"x": [0, 0], "smoker": [1, np.nan]}), model=name)
        assert predictions.predicted.tolist() == pytest.approx([10, 0], abs=0.3)


def test_na_level_is_not_missing_at_prediction():
    frame = FRAME.assign(c=["NA", "EU", "AS"] * 20)
    model = tune(frame.assign(y=frame.y / 9 + 5 * (frame.c == "NA")), target="y", **SMALL_GRID).model
    assert model.predict(frame[frame.c == "NA"]).predicted.min() > 4


def test_short_series_warns_and_other_series_are_forecast():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": ["a"] * 60 + ["new"] * 2, "t": [*range(60), 58, 59], "y": rng.normal(size=62)})
    model = tune(frame, target="y", time="t", series="shop", lags=3, horizon=2, **SMALL_GRID).model
    future = pd.DataFrame({"shop": ["new", "new", "a", "a", "other"], "t": [60, 61, 60, 61, 60]})
    with pytest.warns(UserWarning, match="no forecast for 'new' and 'other'|no forecast for 'new', 'other'"):
        predicted = model.predict(future).predicted
    assert predicted.isna().tolist() == [True, True, False, False, True]
    assert predicted[2:4].tolist() == model.predict(future[2:4]).predicted.tolist()


def test_missing_value_unseen_in_training_is_out_of_distribution():
    frame = FRAME.assign(z=FRAME.x.where(FRAME.c != "a"))
    model = tune(frame, target="y", **SMALL_GRID).model
    rows = pd.DataFrame({"x": [0, np.nan], "c": "a", "z": np.nan})
    assert model.predict(rows).far.tolist() == [False, True]


def test_clean_table_has_no_leakage_or_duplicate_notice(penguins):
    notices = " ".join(tune(penguins, "species", **SMALL_GRID).summary["notices"])
    assert "leakage" not in notices
    assert "duplicates" not in notices


def test_leaking_feature_and_duplicate_rows_are_reported(penguins):
    leaky = pd.concat([penguins, penguins], ignore_index=True)
    leaky["code"] = leaky.species.str.len() + leaky.species.str[0].eq("A")
    notices = " ".join(tune(leaky, "species", test_data=leaky[::3], **SMALL_GRID).summary["notices"])
    assert "'code': on its own" in notices
    assert "duplicates of training rows" in notices
