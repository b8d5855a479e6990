"""Find a time index, or a row order, along which the target is autocorrelated.

A random split of such data measures interpolation between known times, which overestimates the accuracy on later rows.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from knnpipe.datasets.dataset import ROW_ORDER
from knnpipe.model_selection.split_inference.probe import MAX_PROBE_ROWS, Probe
from knnpipe.model_selection.split_inference.variables import Variable, correlate_rows, encode_column, factorize_values

_MIN_AUTOCORRELATION = 0.25

# Time columns.
_TIME_NAME = re.compile(  # Plurals, such as hours, are durations.
    r"(?i)(t|(elapsed[\W_]?)?time|elapsed|time[\W_]?(stamp|step|point)s?|date([\W_]?time)?|step|tick|period"
    r"|year|yr|quarter|month|week|day|hour)"
    r"([\W_]*(index|idx|id|no|num|number)|[\W_]+([mun]?s|sec(ond)?s?|min(ute)?s?|h|hrs?|hours?|d|days?)\W?)?"
)
_ATTRIBUTE_DATE_NAME = re.compile(  # Dates other than the time of observation.
    r"(?i)birth|born|(?<![a-z])dob(?![a-z])|built|founded|expir|death|hire|join|sign.?up|manufactur"
)
_CALENDAR_NAMES = ("year|yr", "quarter|qtr", "month|mnth|mo", "week", "day", "hour|hr")
_MIN_TIMES = 20
_MAX_TIME_FRACTION = 0.5  # Of the rows, for a single time. More would leave too few test rows.
_MAX_SERIES_COLUMNS = 5
_MIN_MEAN_SERIES_LENGTH = 10
_MIN_PANEL_DENSITY = 0.6
_MAX_ROWS = 30_000

# Row order.
_MIN_ROWS = 50
_MIN_SMOOTH_AUTOCORRELATION = 0.9
_MIN_RESIDUAL_AUTOCORRELATION = 0.4
_MIN_BLOCK_RATIO = 1.1  # The loss ratio at which contiguous blocks become candidate groups.
_MIN_DECISIVE_RATIO = 1.5  # The loss ratio that selects an ordered split even without autocorrelated residuals.
_MAX_RUNS_PER_VALUE = 1.2


class TimeIndex(NamedTuple):
    """An inferred time for each row."""

    names: tuple[str, ...]  # Its source columns, coarsest first. The row order has none.
    values: np.ndarray

    @property
    def name(self) -> str:
        return ", ".join(self.names) or ROW_ORDER


def find_time_index(columns: Sequence[Variable], dates: Mapping[str, np.ndarray], target: Variable) -> TimeIndex | None:
    """Return the first time index along which the target is autocorrelated, overall or within each series."""
    for time in _generate_time_indices(columns, dates):
        time_codes = pd.factorize(time.values, sort=True)[0]
        counts = np.bincount(time_codes.clip(0))  # Rows without a time are split with the earliest.
        if len(counts) < _MIN_TIMES or counts.max() > _MAX_TIME_FRACTION * len(time_codes):
            continue
        rows = np.argsort(time_codes, kind="stable")[np.count_nonzero(time_codes < 0) :][-_MAX_ROWS:]
        steps = factorize_values(time_codes[rows])
        targets = _encode_ranks(target.take(rows))
        # An irregular number, such as a car's model year, may only set a trend, so remove a cubic trend first.
        if time.name not in dates and not _is_regularly_sampled(time.values):
            powers = np.vander(pd.Series(steps).rank(pct=True), 4)
            targets = (targets - powers @ np.linalg.lstsq(powers, targets)[0]).round(9)
        other_columns = [column for column in columns if column.name not in time.names]
        for series in _generate_series(other_columns, rows):
            # A number may be a measurement, so its series must form a panel, with about one row per series and time.
            panel_size = max(len(rows), (series.max() + 1) * (steps.max() + 1))
            density = len(np.unique(series * len(rows) + steps)) / panel_size
            is_plausible = time.name in dates or not series.any() or density > _MIN_PANEL_DENSITY
            if is_plausible and _is_autocorrelated(targets, steps, series):
                return time
    return None


def _generate_time_indices(columns: Sequence[Variable], dates: Mapping[str, np.ndarray]) -> Iterator[TimeIndex]:
    """Yield the date columns, the combination of calendar columns, and the numeric columns named like a time."""
    for name, values in dates.items():
        if not _ATTRIBUTE_DATE_NAME.search(name):
            yield TimeIndex((name,), values)
    numeric = [column for column in columns if not column.is_categorical]
    calendar = [column for unit in _CALENDAR_NAMES for column in numeric if re.fullmatch(unit, column.name, re.I)]
    if len(calendar) > 1:
        table = np.column_stack([column.values for column in calendar])
        ranks = np.unique(table, axis=0, return_inverse=True)[1].ravel()
        yield TimeIndex(tuple(column.name for column in calendar), np.where(np.isnan(table).any(axis=1), np.nan, ranks))
    for column in numeric:
        if _TIME_NAME.fullmatch(column.name) and not _is_cyclic(column):
            yield TimeIndex((column.name,), column.values)


def _is_cyclic(column: Variable) -> bool:
    """Return whether the column is a position within a cycle, such as the hour of the day."""
    if not re.fullmatch("|".join(_CALENDAR_NAMES[1:]), column.name, re.I):
        return False
    values = column.values[~np.isnan(column.values)]
    return bool(len(values) > 2 * len(np.unique(values)) and values.min() <= 1 and values.max() <= 53)


def _is_regularly_sampled(times: np.ndarray) -> bool:
    """Return whether the times are mostly evenly spaced, with about one row each."""
    unique_times = np.unique(times[~np.isnan(times)])
    intervals = np.diff(unique_times)
    return bool(len(unique_times) > 0.9 * len(times) and np.isclose(intervals, np.median(intervals), 0.1).mean() > 0.75)


def _generate_series(columns: Sequence[Variable], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield candidate series codes: those of a single series, of each discrete column, and of each pair."""
    yield np.zeros(len(rows), int)
    keys: list[np.ndarray] = []
    for column in sorted(columns, key=lambda column: not column.is_categorical):
        if len(keys) < _MAX_SERIES_COLUMNS and not (column.values[rows[:200]] % 1 > 0).any():
            codes = factorize_values(column.values[rows])
            if 0 < codes.max() < len(rows) / _MIN_MEAN_SERIES_LENGTH:
                keys.append(codes)
    yield from keys
    yield from (factorize_values(first * len(rows) + second) for first, second in combinations(keys, 2))


