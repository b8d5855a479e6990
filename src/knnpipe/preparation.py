"""Build a `Dataset` from a user's table: infer its task, features and split structure, and convert it to arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from knnpipe.config.data import DataConfig, FileConfig
from knnpipe.config.fields import SnvMode
from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.compatibility import check_column_coding
from knnpipe.datasets.coordinates import apply_spatial_blocks, find_coordinates, mask_zero_coordinates
from knnpipe.datasets.dataset import Dataset, SourceInfo
from knnpipe.datasets.drift import DriftDetector, build_drift_notices
from knnpipe.datasets.footer import read_training_table
from knnpipe.datasets.matrix import parse_column, stack_columns
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.predefined_split import apply_predefined_split, read_subgroups
from knnpipe.datasets.schema import Column, Schema
from knnpipe.datasets.target import check_target, infer_target
from knnpipe.datasets.text import count_level_tokens
from knnpipe.datasets.type_inference import (
    NOT_LAGGED,
    add_time_features,
    describe_excluded_columns,
    find_identifier_columns,
    infer_features,
)
from knnpipe.errors import DataError, SettingsError, suggest_choice
from knnpipe.forecasting.lag_features import (
    SampleMatrix,
    build_lag_samples,
    check_series_coding,
    check_times,
    format_lag_name,
    read_times,
)
from knnpipe.io.table import ReadOptions, ReadRequest, Table
from knnpipe.model_selection.split_inference.dependence import (
    Dependence,
    apply_dependence,
    build_time_column,
    drop_group_features,
    infer_dependence,
)
from knnpipe.notices import Notice
from knnpipe.utils.labels import normalize_name

_ROLES = ("target", "split_column", "fold_column", "group", "time", "truth")


@dataclass(frozen=True)
class _Inputs:
    """The input tables, and the state that all steps of `prepare_dataset` share."""

    config: DataConfig
    roles: dict[str, str]  # For each of `_ROLES` that is set, the column's name as the table spells it.
    series_names: list[str]
    training: ColumnParser
    combined: ColumnParser  # The training rows, followed by those of test_data.
    notices: list[Notice]  # Each step appends its own.

    @cached_property
    def test(self) -> ColumnParser | None:
        table = self.combined.table.appended
        return None if table is None else ColumnParser(table, self.training.options, self.training.detected_options)


class _Features(NamedTuple):
    columns: list[InferredColumn]
    excluded: dict[str, list[str]]  # The other columns' names, by the reason for their exclusion.
    identifiers: list[str]


class _Time(NamedTuple):
    column: Column | None = None
    values: np.ndarray | None = None
    source_names: tuple[str, ...] = ()  # The table's columns that it is made of, coarsest first.


def prepare_dataset(
    config: DataConfig, data: Any = None, test_data: Any = None, threads: int = 1, snv: SnvMode = "never"
) -> Dataset:
    """Read and parse the data. The result holds no fitted state, so it is shared by all folds.

    Parameters
    ----------
    config : DataConfig
    data, test_data : DataFrame, optional
        Tables to use instead of the files that ``config`` names.
    threads : int, default 1
    snv : {"never", "auto", "always"}
        From `GridConfig.snv_mode`.

    Raises
    ------
    KnnpipeError
        If the data cannot be read, or does not agree with ``config``.
    """
    inputs = _read_inputs(config, data, test_data)
    target, has_target = _parse_target(inputs)
    features = _parse_features(inputs, target, threads)
    dependence = Dependence()
    if config.infers_split:
        dependence = infer_dependence(
            inputs.combined, features.columns, target, has_target, inputs.roles, config.coordinates
        )
    time = _parse_time(inputs, dependence, has_target)
    schema, values = _build_matrix(inputs, target, features, dependence, time, threads)
    _check_test_coding(inputs, schema, values)
    if config.is_forecast:
        unlagged = features.excluded.get(NOT_LAGGED, [])
        schema, samples = build_lag_samples(
            inputs.combined, schema, values, has_target, config, unlagged, inputs.notices
        )
    else:
        samples = _select_samples(inputs.combined, values, has_target, time)
    if config.relative_to is not None:
        schema = replace(schema, relative_to=_resolve_reference_feature(schema, config.relative_to))

    dataset = _build_dataset(inputs, replace(schema, snv=snv), samples, target, dependence)
    dataset = apply_predefined_split(dataset, inputs.combined, inputs.roles)
    if config.infers_split:
        dataset = apply_dependence(dataset, dependence, has_target)
    dataset = apply_spatial_blocks(dataset, config.spatial_blocks)
    return _add_drift_notices(dataset, inputs.test) if inputs.test else dataset


def get_read_options(config: DataConfig) -> ReadOptions:
    """Return the settings of ``config`` that control how a file is read."""
    return ReadOptions(**{name: getattr(config, name) for name in [*FileConfig.model_fields, "match_case"]})


def _read_inputs(config: DataConfig, data: Any, test_data: Any) -> _Inputs:
    options = get_read_options(config)
    table = read_training_table(config.data if data is None else data, ReadRequest(options, [config.target]))
    roles = {role: table.resolve_name(name, role) for role in _ROLES if (name := config.get_column(role)) is not None}
    series_names = table.resolve_names(config.series, "series")
    for role, name in [*roles.items(), *(("series", name) for name in series_names)]:
        if role != "target" and name == roles["target"]:
            raise SettingsError(f"{role} and target both name {name!r}. Use a different column for {role}.")

    notices = list(table.notices)
    training = combined = ColumnParser(table, options)
    if config.test_data:
        test_table = _read_test_table(config.test_data if test_data is None else test_data, table, options)
        test_table.resolve_name(roles["target"], "In test_data,")
        combined = ColumnParser(table.append_rows(test_table), options)
        combined.detected_options = training.detected_options  # Both parsers record conventions in this object.
        notices += test_table.notices
    return _Inputs(config, roles, series_names, training, combined, notices)


def _read_test_table(source: Any, training_table: Table, options: ReadOptions) -> Table:
    """Read test_data, which is expected to have the training table's header and levels."""
    options = replace(options, header=None if training_table.has_header else False)
    levels = {name: declared.levels for name, declared in training_table.declared_categories.items()}
    return read_training_table(source, ReadRequest(options, training_table.names, levels=levels))


