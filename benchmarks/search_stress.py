"""Measure the search's time on extreme data, parallel speedup and memory: python benchmarks/search_stress.py"""

import tracemalloc
from unittest.mock import patch

import datasets
import numpy as np
from timing import time_call

from knnpipe import find_neighbors
from knnpipe.neighbors import brute_force, index

rng = np.random.default_rng(0)
TRANSFORMS = {
    "offset 1e9": lambda x: x + 1e9,
    "heavy tails": lambda x: rng.standard_cauchy(x.shape),
    "columns from 1e-9 to 1e9": lambda x: x * np.geomspace(1e-9, 1e9, x.shape[1]),
    "scale 1e30": lambda x: x * 1e30,
    "scale 1e-30": lambda x: x * 1e-30,
    "5 tight clusters": lambda x: x[rng.integers(5, size=len(x))] + 1e-7 * x,
    "decreasing norms": lambda x: x * np.linspace(20, 1, len(x))[:, None],
}
METRICS = ("l1", "l2", "cosine", "dot")


def time_search(rows, n_queries, metric, threads=None):
    return time_call(find_neighbors, rows[:-n_queries], rows[-n_queries:], 10, metric, threads)


def print_relative_times():
    print("Time relative to the float64 scan of standard normal rows\n")
    print(f"| data | {' | '.join(METRICS)} |\n|---|---|---|---|---|")
    for n_features in (4, 64):
        rows = datasets.make_gaussian(42_000, n_features)
        with patch.object(index, "choose_strategy", lambda *_: brute_force.FloatScan):
            baseline = {metric: time_search(rows, 2000, metric) for metric in METRICS}
        for name, transform in TRANSFORMS.items():
            ratios = [time_search(transform(rows), 2000, metric) / baseline[metric] for metric in METRICS]
            print(f"| {name}, {n_features} columns | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


def print_speedup_and_memory():
    print("\n| data | speedup with two threads | working memory | limit |\n|---|---|---|---|")
    for name, rows, n_queries in (
        ("Fashion-MNIST", datasets.standardize(datasets.load_fashion_mnist()[0]), 10_000),
        ("1M × 20", datasets.make_gaussian(1_010_000, 20), 10_000),
        ("1M × 3", datasets.make_gaussian(1_250_000, 3), 250_000),
    ):
        serial, parallel = (min(time_search(rows, n_queries, "l2", threads) for _ in range(2)) for threads in (1, 2))
        train = rows[:-n_queries]
        tracemalloc.start()
        result = find_neighbors(train, rows[-n_queries:], 10)
        working_mb = (tracemalloc.get_traced_memory()[1] - 2 * result.indices.nbytes) / 1e6
        tracemalloc.stop()
        print(f"| {name} | {serial / parallel:.2f}× | {working_mb:.0f} MB | {train.nbytes / 2e6 + 200:.0f} MB |")


if __name__ == "__main__":
    print_relative_times()
    print_speedup_and_memory()
