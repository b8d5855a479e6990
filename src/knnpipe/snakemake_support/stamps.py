"""Keep outputs consistent with the data, settings and code, whatever their modification times.

Each stage of the workflow has a *stamp*: a small file with the data's checksums and the stage's hash, which is an input
of its rules. If a stamp is outdated, its rule gets an input that is newer than every output, so Snakemake reruns the
stage. That rule deletes the stage's files before it writes the stamp, so existing files always match their stamp.
"""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from knnpipe.errors import KnnpipeError, format_names
from knnpipe.snakemake_support import publishing
from knnpipe.snakemake_support.experiment import Experiment
from knnpipe.utils.storage import hash_json, is_complete_intermediate, read_json, remove_files, write_json

NOW = math.inf  # As a time of change, it is later than every output.
_WILDCARD = re.compile(r"\{(\w+)\}")


def get_trigger_directory(target: Path, change_time: float | None) -> str:
    """Return an empty directory for use as an input of ``target``, with ``change_time`` as its modification time."""
    directory = Path(".snakemake/knnpipe", hash_json(target.as_posix()))
    directory.mkdir(parents=True, exist_ok=True)
    if change_time is not None:
        os.utime(directory, None if change_time == NOW else (change_time, change_time))
    return directory.as_posix()


class Stamps:
    """The stamps of all experiments.

    ``stage_patterns`` has the output and log patterns of each stage's rules, and ``constraints`` the regular
    expressions of their wildcards. Only files below ``work_pattern`` that match a pattern are ever deleted.
    """

    def __init__(
        self, stage_patterns: Mapping[str, Sequence[str]], constraints: Mapping[str, str], work_pattern: str
    ) -> None:
        self._constraints = constraints
        self._patterns = {
            stage: [pattern.removeprefix(work_pattern) for pattern in patterns if pattern.startswith(work_pattern)]
            for stage, patterns in stage_patterns.items()
        }

    def find_files(self, work_directory: Path, stage: str = "") -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield each existing file of a stage, or of all stages, with its wildcards."""
        name, _, model = stage.partition("_")
        for pattern in self._patterns[name] if stage else sum(self._patterns.values(), []):
            pattern = pattern.replace("{model}", model or "{model}")
            parts = _WILDCARD.split(pattern)  # Text alternates with the names of wildcards.
            parts[::2] = map(re.escape, parts[::2])
            parts[1::2] = [f"(?P<{wildcard}>{self._constraints[wildcard]})" for wildcard in parts[1::2]]
            for path in work_directory.glob(_WILDCARD.sub("*", pattern)):
                if match := re.fullmatch("".join(parts), path.relative_to(work_directory).as_posix()):
                    yield path, match.groupdict()

    def is_outdated(self, experiment: Experiment, stage: str) -> bool:
        """Return whether a stage has to be rerun."""
        if stage in publishing.PUBLISHED_STAGES and not is_published(experiment, stage):
            return True
        stamp = read_json(experiment.get_stamp_path(stage))
        files = list(self.find_files(experiment.work_directory, stage))
        if stamp is None and not files:  # Current results do not need work/.
            return not is_published(experiment, "selection")
        return stamp != build_stamp(experiment, stage) or not all(_is_usable(experiment, *file) for file in files)

    def get_change_time(self, experiment: Experiment, stage: str) -> float | None:
        """Return the time before which files that depend on a stage are outdated, or None if its stamp tells that."""
        if self.is_outdated(experiment, stage):
            return NOW
        if stage == "report" or experiment.get_stamp_path(stage).exists():
            return None
        # work/ was deleted. The output of a user's rule may have been made from an earlier run's intermediate files.
        return min((experiment.directory / name).stat().st_mtime for name in publishing.RESULT_FILES) - 1

    def renew(self, experiment: Experiment, stage: str, checksums: Mapping[str, str]) -> int:
        """Delete a stage's files, write its stamp, and return the number of deleted files."""
        if stage in publishing.PUBLISHED_STAGES:
            publishing.repair_manifest(experiment.directory)
        experiment.get_stamp_path(stage).unlink(missing_ok=True)
        paths = [path for path, _ in self.find_files(experiment.work_directory, stage)]
        _delete_paths(paths)
        write_json(experiment.get_stamp_path(stage), build_stamp(experiment, stage, checksums))
        return len(paths)

    def delete_work(self, directory: Path) -> None:
        """Delete the intermediate files of the experiment in ``directory``, and the directories that become empty."""
        work_directory = directory / "work"
        paths = [*work_directory.glob(".knnpipe/*.stamp"), *(path for path, _ in self.find_files(work_directory))]
        paths += [work_directory / f"logs/stamp_{path.stem}.log" for path in paths if path.suffix == ".stamp"]
        paths += [work_directory / ".knnpipe/manifest.lock"]
        _delete_paths(paths)
        remove_files(paths, work_directory)
        with suppress(OSError):  # They have other files.
            work_directory.rmdir()
            directory.rmdir()

    def check_work_directory(self, experiment: Experiment) -> None:
        """Reject a ``work/`` that has foreign files with our names, and reset modification times in the future."""
        work_directory = experiment.work_directory
        paths = [path for path, _ in self.find_files(work_directory)]
        if paths and not (work_directory / ".knnpipe").is_dir():
            raise KnnpipeError(
                f"{work_directory.as_posix()} has {format_names([path.name for path in paths])}, which knnpipe did not"
                " make and would replace. Move or delete them, or set another name."
            )
        paths += [*work_directory.glob(".knnpipe/*.stamp"), experiment.fold_labels_path]
        paths += [experiment.directory / name for name in publishing.read_manifest(experiment.directory).files]
        now = time.time()
        for path in paths:  # Snakemake would never rerun a job whose output is dated in the future.
            with suppress(OSError):
                if path.stat().st_mtime > now:
                    os.utime(path, (now - 1, now - 1))


def build_stamp(experiment: Experiment, stage: str, checksums: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Return the content of a stage's stamp. ``checksums`` defaults to those of the current data files."""
    if stage == "report":  # It reads only published results.
        checksums = {}
    return {
        "hash": experiment.get_stage_hash(stage),
        "checksums": experiment.get_data_checksums() if checksums is None else checksums,
    }


def is_published(experiment: Experiment, stage: str) -> bool:
    """Return whether the published files of a stage are current and unmodified."""
    return publishing.is_current(experiment.directory, stage, hash_json(build_stamp(experiment, stage)))


def has_current_fold_labels(experiment: Experiment) -> bool:
    """Return whether the output of `list_folds` is current. It is outside ``work/``, so it has a copy of its stamp."""
    content = read_json(experiment.fold_labels_path) or {}
    return bool(content.get("stamp") == build_stamp(experiment, "split"))


def _is_usable(experiment: Experiment, path: Path, wildcards: dict[str, str]) -> bool:
    """Return False for a truncated file, and for the empty output of a skipped job that now applies."""
    if path.suffix == ".csv":
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 1, 0))
            return file.read() == b"\n"
    if path.suffix != ".bin" or is_complete_intermediate(path):
        return True
    is_placeholder = "fold" in wildcards and not path.stat().st_size
    return is_placeholder and experiment.find_plan() is not None and not experiment.is_applicable(wildcards)


def _delete_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
