"""What explanations disclose, and which files the predict and explain commands may overwrite."""

import pandas as pd
import pytest
from conftest import RESOURCES
from typer.testing import CliRunner

from knnpipe import KnnpipeError, tune
from knnpipe.cli import app
from knnpipe.report.explanations import explain_example_rows
from knnpipe.report.page import render_report
from knnpipe.report.provenance import build_provenance

SMALL_GRID = {"models": "knn", "metrics": "l2", "weights": "uniform", "k_values": 5, "folds": 2}


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def render_report_text(experiment):
    """Return the report without drawing its figures, which takes most of the time."""
    summary, svgs = experiment._summary, {"error_by_k": b""}
    provenance = build_provenance(experiment._config, summary, {})
    return render_report(summary, provenance, svgs, svgs, experiment.tables, explain_example_rows(experiment._results))


@pytest.fixture(scope="module")
def data():
    """Return a table with an identifier column whose values are both a spreadsheet formula and HTML."""
    penguins = pd.read_csv(RESOURCES / "penguins.csv").dropna(ignore_index=True)[["bill_length_mm", "body_mass_g"]]
    return penguins.assign(owner=[f"=<script>Keeper {index}</script>" for index in range(len(penguins))])


@pytest.fixture(scope="module")
def experiment(data):
    return tune(data, "body_mass_g", show="owner", **SMALL_GRID)


@pytest.fixture
def input_files(data, experiment, tmp_path):
    experiment.model.save(tmp_path / "model.npz")
    data.head(2).to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "model.npz", tmp_path / "new.csv"


def test_learned_explanation_has_source_values_and_sums_to_prediction(penguins):
    settings = {"metrics": "l2", "k_values": 15, "validation_size": 0.3, "final_fit": "training"}
    model = tune(penguins, "body_mass_g", models="knn,learned", **settings).model
    rows = penguins.head(3)
    table = model.explain(rows, model="learned")
    for column in ["species", "island", "bill_length_mm"]:
        assert table[column].tolist() == pytest.approx(penguins[column][table.neighbor].tolist())
    assert table.actual.tolist() == penguins.body_mass_g[table.neighbor].tolist()
    by_row = table.assign(contribution=table.weight * table.residual).groupby("row")
    expected = model.predict(rows, model="learned").predicted
    assert (by_row.guess.first() + by_row.contribution.sum()).tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_identifier_is_omitted_without_show(data):
    experiment = tune(data, "body_mass_g", **SMALL_GRID)
    assert "Keeper" not in render_report_text(experiment)
    assert "owner" not in experiment.model.explain(data.head(1))


def test_report_escapes_display_column(experiment):
    report = render_report_text(experiment)
    assert "&lt;script&gt;Keeper" in report
    assert "<script>Keeper" not in report


def test_explain_page_escapes_display_column(input_files, tmp_path):
    run_cli("explain", *input_files, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;Keeper" in page
    assert "<script>Keeper" not in page
    assert "contains rows of the training data" in page


def test_explain_csv_escapes_formulas(data, input_files, tmp_path):
    run_cli("explain", *input_files, "-o", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.owner.tolist() == ("'" + data.owner[table.neighbor]).tolist()


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_command_overwrites_only_its_own_output(input_files, tmp_path, command):
    user_file = tmp_path / "user.csv"
    user_file.write_text("a,b\n1,2\n")
    with pytest.raises(KnnpipeError, match="did not write"):
        run_cli(command, *input_files, "-o", user_file)
    assert user_file.read_text() == "a,b\n1,2\n"
    for _ in range(2):
        run_cli(command, *input_files, "-o", tmp_path / "output.csv")
