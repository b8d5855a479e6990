"""Workbooks: .xlsx, .xlsb and .ods."""

from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pytest
from io_samples import FRAME, MIXED, assert_matches_mixed, read_columns
from numpy.testing import assert_allclose
from workbook_writers import write_ods, write_xlsb, write_xlsx

from knnpipe import KnnpipeError

WRITERS = {".xlsx": write_xlsx, ".xlsb": write_xlsb, ".ods": write_ods}


@pytest.fixture(params=WRITERS)
def write_workbook(request, tmp_path):
    def write(sheets, **options):
        path = tmp_path / f"workbook{request.param}"
        WRITERS[request.param](path, sheets, **options)
        return path

    return write


def read_workbook(read_dataset, path, **settings):
    return read_dataset(path.read_bytes(), suffix=path.suffix, **settings)


def to_rows(frame):
    return [list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]


def test_offset_table_matches_csv(read_dataset, write_workbook):
    rows = [[None], [None], *([None, *row] for row in to_rows(MIXED))]
    assert_matches_mixed(read_dataset, read_workbook(read_dataset, write_workbook({"Sales": rows})))


def test_vertically_merged_cells_are_filled(write_workbook):
    # In .ods, the two blank rows and the equal cells before the merged column are run-length encoded.
    rows = [
        ["a", "b", "site", "y"],
        [1, 1, "north", 1],
        [2, 2, None, 2],
        [3, 3, None, 3],
        [4, 4, "south", 4],
        [5, 5, None, 5],
    ]
    path = write_workbook({"Sites": [[None], [None], *rows]}, merged_ranges=[(2, 3, 4), (2, 6, 7)])
    assert read_columns(path)["site"] == ["north", "north", None, "south", "south"]


def test_durations_longer_than_a_day_are_read_as_seconds(read_dataset, write_workbook):
    hours = [0.5, 5, 44.25, 130]
    rows = [["duration", "y"], *([timedelta(hours=value), value * 1.5] for value in hours)]
    dataset = read_workbook(read_dataset, write_workbook({"Times": rows}), task="regression")
    assert_allclose(dataset.values[:, 0], np.array(hours) * 3600)


def test_datetime_keeps_its_time_of_day(write_workbook):
    path = write_workbook({"Times": [["time", "y"], [datetime(2020, 1, 1, 6, 30), 1]]})
    assert read_columns(path)["time"] == ["2020-01-01 06:30:00"]


def test_point_is_never_a_thousands_separator(read_dataset, write_workbook):
    path = write_workbook({"Data": [["x", "y"], [8.735, "a"], [1.125, "b"]]})
    assert read_workbook(read_dataset, path, decimal=",").values[0, 0] == 8.735


@pytest.mark.parametrize(("sheet", "row_count"), [(None, 60), ("some", 40), (3, 40)])
def test_sheet_is_selected_by_target_name_or_number(read_dataset, write_workbook, sheet, row_count):
    sheets = {"Notes": [["About"], ["y is the outcome"]], "All": to_rows(FRAME), "Some": to_rows(FRAME[:40])}
    assert len(read_workbook(read_dataset, write_workbook(sheets), sheet=sheet).target) == row_count


def test_visible_sheet_takes_precedence(write_workbook):
    path = write_workbook({"Old": [["x", "y"], [1, 2]], "New": [["x", "y"], [3, 4]]}, hidden=["Old"])
    assert read_columns(path) == {"x": ["3"], "y": ["4"]}


def test_unknown_sheet_error_suggests_a_name(read_dataset, write_workbook):
    with pytest.raises(KnnpipeError, match="Did you mean 'Sales'"):
        read_workbook(read_dataset, write_workbook({"Sales": to_rows(FRAME)}), sheet="sale")


def test_points_in_text_cells_are_ambiguous_beside_decimal_commas(read_dataset):
    masses = list(range(3125, 9125, 100))
    frame = FRAME.assign(x=FRAME.x.astype(str).str.replace(".", ","), c=[f"{mass / 1000:.3f}" for mass in masses])
    write = partial(frame.to_excel, index=False)
    with pytest.raises(KnnpipeError, match=r"'3\.125' could have a decimal or a thousands separator"):
        read_dataset(write, suffix=".xlsx")
    assert read_dataset(write, suffix=".xlsx", decimal=",").values[:, 1].tolist() == masses
