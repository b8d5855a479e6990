"""Predicates for columns that identify or number rows or entities.

Type inference excludes identifiers from the features, and split inference considers them as groups.
"""

import re

import numpy as np
import pyarrow.compute as pc

from knnpipe.datasets.numbers import MAX_DISCRETE_VALUES
from knnpipe.datasets.parser import ColumnParser

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid|(phone|mobile|tel|fax)([\W_]?(number|no))?)|id[\W_].*)|.*[a-z]I[dD]"
    r"|(?i:(sample|subject|patient|case|record|serial|account|order|customer)[\W_]*(#|no\.?|nr\.?|(code[\W_]*)?number))"
)
_INDEX_NAME = re.compile(r"(?i)(row[ _]?)?(index|idx)|row([ _]?(names?|n[ou]\w*))?|unnamed: 0")
_MEASUREMENT_NAME = re.compile(r"(?i)(.*[\W_])?(year|age|dose|temp(erature)?|height|weight)s?([\W_].*)?")
_POSTAL_NAME = re.compile(r"(?i)(.*[\W_])?(zip([\W_]*code)?|post(al)?[\W_]*code)")
_MIN_ROWS = 8  # Fewer values may be distinct or consecutive by chance.
_MIN_IDENTIFIER_FRACTION = 0.9  # Of the values, that are distinct.
_MIN_CODES = 100


def is_named_as_identifier(name: str) -> bool:
    """Return whether a column name is like `order_id` or `index`. This alone does not exclude the column."""
    return bool(_ID_NAME.fullmatch(name) or _INDEX_NAME.fullmatch(name))


def is_identifier(parser: ColumnParser, name: str) -> bool:
    """Return whether a column has both the name and the values of an identifier: mostly distinct, no fractions."""
    table = parser.table
    raw = table.get_column(name)
    is_text_file = table.line_label == "line"
    is_unnamed_index = name == "c1" and table.has_header and is_text_file and len(table) >= 20
    if not (is_named_as_identifier(name) or is_unnamed_index):
        return False
    min_distinct = max(_MIN_IDENTIFIER_FRACTION * (len(raw) - raw.null_count), min(_MIN_ROWS, len(raw)))
    if pc.count_distinct(raw).as_py() < min_distinct or parser.has_dates(name):
        return False
    return not (parser.parse_numbers(name).values % 1 > 0).any()


def is_counter(values: np.ndarray, name: str) -> bool:
    """Return whether the values count up or down in row order, allowing for a few deleted rows."""
    if _MEASUREMENT_NAME.fullmatch(name) or len(values) < _MIN_ROWS or values[0] % 1 > 0:
        return False
    steps = np.diff(values[~np.isnan(values)])
    steps *= np.sign(steps.sum())
    return bool(len(steps) >= _MIN_ROWS - 1 and (steps > 0).all() and (steps == 1).mean() >= 0.9)


def is_foreign_key(parser: ColumnParser, name: str) -> bool:
    """Return whether a column such as `species_id` has many repeating integers, which are labels, not measurements."""
    raw = parser.table.get_column(name)
    if not _ID_NAME.fullmatch(name) or not MAX_DISCRETE_VALUES < pc.count_distinct(raw).as_py() < len(raw):
        return False
    parsed = parser.parse_numbers(name)
    return not (parsed.n_invalid or (parsed.values % 1 > 0).any())


def is_postal_code(parser: ColumnParser, name: str) -> bool:
    """Return whether a column such as `zip_code` has many repeating values, which are labels even if all are digits."""
    return bool(_POSTAL_NAME.fullmatch(name)) and is_repeating_code(parser, name)


def is_mostly_distinct(parser: ColumnParser, name: str) -> bool:
    """Return whether a column has mostly distinct values, as identifiers, names and free text do."""
    n_distinct, n_present = _count_labels(parser, name)
    return n_distinct > max(n_present / 2, 20) or _MIN_ROWS <= n_distinct == len(parser.table)


def is_repeating_code(parser: ColumnParser, name: str) -> bool:
    """Return whether a column has many levels, enough repeats to estimate their effects, and no identifier's name."""
    n_distinct, n_present = _count_labels(parser, name)
    return not is_named_as_identifier(name) and _MIN_CODES <= n_distinct < _MIN_IDENTIFIER_FRACTION * n_present


def _count_labels(parser: ColumnParser, name: str) -> tuple[int, int]:
    """Return the numbers of distinct values and of all values, apart from missing ones."""
    raw = parser.table.get_column(name).cast("string")
    is_missing = pc.is_in(pc.utf8_lower(raw), pc.cast(list(parser.missing_markers), "string"))
    texts = raw.filter(pc.invert(is_missing)).drop_null()
    return pc.count_distinct(texts).as_py(), len(texts)
