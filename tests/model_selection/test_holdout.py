"""The split into folds and test rows, the isolation of the test rows, and the intervals of test scores."""

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from pandas.testing import assert_frame_equal
from samples import SMALL_GRID, make_table

from knnpipe import KnnpipeError, tune

ALL_MODELS_GRID = {"k_values": [1, 5], "folds": 2}


def test_splits_are_stratified_and_repeats_differ(penguins):
    experiment = tune(penguins, "species", repeats=2, **SMALL_GRID)
    splits = experiment.splits
    assert pd.crosstab(splits.part, penguins.species).loc["test"].tolist() == [38, 17, 31]
    assert np.ptp(pd.crosstab(splits.fold, penguins.species), axis=0).max() <= 1
    assert np.count_nonzero(pd.crosstab(splits.fold, splits.fold_2)) > 5
    assert set(experiment.cv_summary.n_folds) == {10}


@pytest.mark.parametrize("split", [{"repeats": 2}, {"validation_size": 0.2}])
def test_group_stays_together_in_splits_and_bootstrap(split):
    frame = pd.read_csv(RESOURCES / "galton_daughters.csv")
    experiment = tune(frame, "childHeight", group="family", **split, **SMALL_GRID)
    splits = experiment.splits
    assert splits.drop(columns="row").groupby(frame.family).nunique(dropna=False).max().max() == 1
    assert experiment.summary["data"]["n_test_units"] == frame.family[splits.part == "test"].nunique()


@pytest.mark.parametrize(
    ("settings", "message"), [({"group": "weather"}, "same group"), ({"time": "date"}, "test rows come last")]
)
def test_predefined_split_must_respect_groups_and_time(weather, settings, message):
    frame = weather.assign(part=np.where(weather.index % 4, "train", "test"))
    with pytest.raises(KnnpipeError, match=message):
        tune(frame, "temp_max", split_column="part", **settings)


def test_test_row_affects_only_its_own_prediction(penguins, short_metric_learning):
    before = tune(penguins, "species", **ALL_MODELS_GRID)
    row = before.test_predictions.row[0]
    penguins.loc[row, ["body_mass_g", "island"]] = 1e6, "Atlantis"
    after = tune(penguins, "species", **ALL_MODELS_GRID)
    assert_frame_equal(after.cv_runs, before.cv_runs, check_exact=True)
    is_other_row = before.test_predictions.row != row
    assert_frame_equal(after.test_predictions[is_other_row], before.test_predictions[is_other_row], check_exact=True)


def test_test_data_is_equivalent_to_split_column(penguins, short_metric_learning):
    training, test = penguins[penguins.index % 4 > 0], penguins[::4]
    combined = pd.concat([training.assign(part="Train"), test.assign(part="TEST")])
    expected = tune(combined, "species", split_column="part", **ALL_MODELS_GRID)
    actual = tune(training, "species", test_data=test.iloc[:, ::-1], **ALL_MODELS_GRID)
    assert_frame_equal(actual.test_predictions, expected.test_predictions)


def test_test_data_must_have_every_feature(penguins):
    with pytest.raises(KnnpipeError, match="test_data.*'sex'"):
        tune(penguins[1::2], "species", test_data=penguins[::2].drop(columns="sex"))


def test_test_data_determines_neither_classes_nor_column_types():
    training, test = make_table(100, 2), make_table(40, 2, seed=1)
    expected = tune(training, "y", test_data=test, **SMALL_GRID).cv_runs
    with_new_class = test.assign(y=[7, *test.y[1:]])
    assert_frame_equal(tune(training, "y", test_data=with_new_class, **SMALL_GRID).cv_runs, expected)
    with pytest.raises(KnnpipeError, match="'other' is not a number"):
        tune(training, "y", test_data=test.assign(x0="other"))


def test_interval_widths_match_normal_approximation():
    experiment = tune(make_table(4000), "y", score="mse", folds=2, **SMALL_GRID)
    predictions = experiment.test_predictions.set_index("model")
    losses = (predictions.actual - predictions.predicted) ** 2
    knn_losses, linear_losses = losses["knn"].to_numpy(), losses["linear"].to_numpy()
    for (lower, upper), values in (
        (experiment.summary["test_interval"]["knn"]["mse"], knn_losses),
        (experiment.summary["knn_minus_baseline"]["linear"]["mse"][1:], knn_losses - linear_losses),
    ):
        assert upper - lower == pytest.approx(2 * 1.96 * values.std() / len(values) ** 0.5, rel=0.12)
