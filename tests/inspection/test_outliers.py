"""``rows.csv`` ranks corrupted labels and features first."""

import numpy as np
import pandas as pd
import pytest
from samples import SMALL_GRID
from sklearn.datasets import load_digits

from knnpipe import tune


@pytest.mark.slow
def test_flipped_labels_have_highest_disagreement():
    X, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    flipped_rows = rng.choice(len(y), 60, replace=False)
    y[flipped_rows] = (y[flipped_rows] + rng.integers(1, 10, 60)) % 10
    rows = tune(pd.DataFrame(X).add_prefix("p").assign(digit=y), "digit").rows
    assert len(rows) == len(y)
    assert rows.nlargest(60, "contradiction").row.isin(flipped_rows).sum() >= 57


def test_unit_errors_have_highest_outlier_scores_and_are_reported(penguins):
    corrupted = {
        10: "bill_length_mm",
        70: "bill_depth_mm",
        160: "flipper_length_mm",
        200: "body_mass_g",
        300: "body_mass_g",
    }
    for row, column in corrupted.items():
        penguins.loc[row, column] *= 10
    experiment = tune(penguins, "species", **SMALL_GRID)
    assert set(experiment.rows.nlargest(5, "isolation").row) == set(corrupted)
    for row, column in corrupted.items():
        assert f"{row} (in {column!r})" in str(experiment)


def test_ordinary_members_of_rare_class_are_not_label_disagreements():
    rng = np.random.default_rng(0)
    is_ill = rng.random(1500) < 0.06
    data = pd.DataFrame({"marker": rng.normal(size=1500) + 1.5 * is_ill, "ill": np.where(is_ill, "yes", "no")})
    experiment = tune(data, "ill", models="knn", metrics="l2", weights="uniform", k_values=15)
    assert (experiment.rows.query("actual == 'yes'").contradiction == 1).sum() >= 10  # No neighbor shares their label.
    assert "yes" not in set(experiment.tables["contradicted"].actual)


@pytest.mark.parametrize("flipped_rows", [[], [3, 290]])
def test_label_disagreements_are_exactly_the_flipped_labels(flipped_rows):
    labels = np.arange(300) >= 270  # The rare class is separable, so its label errors can be identified.
    data = pd.DataFrame({"x": np.random.default_rng(0).normal(size=300) + 20 * labels, "y": labels})
    data.loc[flipped_rows, "y"] = ~labels[flipped_rows]
    data["part"] = np.where(np.arange(300) % 10 == 5, "test", "train")
    experiment = tune(data, "y", split_column="part", models="knn", metrics="l2", weights="uniform", k_values=11)
    assert sorted(experiment.tables["contradicted"].row) == flipped_rows
