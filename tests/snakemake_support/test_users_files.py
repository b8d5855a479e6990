"""Only what knnpipe made is ever removed or replaced, and users' rules rerun as any do."""

import json
import re
import shutil

import pandas as pd
import pytest
import yaml
from conftest import ROOT, run_command
from project import read_published_files

pytestmark = pytest.mark.slow


def test_linked_work_directory_keeps_its_other_files(project):
    scratch = project.directory / "scratch"
    names = ["thesis.tex", "lock", "error.txt", "data/raw.csv", "runs/1.log", "empty/.keep"]
    for name in names:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text("mine")
    (scratch / "empty/nothing").mkdir()
    project.results.mkdir(parents=True)
    (project.results / "work").symlink_to(scratch)
    run_command(*project.build_command(k_values=900), cwd=project.directory, should_succeed=False)
    for seed in (0, 1):
        project.run(k_values=3, seed=seed)
    project.assert_matches_tune()
    assert all((scratch / name).read_text() == "mine" for name in names) and (scratch / "empty/nothing").is_dir()


@pytest.mark.parametrize("name", ["report.html", "provenance.json", "figures/roc.svg"])
def test_users_file_with_an_output_name_rejects_the_run(project, name):
    (project.results / "figures").mkdir(parents=True)
    (project.results / name).write_text("[1]")
    log = run_command(*project.build_command(), cwd=project.directory, should_succeed=False)
    assert f"has '{name}', which knnpipe did not make" in log.splitlines()[-1] and "Traceback" not in log
    assert read_published_files(project.results) == {name: b"[1]"}


@pytest.mark.lowest
def test_a_published_file_that_the_user_has_edited_is_kept(project):
    project.run()
    (project.results / "cv_summary.csv").write_text("with my notes")
    project.run(seed=1)
    project.assert_matches_tune()
    assert (project.results / "cv_summary.edited.csv").read_text() == "with my notes"


@pytest.mark.parametrize("manifest", [None, '{"keys": 1}'])
def test_edits_are_kept_without_a_valid_manifest(project, manifest):
    project.run()
    (project.results / "cv_summary.csv").write_text("with my notes")
    (project.results / ".manifest.json").unlink()
    if manifest:
        (project.results / ".manifest.json").write_text(manifest)
    project.run(seed=1)
    project.assert_matches_tune()
    kept = {path.name: path.read_text() for path in project.results.rglob("*.edited*")}
    assert kept == {"cv_summary.edited.csv": "with my notes"}


@pytest.mark.parametrize(
    ("settings", "name"),
    [({}, "cv_summary.csv"), ({"experiments": {"only": None}}, "comparison.csv")],
    ids=["single", "study"],
)
def test_delete_all_output_keeps_edits(project, settings, name):
    project.run(**settings)
    path = project.results / name
    path.write_text("with my notes")
    project.run("--delete-all-output", "--dry-run")
    assert path.read_text() == "with my notes"
    project.run(path.relative_to(project.directory), "--delete-all-output")
    assert not path.exists()
    project.run()
    kept = {path.name: path.read_text() for path in project.results.rglob("*.edited*")}
    assert kept == {f"{path.stem}.edited.csv": "with my notes"}


def test_an_unnamed_study_keeps_its_models_from_another_file_and_from_a_single_run(project):
    (project.directory / "2024").mkdir()
    pd.read_csv(project.directory / "birds.csv")[::2].to_csv(project.directory / "2024/birds.csv", index=False)
    project.run(target=["species", "sex"])
    first = read_published_files(project.results / "sex")
    for changes in ({"data": "2024/birds.csv"}, {"data": "birds.csv", "target": "species"}):
        assert "give this run a name" in run_command(
            *project.build_command(**changes), cwd=project.directory, should_succeed=False
        )
    assert read_published_files(project.results / "sex") == first
    project.run(name="backup")
    (project.directory / "results/backup").rename(project.results / "backup")
    project.run(name="birds")
    assert {path.name for path in project.results.iterdir() if path.is_dir()} == {"backup", "figures", "work"}
    assert (project.results / "backup/model.npz").exists() and not list(project.results.glob("comparison.*"))


