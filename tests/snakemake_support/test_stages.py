"""A stage's hash changes with exactly what the stage depends on."""

import platform
import re
import tomllib

import pytest
from conftest import RESOURCES, ROOT

from knnpipe.config.experiment import CONFIG_KEYS, parse_config
from knnpipe.report.provenance import get_versions
from knnpipe.snakemake_support import stages

SETTINGS = {"data": RESOURCES / "penguins.csv", "target": "sex", "k_values": [3, 5]}
STAGES = ["data", "split", "search", "run", "baseline_linear", "selection", "report"]
SCORING_STAGES = ["run", "baseline_linear", "selection", "report"]


def hash_stages(**changes):
    stages._hash_code.cache_clear()
    config = parse_config(SETTINGS | changes)
    return {stage: stages.hash_stage(stage, config, []) for stage in STAGES}


def find_changed_stages(before, after):
    return [stage for stage in STAGES if before[stage] != after[stage]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ignore": "year"}, STAGES),
        ({"seed": 1}, STAGES[1:]),
        ({"k_values": [3, 7]}, ["search", "run", "selection", "report"]),
        ({"k_values": [1, 5]}, ["selection", "report"]),
        ({"weights": "uniform"}, ["run", "selection", "report"]),
        ({"miss_cost": 2}, SCORING_STAGES),
        ({"score": "f1"}, ["selection", "report"]),
        ({"score": "sklearn.metrics:cohen_kappa_score", "greater_is_better": True}, SCORING_STAGES),
        ({"metrics": "braycurtis"}, ["selection", "report"]),
        ({"compare_with": "forest"}, ["selection", "report"]),
        ({"figure_dpi": 300}, ["report"]),
    ],
)
def test_setting_changes_only_the_stages_that_use_it(changes, expected):
    assert find_changed_stages(hash_stages(), hash_stages(**changes)) == expected


def test_every_setting_is_hashed_before_the_report_unless_it_is_about_figures():
    unhashed = set(CONFIG_KEYS) - set(stages.STAGE_KEYS["selection"])
    assert {key for key in unhashed if not key.startswith("figure_")} == {"name"}


@pytest.mark.parametrize(("library", "expected"), [("numpy", STAGES), ("matplotlib", ["report"])])
def test_library_version_changes_the_stages_that_use_it(monkeypatch, library, expected):
    before = hash_stages()
    monkeypatch.setitem(get_versions(), library, "0")
    assert find_changed_stages(before, hash_stages()) == expected


def test_python_patch_release_changes_no_stage(monkeypatch):
    before = hash_stages()
    monkeypatch.setitem(get_versions(), "python", f"{platform.python_version().rpartition('.')[0]}.99")
    assert hash_stages() == before


def test_every_library_that_affects_a_result_is_hashed():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    without_effect = {"filelock", "platformdirs", "psutil", "pyyaml", "rich", "threadpoolctl", "typer"}
    assert {re.match(r"[\w-]+", line)[0] for line in required} - without_effect <= get_versions().keys()
