"""Estimates of each job's threads, memory and time. The assumed speeds are several times below those measured."""

import math
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

lazy from pyarrow import memory_map, parquet

from knnpipe.config.data import DataConfig
from knnpipe.model_selection.plan import Plan
from knnpipe.models import NEIGHBOR_MODELS
from knnpipe.snakemake_support.experiment import Experiment
from knnpipe.utils.limits import check_size
from knnpipe.utils.storage import expand_path, list_files
lazy from knnpipe.io.compression import open_decompressed

# For Python, its libraries, and compiling the kernels.
_BASE_MB = 700
_BASE_MINUTES = 5
_MAX_THREADS = 8
_BYTES_PER_PARQUET_VALUE = 3  # As text, since all formats are sized as CSV.
_MIN_LARGE_FILE_BYTES = 1e8
# The last column index in a row of libsvm (`1 4:0.5 9:2`) or of sparse ARFF (`{4 0.5, 9 2}`).
_SPARSE_ROW = re.compile(rb"\n(?:[-+.\deE]+[ \t](?:.*[ \t])?(\d+):|\{(?:.*, *)?(\d+) )")


class ResourceEstimate(NamedTuple):
    threads: int = 1
    mem_mb: int = _BASE_MB
    runtime: int = _BASE_MINUTES


def _add_overhead(memory_bytes: float, seconds: float, threads: int = 1) -> ResourceEstimate:
    minutes = math.ceil(seconds / threads / 60)
    return ResourceEstimate(threads, _BASE_MB + math.ceil(memory_bytes / 1e6), _BASE_MINUTES + minutes)


def _get_decompressed_size(path: Path) -> int:
    suffix = path.suffix.lower()
    with suppress(OSError, ValueError, zipfile.BadZipFile):  # The reader reports an invalid file.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return sum(member.file_size for member in archive.infolist())
        if suffix in (".parquet", ".pq"):
            footer = parquet.read_metadata(memory_map(os.fsencode(path)))
            groups = map(footer.row_group, range(footer.num_row_groups))
            stored = sum(group.total_byte_size for group in groups)
            return int(max(footer.num_rows * footer.num_columns * _BYTES_PER_PARQUET_VALUE, stored // 2))
        return path.stat().st_size * (3 if suffix in (".gz", ".bz2", ".xz", ".zst") else 1)
    return 0


@cache
def _estimate_dense_size(path: Path, size: int) -> int:
    """Return the bytes that a sparse text file would have as CSV, from its first 16 MiB. Otherwise return size."""
    with (
        suppress(Exception),
        open_decompressed(path) as stream,
    ):  # The reader reports an invalid or oversized file.
        sample = stream.read(2**24)
        indices = [int(libsvm or arff) for libsvm, arff in _SPARSE_ROW.findall(sample)]
        row_count = int(len(indices) * max(size / len(sample), 1))
        check_size(path.name, row_count, max(indices, default=0))
        return max(size, len("0,") * row_count * max(indices, default=0))
    return size


def estimate_reading(files: Iterable[str], config: DataConfig) -> ResourceEstimate:
    """Return the estimate for `prepare` and `folds`, from the files' sizes, footers and first rows."""
    size = sum(_estimate_dense_size(part, _get_decompressed_size(part)) for file in files for part in list_files(file))
    return _add_overhead(
        10 * size * (config.lags or 1) * config.horizon, size / 5e6, 2 if size > _MIN_LARGE_FILE_BYTES else 1
    )


def is_large_file(path: str) -> bool:
    """Return whether a data file is so large that voting on its neighbors is too slow for a login node."""
    return sum(map(_get_decompressed_size, list_files(expand_path(path)))) > _MIN_LARGE_FILE_BYTES


@cache
def estimate_job(rule: str, plan: Plan) -> ResourceEstimate:
    """Return the estimate for a rule that follows `folds`."""
    data, max_k = plan.metadata, plan.grid.max_k
    n_embedded = min(3 * data.n_encoded_features, 256) if len(plan.grid.neighbor_models) > 1 else 0
    matrix_bytes = 8.0 * data.n_rows * max(data.n_encoded_features, n_embedded)
    n_queries = data.max_validation_rows
    probability_bytes = 100.0 * min(len(data.classes), max_k if rule == "knn_run" and not n_embedded else math.inf)
    if rule == "knn_run":
        vote_costs = [NEIGHBOR_MODELS[model].vote_cost for model in plan.grid.neighbor_models]
        embedding_bytes = 4.0 * data.n_rows * (n_embedded and n_embedded + 2 * len(data.classes))
        memory = embedding_bytes + n_queries * (200 + probability_bytes + 32 * max_k)
        return _add_overhead(memory, n_queries * max_k * max(len(plan.config.grid.weights), *vote_costs) / 1e7)
    if rule in ("recipe", "baseline"):
        memory = 3.5 * matrix_bytes + min(1e4 * data.n_rows, 6e8) + n_queries * (200 + probability_bytes)
        return _add_overhead(memory, 60 + matrix_bytes * data.n_encoded_features / 1e10)
    if rule == "analyse":
        memory = 3e4 * 8 * data.n_encoded_features + n_queries * (200 + 32 * max_k) + 200 * data.n_rows
        return _add_overhead(memory, 60 + data.n_rows * max_k / 1e7)
    if rule == "search":  # It holds one chunk of the queries at a time.
        n_queries, n_copies, cost = n_queries // plan.search_size.n_chunks, 1.5, plan.search_size.cost
        # Concurrent jobs waste less than threads do, so only a long search or one of a few gets several threads.
        max_threads = max(cost / 5e11, _MAX_THREADS / len(plan.grid.distances) / len(plan.all_folds))
    else:  # The refit's search is about twice a fold's.
        n_queries, n_copies, cost, max_threads = 2 * n_queries, 3.5, 2 * plan.search_size.cost, _MAX_THREADS
    memory = n_copies * matrix_bytes + 150 * data.n_rows + n_queries * (80 * max_k + 3 * probability_bytes)
    threads = math.ceil(min(cost / 2e10, max_threads, _MAX_THREADS))
    return _add_overhead(memory, cost / 5e9 + matrix_bytes / 1e8, threads)


def estimate_resources(rule: str, experiment: Experiment) -> ResourceEstimate:
    """Return the estimate for a job. Snakemake asks again when its inputs exist, and the data's size is known."""
    if rule in ("prepare", "folds"):
        return estimate_reading(experiment.data_files.values(), experiment.config.data)
    plan = experiment.find_plan()
    return estimate_job(rule, plan) if plan else ResourceEstimate()
