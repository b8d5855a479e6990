"""Behavior that all readers share: errors for unreadable files, and notices for skipped content."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from io_samples import ARFF_HEADER, CSV, FRAME

from knnpipe import KnnpipeError


@pytest.mark.parametrize("suffix", [".xls", ".html", ".csv"])
def test_html_is_rejected_regardless_of_suffix(read_dataset, suffix):
    with pytest.raises(KnnpipeError, match="is an HTML or XML document"):
        read_dataset(f"<html><body>{FRAME.to_html()}</body></html>", suffix=suffix)


def test_unsupported_format_is_rejected_by_name(read_dataset):
    with pytest.raises(KnnpipeError, match="an R file"):
        read_dataset(b"\x1f\x8b", suffix=".RData")


@pytest.mark.parametrize("suffix", [".xlsx", ".xlsb", ".ods", ".sas7bdat", ".parquet", ".npz", ".csv.gz"])
def test_corrupt_file_error_names_the_file(read_dataset, suffix):
    with pytest.raises(KnnpipeError, match=f"data{suffix}"):
        read_dataset(b"PK\x03\x04 not what it seems", suffix=suffix)


def write_two_sheets(path):
    with pd.ExcelWriter(path) as workbook:
        FRAME.to_excel(workbook, index=False)
        FRAME.to_excel(workbook, sheet_name="extra", index=False)


WITH_IDENTIFIER = FRAME.assign(extra=[f"no{i}" for i in range(60)])


LIBSVM = "".join(f"{row.y} qid:{row.Index // 5} 1:{row.x}\n" for row in FRAME.itertuples())


@pytest.mark.parametrize(
    ("suffix", "content", "expected"),
    [
        (".csv", f"extra\n{CSV}", "extra"),
        (".csv", f"{CSV}Source: extra parts,,\n", "extra"),
        (".csv", f"{CSV}# extra\n", "1 line"),
        (".csv", f"{CSV}1,a,\n", "1 row"),
        (".xlsx", write_two_sheets, "extra"),
        (".npz", lambda path: np.savez(path, X=FRAME[["x"]], y=FRAME.y, extra=[1, 2]), "extra"),
        (".npz", lambda path: np.savez(path, X=FRAME[["x"]], y=FRAME.y, extra=FRAME.x), "extra"),
        (".svm", LIBSVM, "qid"),
        (".parquet", WITH_IDENTIFIER.set_index("extra").rename_axis(None).to_parquet, "index of row labels"),
        (".feather", WITH_IDENTIFIER.to_feather, "extra"),
        (".json", WITH_IDENTIFIER.to_json(orient="records"), "extra"),
        (".dta", lambda path: pyreadstat.write_dta(WITH_IDENTIFIER, path), "extra"),
        (".sav", lambda path: pyreadstat.write_sav(WITH_IDENTIFIER, path), "extra"),
        (".xpt", lambda path: pyreadstat.write_xport(WITH_IDENTIFIER, path), "extra"),
        (
            ".arff",
            ARFF_HEADER.replace("@data", "@attribute extra string\n@data")
            + WITH_IDENTIFIER.to_csv(None, header=False, index=False),
            "extra",
        ),
    ],
)
def test_skipped_content_is_reported_in_a_notice(read_dataset, suffix, content, expected):
    dataset = read_dataset(content, suffix=suffix)
    assert len(dataset.target) == 60
    assert expected in " ".join(map(str, dataset.source.notices))
