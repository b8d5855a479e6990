import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from knnpipe.errors import SettingsError
from knnpipe.snakemake_support import jobs
from knnpipe.utils import system


@pytest.mark.parametrize(("cpus", "memory_mb", "expected"), [(2, 1, 2), (1, 300, 3), (99, 1, 1), (1, 9999, 1)])
def test_budget_admits_as_many_jobs_as_fit(monkeypatch, cpus, memory_mb, expected):
    monkeypatch.setattr(system, "get_cpu_limit", lambda: 4)
    monkeypatch.setattr(system, "get_memory_limit_mb", lambda: 1000)
    budget, barrier = jobs.MachineBudget(), threading.Barrier(expected, timeout=20)
    running, counts = set(), []

    def run_job(index):
        with budget.reserve(cpus, memory_mb):
            running.add(index)
            barrier.wait()
            counts.append(len(running))
            barrier.wait()
            running.remove(index)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run_job, range(12)))
    assert max(counts) == expected


@pytest.mark.parametrize(("error", "is_input_error"), [(SettingsError("a\nb"), True), (OSError("a\nb"), False)])
def test_logged_error_is_read_back_by_its_type(tmp_path, error, is_input_error):
    def raise_error():
        raise error

    with pytest.raises(jobs.JobFailed):
        jobs.run_with_log(raise_error, tmp_path / "job.log", "Input: x\n")
    assert bool(jobs.read_log_errors(tmp_path, 0, [jobs.INVALID_INPUT])) == is_input_error
    assert jobs.read_log_errors(tmp_path, 0, [jobs.INVALID_INPUT, jobs.FAILURE]).endswith("a\nb")
    assert not jobs.read_log_errors(tmp_path, float("inf"), [jobs.INVALID_INPUT, jobs.FAILURE])
