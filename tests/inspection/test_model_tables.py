"""The tables of coefficients, permutation importance, map cells and forecast steps have the right values."""

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from numpy.testing import assert_allclose
from samples import SMALL_GRID, make_island_table, make_review_table, make_table
from sklearn.linear_model import LinearRegression

from knnpipe import tune
from knnpipe.inspection import predictions
from knnpipe.report.plots import FIGURES

SETTINGS = SMALL_GRID | {"folds": 2, "final_fit": "training"}


@pytest.fixture(scope="module")
def linear_data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": 10 * rng.normal(size=600), "noise": rng.normal(size=600)})
    data["site"] = rng.choice(["a", "b", "c"], 600, p=[0.2, 0.6, 0.2])
    return data.assign(y=0.3 * data.x + data.site.map({"a": 2, "b": 0, "c": -1}) + 0.1 * rng.normal(size=600))


@pytest.fixture(scope="module")
def linear(linear_data):
    return tune(linear_data, "y", **SETTINGS)


def test_coefficients_match_least_squares(linear, linear_data):
    training = linear_data[linear.splits.part != "test"]
    design = training[["x", "noise"]].assign(a=training.site == "a", c=training.site == "c")
    x, noise, a, c = LinearRegression().fit(design, training.y).coef_
    table = linear.tables["coefficients"]
    assert table.feature.tolist() == ["x", "site", "site", "noise"]
    assert table[["level", "reference"]][1:3].to_numpy().tolist() == [["a", "b"], ["c", "b"]]
    expected = [x * training.x.std(ddof=0), a, c, noise * training.noise.std(ddof=0)]
    assert_allclose(table.coefficient, expected, atol=1e-5)
    assert_allclose(table.per_unit, [x, np.nan, np.nan, noise], atol=1e-5)
    assert '<figure id="coefficients"' in linear.report


@pytest.mark.parametrize(("n_classes", "settings"), [(2, {"positive": "0"}), (2, {"positive": "1"}), (3, {})])
def test_logistic_coefficients_are_slopes_of_log_odds(n_classes, settings):
    experiment = tune(make_table(400, n_classes), "y", score="log_loss", **SETTINGS, **settings)
    queries = pd.DataFrame({"x0": [0.0, 1.0], "x1": 1.0, "x2": 1.0})
    log_probabilities = np.log(experiment.model.predict(queries)[[f"p_{label}" for label in range(n_classes)]])
    slopes = log_probabilities.diff().iloc[1]
    slopes -= slopes.mean()
    expected = [2 * slopes[f"p_{settings['positive']}"]] if n_classes == 2 else slopes
    assert_allclose(experiment.tables["coefficients"].query("feature == 'x0'").per_unit, expected, atol=1e-3)
    assert experiment.figures["coefficients"].axes[0].get_yticklabels()[0].get_text() == "x0"


def test_coefficients_name_text_encodings():
    experiment = tune(make_review_table(), "liked", score="log_loss", **SETTINGS | {"k_values": 1})
    assert experiment.tables["coefficients"].feature[0] == "review (encoding 1)"
    assert "only its magnitude" in FIGURES["coefficients"](experiment._summary).caption


def test_importance_describes_selected_linear_model(linear):
    table = linear.tables["importance"].set_index("feature")
    assert set(table.model) == {"linear"}
    assert table.loss["x"] == pytest.approx(3 * 2**0.5, rel=0.15)  # The RMSE of a permuted term whose s.d. is 3.
    assert abs(table.loss["noise"]) < 0.005
    assert "linear regression" in FIGURES["importance"](linear._summary).caption


def test_selected_dummy_has_no_coefficients_and_importance_of_knn():
    experiment = tune(make_table(60, signal=0, n_features=20), "y", **SETTINGS | {"models": "knn,dummy"})
    assert "coefficients" not in experiment.tables
    assert set(experiment.tables["importance"].model) == {"knn"}
    assert FIGURES["importance"](experiment._summary).caption.startswith("The selected model is the dummy")


def test_map_cells_average_all_test_rows(monkeypatch):
    experiment = tune(make_island_table(), "rain", **SETTINGS | {"models": "knn"})
    table = experiment.tables["error_map"]
    assert_allclose(table.error, experiment.test_predictions.eval("actual - predicted"))
    assert ((table.latitude - table.cell_latitude).abs() <= table.cell_height / 2 + 1e-4).all()
    assert ((table.longitude % 360 - table.cell_longitude).abs() <= table.cell_width / 2 + 1e-4).all()
    keys = ["cell_latitude", "cell_longitude"]
    expected = table.groupby(keys).error.agg(["mean", "size"])
    monkeypatch.setattr(predictions, "_MAX_MAP_ROWS", 10)
    sample = pd.DataFrame(predictions.build_error_map_table(experiment._results))
    assert len(sample) < len(table) / 2
    assert_allclose(sample.groupby(keys)[["cell_mean_error", "cell_rows"]].first(), expected)


def test_paired_difference_detects_gain_at_first_step():
    settings = SMALL_GRID | {"time": "date", "lags": 5, "horizon": 5, "folds": 2}
    table = tune(RESOURCES / "seattle-weather.csv", "temp_max", **settings).tables["error_by_step"]
    dummy, linear = (table[table.model == model].set_index("step") for model in ("dummy", "linear"))
    assert_allclose(dummy.difference, dummy.value - linear.value)
    assert dummy.difference[1] < 2 * linear.standard_error[1]  # The unpaired band contains the dummy's score.
    assert 0 < dummy.difference_low[1] < dummy.difference[1] < dummy.difference_high[1]
