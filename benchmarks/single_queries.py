"""Time single queries of NearestNeighbors and scikit-learn: python benchmarks/single_queries.py [ROWSxCOLUMNS ...]

The rows are synthetic float32 embeddings: unit vectors in clusters, whose variance decays over the dimensions. The two
indexes are fitted beforehand and take turns on each query. A time is the median over the queries of the best of three
calls, so that other load on the machine has little effect.
"""

import sys
import time

import numpy as np
from sklearn import neighbors

from knnpipe import NearestNeighbors

SHAPES = ("3000x512", "10000x256", "30000x768", "100000x128", "15000x1536")
K = 10
N_QUERIES = 10
N_REPEATS = 3


def make_embeddings(n_rows, n_features):
    rng = np.random.default_rng(n_rows)
    centers = rng.standard_normal((100, n_features), np.float32)
    rows = centers[rng.integers(len(centers), size=n_rows)] + rng.standard_normal((n_rows, n_features), np.float32)
    rows *= rng.permutation(np.arange(1, n_features + 1) ** -0.25)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def time_queries(indexes, queries):
    """Return the seconds per query of each index."""
    seconds = np.empty((N_REPEATS, len(queries), len(indexes)))
    for repeat, row, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        indexes[index].kneighbors(queries[row : row + 1])
        seconds[repeat, row, index] = time.perf_counter() - start
    return np.median(seconds.min(axis=0), axis=0)


def main():
    print("| rows × columns | metric | knnpipe, ms | scikit-learn, ms | ratio |\n|---|---|---|---|---|")
    for shape in sys.argv[1:] or SHAPES:
        n_rows, n_features = map(int, shape.split("x"))
        queries, rows = np.split(make_embeddings(N_QUERIES + n_rows, n_features), [N_QUERIES])
        for metric in ("l2", "cosine"):
            index = NearestNeighbors(K, metric).fit(rows)
            peer = neighbors.NearestNeighbors(n_neighbors=K, metric=metric).fit(rows)
            np.testing.assert_allclose(index.kneighbors(queries)[0], peer.kneighbors(queries)[0], atol=1e-5)
            own, other = 1000 * time_queries([index, peer], queries)
            print(
                f"| {n_rows:,} × {n_features:,} | {metric} | {own:.2f} | {other:.2f} | {other / own:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
