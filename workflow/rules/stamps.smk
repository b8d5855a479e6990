# A stage's stamp holds the data's checksums and a hash of the settings and code that the stage uses. If those have
# changed, get_stamp_trigger gives the stamp's rule an input that is newer than every output. The rule then deletes the
# stage's files and rewrites the stamp, so the stage reruns even if .snakemake/ is lost or the data file is old.

# The rules whose files in work/ are deleted when a stage is outdated.
STAGE_RULES = {
    "data": [rules.prepare],  # The settings for reading the file and its columns.
    "split": [rules.folds, rules.list_folds, rules.recipe, rules.fold_rows],  # Also test_size, folds and seed.
    "search": [rules.search],  # Also the largest K.
    "run": [rules.knn_run],  # Also weights, and the settings of the scores.
    "baseline": [rules.baseline],  # One stamp per model.
    # Every setting but those of the figures.
    "selection": [
        *(rules.aggregate, rules.select, rules.outer_fold, rules.refit),
        *(rules.analyse, rules.publish, rules.fold_predictions),
    ],
    "report": [rules.figure, rules.report, rules.figure_file],  # Every setting, and the plotting code.
}


rule checksum_data:
    input:
        data=get_data_files,
        trigger=get_stamp_trigger,
    output:
        "<experiment>/work/.knnpipe/data.stamp",
    log:
        "<experiment>/work/logs/stamp_data.log",
    localrule: True
    run:
        run_job(job_scripts.stamps.write_data_stamp, wildcards, input, output, log, threads, resources)


rule stamp:
    input:
        data_stamp=get_data_stamp,
        trigger=get_stamp_trigger,
    output:
        "<experiment>/work/.knnpipe/{stage}.stamp",
    log:
        "<experiment>/work/logs/stamp_{stage}.log",
    wildcard_constraints:
        stage="split|search|run|baseline_[^/]+|selection|report",
    localrule: True
    run:
        run_job(job_scripts.stamps.write_stage_stamp, wildcards, input, output, log, threads, resources)
