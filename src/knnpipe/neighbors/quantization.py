"""8-bit scalar quantization, and the error bounds that make filtering on its codes exact.

Let x be a row and q a query, both centered and scaled. Let x̂ be the vector that the codes of x represent, and
e_x = |x − x̂|.

**l2, and cosine as l2 on normalized vectors.** Each vector has its own quantization step. By the triangle inequality,
a row within distance T of the query has |q̂ − x̂| ≤ T + e_q + e_x. Squaring this, with R = T + e_q, gives

    (|x̂|² − e_x²) − 2 q̂·x̂ − 2 R e_x ≤ R² − |q̂|².

**dot.** With center c, the uncentered product is q·x + c·x + c·(q + c). By the Cauchy-Schwarz inequality,

    |q·x − q̂·x̂| ≤ |q̂| e_x + e_q |x| ≤ (|q̂| + e_q / ρ) max(e_x, ρ |x|)    for any ρ > 0.

**l1.** All features share one step, and values outside a range of 255 steps are clipped. Clipping cannot increase a
distance, so with e as the l1 norm of the rounding error alone, |q̂ − x̂| ≤ T + e_q + e_x.

Each term is relaxed by `ROUNDING_MARGIN`. A row that would overflow float32 has an infinite error, and always passes.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from knnpipe.neighbors import simd
from knnpipe.neighbors.candidates import ROUNDING_MARGIN
from knnpipe.neighbors.distance import Points, chebyshev, manhattan, negative_dot, squared_euclidean, take_rows
from knnpipe.neighbors.metrics import COSINE, DOT, INT8_DOT, INT8_SAD, L1
from knnpipe.neighbors.microkernels import SIMD_QUERIES, get_panel_size, get_word_bytes
from knnpipe.neighbors.simd import VECTOR_BYTES, ZERO_POINT
from knnpipe.utils.jit import as_readonly, compile_kernel
from knnpipe.utils.system import map_blocks

_RHO = 2.0**-7  # The typical relative quantization error, which makes the bound for dot tight.
_SAMPLE_SIZE = 256
# Vectors whose largest value is outside this range are not quantized, since float32 must hold its square.
_MIN_MAGNITUDE = 1e-15
_MAX_MAGNITUDE = 1e15


class Quantizer(NamedTuple):
    """The transform ``(vector - center) * scale`` that precedes rounding."""

    opcode: int
    center: np.ndarray  # For l1, the lower end of each feature's range.
    scale: float


class QuantizedVectors(NamedTuple):
    """The codes of some vectors, and each vector's terms in the bounds."""

    words: np.ndarray  # uint32, (n_panels, n_words, panel_size * word_bytes / 4)
    error: np.ndarray  # e_x
    step: np.ndarray
    norm: np.ndarray  # |x̂|
    center_product: np.ndarray  # c·x
    code_sum: np.ndarray

    @property
    def codes(self) -> np.ndarray:
        """A uint8 view of shape (n_vectors, n_bytes). It requires a panel size of 1."""
        return self.words.reshape(len(self.words), -1).view(np.uint8)


