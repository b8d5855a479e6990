"""Exhaustive search, on float64 values or 8-bit codes. Each panel is compared with a cache-sized batch of queries.

The rows are stored in random order, so every prefix is a random sample. A fraction f of the rows contains about k f of
the k nearest neighbors, so the scan provisionally shrinks ``max_distance`` to slightly beyond that rank. It then
handles about 4 k candidates per query, where a heap would handle k ln(n_rows / k).

With *sketches*, which are low-dimensional projections of the rows, the scan filters on those first.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from knnpipe.neighbors import candidates, microkernels, quantization, simd
from knnpipe.neighbors.candidates import SEARCHING, Buffers, LowerBound, Matches, QueryBlock, Strategy, rerank
from knnpipe.neighbors.distance import Points, transpose_rows
from knnpipe.neighbors.metrics import COSINE, DOT, INT8_DOT, L2
from knnpipe.neighbors.microkernels import ERROR, OFFSET, QUERY_STATE_BYTES, SIMD_QUERIES, STEP, filter_panel
from knnpipe.neighbors.simd import VECTOR_BYTES
from knnpipe.neighbors.sketches import Sketcher, Sketches, compute_sketches
from knnpipe.utils.jit import as_readonly, compile_helper, compile_kernel

MAX_BATCH_QUERIES = 240
MAX_BUFFER_SIZE = 2**19  # Candidates per thread, regardless of the number of ties.
_STAGE_GROWTH = 6  # max_distance is updated whenever the number of scanned rows has grown by this factor.


class Panels(NamedTuple):
    """The training rows in the layout that a microkernel reads."""

    words: np.ndarray  # `QuantizedVectors.words` of the rows or their sketches. Empty in a float64 scan.
    float_panel: np.ndarray  # (n_words, panel_size): scratch, to which each float64 panel is transposed.
    row_terms: np.ndarray  # The terms that belong to `words`.
    # With sketches, the contiguous codes of the full-dimensional rows and queries. Otherwise empty.
    full_row_codes: np.ndarray = np.empty((0, 0), np.uint8)
    full_query_codes: np.ndarray = np.empty((0, 0), np.uint8)


class QueryBatch(NamedTuple):
    """Queries in the contiguous layout that a microkernel reads, followed by `SIMD_QUERIES` elements of padding."""

    indices: np.ndarray  # Into the query block.
    codes: np.ndarray  # uint8, (n_queries, n_bytes): the codes, or the raw bytes of the float64 values.
    states: np.ndarray


class Scan(NamedTuple):
    """The inputs, scratch memory and output of the search for one block of queries."""

    points: Points
    bound: LowerBound
    panels: Panels
    vectors: np.ndarray  # (n_queries, n_features)
    queries: QueryBatch  # The whole block.
    buffers: Buffers
    matches: Matches


class FloatScan(Strategy):
    """Exhaustive search in float64. It stores no copy of the rows, and is the fallback for every metric and input."""

    def __init__(self, points: Points, norms: np.ndarray, threads: int) -> None:
        self.points = shuffle_points(points)
        errors = np.zeros((1, len(points.rows) + microkernels.MAX_PANEL_ROWS), np.float32)
        if points.metric == DOT:  # The rounding error is proportional to the norms of the row and the query.
            with np.errstate(over="ignore"):
                errors[0, : len(points.rows)] = norms[self.points.rows] + 1e-37
        self.bound = LowerBound(L2 if points.metric == COSINE else points.metric, errors)

    def search_block(self, block: QueryBlock) -> None:
        n_queries, n_features = block.vectors.shape
        if self.points.metric == DOT:
            block.states["error_weight"][:n_queries] = -1e-15 * n_features * (block.norms + 1e-150)
        panels = _make_panels(self.bound, np.empty((0, 0, 0), np.uint32), n_features)
        query_bytes = block.padded_vectors.view(np.uint8)
        scan_rows(_make_scan(self.points, self.bound, panels, query_bytes, block), block.estimate_radius)


class QuantizedScan(Strategy):
    """Exhaustive search on 8-bit codes, like FAISS's ``IndexScalarQuantizer`` with exact refinement."""

    sketcher: Sketcher | None = None

    def __init__(self, points: Points, norms: np.ndarray, threads: int) -> None:
        self._build_codes(shuffle_points(points), None, threads)

    def _build_codes(self, points: Points, sketches: Sketches | None, threads: int) -> None:
        """Encode the rows. With ``sketches``, those are the first filter, and the full rows the second."""
        self.points = points
        n_rows = len(points.rows)
        self.quantizer, quantized = quantization.quantize_rows(points, sketches is None, threads)
        row_terms = quantization.compute_row_terms(quantized, points.metric)
        # Verifying one row costs about as much as scanning 50 rows in float64.
        self.bound = LowerBound(self.quantizer.opcode, row_terms, self.quantizer.scale, 32 + n_rows // 50)
        if sketches is not None:
            self.full_row_codes = quantized.codes
            sketch_points = sketches.points._replace(rows=points.rows)
            self.sketch_quantizer, quantized = quantization.quantize_rows(sketch_points, True, threads)
            quantized.error[:n_rows] += sketches.errors[points.rows] * self.sketch_quantizer.scale
            self.bound = self.bound._replace(sketch_scale=self.sketch_quantizer.scale)
            self.sketch_terms = quantization.compute_row_terms(quantized, sketch_points.metric)
        self.words = quantized.words

    def _prepare_queries(self, vectors: np.ndarray) -> tuple[Points, Sketches | None]:
        """Return query vectors as `Points`, and their sketches if any. For cosine, they must be normalized."""
        rows = np.arange(len(vectors), dtype=np.int32)
        queries = self.points._replace(matrix=as_readonly(vectors), inverse_norms=np.ones(len(rows)), rows=rows)
        return queries, None if self.sketcher is None else compute_sketches(queries, self.sketcher, 1)

    def _prepare_scan(self, block: QueryBlock, queries: Points, sketches: Sketches | None) -> Scan:
        """Quantize the queries, write their terms to ``block.states``, and return the kernel's arguments."""
        quantized = quantization.quantize_queries(queries, self.quantizer)
        quantization.set_query_terms(block.states, quantized, self.quantizer, queries)
        bound = self.bound._replace(max_false_positives=self.bound.max_false_positives + block.k)
        panels = _make_panels(bound, self.words, self.words.shape[1])
        if sketches is not None:
            panels = Panels(self.words, panels.float_panel, self.sketch_terms, self.full_row_codes, quantized.codes)
            quantized = quantization.quantize_queries(sketches.points, self.sketch_quantizer)
            quantized.error[: len(sketches.errors)] += sketches.errors * self.sketch_quantizer.scale
            quantization.set_sketch_terms(block.states, quantized)
        return _make_scan(self.points, bound, panels, quantized.codes, block)

    def search_block(self, block: QueryBlock) -> None:
        scan_rows(self._prepare_scan(block, *self._prepare_queries(block.vectors)), block.estimate_radius)


def shuffle_points(points: Points) -> Points:
    """Return the points in a fixed pseudorandom order."""
    return points._replace(rows=np.random.default_rng(0).permutation(points.rows))


def _make_panels(bound: LowerBound, words: np.ndarray, n_words: int) -> Panels:
    return Panels(words, simd.allocate_aligned((n_words, microkernels.get_panel_size(bound.opcode))), bound.row_terms)


def _make_scan(points: Points, bound: LowerBound, panels: Panels, query_codes: np.ndarray, block: QueryBlock) -> Scan:
    n_slots = min(MAX_BATCH_QUERIES, len(block.norms), max(MAX_BUFFER_SIZE // block.capacity, SIMD_QUERIES))
    buffers = block.allocate_buffers(n_slots, estimate_radius=block.estimate_radius and not len(points.groups))
    queries = QueryBatch(np.arange(len(block.states)), query_codes, block.states)
    return Scan(points, bound, panels, block.vectors, queries, buffers, block.matches)


@compile_helper
def _push_refined_candidates(
    state: np.record,
    q: int,
    bound: LowerBound,
    panels: Panels,
    buffers: Buffers,
    slot: int,
    simd_query: int,
    panel_start: int,
    n_rows: int,
) -> None:
    """Like `push_candidates` after filtering sketches, but append only the rows whose full codes pass too."""
    mask = candidates.get_pass_mask(buffers, simd_query, n_rows)
    n_bytes = panels.full_row_codes.strides[0]
    query_address = np.int64(panels.full_query_codes.ctypes.data) + q * n_bytes
    count = np.uint64(state.n_pending)
    terms = bound.row_terms
    while mask:
        position = panel_start + np.int64(trailing_zeros(mask))
        mask &= mask - 1
        row_address = np.int64(panels.full_row_codes.ctypes.data) + position * n_bytes
        total = microkernels.sum_int8_pair(bound.opcode, row_address, query_address, n_bytes // VECTOR_BYTES)
        estimate = np.float64(total + state.full_bias)
        if bound.opcode == INT8_DOT:
            estimate = estimate * terms[STEP, position] * state.full_step + terms[OFFSET, position]
        buffers.pending_estimates[slot, count] = estimate
        buffers.pending_positions[slot, count] = position
        count += np.uint64(not estimate + state.error_weight * terms[ERROR, position] > state.threshold)
    state.n_pending = count


@compile_helper
def scan_range(
    scan: Scan, start: int, stop: int, batch: QueryBatch, batch_size: int, first_query: int, rank: int
) -> None:
    """Filter the positions ``start:stop`` for the first ``batch_size`` queries of ``batch``.

    Query q of the block uses the slot ``q - first_query``. A full buffer is reranked to ``rank``.
    """
    points, bound, panels, vectors, block_queries, buffers, _ = scan
    is_int8 = bound.opcode >= INT8_DOT
    n_words, panel_size = panels.float_panel.shape
    stride = panel_size * (4 if bound.opcode == INT8_DOT else 8)
    codes, batch_states = batch.codes, batch.states
    for position in range(start - start % panel_size, stop, panel_size):
        n_rows = min(panel_size, stop - position)
        range_mask = -1 << max(start - position, 0)
        panel_address = np.int64(panels.words.ctypes.data) + position // panel_size * n_words * stride
        if not is_int8:
            transpose_rows(points, position, position + n_rows, panels.float_panel)
            panel_address = np.int64(panels.float_panel.ctypes.data)
        for simd_start in range(0, batch_size, SIMD_QUERIES):
            queries = np.int64(codes.ctypes.data) + simd_start * codes.strides[0], codes.strides[0], n_words
            terms_address = np.int64(panels.row_terms.ctypes.data) + 4 * position
            states_address = np.int64(batch_states.ctypes.data) + simd_start * QUERY_STATE_BYTES
            terms = terms_address, panels.row_terms.strides[0], states_address
            outputs = np.int64(buffers.panel_estimates.ctypes.data), np.int64(buffers.pass_masks.ctypes.data)
            if not filter_panel(bound.opcode, (panel_address, stride), queries, terms, outputs, points.p):
                continue
            for i in range(simd_start, min(simd_start + SIMD_QUERIES, batch_size)):
                simd_query = i - simd_start
                if not buffers.pass_masks[simd_query] & range_mask:
                    continue
                q = batch.indices[i]
                state = block_queries.states[q]
                if state.status == SEARCHING:
                    buffers.pass_masks[simd_query] &= range_mask
                    slot = q - first_query
                    if bound.sketch_scale:
                        _push_refined_candidates(state, q, bound, panels, buffers, slot, simd_query, position, n_rows)
                    else:
                        candidates.push_candidates(state, buffers, slot, simd_query, position, n_rows, is_int8)
                    if state.n_pending >= buffers.capacity:
                        rerank(state, vectors[q], points, bound, buffers, slot, rank, np.bool_(True))
                        batch_states[i] = state


@compile_kernel
def scan_rows(scan: Scan, estimate_radius: bool) -> None:
    """Search all rows for each query of a block, in stages that grow geometrically."""
    points, bound, panels, vectors, queries, buffers, matches = scan
    n_rows = len(points.rows)
    panel_size = panels.float_panel.shape[1]
    states = queries.states
    for first in range(0, len(vectors), len(buffers.pending_positions)):
        end = min(first + len(buffers.pending_positions), len(vectors))
        batch = QueryBatch(queries.indices[first:], queries.codes[first:], states[first:])
        start: Any = np.int64(0)  # For a literal, numba would compile `scan_range` a second time.
        while start < n_rows:
            stop = n_rows
            while stop // _STAGE_GROWTH > max(start + panel_size, 47):
                stop //= _STAGE_GROWTH
            stop = min(-(-stop // panel_size) * panel_size, n_rows)
            # The number of true neighbors before `stop` is approximately Poisson with this mean.
            expected = buffers.k * stop / n_rows
            rank = min(buffers.k, int(expected + 2.5 * math.sqrt(expected) + 3)) if estimate_radius else buffers.k
            scan_range(scan, start, stop, batch, end - first, first, rank)
            for q in range(first, end):
                rerank(states[q], vectors[q], points, bound, buffers, q - first, rank, stop == n_rows)
                if stop == n_rows:
                    candidates.write_matches(states[q], buffers, q - first, matches, q)
            start = stop
