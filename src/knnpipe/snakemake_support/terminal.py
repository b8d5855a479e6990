"""What a run prints. Snakemake's full log stays in ``.snakemake/log/``, and ``--verbose`` prints it."""

import atexit
import csv
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from knnpipe.errors import KnnpipeError, format_exception, prefix_error_lines
from knnpipe.report.conclusion import CONCLUSION_LABELS, format_experiment_line, format_terminal_summary
from knnpipe.report.summary_format import load_summary

_MAX_PROGRESS_LINES = 20
_LOGGER = logging.getLogger("snakemake.logging")


def _is_shown(record: Any) -> bool:
    """Accept progress, warnings, errors and the jobs of the user's own rules."""
    event = getattr(record, "event", None)
    if event == "progress":
        return bool(record.done % -(-record.total // _MAX_PROGRESS_LINES) == 0 or record.done == record.total)
    if event == "job_info":
        return record.rule_name != "all" and not any("/work/logs/" in path for path in record.log)
    if record.levelno >= logging.WARNING:
        return "JobFailed" not in str(record.msg)  # Its message is printed last, with no traceback.
    return event == "shellcmd" or str(record.msg).startswith("Complete log")


def filter_snakemake_log() -> None:
    """Hide the details of knnpipe's hundreds of jobs from the terminal."""
    for handler in [] if _LOGGER.isEnabledFor(logging.DEBUG) else _LOGGER.handlers:
        if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
            handler.addFilter(_is_shown)


def exit_with_error(message: str) -> NoReturn:
    """End the run from outside a job. Snakemake would wrap an exception in a traceback."""
    _print_at_exit(message)
    raise SystemExit(1)


@cache
def _print_at_exit(message: str) -> None:
    atexit.register(print, prefix_error_lines(message), file=sys.stderr)


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (KnnpipeError, OSError) as error:
        exit_with_error(format_exception(error))


def print_results(experiments: Sequence[Path], displayed_directory: Path, is_single: bool, is_compared: bool) -> None:
    """Print the summary of the experiment in each directory and, if ``is_compared``, its rank in the study."""
    ranks = _read_ranks(experiments[0].parent / "comparison.csv") if experiments and is_compared else {}
    for directory in experiments:
        summary = load_summary(directory / "summary.json")
        if is_single:
            print(format_terminal_summary(summary, f"{displayed_directory.as_posix()}/report.html"))
        else:
            print(format_experiment_line(directory.name, summary, ranks.get(directory.name, "")))
    if is_compared:
        print(f"Comparison: {displayed_directory.as_posix()}/comparison.html")


def _read_ranks(comparison: Path) -> dict[str, str]:
    with comparison.open(encoding="utf-8", newline="") as file:
        return {
            row["experiment"]: "best test score"
            if row["verdict"] == "best"
            else f"difference from {row['best']}: {CONCLUSION_LABELS[row['verdict']]}"
            for row in csv.DictReader(file)
            if row["verdict"]
        }


def print_errors(messages: Mapping[str, str], is_single: bool) -> None:
    for name, message in messages.items():
        print(prefix_error_lines(message if is_single else f"{Path(name).name}: {message}"), file=sys.stderr)
