"""Warnings about features that determine the target, and about duplicated test rows."""

import numpy as np
import pandas as pd
import pytest
from samples import make_table

from knnpipe.config.experiment import parse_config
from knnpipe.model_selection.leakage import find_leakage_warnings
from knnpipe.model_selection.splits import make_splits
from knnpipe.preparation import prepare_dataset


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(10, 50, (300, 3)), columns=["x", "other", "noise"])
    return frame.assign(y=frame.x + rng.uniform(10, 50, 300))


def get_warnings(frame, **settings):
    config = parse_config({"data": "frame", "target": "y", **settings})
    dataset = prepare_dataset(config.data, frame)
    return find_leakage_warnings(dataset, make_splits(dataset, config.split)[0], config.data)


def test_informative_features_cause_no_warning(frame):
    assert get_warnings(frame) == []


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("missing_fraction", [0.05, 0.4])
def test_target_copy_with_missing_values_is_named(frame, is_classification, missing_fraction):
    if is_classification:
        frame["y"] = np.where(frame.y > 60, "high", "low")
    frame["copy"] = frame.y.mask(np.random.default_rng(1).random(len(frame)) < missing_fraction)
    (warning,) = get_warnings(frame)
    assert warning.code == "feature_leakage"
    assert warning.parameters["columns"] == ["copy"]


@pytest.mark.parametrize("formula", ["y + other", "y * other", "100 * y / other"])
def test_arithmetic_identity_is_named(frame, formula):
    frame["total"] = frame.eval(formula).round(2).mask(frame.index % 20 == 0)
    (warning,) = get_warnings(frame)
    assert warning.code == "identity_leakage"
    assert warning.parameters["columns"] == ["other", "total"]


def test_duplicates_across_predefined_split_are_reported(frame):
    frame = pd.concat([frame.assign(part="train"), frame[:50].assign(part="test")], ignore_index=True)
    (warning,) = get_warnings(frame, split_column="part")
    assert warning.code == "duplicate_leakage"
    assert warning.parameters["fraction"] == 1


@pytest.mark.parametrize("n_classes", [0, 2])
def test_target_copy_with_missing_value_is_named_in_time_series(n_classes):
    frame = make_table(300, n_classes).assign(day=np.arange(300))
    frame["copy"] = 2.0 * frame.y
    frame.loc[frame.y[:200].idxmax(), "copy"] = np.nan
    (warning,) = get_warnings(frame, time="day")
    assert warning.code == "feature_leakage"
    assert warning.parameters["columns"] == ["copy"]
