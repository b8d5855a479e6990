"""Format detection and dispatch. To add a format, add its suffix and reader to `READERS`.

A reader takes a path and a `ReadRequest`, and yields at least one `Table`. Each imports its library lazily.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tarfile import ExFileObject
from zipfile import ZipExtFile

from knnpipe.errors import DataError, KnnpipeError, shorten_text
from knnpipe.io.arrow import STREAM_SIGNATURE, read_arrow
from knnpipe.io.compression import format_file_name, get_format_suffix, open_decompressed
from knnpipe.io.csv import read_csv
from knnpipe.io.excel import read_workbook
from knnpipe.io.frames import read_frame
from knnpipe.io.interchange import is_libsvm, read_arff, read_json, read_libsvm, read_npz
from knnpipe.io.statistical import read_statistical
from knnpipe.io.table import ReadRequest, Table, concatenate_batches
from knnpipe.utils.storage import expand_path

type Reader = Callable[[Path, ReadRequest], Iterable[Table]]

# A file with any other suffix is libsvm if its first line matches that format, and otherwise delimited text.
READERS: dict[str, Reader] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], partial(read_arrow, "parquet")),
    **dict.fromkeys([".feather", ".arrow"], partial(read_arrow, "feather")),
    **dict.fromkeys([".sav", ".zsav"], partial(read_statistical, "sav")),
    **dict.fromkeys([".libsvm", ".svm", ".svmlight"], read_libsvm),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    ".dta": partial(read_statistical, "dta"),
    ".sas7bdat": partial(read_statistical, "sas7bdat"),
    ".xpt": partial(read_statistical, "xport"),
    ".arff": read_arff,
    ".npz": read_npz,
}
# A signature overrides the suffix. For example, many exported .xls files contain HTML.
_SIGNATURES = {
    b"PAR1\x15": ".parquet",
    b"ARROW1\0|" + STREAM_SIGNATURE: ".arrow",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|\?xml|html|head|meta|style|table)[\s>]": ".html",
}
# A description of each format, and a tool that converts it to CSV.
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], ("a database", "sqlite3 -csv -header")),
    **dict.fromkeys([".rdata", ".rda", ".rds"], ("an R file", "write.csv")),
    **dict.fromkeys([".pkl", ".pickle"], ("a pickle", "to_csv")),
    **dict.fromkeys([".h5", ".hdf5"], ("an HDF5 file", "pandas.read_hdf and to_csv")),
    ".mat": ("a MATLAB file", "writetable"),
    ".html": ("an HTML or XML document", "a spreadsheet program"),
}


def read_table(source: object, request: ReadRequest) -> Table:
    """Return all batches of `read_batches` as one table. Raise `DataError` if it has no rows."""
    table = concatenate_batches(list(read_batches(source, request)))
    if not len(table):
        raise DataError(f"{table.source} has no rows of data.")
    return table


def read_batches(source: object, request: ReadRequest) -> Iterator[Table]:
    """Read a file or data frame incrementally, if its format allows.

    Parameters
    ----------
    source : str, Path or data frame
        A file, a directory of Parquet files, or any object that `read_frame` accepts.
    request : ReadRequest
        The user's options and the expected columns.

    Yields
    ------
    Table
        Consecutive batches of rows. There is at least one batch, and any may be empty.
    """
    if not isinstance(source, str | Path):
        yield read_frame(source, "the data frame")
        return
    path = expand_path(source)
    if not (path.is_file() or path.is_dir()):
        raise DataError(f"There is no file {str(source)!r}.")
    try:
        yield from _select_reader(path)(path, request)
    except KnnpipeError, MemoryError:
        raise
    except Exception as error:  # Each library raises its own exception types for a corrupt file.
        raise DataError(f"{format_file_name(path)} cannot be read: {shorten_text(str(error), 200)}") from None


def _select_reader(path: Path) -> Reader:
    if path.is_dir():
        return READERS[".parquet"]
    with open_decompressed(path) as stream:
        head = stream.read(512)
        member_name = stream.name if isinstance(stream, ZipExtFile | ExFileObject) else path
    detected = (suffix for signature, suffix in _SIGNATURES.items() if re.match(signature, head))
    suffix = next(detected, get_format_suffix(Path(member_name)))
    if suffix in _UNSUPPORTED_FORMATS:
        description, tool = _UNSUPPORTED_FORMATS[suffix]
        raise DataError(f"{format_file_name(path)} is {description}, which is unsupported. Export CSV with {tool}.")
    return READERS.get(suffix) or (read_libsvm if is_libsvm(path) else read_csv)
