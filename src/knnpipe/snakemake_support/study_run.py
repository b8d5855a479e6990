"""One invocation of the workflow: its experiments, the checks before it starts, its lock and its outcome."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from knnpipe.config.loading import Study
from knnpipe.errors import KnnpipeError, SettingsError, suggest_choice
from knnpipe.snakemake_support import jobs, publishing, terminal
from knnpipe.snakemake_support.experiment import Experiment
from knnpipe.snakemake_support.process_pool import ProcessPool
from knnpipe.snakemake_support.stamps import Stamps, is_published
from knnpipe.utils import system
from knnpipe.utils.storage import hash_json, is_temporary_file


@dataclass(frozen=True)
class Job:
    """What a function of ``workflow/scripts/`` receives. All but ``study_run`` are as in a ``run:`` block."""

    study_run: StudyRun
    wildcards: Any
    input: Any
    output: Any
    threads: int

    @property
    def experiment(self) -> Experiment:
        return self.study_run.get_experiment(self.wildcards)


class StudyRun:
    """The experiments of a run. A run without ``experiments`` has one, whose directory is the run's.

    ``is_generated`` returns whether a rule produces a path.
    """

    def __init__(
        self,
        study: Study,
        directory: Path,
        stamps: Stamps,
        scripts: Sequence[Path],
        is_generated: Callable[[str], bool],
    ) -> None:
        self.study = study
        self.directory = directory
        self.stamps = stamps
        self.experiments = {
            name: Experiment(name, config, directory.parent, scripts) for name, config in study.experiments.items()
        }
        self.has_failed = False
        self.process_pool = ProcessPool()
        self._is_generated = is_generated
        self._budget = jobs.MachineBudget()
        self._start_time: float | None = None

    def get_experiment(self, wildcards: Mapping[str, str]) -> Experiment:
        """Return a job's experiment. Only the paths of a study have the wildcard ``experiment``."""
        name = self.study.name if self.study.is_single else f"{self.study.name}/{wildcards.get('experiment')}"
        if name not in self.experiments:
            hint = f"{name!r} is no experiment of this run. {suggest_choice(name, self.experiments)}"
            terminal.exit_with_error(self.study.errors.get(name, hint))
        return self.experiments[name]

    def get_generated_files(self, experiment: Experiment) -> list[str]:
        return list(filter(self._is_generated, experiment.data_files.values()))

    @cached_property
    def errors(self) -> dict[str, str]:
        """The message for each experiment that is known to be invalid before any job runs, by name."""
        errors = dict(self.study.errors)
        with terminal.exit_on_error():
            self._check_directories()
            for name, experiment in self.experiments.items():
                try:
                    experiment.check_inputs(self.get_generated_files(experiment))
                    has_folds = not any(self.stamps.is_outdated(experiment, stage) for stage in ("data", "split"))
                    if has_folds and not self.get_generated_files(experiment):
                        with suppress(FileNotFoundError):
                            experiment.load_plan()
                except SettingsError as error:
                    errors[name] = str(error)
        return errors

    def _check_directories(self) -> None:
        models = {name: (item.config, item.get_data_checksums().get("data")) for name, item in self.experiments.items()}
        if not self.study.is_named:
            replaced = publishing.find_study_experiments(self.directory) if self.study.is_single else []
            for directory in (self.directory, *replaced):
                publishing.check_same_model(directory, self.study.name, models.values())
        publishing.check_names_are_free(self.directory, () if self.study.is_single else publishing.COMPARISON_FILES)
        for name, experiment in self.experiments.items():
            if not self.study.is_named:
                publishing.check_same_model(experiment.directory, self.study.name, [models[name]])
            publishing.check_names_are_free(experiment.directory, publishing.RESULT_FILES + publishing.REPORT_FILES)
            self.stamps.check_work_directory(experiment)

    def get_valid_experiments(self) -> list[Experiment]:
        return [experiment for name, experiment in self.experiments.items() if name not in self.errors]

    def list_submitted_paths(self) -> list[str]:
        """Return the paths with users' text that occur in the command of a cluster job."""
        generated = [path for item in self.experiments.values() for path in self.get_generated_files(item)]
        return [str(self.directory.absolute()), *generated]

    def preserve_edited_files(self) -> None:
        for directory in self._list_directories():
            publishing.preserve_edited_files(directory)

    def _list_directories(self) -> set[Path]:
        return {self.directory, *(experiment.directory for experiment in self.experiments.values())}

    def hash_comparison(self, errors: dict[str, str]) -> str:
        """Return the hash of all that the comparison shows, given the errors of the invalid experiments."""
        valid = [experiment for name, experiment in self.experiments.items() if name not in errors]
        return hash_json([[publishing.read_manifest(experiment.directory).keys for experiment in valid], errors])

    def is_complete(self, errors: dict[str, str]) -> bool:
        """Return whether every experiment outside ``errors`` has current results and a current report."""
        valid = [experiment for name, experiment in self.experiments.items() if name not in errors]
        return all(is_published(experiment, stage) for experiment in valid for stage in publishing.PUBLISHED_STAGES)

    def is_compared(self, errors: dict[str, str]) -> bool:
        return publishing.is_current(self.directory, "comparison", self.hash_comparison(errors))

    def run_job(
        self,
        function: Callable[[Job], str],
        wildcards: Any,
        input: Any,
        output: Any,
        log: Any,
        threads: int,
        resources: Any,
    ) -> None:
        """Call a function of ``workflow/scripts/`` with the variables of a ``run:`` block, and log what it returns."""
        job = Job(self, wildcards, input, output, min(threads, system.get_cpu_limit()))
        memory_mb = resources.get("mem_mb", 0)  # A job without an estimate is brief, and does not wait for a CPU.

        def check_and_call() -> str:
            stamp = input.get("stamp")  # A cluster job has parsed the settings and the code again.
            if stamp and not job.experiment.has_current_hash(Path(stamp).stem):
                raise KnnpipeError("The settings, code or libraries differ from those that the run started with.")
            with self._budget.reserve(job.threads if memory_mb else 0, memory_mb):
                return function(job)

        if self._start_time is not None:
            jobs.cancel_rate_limit_timers()
        header = "".join(f"Input: {path}\n" for path in job.input) + "".join(f"Output: {path}\n" for path in job.output)
        jobs.run_with_log(check_and_call, Path(log[0]), header)

    def start(self, is_local: bool, cores: int) -> None:
        """Lock the run's directory, delete a killed run's temporary files, and print the outcome at exit."""
        lock_path = self.directory.absolute() / "work/.knnpipe/lock"
        self._lock = FileLock(lock_path, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            terminal.exit_with_error(f"Another run is writing to {self.directory}. Wait for it, or set another name.")
        atexit.register(self._lock.release)
        lock_path.touch()
        self._start_time = lock_path.stat().st_mtime  # In the clock of the file system, as the logs' times are.
        for directory in self._list_directories():
            for pattern in (".*", "figures/.*", "work/*/.*", "work/*/*/.*"):
                for path in filter(is_temporary_file, directory.glob(pattern)):
                    path.unlink()
        if not self.is_complete(self.errors):
            self.process_pool.start(cores)
        system.configure_stream_encoding()
        terminal.filter_snakemake_log()
        if is_local:  # Otherwise Snakemake needs time to cancel the submitted jobs.
            system.exit_soon_after_interrupt()
        atexit.register(self._print_outcome, Path.cwd())

    def find_errors(self, markers: Sequence[str] = (jobs.INVALID_INPUT,)) -> dict[str, str]:
        """Return `errors`, and those that this run's jobs have logged with one of ``markers``."""
        errors = dict(self.errors)
        if self._start_time is not None:
            for name in dict.fromkeys([*self.experiments, self.study.name]):
                logs = self.directory.parent / name / "work/logs"
                errors.setdefault(name, jobs.read_log_errors(logs, self._start_time, markers))
        return {name: message for name, message in sorted(errors.items()) if message}

    def _print_outcome(self, working_directory: Path) -> None:
        """Print the results that are current, and then the errors, so that they are the last lines."""
        displayed_directory = Path(os.path.relpath(working_directory / self.directory))
        with chdir(working_directory):  # With --directory, Snakemake has left it by now.
            input_errors = self.find_errors() if self.has_failed else self.errors
            errors = self.find_errors([jobs.INVALID_INPUT, jobs.FAILURE]) if self.has_failed else self.errors
            if not self.has_failed or (errors and errors == input_errors and not self.study.is_single):
                current = [item.directory for item in self.get_valid_experiments() if is_published(item, "report")]
                terminal.print_results(
                    current, displayed_directory, self.study.is_single, self.is_compared(input_errors)
                )
        sys.stdout.flush()
        terminal.print_errors(errors, self.study.is_single)
