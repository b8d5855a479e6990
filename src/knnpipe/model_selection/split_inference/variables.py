"""The representation of a table's columns for split inference, and statistics on their integer codes."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import pyarrow.compute as pc

from knnpipe.errors import DataError
lazy from knnpipe.datasets.base import InferredColumn
lazy from knnpipe.datasets.numbers import parse_plain_numbers
lazy from knnpipe.datasets.parser import ColumnParser
lazy from knnpipe.datasets.type_inference import infer_feature

_MAX_ENCODED_LEVELS = 10  # Only the most frequent levels are one-hot encoded.
_MIN_NESTED_FRACTION = 0.98  # Tolerates a few data-entry errors.
_MAX_DISTINCT_FRACTION = 0.98  # Labels with more distinct values per row cannot form groups.
_MAX_ORDINAL_LEVELS = 7  # An ordinal column with more levels may be a group column, as R stores those as ordered.
_MIN_INEXACT_INTEGER = 2**53  # Larger identifiers collide as floats.
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class Variable(NamedTuple):
    """A column as one number per row."""

    name: str
    values: np.ndarray  # Numbers, or the codes of labels. NaN is missing.
    is_categorical: bool
    is_feature: bool  # Whether type inference would accept it as a feature.

    def take(self, rows: np.ndarray) -> Variable:
        return self._replace(values=self.values[rows])


def read_variables(
    parser: ColumnParser, features: list[InferredColumn], excluded_names: Collection[str]
) -> tuple[list[Variable], list[Variable]]:
    """Return the table's categorical and numeric columns, and its date columns, whether or not they are features."""
    features_by_name = {feature.column.name: feature for feature in features if feature.column}
    columns: list[Variable] = []
    dates: list[Variable] = []
    for name in parser.table.names:
        if name in excluded_names or (name not in features_by_name and parser.table.n_matrix_columns is not None):
            continue
        feature = features_by_name.get(name) or _infer_optional_feature(parser, name)
        is_scalar = feature and feature.values.ndim == 1  # A text feature is compared as a whole string.
        type_name, values = _convert_feature(feature) if feature and is_scalar else _parse_raw_column(parser, name)
        if type_name:
            variable = Variable(name, values, type_name == "categorical", feature is not None)
            (dates if type_name == "date" else columns).append(variable)
    return columns, dates


def convert_target(target: InferredColumn) -> Variable:
    """Return the target as an unnamed variable."""
    type_name, values = _convert_feature(target)
    return Variable("", values, is_categorical=type_name == "categorical", is_feature=False)


def _infer_optional_feature(parser: ColumnParser, name: str) -> InferredColumn | None:
    with suppress(DataError):
        if (feature := infer_feature(parser, name, is_requested=False)).column:
            return feature
    return None


def _convert_feature(feature: InferredColumn) -> tuple[str, np.ndarray]:
    """Return the type name and values of a parsed column. Month names become numbers."""
    assert feature.column is not None
    type_name, levels = feature.column.type_name, feature.column.levels
    months = [level[:3].lower() for level in levels]
    if type_name == "categorical" and sorted(months) == sorted(_MONTHS):
        return "numeric", np.array([np.nan, *map(_MONTHS.index, months), np.nan])[feature.values.astype(int)]
    if type_name == "ordinal" and len(levels) > _MAX_ORDINAL_LEVELS:
        return "categorical", feature.values
    if type_name == "categorical":
        return "categorical", np.where(feature.values > 0, feature.values, np.nan)
    return type_name, feature.values


def _parse_raw_column(parser: ColumnParser, name: str) -> tuple[str | None, np.ndarray]:
    """Return the type name and values of a column that is not a feature. The type is None if it is unusable."""
    column = parser.table.get_column(name)
    try:
        if parser.has_dates(name):
            return "date", parser.parse_dates(name).values
        if column.type != "string" or parse_plain_numbers(column[:200]) is not None:
            numbers = parser.parse_numbers(name)
            if not numbers.n_invalid and not (np.abs(numbers.values) >= _MIN_INEXACT_INTEGER).any():
                return "numeric", numbers.values
    except DataError:
        return None, np.empty(0)
    if pc.count_distinct(column).as_py() > _MAX_DISTINCT_FRACTION * len(column):
        return None, np.empty(0)
    codes = parser.parse_labels(name).codes
    return "categorical", np.where(codes >= 0, codes, np.nan)


def factorize_values(values: np.ndarray) -> np.ndarray:
    """Return 0-based codes in the sort order of ``values``. Each missing value gets a code of its own."""
    codes, unique_values = pd.factorize(values, sort=True)
    is_missing = codes < 0
    codes[is_missing] = len(unique_values) + np.arange(is_missing.sum())
    return codes


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether rows with the same ``inner`` code nearly always have the same ``outer`` code."""
    outer_by_inner = np.empty(inner.max() + 1, outer.dtype)
    outer_by_inner[inner] = outer
    return bool((outer_by_inner[inner] == outer).mean() > _MIN_NESTED_FRACTION)


def is_crossed(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether neither grouping is nested in the other."""
    return not (is_nested(first, second) or is_nested(second, first))


def is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether each grouping is nested in the other."""
    return is_nested(first, second) and is_nested(second, first)


def compute_agreement(codes: np.ndarray, values: np.ndarray) -> float:
    """Return the chance-corrected probability that two rows with the same code have the same value."""
    value_codes = factorize_values(values)
    n_rows = len(value_codes)
    chance = _count_pairs(value_codes) / (n_rows * (n_rows - 1) / 2)
    return (_count_pairs(codes * n_rows + value_codes) / _count_pairs(codes) - chance) / (1 - chance + 1e-12)


def _count_pairs(codes: np.ndarray) -> float:
    sizes = pd.Series(codes).value_counts(sort=False).to_numpy(float)
    return float((sizes * (sizes - 1)).sum() / 2)


def encode_column(column: Variable) -> np.ndarray:
    """Return a (n_rows, 1) array of numbers with the mean imputed, or the one-hot encoding of labels."""
    values = pd.Series(column.values, dtype=float)
    if column.is_categorical:
        levels = values.value_counts().sort_index().nlargest(_MAX_ENCODED_LEVELS).index.to_numpy()
        return 1.0 * (column.values[:, None] == levels)
    return np.nan_to_num(values.fillna(values.mean()).to_numpy()[:, None])


def correlate_rows(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of paired rows, pooled over columns, or 0 if either array is constant."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    scale = np.sqrt((first**2).sum() * (second**2).sum())
    return float((first * second).sum() / scale) if scale else 0.0
