import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from knnpipe.config.experiment import parse_config
from knnpipe.preparation import prepare_dataset

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
RESOURCES = ROOT / "resources"
BIN = Path(sys.executable).parent
RESULT_FILES = ["splits.csv", "cv_runs.csv", "cv_summary.csv", "summary.json", "test_predictions.csv", "model.npz"]
os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def run_command(*arguments, cwd, should_succeed=True, **options):
    """Run a command and return its combined standard output and standard error."""
    process = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        **options,
    )
    assert (process.returncode == 0) == should_succeed, process.stdout[-3000:]
    return process.stdout


def read_result_files(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES}


@pytest.fixture
def penguins():
    return pd.read_csv(RESOURCES / "penguins.csv")


@pytest.fixture
def weather():
    return pd.read_csv(RESOURCES / "seattle-weather.csv", parse_dates=["date"]).head(500)


@pytest.fixture
def project(tmp_path):
    from project import Project

    shutil.copy(RESOURCES / "penguins.csv", tmp_path / "birds.csv")
    return Project(tmp_path)


@pytest.fixture
def read_dataset(tmp_path):
    def write_and_read(content, target="y", suffix=".csv", **settings):
        path = tmp_path / f"data{suffix}"
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare_dataset(parse_config({"data": path, "target": target, **settings}).data)

    return write_and_read


@pytest.fixture
def short_metric_learning(monkeypatch):
    """Fit the learned model in fewer iterations, for tests that do not depend on its accuracy."""
    monkeypatch.setattr("knnpipe.models.learned.metric_learning._MIN_ITERATIONS", 4)
