"""npz, libsvm, JSON and ARFF files."""

import json

import numpy as np
import pandas as pd
import pytest
from io_samples import ARFF_HEADER, FRAME, assert_matches_csv, read_columns
from numpy.testing import assert_array_equal

from knnpipe import KnnpipeError
from knnpipe.io.readers import read_table
from knnpipe.io.table import ReadOptions, ReadRequest


def test_npz_flattens_features_and_is_never_unpickled(read_dataset):
    X = np.arange(120, dtype=np.float32).reshape(30, 2, 2) / 4
    dataset = read_dataset(lambda path: np.savez(path, X=X, y=np.arange(30) % 3, other=np.arange(30.0)), suffix=".npz")
    assert_array_equal(dataset.values, X.reshape(30, 4))
    with pytest.raises(KnnpipeError, match="cannot be read"):
        read_dataset(lambda path: np.savez(path, X=X, y=np.array([{}] * 30)), suffix=".npz")


def test_libsvm_files_with_different_index_bases_are_rejected(read_dataset, tmp_path):
    (tmp_path / "test.svm").write_text("1 0:1 1:2 2:3\n0 0:2 1:1 2:1\n")
    rows = "".join(f"{i % 2} 1:{x} 2:{i % 3} 3:{i % 5}\n" for i, x in enumerate(FRAME.x))
    with pytest.raises(KnnpipeError, match="from 0"):
        read_dataset(rows, suffix=".svm", test_data=tmp_path / "test.svm")


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_json_matches_csv(read_dataset, suffix):
    assert_matches_csv(
        read_dataset, read_dataset(FRAME.to_json(orient="records", lines=suffix == ".jsonl"), suffix=suffix)
    )


def test_json_without_records_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="list of records"):
        read_dataset(json.dumps([[1, 2], [3, 4]]), suffix=".json")


def test_dense_arff_matches_csv(read_dataset):
    rows = "".join(f"{x}\t{c}, {y}, % comment\n" for x, c, y in FRAME.to_numpy())
    assert_matches_csv(read_dataset, read_dataset(ARFF_HEADER + rows, suffix=".arff"))


def test_sparse_arff_matches_csv(read_dataset):
    rows = "".join(f"{{0 {x}, {'' if c == 'a' else f'1 {c},'} 2 {y}}}\n" for x, c, y in FRAME.to_numpy())
    assert_matches_csv(read_dataset, read_dataset(ARFF_HEADER + rows, suffix=".arff"))


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("d/M/yyyy", "3/2/2024", "2024-02-03"),
        ("M/d/yy h:mm a", "2/3/24 1:05 PM", "2024-02-03 13:05"),
        ("EEE, d MMMM yyyy", "Sat, 3 February 2024", "2024-02-03"),
        ("yyyy-MM-dd'T'HH:mm:ssXXX", "2024-02-03T10:00:00+02:00", "2024-02-03 08:00Z"),
        ("d MMM yyyy 'at' H", "3 Feb 2024 at 7", "2024-02-03 07:00"),
    ],
)
def test_arff_date_follows_its_java_pattern(tmp_path, pattern, text, expected):
    path = tmp_path / "dates.arff"
    path.write_text(f'@relation r\n@attribute t date "{pattern}"\n@data\n"{text}"\n')
    value = read_columns(path)["t"][0]
    assert pd.Timestamp(value) == pd.Timestamp(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("record_count", [1, 3])
def test_indented_json_objects_are_records(tmp_path, record_count, encoding):
    path = tmp_path / "new.json"
    path.write_text("\n".join(json.dumps({"x": index}, indent=2) for index in range(record_count)), encoding)
    table = read_table(path, ReadRequest(ReadOptions(), ["x"], is_prediction=True))
    assert table.get_column("x").to_pylist() == list(range(record_count))


def test_indented_json_of_columns_is_rejected_for_training(read_dataset):
    with pytest.raises(KnnpipeError, match="list of records"):
        read_dataset(FRAME.to_json(indent=2), suffix=".json")


def test_json_lines_error_gives_the_line_in_the_file(read_dataset):
    with pytest.raises(KnnpipeError, match="line 3"):
        read_dataset('{"y": 1}\n{"y": 2}\n{"y": }\n', suffix=".jsonl")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("character", ["\x85", "\u2028"])
def test_arff_value_may_contain_a_unicode_line_separator(tmp_path, character, newline):
    path = tmp_path / "data.arff"
    rows = f"'a{character}b' % c{character}d\ne{character}f\n"
    path.write_text(f"@relation r\n@attribute y string\n@data\n{rows}", newline=newline)
    assert read_columns(path) == {"y": [f"a{character}b", f"e{character}f"]}
