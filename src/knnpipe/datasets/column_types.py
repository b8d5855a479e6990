"""The built-in column types, and their registry."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.datasets.base import ColumnType, InferredColumn
from knnpipe.datasets.dates import CYCLE_DAYS
from knnpipe.datasets.identifiers import (
    is_counter,
    is_foreign_key,
    is_mostly_distinct,
    is_postal_code,
    is_repeating_code,
)
from knnpipe.datasets.numbers import (
    MAGNITUDE_UNIT,
    MAX_DISCRETE_VALUES,
    find_sentinels,
    has_magnitudes,
    infer_unit,
    parse_plain_numbers,
)
from knnpipe.datasets.parser import ColumnParser, ParsedValues
from knnpipe.datasets.schema import Column
from knnpipe.datasets.text import LevelTokensType, TextType, is_personal
from knnpipe.errors import format_names
from knnpipe.io.table import match_pattern
from knnpipe.notices import Notice
from knnpipe.utils.formatting import format_number
from knnpipe.utils.labels import match_levels

_NUMBER_OR_MISSING = r"(?i)^[^a-z]*\d|^\W*(n/?a|nan|null|none|missing)?\W*$"
_MAX_UNSEEN_FRACTION = 0.3  # In excess of chance. A column with more unseen labels was recoded.
_MIN_RECODED_FRACTION = 0.95  # Of a high-cardinality column's values, that are unseen.
_MIN_RECODED_LEVELS = 10
# Each sequence reduces a label to one aspect of its format: "Store 12" becomes "Aa 0", and "St".
_FORMAT_SUBSTITUTIONS = (
    ((r"\p{Lu}+", "A"), (r"\p{Ll}+", "a"), (r"\d+", "0")),
    ((r"\d+", "0"), (r"(?s)^(..).*", r"\1")),
)
_FEATURE_REMEDY = ", or list the column in categorical or ignore"


class NumericType(ColumnType):
    """Numbers, with an optional unit."""

    is_numeric = True

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn | None:
        if is_declared_or_zero_padded(parser, name) or is_postal_code(parser, name):
            return None
        if not is_requested and is_foreign_key(parser, name):
            return None
        inferred = self.build_column(parser, name, _FEATURE_REMEDY, allow_comments=True)
        if inferred is None:
            return None
        if _is_all_missing(inferred.values):
            return InferredColumn(None, exclusion_reason="empty")
        if not is_requested and is_counter(inferred.values, name):
            return InferredColumn(None, exclusion_reason="counter")
        return inferred

    @staticmethod
    def build_column(
        parser: ColumnParser, name: str, remedy: str, allow_comments: bool = False
    ) -> InferredColumn | None:
        """Return the column as numbers, or None if it holds labels.

        A few words among numbers raise an error that ends with `remedy`. With `allow_comments`, many distinct
        comments among continuous values are parsed as missing.
        """
        raw = parser.table.get_column(name)
        unit = ""
        if raw.type == "string" and parse_plain_numbers(raw[:200]) is None:
            if _starts_with_labels(raw):
                return None
            unit = infer_unit(raw[:200].drop_null().combine_chunks())
        parsed = parser.parse_numbers(name, unit)
        if (unit or parsed.n_invalid) and has_magnitudes(raw.unique()):
            unit = MAGNITUDE_UNIT
            parsed = parser.parse_numbers(name, unit)

        notice = None
        if parsed.n_invalid and len(np.unique(parsed.values)) > MAX_DISCRETE_VALUES:
            with_censored = parser.parse_numbers(name, unit, allow_censored=True)
            if n_censored := parsed.n_invalid - with_censored.n_invalid:
                notice = Notice("censored_values", column=name, value_count=n_censored)
            parsed = with_censored
        if parsed.n_invalid and not _are_entry_errors(raw, parsed):
            if not (allow_comments and _are_comments(raw, parsed)):
                return None
            notice = Notice("non_numeric_values", column=name, value_count=parsed.n_invalid)
            return InferredColumn(Column(name, "numeric", unit=unit, allows_non_numeric=True), parsed.values, notice)

        values = parser.validate_values(name, parsed, "number", remedy)
        if _is_all_missing(values) and set(parser.parse_labels(name).levels) - {"None", "none"}:
            return None  # Only symbols, such as a rating in asterisks.
        sentinels = find_sentinels(values) if parser.options.missing is None else ()
        if sentinels:
            values = np.where(np.isin(values, sentinels), np.nan, values)
            notice = Notice("missing_value_code", column=name, value=sentinels[0])
        return InferredColumn(Column(name, "numeric", unit=unit, missing_codes=sentinels), values, notice)

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        parsed = parser.parse_numbers(column.name, column.unit, column.missing_codes, allow_censored=True)
        if column.allows_non_numeric:
            parsed = ParsedValues(parsed.values)
        return parser.validate_values(column.name, parsed, "number")

    def describe_drift(self, parser: ColumnParser, column: Column, training: np.ndarray, new: np.ndarray) -> str:
        """Reject a sentinel, such as -999, that the training rows do not have."""
        if parser.options.missing is not None or (np.fmin.reduce(new) > -99 and np.fmax.reduce(new) < 999):
            return ""
        sentinels = [value for value in find_sentinels(np.append(training, new)) if value not in training]
        if not sentinels:
            return ""
        return (
            f"holds {format_number(sentinels[0])}, which looks like a missing-value code and is not in the training"
            f" rows. List it in missing or, if it is a value, set allow_unfamiliar: {column.name}."
        )


def is_declared_or_zero_padded(parser: ColumnParser, name: str) -> bool:
    """Return whether a column holds labels even if they are numerals: declared categories, or codes such as 02116."""
    if name in parser.table.declared_categories:
        return True
    head = parser.table.get_column(name)[:2000].drop_null()
    if head.type != "string" or not match_pattern(head, r"^0\d\d+$").any():
        return False
    return bool(match_pattern(head, r"^\d{3,}[A-Za-z]?$").mean() > 0.9)


def _starts_with_labels(raw: pa.ChunkedArray) -> bool:
    """Return whether the first rows of a long column are all labels, which avoids parsing the rest."""
    head = raw[:2000].drop_null()
    return len(raw) > 2000 and len(head) > 500 and not match_pattern(head, _NUMBER_OR_MISSING).any()


def _are_entry_errors(raw: pa.ChunkedArray, parsed: ParsedValues) -> bool:
    """Return whether the invalid values are errors in a numeric column: few rows, or few distinct words."""
    numbers = parsed.values[~np.isnan(parsed.values)]
    n_words = pc.count_distinct(raw.take(parsed.invalid_rows)).as_py()
    is_continuous = len(np.unique(numbers)) > MAX_DISCRETE_VALUES
    if not is_continuous and parsed.n_invalid >= max(2 * n_words + 1, 0.02 * len(numbers)):
        return False  # 0, 1, 2, 3+ are labels, although most of them are numbers.
    is_rare = parsed.n_invalid <= 0.1 * len(numbers)
    return bool(is_rare or (n_words <= 10 and parsed.n_invalid < len(numbers)) or (n_words <= 3 and is_continuous))


def _are_comments(raw: pa.ChunkedArray, parsed: ParsedValues) -> bool:
    """Return whether the invalid values are comments among continuous values. Unlike codes, they are lowercase."""
    is_continuous = len(np.unique(parsed.values[~np.isnan(parsed.values)])) > MAX_DISCRETE_VALUES
    if not is_continuous or parsed.n_invalid >= 2 * np.isfinite(parsed.values).sum():
        return False
    return bool(match_pattern(raw.take(parsed.invalid_rows), r"\p{Ll}{2}").mean() > 0.9)


def _is_all_missing(values: np.ndarray) -> bool:
    # Testing the first value avoids a pass over most columns.
    return bool(np.isnan(values[0]) and np.isnan(values).all())


class CategoricalType(ColumnType):
    """Unordered labels. This is the fallback for a column of no other type."""

    is_nominal = True

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn:
        is_distinct = not is_requested and is_mostly_distinct(parser, name)
        if is_distinct and (not is_repeating_code(parser, name) or is_personal(parser, name)):
            return InferredColumn(None, exclusion_reason="free_text")
        inferred = self.build_column(parser, name)
        levels = {level.lower() for level in inferred.column.levels} if inferred.column else set()
        if not is_requested and {"train", "test"} <= levels and len(levels) <= 3:
            return InferredColumn(None, exclusion_reason="predefined_split")
        assert inferred.column is not None
        return inferred._replace(column=replace(inferred.column, is_mostly_distinct=is_distinct))

    @staticmethod
    def build_column(parser: ColumnParser, name: str) -> InferredColumn:
        """Return the column as categorical, whatever its values."""
        declared = parser.table.declared_categories.get(name)
        labels = parser.parse_labels(name, declared.levels if declared else ())
        variants = labels.merged_variants
        notice = Notice("labels_merged", column=name, labels=variants[0]) if variants else None
        return InferredColumn(Column(name, "categorical", tuple(labels.levels)), labels.codes + 1, notice)

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        return parser.match_labels(column)

    def describe_drift(self, parser: ColumnParser, column: Column, training: np.ndarray, new: np.ndarray) -> str:
        """Reject a column that has far more unseen labels than the training frequencies predict."""
        n_unseen = (new < 0).sum()
        if n_unseen < 2:
            return ""
        unseen_fraction = n_unseen / (new != 0).sum()
        new_levels = parser.parse_labels(column.name).levels
        if column.n_tokens:  # New levels are normal in a high-cardinality column.
            indices = match_levels(new_levels, column.levels, parser.options.match_case)
            unseen_levels = [level for level, index in zip(new_levels, indices, strict=True) if index < 0]
            is_recoded = len(unseen_levels) >= _MIN_RECODED_LEVELS and (
                (unseen_fraction >= _MIN_RECODED_FRACTION and _has_new_format(column.levels, new_levels))
                or (unseen_fraction >= _MAX_UNSEEN_FRACTION and _are_respelled(column.levels, unseen_levels))
            )
        else:
            is_recoded = _exceeds_chance(unseen_fraction, np.bincount(training.astype(int))[1:])
        if not is_recoded:
            return ""
        return (
            f"holds {format_names(new_levels, 6)}, but training had {format_names(column.levels, 6)}, so"
            f" {unseen_fraction:.0%} of its values are unknown. Correct it or, to accept it, set allow_unfamiliar:"
            f" {column.name}."
        )


def _exceeds_chance(unseen_fraction: float, training_counts: np.ndarray) -> bool:
    """Return whether far more values are unseen than the Good-Turing estimate from ``training_counts`` predicts."""
    expected_fraction = (training_counts == 1).sum() / max(training_counts.sum(), 1)
    return bool(unseen_fraction >= _MAX_UNSEEN_FRACTION + 3 * expected_fraction)


def _has_new_format(training_levels: Sequence[str], new_levels: Sequence[str]) -> bool:
    """Return whether the new levels differ from the training levels in character classes or in how they start."""
    for substitutions in _FORMAT_SUBSTITUTIONS:
        training, new = pa.array(training_levels), pa.array(new_levels)
        for pattern, replacement in substitutions:
            training, new = (pc.replace_substring_regex(levels, pattern, replacement) for levels in (training, new))
        unseen_fraction = 1 - pc.mean(pc.is_in(new, training)).as_py()
        if _exceeds_chance(unseen_fraction, training.value_counts().field("counts").to_numpy()):
            return True
    return False


def _are_respelled(training_levels: Sequence[str], new_levels: Sequence[str]) -> bool:
    """Return whether nearly all new levels are training levels, apart from punctuation and leading zeros."""
    training, new = (
        pc.replace_substring_regex(pc.utf8_lower(pa.array(levels)), r"[^\pL\pM\pN]|0*(\d+)", r"\1")
        for levels in (training_levels, new_levels)
    )
    return bool(pc.mean(pc.is_in(new, training)).as_py() >= _MIN_RECODED_FRACTION)


class OrdinalType(ColumnType):
    """Ordered labels, encoded as their ranks from 0."""

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn | None:
        declared = parser.table.declared_categories.get(name)
        return self.build_column(parser, name, declared.levels) if declared and declared.is_ordered else None

    def build_column(self, parser: ColumnParser, name: str, levels: tuple[str, ...]) -> InferredColumn:
        """Return the column as ordinal, with `levels` in ascending order."""
        column = Column(name, "ordinal", levels)
        return InferredColumn(column, self.parse(parser, column))

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        codes = parser.match_labels(column)
        parser.reject_values(column.name, codes < 0, f"is not among its ordinal levels, {format_names(column.levels)}.")
        return np.where(codes == 0, np.nan, codes - 1)


class DateType(ColumnType):
    """Dates and times, encoded as days since 1970 in local time, and as the sine and cosine of calendar cycles."""

    has_primary_component = True

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn | None:
        if name in parser.table.declared_categories or not parser.has_dates(name):
            return None
        days = parser.validate_values(name, parser.parse_dates(name, local=True), "date", _FEATURE_REMEDY)
        return InferredColumn(Column(name, "date", components=self._select_components(days)), days)

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        return parser.validate_values(column.name, parser.parse_dates(column.name, local=True), "date")

    def format(self, value: float) -> str:
        timestamp = datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(value * 86_400))
        return f"{timestamp:%Y-%m-%d %H:%M:%S}".removesuffix(":00").removesuffix(" 00:00")

    def extract_component(self, values: np.ndarray, component: str) -> np.ndarray:
        if component == "days":
            return values
        cycle, function_name = component.split()
        period = CYCLE_DAYS[cycle]
        return getattr(np, function_name)(2 * np.pi * (values % period) / period).round(12)

    @staticmethod
    def _select_components(days: np.ndarray) -> tuple[str, ...]:
        """Return the time itself, and the cycles that the dates span at least once and vary within."""
        days = days[~np.isnan(days)]
        span = np.ptp(days)
        min_interval = np.diff(np.unique(np.floor(days))).min(initial=np.inf)
        is_used = {
            "season": span >= 360 and min_interval < 300,
            "weekday": span >= 14 and min_interval < 7,
            "hour": np.ptp(days % 1) > 0.05,
        }
        return ("days", *(f"{cycle} {term}" for cycle in CYCLE_DAYS if is_used[cycle] for term in ("sin", "cos")))


# Type inference tries the types in this order.
COLUMN_TYPES: dict[str, ColumnType] = {
    "ordinal": OrdinalType(),
    "date": DateType(),
    "numeric": NumericType(),
    "text": TextType(),
    "level_tokens": LevelTokensType(),
    "categorical": CategoricalType(),
}


def get_column_type(column: Column) -> ColumnType:
    return COLUMN_TYPES[column.type_name]
