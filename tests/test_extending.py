"""Add a model and a column type to a copy of the package, exactly as docs/architecture.md says."""

import json
import os
import re
import shutil

import pandas as pd
import pytest
from conftest import ROOT, run_command

pytestmark = pytest.mark.slow


def apply_documented_changes(directory):
    """Create the files and apply the diffs that docs/architecture.md shows."""
    page = (ROOT / "docs/architecture.md").read_text()
    for name, code in re.findall(r"```py\n# (src/\S+)\n(.*?)```", page, re.S):
        (directory / name).write_text(code)
    for name, context_line, added_line in re.findall(r"```diff\n# (src/\S+)\n (.*)\n\+(.*)\n```", page):
        source = (directory / name).read_text()
        assert context_line in source
        (directory / name).write_text(source.replace(context_line, f"{context_line}\n{added_line}"))


def test_documented_model_and_column_type_run_in_workflow(project, penguins, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    apply_documented_changes(tmp_path)
    red_channel = (penguins.body_mass_g.fillna(4000) // 30).astype(int)
    penguins.assign(coat=red_channel.map("#{:02x}80ff".format)).to_csv(tmp_path / "birds.csv", index=False)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "src")}

    for target in ("sex", "body_mass_g"):
        project.run(env=env, target=target, name="birds", models=["knn", "learned", "median", "dummy"], folds="loo")
    summary = json.loads((project.results / "summary.json").read_text())
    assert summary["test"]["learned"]["rmse"] < 50
    assert summary["test"]["median"]["rmse"] > 700
    assert re.search(r"median .* worse", project.output)
    assert "1 color" in project.output

    arguments = "predict", project.results, "birds.csv", "-o", "out.csv", "--model", "median"
    run_command("knnpipe", *arguments, cwd=tmp_path, env=env)
    is_training = pd.read_csv(project.results / "splits.csv").part == "train"
    assert set(pd.read_csv(tmp_path / "out.csv").predicted) == {penguins.body_mass_g[is_training].median()}
