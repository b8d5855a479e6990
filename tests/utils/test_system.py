import pytest

from knnpipe.utils.system import count_available_cpus, get_default_threads, map_blocks


@pytest.mark.parametrize("threads", [1, 4])
def test_map_blocks_returns_results_in_order(threads):
    assert map_blocks(lambda start, stop: (start, stop), 7, 3, threads) == [(0, 3), (3, 6), (6, 7)]


@pytest.mark.parametrize("threads", [1, 4])
def test_map_blocks_raises_the_error_of_the_first_failing_block(threads):
    def reject_later_blocks(start, stop):
        if start >= 2:
            raise ValueError(f"block {start}")

    with pytest.raises(ValueError, match="block 2$"):
        map_blocks(reject_later_blocks, 100, 1, threads)


@pytest.mark.parametrize(("value", "is_single_thread"), [("1", True), ("1,4", True), ("0", False), ("99999", False)])
def test_default_threads_follow_omp_num_threads(monkeypatch, value, is_single_thread):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_default_threads() == (1 if is_single_thread else count_available_cpus())
