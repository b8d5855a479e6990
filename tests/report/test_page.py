"""The numbers on the report page agree with the result tables."""

import io
import re
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import RESOURCES
from PIL import Image
from samples import make_table
from scipy.stats import binomtest
from sklearn import metrics

from knnpipe import KnnpipeError, tune
from knnpipe.report.explanations import explain_example_rows
from knnpipe.report.page import render_report
from knnpipe.report.plots import FIGURES
from knnpipe.report.provenance import build_provenance
from knnpipe.report.summary import Messages
from knnpipe.report.summary_format import encode_summary, load_summary
from knnpipe.report.wording import format_selected_model
from knnpipe.scoring.scores import SCORES
from knnpipe.utils.formatting import format_number, format_percent, format_score
from knnpipe.utils.storage import write_json

SCORE_NAMES = {score.label: name for name, score in SCORES.items()}
NUMBER_PATTERN = r"−?\d[\d,]*\.?\d*"


class Report:
    """An experiment on the penguins, and its page. No figure is drawn, since that takes most of a report's time."""

    def __init__(self, target, positive_class=None):
        self.data = pd.read_csv(RESOURCES / "penguins.csv")
        self.data["heavy"] = np.where(self.data.pop("body_mass_g") > 5000, "yes", "no")
        self.target = target
        self.positive_class = positive_class
        self.experiment = tune(self.data, target, k_values=[1, 15], metrics=["l1", "l2"], folds=2, subgroups="island")
        self.summary = self.experiment.summary
        self.score = self.summary["score"]
        self.selected_model = self.summary["selected"]["model"]
        self.predictions = dict(list(self.read_table("test_predictions").groupby("model", sort=False)))
        self.selected_predictions = self.predictions[self.selected_model]
        self.predictions = {self.selected_model: self.selected_predictions} | self.predictions  # The page's order.
        self.examples = explain_example_rows(self.experiment._results)
        self.page = self.render_page(self.experiment._summary, self.experiment.tables)

    def render_page(self, summary, tables):
        provenance = build_provenance(self.experiment._config, summary, {})
        svgs = {name: b"" for name in FIGURES if name in tables}
        return BeautifulSoup(render_report(summary, provenance, svgs, svgs, tables, self.examples), "html.parser")

    def read_table(self, name):
        """Return a result table with the dtypes that its CSV file gives."""
        return pd.read_csv(io.StringIO(getattr(self.experiment, name).to_csv(index=False)))

    def select_rows(self, selector):
        """Return the header texts and the data cells of each row of an HTML table."""
        rows = self.page.select(f"{selector} tbody tr")
        assert rows
        return [([th.contents[0].strip() if th.contents else "" for th in row("th")], row("td")) for row in rows]

    def get_score_intervals(self, score):
        """Return the displayed interval of a test score of the selected model."""
        cells = {SCORE_NAMES[label]: cells for (label,), cells in self.select_rows(".test-scores:not(#by-subgroup)")}[
            score
        ]
        return parse_numbers(cells[0])[1:]


@pytest.fixture(scope="module")
def classification():
    return Report("heavy", "yes")


@pytest.fixture(scope="module")
def regression():
    return Report("bill_length_mm")


@pytest.fixture(params=["classification", "regression"])
def report(request):
    return request.getfixturevalue(request.param)


def compute_reference_score(name, predictions, positive_class):
    actual, predicted = predictions.actual, predictions.predicted
    if positive_class is None:
        return {
            "mse": metrics.mean_squared_error,
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }[name](actual, predicted)
    actual, predicted = actual == positive_class, predicted == positive_class
    probabilities = predictions[f"p_{positive_class}"].round(12)
    return {
        "error": lambda: metrics.zero_one_loss(actual, predicted),
        "accuracy": lambda: metrics.accuracy_score(actual, predicted),
        "balanced_accuracy": lambda: (
            metrics.balanced_accuracy_score(actual, predicted) if actual.nunique() > 1 else np.nan
        ),
        "sensitivity": lambda: metrics.recall_score(actual, predicted),
        "specificity": lambda: metrics.recall_score(~actual, ~predicted),
        "precision": lambda: metrics.precision_score(actual, predicted, zero_division=0),
        "f1": lambda: metrics.f1_score(actual, predicted),
        "roc_auc": lambda: metrics.roc_auc_score(actual, probabilities),
        "average_precision": lambda: metrics.average_precision_score(actual, probabilities),
        "log_loss": lambda: metrics.log_loss(actual, probabilities),
        "brier": lambda: metrics.brier_score_loss(actual, probabilities),
    }[name]()


