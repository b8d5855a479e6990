"""Forecast the rows of a new table.

The new rows are appended to the last training rows. A *future* row comes after the last known target of its series,
and is forecast from the row with that target. Every other row is forecast one step ahead, from the preceding row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.matrix import parse_column, stack_columns
from knnpipe.datasets.parser import ColumnParser
from knnpipe.errors import DataError, format_names
from knnpipe.forecasting.lag_features import ForecastSchema, History, check_series_coding, read_history
from knnpipe.notices import Notice

_MAX_INTERVAL = 5  # In steps between consecutive lagged rows. It is raised if training had longer intervals.

# Given a 1-based step and a feature matrix, it yields the prediction table of consecutive chunks of the rows.
type StepPredictor = Callable[[int, np.ndarray], Iterator[pd.DataFrame]]


class _Forecasts(NamedTuple):
    """One forecast for each row of the new table."""

    origins: np.ndarray  # Indices into `ForecastBatch.history`, or -1 where fewer than `lags` rows are available.
    steps: np.ndarray


@dataclass(frozen=True)
class ForecastBatch:
    """A table to forecast. It has the interface of `inference.input_batches.TabularBatch`."""

    parser: ColumnParser
    warnings: list[Notice]
    schema: ForecastSchema
    history: History  # The new rows and the training rows that precede them, sorted.
    history_indices: np.ndarray  # The index in `history` of each new row.
    current: _Forecasts  # Of each row itself.
    following: _Forecasts  # Of the time step after each row.

    def get_samples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero((self.current.steps == step) & (self.current.origins >= 0))
        return rows, self._build_features(self.current.origins[rows], step)

    def get_labeled_samples(self, step: int, has_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that have a target and ``lags`` rows ``step`` steps before them, and their features."""
        schema, indices = self.schema, self.history_indices
        rows = np.flatnonzero(has_target & (self.history.positions[indices] >= schema.lags + step - 1))
        values = schema.build_features(self.history, indices[rows] - step, step, indices[rows])
        is_usable = schema.find_usable_samples(values)
        return rows[is_usable], values[is_usable]

    def predict(self, predict_step: StepPredictor) -> Iterator[pd.DataFrame]:
        """Yield one table, with each row's own forecast and, in the ``next`` columns, that of the following step."""
        forecasts = self._predict_all_steps(predict_step)
        current, following = (
            forecasts.reindex(pd.MultiIndex.from_arrays(keys)).reset_index(drop=True)
            for keys in (self.current, self.following)
        )
        if self.schema.horizon > 1:
            current["step"] = self.current.steps
        if not self.schema.known_ahead:  # Otherwise the following step needs a row of its own, with those values.
            following = following.filter(["predicted", "lower", "upper", "set"]).add_prefix("next_")
            current = current.join(following.rename(columns={"next_predicted": "next"}))
        yield current

    def _predict_all_steps(self, predict_step: StepPredictor) -> pd.DataFrame:
        """Return forecasts indexed by (origin, step), from step 1 to the largest that is needed from each origin."""
        origins, steps = np.hstack([self.current, self.following])
        tables = []
        for step in range(1, self.schema.horizon + 1):
            step_origins = np.unique(origins[(steps >= step) & (origins >= 0)])
            table = pd.concat(predict_step(step, self._build_features(step_origins, step)))
            tables.append(table.set_axis(pd.MultiIndex.from_product([step_origins, [step]])))
        table = pd.concat(tables)
        if "lower" in table:
            # Each step is calibrated on few residuals, so enforce that intervals do not narrow as the step grows.
            half_width = (table.upper - table.predicted).groupby(level=0).cummax()
            table = table.assign(lower=table.predicted - half_width, upper=table.predicted + half_width)
        return table.astype(dict.fromkeys(table.select_dtypes(int), "Int64") | {"far": "boolean"})

    def _build_features(self, origins: np.ndarray, step: int) -> np.ndarray:
        target_row_by_origin = np.full(len(self.history.times), -1)
        is_at_step = (self.current.steps == step) & (self.current.origins >= 0)
        target_row_by_origin[self.current.origins[is_at_step]] = self.history_indices[is_at_step]
        return self.schema.build_features(self.history, origins, step, target_row_by_origin[origins])


