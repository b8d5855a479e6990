"""Inference of the task, and validation of the target."""

import numpy as np
import pytest
from raw_tables import VALUES, make_csv, make_parser

from knnpipe.datasets.target import check_target, infer_target
from knnpipe.errors import DataError
from knnpipe.io.table import Categories
from knnpipe.notices import Notice

COUNTS = np.repeat(range(6), [80, 50, 30, 15, 6, 2])
UNIFORM_CODES = [0, 1, 2, 3] * 25


def infer_task(values, name="y", task=None, is_series=False, **options):
    target = infer_target(make_parser(values, name, **options), name, task, is_series)
    return "classification" if target.column.levels else "regression"


def check_values(values):
    parser = make_parser(values, "y")
    notices = []
    return check_target(parser, infer_target(parser, "y", None), notices), notices


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("y", VALUES, "regression"),
        ("y", ["yes", "no"] * 10, "classification"),
        ("y", [0.5, 7.25] * 10, "classification"),
        ("y", [0.5, 1, 1.5] * 10, "regression"),
        ("y", UNIFORM_CODES, "classification"),
        ("n_rooms", UNIFORM_CODES, "regression"),
        ("y", COUNTS, "regression"),
        ("grade", COUNTS, "classification"),
        ("y", list(range(26)) * 5, "classification"),
        ("y", list(range(20, 46)) * 5, "regression"),
        ("y", [f"{code:04}" for code in range(20, 46)] * 5, "classification"),
    ],
)
def test_task_is_inferred_from_values_and_name(name, values, expected):
    assert infer_task(values, name) == expected


@pytest.mark.parametrize(("values", "task"), [(UNIFORM_CODES, "regression"), (COUNTS, "classification")])
def test_task_setting_overrides_inference(values, task):
    assert infer_task(values, task=task) == task


def test_declared_categories_imply_classification():
    assert infer_task(COUNTS, categories=Categories(tuple("012345"), is_ordered=False)) == "classification"


@pytest.mark.parametrize(("values", "expected"), [(UNIFORM_CODES, "regression"), ([0, 1] * 50, "classification")])
def test_series_of_small_integers_is_regression_unless_binary(values, expected):
    assert infer_task(values, is_series=True) == expected


def test_count_target_is_reported_only_if_task_is_inferred():
    parser = make_parser(COUNTS, "y")
    assert infer_target(parser, "y", None).notice.code == "count_target"
    assert infer_target(parser, "y", "regression").notice is None


def test_regression_on_labels_raises_error():
    with pytest.raises(DataError, match="'yes' is not a number.*task: classification"):
        infer_task(["yes", "no"] * 10, task="regression")


@pytest.mark.parametrize("marker", ["NA", "missing", "-"])
def test_frequent_missing_marker_among_classes_raises_error(read_dataset, marker):
    content = make_csv(300, y=["EU", "AS", marker] * 100)
    with pytest.raises(DataError, match=r"missing: \[\]"):
        read_dataset(content)
    assert set(read_dataset(content, missing=[]).schema.classes) == {"EU", "AS", marker}
    assert len(read_dataset(content, missing=[marker]).row_numbers) == 200


@pytest.mark.parametrize("value", [999, -500])
def test_possible_sentinel_in_target_raises_error(read_dataset, value):
    content = make_csv(y=[value] * 10 + list(np.arange(190) / 4))
    with pytest.raises(DataError, match=rf"{value}.*missing: \[\]"):
        read_dataset(content)
    assert len(read_dataset(content, missing=[]).row_numbers) == 200
    assert len(read_dataset(content, missing=[value]).row_numbers) == 190


def test_configured_sentinel_is_not_a_class(read_dataset):
    assert read_dataset(make_csv(y=[0, 1, 2, -999] * 50), missing=[-999]).schema.classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("values", "message"),
    [([None] * 5, "empty in every row"), ([3] * 5, "same value"), ([f"c{i}" for i in range(30)], "30 labels in 30")],
)
def test_check_target_rejects_unlearnable_target(values, message):
    with pytest.raises(DataError, match=message):
        check_values(values)


def test_check_target_drops_and_reports_missing_values():
    has_target, notices = check_values(["NA", None, "NA", *"ab" * 20])
    assert np.flatnonzero(~has_target).tolist() == [0, 1, 2]
    assert notices == [Notice("missing_target", column="y", row_count=3, markers=["NA"])]


def test_check_target_drops_total():
    has_target, notices = check_values([*VALUES, sum(VALUES)])
    assert np.flatnonzero(~has_target).tolist() == [100]
    assert [notice.code for notice in notices] == ["total_dropped"]


def test_total_of_training_file_is_dropped_with_test_data(read_dataset, tmp_path):
    content = make_csv(100, x=np.arange(100) % 7, y=VALUES)
    (tmp_path / "test.csv").write_text(content)
    assert read_dataset(content + f",{sum(VALUES)}\n", test_data=tmp_path / "test.csv").target.max() == max(VALUES)


def test_recoded_classes_in_test_data_raise_error(read_dataset, tmp_path):
    (tmp_path / "test.csv").write_text(make_csv(20, y=["A", "B"] * 10))
    with pytest.raises(DataError, match="holds 'A', 'B', but in data 'no', 'yes'"):
        read_dataset(make_csv(y=["yes", "no"] * 100), test_data=tmp_path / "test.csv")


@pytest.mark.parametrize("name", ["n_upgrades", "digital_visits", "upgrades", "wastage", "n_groups", "class_count"])
def test_counts_are_regression_if_name_only_contains_a_class_word(name):
    assert infer_task(COUNTS, name) == "regression"
    assert infer_task(UNIFORM_CODES, name, is_series=True) == "regression"


@pytest.mark.parametrize("name", ["labels", "tumorGrade", "CLASS_ID", "subtype", "species", "n_stage", "class2"])
def test_decaying_integers_are_classes_if_name_has_a_class_word(name):
    assert infer_task(COUNTS, name) == "classification"


@pytest.mark.parametrize("value", ["yes", 1])
def test_constant_target_error_names_settings_that_keep_the_marker(value):
    values = [value] * 40 + ["NA"] * 2
    with pytest.raises(DataError, match=r"If 'NA' is a class, set missing: \[\] and task: classification"):
        check_values(values)
    target = infer_target(make_parser(values, "y", missing=()), "y", "classification")
    assert set(target.column.levels) == {str(value), "NA"}


def test_constant_target_error_suggests_no_setting_for_blank_values():
    with pytest.raises(DataError, match=r"same value in every row that has one\.$"):
        check_values(["yes", None] * 5)
