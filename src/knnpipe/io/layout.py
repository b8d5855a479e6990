"""Layout detection for delimited text: the separator, the preamble, the header and any subheader rows.

Like `csv.Sniffer`, this examines only the first lines. The strongest evidence is a row that contains an expected
column name. Otherwise each column votes on whether the first row is a header, by comparing that row's field with the
values below it. ``expected_keys`` is always the set of normalized names of the expected columns.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf
from statistics import median

from knnpipe.errors import DataError
from knnpipe.io.table import ReadRequest, is_default_name, make_column_names
from knnpipe.notices import Notice
from knnpipe.utils.labels import MISSING_MARKERS, normalize_column_name, normalize_name
from knnpipe.utils.limits import MAX_LINE_BYTES

type Row = list[str]

_NUMBER_OR_DATE = re.compile(
    r"[-+−(\s$€£']*[.,]?\d[\d\s.,:/'’%)$€£-]*([eE][-+]?\d+|T[\d:.+Z-]+)?|[-+]?inf(inity)?", re.I
)
# Matches "<0.1" and "1.5 kg", but not a unit such as "1000 t".
_MEASUREMENT = re.compile(r"\s*([<>≤≥~≈]=?\s*[-−]?[\d.]|(?!10*\s)\d[\d.,]*\s+\w)")
_SEPARATORS = "\t;|, "  # In order of preference: the first is the least likely to occur inside a field.
_SEPARATOR_SAMPLE_ROWS = 200
_MAX_SAMPLE_COLUMNS = 200
_MAX_PREAMBLE_ROWS = 30  # Rows that resemble data, but precede the header.
_MAX_SUBHEADER_ROWS = 3
_MIN_CONSISTENT_FRACTION = 0.5  # Of rows that have the modal field count, for a valid separator.
_MIN_NONEMPTY_FRACTION = 0.6  # Of the median count of nonempty fields, for a table row as opposed to a title.
_MIN_NUMERIC_FRACTION = 0.9  # Of a numeric column's values.
_MIN_DISTINCT_NAME_FRACTION = 1 / 3  # Below this, the first row contains class labels, so the table is transposed.
_MIN_ROWS_PER_LEVEL = 5  # Below this, an unseen value in a categorical column is not evidence.
_TEXT_ABOVE_NUMBERS_VOTE = 3  # The largest vote for a header.
_MAX_DATA_ROW_VOTES = -3  # Requires two columns, since a header "y" may be above the values y and n.

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    has_header: bool
    skipped_line_count: int  # The lines before the first data row, including the header.
    notices: list[Notice]
    is_strict: bool  # Whether a strict CSV parser can read the data rows as they are.


def detect_layout(head: str, source: str, request: ReadRequest) -> Layout:
    """Return the layout of a file, given its first lines in ``head``."""
    options, expected_keys = request.options, request.expected_keys
    separator = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    separator = separator or _detect_separator(head, expected_keys)
    numbered_rows = [(row, number) for row, number in split_lines(io.StringIO(head), separator) if _count_nonempty(row)]
    if not numbered_rows:
        raise DataError(f"{source} is empty.")
    rows = [row for row, _ in numbered_rows]
    column_count, _ = _find_modal_length(rows)

    start, has_header = _find_table_start(rows, column_count, options.header, expected_keys)
    header = rows[start] if has_header else None
    subheaders = _find_subheaders(rows[start], rows[start + 1 :], column_count, request) if has_header else []
    if any(_is_conflicting_header(row, rows[start], expected_keys) for row in subheaders):
        raise DataError(f"{source} has several header rows that name different columns. Keep one row.")
    if start and not has_header and options.header is None:
        header = _parse_commented_header(rows[start - 1], separator, column_count, expected_keys)
        has_header = header is not None
        start -= has_header
    while start and not has_header and _is_sparse_data_row(rows[start - 1], rows[start:], column_count):
        start -= 1
    body_start = start + has_header + len(subheaders)
    body = rows[body_start:]

    notices = []
    if start:
        notices.append(Notice("preamble_skipped", line_count=start, text=_join_fields(rows[0])))
    if subheaders:
        notices.append(Notice("subheader_skipped", line_count=len(subheaders), text=_join_fields(subheaders[0])))
    header = _align_header(header or [""] * column_count, body, column_count, notices)
    has_trailing_separators = any(len(row) > len(header) and not _count_nonempty(row[len(header) :]) for row in body)
    return Layout(
        separator,
        _deduplicate_names(make_column_names(header), expected_keys, source, notices),
        has_header,
        skipped_line_count=numbered_rows[body_start - 1][1] if body_start else 0,
        notices=notices,
        is_strict=not (has_trailing_separators or f'{separator} "' in head or separator == " "),
    )


def split_lines(lines: Iterable[str], separator: str) -> Iterator[tuple[Row, int]]:
    """Parse leniently, and yield each row with the number of its last line. A space matches any run of blanks."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((row, reader.line_num) for row in reader)


