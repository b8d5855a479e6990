"""The scores and messages of whole runs on tables whose split is inferred."""

import numpy as np
import pandas as pd
import pytest
from dependent_tables import make_independent_rows, make_panel, make_random_walks, make_varieties, make_visits
from samples import make_table

from knnpipe import KnnpipeError, find_neighbors, tune

SMALL_GRID = {"models": "knn", "metrics": "l2", "weights": "uniform", "k_values": [1, 5], "folds": 2}


def run_experiment(frame, target="y", **settings):
    return tune(frame, target, **SMALL_GRID | settings)


def summarize_run(frame, target="y", **settings):
    return run_experiment(frame, target, **settings).summary


def test_grouped_split_scores_random_classes_at_chance():
    summaries = [summarize_run(make_visits("patient", seed), score="error") for seed in range(4)]
    assert {summary["data"]["group"] for summary in summaries} == {"patient"}
    assert np.mean([summary["test"]["knn"]["error"] for summary in summaries]) > 0.35
    assert "new values of 'patient'" in summaries[0]["headline"][1]
    assert "group: none" in summaries[0]["headline"][2]


def test_group_none_gives_random_split():
    assert summarize_run(make_visits("patient"), group="None")["test"]["knn"]["error"] < 0.05


def test_test_file_that_shares_groups_is_kept_with_warning():
    frame = make_visits("patient")
    summary = summarize_run(frame[:360], test_data=frame[360:])
    assert summary["data"]["group"] is None
    assert "same values of 'patient'" in summary["notices"][0]


def test_inferred_groups_apply_to_folds_of_grouped_test_file():
    frame = make_visits("patient")
    summary = summarize_run(frame[frame.patient < 45], test_data=frame[frame.patient >= 45], score="error")
    assert summary["data"]["group"] == "patient"
    assert summary["validation"]["knn"]["mean"] > 0.2


def test_inferred_groups_apply_to_test_rows_beside_fold_column():
    frame = make_visits("patient").assign(fold=np.arange(480) % 3)
    summary = summarize_run(frame, fold_column="fold", folds=None, score="error")
    assert summary["data"]["group"] == "patient"
    assert summary["test"]["knn"]["error"] > 0.2


def test_group_aliases_are_dropped_and_group_level_measurements_kept():
    frame = make_visits("patient").query("patient < 18")
    frame = frame.assign(label="P" + frame.patient.astype(str), height=frame.patient / 7)
    experiment = run_experiment(frame)
    assert "label" not in experiment.summary["features"]
    assert "height" in experiment.summary["features"]
    assert len(experiment.model.predict(frame.assign(label="new", patient=99))) == len(frame)


@pytest.mark.parametrize(("labels", "model"), [(list("abcdefghijkl"), "linear"), (list(range(12)), "learned")])
def test_candidate_group_is_scored_on_known_and_unseen_values(labels, model):
    summary = summarize_run(make_varieties(labels), models=["knn", model], k_values=[5, 15], folds=3)
    assert summary["test"][summary["selected"]["model"]]["r2"] > 0.95
    ((column, score),) = (entry.values() for entry in summary["on_new"])
    assert column == "variety"
    assert score > 3
    assert "known values of 'variety'" in summary["headline"][1]
    assert "group: variety" in summary["headline"][2]


def test_crossed_group_column_gets_score_on_unseen_values():
    rng = np.random.default_rng(0)
    user, customer = rng.integers(30, size=(2, 900))
    target = 2 * rng.normal(size=30)[user] + rng.normal(size=30)[customer]
    summary = summarize_run(make_table(900).assign(user_id=user, customer_id=customer, y=target))
    assert summary["data"]["group"] == "user_id"
    assert [score["what"] for score in summary["on_new"]] == ["customer_id"]


def test_curve_sorted_by_feature_keeps_random_split_and_scores_row_blocks():
    x = np.linspace(0, 20, 300)
    summary = summarize_run(pd.DataFrame({"x": x, "y": np.sin(x) + np.random.default_rng(0).normal(size=300) / 10}))
    assert not summary["data"]["split_inferred"]
    assert [score["what"] for score in summary["on_new"]] == ["row order"]
    assert "blocks of consecutive rows as folds" in summary["headline"][2]


