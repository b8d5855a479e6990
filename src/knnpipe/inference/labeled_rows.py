"""Predict the labeled rows of a file in batches, for an evaluation. No batch's features outlive that batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.config.data import parse_kilometers
from knnpipe.datasets.coordinates import assign_spatial_blocks
from knnpipe.datasets.dataset import ROW_ORDER, Dataset, SourceInfo
from knnpipe.datasets.drift import DriftDetector, FeatureDrift, build_drift_notices, hash_groups, hash_rows
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.predefined_split import read_subgroups
from knnpipe.datasets.schema import Column
from knnpipe.datasets.target import NewTargetParser
from knnpipe.errors import DataError
from knnpipe.forecasting.lag_features import read_times
from knnpipe.inference.conformal import COVERAGE_LEVELS
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.input_batches import InputBatch, parse_input_batches, select_passthrough_columns
from knnpipe.inference.prediction_table import split_samples
from knnpipe.io.table import ReadOptions, Table, concatenate_batches
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.notices import Notice
from knnpipe.utils.limits import MAX_PROBABILITIES

_MAX_OVERLAP = 0.1  # The fraction of rows that may equal a training row, in excess of the duplicates within training.


@dataclass(frozen=True)
class LabeledPredictions:
    """One model's predictions of the labeled rows of a file."""

    source: str
    dataset: Dataset  # One sample per prediction, without features. Its classes include those that training lacked.
    prediction: Prediction
    identifiers: pd.DataFrame  # The passthrough columns of every row of the file.
    coverage: np.ndarray  # As from `ConformalCalibration.measure_coverage`.
    drift: list[FeatureDrift]


def predict_labeled_rows(
    models: FittedModels, name: str, data: Any, options: ReadOptions, required_columns: dict[str, str]
) -> LabeledPredictions:
    """Predict each row of a file or data frame that has a target with the model ``name``, at each forecast step.

    ``required_columns`` maps each column that must exist, besides the features, to its role in an error message.

    Raises
    ------
    DataError
        If the rows cannot be read, or none of them has a target that the model can be scored on.
    """
    collector = _PredictionCollector(models, name)
    for batch in parse_input_batches(data, models, options, is_labeled=True):
        for column_name, role in required_columns.items():
            batch.parser.table.resolve_name(column_name, role)
        collector.add_batch(batch)
    return collector.combine_batches(batch.parser)


