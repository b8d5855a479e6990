"""The jobs of rules/data.smk. Each function returns the text for its log."""

from pathlib import Path

from knnpipe.errors import KnnpipeError
from knnpipe.model_selection.plan import Plan
from knnpipe.snakemake_support.experiment import get_file_signature
from knnpipe.snakemake_support.study_run import Job
from knnpipe.utils.storage import load_intermediate, read_json, save_intermediate, write_json
lazy from knnpipe.model_selection.metadata import build_metadata
lazy from knnpipe.model_selection.splits import make_splits
lazy from knnpipe.preparation import prepare_dataset


def prepare_data(job: Job) -> str:
    files = job.experiment.data_files
    signatures = list(map(get_file_signature, files.values()))
    config = job.experiment.config
    dataset = prepare_dataset(config.data, **files, threads=job.threads, snv=config.grid.snv_mode)
    has_stamped_content = job.experiment.get_data_checksums() == read_json(Path(job.input.stamp))["checksums"]
    if not has_stamped_content or signatures != list(map(get_file_signature, files.values())):
        raise KnnpipeError(f"{' or '.join(files.values())} changed while the run was starting. Run it again.")
    save_intermediate(job.output.dataset, dataset)
    return f"Read {len(dataset.target):,} rows and {dataset.schema.n_features:,} features from {files['data']}."


def assign_folds(job: Job) -> str:
    config = job.experiment.config
    dataset = load_intermediate(job.input.dataset)
    all_splits = make_splits(dataset, config.split)
    metadata = build_metadata(dataset, all_splits, config.data)
    Plan(config, metadata)  # This rejects settings that do not fit the data, before any search starts.
    save_intermediate(job.output.splits, all_splits)
    save_intermediate(job.output.metadata, metadata)
    return f"Assigned {metadata.n_folds} folds, each with at least {metadata.min_training_rows:,} training rows."


def write_fold_labels(job: Job) -> str:
    labels = load_intermediate(job.input.metadata).fold_labels
    write_json(job.output.labels, {"labels": labels, "stamp": read_json(job.experiment.get_stamp_path("split"))})
    return f"Folds: {', '.join(labels)}."