def split_columns(rows: list[Row]) -> list[list[str]]:
    """Return the normalized, non-missing values of each of the first columns."""
    column_count = min(max(map(len, rows), default=0), _MAX_SAMPLE_COLUMNS)
    return [
        [key for row in rows if index < len(row) and (key := normalize_name(row[index])) not in MISSING_MARKERS]
        for index in range(column_count)
    ]


def is_number(field: str) -> bool:
    """Return whether a field resembles a number, a date or a time, in any locale."""
    return _NUMBER_OR_DATE.fullmatch(field.strip()) is not None


def is_missing(field: str) -> bool:
    return normalize_name(field) in MISSING_MARKERS


def is_text(field: str) -> bool:
    """Return whether a field is neither a number, nor a missing-value marker, nor only punctuation."""
    is_marker = is_missing(field) or normalize_name(field) == "none" or not field.strip(" .*_?#…–—-")
    return not is_marker and not is_number(field)


def find_text_in_numeric_columns(row: Row, columns: list[list[str]]) -> list[str]:
    """Return the text fields of ``row`` whose column is numeric. A data row has none."""
    return [field for field, column in zip(row, columns, strict=False) if is_text(field) and _is_numeric(column)]


def _is_numeric(column: list[str]) -> bool:
    return bool(column) and sum(map(is_number, column)) >= _MIN_NUMERIC_FRACTION * len(column)


def _count_nonempty(row: Row) -> int:
    return sum(bool(field.strip()) for field in row)


def _join_fields(row: Row) -> str:
    return " ".join(field for field in row if field.strip())


def _has_expected_name(row: Row, expected_keys: set[str]) -> bool:
    """Return whether the row contains an expected name. A default name, such as c3, counts only in its own column."""
    keys = enumerate(map(normalize_column_name, row), 1)
    return any(key in expected_keys and (key == f"c{number}" or not is_default_name(key)) for number, key in keys)


def _find_modal_length(rows: list[Row]) -> tuple[int, float]:
    """Return the most common field count, and the fraction of rows that have it. Counts below 3 weigh less."""
    rows = [row for row in rows if not (row and row[0].startswith("#"))] or rows
    counts = Counter(len(row) for row in rows)
    mode = max(counts, key=lambda length: (counts[length] * min(length, 3), length == len(rows[0])))
    return mode, counts[mode] / len(rows)


def _detect_separator(head: str, expected_keys: set[str]) -> str:
    if declaration := re.match(r'"?sep=(.)', head, re.I):  # Excel's convention.
        return declaration[1]

    def score_separator(separator: str) -> tuple[bool, ...]:
        sample = islice(split_lines(io.StringIO(head), separator), _SEPARATOR_SAMPLE_ROWS)
        try:
            rows = [row for row, _ in sample if _count_nonempty(row)]
        except csv.Error:
            return ()
        column_count, fraction = _find_modal_length(rows or [[]])
        min_length = column_count - 1 if column_count > 2 else column_count  # R omits the header of the row names.
        max_length = 1 if column_count == 1 else inf
        candidates = (row for row in rows[:_MAX_PREAMBLE_ROWS] if min_length <= len(row) <= max_length)
        has_name = any(_has_expected_name(row, expected_keys) for row in candidates if row[0] != "%")
        is_consistent = fraction >= _MIN_CONSISTENT_FRACTION
        return has_name, column_count > 1 and is_consistent, is_consistent

    return max(_SEPARATORS, key=score_separator)


