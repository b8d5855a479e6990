"""Start the workflow from any directory, and show a progress bar instead of its log."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import yaml
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
lazy from snakemake.cli import parse_args

from knnpipe.errors import ERROR_PREFIX
from knnpipe.utils.system import count_available_cpus

# A wheel carries the workflow inside the package. A checkout has it at its root.
_PACKAGE = Path(__file__).parents[1]
WORKFLOW_ROOT = _PACKAGE if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parents[1]
# The flags with which Snakemake runs no jobs.
_QUERY_FLAG = re.compile(
    r"-[a-z]?n\w*|--(dry-?run|\w*dag|\w+graph|(detailed-)?summary|list.*|report|help|version|touch|unlock|lint"
    r"|delete-.*)|-[hSDlv]"
)
_MAX_LOG_LINES = 40


def _split_flags(extra: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Separate the user's Snakemake flags that have to be merged with ours from the others."""
    parser = argparse.ArgumentParser("knnpipe run --", add_help=False, allow_abbrev=False)
    parser.add_argument("--directory", "-d")
    parser.add_argument("--profile", action="append", default=[])
    parser.add_argument("--configfile", "--configfiles", nargs="+", default=[])
    return parser.parse_known_args(extra)


def _find_profile(name: str) -> str:
    """Return the path of our profile for ``slurm``, unless the user has one of that name."""
    directories = Path(), platformdirs.user_config_path("snakemake"), platformdirs.site_config_path("snakemake")
    has_user_profile = any(any((directory / name).glob("*.yaml")) for directory in directories)
    return str(WORKFLOW_ROOT / "profiles/slurm") if name == "slurm" and not has_user_profile else name


def _build_command(
    temporary_directory: Path, settings: dict[str, Any], cores: int | None, extra: list[str]
) -> list[str]:
    """Return Snakemake's command. Our options are in the first profile, so the user's profiles and flags win."""
    flags, others = _split_flags(extra)
    command = [sys.executable, "-P", "-m", "snakemake", "--workflow-profile=none"]
    command.append(f"--snakefile={WORKFLOW_ROOT / 'workflow/Snakefile'}")
    if flags.directory:
        command.append(f"--directory={flags.directory}")
        existing = [key for key in ("data", "test_data") if Path(str(settings.get(key))).exists()]
        settings = settings | {key: str(Path(settings[key]).absolute()) for key in existing}
    if cores:
        command.append(f"--cores={cores}")

    defaults = yaml.safe_load((WORKFLOW_ROOT / "profiles/default/config.yaml").read_bytes())
    profiles = flags.profile or os.environ.get("SNAKEMAKE_PROFILE", "").split()
    profiles = [_find_profile(name) for name in profiles if name != "none"]
    if not _sets_cores_or_executor(others, profiles):
        defaults["cores"] = count_available_cpus()
    if not others:  # Snakemake calls no handler if no job runs, and current results should be printed too.
        defaults["forcerun"] = ["all"]
    (temporary_directory / "config.yaml").write_text(yaml.safe_dump(defaults))
    command += [f"--profile={profile}" for profile in [temporary_directory, *profiles]]

    # With no settings at all, the workflow would look for config/config.yaml.
    (temporary_directory / "settings.json").write_text(json.dumps({"data": None} | settings))
    return [*command, *others, "--configfile", str(temporary_directory / "settings.json"), *flags.configfile]


def _sets_cores_or_executor(flags: list[str], profiles: list[str]) -> bool:
    """On a cluster ``--cores`` would cap the cores of all jobs together, and locally it overrides ``--jobs``."""
    if profiles:
        arguments = [*(f"--profile={name}" for name in profiles), "--workflow-profile=none", *flags]
        _, parsed = parse_args(arguments)
        return bool(parsed.cores or parsed.jobs or parsed.executor not in (None, "local"))
    joined = " ".join(flags)
    return bool(re.search(r"(^| )(--jobs|-j|(--executor|-e)[ =]?(?!local)\w)", joined))


def launch_workflow(settings: dict[str, Any], cores: int | None, extra: list[str]) -> int:
    """Run Snakemake, and return its exit status."""
    if any(map(_QUERY_FLAG.fullmatch, extra)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            return subprocess.call(_build_command(Path(temporary_directory), settings, cores, extra))
    # Cluster jobs read the settings too, so they go on the shared file system.
    shared = Path(_split_flags(extra)[0].directory or ".", ".snakemake").absolute()
    shared.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="knnpipe-", dir=shared) as temporary_directory:
        command = _build_command(Path(temporary_directory), settings, cores, extra)
        output = Path(temporary_directory, "output")  # Printed after the progress bar is removed.
        with (
            output.open("wb") as file,
            subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True, errors="replace") as process,
        ):
            log = _show_progress(process)
        sys.stdout.buffer.write(output.read_bytes())
    if process.returncode:
        errors = list(dict.fromkeys(line for line in log if line.startswith(ERROR_PREFIX)))
        print("".join(errors or log[-_MAX_LOG_LINES:]), end="", file=sys.stderr)
    return abs(process.returncode)


def _show_progress(process: subprocess.Popen[str]) -> list[str]:
    """Draw a progress bar from Snakemake's log, and return the log."""
    assert process.stderr is not None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    log = []
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Jobs", total=None)
            for line in process.stderr:
                log.append(line)
                if steps := re.match(r"(\d+) of (\d+) steps", line):
                    bar.update(task, completed=int(steps[1]), total=int(steps[2]))
    except KeyboardInterrupt:
        _stop_process(process)
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        raise SystemExit(130) from None
    return log


def _stop_process(process: subprocess.Popen[str]) -> None:
    """Ctrl-C reaches Snakemake too, but a signal sent to this process alone has to be passed on."""
    try:
        process.communicate(timeout=3)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        process.communicate()
