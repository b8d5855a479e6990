"""Explanations describe the model that `predict` uses."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from samples import SMALL_GRID, make_airline_series, make_island_table, make_table
from typer.testing import CliRunner

from knnpipe import KnnpipeError, load_model, tune
from knnpipe.cli import app
from knnpipe.inference.explanations import explain_rows
from knnpipe.report.explanations import format_explanations
from knnpipe.report.page import render_explanations
from knnpipe.utils.formatting import format_number

LEARNED_GRID = SMALL_GRID | {"models": ["knn", "learned"], "k_values": 15, "folds": 2}


def explain_first_row(model, rows, model_name=None):
    return format_explanations(explain_rows(model, rows, model_name, {}, []))[0]


def parse_terms(explanation):
    return {label: float(value.replace("−", "-").replace(",", "")) for label, value, _ in explanation.breakdown.terms}


def split_base_terms(terms):
    """Return the terms that precede the base prediction, and the base prediction."""
    values = list(terms.values())
    index = next(index for index, label in enumerate(terms) if label.startswith("Base prediction"))
    return values[:index], values[index]


@pytest.fixture(scope="module")
def islands():
    """A model of coordinates, and two rows of which the second is far outside the training region."""
    rows = pd.DataFrame({"Lat": [-15, 40.7], "Lon": [178, -74]})
    return tune(make_island_table(300), "rain", **LEARNED_GRID).model, rows


@pytest.fixture(scope="module", params=["regression", "classification"])
def model_and_frame(request):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 6))).add_prefix("x")
    frame["color"] = rng.choice(["red", "blue"], len(frame))
    signal = frame.filter(like="x") @ np.arange(1, 7) + 3 * (frame.color == "red") + rng.normal(size=len(frame))
    frame["y"] = np.where(signal > 0, "high", "low") if request.param == "classification" else signal
    model = tune(frame, "y", models=["knn", "linear", "dummy"], k_values=5, metrics="l2", folds=2).model
    assert model.selected == "linear"
    return model, frame


@pytest.mark.parametrize("model_name", [None, "dummy"])
def test_explain_agrees_with_predict_for_baselines(model_and_frame, model_name):
    model, frame = model_and_frame
    table = model.explain(frame, model_name)
    assert table.groupby("row").predicted.first().tolist() == model.predict(frame, model_name).predicted.tolist()
    assert table["rank"].max() == 5
    assert (table.weight == 0).all()


def test_linear_contributions_sum_to_prediction(model_and_frame):
    model, frame = model_and_frame
    (page,) = format_explanations(explain_rows(model, frame.head(1), None, {}, []))
    *terms, total = [float(amount.replace("−", "-")) for _, amount, _ in page.breakdown.terms]
    prediction = model.predict(frame.head(1)).iloc[0]
    expected = abs(np.log(prediction.p_high / prediction.p_low)) if model.schema.classes else prediction.predicted
    assert total == pytest.approx(expected, rel=1e-3)
    assert sum(terms) == pytest.approx(total, abs=0.02)
    assert len(terms) == 8


@pytest.mark.parametrize("interval", [None, 0.8])
def test_table_has_intervals_or_sets_of_predict(model_and_frame, interval):
    model, frame = model_and_frame
    expected = model.predict(frame, interval=interval or 0.9).filter(["lower", "upper", "set", "far"])
    table = model.explain(frame, interval=interval).query("rank == 1").reset_index()
    assert len(expected.columns) > 1
    pd.testing.assert_frame_equal(table[expected.columns], expected)


def test_page_states_interval_or_set_of_predict(model_and_frame):
    model, frame = model_and_frame
    prediction = model.predict(frame.head(1), interval=0.9).iloc[0]
    if model.schema.classes:
        expected = f"set contains “{prediction['set'].replace('|', '” and “')}”."
    else:
        expected = f"interval is {format_number(prediction.lower, 4)} to {format_number(prediction.upper, 4)}."
    assert f"The 90% prediction {expected}" in explain_first_row(model, frame.head(1)).breakdown.sentence


def test_default_interval_is_omitted_with_too_few_calibration_rows():
    frame = make_table(10)
    model = tune(frame, "y", **SMALL_GRID | {"k_values": 1, "folds": 2}).model
    assert "lower" not in model.explain(frame)
    assert "interval" not in explain_first_row(model, frame).breakdown.sentence
    with pytest.raises(KnnpipeError, match="support at most"):
        model.explain(frame, interval=0.9)


def test_only_out_of_distribution_row_has_warning(islands, tmp_path):
    model, rows = islands
    model.save(tmp_path / "model.npz")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    paths = [str(tmp_path / name) for name in ("model.npz", "rows.csv", "page.html")]
    result = CliRunner().invoke(app, ["explain", *paths[:2], "-o", paths[2], "--interval", "0.8"])
    sections = (tmp_path / "page.html").read_text().split("<h2>")[1:]
    assert model.predict(rows).far.tolist() == [False, True]
    assert ["is out of distribution" in section for section in sections] == [False, True]
    assert "1 row out of distribution" in result.stderr
    assert "80% prediction interval" in sections[1]


def test_coordinates_have_one_contribution(islands):
    terms = parse_terms(explain_first_row(*islands, "learned"))
    assert list(terms)[1:3] == ["Lat, Lon", "Base prediction"]


@pytest.mark.parametrize("target_type", ["additive", "multiplicative", "binary", "multiclass"])
def test_feature_contributions_sum_to_shrunk_base_prediction(target_type, short_metric_learning):
    frame = make_table(300, {"binary": 2, "multiclass": 3}.get(target_type, 0), signal=3)
    if target_type == "multiplicative":
        frame["y"] = np.exp(frame.y / 4)
    model = tune(frame, "y", **LEARNED_GRID).model
    preprocessor = model.preprocessors["learned"]
    embedding = preprocessor.transformer
    embedding.shrinkage_ = 0.5
    rows = pd.DataFrame({"x0": [2.5], "x1": 1.0, "x2": 1.0})
    output = model.predict(rows, "learned").predicted[0] if model.schema.classes else 0
    unshrunk = embedding.predict_base(preprocessor.encode(rows.to_numpy(model.values.dtype), np.arange(1)))[0, output]
    terms = parse_terms(explain_first_row(model, rows, "learned"))
    base_terms, base = split_base_terms(terms)
    assert (embedding.gam_.link_.power != 1) == (target_type == "multiplicative")
    assert base == pytest.approx((unshrunk + embedding.target_mean_[output]) / 2, abs=1e-3)
    assert sum(base_terms) == pytest.approx(base, abs=3e-3)
    assert terms["x0"] > 5 * max(abs(terms["x1"]), abs(terms["x2"]))
    if target_type == "additive":  # The shrinkage, times the slope, times the deviation from the mean.
        assert terms["x0"] == pytest.approx(0.5 * 3 * (2.5 - model.values[:, 0].mean()), rel=0.1)


def test_neighbor_contributions_lead_from_base_to_prediction(islands):
    model, rows = islands
    terms = parse_terms(explain_first_row(model, rows, "learned"))
    table = model.explain(rows[:1], "learned")
    contributions = table.weight * table.residual
    assert terms["Base prediction"] == pytest.approx(table.guess[0], abs=1e-3)
    assert terms["Contribution of the 5 nearest neighbors"] == pytest.approx(contributions[:5].sum(), abs=1e-3)
    assert terms["Contribution of the other neighbors"] == pytest.approx(contributions[5:].sum(), abs=1e-3)
    assert terms["Prediction"] == pytest.approx(table.predicted[0], abs=1e-3)


def test_relative_scaling_shows_offset():
    series = make_airline_series()
    settings = SMALL_GRID | {"k_values": 3, "scalings": "relative", "folds": 2}
    model = tune(series, "y", time="month", lags=2, **settings).model
    future = pd.DataFrame({"month": [series.month.iloc[-1] + pd.offsets.MonthEnd()]})
    explanation = explain_first_row(model, future, "knn")
    expected_change = series.y.diff()[explanation.neighbors].mean()
    assert parse_terms(explanation) == pytest.approx(
        {
            "Offset (y (t-1))": series.y.iloc[-1],
            "Contribution of the 3 nearest neighbors": expected_change,
            "Prediction": model.predict(future, "knn").predicted[0],
        },
        abs=0.01,
    )
    offsets = explanation.breakdown.target_rows[1].neighbor_values
    assert offsets == [format_number(value, 4) for value in series.y.shift()[explanation.neighbors]]


@pytest.mark.parametrize("name", ["model_1", "model_2", "model_2_numbers"])
def test_page_renders_for_earlier_model_formats(name, penguins):
    model = load_model(ROOT / f"tests/formats/{name}.npz")
    for model_name in model.estimators:
        explanations = explain_rows(model, penguins.head(3), model_name, {}, [])
        assert "The predicted" in render_explanations(explanations, "y")
