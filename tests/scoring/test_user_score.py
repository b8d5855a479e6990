"""The setting ``score: package.module:function``."""

import sys

import numpy as np
import pandas as pd
import pytest
from samples import SMALL_GRID, make_airline_series, make_table
from sklearn import metrics

from knnpipe import load_model, tune
from knnpipe.check import check
from knnpipe.config.experiment import FigureStyle, parse_config
from knnpipe.errors import SettingsError
from knnpipe.inspection.results import get_score_replicates
from knnpipe.models.prediction import Prediction
from knnpipe.report.comparison import build_comparison_table, render_comparison
from knnpipe.report.drawing import draw_figure
from knnpipe.report.style import compute_band
from knnpipe.report.summary_format import load_summary
from knnpipe.scoring.scores import ScoringContext, get_score
from knnpipe.scoring.statistics import BootstrapWeights
from knnpipe.scoring.user_score import UserScore
from knnpipe.utils.storage import load_intermediate, save_intermediate, write_json

MODULE_SOURCE = """
import numpy as np

label_types = set()

def mae(y_true, y_pred):
    return np.abs(y_true - y_pred).mean()

def negative_mae(y_true, y_pred):
    return -mae(y_true, y_pred)

def mae_in_place(y_true, y_pred):
    y_true -= y_pred
    y_pred[:] = 0
    return np.abs(y_true).mean()

def accuracy(y_true, y_pred):
    label_types.update({type(y_true[0].item()), type(y_pred[0].item())})
    return np.mean(y_true == y_pred)

def balanced_accuracy(y_true, y_pred):
    return np.mean([np.mean(y_pred[y_true == label] == label) for label in np.unique(y_true)])

def second_recall(y_true, y_pred):
    return np.mean(y_pred[y_true == np.unique(y_true)[1]] == np.unique(y_true)[1])

def correlation(y_true, y_pred):
    return np.corrcoef(y_true, y_pred)[0, 1] if np.ptp(y_pred) else np.nan

def mae_of_counts(y_true, y_pred):
    if y_pred.min() < 0:
        raise ValueError("y_pred must not be negative")
    return mae(y_true, y_pred)

def raise_error(y_true, y_pred):
    raise KeyError("price")

def return_array(y_true, y_pred):
    return y_true - y_pred

def return_none(y_true, y_pred):
    pass

def return_nan(y_true, y_pred):
    return float("nan")
"""
GRID = SMALL_GRID | {"folds": 2, "k_values": [1, 5, 15]}


@pytest.fixture(autouse=True)
def module_file(tmp_path, monkeypatch):
    """Write the module ``own_scores`` to the working directory."""
    path = tmp_path / "own_scores.py"
    path.write_text(MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield path
    sys.modules.pop("own_scores", None)


def tune_with(table, function, greater_is_better, **settings):
    score = function if ":" in function else f"own_scores:{function}"
    return tune(table, target="y", score=score, greater_is_better=greater_is_better, **GRID | settings)


def make_imbalanced_table():
    table = make_table(300)
    return table.assign(y=np.where(table.y > table.y.quantile(0.8), "rare", "common"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score": "own_scores:mae"}, "greater_is_better must be true or false"),
        ({"score": "rmse", "greater_is_better": True}, "greater_is_better is true, which contradicts score rmse"),
        ({"score": "own_scores:mae", "greater_is_better": "up"}, "greater_is_better cannot be 'up'"),
        ({"score": "own_scores:missing", "greater_is_better": True}, "score cannot be .* cannot be imported"),
        ({"score": "own_scores.mae", "greater_is_better": True}, "score cannot be .* package.module:name"),
        ({"score": metrics.f1_score, "greater_is_better": True}, "score cannot be .* package.module:function"),
    ],
)
def test_parse_config_rejects_invalid_score(settings, message):
    with pytest.raises(SettingsError, match=message):
        parse_config({"data": "table.csv", "target": "y", **settings})


def test_direction_must_agree_with_default_score():
    with pytest.raises(SettingsError, match="contradicts score rmse"):
        tune(make_table(), target="y", greater_is_better=True, **GRID)
    assert "greater_is_better" not in tune(make_table(), target="y", greater_is_better=False, **GRID).summary


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raise_error", "failed on .* rows with KeyError: 'price'"),
        ("return_array", "must return one real number"),
        ("return_none", "must return one real number, not None"),
        ("return_nan", "is undefined in every fold"),
    ],
)
def test_invalid_function_gives_error_that_names_setting(function, message):
    with pytest.raises(SettingsError, match=f"score 'own_scores:{function}' {message}"):
        tune_with(make_table(), function, True)


