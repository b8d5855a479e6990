"""Each figure draws its table, and each table agrees with the results or with scikit-learn."""

import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from numpy.testing import assert_allclose
from samples import SMALL_GRID, make_airline_series, make_island_table, make_table
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from knnpipe import tune
from knnpipe.config.experiment import FigureStyle
from knnpipe.inspection.figure_tables import DIAGNOSTIC_TABLES, MAX_REGION_CLASSES, RESULT_TABLES
from knnpipe.inspection.predictions import build_roc_table
from knnpipe.inspection.results import build_feature_weight_table
from knnpipe.report import style
from knnpipe.report.drawing import PHONE_WIDTH, draw_figure, render_figure
from knnpipe.report.plots import FIGURES
from knnpipe.utils.formatting import format_percent

TWO_FEATURES = make_table(400, 2, n_features=2).assign(site=list("abcd") * 100)
ONE_FEATURE = make_table(300, n_features=1)
KNN_ONLY = {"models": "knn", "metrics": "l2", "weights": "uniform", "k_values": 5}
# Figure name -> experiment fixture, columns that must be drawn, and a query for the rows that must be drawn.
DRAWN_DATA = {
    "confusion": ("binary", ["rows"], None),
    "roc": ("binary", ["sensitivity", "false_positive_rate", "precision"], "model != 'dummy'"),
    "calibration": ("binary", ["predicted", "observed"], None),
    "subgroups": ("binary", ["value", "low", "high", "sensitivity", "specificity_low"], None),
    "predicted_actual": ("regression", ["actual", "predicted"], None),
    "error_map": ("spatial", ["cell_mean_error"], None),
    "forecast": ("forecast", ["actual", "dummy"], None),
    "error_by_step": ("forecast", ["value", "difference", "difference_low", "difference_high"], None),
    "learned_distance": ("learned", ["distance_share", "guess_share", "guess"], None),
    "error_by_k": ("regression", ["mean", "train_mean"], "model == 'knn'"),
    "coefficients": ("regression", ["coefficient"], None),
    "folds": ("binary", ["value"], None),
    "splits": ("regression", ["start"], None),
    "fitted_curves": ("regression", ["x", "y"], None),
    "decision_regions": ("binary", ["k=1"], None),
    "generalisation_gap": ("regression", ["test_minus_training"], "model == 'knn'"),
    "bias_variance": ("regression", ["error", "bias2_and_noise"], None),
    "learning_curve": ("regression", ["training_rows", "mean", "train_mean"], None),
    "nearest_point": ("learned", ["x", "y"], None),
    "importance": ("binary", ["loss"], None),
}


@pytest.fixture(scope="module")
def binary():
    return tune(TWO_FEATURES, "y", ignore="site", subgroups="site", **SMALL_GRID)


@pytest.fixture(scope="module")
def regression():
    return tune(ONE_FEATURE, "y", **SMALL_GRID)


@pytest.fixture(scope="module")
def forecast():
    return tune(make_airline_series(), "y", time="month", lags=3, horizon=2, folds=2, **SMALL_GRID)


@pytest.fixture(scope="module")
def spatial():
    return tune(make_island_table(200), "rain", folds=2, **KNN_ONLY)


@pytest.fixture(scope="module")
def learned():
    data = make_table(n_features=2).assign(noise_free=lambda frame: frame.x0)
    return tune(
        data, "y", truth="noise_free", validation_size=0.3, final_fit="training", **KNN_ONLY | {"models": "knn,learned"}
    )


def draw_named_figure(experiment, name, width=None):
    return draw_figure(name, experiment.tables[name], experiment._summary, FigureStyle(100, None, width))


def get_drawn_values(figure):
    """Return every number in the lines, bars, collections, images and annotations of a figure."""
    values = []
    for axes in figure.axes:
        values += [line.get_xydata().ravel() for line in axes.lines]
        values += [[bar.get_width(), bar.get_x()] for bars in axes.containers for bar in getattr(bars, "patches", ())]
        values += [path.vertices.ravel() for collection in axes.collections for path in collection.get_paths()]
        values += [np.ravel(collection.get_offsets()) for collection in axes.collections]
        values += [np.ravel(item.get_array()) for item in axes.collections if item.get_array() is not None]
        values += [np.ravel(image.get_array()) for image in axes.images]
        values += [[float(word)] for text in axes.texts for word in text.get_text().split()[:1] if word.isdigit()]
    return np.unique(np.concatenate(values).astype(float))


