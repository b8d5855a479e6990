"""Streaming reader for delimited text.

A first pass checks the size and samples the encoding. `detect_layout` then examines the first lines, and Arrow parses
the rest as strings. A line with the wrong number of fields is an error unless it is blank, a comment or a footnote.
"""

import csv
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
lazy from bs4 import UnicodeDammit

from knnpipe.errors import DataError, shorten_text
from knnpipe.io.compression import check_decompressed_size, format_file_name, open_decompressed
from knnpipe.io.layout import Layout, detect_layout, is_missing, is_number, split_lines
from knnpipe.io.table import ReadOptions, ReadRequest, Table, is_default_name, match_pattern
from knnpipe.notices import Notice
from knnpipe.utils.limits import MAX_LINE_BYTES, check_size

type StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]

_PARSE_BLOCK_BYTES = MAX_LINE_BYTES
_SCAN_BLOCK_BYTES = 2**20
_MAX_MALFORMED_ROWS = 1000  # More than this cannot be footnotes, so parsing stops.
_ENCODING_HINT = "Set encoding to the file's codec, such as cp1251, cp1254, gbk or shift_jis."
# For the detection of unclosed quotes.
_SAMPLE_ROWS = 100
_MIN_NUMERIC_FRACTION = 0.8  # Of a numeric column's values.
_MIN_ROWS_PER_LEVEL = 10  # On average, in a categorical column.