@pytest.mark.parametrize(
    ("function", "greater_is_better", "n_classes"),
    [(metrics.median_absolute_error, False, 0), (metrics.cohen_kappa_score, True, 3)],
)
def test_test_score_equals_scikit_learn(function, greater_is_better, n_classes):
    name = f"sklearn.metrics:{function.__name__}"
    experiment = tune_with(make_table(n_classes=n_classes), name, greater_is_better, models="knn", k_values=5)
    predictions = experiment.test_predictions
    assert experiment.summary["test"]["knn"][name] == pytest.approx(function(predictions.actual, predictions.predicted))
    assert name in set(experiment.cv_summary.score)
    assert experiment.summary["greater_is_better"] is greater_is_better


@pytest.mark.parametrize(
    ("table", "built_in", "function", "greater_is_better", "settings"),
    [
        (make_table(), "mae", "mae_in_place", False, {"rule": "one_se"}),
        (make_table(), "mae", "mae", False, {"folds": "loo"}),
        (make_table(), "mae", "mae", False, {"outer_folds": 2}),
        (make_table(400).assign(site=np.arange(400) // 8), "mae", "mae", False, {"group": "site"}),
        (make_airline_series(), "mae", "mae", False, {"time": "month", "lags": 2, "horizon": 2}),
        (make_imbalanced_table(), "accuracy", "accuracy", True, {}),
        (make_imbalanced_table(), "balanced_accuracy", "balanced_accuracy", True, {}),
    ],
    ids=["one_se", "loo", "nested", "groups", "forecast", "accuracy", "class_weights"],
)
def test_function_reproduces_built_in_score(table, built_in, function, greater_is_better, settings):
    expected = tune(table, target="y", score=built_in, **GRID | settings).summary
    summary = tune_with(table, function, greater_is_better, **settings).summary
    name = summary["score"]
    assert summary["best"] == expected["best"]
    assert summary["selected"] == expected["selected"]
    assert summary["balance"] == expected["balance"]
    assert summary["validation"]["knn"] == pytest.approx(expected["validation"]["knn"])
    assert summary["by_step"].get("knn") == pytest.approx(expected["by_step"].get("knn"))
    assert summary["validation_corrected"] == pytest.approx(expected["validation_corrected"], rel=0.05)
    # The built-in score of the same run has the same replicates, but its interval may be of another kind.
    for intervals in (summary["test_interval"]["knn"], summary["knn_minus_baseline"]["dummy"]):
        assert intervals[name] == pytest.approx(intervals[built_in], abs=0.25 * np.ptp(intervals[built_in]))


def test_direction_decides_selection():
    table = make_table()
    minimized = tune_with(table, "mae", False).summary
    negated = tune_with(table, "negative_mae", True).summary
    maximized = tune_with(table, "mae", True).summary
    assert negated["selected"] == minimized["selected"]
    assert negated["validation_corrected"] == pytest.approx(-minimized["validation_corrected"])
    assert maximized["best_knn"]["k"] == 1
    assert minimized["best_knn"]["k"] > 1


@pytest.mark.parametrize("labels", [("no", "yes"), ("1", "2"), (10, -3), (False, True)])
def test_function_receives_labels_with_their_type(labels):
    table = make_table(n_classes=2)
    tune_with(table.assign(y=pd.Series(labels).take(table.y).array), "accuracy", True, task="classification")
    assert sys.modules["own_scores"].label_types == {type(labels[0])}


def test_baseline_with_undefined_score_is_not_selected():
    experiment = tune_with(make_table(), "correlation", True)
    assert experiment.summary["test"]["dummy"]["own_scores:correlation"] is None
    assert experiment.summary["selected"]["model"] != "dummy"
    assert any("undefined in some folds for: dummy" in notice for notice in experiment.summary["notices"])
    assert "insufficient test data" not in experiment.report


def test_model_that_predicts_outside_domain_is_not_selected():
    table = make_table(signal=3)
    summary = tune_with(table.assign(y=table.y.clip(0)), "mae_of_counts", False).summary
    assert summary["selected"]["model"] == "knn"
    assert any("undefined in some folds for: linear" in notice for notice in summary["notices"])


def test_replicate_with_one_class_is_undefined():
    bootstrap = BootstrapWeights(np.array([0, 0, 1, 1]), np.array([[1.0, 2, 0], [1, 0, 0]]))
    score = UserScore("own_scores:second_recall", True, ("a", "b"))
    scores = score.compute_scores(np.array([0, 0, 1, 1]), np.array([[0, 1, 1, 0]]), bootstrap)
    np.testing.assert_equal(scores, [[0.5, np.nan, np.nan]])


def test_integer_weights_give_exact_weighted_score():
    rng = np.random.default_rng(0)
    target, predicted = rng.normal(size=(2, 60))
    bootstrap = BootstrapWeights(rng.integers(10, size=60, dtype=np.int32), rng.poisson(1, (10, 20)).astype(float))
    scoring = ScoringContext(0, -1, (0.0,), user_score=UserScore("own_scores:mae", False))
    scores = scoring.compute_scores(target, Prediction.from_values(predicted), ["mae", "own_scores:mae"], bootstrap)
    np.testing.assert_allclose(scores[0, 1], scores[0, 0])


def test_scoring_context_is_storable_and_changes_with_code(module_file, tmp_path):
    table = make_table(n_classes=2)
    scoring = tune_with(table, "accuracy", True)._results.plan.scoring
    save_intermediate(tmp_path / "scoring", scoring)
    assert load_intermediate(tmp_path / "scoring") == scoring
    module_file.write_text(f"{MODULE_SOURCE}\n# Edited.\n")
    assert tune_with(table, "accuracy", True)._results.plan.scoring != scoring


def test_check_names_function_and_direction():
    make_table().to_csv("table.csv", index=False)
    lines = check({"data": "table.csv", "target": "y", "score": "own_scores:mae", "greater_is_better": False}).lines
    assert lines[1].endswith("Models are selected by own_scores:mae (lower is better).")


def test_figures_and_study_render_from_summary_without_function(module_file, tmp_path):
    table = make_table().assign(site=np.arange(200) % 2)
    experiments = {
        "k1": tune_with(table, "mae", False, k_values=1, models="knn"),
        "k15": tune_with(table, "mae", False, k_values=15, models="knn", subgroups="site"),
        "maximized": tune_with(table, "mae", True, k_values=1, models="knn"),
    }
    tables = experiments["k15"].tables
    results = {}
    for name, experiment in experiments.items():
        write_json(tmp_path / "summary.json", experiment.summary)
        results[name] = load_summary(tmp_path / "summary.json"), get_score_replicates(experiment._results)
    experiments["k15"].model.save("model.npz")
    module_file.unlink()
    del sys.modules["own_scores"]

    summaries = {name: summary for name, (summary, _) in results.items()}
    comparison = build_comparison_table(results, {})
    assert comparison.verdict.fillna("").tolist() == ["worse", "best", ""]
    assert "has the best test mae" in render_comparison("study", comparison, summaries)
    figure = draw_figure("subgroups", tables["subgroups"], summaries["k15"], FigureStyle(72, None, None))
    assert figure.axes[0].get_xlabel() == "mae\n(lower is better)"
    assert len(load_model("model.npz").predict(table)) == len(table)


def test_band_of_user_score_is_not_clipped():
    low, high = compute_band(np.array([0.5]), np.array([2.0]), get_score("own_scores:mae", True))
    assert (low.item(), high.item()) == (-1.5, 2.5)
