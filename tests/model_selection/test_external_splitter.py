"""A scikit-learn splitter as ``folds`` gives exactly its own folds of the non-test rows, or an error."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from samples import make_airline_series, make_table
from sklearn import model_selection as cv

from knnpipe import KnnpipeError, tune
from knnpipe.report.methods import build_methods_section

SETTINGS = {"models": "knn", "k_values": 3, "metrics": "l2", "weights": "uniform"}


@pytest.fixture(scope="module")
def table():
    return make_table(120, n_classes=2).assign(site=np.arange(120) % 12, day=np.arange(120) // 3)


def run_tune(table, folds, **settings):
    return tune(table, "y", features=["x0", "x1", "x2"], folds=folds, **SETTINGS, **settings)


@pytest.mark.parametrize(
    ("splitter", "settings", "expected"),
    [
        (cv.KFold(3), {}, ("folds", 3, 1)),
        (cv.StratifiedKFold(3, shuffle=True, random_state=1), {}, ("folds", 3, 1)),
        (cv.RepeatedStratifiedKFold(n_splits=2, n_repeats=3, random_state=1), {}, ("folds", 2, 3)),
        (cv.ShuffleSplit(4, test_size=0.3, random_state=1), {}, ("validation", 1, 4)),
        (cv.GroupKFold(3), {"group": "site"}, ("folds", 3, 1)),
        (cv.GroupShuffleSplit(1, random_state=1), {"group": "site"}, ("validation", 1, 1)),
        (cv.TimeSeriesSplit(3), {}, ("time", 3, 1)),
    ],
    ids=str,
)
def test_folds_match_splitter(table, splitter, settings, expected):
    experiment = run_tune(table, splitter, **settings)
    splits = experiment._results.splits
    rows = splits.non_test_rows
    groups = table.site[rows] if settings else None
    for fold, (training, validation) in enumerate(splitter.split(rows, table.y[rows], groups)):
        assert_array_equal(splits.get_training_rows(fold), np.sort(rows[training]))
        assert_array_equal(splits.get_validation_rows(fold), np.sort(rows[validation]))
    data = experiment.summary["data"]
    assert (data["scheme"], data["n_folds"], data["repeats"]) == expected
    assert data["splitter"].startswith(f"{type(splitter).__name__}(")
    assert data["splitter"] in " ".join(build_methods_section(experiment._summary, "1"))


def test_time_series_split_tests_last_rows(table):
    parts = run_tune(table, cv.TimeSeriesSplit(3)).splits.part
    assert parts.tolist() == ["train"] * 90 + ["test"] * 30


def test_time_series_split_keeps_time_steps_whole(table):
    shuffled = table.sample(frac=1, random_state=0)
    splits = run_tune(shuffled, cv.TimeSeriesSplit(3), time="day").splits
    days = splits.assign(day=shuffled.day.to_numpy()).groupby("fold").day
    assert days.min().tolist() == [9, 16, 23]
    assert days.max().tolist() == [15, 22, 29]


def test_time_series_split_supports_horizon():
    settings = {"time": "month", "lags": 2, "horizon": 3, "folds": cv.TimeSeriesSplit(3)}
    assert tune(make_airline_series(), "y", **SETTINGS, **settings).summary["data"]["n_folds"] == 3


def test_predefined_split_indexes_rows_of_data(table):
    test_fold = np.arange(120) % 4 - 1
    splits = run_tune(table.assign(y=table.y.mask(table.index < 5)), cv.PredefinedSplit(test_fold)).splits
    is_used = splits.part == "train"
    assert_array_equal(splits.fold[is_used].fillna("-1").astype(int), test_fold[is_used])


@pytest.mark.parametrize(("splitter", "settings"), [(cv.LeaveOneOut(), {}), (cv.LeaveOneGroupOut(), {"group": "site"})])
def test_leave_one_out_matches_setting(table, splitter, settings):
    assert_frame_equal(run_tune(table, splitter, **settings).cv_runs, run_tune(table, "loo", **settings).cv_runs)


def test_unseeded_splitter_is_reproducible_and_unmodified(table):
    splitter = cv.KFold(2, shuffle=True)
    first, second = (run_tune(table, splitter, outer_folds=2) for _ in range(2))
    assert_frame_equal(first.splits, second.splits)
    assert splitter.random_state is None


@pytest.mark.parametrize(
    ("splitter", "settings", "message"),
    [
        (cv.KFold(3), {"group": "site"}, "same 'site' in both training and validation"),
        (cv.LeaveOneOut(), {"group": "site"}, "same 'site' in both training and validation"),
        (cv.KFold(3), {"time": "day"}, "not earlier in 'day'"),
        (cv.GroupKFold(3), {}, "Set group"),
        (cv.TimeSeriesSplit(3), {"group": "site"}, "needs a time order"),
        (cv.TimeSeriesSplit(3, gap=2), {}, "Remove train_size, gap"),
        (cv.ShuffleSplit(2, train_size=0.5, test_size=0.2), {}, "Remove train_size, gap"),
        (cv.PredefinedSplit([0, 1]), {}, "length 2, but data has 120 rows"),
        (cv.LeavePOut(3), {}, "the limit is 1,000"),
        (cv.KFold(100), {}, "cannot split the non-test rows"),
        (cv.KFold(3), {"repeats": 2}, "repeats cannot be set"),
        (cv.KFold(3), {"validation_size": 0.2}, "cannot both be set"),
    ],
)
def test_unsupported_folds_raise(table, splitter, settings, message):
    with pytest.raises(KnnpipeError, match=message):
        run_tune(table, splitter, **settings)
