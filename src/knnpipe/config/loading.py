"""Load a raw config from YAML and the command line, and expand it into the experiments of a study."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from knnpipe.config.fields import check_value_count
from knnpipe.errors import KnnpipeError, SettingsError
from knnpipe.utils.limits import MAX_EXPERIMENTS
lazy from knnpipe.config.experiment import CONFIG_KEYS, Config, parse_config, sanitize_directory_name

_NULL_VALUES = (None, "", "~", "null")  # YAML's spellings of null, which BaseLoader leaves as text.
_STUDY_KEYS = ("name", "experiments", "figure_formats")
_RESERVED_NAMES = ("work", "figures", "comparison.csv", "comparison.html")
_INVALID_ON_WINDOWS = re.compile(r'[<>:"|?*]|\.$')
# Snakemake, a shell or sbatch would interpret these in the wildcard of a cluster job.
_INVALID_IN_WILDCARD = re.compile(r"""[,%$`"<]|^'|'$""")
_WINDOWS_DEVICE = re.compile(r"(?i)con|prn|aux|nul|com\d|lpt\d")


@dataclass(frozen=True)
class Study:
    """The experiments of one run."""

    name: str
    is_single: bool
    is_named: bool  # False if the name derives from the data file.
    experiments: dict[str, Config]  # By directory under ``results/``.
    errors: dict[str, str]  # By directory, the messages of the experiments whose config is invalid.


def load_raw_config(path: Path | None, overrides: list[str], **arguments: object) -> dict[str, Any]:
    """Merge a YAML file, ``KEY=VALUE`` overrides and the ``arguments`` that are not None, in increasing precedence."""
    raw_config: Any = {}
    if path is not None:
        if not path.is_file():
            raise SettingsError(f"--config is {str(path)!r}, but there is no such file.")
        raw_config = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(raw_config, dict):
        raise SettingsError(f"{path} must hold settings as lines of key: value.")
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator:
            raise SettingsError(f"--set takes KEY=VALUE, not {override!r}.")
        is_yaml = value.startswith(("[", "{"))
        raw_config[key.strip()] = _parse_yaml(value, f"--set {override}") if is_yaml else value
    check_value_count(raw_config)
    raw_config = {key: None if value in _NULL_VALUES else value for key, value in raw_config.items()}
    return raw_config | {key: value for key, value in arguments.items() if value is not None}


def _parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML with every scalar as text, which preserves a column named 007 or no."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def parse_study(raw_config: Mapping[str, Any]) -> Study:
    """Validate the config of a run. An invalid experiment is recorded in `Study.errors`, unless all are invalid."""
    check_value_count(raw_config)
    shared = {key: value for key, value in raw_config.items() if key != "experiments"}
    is_named = bool(shared.get("name"))
    if not raw_config.get("experiments") and not isinstance(shared.get("target"), list | tuple):
        config = parse_config(shared)
        name = config.experiment_name
        return Study(name, is_single=True, is_named=bool(config.report.name), experiments={name: config}, errors={})

    name = _parse_study_name(shared)
    experiments = {}
    errors = {}
    for experiment, values in _expand_experiments(shared, raw_config.get("experiments") or {"": {}}).items():
        directory = f"{name}/{experiment}"
        try:
            experiments[directory] = parse_config(values | {"name": experiment})
        except KnnpipeError as error:
            errors[directory] = str(error)
    if not experiments:
        raise SettingsError("\n".join(dict.fromkeys(errors.values())))
    return Study(name, is_single=False, is_named=is_named, experiments=experiments, errors=errors)


def _parse_study_name(shared: dict[str, Any]) -> str:
    """Return the study's name. Invalid study-level settings and unknown keys raise here, once for all experiments."""
    study_values = {key: shared[key] for key in shared if key in _STUDY_KEYS or key not in CONFIG_KEYS}
    placeholders = {"data": shared.get("data") or "study", "target": "any"}
    return parse_config(study_values | placeholders).experiment_name


def _expand_experiments(shared: dict[str, Any], experiments: object) -> dict[str, dict[str, Any]]:
    """Merge each experiment's overrides into the shared settings, once for each of its targets."""
    if not isinstance(experiments, Mapping) or not all(
        isinstance(overrides, Mapping) or overrides in _NULL_VALUES for overrides in experiments.values()
    ):
        raise SettingsError("experiments must map each name to settings, as in {few: {k_values: [1, 3]}}.")
    expanded: dict[str, dict[str, Any]] = {}
    for stem, raw_overrides in experiments.items():
        overrides = {} if raw_overrides in _NULL_VALUES else dict(raw_overrides)
        for key in _STUDY_KEYS:
            if key in overrides:
                raise SettingsError(f"{key} is for the whole study. Move it out of the experiment {stem!r}.")
        # A null override resets a shared setting to its default.
        merged = {key: value for key, value in (shared | overrides).items() if value not in _NULL_VALUES}
        targets: Any = merged.get("target")
        has_target_list = isinstance(targets, list | tuple)
        for target in targets if has_target_list else [targets]:
            name = _format_experiment_name(str(stem), str(target) if has_target_list else "")
            if name.casefold() in map(str.casefold, expanded):
                raise SettingsError(f"Two experiments would share the directory {name!r}. Rename one.")
            expanded[name] = merged | {"target": target}
            if len(expanded) > MAX_EXPERIMENTS:
                raise SettingsError(f"There are over {MAX_EXPERIMENTS} experiments, which is the limit.")
    if not expanded:
        raise SettingsError("target is an empty list. Name the column to predict.")
    return expanded


def _format_experiment_name(stem: str, target: str) -> str:
    suffix = _INVALID_ON_WINDOWS.sub("_", target.strip())
    name = _INVALID_IN_WILDCARD.sub("_", sanitize_directory_name("-".join(filter(None, [stem, suffix]))))
    name = "".join(character if character.isprintable() else "_" for character in name)
    is_reserved = name.casefold() in _RESERVED_NAMES or _WINDOWS_DEVICE.fullmatch(name)
    return f"{name}_" if is_reserved else name