def fit_quantizer(sample: np.ndarray, metric: int) -> Quantizer:
    """Return a quantizer for a sample of rows. The choice affects only the speed of a search."""
    sorted_sample = np.sort(sample, axis=0)
    low, median, high = sorted_sample[[0, len(sample) // 2, -1]]
    max_deviations = np.abs(sample - median).max(axis=1)
    if metric != L1:
        return Quantizer(INT8_DOT, as_readonly(median), 1 / max(float(np.median(max_deviations)), 1e-100))

    def make_quantizer(span: float) -> Quantizer:
        scale = 255 / max(span, 1e-100)
        start = np.maximum(np.minimum(median - span / 2, high - span), low)
        # Most values of a sparse feature equal its median, so the grid represents the median exactly.
        return Quantizer(INT8_SAD, as_readonly(median - np.round((median - start) * scale) / scale), scale)

    def compute_median_error(quantizer: Quantizer) -> float:
        scaled = (sample[:64] - quantizer.center) * quantizer.scale
        return float(np.median(np.abs(scaled - np.clip(np.round(scaled), 0, 255)).sum(axis=1))) / quantizer.scale

    spans = [float((high - low).max()), *2 * np.quantile(max_deviations, [0.9, 0.5, 0.1])]
    return min(map(make_quantizer, spans), key=compute_median_error)


def quantize_rows(points: Points, interleave: bool, threads: int) -> tuple[Quantizer, QuantizedVectors]:
    """Fit a quantizer and return it with the codes by position: in panels if ``interleave``, else contiguous."""
    n_rows = len(points.rows)
    quantizer = fit_quantizer(take_rows(points, points.rows[:: n_rows // _SAMPLE_SIZE + 1]), points.metric)
    panel_size = get_panel_size(quantizer.opcode) if interleave else 1
    output = _allocate_output(n_rows, points.matrix.shape[1], quantizer.opcode, panel_size)
    map_blocks(partial(_quantize_range, points, quantizer, output, zero_point=ZERO_POINT), n_rows, 4096, threads)
    return quantizer, output


def quantize_queries(queries: Points, quantizer: Quantizer) -> QuantizedVectors:
    """Return the contiguous codes of the queries, followed by `SIMD_QUERIES` vectors of padding."""
    n_queries, n_features = queries.matrix.shape
    output = _allocate_output(n_queries + SIMD_QUERIES, n_features, quantizer.opcode, 1)
    _quantize_range(queries, quantizer, output, 0, n_queries, zero_point=0)
    return output


def _allocate_output(n_vectors: int, n_features: int, opcode: int, panel_size: int) -> QuantizedVectors:
    """Return zeroed arrays. With a panel size of 1, each vector is padded to a multiple of the register size."""
    word_bytes = get_word_bytes(opcode)
    n_bytes = math.ceil(n_features / VECTOR_BYTES) * VECTOR_BYTES if panel_size == 1 else n_features
    shape = math.ceil(n_vectors / panel_size), math.ceil(n_bytes / word_bytes), panel_size * word_bytes // 4
    return QuantizedVectors(simd.allocate_aligned(shape, np.uint32), *np.zeros((5, shape[0] * panel_size)))


def _quantize_range(
    points: Points, quantizer: Quantizer, output: QuantizedVectors, start: int, stop: int, zero_point: int
) -> None:
    """Quantize the positions ``start:stop``. With a ``zero_point`` of 0, INT8_DOT codes are signed."""
    row_bytes = np.zeros(output.words.shape[1] * get_word_bytes(quantizer.opcode), np.uint8)
    max_code = zero_point - 1 if zero_point else 127
    scratch = np.zeros((4, points.matrix.shape[1]))
    scratch[3] = quantizer.center * quantizer.scale
    row_words = row_bytes.view(np.uint32)
    _encode_rows(points, quantizer, output, start, stop, zero_point, max_code, scratch, row_bytes, row_words)


@compile_kernel
def _encode_rows(
    points: Points,
    quantizer: Quantizer,
    output: QuantizedVectors,
    start: int,
    stop: int,
    zero_point: int,
    max_code: int,
    scratch: np.ndarray,
    row_bytes: np.ndarray,
    row_words: np.ndarray,
) -> None:
    """Encode each row in ``row_bytes``, and copy it to its panel through ``row_words``, a view of the same memory."""
    x, codes, zeros, center = scratch[0], scratch[1], scratch[2], scratch[3]
    parts_per_word = 1 if quantizer.opcode == INT8_DOT else 2
    panel_size = output.words.shape[2] // parts_per_word
    for position in range(start, stop):
        row = points.rows[position]
        values = points.matrix[row]
        factor = points.inverse_norms[row] if points.metric == COSINE else 1.0
        for j in range(len(x)):
            x[j] = (values[j] * factor - quantizer.center[j]) * quantizer.scale
        if quantizer.opcode == INT8_SAD:
            for j in range(len(x)):
                x[j] = min(max(x[j], 0.0), 255.0)
                codes[j] = np.rint(x[j])
                row_bytes[j] = np.int32(codes[j])
            output.error[position] = manhattan(scratch, 0, 1.0, codes) * (1 + ROUNDING_MARGIN) + ROUNDING_MARGIN
        else:
            magnitude = chebyshev(scratch, 0, 1.0, zeros)
            center_product = -negative_dot(scratch, 0, 1.0, center) if points.metric == DOT else 0.0
            is_in_range = magnitude < _MAX_MAGNITUDE and abs(center_product) < _MAX_MAGNITUDE**2
            step = magnitude / max_code if is_in_range and magnitude > _MIN_MAGNITUDE else 0.0
            inverse_step = 1 / step if step else 0.0
            code_sum = 0
            for j in range(len(x)):
                codes[j] = np.rint(x[j] * inverse_step)
                row_bytes[j] = np.int32(codes[j]) + zero_point
                code_sum += int(np.int32(codes[j]))
            norm = math.sqrt(squared_euclidean(scratch, 1, step, zeros))
            error = math.sqrt(squared_euclidean(scratch, 1, step, x))
            error = error * (1 + ROUNDING_MARGIN) + ROUNDING_MARGIN * norm + _MIN_MAGNITUDE
            terms = (error, center_product) if is_in_range else (np.inf, 0.0)
            output.error[position], output.center_product[position] = terms
            output.step[position] = step
            output.norm[position] = norm
            output.code_sum[position] = code_sum
        panel = output.words[position // panel_size]
        offset = position % panel_size * parts_per_word
        for part in range(parts_per_word):
            for word in range(len(panel)):
                panel[word, np.uint64(offset + part)] = row_words[np.uint64(word * parts_per_word + part)]


def compute_row_terms(rows: QuantizedVectors, metric: int) -> np.ndarray:
    """Return the rows' terms in the bound, as a float32 array indexed by `ERROR`, `STEP` and `OFFSET`."""
    error = rows.error
    if metric == DOT:
        offset = -rows.center_product - ROUNDING_MARGIN * np.abs(rows.center_product)
        error = np.maximum(error, _RHO * (rows.norm + error))
    else:
        offset = (1 - ROUNDING_MARGIN) * rows.norm**2 - (1 + ROUNDING_MARGIN) * np.where(error < np.inf, error, 0) ** 2
    terms = simd.allocate_aligned((3, len(error)), np.float32)
    with np.errstate(over="ignore"):  # An error that overflows to infinity makes its row pass.
        terms[:] = error, rows.step, offset
    return terms


def set_query_terms(states: np.ndarray, quantized: QuantizedVectors, quantizer: Quantizer, queries: Points) -> None:
    """Write the queries' terms in the bound to their states."""
    states["error"] = quantized.error
    states["error_weight"] = -1
    states["step"] = -2 * quantized.step
    states["bias"] = -ZERO_POINT * quantized.code_sum
    states["query_term"] = -(1 - ROUNDING_MARGIN) * quantized.norm**2
    if queries.metric == DOT:
        n_queries = len(queries.matrix)
        center = quantizer.center * quantizer.scale
        with np.errstate(over="ignore", invalid="ignore"):
            center_norm = np.linalg.norm(center)
            # The rounding error of the exact float64 product, divided by the norm of the other vector.
            rounding = 1e-15 * len(center) * (quantized.norm + quantized.error + 2 * center_norm)
            states["step"] = -quantized.step
            states["error_weight"] = -(quantized.norm + (quantized.error + rounding) / _RHO) * (1 + ROUNDING_MARGIN)
            center_products = np.einsum("ij,j->i", queries.matrix * quantizer.scale, center)
            states["query_term"][:n_queries] = center_products + rounding[:n_queries] * center_norm


def set_sketch_terms(states: np.ndarray, sketches: QuantizedVectors) -> None:
    """Make the microkernel use the terms of the queries' `sketches`. Call it after `set_query_terms`."""
    states["full_step"] = states["step"]
    states["full_bias"] = states["bias"]
    states["step"] = -2 * sketches.step
    states["bias"] = -ZERO_POINT * sketches.code_sum
    states["sketch_error"] = sketches.error
    states["sketch_query_term"] = -(1 - ROUNDING_MARGIN) * sketches.norm**2
