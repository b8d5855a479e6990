"""Run a function of ``workflow/scripts/`` as a job: in this process, within the machine's limits, and with a log."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from knnpipe.errors import DataError, KnnpipeError, SettingsError, format_exception, prefix_error_lines
from knnpipe.utils import system

INVALID_INPUT = "\nInvalid data or settings: "
FAILURE = "\nError: "


class JobFailed(Exception):
    """A job failed with a message for the user, which is printed when the run ends."""


class MachineBudget:
    """Limit the jobs of this process to the real CPUs and memory, however high ``--cores`` is."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._used_cpus = self._used_mb = 0

    @contextmanager
    def reserve(self, cpus: int, memory_mb: int) -> Iterator[None]:
        """Wait until the job fits. One that exceeds a limit runs alone."""
        cpu_limit, memory_limit = system.get_cpu_limit(), system.get_memory_limit_mb()
        cpus, memory_mb = min(cpus, cpu_limit), min(memory_mb, memory_limit)
        with self._condition:
            self._condition.wait_for(
                lambda: self._used_cpus + cpus <= cpu_limit and self._used_mb + memory_mb <= memory_limit
            )
            self._used_cpus += cpus
            self._used_mb += memory_mb
        try:
            yield
        finally:
            with self._condition:
                self._used_cpus -= cpus
                self._used_mb -= memory_mb
                self._condition.notify_all()


def run_with_log(function: Callable[[], str], log_path: Path, header: str) -> None:
    """Call ``function``, and log ``header``, the text that it returns and its duration, or its error."""
    start_time = time.perf_counter()
    header = header.encode(errors="backslashreplace").decode()
    try:
        log_path.write_text(header, "utf-8")
        text = f"{header}{function()}\nFinished in {time.perf_counter() - start_time:.3f} s.\n"
        log_path.write_text(text, "utf-8", errors="backslashreplace")
    except Exception as error:
        message = format_exception(error)
        details = INVALID_INPUT if isinstance(error, DataError | SettingsError) else traceback.format_exc() + FAILURE
        try:
            log_path.write_text(f"{header}{details}{message}\n", "utf-8", errors="backslashreplace")
        except OSError:  # The disk is full.
            print(prefix_error_lines(message), file=sys.stderr)
        if isinstance(error, KnnpipeError | OSError | MemoryError):
            raise JobFailed(message) from None
        raise


def read_log_errors(directory: Path, since: float, markers: Sequence[str]) -> str:
    """Return the distinct error messages in the logs that were written since a time. Jobs may run on other nodes."""
    logs = [path for path in sorted(directory.glob("*.log")) if path.stat().st_mtime >= since]
    texts = [path.read_text("utf-8", errors="replace") for path in logs]
    messages = (text.rpartition(marker)[2].strip() for text in texts for marker in markers if marker in text)
    return "\n".join(dict.fromkeys(messages))


def cancel_rate_limit_timers() -> None:
    """Cancel the timers with which Snakemake polls its limit on jobs per second.

    It starts one in every scheduling round. They wake the scheduler needlessly, and delay the exit by a second.
    """
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.function.__module__.startswith("snakemake."):
            thread.cancel()