def has_overlap(texts):
    return any(
        first.overlaps(second) for first, second in combinations([text.get_window_extent() for text in texts], 2)
    )


def list_imported_modules(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_registry_imports_no_heavy_library():
    modules = list_imported_modules("knnpipe.report.plots")
    assert {"matplotlib", "numba", "pandas", "scipy", "sklearn"} & modules == set()


def test_every_figure_has_exactly_one_table():
    assert sorted(FIGURES) == sorted([*RESULT_TABLES, *DIAGNOSTIC_TABLES])


def test_every_decision_region_class_has_a_color():
    assert len(style.COLORS) >= MAX_REGION_CLASSES


@pytest.mark.parametrize("name", FIGURES)
def test_figure_draws_its_table_and_fits_one_column(request, name):
    fixture, columns, query = DRAWN_DATA[name]
    experiment = request.getfixturevalue(fixture)
    rows = experiment.tables[name].query(query) if query else experiment.tables[name]
    expected = rows[columns].stack().dropna().unique().astype(float)
    narrow = draw_named_figure(experiment, name, "85mm")
    for figure in (draw_named_figure(experiment, name), narrow):
        assert np.nanmin(np.abs(expected[:, None] - get_drawn_values(figure)), axis=1).max() < 1e-9
    assert min(text.get_fontsize() for text in narrow.findobj(Text) if text.get_text()) >= 6
    assert narrow.get_tightbbox().width <= 85 / 25.4 + 0.02


def test_calibration_table_matches_predictions(binary):
    positive = binary.summary["positive"]
    rows = binary.test_predictions.query(f"model == '{binary.summary['shown']}'")
    probabilities, outcomes = rows[f"p_{positive}"], rows.actual == positive
    clipped = probabilities.clip(1e-3, 0.999)
    logistic = LogisticRegression(alpha=1e-9).fit(np.log(clipped / (1 - clipped)).to_frame(), outcomes)
    bins = binary.tables["calibration"]
    assert bins.slope[0] == pytest.approx(logistic.coef_[0, 0], 0.01)
    assert bins.observed_to_expected[0] == pytest.approx(outcomes.sum() / probabilities.sum())
    assert_allclose(bins.rows @ bins[["predicted", "observed"]], [probabilities.sum(), outcomes.sum()])


def test_roc_marks_operating_point(binary):
    scores = binary.summary["test"]["knn"]
    marker = next(line for line in draw_named_figure(binary, "roc").axes[0].lines if line.get_marker() == "o")
    assert marker.get_xydata()[0] == pytest.approx([1 - scores["specificity"], scores["sensitivity"]])


def test_fitted_curve_matches_scikit_learn(regression):
    training = ONE_FEATURE[regression.splits.part != "test"]
    curve = regression.tables["fitted_curves"].query("series == 'uniform' and k == 5")
    model = KNeighborsRegressor(5).fit(training[["x0"]].to_numpy(), training.y)
    assert_allclose(curve.y, model.predict(curve[["x"]].to_numpy()))


def test_decision_regions_match_scikit_learn(binary):
    training = TWO_FEATURES[binary.splits.part != "test"]
    grid = binary.tables["decision_regions"].query("kind == 'grid'")
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(1)).fit(training[["x0", "x1"]].to_numpy(), training.y)
    assert grid["k=1"].tolist() == model.predict(grid[["x", "y"]].to_numpy()).tolist()


def test_tables_match_experiment_results(regression):
    tables = regression.tables
    assert len(tables["predicted_actual"].merge(regression.test_predictions)) == len(tables["predicted_actual"])
    best_runs = regression.cv_runs.query(f"score == 'rmse' and k == {regression.summary['best_knn']['k']}")
    assert_allclose(tables["folds"].query("model == 'knn'").value, best_runs.value)
    means = regression.cv_summary.query("score == 'rmse'")
    assert_allclose(tables["generalisation_gap"].validation_minus_training, means["mean"] - means.train_mean)
    spans = tables["splits"].query("part == 'validation'")
    assert (spans.stop - spans.start).tolist() == regression.splits.fold.value_counts().sort_index().tolist()


