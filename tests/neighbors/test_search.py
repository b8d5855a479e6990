"""`find_neighbors` against a NumPy reference, for every strategy."""

import os
import platform
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from knnpipe import KnnpipeError, find_neighbors
from knnpipe.neighbors import brute_force, index, inverted_file, sketches
from knnpipe.neighbors.brute_force import FloatScan, QuantizedScan
from knnpipe.neighbors.inverted_file import InvertedFile
from knnpipe.neighbors.kd_tree import KDTreeSearch
from knnpipe.utils.jit import CPU_FEATURES

# Each transforms a standard normal matrix x.
DISTRIBUTIONS = {
    "gaussian": lambda rng, x: x,
    "large offset": lambda rng, x: x + 1.7e9,
    "heavy tails": lambda rng, x: rng.standard_cauchy(x.shape) ** 3,
    "mixed column scales": lambda rng, x: x * 10.0 ** rng.integers(-12, 12, x.shape[1]),
    "mixed row scales": lambda rng, x: x * 10.0 ** rng.integers(-30, 31, (len(x), 1)),
    "scale 1e30": lambda rng, x: x * 1e30,
    "scale 1e-30": lambda rng, x: x * 1e-30,
    "underflowing squares": lambda rng, x: x * 1e-162,
    "clusters": lambda rng, x: x[rng.integers(0, 4, len(x))] + 1e-9 * x,
    "decreasing norms": lambda rng, x: x[np.argsort(-np.abs(x).sum(axis=1))],
    "integers": lambda rng, x: np.round(x),
    "sparse": lambda rng, x: (x > 1.5).astype(float),
    "low rank": lambda rng, x: x[:, :2] @ rng.normal(size=(x[:, :2].shape[1], x.shape[1])) + 1e-3 * x,
    "constant": lambda rng, x: x * 0,
}


@contextmanager
def force_strategy(strategy):
    with (
        patch.object(index, "choose_strategy", lambda *_: strategy),
        patch.multiple(inverted_file, _LEAF_SIZE=40, _MIN_EXPLAINED_VARIANCE=0),
    ):
        yield


