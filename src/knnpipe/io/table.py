"""The input and output of every reader: `ReadRequest`, and a `Table` of named, unparsed columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from knnpipe.errors import DataError, SettingsError, suggest_choice
from knnpipe.notices import Notice
from knnpipe.utils.labels import normalize_column_name, normalize_text


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a file and parsing its columns. An option that is None is inferred from the data."""

    header: bool | None = None
    sheet: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] | None = None
    match_case: bool | None = None
    encoding: str | None = None
    # Conventions detected in training, by column. Model formats 1 to 3 have only one decimal and date_order.
    decimals: dict[str, str] = field(default_factory=dict)
    date_orders: dict[str, str] = field(default_factory=dict)
    utc_offsets: dict[str, float] = field(default_factory=dict)  # The UTC offset of the latest time, in days.
    zones: dict[str, tuple[float, ...]] = field(default_factory=dict)  # All distinct UTC offsets, in days.
    allow_unfamiliar: tuple[str, ...] = ()  # The columns that are exempt from the check for unseen levels.
    fallback_encoding: str = "windows-1252"  # Used if the file is not Unicode and `encoding` is None.

    def sort_columns(self) -> ReadOptions:
        """Return a copy with sorted dictionaries. Threads fill them in any order, and a model must be reproducible."""
        fields: dict[str, Any] = {
            key: dict(sorted(value.items())) for key, value in vars(self).items() if isinstance(value, dict)
        }
        return replace(self, **fields)


@dataclass(frozen=True)
class ReadRequest:
    """The user's options, and what the caller knows about the table that is to be read."""

    options: ReadOptions
    expected_columns: Collection[str]  # Used to identify the header row, the separator and the sheet.
    is_prediction: bool = False  # If True, blank rows are kept, so that each input row has an output row.
    levels: Mapping[str, Collection[str]] | None = None  # The training levels by column. None for training data.
    lenient_numeric_columns: Collection[str] = ()  # The numeric training columns in which text is read as missing.

    @cached_property
    def expected_keys(self) -> set[str]:
        """The normalized names of the expected columns."""
        return set(map(normalize_column_name, self.expected_columns))

    @cached_property
    def _levels_by_key(self) -> dict[str, Collection[str]]:
        return {normalize_column_name(column): levels for column, levels in (self.levels or {}).items()}

    def get_levels(self, name: str) -> Collection[str]:
        """Return the training levels of a column, which are empty unless it is categorical or ordinal."""
        return self._levels_by_key.get(normalize_column_name(name), ())

    def allows_text(self, name: str) -> bool:
        """Return whether a column had non-numeric values in training, so that a word is a valid value."""
        key = normalize_column_name(name)
        return key in self._levels_by_key or key in map(normalize_column_name, self.lenient_numeric_columns)


@dataclass(frozen=True)
class Categories:
    """The levels of a column that its file or data frame declares to be categorical."""

    levels: tuple[str, ...]
    is_ordered: bool


