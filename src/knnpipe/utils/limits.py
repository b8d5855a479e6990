"""Limits on the size of inputs and experiments, as documented in docs/workflow.md."""

from knnpipe.errors import DataError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 50_000
MAX_ELEMENTS = 2_000_000_000
MAX_CLASSES = 5_000
MAX_HORIZON = 400
MAX_EXPERIMENTS = 500
MAX_K = 10_000
MAX_KRIGING_K = 256  # For the learned model, whose time is cubic in K.
MAX_JOBS = 20_000
MAX_NEIGHBORS = 2_000_000_000  # Rows times the largest K.
MAX_PROBABILITIES = 1_000_000_000  # Rows times classes.
MAX_LINE_BYTES = 2**24
MAX_COMPRESSION_RATIO = 400  # Decompressed size over file size.
UNCHECKED_DECOMPRESSED_BYTES = 2**28  # Up to this size, any ratio is accepted.
MAX_CELLS_PER_BYTE = 200  # Dense size over file size, for sparse formats.
MIN_CHECKED_CELLS = 20_000_000  # Up to this dense size, any ratio is accepted.
MIN_CHECKED_DECODED_BYTES = 2**30  # Parquet and Arrow columns may always decode to this size.
MAX_SETTING_VALUES = 1_000_000
MAX_ABS_VALUE = 1e100


def check_size(source: str, row_count: int, column_count: int, byte_count: int = MAX_ELEMENTS) -> None:
    """Raise `DataError` if a table has too many rows, columns or cells.

    ``source`` names the table in the message. For a sparse format, ``byte_count`` is the file size, which limits
    the number of cells in the dense table.
    """
    max_cells = min(max(MAX_CELLS_PER_BYTE * byte_count, MIN_CHECKED_CELLS), MAX_ELEMENTS)
    for count, limit, unit in (
        (column_count, MAX_COLUMNS, "columns"),
        (row_count, MAX_ROWS, "rows"),
        (row_count * column_count, max_cells, "cells"),
    ):
        if count > limit:
            raise DataError(f"{source} has at least {count:,} {unit}, and the limit is {limit:,}. Use a subset of it.")
