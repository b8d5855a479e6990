"""`tune` accepts X and y as separate arguments."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from samples import make_table
from scipy.sparse import csr_array
from sklearn.model_selection import KFold

from knnpipe import KnnpipeError, tune

SETTINGS = {"models": "knn", "k_values": 5, "metrics": "l2", "weights": "uniform", "folds": 2}


@pytest.fixture(scope="module")
def table():
    return make_table(80, n_classes=2)


@pytest.fixture(scope="module")
def expected(table):
    return tune(table, "y", **SETTINGS)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (X, y),
        lambda X, y: (X, y.to_frame()),
        lambda X, y: (X, y.rename(None)),
        lambda X, y: (X, pd.Categorical(y)),
        lambda X, y: (X, y.set_axis(y.index + 1000)),
        lambda X, y: (X.set_axis([7] * len(X)), y.set_axis([7] * len(X))),
        lambda X, y: (X.assign(y=y), y),
        lambda X, y: (X.set_axis(["target", "y", "Target_"], axis=1), y.to_numpy()),
        lambda X, y: (X.to_numpy(), y.to_numpy()[:, None]),
        lambda X, y: (pd.DataFrame(X.to_numpy()), pd.DataFrame(y.to_numpy())),
        lambda X, y: (X.to_numpy().tolist(), y.tolist()),
        lambda X, y: (csr_array(X), tuple(y)),
    ],
)
def test_separate_target_matches_target_column(table, expected, convert):
    X, y = convert(table.drop(columns="y"), table.y)
    experiment = tune(X, y, **SETTINGS)
    assert_frame_equal(experiment.test_predictions, expected.test_predictions)
    assert experiment.model.predict(X).predicted.tolist() == expected.model.predict(table).predicted.tolist()


def test_series_is_one_feature_and_string_list_is_target(table):
    experiment = tune(table.x0, np.where(table.y, "x0", "b").tolist(), **SETTINGS)
    assert experiment.summary["features"] == ["x0"]
    assert experiment.summary["classes"] == ["b", "x0"]


def test_tune_does_not_modify_features(table):
    X = table.drop(columns="y")
    tune(X, table.y, **SETTINGS)
    assert list(X) == ["x0", "x1", "x2"]


def test_test_data_accepts_pair(table):
    X, y = table.drop(columns="y").to_numpy(), table.y.to_numpy()
    experiment = tune(X[:60], y[:60], test_data=(X[60:], y[60:]), **SETTINGS)
    assert experiment.test_predictions.actual.tolist() == list(map(str, y[60:]))


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda X, y: (X, y[::-1]), "pairing of rows is ambiguous"),
        (lambda X, y: (X, y.rename("x0")), "y is named 'x0', as is a column of X"),
        (lambda X, y: (X, y[:10]), "X has 80 rows, but y has 10 values"),
        (lambda X, y: (X, np.c_[y, y]), "y has 2 columns"),
        (lambda X, y: (X, ["x0", "x1"]), "tune runs one experiment"),
        (lambda X, y: (np.zeros((80, 2, 2)), y), "X must be a data frame"),
        (lambda X, y: ("data.csv", y), "target must be the name"),
    ],
)
def test_invalid_separate_target_raises(table, convert, message):
    with pytest.raises(KnnpipeError, match=message):
        tune(*convert(table.drop(columns="y"), table.y), **SETTINGS)


def test_non_integer_threads_raises(table):
    with pytest.raises(KnnpipeError, match="threads='2' must be an integer"):
        tune(table, "y", threads="2")


def test_splitter_class_is_rejected(table):
    with pytest.raises(KnnpipeError, match="Pass an instance"):
        tune(table, "y", **SETTINGS | {"folds": KFold})
