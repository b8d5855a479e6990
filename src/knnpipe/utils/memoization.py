"""A small thread-safe cache of results that are expensive and are requested by several jobs."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

import numpy as np


class ResultCache[T]:
    """Keep the ``max_size`` latest results. A thread that requests a result in progress waits for it."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[threading.Lock, list[T]]] = OrderedDict()

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            entry_lock, results = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
        with entry_lock:
            if not results:
                results.append(compute())
            return results[0]


def hash_arrays(arrays: Iterable[np.ndarray]) -> bytes:
    """Return a digest of the arrays' shapes, dtypes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape} {array.dtype}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
