"""Turn one or more time series into a feature matrix for direct multi-step forecasting.

A sample forecasts a *target row* from an *origin*, the row ``step`` rows earlier in the same series. Its columns are:

1. the values of the ``lags`` rows that end at the origin, latest first;
2. the target row's ``known_ahead`` columns;
3. the Fourier terms of the target row's time;
4. if the series is seasonal, the latest target at the same point of the season. Only the naive forecast uses it.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from knnpipe.config.data import DataConfig
from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.compatibility import check_column_coding
from knnpipe.datasets.matrix import parse_column
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.errors import SettingsError, format_count, format_names
from knnpipe.forecasting.calendar import Calendar, infer_calendar, resolve_repeated_hour
from knnpipe.notices import Notice
from knnpipe.utils.limits import check_size

_MAX_SERIES_CANDIDATES = 50  # The number of leading columns that are searched for a series key to suggest.


@dataclass(frozen=True)
class History:
    """Rows of one or more series, with unlagged values."""

    times: np.ndarray  # In UTC, if they have a time zone.
    series: np.ndarray  # Integer codes.
    values: np.ndarray
    utc_offsets: np.ndarray  # In days. Daily and weekly cycles follow local time.

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.times[rows], self.series[rows], self.values[rows], self.utc_offsets[rows])

    def argsort(self) -> np.ndarray:
        """Return the indices that sort the rows by series and then by time."""
        return np.lexsort((self.times, self.series))

    @property
    def positions(self) -> np.ndarray:
        """Each row's 0-based index within its series. The rows must be sorted."""
        return np.arange(len(self.series)) - np.searchsorted(self.series, self.series)


