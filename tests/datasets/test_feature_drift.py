"""Checks of new rows against the training rows, in both `predict` and `test_data`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from samples import SMALL_GRID, make_airline_series, make_table
from scipy import stats

from knnpipe import KnnpipeError, tune
from knnpipe.datasets.drift import DriftDetector, adjust_p_values
from knnpipe.datasets.schema import Column, Schema

tune_knn = partial(tune, target="y", **SMALL_GRID | {"models": "knn", "folds": 2})


@pytest.fixture(scope="module")
def patients():
    return make_table(200).assign(sex=["Male", "Female"] * 100, age=np.arange(200) * 7 % 60 + 20)


@pytest.fixture(scope="module")
def model(patients):
    return tune_knn(patients).model


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sex": ["M", "F"] * 100}, "'F', 'M', but training had 'Female', 'Male'"), ({"x1": np.nan}, "'x1' is empty")],
)
def test_recoded_or_empty_column_is_rejected_unless_allowed(patients, model, change, message):
    new_rows = patients.assign(**change)
    for use_rows in (partial(model.predict, new_rows), partial(tune_knn, patients, test_data=new_rows)):
        with pytest.raises(KnnpipeError, match=f"{message}.*allow_unfamiliar"):
            use_rows()
        use_rows(allow_unfamiliar=list(change))
    assert model.predict(new_rows[:1]).far.tolist() == [True]


def test_change_of_units_gives_warning(patients, model):
    in_months = patients.assign(age=patients.age * 12)
    assert "'age' (median 588, quartiles" in tune_knn(patients, test_data=in_months).summary["headline"][2]
    with pytest.warns(UserWarning, match="'age'"):
        model.predict(in_months)
    with pytest.warns(UserWarning, match="'age'"):
        model.explain(in_months)


def find_drift(training, *batches, blocks=None, groups=None, schema=None):
    detector = DriftDetector(schema or Schema.from_numeric(training.shape[1], []), training, blocks)
    for batch in batches:
        detector.add_rows(batch, groups)
    return detector.find_drift()


@pytest.mark.filterwarnings("error")
def test_shift_within_training_range_warns_unless_allowed(patients, model):
    shifted = patients.assign(age=patients.age.clip(50))
    with pytest.warns(UserWarning, match="differs from training for 'age' [^']*$"):
        predictions = model.predict(shifted)
    pd.testing.assert_frame_equal(model.predict(shifted, allow_unfamiliar="age"), predictions)
    pd.testing.assert_frame_equal(model.predict(shifted[:1]), predictions[:1])


def test_target_of_test_data_is_tested(patients):
    summary = tune_knn(patients, test_data=patients.assign(y=patients.y + 100)).summary
    assert any("differs from training for 'y'" in notice for notice in summary["headline"])


@pytest.mark.parametrize(("factor", "expects_warning"), [(1, False), (1000, True)])
def test_trending_series_warns_only_of_change_of_units(factor, expects_warning):
    series = make_airline_series()
    summary = tune_knn(series[:132], time="month", lags=3, test_data=series[132:].assign(y=series.y * factor)).summary
    assert (
        any("differs from training for 'y'" in notice for notice in summary["notices"] + summary["headline"])
        == expects_warning
    )


def test_numeric_statistic_matches_scipy():
    rng = np.random.default_rng(0)
    training, new = rng.normal(size=(500, 3)).round(1), rng.normal([0, 0.6, 0], size=(200, 3)).round(1)
    (result,) = find_drift(training, new)
    statistic = stats.ks_2samp(training[:, 1], new[:, 1]).statistic
    assert result.feature == "c2"
    assert result.statistic == pytest.approx(statistic)
    assert result.p_value == pytest.approx(
        3 * stats.kstwobign.sf(statistic * np.sqrt(500 * 200 / 700)), rel=1e-3, abs=0
    )


def test_categorical_p_value_matches_scipy():
    counts = np.array([[100, 100, 100], [60, 20, 20]])
    schema = replace(
        Schema.from_numeric(2, []), columns=[Column("site", "categorical", ("a", "b", "c")), Column("day", "date")]
    )
    training, new = (np.column_stack([np.repeat([1.0, 2, 3], row), np.arange(row.sum())]) for row in counts)
    (result,) = find_drift(training, new, schema=schema)
    assert result.statistic == pytest.approx(0.6 - 1 / 3)
    assert result.p_value == pytest.approx(stats.chi2_contingency(counts, lambda_="log-likelihood").pvalue)
    assert (result.training, result.new) == ("33% 'a'", "60% 'a'")


def test_holm_adjustment_matches_worked_example():
    assert adjust_p_values(np.array([0.01, 0.04, 0.03, 0.005, 0.9])) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_missing_values_are_drift():
    training, new = np.random.default_rng(0).normal(size=(2, 300, 2))
    new[::2, 0] = np.nan
    assert [result.new.split(", ")[-1] for result in find_drift(training, new)] == ["50% missing"]


def test_negligible_shift_in_large_sorted_file_is_not_drift():
    rng = np.random.default_rng(0)
    new = np.sort(rng.normal(0.1, size=(200_000, 1)), axis=0)
    assert find_drift(rng.normal(size=(50_000, 1)), *np.split(new, 10)) == []


def test_repeated_rows_are_not_drift():
    rng = np.random.default_rng(0)
    assert find_drift(rng.normal(size=(500, 5)), rng.normal(size=(20, 5)).repeat(100, axis=0)) == []


@pytest.mark.parametrize(
    ("n_groups", "group_size", "has_groups"), [(3, 1, True), (2, 12, True), (30, 12, True), (30, 12, False)]
)
def test_false_alarm_rate_is_at_most_5_percent(n_groups, group_size, has_groups):
    rng = np.random.default_rng(0)

    def make_groups(count):
        blocks = np.arange(count).repeat(group_size)
        return rng.normal(size=(count, 4))[blocks] + rng.normal(0, [0.01, 0.3, 1, 3], (len(blocks), 4)), blocks

    alarm_count = 0
    for _ in range(60):
        (training, blocks), (new, groups) = make_groups(60), make_groups(n_groups)
        alarm_count += bool(find_drift(training, new, blocks=blocks, groups=groups if has_groups else None))
    assert alarm_count <= 3
