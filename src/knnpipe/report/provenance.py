"""The content of ``provenance.json``: the settings, checksums and versions that reproduce a run."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

import yaml

from knnpipe import __version__
from knnpipe.config.experiment import Config
from knnpipe.model_selection.splits import DEFAULT_TEST_SIZE
from knnpipe.model_selection.splitters import SPLITTERS
from knnpipe.report.summary import Summary

# The packages that can affect a result. A change in the version of any invalidates the stored results.
_PACKAGES = (
    *("snakemake", "numpy", "numba", "llvmlite", "pandas", "pyarrow", "scipy", "scikit-learn", "pydantic"),
    *("beautifulsoup4", "pyreadstat", "python-calamine"),
    *("matplotlib", "pillow", "jinja2"),
)


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of knnpipe, of the packages that can affect a result, and of Python."""
    return {
        "knnpipe": __version__,
        **{package: version(package) for package in _PACKAGES},
        "python": platform.python_version(),
    }


def build_provenance(config: Config, summary: Summary, checksums: dict[str, str]) -> dict[str, Any]:
    """Return the provenance of a run. Its settings include the inferred values, and are a valid config."""
    split = summary.split
    resolved = {"data": config.data.data, "target": config.data.target} | config.flatten()
    resolved |= {
        "name": config.experiment_name,
        "task": summary.target.task,
        "score": summary.score,
        "positive": summary.target.positive_class,
        "metrics": summary.grid.metrics,
        "scalings": list(config.get_scalings(bool(summary.target.classes))),
    }
    if len(summary.grid.k_values) == 1:  # Otherwise each model has its own default.
        resolved["k_values"] = summary.grid.knn_k_values
    if not (split.has_predefined_test or split.n_outer_folds):
        resolved["test_size"] = config.split.test_size or DEFAULT_TEST_SIZE
    if split.external_splitter:  # No config file can express it.
        resolved["folds"] = split.external_splitter
    elif SPLITTERS[split.splitter_name].uses_fold_count and not split.has_predefined_folds:
        resolved["folds"] = split.n_folds
    return {"settings": resolved, "sha256": checksums, "versions": get_versions()}


def format_config(settings: dict[str, Any]) -> str:
    """Return the content of ``resolved_config.yaml``."""
    header = "# Every setting of this run. To repeat it: snakemake --cores 8 --configfile resolved_config.yaml\n"
    return header + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
