"""Conversion of typed in-memory data (pandas, NumPy and Arrow) to a `Table`, keeping the declared types."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.errors import DataError
from knnpipe.io.table import Categories, Table, make_column_names
from knnpipe.notices import Notice
from knnpipe.utils.labels import strip_label
from knnpipe.utils.limits import check_size

type ArrowColumn = pa.Array | pa.ChunkedArray

DATE_INDEX = "date"  # The column name for an unnamed index of dates.
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read_frame(data: Any, source: str) -> Table:
    """Convert in-memory data to a `Table`.

    Parameters
    ----------
    data : data frame, matrix, Series or dict
        A pandas frame or input to its constructor, an input of `convert_to_pandas`, or a matrix with unnamed columns.
        A Series or a dictionary of scalars is one row.
    source : str
        The name of the data in messages.
    """
    data = convert_to_pandas(data)
    if _is_matrix(data):
        return replace(_convert_pandas(convert_matrix(data, source), source), has_header=False)
    if isinstance(data, np.ndarray):
        data = to_native_byte_order(data)
    elif isinstance(data, pd.Series) or isinstance(data, dict) and all(map(np.isscalar, data.values())):
        data = [dict(data)]
    return _convert_pandas(data if isinstance(data, pd.DataFrame) else pd.DataFrame(data), source)


def convert_to_pandas(data: Any) -> Any:
    """Return a Polars frame or Series, or any other Arrow stream, as its pandas equivalent, and other data as it is."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    if hasattr(data, "collect_schema") and not hasattr(data, "__arrow_c_stream__"):
        raise DataError("The data frame is lazy. Call its collect() method, and pass the result.")
    if not hasattr(data, "__arrow_c_stream__"):
        return data
    stream = pa.chunked_array(data)
    if not pa.types.is_struct(stream.type):
        return _convert_arrow_column(stream).rename(getattr(data, "name", None) or None)
    frame = pd.DataFrame(dict(enumerate(map(_convert_arrow_column, stream.flatten()))), copy=False)
    return frame.set_axis([field.name for field in stream.type], axis=1)


def convert_matrix(matrix: Any, source: str) -> pd.DataFrame:
    """Return an array, a sparse matrix or a list of rows as a frame with the columns c1, c2, ... 1-D is one column."""
    if hasattr(matrix, "toarray"):
        check_size(source, *matrix.shape)
        matrix = matrix.toarray()
    try:
        frame = pd.DataFrame(to_native_byte_order(matrix) if isinstance(matrix, np.ndarray) else matrix)
    except (TypeError, ValueError) as error:
        raise DataError(f"{source} must be a data frame, or an array or list of 1 or 2 dimensions: {error}") from None
    frame = frame.infer_objects()
    return frame.rename(columns=lambda label: f"c{label + 1}" if isinstance(label, int) else label)


