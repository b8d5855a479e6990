"""Copy finished files into ``results/<name>/``, which never has the files of two runs at once.

A manifest records the hash of each published stage and the checksum of each file. It shows whether the directory is
current, and which files knnpipe may replace.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from knnpipe.config.experiment import Config
from knnpipe.errors import KnnpipeError, SettingsError, format_names
from knnpipe.report.plots import FIGURES
from knnpipe.utils import storage
from knnpipe.utils.labels import normalize_column_name

MANIFEST = ".manifest.json"
PUBLISHED_STAGES = ("selection", "report")
RESULT_FILES = (
    *("splits.csv", "cv_runs.csv", "cv_summary.csv", "test_predictions.csv", "contradicted_rows.csv"),
    *("rows.csv", "summary.json", "model.npz", ".report_data.bin"),
)
REPORT_FILES = ("report.html", "provenance.json", "resolved_config.yaml")
COMPARISON_FILES = ("comparison.csv", "comparison.html", "resolved_config.yaml")


@dataclass(frozen=True)
class Manifest:
    keys: dict[str, str]  # The experiment's name, the data's checksums, and the hash of each published stage.
    files: dict[str, str]  # The checksums, by relative path.


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest or, if it is missing or invalid, list an earlier run's files with unknown checksums."""
    with suppress(ValueError):
        manifest = storage.validate_as(storage.read_json(directory / MANIFEST), Manifest)
        return Manifest(manifest.keys, {name: value for name, value in manifest.files.items() if _is_inside(name)})
    has_manifest = (directory / MANIFEST).exists()
    names = list(COMPARISON_FILES) if has_manifest or (directory / ".comparison.json").exists() else []
    provenance = _read_provenance(directory)
    if provenance or has_manifest or (directory / ".report_data.bin").exists():
        extensions = ["csv", "svg", *(provenance["settings"]["figure_formats"] if provenance else ["png"])]
        names += [*RESULT_FILES, *REPORT_FILES, *(f"figures/{name}.{end}" for name in FIGURES for end in extensions)]
    return Manifest({}, {name: "" for name in names if (directory / name).is_file()})


def is_current(directory: Path, stage: str, stage_hash: str) -> bool:
    """Return whether a stage was published with this hash, and its files are unmodified."""
    manifest = read_manifest(directory)
    files = {name: value for name, value in manifest.files.items() if (name in RESULT_FILES) == (stage == "selection")}
    return manifest.keys.get(stage) == stage_hash and not _find_modified_files(directory, files)


def publish_files(
    directory: Path, sources: Mapping[str, Path], keys: Mapping[str, str], keep: Collection[str] | None
) -> None:
    """Replace the published files with copies of ``sources``, given by relative path.

    The files in ``keep`` remain, or all if it is None.
    Copying is done first, since it can fail. The old files are then removed, and the copies are renamed.
    """
    with _lock_manifest(directory), ExitStack() as renames:
        check_names_are_free(directory, sources)
        old = read_manifest(directory)
        kept = {name: checksum for name, checksum in old.files.items() if keep is None or name in keep}
        checksums = {name: storage.compute_checksum(source) for name, source in sources.items()}
        for name, source in sources.items():
            shutil.copyfile(source, renames.enter_context(storage.write_atomically(directory / name)))
        # The manifest is renamed first, so that no file is ever present without being listed.
        new = Manifest((old.keys if kept else {}) | dict(keys), kept | checksums)
        storage.write_json(renames.enter_context(storage.write_atomically(directory / MANIFEST)), asdict(new))
        storage.remove_files(preserve_edited_files(directory, old.files.keys() - kept), directory)


def unpublish_files(directory: Path) -> None:
    """Remove a directory's published files, except those that the user has edited."""
    repair_manifest(directory)
    storage.remove_files([*preserve_edited_files(directory), directory / MANIFEST], directory)


