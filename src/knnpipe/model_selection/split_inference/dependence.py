"""Infer the dependence between rows when the config names neither a group nor a time.

The first of these that is detected determines the split: a column named like a group, a time index, a column within
which the target is constant, sites, replicates, duplicates, and the row order. Weaker evidence only yields *candidate
groups*, which keep the random split and get an additional score on unseen groups.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.dataset import ROW_ORDER, TEST, Dataset, DependenceInfo
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.predefined_split import read_partitions
from knnpipe.datasets.schema import Column
from knnpipe.model_selection.split_inference import groups, replicates, time_order
from knnpipe.model_selection.split_inference.probe import Probe
from knnpipe.model_selection.split_inference.time_order import TimeIndex
from knnpipe.model_selection.split_inference.variables import (
    Variable,
    convert_target,
    factorize_values,
    is_crossed,
    is_same_partition,
    read_variables,
)
from knnpipe.notices import Notice
from knnpipe.utils.duplicates import find_duplicates

# The group types. Their values are part of the format of summary.json.
_COLUMN, _SITES, _REPLICATES, _DUPLICATES = "subject", "sites", "twins", "copies"

_MIN_ROWS = 24
_ROW_BLOCK_COUNT = 4
_MAX_SAMPLED_COLUMNS = 40  # Enough to distinguish the rows of a wide table.
_MIN_LEAKING_FRACTION = 0.1  # Of the test rows. With fewer in training groups, a predefined split counts as grouped.


@dataclass(frozen=True)
class Dependence:
    """The result of split inference. Arrays have one element for each row that has a target."""

    groups: np.ndarray | None = None
    group_type: str = ""
    group_columns: tuple[str, ...] = ()  # The columns that identify the groups, which are excluded from the features.
    time: TimeIndex | None = None
    alternative_groupings: dict[str, np.ndarray] = field(default_factory=dict)  # Codes by column name.
    oversampled_class: int | None = None  # The 1-based code of a class whose rows were interpolated, as by SMOTE.
    warnings: tuple[Notice, ...] = ()

    def take(self, rows: np.ndarray) -> Dependence:
        """Return the dependence of ``rows``, with the groups numbered in order of appearance."""
        return replace(
            self,
            groups=None if self.groups is None else pd.factorize(self.groups[rows])[0],
            time=self.time and self.time._replace(values=self.time.values[rows]),
            alternative_groupings={name: codes[rows] for name, codes in self.alternative_groupings.items()},
        )


def infer_dependence(
    parser: ColumnParser,
    features: list[InferredColumn],
    target: InferredColumn,
    has_target: np.ndarray,
    roles: dict[str, str],
    coordinates: Sequence[str] | None,
) -> Dependence:
    """Detect the dependence between the rows of a table.

    All columns without a role are examined, so that the split does not depend on the choice of features.

    Parameters
    ----------
    parser, features, target
        The table, and those of its columns that are already parsed.
    has_target : ndarray of bool, shape (n_file_rows,)
    roles : dict
        The column that each setting such as ``target`` or ``split_column`` names.
    coordinates : sequence of str or None
        The ``coordinates`` setting.
    """
    if coordinates:
        coordinates = parser.table.resolve_names(coordinates, "coordinates")
    rows = np.flatnonzero(has_target)
    dependence = Dependence()
    if len(rows) >= _MIN_ROWS:
        columns, dates = read_variables(parser, features, roles.values())
        dependence = _detect_dependence(columns, dates, convert_target(target), rows, coordinates)
    partitions = read_partitions(parser, roles, rows)
    return dependence if partitions is None else _reconcile_with_test_rows(dependence, partitions == TEST)


def _detect_dependence(
    columns: list[Variable],
    dates: list[Variable],
    target: Variable,
    rows: np.ndarray,
    coordinates: Sequence[str] | None,
) -> Dependence:
    # Rows are sampled in the order of their hashes, which makes the result independent of the file's row order.
    hashed_columns = [target, *_subsample_columns(columns), *dates]
    table = pd.DataFrame(dict(enumerate(column.values[rows] for column in hashed_columns)))
    order = np.argsort(pd.util.hash_pandas_object(table, index=False).to_numpy(), kind="stable")
    shuffled_rows = rows[order]
    columns = _select_examined_columns(columns)
    dependence = _detect_from_values(
        [column.take(shuffled_rows) for column in columns],
        [date.take(shuffled_rows) for date in dates],
        target.take(shuffled_rows),
        coordinates,
    ).take(np.argsort(order))

    # If the file is sorted by a candidate group column, that column's score already covers the row order.
    is_sorted_by_group = any(map(time_order.is_contiguous, dependence.alternative_groupings.values()))
    if dependence.time or dependence.group_type not in ("", _DUPLICATES) or is_sorted_by_group:
        return dependence
    action = time_order.assess_row_order([column.take(rows) for column in columns], target.take(rows))
    if action is None:
        return dependence
    if action == "split" and not dependence.group_type:
        return Dependence(time=TimeIndex((), np.arange(len(rows), dtype=float)))
    blocks = np.arange(len(rows)) * _ROW_BLOCK_COUNT // len(rows)
    return replace(dependence, alternative_groupings=dependence.alternative_groupings | {ROW_ORDER: blocks})


def _subsample_columns(columns: list[Variable]) -> list[Variable]:
    return columns[:: len(columns) // _MAX_SAMPLED_COLUMNS + 1]


def _select_examined_columns(columns: list[Variable]) -> list[Variable]:
    """Thin out the numeric columns with numbered names, such as pixel17, after the first `_MAX_SAMPLED_COLUMNS`."""
    step = len(columns) // _MAX_SAMPLED_COLUMNS + 1
    return [
        column
        for index, column in enumerate(columns)
        if index < _MAX_SAMPLED_COLUMNS
        or index % step == 0
        or column.is_categorical
        or not re.search(r"\d\]?$", column.name)
    ]


def _detect_from_values(
    columns: list[Variable], dates: list[Variable], target: Variable, coordinates: Sequence[str] | None
) -> Dependence:
    """Return the strongest dependence that the values show. The rows must be in random order."""
    groupings = groups.find_groupings(columns)
    probe = Probe(columns, target)
    if grouping := groups.find_named_grouping(groupings, probe):
        crossed = [other for other in groupings if is_crossed(other.codes, grouping.codes)]
        dependence = _describe_groups(grouping.codes, _COLUMN, groupings, grouping.column.name)
        return replace(dependence, alternative_groupings=groups.find_candidate_groups(crossed, probe))
    if time := time_order.find_time_index(columns, {date.name: date.values for date in dates}, target):
        # In panel data, the candidate group columns identify the series. Exclude the columns of the time index.
        is_panel = len(np.unique(time.values)) < len(time.values) / 2
        series = [grouping for grouping in groupings if is_panel and grouping.column.name not in time.names]
        return Dependence(time=time, alternative_groupings=groups.find_candidate_groups(series, probe))

    continuous = replicates.stack_continuous_features(columns)
    duplicates = _detect_duplicates([*columns, *dates], continuous, probe)
    unique_rows = np.arange(len(target.values)) if duplicates is None else np.unique(duplicates, return_index=True)[1]
    if grouping := groups.find_constant_target_grouping(groupings, probe, unique_rows):
        return _describe_groups(grouping.codes, _COLUMN, groupings, grouping.column.name)
    if (sites := replicates.find_sites(columns, coordinates)) is not None:
        return _describe_groups(factorize_values(sites), _SITES, groupings)
    alternative_groupings = groups.find_candidate_groups(groupings, probe)
    if (codes := replicates.find_replicates(continuous)) is not None:
        dependence = _describe_groups(codes, _REPLICATES, groupings)
        return (
            dependence if dependence.group_columns else replace(dependence, alternative_groupings=alternative_groupings)
        )
    return Dependence(
        groups=duplicates,
        group_type="" if duplicates is None else _DUPLICATES,
        alternative_groupings=alternative_groupings,
        oversampled_class=replicates.find_oversampled_class(continuous, target),
    )


def _describe_groups(
    codes: np.ndarray, group_type: str, groupings: list[groups.Grouping], column_name: str | None = None
) -> Dependence:
    """Return the dependence on the groups ``codes``, with every column that identifies the same groups."""
    names = [] if column_name is None else [column_name]
    for grouping in groupings:
        # Beside a group column, a measurement that differs for each group, such as a county's area, stays a feature.
        is_identifier = column_name is None or grouping.column.is_categorical or grouping.has_group_name
        if is_identifier and grouping.column.name not in names and is_same_partition(grouping.codes, codes):
            names.append(grouping.column.name)
    return Dependence(codes, _COLUMN if names else group_type, tuple(names))


def _detect_duplicates(columns: list[Variable], continuous: np.ndarray, probe: Probe) -> np.ndarray | None:
    """Return groups of rows that are equal in all features, in all but one, or in the continuous ones."""
    features = _subsample_columns([column for column in columns if column.is_feature])
    if not features:
        return None
    matrix = np.column_stack([feature.values for feature in features]).astype(float)
    target = probe.target.values
    if (codes := replicates.find_duplicate_groups(matrix, target)) is not None:
        return codes
    for values in (replicates.drop_differing_column(matrix, target), continuous):
        codes = replicates.find_duplicate_groups(values, target) if values.size else None
        if codes is not None and groups.is_leaking(factorize_values(find_duplicates(values).first), probe):
            return codes
    return None


def _reconcile_with_test_rows(dependence: Dependence, is_test: np.ndarray) -> Dependence:
    """Discard any dependence that the predefined test rows ignore, so that validation resembles the test."""
    dependence = replace(dependence, alternative_groupings={})
    if not is_test.any() or is_test.all():
        return dependence
    codes = None if dependence.group_type == _DUPLICATES else dependence.groups
    if codes is not None and np.isin(codes[is_test], codes[~is_test]).mean() >= _MIN_LEAKING_FRACTION:
        column = next(iter(dependence.group_columns), None)
        return Dependence(warnings=(Notice("group_leakage", column=column, dependence=dependence.group_type),))
    time = dependence.time
    if time and not time.values[is_test].min() > np.nanmax(time.values[~is_test], initial=-np.inf):
        return replace(dependence, time=None)
    return dependence


def build_time_column(parser: ColumnParser, time: TimeIndex, has_target: np.ndarray) -> tuple[Column, np.ndarray]:
    """Return an inferred time's column, and its value for each row of the file. A missing time becomes the earliest."""
    times = np.full(len(has_target), np.nan)
    times[has_target] = np.nan_to_num(time.values, nan=np.nanmin(time.values))
    is_date = len(time.names) == 1 and parser.has_dates(time.names[0])
    return Column(time.name, "date" if is_date else "numeric"), times


