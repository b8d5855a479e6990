"""The jobs of rules/stamps.smk."""

from pathlib import Path

from knnpipe.snakemake_support.study_run import Job
from knnpipe.utils.storage import read_json


def write_data_stamp(job: Job) -> str:
    checksums = job.experiment.get_data_checksums()
    job.study_run.stamps.renew(job.experiment, "data", checksums)
    return "\n".join(f"SHA-256 of {job.experiment.data_files[source]}: {value}" for source, value in checksums.items())


def write_stage_stamp(job: Job) -> str:
    checksums = read_json(Path(job.input.data_stamp[0]))["checksums"] if job.input.data_stamp else {}
    file_count = job.study_run.stamps.renew(job.experiment, job.wildcards.stage, checksums)
    return f"Deleted {file_count} outdated files."
