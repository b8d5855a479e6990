# The stages, in order. Each rule names its files. Its run_job calls a function of workflow/scripts/ in this process,
# and writes the job's log. run_job and study_run are defined last, in run.smk, since they need the rules' paths.
conda: "../envs/knnpipe.yaml"


include: "common.smk"  # The settings, the paths and the scripts.
include: "inputs.smk"  # Input and resource functions.
include: "data.smk"  # Read the table, and assign the test rows and the folds.
include: "validation.smk"  # One run per (scaling, metric, fold, K), and the baselines.
include: "selection.smk"  # Mean and s.d. over folds, model selection, refit and test.
include: "report.smk"  # Figures and the report.
include: "fold_tables.smk"  # Each fold's rows and predictions, for users' rules.
include: "stamps.smk"  # Which stages are outdated.


if not study.is_single:

    include: "study.smk"  # The comparison of several experiments.


include: "run.smk"  # run_job, the lock and the closing summary.
