"""SciPy's metrics and the user's functions, from `tune` to a loaded model."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from knnpipe import KnnpipeError, cli, load_model, tune
from knnpipe.models.weights import WEIGHTS

GRID = {"models": "knn", "k_values": [1, 4], "folds": 2}
METRIC = "user_distances:Manhattan"
SOURCE = """
def Manhattan(queries, rows):
    return abs(queries[:, None] - rows).sum(axis=2)

def compute_hellinger(queries, rows):
    return ((queries[:, None] ** 0.5 - rows**0.5) ** 2).sum(axis=2)
"""


@pytest.fixture(autouse=True)
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_distances.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("user_distances", None)


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.poisson(1.2, (90, 3)), columns=list("abc"))
    return frame.assign(y=frame.a + rng.normal(size=90))


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": list(WEIGHTS), "scalings": ["standard", "rank", "pca2", "top2"]},
        {"folds": "loo"},
        {"folds": "loo", "group": "site"},
        {"outer_folds": 2},
        {"time": "day", "lags": 2, "horizon": 2, "features": ["a"], "scalings": ["standard", "relative"]},
    ],
)
def test_function_scores_equal_those_of_built_in_metric(counts, settings):
    extra_columns = {"site": np.arange(90) // 3, "day": np.arange(90)}
    frame = counts.assign(**{name: values for name, values in extra_columns.items() if name in settings.values()})
    runs = tune(frame, "y", metrics=["l1", METRIC], **GRID | settings).cv_runs
    assert_allclose(runs[runs.metric == METRIC].value, runs[runs.metric == "l1"].value, atol=1e-9)


@pytest.mark.parametrize(
    ("scalings", "expected"),
    [("standard", ["standard", "nonnegative", "none"]), (["robust", "minmax"], ["robust", "minmax", "none"])],
)
def test_metric_replaces_unsupported_scaling(counts, scalings, expected):
    metrics = ["correlation", "braycurtis", "jaccard"]
    summary = tune(counts, "y", metrics=metrics, scalings=scalings, **GRID).cv_summary
    assert [summary[summary.metric == metric].scaling.iloc[0] for metric in metrics] == expected


@pytest.mark.parametrize("labels", [(False, True), ("No", "Yes")])
def test_jaccard_treats_boolean_category_as_one_column(counts, labels):
    is_present = counts[list("abc")] > 0
    numeric = is_present.astype(int).assign(y=counts.y)
    categorical = is_present.map(lambda value: labels[value]).assign(y=counts.y)
    expected = tune(numeric, "y", metrics="jaccard", **GRID).cv_runs
    assert_allclose(tune(categorical, "y", metrics="jaccard", **GRID).cv_runs.value, expected.value)


@pytest.mark.parametrize("metric", ["braycurtis", "mahalanobis", "jaccard"])
def test_scipy_metric_loads_without_permission(counts, metric):
    frame = counts.assign(b=counts.b - 1)
    model = tune(frame, "y", metrics=metric, **GRID).model
    model.save("model.npz")
    queries = frame.assign(b=frame.b - 1)  # Some are below the training minimum.
    options = {"interval": 0.8, "neighbors": 2}
    assert_frame_equal(load_model("model.npz").predict(queries, **options), model.predict(queries, **options))


def test_report_evaluates_function_only_within_range_of_data(counts, tmp_path):
    frame = counts[["a", "b"]].assign(y=np.where(counts.y > 1, "high", "low"))
    metric = "user_distances:compute_hellinger"
    tune(frame, "y", metrics=metric, scalings="none", **GRID).save_report("report.html")
    assert f"{metric} distance" in (tmp_path / "report.html").read_text()


def test_missing_function_is_rejected_with_settings(counts):
    with pytest.raises(KnnpipeError, match=r"metrics cannot be .*cannot be imported"):
        tune(counts, "y", metrics="user_distances:manhattan")


def test_load_imports_function_only_with_permission(counts):
    model = tune(counts, "y", metrics=METRIC, **GRID).model
    model.save("model.npz")
    del sys.modules["user_distances"]
    with pytest.raises(KnnpipeError, match=f"{METRIC}.*--allow-import.*allow_import=True"):
        load_model("model.npz")
    assert "user_distances" not in sys.modules
    assert_frame_equal(load_model("model.npz", allow_import=True).explain(counts), model.explain(counts))
    with pytest.raises(KnnpipeError, match="allow_import"):
        load_model("model.npz")


def test_function_in_later_forecast_step_requires_permission(counts):
    frame = counts[["y"]].assign(day=range(90))
    model = tune(frame, "y", time="day", lags=2, horizon=2, metrics="l1", **GRID).model
    estimator = model.later_steps[0].estimators["knn"]
    estimator.candidate = replace(estimator.candidate, metric=f" {METRIC}")
    model.later_steps[0].preprocessors[estimator.preprocessor_name] = estimator.preprocessor
    model.save("model.npz")
    with pytest.raises(KnnpipeError, match="allow_import"):
        load_model("model.npz")


def test_model_name_in_file_is_not_imported(counts):
    model = tune(counts, "y", metrics="l1", **GRID).model
    model.estimators["knn"].candidate = replace(model.candidates["knn"], model=METRIC)
    model.save("model.npz")
    assert METRIC in repr(load_model("model.npz"))
    assert "user_distances" not in sys.modules


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_command_requires_flag(counts, command):
    tune(counts, "y", metrics=METRIC, **GRID).model.save("model.npz")
    counts.to_csv("new.csv", index=False)
    arguments = [command, "model.npz", "new.csv"]
    assert "predicted" in CliRunner().invoke(cli.app, [*arguments, "--allow-import"]).stdout
    assert "--allow-import" in str(CliRunner().invoke(cli.app, arguments).exception)
