"""The candidate buffers and the exact reranking that all search strategies share.

A candidate is *pending* once it has passed the filter, and *verified* once its exact distance is known. A query's
``max_distance`` never grows, and no row within it is rejected. The result is therefore exact if, at the end, the k-th
distance and its ties are within ``max_distance``.

Because `write_matches` checks that condition, a strategy may *estimate the radius*: it may shrink ``max_distance``
before k rows are known to be within it. If the check fails, or ties overflowed the buffers, the query is retried
with verified distances only, and with a larger capacity.

Loops here filter arrays without branching: they always write the element, and add the condition to the count. Unsigned
indices spare numba's check for negative ones, and NumPy scalars in place of literals avoid a compilation per value.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from knnpipe.neighbors.distance import COSINE_EPSILON, Points, compute_distances
from knnpipe.neighbors.metrics import COSINE, DOT, INT8_DOT, INT8_SAD, L2, MINKOWSKI
from knnpipe.neighbors.microkernels import ERROR, MAX_PANEL_ROWS, SIMD_QUERIES
from knnpipe.neighbors.selection import PADDING, SORT_SCRATCH_SHAPE, select_kth, sort_pairs
from knnpipe.neighbors.simd import allocate_aligned
from knnpipe.utils.jit import compile_helper

# The status of a query.
SEARCHING, DONE, RETRY, TOO_MANY_FALSE_POSITIVES = range(4)
# A relative margin that covers a few float32 roundings of 6e-8 each, and float64 sums of any supported length.
ROUNDING_MARGIN = 2e-6
_RADIUS_MARGIN = 4.0  # Added to an estimated radius, in units of the typical effect of quantization on a distance.


class LowerBound(NamedTuple):
    """The parameters of the lower bound by which a SIMD microkernel rejects rows."""

    opcode: int  # `INT8_DOT`, `INT8_SAD`, or a metric code for float64.
    row_terms: np.ndarray  # float32, indexed by `ERROR`, `STEP` or `OFFSET`, and then by position.
    scale: float = 1.0  # The factor from input units to the units of the filter.
    max_false_positives: int = 2**62  # Above this count, the query is rerun with the float64 scan.
    sketch_scale: float = 0.0  # The same factor for the rows' low-dimensional `sketches`, or 0 if there are none.


class Buffers(NamedTuple):
    """The scratch memory of one thread. Each active query has a *slot*: an index into the first four arrays."""

    pending_estimates: np.ndarray
    pending_positions: np.ndarray
    verified_distances: np.ndarray
    verified_rows: np.ndarray
    panel_estimates: np.ndarray  # (SIMD_QUERIES, MAX_PANEL_ROWS)
    panel_estimates32: np.ndarray  # A float32 view of panel_estimates, which the 8-bit microkernels write.
    pass_masks: np.ndarray  # (SIMD_QUERIES,)
    sort_scratch: np.ndarray
    capacity: int  # Candidates per slot.
    k: int
    tolerance: float  # Rows within this relative difference of the k-th distance are ties, and are returned too.
    estimate_radius: bool  # Whether max_distance may be set from unverified estimates.


class Matches(NamedTuple):
    """Search results in CSR layout: query i has the elements ``offsets[i]:offsets[i + 1]``, by (distance, row)."""

    offsets: np.ndarray
    distances: np.ndarray
    rows: np.ndarray


class QueryBlock(NamedTuple):
    """The queries of one task, the search parameters, and the output."""

    padded_vectors: np.ndarray  # (n_queries + SIMD_QUERIES, n_features), ending in zero rows.
    norms: np.ndarray  # (n_queries,)
    states: np.ndarray  # (n_queries + SIMD_QUERIES,) of `QUERY_STATE`. The padding rejects every row.
    capacity: int
    k: int
    tolerance: float
    estimate_radius: bool
    matches: Matches

    @property
    def vectors(self) -> np.ndarray:
        return self.padded_vectors[: len(self.norms)]

    def allocate_buffers(self, n_slots: int, estimate_radius: bool) -> Buffers:
        pending_shape = n_slots, self.capacity + MAX_PANEL_ROWS + PADDING
        verified_shape = n_slots, pending_shape[1] + self.capacity
        pending = np.empty(pending_shape), np.empty(pending_shape, np.int32)
        verified = np.empty(verified_shape), np.empty(verified_shape, np.int32)
        estimates = allocate_aligned((SIMD_QUERIES, MAX_PANEL_ROWS))
        outputs = estimates, estimates.view(np.float32), np.empty(SIMD_QUERIES, np.int64)
        scratch = np.empty(SORT_SCRATCH_SHAPE, np.int64)
        return Buffers(*pending, *verified, *outputs, scratch, self.capacity, self.k, self.tolerance, estimate_radius)


class Strategy(Protocol):
    """A search algorithm. The constructor builds its data structure, and threads then share the instance."""

    def __init__(self, points: Points, norms: np.ndarray, threads: int) -> None: ...

    def order_queries(self, queries: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
        """Return ``query_indices`` in the order that is fastest to search."""
        return query_indices

    def search_block(self, block: QueryBlock) -> None:
        """Write the status of each query to ``block.states``, and its neighbors to ``block.matches``."""


@compile_helper
def _compute_threshold(
    max_distance: float, metric: int, p: float, opcode: int, scale: float, error: float, query_term: float
) -> tuple[float, float]:
    """Return the error weight and threshold for any metric but dot. `quantization` derives the 8-bit bounds."""
    radius = math.sqrt(2 * max(max_distance, COSINE_EPSILON)) if metric == COSINE else max_distance
    # Differences below 1e-150 underflow when squared, so such rows have an exact distance of 0.
    radius = (radius + 1e-150 * (metric == L2)) * scale * (1 + (ROUNDING_MARGIN if opcode >= INT8_DOT else 1e-10))
    limit = radius + error
    if opcode == INT8_DOT:
        return -2 * limit, limit * limit * (1 + ROUNDING_MARGIN) + query_term
    if opcode == INT8_SAD:
        return -1.0, limit * (1 + ROUNDING_MARGIN)
    return 0.0, limit * limit if opcode == L2 else limit**p + 1e-290 if opcode == MINKOWSKI else limit


@compile_helper
def update_thresholds(state: np.record, metric: int, p: float, opcode: int, scale: float, sketch_scale: float) -> None:
    """Recompute a query's error weights and thresholds from its ``max_distance``."""
    if metric == DOT:
        limit = state.max_distance * scale * scale + state.query_term
        state.threshold = limit + (ROUNDING_MARGIN * abs(limit) + 1e-30 if opcode == INT8_DOT else 1e-300)
    else:
        state.error_weight, state.threshold = _compute_threshold(
            state.max_distance, metric, p, opcode, scale, state.error, state.query_term
        )
    state.error_weight32 = state.error_weight
    state.threshold32 = state.threshold
    if sketch_scale:
        state.error_weight32, state.threshold32 = _compute_threshold(
            state.max_distance, metric, p, opcode, sketch_scale, state.sketch_error, state.sketch_query_term
        )


