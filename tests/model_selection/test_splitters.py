"""The splitters, on groups that are built by hand, and the choice among them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

from knnpipe.config.experiment import parse_config
from knnpipe.errors import SettingsError
from knnpipe.model_selection.splits import make_splits
from knnpipe.model_selection.splitters import (
    ForwardChaining,
    Holdout,
    KFold,
    LeaveOneOut,
    PredefinedFolds,
    PredefinedHoldout,
    RowGroups,
)
from knnpipe.preparation import prepare_dataset
from knnpipe.utils.groups import assign_group_folds


def make_groups(n_groups, group_size=1, strata=None, **options):
    strata = np.zeros(n_groups, int) if strata is None else strata
    return RowGroups(np.repeat(np.arange(n_groups), group_size), np.full(n_groups, group_size), strata, **options)


def split_groups(splitter, groups, mask=None, seed=0):
    mask = np.ones(len(groups.codes), bool) if mask is None else mask
    return splitter.split(groups, mask, np.random.default_rng(seed))


def split_frame(**settings):
    rows = np.arange(40)
    frame = pd.DataFrame({"x": rows % 7, "t": rows, "y": rows % 3 + 0.5, "g": rows // 4, "fold": rows % 2})
    frame["part"] = np.repeat(["train", "validation", "test"], [20, 10, 10])
    config = parse_config({"data": "frame", "target": "y", "features": "x", "group": "none", **settings})
    return make_splits(prepare_dataset(config.data, frame), config.split)


@pytest.mark.parametrize("splitter", [KFold(3, n_repeats=2), Holdout(0.3, n_repeats=2), LeaveOneOut()])
def test_splitter_assigns_whole_groups_within_mask(splitter):
    mask = np.arange(48) >= 8
    assignment = split_groups(splitter, make_groups(12, group_size=4), mask).assignment
    assert (assignment[:, ~mask] == -1).all()
    assert not np.ptp(assignment.reshape(-1, 4), axis=1).any()


def test_k_fold_balances_fold_sizes_and_classes():
    strata = np.repeat([0, 1], [93, 10])
    (folds,) = split_groups(KFold(5), make_groups(103, strata=strata)).assignment
    assert np.ptp(np.bincount(folds)) == 1
    assert np.bincount(folds[strata == 1]).tolist() == [2] * 5


def test_k_fold_repeats_differ_and_depend_only_on_seed():
    folds = split_groups(KFold(2, n_repeats=2), make_groups(30))
    assert folds.labels == ["0", "1", "2", "3"]
    assert not np.array_equal(*folds.assignment)
    assert np.array_equal(folds.assignment, split_groups(KFold(2, n_repeats=2), make_groups(30)).assignment)


def test_forward_chaining_matches_time_series_split():
    (folds,) = split_groups(ForwardChaining(3), make_groups(20, is_ordered=True)).assignment
    for fold, (training, validation) in enumerate(TimeSeriesSplit(3).split(folds)):
        assert np.array_equal(np.flatnonzero(folds == fold), validation)
        assert np.array_equal(np.flatnonzero(ForwardChaining.get_training_mask(folds, fold)), training)


def test_forward_chaining_reserves_initial_times_of_multistep_forecast():
    (folds,) = split_groups(ForwardChaining(2), make_groups(50, is_ordered=True, n_warmup_steps=4)).assignment
    assert np.bincount(folds + 1).tolist() == [30, 10, 10]


@pytest.mark.parametrize(("size", "expected"), [(0.07, 7), (0.071, 8), (12, 12)])
def test_holdout_size_is_fraction_or_count(size, expected):
    assert (split_groups(Holdout(size), make_groups(100)).assignment == 0).sum() == expected


def test_holdout_is_stratified():
    strata = np.repeat([0, 1], [80, 20])
    (folds,) = split_groups(Holdout(0.25), make_groups(100, strata=strata)).assignment
    assert np.bincount(strata[folds == 0]).tolist() == [20, 5]


def test_holdout_takes_latest_times():
    (folds,) = split_groups(Holdout(3), make_groups(10, is_ordered=True)).assignment
    assert np.flatnonzero(folds == 0).tolist() == [7, 8, 9]


def test_holdout_of_inferred_groups_leaves_two_for_training():
    groups = replace(make_groups(5, group_size=10), is_inferred=True)
    assert (split_groups(Holdout(0.8), groups).assignment == -1).sum() == 20


def test_predefined_folds_omit_labels_of_test_rows():
    splitter = PredefinedFolds(np.array([2, 0, 1, 2]), ("a", "b", "c"))
    folds = split_groups(splitter, make_groups(4), mask=np.array([True, True, False, True]))
    assert folds.labels == ["a", "c"]
    assert folds.assignment.tolist() == [[1, 0, -1, 1]]


@pytest.mark.parametrize(
    ("splitter", "is_ordered", "message"),
    [
        (KFold(5), False, "Set folds to 4 or fewer"),
        (ForwardChaining(4, key="outer_folds"), True, "Set outer_folds to 3 or fewer"),
        (Holdout(4), False, "validation_size=4 leaves none"),
        (PredefinedFolds(np.zeros(4, int), ("a",)), False, "at least two folds"),
        (PredefinedHoldout(np.ones(4, bool)), False, "no row as train"),
    ],
)
def test_impossible_split_is_rejected(splitter, is_ordered, message):
    with pytest.raises(SettingsError, match=message):
        split_groups(splitter, make_groups(4, is_ordered=is_ordered))


@pytest.mark.parametrize(
    ("settings", "name", "n_folds"),
    [
        ({}, "folds", 5),
        ({"group": "g", "folds": 3, "repeats": 2}, "folds", 6),
        ({"fold_column": "fold"}, "folds", 2),
        ({"time": "t"}, "time", 5),
        ({"folds": "loo"}, "loo", 1),
        ({"validation_size": 0.2}, "validation", 1),
        ({"split_column": "part"}, "validation", 1),
    ],
)
def test_config_selects_splitter_that_never_uses_test_rows(settings, name, n_folds):
    (splits,) = split_frame(**settings)
    assert splits.splitter_name == name
    assert len(splits.fold_labels) == n_folds
    for fold in range(n_folds):
        assert not splits.is_test[splits.get_training_rows(fold)].any()
        assert not splits.is_test[splits.get_validation_rows(fold)].any()


def test_outer_folds_test_each_row_once():
    top_level, *outer = split_frame(outer_folds=3)
    assert not top_level.is_test.any()
    assert (sum(splits.is_test for splits in outer) == 1).all()


def test_group_folds_depend_only_on_order_of_group_numbers():
    groups = np.arange(30) % 10
    folds = assign_group_folds(groups, 5, seed=0)
    assert np.bincount(folds).tolist() == [6] * 5
    assert np.array_equal(folds[:10], folds[10:20])
    assert np.array_equal(folds, assign_group_folds(groups * 1000 - 7, 5, seed=0))
