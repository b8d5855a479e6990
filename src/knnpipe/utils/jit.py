"""Decorators that compile numba kernels and cache the machine code.

numba invalidates a cached kernel only when the kernel's own file changes, not when a callee does. Also, machines that
write the same cache index concurrently can load each other's machine code. The cache therefore has one directory per
CPU model and version of the kernels' source, outside the installation directory.

Kernels never allocate. They can thus run without numba's reference counting, which costs one atomic operation per
array and call.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numpy.typing import DTypeLike
from platformdirs import user_cache_dir

_feature_flags = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
CPU_FEATURES = frozenset(flag[1:] for flag in _feature_flags.split(",") if flag.startswith("+"))
_NUMBA_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _compute_cache_directory() -> Path:
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.CPU_NAME} {_feature_flags}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if path.parent.name == "neighbors" or b"knnpipe.utils.jit" in source:
            digest.update(source)
    return Path(numba.config.CACHE_DIR or user_cache_dir("knnpipe")) / digest.hexdigest()[:16]


_CACHE_DIRECTORY = _compute_cache_directory()


class _OptionalCache(FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # If the disk is full, each process compiles the kernel again.
            super().save_overload(signature, compiled)


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that is called from Python, on its first call."""
    dispatcher = numba.njit(**_NUMBA_OPTIONS, **options)(function)
    original_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_CACHE_DIRECTORY)
    try:
        with suppress(OSError, RuntimeError):  # numba raises RuntimeError if it can write to no cache directory.
            _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            dispatcher._cache = _OptionalCache(function)
    finally:
        numba.config.CACHE_DIR = original_directory
    return dispatcher


def compile_fastmath_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel whose sums may be reassociated for SIMD. Results are still reproducible on one CPU model."""
    return compile_kernel(function, fastmath={"reassoc"})


def compile_helper(function: Callable[..., Any]) -> Any:
    """Compile a function that is called only from kernels."""
    return numba.njit(no_cpython_wrapper=True, **_NUMBA_OPTIONS)(function)


def as_readonly(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a contiguous, read-only view, so that one compiled signature serves both arrays and memory maps."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
