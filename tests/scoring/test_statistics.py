"""Simulations: intervals reach their nominal coverage, baselines are tuned, and conclusions match the scores."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from samples import SMALL_GRID, make_table
from scipy.stats import binomtest

from knnpipe import tune
from knnpipe.models import linear
from knnpipe.report.conclusion import compare_scores
from knnpipe.scoring.scores import SCORES

sys.path.append(str(ROOT / "benchmarks"))
import interval_coverage as simulation  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("design", ["imbalanced_signal", "gaussian", "many_groups", "grouped_classes"])
def test_intervals_cover_and_false_conclusions_are_rare(design):
    rates = simulation.summarize_trials(simulation.collect_trials(design, 60, first_seed=0))
    assert rates["score", "coverage"] > 0.85
    assert rates["difference", "coverage"] > 0.85
    assert rates["verdict", "false"] <= 0.05


def test_three_test_groups_get_no_interval():
    summary = tune(simulation.make_few_groups(np.random.default_rng(0)), "y", **SMALL_GRID).summary
    assert summary["test_interval"]["knn"]["rmse"] == [None, None]
    assert "too few groups (3) for a confidence interval" in " ".join(summary["headline"])


def test_reported_error_interval_matches_wilson():
    summary = tune(make_table(240, 2, signal=9), "y", **SMALL_GRID).summary
    error_count = round(60 * summary["test"]["knn"]["error"])
    expected = list(binomtest(error_count, 60).proportion_ci(method="wilson"))
    assert summary["test_interval"]["knn"]["error"] == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize(("name", "task"), [("y", "regression"), ("class", "classification")])
def test_task_of_count_target_depends_on_its_name(name, task):
    data = (
        make_table(800).drop(columns="y").assign(**{name: np.random.default_rng(0).negative_binomial(0.3, 0.45, 800)})
    )
    assert tune(data, name, **SMALL_GRID).summary["task"] == task


def test_linear_penalty_is_tuned():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(100, 70))).add_prefix("x")
    noise_free = tune(X.assign(y=X @ rng.normal(size=70)), "y").summary
    assert noise_free["selected"]["model"] == "linear"
    assert noise_free["test"]["linear"]["r2"] > 0.99
    for noise, score in ((rng.normal(size=100), "mse"), (rng.choice(["a", "b"], 100), "brier")):
        validation = tune(X.assign(y=noise), "y", score=score, **SMALL_GRID).summary["validation"]
        assert validation["linear"]["mean"] < 1.2 * validation["dummy"]["mean"]


def test_compare_scores_ignores_negligible_difference():
    assert compare_scores([-1e-5, -2e-5, -1e-6], 1.0, SCORES["rmse"]) == "the same"
    assert compare_scores([0.0, -0.05, 0.05], 0.1, SCORES["error"]) == "cannot be told apart"


def test_conclusion_reports_truncated_baseline(monkeypatch):
    data = make_table(1000).assign(y=lambda frame: abs(frame.x0 - 1) > 0.7)
    assert re.search(r"logistic regression .* worse\n", str(tune(data, "y", **SMALL_GRID)))
    monkeypatch.setattr(linear, "_MAX_OPERATIONS", 3e5)
    assert re.search(r"logistic regression .* worse \(fit truncated\)", str(tune(data, "y", **SMALL_GRID)))


def test_conclusion_reports_significant_loss_once():
    conclusion = str(tune(make_table(2000, signal=20, n_features=8), "y", models=["knn", "linear"]))
    (line,) = (line for line in conclusion.splitlines() if "k-NN" in line and "significant" in line)
    assert line.endswith("worse")


def test_prediction_sets_contain_predicted_class(penguins):
    predictions = tune(penguins, "species").model.predict(penguins, interval=0.8)
    pairs = zip(predictions.predicted, predictions["set"], strict=True)
    assert all(label in members.split("|") for label, members in pairs)


def test_prediction_sets_cover_each_class():
    training, new = (
        make_table(6000, seed=seed).assign(y=lambda frame: np.where(frame.y > 1.8, "few", "many")) for seed in (0, 1)
    )
    sets = tune(training, "y", **SMALL_GRID).model.predict(new, "knn", 0.9)["set"]
    is_covered = pd.Series([label in members for label, members in zip(new.y, sets, strict=True)])
    assert is_covered.groupby(new.y).mean().between(0.88, 0.96).all()


def test_prediction_intervals_cover_with_duplicates_under_leave_one_out():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.random(1000).repeat(2), "y": rng.normal(size=2000)})
    model = tune(data, "y", folds="loo", k_values=1, test_size=20).model
    predictions = model.predict(pd.DataFrame({"x": rng.random(4000)}), "knn", 0.9)
    assert pd.Series(rng.normal(size=4000)).between(predictions.lower, predictions.upper).mean() > 0.87


def test_prediction_intervals_adapt_to_growing_errors():
    data = make_table(2000).assign(day=range(2000), y=lambda frame: frame.y * np.where(frame.day > 1250, 4, 1))
    assert tune(data, "y", time="day", **SMALL_GRID).summary["coverage"]["knn"][2]["covered"] > 0.86


def test_rare_class_changes_neither_default_score_nor_macro_average(penguins):
    penguins.loc[[5, 170, 300], "species"] = "unknown"
    summary = tune(penguins, "species").summary
    assert summary["score"] == "error"
    assert summary["test"]["knn"]["balanced_accuracy"] > 0.95


@pytest.mark.parametrize("positive", ["True", "False"])
def test_selecting_by_sensitivity_keeps_sensitivity_and_specificity(positive):
    data = make_table(4000).assign(y=lambda frame: frame.y > 3.5)
    default, sensitive = (tune(data, "y", positive=positive, score=score).summary for score in (None, "sensitivity"))
    scores = sensitive["test"][sensitive["selected"]["model"]]
    assert scores["sensitivity"] >= default["test"][default["selected"]["model"]]["sensitivity"] - 0.03
    assert scores["specificity"] > 0.4
    assert "decision threshold on the probability of" in " ".join(default["headline"])
