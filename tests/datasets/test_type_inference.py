"""Selection of features and inference of their types. A column is excluded only on evidence from its values."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from raw_tables import VALUES, get_type_names, make_csv, make_parser
from samples import SMALL_GRID

from knnpipe import tune
from knnpipe.config.experiment import parse_config
from knnpipe.datasets.type_inference import infer_feature, infer_frame_schema, parse_frame
from knnpipe.errors import SettingsError
from knnpipe.notices import Notice
from knnpipe.preparation import prepare_dataset

SHUFFLED_RANKS = np.random.default_rng(0).permutation(200) + 1


def prepare_frame(frame, **settings):
    return prepare_dataset(parse_config({"data": "frame", "target": "y", **settings}).data, frame)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("rank", SHUFFLED_RANKS, "numeric"),
        ("year", range(1900, 2000), "numeric"),
        ("index", np.arange(200) * 7 % 40, "numeric"),
        ("notes", list("abcdefgh") * 25, "categorical"),
        ("species_id", SHUFFLED_RANKS % 24, "categorical"),
        ("day", pd.date_range("2020-01-01", periods=30).strftime("%Y%m%d"), "date"),
        ("review", [f"it broke after {index} days of use" for index in range(30)], "text"),
    ],
)
def test_infer_feature_selects_type(name, values, expected):
    assert infer_feature(make_parser(values, name), name, is_requested=False).column.type_name == expected


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", range(200), "counter"),
        ("n", range(200, 0, -1), "counter"),
        ("n", np.delete(np.arange(202), [5, 90]), "counter"),
        ("order_id", np.arange(200) * 37 % 1009, "identifier"),
        ("ticket", [f"T{rank}" for rank in SHUFFLED_RANKS], "free_text"),
    ],
)
def test_infer_feature_excludes_identifier_unless_requested(name, values, reason):
    parser = make_parser(values, name)
    assert infer_feature(parser, name, is_requested=False).exclusion_reason == reason
    assert infer_feature(parser, name, is_requested=True).column is not None


def test_excluded_identifiers_become_passthrough_columns(read_dataset):
    dataset = read_dataset(make_csv(n=range(200), order_id=np.arange(200) * 37 % 1009, rank=SHUFFLED_RANKS))
    assert dataset.schema.feature_names == ["x", "rank"]
    assert dataset.schema.passthrough_columns == ("order_id", "n")
    assert_array_equal(dataset.values[:, 1], SHUFFLED_RANKS)


@pytest.mark.parametrize("labels", [[f"S{i}" for i in range(24)], list(range(24))])
def test_repeating_id_column_is_a_categorical_feature(read_dataset, labels):
    rng = np.random.default_rng(1)
    species = rng.integers(24, size=500)
    weight = rng.uniform(20, 200, 24)[species] + rng.normal(0, 4, 500)
    dataset = read_dataset(make_csv(500, species_id=np.take(labels, species), y=weight))
    assert get_type_names(dataset) == {"x": "numeric", "species_id": "categorical"}


def test_mostly_distinct_integer_id_column_is_excluded(read_dataset):
    frame = pd.DataFrame({"order_id": np.arange(200) * 37 % 150, "x": np.arange(200) / 7, "y": [0, 1] * 100})
    assert read_dataset(frame.to_parquet, suffix=".parquet", group="none").schema.feature_names == ["x"]


@pytest.mark.parametrize("name", ["day", "hour"])
def test_empty_column_with_name_of_time_is_excluded(read_dataset, name):
    dataset = read_dataset(make_csv(**{name: ""}))
    assert dataset.source.notices == [Notice("columns_excluded", reason="empty", columns=[name])]


def test_symbols_are_missing_among_numbers_and_labels_otherwise(read_dataset):
    dataset = read_dataset(
        make_csv(100, x=["..", "***", "---", *VALUES[3:]], stars=["*" * (i % 3 + 1) for i in range(100)])
    )
    assert np.isnan(dataset.values[:3, 0]).all()
    assert dataset.schema.columns[1].levels == ("*", "**", "***")


def test_durations_compact_dates_and_zero_padded_codes_are_distinguished(read_dataset):
    content = make_csv(
        99,
        x=["18:00", "42:14", "3:41:07"] * 33,
        day=pd.date_range("2020-01-01", periods=99).strftime("%Y%m%d"),
        zip=["02116", "00501", "94107"] * 33,
    )
    dataset = read_dataset(content)
    assert get_type_names(dataset) == {"x": "numeric", "day": "date", "zip": "categorical"}
    assert dataset.values[:3, 0].tolist() == [1080, 2534, 13267]
    assert not read_dataset(content, time="day", lags=1, features="x").source.notices


def test_iso_weeks_are_equivalent_to_their_mondays(read_dataset):
    mondays = pd.date_range("2019-01-07", periods=200, freq="7D")
    random_walk = np.random.default_rng(1).normal(size=200).cumsum()
    weeks, dates = (
        read_dataset(make_csv(week=mondays.strftime(pattern), y=random_walk)) for pattern in ("%G-W%V", "%F")
    )
    assert weeks.schema.time.name == "week"
    assert_array_equal(weeks.values, dates.values)


def test_declared_dtypes_determine_types(read_dataset):
    frame = pd.DataFrame(
        {
            "code": pd.Categorical([10, 20, 30, 40] * 25),
            "size": pd.Categorical(["S", "XL", "M", "M"] * 25, ["S", "M", "XL"], ordered=True),
            "exact": [Decimal("1.126"), Decimal("2.125")] * 50,
            "text": ["1,5", "2,5"] * 50,
            "vector": [np.array([value, -value], np.float32) for value in VALUES],
            "y": VALUES,
        },
        index=pd.date_range("2020-01-01", periods=100),
    )
    for dataset in (prepare_frame(frame, time="none"), read_dataset(frame.to_parquet, suffix=".parquet", time="none")):
        type_names = get_type_names(dataset)
        assert [type_names[name] for name in ("code", "size", "date")] == ["categorical", "ordinal", "date"]
        values = pd.DataFrame(dataset.values, columns=dataset.schema.feature_names)
        assert values["size"][:3].tolist() == [0, 2, 1]
        assert values.loc[0, ["exact", "text", "vector[1]"]].tolist() == [1.126, 1.5, -0.5]
    assert "vector[0]" not in get_type_names(prepare_frame(frame, ignore="vector"))


@pytest.mark.parametrize(("type_name", "value"), [("categorical", "a"), ("text", "a"), ("ordinal", {"a": [3, 1, 2]})])
def test_setting_overrides_inferred_type(read_dataset, type_name, value):
    assert get_type_names(read_dataset(make_csv(30, a=[1, 2, 3] * 10), **{type_name: value}))["a"] == type_name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": ["x", "y"]}, "'y', which is the target"),
        ({"text": "a", "ignore": "a"}, "text must list features, and 'a' is excluded"),
        ({"ordinal": {"a": ["low", "Low", "low"]}}, "twice"),
    ],
)
def test_contradictory_settings_raise_error(read_dataset, settings, message):
    with pytest.raises(SettingsError, match=message):
        read_dataset(make_csv(30, a=["low", "high"] * 15), **settings)


def test_wildcard_in_features_skips_target(read_dataset):
    assert read_dataset(make_csv(30), features="*").schema.feature_names == ["x"]


@pytest.mark.parametrize(("max_levels", "is_pooled"), [(4, True), (5, False)])
def test_max_levels_reports_pooling_only_above_limit(read_dataset, max_levels, is_pooled):
    dataset = read_dataset(make_csv(a=list("abcde") * 40), max_levels=max_levels, group="none")
    assert dataset.schema.columns[1].levels == tuple("abcde")
    assert (Notice("levels_pooled", column="a", level_count=5, max_levels=4) in dataset.source.notices) == is_pooled


@pytest.mark.parametrize(("max_levels", "expected"), [(2, [0, 10, 25, 25]), (4, [0, 10, 20, 30])])
def test_max_levels_pools_least_frequent_levels(max_levels, expected):
    frame = pd.DataFrame({"level": list("aaabbbcd") * 10, "y": [0, 0, 0, 10, 10, 10, 20, 30] * 10})
    frame["part"] = ["train"] * 64 + ["test"] * 16
    settings = SMALL_GRID | {"models": "knn", "k_values": 1, "folds": 2, "group": "none", "split_column": "part"}
    model = tune(frame, "y", task="regression", max_levels=max_levels, **settings).model
    assert model.predict(pd.DataFrame({"level": list("abcd")})).predicted.tolist() == pytest.approx(expected)


def test_frame_schema_keeps_every_column_and_value():
    frame = pd.DataFrame({"id": range(30), "level": [-9999, *range(29)], "region": ["NA", "EU"] * 15})
    schema = infer_frame_schema(frame)
    assert [column.type_name for column in schema.columns] == ["numeric", "numeric", "categorical"]
    assert parse_frame(frame[:2], schema).tolist() == [[0, -9999, 2], [1, 0, 1]]