@compile_helper
def get_pass_mask(buffers: Buffers, simd_query: int, n_rows: int) -> int:
    """Return the bit mask of the panel's first ``n_rows`` rows that passed for one query of the last microkernel."""
    return buffers.pass_masks[simd_query] & ((1 << n_rows) - 1 if n_rows < 64 else -1)


@compile_helper
def push_candidates(
    state: np.record, buffers: Buffers, slot: int, simd_query: int, panel_start: int, n_rows: int, is_int8: bool
) -> None:
    """Append the rows that passed the last microkernel to a query's pending candidates."""
    mask = get_pass_mask(buffers, simd_query, n_rows)
    count = np.uint64(state.n_pending)
    while mask:
        lane = np.uint64(trailing_zeros(mask))
        mask &= mask - 1
        estimate = buffers.panel_estimates32[simd_query, lane] if is_int8 else buffers.panel_estimates[simd_query, lane]
        buffers.pending_estimates[slot, count] = estimate
        buffers.pending_positions[slot, count] = panel_start + np.int64(lane)
        count += np.uint64(1)
    state.n_pending = count


@compile_helper
def prune_pending(
    state: np.record, estimates: np.ndarray, positions: np.ndarray, errors: np.ndarray, n_pending: int
) -> np.int64:
    """Remove the pending candidates that fail the current threshold, and return the number that remain."""
    weight = state.error_weight
    threshold = state.threshold
    count = np.uint64(0)
    for i in range(n_pending):
        estimate = estimates[count] = estimates[i]
        position = positions[count] = positions[i]
        is_rejected = estimate + weight * errors[np.uint32(position)] > threshold if weight else estimate > threshold
        count += np.uint64(not is_rejected)
    return np.int64(count)


