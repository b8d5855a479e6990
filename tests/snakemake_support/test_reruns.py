"""Whatever happened before, a run ends with the bytes of a fresh one."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import pandas as pd
import pytest
from conftest import ROOT, read_result_files, run_command
from project import read_published_files, wait_for_file

pytestmark = pytest.mark.slow
FIGURE_RULES = {"stamp", "figure", "report", "all"}


@pytest.mark.lowest
def test_only_the_affected_jobs_rerun(project):
    assert project.run()["search"] == 2
    assert not project.run()
    jobs = project.run(k_values=[1, 3, 5])
    assert (jobs["search"], jobs["knn_run"], jobs["dummy"]) == (0, 2, 0)
    jobs = project.run(weights=["uniform", "distance", "gaussian"])
    assert (jobs["search"], jobs["knn_run"]) == (0, 6)
    jobs = project.run(metrics=["l2", "l1"], models=["knn", "linear", "dummy"])
    assert (jobs["search"], jobs["knn_run"], jobs["baseline"], jobs["dummy"]) == (2, 6, 2, 0)
    jobs = project.run(score="balanced_accuracy", rule="one_se", compare_with="sklearn.naive_bayes:GaussianNB")
    assert (jobs["knn_run"], jobs["baseline"], jobs["dummy"], jobs["select"]) == (0, 2, 0, 1)
    project.assert_matches_tune()
    (project.directory / "birds.csv").touch()
    assert not project.run()


@pytest.mark.lowest
def test_figures_are_regenerated_without_the_work_directory(project):
    shutil.copytree(ROOT / "src", project.directory / "src")
    env = {**os.environ, "PYTHONPATH": str(project.directory / "src")}
    project.run(env=env)
    shutil.rmtree(project.results / "work")
    assert not project.run(env=env)
    assert set(project.run(env=env, figure_formats=["tiff"])) == FIGURE_RULES
    assert (project.results / "figures/roc.tiff").exists()

    shutil.rmtree(project.results / "work")
    shutil.rmtree(project.directory / ".snakemake")
    plots = project.directory / "src/knnpipe/report/plots/classification.py"
    plots.write_text(plots.read_text() + "\nConfusionMatrixPlot.title = 'Edited title'\n")
    assert set(project.run(env=env)) == FIGURE_RULES
    assert "Edited title" in (project.results / "report.html").read_text()

    assert set(project.run("results/birds/figures/error_by_k.pdf", env=env)) == {"figure_file"}
    assert (project.results / "figures/error_by_k.pdf").read_bytes().startswith(b"%PDF")
    assert not project.run(env=env)
    (project.results / "figures/roc.svg").unlink()
    assert set(project.run(env=env)) == FIGURE_RULES
    assert not (project.results / "figures/error_by_k.pdf").exists()


def test_each_knn_run_is_a_target_of_its_own(project):
    jobs = project.run("results/birds/work/runs/knn_standard_l2_fold1_k3.bin")
    assert jobs == dict.fromkeys(["checksum_data", "prepare", "folds", "recipe", "search", "knn_run"], 1) | {"stamp": 3}
    first = (project.results / "work/runs/knn_standard_l2_fold1_k3.bin").read_bytes()
    project.run("results/birds/work/runs/knn_standard_l2_fold1_k3.bin", seed=1)
    assert (project.results / "work/runs/knn_standard_l2_fold1_k3.bin").read_bytes() != first


def test_changed_data_is_noticed_under_an_older_time_or_the_same_stem(project):
    project.run()
    data = project.directory / "birds.csv"
    data.write_text(data.read_text().replace("Adelie,Torgersen,3", "Gentoo,Torgersen,3"))
    os.utime(data, (0, 0))
    project.run()
    project.assert_matches_tune()
    (project.directory / "other").mkdir()
    pd.read_csv(data)[::2].to_csv(project.directory / "other/birds.csv", index=False)
    project.run(data="other/birds.csv", name="birds")
    project.assert_matches_tune()


def test_changed_settings_are_noticed_without_snakemakes_records(project):
    project.run(metrics=["l1", "l2"])
    for changes in ({"seed": 1}, {"metrics": ["l1"], "k_values": [5], "models": ["knn"]}, {"seed": 0}):
        shutil.rmtree(project.directory / ".snakemake")
        project.run(**changes)
        project.assert_matches_tune()
    assert not (project.results / "figures/folds.svg").exists()


def test_changed_code_is_noticed(project):
    shutil.copytree(ROOT / "src", project.directory / "src")
    env = {**os.environ, "PYTHONPATH": str(project.directory / "src")}
    project.run(env=env)
    scores = project.directory / "src/knnpipe/scoring/statistics.py"
    scores.write_text(scores.read_text().replace("0 - np.log(", "np.log("))
    project.run(env=env)
    assert json.loads((project.results / "summary.json").read_text())["test"]["knn"]["log_loss"] < 0


@pytest.mark.lowest
def test_killed_run_does_not_affect_the_next(project):
    project.run()
    first = read_published_files(project.results)
    searches = "work/searches/*.bin"
    for path in project.results.glob(searches):
        path.unlink()
    with project.start(project.build_command(seed=1)) as process:
        wait_for_file(project.results, searches)
        os.killpg(process.pid, signal.SIGKILL)
    assert read_published_files(project.results) == first
    project.run(seed=0)
    assert read_published_files(project.results) == first


def test_rejected_run_leaves_the_results_unchanged(project):
    project.run()
    first = read_published_files(project.results)
    (project.directory / "other").mkdir()
    pd.read_csv(project.directory / "birds.csv")[::2].to_csv(project.directory / "other/birds.csv", index=False)
    settings = dict(project.settings)
    for changes, message in (
        ({"seed": 5, "k_values": 500}, "Keep k_values at or below"),
        ({"target": "sex"}, "give this run a name. To replace it, set name: birds"),
        ({"data": "other/birds.csv"}, "holds the model of 'species' from birds.csv"),
    ):
        project.settings = dict(settings)
        assert message in run_command(*project.build_command(**changes), cwd=project.directory, should_succeed=False)
        assert read_published_files(project.results) == first


def test_only_knnpipes_own_files_are_removed_and_disk_use_does_not_grow(project):
    def count_files():
        return len(list(project.results.rglob("*")))

    project.run()
    (project.results / "figures/roc.pdf").write_text("mine")
    first = count_files()
    project.run(seed=1, metrics=["l1"])
    project.run(seed=2, metrics=["l2"])
    assert count_files() == first
    project.run(target="body_mass_g", name="birds")
    assert [path.name for path in project.results.glob("figures/roc.*")] == ["roc.pdf"]


@pytest.mark.parametrize("fraction", [0, 0.501])
def test_truncated_files_are_rebuilt(project, fraction):
    project.run()
    first = read_published_files(project.results)
    for patterns in (
        ["summary.json", "model.npz", ".manifest.json"],
        ["cv_runs.csv", "work/**/cv_runs.csv", "work/**/*.npz"],
        ["work/searches/*.bin", "work/data/metadata.bin", "work/.knnpipe/run.stamp"],
    ):
        sizes = {path: path.stat().st_size for path in (next(project.results.glob(one)) for one in patterns)}
        for path, size in sizes.items():
            os.truncate(path, int(fraction * size))
        project.run()
        assert read_published_files(project.results) == first
        assert all(path.stat().st_size > 0.9 * size for path, size in sizes.items())


def test_data_that_change_after_their_checksum_are_not_stored(project):
    project.add_rules("""
