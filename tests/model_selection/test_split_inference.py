"""The groups, time index and candidate groups that are inferred from a table."""

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from dependent_tables import make_independent_rows, make_panel, make_random_walks, make_varieties, make_visits
from samples import make_table

from knnpipe.config.data import DataConfig, SplitConfig
from knnpipe.errors import SettingsError
from knnpipe.model_selection.split_inference.probe import Probe
from knnpipe.model_selection.split_inference.variables import Variable
from knnpipe.model_selection.splits import build_split_table, make_splits
from knnpipe.preparation import prepare_dataset


def prepare_frame(frame, test_frame=None, **settings):
    test_data = None if test_frame is None else "test"
    return prepare_dataset(DataConfig(data="table", target="y", test_data=test_data, **settings), frame, test_frame)


def infer_group_column(frame):
    return prepare_frame(frame).dependence.group_column


def infer_time_name(frame, test_frame=None):
    time = prepare_frame(frame, test_frame).schema.time
    return time.name if time else None


def split_frame(frame):
    dataset = prepare_frame(frame)
    return build_split_table(dataset, make_splits(dataset, SplitConfig())[0])


@pytest.mark.parametrize("row_count", [1000, 100_000])
def test_probe_loss_ratio_matches_variance_components(row_count):
    rng = np.random.default_rng(0)
    groups = rng.permutation(row_count) // 20
    x, noise = rng.normal(size=(2, row_count))
    features = [Variable("x", x, is_categorical=False, is_feature=True)]
    ratios = [
        Probe(features, Variable("", 3 * x + noise + effect, False, False)).measure_groups(groups)
        for effect in (0, 2 * (-1) ** groups)
    ]
    assert ratios == pytest.approx([1, 5**0.5], rel=0.15)


def test_independent_tables_keep_random_split(penguins):
    panel = make_panel()
    galton = pd.read_csv(RESOURCES / "galton_daughters.csv")
    frames = {
        "penguins": penguins.rename(columns={"species": "y"}),
        "grid": pd.DataFrame([(a, b, a + b * b) for a in range(20) for b in range(20)], columns=list("aby")),
        "dated": make_table(300).assign(date=pd.date_range("2020-01-01", periods=300)),
        "sorted": make_table(300).sort_values("y").assign(id=range(300)),
        "rounded": make_table(2000, 2).round(),
        "galton": pd.DataFrame({"x": galton.midparentHeight, "y": galton.childHeight}),
        "panel": panel.assign(y=panel.shop + np.random.default_rng(1).normal(size=len(panel))),
    }
    assert [name for name, frame in frames.items() if prepare_frame(frame).dependence.is_inferred] == []


# Groups.


@pytest.mark.parametrize("name", ["patient_id", "patient", "v17"])
@pytest.mark.parametrize("seed", range(4))
def test_column_with_constant_target_is_group_regardless_of_name(name, seed):
    dataset = prepare_frame(make_visits(name, seed))
    assert dataset.dependence.group_column == name
    assert name not in dataset.schema.feature_names


@pytest.mark.parametrize("n_groups", [3, 7, 50])
def test_column_named_like_group_is_group_from_three_values(n_groups):
    dataset = prepare_frame(make_table(420).assign(patient_id=np.arange(420) % n_groups))
    assert dataset.dependence.group_column == "patient_id"
    assert "patient_id" not in dataset.schema.feature_names


def test_family_size_and_store_with_few_values_stay_features():
    rng = np.random.default_rng(0)
    frame = make_table(400).assign(family=rng.poisson(0.6, 400), store_id=rng.integers(4, size=400))
    assert {"family", "store_id"} <= set(prepare_frame(frame).schema.feature_names)


@pytest.mark.parametrize("dtype", [int, str])
def test_identifiers_beyond_float_precision_stay_distinct(dtype):
    frame = make_visits("user_id")
    assert infer_group_column(frame.assign(user_id=(frame.user_id + 1234567890123456789).astype(dtype))) == "user_id"


