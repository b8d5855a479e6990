"""Selection and sorting of short arrays.

Both compute ranks by SIMD counting, which at these sizes is faster than algorithms that mispredict branches.
An array of keys needs `PADDING` spare elements after its last key.
"""

import numpy as np
from llvmlite import ir
from numba import types

from knnpipe.neighbors.simd import F64, I64, Emitter, Value, define_intrinsic
from knnpipe.utils.jit import compile_helper

PADDING = 16
_MAX_RANK_SORT_SIZE = 384  # Rank sort is quadratic, so Shellsort is faster above this size.
SORT_SCRATCH_SHAPE = (2, _MAX_RANK_SORT_SIZE + PADDING)
_COUNTS_TYPE = ir.VectorType(I64, PADDING)


@define_intrinsic(types.int64(types.int64, types.int64, types.float64))
def _count_not_above(emit: Emitter, keys: Value, n_keys: Value, limit: Value) -> Value:
    """Return the number of keys that are at most ``limit``. The padding must be infinite."""
    builder = emit.builder
    limits = emit.broadcast(limit, PADDING)

    def count_vector(i: Value, counts: list[Value]) -> list[Value]:
        is_within = builder.fcmp_ordered("<=", emit.load(emit.offset(keys, i, PADDING * 8), F64, PADDING), limits)
        return [builder.sub(counts[0], builder.sext(is_within, _COUNTS_TYPE))]

    n_vectors = builder.udiv(builder.add(n_keys, I64(PADDING - 1)), I64(PADDING))
    (counts,) = emit.loop(I64(0), n_vectors, [_COUNTS_TYPE(None)], count_vector)
    return emit.call(f"llvm.vector.reduce.add.v{PADDING}i64", I64, counts)


@define_intrinsic(types.void(*[types.int64] * 4))
def _write_ranks(emit: Emitter, keys: Value, n_keys: Value, start: Value, ranks: Value) -> None:
    """Write the number of smaller keys for each of ``keys[start : start + PADDING]``."""
    builder = emit.builder
    vector = emit.load(emit.offset(keys, start, 8), F64, PADDING)

    def count_key(i: Value, counts: list[Value]) -> list[Value]:
        key = emit.broadcast(emit.load(emit.offset(keys, i, 8), F64), PADDING)
        return [builder.sub(counts[0], builder.sext(builder.fcmp_ordered("<", key, vector), _COUNTS_TYPE))]

    emit.store(emit.loop(I64(0), n_keys, [_COUNTS_TYPE(None)], count_key)[0], emit.offset(ranks, start, 8))


@compile_helper
def select_kth(keys: np.ndarray, n_keys: int, k: int, rank_tolerance: int) -> float:
    """Return a key of ``keys[:n_keys]`` whose rank is from k to ``k + rank_tolerance``, or inf if ``n_keys < k``."""
    low, high = -np.inf, np.inf
    if n_keys < k:
        return high
    for i in range(PADDING):
        keys[n_keys + i] = np.inf
    for key in keys[:n_keys]:
        if (low < key) & (key < high):
            rank = _count_not_above(keys.ctypes.data, n_keys, key)
            low, high = (key, high) if rank < k else (low, key)
            if (k <= rank) & (rank <= k + rank_tolerance):
                break
    return high


@compile_helper
def sort_pairs(
    keys: np.ndarray, rows: np.ndarray, n_keys: int, out_keys: np.ndarray, out_rows: np.ndarray, scratch: np.ndarray
) -> None:
    """Write the first ``n_keys`` pairs in order of (key, row). ``scratch`` is int64, of `SORT_SCRATCH_SHAPE`."""
    stride = 1
    if n_keys <= _MAX_RANK_SORT_SIZE:
        ranks, tie_counts = scratch[0], scratch[1]
        for start in range(0, n_keys, PADDING):
            _write_ranks(keys.ctypes.data, n_keys, start, ranks.ctypes.data)
            for i in range(PADDING):
                tie_counts[start + i] = 0
        for i in range(n_keys):  # Equal keys have equal ranks. The insertion sort below orders them by row.
            rank = ranks[i]
            destination = rank + tie_counts[rank]
            tie_counts[rank] += 1
            out_keys[destination] = keys[i]
            out_rows[destination] = rows[i]
    else:
        for i in range(n_keys):
            out_keys[i] = keys[i]
            out_rows[i] = rows[i]
        while stride < n_keys // 9:
            stride = 3 * stride + 1
    while stride > 0:  # Shellsort, whose last pass is an insertion sort.
        for i in range(stride, n_keys):
            key = out_keys[i]
            row = out_rows[i]
            j = i
            while j >= stride:
                previous_key, previous_row = out_keys[j - stride], out_rows[j - stride]
                if not (previous_key > key) | (previous_key == key) & (previous_row > row):
                    break
                out_keys[j], out_rows[j] = previous_key, previous_row
                j -= stride
            out_keys[j] = key
            out_rows[j] = row
        stride //= 3
