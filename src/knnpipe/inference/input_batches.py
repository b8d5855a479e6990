"""Read the rows to predict or explain, with the column types and conventions of the training data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.config.data import FileConfig
from knnpipe.config.fields import parse_model
from knnpipe.datasets.compatibility import check_column_coding
from knnpipe.datasets.coordinates import check_coordinates
from knnpipe.datasets.drift import MIN_DRIFT_ROWS, DriftDetector, build_drift_notices, hash_groups
from knnpipe.datasets.footer import drop_batch_footer
from knnpipe.datasets.identifiers import is_named_as_identifier
from knnpipe.datasets.matrix import find_empty_rows, parse_matrix
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Schema
from knnpipe.errors import DataError, SettingsError, format_names, suggest_choice
from knnpipe.forecasting.forecast_batch import ForecastBatch, StepPredictor, read_forecast_batch
from knnpipe.forecasting.lag_features import ForecastSchema
from knnpipe.inference.fitted import FittedModels
from knnpipe.io.readers import read_batches
from knnpipe.io.table import ReadOptions, ReadRequest, Table, concatenate_batches, is_default_name
from knnpipe.notices import Notice


@dataclass(frozen=True)
class TabularBatch:
    """Rows that are each predicted from their own values. `ForecastBatch` has the same interface."""

    parser: ColumnParser
    warnings: list[Notice]
    values: np.ndarray
    is_empty: np.ndarray  # A row with no feature value gets no prediction.

    def get_samples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows that the model of ``step`` predicts, and their feature matrix."""
        rows = np.flatnonzero(~self.is_empty)
        return rows, self.values[rows]

    def get_labeled_samples(self, step: int, has_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the features of the rows that a run's test would score at ``step``."""
        return np.flatnonzero(has_target), self.values[has_target]

    def predict(self, predict_step: StepPredictor) -> Iterator[pd.DataFrame]:
        """Yield consecutive chunks of the prediction table, with one row for each input row."""
        start = 0
        for chunk in predict_step(1, self.values):
            yield _mask_predictions(chunk, self.is_empty[start : start + len(chunk)])
            start += len(chunk)


type InputBatch = TabularBatch | ForecastBatch


def _mask_predictions(predictions: pd.DataFrame, is_empty: np.ndarray) -> pd.DataFrame:
    """Return ``predictions`` with missing values, and ``far`` set, in the rows where ``is_empty`` is true."""
    if not is_empty.any():
        return predictions
    nullable = predictions.astype(dict.fromkeys(predictions.select_dtypes(int), "Int64"))
    return nullable[~is_empty].reindex(predictions.index).assign(far=predictions.far | is_empty)


def parse_read_options(raw_options: Mapping[str, Any]) -> ReadOptions:
    """Validate the settings that control how a file to predict is read."""
    if key := min(raw_options.keys() - FileConfig.model_fields, default=None):
        raise SettingsError(f"{key!r} is not a setting for predict. {suggest_choice(key, FileConfig.model_fields)}")
    return ReadOptions(**parse_model(FileConfig, raw_options).model_dump())


def read_input_batches(
    data: Any, models: FittedModels, options: ReadOptions, warnings: list[Notice]
) -> Iterator[InputBatch]:
    """Yield the batches of `parse_input_batches`, and append their warnings and any drift to ``warnings``."""
    detector = DriftDetector(models.schema, models.values, models.blocks)
    for batch in parse_input_batches(data, models, options):
        warnings.extend(batch.warnings)
        # A forecast's input is a few consecutive rows, which are not a sample of the series.
        if isinstance(batch, TabularBatch) and len(batch.values) >= MIN_DRIFT_ROWS:
            detector.add_rows(batch.values, hash_groups(batch.parser, models.settings.group_column))
        yield batch
    warnings.extend(build_drift_notices(detector.find_drift(), batch.parser.table.source, options))


def parse_input_batches(
    data: Any, models: FittedModels, options: ReadOptions, is_labeled: bool = False
) -> Iterator[InputBatch]:
    """Yield the rows of a file or data frame in one or more batches. The first is checked for recoded columns.

    With ``is_labeled``, footnotes and summary rows are removed, as they are from a training file.
    """
    schema = models.schema
    if options.missing is None:
        options = replace(options, missing=schema.read_options.missing)
    tables = _read_tables(data, schema, options)
    if is_labeled:
        tables = drop_batch_footer(tables, ReadRequest(options, [schema.target.name]))
    if isinstance(schema, ForecastSchema):  # Any row may be among another's lags, so there is a single batch.
        yield read_forecast_batch(_make_parser(concatenate_batches(list(tables)), schema, options), schema)
        return
    for index, table in enumerate(tables):
        parser = _make_parser(table, schema, options)
        values = parse_matrix(parser, schema.parsed_columns)
        check_coordinates(parser, schema.coordinates)
        warnings = check_column_coding(parser, schema, models.values, values) if index == 0 else []
        yield TabularBatch(parser, warnings, values, find_empty_rows(schema, values))


def _read_tables(data: Any, schema: Schema, options: ReadOptions) -> Iterator[Table]:
    """Yield the input in batches, after checking that it has the required columns."""
    if options.header is None and not schema.detected_options.header:
        options = replace(options, header=False)
    options = replace(options, fallback_encoding=schema.read_options.encoding or options.fallback_encoding)
    names = [column.name for column in schema.input_columns]
    levels = {column.name: column.levels for column in schema.input_columns if column.levels}
    commented_names = [column.name for column in schema.input_columns if column.allows_non_numeric]
    request = ReadRequest(options, names, is_prediction=True, levels=levels, lenient_numeric_columns=commented_names)
    n_unnamed = sum(map(is_default_name, schema.file_columns))
    for table in read_batches(data, request):
        if n_unnamed and table.n_matrix_columns not in (None, n_unnamed) and str(data).endswith(".npz"):
            raise DataError(
                f"X in {table.source} has {table.n_matrix_columns} columns, but the model was trained on {n_unnamed}."
            )
        if not table.has_header and (options.header is False or not isinstance(data, str | Path)):
            table = _assign_training_names(table, schema)
        if absent_names := [name for name in schema.required_columns if table.find_index(name) is None]:
            hint = "" if table.has_header else " It seems to have no header."
            raise DataError(f"{table.source} lacks {format_names(absent_names)}, which the model needs.{hint}")
        yield table


def read_frame_parser(data: Any, schema: Schema) -> ColumnParser:
    """Return the parser of a data frame or matrix, without comparing its values with the training rows."""
    options = ReadOptions(missing=schema.read_options.missing)
    return _make_parser(concatenate_batches(list(_read_tables(data, schema, options))), schema, options)


def _assign_training_names(table: Table, schema: Schema) -> Table:
    """Return a table that has no header with the training file's column names, with or without the target."""
    names_without_target = [name for name in schema.file_columns if name != schema.target.name]
    for names in (names_without_target, schema.file_columns):
        if len(names) == len(table.names):
            return replace(table, names=names)
    raise DataError(
        f"{table.source} has {len(table.names)} unnamed columns, but the model needs {len(names_without_target)}."
    )


def _make_parser(table: Table, schema: Schema, options: ReadOptions) -> ColumnParser:
    """Return a parser that uses ``options``, and falls back on the settings and conventions of training."""
    training_options = schema.read_options
    fallback_options = replace(
        schema.detected_options,
        decimal=training_options.decimal or schema.detected_options.decimal,
        date_order=training_options.date_order or schema.detected_options.date_order,
    )
    options = replace(options, match_case=training_options.match_case)
    return ColumnParser(table, options, fallback_options)


def select_passthrough_columns(table: Table, schema: Schema, extra_names: Iterable[str] = ()) -> pd.DataFrame:
    """Return the unparsed columns that identify the rows: identifiers, groups, series keys and times."""
    date_names = [column.name for column in [schema.time, *schema.columns] if column and column.type_name == "date"]
    time_names = schema.time.name.split(", ") if schema.time else []
    known_indices = {
        table.find_index(name) for name in [*schema.passthrough_columns, *date_names, *time_names, *extra_names]
    }
    model_indices = {table.find_index(column.name) for column in [schema.target, *schema.columns]}
    columns = {
        name: table.columns[index].to_pandas()
        for index, name in enumerate(table.names)
        if index in known_indices or (index not in model_indices and is_named_as_identifier(name))
    }
    return pd.DataFrame(columns, index=range(len(table)))
