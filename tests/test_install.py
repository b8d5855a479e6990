"""Install the package as users do, outside the checkout, and run what the docs show."""

import re
import shutil
import sys

import pandas as pd
import pytest
from conftest import RESOURCES, ROOT, run_command

pytestmark = pytest.mark.install


@pytest.mark.parametrize(("source", "python"), [("wheel", "3.15"), ("git", sys.executable)])
def test_installed_package_runs_and_predicts(tmp_path, source, python):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command("uv", "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
        (package,) = tmp_path.glob("*.whl")
    run_command("uv", "venv", "--python", python, "env", cwd=tmp_path)
    constraints = ROOT / "requirements.lock"
    run_command("uv", "pip", "install", "--python", "env", "--constraints", constraints, package, cwd=tmp_path)
    shutil.copy(RESOURCES / "penguins.csv", tmp_path)
    executable = tmp_path / "env/bin/knnpipe"
    options = {"cwd": tmp_path, "env": {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}}

    output = run_command(executable, "run", "penguins.csv", "--target", "species", **options)
    assert "Report: results/penguins/report.html" in output
    run_command(executable, "predict", "results/penguins", "penguins.csv", "-o", "out.csv", **options)
    is_correct = pd.read_csv(tmp_path / "out.csv").predicted == pd.read_csv(tmp_path / "penguins.csv").species
    assert is_correct.mean() > 0.95


def test_documented_commands_and_code_run(tmp_path):
    """Run the ``sh`` and ``python`` code blocks in order. Blocks with other prerequisites are marked ``text``."""
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "results"))
    pages = [ROOT / "README.md", ROOT / "config/README.md", *sorted((ROOT / "docs").glob("*.md"))]
    blocks = [block for page in pages for block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)]
    assert len(blocks) > 4
    for language, code in blocks:
        interpreter = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
        run_command(*interpreter, code, cwd=tmp_path / "clone")
