"""Solve the kriging systems of several queries at once, with one query in each SIMD lane.

One system is too small and too triangular to fill the vector registers. The lanes do not interact, and a lane with
fewer points is padded with points of infinite noise, which add exact zeros. So a query's weights do not depend on the
other queries.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from knnpipe.models.learned.kernels import Kernel, evaluate_kernel
from knnpipe.models.voting import TIE_TOLERANCE
from knnpipe.neighbors.metrics import DOT, L1, L2
from knnpipe.neighbors.simd import F32, F64, I64, Emitter, Value, allocate_aligned, define_intrinsic, prefetch
from knnpipe.utils.jit import as_readonly, compile_helper, compile_kernel
from knnpipe.utils.system import map_blocks

MAX_TIED_POINTS = 256  # If more points tie at the K-th distance, none of them is used.
_MIN_NOISE = 1e-5  # For a point with many rows. It exceeds the rounding error of float32 distances.
_N_LANES = 8
_BLOCK_QUERIES = 2048  # Per task of a thread.
_LINE_COMPONENTS = 16  # In one cache line.
_BLOCK_POINTS = 4  # The accumulators of this many points stay in registers.


class Systems(NamedTuple):
    """The neighbors of each query, in order of distance."""

    query_coordinates: np.ndarray  # (n_queries, n_components)
    bounds: np.ndarray  # (n_queries, 2) the start and stop of each query in the next two arrays.
    neighbors: np.ndarray  # Indices into the next two arrays.
    distances: np.ndarray
    point_coordinates: np.ndarray  # (n_points, n_components)
    point_sizes: np.ndarray


class _Buffers(NamedTuple):
    """Working memory. The last axis has point i of lane l at index ``i * _N_LANES + l``."""

    coordinates: np.ndarray  # A row per component.
    distances: np.ndarray  # From the point of the current column.
    cholesky: np.ndarray  # A row per column of the lower factor. The diagonal holds reciprocals.
    solution: np.ndarray
    counts: np.ndarray  # (_N_LANES, n_points) the number of rows that each point counts as.
    n_points: np.ndarray  # (_N_LANES,)

    @classmethod
    def allocate_for(cls, n_neighbors: int, k: int, n_components: int) -> _Buffers:
        capacity = min(n_neighbors, k + MAX_TIED_POINTS) + 1
        # An odd number of cache lines per row spreads the rows over the cache's sets.
        width = (capacity + _BLOCK_POINTS + 1 | 1) * _N_LANES
        return cls(
            coordinates=allocate_aligned((n_components, width), np.float32),
            distances=allocate_aligned((width,), np.float32),
            cholesky=allocate_aligned((capacity, width)),
            solution=allocate_aligned((width,)),
            counts=np.zeros((_N_LANES, n_neighbors + 1)),
            n_points=np.zeros(_N_LANES, np.int64),
        )


def solve_systems(systems: Systems, k: int, kernels: list[Kernel], threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of each neighbor, and each query's unexplained fraction of the variance.

    Both are means over ``kernels``, each of which applies to the next ``n_components`` coordinates.
    """
    systems = Systems(*map(as_readonly, systems))
    weights, variances = np.zeros(len(systems.neighbors)), np.zeros(len(systems.bounds))
    order = np.argsort(systems.bounds[:, 0])  # In the order of the search, consecutive queries share neighbors.
    n_neighbors = int(np.diff(systems.bounds).max(initial=0))

    def solve_block(start: int, stop: int) -> None:
        buffers = _Buffers.allocate_for(n_neighbors, k, max(kernel.n_components for kernel in kernels))
        offset = 0
        for kernel in kernels:
            _add_weights(systems, order[start:stop], k, offset, kernel, buffers, weights, variances)
            offset += kernel.n_components

    map_blocks(solve_block, len(order), _BLOCK_QUERIES, threads)
    weights /= len(kernels)
    return weights, variances / len(kernels)


def _define_accumulation(metric: int, element_type: ir.Type, itemsize: int) -> Any:
    """Return ``f(source, row_stride, n_rows, n_points, out)``, whose first and last arguments are addresses.

    For each of ``n_points`` points from ``source``, it adds to ``out`` the terms of ``metric`` between that point and
    the first, over ``n_rows`` rows. The number of points is rounded up to a multiple of `_BLOCK_POINTS`.
    """
    n_elements = _BLOCK_POINTS * _N_LANES

    @define_intrinsic(types.void(*[types.int64] * 5))
    def accumulate(emit: Emitter, source: Value, row_stride: Value, n_rows: Value, n_points: Value, out: Value) -> None:
        def process_block(block: Value, _: list[Value]) -> list[Value]:
            def add_row(row: Value, totals: list[Value]) -> list[Value]:
                start = emit.offset(source, row, row_stride)
                first = emit.concatenate([emit.load(start, element_type, _N_LANES)] * _BLOCK_POINTS)
                others = emit.load(emit.offset(start, block, n_elements * itemsize), element_type, n_elements)
                return [emit.accumulate_float(metric, totals[0], others, first, p=F64(0))]

            address = emit.offset(out, block, n_elements * itemsize)
            emit.store(emit.loop(I64(0), n_rows, [emit.load(address, element_type, n_elements)], add_row)[0], address)
            return []

        n_blocks = emit.builder.udiv(emit.builder.add(n_points, I64(_BLOCK_POINTS - 1)), I64(_BLOCK_POINTS))
        emit.loop(I64(0), n_blocks, [], process_block)

    return accumulate


