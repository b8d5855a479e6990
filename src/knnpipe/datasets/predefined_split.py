"""Parsing of the columns that define partitions, folds, groups and subgroups."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from knnpipe.datasets.dataset import TEST, TRAIN, VALIDATION, Dataset, DependenceInfo, Labels, PredefinedSplit
from knnpipe.datasets.matrix import parse_column
from knnpipe.datasets.numbers import MAX_DISCRETE_VALUES
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column
from knnpipe.errors import SettingsError
from knnpipe.utils.formatting import format_number

_PARTITION_LABELS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_PARTITION_LABELS |= dict.fromkeys(["validation", "valid", "val", "validate", "dev"], VALIDATION)
_TRUE_LABELS = ("1", "true", "yes", "t", "y")
_FALSE_LABELS = ("0", "false", "no", "f", "n")
_MAX_SUBGROUPS = 50


def apply_predefined_split(dataset: Dataset, parser: ColumnParser, roles: dict[str, str]) -> Dataset:
    """Return the dataset with the values of the columns that `roles` gives for the split and for `truth`."""
    rows = dataset.row_numbers
    predefined = PredefinedSplit(read_partitions(parser, roles, rows))
    if "fold_column" in roles:
        folds, levels = _read_codes(parser, roles, "fold_column", rows, predefined.partitions != TEST)
        predefined = replace(predefined, folds=folds, fold_labels=tuple(levels))
    if "group" in roles:
        groups, _ = _read_codes(parser, roles, "group", rows, is_required=True)
        dataset = replace(dataset, groups=groups, dependence=DependenceInfo(roles["group"]))
    if "truth" in roles:
        truth = parse_column(parser, Column(roles["truth"], "numeric"))[rows]
        if dataset.schema.classes or np.isnan(truth).any():
            raise SettingsError("truth needs a regression, and the noise-free value of the target in every row.")
        dataset = replace(dataset, noise_free_target=truth)
    return replace(dataset, predefined=predefined)


def read_partitions(parser: ColumnParser, roles: dict[str, str], rows: np.ndarray) -> np.ndarray | None:
    """Return TRAIN, VALIDATION or TEST for each of `rows`, or None if neither split_column nor test_data is set."""
    is_test_data = rows >= parser.table.n_original_rows
    if "split_column" not in roles:
        return None if parser.table.appended is None else np.where(is_test_data, TEST, TRAIN)
    name = roles["split_column"]
    codes, levels = _read_codes(parser, roles, "split_column", rows, ~is_test_data)
    label_partitions = _PARTITION_LABELS | _map_boolean_labels(name)
    # The final -1 is selected by the code of a missing value.
    level_partitions = np.array([*(label_partitions.get(level.lower(), -1) for level in levels), -1])
    partitions = np.where(is_test_data, TEST, level_partitions[codes])
    parser.reject_values(name, partitions < 0, "is not train, validation or test.", rows)
    return partitions


def _read_codes(
    parser: ColumnParser, roles: dict[str, str], role: str, rows: np.ndarray, is_required: np.ndarray | bool
) -> tuple[np.ndarray, list[str]]:
    labels = parser.parse_labels(roles[role])
    codes = labels.codes[rows]
    parser.reject_values(roles[role], (codes < 0) & is_required, f"is missing, but {role} needs a value there.", rows)
    return codes, labels.levels


def _map_boolean_labels(name: str) -> dict[str, int]:
    """Return the partition of each boolean label, if a column name such as `is_test` says which one is true."""
    is_test = bool(re.search("test|hold.?out", name.lower()))
    if is_test == ("train" in name.lower()):
        return {}
    if_true, if_false = (TEST, TRAIN) if is_test else (TRAIN, TEST)
    return dict.fromkeys(_TRUE_LABELS, if_true) | dict.fromkeys(_FALSE_LABELS, if_false)


def read_subgroups(parser: ColumnParser, name: str) -> Labels:
    """Return each row's subgroup: its label or, in a continuous column, its quartile."""
    if pc.count_distinct(parser.table.get_column(name)).as_py() > MAX_DISCRETE_VALUES:
        parsed = parser.parse_numbers(name)
        if not parsed.n_invalid and len(np.unique(parsed.values[~np.isnan(parsed.values)])) > MAX_DISCRETE_VALUES:
            return _bin_by_quartile(parsed.values)
    labels = parser.parse_labels(name)
    if (n_levels := len(labels.levels)) > _MAX_SUBGROUPS:
        raise SettingsError(
            f"subgroups includes {name!r}, which has {n_levels:,} values. The limit is {_MAX_SUBGROUPS}."
        )
    return labels


def _bin_by_quartile(values: np.ndarray) -> Labels:
    """Return up to four bins. A value that fills a quarter of the rows at either end, such as 0, gets its own."""
    present = values[~np.isnan(values)]
    edges = np.unique(np.quantile(present, [0.25, 0.5, 0.75], method="nearest"))
    if edges[-1] == present.max():
        edges = np.unique([*edges[:-1], present[present < edges[-1]].max()])
    codes = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
    levels = []
    for code in range(len(edges) + 1):
        low, high = values[codes == code].min(), values[codes == code].max()
        levels.append(format_number(low) if low == high else f"{format_number(low)} to {format_number(high)}")
    return Labels(codes.astype(np.int32), levels, [])