def _is_autocorrelated(targets: np.ndarray, steps: np.ndarray, series: np.ndarray) -> bool:
    """Pair each row with a random row of its series' next time, and test their correlation about the series' mean."""
    keys = factorize_values(series * len(steps) + steps)
    order, counts = np.argsort(keys, kind="stable"), np.bincount(keys)
    rows = np.flatnonzero(keys < keys.max())
    next_keys = keys[rows] + 1
    offsets = np.random.default_rng(0).integers(counts[next_keys])
    next_rows = order[(np.cumsum(counts) - counts)[next_keys] + offsets]
    is_pair = series[rows] == series[next_rows]
    if not is_pair.any():
        return False
    centered = targets - pd.DataFrame(targets).groupby(series).transform("mean").to_numpy()
    correlation = correlate_rows(centered[rows[is_pair]].round(9), centered[next_rows[is_pair]].round(9))
    return bool(correlation > max(_MIN_AUTOCORRELATION, 3 / is_pair.sum() ** 0.5))  # Three standard errors.


def assess_row_order(columns: Sequence[Variable], target: Variable) -> Literal["split", "score"] | None:
    """Return whether to split by row order, only to score blocks of rows as candidate groups, or neither."""
    rows = np.arange(len(target.values))[-MAX_PROBE_ROWS:]
    probe = Probe(columns, target)
    if len(rows) < _MIN_ROWS or not probe.features:
        return None
    if _compute_autocorrelation(_encode_ranks(target.take(rows))) < _MIN_AUTOCORRELATION:
        return None
    # A sort key is autocorrelated in any table, so the first sorted feature is no evidence.
    sort_key = next(filter(_is_sorted, probe.features), None)
    features = [feature.take(rows) for feature in probe.features if feature is not sort_key]
    smoothness = np.median([_compute_autocorrelation(_encode_ranks(feature)) for feature in features] or 0)
    # Sorting by the target makes any table autocorrelated, but a monotonic series also has smooth features.
    is_sorted = _is_sorted(target)
    if is_sorted and (target.is_categorical or smoothness < _MIN_SMOOTH_AUTOCORRELATION):
        return None
    ratio = probe.measure_blocks(rows)
    if ratio < _MIN_BLOCK_RATIO:
        return None
    is_ambiguous = is_sorted or target.is_categorical or any(is_contiguous(column.values) for column in probe.features)
    if is_ambiguous or smoothness < _MIN_AUTOCORRELATION:
        return "score"
    has_dependent_errors = _compute_autocorrelation(probe.compute_residuals(rows)) > _MIN_RESIDUAL_AUTOCORRELATION
    return "split" if has_dependent_errors or ratio > _MIN_DECISIVE_RATIO else "score"


def is_contiguous(values: np.ndarray) -> bool:
    """Return whether the rows are arranged by a column's repeated values, as a panel or a factorial design is."""
    codes = factorize_values(values)
    n_runs = np.count_nonzero(np.diff(codes)) + 1
    return bool(3 <= n_runs <= min(_MAX_RUNS_PER_VALUE * (codes.max() + 1), len(codes) / 2.5))


def _is_sorted(column: Variable) -> bool:
    """Return whether labels form few runs, or numbers are nearly monotonic."""
    differences = np.diff(column.values)
    n_increases, n_decreases = (differences > 0).sum(), (differences < 0).sum()
    if column.is_categorical:
        return bool(n_increases + n_decreases < 3 * len(np.unique(column.values)))
    return bool(min(n_increases, n_decreases) <= 0.1 * (n_increases + n_decreases))


def _encode_ranks(column: Variable) -> np.ndarray:
    """Return `encode_column` of the labels, or of the numbers' ranks."""
    ranks = column.values if column.is_categorical else pd.Series(column.values).rank(pct=True).to_numpy()
    return encode_column(column._replace(values=ranks))


def _compute_autocorrelation(values: np.ndarray) -> float:
    return correlate_rows(values[1:], values[:-1])
