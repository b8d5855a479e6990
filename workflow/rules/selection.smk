# The mean and s.d. of every candidate's validation scores.
rule aggregate:
    input:
        runs=get_all_runs,
        stamp="<experiment>/work/.knnpipe/selection.stamp",
    output:
        cv_results="<experiment>/work/selection/cv_results.bin",
        cv_runs="<experiment>/work/selection/cv_runs.csv",
        cv_summary="<experiment>/work/selection/cv_summary.csv",
    log:
        "<experiment>/work/logs/aggregate.log",
    localrule: True
    run:
        run_job(job_scripts.selection.aggregate_scores, wildcards, input, output, log, threads, resources)


# The best candidate of each model, and the best model.
rule select:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        runs=get_all_runs,
        cv_results="<experiment>/work/selection/cv_results.bin",
    output:
        selection="<experiment>/work/selection/selection.bin",
    log:
        "<experiment>/work/logs/select.log",
    localrule: True
    run:
        run_job(job_scripts.selection.select_best, wildcards, input, output, log, threads, resources)


# With `outer_folds`: select on an outer fold's inner folds, and test on its held-out rows.
rule outer_fold:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        runs=get_all_runs,
        stamp="<experiment>/work/.knnpipe/selection.stamp",
    output:
        holdout="<experiment>/work/selection/outer_fold{outer_fold}.bin",
    log:
        "<experiment>/work/logs/outer_fold{outer_fold}.log",
    threads: get_threads("refit")
    resources:
        **get_resources("refit"),
    run:
        run_job(job_scripts.selection.test_outer_fold, wildcards, input, output, log, threads, resources)


# Refit each model's best candidate, and score it on the test rows.
rule refit:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        searches=get_all_searches,
        cv_results="<experiment>/work/selection/cv_results.bin",
        selection="<experiment>/work/selection/selection.bin",
        outer_folds=get_outer_folds,
        stamp="<experiment>/work/.knnpipe/selection.stamp",
    output:
        model="<experiment>/work/selection/model.npz",
        summary="<experiment>/work/selection/summary.json",
        predictions="<experiment>/work/selection/test_predictions.csv",
        rows="<experiment>/work/selection/rows.csv",
        report_data="<experiment>/work/selection/test_report_data.bin",
    log:
        "<experiment>/work/logs/refit.log",
    threads: get_threads("refit")
    resources:
        **get_resources("refit"),
    run:
        run_job(job_scripts.selection.refit_models, wildcards, input, output, log, threads, resources)


# Diagnostics on the non-test rows, such as the learning curve and the bias-variance decomposition.
rule analyse:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        searches=get_all_searches,
        cv_results="<experiment>/work/selection/cv_results.bin",
        selection="<experiment>/work/selection/selection.bin",
        stamp="<experiment>/work/.knnpipe/selection.stamp",
    output:
        splits="<experiment>/work/selection/splits.csv",
        contradicted="<experiment>/work/selection/contradicted_rows.csv",
        tables="<experiment>/work/selection/diagnostic_tables.bin",
    log:
        "<experiment>/work/logs/analyse.log",
    resources:
        **get_resources("analyse"),
    run:
        run_job(job_scripts.selection.compute_diagnostics, wildcards, input, output, log, threads, resources)


# Copy each table to the same name in <experiment>, replacing the previous results all at once.
# Without `update`, Snakemake would delete them before this job starts.
rule publish:
    input:
        tables=[
            *(rules.aggregate.output.cv_runs, rules.aggregate.output.cv_summary),
            *(rules.refit.output.model, rules.refit.output.summary),
            *(rules.refit.output.predictions, rules.refit.output.rows),
            *(rules.analyse.output.splits, rules.analyse.output.contradicted),
        ],
        test_report_data=rules.refit.output.report_data,
        diagnostic_tables=rules.analyse.output.tables,
    output:
        splits=update("<experiment>/splits.csv"),
        cv_runs=update("<experiment>/cv_runs.csv"),
        cv_summary=update(report("<experiment>/cv_summary.csv", "../report/cv_summary.rst", "Tables")),
        predictions=update("<experiment>/test_predictions.csv"),
        rows=update("<experiment>/rows.csv"),
        contradicted=update("<experiment>/contradicted_rows.csv"),
        summary=update("<experiment>/summary.json"),
        model=update("<experiment>/model.npz"),
        report_data=update("<experiment>/.report_data.bin"),  # All that the figures need, so work/ can be deleted.
        merged="<experiment>/work/selection/.report_data.bin",
        config="<experiment>/work/selection/resolved_config.yaml",
    log:
        "<experiment>/work/logs/publish.log",
    localrule: True
    run:
        run_job(job_scripts.selection.publish_results, wildcards, input, output, log, threads, resources)