def _parse_target(inputs: _Inputs) -> tuple[InferredColumn, np.ndarray]:
    """Return the target, and a mask of the rows in which it is usable."""
    config, name = inputs.config, inputs.roles["target"]
    is_categorical = name in inputs.training.table.resolve_names(config.categorical, "categorical")
    task = config.task or ("classification" if is_categorical else None)
    target = infer_target(inputs.combined, name, task, is_series=config.is_forecast)
    return target, check_target(inputs.combined, target, inputs.notices)


def _parse_features(inputs: _Inputs, target: InferredColumn, threads: int) -> _Features:
    """Infer the features from the training table alone, and then parse them in test_data too."""
    config, training = inputs.config, inputs.training
    features, excluded = infer_features(training, config, inputs.roles, target, inputs.notices, threads)
    identifiers = find_identifier_columns(training.table, features, excluded)
    if config.missing is None:
        features = mask_zero_coordinates(features, find_coordinates(training, features, config), inputs.notices)
    if inputs.test:
        features = [_append_test_values(feature, inputs.test, target) for feature in features]
    return _Features(features, excluded, identifiers)


def _append_test_values(feature: InferredColumn, test_parser: ColumnParser, target: InferredColumn) -> InferredColumn:
    assert feature.column is not None
    test_parser.table.resolve_name(feature.column.name, "In test_data,")
    if feature.column is target.column:  # A forecast's lagged target, which was parsed from both tables.
        return feature
    return feature._replace(values=np.concatenate([feature.values, parse_column(test_parser, feature.column)]))


def _parse_time(inputs: _Inputs, dependence: Dependence, has_target: np.ndarray) -> _Time:
    """Return the configured time column, or else the inferred one."""
    if (name := inputs.roles.get("time")) is not None:
        column = Column(name, "date" if inputs.combined.has_dates(name) else "numeric")
        return _Time(column, read_times(inputs.combined, column)[0], (name,))
    if dependence.time:
        return _Time(*build_time_column(inputs.combined, dependence.time, has_target), tuple(dependence.time.names))
    return _Time()


def _build_matrix(
    inputs: _Inputs, target: InferredColumn, features: _Features, dependence: Dependence, time: _Time, threads: int
) -> tuple[Schema, np.ndarray]:
    """Return the schema, and the feature values of every row. Group columns are dropped and time columns added."""
    assert target.column is not None
    config, table, notices = inputs.config, inputs.training.table, inputs.notices
    selected = features.columns
    if not config.features:
        selected = drop_group_features(selected, dependence.group_columns, notices)
    selected, trend_features = add_time_features(inputs.combined, selected, time.source_names, config)
    columns = [feature.column for feature in selected if feature.column]
    notices += describe_excluded_columns(features.excluded, [column.name for column in columns])
    if not columns:
        problem = f"{table.source} has no column to predict {target.column.name!r} from."
        raise DataError(" ".join([problem, *map(str, notices)]))

    key_names = [inputs.roles.get("group"), *inputs.series_names, *dependence.group_columns, *time.source_names[:1]]
    schema = Schema(
        columns=columns,
        target=target.column,
        read_options=get_read_options(config),
        detected_options=inputs.training.detected_options.sort_columns(),
        file_columns=table.names,
        time=time.column,
        max_levels=config.max_levels,
        passthrough_columns=tuple(filter(None, [*features.identifiers, *key_names])),
        trend_features=trend_features,
        coordinates=find_coordinates(inputs.combined, selected, config),
        has_text_labels=target.column.name in table.string_columns,
    )
    if not config.is_forecast:
        schema = replace(schema, columns=[_add_level_tokens(column, schema) for column in columns])
    tokens = [parse_column(inputs.combined, column) for column in schema.token_columns]
    return schema, stack_columns(schema.parsed_columns, [*(feature.values for feature in selected), *tokens], threads)


