"""Selection of the feature columns, and inference of their types."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.config.data import DataConfig
from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.column_types import COLUMN_TYPES, CategoricalType, OrdinalType, get_column_type
from knnpipe.datasets.identifiers import is_identifier, is_named_as_identifier
from knnpipe.datasets.matrix import parse_matrix
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.datasets.text import TextType
from knnpipe.errors import SettingsError
from knnpipe.io.frames import read_frame
from knnpipe.io.table import ReadOptions, Table
from knnpipe.notices import Notice
from knnpipe.utils.labels import match_levels
from knnpipe.utils.system import map_blocks

NOT_LAGGED = "not_lagged"
_MAX_IDENTIFIER_LENGTH = 100
_MAX_SERIAL_ROWS = 10_000  # The columns of a longer table are parsed in parallel.
_FRAME_OPTIONS = ReadOptions(missing=())


def infer_feature(parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn:
    """Return a column as the first type that accepts it. One that `is_requested` is never excluded as an identifier."""
    raw = parser.table.get_column(name)
    if raw.null_count == len(raw):
        return InferredColumn(None, exclusion_reason="empty")
    if not is_requested and is_identifier(parser, name):
        return InferredColumn(None, exclusion_reason="identifier")
    return next(filter(None, (column_type.infer(parser, name, is_requested) for column_type in COLUMN_TYPES.values())))


def infer_features(
    parser: ColumnParser,
    config: DataConfig,
    roles: dict[str, str],
    target: InferredColumn,
    notices: list[Notice],
    threads: int,
) -> tuple[list[InferredColumn], dict[str, list[str]]]:
    """Select the features of the training table, and parse each as its configured or inferred type.

    Parameters
    ----------
    roles : dict
        The column that each of the settings `target`, `group`, `time` and so on names.
    target : InferredColumn
        The parsed target, which is also a feature of a forecast.
    notices : list of Notice
        Notices about the features are appended to it.

    Returns
    -------
    features : list of InferredColumn
        In the order of the table.
    excluded : dict
        The names of the columns that were excluded automatically, by key of `notices.EXCLUSION_REASONS`.
    """
    table = parser.table
    names = _select_candidates(table, config, roles)
    categorical = set(table.resolve_names(config.categorical, "categorical"))
    ordinal = {table.resolve_name(name, "ordinal"): levels for name, levels in config.ordinal.items()}
    text = set(table.resolve_names(config.text, "text"))
    known_ahead = set(table.resolve_names(config.known_ahead, "known_ahead"))
    for setting, listed in (("text", text), ("known_ahead", known_ahead)):
        if invalid := sorted(name for name in listed if name not in names or name == roles["target"]):
            status = next((f"the {role}" for role, name in roles.items() if name == invalid[0]), "excluded")
            raise SettingsError(f"{setting} must list features, and {invalid[0]!r} is {status}.")
    are_all_requested = config.features is not None or len(names) == 1 or table.n_matrix_columns is not None

    def infer_column(name: str) -> InferredColumn:
        if name == roles["target"]:
            return target._replace(notice=None)
        if name in ordinal:
            levels = ordinal[name]
            if match_levels(levels, levels, config.match_case) != list(range(len(levels))):
                raise SettingsError(f"ordinal lists a level of {name!r} twice. List each level once.")
            return OrdinalType().build_column(parser, name, levels)
        if name in categorical:
            return CategoricalType.build_column(parser, name)
        is_requested = are_all_requested or name in known_ahead
        inferred = TextType.build_column(parser, name) if name in text else infer_feature(parser, name, is_requested)
        is_listed = name in text or name in known_ahead
        return _exclude_unlaggable(inferred, is_requested, is_listed) if config.is_forecast else inferred

    features = []
    excluded = defaultdict(list)
    if table.n_matrix_columns is not None and not config.features:
        used = {*roles.values(), *table.resolve_names([*config.ignore, *config.show], "ignore")}
        excluded["outside_matrix"] = [name for name in table.names[table.n_matrix_columns :] if name not in used]
    threads = threads if len(table) > _MAX_SERIAL_ROWS else 1
    results = map_blocks(lambda index, _: infer_column(names[index]), len(names), 1, threads)
    for name, inferred in zip(names, results, strict=True):
        if inferred.column:
            features.append(inferred)
            if inferred.notice:
                notices.append(inferred.notice)
            n_levels = len(inferred.column.levels)
            if get_column_type(inferred.column).is_nominal and n_levels > config.max_levels:
                max_levels = None if inferred.column.is_mostly_distinct else config.max_levels
                notices.append(Notice("levels_pooled", column=name, level_count=n_levels, max_levels=max_levels))
        # An empty, unnamed column is only padding in a spreadsheet, and is not reported.
        elif inferred.exclusion_reason != "empty" or name != f"c{table.names.index(name) + 1}":
            excluded[inferred.exclusion_reason].append(name)
    return features, dict(excluded)


def _select_candidates(table: Table, config: DataConfig, roles: dict[str, str]) -> list[str]:
    """Return the columns that the settings allow as features, in the order of the table."""
    # Without lags, a series key is an ordinary feature.
    reserved = {*roles.values(), *table.resolve_names(config.series if config.is_forecast else (), "series")}
    patterns = config.features or ()
    requested = table.resolve_names(patterns, "features")
    if any("*" in pattern or "?" in pattern for pattern in patterns):  # A wildcard matches no reserved column.
        literal_indices = {table.find_index(pattern) for pattern in patterns}
        requested = [name for name in requested if name not in reserved or table.find_index(name) in literal_indices]
    if requested:
        requested += table.resolve_names([*config.text, *config.known_ahead], "text or known_ahead")
    for role in ("target", "truth"):
        if roles.get(role) in requested and not (config.is_forecast and role == "target"):
            raise SettingsError(f"features includes {roles[role]!r}, which is the {role} and would leak. Remove it.")
    unused = set(table.resolve_names(config.ignore, "ignore"))
    if not requested:
        unused |= {*reserved, *table.resolve_names(config.show, "show")}
    selected = set(requested or table.names[: table.n_matrix_columns]) - unused
    return [name for name in table.names if name in selected or (config.is_forecast and name == roles["target"])]


def _exclude_unlaggable(inferred: InferredColumn, is_requested: bool, is_listed: bool) -> InferredColumn:
    """Keep a numeric column, keep another type only if it `is_requested`, and never keep text.

    `is_listed` means that the setting `text` or `known_ahead` names the column.
    """
    column = inferred.column
    if column is None or get_column_type(column).is_numeric:
        return inferred
    if not get_column_type(column).is_text:
        return inferred if is_requested else InferredColumn(None, exclusion_reason=NOT_LAGGED)
    if is_listed:
        raise SettingsError(f"{column.name!r} is free text, which cannot be used with lags. List it in categorical.")
    return InferredColumn(None, exclusion_reason="text_with_lags")


def add_time_features(
    parser: ColumnParser, features: list[InferredColumn], names: Sequence[str], config: DataConfig
) -> tuple[list[InferredColumn], tuple[str, ...]]:
    """Return the features with the time columns `names`, coarsest first, and the name of the trend feature.

    The calendar components of a time are always used. Each fit decides whether to use its trend.
    """
    if config.features or config.is_forecast or not names:
        return features, ()
    by_name = {feature.column.name: feature for feature in features if feature.column}
    ignored = parser.table.resolve_names(config.ignore, "ignore")
    for name in names:
        if name not in by_name and name not in ignored:
            by_name[name] = infer_feature(parser, name, is_requested=True)
    features = [by_name[name] for name in parser.table.names if name in by_name and by_name[name].column]
    if names[0] not in by_name or (time := by_name[names[0]].column) is None:
        return features, ()
    return features, (f"{time.name} ({time.components[0]})" if time.components else time.name,)


def describe_excluded_columns(excluded: dict[str, list[str]], used: Collection[str]) -> list[Notice]:
    """Return one notice for each reason in `excluded`, omitting the columns that were `used` after all."""
    unused = {reason: [name for name in names if name not in used] for reason, names in excluded.items()}
    return [Notice("columns_excluded", reason=reason, columns=names) for reason, names in unused.items() if names]


def find_identifier_columns(table: Table, features: list[InferredColumn], excluded: dict[str, list[str]]) -> list[str]:
    """Return the names of the columns that identify a row, which are copied to its prediction."""
    used = {feature.column.name for feature in features if feature.column}
    texts = [feature.column.name for feature in features if feature.column and _is_distinct(feature.column)]
    short_texts = [
        name
        for name in [*excluded.get("free_text", []), *excluded.get("text_with_lags", []), *texts]
        if _has_short_values(table.get_column(name))
    ]
    named = [name for name in table.names if name not in used and is_named_as_identifier(name)]
    return list(dict.fromkeys([*excluded.get("identifier", []), *excluded.get("counter", []), *short_texts, *named]))


def _is_distinct(column: Column) -> bool:
    return column.type_name == "text" or column.is_mostly_distinct


def _has_short_values(raw: pa.ChunkedArray) -> bool:
    return bool((pc.max(pc.utf8_length(raw[:200].cast(pa.string()))).as_py() or 0) <= _MAX_IDENTIFIER_LENGTH)


def infer_frame_schema(frame: pd.DataFrame) -> Schema:
    """Return the schema of an estimator's `X`. Every column is a feature, and numeric dtypes are taken as they are."""
    parser = _make_frame_parser(frame)
    columns = []
    for name, raw in zip(parser.table.names, parser.table.columns, strict=True):
        if raw.type == pa.string():
            columns.append(infer_feature(parser, name, is_requested=True).column or Column(name, "categorical"))
        else:
            columns.append(Column(name, "numeric"))
    return Schema(columns, Column("y", "numeric"), _FRAME_OPTIONS, parser.detected_options, [])


def parse_frame(frame: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return the float64 matrix of an estimator's `X`, under a schema from `infer_frame_schema`."""
    return parse_matrix(_make_frame_parser(frame, schema.detected_options), schema.columns).astype(float, copy=False)


def _make_frame_parser(frame: pd.DataFrame, detected_options: ReadOptions | None = None) -> ColumnParser:
    """Identify columns by position, as scikit-learn does, and ignore the index."""
    names = [f"c{index + 1}" for index in range(frame.shape[1])]
    table = read_frame(frame.set_axis(names, axis=1).reset_index(drop=True), "X")
    return ColumnParser(table, _FRAME_OPTIONS, detected_options)
