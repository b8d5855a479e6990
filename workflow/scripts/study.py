"""The comparison of a study's experiments, for rules/study.smk."""

from pathlib import Path

from knnpipe.report.provenance import format_config
from knnpipe.report.summary_format import load_summary
from knnpipe.snakemake_support import publishing
from knnpipe.snakemake_support.study_run import Job, StudyRun
from knnpipe.utils.storage import load_intermediate, read_json, write_text
lazy from knnpipe.report.comparison import build_comparison_table, render_comparison
lazy from knnpipe.utils.tables import write_csv


def compare_experiments(job: Job) -> str:
    _publish_comparison(job.study_run, job.study_run.errors)
    return f"Compared {len(job.input.reports)} experiments."


def compare_valid_experiments(study_run: StudyRun) -> None:
    """After a failure, write the comparison if each experiment has either finished or been rejected as invalid."""
    if study_run.study.is_single:
        return
    errors = study_run.find_errors()
    if errors != study_run.errors and study_run.is_complete(errors):
        _publish_comparison(study_run, errors)


def _publish_comparison(study_run: StudyRun, errors: dict[str, str]) -> None:
    directories = [experiment.directory for name, experiment in study_run.experiments.items() if name not in errors]
    summaries = {path.name: load_summary(path / "summary.json") for path in directories}
    results = {
        path.name: (summaries[path.name], load_intermediate(path / ".report_data.bin")["replicates"])
        for path in directories
    }
    table = build_comparison_table(results, {Path(name).name: errors[name] for name in sorted(errors)})
    settings = {path.name: read_json(path / "provenance.json")["settings"] for path in directories}
    publishing.repair_manifest(study_run.directory)
    sources = {name: study_run.directory / "work/comparison" / name for name in publishing.COMPARISON_FILES}
    write_csv(sources["comparison.csv"], table)
    write_text(sources["comparison.html"], render_comparison(study_run.study.name, table, summaries))
    write_text(sources["resolved_config.yaml"], format_config(_merge_settings(study_run.study.name, settings)))
    publishing.publish_files(study_run.directory, sources, {"comparison": study_run.hash_comparison(errors)}, ())
    study_run.stamps.delete_work(study_run.directory)  # That of a single run of the same name.


def _merge_settings(name: str, settings: dict[str, dict]) -> dict[str, object]:
    """Return the settings of a study, given each experiment's. With `data`, it does not inherit config.yaml."""
    first = next(iter(settings.values()), {})
    shared = {"name": name, "data": first.get("data"), "figure_formats": first.get("figure_formats")}
    experiments = {
        experiment: {key: value for key, value in values.items() if key not in ("name", "figure_formats")}
        for experiment, values in settings.items()
    }
    return shared | {"experiments": experiments}