def drop_group_features(
    features: list[InferredColumn], group_columns: Sequence[str], notices: list[Notice]
) -> list[InferredColumn]:
    """Return the features without ``group_columns``, which cannot predict a new group, and update ``notices``."""
    remaining = [feature for feature in features if feature.column and feature.column.name not in group_columns]
    dropped = [feature.column.name for feature in features if feature.column and feature.column.name in group_columns]
    if not remaining or not dropped:
        return features
    notices[:] = [
        notice for notice in notices if notice.code != "levels_pooled" or notice.parameters["column"] not in dropped
    ]
    notices.append(Notice("group_columns_excluded", columns=dropped))
    return remaining


def apply_dependence(dataset: Dataset, dependence: Dependence, has_target: np.ndarray) -> Dataset:
    """Return ``dataset`` with the inferred groups, the candidate groups and the related notices."""
    indices = (np.cumsum(has_target) - 1)[dataset.row_numbers]
    notices = list(dataset.source.notices)
    if dependence.oversampled_class is not None:
        notices.append(Notice("oversampled_class", label=dataset.schema.classes[dependence.oversampled_class - 1]))
    if dependence.time and (n_missing := np.isnan(dependence.time.values).sum()):
        notices.append(Notice("missing_time", column=dependence.time.name, row_count=n_missing))
    return replace(
        dataset,
        groups=None if dependence.groups is None else dependence.groups[indices],
        dependence=DependenceInfo(
            group_column=next(iter(dependence.group_columns), None),
            group_type=dependence.group_type,
            is_inferred=dependence.groups is not None or dependence.time is not None,
            alternative_groupings={name: codes[indices] for name, codes in dependence.alternative_groupings.items()},
        ),
        source=replace(dataset.source, notices=notices),
    )
