"""From a file to a dataset: numbers, dates, labels and missing values as users write them."""

import numpy as np
import pandas as pd
import pytest
from io_samples import FRAME, ROWS, to_csv
from numpy.testing import assert_allclose, assert_array_equal

from knnpipe import KnnpipeError
from knnpipe.notices import Notice
from knnpipe.preprocessing.preprocessor import fit_preprocessor
from knnpipe.preprocessing.training_set import TrainingSet


def test_settings_resolve_ambiguous_values(read_dataset):
    assert [read_dataset("x;y\n1.250;a\n3.500;b\n", decimal=separator).values[0, 0] for separator in ".,"] == [
        1.25,
        1250,
    ]
    days = [
        read_dataset("x,y\n01/02/1970,a\n03/04/1970,b\n", date_order=order).values[0, 0] for order in ("dmy", "mdy")
    ]
    assert days == [31, 1]
    assert read_dataset("x;z;y\n1.250;0,5;a\n3.500;1,5;b\n", decimal=",").values[0].tolist() == [1250, 0.5]
    assert np.isnan(read_dataset("x,y\n-999,a\nlost,b\n" + ROWS, missing=[-999, "lost"]).values[:2]).all()


def test_na_target_is_missing_unless_overridden(read_dataset):
    content = "x,y\n" + ROWS + "1,NA\n2,NA\n"
    message = str(read_dataset(content).source.notices[0])
    assert "Dropped 2 rows" in message
    assert "set missing" in message
    assert read_dataset(content, missing=[]).schema.classes == ("a", "b", "NA")


def test_case_is_kept_where_significant(read_dataset):
    rows = "x,y\n" + "1,AA\n2,Aa\n3,aa\n" * 4
    assert len(read_dataset(rows).schema.classes) == 3
    assert len(read_dataset(rows.replace("Aa", "bb")).schema.classes) == 2
    assert len(read_dataset(rows.replace("Aa", "bb"), match_case=True).schema.classes) == 3


def test_counters_and_identifiers_are_excluded_with_a_notice(read_dataset, penguins):
    penguins.insert(0, "n", range(1, 345))
    extra = penguins.assign(customerID=np.arange(344) * 37 % 1009, tag=[f"Ring K{i}" for i in range(344)])
    dataset = read_dataset(to_csv(extra), "species")
    assert dataset.schema.feature_names == list(penguins.columns[2:])
    assert all(f"'{name}'" in " ".join(map(str, dataset.source.notices)) for name in ("n", "customerID", "tag"))
    assert read_dataset(to_csv(extra), "species", features="n,sex").schema.feature_names == ["n", "sex"]


def test_mostly_numeric_levels_are_categorical(read_dataset):
    assert read_dataset("x,y\n" + "0,a\n1,b\n2,a\n3+,b\n" * 9).schema.columns[0].levels == ("0", "1", "2", "3+")


def test_ordinal_levels_follow_the_configured_order(read_dataset):
    content = "x,y\nhigh,a\nLow,b\n,a\nmid,b\n"
    assert_array_equal(read_dataset(content, ordinal={"x": ["low", "mid", "high"]}).values[:, 0], [2, 0, np.nan, 1])
    with pytest.raises(KnnpipeError, match="line 5, column 'x': 'mid' is not among its ordinal levels"):
        read_dataset(content, ordinal={"x": ["low", "high"]})


@pytest.mark.parametrize("levels", ["2019-20 2020-21", "2.0.12 2.0.13", "+ -", "N F T", "250.1 250.10 V58"])
def test_labels_that_resemble_dates_or_numbers_stay_distinct(read_dataset, levels):
    dataset = read_dataset("x,y\n" + "".join(f"{level},{level}\n" for level in levels.split()) * 9)
    assert sorted(dataset.schema.columns[0].levels) == sorted(dataset.schema.classes) == sorted(levels.split())


@pytest.mark.parametrize(
    "date_format",
    ["%b-%y", "%m/%Y", "%Y-%b", "%Y %B", "%B %Y", "%d%b%Y", "%YM%m", "%Y-%m", "%d-%b-%y", "%A, %d %B %Y"],
)
def test_month_formats_are_parsed_across_a_century(read_dataset, date_format):
    months = pd.date_range("1997-01-01", periods=60, freq="MS")
    dataset = read_dataset(
        to_csv(pd.DataFrame({"t": months, "x": 1, "y": np.sin(np.arange(60))}), date_format=date_format), time="t"
    )
    assert dataset.times.tolist() == (months - pd.Timestamp(0)).days.tolist()


