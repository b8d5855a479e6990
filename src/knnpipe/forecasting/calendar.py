"""Infer the frequency of a time series, and derive its time index and seasonal features.

Dates are in days since 1970. Other times are arbitrary numbers, such as fractional years or 202401 for January 2024.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from knnpipe.datasets.dates import CYCLE_DAYS

# The season length in steps, by step size: in days for dates, and in years for other times.
_DATE_SEASONS = {1 / 96: 96, 1 / 48: 48, 1 / 24: 24, 1: 7, 7: 52}
_YEAR_SEASONS = {1 / 52: 52, 1 / 12: 12, 1 / 4: 4}
_STEP_TOLERANCE = 0.03  # The relative difference within which a step matches one of those sizes.
_MAX_UTC_OFFSET = 14 / 24  # In days.
_MAX_HOLIDAY_INTERVAL = 3  # In business days between consecutive rows.
_DAYS_PER_MONTH = 30.4
_MONTH_TOLERANCE = 2.5  # In days, to allow for February.
_MAX_IRREGULAR_FRACTION = 0.2  # Of a regular series' intervals, those that differ from a step by over a quarter.

_HOURS_PER_DAY = 24
_DST_TRANSITION_HOURS = (23, 0, 1, 2, 3)  # The local hours that some time zone repeats.
_MIN_DAYS_BETWEEN_DST_ENDS = 300


@dataclass(frozen=True)
class Calendar:
    """The frequency and the seasonality of a time series."""

    unit: Literal["month", "yyyymm", "business day", "plain"]
    step: float  # In `unit`. "plain" is the unit of the times themselves.
    season: int = 0  # The season length in steps, or 0 if there is none.
    tolerance: float = 1.0  # Rows up to this many steps apart are consecutive, as across a holiday.
    max_interval: float = 1.0  # The largest number of steps between consecutive training rows.
    utc_offset: float = 0.0  # In days. It restores the date of a local midnight that was stored in UTC.
    cycles: dict[str, float] = field(default_factory=dict)  # The period, in steps, of each cycle observed twice.

    @property
    def is_regular(self) -> bool:
        return self.tolerance == 1 or self.unit != "plain"

    def to_time_index(self, times: np.ndarray) -> np.ndarray:
        """Convert ``times`` to a number of steps since a fixed origin."""
        if self.unit == "plain":
            return times / self.step
        if self.unit == "yyyymm":
            return (times // 100 * 12 + times % 100) / self.step
        dates = _to_dates(times + self.utc_offset)
        if self.unit == "month":
            return dates.astype("datetime64[M]").astype(float) / self.step
        return np.busday_count("1970-01-01", dates) / self.step

    def compute_fourier_terms(self, time_index: np.ndarray) -> np.ndarray:
        """Return the sine and cosine of each cycle's phase, with shape (n_times, 2 * n_cycles)."""
        angles = 2 * np.pi * (time_index[:, None] / list(self.cycles.values()) % 1)
        terms = np.stack([np.sin(angles), np.cos(angles)], axis=2)
        return terms.reshape(len(time_index), 2 * len(self.cycles)).round(9)


def infer_calendar(times: np.ndarray, series: np.ndarray, are_dates: bool) -> tuple[Calendar, int]:
    """Infer the calendar that one or more series share.

    Parameters
    ----------
    times, series : ndarray of shape (n_rows,)
        Each row's time and series code, sorted by series and then by time.
    are_dates : bool
        Whether ``times`` are days since 1970.

    Returns
    -------
    calendar : Calendar
    n_long_intervals : int
        The number of intervals between consecutive rows that skip at least one step.
    """
    calendar = _infer_frequency(times, series, are_dates)
    intervals = _compute_intervals(calendar, times, series)
    tolerance = 1.0
    if (np.abs(intervals - 1) > 0.25).mean() > _MAX_IRREGULAR_FRACTION:
        tolerance = max(float(np.quantile(intervals, 0.9)), 1.5)
    elif calendar.unit == "business day":
        tolerance = float(min(intervals.max(), _MAX_HOLIDAY_INTERVAL))
    cycles = _find_cycles(calendar, times, are_dates)
    n_long_intervals = int((intervals > 1.5).sum())
    return replace(calendar, tolerance=tolerance, max_interval=float(intervals.max()), cycles=cycles), n_long_intervals