def list_supported_strategies(n_features, metric):
    tree = [KDTreeSearch] if n_features <= 8 and metric != "dot" else []
    quantized = [QuantizedScan, InvertedFile] if metric in ("l1", "l2", "cosine", "dot") else []
    return [FloatScan, *tree, *quantized]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    n_rows=st.sampled_from([5, 33, 64, 65, 700, 3000]),
    n_features=st.sampled_from([1, 2, 3, 7, 8, 9, 20, 67]),
    k=st.sampled_from([1, 2, 10, 50, 500]),
    metric=st.sampled_from(["l1", "l2", "cosine", "dot", "chebyshev", "l1.5", "l7"]),
)
def test_every_strategy_matches_reference(distribution, seed, n_rows, n_features, k, metric):
    rng = np.random.default_rng(seed)
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(n_rows + 13, n_features)))
    train, queries, k = rows[:n_rows], np.vstack([rows[n_rows:], rows[:3]]), min(k, n_rows)
    expected_indices, expected_distances = reference.find_neighbors(train, queries, k, metric)
    results = []
    for strategy in list_supported_strategies(n_features, metric):
        with force_strategy(strategy):
            results.append(find_neighbors(train, queries, k, metric))
        assert_array_equal(results[-1].indices, results[0].indices)
    if metric in ("l1.5", "l7"):  # The rounding of pow differs between libraries.
        assert_allclose(results[0].distances, expected_distances, rtol=1e-13)
    else:
        assert_array_equal(results[0].distances, expected_distances)
        assert_array_equal(results[0].indices, expected_indices)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 2**32),
    n_features=st.sampled_from([33, 64, 125]),
    k=st.sampled_from([1, 10, 200]),
    metric=st.sampled_from(["l1", "l2", "cosine"]),
    has_leaves=st.booleans(),
)
def test_sketch_filter_matches_reference(distribution, seed, n_features, k, metric, has_leaves):
    rng = np.random.default_rng(seed)
    rows = DISTRIBUTIONS[distribution](rng, rng.normal(size=(1413, n_features)))
    train, queries = rows[:1400], np.vstack([rows[1400:], rows[:3], rows[:2] * 1e40])
    with (
        force_strategy(InvertedFile),
        patch.object(inverted_file, "_MIN_EXPLAINED_VARIANCE", 0 if has_leaves else 2),
        patch.multiple(sketches, _MIN_FEATURES=0, _MAX_RELATIVE_COST=np.inf),
    ):
        result = find_neighbors(train, queries, k, metric)
    expected_indices, expected_distances = reference.find_neighbors(train, queries, k, metric)
    assert_array_equal(result.distances, expected_distances)
    assert_array_equal(result.indices, expected_indices)


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine", "dot"])
@pytest.mark.parametrize("shape", [(40_000, 3), (20_000, 8), (9000, 12), (2500, 300)])
def test_result_is_independent_of_thread_count(shape, metric):
    rng = np.random.default_rng(1)
    train, queries = rng.normal(size=shape), rng.normal(size=(1100, shape[1]))
    serial, parallel = (find_neighbors(train, queries, 20, metric, threads) for threads in (1, 3))
    assert_array_equal(serial.indices, parallel.indices)
    assert_array_equal(serial.indices[::100], reference.find_neighbors(train, queries[::100], 20, metric)[0])


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine"])
def test_inverted_file_skips_90_percent_of_leaves_on_low_rank_data(metric):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(61_500, 3)) @ rng.normal(size=(3, 30)) + 0.01 * rng.normal(size=(61_500, 30))
    with patch.object(inverted_file, "scan_leaves", wraps=inverted_file.scan_leaves) as scan_leaves:
        result = find_neighbors(rows[1500:], rows[:1500], 10, metric)
    n_visits = sum(call.args[0].queries.states["n_leaf_visits"].sum() for call in scan_leaves.call_args_list)
    n_leaves = len(scan_leaves.call_args.args[1].boxes)
    assert 0 < n_visits / (1500 * n_leaves) < 0.1
    assert_array_equal(result.indices[::150], reference.find_neighbors(rows[1500:], rows[:1500:150], 10, metric)[0])


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine", "dot"])
def test_quantized_filter_has_few_false_positives(metric):
    rng = np.random.default_rng(0)
    with patch.object(brute_force, "scan_rows", wraps=brute_force.scan_rows) as scan_rows:
        find_neighbors(rng.normal(size=(20_000, 40)), rng.normal(size=(100, 40)), 10, metric)
    n_false_positives = sum(call.args[0].queries.states["n_false_positives"].sum() for call in scan_rows.call_args_list)
    assert 0 < n_false_positives / 100 < 60


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU names are specific to x86")
@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        ("skylake-avx512", "sse2 avx2 fma avx512f avx512bw avx512dq avx512vl"),
        ("alderlake", "sse2 avx2 fma avxvnni"),
        ("haswell", "sse2 avx2 fma"),
        ("generic", ""),
    ],
)
@pytest.mark.slow
def test_every_instruction_set_is_exact(cpu, features):
    if not set(features.split()) <= CPU_FEATURES:
        pytest.skip(f"this CPU cannot run {cpu} code")
    flags = ",".join(f"+{feature}" for feature in features.split())
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "matches_reference or few_false_positives"]
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": flags}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.slow
def test_kernel_cache_has_one_directory_per_cpu(tmp_path):
    def search_and_list_cache(**cpu_variables):
        code = "import knnpipe; knnpipe.find_neighbors([[0], [5]], [[4]], 1)"
        env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), **cpu_variables}
        subprocess.check_call([sys.executable, "-c", code], env=env)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    host_files = search_and_list_cache()
    all_files = search_and_list_cache(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    generic_files = all_files.keys() - host_files.keys()
    assert host_files
    assert host_files.items() < all_files.items()
    assert not {path.parent for path in host_files} & {path.parent for path in generic_files}
    assert search_and_list_cache() == all_files


@pytest.mark.slow
def test_search_works_without_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    code = "import knnpipe; print(knnpipe.find_neighbors([[0], [5]], [[4]], 1).indices)"
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "[[1]]\n"


def test_distances_match_worked_example():
    assert find_neighbors([[0, 100]], [[5, 1]], 1, "euclidean").distances[0, 0] == pytest.approx(99.126, abs=5e-4)
    assert find_neighbors([[0, 100]], [[5, 1]], 1, "manhattan").distances[0, 0] == 104


def test_cosine_is_half_squared_l2_on_unit_vectors():
    rows = np.random.default_rng(0).normal(size=(50, 4))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    l2, cosine = (find_neighbors(rows[5:], rows[:5], 9, metric).distances for metric in ("l2", "cosine"))
    assert_allclose(l2**2, 2 * cosine)


def test_haversine_returns_great_circle_distance_in_km():
    result = find_neighbors([[0, 90], [0, -179]], [[0, 179]], 2, "haversine")
    assert_allclose(result.distances, [np.radians([2, 89]) * 6371.0088])


def test_large_offset_loses_no_precision():
    result = find_neighbors(1.7e9 + np.array([[0], [3], [10]]), [[1.7e9 + 9]], 3)
    assert result.distances.tolist() == [[1, 6, 9]]


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine", "l3"])
def test_identical_rows_have_zero_distance(metric):
    rows = np.random.default_rng(0).normal(size=(200, 20))
    assert not find_neighbors(rows, rows.copy(), 1, metric).distances.any()


def test_cosine_handles_zero_and_parallel_vectors():
    result = find_neighbors([[0, 0], [0.3, 0.7], [-1, 0]], [[0, 0], [0.9, 2.1]], 2, "cosine")
    assert result.distances.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_large_matrix_is_not_copied_to_float64(dtype):
    train = np.random.default_rng(0).integers(0, 255, (90_000, 100), np.uint8).astype(dtype)
    find_neighbors(train, train[:2], 3)  # Compile before tracing allocations.
    tracemalloc.start()
    result = find_neighbors(train, train[:1000], 3)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < train.size * 4
    assert_array_equal(result.indices[:3], reference.find_neighbors(train, train[:3], 3, "l2")[0])


def test_zero_queries_return_empty_arrays():
    assert find_neighbors(np.eye(3), np.empty((0, 3)), 2).indices.shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 2}, r"k=2 .* training rows \(1\)"),
        ({"k": 0}, "k=0 must be an integer from 1"),
        ({"k": 0.5}, "must be an integer"),
        ({"train": [[np.nan]]}, "train must contain only finite"),
        ({"train": [[1e151]]}, r"norm above 1e\+150"),
        ({"queries": [[np.inf]]}, "queries must contain only finite"),
        ({"queries": [[1.0, 2.0]]}, "queries has 2 columns, but train has 1"),
        ({"train": [1.0]}, "must be 2-dimensional"),
        ({"train": np.empty((1, 0))}, "at least one column"),
        ({"train": np.empty((0, 1))}, "at least one row"),
        ({"train": [["a"]]}, "matrix of real numbers"),
        ({"train": [[1j]]}, "complex values"),
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"metric": "l0.5"}, "p from 1"),
        ({"metric": "gower"}, "requires column types"),
        ({"metric": "haversine"}, "two columns"),
        ({"metric": "haversine", "train": [[91, 0]]}, "-90 to 90"),
        ({"threads": 0}, "threads=0 must be"),
    ],
)
def test_invalid_input_raises_descriptive_error(arguments, message):
    with pytest.raises(KnnpipeError, match=message):
        find_neighbors(**{"train": [[1.0]], "queries": [[1.0]], "k": 1} | arguments)
