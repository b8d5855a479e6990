"""Delimited text: dialects, encodings and malformed files."""

import csv
import re

import pandas as pd
import pytest
from io_samples import MIXED, ROWS, assert_matches_mixed, to_csv
from numpy.testing import assert_array_equal

from knnpipe import KnnpipeError


def make_date_writer(date_format):
    return lambda frame: to_csv(frame, date_format=date_format)


def make_price_writer(write, **options):
    return lambda frame: to_csv(frame.assign(price=frame.price.map(write)), **options)


def to_aligned_text(frame):
    return "\n".join(
        "   ".join(f'"{c}"' if " " in c else c or "NA" for c in row) for row in csv.reader(to_csv(frame).splitlines())
    )


DIALECTS = {
    "semicolons and decimal commas": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: to_csv(frame, decimal=","),
    "tabs and CRLF": lambda frame: to_csv(frame, sep="\t", lineterminator="\r\n"),
    "old Mac lines": lambda frame: to_csv(frame, lineterminator="\r"),
    "pipes": lambda frame: to_csv(frame, sep="|"),
    "aligned columns": to_aligned_text,
    "spaces after commas": lambda frame: to_csv(frame, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "UTF-8 with a BOM": lambda frame: to_csv(frame).encode("utf_8_sig"),
    "UTF-16": lambda frame: to_csv(frame, sep="\t").encode("utf_16"),
    "UTF-16, big-endian": lambda frame: ("\ufeff" + to_csv(frame)).encode("utf_16_be"),
    "cp1252": lambda frame: to_csv(frame).encode("cp1252"),
    "title": lambda frame: "Sales, by town\nExported 2024\n\n" + to_csv(frame),
    "padded title and blank rows": lambda frame: (
        "Sales,,,,,\n,,,,,\n" + to_csv(frame).replace("\n", "\n,,,,,\n  \n\n", 5)
    ),
    "separator line": lambda frame: "sep=;\n" + to_csv(frame, sep=";"),
    "comments": lambda frame: "# made by hand\n" + to_csv(frame) + "# the end\n",
    "note below": lambda frame: to_csv(frame) + "\nSource: our survey\n",
    "total below": lambda frame: to_csv(frame) + "Total,99,,,3,\n",
    "repeated header": lambda frame: to_csv(frame[:30]) + to_csv(frame[30:]),
    "trailing separators": lambda frame: to_csv(frame).replace("\n", ",\n"),
    "some trailing separators": lambda frame: to_csv(frame).replace("Mild\n", "Mild,,\n"),
    "pandas index": lambda frame: frame.to_csv(),
    "R row names": lambda frame: frame.to_csv(index_label=False),
    "case and spaces": lambda frame: to_csv(frame.rename(columns=lambda name: f" {name.upper()} ")).replace(
        "Mild", " mild ", 3
    ),
    "yes and no": lambda frame: to_csv(frame).replace("True", "Yes").replace("False", "n", 4).replace("False", "NO"),
    **{
        f"missing as {marker}": lambda frame, marker=marker: to_csv(frame, na_rep=marker)
        for marker in ("NA", "?", "#N/A", "null", "-", "None")
    },
    "thousands": make_price_writer("{:,.2f}".format),
    "money": make_price_writer(lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"),
    "German thousands": make_price_writer(
        lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")), sep=";", decimal=","
    ),
    "French thousands": make_price_writer(
        lambda x: f"{x:,.2f} €".translate(str.maketrans(",.-", "\u202f,−")), sep=";", decimal=","
    ),
    "units": make_price_writer("{} kg".format),
    **{
        date_format: make_date_writer(date_format)
        for date_format in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%Y-%m-%dT%H:%M:%SZ",
        )
    },
}


def test_clean_file_is_read_exactly(read_dataset):
    dataset = read_dataset(to_csv(MIXED))
    values = pd.DataFrame(dataset.values, columns=dataset.schema.feature_names)
    assert_array_equal(values[["price", "size"]], MIXED[["price", "size"]])
    assert values["day (days)"].tolist() == list(range(18628, 18628 + 540, 9))
    assert dataset.schema.columns[2].levels == ("Köln", "Le Mans", "Århus")
    assert {"day (season sin)", "day (season cos)"} < set(values)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_matches_clean_file(read_dataset, dialect):
    assert_matches_mixed(read_dataset, read_dataset(DIALECTS[dialect](MIXED)))


def test_multiple_batches_match_clean_file(read_dataset, monkeypatch):
    monkeypatch.setattr("knnpipe.io.csv._PARSE_BLOCK_BYTES", 512)
    assert_matches_mixed(read_dataset, read_dataset(DIALECTS["note below"](MIXED)))


def test_cp1252_is_detected_after_the_first_block(read_dataset):
    content = "x,y\n" + "1.5,a\n2.5,b\n" * 120_000 + "3,é\n"
    assert read_dataset(content.encode("cp1252")).schema.classes == ("a", "b", "é")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("x,y\n\n1,a\ntwelve,b\n" + ROWS, "line 4, column 'x': 'twelve' is not a number"),
        ("x,y\n  \n1,a\n-inf,b\n" + ROWS, "line 4, column 'x': '-inf' is infinite"),
        ("y,y,x\n1,2,a\n", "columns 1 and 2 are both named 'y'"),
        ("x,y\n1,a\n2,b,c\n" + ROWS, "line 3: expected 2 fields, got 3"),
        ("x,y\n" + ROWS + "7\n", "line 32: expected 2 fields, got 1"),
        ('x,y\n1,"a\n' + ROWS, "line 2, column 'y': an unclosed quote"),
        (
            "x;y\n1.250;a\n3.500;b\n",
            "'1.250' could have a decimal or a thousands separator. Set decimal",
        ),
        ("x,y\n01/02/2024,a\n03/04/2024,b\n", "Set date_order"),
        (
            "x,y\n" + "2024-01-13,a\n" * 9 + "2024-02-30,b\n",
            "line 11, column 'x': '2024-02-30' is not a date",
        ),
        ("x,y\n1,a\n2,a\n", "same value in every row"),
        ("x,y\n" + "".join(f"1,{i * 1.5}\n" for i in range(30)) + "2,unknown\n", "'unknown' is not a number"),
        (bytes(range(256)) * 9, "data.csv"),
    ],
)
def test_invalid_file_error_names_the_location(read_dataset, content, message):
    with pytest.raises(KnnpipeError, match=re.escape(message)):
        read_dataset(content)