def _infer_frequency(times: np.ndarray, series: np.ndarray, are_dates: bool) -> Calendar:
    """Return a calendar of business days or of months if one fits, and otherwise one with the median interval."""
    step = float(np.median(_compute_intervals(Calendar("plain", 1), times, series)))
    utc_offsets = (0.0, _MAX_UTC_OFFSET) if are_dates else ()
    for offset in utc_offsets:
        if step == 1 and np.ptp(times) > 7 and np.is_busday(_to_dates(times + offset)).all():
            return Calendar("business day", step=1, season=5, utc_offset=offset)

    monthly_calendars = [Calendar("month", 1, utc_offset=offset) for offset in utc_offsets if step >= 28]
    if not are_dates and _is_yyyymm(times):
        monthly_calendars = [Calendar("yyyymm", 1)]
    for calendar in monthly_calendars:
        intervals = _compute_intervals(calendar, times, series)
        n_months = float(np.median(intervals))
        if intervals.min() >= 1 and (not are_dates or abs(step / n_months - _DAYS_PER_MONTH) < _MONTH_TOLERANCE):
            season = int(12 / n_months) if n_months < 12 and 12 % n_months == 0 else 0
            return replace(calendar, step=n_months, season=season)

    seasons = _DATE_SEASONS if are_dates else _YEAR_SEASONS
    season = next((length for size, length in seasons.items() if abs(step / size - 1) < _STEP_TOLERANCE), 0)
    return Calendar("plain", step, season)


def _find_cycles(calendar: Calendar, times: np.ndarray, are_dates: bool) -> dict[str, float]:
    """Return the period of each cycle that lasts at least two steps and fits twice into the range of ``times``."""
    periods: dict[str, float] = {"season": calendar.season}
    if calendar.unit == "business day":
        periods = {"weekday": 5, "season": CYCLE_DAYS["season"] * 5 / 7}
    elif are_dates and calendar.unit == "plain":
        periods = {name: days / calendar.step for name, days in CYCLE_DAYS.items()}
    duration = np.ptp(calendar.to_time_index(times))
    return {name: float(period) for name, period in periods.items() if 2 <= period <= duration / 2}


def _compute_intervals(calendar: Calendar, times: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return the number of steps between consecutive rows of the same series."""
    is_same_series = np.diff(series) == 0
    return np.diff(calendar.to_time_index(times))[is_same_series] if is_same_series.any() else np.ones(1)


def _to_dates(times: np.ndarray) -> np.ndarray:
    return np.floor(times).astype("datetime64[D]")


def _is_yyyymm(times: np.ndarray) -> bool:
    years, months = np.divmod(times, 100)
    has_valid_years = np.ptp(years) and years.min() > 1000 and years.max() < 2300
    return bool(has_valid_years and np.isin(months, range(1, 13)).all())


def resolve_repeated_hour(times: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return unique times for the hour that occurs twice in naive local dates when daylight saving time ends.

    The two occurrences are compressed into the two halves of that hour, in file order, so every row keeps its hour
    of day. If there are no duplicates, or that transition does not explain them, ``times`` itself is returned.
    """
    keys = pd.DataFrame({"series": series, "time": times})
    is_duplicate = keys.duplicated().to_numpy()
    if not is_duplicate.any():
        return times
    hours = np.floor(times * _HOURS_PER_DAY + 1e-6)
    repeated_hours = np.unique(hours[is_duplicate])
    is_in_repeated_hour = np.isin(hours, repeated_hours)
    is_dst_end = (
        np.isin(repeated_hours % _HOURS_PER_DAY, _DST_TRANSITION_HOURS).all()
        and (np.diff(repeated_hours) > _MIN_DAYS_BETWEEN_DST_ENDS * _HOURS_PER_DAY).all()
        and (keys[is_in_repeated_hour].value_counts() == 2).all()
        and (np.isin(repeated_hours - 1, hours) | np.isin(repeated_hours + 1, hours)).all()
    )
    if not is_dst_end:
        return times
    is_later = is_duplicate if times[0] <= times[-1] else ~is_duplicate
    return np.where(is_in_repeated_hour, (times + (hours + is_later) / _HOURS_PER_DAY) / 2, times)
