"""The exact search libraries that search.py compares with. `isolated` describes the constraints on this module."""

import os
import time

import faiss
from timing import time_call

THREADS = os.process_cpu_count()
ISOLATED_PEERS = {"pykdtree", "intelex", "intelex tree"}


def list_peers(metric, n_features):
    """Return the names of the peers that support a metric, and are competitive at ``n_features``."""
    names = ["faiss"]
    if metric != "dot":
        names += ["sklearn", "intelex"]
        if n_features <= 24:
            names += ["sklearn tree", "cKDTree"] + (["intelex tree", "pykdtree"] if metric != "l1" else [])
    return names


def load_peer(name, metric):
    """Import a peer, and return a function that indexes training rows and returns ``search(queries, k)``."""
    if name == "pykdtree":
        from pykdtree.kdtree import KDTree

        return lambda train: KDTree(train).query
    if name == "faiss":

        def build_flat_index(train):
            faiss_metric = {"l1": faiss.METRIC_L1, "l2": faiss.METRIC_L2}.get(metric, faiss.METRIC_INNER_PRODUCT)
            index = faiss.IndexFlat(train.shape[1], faiss_metric)
            index.add(train)
            return index.search

        return build_flat_index
    if name == "cKDTree":
        from scipy.spatial import cKDTree

        def build_scipy_tree(train):
            tree = cKDTree(train, balanced_tree=False, compact_nodes=False)
            return lambda queries, k: tree.query(queries, k, p=1 if metric == "l1" else 2, workers=THREADS)

        return build_scipy_tree
    if name.startswith("intelex"):
        from sklearnex.neighbors import NearestNeighbors
    else:
        from sklearn.neighbors import NearestNeighbors
    options = {
        "algorithm": "kd_tree" if name.endswith("tree") else "brute",
        "metric": "manhattan" if metric == "l1" else "euclidean",
    }
    return lambda train: NearestNeighbors(**options, n_jobs=THREADS).fit(train).kneighbors


def warm_up_peer(name, metric, train):
    """Return `load_peer` after one small search, so that loading libraries and starting threads are not timed."""
    build_index = load_peer(name, metric)
    build_index(train[:1000])(train[:100], 1)
    return build_index


def estimate_seconds(name, metric, train, queries):
    """Return the time to build a peer's index and search at k = 10, extrapolated from a few queries."""
    build_index = warm_up_peer(name, metric, train)
    start = time.perf_counter()
    search = build_index(train)
    build_seconds = time.perf_counter() - start
    sample = queries[: 40 if metric == "l1" and train.size > 2e7 else 400]
    return build_seconds + time_call(search, sample, 10) * len(queries) / len(sample)


def measure_seconds(name, metric, train, queries, k):
    """Return the time to build a peer's index and search, including normalization for cosine."""
    build_index = warm_up_peer(name, metric, train)

    def build_and_search():
        matrices = [train, queries]
        if metric == "cosine":
            matrices = [matrix.copy() for matrix in matrices]
            for matrix in matrices:
                faiss.normalize_L2(matrix)
        build_index(matrices[0])(matrices[1], k)

    return time_call(build_and_search)