def read_forecast_batch(parser: ColumnParser, schema: ForecastSchema) -> ForecastBatch:
    """Assign an origin and a step to each row of a table, or raise a `DataError` if a row cannot be forecast."""
    table, calendar = parser.table, schema.calendar
    history, row_numbers = _prepend_training_rows(parser, schema)
    is_new = row_numbers >= 0
    indices = np.arange(len(row_numbers))
    positions = history.positions
    last_observed = _find_last_observed(schema, history)
    is_future = indices > last_observed

    intervals = np.where(positions > 0, np.diff(calendar.to_time_index(history.times), prepend=0), 1)
    tolerance = 1 if calendar.is_regular else calendar.tolerance
    elapsed_steps = np.where(intervals <= tolerance + 0.5, 1, intervals.round()).cumsum().astype(int)
    steps = np.where(is_future, elapsed_steps - elapsed_steps[last_observed], 1)

    def mask_incomplete(origins: np.ndarray) -> np.ndarray:
        return np.where((origins >= 0) & (positions[origins] >= schema.lags - 1), origins, -1)

    def reject_rows(is_invalid: np.ndarray, problem: str) -> None:
        if (is_invalid := is_invalid & is_new).any():
            first = is_invalid.argmax()
            message = problem.format(steps=steps[first], interval=intervals[first])
            raise parser.make_error(schema.time.name, row_numbers[first], message)

    origins = mask_incomplete(np.where(is_future, last_observed, np.where(positions > 0, indices - 1, -1)))
    next_origins = mask_incomplete(np.where(is_future, last_observed, indices))
    lacks_history = is_future & (origins < 0)
    warnings = []
    if schema.series and lacks_history.any() and (origins[is_new] >= 0).any():  # The other series can be forecast.
        names = _format_series_names(parser, schema, row_numbers[lacks_history & is_new])
        warnings.append(Notice("short_series", series=names, lags=schema.lags))
        is_future &= ~lacks_history
        steps[lacks_history] = intervals[lacks_history] = 1
    else:
        reject_rows(
            lacks_history,
            f"has no target, and a forecast needs the last {schema.lags} rows with a target. Add them before it.",
        )
    reject_rows(
        steps > schema.horizon,
        f"is {{steps}} steps past the last known target, but the model has horizon={schema.horizon}. Add the rows in"
        " between with their targets, or run again with a larger horizon.",
    )
    reject_rows(
        is_future & (intervals.round(6) < 0.5) & calendar.is_regular,
        "is less than half a step after the preceding row, but the model forecasts whole steps.",
    )
    reject_rows(
        ~is_future & (intervals > max(_MAX_INTERVAL, 1.5 * calendar.max_interval)),
        "is {interval:.0f} steps after the preceding row, but lags needs consecutive rows.",
    )
    _check_future_values(parser, schema, history.values[is_future & is_new], row_numbers[is_future & is_new])
    if len(table) and (next_origins < 0).all():
        raise DataError(f"{table.source} has {len(table)} rows, but a forecast needs the last {schema.lags}.")

    new_indices = indices[is_new][np.argsort(row_numbers[is_new])]
    current = _Forecasts(origins[new_indices], steps[new_indices])
    following = _Forecasts(next_origins[new_indices], np.where(is_future, steps + 1, 1)[new_indices])
    return ForecastBatch(parser, warnings, schema, history, new_indices, current, following)


def _prepend_training_rows(parser: ColumnParser, schema: ForecastSchema) -> tuple[History, np.ndarray]:
    """Return the sorted history, and each of its rows' number in the new table, which is negative for training rows."""
    new = read_history(parser, schema.time, schema.series, _parse_values(parser, schema), notices=[])
    check_series_coding(parser, schema, schema.history.values, new.values)
    training = schema.history.take(_find_preceding_rows(schema, new))
    combined = History(
        np.append(training.times, new.times),
        np.append(training.series, new.series),
        np.vstack([training.values, new.values]),
        np.append(training.utc_offsets, new.utc_offsets),
    )
    order = combined.argsort()
    return combined.take(order), order - len(training.times)


