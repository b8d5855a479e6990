"""A process pool for metric learning and figures, which hold the GIL and so would use only one core in threads."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from knnpipe.utils import system

_MAX_WORKERS = 8
_PRELOADED_MODULES = [
    "__main__",
    "knnpipe.report.drawing",
    "knnpipe.model_selection.cross_validation",
    "scipy.optimize",
]


class ProcessPool:
    """Until it is started, functions run in the calling process."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._is_ready = False

    def start(self, cores: int) -> None:
        """Start the workers in the background, so that they import the libraries during the first jobs."""
        n_workers = min(cores, system.get_cpu_limit(), _MAX_WORKERS)
        # Workers import the main module, which must not be a user's script that calls Snakemake's API.
        if n_workers > 1 and "snakemake" in Path(sys.argv[0]).parts[-2:]:
            multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
            self._executor = ProcessPoolExecutor(n_workers, initializer=_initialize_worker)
            threading.Thread(target=self._start_worker, args=[self._executor], daemon=True).start()

    def _start_worker(self, executor: ProcessPoolExecutor) -> None:
        with suppress(BrokenExecutor, RuntimeError):  # The run has ended.
            executor.submit(os.getpid).result()
            self._is_ready = True

    def call[T](self, function: Callable[..., T], *args: object, can_wait: bool = True) -> T:
        """Return ``function(*args)`` from a worker. Unless ``can_wait``, it runs here while they are still starting."""
        with suppress(BrokenExecutor):  # A worker was killed.
            if self._executor and (can_wait or self._is_ready):
                return self._executor.submit(function, *args).result()
        return function(*args)


def _initialize_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    system.raise_gc_threshold()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
