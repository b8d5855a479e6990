"""Timing of function calls and of processes."""

import subprocess
import sys
import time
from typing import NamedTuple

# A child's peak memory starts at its parent's, so the command is spawned from this small intermediate process.
_MONITOR_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(bool(status))
"""


class ProcessResult(NamedTuple):
    seconds: float
    peak_memory_mb: float
    last_token: str  # Of the standard output.


def time_call(function, *args):
    """Return the shortest time of three calls in seconds, or the time of the first if it exceeds one second."""
    time.sleep(0.05)  # The threads of the previous library busy-wait briefly.
    times = []
    while len(times) < 3 and sum(times[:1]) < 1:
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def time_process(*command, cwd=None):
    """Run a command, and return its `ProcessResult`."""
    arguments = [sys.executable, "-c", _MONITOR_SCRIPT, *map(str, command)]
    completed = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True)
    if completed.returncode:
        raise RuntimeError(completed.stderr[-2000:])
    *_, last_token, seconds, memory = ["", *completed.stdout.split()]
    return ProcessResult(float(seconds), float(memory), last_token)
