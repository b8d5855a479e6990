"""Series that are identified by several columns."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import SMALL_GRID

from knnpipe import load_model, tune

LEVELS = {("north", "tea"): 50, ("north", "jam"): 80, ("south", "tea"): 150, ("south", "jam"): 180}
FUTURE = pd.DataFrame(list(LEVELS), columns=["shop", "product"]).assign(date="2024-03-11")


def make_sales():
    rng = np.random.default_rng(0)
    rows = [
        (date, *key, level + rng.normal(), "Ann")
        for date in pd.date_range("2024-01-01", periods=70)
        for key, level in LEVELS.items()
    ]
    return pd.DataFrame(rows, columns=["date", "shop", "product", "sold", "manager"])


@pytest.fixture(scope="module")
def experiment():
    return tune(make_sales(), "sold", time="date", series=["shop", "product"], lags=3, folds=2, **SMALL_GRID)


def test_each_combination_of_keys_is_a_series(experiment, tmp_path):
    experiment.model.save(tmp_path / "model.npz")
    forecasts = load_model(tmp_path).predict(FUTURE)
    assert_frame_equal(forecasts[["shop", "product"]], FUTURE[["shop", "product"]])
    assert_allclose(forecasts.predicted, list(LEVELS.values()), atol=4)


def test_report_counts_the_series(experiment, tmp_path):
    experiment.save_report(tmp_path / "report.html")
    assert "4 series identified by shop, product" in (tmp_path / "report.html").read_text()


def test_new_combination_gets_no_forecast(experiment):
    with pytest.warns(UserWarning, match="no forecast for 'north, oil'"):
        forecasts = experiment.model.predict(FUTURE.assign(product=["tea", "oil", "tea", "jam"]))
    assert forecasts.predicted.isna().tolist() == [False, True, False, False]


def test_model_stores_time_and_series_columns_but_no_other_labels(experiment):
    assert list(experiment.model.display_columns) == ["date", "shop", "product"]
    assert {"date", "shop", "product"} <= set(experiment.model.explain(FUTURE, "knn"))


@pytest.mark.parametrize("name", ["model_3_series", "model_4_series"])
def test_stored_series_model_predicts_as_when_saved(name):
    expected = pd.read_csv(ROOT / f"tests/formats/{name}.csv")
    rows = expected.drop(columns="predicted")
    assert_allclose(load_model(ROOT / f"tests/formats/{name}.npz").predict(rows, "knn").predicted, expected.predicted)
