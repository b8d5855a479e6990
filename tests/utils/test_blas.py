from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from knnpipe.utils import blas


def get_blas_limits():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.parametrize("first_to_exit", [0, 1])
def test_one_thread_restores_the_limits_after_overlapping_threads(first_to_exit):
    blas.import_library("scipy.linalg")
    with threadpool_limits(3), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        users = [(thread, blas.limit_threads()) for thread in (first, second)]
        for thread, context in users:
            thread.submit(context.__enter__).result()
        for thread, context in (users[first_to_exit], users[1 - first_to_exit]):
            assert thread.submit(get_blas_limits).result() == {1}
            thread.submit(context.__exit__, None, None, None).result()
        assert get_blas_limits() == {3}
