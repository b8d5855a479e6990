"""Checks that new rows are coded as the training rows were, for `predict`, `evaluate` and `test_data`.

A model would mistake a column that was recoded or lost for information about the target. `drift` tests distributions.
"""

import numpy as np

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.matrix import find_empty_rows
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Schema
from knnpipe.errors import DataError
from knnpipe.io.table import ReadOptions
from knnpipe.notices import Notice
from knnpipe.utils.labels import normalize_column_name

_RARELY_MISSING_FRACTION = 0.1  # Of the training rows.
_MAX_SAMPLE_ROWS = 20_000


def check_column_coding(parser: ColumnParser, schema: Schema, training: np.ndarray, new: np.ndarray) -> list[Notice]:
    """Raise an error for a column that is empty or recoded, and return warnings for empty ones that training allows.

    Parameters
    ----------
    parser : ColumnParser
        That of the new rows. The columns in its option `allow_unfamiliar` are not checked.
    training, new : ndarray of shape (n_rows, len(schema.feature_names))
        The two feature matrices.
    """
    if len(new) < 2 or len(new := new[~find_empty_rows(schema, new)]) < 2:
        return []
    source = parser.table.source
    training, new = (rows[:: len(rows) // _MAX_SAMPLE_ROWS + 1].astype(float) for rows in (training, new))
    warnings: dict[str, Notice] = {}  # By name, since one column can have several components.
    for column, training_values, new_values in zip(schema.source_columns, training.T, new.T, strict=True):
        if is_allowed_unfamiliar(parser.options, column.name):
            continue
        column_type = get_column_type(column)
        if column_type.is_missing(new_values).all():
            missing_fraction = column_type.is_missing(training_values).mean()
            if missing_fraction == 0:
                raise DataError(
                    f"In {source}, {column.name!r} is empty in every row, but no training row lacked it. Correct it"
                    f" or, to treat its values as missing, set allow_unfamiliar: {column.name}."
                )
            if missing_fraction < _RARELY_MISSING_FRACTION:
                warnings[column.name] = Notice("empty_column", source=source, column=column.name)
        if problem := column_type.describe_drift(parser, column, training_values, new_values):
            raise DataError(f"In {source}, {column.name!r} {problem}")
    return list(warnings.values())


def is_allowed_unfamiliar(options: ReadOptions, name: str) -> bool:
    """Return whether the setting ``allow_unfamiliar`` lists the column ``name``."""
    listed_names = (listed for entry in options.allow_unfamiliar for listed in [entry, *entry.split(",")])
    return normalize_column_name(name) in map(normalize_column_name, listed_names)
