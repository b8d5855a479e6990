"""The workflow as users start it: what it writes, how it fails, and how it sits among other rules and flags."""

import json
import os
import re
import shutil
import signal
import time
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES, ROOT, read_result_files, run_command
from project import LOGS, SMALL, read_published_files, wait_for_file

from knnpipe.config.experiment import CONFIG_KEYS, build_config_schema


@pytest.mark.slow
def test_default_example_writes_every_file_and_its_resolved_config_repeats_it(tmp_path):
    shutil.copytree(RESOURCES, tmp_path / "resources")
    command = "snakemake", "--snakefile", ROOT / "Snakefile", "--cores", 8
    log, results = run_command(*command, cwd=tmp_path), tmp_path / "results/penguins"
    assert log.endswith("Report: results/penguins/report.html\n") and log.count("\n") < 90
    full_log = next(tmp_path.glob(LOGS)).read_text()
    assert full_log.count("(Rule: search)") == 20 and full_log.count("(Rule: knn_run)") == 195
    headers = {
        "splits": "row,part,fold",
        "cv_runs": "model,scaling,metric,weights,k,fold,score,value",
        "cv_summary": "model,scaling,metric,weights,k,score,mean,sd,n_folds,train_mean",
        "test_predictions": "row,model,actual,predicted,p_Adelie,p_Chinstrap,p_Gentoo",
    }
    assert {name: (results / f"{name}.csv").read_text().split("\n")[0] for name in headers} == headers
    assert Counter(path.suffix for path in (results / "figures").iterdir()) == {
        ".csv": 12,
        ".svg": 12,
        ".png": 12,
    }

    first = read_result_files(results)
    run_command(
        *command[:-1], 1, "--configfile", results / "resolved_config.yaml", "--config", "name=again", cwd=tmp_path
    )
    assert read_result_files(tmp_path / "results/again") == first


@pytest.mark.slow
def test_ctrl_c_stops_a_long_search(project):
    rng = np.random.default_rng(0)
    np.savez(project.directory / "big.npz", X=rng.normal(size=(300_000, 30)), y=rng.normal(size=300_000))
    with project.start(
        ["knnpipe", "run", "big.npz", "--target", "y", "--set", "metrics=l3", "--set", "models=knn"]
    ) as process:
        wait_for_file(project.directory, "results/big/work/data/metadata.bin")
        time.sleep(2)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == 130
    assert not list(project.directory.glob("results/big/work/searches/*.bin"))


def test_special_characters_in_paths_are_accepted_and_data_are_unmodified(tmp_path):
    directory = tmp_path / 'Zoë\'s "lab" {2}'
    directory.mkdir()
    data = shutil.copy(RESOURCES / "penguins.csv", directory / 'l\'été {k} $(x) "b".csv')
    before = data.stat().st_mtime_ns, data.stat().st_ctime_ns
    sets = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]
    assert 'Report: results/l\'été _k_ $(x) "b"/report.html' in run_command(
        "knnpipe", "run", data.name, *sets, cwd=directory
    )
    assert (data.stat().st_mtime_ns, data.stat().st_ctime_ns) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data=birsd.csv", "data is 'birsd.csv', but there is no such file"),
        ("target=specie", "target 'specie' is not a column of birds.csv. Did you mean 'species'?"),
        ("fold=3", "'fold' is not a setting. Did you mean 'folds' or"),
        ("k_values=500", "Keep k_values at or below 206"),
        ("positive=Adelie", "positive is for two classes"),
        ("name=../../out", "must be one directory name"),
    ],
)
def test_invalid_setting_exits_with_a_short_message(project, change, message):
    settings = dict([("data", "birds.csv"), ("target", "species"), change.split("=")])
    command = [f"{key}={value}" for key, value in settings.items()]
    log = run_command(
        "snakemake",
        "--snakefile",
        ROOT / "Snakefile",
        "--cores",
        2,
        "--config",
        *command,
        cwd=project.directory,
        should_succeed=False,
    )
    assert message in log.splitlines()[-1] and not re.search(r'Traceback|File "', log)
    log = run_command(
        "knnpipe",
        "run",
        *(part for word in command for part in ("--set", word)),
        cwd=project.directory,
        should_succeed=False,
    )
    assert message in log and log.count("\n") == 1
    assert not list(project.directory.rglob("searches/*.bin"))


