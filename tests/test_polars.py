"""A Polars frame gives the results of the equivalent pandas frame."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from knnpipe import KNNClassifier, KnnpipeError, KNNRegressor, NearestNeighbors, find_neighbors, tune

SETTINGS = {"models": ["knn", "linear"], "k_values": 5, "metrics": "l2", "weights": "uniform", "folds": 2}
SIZES = ["small", "medium", "large", "unused"]


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)

    def draw_values(choices):
        return [choices[index] for index in rng.integers(len(choices), size=120)]

    times = pd.date_range("2024-01-01", periods=300, freq="31h")
    columns = {
        "row_id": [f"r{index}" for index in range(120)],
        "x": draw_values([*rng.normal(size=200).tolist(), *[None, float("nan")] * 10]),
        "count": draw_values([1, 2, 30, None]),
        "flag": draw_values([True, False, None]),
        "word": draw_values(["b", "a", None]),
        "color": draw_values(["red", "green", "blue", None]),
        "size": draw_values([*SIZES[:3], None]),
        "day": draw_values([*times.date, None]),
        "moment": draw_values([*times.tz_localize("UTC").to_pydatetime(), None]),
        "vector": rng.normal(size=(120, 2)).tolist(),
        "y": draw_values(["yes", "no"]),
    }
    pandas_types = {"color": "category", "y": "category", "size": pd.CategoricalDtype(SIZES, ordered=True)}
    polars_types = {"color": pl.Categorical, "y": pl.Categorical, "size": pl.Enum(SIZES)}
    pandas_frame = pd.DataFrame(columns).astype(pandas_types | {"day": "datetime64[ms]"})
    return pandas_frame, pl.DataFrame(columns, schema_overrides=polars_types)


def test_tune_predict_and_explain_match_pandas(frames):
    pandas_frame, polars_frame = frames
    expected = tune(pandas_frame, "y", **SETTINGS)
    for arguments in ((polars_frame, "y"), (polars_frame.drop("y"), polars_frame["y"])):
        experiment = tune(*arguments, **SETTINGS)
        assert experiment.model.schema == expected.model.schema
        assert_frame_equal(experiment.cv_runs, expected.cv_runs)
    assert_frame_equal(expected.model.predict(polars_frame), expected.model.predict(pandas_frame))
    assert_frame_equal(expected.model.explain(polars_frame[:1]), expected.model.explain(pandas_frame[:1]))
    assert_array_equal(experiment.estimator.predict(polars_frame), expected.estimator.predict(pandas_frame))


@pytest.mark.parametrize("columns", [["x", "count"], ["x", "flag", "word", "color", "size", "day", "moment"]])
def test_classifier_matches_pandas(frames, columns):
    expected, actual = (KNNClassifier(scaling="standard").fit(frame[columns], frame["y"]) for frame in frames)
    for frame in frames:
        assert_array_equal(actual.predict_proba(frame[columns]), expected.predict_proba(frames[0][columns]))
    assert actual.feature_names_in_.tolist() == columns


def test_search_accepts_polars():
    X = np.random.default_rng(0).normal(size=(30, 3))
    frame = pl.DataFrame(X)
    expected = find_neighbors(X, X, 3).indices
    assert_array_equal(find_neighbors(frame, frame, 3).indices, expected)
    assert_array_equal(NearestNeighbors(3).fit(frame).kneighbors(frame)[1], expected)
    assert_array_equal(KNNRegressor(3).fit(frame, frame[:, 0]).kneighbors(frame)[1], expected)


def test_lazy_frame_raises(frames):
    with pytest.raises(KnnpipeError, match=r"collect\(\)"):
        tune(frames[1].lazy(), "y")
