import json
import os
import re
import shutil
import subprocess
import time
from collections import Counter

import pytest
import yaml
from conftest import RESOURCES, ROOT, read_result_files, run_command
from project import SHELL_TEXT, create_shell_text_project
from samples import make_island_table, make_promotion_series, make_review_table

import knnpipe

pytestmark = pytest.mark.cluster
SETTINGS = ["target=species", "folds=2", "k_values=[1,5]", "metrics=l2"]
FAST_POLLING = ["--slurm-init-seconds-before-status-checks", "4", "--seconds-between-status-checks", "1"]
# The test cluster has no accounting. This prints squeue's states as sacct does, with the user who cancelled.
MOCK_SACCT = """#!/bin/sh
squeue --states=all --noheader --format='%i|%T' | sed 's/CANCELLED/CANCELLED by 1000/'
"""


def install_mock_sacct(directory):
    """Return a PATH that finds the mock first."""
    directory.mkdir()
    (directory / "sacct").write_text(MOCK_SACCT)
    (directory / "sacct").chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


def wait_for_search_job(process):
    while process.poll() is None:
        for line in subprocess.check_output(["squeue", "-h", "-t", "running", "-o", "%i %k"], text=True).splitlines():
            if "rule_search" in line:
                return line.split()[0]
        time.sleep(0.1)
    raise AssertionError("no search was seen running")


def test_a_cluster_gives_the_same_bytes_even_after_a_job_is_cancelled(tmp_path):
    # Small searches are divided into chunks as large ones are, by lowering the threshold in a copy of the package.
    plan = shutil.copytree(ROOT / "src", tmp_path / "src") / "knnpipe/model_selection/plan.py"
    plan.write_text(re.sub(r"_MAX_CHUNK_COST = \S+", "_MAX_CHUNK_COST = 2e5", plan.read_text()))
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "src"), "PATH": install_mock_sacct(tmp_path / "bin")}
    shutil.copy(RESOURCES / "penguins.csv", tmp_path / "Zoë's birds.csv")
    command = [
        "snakemake",
        "--snakefile",
        str(ROOT / "Snakefile"),
        "--config",
        "data=Zoë's birds.csv",
        *SETTINGS,
    ]
    run_command(*command, "name=local", "--cores", 2, cwd=tmp_path)

    with (tmp_path / "log").open("w") as log:
        remote = [*command, "--profile", str(ROOT / "profiles/slurm"), *FAST_POLLING, "--set-scatter", "search=2"]
        with subprocess.Popen(
            ["timeout", "-k", "5", "600", *remote], cwd=tmp_path, env=env, stdout=log, stderr=log
        ) as process:
            subprocess.check_call(["scancel", wait_for_search_job(process)])
    assert process.returncode == 0, (tmp_path / "log").read_text()[-3000:]
    assert (tmp_path / "log").read_text().endswith("/report.html\n")
    log = max(tmp_path.glob(".snakemake/log/*.log")).read_text()
    assert "SLURM status is: 'CANCELLED'" in log
    assert read_result_files(tmp_path / "results/Zoë's birds") == read_result_files(tmp_path / "results/local")

    submitted = Counter(re.findall(r"has been submitted with SLURM jobid.*/rule_(\w+)/", log))
    assert submitted == {
        "prepare": 1,
        "folds": 1,
        "recipe": 4,
        "search": 8 + 1,
        "baseline": 2,
        "refit": 1,
        "analyse": 1,
    }
    memory = sorted(int(size) for size in re.findall(r"rule search:.*?mem_mb=(\d+)", log, re.S))
    assert memory[-1] == 2 * memory[0]


def test_the_command_runs_a_study_on_a_cluster_too(tmp_path):
    experiments = "experiments={nested: {outer_folds: 2}, typo: {ignore: iland}}"
    sets = [word for setting in [*SETTINGS, "models=knn", experiments] for word in ("--set", setting)]
    command = "knnpipe", "run", RESOURCES / "penguins.csv", *sets, "--", "--profile", "slurm", *FAST_POLLING
    output = run_command(*command, cwd=tmp_path, should_succeed=False)
    assert "Comparison: results/penguins/comparison.html" in output and "error: typo: ignore 'iland'" in output
    (log,) = (tmp_path / ".snakemake/log").iterdir()
    assert (
        log.read_text().count("has been submitted with SLURM") == 3 + 2 + 6 + 6 + 2 + 2
    )  # The rejected job is retried twice.


def test_text_coordinates_and_known_ahead_run_on_a_cluster(tmp_path):
    frame = make_promotion_series()[0].join([make_review_table(), make_island_table(400)])
    frame.to_csv(tmp_path / "shop.csv", index=False)
    experiments = {
        "words": {
            "target": "liked",
            "features": ["review", "Lat", "Lon"],
            "spatial_blocks": "200km",
            "metrics": "haversine",
        },
        "ahead": {
            "target": "sales",
            "features": "sales",
            "time": "date",
            "lags": 3,
            "known_ahead": "promo",
            "scalings": "snv",
            "metrics": "l2",
        },
    }
    quick = {"folds": 2, "k_values": 3, "models": "knn", "figure_formats": "svg"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": "shop.csv", "experiments": experiments, **quick}))
    run_command("knnpipe", "run", "--config", "run.yaml", "--", "--profile", "slurm", *FAST_POLLING, cwd=tmp_path)
    for name, settings in experiments.items():
        summary = json.loads((tmp_path / "results/shop" / name / "summary.json").read_text())
        assert summary["test"] == knnpipe.tune(tmp_path / "shop.csv", **settings, **quick).summary["test"]


def test_shell_syntax_in_names_stays_text(tmp_path):
    directory, settings = create_shell_text_project(tmp_path)
    command = "snakemake", "--snakefile", ROOT / "Snakefile", *settings
    output = run_command(*command, "--executor", "slurm", "--jobs", 4, cwd=directory, should_succeed=False)
    assert "--slurm-pass-command-as-script" in output.splitlines()[-1]
    run_command(*command, "--profile", ROOT / "profiles/slurm", *FAST_POLLING, cwd=directory)
    assert not list(tmp_path.rglob("marker"))
    (provenance,) = (directory / f"results/{SHELL_TEXT} %j _b_").glob("*/provenance.json")
    assert json.loads(provenance.read_text())["settings"]["target"] == f"{SHELL_TEXT} {{c}}"


def test_users_metric_and_score_give_the_same_bytes_on_a_cluster(project):
    (project.directory / "my_code.py").write_text(
        "def measure(A, B): return abs(A[:, None] - B[None]).max(axis=2)\n"
        "def score(y_true, y_pred): return (y_true != y_pred).mean()\n"
    )
    project.run(metrics="my_code:measure", score="my_code:score", greater_is_better=False, name="local")
    project.run("--profile", ROOT / "profiles/slurm", *FAST_POLLING, name="birds")
    assert read_result_files(project.results) == read_result_files(project.directory / "results/local")


def test_job_with_invalid_settings_is_not_retried(tmp_path):
    arguments = "run", RESOURCES / "penguins.csv", "--target", "speceis", "--", "--profile", "slurm", *FAST_POLLING
    assert "Did you mean 'species'?" in run_command("knnpipe", *arguments, cwd=tmp_path, should_succeed=False)
    (log,) = (tmp_path / ".snakemake/log").iterdir()
    assert log.read_text().count("has been submitted with SLURM") == 1
