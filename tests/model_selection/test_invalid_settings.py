"""`tune` rejects settings that are invalid, or incompatible with the data, and names them."""

import pytest
from samples import make_table

from knnpipe import KnnpipeError, tune


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k_vals": 3}, "'k_vals' is not a setting. Did you mean 'k_values'"),
        ({"metrics": ["l1", "manhatan"]}, "Did you mean 'manhattan'"),
        ({"k_values": [0]}, "k_values cannot be 0"),
        ({"k_values": [10_001]}, "10000"),
        ({"k_values": range(1, 150), "repeats": 20}, "limit is 20,000"),
        ({"test_size": 1.5}, "test_size cannot be 1.5"),
        ({"test_size": 400}, "test_size=400"),
        ({"folds": 300}, "folds=300"),
        ({"folds": 3, "validation_size": 0.2}, "folds and validation_size"),
        ({"lags": 3}, "lags needs time"),
        ({"name": "../out"}, "one directory name"),
        ({"score": "rmse"}, "does not apply"),
        ({"ignore": "iland"}, "ignore 'iland'.*Did you mean 'island'"),
        ({"features": ["species", "sex"]}, "would leak"),
        ({"positive": "Adelie"}, "positive is for two classes"),
        ({"task": "regression"}, "row 0, column 'species': 'Adelie' is not a number"),
        ({"metrics": "dot", "weights": "distance"}, "uniform weights only"),
    ],
)
def test_invalid_setting_is_named(penguins, settings, message):
    with pytest.raises(KnnpipeError, match=message):
        tune(penguins, "species", **settings)


def test_k_above_training_size_is_rejected_and_default_grid_is_truncated():
    frame = make_table(14)
    with pytest.raises(KnnpipeError, match="k_values includes 9.* at or below 8"):
        tune(frame, "y", test_size=4, k_values=[9])
    assert tune(frame, "y", test_size=4).summary["grid"]["k_values"] == [1, 3, 5, 7]


def test_score_undefined_in_every_fold_is_rejected():
    frame = make_table(20).assign(y=["a"] * 18 + ["rare"] * 2, part=["train"] * 16 + ["test"] * 4)
    with pytest.raises(KnnpipeError, match="'rare' has 0 non-test rows"):
        tune(frame, "y", score="roc_auc", split_column="part")


def test_haversine_rejects_latitude_out_of_range():
    frame = make_table(40, n_features=2)
    with pytest.raises(KnnpipeError, match=r"latitude \(-90 to 90\)"):
        tune(frame.assign(x0=frame.x0 + 120), "y", metrics="haversine", models="knn")
