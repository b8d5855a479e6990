"""`ColumnParser`: parses the raw columns of a table as numbers, dates or labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.datasets import dates, numbers
from knnpipe.datasets.dataset import Labels
from knnpipe.datasets.schema import Column
from knnpipe.errors import DataError, shorten_text
from knnpipe.io.table import ReadOptions, Table, match_pattern
from knnpipe.utils.labels import (
    INTEGER_PATTERN,
    MISSING_MARKERS,
    LabelNormalization,
    match_levels,
    normalize_label,
    normalize_name,
    strip_label,
)
from knnpipe.utils.limits import MAX_ABS_VALUE

_MISSING_SYMBOLS = r"^[.*_?#…–—-]+$"  # These are missing among numbers or dates, but not among labels.
_UNAMBIGUOUS_DECIMAL = r"[.,](\d\d?|\d{4,})$|^-?0[.,]"  # The separator cannot be a thousands separator.
_CENSORING_PREFIX = r"^[<>≤≥]=?\s*"
_DECIMAL_SAMPLE_SIZE = 20_000  # The number of values that are searched for decimal commas.
_MAX_DAYLIGHT_SAVING_SHIFT = 1.01 / 24  # In days.


class ParsedValues(NamedTuple):
    """The values of a column, and the rows that failed to parse."""

    values: np.ndarray  # NaN where a value is missing or invalid.
    invalid_rows: np.ndarray = np.empty(0, int)

    @property
    def n_invalid(self) -> int:
        return len(self.invalid_rows)


class ColumnParser:
    """Parses the columns of a table, under the user's options and each column's own conventions.

    Parameters
    ----------
    table : Table
        The raw columns.
    options : ReadOptions
        The user's settings, which override any detected convention.
    detected_options : ReadOptions, optional
        For new rows, the decimal separators, date orders and UTC offsets of the training columns, so that no value
        depends on another row. Without it, the table is the training table: its conventions are inferred from each
        column's values, and recorded in the attribute of this name.
    """

    def __init__(self, table: Table, options: ReadOptions, detected_options: ReadOptions | None = None) -> None:
        self.table = table
        self.options = options
        self.is_training = detected_options is None
        self.detected_options = detected_options or ReadOptions(header=table.has_header, separator=table.separator)
        missing = options.missing
        self.missing_markers = MISSING_MARKERS if missing is None else {"", *map(normalize_name, missing)}

    def make_error(self, name: str, row: int, problem: str) -> DataError:
        """Return an error that gives the location and the text of a value, followed by `problem`."""
        value = self.table.get_column(name)[int(row)].as_py()
        return DataError(f"{self.table.format_location(row, name)}: {shorten_text(str(value or ''), 60)!r} {problem}")

    def reject_values(self, name: str, is_invalid: np.ndarray, problem: str, rows: np.ndarray | None = None) -> None:
        """Raise `make_error` for the first invalid value, if any. The mask covers `rows`, by default all of them."""
        if is_invalid.any():
            first = int(is_invalid.argmax())
            raise self.make_error(name, first if rows is None else rows[first], problem)

    def validate_values(self, name: str, parsed: ParsedValues, expected: str, remedy: str = "") -> np.ndarray:
        """Return the parsed values, or raise an error if one is too large or is not an `expected`, such as "date"."""
        if parsed.n_invalid:
            others = f" ({parsed.n_invalid - 1:,} more values are not either)" if parsed.n_invalid > 1 else ""
            problem = f"is not a {expected}{others}. Correct it, or list it in missing if it means no value{remedy}."
            raise self.make_error(name, parsed.invalid_rows[0], problem)
        problem = f"is infinite or beyond {MAX_ABS_VALUE:g}. Correct it, or list it in missing."
        self.reject_values(name, np.abs(parsed.values) > MAX_ABS_VALUE, problem)
        return parsed.values

    def _encode_distinct(self, name: str) -> tuple[pa.Array, np.ndarray]:
        """Return a column's distinct strings, trimmed, and each row's index into them."""
        encoded = self.table.get_column(name).dictionary_encode("encode").combine_chunks()
        texts = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string()).fill_null(""))
        return texts, encoded.indices.to_numpy()

    def _parse_distinct(self, name: str, parse: Callable[[pa.Array], np.ndarray]) -> ParsedValues:
        """Apply `parse` to a column's distinct strings, and expand the result to its rows."""
        texts, indices = self._encode_distinct(name)
        try:
            values = parse(texts)
        except numbers.AmbiguousValueError as error:
            raise self.make_error(name, int(np.argmax(indices == error.index)), str(error)) from None
        markers = pa.array({*MISSING_MARKERS, *self.missing_markers, "none"})
        is_missing = pc.is_in(pc.utf8_lower(texts), markers).to_numpy(zero_copy_only=False)
        is_missing |= match_pattern(texts, _MISSING_SYMBOLS)
        is_invalid = np.isnan(values) & ~is_missing
        return ParsedValues(np.where(is_missing, np.nan, values)[indices], np.flatnonzero(is_invalid[indices]))

    def parse_numbers(
        self, name: str, unit: str = "", sentinels: Collection[float] = (), allow_censored: bool = False
    ) -> ParsedValues:
        """Parse a column as numbers, each of which may be followed by `unit`.

        The `sentinels` become NaN. With `allow_censored`, a value such as `<0.41` is parsed as its bound.
        """

        def parse_texts(texts: pa.Array) -> np.ndarray:
            if allow_censored:
                texts = pc.replace_substring_regex(texts, _CENSORING_PREFIX, "")
            texts, factors = numbers.split_unit(texts, unit)
            return numbers.parse_numbers(texts, partial(self._choose_decimal, name)) * factors

        values = self._cast_numbers(name)
        parsed = self._parse_distinct(name, parse_texts) if values is None else ParsedValues(values)
        configured = [float(text) for text in self.missing_markers if re.fullmatch(r"[+-]?(\d+\.?\d*|inf)", text)]
        if missing_values := [*configured, *sentinels]:
            return parsed._replace(values=np.where(np.isin(parsed.values, missing_values), np.nan, parsed.values))
        return parsed

    def _cast_numbers(self, name: str) -> np.ndarray | None:
        """Return a column's numbers by a fast cast, or None if they are formatted or their separator is ambiguous."""
        raw = self.table.get_column(name)
        if raw.type != pa.string():
            return raw.cast(pa.float64(), safe=False).to_numpy()
        decimal = "." if _contains_substring(raw, ".") else "," if _contains_substring(raw, ",") else None
        values = _cast_with_missing(pc.replace_substring(raw, ",", ".") if decimal == "," else raw)
        if values is None or decimal is None:
            return values
        if decimal == "." and self._may_have_thousands_points:
            return None
        if self.options.decimal or not self.is_training:
            return values if decimal == (self.options.decimal or self._get_training_decimal(name)) else None
        is_unambiguous = match_pattern(raw[:200], _UNAMBIGUOUS_DECIMAL).any()
        if is_unambiguous or ((decimal, self.table.separator) == (".", ",") and not self._has_decimal_commas):
            self.detected_options.decimals[name] = decimal
            return values
        return None

    def _choose_decimal(self, name: str, strings: numbers.NumberStrings, ambiguous: pa.Array) -> str | None:
        """Return the decimal separator for a column's `ambiguous` values, such as 1,234, or None if it is unknown."""
        if self.options.decimal:
            return self.options.decimal
        decimal = strings.find_required_decimal()
        delimiter = self.table.separator
        if not self.is_training:
            expected = self._get_training_decimal(name)
            if expected and delimiter == (self.detected_options.separator or ","):
                return expected if decimal in (None, expected) else None
            # In another CSV dialect, no thousands separator is assumed, so each string has one possible value.
            if not decimal and self._may_have_thousands_points and match_pattern(ambiguous, "[.]").any():
                return None
            decimal = decimal or ("." if delimiter == "," else expected)
            return decimal if decimal and match_pattern(ambiguous, f"[{decimal}]").all() else None
        if not decimal and len(ambiguous):
            suggests_point = delimiter == "," or (delimiter != ";" and not match_pattern(ambiguous, ",").any())
            decimal = "." if suggests_point and not self._has_decimal_commas else strings.infer_decimal_from_grouping()
        if decimal:
            self.detected_options.decimals[name] = decimal
        return decimal

    def _get_training_decimal(self, name: str) -> str | None:
        default = "." if self.detected_options.separator in (",", None) else None
        return self.detected_options.decimals.get(name) or self.detected_options.decimal or default

    @property
    def _may_have_thousands_points(self) -> bool:
        """Whether these are new rows in another CSV dialect than training's, and have decimal commas."""
        is_other_dialect = self.table.separator != (self.detected_options.separator or ",")
        return not (self.is_training or self.options.decimal) and is_other_dialect and self._has_decimal_commas

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether the first rows have many numbers with a decimal comma. This can cause an error, never a value."""
        n_rows = _DECIMAL_SAMPLE_SIZE // len(self.table.names) + 20
        chunks = [chunk for raw in self.table.columns if raw.type == pa.string() for chunk in raw[:n_rows].chunks]
        strings = numbers.normalize_numbers(pa.chunked_array(chunks, pa.string()).unique())
        return bool((strings.allows_comma & ~strings.allows_point).sum() > numbers.MAX_DISCRETE_VALUES)

    def has_dates(self, name: str) -> bool:
        """Return whether a column holds dates or times of day, judging mainly by its first 100 values."""
        raw = self.table.get_column(name)
        head = (raw[:1000] if raw.null_count < 900 else raw).drop_null()[:100]
        if raw.type == pa.string():
            texts = pc.utf8_trim_whitespace(head.combine_chunks())
            texts = texts.filter(pc.invert(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_MARKERS))))
            head_values = numbers.parse_plain_numbers(texts)
        else:
            head_values = head.to_numpy() * 1.0
        if head_values is not None:
            return dates.are_compact_dates(head_values) and dates.are_compact_dates(self.parse_numbers(name).values)
        if match_pattern(texts, numbers.DURATION_PATTERN).all() and _are_durations(self._encode_distinct(name)[0]):
            return False
        return dates.are_dates(texts)

    def parse_dates(self, name: str, local: bool = False) -> ParsedValues:
        """Parse a column as days since 1970 in UTC or, with `local`, in each value's local time."""
        detected = self.detected_options

        def parse_texts(texts: pa.Array) -> np.ndarray:
            order = self.options.date_order or detected.date_orders.get(name) or detected.date_order
            if self.is_training and not order and (order := dates.infer_date_order(texts)):
                detected.date_orders[name] = order
            days = dates.parse_dates(texts, order) if self.is_training else dates.parse_new_dates(texts, order)
            offsets = dates.parse_offsets(texts)
            if self.is_training and name not in detected.zones:
                has_offset = ~np.isnan(days + offsets)
                detected.zones[name] = tuple(np.unique(offsets[has_offset]).tolist())
                if has_offset.any():
                    detected.utc_offsets[name] = float(offsets[has_offset][days[has_offset].argmax()])
            return self._apply_time_zone(name, days, offsets, local)

        return self._parse_distinct(name, parse_texts)

    def _apply_time_zone(self, name: str, days: np.ndarray, offsets: np.ndarray, local: bool) -> np.ndarray:
        """Express a time that has no UTC offset, or that of another time zone, in the training time zone."""
        latest_offset = self.detected_options.utc_offsets.get(name, 0)
        training_offsets = self.detected_options.zones.get(name)
        if training_offsets == ():  # The training times were naive.
            return days + np.nan_to_num(offsets)
        utc_days = np.where(np.isnan(offsets), days - latest_offset, days)
        if training_offsets is None or not local:  # Model formats 1 to 3 took the time of day in UTC.
            return utc_days
        is_adjacent = np.abs(offsets - latest_offset) < _MAX_DAYLIGHT_SAVING_SHIFT
        is_daylight_saving = is_adjacent & (offsets != 0) & (latest_offset != 0)
        return utc_days + np.where(np.isin(offsets, training_offsets) | is_daylight_saving, offsets, latest_offset)

    def get_raw_labels(self, name: str) -> Labels:
        """Return a column's strings as written. Only an empty string is missing."""
        texts, indices = self._encode_distinct(name)
        levels = texts.to_pylist()
        codes = np.array([code if text else -1 for code, text in enumerate(levels)], np.int32)
        return Labels(codes[indices], levels, [])

    def parse_labels(self, name: str, declared_levels: Collection[str] = ()) -> Labels:
        """Parse a column as labels, merging variants of a label. `declared_levels` are never missing or merged."""
        distinct, indices = self._encode_distinct(name)
        texts = [strip_label(text) for text in distinct.to_pylist()]
        is_missing = self._find_missing_labels(name, texts, [*declared_levels, *_find_markers_used_as_labels(texts)])
        differ_in_case = len({level.casefold() for level in declared_levels}) < len(declared_levels)
        present = [text for text, missing in zip(texts, is_missing, strict=True) if not missing]
        normalization = LabelNormalization.from_labels(present, differ_in_case or self.options.match_case)
        return _merge_variants(texts, {text: normalize_label(text, normalization) for text in present}, indices)

    def match_labels(self, column: Column) -> np.ndarray:
        """Return each row's 1-based index into `column.levels`, with 0 for missing and -1 for an unseen label."""
        distinct, indices = self._encode_distinct(column.name)
        texts = [strip_label(text) for text in distinct.to_pylist()]
        is_missing = self._find_missing_labels(column.name, texts, column.levels)
        matches = np.array(match_levels(texts, column.levels, self.options.match_case), int)
        return np.select([is_missing, matches >= 0], [0, matches + 1], -1)[indices]

    def _find_missing_labels(self, name: str, texts: list[str], levels: Collection[str]) -> np.ndarray:
        markers = set(self.missing_markers) & {text.casefold() for text in texts}
        if markers:  # Normalizing many levels is slow.
            markers -= set(map(normalize_name, levels))
        may_have_nan = self.table.get_column(name).type != pa.string()
        return np.array([text.casefold() in markers or (may_have_nan and text == "nan") for text in texts], bool)


