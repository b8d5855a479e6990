"""Transparent decompression of compressed files and single-file archives, with a limit on the compression ratio."""

import io
import lzma
import os
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

lazy import pyarrow as pa

from knnpipe.errors import DataError, format_names
from knnpipe.utils import limits

_ARROW_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_COMPRESSED_SUFFIXES = {*_ARROW_CODECS, ".xz", ".zip", ".tar", ".tgz"}
_BYTES_PER_PYTHON_OBJECT = 64


def format_file_name(path: Path) -> str:
    """Return the file name as valid Unicode, with undecodable bytes replaced."""
    return os.fsencode(path.name).decode(errors="replace")


def get_format_suffix(path: Path) -> str:
    """Return the last suffix that is not a compression suffix, in lowercase: ``.json`` for ``a.json.gz``."""
    suffixes = [suffix.lower() for suffix in reversed(path.suffixes)]
    return next((suffix for suffix in suffixes if suffix not in _COMPRESSED_SUFFIXES), "")


def is_compressed(path: Path) -> bool:
    """Return whether the file is compressed as a whole. A ``.parquet.gzip`` usually has only compressed pages."""
    with path.open("rb") as file:
        return path.suffix.lower() in _COMPRESSED_SUFFIXES and file.read(4) != b"PAR1"


def check_decompressed_size(path: Path, byte_count: int) -> None:
    """Raise `DataError` if ``byte_count`` decompressed bytes exceed the limit for the file at ``path``."""
    if byte_count > max(limits.MAX_COMPRESSION_RATIO * path.stat().st_size, limits.UNCHECKED_DECOMPRESSED_BYTES):
        raise DataError(
            f"{format_file_name(path)} decompresses to over {limits.MAX_COMPRESSION_RATIO} times its size, which is"
            " the limit. Save it uncompressed."
        )


def read_decompressed(path: Path, delimiters: bytes = b"") -> bytes:
    """Return the decompressed content. Each of ``delimiters`` in it counts as a Python object toward the limit."""
    content = io.BytesIO()
    byte_count = 0
    with open_decompressed(path) as stream:
        while block := stream.read(2**20):
            byte_count += content.write(block) + _BYTES_PER_PYTHON_OBJECT * sum(map(block.count, delimiters))
            check_decompressed_size(path, byte_count)
    return content.getvalue()


def open_seekable(path: Path) -> IO[bytes]:
    """Open a binary format for random access. For a zip container, such as ``.xlsx``, check its members' size."""
    file = io.BytesIO(read_decompressed(path)) if is_compressed(path) else path.open("rb")
    with ExitStack() as cleanup:
        cleanup.enter_context(file)
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            check_decompressed_size(path, sum(member.file_size for member in archive.infolist()))
        cleanup.pop_all()  # The file is accepted, so the caller closes it.
    file.seek(0)
    return file


@contextmanager
def open_decompressed(path: Path) -> Iterator[Any]:
    """Open a binary stream of the decompressed content. The caller must limit how many bytes it reads."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as zip_file, zip_file.open(_select_member(path, zip_file.namelist())) as stream:
            yield stream
    elif suffix in (".tgz", ".tar") or path.stem.lower().endswith(".tar"):
        with tarfile.open(path) as archive:
            for member in archive:  # Advancing to the next member decompresses this one.
                check_decompressed_size(path, member.offset_data + member.size)
            yield archive.extractfile(_select_member(path, [member.name for member in archive if member.isfile()]))
    elif suffix in _ARROW_CODECS and is_compressed(path):
        with io.BufferedReader(pa.input_stream(path.open("rb"), _ARROW_CODECS[suffix])) as stream:
            yield stream
    else:
        with (lzma.open if suffix == ".xz" else open)(path, "rb") as stream:
            yield stream


def _select_member(path: Path, names: list[str]) -> str:
    """Return an archive's only file, ignoring directories and hidden files such as macOS metadata."""
    files = [name for name in names if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")]
    if len(files) != 1:
        contents = format_names(files) or "none"
        raise DataError(f"{format_file_name(path)} must contain one file, but has {contents}. Extract the table.")
    return files[0]
