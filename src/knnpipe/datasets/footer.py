"""Removal of footnotes and summary rows from the end of a labeled table, if their values show they are not data."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

import numpy as np
import pandas as pd

from knnpipe.datasets.parser import ColumnParser
from knnpipe.errors import DataError
from knnpipe.io.layout import Row, find_text_in_numeric_columns, is_text, split_columns
from knnpipe.io.readers import read_table
from knnpipe.io.table import ReadRequest, Table
from knnpipe.notices import Notice
from knnpipe.utils.labels import normalize_name

# A label only selects the statistic to test. The group names are pandas aggregations.
_SUMMARY_LABEL = re.compile(
    r"(grand |sub)?((?P<sum>totals?|sum)|(?P<mean>mean|average)|(?P<median>median)|(?P<min>min)|(?P<max>max)"
    r"|(?P<count>count)|(?P<std>s\.?d|std\.? ?(dev)?))\.?:?"
)
_SAMPLE_ELEMENTS = 5000  # Plus 12 rows. The sample shows the type and the levels of each column.
_MAX_MATCH_PROBABILITY = 0.001


def read_training_table(source: object, request: ReadRequest) -> Table:
    """Read a file or data frame of labeled rows, without its footer. Prediction input keeps every row."""
    table = read_table(source, request)
    return _drop_footer(table, request) if table.may_have_footer else table


def drop_batch_footer(batches: Iterable[Table], request: ReadRequest) -> Iterator[Table]:
    """Yield the batches of a labeled file. The footer is that of the last non-empty batch, judged by its rows alone."""
    pending: list[Table] = []  # The latest non-empty batch, and the empty batches after it.
    for batch in batches:
        if len(batch):
            yield from pending
            pending = []
        pending.append(batch)
    for batch in pending:
        yield _drop_footer(batch, request) if batch.may_have_footer and len(batch) else batch


def _drop_footer(table: Table, request: ReadRequest) -> Table:
    """Return the table without its footnotes, and without the summary rows above them."""
    sample_size = _SAMPLE_ELEMENTS // len(table.names) + 12
    tail = (column[-sample_size:].fill_null("").to_pylist() for column in table.columns)
    rows = list(map(list, zip(*tail, strict=True)))
    columns = split_columns(rows[: len(rows) * 3 // 4])
    expected_indices = [index for name in request.expected_columns if (index := table.find_index(name)) is not None]

    def is_footnote(row: Row) -> bool:
        """A footnote lacks the target or any number, and is empty, a single phrase or text in a numeric column."""
        fields = list(filter(None, row))
        lacks_target = bool(expected_indices) and not any(row[index] for index in expected_indices)
        has_only_text = len(fields) < len(row) and all(map(is_text, fields))
        has_known_level = any(normalize_name(field) in column for field, column in zip(row, columns, strict=False))
        is_phrase = len(fields) == 1 and " " in fields[0] and is_text(fields[0])
        is_misplaced = is_phrase or bool(find_text_in_numeric_columns(row, columns))
        return not fields or (is_misplaced and (lacks_target or has_only_text) and not has_known_level)

    footnote_count = len(list(takewhile(is_footnote, reversed(rows[1:]))))
    end = len(table) - footnote_count
    labels = (normalize_name(next(filter(None, row), "")) for row in reversed(rows[1 : len(rows) - footnote_count]))
    matches = takewhile(bool, map(_SUMMARY_LABEL.fullmatch, labels))
    if statistics := [name for match in matches if match for name, text in match.groupdict().items() if text]:
        values = _parse_numbers(ColumnParser(table, request.options))[:end]
        counts = range(len(statistics), 0, -1)
        end -= next((count for count in counts if _is_summary(values, statistics[:count][::-1])), 0)
    for line_number, row in zip(table.line_numbers[end:], rows[end - len(table) :], strict=False):
        if text := " ".join(filter(None, row)):
            table.notices.append(Notice("footer_skipped", line_number=line_number, text=text))
    return table.filter_rows(np.arange(len(table)) < end)


def _parse_numbers(parser: ColumnParser) -> pd.DataFrame:
    columns = {}
    for name in parser.table.names:
        with suppress(DataError):  # An ambiguous column is no evidence. It raises later if it is used.
            columns[name] = parser.parse_numbers(name).values
    return pd.DataFrame(columns)


def _is_summary(values: pd.DataFrame, statistics: list[str]) -> bool:
    """Return whether the last rows equal these statistics of the preceding rows, beyond chance."""
    data_rows = values[: -len(statistics)]
    probability = 1.0
    for statistic, (_, row) in zip(statistics, values[-len(statistics) :].iterrows(), strict=True):
        is_match = _match_rounded(data_rows.agg(statistic), row)
        if is_match.sum() < row.count() / (2 if statistic == "sum" else 1):  # A total row may also contain ratios.
            return False
        could_tie = (row % 1 == 0) & row.between(data_rows.min(), data_rows.max())
        probability *= ((_match_rounded(data_rows, row).sum(axis=0) + could_tie) / len(data_rows))[is_match].prod()
    return probability < _MAX_MATCH_PROBABILITY


def _match_rounded(values: pd.Series | pd.DataFrame, row: pd.Series) -> np.ndarray:
    """Return a mask of the values that are close to ``row`` when rounded to some number of decimals."""
    return np.any([np.isclose(values.round(digits), row, rtol=1e-3, atol=0) for digits in range(8)], axis=0)
