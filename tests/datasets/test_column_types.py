"""Inference, parsing and formatting by each `ColumnType`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from raw_tables import VALUES, make_csv, make_parser

from knnpipe.datasets.column_types import COLUMN_TYPES
from knnpipe.datasets.matrix import decode_rows, find_empty_rows, parse_matrix, stack_columns
from knnpipe.datasets.schema import Column, Schema
from knnpipe.errors import DataError
from knnpipe.io.table import Categories

SIZES = Categories(("S", "M", "XL"), is_ordered=True)
SENTENCES = [f"the parcel number {index} arrived late and damaged" for index in range(30)]
EXAMPLES = {
    "ordinal": ["M", "S", None, "XL"],
    "date": ["2020-01-01", "2020-01-02 06:30", None, "2021-06-01"],
    "numeric": ["1.5", "2", None, "-4"],
    "text": [*SENTENCES[:2], None, *SENTENCES[2:]],
    "categorical": ["red", "blue", None, "red"],
}


def infer_column(type_name, values, name="a", is_requested=False, **options):
    return COLUMN_TYPES[type_name].infer(make_parser(values, name, **options), name, is_requested)


def parse_new_rows(column, values):
    return COLUMN_TYPES[column.type_name].parse(make_parser(values, training=make_parser([])), column)


def encode_example(type_name):
    parser = make_parser(EXAMPLES[type_name], categories=SIZES if type_name == "ordinal" else None)
    column = COLUMN_TYPES[type_name].infer(parser, "a", False).column
    schema = Schema([column], Column("y", "numeric"), parser.options, parser.detected_options, ["a"])
    return schema, parse_matrix(parser, [column])


@pytest.mark.parametrize("type_name", EXAMPLES)
def test_parse_reproduces_inferred_values_row_by_row(type_name):
    values = EXAMPLES[type_name]
    inferred = infer_column(type_name, values, categories=SIZES if type_name == "ordinal" else None)
    assert inferred.column.type_name == type_name
    assert_array_equal([parse_new_rows(inferred.column, [value])[0] for value in values], inferred.values)


@pytest.mark.parametrize("type_name", EXAMPLES)
def test_missing_value_gives_empty_row(type_name):
    assert np.flatnonzero(find_empty_rows(*encode_example(type_name))).tolist() == [2]


@pytest.mark.parametrize("type_name", ["ordinal", "date", "categorical"])
def test_decode_rows_restores_strings(type_name):
    expected = pd.DataFrame({"a": pd.array(EXAMPLES[type_name], "str")})
    pd.testing.assert_frame_equal(pd.DataFrame(decode_rows(*encode_example(type_name))), expected)


def test_decode_rows_omits_text():
    assert decode_rows(*encode_example("text")) == {}


@pytest.mark.parametrize("type_name", ["ordinal", "date", "numeric", "text"])
def test_infer_declines_unordered_labels(type_name):
    assert infer_column(type_name, ["red", "blue"] * 20) is None


def test_numeric_records_unit_and_rejects_another():
    inferred = infer_column("numeric", [f"{value} kg" for value in VALUES])
    assert inferred.column.unit == "kg"
    assert inferred.values.tolist() == VALUES
    with pytest.raises(DataError, match="'3 lb' is not a number"):
        parse_new_rows(inferred.column, ["3 lb"])


@pytest.mark.parametrize(
    ("templates", "factors"),
    [
        (["{}K", "{}M"], [1e3, 1e6]),
        (["{}", "{}k"], [1, 1e3]),
        (["${}M", "${}B"], [1e6, 1e9]),
        (["{} K", "{} K"], [1, 1]),
    ],
)
def test_numeric_multiplies_by_magnitude_suffix_unless_it_is_the_unit(templates, factors):
    texts = [template.format(value) for template, value in zip(templates * 50, VALUES, strict=True)]
    assert_allclose(infer_column("numeric", texts).values, VALUES * np.tile(factors, 50))


def test_numeric_rejects_rare_invalid_value():
    with pytest.raises(DataError, match="'1O' is not a number.*categorical or ignore"):
        infer_column("numeric", [*VALUES, "1O"])


@pytest.mark.parametrize("values", [["0", "1", "2", "3+"], ["02116", "00501", "94107"], ["*", "**", "***"]])
def test_numeric_declines_labels_that_resemble_numbers(values):
    assert infer_column("numeric", values * 25) is None


def test_numeric_reads_censored_value_as_its_bound():
    inferred = infer_column("numeric", ["<0.1", *VALUES])
    assert inferred.values[0] == 0.1
    assert inferred.notice.code == "censored_values"


def test_numeric_reads_many_distinct_comments_as_missing():
    inferred = infer_column("numeric", [*VALUES, *SENTENCES])
    assert np.isnan(inferred.values).sum() == len(SENTENCES)
    assert inferred.notice.code == "non_numeric_values"
    assert_array_equal(parse_new_rows(inferred.column, ["unreadable", "2"]), [np.nan, 2])


def test_numeric_masks_sentinel_in_new_rows():
    column = infer_column("numeric", [-9999] * 5 + VALUES).column
    assert_array_equal(parse_new_rows(column, ["-9999", "2"]), [np.nan, 2])


def test_sentinels_are_missing_but_top_code_is_a_number(read_dataset):
    index, values = np.arange(100), np.array(VALUES)
    sensor = np.where(index % 7 == 0, -200, 600 + 14 * values)
    gain = [0, 41310, 99999, 5178] * 25
    level = np.where(index % 10 == 0, -9999, values % 20)
    dataset = read_dataset(make_csv(100, x=sensor, y=gain, level=level), task="regression")
    assert np.isnan(dataset.values[:, 1]).sum() == 10
    assert dataset.target.max() == 99999
    assert np.nanmin(dataset.values[:, 0]) > 600
    sentinels = [notice.parameters["value"] for notice in dataset.source.notices if notice.code == "missing_value_code"]
    assert sentinels == [-200, -9999]
    assert read_dataset(make_csv(100, x=sensor, gain=gain, y=level), missing=[]).target.min() == -9999


def test_numeric_formats_four_significant_digits():
    assert COLUMN_TYPES["numeric"].format(3.14159) == "3.142"


def test_categorical_codes_start_at_one_and_report_merged_labels():
    inferred = infer_column("categorical", ["red", "Red", "red", "blue", None])
    assert inferred.column.levels == ("blue", "red")
    assert inferred.values.tolist() == [2, 2, 2, 1, 0]
    assert inferred.notice.code == "labels_merged"


@pytest.mark.parametrize(
    ("values", "reason"), [([f"A{i}" for i in range(30)], "free_text"), (["Train", "Test"] * 15, "predefined_split")]
)
def test_categorical_excludes_column_unless_requested(values, reason):
    assert infer_column("categorical", values).exclusion_reason == reason
    assert infer_column("categorical", values, is_requested=True).column is not None


def test_ordinal_encodes_ranks_and_rejects_unseen_level():
    inferred = infer_column("ordinal", EXAMPLES["ordinal"], categories=SIZES)
    assert_array_equal(inferred.values, [1, 0, np.nan, 2])
    with pytest.raises(DataError, match="'XS' is not among its ordinal levels"):
        parse_new_rows(inferred.column, ["XS"])


@pytest.mark.parametrize(
    ("frequency", "cycles"),
    [("YS", []), ("MS", ["season"]), ("D", ["weekday"]), ("h", ["hour"]), ("101h", ["season", "weekday", "hour"])],
)
def test_date_has_components_for_cycles_that_vary(frequency, cycles):
    column = infer_column("date", pd.date_range("1950-01-01", periods=100, freq=frequency)).column
    assert column.components == ("days", *(f"{cycle} {term}" for cycle in cycles for term in ("sin", "cos")))


def test_date_components_are_points_on_a_circle():
    column = Column("a", "date", components=("days", "hour sin", "hour cos"))
    assert_allclose(stack_columns([column], [np.array([1, 1.25, 1.5])]), [[1, 0, 1], [1.25, 1, 0], [1.5, 0, -1]])


@pytest.mark.parametrize(
    ("days", "expected"), [(-1, "1969-12-31"), (0.5, "1970-01-01 12:00"), (1 / 86_400, "1970-01-01 00:00:01")]
)
def test_date_format_omits_zero_fields(days, expected):
    assert COLUMN_TYPES["date"].format(days) == expected


def test_date_components_use_local_time(read_dataset):
    times = pd.date_range("2024-03-25", periods=265, freq="h", tz="Europe/Berlin").astype(str)
    aware, naive = (read_dataset(make_csv(265, time=texts), time="none") for texts in (times, times.str[:-6]))
    assert_allclose(aware.values, naive.values, atol=1e-9)


def test_text_tokens_ignore_case_and_separate_punctuation():
    first, second = parse_new_rows(infer_column("text", SENTENCES).column, ["Late, PARCEL", "parcel late"])
    assert np.count_nonzero(first) == 3
    assert first[[2, 0]].tolist() == second[:2].tolist()


def test_long_text_keeps_its_start_and_end():
    column = infer_column("text", SENTENCES).column
    half = len(column.components) // 2
    words = [f"w{index}" for index in range(100)]
    long, short = parse_new_rows(column, [" ".join(words), " ".join(words[:half] + words[-half:])])
    assert_array_equal(long, short)


def test_text_declines_capitalized_names():
    assert infer_column("text", [f"Mary Ann Smith{index}" for index in range(30)]) is None


def test_text_declines_address_column_unless_requested():
    assert infer_column("text", SENTENCES, "address") is None
    assert infer_column("text", SENTENCES, "address", is_requested=True).column.type_name == "text"
