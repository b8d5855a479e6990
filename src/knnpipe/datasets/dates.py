"""Parsing of dates and times into days since 1970.

Regular expressions first rewrite each supported format with a four-digit year in front, so that pandas never has to
guess the order of day and month, or the century.
"""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.datasets.numbers import AmbiguousValueError
from knnpipe.io.table import match_pattern

CYCLE_DAYS = {"season": 365.2425, "weekday": 7.0, "hour": 1.0}  # The period of each calendar cycle.
_MIN_DATE_FRACTION = 0.8  # Of the values in a column of dates.
_MONTH = r"((?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
# A date such as 01/02/2024 or 01/02/03, and the replacement that puts its year first under each date_order.
_ORDER_DEPENDENT = r"^(?P<a>\d{1,2})[-/.] ?(?P<b>\d{1,2})[-/.] ?(?P<c>\d{4}|\d{2})(?P<rest>[ T,].*)?$"
_ORDER_REPLACEMENTS = {"dmy": r"\3-\2-\1\4", "mdy": r"\3-\1-\2\4", "ymd": r"\1-\2-\3\4"}
# The pattern of each other format, and the replacement that puts its year first.
_FORMAT_REPLACEMENTS = (
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3"),
    (r"^(\d{1,2})[-/](\d{4})$", r"\2-\1-1"),
    (r"^(\d{4})[-/M](\d{2})$", r"\1-\2-1"),
    (r"^(\d{4})[- ]?W(\d\d?)$", r"\1-W\2-1"),
    (r"^(\d{4})[-/ ]Q([1-4])$", r"\1Q\2"),
    (r"^Q([1-4])[-/ ]?(\d{4})$", r"\2Q\1"),
    (rf"(?i)^(\d{{4}})[-/ ]{_MONTH}$", r"\1-\2-1"),
    (rf"(?i)^{_MONTH}(?:-|[ ]?')(\d{{2}})$", r"\2-\1-1"),
    (rf"(?i)^(\d{{1,2}})[-/ ]?{_MONTH}[-/ ]?(\d{{4}}|\d{{2}})([ ,].*)?$", r"\3-\2-\1\4"),
    (r"(?i)^(([01]?\d|2[0-3]):\d{2}(:\d{2}(\.\d+)?)?( ?[ap]m)?)$", r"1970-01-01 \1"),
    (r"^24:00(:00)?$", "1970-01-02"),
)
# Hours from UTC. CST is taken to be Chicago's, and IST is omitted as ambiguous.
_ZONE_HOURS = {"UTC|GMT|WET": 0, "BST|CET|WEST": 1, "CEST|EET": 2, "EEST": 3, "JST|KST": 9, "AEST": 10, "AEDT": 11}
_ZONE_HOURS |= {"EDT": -4, "EST|CDT": -5, "CST|MDT": -6, "MST|PDT": -7, "PST": -8}
_UTC_OFFSET = r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? ?(?P<offset>Z|[-+]\d\d:?(?:\d\d)?)$"
_ISO_WEEK = r"^\d{4}-W\d\d?-[1-7]$"
_AFTER_YEAR = r"(-\w+-\d+([ T,]|$))"
_UNAMBIGUOUS = (
    r"^\d{4}([-/.](0?[1-9]|1[0-2]|[A-Za-z]+)[-/.]\d{1,2}([ T_,].*)?|[- ]?Q[1-4])$"
    rf"|(?i)^([a-z]+,? )?(\d[\dstndrh.]* (of )?)?{_MONTH}[-., /]+(\d[\dstndrh]*,? )?\d{{4}}\b"
)
_UNKNOWN_ORDER_MESSAGE = "does not show the order of day, month and year. Set date_order to dmy, mdy or ymd."


def parse_dates(texts: pa.Array, order: str | None) -> np.ndarray:
    """Return days since 1970 in UTC, or NaN for a string that is not a date. `order` applies to 01/02/2024."""
    texts = _replace_zone_names(texts)
    if order:
        texts = pc.replace_substring_regex(texts, _ORDER_DEPENDENT, _ORDER_REPLACEMENTS[order])
    for pattern, replacement in _FORMAT_REPLACEMENTS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    # Two-digit years span 1940 to 2039, so a column with years on both sides of that cutoff is ambiguous.
    is_2030s = match_pattern(texts, rf"^3\d{_AFTER_YEAR}")
    if is_2030s.any() and match_pattern(texts, rf"^4\d{_AFTER_YEAR}").any():
        raise AmbiguousValueError(is_2030s, "could be in either century. Write years with four digits.")
    for century, decades in (("20", "[0-3]"), ("19", "[4-9]")):
        texts = pc.replace_substring_regex(texts, rf"^({decades}\d{_AFTER_YEAR})", rf"{century}\1")
    return _parse_unambiguous_dates(texts)


