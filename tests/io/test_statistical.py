"""Stata, SPSS and SAS files."""

import gzip
from datetime import date
from pathlib import Path

import numpy as np
import pyreadstat
import pytest
from io_samples import FRAME, read_columns
from numpy.testing import assert_array_equal

SAS7BDAT = Path(__file__).parent / "fixtures/sample.sas7bdat.gz"  # See make_sas7bdat.c for its content.


@pytest.fixture
def sas_columns(tmp_path):
    path = tmp_path / "sample.sas7bdat"
    path.write_bytes(gzip.decompress(SAS7BDAT.read_bytes()))
    return read_columns(path)


def test_sas7bdat_reads_system_and_special_missing_values_as_null(sas_columns):
    assert sas_columns["x"] == [1.5, None, -2.25, None]


def test_sas7bdat_decodes_strings(sas_columns):
    assert sas_columns["town"] == ["Köln", "Ely", "", "Le Mans"]


def test_sas7bdat_keeps_durations_in_seconds(sas_columns):
    assert sas_columns["duration"] == [90, 44 * 3600, 0, None]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("day", ["2020-01-01", "2020-01-02", None, "1959-12-31"]),
        ("timestamp", ["2020-01-01 01:00:00", None, "2020-01-02 00:00:00", "2020-01-03 00:01:30"]),
    ],
)
def test_sas7bdat_converts_dates(sas_columns, name, expected):
    assert_array_equal(np.array(sas_columns[name], "datetime64[ms]"), np.array(expected, "datetime64[ms]"))


@pytest.mark.parametrize(
    ("write", "suffix", "display_format", "count", "day"),
    [
        (pyreadstat.write_dta, ".dta", "%tdDD/NN/CCYY", 21915, date(2020, 1, 1)),
        (pyreadstat.write_dta, ".dta", "%tm", 722, date(2020, 3, 1)),
        (pyreadstat.write_dta, ".dta", "%tw", 3121, date(2020, 1, 8)),
        (pyreadstat.write_xport, ".xpt", "MONYY7", 21915, date(2020, 1, 1)),
        (pyreadstat.write_sav, ".sav", "MOYR8", 13797216000, date(2020, 1, 1)),
    ],
)
def test_dates_follow_their_declared_format(read_dataset, write, suffix, display_format, count, day):
    frame = FRAME.assign(x=count + np.arange(60.0))
    frame.loc[9, "x"] = np.nan
    dataset = read_dataset(
        lambda path: write(frame, path, variable_format={"x": display_format}), suffix=suffix, group="none"
    )
    assert dataset.schema.columns[0].type_name == "date"
    assert dataset.values[0, 0] == (day - date(1970, 1, 1)).days


def test_spss_keeps_long_durations_and_codes_with_a_shared_label(read_dataset):
    frame = FRAME.assign(x=44 * 3600 + np.arange(60.0) ** 2, c=[1, 2, 3] * 20)
    declared = {
        "variable_format": {"x": "TIME10"},
        "variable_value_labels": {"c": {1: "low", 2: "other", 3: "other"}},
    }
    dataset = read_dataset(lambda path: pyreadstat.write_sav(frame, path, **declared), suffix=".sav")
    assert dataset.values[0, 0] == 44 * 3600
    assert len(dataset.schema.columns[1].levels) == 3


@pytest.mark.parametrize(("training_codes", "test_codes"), [([1, 2, 1], [1, 2, 9]), ([1, 2, 9], [1, 2, 1])])
def test_value_labels_are_read_as_in_training(read_dataset, tmp_path, training_codes, test_codes):
    def write(codes):
        frame = FRAME.assign(c=codes[:2] * 29 + codes[1:])
        return lambda path: pyreadstat.write_sav(frame, path, variable_value_labels={"c": {1: "low", 2: "top"}})

    write(test_codes)(tmp_path / "test.sav")
    dataset = read_dataset(write(training_codes), suffix=".sav", test_data=tmp_path / "test.sav")
    assert dataset.values[:58, 1].tolist() == dataset.values[60:118, 1].tolist()


def test_encoding_accepts_python_codec_names(read_dataset):
    def write(path):
        pyreadstat.write_xport(FRAME.assign(c=["QQ", "b"] * 30), path)
        path.write_bytes(path.read_bytes().replace(b"QQ", "가".encode("euc-kr")))

    assert read_dataset(write, suffix=".xpt", encoding="euc-kr").schema.columns[1].levels == ("b", "가")