def _contains_substring(raw: pa.ChunkedArray, substring: str) -> bool:
    # Searching the first rows separately usually avoids a pass over the column.
    return any(pc.any(pc.match_substring(rows, substring)).as_py() for rows in (raw[:50], raw[50:]))


def _cast_with_missing(raw: pa.ChunkedArray) -> np.ndarray | None:
    """Like `parse_plain_numbers`, but allow surrounding spaces and the most common missing-value markers."""
    if (values := numbers.parse_plain_numbers(raw)) is not None:
        return values
    trimmed = pc.ascii_trim_whitespace(raw)
    is_missing = pc.is_in(trimmed, pa.array(["", "NA", "N/A", "?", "NULL", "null"]))
    return numbers.parse_plain_numbers(pc.if_else(is_missing, pa.scalar(None, pa.string()), trimmed))


def _are_durations(texts: pa.Array) -> bool:
    """Return whether strings such as 18:00 cannot be times of day, which end at 24:00 and share one format."""
    has_two_formats = match_pattern(texts, r"^\d+:\d+$").any() and match_pattern(texts, r":.*:").any()
    return bool(has_two_formats or match_pattern(texts, r"^(2[5-9]|[3-9]\d|\d{3,}):|^24:.*[1-9]|^\d+:\d+\.").any())


