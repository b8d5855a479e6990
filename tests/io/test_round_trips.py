"""Property tests: random tables round-trip through every format, and corruption never loses a row silently."""

import csv
import gzip

import arff
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file

from knnpipe import KnnpipeError

WORDS = ["plain", "two words", "Köln", "a,b", "semi;colon", 'say "hi" now', "pipe|d", "tab 4x"]


@st.composite
def draw_frames(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n = draw(st.integers(25, 60))
    columns = {"y": rng.normal(size=n).round(4)}
    for j in range(draw(st.integers(1, 4))):
        numbers = (rng.normal(size=n) * 10 ** draw(st.integers(-2, 6))).round(draw(st.sampled_from([4, 6])))
        words = rng.choice(rng.permutation(WORDS)[:3], n)
        values = pd.Series(words if draw(st.booleans()) else numbers)
        columns[f"v{j}"] = values.mask((rng.random(n) < draw(st.sampled_from([0, 0.15]))) & (values.index > 0))
    return pd.DataFrame(columns)[draw(st.permutations(list(columns)))]


def assert_matches_frame(dataset, frame):
    assert_allclose(dataset.target, frame.y, rtol=1e-12)
    assert dataset.schema.feature_names == list(frame.drop(columns="y"))
    for column, values in zip(dataset.schema.columns, dataset.values.T, strict=True):
        if column.type_name == "numeric":
            assert_allclose(values, frame[column.name], rtol=1e-12)
        else:
            assert [("", *column.levels)[int(code)] for code in values] == frame[column.name].fillna("").tolist()


@settings(max_examples=60)
@given(
    frame=draw_frames(),
    separators=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    missing_marker=st.sampled_from(["", "NA", "?"]),
    title=st.sampled_from(["", "Our survey"]),
    is_compressed=st.booleans(),
)
def test_dialect_round_trips(
    read_dataset, frame, separators, encoding, ending, quoting, missing_marker, title, is_compressed
):
    text = frame.to_csv(
        sep=separators[0],
        decimal=separators[1],
        lineterminator=ending,
        quoting=quoting,
        na_rep=missing_marker,
        index=False,
    )
    content = (f"{title}{ending}{text}" if title else text).encode(encoding)
    dataset = read_dataset(
        gzip.compress(content) if is_compressed else content,
        suffix=".csv.gz" if is_compressed else ".csv",
        group="none",
    )
    assert_matches_frame(dataset, frame)


def write_arff(frame, path):
    attributes = [(name, "NUMERIC" if values.dtype.kind == "f" else WORDS) for name, values in frame.items()]
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    path.write_text(arff.dumps({"relation": "r", "attributes": attributes, "data": rows}), "utf-8")


WRITERS = {
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
    ".parquet": pd.DataFrame.to_parquet,
    ".feather": pd.DataFrame.to_feather,
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".xpt": pyreadstat.write_xport,
    ".arff": write_arff,
}


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=8)
@given(frame=draw_frames())
def test_format_round_trips(read_dataset, suffix, frame):
    assert_matches_frame(read_dataset(lambda path: WRITERS[suffix](frame, path), suffix=suffix, group="none"), frame)


@settings(max_examples=8)
@given(seed=st.integers(0, 1000))
def test_matrix_formats_round_trip(read_dataset, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(30, 4)), columns=["c1", "c2", "c3", "y"])
    X = frame.drop(columns="y").to_numpy()
    assert_matches_frame(read_dataset(lambda path: np.savez(path, X=X, y=frame.y), suffix=".npz"), frame)
    assert_matches_frame(
        read_dataset(lambda path: dump_svmlight_file(X, frame.y, str(path), zero_based=False), suffix=".svm"), frame
    )


CORRUPT_BYTES = [
    b'"',
    b",",
    b";",
    b"\n",
    b"\r",
    b"\t",
    b" ",
    b"#",
    b"%",
    b"\xff",
    b"\0",
    b"-",
    b":",
    b"1e999",
    b"/",
    b"x",
    b"",
]


@settings(max_examples=150)
@given(edits=st.lists(st.tuples(st.integers(0, 700), st.integers(0, 2), st.sampled_from(CORRUPT_BYTES)), max_size=4))
def test_corruption_raises_or_reports_every_skipped_line(read_dataset, edits):
    content = b"x,day,town,y\n" + b"".join(
        b"%d.5,2020-01-%02d,%s,%d.25\n" % (i * 7 % 11, i + 1, [b"Ely", b"Rye"][i % 2], i * 5 % 13) for i in range(30)
    )
    for offset, length, insert in edits:
        content = content[:offset] + insert + content[offset + length :]
    try:
        dataset = read_dataset(content, time="none")
    except KnnpipeError:
        return
    n_lines = sum(bool(line.strip()) for line in content.splitlines())
    n_counted = sum(
        notice.parameters.get("line_count", notice.code == "footer_skipped") for notice in dataset.source.notices
    )
    assert dataset.source.n_rows + n_counted >= n_lines - 1 - content.count(b'"') // 2
