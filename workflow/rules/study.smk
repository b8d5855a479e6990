# If a job rejects an experiment's data, this rule cannot run, and `onerror` in run.smk compares the others.
rule compare:
    input:
        reports=get_experiment_reports,
        trigger=get_comparison_trigger,
    output:
        table=update(f"results/{study.name}/comparison.csv"),
        page=update(f"results/{study.name}/comparison.html"),
    log:
        f"results/{study.name}/work/logs/compare.log",
    localrule: True
    run:
        run_job(job_scripts.study.compare_experiments, wildcards, input, output, log, threads, resources)


# A study that has invalid experiments fails once the others are done. This output is never written.
rule reject_experiments:
    input:
        rules.compare.output.table,
    output:
        f"results/{study.name}/work/.knnpipe/all_experiments_valid",
    log:
        f"results/{study.name}/work/logs/reject_experiments.log",
    retries: 0
    localrule: True
    run:
        Path(log[0]).write_text("".join(f"{name}: {error}\n" for name, error in study_run.errors.items()), "utf-8")
        raise JobFailed(f"Invalid experiments: see {log[0]}")