def _find_markers_used_as_labels(texts: list[str]) -> list[str]:
    """Return the missing-value markers that the other labels show to be values: a minus sign, or sodium."""
    minus_signs = ["-", "--", "–"] if "+" in texts else []
    has_sodium = "Na" in texts and {"Mg", "Ca", "Fe", "Cl", "K"} & set(texts)
    return [*minus_signs, "na"] if has_sodium else minus_signs


def _merge_variants(texts: list[str], keys: dict[str, str], indices: np.ndarray) -> Labels:
    """Make one level of the `texts` that share a key. A text without a key is missing, and `indices` selects rows."""
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, np.bincount(indices, minlength=len(texts)), strict=True):
        if text in keys:
            is_number = INTEGER_PATTERN.fullmatch(text) and text[0] != "0"
            variants[keys[text]][keys[text] if is_number else text] += int(count)
    sorted_keys = sorted(variants, key=_get_sort_key)
    codes = {key: code for code, key in enumerate(sorted_keys)}
    return Labels(
        codes=np.array([codes[keys[text]] if text in keys else -1 for text in texts], np.int32)[indices],
        # The most frequent variant, with ties broken alphabetically.
        levels=[max(sorted(variants[key]), key=variants[key].__getitem__) for key in sorted_keys],
        merged_variants=[list(variants[key]) for key in sorted_keys if len(variants[key]) > 1],
    )


def _get_sort_key(label: str) -> tuple[int, Decimal | str]:
    """Sort numbers by value, before all other labels."""
    return (0, Decimal(label)) if re.fullmatch(r"-?\d+(\.\d+)?", label) else (1, label)
