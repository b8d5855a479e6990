"""Compare the time of find_neighbors with that of its peers: python benchmarks/search.py [PATTERN] [--peers a,b]

Every time includes building the index, and is the best of three runs if a run takes under a second. Peers get float32
(cosine as l2 or the inner product of normalized rows), and each of their exact algorithms is tried. A pilot run on a
few queries excludes the peers that are more than three times slower than the fastest.
"""

import argparse
import re

import datasets
import numpy as np
from datasets import load_wide_matrix, standardize
from isolated import call_isolated
from search_peers import ISOLATED_PEERS, THREADS, estimate_seconds, list_peers, measure_seconds
from timing import time_call

from knnpipe import find_neighbors

# name: (loader, the number of final rows that are queries, metrics)
CASES = {
    "fashion raw": (lambda: datasets.load_fashion_mnist()[0][:64_000].astype(float), 4000, "l2 cosine dot l1"),
    "fashion standardized": (lambda: standardize(datasets.load_fashion_mnist()[0][:64_000]), 4000, "l2 cosine dot l1"),
    "digits raw": (lambda: load_wide_matrix("digits")[:64_000], 4000, "l2 cosine l1"),
    "digits standardized": (lambda: standardize(load_wide_matrix("digits")[:64_000]), 4000, "l2 cosine l1"),
    "sentences": (lambda: load_wide_matrix("sentences"), 4000, "l2 cosine l1"),
    "spectra raw": (lambda: load_wide_matrix("spectra"), 4000, "l2 cosine l1"),
    "spectra standardized": (lambda: standardize(load_wide_matrix("spectra")), 4000, "l2 cosine l1"),
    "gaussian 50k x 200": (lambda: datasets.make_gaussian(55_000, 200), 5000, "l2"),
    "gaussian 50k x 100": (lambda: datasets.make_gaussian(55_000, 100), 5000, "l2 cosine"),
    "gaussian 50k x 300": (lambda: datasets.make_gaussian(55_000, 300), 5000, "l2 cosine"),
    "gaussian 50k x 1000": (lambda: datasets.make_gaussian(54_000, 1000), 4000, "l2 cosine"),
    "letters": (datasets.load_letters, 4000, "l2 l1"),
    "adult one-hot": (datasets.load_adult, 6500, "l2 l1"),
    "diamonds, 7 columns": (datasets.load_diamonds, 4000, "l2 l1"),
    "housing": (datasets.load_housing, 4000, "l2 l1"),
    "fashion, 32 components": (lambda: datasets.load_fashion_components(32), 14_000, "l2"),
    "5 factors, 300k x 16": (lambda: datasets.make_low_rank(375_000, 16), 75_000, "l2"),
    "5 factors, 300k x 64": (lambda: datasets.make_low_rank(375_000, 64), 75_000, "l2"),
    "gaussian 80k x 10": (lambda: datasets.make_gaussian(90_000, 10), 10_000, "l2 l1"),
    "gaussian 80k x 24": (lambda: datasets.make_gaussian(90_000, 24), 10_000, "l2 l1"),
    "gaussian 80k x 64": (lambda: datasets.make_gaussian(85_000, 64), 5000, "l2 l1"),
    "gaussian 1M x 1": (lambda: datasets.make_gaussian(1_100_000, 1), 100_000, "l2 l1"),
    "gaussian 1M x 3": (lambda: datasets.make_gaussian(1_100_000, 3), 100_000, "l2 l1"),
    "gaussian 1M x 8": (lambda: datasets.make_gaussian(1_020_000, 8), 20_000, "l2 l1"),
    "gaussian 80k x 3": (lambda: datasets.make_gaussian(84_000, 3), 4000, "l2 l1"),
    "gaussian 80k x 5": (lambda: datasets.make_gaussian(100_000, 5), 20_000, "l2 l1"),
    "gaussian 80k x 8": (lambda: datasets.make_gaussian(84_000, 8), 4000, "l2 l1"),
    "gaussian 10k x 2": (lambda: datasets.make_gaussian(12_500, 2), 2500, "l2 l1"),
    "skin": (datasets.load_skin, 49_000, "l2 l1"),
}


def time_peers(timer, names, *args):
    """Return ``timer(name, *args)`` for each peer, evaluated in the environment that has the peer."""
    return {name: call_isolated(timer, name, *args) if name in ISOLATED_PEERS else timer(name, *args) for name in names}


def compare_search(case, train, queries, metric, requested_peers, k_values):
    """Print one table row: the fastest peer's time divided by knnpipe's, for each of ``k_values``."""
    peer_data = train.astype(np.float32), queries.astype(np.float32)
    find_neighbors(train, queries[:1000], 1, metric)  # Compile the kernels.
    names = [name for name in list_peers(metric, train.shape[1]) if not requested_peers or name in requested_peers]
    estimates = time_peers(estimate_seconds, names, metric, *peer_data)
    names = [name for name in names if estimates[name] < 3 * min(estimates.values()) + 0.1]
    speedups = []
    for k in k_values:
        peer_seconds = time_peers(measure_seconds, names, metric, *peer_data, k)
        fastest = min(peer_seconds, key=peer_seconds.get)
        seconds = time_call(find_neighbors, train, queries, k, metric, THREADS)
        speedups.append(f"{peer_seconds[fastest] / seconds:.1f}×")
    print(f"| {case} | {metric} | {' | '.join(speedups)} | {seconds:.3f} | {fastest} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for 'case metric'")
    parser.add_argument("--peers", type=lambda names: names.split(","))
    parser.add_argument("--k", type=int, nargs="+", default=[1, 10, 50])
    parser.add_argument("--queries", type=int, help="the number of queries, in place of each case's own")
    options = parser.parse_args()
    k_columns = " | ".join(f"K = {k}" for k in options.k)
    print(f"| data | metric | {k_columns} | knnpipe's seconds at the last K | fastest peer |")
    for case, (load, n_queries, metrics) in CASES.items():
        metrics = [metric for metric in metrics.split() if re.search(options.pattern, f"{case} {metric}")]
        try:
            rows = np.ascontiguousarray(load()) if metrics else None
        except FileNotFoundError as error:
            print(f"| {case} | skipped: {error.filename} does not exist |")
            continue
        for metric in metrics:
            compare_search(
                case, rows[:-n_queries], rows[-n_queries:][: options.queries], metric, options.peers, options.k
            )


if __name__ == "__main__":
    main()
