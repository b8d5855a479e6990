# The data files are inputs of checksum_data, in stamps.smk, so that only a change of their content reruns this rule.
rule prepare:
    input:
        stamp="<experiment>/work/.knnpipe/data.stamp",
        generated=get_generated_data,  # Data that another rule makes as temp() must last until this job.
    output:
        dataset="<experiment>/work/data/dataset.bin",
    log:
        "<experiment>/work/logs/prepare.log",
    threads: get_threads("prepare")
    resources:
        **get_resources("prepare"),
    run:
        run_job(job_scripts.data.prepare_data, wildcards, input, output, log, threads, resources)


rule folds:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        stamp="<experiment>/work/.knnpipe/split.stamp",
    output:
        splits="<experiment>/work/data/splits.bin",
        metadata="<experiment>/work/data/metadata.bin",
    log:
        "<experiment>/work/logs/folds.log",
    resources:
        **get_resources("folds"),
    run:
        run_job(job_scripts.data.assign_folds, wildcards, input, output, log, threads, resources)


# Only `fold_column`, and users' rules that call fold_labels(), need this. Otherwise the settings determine every job.
checkpoint list_folds:
    input:
        metadata="<experiment>/work/data/metadata.bin",
        trigger=get_fold_labels_trigger,
    output:
        labels="<experiment>/.fold_labels.json",
    log:
        "<experiment>/work/logs/list_folds.log",
    localrule: True
    run:
        run_job(job_scripts.data.write_fold_labels, wildcards, input, output, log, threads, resources)
