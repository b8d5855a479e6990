"""Input that would expand past a limit is rejected before it is allocated."""

import gzip
import json
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from io_samples import ROWS
from pyarrow import feather
from samples import make_airline_series

from knnpipe import KnnpipeError, load_model
from knnpipe.config.experiment import parse_config
from knnpipe.config.loading import load_raw_config, parse_study
from knnpipe.io.compression import open_seekable
from knnpipe.utils import limits

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture(autouse=True)
def lower_byte_limits(monkeypatch):
    monkeypatch.setattr(limits, "UNCHECKED_DECOMPRESSED_BYTES", 2**20)
    monkeypatch.setattr(limits, "MIN_CHECKED_DECODED_BYTES", 2**20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "t", "lags": 10**9}, "lags cannot be"),
        ({"time": "t", "lags": 1, "horizon": 10**9}, "horizon cannot be"),
        ({"folds": 10**9}, "folds × repeats"),
        ({"outer_folds": 1000, "repeats": 100}, "folds × repeats"),
        ({"k_values": range(1, 10**9)}, "1,000,000 values"),
        ({"max_levels": 10**30}, "max_levels cannot be"),
        ({"figure_dpi": 10**6}, "figure_dpi cannot be"),
    ],
)
def test_oversized_setting_is_rejected(settings, message):
    with pytest.raises(KnnpipeError, match=message):
        parse_config({"data": "a.csv", "target": "y", **settings})


def test_lags_times_columns_is_rejected(read_dataset):
    content = make_airline_series().assign(x=lambda frame: frame.y**2).to_csv(index=False)
    with pytest.raises(KnnpipeError, match="With lags: 50000, the data has at least"):
        read_dataset(content, time="month", lags=50_000)


@pytest.mark.parametrize("text", [ALIASES, "features: &a [*a]"], ids=["nested", "circular"])
def test_yaml_aliases_are_rejected(tmp_path, monkeypatch, text):
    monkeypatch.setattr("knnpipe.config.fields.MAX_SETTING_VALUES", 1000)
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(KnnpipeError, match="1,000 values|not valid YAML"):
        load_raw_config(tmp_path / "config.yaml", [])
    with pytest.raises(KnnpipeError, match="1,000 values"):
        parse_study(yaml.safe_load(text))


@pytest.mark.parametrize(("key_count", "unit"), [(60_000, "columns"), (10_000, "cells")])
def test_json_with_distinct_keys_is_rejected(read_dataset, key_count, unit):
    with pytest.raises(KnnpipeError, match=f"{unit}, and the limit"):
        read_dataset(json.dumps([{"a": {f"k{index}": 1}} for index in range(key_count)]), suffix=".json")


def test_compressed_json_of_empty_records_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="400 times its size"):
        read_dataset(gzip.compress(b"[" + b"{}," * 100_000 + b"{}]"), suffix=".json.gz")


@pytest.mark.parametrize("layout", ["parquet", "list", "directory", "feather"])
def test_dictionary_of_one_long_string_is_rejected(read_dataset, layout):
    column = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["a" * 100_000])
    table = pa.table({"y": pa.ListArray.from_arrays(np.arange(1001), column) if layout == "list" else column})

    def write(path):
        if layout == "feather":
            return feather.write_feather(table, path)
        if layout == "directory":
            path.mkdir()
            path /= "0.parquet"
        return pq.write_table(table, path, store_schema=False)

    with pytest.raises(KnnpipeError, match="decodes to over"):
        read_dataset(write, suffix="")


def test_npz_with_a_huge_unused_array_is_rejected(read_dataset, tmp_path):
    arrays = {"X": np.eye(9), "y": np.arange(9), "unused": np.zeros(2**20)}
    with pytest.raises(KnnpipeError, match="400 times its size"):
        read_dataset(lambda path: np.savez_compressed(path, **arrays), suffix=".npz")
    with pytest.raises(KnnpipeError, match="400 times its size"):
        load_model(tmp_path / "data.npz")


def test_long_line_of_separators_is_rejected_before_it_is_split(read_dataset, monkeypatch):
    monkeypatch.delattr("knnpipe.io.csv.detect_layout")
    with pytest.raises(KnnpipeError, match="columns, and the limit"):
        read_dataset("a," * 200_000 + "y\n")


def test_sparse_arff_is_rejected(read_dataset):
    attributes = "".join(f"@attribute a{index} real\n" for index in range(5000))
    with pytest.raises(KnnpipeError, match="cells, and the limit"):
        read_dataset(f"@relation r\n{attributes}@data\n" + "{}\n" * 20_000, suffix=".arff")


@pytest.mark.parametrize(("index", "unit"), [(2 * 10**9, "columns"), (40_000, "cells")])
def test_large_libsvm_index_is_rejected(read_dataset, index, unit):
    with pytest.raises(KnnpipeError, match=f"{unit}, and the limit"):
        read_dataset(f"1 {index}:1\n" * 1000, suffix=".svm")


@pytest.mark.parametrize("cell", ["XFD1048576", "Z1000"])
def test_workbook_with_a_distant_cell_is_rejected(read_dataset, monkeypatch, cell):
    monkeypatch.setattr(limits, "MIN_CHECKED_CELLS", 1000)
    monkeypatch.setattr(limits, "MAX_CELLS_PER_BYTE", 1)
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active[cell] = "y"
    with pytest.raises(KnnpipeError, match="limit"):
        read_dataset(workbook.save, suffix=".xlsx")


@pytest.mark.parametrize("suffix", [".xlsx", ".zip"])
def test_oversized_zip_member_is_rejected(read_dataset, suffix):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("table.parquet", bytes(2**23))

    with pytest.raises(KnnpipeError, match="400 times its size"):
        read_dataset(write, suffix=suffix)


def test_oversized_hidden_tar_member_is_rejected(read_dataset, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(2**23))

    def write(path):
        with tarfile.open(path, "w:gz") as archive:
            archive.add(tmp_path / "zeros", ".hidden")

    with pytest.raises(KnnpipeError, match="400 times its size"):
        read_dataset(write, suffix=".tgz")


def test_too_many_columns_or_rows_are_rejected(read_dataset, monkeypatch):
    with pytest.raises(KnnpipeError, match="limit is 50,000"):
        read_dataset(",".join(f"x{i}" for i in range(50_001)) + "\n" + "1," * 50_000 + "1\n", "x1")
    monkeypatch.setattr(limits, "MAX_ROWS", 20)
    with pytest.raises(KnnpipeError, match="limit is 20"):
        read_dataset("x,y\n" + ROWS)


def test_rejected_zip_container_is_closed(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2**23))
    with pytest.raises(KnnpipeError, match="400 times its size") as error:
        open_seekable(tmp_path / "data.xlsx")
    assert error.traceback[-2].locals["file"].closed
