# The input and resource functions. They look up an experiment through study_run, which run.smk defines.
import json

from knnpipe.snakemake_support.stamps import NOW, get_trigger_directory, has_current_fold_labels


def expand_output(pattern, wildcards, **values):
    """Expand a rule's output. `local` prevents a module's prefix from being added again."""
    return local(expand(str(pattern), **{**wildcards, **values}))


def count_folds(wildcards):
    settings = study_run.get_experiment(wildcards).config
    return len(get_fold_labels(wildcards)) if settings.data.fold_column else settings.split.max_fold_count


def get_fold_indices(wildcards):
    """Return the indices of the folds, followed by those of each outer fold's inner folds."""
    n_outer_folds = study_run.get_experiment(wildcards).config.split.outer_folds or 0
    return range(count_folds(wildcards) * (1 + n_outer_folds))


def get_fold_labels(wildcards):
    return json.loads(Path(checkpoints.list_folds.get(**wildcards).output[0]).read_bytes())["labels"]


def fold_labels(experiment=study.name):
    """For the input functions of users' rules: return the labels of the folds, as in splits.csv."""
    return get_fold_labels({} if study.is_single else {"experiment": Path(experiment).name})


def get_preprocessor(wildcards):
    preprocessor = get_preprocessor_name(wildcards.scaling, wildcards.metric)
    return expand_output(rules.recipe.output.preprocessor, wildcards, preprocessor=preprocessor)


def get_search_parts(wildcards, **values):
    return local(gather.search(str(rules.search.output.neighbors), **{**wildcards, **values}))


def get_all_searches(wildcards):
    distances, folds = study_run.get_experiment(wildcards).grid.distances, get_fold_indices(wildcards)
    return [
        path
        for scaling, metric in distances
        for path in get_search_parts(wildcards, scaling=scaling, metric=metric, fold=folds)
    ]


def expand_knn_runs(pattern, wildcards, folds):
    grid = study_run.get_experiment(wildcards).grid
    paths = []
    for distance in grid.distances:
        k_values = grid.get_k_values(distance.model)
        paths += expand_output(
            pattern, wildcards, scaling=distance.scaling, metric=distance.metric, fold=folds, k=k_values
        )
    return paths


def get_all_runs(wildcards):
    baselines, folds = study_run.get_experiment(wildcards).grid.baselines, get_fold_indices(wildcards)
    baseline_runs = expand_output(rules.baseline.output.predictions, wildcards, model=baselines, fold=folds)
    return [*expand_knn_runs(rules.knn_run.output.predictions, wildcards, folds), *baseline_runs]


def get_score_tables(wildcards):
    """For users' rules: return the score table of every knn_run, except those of nested cross-validation."""
    return expand_knn_runs(rules.knn_run.output.scores, wildcards, range(count_folds(wildcards)))


def get_outer_folds(wildcards):
    n_outer_folds = study_run.get_experiment(wildcards).config.split.outer_folds or 0
    return expand_output(rules.outer_fold.output.holdout, wildcards, outer_fold=range(n_outer_folds))


def get_threads(rule_name):
    return lambda wildcards: estimate_resources(rule_name, study_run.get_experiment(wildcards)).threads


def get_resources(rule_name):
    """Return a rule's memory and time, estimated from the size of the data. They double with each retry."""

    def get_estimate(wildcards, attempt):
        experiment = study_run.get_experiment(wildcards)
        if attempt > 1 and study.is_single and study_run.find_errors():
            study_run.has_failed = True
            raise SystemExit(1)  # A retry cannot fix invalid input. The job's error is printed at exit.
        return estimate_resources(rule_name, experiment)

    return {
        "mem_mb": lambda wildcards, attempt: get_estimate(wildcards, attempt).mem_mb * 2 ** (attempt - 1),
        "runtime": lambda wildcards, attempt: get_estimate(wildcards, attempt).runtime * 2 ** (attempt - 1),
    }


def get_final_output(wildcards):
    if study.is_single:
        paths = [study_run.directory / name for name in (*RESULT_FILES, *REPORT_FILES)]
    else:
        paths = [*rules.compare.output, *(rules.reject_experiments.output if study_run.errors else ())]
    if is_deleting_outputs():  # No default job declares the figures, since they depend on the data.
        paths += [path for item in study_run.get_valid_experiments() for path in list_published_figures(item.directory)]
    return [local(Path(path).as_posix()) for path in paths]


def get_trigger(target, change_time):
    """Return an input for `target` that has the time of the last change. If that is None, Snakemake ignores it."""
    trigger = local(get_trigger_directory(target, change_time))
    return ancient(trigger) if change_time is None else trigger


def get_stamp_trigger(wildcards):
    experiment, stage = study_run.get_experiment(wildcards), wildcards.get("stage", "data")
    if experiment.name in study_run.errors:
        exit_with_error(study_run.errors[experiment.name])
    return get_trigger(experiment.get_stamp_path(stage), study_run.stamps.get_change_time(experiment, stage))


def get_fold_labels_trigger(wildcards):
    experiment = study_run.get_experiment(wildcards)
    return get_trigger(experiment.directory / "folds", None if has_current_fold_labels(experiment) else NOW)


def get_generated_data(wildcards):
    return local(study_run.get_generated_files(study_run.get_experiment(wildcards)))


def get_data_files(wildcards):
    """Return the data files. Their times are ignored, unless another rule makes them."""
    generated, existing = get_generated_data(wildcards), study_run.get_experiment(wildcards).get_declarable_files()
    return [*generated, *(ancient(local(path)) for path in existing if path not in generated)]


def get_data_stamp(wildcards):
    """The report must not depend on work/, which may have been deleted."""
    return [] if wildcards.stage == "report" else expand_output(rules.checksum_data.output[0], wildcards)


def get_experiment_reports(wildcards):
    names = [experiment.directory.name for experiment in study_run.get_valid_experiments()]
    return expand_output(rules.report.output.page, wildcards, experiment=names)


def get_comparison_trigger(wildcards):
    return get_trigger(study_run.directory / "comparison.csv", None if study_run.is_compared(study_run.errors) else NOW)
