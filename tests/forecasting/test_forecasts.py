"""Multi-step forecasts of one or more series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import make_airline_series, make_promotion_series

from knnpipe import KnnpipeError, load_model, tune

SMALL_GRID = {"metrics": "l2", "weights": "uniform", "k_values": [1, 5], "models": "knn", "folds": 2}
MONTHLY = SMALL_GRID | {"time": "month", "lags": 12}
PROMOTION_LABELS = [{0: 0, 1: 1}, {0: "no", 1: "yes"}]


def make_random_walk(times):
    return pd.DataFrame({"t": times, "y": np.random.default_rng(0).normal(size=len(times)).cumsum()})


@pytest.fixture(scope="module")
def yearly_experiment():
    return tune(make_airline_series()[:144], "y", horizon=12, **MONTHLY | {"models": "knn,linear", "folds": 5})


def test_future_rows_are_forecast_at_their_own_step(yearly_experiment, tmp_path):
    future = make_airline_series()[144:]
    yearly_experiment.model.save(tmp_path / "model.npz")
    model = load_model(tmp_path)
    forecasts = model.predict(future[["month"]], interval=0.9)
    assert forecasts.step.tolist() == list(range(1, 13))
    assert forecasts.month.equals(future.month)
    assert_allclose(forecasts.predicted, future.y, rtol=0.06)
    assert_frame_equal(model.predict(future.assign(y=np.nan)[::-3], interval=0.9), forecasts[::-3])


def test_intervals_widen_with_step_and_cover_future(yearly_experiment):
    future = make_airline_series()[144:]
    forecasts = yearly_experiment.model.predict(future[["month"]], interval=0.9)
    assert (np.diff(forecasts.upper - forecasts.lower) > -1e-9).all()
    assert future.y.between(forecasts.lower, forecasts.upper).mean() > 0.8


def test_row_beyond_horizon_raises_error(yearly_experiment):
    with pytest.raises(KnnpipeError, match="13 steps past the last known target.*larger horizon"):
        yearly_experiment.model.predict(make_airline_series(157)[144:][["month"]])


def test_all_steps_are_scored_on_same_test_rows(yearly_experiment):
    predictions, summary = yearly_experiment.test_predictions, yearly_experiment.summary
    assert set(predictions.groupby(["model", "step"]).size()) == {summary["data"]["n_test"]}
    squared_errors = (predictions.actual - predictions.predicted) ** 2
    rmse = squared_errors.groupby([predictions.model, predictions.step]).mean() ** 0.5
    assert_allclose(summary["by_step"]["knn"], rmse["knn"])
    assert_allclose(yearly_experiment.tables["error_by_step"].query("model == 'linear'").value, rmse["linear"])


def test_forecast_ignores_targets_after_its_origin():
    config = MONTHLY | {"k_values": 3, "scalings": "relative", "horizon": 4}
    data = make_airline_series()[:144].copy()
    original = tune(data, "y", **config).test_predictions
    first_row = original.row.min()
    data.loc[first_row - 1 :, "y"] += 500
    perturbed = tune(data, "y", **config).test_predictions
    condition = f"row == {first_row} and step > 1"
    assert len(original.query(condition)) == 3
    assert original.query(condition).predicted.equals(perturbed.query(condition).predicted)


def test_final_model_is_fitted_on_all_rows_and_may_use_relative_scaling():
    experiment = tune(make_airline_series(), "y", **MONTHLY)
    assert experiment.summary["best_knn"]["scaling"] == "relative"
    assert experiment.model.row_numbers.max() == 155


def test_final_fit_on_training_rows_excludes_test_rows():
    experiment = tune(make_airline_series(), "y", final_fit="training", **MONTHLY)
    assert experiment.model.row_numbers.max() == experiment.test_predictions.row.min() - 1


def test_model_stores_no_row_of_test_data():
    model = tune(make_airline_series()[:120], "y", test_data=make_airline_series()[120:], **MONTHLY).model
    assert model.row_numbers.max() == 119
    assert model.schema.history.values.max() <= make_airline_series().y[:120].max()


@pytest.mark.parametrize("rule", ["mean", "last value", "last season's value"])
def test_dummy_selects_best_naive_forecast(rule):
    noise = np.random.default_rng(0).normal(size=156)
    season = 9 * np.sin(np.arange(156) * np.pi / 3)
    target = {"mean": noise, "last value": noise.cumsum(), "last season's value": season + noise}[rule]
    summary = tune(
        make_airline_series().assign(y=target), "y", **MONTHLY | {"lags": 2, "models": "knn,linear,dummy"}
    ).summary
    assert summary["dummy_rule"] == rule
    if rule == "mean":
        assert "beats the dummy" not in " ".join(summary["headline"])


def test_business_day_model_accepts_weekend_but_rejects_distant_rows():
    data = make_random_walk(pd.bdate_range(end="2024-03-01", periods=200))
    experiment = tune(data, "y", time="t", lags=3, **SMALL_GRID)
    assert "skips" not in str(experiment.summary["notices"])
    assert experiment.model.predict(pd.DataFrame({"t": ["2024-03-04"]})).predicted.notna().all()
    with pytest.raises(KnnpipeError, match="steps after the preceding row"):
        experiment.model.predict(data[::40])


@pytest.fixture(scope="module")
def stores():
    """Three series whose levels are 5000 apart, as shuffled past rows and the rows of the next two months."""
    frames = [make_airline_series(seed=index).assign(store=name) for index, name in enumerate("abc")]
    data = pd.concat(frame.assign(y=frame.y + 5000 * index) for index, frame in enumerate(frames))
    past = data[data.month < "1961"].sample(frac=1, random_state=0).reset_index(drop=True)
    return past, data[data.month.between("1961-01", "1961-03")].reset_index(drop=True)


@pytest.fixture(scope="module")
def panel_experiment(stores):
    return tune(stores[0], "y", series="store", horizon=2, **MONTHLY)


def test_duplicate_times_suggest_series_column(stores):
    with pytest.raises(KnnpipeError, match="set series: store"):
        tune(stores[0], "y", **MONTHLY)


def test_lags_do_not_cross_series(stores, panel_experiment):
    future = stores[1]
    assert (panel_experiment.splits.part == "dropped").sum() == 3 * 12
    assert panel_experiment.summary["test"]["knn"]["rmse"] < 40
    forecasts = panel_experiment.model.predict(future[["store", "month"]])
    assert forecasts.store.equals(future.store)
    assert (forecasts.predicted - future.y).abs().max() < 60


def test_report_plots_error_by_step(panel_experiment):
    assert '<figure id="error_by_step">' in panel_experiment.report


def test_unseen_series_without_history_raises_error(stores, panel_experiment):
    with pytest.raises(KnnpipeError, match="needs the last 12"):
        panel_experiment.model.predict(stores[1][:1].assign(store="new", y=np.nan))


def test_horizon_too_long_for_series_raises_error():
    with pytest.raises(KnnpipeError, match="horizon"):
        tune(make_airline_series(60), "y", horizon=24, **MONTHLY)


@pytest.mark.parametrize(
    ("times", "season"),
    [
        (pd.date_range("2010", periods=121, freq="MS", tz="Europe/London"), 12),
        (pd.bdate_range("2020", periods=121, tz="Europe/Berlin"), 5),
        (pd.date_range("2010", periods=121, freq="MS").strftime("%Y%m").astype(int), 12),
    ],
)
def test_calendar_is_inferred_from_zoned_dates_and_yyyymm(times, season):
    data = make_random_walk(times)
    experiment = tune(data[:120], "y", time="t", lags=3, **SMALL_GRID)
    assert experiment.model.schema.calendar.season == season
    assert "skips" not in str(experiment.summary["notices"])
    assert experiment.model.predict(data[120:][["t"]]).predicted.notna().sum() == 1


@pytest.mark.parametrize(
    ("is_irregular", "offset", "message"), [(True, "35D", "35 steps past"), (False, "1h", "half a step")]
)
def test_row_that_is_not_one_step_ahead_raises_error(is_irregular, offset, message):
    days = pd.date_range("2020", periods=300)
    data = make_random_walk(days)
    if is_irregular:
        data = data[(data.index % 4 > 0) & (data.index // 40 != 2)]
    model = tune(data, "y", time="t", lags=3, **SMALL_GRID).model
    with pytest.raises(KnnpipeError, match=message):
        model.predict(pd.DataFrame({"t": [days[-1] + pd.Timedelta(offset)]}))


@pytest.mark.parametrize("labels", PROMOTION_LABELS)
def test_known_ahead_column_is_used_at_every_step(labels):
    data, days = make_promotion_series()
    data["promo"] = data.promo.map(labels)
    config = SMALL_GRID | {"models": "knn,linear"}
    model = tune(data, "sales", time="date", lags=2, horizon=2, known_ahead="promo", **config).model
    for promotion_flags, expected in [((0, 1), [20, 50]), ((1, 0), [50, 20])]:
        future = pd.DataFrame({"date": days, "promo": [labels[flag] for flag in promotion_flags]})
        assert model.predict(future).predicted.tolist() == pytest.approx(expected, abs=1.5)
        assert model.explain(future).groupby("row").predicted.first().tolist() == pytest.approx(expected, abs=1.5)
    with pytest.raises(KnnpipeError, match="lacks 'promo'"):
        model.predict(pd.DataFrame({"date": days}))


@pytest.mark.parametrize("labels", PROMOTION_LABELS)
def test_unused_value_in_future_row_raises_error(labels):
    data, days = make_promotion_series()
    data["promo"] = data.promo.map(labels)
    model = tune(data, "sales", time="date", lags=2, **SMALL_GRID).model
    with pytest.raises(KnnpipeError, match="known_ahead: promo"):
        model.predict(pd.DataFrame({"date": days[:1], "promo": [labels[1]]}))


@pytest.mark.slow
def test_weekday_of_target_row_is_a_feature():
    data, _ = make_promotion_series()
    data["sales"] += 30 * (data.date.dt.day_of_week == 5) - 30 * data.pop("promo")
    model = tune(data[:-7], "sales", time="date", lags=1, horizon=7).model
    forecasts = model.predict(data[["date"]][-7:], model="learned")
    assert forecasts.predicted.tolist() == pytest.approx(data.sales[-7:].tolist(), abs=4)


def test_series_model_reproduces_test_predictions_and_forecasts_next_step(weather):
    config = SMALL_GRID | {"scalings": "relative", "final_fit": "training"}
    experiment = tune(weather[:480], "temp_max", time="date", lags=3, **config)
    model, expected = experiment.model, experiment.test_predictions
    forecasts = model.predict(weather.sample(frac=1, random_state=0), interval=0.8).sort_index()
    assert forecasts.predicted[:3].isna().all()
    assert_allclose(forecasts.predicted[expected.row], expected.predicted)
    assert_allclose(forecasts["next"][2:-1], forecasts.predicted[3:])
    assert_allclose(model.predict(weather[480:]).predicted, forecasts.predicted[480:])
    assert model.predict(weather[-3:])["next"].iloc[-1] == forecasts["next"].iloc[-1]
    with pytest.raises(KnnpipeError, match="needs the last 3"):
        model.predict(weather[-2:])