def test_identifier_numbered_in_class_order_is_group():
    rng = np.random.default_rng(0)
    chick, age = np.divmod(np.arange(480), 12)
    weight = 10 * age + 20 * rng.normal(size=40)[chick] + rng.normal(size=480)
    diet = np.take(list("abcd"), chick // 10)
    assert infer_group_column(pd.DataFrame({"weight": weight, "age": age, "chick": chick, "y": diet})) == "chick"


def test_crossed_identifiers_give_grouped_split():
    rng = np.random.default_rng(0)
    user, item = rng.integers(30, size=(2, 900))
    frame = make_table(900).assign(user_id=user, item_id=item, y=rng.normal(size=30)[user] + rng.normal(size=30)[item])
    assert infer_group_column(frame) == "user_id"


def test_crossed_name_with_higher_loss_ratio_is_group():
    family, order = np.divmod(np.arange(800), 10)
    target = np.random.default_rng(0).normal(size=80)[family] * 2 - order / 3
    dataset = prepare_frame(make_table(800).assign(family=family, childNum=order, y=target))
    assert dataset.dependence.group_column == "family"
    assert "childNum" in dataset.schema.feature_names


@pytest.mark.parametrize("sizes", [[9] * 6, [2, 14, 24], [10] * 4])
@pytest.mark.parametrize("has_class_per_group", [False, True])
def test_few_inferred_groups_reduce_default_fold_count(sizes, has_class_per_group):
    worker = np.repeat(np.arange(len(sizes)), sizes)
    frame = make_table(len(worker)).assign(worker=worker)
    if has_class_per_group:
        frame["y"] = np.take(list("abc"), worker % 3)
    splits = split_frame(frame)
    assert splits.groupby(worker).part.nunique().max() == 1
    assert splits.fold.nunique() == len(np.unique(worker[splits.part == "train"]))


def test_site_detection_follows_coordinates_setting():
    rng = np.random.default_rng(0)
    degrees = rng.uniform(40, 50, (40, 2))[rng.integers(40, size=300)]
    frame = make_table(300).assign(lat=degrees[:, 0], lon=degrees[:, 1])
    renamed = frame.rename(columns={"lat": "north", "lon": "east"})
    assert prepare_frame(frame).dependence.group_type == "sites"
    assert not prepare_frame(frame, coordinates="none").dependence.is_inferred
    assert prepare_frame(renamed, coordinates=["north", "east"]).dependence.group_type == "sites"


# Candidate groups.


@pytest.mark.parametrize("labels", [list("abcdefghijkl"), list(range(12))])
def test_informative_category_is_candidate_group_in_any_row_order(labels):
    frame = make_varieties(labels)
    assert list(prepare_frame(frame).dependence.alternative_groupings) == ["variety"]
    assert list(prepare_frame(frame.sample(frac=1, random_state=0)).dependence.alternative_groupings) == ["variety"]
    assert not prepare_frame(frame, group="none").dependence.alternative_groupings


def test_informative_identifier_stays_feature_and_is_candidate_group():
    rng = np.random.default_rng(0)
    species = rng.integers(20, size=600)
    frame = make_table(600).assign(species_id=species, y=lambda frame: frame.y + 20 * rng.normal(size=20)[species])
    dataset = prepare_frame(frame)
    assert "species_id" in dataset.schema.feature_names
    assert list(dataset.dependence.alternative_groupings) == ["species_id"]


def test_group_effect_smaller_than_trend_is_candidate_group():
    rng = np.random.default_rng(0)
    pig, week = np.divmod(np.arange(600), 10)
    weight = 5 * week + rng.normal(size=60)[pig] * 2 + rng.normal(size=600) / 3
    dataset = prepare_frame(pd.DataFrame({"pig": pig, "x": week, "y": weight}))
    assert list(dataset.dependence.alternative_groupings) == ["pig"]


@pytest.mark.parametrize("formula", ["age + y", "age > 14"])
def test_measurement_with_few_values_is_plain_feature(formula):
    frame = make_table(600).assign(age=np.arange(600) % 30)
    dataset = prepare_frame(frame.assign(y=frame.eval(formula)))
    assert not dataset.dependence.alternative_groupings
    assert "age" in dataset.schema.feature_names


def test_measurement_with_many_repeated_values_is_plain_feature():
    area = np.random.default_rng(0).integers(500, 1500, 3000)
    dataset = prepare_frame(make_table(3000).assign(area=area, y=lambda frame: frame.y + np.sin(area / 100)))
    assert not dataset.dependence.is_inferred
    assert not dataset.dependence.alternative_groupings


# Duplicates.


@pytest.mark.parametrize("decimals", [0, 6])
def test_duplicates_share_partition_and_fold(decimals):
    frame = make_table(300, 2).round(decimals)
    splits = split_frame(pd.concat([frame, frame], ignore_index=True)).drop(columns="row")
    assert splits[:300].equals(splits[300:].reset_index(drop=True))


def test_duplicates_make_no_feature_a_group_column():
    dataset = prepare_frame(pd.concat([make_independent_rows()] * 2))
    assert dataset.dependence.group_type == "copies"
    assert list(dataset.schema.feature_names) == list("abcd")


def test_duplicates_do_not_hide_group_column():
    assert infer_group_column(pd.concat([make_visits("v17")] * 2)) == "v17"


# Time.


@pytest.mark.parametrize(
    "time_columns",
    [
        {"date": pd.date_range("2020-01-01", periods=480)},
        {"day": np.arange(480) + 1},
        {"year": 1980 + np.arange(480) // 12, "month": np.arange(480) % 12 + 1},
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_shuffled_random_walks_are_split_by_time(time_columns, seed):
    frame = make_random_walks(seed).assign(**time_columns).sample(frac=1, random_state=0)
    assert infer_time_name(frame) == ", ".join(time_columns)


@pytest.mark.parametrize("name", ["time_s", "Time (s)", "elapsed", "year, month"])
def test_time_index_is_found_under_common_names(name):
    frame = make_independent_rows(204).assign(y=make_random_walks().y[:204])
    months = pd.date_range("2001", periods=204, freq="MS")
    columns = {"year": months.year, "month": months.strftime("%b")} if "," in name else {name: np.arange(204) / 2}
    assert infer_time_name(frame.assign(**columns)) == name


@pytest.mark.parametrize("name", ["year", "hours", "time", "hire_date", "patient_dob"])
def test_predictor_named_like_time_is_no_time_index(name):
    frame, rng = make_independent_rows(600), np.random.default_rng(1)
    values = rng.integers(1995, 2020, 600) if name == "year" else np.sort(rng.uniform(0, 25, 600))
    frame["y"] += values
    frame[name] = pd.to_datetime(values * 300, unit="D").date if "_" in name else values
    assert infer_time_name(frame) is None


@pytest.mark.parametrize("layout", ["labels", "integers", "two keys", "irregular dates"])
def test_panel_is_split_by_time(layout):
    panel = make_panel()
    labeled = panel.assign(shop="s" + panel.shop.astype(str))
    frame = {
        "labels": labeled,
        "integers": panel,
        "two keys": panel.assign(shop=panel.shop // 2, product=np.where(panel.shop % 2, "tea", "jam")),
        "irregular dates": labeled.sample(frac=0.4, random_state=0),
    }[layout]
    assert infer_time_name(frame) == "date"


def test_quarterly_series_with_different_means_are_split_by_time():
    quarters = [f"{year} Q{quarter}" for year in range(1980, 2010) for quarter in (1, 2, 3, 4)]
    wide = (make_random_walks(1)[:120] + [0, 100, 200, 300]).rename(columns={"y": "d"})
    assert infer_time_name(wide.assign(when=quarters).melt("when", var_name="origin", value_name="y")) == "when"


def test_time_is_inferred_only_if_test_file_is_later():
    series = make_random_walks().assign(date=pd.date_range("2020", periods=480))
    assert infer_time_name(series[:400], series[400:]) == "date"
    assert infer_time_name(series[::2], series[1::2]) is None


# Row order.


def test_random_walks_without_time_are_split_by_row_order_and_reject_leave_one_out():
    dataset = prepare_frame(make_random_walks())
    assert dataset.schema.time.name == "row order"
    with pytest.raises(SettingsError, match="time: none"):
        make_splits(dataset, SplitConfig(folds="loo"))


def test_series_with_only_monotonic_features_is_split_by_row_order():
    rng = np.random.default_rng(0)
    prices = pd.DataFrame(rng.uniform(size=(200, 3)).cumsum(axis=0), columns=list("abc"))
    assert infer_time_name(prices.assign(y=rng.normal(size=200).cumsum())) == "row order"


def test_noisy_series_is_split_by_row_order():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 4)).cumsum(axis=0) + 2.5 * rng.normal(size=(300, 4))
    assert infer_time_name(pd.DataFrame(values, columns=list("abcy"))) == "row order"


def test_consecutive_rows_of_unnamed_groups_are_split_by_row_order():
    rng = np.random.default_rng(0)
    group = np.arange(700) // 7
    traits = pd.DataFrame(rng.integers(6, size=(100, 4))[group], columns=list("abcd"))
    target = rng.normal(size=100)[group] + rng.normal(size=700) / 2
    assert infer_time_name(traits.assign(visit=np.arange(700) % 7, y=target)) == "row order"


def test_table_sorted_by_group_is_not_split_by_row_order():
    rng = np.random.default_rng(0)
    values = np.repeat(rng.normal(size=(12, 3)) * 20, 15, axis=0) + rng.normal(size=(180, 3)) / 5
    frame = pd.DataFrame(values, columns=list("aby")).assign(state=np.repeat(list("abcdefghijkl"), 15))
    assert infer_time_name(frame) is None
