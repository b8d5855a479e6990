"""The SIMD loops that estimate the distances from a few queries to many rows, and reject the distant rows.

As in a BLAS matrix product, a *panel* stores several rows interleaved, so that one load reads the same features of
all of them. A *microkernel* compares one panel with `SIMD_QUERIES` queries, and keeps every accumulator in a register.
It computes an estimate of the distance for each pair, and rejects the row if

    estimate + query.error_weight * row.error > query.threshold

`candidates.update_thresholds` sets both query fields so that no row within ``max_distance`` is rejected. An *opcode*
selects the arithmetic of the estimate: `INT8_DOT`, `INT8_SAD`, or a metric code for float64.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from knnpipe.neighbors.metrics import CHEBYSHEV, DOT, INT8_DOT, INT8_SAD, L1, L2, MINKOWSKI
from knnpipe.neighbors.simd import F32, F64, I32, I64, VECTOR_BYTES, Emitter, Value, define_intrinsic

# The accumulators of a microkernel occupy 24 of AVX-512's 32 registers, or 10 of AVX2's 16.
SIMD_QUERIES, _PANEL_VECTORS = (6, 4) if VECTOR_BYTES == 64 else (5, 2)
LEAF_SIZE = 32
MAX_PANEL_ROWS = 64
# Indices along the first axis of `row_terms`, a float32 array of shape (3, n_positions).
ERROR, STEP, OFFSET = range(3)

# The search state of one query. Microkernels read its fields by byte offset.
QUERY_STATE: Any = np.dtype(
    [
        ("error_weight", "f8"),  # The coefficient of a row's quantization error in its lower bound.
        ("threshold", "f8"),
        ("error_weight32", "f4"),  # The 8-bit microkernels compare in float32.
        ("threshold32", "f4"),
        ("step", "f4"),  # The quantization step, times the coefficient of the inner product in the estimate.
        ("bias", "i4"),  # Cancels ZERO_POINT in the integer inner product.
        ("error", "f8"),  # The norm of the quantization error.
        ("query_term", "f8"),  # The query-only term of the distance, which is moved from the estimate to the threshold.
        # If the microkernel runs on `sketches`, the float32 fields and `bias` describe the query's sketch, and these
        # four are used too.
        ("sketch_error", "f8"),
        ("sketch_query_term", "f8"),
        ("full_step", "f4"),
        ("full_bias", "i4"),
        ("max_distance", "f8"),  # The search radius, which never grows.
        ("min_dropped_distance", "f8"),  # The smallest distance at which a buffer overflow dropped a tie.
        ("n_false_positives", "i4"),  # Rows that passed the filter, but were beyond max_distance.
        ("n_leaf_visits", "i4"),
        ("n_pending", "i4"),
        ("n_deferred", "i4"),  # n_pending after the last update of max_distance.
        ("n_verified", "i4"),
        ("group", "i4"),
        ("status", "i4"),
    ],
    align=True,
)
QUERY_STATE_BYTES = QUERY_STATE.itemsize


def get_word_bytes(opcode: int) -> int:
    """Return the size of a *word*: the part of one row that a SIMD lane consumes per iteration."""
    return 4 if opcode == INT8_DOT else 8


def get_panel_size(opcode: int) -> int:
    """Return the number of rows in a panel."""
    return _PANEL_VECTORS * VECTOR_BYTES // get_word_bytes(opcode)


def _get_lane_type(opcode: int) -> ir.Type:
    return {INT8_DOT: I32, INT8_SAD: I64}.get(opcode, F64)


def _emit_microkernel(emit: Emitter, opcode: int, n_queries: int, n_vectors: int, args: Sequence[Value]) -> Value:
    """Emit the loop for ``n_queries`` queries and ``n_vectors`` registers of rows. See `_define_microkernel`."""
    panel, panel_stride, codes, code_stride, n_words, terms, term_stride, states, estimates, masks, p = args
    builder = emit.builder
    word_bytes = get_word_bytes(opcode)
    lane_type = _get_lane_type(opcode)
    n_lanes = VECTOR_BYTES // word_bytes
    n_rows = n_lanes * n_vectors

    def load_field(q: int, name: str, field_type: ir.Type, count: int = n_rows) -> Value:
        address = emit.offset(states, q * QUERY_STATE_BYTES + QUERY_STATE.fields[name][1])
        return emit.broadcast(emit.load(address, field_type), count)

    @cache  # LLVM cannot prove that the stores between queries do not alias the terms, and would reload them.
    def load_term(term: int) -> Value:
        return emit.load(emit.offset(terms, term, term_stride), F32, n_rows)

    def accumulate(total: Value, row: Value, query: Value) -> Value:
        if lane_type == F64:
            return emit.accumulate_float(opcode, total, row, query, p)
        return emit.accumulate_int8(opcode, total, row, query)

    def add_word(i: Value, totals: list[Value]) -> list[Value]:
        start = emit.offset(panel, i, panel_stride)
        rows = [emit.load(emit.offset(start, v * VECTOR_BYTES), lane_type, n_lanes) for v in range(n_vectors)]
        updated = []
        for q in range(n_queries):
            word = emit.load(emit.offset(emit.offset(codes, q, code_stride), i, word_bytes), lane_type)
            query = emit.broadcast(word, n_lanes)
            updated += [accumulate(totals[q * n_vectors + v], row, query) for v, row in enumerate(rows)]
        return updated

    zero = ir.VectorType(lane_type, n_lanes)(None)
    biases = [load_field(q, "bias", I32, n_lanes) if opcode == INT8_DOT else zero for q in range(n_queries)]
    totals = emit.loop(I64(0), n_words, [bias for bias in biases for _ in range(n_vectors)], add_word)

    any_passed = I64(0)
    float32_type = ir.VectorType(F32, n_rows)
    for q in range(n_queries):
        estimate = bound = emit.concatenate(totals[q * n_vectors : (q + 1) * n_vectors])
        if opcode == INT8_DOT:
            product = builder.fmul(builder.sitofp(estimate, float32_type), load_term(STEP))
            estimate = emit.call_math("fmuladd", product, load_field(q, "step", F32), load_term(OFFSET))
            bound = emit.call_math("fmuladd", load_field(q, "error_weight32", F32), load_term(ERROR), estimate)
        elif opcode == INT8_SAD:
            estimate = builder.sitofp(builder.trunc(estimate, ir.VectorType(I32, n_rows)), float32_type)
            bound = builder.fsub(estimate, load_term(ERROR))
        elif opcode == DOT:
            error_weight = load_field(q, "error_weight", F64)
            bound = emit.call_math("fmuladd", error_weight, builder.fpext(load_term(ERROR), bound.type), bound)
        threshold = load_field(q, "threshold", F64) if lane_type == F64 else load_field(q, "threshold32", F32)
        mask = builder.zext(builder.bitcast(builder.fcmp_unordered("<=", bound, threshold), ir.IntType(n_rows)), I64)
        emit.store(estimate, emit.offset(estimates, q * MAX_PANEL_ROWS * 8))
        emit.store(mask, emit.offset(masks, q * 8))
        any_passed = builder.or_(any_passed, mask)
    return any_passed


def _define_microkernel(opcodes: tuple[int, ...], n_queries: int, n_vectors: int) -> Any:
    """Return an intrinsic ``run(opcode, panel, queries, terms, outputs, p)`` for the given opcodes.

    Its arguments are addresses, and strides in bytes:

    - ``panel``: the rows' words, and the stride from one word to the next.
    - ``queries``: the queries' words, the stride from one query to the next, and the number of words.
    - ``terms``: the `row_terms` of the panel's first row, the stride between terms, and the first `QUERY_STATE`.
    - ``outputs``: the estimates, and a bit mask of the passing rows for each query.

    It returns the union of the masks.
    """
    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)

    @define_intrinsic(types.int64(types.int64, pair, triple, triple, pair, types.float64))
    def run(
        emit: Emitter, opcode: Value, panel: Value, queries: Value, terms: Value, outputs: Value, p: Value
    ) -> Value:
        args = [arg for group in (panel, queries, terms, outputs) for arg in cgutils.unpack_tuple(emit.builder, group)]
        return emit.switch(
            opcode,
            opcodes,
            I64(0),
            lambda case: _emit_microkernel(emit, case, n_queries, n_vectors, [*args, p]),
        )

    return run


KD_TREE_METRICS = (L1, L2, CHEBYSHEV, MINKOWSKI)
filter_panel = _define_microkernel((INT8_DOT, INT8_SAD, *KD_TREE_METRICS, DOT), SIMD_QUERIES, _PANEL_VECTORS)
filter_leaf = _define_microkernel(KD_TREE_METRICS, 1, LEAF_SIZE * 8 // VECTOR_BYTES)


@define_intrinsic(types.int64(*[types.int64] * 4))
def sum_int8_pair(emit: Emitter, opcode: Value, row: Value, query: Value, n_vectors: Value) -> Value:
    """Return the integer sum of an 8-bit opcode for one row and one query, given their contiguous codes."""

    def emit_sum(case: int) -> Value:
        lane_type = _get_lane_type(case)
        n_lanes = VECTOR_BYTES // get_word_bytes(case)

        def add_vector(i: Value, totals: list[Value]) -> list[Value]:
            vectors = (emit.load(emit.offset(start, i, VECTOR_BYTES), lane_type, n_lanes) for start in (row, query))
            return [emit.accumulate_int8(case, totals[0], *vectors)]

        (total,) = emit.loop(I64(0), n_vectors, [ir.VectorType(lane_type, n_lanes)(None)], add_vector)
        return emit.builder.sext(emit.reduce_lanes(emit.builder.add, total), I64)

    return emit.switch(opcode, (INT8_DOT, INT8_SAD), I64(0), emit_sum)
