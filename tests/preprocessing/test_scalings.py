"""Scalings within a whole experiment."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from samples import make_table

from knnpipe import KnnpipeError, load_model, tune

SMALL_GRID = {"models": "knn", "k_values": 5, "metrics": "l2", "weights": "uniform"}


@pytest.mark.parametrize("n_classes", [0, 3])
def test_top_selects_linear_quadratic_and_categorical_effects(n_classes):
    rng = np.random.default_rng(0)
    data = make_table(600, n_features=40).assign(category=rng.choice(list("abc"), 600), code=rng.choice(45, 600))
    y = data.x0 + (data.x1 - 1) ** 2 / 4 + 2 * (data.category == "a")
    data["y"] = pd.qcut(y, n_classes, labels=False) if n_classes else y
    model = tune(data, "y", scalings="top3", categorical="code", folds=2, **SMALL_GRID).model
    preprocessor = model.preprocessors["top3"]
    columns = preprocessor.encoder.source_indices_[preprocessor.transformer.selected_columns_]
    assert {model.schema.feature_names[column] for column in columns} == {"x0", "x1", "category"}


@pytest.mark.parametrize("folds", [5, "loo"])
def test_top_does_not_leak_validation_targets(folds):
    errors = []
    for seed in range(6):
        data = make_table(80, 2, seed, signal=0, n_features=200)
        errors.append(tune(data, "y", scalings="top5", folds=folds, **SMALL_GRID).summary["validation"]["knn"]["mean"])
    assert np.mean(errors) > 0.44


@pytest.mark.parametrize("scaling", ["rank", "snv", "pca3", "top3"])
def test_saved_model_restores_transformer(penguins, tmp_path, scaling):
    experiment = tune(penguins, "species", scalings=scaling, folds=2, **SMALL_GRID)
    experiment.model.save(tmp_path / "model.npz")
    expected = experiment.test_predictions.set_index("row").filter(like="p_").rename_axis(None)
    predictions = load_model(tmp_path).predict(penguins.loc[expected.index])
    assert_frame_equal(predictions.filter(like="p_"), expected, check_exact=True)


def test_conclusion_names_scaling(penguins):
    assert "pca3 scaling" in str(tune(penguins, "species", scalings="pca3", folds=2, **SMALL_GRID))


@pytest.mark.parametrize("scaling", ["pca", "pca0", "rank3", "gower"])
def test_invalid_scaling_is_rejected(penguins, scaling):
    with pytest.raises(KnnpipeError, match=f"scalings cannot be '{scaling}'"):
        tune(penguins, "species", scalings=scaling)


def test_snv_removes_offset_and_gain_of_spectra():
    rng = np.random.default_rng(0)
    peak = rng.uniform(5, 15, 200)
    gain, offset = rng.uniform(1, 9, (200, 1)), rng.normal(0, 9, (200, 1))
    spectra = np.exp(-((np.arange(20) - peak[:, None]) ** 2) / 8) * gain + offset
    data = pd.DataFrame(spectra).add_prefix("X_").assign(x_peak=peak, other=rng.normal(size=200))
    experiment = tune(data, "x_peak", features="x_*", scalings="standard,snv", **SMALL_GRID | {"k_values": [1, 3]})
    errors = experiment.cv_summary.query("score == 'rmse'").groupby("scaling")["mean"].min()
    assert experiment.summary["features"] == [f"X_{i}" for i in range(20)]  # The pattern does not select the target.
    assert errors["snv"] < 0.1
    assert errors["standard"] > 1
