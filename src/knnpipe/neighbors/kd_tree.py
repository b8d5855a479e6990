"""A k-d tree, for data with at most `MAX_FEATURES` features.

A node is split at the midpoint of its widest feature, unless that is too unbalanced. The tree stores a column-major
copy of the rows in leaf order, so one SIMD loop scans a leaf. The search is depth-first, and prunes a node if the
distance to its splitting plane or its bounding box exceeds the query's threshold.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from knnpipe.neighbors import candidates
from knnpipe.neighbors.candidates import Buffers, LowerBound, Matches, QueryBlock, Strategy, rerank
from knnpipe.neighbors.distance import Points, transpose_rows
from knnpipe.neighbors.metrics import CHEBYSHEV, COSINE, L2, MINKOWSKI
from knnpipe.neighbors.microkernels import ERROR, KD_TREE_METRICS, LEAF_SIZE, QUERY_STATE_BYTES, filter_leaf
from knnpipe.neighbors.selection import select_kth
from knnpipe.neighbors.simd import F64, I64, Emitter, Value, define_intrinsic
from knnpipe.utils.jit import compile_helper, compile_kernel
from knnpipe.utils.system import map_blocks

MAX_FEATURES = 8
_MAX_DEPTH = 256  # A child has at most 7/8 of its parent's rows, so 2 ** 31 rows need 135 levels.
_BOX_BYTES = 16 * MAX_FEATURES
# The columns of `KDTree.nodes`. A leaf has a LEFT_CHILD of 0, and a right child directly follows the left one.
START, STOP, LEFT_CHILD, SPLIT_FEATURE = range(4)


class KDTree(NamedTuple):
    columns: np.ndarray  # (n_features, n_positions + LEAF_SIZE)
    nodes: np.ndarray  # (n_nodes, 4). A node covers the positions START:STOP.
    split_values: np.ndarray  # (n_nodes,)
    boxes: np.ndarray  # (n_nodes, 2, MAX_FEATURES): the lower and upper corners.


class KDTreeSearch(Strategy):
    """Search of a k-d tree, for any metric but dot."""

    def __init__(self, points: Points, norms: np.ndarray, threads: int) -> None:
        self.points = points._replace(rows=points.rows.copy())
        self.threads = threads
        self.tree = build_tree(self.points, threads)
        self.bound = LowerBound(L2 if points.metric == COSINE else points.metric, np.zeros((1, 1), np.float32))

    def order_queries(self, queries: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
        """Sort many queries of a large tree by their position in it, for cache locality."""
        if len(self.points.rows) < 2**15 or len(query_indices) < 2**10:
            return query_indices
        positions = np.empty(len(query_indices), np.int64)

        def locate_block(start: int, stop: int) -> None:
            vectors = queries[query_indices[start:stop]].astype(np.float64, copy=False)
            locate_vectors(self.tree, vectors, self.points.metric == COSINE, positions[start:stop])

        map_blocks(locate_block, len(query_indices), 2**14, self.threads)
        return sort_by_position(query_indices, positions)

    def search_block(self, block: QueryBlock) -> None:
        # The radius cannot be estimated for Minkowski, which has only lower bounds, or if groups exclude rows.
        estimate_radius = block.estimate_radius and self.points.metric != MINKOWSKI and not len(self.points.groups)
        buffers = block.allocate_buffers(1, estimate_radius)
        scratch = np.zeros(MAX_FEATURES), np.empty(_MAX_DEPTH, np.uint32), np.empty(_MAX_DEPTH)
        _search_tree(self.points, self.bound, self.tree, block.vectors, block.states, buffers, block.matches, *scratch)


def sort_by_position(query_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the query indices in order of position. Sorting packed 64-bit pairs is faster than argsort."""
    return np.sort(positions << 32 | query_indices) & 2**32 - 1