class _PredictionCollector:
    """Accumulates the predictions, and the few columns that scores need, over the batches of a file."""

    def __init__(self, models: FittedModels, name: str) -> None:
        self.models = models
        self.name = name
        self.target_parser = NewTargetParser(models.schema)
        self.detector = DriftDetector(models.schema, models.values, models.blocks)
        self.row_count = 0
        self.notices: list[Notice] = []
        self.coverage = np.zeros((len(COVERAGE_LEVELS), 3))
        self.key_tables: list[Table] = []  # The group, time and subgroup columns of each batch.
        self.identifiers: list[pd.DataFrame] = []
        self.predictions: list[Prediction] = []
        self.samples: list[pd.DataFrame] = []  # The row, step, target and hashes of each prediction.

    def add_batch(self, batch: InputBatch) -> None:
        models, table = self.models, batch.parser.table
        target, has_target = self.target_parser.parse(batch.parser, self.notices)
        groups = hash_groups(batch.parser, models.settings.group_column)
        for step, step_models in enumerate(models.by_step, 1):
            rows, values = batch.get_labeled_samples(step, has_target)
            if step == 1:
                self.detector.add_rows(values, None if groups is None else groups[rows])
            if len(rows):
                self._predict_samples(step_models, values, target[rows])
                columns = {"row": self.row_count + rows, "step": np.int32(step), "target": target[rows]}
                self.samples.append(pd.DataFrame(columns | self._hash_samples(values, target[rows])))
        self.row_count += len(table)
        if (size := self.row_count * len(models.by_step) * len(models.schema.classes)) > MAX_PROBABILITIES:
            raise DataError(f"In {table.source}, rows × classes is {size:,}, and the limit is {MAX_PROBABILITIES:,}.")
        self.notices += batch.warnings
        self.identifiers.append(
            select_passthrough_columns(table, models.schema, filter(None, [models.settings.group_column]))
        )
        self.key_tables.append(table.select_columns(self._list_key_names()))

    def _predict_samples(self, models: FittedModels, values: np.ndarray, target: np.ndarray) -> None:
        for samples in split_samples(models, self.name, values):
            prediction = models.estimators[self.name].predict(samples)
            self.coverage += models.calibrations[self.name].measure_coverage(prediction, target[samples.rows], samples)
            self.predictions.append(prediction)

    def _hash_samples(self, values: np.ndarray, target: np.ndarray) -> dict[str, np.ndarray]:
        """Return each sample's hash and, if the run had groups that no column defines, the hash of its group."""
        schema, settings = self.models.schema, self.models.settings
        hashes = {"hash": _hash_labeled_rows(values, target)}
        if schema.coordinates and settings.group_type in ("sites", "blocks"):
            degrees = values[:, [schema.feature_names.index(name) for name in schema.coordinates]]
            if settings.spatial_blocks:
                degrees = assign_spatial_blocks(degrees, parse_kilometers(settings.spatial_blocks))
            hashes["group"] = hash_rows(degrees)
        elif settings.group_type == "copies":
            hashes["group"] = hash_rows(values)
        return hashes

    def _list_key_names(self) -> Iterator[str]:
        settings, time = self.models.settings, self.models.schema.time
        yield from filter(None, [settings.group_column, *settings.subgroups])
        yield from [time.name, *time.name.split(", ")] if time else []

    def combine_batches(self, last_parser: ColumnParser) -> LabeledPredictions:
        """Return the predictions of all batches, which ``last_parser``'s conventions apply to."""
        schema, table = self.models.schema, concatenate_batches(self.key_tables)
        parser = ColumnParser(table, last_parser.options, last_parser.detected_options)
        target_column = self.target_parser.validate_targets(table.source, self.notices)
        if not self.samples:
            raise DataError(f"In {table.source}, no row with a target has the earlier rows that a forecast needs.")
        samples = pd.concat(self.samples, ignore_index=True)
        rows = samples["row"].to_numpy()
        drift = self.detector.find_drift()
        self.notices += [*table.notices, *build_drift_notices(drift, table.source, parser.options)]
        if n_unpredicted := self.target_parser.labeled_count - int((samples["step"] == 1).sum()):
            self.notices.append(Notice("rows_without_history", row_count=n_unpredicted))
        self._check_overlap(samples["hash"][samples["step"] == 1], table.source)
        subgroup_names = self._find_columns(table, self.models.settings.subgroups, "subgroup_column_absent")
        subgroups = {name: read_subgroups(parser, name) for name in subgroup_names}
        groups, times = self._read_groups(parser, samples), self._read_times(parser)
        dataset = Dataset(
            schema=replace(schema, target=target_column),
            values=np.empty((len(rows), 0)),
            target=samples["target"].to_numpy(),
            row_numbers=rows,
            has_missing=np.empty(0, bool),
            source=SourceInfo(self.row_count, 0, self.notices, subgroups, {}),
            groups=groups,
            times=None if times is None else times[rows],
            steps=samples["step"].to_numpy() if schema.n_steps > 1 else None,
        )
        identifiers = pd.concat(self.identifiers, ignore_index=True)
        prediction = concatenate_predictions(self.predictions)
        return LabeledPredictions(table.source, dataset, prediction, identifiers, self.coverage, drift)

    def _find_columns(self, table: Table, names: tuple[str, ...], notice_code: str) -> list[str]:
        """Return those of ``names`` that ``table`` has, and add a notice of the others."""
        if absent_names := [name for name in names if table.find_index(name) is None]:
            self.notices.append(Notice(notice_code, source=table.source, columns=absent_names))
        return [name for name in names if name not in absent_names]

    def _read_groups(self, parser: ColumnParser, samples: pd.DataFrame) -> np.ndarray | None:
        """Return each sample's group. A row whose group is missing is a group of its own."""
        name = self.models.settings.group_column
        if name and self._find_columns(parser.table, (name,), "group_column_absent"):
            rows = samples["row"].to_numpy()
            codes = parser.parse_labels(name).codes[rows]
            return np.where(codes < 0, -1 - rows, codes)
        if "group" in samples:
            return samples["group"].to_numpy()
        if not name and self.models.settings.group_type:
            self.notices.append(Notice("groups_unknown"))
        return None

    def _read_times(self, parser: ColumnParser) -> np.ndarray | None:
        """Return the rank in time of each row of the file, if the run was in time order. A missing time ranks first."""
        if (time := self.models.schema.time) is None:
            return None
        columns = [] if time.name == ROW_ORDER else [time]
        if parser.table.find_index(time.name) is None and ", " in time.name:  # Such as a year and a month.
            columns = [Column(name, "numeric") for name in time.name.split(", ")]
        names = tuple(column.name for column in columns)
        if not names or len(self._find_columns(parser.table, names, "time_column_absent")) < len(names):
            return np.arange(self.row_count)
        keys = [_parse_time_key(parser, column) for column in columns]
        return np.unique(np.nan_to_num(np.column_stack(keys), nan=-np.inf), axis=0, return_inverse=True)[1].ravel()

    def _check_overlap(self, hashes: pd.Series, source: str) -> None:
        """Warn if more rows equal a training row than the duplicates within the training rows predict."""
        training_hashes = pd.Series(_hash_labeled_rows(self.models.values, self.models.target))
        fraction = hashes.isin(training_hashes).mean()
        if fraction > training_hashes.duplicated(keep=False).mean() + _MAX_OVERLAP:
            self.notices.append(Notice("training_rows_evaluated", source=source, fraction=fraction))


def _parse_time_key(parser: ColumnParser, column: Column) -> np.ndarray:
    """Return a sort key for each row: its date, its number or, if the column has other labels, their rank."""
    if column.type_name == "date":
        return read_times(parser, column)[0]
    parsed = parser.parse_numbers(column.name)
    return parser.parse_labels(column.name).codes if parsed.n_invalid else parsed.values


def _hash_labeled_rows(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    return hash_rows(values) ^ hash_rows(target[:, None])
