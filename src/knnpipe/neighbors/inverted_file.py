"""An exact inverted file, for data of low intrinsic dimension.

The rows are projected to `MAX_FEATURES` dimensions and partitioned by a k-d tree, whose leaves are the inverted lists.
The projection is non-expansive: its directions are orthonormal for l2 and cosine, and for l1 each feature is added to
or subtracted from exactly one coordinate. So for every row x in a leaf,

    distance(q, x) ≥ distance(projection of q, bounding box of the leaf) − rounding error,

and a query skips the leaves for which that bound exceeds its ``max_distance``. Unlike FAISS's IVF indexes, there is no
``nprobe``: every other leaf is scanned.

Queries are sorted by their own leaf, and batched. A query scans its own leaf first, which gives it a small
``max_distance``, then the adjacent leaves, and then the rest. Each leaf is scanned for many queries at once.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knnpipe.neighbors.brute_force import MAX_BATCH_QUERIES, QuantizedScan, QueryBatch, Scan, scan_range, shuffle_points
from knnpipe.neighbors.candidates import SEARCHING, QueryBlock, rerank, write_matches
from knnpipe.neighbors.distance import COSINE_EPSILON, Points, take_rows
from knnpipe.neighbors.kd_tree import LEFT_CHILD, MAX_FEATURES, START, build_tree, locate_vectors, sort_by_position
from knnpipe.neighbors.metrics import COSINE, L1, L2
from knnpipe.neighbors.microkernels import SIMD_QUERIES
from knnpipe.neighbors.sketches import Sketches, compute_sketches, fit_sketcher
from knnpipe.utils.jit import as_readonly, compile_fastmath_kernel, compile_helper, compile_kernel
from knnpipe.utils.system import map_blocks

_SAMPLE_SIZE = 512
_LEAF_SIZE = 384
_MIN_EXPLAINED_VARIANCE = 0.5  # Below this fraction, the projection prunes too few leaves.
_ROUNDING_PER_FEATURE = 2e-15  # Bounds the rounding error of a projection, relative to the vector's norm.
_N_ADJACENT_LEAVES = 2  # On each side of a query's own leaf.


class Leaves(NamedTuple):
    offsets: np.ndarray  # (n_leaves + 1,): leaf i covers the positions offsets[i]:offsets[i + 1].
    boxes: np.ndarray  # (n_leaves, 2, MAX_FEATURES): the lower and upper corners, widened by the rounding errors.


class ProjectedQueries(NamedTuple):
    """The projections of a query block. Radii and box distances are squared unless the metric is l1."""

    coordinates: np.ndarray  # (MAX_FEATURES, n_queries)
    errors: np.ndarray
    own_leaves: np.ndarray
    radii: np.ndarray  # The largest box distance at which a leaf must be scanned.
    box_distances: np.ndarray  # Scratch.


class InvertedFile(QuantizedScan):
    """A `QuantizedScan` with sketches and leaf pruning, for enough queries to amortize building them.

    A sketch is a low-dimensional projection of a row (see `sketches`). Each of the two is used only if a sample
    shows that it is effective.
    """

    def __init__(self, points: Points, norms: np.ndarray, threads: int) -> None:
        self.threads = threads
        self.sketcher = fit_sketcher(points)
        sketches = None if self.sketcher is None else compute_sketches(points, self.sketcher, threads)
        source, errors = _get_projection_source(points, norms, sketches)
        self.directions = fit_directions(source)
        if self.directions is None:
            points = shuffle_points(points)
        else:
            points = points._replace(rows=self._build_leaves(source, errors, self.directions))
        self._build_codes(points, sketches, threads)

    def _build_leaves(self, source: Points, errors: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Set `tree` and `leaves`, and return the rows in leaf order. ``errors`` is indexed by row."""
        projections = as_readonly(_project_points(source, directions, self.threads))
        order = np.arange(len(projections), dtype=np.int32)
        projected = Points(projections, np.empty(0), order, np.empty(0, np.int32), L2, 0.0)
        tree = build_tree(projected, self.threads, _LEAF_SIZE)
        rows = source.rows[order]
        nodes = np.zeros(1, int)
        while (children := tree.nodes[nodes, LEFT_CHILD]).any():  # Replace each inner node by its children.
            nodes = np.concatenate([nodes[children == 0], children[children > 0], children[children > 0] + 1])
        nodes = nodes[np.argsort(tree.nodes[nodes, START])]
        starts = tree.nodes[nodes, START].astype(np.int64)
        margins = np.maximum.reduceat(errors[rows], starts)
        boxes = tree.boxes[nodes] + margins[:, None, None] * np.array([[-1], [1]])
        self.tree = tree._replace(columns=np.empty((0, 0)))
        self.leaves = Leaves(np.append(starts, len(order)), boxes)
        return rows

    def _locate_queries(self, source: Points) -> tuple[np.ndarray, np.ndarray]:
        """Return the projections of the queries or their sketches, and their positions in the tree."""
        assert self.directions is not None
        projections = _project_points(source, self.directions, 1)
        positions = np.empty(len(projections), np.int64)
        locate_vectors(self.tree, projections, False, positions)
        return projections, positions

    def order_queries(self, queries: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
        """Sort the queries by their own leaf, so that those of a batch scan the same leaves."""

        def locate_block(start: int, stop: int) -> np.ndarray:
            vectors = queries[query_indices[start:stop]].astype(np.float64, copy=False)
            if self.points.metric == COSINE:
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-150)
            points, sketches = self._prepare_queries(vectors)
            return self._locate_queries(points if sketches is None else sketches.points)[1]

        if self.directions is None:
            return query_indices
        positions = map_blocks(locate_block, len(query_indices), 2**19 // queries.shape[1] + 1, self.threads)
        return sort_by_position(query_indices, np.concatenate(positions))

    def search_block(self, block: QueryBlock) -> None:
        if self.directions is None:
            super().search_block(block)
            return
        n_queries = len(block.norms)
        queries, sketches = self._prepare_queries(block.vectors)
        scan = self._prepare_scan(block, queries, sketches)
        source, errors = _get_projection_source(queries, block.norms, sketches)
        projections, positions = self._locate_queries(source)
        own_leaves = np.searchsorted(self.leaves.offsets, positions, "right") - 1
        coordinates = np.ascontiguousarray(projections.T)
        projected = ProjectedQueries(coordinates, errors, own_leaves, np.full(n_queries, np.inf), np.empty(n_queries))
        batch_size = min(n_queries, MAX_BATCH_QUERIES) + SIMD_QUERIES
        codes = np.zeros((batch_size, scan.queries.codes.shape[1]), np.uint8)
        padding_batch = QueryBatch(np.zeros(batch_size, np.int64), codes, block.states[-1:].repeat(batch_size))
        scan_leaves(scan, self.leaves, projected, padding_batch, np.empty((2, MAX_FEATURES)))


def fit_directions(points: Points) -> np.ndarray | None:
    """Return a non-expansive projection of shape (MAX_FEATURES, n_features), or None if it explains too little."""
    if points.metric not in (L1, L2, COSINE):
        return None
    rng = np.random.default_rng(0)
    sample = take_rows(points, points.rows[rng.integers(len(points.rows), size=_SAMPLE_SIZE)])
    sample -= sample.mean(axis=0)
    sample /= np.abs(sample).max() or 1
    n_features = sample.shape[1]
    if n_features <= MAX_FEATURES:
        basis = np.eye(n_features)
    else:  # Approximate the principal components by subspace iteration.
        basis = np.linalg.qr(rng.normal(size=(n_features, MAX_FEATURES))).Q
        for _ in range(4):
            basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    if points.metric == L1:  # Assign each feature, with a sign, to the component on which it has the largest loading.
        loadings = basis * (sample @ basis).std(axis=0) ** 0.5
        basis = np.sign(basis) * (np.abs(loadings).argmax(axis=1)[:, None] == np.arange(basis.shape[1]))
        explained = np.abs(sample @ basis).sum() / (np.abs(sample).sum() or 1)
    else:
        explained = ((sample @ basis) ** 2).sum() / ((sample**2).sum() or 1)
    if explained < _MIN_EXPLAINED_VARIANCE:
        return None
    return as_readonly(np.pad(basis.T, ((0, MAX_FEATURES - basis.shape[1]), (0, 0))))


def _get_projection_source(points: Points, norms: np.ndarray, sketches: Sketches | None) -> tuple[Points, np.ndarray]:
    """Return the vectors to project, which are the sketches if any, and a bound on each projection's error."""
    if sketches is not None:
        return sketches.points, 2 * sketches.errors  # Projecting in float64 adds far less than the float32 error.
    n_features = points.matrix.shape[1]
    if points.metric == COSINE:
        norms = np.ones(len(norms))
    elif points.metric == L1:
        norms = norms * n_features**0.5  # An upper bound on the l1 norm.
    return points, _ROUNDING_PER_FEATURE * (n_features + 1) * norms + 1e-150 * n_features  # Smaller norms underflow.


def _project_points(points: Points, directions: np.ndarray, threads: int) -> np.ndarray:
    """Return the projections by position, of shape (n_positions, MAX_FEATURES)."""
    output = np.empty((len(points.rows), MAX_FEATURES))
    block_size = 2**20 // directions.shape[1] + 1
    map_blocks(lambda i, j: _project_range(points, directions, i, j, output), len(output), block_size, threads)
    return output


@compile_fastmath_kernel
def _project_range(points: Points, directions: np.ndarray, start: int, stop: int, projections: np.ndarray) -> None:
    for position in range(start, stop):
        row = points.rows[position]
        values = points.matrix[row]
        factor = points.inverse_norms[row] if points.metric == COSINE else 1.0
        for i in range(MAX_FEATURES):
            direction = directions[i]
            total = 0.0
            for j in range(len(values)):
                total += values[j] * direction[j]
            projections[position, i] = total * factor


@compile_helper
def _find_min_max(values: np.ndarray) -> tuple[Any, Any]:
    low = high = values[0]
    for value in values:
        low, high = min(low, value), max(high, value)
    return low, high


@compile_helper
def _compute_radius(state: np.record, metric: int, error: float) -> float:
    """Return a query's element of `ProjectedQueries.radii`, which is negative once its search has stopped."""
    if state.status != SEARCHING:
        return -1.0
    radius = math.sqrt(2 * max(state.max_distance, COSINE_EPSILON)) if metric == COSINE else state.max_distance
    radius = radius * (1 + 1e-9) + error
    return radius if metric == L1 else radius * radius


@compile_helper
def _compute_box_distances(coordinates: np.ndarray, first: int, box: np.ndarray, metric: int, out: np.ndarray) -> None:
    """Write the l1 or squared l2 distances to a box for ``len(out)`` projections, starting at ``first``."""
    for i in range(len(out)):
        out[i] = 0.0
    for j in range(MAX_FEATURES):
        low, high = box[0, j], box[1, j]
        values = coordinates[j, first:]
        for i in range(len(out)):
            below, above = low - values[i], values[i] - high
            difference = below if below > above else above
            difference = difference if difference > 0.0 else 0.0
            out[i] += difference if metric == L1 else difference * difference


@compile_helper
def _are_boxes_separated(first: np.ndarray, second: np.ndarray, metric: int, radius: float) -> bool:
    """Return whether the l1 or squared l2 distance between two boxes exceeds ``radius``."""
    total = 0.0
    for j in range(MAX_FEATURES):
        difference = max(first[0, j] - second[1, j], second[0, j] - first[1, j], 0.0)
        total += difference if metric == L1 else difference * difference
    return total > radius


@compile_kernel
def scan_leaves(
    scan: Scan, leaves: Leaves, projected: ProjectedQueries, batch: QueryBatch, query_box: np.ndarray
) -> None:
    """Search for each query of a block.

    ``batch`` is scratch for the queries that scan one leaf, and ``query_box`` for the bounding box of the active ones.
    """
    points, bound, _, vectors, queries, buffers, matches = scan
    states = queries.states
    own_leaves = projected.own_leaves
    radii = projected.radii
    n_leaves = len(leaves.boxes)
    k = buffers.k
    query_words, batch_words = queries.codes.view(np.uint32), batch.codes.view(np.uint32)
    for first in range(0, len(vectors), len(buffers.pending_positions)):
        end = min(first + len(buffers.pending_positions), len(vectors))
        box_distances = projected.box_distances[: end - first]
        min_leaf, max_leaf = _find_min_max(own_leaves[first:end])
        for j in range(MAX_FEATURES):
            query_box[0, j], query_box[1, j] = _find_min_max(projected.coordinates[j, first:end])
        max_radius = np.inf
        for phase in range(3):  # Each query's own leaf, the adjacent leaves, and the rest.
            first_leaf = max(min_leaf - phase * _N_ADJACENT_LEAVES, 0) if phase < 2 else min_leaf
            n_steps = min(max_leaf + phase * _N_ADJACENT_LEAVES + 1, n_leaves) - first_leaf if phase < 2 else n_leaves
            for step in range(n_steps):  # Ascend from first_leaf to the last leaf, then descend from it to leaf 0.
                leaf = first_leaf + step if first_leaf + step < n_leaves else n_leaves - 1 - step
                if _are_boxes_separated(leaves.boxes[leaf], query_box, points.metric, max_radius):
                    continue
                _compute_box_distances(projected.coordinates, first, leaves.boxes[leaf], points.metric, box_distances)
                batch_size = np.int64(0)
                for q in range(first, end):
                    if box_distances[q - first] <= radii[q]:
                        leaf_offset = abs(leaf - own_leaves[q])
                        batch.indices[batch_size] = q
                        batch_size += (leaf_offset > 0) + (leaf_offset > _N_ADJACENT_LEAVES) == phase
                if not batch_size:
                    continue
                for i in range(batch_size):
                    q = batch.indices[i]
                    batch.states[i] = states[q]
                    source, destination = query_words[q], batch_words[i]
                    for j in range(len(destination)):
                        destination[j] = source[j]
                start, stop = leaves.offsets[leaf], leaves.offsets[leaf + 1]
                scan_range(scan, start, stop, batch, batch_size, first, k)
                for q in batch.indices[:batch_size]:
                    state = states[q]
                    state.n_leaf_visits += 1
                    if state.n_pending - state.n_deferred > k // 3:
                        rerank(state, vectors[q], points, bound, buffers, q - first, k, np.bool_(False))
                    radii[q] = _compute_radius(state, points.metric, projected.errors[q])
            max_radius = _find_min_max(radii[first:end])[1]
        for q in range(first, end):
            rerank(states[q], vectors[q], points, bound, buffers, q - first, k, np.bool_(True))
            write_matches(states[q], buffers, q - first, matches, q)
