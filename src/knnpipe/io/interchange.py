"""Readers for dataset interchange formats: NumPy's npz, libsvm, JSON records and Weka's ARFF."""

import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from sklearn.datasets import load_svmlight_file

from knnpipe.errors import DataError, format_names
from knnpipe.io.compression import format_file_name, open_decompressed, open_seekable, read_decompressed
from knnpipe.io.csv import detect_encoding
from knnpipe.io.frames import build_table, read_frame, to_native_byte_order
from knnpipe.io.table import ReadRequest, Table, is_default_name
from knnpipe.notices import Notice
from knnpipe.utils.limits import check_size

_TRANSPOSE_BLOCK_ROWS = 256  # Small enough to stay in the CPU cache.
_LIBSVM_LINE = re.compile(rb"[-+]?[\d.]+([ \t]+\d+:[-+]?[\d.]+(e[-+]?\d+)?){3,}\s*", re.I)
_JSON_VALUE_START = re.compile(r"[^\s\ufeff]")
# As in Weka, commas and ASCII whitespace both separate tokens, and % starts a comment.
_ARFF_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%.*|[{}]|[^\s,{}%]+""", re.ASCII)
_ARFF_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
# The strptime directive for each field of Java's SimpleDateFormat. An unlisted run, such as "dd", maps as its letter.
_JAVA_DATE_FIELDS = {"yy": "%y", "MMM": "%b", "MMMM": "%B", "EEEE": "%A"} | {
    letter: f"%{directive}" for letter, directive in zip("yMdDEHhamsSZXz", "YmdjaHIpMSfzzZ", strict=True)
}


def read_npz(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield ``X`` as the columns c1, c2, ..., and each other array with one value per row as a named column."""
    source = format_file_name(path)
    with open_seekable(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        if "X" not in arrays:
            raise DataError(f"{source} has no array named X. It contains {format_names(arrays)}.")
        shape = _read_array_shape(arrays, "X")
        check_size(source, shape[0], math.prod(shape[1:]))
        matrix = arrays["X"].reshape(shape[0], -1)
        vectors = {}
        for name in (name for name in arrays if name != "X"):
            try:
                if math.prod(_read_array_shape(arrays, name)) == len(matrix):
                    vectors[name] = to_native_byte_order(arrays[name].ravel())
            except KeyError, ValueError:  # An object array, or a member that is not an array.
                if name in request.expected_columns:
                    raise
        skipped = [name for name in arrays if name != "X" and name not in vectors]
    features = np.empty(matrix.shape[::-1], matrix.dtype.newbyteorder("="))
    for start in range(0, len(matrix), _TRANSPOSE_BLOCK_ROWS):
        block = slice(start, start + _TRANSPOSE_BLOCK_ROWS)
        features[:, block] = matrix[block].T
    columns = list(map(pa.array, [*features, *vectors.values()]))
    table = build_table(source, [""] * len(features) + list(vectors), columns)
    notices = [Notice("arrays_skipped", arrays=skipped)] if skipped else []
    yield replace(table, n_matrix_columns=len(features), notices=notices)


def _read_array_shape(arrays: np.lib.npyio.NpzFile, name: str) -> tuple[int, ...]:
    """Return an array's shape from its header, so that its size can be checked before it is loaded."""
    assert arrays.zip is not None
    with arrays.zip.open(f"{name}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[0] or (1,)
        return np.lib.format.read_array_header_2_0(member)[0] or (1,)


def is_libsvm(path: Path) -> bool:
    """Return whether the first line is in libsvm format. These files often have no suffix."""
    with open_decompressed(path) as file:
        return bool(_LIBSVM_LINE.fullmatch(file.readline(2**20)))


def read_libsvm(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield feature i as the column ``ci``. The label takes the expected name of the target, or else ``y``."""
    source = format_file_name(path)
    content = read_decompressed(path, b"\n")
    matrix, labels, query_ids = load_svmlight_file(io.BytesIO(content), zero_based=True, query_id=True)
    expected_indices = [int(name[1:]) for name in request.expected_columns if is_default_name(name)]
    label_name = next((name for name in request.expected_columns if not is_default_name(name)), "y")
    if len(expected_indices) > 1 or request.is_prediction:  # Use the training features. Absent features are 0.
        matrix.resize(matrix.shape[0], max(expected_indices, default=0) + 1)
    check_size(source, matrix.shape[0], matrix.shape[1], len(content))
    features = matrix.T.toarray(order="C")
    if len(expected_indices) > 1 and 0 not in expected_indices and features[0].any():
        raise DataError(f"{source} numbers its features from 0, and the training file from 1. Use one base in both.")
    first_index = 0 if features[0].any() or 0 in expected_indices else 1
    columns = {f"c{index}": features[index] for index in range(first_index, len(features))} | {label_name: labels}
    if len(query_ids):
        columns["qid"] = query_ids
    table = build_table(source, list(columns), list(map(pa.array, columns.values())))
    yield replace(table, n_matrix_columns=len(features) - first_index)


def read_json(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield a JSON list of records, or consecutive records. A nested field becomes the column ``outer.inner``."""
    source = format_file_name(path)
    content = read_decompressed(path, b"{[,\n")
    check_size(source, content.count(b"{"), 0)
    records = list(_decode_json_values(content.decode(json.detect_encoding(content))))
    is_table = len(records) > 1 or request.is_prediction  # A single object is valid only for prediction.
    if len(records) == 1 and isinstance(records[0], list):
        records, is_table = records[0], True
    if not is_table or not all(isinstance(record, dict) for record in records):
        raise DataError(f"{source} must contain a list of records, or one record on each line.")
    names = {name for record in records for name in _flatten_keys(record)}
    check_size(source, len(records), len(names), len(content))
    yield read_frame(pd.json_normalize(records), source)


def _decode_json_values(text: str) -> Iterator[Any]:
    """Yield the consecutive JSON values in ``text``, each of which may span several lines."""
    decoder = json.JSONDecoder()
    end = 0
    while match := _JSON_VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, match.start())
        yield value


def _flatten_keys(record: dict[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield from _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def read_arff(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield a dense or sparse ARFF file, with its declared attribute types."""
    source = format_file_name(path)
    content = read_decompressed(path, b",\n")
    encoding, notices = detect_encoding(content, source, request.options)
    names = []
    declarations = []  # The tokens of each attribute's type.
    rows = []
    lines = list(io.TextIOWrapper(io.BytesIO(content), encoding))
    for line_number, line in enumerate(lines, 1):
        tokens = [token for token in _ARFF_TOKEN.findall(line.lstrip("\ufeff")) if token[0] != "%"]
        if not tokens:
            continue
        keyword = tokens[0].lower()
        if keyword == "@attribute":
            names.append(_parse_arff_token(tokens[1]))
            declarations.append(tokens[2:])
        elif keyword == "@data":
            check_size(source, len(lines) - line_number, len(names), len(content))
        elif keyword != "@relation":
            rows.append(_parse_arff_row(tokens, declarations))
            if len(rows[-1]) != len(names):
                raise DataError(f"{source}, line {line_number}: expected {len(names)} values, got {len(rows[-1])}.")
    frame = pd.DataFrame(rows, columns=names, dtype=object)
    for index, declaration in enumerate(declarations):
        frame.isetitem(index, _convert_arff_column(frame.iloc[:, index], declaration))
    yield replace(read_frame(frame, source), notices=notices)


def _parse_arff_token(token: str) -> str | None:
    if token[0] in "'\"":
        return re.sub(r"\\(.)", lambda match: _ARFF_ESCAPES.get(match[1], match[1]), token[1:-1])
    return None if token == "?" else token


def _parse_arff_row(tokens: list[str], declarations: list[list[str]]) -> list[str | None]:
    """Return a row's values. In a sparse row, an omitted value is 0, or the first level of a nominal attribute."""
    if tokens[0] != "{":
        return list(map(_parse_arff_token, tokens))
    values = [_parse_arff_token(declaration[1]) if declaration[0] == "{" else "0" for declaration in declarations]
    for index, token in zip(tokens[1:-1:2], tokens[2:-1:2], strict=True):
        values[int(index)] = _parse_arff_token(token)
    return values


def _convert_arff_column(values: pd.Series, declaration: list[str]) -> pd.Series | pd.Categorical:
    type_name = declaration[0].lower()
    if type_name == "{":
        levels = list(dict.fromkeys(filter(None, map(_parse_arff_token, declaration[1:-1]))))
        if undeclared := set(values.dropna()) - set(levels):
            raise ValueError(f"{min(undeclared)!r} is not a declared value of {values.name!r}.")
        return pd.Categorical(values, levels)
    if type_name == "date":
        java_pattern = str(_parse_arff_token(declaration[1])) if declaration[1:] else "yyyy-MM-dd'T'HH:mm:ss"
        date_format = re.sub(r"'([^']*)'|([A-Za-z])\2*", _translate_date_field, java_pattern)
        return pd.to_datetime(values, format=date_format, utc="%z" in date_format.lower())
    if type_name not in ("numeric", "real", "integer", "string"):
        raise ValueError(f"{values.name!r} has the unsupported type {type_name}.")
    return values if type_name == "string" else values.astype(float)


def _translate_date_field(match: re.Match[str]) -> str:
    """Return the strptime directive for a field of a Java date pattern, or the text of a quoted literal."""
    literal, letter = match.groups()
    if letter and letter not in _JAVA_DATE_FIELDS:
        raise ValueError(f"the date pattern {match.string!r} has the unsupported field {match[0]!r}.")
    return _JAVA_DATE_FIELDS.get(match[0], _JAVA_DATE_FIELDS[letter]) if letter else literal or "'"
