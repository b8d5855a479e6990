"""After any history of actions, a run ends with the bytes of a fresh one, and the user has lost nothing."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from project import Project, read_published_files

pytestmark = pytest.mark.slow


class History:
    """The actions that users take between runs."""

    def __init__(self, project, rng, scratch):
        self.project = project
        self.rng = rng
        self.scratch = scratch
        self.fresh_runs = {}
        self.users_files = []

    def read_results(self):
        return {
            name: content for name, content in read_published_files(self.project.results).items() if "mine" not in name
        }

    def get_fresh_results(self):
        """Give the files of a run in a new directory."""
        data = (self.project.directory / "birds.csv").read_bytes()
        key = data, json.dumps(self.project.settings, sort_keys=True)
        if key not in self.fresh_runs:
            clean = Project(self.scratch / f"fresh{len(self.fresh_runs)}")
            clean.directory.mkdir()
            (clean.directory / "birds.csv").write_bytes(data)
            clean.run(**self.project.settings)
            self.fresh_runs[key] = read_published_files(clean.results)
        return self.fresh_runs[key]

    def edit_settings(self):
        key, values = self.rng.choice([("seed", [0, 1]), ("target", ["species", "body_mass_g"])])
        self.project.settings[key] = values[self.project.settings[key] == values[0]]

    def edit_data(self):
        data = self.project.directory / "birds.csv"
        times = data.stat().st_atime_ns, data.stat().st_mtime_ns
        text = data.read_text()
        data.write_text(text.replace(",39.", ",93.") if ",39." in text else text.replace(",93.", ",39."))
        os.utime(data, ns=times)

    def kill_run(self):
        before = self.read_results()
        self.edit_settings()
        with self.project.start() as process:
            time.sleep(self.rng.uniform(0.5, 4))
            os.killpg(process.pid, signal.SIGKILL)
        left = {name: content for name, content in self.read_results().items() if name != ".manifest.json"}.items()
        assert left <= before.items() or left <= self.get_fresh_results().items()
        self.rng.choice([self.edit_settings, self.make_dry_run])()

    def make_dry_run(self):
        self.project.run("--dry-run")

    def copy_project(self):
        moved = self.project.directory.with_name(f"{self.project.directory.name}c")
        shutil.copytree(self.project.directory, moved, symlinks=True, copy_function=shutil.copy)
        self.project.directory = moved
        self.project.results = moved / "results/birds"

    def set_times_ahead(self):
        for path in [*self.project.results.rglob("*"), self.project.directory / "birds.csv"]:
            os.utime(path, (time.time() + 3600,) * 2)

    def truncate_files(self):
        results = self.project.results
        truncated = set()  # Without an intact source in work/, a truncated output would count as edited.
        for pattern in ("*", "figures/*", "work/**/*"):
            files = sorted(path for path in results.glob(pattern) if path.is_file() and "mine" not in path.name)
            files = [path for path in files if path.name not in truncated]
            for path in self.rng.sample(files, min(2, len(files))):
                truncated.add(path.name)
                os.truncate(path, self.rng.choice([0, path.stat().st_size // 2]))

    def add_users_files(self):
        results = self.project.results
        for directory in [
            "",
            "figures",
            "work",
            "work/notes",
            "work/runs",
            "work/searches",
            "work/logs",
            "work/figures",
        ]:
            (results / directory).mkdir(exist_ok=True)
            for name in ("mine.log", "mine.csv"):
                (results / directory / name).write_text("mine")
                self.users_files.append(Path(directory, name))

    def link_work_to_scratch(self):
        work = self.project.results / "work"
        work.symlink_to(work.rename(self.scratch / "disk"))
        self.add_users_files()

    def run_a_study(self):
        self.project.run(experiments={"first": None})
        assert not (self.project.results / "model.npz").exists()
        del self.project.settings["experiments"]

    def delete_work(self):
        if not self.users_files:
            shutil.rmtree(self.project.results / "work")
            (self.project.results / "work").mkdir()

    def run_partially(self):
        self.edit_settings()
        self.project.run("--until", self.rng.choice(["folds", "search", "refit", "publish"]))
        self.edit_settings()

    def delete_snakemake_metadata(self):
        shutil.rmtree(self.project.directory / ".snakemake", ignore_errors=True)


@pytest.mark.parametrize("seed", [0, 1])
def test_after_any_history_a_run_gives_the_bytes_of_a_fresh_one(project, tmp_path_factory, seed):
    history = History(project, random.Random(seed), tmp_path_factory.mktemp("history"))
    project.run(name="birds", seed=0)
    actions = [
        "kill_run",
        "kill_run",
        "make_dry_run",
        "copy_project",
        "set_times_ahead",
        "truncate_files",
        "add_users_files",
        "link_work_to_scratch",
        "run_a_study",
        "edit_settings",
        "delete_snakemake_metadata",
        "edit_data",
        "delete_work",
        "run_partially",
    ]
    history.rng.shuffle(actions)
    for pair in zip(actions[::2], actions[1::2], strict=True):
        for action in pair:
            getattr(history, action)()
        if history.rng.random() < 0.5:
            history.edit_settings()
        project.run()
        assert history.read_results() == history.get_fresh_results(), pair
        assert all((project.results / name).read_text() == "mine" for name in history.users_files)
        assert not list(project.results.glob("*/model.npz"))
        assert not list(project.results.rglob("*.partial"))