def _find_table_start(
    rows: list[Row], column_count: int, has_header: bool | None, expected_keys: set[str]
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    min_nonempty = _MIN_NONEMPTY_FRACTION * median(_count_nonempty(row) for row in rows if len(row) == column_count)

    def is_table_row(row: Row) -> bool:
        is_dense = _count_nonempty(row) > min_nonempty or all(is_number(field) for field in row if field.strip())
        is_long = len(row) == column_count or len(row) > max(1, _MIN_NONEMPTY_FRACTION * column_count)
        is_comment = (row[0] == "#" and len(row) != column_count) or row[0].startswith(("# ", "% "))
        return is_dense and is_long and (not is_comment or _has_expected_name(row, expected_keys))

    start = next((index for index, row in enumerate(rows) if is_table_row(row)), 0)
    if all(map(is_default_name, rows[start])) and expected_keys & set(rows[start]):
        return start, True
    if has_header is False:
        return start, False
    for index, row in enumerate(rows[start : start + _MAX_PREAMBLE_ROWS], start):
        may_be_header = index == start or not any(map(is_number, row))
        if may_be_header and _has_expected_name(row, expected_keys) and is_table_row(row):
            if has_header is None and _is_data_row(row, rows[start:], expected_keys):
                break
            return index, True
    return start, has_header or _is_header(rows[start], rows[start + 1 :])


def _collect_header_votes(row: Row, columns: list[list[str]]) -> list[int]:
    """Return each informative column's vote: positive if the row's field is unlike its values, negative if alike."""
    votes = []
    for field, column in zip(row, columns, strict=False):
        if is_missing(field) or not column:
            continue
        if _is_numeric(column):
            votes.append(-1 if is_number(field) else _TEXT_ABOVE_NUMBERS_VOTE)
        elif len(set(column)) <= len(column) / 2:
            votes.append(-2 if normalize_name(field) in column else 1)
    return votes


def _is_header(row: Row, body: list[Row]) -> bool:
    """Return whether the row's numbers count up from 0 or 1, or the columns vote for a header."""
    numbers = [field.strip() for field in row if is_number(field)]
    sequences = ([str(start + index) for index in range(len(numbers))] for start in (0, 1))
    if len(numbers) > 2 and numbers in sequences:
        return True
    total = sum(_collect_header_votes(row, split_columns(body)))
    return total > 0 or (total == 0 and not numbers)


def _is_data_row(row: Row, rows: list[Row], expected_keys: set[str]) -> bool:
    """Return whether the expected name in ``row`` is only a value, as when ``target`` is set to a class label."""
    other_rows = [other for other in rows if other != row]  # The header may be repeated.
    columns = split_columns(other_rows)
    indices = [i for i, field in enumerate(row[: len(columns)]) if normalize_column_name(field) in expected_keys]
    if len(indices) != 1 or normalize_name(row[indices[0]]) not in columns[indices[0]]:
        return False
    votes = _collect_header_votes(row, columns)
    is_decisive = sum(votes) <= _MAX_DATA_ROW_VOTES and _TEXT_ABOVE_NUMBERS_VOTE not in votes
    return is_decisive and not _is_header(row, other_rows)


def _is_sparse_data_row(row: Row, body: list[Row], column_count: int) -> bool:
    """Return whether a mostly empty row, directly above a table with no header, is data and not a title."""
    if len(row) != column_count or row[0].startswith(("# ", "% ")):
        return False
    return not find_text_in_numeric_columns(row, split_columns(body))


def _parse_commented_header(row: Row, separator: str, column_count: int, expected_keys: set[str]) -> Row | None:
    """Return the column names in a comment line, which may use a different separator from the data, or None."""
    text = separator.join(row)
    if not text.startswith(("%", "#")):
        return None
    splits = (re.split(pattern, text.lstrip("%# ").strip()) for pattern in (re.escape(separator), ",", ";", r"\s+"))
    names = next((names for names in splits if len(names) == column_count), [])
    return names if _has_expected_name(names, expected_keys) else None


def _find_subheaders(header: Row, body: list[Row], column_count: int, request: ReadRequest) -> list[Row]:
    """Return the leading rows of units, survey questions or types. They have no numbers, and no common levels."""
    columns = split_columns(body[_MAX_SUBHEADER_ROWS:])
    names = _align_header(header, body, column_count, notices=[])
    configured_markers = set(map(normalize_name, request.options.missing or ()))

    def is_subheader(row_index: int) -> bool:
        row = body[row_index][: len(columns)]
        fields = ["" if is_text(field) and normalize_name(field) in configured_markers else field for field in row]
        present = [i for i, field in enumerate(fields) if not is_missing(field) and columns[i]]
        has_number = any(is_number(fields[i]) or _MEASUREMENT.match(fields[i]) for i in present)
        if has_number or not any(map(_is_numeric, columns)):
            return False
        unseen = [i for i in present if normalize_name(fields[i]) not in columns[i]]
        texts = find_text_in_numeric_columns(fields, columns)
        if request.is_prediction:  # Stricter, since "Max,unknown" may be a row to predict.
            if _matches_training(dict(zip(names, fields, strict=False)), request):
                return False
            is_all_text = 0 < len(texts) == sum(not is_missing(field) for field in fields)
            has_evidence = all(len(columns[i]) > 1 for i in present)  # One value does not establish a column's type.
            return unseen == present and (len(set(texts)) > 1 or (is_all_text and has_evidence))
        new_levels = [fields[i] for i in unseen if len(set(columns[i])) <= len(columns[i]) / _MIN_ROWS_PER_LEVEL]
        if texts:
            return unseen == present or len(new_levels) > 1
        # A survey export repeats "Response" across columns, and Orange marks the target in a second subheader.
        return len(set(new_levels)) < len(new_levels) or (row_index > 0 and len(new_levels) == len(present) == 1)

    return [body[index] for index in takewhile(is_subheader, range(min(len(body), _MAX_SUBHEADER_ROWS)))]


def _matches_training(fields: dict[str, str], request: ReadRequest) -> bool:
    """Return whether a row, by column name, has a training level, or has text only in columns that allow it."""
    texts = {name: normalize_name(field) for name, field in fields.items() if is_text(field)}
    has_level = any(text in map(normalize_name, request.get_levels(name)) for name, text in texts.items())
    return has_level or all(map(request.allows_text, texts))


def _is_conflicting_header(subheader: Row, header: Row, expected_keys: set[str]) -> bool:
    """Return whether a subheader is a complete header that gives an expected name to a different column."""
    pairs = zip(subheader, header, strict=False)
    renamed = [name for name, original in pairs if normalize_column_name(name) != normalize_column_name(original)]
    return all(subheader[1:]) and len(set(subheader)) == len(subheader) and _has_expected_name(renamed, expected_keys)


def _align_header(header: Row, body: list[Row], column_count: int, notices: list[Notice]) -> Row:
    """Return the header, padded or trimmed to one field per column."""
    if header[0] in ("#", "%") and len(header) == column_count + 1:
        return header[1:]
    is_short = len(header) == column_count - 1 and any(row[-1].strip() for row in body if len(row) == column_count)
    if is_short and not any(re.fullmatch(r"-?\d*[.,]\d+", row[0].strip()) for row in body):
        notices.append(Notice("row_names_assumed"))
        return ["", *header]
    while len(header) > column_count and not header[-1].strip():
        header = header[:-1]
    if not any(_count_nonempty(row[len(header) :]) for row in body):
        return header + [""] * (column_count - len(header))
    return header


def _deduplicate_names(names: list[str], expected_keys: set[str], source: str, notices: list[Notice]) -> list[str]:
    """Rename duplicates to ``name (2)``, ... An expected name is ambiguous, so it is left for `Table` to reject."""
    counts = Counter(names)
    if len(counts) < _MIN_DISTINCT_NAME_FRACTION * len(names) and normalize_column_name(names[0]) in expected_keys:
        raise DataError(
            f"{source} seems to have one sample per column, with {names[0]!r} in a row. Transpose it, so that each"
            " sample is a row."
        )

    def can_rename(name: str) -> bool:
        return normalize_column_name(name) not in expected_keys or normalize_column_name(f"{name} (2)") in expected_keys

    duplicates = [name for name, count in counts.items() if count > 1 and can_rename(name)]
    if duplicates:
        notices.append(Notice("duplicate_columns_renamed", columns=duplicates))
    seen: Counter[str] = Counter()
    unique_names = []
    for name in names:
        seen[name] += 1
        unique_names.append(f"{name} ({seen[name]})" if seen[name] > 1 and name in duplicates else name)
    return unique_names
