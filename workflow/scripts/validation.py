"""The jobs of rules/validation.smk and rules/fold_tables.smk. Each function returns the text for its log."""

from collections.abc import Sequence
from pathlib import Path

from knnpipe.errors import SettingsError, format_names
from knnpipe.model_selection.parameter_grid import DistanceConfig, FoldJob
from knnpipe.models import KNN
from knnpipe.snakemake_support.study_run import Job
from knnpipe.snakemake_support.worker_tasks import write_preprocessors
from knnpipe.utils.storage import load_intermediate, save_intermediate, write_text
lazy from knnpipe.model_selection import cross_validation
lazy from knnpipe.model_selection.aggregate import format_run_scores
lazy from knnpipe.model_selection.cross_validation import Fold, RunResult
lazy from knnpipe.model_selection.fold_tables import build_fold_predictions_table, build_fold_rows_table
lazy from knnpipe.utils.tables import write_csv


def fit_preprocessor(job: Job) -> str:
    if not job.experiment.is_applicable(job.wildcards):
        return _skip_job(job)
    candidate = DistanceConfig(job.wildcards.preprocessor, "l2").make_candidate(1)  # The metric and K do not matter.
    dataset, splits, output = (Path(path).absolute() for path in (job.input.dataset, job.input.splits, *job.output))
    arguments = dataset, splits, int(job.wildcards.fold), candidate, output
    # The models of a fold share its target encoding only within one process.
    if candidate.model == KNN or job.experiment.load_plan().metadata.is_target_encoded:
        write_preprocessors(*arguments)
    else:
        job.study_run.process_pool.call(write_preprocessors, *arguments, can_wait=False)
    return f"Fitted the {job.wildcards.preprocessor} preprocessor on the training rows."


def search_neighbors(job: Job) -> str:
    if not job.experiment.is_applicable(job.wildcards):
        return _skip_job(job)
    plan, fold = job.experiment.load_plan(), _load_fold(job)
    distance = DistanceConfig(job.wildcards.scaling, job.wildcards.metric)
    if distance.model not in plan.grid.neighbor_models:
        raise SettingsError(f"models does not include {distance.model}.")
    candidate = distance.make_candidate(plan.grid.get_max_k(distance.model))
    preprocessors = load_intermediate(job.input.preprocessor[0])
    # Chunks of the validation rows bound the memory. With --set-scatter, they are divided among several jobs.
    part, n_parts = map(int, job.wildcards.scatteritem.split("-of-"))
    n_chunks = plan.search_size.n_chunks
    chunks = range(n_chunks * (part - 1) // n_parts, n_chunks * part // n_parts)
    results = (
        cross_validation.search_fold(
            fold, candidate, preprocessors, chunk=chunk, n_chunks=n_chunks, threads=job.threads
        )
        for chunk in chunks
    )
    save_intermediate(job.output.neighbors, results)
    return f"Found {candidate.k} neighbors for {len(chunks)} of {n_chunks} chunks of the validation rows."


def score_knn(job: Job) -> str:
    if not job.experiment.is_applicable(job.wildcards):
        return _skip_job(job)
    plan, k = job.experiment.load_plan(), int(job.wildcards.k)
    distance = DistanceConfig(job.wildcards.scaling, job.wildcards.metric)
    if not 1 <= k <= plan.grid.get_max_k(distance.model):
        raise SettingsError(f"K = {k} must be from 1 to the largest of k_values.")
    chunks = [chunk for path in job.input.neighbors for chunk in load_intermediate(path)]
    weights = plan.grid.get_weights(distance)
    return _save_runs(job, cross_validation.score_neighbors(chunks, distance.make_candidate(k), weights, plan.scoring))


def score_baseline(job: Job) -> str:
    if not job.experiment.is_applicable(job.wildcards):
        return _skip_job(job)
    candidate = FoldJob.from_baseline(job.wildcards.model, int(job.wildcards.fold)).candidate
    scoring = job.experiment.load_plan().scoring
    return _save_runs(job, cross_validation.score_candidate(_load_fold(job), candidate, scoring))


def write_fold_rows(job: Job) -> str:
    fold = _load_labeled_fold(job)
    training, validation = fold.splits.get_training_rows(fold.index), fold.splits.get_validation_rows(fold.index)
    write_csv(job.output.training, build_fold_rows_table(fold.dataset, training))
    write_csv(job.output.validation, build_fold_rows_table(fold.dataset, validation))
    return f"Wrote {len(training):,} training rows and {len(validation):,} validation rows."


def write_fold_predictions(job: Job) -> str:
    cv_results, plan, fold = (
        load_intermediate(job.input.cv_results),
        job.experiment.load_plan(),
        _load_labeled_fold(job),
    )
    indices = load_intermediate(job.input.selection).best.values()
    best = [cv_results.get_fold_candidate(index, fold.index, plan) for index in indices]
    write_csv(job.output.predictions, build_fold_predictions_table(fold, best, job.threads))
    return f"Predicted the validation rows with {len(best)} models."


def _load_fold(job: Job) -> Fold:
    dataset, all_splits = load_intermediate(job.input.dataset), load_intermediate(job.input.splits)
    return Fold.from_index(dataset, all_splits, int(job.wildcards.fold))


def _load_labeled_fold(job: Job) -> Fold:
    splits, label = load_intermediate(job.input.splits)[0], job.wildcards.fold_label
    if label not in splits.fold_labels:
        raise SettingsError(f"There is no fold {label!r}. The folds are {format_names(splits.fold_labels)}.")
    return Fold(load_intermediate(job.input.dataset), splits, splits.fold_labels.index(label))


def _save_runs(job: Job, runs: Sequence[RunResult]) -> str:
    scores = format_run_scores(runs, int(job.wildcards.fold), job.experiment.load_plan())
    save_intermediate(job.output.predictions, runs)
    write_text(job.output.scores, scores)
    return f"Validation scores:\n{scores.rstrip()}"


def _skip_job(job: Job) -> str:
    """Write an empty file for each output, or a table without rows."""
    for path in job.output:
        Path(path).touch()
    if scores := job.output.get("scores"):
        write_text(scores, format_run_scores([], 0, job.experiment.load_plan()))
    return "Skipped, since this fold or default setting does not apply to the data."