@dataclass(frozen=True)
class Table:
    """Named Arrow columns, each numeric or string, with the location of each row for error messages."""

    source: str  # The name of the file, and of the sheet, as shown in messages.
    names: list[str]
    columns: list[pa.ChunkedArray]
    line_numbers: np.ndarray  # From 1 in text files and spreadsheets, and from 0 otherwise.
    line_label: str = "line"
    separator: str = ","
    has_header: bool = True
    may_have_footer: bool = False  # True for delimited text and spreadsheets.
    notices: list[Notice] = field(default_factory=list)
    n_matrix_columns: int | None = None  # In .npz and libsvm, the number of leading columns that are features.
    declared_categories: dict[str, Categories] = field(default_factory=dict)
    string_columns: Collection[str] = ()  # Columns with a declared string type, even if they contain digits.
    appended: Table | None = None  # The argument of `append_rows`, if this table is its result.

    def __post_init__(self) -> None:
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            first, second, *_ = (number for number, name in enumerate(self.names, 1) if name == duplicates[0])
            raise DataError(
                f"{self.source}: columns {first} and {second} are both named {duplicates[0]!r}. Rename one."
            )

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def n_original_rows(self) -> int:
        """The number of rows, excluding those that were appended."""
        return len(self) - len(self.appended or ())

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        """The index of each column, by its exact name and, where that is unique, its normalized name."""
        keys = list(map(normalize_column_name, self.names))
        counts = Counter(keys)
        by_key = {key: index for index, key in enumerate(keys) if counts[key] == 1}
        return by_key | {name: index for index, name in enumerate(self.names)}

    def find_index(self, name: str) -> int | None:
        """Return the index of a column, matching the name exactly or else ignoring case and spacing, or None."""
        return self._column_indices.get(name, self._column_indices.get(normalize_column_name(name)))

    def get_column(self, name: str) -> pa.ChunkedArray:
        return self.columns[self._column_indices[self.resolve_name(name, "the column")]]

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a table with the same rows, and only those of the named columns that exist."""
        indices = sorted({index for index in map(self.find_index, names) if index is not None})
        return replace(self, names=[self.names[i] for i in indices], columns=[self.columns[i] for i in indices])

    def resolve_name(self, name: str, setting: str) -> str:
        """Return the table's name for a column. If there is none, raise a `SettingsError` that cites ``setting``."""
        if (index := self.find_index(name)) is not None:
            return self.names[index]
        hint = suggest_choice(name, self.names)
        if not self.has_header:
            hint = (
                f"It seems to have no header, so its columns are c1 to c{len(self.names)}. If it has one, set"
                " header: true."
            )
        raise SettingsError(f"{setting} {name!r} is not a column of {self.source}. {hint}")

    def resolve_names(self, patterns: Iterable[str], setting: str) -> list[str]:
        """Apply `resolve_name` to each pattern, expanding ``a,b``, array-valued columns and wildcards."""
        names = []
        for pattern in patterns:
            for name in pattern.split(",") if self.find_index(pattern) is None else [pattern]:
                names += self._expand_pattern(name) or [self.resolve_name(name, setting)]
        return names

    def _expand_pattern(self, pattern: str) -> list[str]:
        """Return the elements of an array-valued column or the matches of a wildcard, unless it names a column."""
        if self.find_index(pattern) is not None:
            return []
        if (index := self.find_index(f"{pattern}[0]")) is not None:
            prefix = self.names[index].removesuffix("0]")
            return [name for name in self.names if name.startswith(prefix)]
        pattern = pattern.strip().casefold().replace("[", "[[]")  # Brackets are literal.
        return [name for name in self.names if fnmatchcase(name.casefold(), pattern)]

    def format_location(self, row: int, name: str) -> str:
        """Return the file, line and column of a value, for an error message."""
        origin = self.appended if self.appended is not None and row >= self.n_original_rows else self
        return f"{origin.source}, {origin.line_label} {self.line_numbers[row]}, column {name!r}"

    def filter_rows(self, mask: np.ndarray) -> Table:
        """Return the rows where the Boolean ``mask`` is True."""
        if mask.all():
            return self
        arrow_mask = pa.array(mask)
        columns = [column.filter(arrow_mask) for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])

    def append_rows(self, other: Table) -> Table:
        """Return this table followed by the rows of ``other``. Columns are matched by name, and null if absent."""
        columns = []
        for name, column in zip(self.names, self.columns, strict=True):
            is_absent = other.find_index(name) is None
            other_column = (
                pa.chunked_array([pa.nulls(len(other), column.type)]) if is_absent else other.get_column(name)
            )
            dtype = column.type if column.type == other_column.type else pa.string()
            columns.append(pa.chunked_array(column.cast(dtype).chunks + other_column.cast(dtype).chunks, dtype))
        line_numbers = np.concatenate([self.line_numbers, other.line_numbers])
        return replace(self, columns=columns, line_numbers=line_numbers, appended=other)


def concatenate_batches(batches: Sequence[Table]) -> Table:
    """Concatenate the batches of one file. The metadata, including the notices, is that of the last batch."""
    if any(batch.names != batches[0].names for batch in batches):
        raise DataError(f"The vectors in {batches[0].source} differ in length. Pad them to one length.")
    by_column = zip(*(batch.columns for batch in batches), strict=True)
    columns = [
        pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type) for parts in by_column
    ]
    declared = {}
    for name, categories in batches[-1].declared_categories.items():
        # A batch may list only the levels that occur in it.
        levels = (level for batch in batches for level in batch.declared_categories[name].levels)
        declared[name] = replace(categories, levels=tuple(dict.fromkeys(levels)))
    line_numbers = np.concatenate([batch.line_numbers for batch in batches])
    return replace(batches[-1], columns=columns, line_numbers=line_numbers, declared_categories=declared)


def make_column_names(header: Iterable[object]) -> list[str]:
    """Return the normalized text of each header field, or a default name (c1, c2, ...) if it is empty."""
    return [normalize_text(str(name)) or f"c{number}" for number, name in enumerate(header, 1)]


def is_default_name(name: str) -> bool:
    """Return whether a name has the form given to an unnamed column, such as ``c3`` for the third."""
    return bool(re.fullmatch(r"c\d+", name))


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a Boolean mask of the strings that contain a match of the RE2 ``pattern``. Nulls do not match."""
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
