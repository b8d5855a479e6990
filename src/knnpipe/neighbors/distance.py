"""The exact float64 distances, computed from direct differences.

Each sum runs in eight lanes and then over the remaining features, with no fused multiply-add. That order is the same
on every CPU and, up to 128 features, equals NumPy's pairwise summation.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from knnpipe.neighbors.metrics import CHEBYSHEV, COSINE, DOT, L1, L2, MINKOWSKI
from knnpipe.neighbors.simd import F64, I64, Emitter, Value, prefetch
from knnpipe.utils.jit import compile_helper, compile_kernel

# Normalizing two parallel vectors can leave this cosine distance between them, so up to this it is reported as 0.
COSINE_EPSILON = 1e-28


class Points(NamedTuple):
    """A matrix, the order in which a strategy stores its rows, and the metric."""

    matrix: np.ndarray  # (n_rows, n_features)
    inverse_norms: np.ndarray  # (n_rows,), with 0 for a zero vector. Only used for cosine.
    rows: np.ndarray  # (n_positions,): the row at each position. Duplicate rows may be omitted.
    groups: np.ndarray  # (n_rows,): the group whose queries exclude the row, or -1. Empty if there are no groups.
    metric: int
    p: float


def take_rows(points: Points, rows: np.ndarray) -> np.ndarray:
    """Return a float64 copy of the given rows, normalized if the metric is cosine."""
    sample = points.matrix[rows].astype(np.float64, copy=False)
    if points.metric == COSINE:
        sample *= points.inverse_norms[rows, None]
    return sample


@compile_helper
def transpose_rows(points: Points, start: int, stop: int, columns: np.ndarray) -> None:
    """Copy the rows at positions ``start:stop`` to the columns of ``columns``, normalized if the metric is cosine."""
    for position in range(start, stop):
        row = points.rows[position]
        factor = points.inverse_norms[row] if points.metric == COSINE else 1.0
        for j in range(points.matrix.shape[1]):
            columns[j, position - start] = points.matrix[row, j] * factor


def _define_reduction(metric: int) -> Any:
    """Return ``f(matrix, row, factor, vector)``, which reduces the terms of ``matrix[row] * factor`` and ``vector``."""

    @intrinsic
    def reduce_row(_: Any, matrix: Any, row: Any, factor: Any, vector: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            emit = Emitter(builder)
            element_type = context.get_data_type(matrix.dtype)
            array = context.make_array(matrix)(context, builder, args[0])
            n_features = builder.extract_value(array.shape, 1)
            itemsize = matrix.dtype.bitwidth // 8
            row_address = emit.offset(builder.ptrtoint(array.data, I64), builder.mul(args[1], n_features), itemsize)
            vector_address = builder.ptrtoint(context.make_array(vector)(context, builder, args[3]).data, I64)

            def add_terms(i: Value, totals: list[Value]) -> list[Value]:
                n_lanes = totals[0].type.count
                x = emit.load(emit.offset(row_address, i, n_lanes * itemsize), element_type, n_lanes)
                if element_type != F64:
                    x = (builder.fpext if matrix.dtype == types.float32 else builder.uitofp)(x, totals[0].type)
                x = builder.fmul(x, emit.broadcast(args[2], n_lanes))
                y = emit.load(emit.offset(vector_address, i, n_lanes * 8), F64, n_lanes)
                return [emit.accumulate_float(metric, totals[0], x, y)]

            n_vectors = builder.lshr(n_features, I64(3))
            (total,) = emit.loop(I64(0), n_vectors, [ir.VectorType(F64, 8)(0.0)], add_terms)
            for n_lanes in (8, 4, 2):
                halves = (emit.shuffle(total, total, range(i, n_lanes, 2)) for i in (0, 1))
                total = (emit.maximum if metric == CHEBYSHEV else builder.fadd)(*halves)
            (total,) = emit.loop(builder.shl(n_vectors, I64(3)), n_features, [total], add_terms)
            return builder.extract_element(total, I64(0))

        return types.float64(matrix, types.intp, types.float64, vector), generate

    return reduce_row


manhattan, squared_euclidean, chebyshev, negative_dot = map(_define_reduction, (L1, L2, CHEBYSHEV, DOT))


@compile_helper
def compute_distances(points: Points, query: np.ndarray, rows: np.ndarray, distances: np.ndarray) -> None:
    """Write the distance from ``query`` to each of ``rows``. For cosine, ``query`` must be normalized or zero."""
    matrix = points.matrix
    metric = points.metric
    is_zero_query = metric == COSINE
    for value in query:
        if not is_zero_query:
            break
        is_zero_query = value == 0
    for row in rows:
        prefetch(np.int64(matrix.ctypes.data) + row * matrix.strides[0])
    for i, row in enumerate(rows):
        if metric == L2:
            distance = math.sqrt(squared_euclidean(matrix, row, 1.0, query))
        elif metric == L1:
            distance = manhattan(matrix, row, 1.0, query)
        elif metric == COSINE:
            distance = 0.5 * squared_euclidean(matrix, row, points.inverse_norms[row], query)
            distance = (
                1.0 if is_zero_query or points.inverse_norms[row] == 0 else distance * (distance > COSINE_EPSILON)
            )
        elif metric == DOT:
            distance = negative_dot(matrix, row, 1.0, query)
        else:
            distance = chebyshev(matrix, row, 1.0, query)
            if metric == MINKOWSKI and distance > 0:
                total = 0.0
                for j in range(len(query)):  # Dividing by the largest difference prevents overflow.
                    total += (abs(matrix[row, j] - query[j]) / distance) ** points.p
                distance *= total ** (1 / points.p)
        distances[i] = distance


@compile_kernel
def compute_norms(matrix: np.ndarray, zeros: np.ndarray, norms: np.ndarray) -> None:
    """Write the Euclidean norm of each row. ``zeros`` has shape (n_features,)."""
    for row in range(len(matrix)):
        norms[row] = math.sqrt(squared_euclidean(matrix, row, 1.0, zeros))
