"""The parameter grid, the selection score and the search size, resolved against metadata that is built by hand."""

from dataclasses import replace

import pytest

from knnpipe.config.experiment import parse_config
from knnpipe.errors import SettingsError
from knnpipe.model_selection.metadata import DatasetMetadata
from knnpipe.model_selection.parameter_grid import DistanceConfig
from knnpipe.model_selection.plan import Plan, SearchSize

REGRESSION = DatasetMetadata(
    target="y",
    classes=(),
    class_counts=(),
    n_rows=400,
    n_features=3,
    n_numeric=3,
    n_encoded_features=3,
    is_target_encoded=False,
    has_coordinates=False,
    splitter_name="folds",
    fold_labels=("0", "1"),
    min_training_rows=150,
    max_validation_rows=150,
    has_time=False,
    undefined_scores=(),
    warnings=(),
)
BALANCED = replace(REGRESSION, classes=("no", "yes"), class_counts=(150, 150))
IMBALANCED = replace(BALANCED, class_counts=(270, 30))
LARGE = replace(REGRESSION, n_rows=100_000, min_training_rows=60_000)


def make_plan(metadata=REGRESSION, **settings):
    return Plan(parse_config({"data": "a.csv", "target": "y", **settings}), metadata)


@pytest.mark.parametrize(("n_features", "expected"), [(1, ["l2"]), (3, ["l1", "l2", "cosine"])])
def test_default_metrics_depend_on_feature_count(n_features, expected):
    grid = make_plan(replace(REGRESSION, n_features=n_features), models="knn").grid
    assert [distance.metric for distance in grid.distances] == expected


def test_metric_with_own_preprocessor_is_searched_once():
    grid = make_plan(models="knn", metrics="gower,l2", scalings="standard,none").grid
    assert [distance.metric for distance in grid.distances] == ["gower", "l2", "l2"]


@pytest.mark.parametrize(
    ("scaling", "metric", "expected"),
    [("standard", "l2", ("uniform", "distance")), ("standard", "dot", ("uniform",)), ("learned", "l2", ("kriging",))],
)
def test_weights_depend_on_distance(scaling, metric, expected):
    assert make_plan().grid.get_weights(DistanceConfig(scaling, metric)) == expected


def test_default_k_values_fit_smallest_training_fold():
    assert make_plan(replace(REGRESSION, min_training_rows=8)).grid.get_k_values("knn") == [1, 3, 5, 7]


@pytest.mark.parametrize(("metadata", "expected"), [(REGRESSION, 101), (LARGE, 51)])
def test_default_k_values_of_learned_model_are_bounded_by_cost(metadata, expected):
    assert make_plan(metadata).grid.get_max_k("learned") == expected


def test_long_k_grid_is_thinned_only_for_learned_model():
    grid = make_plan(LARGE, k_values=range(1, 41)).grid
    assert grid.get_k_values("knn") == list(range(1, 41))
    assert grid.get_k_values("learned") == list(range(4, 41, 4))


def test_external_estimator_is_compared_but_not_selectable():
    grid = make_plan(models="dummy,learned,knn", compare_with="forest").grid
    assert grid.selectable_models == ["knn", "learned", "dummy"]
    assert grid.get_compared_models("learned") == ["knn", "dummy", "forest"]


def test_jobs_are_ordered_by_candidate_then_fold():
    jobs = make_plan(models="knn,dummy", metrics="l2", k_values=[3, 1]).grid.fold_jobs
    expected = [(1, 0), (1, 1), (3, 0), (3, 1), (None, 0), (None, 1)]
    assert [(job.candidate.k, job.fold) for job in jobs] == expected


def test_inner_folds_follow_top_level_folds():
    plan = make_plan(outer_folds=3)
    assert plan.all_folds == range(8)
    assert plan.get_inner_job(2, plan.grid.fold_jobs[1]).fold == 7


@pytest.mark.parametrize(
    ("metadata", "settings", "expected"),
    [
        (REGRESSION, {}, "rmse"),
        (BALANCED, {}, "error"),
        (IMBALANCED, {}, "balanced_accuracy"),
        (replace(IMBALANCED, undefined_scores=("balanced_accuracy",)), {}, "brier"),
        (BALANCED, {"miss_cost": 5}, "cost"),
        (BALANCED, {"min_sensitivity": 0.9}, "specificity"),
        (IMBALANCED, {"score": "f1"}, "f1"),
    ],
)
def test_selection_score_depends_on_target(metadata, settings, expected):
    assert make_plan(metadata, **settings).score == expected


def test_positive_setting_overrides_default_class():
    assert make_plan(BALANCED).positive == 1
    assert make_plan(BALANCED, positive="No").positive == 0


def test_class_weights_are_tuned_only_for_imbalanced_classes():
    assert make_plan(BALANCED).scoring.class_weightings == (0.0,)
    assert len(make_plan(IMBALANCED).scoring.class_weightings) > 1


@pytest.mark.parametrize(("n_features", "max_k", "expected"), [(3, 1, 1), (100, 1, 50), (3, 100, 6)])
def test_chunk_count_bounds_time_and_memory(n_features, max_k, expected):
    metadata = replace(REGRESSION, n_encoded_features=n_features, min_training_rows=10**6, max_validation_rows=10**6)
    assert SearchSize.estimate(metadata, max_k).n_chunks == expected


@pytest.mark.parametrize(
    ("metadata", "settings", "message"),
    [
        (REGRESSION, {"k_values": 151}, "at or below 150"),
        (replace(REGRESSION, min_training_rows=0), {}, "too short for this horizon"),
        (REGRESSION, {"threshold": 0.3}, "threshold is for two classes"),
        (REGRESSION, {"score": "f1"}, "score f1 does not apply"),
        (replace(REGRESSION, undefined_scores=("r2",)), {"score": "r2"}, "undefined in every fold"),
        (BALANCED, {"positive": "maybe"}, "'maybe' is not a class"),
        (BALANCED, {"scalings": "relative", "time": "t", "lags": 2}, "Set relative_to"),
    ],
)
def test_setting_incompatible_with_data_is_rejected(metadata, settings, message):
    with pytest.raises(SettingsError, match=message):
        make_plan(metadata, **settings)
