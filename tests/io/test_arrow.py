"""Parquet, Feather and partitioned directories."""

from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from io_samples import FRAME, MIXED, assert_matches_csv, assert_matches_mixed
from numpy.testing import assert_array_equal
from pyarrow import feather

from knnpipe import KnnpipeError
from knnpipe.io.readers import read_table
from knnpipe.io.table import ReadOptions, ReadRequest


def test_parquet_matches_csv(read_dataset):
    assert_matches_mixed(read_dataset, read_dataset(MIXED.astype({"town": "category"}).to_parquet, suffix=".parquet"))


def test_feather_with_polars_dictionary_types_matches_csv(read_dataset):
    levels = pa.array(list("abc"), pa.string_view())
    labels = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2] * 20, pa.uint32()), levels)
    table = pa.table({"x": FRAME.x, "c": labels, "y": FRAME.y})
    assert_matches_csv(read_dataset, read_dataset(lambda path: feather.write_feather(table, path), suffix=".feather"))


def test_parquet_with_nested_text_columns_is_read(read_dataset):
    nested = {
        "list": pa.array([["a"]] * 60),
        "struct": pa.array([{"a": "b", "c": 1}] * 60),
        "map": pa.array([[("a", 1)]] * 60, pa.map_(pa.string(), pa.int64())),
        "bytes": pa.array([b"\xff"] * 60),
    }
    table = pa.table({**FRAME, **nested})
    dataset = read_dataset(lambda path: pq.write_table(table, path), suffix=".parquet", features="x")
    assert_array_equal(dataset.values[:, 0], FRAME.x)
    assert_array_equal(dataset.target, FRAME.y)


def test_parquet_restores_periods_range_index_and_ordered_categories(read_dataset):
    months = FRAME.set_axis(pd.period_range("2001-01", periods=60, freq="M"))
    dataset = read_dataset(months.to_parquet, suffix=".parquet", time="date")
    assert dataset.times[1] == (date(2001, 2, 1) - date(1970, 1, 1)).days
    years = FRAME.set_axis(pd.RangeIndex(1900, 2020, 2, name="year"))
    assert read_dataset(years.to_parquet, suffix=".parquet", time="year").times.tolist() == years.index.tolist()
    doses = FRAME.assign(c=pd.Categorical([100, 1, 10] * 20, ordered=True))
    column = read_dataset(doses.to_parquet, suffix=".parquet").schema.columns[1]
    assert (column.type_name, column.levels) == ("ordinal", ("1", "10", "100"))


def test_parquet_directory_unifies_columns_and_keeps_leading_zeros(read_dataset):
    def write(directory):
        for code, part in {"00501": FRAME[:30].drop(columns="x"), "02116": FRAME[30:]}.items():
            (directory / f"zip={code}").mkdir(parents=True)
            part.to_parquet(directory / f"zip={code}/0.parquet", index=False)

    dataset = read_dataset(write, suffix="", group="none")
    assert {column.name: column.levels for column in dataset.schema.columns}["zip"] == ("00501", "02116")
    assert dataset.values[30:, dataset.schema.feature_names.index("x")].tolist() == FRAME.x[30:].tolist()


@pytest.mark.parametrize("subdirectory", ["", "..", "year=2024"])
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/1.commit", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_format_with_transaction_log_is_rejected(tmp_path, log, name, subdirectory):
    root = tmp_path / "table"
    (root / "year=2024").mkdir(parents=True)
    FRAME.to_parquet(root / "year=2024/0.parquet")
    (root / log).parent.mkdir()
    (root / log).touch()
    with pytest.raises(KnnpipeError, match=name):
        read_table(root / subdirectory, ReadRequest(ReadOptions(), ["y"]))
