"""The settings alone determine the job graph, and every job leaves readable files."""

import json
import re
import shutil
from collections import Counter

import pandas as pd
import pytest
from conftest import RESOURCES, ROOT, run_command
from samples import make_table


def count_planned_jobs(output):
    return Counter(re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):", output, re.M))


@pytest.mark.lowest
def test_first_dry_run_lists_every_job_and_writes_no_results(tmp_path):
    shutil.copytree(RESOURCES, tmp_path / "resources")
    output = run_command("snakemake", "--snakefile", ROOT / "Snakefile", "--dry-run", cwd=tmp_path)
    jobs = count_planned_jobs(output)
    assert (jobs["search"], jobs["knn_run"], jobs["refit"], jobs["report"], jobs["list_folds"]) == (20, 195, 1, 1, 0)
    assert "wildcards: scaling=standard, metric=l1, fold=4, k=51" in output
    assert not (tmp_path / "results").exists()


def test_readme_shows_the_rule_graph(tmp_path):
    shutil.copytree(RESOURCES, tmp_path / "resources")
    graph = run_command("snakemake", "--snakefile", ROOT / "Snakefile", "--rulegraph", cwd=tmp_path)
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(names[source], names[target]) for source, target in re.findall(r"(\d+) -> (\d+)", graph)}
    image = (ROOT / "docs/images/rulegraph.svg").read_text()
    labels = dict(re.findall(r"<title>(\d+)</title>.*?>(\w+)</text>", image, re.S))
    assert {(labels[source], labels[target]) for source, target in re.findall(r"(\d+)&#45;&gt;(\d+)", image)} == edges


@pytest.mark.lowest
def test_example_does_not_inherit_the_default_config(project):
    project.add_rules("")
    shutil.copytree(RESOURCES, project.directory / "resources")
    with (project.directory / "config/config.yaml").open("a") as file:
        file.write("folds: 3\n")
    for arguments, expected in ((["--configfile", "config/examples/penguins.yaml"], 20), (["--config", "seed=1"], 12)):
        output = run_command("snakemake", "--dry-run", *arguments, cwd=project.directory)
        assert count_planned_jobs(output)["search"] == expected


def test_workflow_uses_no_private_part_of_snakemake():
    files = [ROOT / "Snakefile", *ROOT.glob("workflow/*/*.smk"), *ROOT.glob("workflow/scripts/*.py")]
    text = "".join(path.read_text() for path in [*files, *ROOT.glob("src/knnpipe/snakemake_support/*.py")])
    assert not re.search(r"\b(exec|locals|setattr)\(", text)
    expected = {
        "cores",
        "basedir",
        "current_basedir",
        "source_path",
        "configfiles",
        "rules",
        "local_exec",
        "executor_settings",
    }
    assert set(re.findall(r"\bworkflow\.(\w+)", text)) == expected


@pytest.mark.slow
def test_run_has_a_table_and_a_log_with_its_scores(project):
    project.add_rules(
        '\nrule count:\n    input: get_score_tables\n    output: "count"\n    shell: "ls {input} > {output}"\n'
    )
    project.run("all", "count")
    assert len((project.directory / "count").read_text().split()) == 4
    expected = pd.read_csv(project.results / "cv_runs.csv").query("model == 'knn' and fold == 1 and k == 3")
    table = pd.read_csv(project.results / "work/runs/knn_standard_l2_fold1_k3.csv")
    pd.testing.assert_frame_equal(table, expected.reset_index(drop=True), check_dtype=False)
    assert f"error,{table.value[0]}" in (project.results / "work/logs/knn_standard_l2_fold1_k3.log").read_text()
    project.run("--summary")
    assert "update pending" not in project.output


@pytest.mark.slow
def test_skipped_jobs_run_once_the_settings_need_them(project):
    """With one feature and few rows, most default metrics and K values do not apply."""
    make_table(24, n_features=1).to_csv(project.directory / "birds.csv", index=False)
    project.run(target="y", metrics=None, k_values=None)
    project.assert_matches_tune()
    assert pd.read_csv(project.results / "work/runs/knn_standard_l1_fold0_k3.csv").empty
    assert not project.run()
    project.run(metrics=["l1"])
    project.assert_matches_tune()


@pytest.mark.slow
@pytest.mark.lowest
def test_fold_column_determines_the_folds(project, penguins):
    for n_folds in (3, 2):
        penguins.assign(fold=penguins.index % n_folds + 7).to_csv(project.directory / "birds.csv", index=False)
        assert project.run(fold_column="fold", folds=None)["search"] == n_folds
        project.assert_matches_tune()
    assert "list_folds" not in project.run(rule="one_se")  # The results are now seconds newer than the checkpoint.
    shutil.rmtree(project.results / "work")
    assert set(project.run(figure_dpi=90)) == {"stamp", "figure", "report", "all"}


@pytest.mark.slow
def test_users_metric_and_score_rerun_when_their_code_changes(project, monkeypatch):
    code = (
        "import numpy as np\n"
        "def measure(A, B): return np.abs(A[:, None] - B[None]).sum(axis=2)\n"
        "def score(y_true, y_pred): return np.mean(y_true == y_pred)\n"
    )
    (project.directory / "my_code.py").write_text(code)
    project.run(metrics=["l1", "my_code:measure", "canberra"], score="my_code:score", greater_is_better=True)
    table = pd.read_csv(project.results / "cv_summary.csv").set_index(["metric", "score"]).sort_index()["mean"]
    assert table["my_code:measure", "my_code:score"].tolist() == pytest.approx(table["l1", "accuracy"].tolist())
    assert not project.run()
    (project.directory / "my_code.py").write_text(code.replace("return np.mean", "return 100 * np.mean"))
    project.run()
    assert json.loads((project.results / "summary.json").read_text())["test"]["knn"]["my_code:score"] > 90
