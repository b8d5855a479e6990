"""The hash of everything that a stage of the workflow depends on, apart from the data: settings, code and libraries."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from knnpipe.config.data import DataConfig, SplitConfig
from knnpipe.config.experiment import CONFIG_KEYS, Config, ReportConfig
from knnpipe.config.external import get_code_version
from knnpipe.report.provenance import get_versions
from knnpipe.utils.storage import compute_checksum, hash_json

DATA_SOURCES = ("data", "test_data")
_DATA_KEYS = (*DataConfig.model_fields, "snv_mode")
_SPLIT_KEYS = (*_DATA_KEYS, *SplitConfig.model_fields)
_SCORING_KEYS = ("positive", "threshold", "min_sensitivity", "miss_cost", "greater_is_better", "score_code")
_SEARCH_KEYS = (*_SPLIT_KEYS, "max_k", "metric_code")
# Each stage repeats the keys of those before it. A baseline's stage is named `baseline_<model>`.
STAGE_KEYS = {
    "data": _DATA_KEYS,
    "split": _SPLIT_KEYS,
    "search": _SEARCH_KEYS,
    "run": (*_SEARCH_KEYS, *_SCORING_KEYS, "weights"),
    "baseline": (*_SPLIT_KEYS, *_SCORING_KEYS, "model_code"),
    "selection": (*sorted({*CONFIG_KEYS} - {*ReportConfig.model_fields}), "metric_code", "score_code", "model_code"),
    "report": (*CONFIG_KEYS, "data_path", "test_data_path", "style_checksum"),
}
# These render stored results and compute none, so only the stage `report` depends on them.
PRESENTATION_FILES = (
    *(f"**/report/{name}.py" for name in ("style", "drawing", "page", "methods", "provenance", "comparison")),
    *("**/report/plots/*", "**/report/methods_data.py", "**/report/references.py", "**/*.j2", "**/*.css"),
    *("**/scripts/report.py", "**/scripts/study.py"),
)
_PRESENTATION_LIBRARIES = ("matplotlib", "pillow", "snakemake")


@cache
def _hash_code(scripts: tuple[Path, ...]) -> tuple[str, str]:
    """Return the hash of the code and libraries that compute results, and the hash of all of them."""
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".j2", ".css"))
    # A wheel has the workflow's scripts inside the package.
    checksums = {path: compute_checksum(path) for path in files if not path.is_relative_to(package / "workflow")}
    checksums |= {path: compute_checksum(path) for path in scripts}
    computing = [checksum for path, checksum in checksums.items() if not any(map(path.full_match, PRESENTATION_FILES))]
    # Cluster nodes may differ in Python's patch release.
    versions = get_versions() | {"python": get_versions()["python"].rpartition(".")[0]}
    computing_versions = {name: version for name, version in versions.items() if name not in _PRESENTATION_LIBRARIES}
    return hash_json([computing, computing_versions]), hash_json([list(checksums.values()), versions])


def hash_stage(stage: str, config: Config, scripts: Sequence[Path]) -> str:
    """Return the hash of a stage's settings and code. ``scripts`` are the files of ``workflow/scripts/``."""
    stage, _, baseline = stage.partition("_")
    values = config.flatten()
    for source in DATA_SOURCES:  # A file's name determines how it is read, but only the report shows its directory.
        values |= {source: Path(values[source] or "").name, f"{source}_path": values[source]}
    values |= {
        # min_sensitivity extends the default K values.
        "max_k": max(config.grid.k_values or [0 if config.selection.min_sensitivity is None else -1]),
        "snv_mode": config.grid.snv_mode,
        "metric_code": _get_code_versions(config.grid.metrics or ()),
        "score_code": _get_code_versions([config.selection.score or ""]),
        "model_code": _get_code_versions([baseline] if baseline else config.grid.compare_with),
        "style_checksum": config.report.style_file and compute_checksum(config.report.style_file),
    }
    computing_code, all_code = _hash_code(tuple(scripts))
    return hash_json([[values[key] for key in STAGE_KEYS[stage]], all_code if stage == "report" else computing_code])


def _get_code_versions(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the version of the user's code for each name of the form ``module:attribute``."""
    return {name: get_code_version(name) for name in names if ":" in name}
