import gzip

import numpy as np
import pandas as pd
import pytest

from knnpipe.config.data import DataConfig
from knnpipe.snakemake_support.resources import estimate_reading
from knnpipe.utils import system


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000000000\n",
            "sys/fs/cgroup/cpu.max": "50000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000000\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_a_containers_limits_are_the_budget(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (system.get_cpu_limit(tmp_path), system.get_memory_limit_mb(tmp_path)) == (1, 800)


def test_a_slurm_allocation_is_the_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    assert system.get_memory_limit_mb(tmp_path) == 838


def test_parquet_is_sized_by_its_values_regardless_of_compression(tmp_path):
    flags = pd.DataFrame(np.zeros((40_000, 300), np.int8)).add_prefix("x")
    flags.to_parquet(tmp_path / "flags.parquet")
    extra = (
        estimate_reading([tmp_path / "flags.parquet"], DataConfig(data="any", target="y")).mem_mb
        - estimate_reading([], DataConfig(data="any", target="y")).mem_mb
    )
    assert extra * 1e6 > 20 * flags.size


def estimate_reading_memory(path):
    return estimate_reading([path], DataConfig(data="any", target="y")).mem_mb


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.libsvm", b"1 3:0.5 10000:1\n"),
        ("a.svm.gz", b"-1\tqid:2 10000:1e-3\r\n"),
        ("no_extension", b"+1 3:0.5 7:1 10000:1 # comment\n"),
        ("a.arff", b"{3 0.5, 10000 yes}\n"),
    ],
)
def test_sparse_file_is_sized_by_its_dense_matrix(tmp_path, name, row):
    content = row * 30_000
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    measured_mb = 5040  # The peak of reading a libsvm file of this shape.
    assert measured_mb < estimate_reading_memory(tmp_path / name) < 2 * measured_mb


@pytest.mark.parametrize("content", [b"1 999999999:1\n" * 1000, b"1,2\n" * 1000, b""])
def test_dense_empty_or_oversized_file_requests_little_memory(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    assert estimate_reading_memory(tmp_path / "data") < 1000