def test_the_rules_of_the_manual_rerun_as_any_do(project):
    page = (ROOT / "docs/workflow.md").read_text()
    rules = "\n".join(re.findall(r"```snakemake\n(.*?)```", page, re.S)).replace("penguins", "birds")
    project.add_rules(rules)
    target = "results/birds/fold_errors.csv"

    def assert_matches_tune():
        runs = pd.read_csv(project.results / "cv_runs.csv").query("model == 'dummy' and score == 'error'")
        mine = pd.read_csv(project.directory / target).query("model == 'dummy'")
        assert mine.error.tolist() == pytest.approx(runs.value.tolist())
        rows = pd.read_csv(project.results / "splits.csv").query("fold == 1").row
        assert pd.read_csv(project.results / "work/folds/1/predictions.csv").row.unique().tolist() == rows.tolist()

    assert project.run(target)["fold_error"] == 2
    assert_matches_tune()
    assert not project.run(target)
    project.add_rules(rules.replace('"error"', "'error'"))
    assert set(project.run(target)) == {"fold_error", "fold_errors"}
    project.run(seed=1, folds=3)  # The user's outputs are not asked for, and stay.
    assert (project.directory / target).exists()
    assert project.run(target)["fold_error"] == 3
    assert_matches_tune()
    shutil.rmtree(project.directory / ".snakemake")
    assert project.run(target, seed=2)["fold_error"] == 3
    assert_matches_tune()
    project.run(folds=2)
    shutil.rmtree(project.results / "work")
    assert project.run(target)["fold_error"] == 2
    assert_matches_tune()


def test_the_fold_files_are_the_rows_and_predictions_that_validation_used(project, penguins):
    directory = "results/birds/work/folds/0"
    project.run(f"{directory}/training.csv", f"{directory}/predictions.csv")
    training, validation, predicted = (
        pd.read_csv(project.directory / directory / f"{name}.csv") for name in ("training", "validation", "predictions")
    )
    splits = pd.read_csv(project.results / "splits.csv")
    assert training.row.tolist() == splits.query("fold == 1").row.tolist()
    pd.testing.assert_frame_equal(
        validation.set_index("row")[penguins.columns].rename_axis(None),
        penguins[splits.fold == 0],
        check_dtype=False,
    )
    best = json.loads((project.results / "summary.json").read_text())["best_knn"]
    runs = pd.read_csv(project.results / "cv_runs.csv").query("fold == 0 and score == 'error'")
    (expected,) = runs.value[(runs.k == best["k"]) & (runs.weights == best["weights"])]
    assert predicted.query("model == 'knn'").eval("actual != predicted").mean() == pytest.approx(expected)


def test_users_rule_that_reads_a_run_is_rerun_and_its_output_is_kept(project):
    project.add_rules("""
rule mine:
    input: "results/birds/work/runs/knn_standard_l2_fold0_k3.bin"
    output: "results/birds/work/runs/mine.bin"
    shell: "cp {input} {output}"
""")
    target = "results/birds/work/runs/mine.bin"
    project.run(target)
    first = (project.directory / target).read_bytes()
    project.run(seed=1)
    assert (project.directory / target).read_bytes() == first
    project.run(target)
    assert (project.directory / target).read_bytes() != first and not project.run(target)
    project.run(target, seed=0)
    assert (project.directory / target).read_bytes() == first


def test_users_output_is_rerun_after_new_results_although_work_is_deleted(project):
    run = "results/birds/work/runs/knn_standard_l2_fold0_k5.csv"
    project.add_rules(
        f'\nrule mine:\n    input: "{run}"\n    output: "mine.csv"\n    shell: "cp {{input}} {{output}}"\n'
    )
    project.run("mine.csv")
    project.run(seed=1)
    expected = (project.directory / run).read_bytes()
    assert (project.directory / "mine.csv").read_bytes() != expected
    shutil.rmtree(project.results / "work")
    shutil.rmtree(project.directory / ".snakemake")
    project.run("mine.csv")
    assert (project.directory / "mine.csv").read_bytes() == expected


def test_temporary_data_that_a_rule_makes_are_read_once(project):
    (project.directory / "birds.csv").rename(project.directory / "raw.csv")
    project.add_rules(
        '\nrule clean:\n    input: "raw.csv"\n    output: temp("birds.csv")\n    shell: "cp {input} {output}"\n'
    )
    project.run()
    assert project.output.endswith("report.html\n")
    assert not project.run()
    (project.directory / "raw.csv").touch()
    assert project.run()["prepare"] == 1


def test_resolved_config_survives_a_run_that_stops_before_the_report(project):
    project.run("--until", "publish")
    assert yaml.safe_load((project.results / "resolved_config.yaml").read_bytes())["task"] == "classification"


def test_error_in_a_users_rule_suppresses_the_summary(project):
    project.add_rules('\nrule mine:\n    input: "results/birds/summary.json"\n    shell: "false"\n')
    log = run_command(*project.build_command("mine"), cwd=project.directory, should_succeed=False)
    assert "Error in rule mine" in log and "Report:" not in log