def test_forecast_table_has_first_step_and_timestamps(forecast):
    expected = forecast.test_predictions.query("model == 'dummy' and step == 1")
    assert_allclose(forecast.tables["forecast"].dummy, expected.predicted)
    assert isinstance(forecast.tables["forecast"].time[0], pd.Timestamp)


def test_nested_run_reports_selected_model_throughout():
    experiment = tune(TWO_FEATURES, "y", ignore="site", outer_folds=2, folds=2, **SMALL_GRID)
    predictions = experiment.test_predictions
    error_rates = predictions.eval("actual != predicted").groupby(predictions.model).mean()
    assert experiment.summary["leads"]["knn"][0] == pytest.approx(error_rates["selected"] - error_rates["knn"])
    for name in ("confusion", "calibration"):
        assert set(experiment.tables[name].model) == {"selected"}
    assert experiment.summary["headline"][-1].startswith("The saved model is")


def test_learning_curve_reaches_full_training_fold():
    curve = tune(make_table(20_000, n_features=2), "y", **KNN_ONLY).tables["learning_curve"]
    assert curve.training_rows.max() == 12_000
    assert (curve.standard_error > 0).all()


def test_importance_uses_roc_auc_under_min_sensitivity():
    rng = np.random.default_rng(0)
    is_ill = rng.random(2000) < 0.05
    data = pd.DataFrame({"marker": rng.normal(size=2000) + 3 * is_ill, "noise": rng.normal(size=2000), "ill": is_ill})
    experiment = tune(data, "ill", min_sensitivity=0.9, **KNN_ONLY | {"k_values": 51})
    losses = experiment.tables["importance"].set_index("feature").loss
    assert losses["marker"] == pytest.approx(0.47, abs=0.08)  # The AUC falls from about 0.97 to 0.5.
    assert abs(losses["noise"]) < 0.05


def test_learning_curve_starts_above_k_rows():
    curve = tune(make_table(60, n_features=2), "y", models="knn", k_values=25, metrics="l2").tables["learning_curve"]
    assert curve.training_rows.min() == 26


@pytest.mark.parametrize(("shrinkage", "has_panels"), [(0.0, False), (0.5, True)])
def test_partial_dependence_is_drawn_unless_base_prediction_is_constant(learned, shrinkage, has_panels):
    summary = replace(learned._summary, fit=replace(learned._summary.fit, shrinkage=shrinkage))
    figure = draw_figure("learned_distance", learned.tables["learned_distance"], summary, FigureStyle(100, None, None))
    assert (len(figure.axes) > 1) == has_panels


def test_feature_weight_caption_reports_shrinkage(learned):
    summary = replace(learned._summary, fit=replace(learned._summary.fit, shrinkage=0.4213))
    assert "(factor 0.421," in FIGURES["learned_distance"](summary).caption


def test_partial_dependence_is_shrunk(learned, monkeypatch):
    embedding = learned._results.model.preprocessors["learned"].transformer
    deviations = {}
    for shrinkage in (1.0, 0.25):
        monkeypatch.setattr(embedding, "shrinkage_", shrinkage)
        deviations[shrinkage] = build_feature_weight_table(learned._results)["guess"] - embedding.target_mean_
    assert np.ptp(deviations[1.0]) > 1
    assert_allclose(deviations[0.25], 0.25 * deviations[1.0])


def test_training_scores_pool_forecast_steps():
    walk = pd.DataFrame({"t": range(2000), "y": np.random.default_rng(0).normal(size=2000).cumsum()})
    summary = tune(walk, "y", time="t", lags=1, horizon=9, folds=2, **KNN_ONLY | {"models": "knn,dummy"}).summary
    assert summary["training"]["dummy"]["rmse"] == pytest.approx(5**0.5, rel=0.15)  # The first step alone gives 1.


def test_near_perfect_roc_curve_is_uninformative(penguins):
    experiment = tune(penguins, "species", folds=2, **KNN_ONLY)
    table = pd.DataFrame(build_roc_table(experiment._results))
    assert not FIGURES["roc"](experiment._summary).is_informative(table)