def build_tree(points: Points, threads: int, leaf_size: int = LEAF_SIZE) -> KDTree:
    """Return a k-d tree of the points, and reorder ``points.rows`` in place to its leaf order."""
    n_rows, n_features = len(points.rows), points.matrix.shape[1]
    # A leaf has at least LEAF_SIZE / 8 rows, so a node of m rows has fewer than m / 2 descendants.
    max_nodes = n_rows // 2 + 64 * threads
    columns = np.zeros((n_features, n_rows + LEAF_SIZE))
    nodes = np.zeros((max_nodes, 4), np.int32)
    tree = KDTree(columns, nodes, np.zeros(max_nodes), np.zeros((max_nodes, 2, MAX_FEATURES)))
    scratch = np.empty(n_rows, np.uint32), np.empty(n_rows), np.empty(n_rows, np.int32)
    map_blocks(lambda start, stop: _fill_columns(points, start, stop, columns[:, start:]), n_rows, 2**16, threads)
    nodes[0, STOP] = n_rows

    def split_subtree(root: int, next_node: int, max_depth: int) -> int:
        stack = np.empty((_MAX_DEPTH, 2), np.int64)
        return _split_nodes(tree, points.rows, *scratch, root, next_node, max_depth, leaf_size, stack)

    # One thread builds the top levels. The subtrees below them are built in parallel, in disjoint ranges of nodes.
    n_top_nodes = split_subtree(0, 1, (2 * threads - 1).bit_length() if threads > 1 and n_rows > 2**14 else 0)
    roots = np.flatnonzero(nodes[:n_top_nodes, LEFT_CHILD] == 0).tolist()
    next_nodes = (n_top_nodes + nodes[roots, START] // 2).tolist()
    map_blocks(lambda i, _: split_subtree(roots[i], next_nodes[i], _MAX_DEPTH), len(roots), 1, threads)
    return tree


@compile_kernel
def _fill_columns(points: Points, start: int, stop: int, columns: np.ndarray) -> None:
    transpose_rows(points, start, stop, columns)


@define_intrinsic(types.UniTuple(types.float64, 2)(types.int64, types.int64))
def _find_min_max(emit: Emitter, address: Value, count: Value) -> Value:
    """Return the minimum and maximum of ``count`` float64 values. It reads, but ignores, up to 7 more."""
    builder = emit.builder
    lanes = ir.VectorType(I64, 8)(list(range(8)))
    first = emit.broadcast(emit.load(address, F64), 8)

    def update_maxima(i: Value, maxima: list[Value]) -> list[Value]:
        is_valid = builder.icmp_signed("<", lanes, emit.broadcast(emit.offset(count, i, -8), 8))
        x = builder.select(is_valid, emit.load(emit.offset(address, i, 64), F64, 8), first)
        return [emit.maximum(maxima[0], builder.fneg(x)), emit.maximum(maxima[1], x)]

    n_vectors = builder.lshr(builder.add(count, I64(7)), I64(3))
    maxima = emit.loop(I64(0), n_vectors, [builder.fneg(first), first], update_maxima)
    negated_minimum, maximum = (emit.reduce_lanes(emit.maximum, vector) for vector in maxima)
    return cgutils.pack_array(builder, [builder.fneg(negated_minimum), maximum])


@compile_helper
def _partition_values(values: np.ndarray, midpoint: float, destinations: np.ndarray) -> tuple[int, float]:
    """Write each value's index after partitioning, and return the size of the left side and the pivot.

    The midpoint of the range gives boxes of low aspect ratio. If it leaves under 1/8 of the values on one side, pivots
    closer to the median are tried, as in quickselect. Values equal to the pivot can go to either side.
    """
    n_values = len(values)
    min_size = -(-n_values // 8)
    pivot = midpoint
    low, high = -np.inf, np.inf
    i = 0
    while True:
        n_below = n_not_above = 0
        for j in range(n_values):
            n_below += values[j] < pivot
            n_not_above += values[j] <= pivot
        if n_not_above >= min_size and n_below <= n_values - min_size:
            break
        low, high = (pivot, high) if n_not_above < min_size else (low, pivot)
        while not low < pivot < high:
            i += 1
            pivot = values[i * 2147483647 % n_values]  # A prime stride visits every value, in pseudorandom order.
    n_left = n_below if min_size <= n_below else n_not_above if n_not_above <= n_values - min_size else n_values // 2
    left = 0
    right = n_left
    n_left_ties = n_left - n_below
    for j in range(n_values):
        is_left_tie = (values[j] == pivot) & (n_left_ties > 0)
        is_left = (values[j] < pivot) | is_left_tie
        destinations[j] = right + (left - right) * is_left
        left += is_left
        right = right + 1 - is_left
        n_left_ties = n_left_ties - is_left_tie
    return n_left, pivot


@compile_helper
def _apply_permutation(values: np.ndarray, destinations: np.ndarray, scratch: np.ndarray) -> None:
    for i in range(len(destinations)):
        scratch[i] = values[i]
    for i in range(len(destinations)):
        values[destinations[i]] = scratch[i]


@compile_kernel
def _split_nodes(
    tree: KDTree,
    rows: np.ndarray,
    destinations: np.ndarray,
    scratch_values: np.ndarray,
    scratch_rows: np.ndarray,
    root: int,
    next_node: int,
    max_depth: int,
    leaf_size: int,
    stack: np.ndarray,
) -> int:
    """Split ``root`` recursively, numbering new nodes from ``next_node``, and return the next unused number."""
    stack[0, 0] = root
    stack[0, 1] = 0
    stack_size = 1
    while stack_size:
        stack_size -= 1
        node, depth = stack[stack_size, 0], stack[stack_size, 1]
        start, stop = tree.nodes[node, START], tree.nodes[node, STOP]
        box = tree.boxes[node]
        widest = 0
        for j in range(len(tree.columns)):
            box[0, j], box[1, j] = _find_min_max(tree.columns[j, start:].ctypes.data, stop - start)
            if box[1, j] - box[0, j] > box[1, widest] - box[0, widest]:
                widest = j
        if stop - start <= leaf_size or depth == max_depth:
            continue
        permutation = destinations[start:stop]
        values = tree.columns[widest][start:stop]
        n_left, tree.split_values[node] = _partition_values(values, (box[0, widest] + box[1, widest]) / 2, permutation)
        middle = start + n_left
        for j in range(len(tree.columns)):
            _apply_permutation(tree.columns[j][start:], permutation, scratch_values[start:])
        _apply_permutation(rows[start:], permutation, scratch_rows[start:])
        tree.nodes[node, LEFT_CHILD] = next_node
        tree.nodes[node, SPLIT_FEATURE] = widest
        for child, first, end in ((next_node + 1, middle, np.int64(stop)), (next_node, np.int64(start), middle)):
            tree.nodes[child, START] = first
            tree.nodes[child, STOP] = end
            stack[stack_size, 0] = child
            stack[stack_size, 1] = depth + 1
            stack_size += 1
        next_node += 2
    return next_node


@compile_kernel
def locate_vectors(tree: KDTree, vectors: np.ndarray, normalize: bool, positions: np.ndarray) -> None:
    """Write, for each vector, the first position of the leaf or the node of at most 128 rows that contains it."""
    nodes = tree.nodes
    for q, vector in enumerate(vectors):
        node = 0
        norm = 0.0 if normalize else 1.0
        for j in range(len(vector) * normalize):
            norm += vector[j] ** 2
        norm = math.sqrt(norm)
        while nodes[node, LEFT_CHILD] and nodes[node, STOP] - nodes[node, START] > 128:
            node = nodes[node, LEFT_CHILD] + (vector[nodes[node, SPLIT_FEATURE]] > tree.split_values[node] * norm)
        positions[q] = nodes[node, START]


@define_intrinsic(types.float64(types.int64, types.int64, types.int64, types.float64))
def _estimate_box_distance(emit: Emitter, opcode: Value, box: Value, query: Value, p: Value) -> Value:
    """Return the microkernel's estimate for the point of a box that is nearest to the query, given their addresses."""
    builder = emit.builder
    low, high, x = (emit.load(address, F64, MAX_FEATURES) for address in (box, emit.offset(box, 64), query))
    zero = x.type(None)
    differences = emit.maximum(emit.maximum(builder.fsub(low, x), builder.fsub(x, high)), zero)

    def emit_estimate(metric: int) -> Value:
        terms = emit.accumulate_float(metric, zero, differences, zero, p)
        return emit.reduce_lanes(emit.maximum if metric == CHEBYSHEV else builder.fadd, terms)

    return emit.switch(opcode, KD_TREE_METRICS, F64(ir.Undefined), emit_estimate)


@compile_helper
def _estimate_radius(state: np.record, bound: LowerBound, buffers: Buffers, rank_tolerance: int, metric: int) -> None:
    """Set ``max_distance`` slightly above the k-th estimate, to avoid verifying rows that nearer ones will replace."""
    estimates, positions = buffers.pending_estimates[0], buffers.pending_positions[0]
    kth = select_kth(estimates, np.int64(state.n_pending), buffers.k, rank_tolerance)
    distance = math.sqrt(kth) if metric == L2 else kth / 2 if metric == COSINE else kth
    state.max_distance = min(state.max_distance, distance * (1 + 1e-8))
    candidates.update_thresholds(state, metric, 0.0, bound.opcode, 1.0, 0.0)
    errors = bound.row_terms[ERROR]
    state.n_pending = candidates.prune_pending(state, estimates, positions, errors, np.int64(state.n_pending))


@compile_kernel
def _search_tree(
    points: Points,
    bound: LowerBound,
    tree: KDTree,
    vectors: np.ndarray,
    states: np.ndarray,
    buffers: Buffers,
    matches: Matches,
    padded_query: np.ndarray,
    stack: np.ndarray,
    far_bounds: np.ndarray,
) -> None:
    """Search for each vector in turn. ``stack`` holds far children, and ``far_bounds`` their lower bounds."""
    k = buffers.k
    opcode = bound.opcode
    slot = len(buffers.pending_positions) - 1  # 0, but for a literal numba would compile the helpers a second time.
    nodes = tree.nodes
    estimate_radius = buffers.estimate_radius
    query_address = np.int64(padded_query.ctypes.data)
    for q in range(len(vectors)):
        state = states[q]
        vector = vectors[q]
        for j in range(len(vector)):
            padded_query[j] = vector[j]
        stack[0] = 0
        far_bounds[0] = 0.0
        top = 1
        next_update = k
        while top:
            top -= 1
            node = stack[top]
            box_address = np.int64(tree.boxes.ctypes.data) + _BOX_BYTES * node
            if far_bounds[top] > state.threshold:
                continue
            if node and _estimate_box_distance(opcode, box_address, query_address, points.p) > state.threshold:
                continue
            while nodes[node, LEFT_CHILD]:
                offset = padded_query[np.uint32(nodes[node, SPLIT_FEATURE])] - tree.split_values[node]
                left = nodes[node, LEFT_CHILD]
                stack[top], node = left + (offset <= 0), np.uint32(left + (offset > 0))
                far_bounds[top] = offset * offset if opcode == L2 else 0.0 if opcode == MINKOWSKI else abs(offset)
                top += far_bounds[top] <= state.threshold
            start = np.int64(nodes[node, START])
            panel = np.int64(tree.columns.ctypes.data) + 8 * start, tree.columns.strides[0]
            terms = 0, 0, np.int64(states.ctypes.data) + q * QUERY_STATE_BYTES
            outputs = np.int64(buffers.panel_estimates.ctypes.data), np.int64(buffers.pass_masks.ctypes.data)
            if filter_leaf(opcode, panel, (query_address, 0, len(vector)), terms, outputs, points.p):
                n_rows = nodes[node, STOP] - start
                candidates.push_candidates(state, buffers, slot, slot, start, n_rows, np.bool_(False))
            # Updating max_distance has a fixed cost, so it is deferred until enough candidates are pending.
            if state.n_pending >= next_update:
                if estimate_radius:
                    _estimate_radius(state, bound, buffers, k // 8, points.metric)
                    next_update = k + k // 2 + 1
                if not estimate_radius or state.n_pending >= 2 * k + 64:
                    rerank(state, vector, points, bound, buffers, slot, k, np.bool_(True))
                next_update = max(next_update, min(state.n_pending + k // 2 + 1, 2 * k + 64))
        if estimate_radius and state.n_pending > k + 1:
            _estimate_radius(state, bound, buffers, np.int64(0), points.metric)
        rerank(state, vector, points, bound, buffers, slot, k, np.bool_(True))
        candidates.write_matches(state, buffers, slot, matches, q)
