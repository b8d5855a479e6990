"""The report's diagnostic tables and warnings, and the page in a browser."""

import shutil
from base64 import b64decode
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import sync_playwright
from samples import make_island_table, make_table, tune_example

from knnpipe import tune
from knnpipe.config.experiment import FigureStyle
from knnpipe.report.checks import check_results, find_separated_values
from knnpipe.report.drawing import draw_figure, render_figure
from knnpipe.utils.formatting import format_score
from knnpipe.utils.tables import to_csv_bytes

SPECIAL_NAMES = ["<script>document.title='ran'</script>", "$\\bad{$", "_" + "long name " * 40, "東京 Ελλάδα"]
SMALL_GRID = {"metrics": "l2", "weights": "uniform", "folds": 2, "final_fit": "training"}


@pytest.fixture(scope="module")
def teaching():
    return tune_example("teaching")


@pytest.fixture(scope="module")
def special_text():
    """An experiment whose column names and labels contain markup, mathtext and non-Latin letters."""
    target = "</title><b>$y$"
    data = make_table(200, 4, n_features=4).set_axis([*SPECIAL_NAMES, target], axis=1)
    data[target] = np.array(SPECIAL_NAMES)[data[target]]
    return tune(data, target, k_values=[1, 15], **SMALL_GRID)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def report_url(special_text, tmp_path_factory):
    special_text.save_report(path := tmp_path_factory.mktemp("report") / "report.html")
    return path.as_uri()


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab for all tests, since each new one starts a process."""
    return browser.new_page()


@pytest.fixture
def page(shared_page):
    shared_page.emulate_media(media="screen")
    return shared_page


def get_notices(experiment):
    return {notice.code: notice.parameters for notice in check_results(experiment._summary, experiment._results)}


def test_noise_bias_and_variance_sum_to_error(teaching):
    terms = teaching.tables["bias_variance"]
    assert_allclose(terms.noise + terms.bias2 + terms.variance, terms.error, rtol=0.06)
    assert terms.noise[0] == pytest.approx(0.25, abs=0.03)
    assert terms.bias2.iloc[-1] > 10 * terms.bias2[0]
    assert terms.variance[0] > 10 * terms.variance.iloc[-1]


def test_nearest_point_differs_by_metric(teaching):
    points = teaching.tables["nearest_point"].set_index("role")
    rows, query = points.loc["row"].to_numpy(), points.loc["query"].to_numpy()
    nearest_indices = [
        np.abs(rows - query).sum(1).argmin(),
        np.hypot(*(rows - query).T).argmin(),
        (rows @ query / np.hypot(*rows.T)).argmax(),
    ]
    assert len(set(nearest_indices)) == 3
    assert_allclose(points.loc[["l1", "l2", "cosine"]], rows[nearest_indices])


def test_error_by_k_plots_cv_summary_means(teaching):
    figure = draw_figure("error_by_k", teaching.tables["error_by_k"], teaching._summary, FigureStyle(60, None, None))
    curves = {curve.get_label(): curve for curve in figure.axes[1].lines}
    expected = teaching.cv_summary.query("metric == 'l2' and weights == 'uniform' and score == 'mse'")
    assert_allclose(curves["uniform weights: validation"].get_xydata(), expected[["k", "mean"]].astype(float))


def test_learning_curve_decreases(teaching):
    assert teaching.tables["learning_curve"]["mean"].is_monotonic_decreasing


def test_confusion_and_roc_tables_match_predictions():
    experiment = tune(make_table(400, 2), "y", models="knn", k_values=15, **SMALL_GRID)
    counts = experiment.test_predictions.groupby(["actual", "predicted"]).size()
    assert experiment.tables["confusion"].set_index(["actual", "predicted"]).rows.to_dict() == counts.to_dict()
    curve = experiment.tables["roc"]
    area = np.trapezoid([0, *curve.sensitivity], [0, *curve.false_positive_rate])
    assert area == pytest.approx(experiment.summary["test"]["knn"]["roc_auc"])


def test_inspection_finds_informative_feature_and_flipped_label():
    data = make_table(400, 2, signal=30)
    data["part"] = np.where(np.arange(400) < 300, "train", "test")
    flipped_row = data.x0[:300].nlargest(20).index[-1]
    data.loc[flipped_row, "y"] = 0
    tables = tune(data, "y", split_column="part", models="knn", k_values=15, **SMALL_GRID).tables
    assert tables["importance"].set_index("feature").loss.idxmax() == "x0"
    assert tables["contradicted"].row[0] == flipped_row


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*range(100), 500, 510, np.nan, -400], [500, 510, -400]),
        ([*range(100), 150], []),
        ([1.1**exponent for exponent in range(100)], []),
        ([0] * 99 + [1], []),
        ([1, np.nan], []),
    ],
)
def test_find_separated_values_ignores_continuous_tails_and_rare_indicators(values, expected):
    values = np.array(values, float)
    assert values[find_separated_values(values)].tolist() == expected


def test_outlier_note_requires_separated_value():
    data = pd.read_csv(Path(__file__).parents[2] / "resources/galton_daughters.csv")[["midparentHeight", "childHeight"]]
    settings = {"models": "knn", "k_values": 15, **SMALL_GRID}
    experiment = tune(data, "childHeight", **settings)
    assert experiment._results.outliers.flagged
    assert "feature_outliers" not in get_notices(experiment)
    data.loc[7, "midparentHeight"] *= 2.54
    notices = get_notices(tune(data, "childHeight", **settings))
    assert notices["feature_outliers"]["outliers"] == [(7, "midparentHeight")]


@pytest.mark.parametrize(("outer_folds", "role"), [(None, "selected"), (2, "saved")])
def test_conclusion_gives_validation_scores_and_best_plain_knn(outer_folds, role):
    nested = {"outer_folds": outer_folds} if outer_folds else {}
    data = make_table(300, signal=20, n_features=8)
    summary = tune(data, "y", models="knn,linear", metrics="l2", k_values=[3, 9], folds=2, **nested).summary
    linear, knn = (
        " ± ".join(format_score(summary["validation"][model][key]) for key in ("mean", "sd"))
        for model in ("linear", "knn")
    )
    expected = f"{linear} for the {role} model, and {knn} for the best k-NN (K = {summary['best_knn']['k']}, l2"
    assert expected in summary["headline"][-1]
    assert ("nested cross-validation" in summary["headline"][1]) == bool(outer_folds)


def test_grid_edge_and_never_predicted_class_cause_warnings():
    data = make_table(400, 2, signal=3)
    data.loc[:19, "y"] = 2
    notices = get_notices(tune(data, "y", k_values=[1, 51], score="error", models="knn", metrics="l2"))
    assert notices["k_at_grid_edge"] == {"k": 51, "direction": "larger"}
    assert notices["class_never_predicted"]["classes"] == ["2"]


@pytest.mark.parametrize(("k_values", "expects_warning"), [([1, 5], True), ([1, 101], False)])
def test_learned_k_at_grid_edge_warns_only_below_default_maximum(k_values, expects_warning):
    experiment = tune(make_island_table(), "rain", models="knn,learned", k_values=k_values, **SMALL_GRID)
    assert experiment.summary["selected"]["model"] == "learned"
    assert experiment.summary["selected"]["k"] == k_values[-1]
    assert ("k_at_grid_edge" in get_notices(experiment)) == expects_warning


@pytest.mark.parametrize(
    ("run_experiment", "figure"),
    [
        (lambda: tune_example("galton"), "fitted_curves"),
        (lambda: tune_example("seattle"), "forecast"),
        (lambda: tune_example("galton_families"), "decision_regions"),
        (lambda: tune(make_table(8), "y", folds=2), "error_by_k"),
        (lambda: tune(make_table(60, 2, n_features=1), "y", folds="loo", metrics="dot", k_values=3), "fitted_curves"),
        (
            lambda: tune(make_table(900, 40, n_features=60), "y", task="classification", validation_size=0.2),
            "confusion",
        ),
        (lambda: tune(pd.DataFrame({"a": list("xyz") * 20, "b": 1, "y": list("uv") * 30}), "y"), "decision_regions"),
    ],
)
@pytest.mark.slow
def test_report_renders_for_each_type_of_experiment(run_experiment, figure):
    page = run_experiment().report
    assert f'<figure id="{figure}">' in page
    assert len(page) < 5e6


def test_user_text_is_rendered_literally(special_text):
    figure = special_text.figures["confusion"]
    files = render_figure(figure, ["svg", "png", "pdf"], FigureStyle(60, None, None))
    assert b"$\\bad{$" in files["svg"]
    assert b"<script" not in files["svg"]
    assert "srcdoc=" in special_text._repr_html_()


def test_report_omits_uninformative_figure(special_text):
    assert "folds" in special_text.figures
    assert 'id="folds"' not in special_text.report


@pytest.mark.parametrize("width", [360, 1200])
def test_page_loads_without_network(page, report_url, width):
    page.set_viewport_size({"width": width, "height": 800})
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto(report_url)
    assert [url for url in request_urls if not url.startswith("data:")] == [report_url]
    assert page.title().startswith("Predicting </title><b>")
    assert page.locator("script, b").count() == 0
    assert SPECIAL_NAMES[0] in page.inner_text("main")
    assert "95% CI" in page.inner_text(".conclusion")
    is_loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert is_loaded == [True] * page.locator("figure").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_figure_and_table_download_from_page(page, report_url, special_text):
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto(report_url)
    svg = b64decode(page.locator("#error_by_k img").get_attribute("src").partition(",")[2])
    for link_text, expected in (("SVG", svg), ("CSV", to_csv_bytes(special_text.tables["error_by_k"]))):
        with page.expect_download() as download:
            page.locator("#error_by_k").get_by_text(link_text, exact=True).click()
        assert download.value.path().read_bytes() == expected


def test_page_fits_narrow_screen_and_paper(page, report_url):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(report_url)
    widths = page.evaluate("[...document.images].map(image => [image.width, image.naturalWidth])")
    assert all(0.85 * natural_width < width <= 360 for width, natural_width in widths if width)
    page.set_viewport_size({"width": 700, "height": 800})  # A4, within its margins.
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
