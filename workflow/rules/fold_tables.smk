# These run only when a user or a rule asks for their files. {fold_label} is one of fold_labels().


rule fold_rows:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        summary="<experiment>/summary.json",
    output:
        training="<experiment>/work/folds/{fold_label}/training.csv",
        validation="<experiment>/work/folds/{fold_label}/validation.csv",
    log:
        "<experiment>/work/logs/fold_rows_{fold_label}.log",
    resources:
        **get_resources("recipe"),
    run:
        run_job(job_scripts.validation.write_fold_rows, wildcards, input, output, log, threads, resources)


rule fold_predictions:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        cv_results="<experiment>/work/selection/cv_results.bin",
        selection="<experiment>/work/selection/selection.bin",
        summary="<experiment>/summary.json",
    output:
        predictions="<experiment>/work/folds/{fold_label}/predictions.csv",
    log:
        "<experiment>/work/logs/fold_predictions_{fold_label}.log",
    threads: get_threads("refit")
    resources:
        **get_resources("refit"),
    run:
        run_job(job_scripts.validation.write_fold_predictions, wildcards, input, output, log, threads, resources)
