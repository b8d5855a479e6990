"""Thread limits for BLAS, so that linear algebra gives bit-identical results on any number of cores."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from numba.core.compiler_lock import global_compiler_lock
from threadpoolctl import OpenBLASController, ThreadpoolController

_restore_stack = ExitStack()
_lock = threading.Lock()
_reference_count = 0


@cache
def import_library(name: str) -> Any:
    """Import a module under numba's compiler lock, to avoid a race with numba's own imports of SciPy."""
    with global_compiler_lock:
        return import_module(name)


@cache
def _get_controller() -> ThreadpoolController:
    import_library("scipy.linalg")  # SciPy bundles its own BLAS, which must be loaded to be found.
    return ThreadpoolController()


def _set_shared_limit(library: Any, thread_count: int) -> None:
    """Set a process-wide limit. threadpoolctl would ignore the call if another thread had set the previous limit."""
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its order of summation depends on the thread count.

    The context is reference-counted: the first thread to enter sets the process-wide limits and suppresses warnings,
    and the last to exit restores both.
    """
    global _reference_count
    controller = _get_controller()
    with _lock:
        if not _reference_count:
            for library in controller.select(threading_layer=["pthreads", "windows"]).lib_controllers:
                _restore_stack.callback(_set_shared_limit, library, library.num_threads)
                _set_shared_limit(library, 1)
            _restore_stack.enter_context(warnings.catch_warnings(action="ignore"))
        _reference_count += 1
    try:
        with controller.limit(limits=1):  # OpenMP and MKL have a limit per thread, not per process.
            yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _restore_stack.close()
