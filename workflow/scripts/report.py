"""The jobs of rules/report.smk. Each function returns the text for its log."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

lazy import pandas as pd

from knnpipe.errors import SettingsError
from knnpipe.report.plots import FIGURES
from knnpipe.report.provenance import build_provenance, format_config
from knnpipe.report.summary import Summary
from knnpipe.report.summary_format import load_summary
from knnpipe.snakemake_support import publishing
from knnpipe.snakemake_support.stamps import build_stamp
from knnpipe.snakemake_support.study_run import Job
from knnpipe.snakemake_support.worker_tasks import render_images
from knnpipe.utils.storage import hash_json, load_intermediate, write_bytes, write_json, write_text
lazy from knnpipe.report.page import render_report
lazy from knnpipe.utils.tables import write_csv


def draw_figure_files(job: Job) -> str:
    name, directory, report_config = job.wildcards.figure, Path(job.output[0]), job.experiment.config.report
    directory.mkdir(exist_ok=True)
    tables = load_intermediate(job.input.report_data)["tables"]
    if name not in tables:
        return "Skipped, since this figure does not apply to the data."
    table, summary = pd.DataFrame(tables[name]), load_summary(job.input.summary)
    _write_figure(job, table, summary, directory, report_config.figure_extensions)
    write_text(directory / "caption.txt", FIGURES[name](summary).caption)
    return f"Wrote {name} as {', '.join(report_config.figure_extensions)}."


def read_caption(directory: str) -> str:
    """Return a figure's caption for ``snakemake --report``, as reStructuredText in which users' names are only text."""
    path = Path(directory, "caption.txt")
    return re.sub(r"[\\*`_|:<>\[\]]", r"\\\g<0>", path.read_text("utf-8", "replace")) if path.is_file() else ""


def publish_report(job: Job) -> str:
    experiment, summary = job.experiment, load_summary(job.input.summary)
    report_data = load_intermediate(job.input.report_data)
    tables = {name: pd.DataFrame(columns) for name, columns in report_data["tables"].items()}
    figures = {path.name: path for path in map(Path, job.input.figures) if path.name in tables}
    svgs = {name: (directory / f"{name}.svg").read_bytes() for name, directory in figures.items()}
    narrow_svgs = {name: (directory / f"{name}.narrow.svg").read_bytes() for name, directory in figures.items()}
    keys = publishing.read_manifest(experiment.directory).keys
    checksums = {source: keys[f"{source}_checksum"] for source in experiment.data_files}
    provenance = build_provenance(experiment.config, summary, checksums)
    study_name = experiment.name.rpartition("/")[0]
    page = render_report(summary, provenance, svgs, narrow_svgs, tables, report_data["explanations"], study_name)

    sources = {path.name: path for path in map(Path, job.output.sources)}
    write_text(sources["report.html"], page)
    write_json(sources["provenance.json"], provenance)
    write_text(sources["resolved_config.yaml"], format_config(provenance["settings"]))
    for name, directory in figures.items():
        for extension in experiment.config.report.figure_extensions:
            sources[f"figures/{name}.{extension}"] = directory / f"{name}.{extension}"
    report_hash = hash_json(build_stamp(experiment, "report"))
    publishing.publish_files(experiment.directory, sources, {"report": report_hash}, keep=publishing.RESULT_FILES)
    return f"Published the report and {len(figures)} figures."


def publish_figure_file(job: Job) -> str:
    """Draw a figure in a format outside ``figure_formats``. It is removed with the others when they are outdated."""
    name, extension, experiment = job.wildcards.figure, job.wildcards.extension, job.experiment
    if f"figures/{name}.{extension}" in publishing.read_manifest(experiment.directory).files:
        return "The figure is already published."
    tables = load_intermediate(job.input.report_data)["tables"]
    if name not in tables:
        raise SettingsError(f"The figure {name!r} is not drawn for this run. docs/outputs.md says when it is.")
    with tempfile.TemporaryDirectory() as directory:
        _write_figure(job, pd.DataFrame(tables[name]), load_summary(job.input.summary), Path(directory), [extension])
        sources = {f"figures/{name}.{extension}": Path(directory, f"{name}.{extension}")}
        publishing.publish_files(experiment.directory, sources, {}, keep=None)
    return f"Wrote {name} as {extension}."


def _write_figure(job: Job, table: pd.DataFrame, summary: Summary, directory: Path, extensions: Sequence[str]) -> None:
    name, style = job.wildcards.figure, job.experiment.config.report.style
    formats = [extension for extension in extensions if extension != "csv"]
    images = job.study_run.process_pool.call(render_images, name, table, summary, style, formats)
    for extension, image in images.items():
        write_bytes(directory / f"{name}.{extension}", image)
    write_csv(directory / f"{name}.csv", table)
