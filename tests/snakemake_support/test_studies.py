"""Nested validation, and many experiments in one run."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import read_result_files, run_command
from project import read_published_files
from samples import SMALL_GRID, make_table

from knnpipe import tune
from knnpipe.config.loading import parse_study

pytestmark = pytest.mark.slow


def test_nested_scores_of_pure_noise_are_at_chance():
    grid = {"models": ["knn", "dummy"], "outer_folds": 4, "folds": 3, "k_values": [1, 3, 5, 9]}
    summaries = [tune(make_table(64, 2, seed, signal=0, n_features=10), "y", **grid).summary for seed in range(20)]
    assert np.mean([summary["validation"]["knn"]["mean"] for summary in summaries]) < 0.45
    assert np.mean([summary["nested"]["test"]["error"] for summary in summaries]) == pytest.approx(0.5, abs=0.04)
    low, high = np.transpose([summary["nested"]["test_interval"]["error"] for summary in summaries])
    assert np.mean((low <= 0.5) & (high >= 0.5)) >= 0.9


def test_an_outer_fold_is_a_run_of_its_own_and_every_row_is_tested_once():
    data = make_table(120).assign(site=np.arange(120) % 15)
    nested = tune(data, "y", outer_folds=3, folds="loo", group="site", **SMALL_GRID)
    outer = nested.splits.outer_fold
    assert outer.groupby(data.site).nunique().max() == 1 and len(nested.model.row_numbers) == 120
    assert nested.test_predictions.query("model == 'selected'").row.tolist() == list(range(120))
    parts = np.where(outer == 1, "test", "train")
    alone = tune(data.assign(part=parts), "y", split_column="part", folds="loo", group="site", **SMALL_GRID)
    own = nested.test_predictions.query("outer_fold == 1 and model != 'selected'")
    assert own.predicted.tolist() == pytest.approx(alone.test_predictions.predicted.tolist())
    assert nested.summary["nested"]["choices"][1] == alone.summary["selected"]
    assert "of 3 outer folds" in nested.report


def test_outer_folds_in_time_train_on_the_past_only(weather):
    before = tune(weather, "temp_max", time="date", lags=2, horizon=2, outer_folds=3, **SMALL_GRID)
    weather.loc[400:, "temp_max"] += 50
    after = tune(weather, "temp_max", time="date", lags=2, horizon=2, outer_folds=3, **SMALL_GRID)
    first, second = (one.test_predictions.query("row <= 400").predicted.tolist() for one in (before, after))
    assert first == second != [] and before.report


def test_the_workflow_nests_as_tune_does(project):
    jobs = project.run(outer_folds=3)
    assert (jobs["outer_fold"], jobs["knn_run"]) == (3, 4 * 2 * 2)
    project.assert_matches_tune()
    assert not project.run()


@pytest.mark.lowest
def test_study_shares_splits_skips_invalid_experiments_and_reruns_only_new_ones(project):
    experiments = {
        "all": None,
        "bill #1": {"features": ["bill_length_mm", "bill_depth_mm"]},
        "typo": {"ignore": "iland"},
        "deep": {"k_values": 900},
        "lost": {"data": "none.csv"},
        "odd": {"folds": "many"},
    }
    project.build_command(experiments=experiments)
    log = run_command("knnpipe", "run", "--config", "config.json", cwd=project.directory, should_succeed=False)
    assert all(f"error: {name}: " in log for name in ("typo", "deep", "lost", "odd"))
    assert "Comparison: results/birds/comparison.html" in log
    compared = pd.read_csv(project.results / "comparison.csv").set_index(["experiment", "model"])
    summary = json.loads((project.results / "bill #1/summary.json").read_text())
    line = compared.loc["bill #1", "knn"]
    assert [line.value, line.low, line.high] == pytest.approx(
        [summary["test"]["knn"]["error"], *summary["test_interval"]["knn"]["error"]]
    )
    assert line.difference == pytest.approx(line.value - compared.value["all", "knn"])
    assert line.difference_low < line.difference < line.difference_high and compared.refused.count() == 4
    chosen = compared[compared.selected]
    assert set(chosen.best) == {chosen.value.idxmin()[0]} and (chosen.verdict == "best").sum() == 1
    assert chosen.from_best.max() == pytest.approx(np.ptp(chosen.value))
    assert "best test score" in log and 'href="../comparison.html"' in (project.results / "all/report.html").read_text()
    assert 'href="bill%20%231/report.html"' in (project.results / "comparison.html").read_text()
    assert len({(project.results / name / "splits.csv").read_bytes() for name in ("all", "bill #1")}) == 1

    first = read_published_files(project.results / "all")
    kept = {name: experiments[name] for name in ("all", "bill #1")}
    assert set(project.run(experiments=kept)) == {"compare", "all"}
    jobs = project.run(experiments=kept | {"more": {"target": ["sex", "island"]}})
    assert (jobs["publish"], jobs["search"]) == (2, 4) and read_published_files(project.results / "all") == first
    assert pd.read_csv(project.results / "comparison.csv").experiment.unique().tolist() == [
        *kept,
        "more-sex",
        "more-island",
    ]
    assert not project.run()

    resolved = "--configfile", project.results / "resolved_config.yaml"
    run_command(
        "snakemake", "-s", project.snakefile, "-c", 8, *resolved, "--config", "name=copy", cwd=project.directory
    )
    assert (project.directory / "results/copy/comparison.csv").read_text() == (
        project.results / "comparison.csv"
    ).read_text()

    project.run(experiments=None, name="alone")
    assert read_result_files(project.directory / "results/alone") == read_result_files(project.results / "all")


def test_target_directory_is_valid_on_windows():
    study = parse_study({"data": "d.csv", "target": ["churn?", "a:b.", "aux", "Mass, g"]})
    assert list(study.experiments) == ["d/churn_", "d/a_b_", "d/aux_", "d/Mass_ g"]
