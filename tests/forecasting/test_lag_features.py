"""Worked examples of the feature matrix of a forecast."""

import numpy as np
from numpy.testing import assert_array_equal

CONTENT = "t,price,y\n" + "".join(f"{time},{time * 7 % 11}.5,{100 + time**2}\n" for time in range(8))


def test_matrix_has_lags_and_then_known_ahead_columns(read_dataset):
    dataset = read_dataset(CONTENT, time="t", lags=2, known_ahead="price")
    assert dataset.schema.feature_names == ["price (t-1)", "y (t-1)", "price (t-2)", "y (t-2)", "price (t)"]
    assert_array_equal(dataset.row_numbers, np.arange(2, 8))
    assert_array_equal(dataset.values[0], [7.5, 101, 0.5, 100, 3.5])


def test_each_step_uses_lags_from_its_own_origin(read_dataset):
    dataset = read_dataset(CONTENT, time="t", lags=1, horizon=3, ignore="price")
    assert dataset.schema.n_steps == 3
    assert_array_equal(np.bincount(dataset.steps), [0, 7, 6, 5])
    assert_array_equal(dataset.values[:, 0], 100 + (dataset.row_numbers - dataset.steps) ** 2)


def test_naive_forecast_lists_lagged_targets_oldest_first(read_dataset):
    assert read_dataset(CONTENT, time="t", lags=2).schema.naive_forecasts == {"last value": [3, 1]}


def test_ordinary_table_has_one_step_and_no_naive_forecast(read_dataset):
    schema = read_dataset(CONTENT, time="t").schema
    assert schema.n_steps == 1
    assert schema.naive_forecasts == {}
