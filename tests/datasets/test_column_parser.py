"""`ColumnParser` on numbers, dates and labels. A column's conventions come from its own values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from raw_tables import make_csv, make_parser

from knnpipe.datasets.numbers import find_sentinels
from knnpipe.datasets.schema import Column
from knnpipe.errors import DataError


def to_days(timestamp):
    return (pd.Timestamp(timestamp) - pd.Timestamp(0)) / pd.Timedelta(days=1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e3", 1000),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1 234", 1234),
        ("1'234.5", 1234.5),
        ("1,23,456", 123456),
        ("$12", 12),
        ("12%", 0.12),
        ("(12)", -12),
        ("−12", -12),
        ("12-", -12),
        ("１２", 12),
        ("3:41:07", 13267),
    ],
)
def test_parse_numbers_reads_formats(text, expected):
    assert make_parser([text]).parse_numbers("a").values.tolist() == [expected]


def test_parse_numbers_distinguishes_missing_from_invalid():
    parsed = make_parser(["1", "NA", None, "..", "oops"]).parse_numbers("a")
    assert_array_equal(parsed.values, [1, np.nan, np.nan, np.nan, np.nan])
    assert parsed.invalid_rows.tolist() == [4]


def test_parse_numbers_masks_configured_markers_and_sentinels():
    parser = make_parser(["1", "-1.0", "unknown", "999"], missing=("-1", "Unknown"))
    parsed = parser.parse_numbers("a", sentinels=[999])
    assert_array_equal(parsed.values, [1, np.nan, np.nan, np.nan])
    assert parsed.n_invalid == 0


def test_parse_numbers_accepts_only_the_given_unit():
    parsed = make_parser(["2 kg", "3", "4 lb"]).parse_numbers("a", unit="kg")
    assert_array_equal(parsed.values, [2, 3, np.nan])
    assert parsed.invalid_rows.tolist() == [2]


def test_parse_numbers_reads_censored_value_only_if_allowed():
    parser = make_parser(["<0.41", "2"])
    assert parser.parse_numbers("a").invalid_rows.tolist() == [0]
    assert parser.parse_numbers("a", allow_censored=True).values.tolist() == [0.41, 2]


@pytest.mark.parametrize(("values", "message"), [(["$12", "€15", "$3"], "currency"), (["12%", "15", "20%"], "no %")])
def test_parse_numbers_rejects_mixed_units(values, message):
    with pytest.raises(DataError, match=f"line 3.*{message}"):
        make_parser(values).parse_numbers("a")


@pytest.mark.parametrize(("training_value", "expected"), [("0,5", 1.234), ("0.5", 1234)])
def test_new_rows_use_training_decimal_separator(training_value, expected):
    training = make_parser([training_value])
    training.parse_numbers("a")
    assert make_parser(["1,234"], training=training).parse_numbers("a").values.tolist() == [expected]


@pytest.mark.parametrize(("sep", "lowest"), [(",", 500), (",", 1000), (";", 500), ("\t", 500)])
def test_decimal_separator_is_inferred_per_column(read_dataset, sep, lowest):
    rents = np.random.default_rng(0).integers(lowest, 3000, 200)
    content = make_csv(sep=sep, floors=["1", "1,2", "2", "2,3"] * 50, y=[f"{rent:,}" for rent in rents])
    assert_array_equal(read_dataset(content).target, rents)


@pytest.mark.parametrize("sep", [",", ";", "\t"])
def test_ambiguous_column_beside_decimal_commas_raises_error(read_dataset, sep):
    content = make_csv(sep=sep, x=[f"{i},5" for i in range(200)], y=[f"2,{i + 500}" for i in range(200)])
    with pytest.raises(DataError, match="column 'y'.*Set decimal"):
        read_dataset(content)
    assert read_dataset(content, decimal=",").target[0] == 2.5


@pytest.mark.parametrize(
    ("values", "message"),
    [(["1", "x", "y"], r"line 3.*'x' is not a number \(1 more"), (["1", "inf"], "line 3.*infinite")],
)
def test_validate_values_locates_first_invalid_value(values, message):
    parser = make_parser(values)
    with pytest.raises(DataError, match=message):
        parser.validate_values("a", parser.parse_numbers("a"), "number")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([49.5, 99, 149, 999], ()),
        ([-500, 0, 100], ()),
        ([-200, *range(0, 3000, 50)], ()),
        ([1, 2, 3, 4, 5, 999], (999,)),
        ([-9999, -999, *range(20)], (-9999, -999)),
        ([-99, -98, *range(20)], (-99, -98)),
    ],
)
def test_find_sentinels_ignores_round_values(values, expected):
    assert find_sentinels(np.tile(values, 10).astype(float)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-25 06:00", "2024-03-25 06:00"),
        ("25/03/2024", "2024-03-25"),
        ("03/25/2024", "2024-03-25"),
        ("01.03.2024", "2024-03-01"),
        ("20240325", "2024-03-25"),
        ("25-Mar-24", "2024-03-25"),
        ("25-Mar-64", "1964-03-25"),
        ("March 25, 2024", "2024-03-25"),
        ("2024-03", "2024-03-01"),
        ("Q2 2024", "2024-04-01"),
        ("2024-W13", "2024-03-25"),
        ("6:00 pm", "1970-01-01 18:00"),
        ("2024-03-25T06:00+02:00", "2024-03-25 04:00"),
        ("2024-03-25 06:00 EST", "2024-03-25 11:00"),
    ],
)
def test_parse_dates_reads_formats_as_utc(text, expected):
    parser = make_parser([text])
    assert parser.has_dates("a")
    assert_allclose(parser.parse_dates("a").values, [to_days(expected)], rtol=0, atol=1e-9)


@pytest.mark.parametrize("values", [["1.5", "2"], ["20241399"], ["red", "blue"], ["18:00", "42:14"]])
def test_has_dates_rejects_numbers_labels_and_durations(values):
    assert not make_parser(values).has_dates("a")


def test_parse_dates_rejects_ambiguous_century():
    with pytest.raises(DataError, match="either century"):
        make_parser(["25-Mar-39", "25-Mar-41"]).parse_dates("a")


def test_date_order_is_inferred_per_column(read_dataset):
    content = make_csv(start=["25/01/1970"] * 200, end=["01/25/1970"] * 200)
    assert read_dataset(content).values[0, 1:].tolist() == [24, 24]
    with pytest.raises(DataError, match="column 'end'.*Set date_order"):
        read_dataset(content.replace("01/25", "01/02"))


def test_new_rows_use_training_date_order():
    training = make_parser(["25/03/2024"])
    training.parse_dates("a")
    assert make_parser(["01/02/2024"], training=training).parse_dates("a").values.tolist() == [to_days("2024-02-01")]
    with pytest.raises(DataError, match="not a date in the order dmy"):
        make_parser(["03/25/2024"], training=training).parse_dates("a")


def test_new_time_in_another_zone_is_converted_to_training_zone():
    training = make_parser(["2024-01-10T12:00+09:00"])
    training.parse_dates("a")
    parsed = make_parser(["2024-01-11T03:00Z", "2024-01-11 12:00"], training=training).parse_dates("a", local=True)
    assert_allclose(parsed.values, to_days("2024-01-11 12:00"), rtol=0, atol=1e-9)


def test_parse_labels_merges_variants_and_sorts_numbers_first():
    labels = make_parser(["Red", " red", "red", "10", "9", "NA"]).parse_labels("a")
    assert labels.levels == ["9", "10", "red"]
    assert labels.codes.tolist() == [2, 2, 2, 1, 0, -1]
    assert labels.merged_variants == [["Red", "red"]]


def test_parse_labels_keeps_case_with_match_case():
    assert make_parser(["Red", "red"], match_case=True).parse_labels("a").levels == ["Red", "red"]


@pytest.mark.parametrize(("values", "declared"), [(["+", "-"], ()), (["Mg", "Na"], ()), (["EU", "NA"], ["EU", "NA"])])
def test_parse_labels_keeps_marker_that_is_a_label(values, declared):
    assert make_parser(values).parse_labels("a", declared).levels == values


def test_match_labels_distinguishes_missing_from_unseen():
    column = Column("a", "categorical", ("blue", "red"))
    assert make_parser(["RED", "blue", "NA", "green"]).match_labels(column).tolist() == [2, 1, 0, -1]


def test_get_raw_labels_keeps_markers_and_variants():
    labels = make_parser(["Red", "red", "NA", None]).get_raw_labels("a")
    assert labels.to_strings(np.arange(4)) == ["Red", "red", "NA", None]