def _parse_values(parser: ColumnParser, schema: ForecastSchema) -> np.ndarray:
    """Return the unlagged values. A table with no target values may omit the lagged columns."""
    table = parser.table
    absent_names = [column.name for column in schema.columns if table.find_index(column.name) is None]
    arrays = [
        np.full(len(table), get_column_type(column).missing_value)
        if column.name in absent_names
        else parse_column(parser, column)
        for column in schema.columns
    ]
    values = stack_columns(schema.columns, arrays).astype(float)
    if absent_names and schema.has_target(values).any():
        raise DataError(f"{table.source} lacks {format_names(absent_names)}, which the model needs.")
    return values


def _find_preceding_rows(schema: ForecastSchema, new: History) -> np.ndarray:
    """Return the indices of the rows of ``schema.history`` that precede the first new row of their series.

    They are omitted if the new rows start more than a step later and have targets of their own.
    """
    training, calendar = schema.history, schema.calendar
    n_series = max(training.series.max(initial=0), new.series.max(initial=0)) + 1
    first_times = np.full(n_series, np.inf)
    np.minimum.at(first_times, new.series, new.times)
    has_new_rows = np.isfinite(first_times)
    is_earlier = (training.times < first_times[training.series]) & has_new_rows[training.series]
    last_time_index = np.full(n_series, -np.inf)
    np.maximum.at(last_time_index, training.series[is_earlier], calendar.to_time_index(training.times[is_earlier]))
    intervals = calendar.to_time_index(np.where(has_new_rows, first_times, 0)) - last_time_index
    has_new_targets = np.bincount(new.series, schema.has_target(new.values), n_series) > 0
    is_continued = (intervals <= calendar.tolerance + 0.5) | ~has_new_targets
    return np.flatnonzero(is_earlier & is_continued[training.series])


def _find_last_observed(schema: ForecastSchema, history: History) -> np.ndarray:
    """Return, for each row, the index of the last row of its series that has a target, or -1."""
    indices = np.where(schema.has_target(history.values), np.arange(len(history.times)), -1)
    last_by_series = np.full(history.series.max(initial=0) + 1, -1)
    np.maximum.at(last_by_series, history.series, indices)
    return last_by_series[history.series]


def _format_series_names(parser: ColumnParser, schema: ForecastSchema, rows: np.ndarray) -> list[str]:
    """Return the distinct series keys of ``rows``, as the table spells them."""
    labels = (parser.get_raw_labels(column.name).to_strings(rows) for column in schema.series)
    return list(dict.fromkeys(", ".join(map(str, key)) for key in zip(*labels, strict=True)))


def _check_future_values(parser: ColumnParser, schema: ForecastSchema, values: np.ndarray, rows: np.ndarray) -> None:
    """Raise a `DataError` if a future row lacks a numeric ``known_ahead`` value, or has a value that is not used."""
    missing_masks = {
        column.name: get_column_type(column).is_missing(column_values)
        for column, column_values in zip(schema.source_columns, values.T, strict=False)
    }
    unlagged_names = [name for name in schema.unlagged_columns if parser.table.find_index(name) is not None]
    missing_masks |= {name: parser.parse_labels(name).codes[rows] < 0 for name in unlagged_names}
    nominal_names = [column.name for column in schema.columns if get_column_type(column).is_nominal]
    for name, is_missing in missing_masks.items():
        if name not in schema.known_ahead:
            problem = (
                "is in a row to forecast, where the model would ignore it. If such values are known in advance,"
                f" run again with known_ahead: {name}. Otherwise leave them empty."
            )
            parser.reject_values(name, ~is_missing, problem, rows)
        elif name not in nominal_names:
            parser.reject_values(name, is_missing, "is missing, but the column is in known_ahead.", rows)