def read_csv(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield batches of a delimited text file, which may be compressed."""
    batches = parse_csv(partial(open_decompressed, path), format_file_name(path), request, path)
    return map(_check_quotes, batches)


def parse_csv(
    open_stream: StreamOpener, source: str, request: ReadRequest, path: Path | None = None
) -> Iterator[Table]:
    """Yield batches of string columns.

    ``open_stream`` returns a new binary stream for each pass. If the text is decompressed from a file, ``path`` is
    that file, whose size limits the size of the text.
    """
    sample, line_count = _scan_stream(open_stream, source, request.is_prediction, path)
    encoding, notices = detect_encoding(sample, source, request.options)
    try:
        with open_stream() as stream, io.TextIOWrapper(stream, encoding) as text:
            head = text.read(2**15) + "".join(text.readline(MAX_LINE_BYTES) for _ in range(12))
        check_size(source, 0, max(map(head.count, "\t;|,")) // (head.count("\n") + 1))  # Splitting costs more memory.
        layout = detect_layout(head.lstrip("\ufeff"), source, request)
        check_size(source, 0 if request.is_prediction else line_count - 1, len(layout.names))
        with ExitStack() as stack:
            stream = stack.enter_context(open_stream())
            if not layout.is_strict:
                stream = stack.enter_context(_open_strict_copy(stream, encoding, layout))
                encoding = "utf-8"
            yield from _parse_batches(stream, encoding, layout, source, request.is_prediction, notices + layout.notices)
    except (csv.Error, pa.ArrowInvalid, UnicodeError) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise DataError(f"{source} is not valid {encoding} text. {_ENCODING_HINT}") from None
        raise DataError(f"{source} cannot be read as a table: {shorten_text(str(error), 200)}") from None


def detect_encoding(sample: bytes, source: str, options: ReadOptions) -> tuple[str, list[Notice]]:
    """Return the codec of a text sample, and a notice if it is the fallback encoding."""
    if options.encoding or sample.isascii():
        return options.encoding or "utf-8", []
    encoding = UnicodeDammit(sample, user_encodings=["utf-8", options.fallback_encoding]).original_encoding or ""
    if encoding == options.fallback_encoding:
        return encoding, [Notice("encoding_assumed", source=source, encoding=encoding)]
    if not encoding.startswith("utf"):
        raise DataError(f"{source} is not text in UTF-8, UTF-16 or {options.fallback_encoding}. {_ENCODING_HINT}")
    return encoding.removesuffix("le").removesuffix("be"), []


def _scan_stream(open_stream: StreamOpener, source: str, is_prediction: bool, path: Path | None) -> tuple[bytes, int]:
    """Return the first non-ASCII block and the line count, checking the size limits in constant memory."""
    sample = b""
    byte_count = line_count = line_length = 0
    with open_stream() as stream:
        while block := stream.read(_SCAN_BLOCK_BYTES):
            block += stream.readline(_SCAN_BLOCK_BYTES)
            if not sample and not block.isascii():
                is_truncated = len(block) == 2 * _SCAN_BLOCK_BYTES  # It may end inside a multibyte character.
                sample = block.rstrip(bytes(range(128, 256))) if is_truncated else block
            newline = b"\n" if b"\n" in block else b"\r"
            newline_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(newline)))
            line_count += newline_count
            byte_count += len(block)
            line_length = 0 if newline_count else line_length + len(block)
            check_size(source, 0 if is_prediction else line_count - 1, 1)
            if line_length > MAX_LINE_BYTES:
                raise DataError(f"{source} has a line of over {MAX_LINE_BYTES:,} bytes, which is the limit.")
            if path:
                check_decompressed_size(path, byte_count)
    if b"\0" in sample and len(sample) % 2:  # readline stops after the first byte of a UTF-16 newline.
        sample += b"\0"
    return sample, line_count


@contextmanager
def _open_strict_copy(stream: IO[bytes], encoding: str, layout: Layout) -> Iterator[IO[bytes]]:
    """Yield a temporary UTF-8 copy without alignment spaces, spaces before quotes, or trailing separators."""
    column_count = len(layout.names)
    with tempfile.TemporaryFile("w+", encoding="utf_8", newline="") as copy:
        writer = csv.writer(copy, delimiter=layout.separator)
        for row, _ in split_lines(io.TextIOWrapper(stream, encoding), layout.separator):
            writer.writerow(row if "".join(row[column_count:]).strip() else row[:column_count])
        copy.seek(0)
        yield cast(IO[bytes], copy.buffer)


def _parse_batches(
    stream: IO[bytes], encoding: str, layout: Layout, source: str, is_prediction: bool, notices: list[Notice]
) -> Iterator[Table]:
    """Yield the data rows, and then an empty batch, by which time ``notices`` reports the skipped lines."""
    skipped_lines: list[int] = []  # The numbers of all lines with the wrong field count.
    malformed_rows: list[arrow_csv.InvalidRow] = []  # Those of them that are neither blank nor comments.

    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        skipped_lines.append(row.number)
        is_numbered_row = re.match(r"#\w", row.text) and _has_numeric_field(row.text, layout.separator)  # "#12,3.5"
        if is_numbered_row or (re.search(r"\w", row.text) and not row.text.startswith("#")):
            malformed_rows.append(row)
        return "skip" if len(malformed_rows) < _MAX_MALFORMED_ROWS else "error"

    empty_table = Table(
        source,
        layout.names,
        columns=[pa.chunked_array([], pa.string())] * len(layout.names),
        line_numbers=np.empty(0, int),
        separator=layout.separator,
        has_header=layout.has_header,
        may_have_footer=True,
        notices=notices,
    )
    parsed_count = yielded_count = 0
    try:
        for batch in _open_arrow_reader(stream, encoding, layout, is_prediction, handle_invalid_row):
            line_numbers = layout.skipped_line_count + parsed_count + 1 + np.arange(len(batch))
            # Shift each row's number by the count of skipped lines before it.
            line_numbers += np.searchsorted(
                np.array(skipped_lines) - np.arange(len(skipped_lines)), line_numbers, "right"
            )
            table = replace(empty_table, columns=pa.table(batch).columns, line_numbers=line_numbers)
            table = _drop_non_data_rows(table, keep_blank=is_prediction)
            parsed_count += len(batch)
            yielded_count += len(table)
            if len(table):
                _check_malformed_rows(malformed_rows, table.line_numbers[-1], table)
                yield table
    except pa.ArrowInvalid as error:
        _check_malformed_rows(malformed_rows, np.inf, empty_table)
        if not re.search("Empty CSV|Could not skip", str(error)):  # These mean only that there are no data rows.
            raise
    _check_malformed_rows(malformed_rows, 0, empty_table)
    if malformed_rows:
        notices.append(Notice("trailing_lines_skipped", line_count=len(malformed_rows), text=malformed_rows[0].text))
    if non_data_count := parsed_count - yielded_count + len(skipped_lines) - len(malformed_rows):
        notices.append(Notice("non_data_lines_skipped", line_count=non_data_count))
    yield empty_table


def _open_arrow_reader(
    stream: IO[bytes],
    encoding: str,
    layout: Layout,
    is_prediction: bool,
    handler: Callable[[arrow_csv.InvalidRow], str],
) -> arrow_csv.CSVStreamingReader:
    names = [str(index) for index in range(len(layout.names))]
    read_options = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=_PARSE_BLOCK_BYTES,
        skip_rows=layout.skipped_line_count,
        column_names=names,
        encoding=encoding,
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=layout.separator,
        newlines_in_values=True,
        ignore_empty_lines=is_prediction and len(names) > 1,  # With one column, an empty line is a row.
        invalid_row_handler=handler,
    )
    convert_options = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    return arrow_csv.open_csv(stream, read_options, parse_options, convert_options)


def _has_numeric_field(line: str, separator: str) -> bool:
    """Return whether a field after the first is a number. One after a space, as in "May 3, 2024", is prose."""
    return any(is_number(field) and field[0] != " " for field in line.split(separator)[1:])


def _check_malformed_rows(rows: list[arrow_csv.InvalidRow], last_data_line: float, table: Table) -> None:
    """Raise `DataError` unless each row is a footnote: prose of at most two fields, after ``last_data_line``."""
    for row in rows:
        is_prose = re.search(r"[^\W\d] ", row.text) and not _has_numeric_field(row.text, table.separator)
        if row.number < last_data_line or row.actual_columns > 2 or not is_prose:
            raise DataError(
                f"{table.source}, line {row.number}: expected {row.expected_columns} fields, got {row.actual_columns}:"
                f" {shorten_text(row.text, 80)!r}. Quote any field that contains the separator {table.separator!r},"
                " or set separator if it is incorrect."
            )


def _drop_non_data_rows(table: Table, keep_blank: bool) -> Table:
    """Drop the rows that repeat the header and, unless ``keep_blank``, the blank rows."""
    is_blank = np.full(len(table), True)
    # A data row can legitimately equal a header that is all numbers, or that has one name.
    can_repeat = table.has_header and len(table.names) > 1 and not all(map(is_number, table.names))
    is_header = np.full(len(table), can_repeat)
    for name, column in zip(table.names, table.columns, strict=True):
        if not (is_blank | is_header).any():
            break
        values = pc.utf8_trim_whitespace(column.fill_null(""))
        is_empty = pc.equal(values, "").to_numpy()
        is_blank &= is_empty
        # A default name may come from an empty header field, or from a literal "c3".
        is_header &= pc.equal(values, name).to_numpy() | (is_empty & is_default_name(name))
    return table.filter_rows(np.where(is_blank, keep_blank, ~is_header))


def _check_quotes(table: Table) -> Table:
    """Return the table, or raise `DataError` if an unclosed quote has merged several rows into one field.

    A valid multiline field, such as an address, differs in that its lines do not parse as rows of the table.
    """
    for column_index, column in enumerate(table.columns):
        rows = _find_multiline_fields(table, column)
        if not len(rows):
            continue
        numeric_indices = [index for index, values in enumerate(table.columns) if _is_numeric_column(values)]
        longest_rows = rows[np.argsort(-pc.binary_length(column.take(rows)).to_numpy(), kind="stable")[:_SAMPLE_ROWS]]
        for row in np.sort(longest_rows).tolist():
            if _contains_rows(table, row, column_index, numeric_indices):
                raise DataError(
                    f"{table.format_location(row, table.names[column_index])}: an unclosed quote merges the following"
                    " rows into this field. Remove the quote, or double it inside a quoted field."
                )
    return table


def _find_multiline_fields(table: Table, column: pa.ChunkedArray) -> np.ndarray:
    """Return the indices of fields with a newline and a separator or, in a one-column table, several newlines."""
    # Most columns have no control character, which a scan of the bytes shows much faster than a regex.
    buffers = (chunk.buffers()[2] for chunk in column.chunks)
    if not any(buffer and np.frombuffer(buffer, np.uint8).min(initial=32) <= ord("\r") for buffer in buffers):
        return np.empty(0, int)
    if len(table.names) == 1:
        pattern = r"[\r\n](?s:.*)[^\r]\n"
    else:
        pattern = rf"[\r\n](?s:.*)\Q{table.separator}\E|^\Q{table.separator}\E.*[\r\n]"
    return np.flatnonzero(match_pattern(column.combine_chunks(), pattern))


def _is_numeric_column(column: pa.ChunkedArray) -> bool:
    values = [value for value in column[:_SAMPLE_ROWS].drop_null().to_pylist() if not is_missing(value)]
    return bool(values) and sum(map(is_number, values)) >= _MIN_NUMERIC_FRACTION * len(values)


def _find_categorical_levels(table: Table) -> dict[int, set[str]]:
    """Return the distinct values of each low-cardinality column, by column index."""
    distinct = (pc.utf8_trim_whitespace(column.fill_null("")).unique() for column in table.columns)
    max_levels = len(table) / _MIN_ROWS_PER_LEVEL
    return {index: set(levels.to_pylist()) for index, levels in enumerate(distinct) if len(levels) <= max_levels}


def _contains_rows(table: Table, row: int, column_index: int, numeric_indices: list[int]) -> bool:
    """Return whether the continuation lines of a multiline field have the fields and types of the table's rows."""
    values = [column[row].as_py() or "" for column in table.columns]
    raw_text = table.separator.join(values[column_index:])
    lines = [line.split(table.separator) for line in re.split(r"[\r\n]", raw_text)[1:] if line]
    levels = {} if numeric_indices else _find_categorical_levels(table)

    def is_data_row(fields: list[str]) -> bool:
        return (
            len(fields) == len(values)
            and all(is_number(fields[index]) or is_missing(fields[index]) for index in numeric_indices)
            and all(fields[index].strip(' "') in levels[index] for index in levels if index != column_index)
        )

    row_count = sum(map(is_data_row, lines))
    is_bare_quote = values[column_index].lstrip(" ")[:1] in (table.separator, "\r", "\n")  # As in a ditto mark.
    return row_count >= len(lines) / 2 and row_count >= (1 if numeric_indices or is_bare_quote else 3)