def preserve_edited_files(directory: Path, names: Collection[str] | None = None) -> list[Path]:
    """Rename the published files that the user has edited, and return the original paths of all ``names``."""
    files = {name: value for name, value in read_manifest(directory).files.items() if names is None or name in names}
    for name in _find_modified_files(directory, files):
        if os.path.lexists(directory / name):
            storage.rename_edited(directory / name)
    return [directory / name for name in files]


def repair_manifest(directory: Path) -> None:
    """Mark as replaceable each modified file that is only a truncated copy of its source in ``work/``."""
    with _lock_manifest(directory):
        manifest = read_manifest(directory)
        modified = _find_modified_files(directory, manifest.files)
        truncated = {name for name in modified if _is_truncated_copy(directory / name, directory / "work")}
        if truncated:
            keys = {key: value for key, value in manifest.keys.items() if key != "report"}
            keys |= {"selection": ""} if truncated & {*RESULT_FILES} else {}
            checksums = {name: storage.compute_checksum(directory / name) for name in truncated}
            storage.write_json(directory / MANIFEST, asdict(Manifest(keys, manifest.files | checksums)))


def check_names_are_free(directory: Path, names: Iterable[str]) -> None:
    """Raise `KnnpipeError` if publishing ``names`` would replace a file that knnpipe did not make."""
    listed = read_manifest(directory).files
    if conflicts := [name for name in names if name not in listed and os.path.lexists(directory / name)]:
        raise KnnpipeError(
            f"{directory.as_posix()} has {format_names(conflicts)}, which knnpipe did not make and would replace."
            " Move it, or set another name."
        )


def check_same_model(directory: Path, name: str, replacements: Iterable[tuple[Config, str | None]]) -> None:
    """Raise `SettingsError` unless a (config, data checksum) has the data and target of the directory's model."""
    keys = read_manifest(directory).keys
    if provenance := _read_provenance(directory):
        keys = provenance["settings"] | {"data_checksum": provenance["sha256"]["data"]}
    if "target" not in keys:
        return
    for config, checksum in replacements:
        is_same_path = storage.expand_path(keys["data"]).resolve() == storage.expand_path(config.data.data).resolve()
        is_same_target = normalize_column_name(keys["target"]) == normalize_column_name(config.data.target)
        if is_same_target and (is_same_path or checksum == keys["data_checksum"]):
            return
    raise SettingsError(
        f"{directory.as_posix()} holds the model of {keys['target']!r} from {keys['data']}."
        f" To keep it, give this run a name. To replace it, set name: {name}."
    )


def list_published_figures(directory: Path) -> list[Path]:
    return [directory / name for name in read_manifest(directory).files if name.startswith("figures/")]


def find_study_experiments(directory: Path) -> list[Path]:
    """Return the experiments of a study that was published in ``directory``, but no run that was moved there."""
    children = [manifest.parent for manifest in directory.glob(f"*/{MANIFEST}")]
    return [
        path for path in children if read_manifest(path).keys.get("knn_experiment") == f"{directory.name}/{path.name}"
    ]


def _lock_manifest(directory: Path) -> FileLock:
    return FileLock(directory / "work/.knnpipe/manifest.lock")


def _read_provenance(directory: Path) -> dict[str, Any] | None:
    content = storage.read_json(directory / "provenance.json")
    return content if isinstance(content, dict) and content.keys() == {"settings", "sha256", "versions"} else None


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _find_modified_files(directory: Path, checksums: Mapping[str, str]) -> list[str]:
    def is_intact(path: Path, checksum: str) -> bool:
        return path.is_file() and not path.is_symlink() and storage.compute_checksum(path) == checksum

    return [name for name, checksum in checksums.items() if not is_intact(directory / name, checksum)]


def _is_truncated_copy(path: Path, work_directory: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    sources = filter(Path.is_file, work_directory.rglob(path.name))
    return not content or any(source.read_bytes().startswith(content) for source in sources)
