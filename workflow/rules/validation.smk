# {scaling}, {metric} and {k} come from the settings, and are by default standard; l1, l2 and cosine; and 1 to 51.
# {fold} counts from 0. A job that does not apply to the data, such as too large a default K, writes empty outputs.


# Fit the preprocessor (imputation, encoding, scaling or the learned metric) on a fold's training rows.
rule recipe:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        stamp="<experiment>/work/.knnpipe/split.stamp",
    output:
        preprocessor="<experiment>/work/preprocessors/{preprocessor}_fold{fold}.bin",
    log:
        "<experiment>/work/logs/recipe_{preprocessor}_fold{fold}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    resources:
        **get_resources("recipe"),
    run:
        run_job(job_scripts.validation.fit_preprocessor, wildcards, input, output, log, threads, resources)


# Find the neighbors of a fold's validation rows once, at the largest K.
rule search:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        preprocessor=get_preprocessor,
        stamp="<experiment>/work/.knnpipe/search.stamp",
    output:
        neighbors="<experiment>/work/searches/{scaling}_{metric}_fold{fold}_{scatteritem}.bin",
    log:
        "<experiment>/work/logs/search_{scaling}_{metric}_fold{fold}_{scatteritem}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    threads: get_threads("search")
    resources:
        **get_resources("search"),
    run:
        run_job(job_scripts.validation.search_neighbors, wildcards, input, output, log, threads, resources)


# Predict from the K nearest neighbors, and score the predictions. The CSV has a row per weight function and score:
# model,scaling,metric,weights,k,fold,score,value. Users' rules can list these tables with get_score_tables.
rule knn_run:
    input:
        neighbors=get_search_parts,
        stamp="<experiment>/work/.knnpipe/run.stamp",
    output:
        scores="<experiment>/work/runs/knn_{scaling}_{metric}_fold{fold}_k{k}.csv",
        predictions="<experiment>/work/runs/knn_{scaling}_{metric}_fold{fold}_k{k}.bin",
    log:
        "<experiment>/work/logs/knn_{scaling}_{metric}_fold{fold}_k{k}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    localrule: not any(is_large_file(settings.data.data) for settings in study.experiments.values())
    resources:
        **get_resources("knn_run"),
    run:
        run_job(job_scripts.validation.score_knn, wildcards, input, output, log, threads, resources)


# Fit and score the linear model, or a model of `compare_with`.
rule baseline:
    input:
        dataset="<experiment>/work/data/dataset.bin",
        splits="<experiment>/work/data/splits.bin",
        stamp="<experiment>/work/.knnpipe/baseline_{model}.stamp",
    output:
        scores="<experiment>/work/baselines/{model}_fold{fold}.csv",
        predictions="<experiment>/work/baselines/{model}_fold{fold}.bin",
    log:
        "<experiment>/work/logs/baseline_{model}_fold{fold}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    resources:
        **get_resources("baseline"),
    run:
        run_job(job_scripts.validation.score_baseline, wildcards, input, output, log, threads, resources)


# A baseline that ignores the features is too quick to submit to a cluster.
use rule baseline as dummy with:
    wildcard_constraints:
        model="|".join(name for name, info in BASELINES.items() if info.is_light),
        fold=r"\d+",
    localrule: True


ruleorder: dummy > baseline