def _is_matrix(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and type(data[0]) in (list, tuple, np.ndarray)
    return not isinstance(data, pd.DataFrame) and getattr(data, "ndim", None) == 2


def _convert_arrow_column(column: pa.ChunkedArray) -> pd.Series:
    """Convert a column without loss. Unordered categories are those that occur, sorted as pandas infers them."""
    if pa.types.is_dictionary(column.type):
        values = column.cast(pa.dictionary(pa.int64(), column.type.value_type, column.type.ordered)).to_pandas()
        return values if column.type.ordered else values.cat.set_categories(sorted(values.dropna().unique()))
    if pa.types.is_integer(column.type) and column.null_count:  # A float would round a large identifier.
        return column.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pd.Series(pd.arrays.ArrowExtensionArray(column))
    return column.to_pandas(date_as_object=False)


def build_table(source: str, names: Sequence[object], arrays: Sequence[ArrowColumn], first_row: int = 0) -> Table:
    """Return a `Table` of Arrow arrays of any type.

    Numbers and durations become numeric columns, and a vector becomes the columns ``name[0]``, ``name[1]``, ...
    Every other type is converted to strings, to be parsed like delimited text.
    """
    columns: list[tuple[str, pa.ChunkedArray]] = []
    declared = {}
    string_columns = []
    for name, array in zip(make_column_names(names), arrays, strict=True):
        column = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
        if getattr(column.type, "value_type", column.type) in _STRING_TYPES:
            string_columns.append(name)
        if pa.types.is_dictionary(column.type):
            declared[name], decoded = _decode_dictionary(column)
            columns.append((name, decoded))
        elif (components := _split_vectors(column, source)) is not None:
            columns += [(f"{name}[{index}]", pa.chunked_array([values])) for index, values in enumerate(components)]
        else:
            columns.append((name, _convert_scalars(column)))
    return Table(
        source,
        names=[name for name, _ in columns],
        columns=[column for _, column in columns],
        line_numbers=first_row + np.arange(len(arrays[0]) if arrays else 0),
        line_label="row",
        declared_categories=declared,
        string_columns=string_columns,
    )


def format_value(value: object) -> str:
    """Return a typed value as text that parses unambiguously. A duration is written in seconds."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, float | Decimal):
        return str(value)
    # 8.735 is written as 8.7350, so that its point cannot be read as a thousands separator.
    return str(int(value)) if float(value).is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", str(value))


def to_native_byte_order(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_numeric_type(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype))


def _convert_scalars(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_duration(column.type):
        return pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])
    if pa.types.is_decimal(column.type):  # Arrow's direct cast to float is not correctly rounded.
        return column.cast(pa.string()).cast(pa.float64())
    return column if _is_numeric_type(column.type) else _to_strings(column)


def _to_strings(column: ArrowColumn) -> ArrowColumn:
    dtype = column.type
    is_binary = pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype)
    if is_binary or pa.types.is_nested(dtype) or isinstance(dtype, pa.BaseExtensionType):
        texts = [None if value is None else format_value(value) for value in column.to_pylist()]
        return pa.chunked_array([texts], pa.string())
    return column.cast(pa.string())


def _decode_dictionary(column: pa.ChunkedArray) -> tuple[Categories, pa.ChunkedArray]:
    levels = [level for chunk in column.chunks for level in _to_strings(chunk.dictionary).to_pylist()]
    decoded = [_to_strings(chunk.dictionary).take(chunk.indices) for chunk in column.chunks]
    chunks = [chunk for array in decoded for chunk in getattr(array, "chunks", [array])]
    categories = Categories(tuple(map(strip_label, dict.fromkeys(levels))), column.type.ordered)
    return categories, pa.chunked_array(chunks, pa.string())


def _split_vectors(column: pa.ChunkedArray, source: str) -> np.ndarray | None:
    """Return an array of shape (n_components, n_rows) if all non-null values are numeric lists of one length."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = pa.chunked_array([column.combine_chunks().storage])
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or not _is_numeric_type(column.type.value_type):
        return None
    lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
    if len(lengths) != 1 or not lengths[0]:
        return None
    check_size(source, len(column), lengths[0])
    components = np.full((lengths[0], len(column)), np.nan)
    values = pc.list_flatten(column).cast(pa.float64(), safe=False).to_numpy()
    components[:, column.is_valid().to_numpy()] = values.reshape(-1, lengths[0]).T
    return components


def _convert_pandas(frame: pd.DataFrame, source: str) -> Table:
    """Convert a pandas frame. An index becomes a column if it is named or contains dates."""
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and frame.index.name is None:
        frame = frame.rename_axis(DATE_INDEX)
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    check_size(source, *frame.shape)
    columns = [series for _, series in frame.items()]
    table = build_table(source, list(frame.columns), list(map(_convert_series, columns)))
    # Numeric categories and mixed types were also converted to strings, but were not declared as such.
    originals = dict(zip(make_column_names(frame.columns), columns, strict=True))
    string_columns = [name for name in table.string_columns if _contains_strings(originals[name])]
    has_row_labels = frame.index.name is None and pd.api.types.is_string_dtype(frame.index) and len(frame) > 1
    notices = [Notice("unnamed_index_skipped")] if has_row_labels else []
    return replace(table, string_columns=string_columns, notices=notices)


def _contains_strings(series: pd.Series) -> bool:
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    return bool(pd.api.types.infer_dtype(series.cat.categories if is_categorical else series) == "string")


def _convert_series(series: pd.Series) -> ArrowColumn:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        levels = pa.array(map(format_value, series.cat.categories), pa.string())
        return pa.DictionaryArray.from_arrays(codes, levels, codes < 0, bool(series.cat.ordered))
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
        series = pd.Series(to_native_byte_order(series.to_numpy()))
    if not isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype):
        with suppress(pa.ArrowException, OverflowError, TypeError):  # Raised for mixed types.
            return pa.array(series, from_pandas=True)
    return pa.array(series.astype(object).map(format_value, na_action="ignore"), pa.string(), from_pandas=True)
