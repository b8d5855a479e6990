from knnpipe.snakemake_support.stamps import Stamps
from knnpipe.snakemake_support.study_run import StudyRun

# The rules' own paths are used, since a workflow that imports this one may give them a prefix.
study_run = StudyRun(
    study,
    directory=Path((rules.publish if study.is_single else rules.compare).output[0]).parent,
    stamps=Stamps(
        {
            stage: [str(pattern) for stage_rule in stage_rules for pattern in (*stage_rule.output, *stage_rule.log)]
            for stage, stage_rules in STAGE_RULES.items()
        },
        WILDCARD_PATTERNS,
        work_pattern=str(rules.prepare.output.dataset).removesuffix("data/dataset.bin"),
    ),
    scripts=[Path(imported.__file__) for imported in vars(job_scripts).values()],
    is_generated=lambda path: any(other_rule.is_producer(path) for other_rule in workflow.rules),
)
run_job = study_run.run_job

if is_deleting_outputs():  # Rename the outputs that the user has edited, before Snakemake looks for them.
    study_run.preserve_edited_files()


onstart:
    if not workflow.local_exec:
        is_wrapped = not getattr(workflow.executor_settings, "pass_command_as_script", True)
        with exit_on_error():
            check_shell_safety(study_run.list_submitted_paths(), is_wrapped)
    study_run.start(is_local=workflow.local_exec, cores=workflow.cores if workflow.local_exec else 1)


onsuccess:
    cancel_rate_limit_timers()


onerror:
    cancel_rate_limit_timers()
    study_run.has_failed = True
    with exit_on_error():
        job_scripts.study.compare_valid_experiments(study_run)
