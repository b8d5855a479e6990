"""Tables and assertions that the reader tests share."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

from knnpipe.io.readers import read_table
from knnpipe.io.table import ReadOptions, ReadRequest


def make_simple_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"x": rng.normal(size=60).round(2), "c": ["a", "b", "c"] * 20, "y": rng.normal(size=60).round(2)}
    )


def make_mixed_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "day": pd.date_range("2021-01-01", periods=60, freq="9D"),
            "price": rng.uniform(-2000, 90_000, 60).round(2),
            "town": rng.choice(["Århus", "Le Mans", "Köln"], 60),
            "sold": rng.random(60) < 0.5,
            "size": rng.normal(size=60).round(1),
            "y": rng.choice(["None", "Mild", "Sévère"], 60),
        }
    )
    frame.loc[[3, 17], "size"] = np.nan
    return frame


def to_csv(frame, **options):
    return frame.to_csv(index=False, **options)


FRAME = make_simple_frame()
MIXED = make_mixed_frame()
CSV = to_csv(FRAME)
ROWS = "".join(f"{i * 1.5},{'ab'[i % 2]}\n" for i in range(30))
ARFF_HEADER = "@relation r\n@attribute x integer\n@attribute c {a,'b',c} % three\n@attribute y real\n@data\n"


def read_columns(path, expected_columns=("y",)):
    """Return the unparsed values of each column, by name."""
    table = read_table(path, ReadRequest(ReadOptions(), expected_columns))
    return {name: column.to_pylist() for name, column in zip(table.names, table.columns, strict=True)}


def assert_matches_csv(read_dataset, dataset):
    expected = read_dataset(CSV)
    assert dataset.schema.columns == expected.schema.columns
    assert_array_equal(dataset.values, expected.values)
    assert_array_equal(dataset.target, expected.target)


def assert_matches_mixed(read_dataset, dataset):
    expected = read_dataset(to_csv(MIXED))
    column_types = [(column.name.lower(), column.type_name) for column in dataset.schema.columns]
    assert column_types == [(column.name, column.type_name) for column in expected.schema.columns]
    assert dataset.schema.classes == expected.schema.classes == ("Mild", "None", "Sévère")
    assert_allclose(dataset.values, expected.values, rtol=1e-14)
    assert_array_equal(dataset.target, expected.target)
    assert_array_equal(dataset.row_numbers, expected.row_numbers)