def find_numerals(element):
    text = element if isinstance(element, str) else element.get_text(" ")
    return [numeral.rstrip(".,").replace("−", "-").replace(",", "") for numeral in re.findall(NUMBER_PATTERN, text)]


def parse_numbers(element):
    return list(map(float, find_numerals(element)))


def assert_displays(element, expected):
    """Assert that ``element`` displays the defined values of ``expected``, correct to the last printed digit."""
    numerals = find_numerals(element)
    expected = [value for value in expected if value is not None and not np.isnan(value)]
    assert len(numerals) == len(expected), (numerals, expected)
    for numeral, value in zip(numerals, expected, strict=True):
        assert float(numeral) == pytest.approx(value, abs=0.5001 * 10.0 ** -len(numeral.partition(".")[2]))


def test_summary_json_round_trips(report, tmp_path):
    write_json(tmp_path / "summary.json", encode_summary(report.experiment._summary))
    assert load_summary(tmp_path / "summary.json") == report.experiment._summary


def test_sections_are_in_pipeline_order_and_linked(report):
    summary = replace(report.experiment._summary, messages=Messages(["Conclusion."], ["First.", "Second.", "Note."], 2))
    page = report.render_page(summary, report.experiment.tables)
    assert [heading.text for heading in page("h2")] == [
        "Summary",
        f"Validation {'score' if summary.target.classes else 'error'} by K and metric",
        "Warnings",
        "Data",
        "Model selection",
        "Test performance",
        "Feature importance",
        "Example predictions",
        "k-NN diagnostics",
        "Methods",
        "References",
    ]
    assert [link["href"] for link in page.nav("a")] == [f"#{heading['id']}" for heading in page("h2")]
    assert page.figure["id"] == "error_by_k"
    assert page.select_one(".conclusion").find_previous("a", href="#warnings").text == "2 warnings"
    assert [item.text for item in page.select(".warnings li")] == ["First.", "Second."]


def test_each_informative_figure_is_shown_once(report):
    summary, tables = report.experiment._summary, report.experiment.tables
    expected = [name for name in FIGURES if name in tables and FIGURES[name](summary).is_informative(tables[name])]
    assert sorted(figure["id"] for figure in report.page("figure")) == sorted(expected)


def test_empty_sections_are_omitted(report):
    summary = replace(report.experiment._summary, messages=Messages(["Conclusion."], [], 0))
    page = report.render_page(summary, report.experiment.tables | {"contradicted": pd.DataFrame()})
    assert not page.select("#warnings, [href='#warnings'], #contradicted")


def test_year_has_no_thousands_separator(report):
    row = report.page.select_one("#columns").find("th", string="year").parent
    assert "2007 to 2009" in row.text
    assert "," not in row.text


def test_test_scores_match_predictions(report):
    rows = report.select_rows(".test-scores:not(#by-subgroup)")
    assert len(rows) == len(report.summary["test"]["knn"])
    for (label,), cells in rows:
        name = SCORE_NAMES[label]
        for cell, (model, predictions) in zip(cells, report.predictions.items(), strict=True):
            score = compute_reference_score(name, predictions, report.positive_class)
            assert_displays(cell, [score, *report.summary["test_interval"][model][name]])


def test_conclusion_matches_predictions(report):
    score = compute_reference_score(report.score, report.selected_predictions, report.positive_class)
    interval = report.summary["test_interval"][report.selected_model][report.score]
    assert_displays(report.page.select(".conclusion p")[1], [len(report.selected_predictions), score, 95, *interval])