rule edit_data:
    input: "results/birds/work/.knnpipe/data.stamp"
    output: touch("edited")
    priority: 9
    shell: "tail -n 1 birds.csv >> birds.csv"
""")
    command = project.build_command("edited", "results/birds/summary.json")
    output = run_command(*command, "--cores", 1, cwd=project.directory, should_succeed=False)
    assert "birds.csv changed while the run was starting" in output
    project.run()
    project.assert_matches_tune()


@pytest.mark.skipif(
    subprocess.run("unshare --map-root-user --mount true", shell=True, capture_output=True).returncode,
    reason="needs a mount namespace",
)
@pytest.mark.parametrize("size", ["120k", "900k"])
def test_a_full_disk_gets_a_message_and_loses_nothing(project, size):
    (project.directory / "results").mkdir()
    run = shlex.join(map(str, project.build_command()))
    script = (
        f"mount -t tmpfs -o size={size} none results; ! {run} 2>full.log && mount -o remount,size=50m results"
        f" && {run} && cp -r results kept"
    )
    run_command("unshare", "--map-root-user", "--mount", "sh", "-c", script, cwd=project.directory)
    assert "No space left" in (project.directory / "full.log").read_text()
    project.results = project.directory / "kept/birds"
    project.assert_matches_tune()


def test_concurrent_run_is_rejected_only_if_it_has_the_same_name(project):
    with project.start() as first:
        wait_for_file(project.results, "work/logs/prepare.log")
        first.send_signal(signal.SIGSTOP)
        command = "knnpipe", "run", "--config", "config.json"
        assert "Another run is writing to results/birds" in run_command(
            *command, cwd=project.directory, should_succeed=False
        )
        for flag in ("--dry-run", "--summary", "--dag"):
            project.run(flag)
        first.send_signal(signal.SIGCONT)
        run_command(*command, "--set", "name=second", cwd=project.directory)
    assert first.returncode == 0
    assert read_result_files(project.results) == read_result_files(project.directory / "results/second")
