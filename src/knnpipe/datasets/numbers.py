"""Parsing of formatted numbers, and detection of sentinels such as -999 that encode a missing value.

The formats include 1,234.5 and 1.234,5, 1 234, $12, 12%, (12), −12, 1.2M and 3:41:07.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.io.table import match_pattern

DURATION_PATTERN = r"^(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>[0-5]\d(?:\.\d+)?)$"
MAGNITUDE_UNIT = "K, M, B, T"  # The `Column.unit` of numbers that have these suffixes.
MAX_DISCRETE_VALUES = 12  # A column with more distinct numbers counts as continuous.
_MAX_SENTINELS = 4  # At each end of a column's range.
_GROUP_SEPARATOR = r"[ \x{a0}\x{202f}\x{2009}'’]"
# Formatted with the thousands separator and the decimal separator.
_NUMBER_TEMPLATE = r"^[+-]?((\d+|[1-9]\d{{0,2}}({0}\d{{2,3}})*{0}\d{{3}})({1}\d*)?|{1}\d+)([eE][+-]?\d+)?$"
_CURRENCIES = "$€£¥₹"
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_NUMBER_WITH_UNIT = re.compile(r"[-+−]?\d[\d.,]*\s*((?:[^\W\d_]|[°℃℉])(?:[^\W\d]|[°/ ]){0,11})")


class AmbiguousValueError(Exception):
    """A string has two interpretations. `index` is that of the first string that `mask` selects."""

    def __init__(self, mask: np.ndarray, problem: str) -> None:
        super().__init__(problem)
        self.index = int(mask.argmax())


class NumberStrings(NamedTuple):
    """Strings without currency symbols, percent signs or spaces, and the decimal separators that each one allows."""

    texts: pa.Array
    allows_point: np.ndarray
    allows_comma: np.ndarray

    def find_required_decimal(self) -> str | None:
        """Return the decimal separator, if some strings require it and none requires the other."""
        requires_point = (self.allows_point & ~self.allows_comma).any()
        requires_comma = (self.allows_comma & ~self.allows_point).any()
        if requires_point == requires_comma:
            return None
        return "." if requires_point else ","

    def infer_decimal_from_grouping(self) -> str | None:
        """Return the decimal separator of a column such as 722, 950, 2,517, in which a separator starts at 1,000."""
        has_point, has_comma = (match_pattern(self.texts, f"[{separator}]").any() for separator in ".,")
        if has_point == has_comma or match_pattern(self.texts, r"^[1-9]\d\d$").sum() < 3:
            return None
        return "," if has_point else "."


def normalize_numbers(texts: pa.Array) -> NumberStrings:
    """Remove all formatting but points and commas, and write negative numbers with a leading hyphen."""
    if (is_full_width := match_pattern(texts, "[０-９]")).any():
        texts = pc.if_else(is_full_width, pc.utf8_normalize(texts, "NFKC"), texts)
    texts = pc.replace_substring_regex(texts, rf"\s*[{_CURRENCIES}%]\s*|\x{{200b}}", "")
    texts = pc.utf8_trim(texts, " \t\xa0\u202f'\"")
    texts = pc.replace_substring_regex(texts, r"^(?:[−–](.+)|\((.+)\)|(..+)-)$", r"-\1\2\3")
    if (is_grouped := match_pattern(texts, rf"^[+-]?\d{{1,3}}({_GROUP_SEPARATOR}\d{{3}})+([.,]\d+)?$")).any():
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, _GROUP_SEPARATOR, ""), texts)
    is_infinite = match_pattern(texts, r"(?i)^[+-]?inf(inity)?$")
    allows_point = match_pattern(texts, _NUMBER_TEMPLATE.format(",", r"\.")) | is_infinite
    allows_comma = match_pattern(texts, _NUMBER_TEMPLATE.format(r"\.", ",")) | is_infinite
    return NumberStrings(texts, allows_point, allows_comma)


def infer_unit(texts: pa.Array) -> str:
    """Return the unit that follows most of the numbers, as in `12.5 kg`, or "" if there is no single unit."""
    counts = Counter(match[1] for text in texts.to_pylist() if (match := _NUMBER_WITH_UNIT.fullmatch(text.strip())))
    return next(iter(counts)) if len(counts) == 1 and counts.total() > max(len(texts) / 2, 3) else ""


def has_magnitudes(texts: pa.Array) -> bool:
    """Return whether distinct strings are numbers such as 950, 424K and 1.2M. A suffix that all have is a unit."""
    suffixes = pc.extract_regex(texts, r"^\PL*\d ?(?P<suffix>\pL*)\PL*$").drop_null().field("suffix")
    distinct = {suffix.replace("k", "K") for suffix in suffixes.unique().to_pylist()}
    is_varied = len(suffixes) > MAX_DISCRETE_VALUES and len(distinct) > 1
    return is_varied and distinct <= {"", *_MAGNITUDES} and bool(distinct & {"K", "M"})


def split_unit(texts: pa.Array, unit: str) -> tuple[pa.Array, np.ndarray | float]:
    """Return the strings without `unit`, and the factor by which it multiplies each."""
    if unit != MAGNITUDE_UNIT:
        return pc.replace_substring_regex(texts, rf"\s*\Q{unit}\E$", "") if unit else texts, 1.0
    factors = np.select([match_pattern(texts, suffix) for suffix in _MAGNITUDES], list(_MAGNITUDES.values()), 1.0)
    return pc.replace_substring_regex(texts, rf"(\d) ?[{''.join(_MAGNITUDES)}](\PL*)$", r"\1\2"), factors


def parse_plain_numbers(texts: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """Return strings cast to float64, with NaN for nulls, or None if any of them is not an unformatted number."""
    try:
        texts[:50].cast(pa.float64())  # A failing cast still tries every value, so fail early.
        return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def parse_numbers(texts: pa.Array, choose_decimal: Callable[[NumberStrings, pa.Array], str | None]) -> np.ndarray:
    """Return the value of each string, or NaN if it is not a number. Durations are in seconds.

    Only strings such as 1,234 and 1.234 are ambiguous. `choose_decimal` receives all strings and the ambiguous ones,
    and returns the decimal separator, or None if it is unknown.
    """
    if (is_duration := match_pattern(texts, DURATION_PATTERN)).any():
        values = parse_numbers(pc.if_else(is_duration, "", texts), choose_decimal)
        return np.where(is_duration, _parse_durations(pc.if_else(is_duration, texts, "0:00")), values)
    numbers = normalize_numbers(texts)
    is_ambiguous = numbers.allows_point & numbers.allows_comma & match_pattern(numbers.texts, "[.,]")
    decimal = choose_decimal(numbers, numbers.texts.filter(is_ambiguous))
    if is_ambiguous.any() and not decimal:
        problem = "could have a decimal or a thousands separator. Set decimal to '.' or ','."
        raise AmbiguousValueError(is_ambiguous, problem)
    plain = pc.if_else(
        (numbers.allows_comma & ~numbers.allows_point) | (is_ambiguous & (decimal == ",")),
        pc.replace_substring(pc.replace_substring(numbers.texts, ".", ""), ",", "."),
        pc.replace_substring(numbers.texts, ",", ""),
    )
    plain = pc.if_else(numbers.allows_point | numbers.allows_comma, plain, pa.scalar(None, pa.string()))
    values = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_percent = match_pattern(texts, "%")
    _check_single_unit(texts, values, is_percent)
    return values / np.where(is_percent, 100, 1)


def _parse_durations(texts: pa.Array) -> np.ndarray:
    fields = pc.extract_regex(texts, DURATION_PATTERN).flatten()
    hours, minutes, seconds = (pc.utf8_lpad(field, 1, "0").cast(pa.float64()).to_numpy() for field in fields)
    return 3600 * hours + 60 * minutes + seconds


def _check_single_unit(texts: pa.Array, values: np.ndarray, is_percent: np.ndarray) -> None:
    is_number = ~np.isnan(values)
    if is_number.mean() < 0.5:
        return
    if (is_percent & is_number).any() and (lacks_percent := ~is_percent & (np.abs(values) > 1)).any():
        raise AmbiguousValueError(lacks_percent, "has no %, but other values do. Use one format for all of them.")
    if match_pattern(texts, f"[{_CURRENCIES}]").any():
        masks = [mask for symbol in _CURRENCIES if (mask := match_pattern(texts, f"[{symbol}]") & is_number).any()]
        if len(masks) > 1:
            problem = "is in another currency than other values. Convert them to one, or list the column in ignore."
            raise AmbiguousValueError(min(masks, key=np.count_nonzero), problem)


def find_sentinels(values: np.ndarray) -> tuple[float, ...]:
    """Return the numbers that encode a missing value: conventional codes, extreme and far from the other values."""
    sentinels: list[float] = []
    for sign, extreme in ((-1, np.fmin.reduce(values)), (1, np.fmax.reduce(values))):
        if not _is_conventional_sentinel(extreme):
            continue
        remaining = values[~np.isnan(values) & ~np.isin(values, sentinels)]
        outermost = np.unique(remaining)[::-sign][:_MAX_SENTINELS].tolist()
        candidates = list(takewhile(_is_conventional_sentinel, outermost))
        while candidates and not _are_isolated(candidates, remaining):
            candidates.pop()
        sentinels += candidates
    return tuple(sentinels)


def _is_run_of_nines(value: float) -> bool:
    return bool(re.fullmatch(r"-9+[789](\.9+)?|99+[789](\.9+)?", f"{value:.12g}"))


def _is_conventional_sentinel(value: float) -> bool:
    return _is_run_of_nines(value) or (value <= -200 and value % 100 == 0)


def _are_isolated(candidates: list[float], values: np.ndarray) -> bool:
    """Return whether `candidates`, ordered from the outermost, are too far from the other values to be real."""
    innermost = candidates[-1]
    others = values[~np.isin(values, candidates)]
    fraction = 1 - len(others) / len(values)
    if not len(others) or not np.ptp(others) or fraction > (0.5 if innermost > 0 else 0.95):
        return False
    if len(values) - len(others) == 1 and not (_is_run_of_nines(innermost) and innermost <= -999):
        return False
    relative_distance = np.abs(others - innermost).min() / np.ptp(others)
    if len(np.unique(others[:5000])) <= MAX_DISCRETE_VALUES:  # A price list may well end in 999.
        return bool(relative_distance > (5 if _is_run_of_nines(innermost) and innermost < 0 else 20))
    if innermost < 0 <= others.min() and fraction > 0.005:
        return bool(_is_run_of_nines(innermost) or relative_distance > 0.1)
    return bool(relative_distance > (5 if innermost > 0 else 2))
