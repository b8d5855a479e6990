"""Atomic file writes, checksums, and pickle-free storage of objects that contain arrays.

There are two storage formats. An intermediate file passes any knnpipe object between jobs, and can be memory-mapped.
An archive is a reproducible ``.npz`` of plain dictionaries, lists and arrays, as used for ``model.npz``.
"""

import hashlib
import json
import mmap
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

lazy import numpy as np
lazy from platformdirs import user_cache_path
lazy from pydantic import ConfigDict, TypeAdapter

HASH_LENGTH = 12
_ARRAY_ALIGNMENT = 64
_END_MARKER = b"\nend of knnpipe intermediate\n"
_MIN_MAPPED_BYTES = 2**16
# A vector is stored as a fill value and its exceptions if it is this long, and this sparse.
_MIN_SPARSE_LENGTH = 2**16
_MAX_SPARSE_DENSITY = 1 / 8


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` if the block exits without an exception."""
    if path.exists() and not path.is_file():  # A device or pipe, such as /dev/stdout, must not be replaced.
        yield path
        return
    if path.is_symlink():
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with suppress(FileNotFoundError):  # Copy the permissions first, so that private content is never exposed.
            temporary_path.touch(path.stat().st_mode & 0o777 | 0o200)
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def expand_path(path: str | Path) -> Path:
    """Expand a leading ``~``. Unlike `Path.expanduser`, this accepts a file name such as ``~draft.csv``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_temporary_file(path: Path) -> bool:
    """Return whether ``path`` is a temporary file of `write_atomically`, as left by a killed process."""
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", path.name, re.S))


@contextmanager
def replace_output(path: Path) -> Iterator[Path]:
    """Write like `write_atomically`, but rename the existing file unless knnpipe wrote it and it is unmodified."""
    checksum_path = user_cache_path("knnpipe") / "outputs" / hash_json(str(path.resolve()))
    with write_atomically(path) as temporary_path:
        yield temporary_path
        has_content = path.is_file() and path.stat().st_size
        if has_content and compute_checksum(path) not in (read_json(checksum_path), compute_checksum(temporary_path)):
            rename_edited(path.resolve())
    if path.is_file():
        with suppress(OSError):  # Without the checksum, the next call only keeps one more copy.
            write_json(checksum_path, compute_checksum(path))


def rename_edited(path: Path) -> None:
    """Rename ``a.csv`` to the first unused of ``a.edited.csv``, ``a.edited2.csv``, ..."""
    candidates = (path.with_stem(f"{path.stem}.edited{number if number > 1 else ''}") for number in count(1))
    path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))


def remove_files(files: Iterable[Path], root: Path) -> None:
    """Remove the files that are below ``root``, and the subdirectories that become empty."""
    for file in files:
        with suppress(OSError):  # Raised for a nonempty directory and, on Windows, for a memory-mapped file.
            if root in file.parents and ".." not in file.relative_to(root).parts:
                file.unlink(missing_ok=True)
                for directory in file.relative_to(root).parents[:-1]:
                    (root / directory).rmdir()


def read_json(path: Path) -> Any:
    """Return the parsed content, or None if the file is missing or corrupt."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def write_bytes(path: str | Path, content: bytes) -> None:
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: str | Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: str | Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def hash_json(content: object) -> str:
    """Return a short hexadecimal hash of a JSON-serializable value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:HASH_LENGTH]


def list_files(path: str | Path) -> list[Path]:
    """Return all files below a directory, sorted, or ``[path]`` for a file."""
    return sorted(filter(Path.is_file, Path(path).rglob("*"))) if Path(path).is_dir() else [Path(path)]


def compute_checksum(path: str | Path) -> str:
    """Return the SHA-256 of a file, or of the relative paths and checksums of a directory's files."""
    if Path(path).is_dir():
        checksums = {file.relative_to(path).as_posix(): compute_checksum(file) for file in list_files(path)}
        return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _get_type_adapter(cls: Any) -> TypeAdapter:
    # pydantic rejects a config for a dataclass, but accepts one for a list of them.
    return TypeAdapter(list[cls], config=ConfigDict(arbitrary_types_allowed=True))


def validate_as[T](content: object, cls: type[T]) -> T:
    """Convert nested dictionaries to an instance of the dataclass ``cls``, validating each field."""
    return _get_type_adapter(cls).validate_python([content])[0]  # type: ignore[arg-type]


def save_intermediate(path: str | Path, value: object) -> None:
    """Save a job's result: the aligned data of its arrays, a line of JSON that describes it, and an end marker.

    An iterator is saved as a list, one item at a time.
    """
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        description = _serialize_value(value, partial(_write_array, file))
        file.write(b"\n" + json.dumps(description).encode() + _END_MARKER)


def load_intermediate(path: str | Path) -> Any:
    """Load what `save_intermediate` saved. Arrays are read-only, and those of a large file are memory-mapped."""
    with Path(path).open("rb") as file:
        is_small = os.fstat(file.fileno()).st_size < _MIN_MAPPED_BYTES
        buffer = file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    end = len(buffer) - len(_END_MARKER)
    return json.loads(buffer[buffer.rfind(b"\n", 0, end) : end], object_hook=partial(_deserialize_entry, buffer=buffer))


def is_complete_intermediate(path: Path) -> bool:
    """Return whether a file of `save_intermediate` has its end marker, which a truncated copy lacks."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_END_MARKER), 0))
        return file.read() == _END_MARKER


def _serialize_value(value: Any, write_array: Callable[[np.ndarray], object]) -> object:
    """Return a JSON description of ``value`` in which each object is tagged with its class."""
    if isinstance(value, np.ndarray):
        return {"array": write_array(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | Iterator):
        return [_serialize_value(item, write_array) for item in value]
    if is_dataclass(value):
        items = [[field.name, getattr(value, field.name)] for field in fields(value)]
    elif isinstance(value, tuple):
        items = list(value)
    else:
        items = [list(pair) for pair in (value if isinstance(value, dict) else vars(value)).items()]
    return {"class": f"{type(value).__module__}:{type(value).__name__}", "items": _serialize_value(items, write_array)}


def _deserialize_entry(entry: dict[str, Any], buffer: bytes | mmap.mmap) -> object:
    """Invert `_serialize_value` for one JSON object. It calls no constructor, and accepts only knnpipe's classes."""
    if "array" in entry:
        return _read_array(buffer, entry["array"])
    if "class" not in entry:
        return entry
    name, items = entry["class"], entry["items"]
    if name in ("builtins:dict", "builtins:tuple"):
        return dict(items) if name == "builtins:dict" else tuple(items)
    cls = resolve_name(name) if name.startswith("knnpipe.") else None
    if not isinstance(cls, type) or not cls.__module__.startswith("knnpipe."):
        raise ValueError(f"{name!r} is not a class of knnpipe.")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    instance = object.__new__(cls)
    vars(instance).update(items)
    return instance


def _write_array(file: IO[bytes], array: np.ndarray) -> object:
    """Write an array, sparsely if it is a long vector of mostly one value, and return its descriptor."""
    if array.ndim == 1 and len(array) >= _MIN_SPARSE_LENGTH and array.dtype.kind in "if":
        bits = array.view(f"u{array.itemsize}")  # Bit patterns distinguish -0.0 from 0.0, and match NaN.
        sample = np.sort(bits[:: len(bits) // 100])
        fill_bits = sample[len(sample) // 2]
        if np.mean(sample != fill_bits) <= _MAX_SPARSE_DENSITY:
            indices = np.flatnonzero(bits != fill_bits)
            exceptions = {"indices": _write_dense(file, indices), "values": _write_dense(file, array[indices])}
            return {"length": len(array), "fill_bits": int(fill_bits), **exceptions}
    return _write_dense(file, array)


def _write_dense(file: IO[bytes], array: np.ndarray) -> tuple[tuple[int, ...], str, int]:
    file.write(bytes(-file.tell() % _ARRAY_ALIGNMENT))
    offset = file.tell()
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return array.shape, array.dtype.str, offset


def _read_array(buffer: bytes | mmap.mmap, descriptor: Any) -> np.ndarray:
    """Invert `_write_array`. As a recursive closure, this would form a reference cycle that keeps the file mapped."""
    if isinstance(descriptor, list):
        shape, dtype, offset = descriptor
        return np.ndarray(shape, dtype, buffer, offset)
    values = _read_array(buffer, descriptor["values"])
    array = np.zeros(descriptor["length"], values.dtype)  # Pages of zeros take no memory until they are written.
    if descriptor["fill_bits"]:
        array.view(f"u{array.itemsize}").fill(descriptor["fill_bits"])
    array[_read_array(buffer, descriptor["indices"])] = values
    array.flags.writeable = False
    return array


def save_archive(path: Path, value: object, version: int) -> None:
    """Save nested dictionaries, lists and arrays as an ``.npz``, with a JSON description in the array ``content``."""
    arrays: dict[str, np.ndarray] = {}

    def register_array(array: np.ndarray) -> dict[str, str]:
        arrays[name := f"array_{len(arrays)}"] = array
        return {"$array": name}

    content = np.frombuffer(json.dumps(value, default=register_array).encode(), np.uint8)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, array in {"format_version": np.array(version), "content": content, **arrays}.items():
            # A bare ZipInfo has a fixed timestamp, so the file is reproducible.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load_archive(path: Path) -> tuple[int, Any]:
    """Return the format version and the value that `save_archive` saved."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        read_array = cache(arrays.__getitem__)
        content = json.loads(
            arrays["content"].tobytes(),
            object_hook=lambda entry: read_array(entry["$array"]) if "$array" in entry else entry,
        )
        return int(arrays["format_version"]), content
