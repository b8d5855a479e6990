"""Decision thresholds follow ``threshold``, ``min_sensitivity`` and ``miss_cost``."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import recall_score

from knnpipe import KnnpipeError, tune
from knnpipe.inspection.results import get_score_replicates
from knnpipe.model_selection.thresholds import OperatingPoint, tabulate_thresholds
from knnpipe.report.comparison import build_comparison_table

SMALL_GRID = {"models": "knn", "metrics": "l2", "weights": "uniform", "k_values": [25, 51]}


def make_screening_data(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(n_rows) < 0.15
    features = rng.normal(size=(n_rows, 3)) + is_ill[:, None]
    return pd.DataFrame(features, columns=list("abc")).assign(ill=is_ill.astype(int))


def test_min_sensitivity_holds_on_new_rows():
    config = SMALL_GRID | {"models": "knn,linear"}
    experiment = tune(make_screening_data(3000), "ill", min_sensitivity=0.9, **config)
    new = make_screening_data(20000, seed=1)
    predictions = experiment.model.predict(new)
    is_predicted_positive = predictions.predicted.astype(int) == 1
    assert is_predicted_positive[new.ill == 1].mean() == pytest.approx(0.9, abs=0.04)
    assert (~is_predicted_positive[new.ill == 0]).mean() > 0.6  # The Bayes classifier reaches 0.67.
    assert is_predicted_positive.equals(predictions.p_1 >= experiment.summary["threshold"])


def test_threshold_is_independent_of_test_labels():
    data = make_screening_data(800).assign(part=["train"] * 600 + ["test"] * 200)
    flipped = data.assign(ill=data.ill.where(data.part == "train", 1 - data.ill))
    config = SMALL_GRID | {"split_column": "part", "min_sensitivity": 0.8}
    assert tune(data, "ill", **config).summary["threshold"] == tune(flipped, "ill", **config).summary["threshold"]


def test_higher_miss_cost_lowers_threshold():
    data = make_screening_data(2000)
    low_cost, high_cost = (tune(data, "ill", miss_cost=cost, **SMALL_GRID).summary for cost in (1, 10))
    assert high_cost["score"] == "cost"
    assert high_cost["threshold"] < 0.2
    assert low_cost["threshold"] > 0.35


class RescaledClassifier:
    """It ranks rows perfectly in every fit, but its probabilities shrink by 10 for every 100 training rows."""

    def fit(self, X, y):
        self.factor_ = 10 ** (-len(X) / 100)
        return self

    def predict_proba(self, X):
        probabilities = self.factor_ * expit(X.sum(axis=1))
        return np.column_stack([1 - probabilities, probabilities])


@pytest.mark.parametrize("split", [{"test_size": 0.5}, {"outer_folds": 3}])
@pytest.mark.parametrize("criterion", [{"min_sensitivity": 0.9}, {"miss_cost": 10}])
def test_threshold_survives_change_of_probability_scale(criterion, split):
    config = SMALL_GRID | criterion | split | {"compare_with": {"rescaled": RescaledClassifier()}}
    scores = tune(make_screening_data(1500), "ill", **config).summary["test"]["rescaled"]
    assert scores["sensitivity"] == pytest.approx(0.88, abs=0.1)
    assert scores["specificity"] == pytest.approx(0.7, abs=0.15)


def test_dummy_meets_min_sensitivity_after_refit():
    config = SMALL_GRID | {"models": "knn,dummy", "folds": 3}
    assert (
        tune(make_screening_data(500), "ill", min_sensitivity=0.5, **config).summary["test"]["dummy"]["sensitivity"]
        == 1
    )


@pytest.mark.parametrize("split", [{}, {"repeats": 2}, {"validation_size": 0.3}, {"folds": "loo"}])
def test_validation_scores_match_out_of_fold_predictions(split):
    config = SMALL_GRID | split | {"models": "knn,linear", "k_values": 15, "min_sensitivity": 0.9}
    experiment = tune(make_screening_data(400), "ill", **config)
    model = experiment.summary["selected"]["model"]
    rows = experiment.rows.assign(fold="" if split.get("folds") else experiment.splits.fold)
    rows = rows.query("part != 'test'").dropna(subset="predicted").astype({"actual": int, "predicted": int})
    expected = [recall_score(fold.actual, fold.predicted, pos_label=0) for _, fold in rows.groupby("fold")]
    scores = experiment.cv_runs.query("model == @model and score == 'specificity'", local_dict={"model": model})
    assert scores.value.tolist()[: len(expected)] == pytest.approx(expected)


def test_threshold_applies_beside_rare_third_class():
    data = make_screening_data(600)
    data["ill"] = np.where(data.index < 2, "unknown", np.where(data.ill, "yes", "no"))
    experiment = tune(data, "ill", min_sensitivity=0.8, **SMALL_GRID)
    rows = experiment.rows.query("part != 'test' and actual == 'yes'")
    assert 0.8 <= (rows.predicted == "yes").mean() < 0.95


@pytest.mark.slow
def test_candidates_that_miss_min_sensitivity_are_marked_and_not_selected():
    config = SMALL_GRID | {"k_values": [1, 3, 51], "folds": 2}
    experiment = tune(make_screening_data(400), "ill", min_sensitivity=0.9, **config)
    assert experiment.summary["selected"]["k"] == 51
    assert experiment.tables["error_by_k"].misses_sensitivity.tolist() == [True, True, False]
    assert len(re.findall(r"\d †", experiment.report)) == 2


def test_unreachable_min_sensitivity_reports_true_scores():
    experiment = tune(make_screening_data(400), "ill", min_sensitivity=0.99, **SMALL_GRID | {"k_values": 1})
    summary = experiment.summary
    expected = experiment.cv_summary.query("score == 'specificity'")["mean"].item()
    assert expected > 0.8
    assert summary["best_knn_by_score"]["specificity"]["mean"] == expected
    assert summary["validation_corrected"] == pytest.approx(expected, abs=0.01)
    assert "expected sensitivity of min_sensitivity=0.99" in " ".join(summary["notices"])
    assert "min_sensitivity=0.99 needs more than" in " ".join(summary["notices"])


@pytest.mark.parametrize(("setting", "values"), [("miss_cost", (2, 2, 20)), ("min_sensitivity", (0.9, 0.9, 0.5))])
def test_study_compares_only_experiments_with_equal_criterion(setting, values):
    results = {}
    for name, value in zip("abc", values, strict=True):
        experiment = tune(make_screening_data(200), "ill", folds=2, **SMALL_GRID | {setting: value})
        results[name] = experiment._summary, get_score_replicates(experiment._results)
    table = build_comparison_table(results, {})
    assert table.verdict.notna().tolist() == [True, True, False]
    assert table.reference.notna().tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*distribution differs from training")  # Only positive rows are predicted.
def test_mean_sensitivity_meets_target_with_40_positives():
    def make_rows(rng, n_positives, n_negatives):
        is_ill = np.repeat([1, 0], [n_positives, n_negatives])
        return (
            pd.DataFrame(rng.normal(size=(len(is_ill), 3)) + 1.5 * is_ill[:, None]).add_prefix("x").assign(ill=is_ill)
        )

    sensitivities = []
    for rng in map(np.random.default_rng, range(40)):
        config = SMALL_GRID | {"models": "knn,linear", "folds": 2, "min_sensitivity": 0.9}
        model = tune(make_rows(rng, 40, 1960), "ill", **config).model
        sensitivities.append(model.predict(make_rows(rng, 500, 0)).predicted.astype(int).mean())
    assert 0.9 <= np.mean(sensitivities) <= 0.95


def test_fixed_threshold_is_used():
    assert tune(make_screening_data(200), "ill", threshold=0.3, **SMALL_GRID).summary["threshold"] == 0.3


def test_tabulate_thresholds_counts_equal_probability_as_positive():
    probabilities = np.array([0.1, 0.3, 0.3, 0.9])
    points = tabulate_thresholds(probabilities, np.array([False, False, True, True]), 0.3)
    assert points == [OperatingPoint(0.5, 0.5, 1, 250, 0), OperatingPoint(0.3, 1, 0.5, 0, 250)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target": "species", "threshold": 0.3}, "two classes"),
        ({"target": "sex", "threshold": 0.3, "miss_cost": 2}, "cannot both be set"),
        ({"target": "sex", "treshold": 0.3}, "threshold"),
    ],
)
def test_invalid_threshold_settings_are_rejected(penguins, config, message):
    with pytest.raises(KnnpipeError, match=message):
        tune(penguins, **config)
