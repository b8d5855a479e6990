"""External estimators are validated and tested like the built-in models, but are never selected."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import RESOURCES, run_command
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from knnpipe import KnnpipeError, tune

SMALL_GRID = {"models": ["knn"], "metrics": ["l2"], "k_values": [5, 15]}


def test_external_estimator_uses_same_folds_and_is_not_selected():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(300, 6))).add_prefix("x")
    data["y"] = np.sign(data.x0) * 5 + rng.normal(size=300)
    tree = DecisionTreeRegressor(max_depth=1)
    experiment = tune(data, "y", compare_with={"stump": tree}, **SMALL_GRID)
    assert experiment.summary["selected"]["model"] == "knn"
    folds = experiment.splits.query("part != 'test'").fold.to_numpy()
    train = data[(experiment.splits.part != "test").to_numpy()]
    cv = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    expected = -cross_val_score(tree, train.drop(columns="y"), train.y, cv=cv, scoring="neg_root_mean_squared_error")
    scores = experiment.cv_runs.query("model == 'stump' and score == 'rmse'").value
    assert scores.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    assert re.search(r"stump .* better", str(experiment))


def test_pipeline_steps_are_seeded():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["a", "b", "y"])
    pipeline = make_pipeline(RandomForestRegressor(3))
    first, second = (tune(data, "y", compare_with={"forest": pipeline}, folds=2, **SMALL_GRID) for _ in range(2))
    pd.testing.assert_frame_equal(first.cv_runs, second.cv_runs)
    assert pipeline[0].random_state is None


def test_boosting_fits_large_table_with_class_of_two_rows():
    # Above 10,000 training rows, scikit-learn would hold out a stratified sample for early stopping.
    x = np.random.default_rng(0).normal(size=18_000)
    data = pd.DataFrame({"x": x, "y": np.where(np.arange(len(x)) < 2, "rare", np.where(x > 0, "a", "b"))})
    data = data.assign(part=np.where(np.arange(len(x)) % 4 == 1, "test", "train"))
    experiment = tune(data, "y", compare_with="boosting", split_column="part", validation_size=0.1, **SMALL_GRID)
    assert experiment.summary["test"]["boosting"]["accuracy"] > 0.9


def test_unknown_module_is_rejected(penguins):
    with pytest.raises(KnnpipeError, match="cannot be imported"):
        tune(penguins, "sex", compare_with="nothing:Here")


@pytest.mark.slow
def test_workflow_matches_tune_for_external_estimators(penguins, tmp_path):
    estimators = ["boosting", "sklearn.ensemble:ExtraTreesRegressor"]
    config = {"target": "body_mass_g", "compare_with": estimators, "figure_formats": ["svg"], **SMALL_GRID}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": str(RESOURCES / "penguins.csv"), **config}))
    run_command("knnpipe", "run", "--config", "run.yaml", cwd=tmp_path)
    test_scores = json.loads((tmp_path / "results/penguins/summary.json").read_text())["test"]
    assert set(test_scores) >= set(estimators)
    assert test_scores == tune(penguins, **config).summary["test"]
    assert "boosting" in (tmp_path / "results/penguins/figures/folds.svg").read_text()
