"""``knnpipe check`` writes a config that reproduces the inferred settings."""

import pytest
import yaml
from conftest import RESOURCES, read_result_files, run_command

pytestmark = pytest.mark.slow


def test_written_config_reproduces_direct_run(tmp_path):
    data = RESOURCES / "seattle-weather.csv"
    options = ["--set", "models=knn", "--set", "metrics=l2", "--set", "figure_formats=svg"]
    assert "--target" in run_command("knnpipe", "check", data, cwd=tmp_path)
    output = run_command("knnpipe", "check", data, "--target", "temp_max", *options, "-o", "run.yaml", cwd=tmp_path)
    assert "'date'" in output
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]
    assert yaml.safe_load((tmp_path / "run.yaml").read_text())["time"] == "date"
    run_command("knnpipe", "run", "--config", "run.yaml", "--set", "name=checked", cwd=tmp_path)
    run_command("knnpipe", "run", data, "--target", "temp_max", *options, "--set", "name=direct", cwd=tmp_path)
    checked, direct = (read_result_files(tmp_path / "results" / name) for name in ("checked", "direct"))
    for name in ["splits.csv", "cv_runs.csv", "test_predictions.csv"]:
        assert checked[name] == direct[name]
