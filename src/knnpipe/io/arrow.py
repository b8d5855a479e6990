"""Reader for Parquet, Feather and Arrow streams: one file, or a directory with Hive partitioning."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq

from knnpipe.errors import DataError
from knnpipe.io.compression import format_file_name, is_compressed, read_decompressed
from knnpipe.io.frames import DATE_INDEX, ArrowColumn, build_table
from knnpipe.io.table import ReadRequest, Table
from knnpipe.notices import Notice
from knnpipe.utils import limits

type ArrowDataset = ds.Dataset | ds.Fragment
type PandasMetadata = dict[str, Any]  # One entry of ``schema.pandas_metadata["columns"]``.

STREAM_SIGNATURE = b"\xff\xff\xff\xff"
# In these formats, only the transaction log identifies the Parquet files that are current.
_TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_BATCH_ELEMENTS = 2**22
_MIN_BATCH_ROWS = 2**14


def read_arrow(file_format: str, path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield batches of a "parquet" or "feather" dataset, restoring pandas categoricals, periods and indexes."""
    source = format_file_name(path)
    dataset, schema = _open_directory(file_format, path) if path.is_dir() else _open_file(file_format, path)
    frame_metadata = schema.pandas_metadata or {}
    metadata = {column["field_name"]: column for column in frame_metadata.get("columns", [])}
    names, notices = _select_fields(schema, metadata)
    if not names:
        raise DataError(f"{source} contains no {file_format} table.")
    limits.check_size(source, 0 if request.is_prediction else dataset.count_rows(), len(names))
    _check_decoded_size(dataset, file_format, path)
    # Parquet stores the levels of a categorical only if they are strings.
    levels = {
        name: dataset.to_table(columns=[name])[name].unique().drop_null().sort()
        for name in names
        if metadata.get(name, {}).get("pandas_type") == "categorical"
        and not pa.types.is_dictionary(schema.field(name).type)
    }
    # A RangeIndex is stored only as metadata. In a directory, the metadata describes only the first file.
    indexes = [] if path.is_dir() else frame_metadata.get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"] not in (None, *names)]

    def convert_batch(batch: pa.RecordBatch | pa.Table, first_row: int) -> Table:
        columns = [_restore_pandas_type(batch[name], metadata.get(name), levels.get(name)) for name in names]
        rows = first_row + np.arange(len(batch))
        columns += [pa.array(index["start"] + index["step"] * rows) for index in ranges]
        column_names = [*names.values(), *(index["name"] for index in ranges)]
        return replace(build_table(source, column_names, columns, first_row), notices=notices)

    row_count = 0
    batch_size = max(_BATCH_ELEMENTS // len(names), _MIN_BATCH_ROWS)
    for batch in dataset.to_batches(columns=list(names), batch_size=batch_size):
        if len(batch):
            yield convert_batch(batch, row_count)
            row_count += len(batch)
    if not row_count:
        yield convert_batch(schema.empty_table(), 0)


def _open_file(file_format: str, path: Path) -> tuple[ArrowDataset, pa.Schema]:
    file = pa.BufferReader(read_decompressed(path)) if is_compressed(path) else pa.memory_map(os.fsencode(path))
    if file.read_at(len(STREAM_SIGNATURE), 0) == STREAM_SIGNATURE:
        stream = pa.ipc.open_stream(file)
        return ds.dataset(list(stream), stream.schema), stream.schema
    fragment = (ds.ParquetFileFormat() if file_format == "parquet" else ds.IpcFileFormat()).make_fragment(file)
    return fragment, fragment.physical_schema


def _open_directory(file_format: str, path: Path) -> tuple[ArrowDataset, pa.Schema]:
    """Open a dataset with the union of its files' columns. Partition keys are strings, to preserve ``zip=00501``."""
    # ``path`` may be the table's root, a directory above it, or one of its partitions.
    root = next(parent for parent in (path.resolve() / "_").parents if not re.search("=|^data$", parent.name))
    for pattern, name in _TRANSACTION_LOGS.items():
        if any(root.glob(pattern)) or any(path.rglob(pattern)):
            source = format_file_name(path)
            raise DataError(f"{source} is in {name} format, which keeps deleted rows. Export it as Parquet.")
    inferred = ds.dataset(path, format=file_format, partitioning="hive")
    schemas = [fragment.physical_schema for fragment in inferred.get_fragments()]
    stored_names = {name for schema in schemas for name in schema.names}
    keys = pa.schema([(name, pa.string()) for name in inferred.schema.names if name not in stored_names])
    schema = pa.unify_schemas([*schemas, keys], promote_options="permissive")
    return ds.dataset(path, schema, format=file_format, partitioning=ds.partitioning(keys, flavor="hive")), schema


def _check_decoded_size(dataset: ArrowDataset, file_format: str, path: Path) -> None:
    """Raise `DataError` if decoding would exceed the size limit. A dictionary stores a string once for all rows."""
    byte_count = sum(Path(file).stat().st_size for file in (dataset.files if path.is_dir() else [path]))
    limit = max(limits.MAX_COMPRESSION_RATIO * byte_count, limits.MIN_CHECKED_DECODED_BYTES)
    batches = _read_dictionary_columns(dataset) if file_format == "parquet" else dataset.to_batches()
    sizes = (_count_decoded_bytes(batch.to_struct_array()) for batch in batches)
    if any(total > limit for total in accumulate(sizes)):
        raise DataError(f"{format_file_name(path)} decodes to over {limit:,} bytes, the limit for a file of its size.")


def _read_dictionary_columns(dataset: ArrowDataset) -> Iterator[pa.RecordBatch]:
    """Yield the dictionary-encoded string columns of Parquet files, without decoding them."""
    for fragment in dataset.get_fragments() if hasattr(dataset, "files") else [dataset]:
        groups = map(fragment.metadata.row_group, range(fragment.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        string_chunks = (chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY")
        names = list({chunk.path_in_schema for chunk in string_chunks if chunk.has_dictionary_page})
        yield from pq.ParquetFile(fragment.open(), read_dictionary=names).iter_batches(columns=names)


def _count_decoded_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_string(), safe=False))
        return int(pc.sum(lengths.take(array.indices), min_count=0).as_py())
    if isinstance(array, pa.StructArray):
        return sum(map(_count_decoded_bytes, array.flatten()))
    return _count_decoded_bytes(array.values) if hasattr(array, "values") else int(array.nbytes)


def _select_fields(schema: pa.Schema, metadata: dict[str, PandasMetadata]) -> tuple[dict[str, str], list[Notice]]:
    """Return the column name of each field to read, and a notice if an unnamed pandas index is skipped."""
    names = {}
    notices = []
    for field in schema:
        has_dates = pa.types.is_temporal(field.type) or _is_period(metadata.get(field.name))
        if not field.name.startswith("__index_level_"):
            names[field.name] = field.name
        elif has_dates and DATE_INDEX not in schema.names:
            names[field.name] = DATE_INDEX
        elif not pa.types.is_integer(field.type):  # An unnamed integer index contains only row numbers.
            notices = [Notice("unnamed_index_skipped")]
    return names, notices


def _is_period(metadata: PandasMetadata | None) -> bool:
    return metadata is not None and metadata["numpy_type"].startswith("period[")


def _restore_pandas_type(column: ArrowColumn, metadata: PandasMetadata | None, levels: pa.Array | None) -> ArrowColumn:
    """Convert a categorical to a dictionary array with ``levels``, and a period to its start time."""
    if metadata is None:
        return column
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if levels is not None:
        is_ordered = metadata["metadata"].get("ordered", False)
        return pa.DictionaryArray.from_arrays(pc.index_in(column, levels), levels, ordered=is_ordered)
    if _is_period(metadata):
        ordinals = getattr(column, "storage", column).fill_null(pd.NaT.value).to_numpy()
        frequency = pd.api.types.pandas_dtype(metadata["numpy_type"]).freq
        return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp(), from_pandas=True)
    return column
