"""Result tables: dictionaries of NumPy columns, and CSV output."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from knnpipe.utils.moments import compute_std
from knnpipe.utils.storage import write_atomically

Columns = dict[str, np.ndarray]

_BATCH_ELEMENTS = 2**21
# A spreadsheet evaluates text with this prefix as a formula. Signed numbers and labels of only signs do not match.
_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[+-](?!([+-]*|[\d.,]+([eE][+-]?\d+)?%?)\Z)")


def build_columns(names: Sequence[str], rows: Sequence[tuple]) -> Columns:
    """Transpose ``rows`` into one array per name."""
    return {name: np.array([row[index] for row in rows]) for index, name in enumerate(names)}


def concatenate_tables(tables: Sequence[Mapping[str, ArrayLike]]) -> Columns:
    """Concatenate the rows of tables with the same columns. A scalar is broadcast to its table's length."""
    broadcast = [np.broadcast_arrays(*table.values()) for table in tables]
    return {name: np.concatenate([arrays[index] for arrays in broadcast]) for index, name in enumerate(tables[0])}


def compute_mean_and_sd(values: Iterable[float]) -> tuple[float, float]:
    """Return the mean and sample standard deviation, ignoring NaN. Either is NaN if there are too few values."""
    defined = np.array([value for value in values if not np.isnan(value)])
    mean = float(defined.mean()) if len(defined) else np.nan
    sd = float(compute_std(defined, ddof=1)) if len(defined) > 1 else np.nan
    return mean, sd


def write_csv(path: str | Path, table: pd.DataFrame) -> None:
    """Write `to_csv_bytes` of the table atomically, in batches that bound the memory used."""
    batch_size = _BATCH_ELEMENTS // table.shape[1] + 1
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        for start in range(0, max(len(table), 1), batch_size):
            file.write(to_csv_bytes(table.iloc[start : start + batch_size], header=not start))


def to_csv_bytes(table: pd.DataFrame, header: bool = True) -> bytes:
    """Return the table as UTF-8 CSV. Floats round-trip exactly, and text that resembles a formula is escaped."""
    comma, newline, empty = (pa.scalar(text, pa.large_string()) for text in (",", "\n", ""))
    lines = pc.binary_join_element_wise(*(_format_column(column) for _, column in table.items()), comma)
    lines = pc.binary_join_element_wise(lines, empty, newline)
    joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), empty)
    body: bytes = joined[0].as_buffer().to_pybytes()
    return (",".join(map(escape_csv_field, table.columns)) + "\n").encode() + body if header else body


def _format_column(column: pd.Series) -> pa.Array:
    array = pa.array(column)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if column.dtype.kind == "O":
        encoded = array.cast(pa.string()).dictionary_encode()
        array = pa.array(map(escape_csv_field, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
    elif column.dtype.kind == "f" and (column % 1 == 0).all():  # Append ".0", or the dtype would be read as integer.
        array = pc.replace_substring_regex(array.cast(pa.string()), r"^(-?\d+)$", r"\1.0")
    return array.cast(pa.large_string()).fill_null("")


def escape_csv_field(text: str) -> str:
    if _FORMULA_PREFIX.match(text):
        text = f"'{text}"
    if re.search(r'[",\r\n]', text):
        text = '"' + text.replace('"', '""') + '"'
    return text