def parse_new_dates(texts: pa.Array, order: str | None) -> np.ndarray:
    """Like `parse_dates`, but reject a date that contradicts `order` or, if that is None, that depends on it."""
    if not (depends_on_order := match_pattern(texts, _ORDER_DEPENDENT)).any():
        return parse_dates(texts, None)
    days_by_order = {candidate: parse_dates(texts, candidate) for candidate in _ORDER_REPLACEMENTS}
    earliest = np.fmin.reduce(list(days_by_order.values()))
    if order:
        if (has_other_order := np.isnan(days_by_order[order]) & ~np.isnan(earliest)).any():
            problem = f"is not a date in the order {order}. Correct it, or set date_order."
            raise AmbiguousValueError(has_other_order, problem)
        return days_by_order[order]
    if (is_ambiguous := depends_on_order & (np.fmax.reduce(list(days_by_order.values())) > earliest)).any():
        raise AmbiguousValueError(is_ambiguous, _UNKNOWN_ORDER_MESSAGE)
    return earliest


def _parse_unambiguous_dates(texts: pa.Array) -> np.ndarray:
    strings = pd.Series(texts.to_numpy(zero_copy_only=False), dtype=object)
    is_date = match_pattern(texts, _UNAMBIGUOUS)
    days = np.full(len(strings), np.nan)
    # "mixed" is slow, so it only receives the strings that the other formats could not parse.
    for date_format, mask in (("%G-W%V-%u", match_pattern(texts, _ISO_WEEK)), ("ISO8601", is_date), ("mixed", is_date)):
        if (is_pending := np.isnan(days) & mask).any():
            with warnings.catch_warnings(action="ignore"):
                timestamps = pd.to_datetime(strings[is_pending], format=date_format, errors="coerce", utc=True)
            days[is_pending] = (timestamps - pd.Timestamp(0, tz="UTC").as_unit("us")) / pd.Timedelta(days=1)
    return days


def parse_offsets(texts: pa.Array) -> np.ndarray:
    """Return each time's UTC offset in days, or NaN if it has none."""
    offsets = pc.struct_field(pc.extract_regex(_replace_zone_names(texts), _UTC_OFFSET), "offset").to_pandas()
    return offsets.map({text: _parse_offset(text) for text in offsets.dropna().unique()}).to_numpy(float)


def _parse_offset(text: str) -> float:
    digits = text[1:].replace(":", "").ljust(4, "0")
    return (-1 if text[0] == "-" else 1) * (int(digits[:2]) + int(digits[2:]) / 60) / 24


def _replace_zone_names(texts: pa.Array) -> pa.Array:
    if match_pattern(texts, r":.* [A-Z]{3,4}$").any():
        for names, hours in _ZONE_HOURS.items():
            texts = pc.replace_substring_regex(texts, rf"(:.*) (?:{names})$", rf"\1 {hours:+03}:00")
    return texts


def are_compact_dates(numbers: np.ndarray) -> bool:
    """Return whether all numbers but NaN are dates written as 20200131."""
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers) or not 19000101 <= numbers[0] <= 20991231:
        return False
    is_year = np.isin(numbers // 10_000, range(1900, 2100))
    is_month = np.isin(numbers // 100 % 100, range(1, 13))
    is_day = np.isin(numbers % 100, range(1, 32))
    return bool((is_year & is_month & is_day).all())


def are_dates(texts: pa.Array) -> bool:
    """Return whether most strings are dates, under any order of day, month and year."""
    if not len(texts):
        return False
    orders = _ORDER_REPLACEMENTS if match_pattern(texts, _ORDER_DEPENDENT).any() else ["dmy"]
    try:
        return any(np.isfinite(parse_dates(texts, order)).mean() >= _MIN_DATE_FRACTION for order in orders)
    except AmbiguousValueError:
        return True


def infer_date_order(texts: pa.Array) -> str | None:
    """Return the order that dates such as 25/03/2024 imply, or None if no date depends on the order."""
    if not (depends_on_order := match_pattern(texts, _ORDER_DEPENDENT)).any():
        return None
    dates = texts.filter(depends_on_order)
    fields = pc.extract_regex(dates, _ORDER_DEPENDENT)
    first, second, third = (fields.field(name).cast("int64").to_numpy() for name in "abc")
    n_day_first = (first > 12).sum()
    if (first > 31).mean() > 0.2:
        return "ymd"
    if (second > 12).sum() > n_day_first:
        return "mdy"
    # In 20-01-10 the year could be first. It is taken to be last only if the last field varies least.
    is_year_last = third.max() > 31 or np.ptp(third) <= np.ptp(first)
    # Without a day over 12, either the order makes no difference, or dots imply that the day is first.
    if is_year_last and (n_day_first or (first == second).all() or match_pattern(dates, r"^\d+\.").all()):
        return "dmy"
    example = np.flatnonzero(depends_on_order)[(first != second).argmax()]
    raise AmbiguousValueError(np.arange(len(texts)) == example, _UNKNOWN_ORDER_MESSAGE)