def test_oversized_matrix_is_rejected_before_it_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("X.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**7, 1000)})
    log = run_command(
        "sh", "-c", "ulimit -v 4000000; knnpipe run huge.npz --target y", cwd=tmp_path, should_succeed=False
    )
    assert "the limit is 2,000,000,000" in log


@pytest.mark.slow
def test_the_workflow_can_be_imported_as_a_module(project):
    (project.directory / "Snakefile").write_text(
        f'module knn:\n    snakefile: "{ROOT}/workflow/Snakefile"\n    config: {project.settings}\n\nuse rule'
        " * from knn as knn_*\n"
    )
    run_command("snakemake", "--cores", 2, "--force-use-threads", "--scheduler", "greedy", cwd=project.directory)
    project.assert_matches_tune()


@pytest.mark.slow
@pytest.mark.lowest
def test_a_module_keeps_the_hosts_target_takes_a_prefix_and_waits_for_data_that_a_rule_makes(project):
    (project.directory / "birds.csv").rename(project.directory / "raw.csv")
    (project.directory / "Snakefile").write_text(f"""
rule first:
    input: "knn/results/birds/summary.json", "knn/results/birds/figures/roc.svg"
    output: "copy.json"
    shell: "cp {{input[0]}} {{output}}"

rule clean:
    input: "raw.csv"
    output: "birds.csv"
    shell: "cp {{input}} {{output}}"

module knn:
    snakefile: "{ROOT}/workflow/Snakefile"
    config: {project.settings}
    prefix: "knn"

use rule * from knn as knn_*
""")
    command = "snakemake", "--cores", 2, "--force-use-threads", "--scheduler", "greedy"
    project.results = project.directory / "knn/results/birds"
    for rows in (slice(None), slice(None, None, 2)):
        pd.read_csv(RESOURCES / "penguins.csv")[rows].to_csv(project.directory / "raw.csv", index=False)
        run_command(*command, cwd=project.directory)
        project.assert_matches_tune()
        assert (project.directory / "copy.json").read_bytes() == (project.results / "summary.json").read_bytes()
    assert "Nothing to be done" in run_command(*command, cwd=project.directory)
    assert not (project.directory / "results").exists()


def test_study_can_be_a_module_whose_prefix_contains_work(project):
    settings = project.settings | {"target": ["species", "sex"]}
    (project.directory / "Snakefile").write_text(
        f'module knn:\n    snakefile: "{ROOT}/workflow/Snakefile"\n    config: {settings}\n'
        '    prefix: "scratch/work/knn"\n\nuse rule * from knn as knn_*\n'
    )
    assert "scratch/work/knn/results/birds/comparison.csv" in run_command("snakemake", "-n", cwd=project.directory)


@pytest.mark.slow
def test_queries_write_no_results(project):
    for flag in ("--summary", "--dag", "--touch"):
        project.run(flag)
    run_command("knnpipe", "run", "--config", "config.json", "--", "-n", cwd=project.directory)
    assert not read_published_files(project.results)


@pytest.mark.slow
def test_until_forcerun_and_delete_all_output_work_as_in_any_workflow(project):
    assert project.run("--until", "folds") == {"checksum_data": 1, "stamp": 1, "prepare": 1, "folds": 1}
    assert project.run("--until", "search") == {"stamp": 1, "recipe": 2, "search": 2}
    assert project.run()["search"] == 0
    assert set(project.run("--forcerun", "report")) == {"report", "all"}
    project.run("--delete-all-output")
    assert read_published_files(project.results).keys() == {".manifest.json"}
    assert not list(project.results.glob("work/*/[!.]*.bin"))


@pytest.mark.slow
def test_users_flags_and_profiles_take_precedence(project):
    def run(*flags):
        shutil.rmtree(project.directory / "results", ignore_errors=True)
        output = run_command("knnpipe", "run", "--config", "config.json", "--", *flags, cwd=project.directory)
        return output, max(project.directory.rglob("*.snakemake.log"), key=lambda path: path.name).read_text()

    project.build_command(seed=3)
    output, log = run("-d", "out", "--cores", 1)
    assert "Provided cores: 1" in log and output.endswith("out/results/birds/report.html\n")
    assert not project.results.exists()
    (project.directory / "slurm").mkdir()
    (project.directory / "slurm/config.yaml").write_text("cores: 7\n")
    output, log = run("--profile", "slurm")
    assert "Provided cores: 7" in log and "Report: results/birds/report.html" in output
    project.assert_matches_tune()
    assert "Report: results" in run_command("knnpipe", "run", "--config", "config.json", cwd=project.directory)


def test_numeric_name_keeps_its_text(project):
    command = *project.build_command("--dry-run"), "--config", "name=2024_02"
    assert "results/2024_02/report.html" in run_command(*command, cwd=project.directory)


@pytest.mark.slow
def test_snakemakes_own_report_has_the_captions(project):
    project.run()
    project.run("--report", "snakemake.html")
    assert "Shading is normalized by actual class" in (project.directory / "snakemake.html").read_text()


def test_the_schema_and_the_manual_list_every_setting():
    assert json.loads((ROOT / "workflow/schemas/config.schema.json").read_text()) == build_config_schema()
    manual = (ROOT / "config/README.md").read_text()
    assert [name for name in [*CONFIG_KEYS, "experiments"] if f"`{name}`" not in manual] == []
