"""A working directory in which a user runs the workflow."""

import json
import re
import shutil
import subprocess
import time
from collections import Counter

import pandas as pd
from conftest import RESOURCES, ROOT, run_command

from knnpipe import tune
from knnpipe.utils.tables import to_csv_bytes

LOGS = ".snakemake/log/*.log"
SMALL = {
    "target": "species",
    "folds": 2,
    "k_values": [3, 5],
    "metrics": ["l2"],
    "models": ["knn", "dummy"],
    "figure_formats": "svg",
}
# If a shell evaluates this, it creates a file named marker.
SHELL_TEXT = """Zoë $(touch marker) `touch marker` $US, "g"; 5% & more"""


def create_shell_text_project(parent):
    """Return a working directory and a study's arguments, whose file and target are named in shell syntax."""
    directory = parent / "lab {a}, 5%"
    directory.mkdir()
    data = f"{SHELL_TEXT} %j {{b}}.csv"
    target = f"{SHELL_TEXT} {{c}}"
    pd.read_csv(RESOURCES / "penguins.csv").rename(columns={"species": target}).to_csv(directory / data, index=False)
    settings = SMALL | {"target": [target], "models": "knn"}
    (directory / "config.json").write_text(json.dumps(settings))
    return directory, ["--configfile", "config.json", "--config", f"data={data}"]


class Project:
    def __init__(self, directory):
        self.directory, self.results = directory, directory / "results/birds"
        self.snakefile = ROOT / "Snakefile"
        self.settings = {"data": "birds.csv", **SMALL}

    def build_command(self, *arguments, **changes):
        self.settings |= changes
        (self.directory / "config.json").write_text(json.dumps(self.settings))
        return [
            "snakemake",
            *arguments,
            "--snakefile",
            self.snakefile,
            "--cores",
            "8",
            "--configfile",
            "config.json",
        ]

    def run(self, *arguments, env=None, **changes):
        """Run the workflow, and count the jobs of each rule."""
        known = set(self.directory.glob(LOGS))
        self.output = run_command(*self.build_command(*arguments, **changes), cwd=self.directory, env=env)
        log = "".join(path.read_text() for path in set(self.directory.glob(LOGS)) - known)
        return Counter(re.findall(r"Finished jobid: \d+ \(Rule: (\w+)\)", log))

    def add_rules(self, text):
        """Use a copy of the workflow, whose Snakefile ends with some rules."""
        for name in ("workflow", "profiles", "config"):
            shutil.copytree(ROOT / name, self.directory / name, dirs_exist_ok=True)
        self.snakefile = self.directory / "Snakefile"
        self.snakefile.write_text((ROOT / "Snakefile").read_text() + text)

    def start(self, command=None):
        return subprocess.Popen(
            command or self.build_command(),
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def assert_matches_tune(self):
        settings = dict(self.settings)
        expected = tune(self.directory / settings.pop("data"), **settings)
        for name in ("splits", "cv_runs", "cv_summary", "test_predictions"):
            assert (self.results / f"{name}.csv").read_bytes() == to_csv_bytes(getattr(expected, name)), name
        assert json.loads((self.results / "summary.json").read_text()) == expected.summary


def wait_for_file(directory, pattern, known=()):
    """Wait for a file that is not among the known ones."""
    deadline = time.monotonic() + 120
    while not set(directory.glob(pattern)) - set(known):
        assert time.monotonic() < deadline, f"{pattern} never appeared"
        time.sleep(0.002)


def read_published_files(results):
    """Return the bytes of every file, except those of work/ and temporary files."""
    files = [*results.glob("*"), *results.glob("figures/*")]
    return {
        path.relative_to(results).as_posix(): path.read_bytes()
        for path in files
        if path.is_file() and path.suffix != ".partial"
    }