_add_absolute_differences = _define_accumulation(L1, F32, 4)
_add_squared_differences = _define_accumulation(L2, F32, 4)
_subtract_products = _define_accumulation(DOT, F64, 8)


@compile_helper
def _compute_effective_counts(systems: Systems, query: int, k: int, out: np.ndarray) -> int:
    """Write the number of rows that each point counts as, and return the number of points to use."""
    start, stop = systems.bounds[query, 0], systems.bounds[query, 1]
    distances, neighbors, sizes = systems.distances[start:stop], systems.neighbors[start:stop], systems.point_sizes
    last = 0
    n_rows = sizes[neighbors[0]]
    while n_rows < k and last + 1 < len(neighbors):
        last += 1
        n_rows += sizes[neighbors[last]]
    low, high = distances[last] * (1 - TIE_TOLERANCE), distances[last] * (1 + TIE_TOLERANCE)
    n_points = 0
    n_nearer_points = 0
    n_nearer_rows = 0.0
    n_tied_rows = 0.0
    while n_points < len(neighbors) and distances[n_points] <= high:
        out[n_points] = sizes[neighbors[n_points]]
        if distances[n_points] < low:
            n_nearer_points = n_points + 1
            n_nearer_rows += out[n_points]
        else:
            n_tied_rows += out[n_points]
        n_points += 1
    for i in range(n_nearer_points, n_points):
        out[i] *= min((k - n_nearer_rows) / n_tied_rows, 1.0)
    return n_points if n_points - n_nearer_points <= MAX_TIED_POINTS else n_nearer_points


@compile_helper
def _compute_column(kernel: Kernel, j: int, n: int, buffers: _Buffers) -> None:
    """Compute column ``j`` of the Cholesky factor of ``n`` points. Its entry ``n`` is for the query."""
    coordinates, distances, cholesky = buffers.coordinates, buffers.distances, buffers.cholesky
    start, length = j * _N_LANES, (n + 1 - j) * _N_LANES
    column = cholesky[j, start:]
    for i in range(length):
        distances[i] = 0
    arguments = np.int64(coordinates.ctypes.data) + 4 * start, coordinates.strides[0], kernel.n_components, n + 1 - j
    if kernel.is_l1:
        _add_absolute_differences(*arguments, np.int64(distances.ctypes.data))
    else:
        _add_squared_differences(*arguments, np.int64(distances.ctypes.data))
        for i in range(length):
            distances[i] = math.sqrt(distances[i])
    for i in range(length):
        column[i] = evaluate_kernel(distances[i], kernel.smoothness)
    source = np.int64(cholesky.ctypes.data) + 8 * start
    _subtract_products(source, cholesky.strides[0], j, n + 1 - j, np.int64(column.ctypes.data))
    for lane in range(_N_LANES):
        noise = max(kernel.noise / buffers.counts[lane, j], _MIN_NOISE) if j < buffers.n_points[lane] else np.inf
        scale = column[lane] = 1 / math.sqrt(max(column[lane] + noise, 1e-12))
        for i in range(1, n + 1 - j):
            column[np.uint64(i * _N_LANES + lane)] *= scale


@compile_kernel
def _add_weights(
    systems: Systems,
    queries: np.ndarray,
    k: int,
    component_offset: int,
    kernel: Kernel,
    buffers: _Buffers,
    out_weights: np.ndarray,
    out_variances: np.ndarray,
) -> None:
    """Solve the systems of ``queries`` under one kernel, whose coordinates start at ``component_offset``.

    The query is one more row of the matrix, so the factorization also does the forward substitution.
    """
    coordinates, _, cholesky, solution, counts, n_points = buffers
    for first in range(0, len(queries), _N_LANES):
        batch = queries[first : first + _N_LANES]
        n = np.int64(0)
        for lane in range(_N_LANES):
            n_points[lane] = 0
        for lane, query in enumerate(batch):
            n_points[lane] = _compute_effective_counts(systems, query, k, counts[lane])
            n = max(n, n_points[lane])
            for i in range(n_points[lane]):
                source = systems.point_coordinates[systems.neighbors[systems.bounds[query, 0] + i]]
                for component in range(0, kernel.n_components + _LINE_COMPONENTS - 1, _LINE_COMPONENTS):
                    prefetch(np.int64(source.ctypes.data) + 4 * (component_offset + component))
        for lane, query in enumerate(batch):
            for i in range(n + 1):
                source = systems.query_coordinates[query, component_offset:]
                if i < n_points[lane]:
                    source = systems.point_coordinates[
                        systems.neighbors[systems.bounds[query, 0] + i], component_offset:
                    ]
                for component in range(kernel.n_components):
                    coordinates[component, np.uint64(i * _N_LANES + lane)] = source[component]
        for j in range(n):
            _compute_column(kernel, j, n, buffers)
        for lane, query in enumerate(batch):
            explained_variance = 0.0
            for j in range(n_points[lane] - 1, -1, -1):
                column = cholesky[j]
                total = column[n * _N_LANES + lane]
                explained_variance += total * total
                for i in range(j + 1, n_points[lane]):
                    index = np.uint64(i * _N_LANES + lane)
                    total -= column[index] * solution[index]
                weight = solution[j * _N_LANES + lane] = total * column[j * _N_LANES + lane]
                out_weights[systems.bounds[query, 0] + j] += weight
            out_variances[query] += (max(1 - explained_variance, 0.0) + kernel.noise) / (1 + kernel.noise)