def _add_level_tokens(column: Column, schema: Schema) -> Column:
    is_tokenized = schema.has_high_cardinality(column)
    return replace(column, n_tokens=count_level_tokens(column.levels)) if is_tokenized else column


def _check_test_coding(inputs: _Inputs, schema: Schema, values: np.ndarray) -> None:
    """Check that the rows of test_data, if there are any, are coded as the training rows are."""
    if inputs.test:
        check_coding = check_series_coding if inputs.config.is_forecast else check_column_coding
        inputs.notices.extend(check_coding(inputs.test, schema, *np.split(values, [len(inputs.training.table)])))


def _add_drift_notices(dataset: Dataset, test_parser: ColumnParser) -> Dataset:
    """Return ``dataset`` with a warning if the features or a numeric target of test_data differ from training."""
    is_test = dataset.row_numbers >= dataset.source.n_training_rows
    training, test = (dataset.select_step(np.flatnonzero(mask), 1) for mask in (~is_test, is_test))
    if not len(training):
        return dataset
    schema = dataset.schema
    comparisons = [(schema, dataset.values)]
    if not schema.classes and not schema.is_forecast:  # A forecast's target is among its features.
        comparisons.append((replace(schema, columns=[schema.target]), dataset.target[:, None]))
    drift = []
    for compared_schema, values in comparisons:
        detector = DriftDetector(compared_schema, values[training], dataset.assign_blocks(training))
        detector.add_rows(values[test], None if dataset.groups is None else dataset.groups[test].astype(np.uint64))
        drift += detector.find_drift()
    notices = build_drift_notices(drift, test_parser.table.source, test_parser.options)
    return replace(dataset, source=replace(dataset.source, notices=[*dataset.source.notices, *notices]))


def _select_samples(parser: ColumnParser, values: np.ndarray, has_target: np.ndarray, time: _Time) -> SampleMatrix:
    """Return the rows that have a target, in time order if there are times."""
    rows = np.flatnonzero(has_target)
    if time.column is None or time.values is None:
        return SampleMatrix(values if has_target.all() else values[rows], rows)
    check_times(parser, time.column, time.values, has_target)
    rows = rows[np.argsort(time.values[rows], kind="stable")]
    return SampleMatrix(values[rows], rows, time.values[rows])


def _resolve_reference_feature(schema: Schema, relative_to: str) -> str:
    """Return the feature that ``relative_to`` names. In a forecast, a column's name means its first lag."""
    numeric_names = [
        name
        for name, column in zip(schema.feature_names, schema.source_columns, strict=True)
        if get_column_type(column).is_numeric
    ]
    for name in numeric_names:
        if normalize_name(name) in (normalize_name(relative_to), normalize_name(format_lag_name(relative_to, 1))):
            return name
    suggestion = suggest_choice(relative_to, numeric_names)
    raise SettingsError(f"relative_to must be a numeric feature, but {relative_to!r} is not. {suggestion}")


def _build_dataset(
    inputs: _Inputs, schema: Schema, samples: SampleMatrix, target: InferredColumn, dependence: Dependence
) -> Dataset:
    config, table, parser = inputs.config, inputs.training.table, inputs.combined
    display_names = [*table.resolve_names(config.show, "show"), *(column.name for column in schema.text_columns)]
    if schema.is_forecast:  # A neighbor is identified by its time and its series.
        display_names += [inputs.roles["time"], *inputs.series_names]
    source = SourceInfo(
        n_rows=len(parser.table),
        n_training_rows=len(table),
        notices=[*inputs.notices, *_check_empty_features(schema, samples.values), *dependence.warnings],
        subgroups={name: read_subgroups(parser, name) for name in table.resolve_names(config.subgroups, "subgroups")},
        display_columns={name: parser.get_raw_labels(name) for name in display_names},
    )
    values, rows = samples.values, samples.row_numbers
    return Dataset(
        schema=schema,
        values=values,
        target=(target.values[rows] - 1).astype(np.int32) if schema.classes else target.values[rows],
        row_numbers=rows,
        has_missing=np.isnan(values.sum(axis=0)) if values.dtype.kind == "f" else np.zeros(values.shape[1], bool),
        source=source,
        times=samples.times,
        steps=samples.steps,
    )


def _check_empty_features(schema: Schema, values: np.ndarray) -> list[Notice]:
    """Return a warning if some columns are missing in every sample, so that only rows with no target have them."""
    empty_names = []
    for column, column_values in zip(schema.source_columns, values.T, strict=False):
        is_missing = get_column_type(column).is_missing
        if is_missing(column_values[:1]).all() and is_missing(column_values).all():  # The first test saves a scan.
            empty_names.append(column.name)
    return [Notice("empty_in_labeled_rows", columns=list(dict.fromkeys(empty_names)))] if empty_names else []