@compile_helper
def _estimate_int8_radius(
    state: np.record, points: Points, bound: LowerBound, buffers: Buffers, slot: int, rank: int
) -> None:
    """Set ``max_distance`` slightly above the estimate of the given rank, without computing exact distances.

    The bounds hold even if all quantization errors align. In practice they are nearly independent, and their effect
    on a distance is smaller by a factor of about ``sqrt(n_features)``.
    """
    estimates = buffers.pending_estimates[slot]
    positions = buffers.pending_positions[slot]
    errors = bound.row_terms[ERROR]
    kth_estimate = select_kth(estimates, np.int64(state.n_pending), rank, rank // 8)
    max_error = state.error + errors[positions[0]]
    margin = max_error * min(1.0, _RADIUS_MARGIN / math.sqrt(points.matrix.shape[1]))
    radius = (math.sqrt(max(kth_estimate - state.query_term, 0.0)) + margin) / bound.scale
    state.max_distance = min(state.max_distance, radius * radius / 2 if points.metric == COSINE else radius)
    update_thresholds(state, points.metric, points.p, bound.opcode, bound.scale, bound.sketch_scale)
    state.n_pending = state.n_deferred = prune_pending(state, estimates, positions, errors, np.int64(state.n_pending))


@compile_helper
def rerank(
    state: np.record,
    query: np.ndarray,
    points: Points,
    bound: LowerBound,
    buffers: Buffers,
    slot: int,
    k: int,
    full: bool,
) -> None:
    """Verify the pending candidates with the smallest estimates, and shrink ``max_distance`` to the k-th distance.

    With ``full``, repeat until none is pending. With a ``k`` below ``buffers.k``, the radius is only an estimate.
    """
    if buffers.estimate_radius and bound.opcode == INT8_DOT and points.metric != DOT and state.n_pending and not full:
        _estimate_int8_radius(state, points, bound, buffers, slot, k)
        return
    estimates, positions = buffers.pending_estimates[slot], buffers.pending_positions[slot]
    distances = buffers.verified_distances[slot]
    rows = buffers.verified_rows[slot]
    errors = bound.row_terms[ERROR]
    n_pending = np.int64(state.n_pending)
    n_verified = np.int64(state.n_verified)
    batch_size = k
    while n_pending:
        # Verify the candidates up to the pivot, and defer the rest. If there are few, the pivot is infinite.
        n_keys = n_pending if n_pending > batch_size + batch_size // 2 else 0
        pivot = select_kth(estimates, n_keys, batch_size, batch_size // 4)
        n_deferred = np.int64(0)
        end = n_verified
        for i in range(n_pending):
            estimate = estimates[i]
            position = positions[i]
            row = points.rows[np.uint32(position)]
            is_eligible = state.group < 0 or points.groups[row] != state.group
            estimates[np.uint64(n_deferred)] = estimate
            positions[np.uint64(n_deferred)] = position
            rows[np.uint64(end)] = row
            n_deferred += is_eligible & (estimate > pivot)
            end += is_eligible & (not estimate > pivot)
        compute_distances(points, query, rows[n_verified:end], distances[n_verified:end])
        batch_start = n_verified

        kth = select_kth(distances, end, k, np.int64(0))
        max_distance = state.max_distance = min(state.max_distance, kth + buffers.tolerance * min(abs(kth), 1e300))
        update_thresholds(state, points.metric, points.p, bound.opcode, bound.scale, bound.sketch_scale)
        for i in range(batch_start, end):
            state.n_false_positives += distances[i] > max_distance
        n_verified = np.int64(0)
        for i in range(end):
            distance = distances[np.uint64(n_verified)] = distances[i]
            rows[np.uint64(n_verified)] = rows[i]
            n_verified += distance <= max_distance
        n_pending = prune_pending(state, estimates, positions, errors, n_deferred)
        if n_verified > buffers.capacity:
            n_verified = _drop_ties(state, distances, rows, n_verified, buffers.k)
        if not full or state.n_false_positives > bound.max_false_positives:
            break
        batch_size = 2 * batch_size + 16
    state.n_pending = n_pending
    state.n_verified = n_verified
    state.n_deferred = n_pending
    if state.n_false_positives > bound.max_false_positives:
        state.status = TOO_MANY_FALSE_POSITIVES
        state.n_pending = 0
        state.threshold32 = -np.inf


@compile_helper
def _drop_ties(state: np.record, distances: np.ndarray, rows: np.ndarray, n_verified: int, k: int) -> int:
    """Keep the first k verified candidates by (distance, row), record the cutoff distance, and return the count."""
    kth = select_kth(distances, n_verified, k, np.int64(0))
    state.min_dropped_distance = min(state.min_dropped_distance, kth)
    low, high = 0, 2**31
    while low < high:  # Binary search for the largest row index to keep at the k-th distance.
        middle = (low + high) // 2
        count = 0
        for i in range(n_verified):
            count += (distances[i] < kth) | (distances[i] == kth) & (rows[i] <= middle)
        low, high = (middle + 1, high) if count < k else (low, middle)
    n_retained = 0
    for i in range(n_verified):
        if distances[i] < kth or distances[i] == kth and rows[i] <= low:
            distances[n_retained] = distances[i]
            rows[n_retained] = rows[i]
            n_retained += 1
    return n_retained


@compile_helper
def write_matches(state: np.record, buffers: Buffers, slot: int, matches: Matches, q: int) -> None:
    """Write the neighbors of query ``q`` after a full `rerank` if they are provably complete, or set it to RETRY."""
    start = matches.offsets[q + 1] = matches.offsets[q]
    if state.status != SEARCHING:
        return
    state.status = RETRY
    count = np.int64(state.n_verified)
    k = buffers.k
    if start + count > len(matches.rows) or count < k and state.max_distance < np.inf:
        return
    distances = matches.distances[start:]
    verified_distances, verified_rows = buffers.verified_distances[slot], buffers.verified_rows[slot]
    sort_pairs(verified_distances, verified_rows, count, distances, matches.rows[start:], buffers.sort_scratch)
    if count >= k:
        radius = distances[k - 1] + buffers.tolerance * abs(distances[k - 1])
        if radius > state.max_distance or buffers.tolerance and radius >= state.min_dropped_distance:
            return
    state.status = DONE
    matches.offsets[q + 1] = start + (count if buffers.tolerance else min(count, k))
