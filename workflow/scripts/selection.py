"""The jobs of rules/selection.smk. Each function returns the text for its log."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from knnpipe.inference.serialization import write_model
from knnpipe.model_selection.parameter_grid import DistanceConfig, FoldJob
from knnpipe.report.provenance import build_provenance, format_config
from knnpipe.snakemake_support import publishing
from knnpipe.snakemake_support.stamps import has_current_fold_labels
from knnpipe.snakemake_support.study_run import Job
from knnpipe.utils.storage import hash_json, load_intermediate, read_json, save_intermediate, write_json, write_text
lazy from knnpipe.datasets.dataset import Dataset
lazy from knnpipe.inspection.figure_tables import build_diagnostic_tables, build_result_tables
lazy from knnpipe.inspection.outliers import SearchLoader
lazy from knnpipe.inspection.results import InspectedResults, build_rows_table, get_score_replicates
lazy from knnpipe.model_selection import aggregate
lazy from knnpipe.model_selection.cross_validation import RunResult, SearchResult
lazy from knnpipe.model_selection.holdout import evaluate_outer_fold
lazy from knnpipe.model_selection.results import refit_and_test
lazy from knnpipe.model_selection.selection import select_models
lazy from knnpipe.model_selection.splits import Splits, build_split_table
lazy from knnpipe.report.explanations import explain_example_rows
lazy from knnpipe.report.summarize import summarize_results
lazy from knnpipe.report.summary_format import encode_summary, load_summary
lazy from knnpipe.utils.tables import write_csv


def aggregate_scores(job: Job) -> str:
    plan = job.experiment.load_plan()
    cv_results = aggregate.aggregate_runs(_make_run_loader(job), plan)
    write_csv(job.output.cv_runs, aggregate.build_cv_runs_table(cv_results, plan))
    write_csv(job.output.cv_summary, aggregate.build_cv_summary_table(cv_results, plan))
    save_intermediate(job.output.cv_results, cv_results)
    return f"Aggregated {len(cv_results.candidates):,} candidates over {plan.n_folds} folds."


def select_best(job: Job) -> str:
    plan, cv_results = job.experiment.load_plan(), load_intermediate(job.input.cv_results)
    selection = select_models(cv_results, _make_run_loader(job), *_load_data(job), plan)
    save_intermediate(job.output.selection, selection)
    return "\n".join(
        f"Mean {plan.score} {cv_results.mean[index, plan.score_index]:.6g}: {cv_results.candidates[index]}"
        for index in selection.best.values()
    )


def test_outer_fold(job: Job) -> str:
    plan, outer_fold, load_runs = job.experiment.load_plan(), int(job.wildcards.outer_fold), _make_run_loader(job)
    holdout = evaluate_outer_fold(
        load_intermediate(job.input.dataset),
        load_intermediate(job.input.splits),
        plan,
        lambda fold_job: load_runs(plan.get_inner_job(outer_fold, fold_job)),
        outer_fold,
        job.threads,
    )
    save_intermediate(job.output.holdout, holdout)
    return f"Selected and tested the models of outer fold {outer_fold}."


def refit_models(job: Job) -> str:
    plan = job.experiment.load_plan()
    cv_results, selection = load_intermediate(job.input.cv_results), load_intermediate(job.input.selection)
    holdouts = list(map(load_intermediate, job.input.outer_folds))
    results = InspectedResults.from_results(
        refit_and_test(*_load_data(job), plan, cv_results, selection, holdouts, job.threads)
    )
    summary = summarize_results(results)
    write_model(Path(job.output.model), results.saved_model)
    write_json(job.output.summary, encode_summary(summary))
    write_csv(job.output.predictions, results.prediction_table)
    write_csv(job.output.rows, build_rows_table(results, _make_search_loader(job)))
    report_data = {
        "tables": build_result_tables(results),
        "explanations": explain_example_rows(results),
        "replicates": get_score_replicates(results),
    }
    save_intermediate(job.output.report_data, report_data)
    return "\n".join(
        f"Test {plan.score} of {name}: {scores[plan.score]}" for name, scores in summary.all_scores.items()
    )


def compute_diagnostics(job: Job) -> str:
    dataset, splits = _load_data(job)
    cv_results, selection = load_intermediate(job.input.cv_results), load_intermediate(job.input.selection)
    tables = build_diagnostic_tables(
        dataset, splits, job.experiment.load_plan(), cv_results, selection, _make_search_loader(job), job.threads
    )
    write_csv(job.output.splits, build_split_table(dataset, splits))
    write_csv(job.output.contradicted, pd.DataFrame(tables["contradicted"]))
    save_intermediate(job.output.tables, tables)
    return f"Computed the tables {', '.join(tables)}."


def publish_results(job: Job) -> str:
    experiment = job.experiment
    report_data = load_intermediate(job.input.test_report_data)
    report_data["tables"] |= load_intermediate(job.input.diagnostic_tables)
    extensions = experiment.config.report.figure_extensions
    figure_files = [f"figures/{name}.{extension}" for name in report_data["tables"] for extension in extensions]
    publishing.check_names_are_free(experiment.directory, figure_files)  # Fail before anything is replaced.
    save_intermediate(job.output.merged, report_data)
    # The rule `report` writes this again. It must not be absent until then, since it may be this run's --configfile.
    summary = load_summary(experiment.work_directory / "selection/summary.json")
    write_text(job.output.config, format_config(build_provenance(experiment.config, summary, {})["settings"]))
    sources = {path.name: path for path in map(Path, [*job.input.tables, job.output.merged, job.output.config])}

    stamp = read_json(experiment.get_stamp_path("selection"))
    keys = {
        "knn_experiment": experiment.name,
        "data": experiment.config.data.data,
        "target": experiment.config.data.target,
        "selection": hash_json(stamp),
        **{f"{source}_checksum": checksum for source, checksum in stamp["checksums"].items()},
    }
    publishing.publish_files(experiment.directory, sources, keys, keep=())
    if has_current_fold_labels(experiment):  # Once work/ is deleted, a file older than the results is outdated.
        experiment.fold_labels_path.touch()
    for directory in publishing.find_study_experiments(experiment.directory):  # Those of a study of the same name.
        publishing.unpublish_files(directory)
        job.study_run.stamps.delete_work(directory)
    return f"Published {len(sources)} files."


def _load_data(job: Job) -> tuple[Dataset, Splits]:
    """Return the dataset, and the split on which the model is selected."""
    return load_intermediate(job.input.dataset), load_intermediate(job.input.splits)[0]


def _make_run_loader(job: Job) -> aggregate.RunLoader:
    paths = {Path(path).stem: path for path in job.input.runs}

    def load_runs(fold_job: FoldJob) -> list[RunResult]:
        candidate, fold = fold_job
        if candidate.k:
            return load_intermediate(paths[f"knn_{candidate.scaling}_{candidate.metric}_fold{fold}_k{candidate.k}"])
        return load_intermediate(paths[f"{candidate.model}_fold{fold}"])

    return load_runs


def _make_search_loader(job: Job) -> SearchLoader:
    def load_searches(distance: DistanceConfig, fold: int) -> Iterator[SearchResult]:
        pattern = re.escape(f"{distance.scaling}_{distance.metric}_fold{fold}_") + r"\d+-of-\d+"
        for path in job.input.searches:
            if re.fullmatch(pattern, Path(path).stem):
                yield from load_intermediate(path)

    return load_searches
