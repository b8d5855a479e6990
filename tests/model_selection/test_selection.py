"""The selection of a candidate, a score and a class weighting, and the correction for selection bias."""

import numpy as np
import pandas as pd
import pytest
from samples import BASIC_MODELS, make_table

from knnpipe import tune


def test_tied_scores_select_largest_k():
    frame = pd.DataFrame({"x": np.r_[np.linspace(0, 1, 60), np.linspace(9, 10, 60)], "y": ["a"] * 60 + ["b"] * 60})
    assert tune(frame, "y", k_values=[3, 9, 1], folds=2).summary["selected"]["k"] == 9


def test_corrected_score_follows_one_se_rule():
    for seed in range(4):
        summary = tune(make_table(300, signal=3, seed=seed), "y", rule="one_se", models="knn", metrics="l2").summary
        validation = summary["validation"]["knn"]["mean"]
        assert validation <= summary["validation_corrected"] < 1.1 * validation


@pytest.mark.parametrize("split", [{}, {"validation_size": 0.25}, {"folds": "loo"}])
def test_one_se_rule_selects_larger_k_within_standard_error(split):
    frame = make_table(300, signal=3)
    best, one_se = (tune(frame, "y", rule=rule, models="knn", **split).summary for rule in ("best", "one_se"))
    assert one_se["best_knn"]["k"] > best["best_knn"]["k"]
    best_score = best["validation"]["knn"]
    tolerance = best_score["sd"] / 5**0.5 if best_score["sd"] else 0.2
    assert best_score["mean"] < one_se["validation"]["knn"]["mean"] <= best_score["mean"] + tolerance


@pytest.mark.parametrize("score", ["roc_auc", None])
def test_class_missing_from_some_folds_gives_finite_score_and_notice(score):
    summary = tune(make_table(20).assign(y=["a"] * 18 + ["rare"] * 2), "y", score=score).summary
    assert np.isfinite(summary["validation"]["knn"]["mean"])
    assert any("'rare'" in notice and "of 5 folds" in notice for notice in summary["notices"])


def test_imbalanced_noise_selects_by_balanced_accuracy_with_warning():
    frame = make_table(800).assign(y=np.where(np.arange(800) % 20, "well", "ill"))
    summary = tune(frame, "y", models=BASIC_MODELS, metrics="l2", folds=2).summary
    assert summary["score"] == "balanced_accuracy"
    assert summary["positive"] == "ill"
    assert [summary["test"]["dummy"][name] for name in ("accuracy", "sensitivity", "specificity")] == [0.95, 0, 1]
    assert any("Accuracy is misleading" in notice for notice in summary["notices"])


def test_class_weights_improve_balanced_accuracy():
    frame = make_table(4000).assign(y=np.arange(4000) % 40 == 0)
    frame.loc[frame.y, "x0"] += 2
    settings = {"models": "knn,linear", "metrics": "l2", "weights": "uniform", "k_values": [5, 75], "folds": 2}
    weighted, unweighted = (tune(frame, "y", balance=balance, **settings).summary for balance in (True, False))
    for model in ("knn", "linear"):
        assert weighted["balance"][model] > 0
        assert unweighted["balance"][model] == 0
        assert weighted["test"][model]["balanced_accuracy"] > 0.75
        assert unweighted["test"][model]["balanced_accuracy"] < 0.75


def test_best_candidate_by_score_matches_selecting_by_that_score():
    frame = make_table(600)
    frame["y"] = frame.y > 3
    settings = {"models": "knn", "k_values": [1, 5, 15, 45], "folds": 2}
    default, by_error = (tune(frame, "y", score=score, **settings).summary for score in (None, "error"))
    assert default["score"] == "balanced_accuracy"
    expected = by_error["best_knn"] | {"mean": by_error["validation"]["knn"]["mean"]}
    assert default["best_knn_by_score"]["error"] == expected


def test_bias_corrected_error_of_noise_is_at_chance():
    frames = (make_table(200, 2, seed, signal=0, n_features=10) for seed in range(12))
    settings = {"models": "knn", "weights": "uniform", "k_values": [1, 3, 7, 15, 35], "folds": 2}
    summaries = [tune(frame, "y", **settings).summary for frame in frames]
    assert np.mean([summary["validation"]["knn"]["mean"] for summary in summaries]) < 0.45
    assert np.mean([summary["validation_corrected"] for summary in summaries]) == pytest.approx(0.5, abs=0.03)