@pytest.mark.parametrize(
    ("n_features", "noise", "has_equal_sizes"), [(5, 0.2, True), (10, 0.2, True), (3, 0.005, False)]
)
def test_replicates_without_identifier_score_random_classes_at_chance(n_features, noise, has_equal_sizes):
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        sample = np.repeat(np.arange(100), 3 if has_equal_sizes else rng.integers(2, 7, 100))
        features = rng.normal(size=(100, n_features))[sample] + noise * rng.normal(size=(len(sample), n_features))
        summary = summarize_run(pd.DataFrame(features).add_prefix("x").assign(y=rng.choice(["a", "b"], 100)[sample]))
        assert "near-duplicates" in summary["headline"][2]
        errors.append(summary["test"]["knn"]["error"])
    assert np.mean(errors) > 0.35


@pytest.mark.parametrize("jitter", [0, 0.002])
def test_rows_of_one_site_share_partition(jitter):
    rng = np.random.default_rng(0)
    site = rng.integers(40, size=300)
    degrees = rng.uniform(40, 50, (40, 2))[site] + jitter * rng.normal(size=(300, 2))
    frame = make_table(300).assign(Latitude=degrees[:, 0], lon=degrees[:, 1])
    experiment = run_experiment(frame.assign(y=3 * rng.normal(size=40)[site] + frame.y / 3))
    assert experiment.splits.groupby(site).part.nunique().max() == 1
    assert "at new sites" in experiment.summary["headline"][1]


@pytest.mark.parametrize("variant", ["continuous", "discrete", "two columns"])
def test_duplicates_that_differ_in_source_column_share_partition(variant):
    frame = make_table(300, signal=0, n_features=5)
    if variant == "discrete":
        frame = frame.round().assign(y=frame.y)
    doubled = pd.concat([frame.assign(source="old"), frame.assign(source="new")], ignore_index=True)
    if variant == "two columns":
        doubled["batch"] = np.random.default_rng(0).choice(list("abc"), 600)
    experiment = run_experiment(doubled)
    partitions = experiment.splits.part.to_numpy()
    assert (partitions[:300] == partitions[300:]).all()
    assert experiment.summary["test"]["knn"]["r2"] < 0.05


def test_randomly_oversampled_rows_share_partition():
    frame = make_table(300).assign(y=np.arange(300) < 30)
    frame = pd.concat([frame, frame[:30].sample(240, replace=True, random_state=0)], ignore_index=True)
    experiment = run_experiment(frame)
    assert experiment.splits.groupby(frame.x0).part.nunique().max() == 1
    assert experiment.summary["data"]["copies_together"]


def test_smote_oversampling_gives_critical_warning():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(330, 4))
    starts = rng.integers(30, size=270)
    ends = find_neighbors(X[:30], X[starts], 6).indices[np.arange(270), rng.integers(1, 6, 270)]
    synthetic = X[starts] + rng.random((270, 1)) * (X[ends] - X[starts])
    frame = pd.DataFrame(np.vstack([synthetic, X]).round(3)).add_prefix("x")
    summary = summarize_run(frame.assign(y=np.repeat(["rare", "common"], 300)))
    assert "optimistically biased: many rows of 'rare'" in summary["headline"][2]


def test_time_split_gives_random_walks_no_skill():
    dates = pd.date_range("2020-01-01", periods=480)
    frames = (make_random_walks(seed).assign(date=dates).sample(frac=1, random_state=0) for seed in range(4))
    summaries = [summarize_run(frame) for frame in frames]
    assert {summary["data"]["time"] for summary in summaries} == {"date"}
    assert max(summary["test"]["knn"]["r2"] for summary in summaries) < 0.1
    assert "time: none" in summaries[0]["headline"][2]


def test_time_none_gives_random_split():
    assert summarize_run(make_random_walks(), time="none")["test"]["knn"]["r2"] > 0.7


@pytest.mark.parametrize("slope", [0, 0.05])
@pytest.mark.parametrize("time", [None, "date"])
def test_time_column_yields_calendar_features_and_trend_only_if_informative(slope, time):
    days = pd.date_range("2020-01-01", periods=800)
    y = 5 * (days.day_of_week < 5) + 3 * np.sin(days.day_of_year / 58) + slope * np.arange(800)
    frame = pd.DataFrame({"date": days, "y": y + np.random.default_rng(0).normal(size=800)})
    summary = summarize_run(frame, time=time, models="knn,learned", k_values=25)
    assert summary["data"]["time"] == "date"
    assert summary["test"]["learned"]["rmse"] < 1.25
    assert ("Excluded the trend" in " ".join(summary["notices"])) == (not slope)