@dataclass(frozen=True, kw_only=True)
class ForecastSchema(Schema):
    """The schema of a forecast. ``columns`` are the lagged columns, which include the target."""

    time: Column
    lags: int
    calendar: Calendar
    history: History  # The last training rows of each series, which precede the rows to forecast.
    horizon: int = 1
    series: tuple[Column, ...] = ()  # The key columns. Series i has the label ``levels[i]`` in each.
    known_ahead: tuple[str, ...] = ()  # The columns whose value in the target row is a feature too.
    unlagged_columns: tuple[str, ...] = ()  # The non-numeric columns that were excluded.

    is_forecast: ClassVar[bool] = True

    @property
    def n_steps(self) -> int:
        return self.horizon

    @property
    def n_matrix_columns(self) -> int:
        return len(self.feature_names) + bool(self.calendar.season)

    @property
    def input_columns(self) -> list[Column]:
        return [self.time, *self.series, *self.columns]

    @property
    def required_columns(self) -> list[str]:
        return [self.time.name, *(column.name for column in self.series), *self.known_ahead]

    @property
    def non_relative_columns(self) -> tuple[str, ...]:
        return self.known_ahead

    @property
    def naive_forecasts(self) -> dict[str, list[int]]:
        columns = [self.feature_names.index(format_lag_name(self.target.name, lag)) for lag in range(self.lags, 0, -1)]
        seasonal = {"last season's value": [*columns, len(self.feature_names)]} if self.calendar.season else {}
        return {"last value": columns} | seasonal

    @property
    def series_name(self) -> str:
        return ", ".join(column.name for column in self.series)

    @cached_property
    def target_index(self) -> int:
        """The column of `History.values` that holds the target, and of the matrix that holds its first lag."""
        return self.feature_names.index(format_lag_name(self.target.name, 1))

    def _list_features(self) -> list[tuple[str, Column]]:
        row_features = super()._list_features()
        check_size(f"With lags: {self.lags}, the data", 0, self.lags * len(row_features))
        time = Column(self.time.name, "date")
        return [
            *((format_lag_name(name, lag), column) for lag in range(1, self.lags + 1) for name, column in row_features),
            *((f"{name} (t)", column) for name, column in row_features if column.name in self.known_ahead),
            *((f"{time.name} ({cycle} {term})", time) for cycle in self.calendar.cycles for term in ("sin", "cos")),
        ]

    def describe_settings(self) -> str:
        """Return the forecast's settings as a line for ``knnpipe check``."""
        steps, rows = format_count(self.horizon, "step"), format_count(self.lags, "row")
        series = f" of each {self.series_name!r}" if self.series else ""
        known_ahead = f" Known ahead: {format_names(self.known_ahead)}." if self.known_ahead else ""
        return f"Forecast: {steps} ahead, from the last {rows}{series}.{known_ahead}"

    def has_target(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `History.values` whose target is not missing."""
        return ~get_column_type(self.target).is_missing(values[:, self.target_index])

    def find_usable_samples(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that can be scored. In panel data, their series needs an earlier target."""
        return ~np.isnan(matrix[:, self.target_index]) if self.series else np.ones(len(matrix), bool)

    def build_features(self, history: History, origins: np.ndarray, step: int, target_rows: np.ndarray) -> np.ndarray:
        """Return the matrix, of shape (n_origins, n_matrix_columns), for forecasts ``step`` steps ahead.

        ``origins`` and ``target_rows`` index the sorted ``history``. A target row is -1 if ``history`` ends before it.
        """
        values = history.values
        if self.series:  # The imputer's median would come from other series, whose scale may be quite different.
            values = pd.DataFrame(values).groupby(history.series).ffill().to_numpy()
        known_ahead = [j for j, (_, column) in enumerate(super()._list_features()) if column.name in self.known_ahead]
        blocks = [values[origins - lag] for lag in range(self.lags)]
        blocks.append(history.values[target_rows][:, known_ahead])

        to_time_index = self.calendar.to_time_index
        has_row = target_rows >= 0
        time_index = np.where(
            has_row, to_time_index(history.times[target_rows]), to_time_index(history.times[origins]) + step
        )
        if self.calendar.unit == "plain":  # The other units count whole days.
            time_index += to_time_index(history.utc_offsets[np.where(has_row, target_rows, origins)])
        blocks.append(self.calendar.compute_fourier_terms(time_index))

        if self.calendar.season:
            seasonal_lag = -step % self.calendar.season
            seasonal_targets = history.values[np.maximum(origins - seasonal_lag, 0), self.target_index]
            blocks.append(np.where(history.positions[origins] >= seasonal_lag, seasonal_targets, np.nan)[:, None])
        return np.hstack(blocks)


class SampleMatrix(NamedTuple):
    """A feature matrix, with the file row that each of its rows predicts."""

    values: np.ndarray
    row_numbers: np.ndarray
    times: np.ndarray | None = None
    steps: np.ndarray | None = None  # Each sample's forecast step, if there are several.


def format_lag_name(name: str, lag: int) -> str:
    return f"{name} (t-{lag})"


def build_lag_samples(
    parser: ColumnParser,
    schema: Schema,
    values: np.ndarray,
    has_target: np.ndarray,
    config: DataConfig,
    unlagged_columns: list[str],
    notices: list[Notice],
) -> tuple[ForecastSchema, SampleMatrix]:
    """Return the schema of a forecast and its samples, in time order.

    Parameters
    ----------
    parser : ColumnParser
        The training table, followed by the rows of ``test_data``.
    schema : Schema
        The columns to lag, and the time column.
    values : ndarray of shape (n_rows, schema.n_matrix_columns)
        The unlagged values.
    has_target : ndarray of shape (n_rows,)
        Whether each row may be a target row.
    config : DataConfig
        Its ``lags`` must be set.
    unlagged_columns : list of str
        The columns that were excluded because they are not numeric.
    notices : list of Notice
        Notices about the times are appended to it.
    """
    assert schema.time is not None
    assert config.lags is not None
    table = parser.table
    series_columns = _infer_series_columns(parser, table.resolve_names(config.series, "series"))
    history = read_history(parser, schema.time, series_columns, values, notices)
    order = history.argsort()
    calendar, n_long_intervals = infer_calendar(
        history.times[order], history.series[order], schema.time.type_name == "date"
    )
    if n_long_intervals:
        notices.append(Notice("irregular_series", skip_count=n_long_intervals))
    if schema.time.name in table.resolve_names(config.ignore, "ignore"):
        calendar = replace(calendar, cycles={})
    if not schema.classes:
        schema = replace(schema, relative_to=format_lag_name(schema.target.name, 1))
    forecast_schema = ForecastSchema(
        **_get_base_fields(schema),
        lags=config.lags,
        calendar=calendar,
        history=history,
        horizon=config.horizon,
        series=series_columns,
        known_ahead=tuple(table.resolve_names(config.known_ahead, "known_ahead")),
        unlagged_columns=tuple(unlagged_columns),
    )
    samples = _build_samples(forecast_schema, history.take(order), order, has_target[order])
    training_history = history.take(order[order < table.n_original_rows])
    return replace(forecast_schema, history=_select_last_rows(forecast_schema, training_history)), samples


def _get_base_fields(schema: Schema) -> dict[str, Any]:
    return {field.name: getattr(schema, field.name) for field in fields(Schema)}


def _build_samples(
    schema: ForecastSchema, history: History, row_numbers: np.ndarray, has_target: np.ndarray
) -> SampleMatrix:
    """Return a sample for each target row of the sorted ``history`` and each step that has ``lags`` earlier rows."""
    check_size(f"With lags: {schema.lags}, the data", len(row_numbers) * schema.horizon, len(schema.feature_names))
    positions = history.positions
    matrices, rows_by_step = [], []
    for step in range(1, schema.horizon + 1):
        target_rows = np.flatnonzero((positions >= schema.lags + step - 1) & has_target)
        matrix = schema.build_features(history, target_rows - step, step, target_rows)
        is_usable = schema.find_usable_samples(matrix)
        if not is_usable.any():
            horizon = f" with horizon={schema.horizon}" if schema.horizon > 1 else ""
            raise SettingsError(f"lags={schema.lags}{horizon} leaves no row to predict. Use fewer lags or more rows.")
        matrices.append(matrix[is_usable])
        rows_by_step.append(target_rows[is_usable])
    rows = np.concatenate(rows_by_step)
    steps = np.repeat(np.arange(1, schema.horizon + 1, dtype=np.int32), list(map(len, rows_by_step)))
    order = np.argsort(history.times[rows], kind="stable")
    return SampleMatrix(
        values=np.vstack(matrices)[order],
        row_numbers=row_numbers[rows[order]],
        times=history.times[rows[order]],
        steps=steps[order] if schema.horizon > 1 else None,
    )


def _select_last_rows(schema: ForecastSchema, history: History) -> History:
    """Return the rows of the sorted ``history`` that the next forecasts need, up to each series' last target."""
    table = pd.DataFrame({"series": history.series, "has_target": schema.has_target(history.values)})
    observed = table[table[::-1].groupby("series").has_target.cummax()[::-1]]
    return history.take(observed.groupby("series").tail(schema.lags + schema.calendar.season + 1).index.to_numpy())


def check_series_coding(parser: ColumnParser, schema: Schema, training: np.ndarray, new: np.ndarray) -> list[Notice]:
    """Apply `check_column_coding` to the unlagged values, ignoring new rows that are yet to be forecast."""
    row_schema = Schema(**_get_base_fields(schema))
    new_targets = new[:, row_schema.source_columns.index(schema.target)]
    has_target = ~get_column_type(schema.target).is_missing(new_targets)
    return check_column_coding(parser, row_schema, training, new[has_target])


def read_times(parser: ColumnParser, time: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's time, in UTC if it has a time zone, and its UTC offset in days."""
    local_times = parse_column(parser, time)
    times = parser.parse_dates(time.name).values if time.type_name == "date" else local_times
    return times, local_times - times


def check_times(parser: ColumnParser, time: Column, times: np.ndarray, is_used: np.ndarray | bool = True) -> None:
    """Raise a `DataError` if the time is missing in a row for which ``is_used`` is true."""
    parser.reject_values(time.name, np.isnan(times) & is_used, "is missing, but every row needs a time.")


def read_history(
    parser: ColumnParser, time: Column, series_columns: tuple[Column, ...], values: np.ndarray, notices: list[Notice]
) -> History:
    """Return the rows of a table in file order, after checking that their times are unique within each series."""
    series = _encode_series(parser, series_columns)
    times, utc_offsets = read_times(parser, time)
    check_times(parser, time, times)
    if time.type_name == "date" and (resolved_times := resolve_repeated_hour(times, series)) is not times:
        notices.append(Notice("repeated_hour"))
        times = resolved_times
    history = History(times, series, values, utc_offsets)
    order = history.argsort()
    if (is_duplicate := (np.diff(times[order]) == 0) & (np.diff(series[order]) == 0)).any():
        problem = "is also the time of an earlier row, but lags needs one row for each time"
        names = ", ".join(column.name for column in series_columns)
        problem += f" in each {names}." if names else f".{_suggest_series_column(parser, times)}"
        raise parser.make_error(time.name, order[is_duplicate.argmax() + 1], problem)
    return history


def _infer_series_columns(parser: ColumnParser, names: list[str]) -> tuple[Column, ...]:
    """Return `ForecastSchema.series`, with one series for each combination of labels in the columns ``names``."""
    labels = {name: parser.parse_labels(name) for name in names}
    codes = pd.DataFrame({name: column.codes for name, column in labels.items()})
    keys = codes[(codes >= 0).all(axis=1)].drop_duplicates().sort_values(list(labels))
    return tuple(
        Column(name, "categorical", tuple(labels[name].levels[code] for code in keys[name])) for name in labels
    )


def _encode_series(parser: ColumnParser, series_columns: tuple[Column, ...]) -> np.ndarray:
    """Return each row's series code. Series that training did not have are numbered after those that it had."""
    if not series_columns:
        return np.zeros(len(parser.table), np.int32)
    keys = {}  # One entry for each training series, which fixes its code, followed by one for each row.
    for column in series_columns:
        training_codes, levels = pd.factorize(np.array(column.levels, object))
        codes = parser.match_labels(Column(column.name, column.type_name, tuple(levels)))
        parser.reject_values(column.name, codes == 0, "is missing, but every row needs a series.")
        unseen_codes = len(levels) + parser.parse_labels(column.name).codes
        keys[column.name] = np.append(training_codes, np.where(codes > 0, codes - 1, unseen_codes))
    return pd.DataFrame(keys).groupby(list(keys), sort=False).ngroup().to_numpy(np.int32)[len(training_codes) :]


def _suggest_series_column(parser: ColumnParser, times: np.ndarray) -> str:
    """Return a sentence that names a column within whose groups ``times`` are unique, or "" if there is none."""
    for name, column in zip(parser.table.names[:_MAX_SERIES_CANDIDATES], parser.table.columns, strict=False):
        has_few_levels = pc.count_distinct(column).as_py() <= len(times) / 3
        if has_few_levels and not pd.DataFrame({"time": times, "series": column.to_pandas()}).duplicated().any():
            return f" If the file holds several series, set series: {name}."
    return ""
