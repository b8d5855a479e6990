"""Names stay text in the commands that executors pass to a shell. test_cluster.py covers Slurm."""

import subprocess
import sys

import pytest
from conftest import ROOT, run_command
from project import create_shell_text_project

from knnpipe.errors import SettingsError
from knnpipe.snakemake_support.arguments import check_shell_safety

GENERIC = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", "sh", "--jobs", "2"]
FAST_POLLING = ["--seconds-between-status-checks", "1"]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "Zoë's birds",
        'a "b", 5%',
        "$(touch marker)",
        "`touch marker`",
        "a\\b",
        "it's $(touch marker)",
        "\"';touch marker;'\"",
    ],
)
def test_text_is_rejected_exactly_if_a_shell_would_change_it(tmp_path, monkeypatch, text, is_wrapped):
    command = f"printf %s {text!r}"
    if is_wrapped:
        command = 'sh -c "{}"'.format(command.replace('"', '\\"'))
    is_changed = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True).stdout != text
    monkeypatch.setattr(sys, "argv", ["snakemake", "--config", f"data={text}"])
    if is_changed or "\\" in text:  # The second shell happens to undo the escape of a backslash.
        with pytest.raises(SettingsError, match="cluster job"):
            check_shell_safety([], is_wrapped)
    else:
        check_shell_safety([], is_wrapped)


@pytest.mark.slow
def test_pipeline_runs_on_a_generic_cluster_with_shell_syntax_in_names(tmp_path):
    directory, settings = create_shell_text_project(tmp_path)
    arguments = "--snakefile", ROOT / "Snakefile", *GENERIC, *FAST_POLLING, "--until", "folds"
    run_command("snakemake", *arguments, *settings, cwd=directory)
    assert not list(tmp_path.rglob("marker"))
    assert len(list(directory.glob("results/*/*/work/data/splits.bin"))) == 1