def test_two_digit_years_are_parsed_or_rejected(read_dataset):
    days = pd.DataFrame({"t": pd.date_range("2020-01-10", periods=60), "x": 1, "y": np.sin(np.arange(60))})
    assert_allclose(
        read_dataset(to_csv(days, date_format="%m/%d/%y, 06:00 AM"), time="t").times, 18271.25 + np.arange(60)
    )
    with pytest.raises(KnnpipeError, match="Set date_order"):
        read_dataset(to_csv(days, date_format="%y-%m-%d"), time="t")
    assert read_dataset(to_csv(days, date_format="%y-%m-%d"), time="t", date_order="ymd").times[0] == 18271
    with pytest.raises(KnnpipeError, match="either century"):
        read_dataset("t,y\n13/01/39,a\n13/01/40,b\n")


def test_named_zones_censored_values_identifiers_and_boolean_split_column(read_dataset):
    rng = np.random.default_rng(0)
    frame = FRAME.assign(
        x=["<0.41", *FRAME.x[1:]],
        stamp=pd.date_range("2024-01-01 09:00", periods=60).strftime("%Y/%m/%d %I:%M:%S %p EST"),
        phone=rng.integers(2 * 10**9, 9 * 10**9, 60),
        is_test=[1, 0, 0, 0] * 15,
    )
    dataset = read_dataset(frame.to_csv(index=False), split_column="is_test")
    assert [column.type_name for column in dataset.schema.columns] == ["numeric", "categorical", "date"]
    assert dataset.values[0, 0] == 0.41
    assert dataset.values[0, 2] % 1 == pytest.approx(9 / 24)
    assert (dataset.predefined.partitions == dataset.predefined.partitions[0]).sum() == 15
    assert any(notice.code == "censored_values" for notice in dataset.source.notices)


def test_column_present_only_in_unlabeled_rows_is_reported(read_dataset):
    frame = FRAME.assign(weight=np.where(FRAME.index % 4, np.nan, FRAME.x + 70), y=FRAME.y.where(FRAME.index % 4 > 0))
    assert Notice("empty_in_labeled_rows", columns=["weight"]) in read_dataset(frame.to_csv(index=False)).source.notices


def test_varied_text_in_a_numeric_column_is_missing(read_dataset):
    frame = FRAME.assign(x=[f"see order {i}" if i % 3 else x for i, x in enumerate(FRAME.x)][::-1])
    frame.loc[1::3, "x"] = FRAME.x[1::3]
    dataset = read_dataset(frame.to_csv(index=False))
    assert np.array_equal(dataset.values[:, 0], pd.to_numeric(frame.x, errors="coerce"), equal_nan=True)
    assert "20 non-numeric values" in str(dataset.source.notices[0])


@pytest.mark.parametrize(("minutes", "direction"), [(60, 1), (30, 1), (15, -1)])
def test_repeated_daylight_saving_hour_is_read_in_order(read_dataset, minutes, direction):
    times = pd.date_range("2023-10-26", "2023-11-01", freq=f"{minutes}min", tz="Europe/Berlin").tz_localize(None)
    frame = pd.DataFrame({"t": times, "y": np.arange(len(times)) + 0.5})
    dataset = read_dataset(frame[::direction].to_csv(index=False), time="t", lags=1)
    assert dataset.target.tolist() == frame.y[1:].tolist()
    assert (dataset.values[:, 0] == dataset.target - 1).all()
    frame.loc[len(frame)] = frame.loc[720 // minutes]
    with pytest.raises(KnnpipeError, match="time of an earlier row"):
        read_dataset(frame.to_csv(index=False), time="t", lags=1)


def test_missing_values_take_the_training_median_and_unseen_levels_are_zero(read_dataset):
    dataset = read_dataset("x,c,y\n1,a,u\n2,b,v\n9,,u\n,new,v\n100,a,u\n")
    encoded = fit_preprocessor("none", TrainingSet.from_dataset(dataset, np.arange(3))).transform(
        dataset.values, np.arange(4)
    )
    assert encoded[3].tolist() == [2, 0, 0, 0]
    assert (encoded[:3, 1:] @ encoded[:3, 1:].T == np.eye(3)).all()


def test_one_hot_feature_count_is_bounded(read_dataset):
    dataset = read_dataset("c,y\n" + "".join(f"level {i % 300},{i % 2}\n" for i in range(3000)))
    assert fit_preprocessor("standard", TrainingSet.from_dataset(dataset, np.arange(3000))).encoder.n_features_out == 51