def test_model_comparison_matches_predictions(report):
    scores = {
        model: compute_reference_score(report.score, predictions, report.positive_class)
        for model, predictions in report.predictions.items()
    }
    selected_score = scores.pop(report.selected_model)
    _, *rows = report.select_rows(".comparison")
    for (_, (score_cell, _, difference_cell)), score in zip(rows, scores.values(), strict=True):
        assert_displays(score_cell.contents[0], [score])
        assert_displays(difference_cell.small.text.partition("(")[0], [score - selected_score])
        difference, low, high = parse_numbers(difference_cell)
        direction = "significantly better" if difference * SCORES[report.score].sign > 0 else "significantly worse"
        assert difference_cell.contents[0].strip() == ("not significant" if low <= 0 <= high else direction)


@pytest.mark.parametrize(("score", "label"), [("sensitivity", "yes"), ("specificity", "no")])
def test_interval_of_proportion_is_close_to_wilson(classification, score, label):
    predictions = classification.selected_predictions.query("actual == @label")
    expected = binomtest(int((predictions.predicted == label).sum()), len(predictions)).proportion_ci(method="wilson")
    tolerance = 0.2 * (expected.high - expected.low)
    assert classification.get_score_intervals(score) == pytest.approx(list(expected), abs=tolerance)


def test_rmse_interval_is_near_studentized_bootstrap_of_test_rows(regression):
    losses = regression.selected_predictions.eval("(actual - predicted) ** 2").to_numpy()
    samples = np.random.default_rng(1).choice(losses, (20_000, len(losses)))
    pivots = (samples.mean(axis=1) - losses.mean()) / samples.std(axis=1)
    expected = (losses.mean() - losses.std() * np.quantile(pivots, [0.975, 0.025])) ** 0.5
    assert regression.get_score_intervals("rmse") == pytest.approx(expected, abs=0.25 * np.ptp(expected))


def test_validation_tables_match_cv_runs(report):
    runs = report.read_table("cv_runs").fillna({"k": 0, "metric": "", "weights": ""})
    statistics = runs.groupby(["score", "model", "weights", "k", "metric"]).value.agg(["mean", "std"])
    for grid in report.page.select("table.grid"):
        model, weights = grid["data-model"], grid["data-weights"]
        metric_names = [th.text if model == "knn" else "l2" for th in grid.select("thead th")[1:]]
        for (k,), cells in report.select_rows(f"[data-model={model}][data-weights={weights}]"):
            for metric, cell in zip(metric_names, cells, strict=True):
                assert_displays(cell, statistics.loc[report.score, model, weights, int(k), metric])
    for (label, *_), (cell,) in report.select_rows("#by-score"):
        sign = SCORES[SCORE_NAMES[label]].sign
        means = statistics["mean"][SCORE_NAMES[label]]
        means = means.drop("dummy") if label in ("sensitivity", "specificity") else means
        assert_displays(cell, [sign * (sign * means).max()])
    means = statistics["mean"][report.score]
    best_mean = means[(SCORES[report.score].sign * means).idxmax()]
    assert_displays(report.page.select_one("#grid-search").text.split("±")[0], [len(means), best_mean])


def test_subgroup_scores_match_predictions(report):
    islands = report.data.island[report.selected_predictions.row].to_numpy()
    intervals = report.experiment.tables["subgroups"].set_index("subgroup")
    for (_, island), (count_cell, score_cell, *_) in report.select_rows("#by-subgroup"):
        predictions = report.selected_predictions[islands == island]
        score = compute_reference_score(report.score, predictions, report.positive_class)
        assert_displays(count_cell, [len(predictions)])
        assert_displays(score_cell, [score, *intervals.loc[island, ["low", "high"]]])


def test_per_class_scores_match_predictions(classification):
    predictions = classification.predictions[classification.summary["shown"]]
    names = ["sensitivity", "specificity", "precision", "f1", "roc_auc", "average_precision"]
    for (label,), cells in classification.select_rows("#by-class"):
        scores = [compute_reference_score(name, predictions, label) for name in names]
        for cell, expected in zip(cells, [sum(predictions.actual == label), *scores], strict=True):
            assert_displays(cell, [expected])


