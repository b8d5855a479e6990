"""CPU and memory limits, the thread pool, and process-wide configuration.

Only the command line and the workflow change process-wide state. The Python API never does.
"""

import atexit
import gc
import io
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

lazy import psutil

from knnpipe.errors import SettingsError

_USABLE_MEMORY_FRACTION = 0.8
_MAX_POOL_THREADS = 1024
# The files that hold a limit, by cgroup controller. In cgroup v2, the controller's name is empty.
_CPU_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_MEMORY_LIMIT_FILES = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}


def count_available_cpus() -> int:
    """Return the number of CPUs in this process's affinity mask."""
    return os.process_cpu_count() or 1


def get_default_threads() -> int:
    """Return the number of available CPUs, capped by ``OMP_NUM_THREADS``, which joblib and schedulers set."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cpu_count = count_available_cpus()
    return min(int(requested), cpu_count) if requested.isdecimal() and int(requested) else cpu_count


@cache
def get_cpu_limit(root: Path = Path("/")) -> int:
    """Return the number of available CPUs, capped by the cgroup quotas in the file system at ``root``."""
    quotas = _read_cgroup_limits(_CPU_QUOTA_FILES, root)
    return min([count_available_cpus(), *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


@cache
def get_memory_limit_mb(root: Path = Path("/")) -> int:
    """Return the memory that local jobs may use in total, given the hardware, cgroups and the Slurm allocation."""
    byte_limits = [psutil.virtual_memory().total]
    byte_limits += [limit for (limit,) in _read_cgroup_limits(_MEMORY_LIMIT_FILES, root)]
    cpu_based_mib = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if allocated_mib := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpu_based_mib:
        byte_limits.append(allocated_mib * 2**20)
    return int(_USABLE_MEMORY_FRACTION * min(byte_limits) / 1e6)


def _read_cgroup_limits(file_names: dict[str, list[str]], root: Path) -> Iterator[list[int]]:
    """Yield the integers in ``file_names[controller]``, for each cgroup of this process and each ancestor."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        group_path = Path(group.lstrip("/"))
        for controller in file_names.keys() & set(controllers.split(",")):
            for directory in (group_path, *group_path.parents):
                files = [root / "sys/fs/cgroup" / controllers / directory / name for name in file_names[controller]]
                with suppress(OSError, ValueError):  # The file is absent, or its value is "max".
                    yield [int(token) for file in files for token in file.read_text().split()]


def resolve_threads(threads: object) -> int:
    """Return the count for a ``threads`` argument. None, 0 and a negative ``n_jobs`` select the default."""
    if threads is not None and not isinstance(threads, Integral):
        raise SettingsError(f"threads={threads!r} must be an integer or None.")
    return max(int(threads or 0), 0) or get_default_threads()


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return a persistent pool, since starting a thread takes as long as a small search.

    The cache is keyed by ``process_id``, because a forked process inherits none of its parent's threads.
    """
    return ThreadPoolExecutor(_MAX_POOL_THREADS, "knnpipe")


def map_blocks[T](function: Callable[[int, int], T], length: int, block_size: int, threads: int) -> list[T]:
    """Call ``function(start, stop)`` on consecutive blocks of ``range(length)``, and return the results in order.

    Unlike `Executor.map`, this limits the concurrency of each call on a shared pool, and the calling thread is one
    of the ``threads`` workers. If several blocks fail, the exception of the first block is raised.
    """
    starts = range(0, length, block_size)
    if len(starts) == 1:
        return [function(0, length)]
    pending = iter(starts)
    results = dict[int, T]()
    errors = dict[int, BaseException]()

    def process_blocks() -> None:
        while not errors and (start := next(pending, None)) is not None:
            try:
                results[start] = function(start, min(start + block_size, length))
            except BaseException as error:
                errors[start] = error

    futures = [_get_thread_pool(os.getpid()).submit(process_blocks) for _ in range(min(threads, len(starts)) - 1)]
    process_blocks()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[min(errors)]
    return [results[start] for start in starts]


def configure_stream_encoding() -> None:
    """Make stdout replace the characters that it cannot encode, instead of raising `UnicodeEncodeError`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def raise_gc_threshold() -> None:
    """Collect garbage less often. Rescanning the objects that imports create takes a fifth of a small run."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def exit_soon_after_interrupt() -> None:
    """Exit one second after SIGINT, without waiting for Snakemake's threads. This is safe as all writes are atomic."""

    def handle_interrupt(*_: object) -> None:
        timer = threading.Timer(1.0, os._exit, [128 + signal.SIGINT])
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handle_interrupt)