def test_rows_with_missing_inferred_time_are_only_trained_on():
    frame = make_panel(1, 200).drop(columns="shop")
    is_missing = np.arange(200) % 4 == 3
    experiment = run_experiment(frame.assign(date=frame.date.mask(is_missing)))
    assert experiment.summary["data"]["time"] == "date"
    assert set(experiment.splits.part[is_missing]) == {"train"}
    assert "'date' is missing in 50 rows" in " ".join(experiment.summary["notices"])


def test_class_absent_from_every_time_fold_gives_fallback_score_and_valid_remedy():
    is_fault = (np.arange(400) < 45) | (np.arange(400) > 370)
    frame = make_table(400).assign(date=pd.date_range("2020", periods=400), y=np.where(is_fault, "fault", "fine"))
    assert summarize_run(frame)["score"] == "brier"
    with pytest.raises(KnnpipeError, match="time: none and folds: loo"):
        run_experiment(frame, score="roc_auc")
    assert summarize_run(frame, score="roc_auc", time="none", folds="loo")["test"]


def test_class_that_appears_only_in_test_period_gives_result():
    labels = np.where(np.arange(120) > 100, "a", "b")
    summary = tune(make_table(120).assign(date=pd.date_range("2020", periods=120), y=labels), "y", folds=2).summary
    assert summary["data"]["time"] == "date"
    assert summary["test"][summary["selected"]["model"]]["error"] == pytest.approx(19 / 30)


def test_default_grid_runs_on_three_inferred_groups():
    worker = np.repeat(np.arange(3), [2, 14, 24])
    frame = make_table(40).assign(worker=worker, y=np.take(list("abc"), worker))
    assert tune(frame, "y").summary["data"]["group"] == "worker"


def test_forecast_of_few_distinct_counts_is_regression():
    units = np.random.default_rng(0).choice([0, 3, 6], 200, p=[0.9, 0.05, 0.05])
    assert summarize_run(pd.DataFrame({"t": range(200), "y": units}), time="t", lags=4)["task"] == "regression"


def test_forecast_steps_count_business_days_despite_holiday_in_training():
    days = pd.bdate_range("2023-01-02", periods=202).delete([50, 51])
    frame = pd.DataFrame({"date": days, "y": make_random_walks().y[:200]})
    model = run_experiment(frame, time="date", lags=2, horizon=6).model
    future = pd.DataFrame({"date": days[-1] + pd.offsets.BDay() * np.array([3, 6])})
    assert model.predict(future).step.tolist() == [3, 6]


@pytest.mark.parametrize("classes", [(0, 1), (False, True), ("No", "Yes")])
def test_affirmative_class_is_positive_even_as_majority(classes):
    frame = make_table(200)
    summary = summarize_run(frame.assign(y=np.take(classes, 1 * (frame.x0 > -0.6))), score="sensitivity")
    assert summary["positive"].lower() == str(classes[1]).lower()
    assert repr(summary["positive"]) in summary["headline"][1]


def test_mostly_zero_subgroup_column_gives_two_bins_and_small_test_set_note():
    experiment = run_experiment(make_table(300).assign(gain=np.arange(300).clip(260) - 260), subgroups="gain")
    assert experiment.tables["subgroups"].subgroup.tolist() == ["0", "1 to 39"]
    assert "outer_folds: 5" in experiment.summary["notices"][-1]


def test_rescaled_target_in_test_file_gives_critical_warning():
    frame = make_independent_rows()
    summary = summarize_run(frame[:150], test_data=frame[150:].assign(y=frame.y * 1000))
    assert "Check the units" in " ".join(summary["headline"])


def test_missing_value_code_only_in_test_file_is_rejected():
    frame = make_independent_rows()
    with pytest.raises(KnnpipeError, match="missing-value code"):
        run_experiment(frame[:150], test_data=frame[150:].assign(a=[-9999, -9999, *frame.a[152:]]))


def test_empty_lagged_column_in_test_file_is_rejected():
    frame = make_independent_rows().assign(t=np.arange(200))
    with pytest.raises(KnnpipeError, match="empty in every row"):
        run_experiment(frame[:150], test_data=frame[150:].assign(a=np.nan), time="t", lags=2)