def test_large_tick_labels_are_abbreviated():
    experiment = tune(ONE_FEATURE.assign(y=ONE_FEATURE.y * 1e5), "y", folds=2, **KNN_ONLY)
    figure = draw_named_figure(experiment, "bias_variance")
    assert figure.axes[0].get_yticklabels()[1].get_text().endswith(" bn")


@pytest.mark.parametrize(("n_outer_folds", "n_folds"), [(2, 13), (13, 2)])
def test_nested_split_caption_counts_outer_folds(regression, n_outer_folds, n_folds):
    split = replace(regression._summary.split, n_outer_folds=n_outer_folds, n_folds=n_folds, n_repeats=2)
    caption = FIGURES["splits"](replace(regression._summary, split=split)).caption
    assert ("The first 12 folds are shown" in caption) == (n_outer_folds > 12)
    assert "repeat" not in caption


def test_score_by_step_draws_more_models_than_markers(forecast):
    models = [f"model {index}" for index in range(10)]
    steps = pd.DataFrame({"model": models, "step": 1, "value": 1.0, "difference": np.nan})
    figure = draw_figure("error_by_step", steps, forecast._summary, FigureStyle(100, None, None))
    assert [line.get_label() for line in figure.axes[0].lines] == models


@pytest.mark.parametrize(("label", "needs_fallback"), [("a\u210a", True), ("a\u0359", True), ("a€", False)])
def test_fallback_font_renders_label_that_only_the_table_has(binary, monkeypatch, label, needs_fallback):
    monkeypatch.setattr(style, "_FALLBACK_FONTS", ("STIXGeneral",))  # It is bundled with matplotlib.
    monkeypatch.setattr(style, "get_default_rc_params", style.get_default_rc_params.__wrapped__)
    figure_style = FigureStyle(100, None, None)
    table = binary.tables["subgroups"].assign(subgroup=label)
    files = render_figure(draw_figure("subgroups", table, binary._summary, figure_style), ["svg", "pdf"], figure_style)
    assert (b"STIXGeneral" in files["svg"]) == needs_fallback
    assert (b"STIXGeneral" in files["pdf"]) == needs_fallback


def test_error_by_k_main_panel_contains_every_score(regression):
    table = regression.tables["error_by_k"]
    axes = draw_named_figure(regression, "error_by_k").axes[0]
    low, high = axes.get_ylim()
    knn = table.query("model == 'knn'")
    assert low < (knn.train_mean - knn.train_sd).min()
    assert high > max(table["mean"].max(), (knn["mean"] + knn.sd).max())
    lines = {line.get_label(): line for line in axes.lines}
    assert_allclose(lines["uniform weights: training"].get_xydata(), knn[["k", "train_mean"]])
    for model, mean in table.query("model != 'knn'")[["model", "mean"]].to_numpy():
        assert [line.get_ydata()[0] for label, line in lines.items() if label.startswith(model)] == [mean]
    assert axes.get_title().endswith("K = 5")


def test_fitted_curves_use_only_k_values_of_grid(regression):
    assert set(regression.tables["fitted_curves"].query("k > 0").k) == {1, 5}


def test_narrow_subgroup_labels_are_wrapped_and_do_not_overlap(binary):
    table = pd.concat([binary.tables["subgroups"]] * 4).assign(column="ocean_proximity_of_the_district")
    figure = draw_figure("subgroups", table, binary._summary, FigureStyle(100, None, PHONE_WIDTH))
    labels = figure.axes[0].get_yticklabels()
    assert labels[0].get_text().replace("\n", "").startswith("ocean_proximity_of_the_district:")
    assert not has_overlap(labels)


def test_narrow_calibration_counts_do_not_overlap(binary):
    predicted = [0.009, 0.011, 0.049, 0.051, 0.94, 0.96, 0.989, 0.999]
    table = binary.tables["calibration"].iloc[[0] * 8].assign(predicted=predicted, rows=12_345)
    counts = draw_figure("calibration", table, binary._summary, FigureStyle(100, None, PHONE_WIDTH)).axes[0].texts
    assert len(counts) == 8
    assert not has_overlap(counts)


@pytest.mark.parametrize(("fraction", "expected"), [(-0.0, "0.0%"), (-1e-5, "0.0%"), (-0.02, "−2.0%"), (1e-5, "<0.1%")])
def test_format_percent_has_no_negative_zero(fraction, expected):
    assert format_percent(fraction, 1) == expected
