"""Builders of the small tables that these tests parse."""

import numpy as np
import pandas as pd
import pyarrow as pa

from knnpipe.datasets.parser import ColumnParser
from knnpipe.io.table import ReadOptions, Table

# 100 distinct non-integers, in no order.
VALUES = (np.arange(100) * 37 % 101 + 0.5).tolist()


def make_parser(values, name="a", training=None, delimiter=",", categories=None, **options):
    """Return a parser of one column of strings. With `training`, a parser, the values are new rows."""
    column = pa.chunked_array([[None if value is None else str(value) for value in values]], pa.string())
    declared = {name: categories} if categories else {}
    line_numbers = np.arange(len(column)) + 2
    table = Table("data.csv", [name], [column], line_numbers, separator=delimiter, declared_categories=declared)
    return ColumnParser(table, ReadOptions(**options), training.detected_options if training else None)


def make_csv(row_count=200, sep=",", **columns):
    """Return a CSV of the normally distributed columns x and y, replaced or extended by `columns`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=row_count), "y": rng.normal(size=row_count)}).round(4)
    return frame.assign(**columns).to_csv(index=False, sep=sep)


def get_type_names(dataset):
    return {column.name: column.type_name for column in dataset.schema.columns}