def test_label_disagreements_match_table(report):
    displayed = [int(row) for (row,), _ in report.select_rows("#contradicted")]
    assert displayed == report.experiment.tables["contradicted"].row.tolist()


def test_coverage_matches_predict(report):
    model_name = next(
        name for name in report.summary["test"] if name in (report.summary["described"], report.selected_model)
    )
    rows = report.data.loc[report.selected_predictions.row]
    for _, (level_cell, coverage_cell, size_cell) in report.select_rows("#coverage")[:4]:
        predictions = report.experiment.model.predict(rows, model_name, float(level_cell.text[:-1]) / 100)
        if report.positive_class:
            is_covered = [
                label in labels for label, labels in zip(rows[report.target], predictions["set"], strict=True)
            ]
            sizes = predictions["set"].str.count(r"\|") + 1
        else:
            is_covered = rows[report.target].between(predictions.lower, predictions.upper)
            sizes = predictions.upper - predictions.lower
        assert_displays(coverage_cell, [100 * np.mean(is_covered)])
        assert_displays(size_cell, [sizes.mean()])


def test_column_distributions_match_data(report):
    partitions = report.read_table("splits").part
    for (name, _), cells in report.select_rows("#columns"):
        column = report.data[name.removesuffix(" (target)")]
        for partition, cell in zip(["train", "test"], cells, strict=True):
            values = column[partitions == partition]
            if column.dtype.kind in "if":
                expected = values.quantile([0.5, 0.25, 0.75]).tolist()
            else:
                expected = [100 * (values == column[partitions == "train"].mode()[0]).mean()]
            assert_displays(cell, [*expected, 100 * values.isna().mean() or None])


def test_methods_name_selected_model_and_dropped_rows(report):
    methods = " ".join(paragraph.text for paragraph in report.page.select(".methods"))
    assert f"The selected model was {format_selected_model(report.experiment._summary)}." in methods
    assert ("We dropped 2 rows" in methods) == (report.read_table("splits").part == "dropped").any()


def test_page_has_no_e_notation(report):
    assert not re.search(r"\de[-+]\d", report.page.main.get_text(" "))


def test_number_formats_avoid_e_notation_and_rounding_to_limits():
    assert format_score(-8.3e-5) == "−0.0000830"
    assert format_score(0.99996) == "0.999960"
    assert format_score(1484700.2) == "1,484,700"
    assert format_score(1.0) == "1.000"
    assert format_number(1.4847e6) == "1,484,700"
    assert format_number(2.5e-12) == "2.5 × 10⁻¹²"
    assert format_percent(0.9996, 1) == ">99.9%"
    assert format_percent(0.002) == "<1%"


@pytest.mark.parametrize(
    ("settings", "message"), [({"figure_style": "ggplo"}, "Did you mean 'ggplot'"), ({"figure_width": 85}, "unit")]
)
def test_invalid_figure_setting_is_rejected(settings, message):
    with pytest.raises(KnnpipeError, match=message):
        tune(make_table(), "y", **settings)


@pytest.mark.slow
def test_figure_settings_rerun_only_figures_and_report(project):
    project.run()
    style = project.directory / "custom.mplstyle"
    for color in ("aa0011", "11aa00"):
        style.write_text(f"axes.prop_cycle: cycler(color=['{color}'])\npdf.fonttype: 42")
        jobs = project.run(figure_style=style.name, figure_width="85mm", figure_formats="pdf,tif", figure_dpi=254)
        assert set(jobs) == {"figure", "report", "stamp", "all"}
        assert f"#{color}" in (project.results / "figures/error_by_k.svg").read_text()
    image = Image.open(project.results / "figures/roc.tiff")
    assert (image.width, image.mode) == (850, "RGB")
    assert b"/Type3" not in (project.results / "figures/roc.pdf").read_bytes()
    page = BeautifulSoup((project.results / "report.html").read_text(), "html.parser")
    for name in ("error_by_k.svg", "error_by_k.csv"):
        embedded = b64decode(page.find("a", download=name)["href"].partition(",")[2])
        assert embedded == (project.results / "figures" / name).read_bytes()
