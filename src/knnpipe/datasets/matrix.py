"""Conversion between a table's columns and the feature matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.utils.system import map_blocks

_MAX_UNCOMPACTED_SIZE = 2**23  # A matrix with more elements is stored as uint8 if its values allow.
_TILE_ROWS, _TILE_COLUMNS = 4096, 32  # Transposing in tiles keeps the copy within the CPU cache.

type DecodedColumn = np.ndarray | pd.api.extensions.ExtensionArray


def parse_column(parser: ColumnParser, column: Column) -> np.ndarray:
    """Parse a column as the type that it had in training."""
    return get_column_type(column).parse(parser, column)


def parse_matrix(parser: ColumnParser, columns: Sequence[Column]) -> np.ndarray:
    """Parse `columns` into a matrix, as `stack_columns` returns it."""
    return stack_columns(columns, [parse_column(parser, column) for column in columns])


def stack_columns(columns: Sequence[Column], arrays: Sequence[np.ndarray], threads: int = 1) -> np.ndarray:
    """Stack the parsed `arrays` of `columns`, expanding each column into its components.

    Returns
    -------
    ndarray of shape (n_rows, n_components)
        float64 or, for a large matrix of integers from 0 to 255 such as images, uint8.
    """
    features = [
        get_column_type(column).extract_component(array, component) if component else array
        for column, array in zip(columns, arrays, strict=True)
        for component in column.components or [""]
    ]
    n_rows = len(features[0])
    is_large = n_rows * len(features) > _MAX_UNCOMPACTED_SIZE
    with np.errstate(invalid="ignore"):
        fits_uint8 = is_large and all((feature.astype(np.uint8) == feature).all() for feature in features)
    matrix = np.empty((n_rows, len(features)), np.uint8 if fits_uint8 else np.float64)

    def fill_rows(start: int, stop: int) -> None:
        for first in range(0, len(features), _TILE_COLUMNS):
            tile = slice(first, first + _TILE_COLUMNS)
            matrix[start:stop, tile] = np.array([feature[start:stop] for feature in features[tile]], matrix.dtype).T

    map_blocks(fill_rows, n_rows, _TILE_ROWS, threads)
    return matrix


def get_missing_mask(schema: Schema, values: np.ndarray) -> np.ndarray:
    """Return the mask of missing values, of shape (n_rows, len(schema.feature_names))."""
    features = values[:, : len(schema.feature_names)]
    is_nominal = [get_column_type(column).is_nominal for column in schema.source_columns]
    return np.where(is_nominal, features == 0, np.isnan(features))


def find_empty_rows(schema: Schema, values: np.ndarray) -> np.ndarray:
    """Return the mask of the rows in which every feature is missing. An empty text is all padding."""
    is_text = np.array([get_column_type(column).is_text for column in schema.source_columns])
    is_padding = is_text & (values[:, : len(is_text)] == 0)
    return np.asarray((get_missing_mask(schema, values) | is_padding).all(axis=1))


def decode_rows(schema: Schema, values: np.ndarray) -> dict[str, DecodedColumn]:
    """Return rows of the matrix by feature name, with labels in place of codes and a date in place of its components.

    Text is omitted, since it is hashed. `SourceInfo.display_columns` has the original.
    """
    decoded = {}
    for index, (feature, column) in enumerate(zip(schema.feature_names, schema.source_columns, strict=True)):
        column_type = get_column_type(column)
        if column_type.is_text:
            continue
        encoded = values[:, index].astype(float)
        if not (column_type.has_primary_component and column.components):
            decoded[feature] = _decode_levels(column, encoded) if column.levels else encoded
        elif feature.startswith(primary := f"{column.name} ({column.components[0]})"):
            texts = [None if np.isnan(value) else column_type.format(value) for value in encoded]
            decoded[column.name + feature.removeprefix(primary)] = pd.array(texts, "str")  # This keeps a lag's suffix.
    return decoded


def _decode_levels(column: Column, codes: np.ndarray) -> DecodedColumn:
    indices = codes - 1 if get_column_type(column).is_nominal else codes
    return pd.array(column.levels, "str").take(np.nan_to_num(indices, nan=-1).clip(-1).astype(int), allow_fill=True)
