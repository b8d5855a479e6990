import json
import os
import sys
import tomllib

import pytest
import yaml
from conftest import ROOT, run_command
from packaging.requirements import Requirement


def test_conda_environment_has_the_requirements_of_the_package():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    not_needed = {"snakemake", "pyyaml", "rich", "typer"}  # Snakemake's own, and those of the command line.
    expected = [line for line in required if Requirement(line).name not in not_needed]
    environment = yaml.safe_load((ROOT / "workflow/envs/knnpipe.yaml").read_text())
    assert environment["dependencies"] == ["pip", {"pip": expected}]


@pytest.mark.conda
def test_pipeline_runs_under_sdm_conda_with_only_snakemake_installed(project, tmp_path):
    run_command("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    constraints = "--constraints", ROOT / "requirements.lock"
    run_command("uv", "pip", "install", "--python", "venv", *constraints, "snakemake", cwd=tmp_path)
    _, *arguments = project.build_command("--sdm", "conda")
    env = os.environ | {"CONDA_ENVS_PATH": str(tmp_path / "envs"), "CONDA_REGISTER_ENVS": "false"}
    for flags in (["--dry-run"], []):
        run_command(tmp_path / "venv/bin/snakemake", *arguments, *flags, cwd=tmp_path, env=env)
    assert len(list(tmp_path.glob("envs/*/lib/python*/site-packages/numba"))) >= 1
    assert json.loads((project.results / "summary.json").read_text())["test"]["knn"]["error"] < 0.1
