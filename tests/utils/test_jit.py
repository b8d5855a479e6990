import errno
from unittest.mock import Mock

from numba.core.caching import IndexDataCacheFile

from knnpipe.utils import jit


def add_one(number):
    return number + 1


def test_kernel_runs_when_the_cache_disk_is_full(tmp_path, monkeypatch):
    open_for_write = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", open_for_write)
    monkeypatch.setattr(jit, "_CACHE_DIRECTORY", tmp_path)
    assert jit.compile_kernel(add_one)(1) == 2
    assert open_for_write.called


def test_kernel_is_loaded_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_CACHE_DIRECTORY", tmp_path)
    jit.compile_kernel(add_one)(1)
    reloaded = jit.compile_kernel(add_one)
    assert reloaded(1) == 2
    assert reloaded.stats.cache_hits.total() == 1
