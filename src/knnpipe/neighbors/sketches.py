"""Non-expansive dimensionality reduction, as a first filter for high-dimensional rows.

The *sketch* of a row x is xB, where the basis B satisfies |xB − qB| ≤ |x − q|. For l2, and cosine on normalized
vectors, B has orthonormal columns that span the leading principal components. For l1, each component is a signed sum
of a few features, and each feature is in exactly one sum. A row whose sketch is beyond a query's ``max_distance`` can
therefore be rejected. Sketches are computed in float32, and each has a bound on its rounding error.

On real data, a tenth of the dimensions typically rejects all but a few percent of the rows. The dimension is chosen by
a cost model on a sample.
"""

from typing import NamedTuple

import numpy as np

from knnpipe.neighbors.distance import Points, take_rows
from knnpipe.neighbors.metrics import COSINE, L1, L2
from knnpipe.utils import blas
from knnpipe.utils.jit import as_readonly, compile_fastmath_kernel
from knnpipe.utils.system import map_blocks

_MIN_FEATURES = 128
_MAX_FEATURES = 4096  # Fitting the l1 basis is quadratic in the number of features.
_N_FIT_ROWS = 1536
_N_VALIDATION_ROWS = 1024
_N_VALIDATION_QUERIES = 48
_COMPONENT_COUNTS = (16, 32, 48, 64, 96, 128, 160)
_MAX_PAIRING_ROUNDS = 4
# The cost model. Its unit is the cost of one feature of one (query, row) pair in a microkernel.
_REFINE_COST_PER_FEATURE = 3  # For a row whose sketch passes.
_REFINE_COST_PER_ROW = 1000
_TRANSFORM_COST = 4 / 4000  # Per element of the basis, amortized over a few thousand queries.
_MAX_RELATIVE_COST = 0.7  # Relative to a scan without sketches.
_FLOAT32_EPSILON = 1.2e-7
_BLOCK_ELEMENTS = 2**17


class Sketcher(NamedTuple):
    """The transform ``(row - center) @ basis``."""

    center: np.ndarray
    scale: float  # Brings typical values to about 1 during the float32 product.
    basis: np.ndarray  # float32, (n_features, n_components)


class Sketches(NamedTuple):
    points: Points  # In the units of the original rows. The metric is l1 or l2.
    errors: np.ndarray  # (n_rows,): a bound on the distance between the computed and the exact sketch.


def fit_sketcher(points: Points) -> Sketcher | None:
    """Return the sketcher with the lowest estimated search cost, or None if sketching would save little."""
    n_features = points.matrix.shape[1]
    n_validation = _N_VALIDATION_ROWS + _N_VALIDATION_QUERIES
    if points.metric not in (L1, L2, COSINE) or not _MIN_FEATURES <= n_features <= _MAX_FEATURES:
        return None
    if len(points.rows) <= n_validation + _COMPONENT_COUNTS[-1]:
        return None
    rng = np.random.default_rng(0)
    sample = take_rows(points, rng.permutation(points.rows)[: _N_FIT_ROWS + n_validation])
    center = sample.mean(axis=0)
    sample -= center
    scale = 1 / max(sample.max(), -sample.min(), 1e-100)
    validation, training = np.split((sample * scale).astype(np.float32), [n_validation])
    with blas.limit_threads():
        nearest_distances = _compute_validation_distances(validation, points.metric).min(axis=1, keepdims=True)

        def estimate_cost(basis: np.ndarray) -> float:
            distances = _compute_validation_distances(validation @ basis.astype(np.float32), points.metric)
            pass_rate = np.mean(distances <= nearest_distances)
            refine_cost = pass_rate * (_REFINE_COST_PER_FEATURE * n_features + _REFINE_COST_PER_ROW)
            return float(basis.shape[1] + refine_cost + _TRANSFORM_COST * basis.size)

        bases = _fit_signed_sum_bases(training) if points.metric == L1 else _fit_pca_bases(training)
        costs = list(map(estimate_cost, bases))
        if min(costs) > _MAX_RELATIVE_COST * n_features:
            return None
        basis = bases[int(np.argmin(costs))]
        if points.metric != L1:  # A random rotation equalizes the variances, which reduces the quantization error.
            basis = basis @ np.linalg.qr(rng.normal(size=(basis.shape[1],) * 2)).Q
    return Sketcher(as_readonly(center), float(scale), basis.astype(np.float32))


def _compute_validation_distances(validation: np.ndarray, metric: int) -> np.ndarray:
    """Return the l1 or squared l2 distances from the first `_N_VALIDATION_QUERIES` rows to the other rows."""
    queries, rows = np.split(validation, [_N_VALIDATION_QUERIES])
    if metric == L1:
        distances = np.empty((len(queries), len(rows)))
        _compute_pairwise_l1(queries, rows, distances)
        return distances
    return (queries**2).sum(axis=1)[:, None] - 2 * queries @ rows.T + np.einsum("ij,ij->i", rows, rows)


@compile_fastmath_kernel
def _compute_pairwise_l1(queries: np.ndarray, rows: np.ndarray, distances: np.ndarray) -> None:
    for i in range(len(rows)):
        for q in range(len(queries)):
            total = np.float32(0)
            for j in range(rows.shape[1]):
                total += abs(queries[q, j] - rows[i, j])
            distances[q, i] = total


def _fit_pca_bases(sample: np.ndarray) -> list[np.ndarray]:
    """Return an orthonormal float64 basis for each component count, from one step of subspace iteration."""
    component_counts = [count for count in _COMPONENT_COUNTS if count <= sample.shape[1] / 2]
    initial = sample[: component_counts[-1] + 16].T
    components = np.linalg.qr((sample.T @ (sample @ initial)).astype(float)).Q
    scores = sample @ components.astype(np.float32)
    components = components @ np.linalg.eigh((scores.T @ scores).astype(float)).eigenvectors[:, ::-1]
    return [components[:, :count] for count in component_counts]


def _fit_signed_sum_bases(sample: np.ndarray) -> list[np.ndarray]:
    """Return the basis after each round of merging correlated features in pairs, which halves the dimension."""
    basis = np.eye(sample.shape[1], dtype=np.float32)
    bases = []
    for _ in range(_MAX_PAIRING_ROUNDS):
        gram = sample.T @ sample
        norms = np.sqrt(gram.diagonal())
        # Summing two differences of opposite sign cancels the smaller one, which loosens the bound.
        losses = np.minimum.outer(norms, norms) * (1 - np.abs(gram) / (np.outer(norms, norms) + 1e-30))
        first, second = _match_greedily(losses, np.argsort(-norms))
        signs = np.where(gram[first, second] < 0, -1, 1).astype(np.float32) * (first != second)
        basis, sample = (matrix[:, first] + matrix[:, second] * signs for matrix in (basis, sample))
        bases.append(basis)
    return bases


def _match_greedily(losses: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return (2, n_pairs) feature indices, pairing each feature in ``order`` with the free one of smallest loss.

    If the number of features is odd, the last is paired with itself.
    """
    penalties = np.zeros(len(losses))  # Infinite once a feature is matched.
    pairs = []
    for feature in order:
        if not penalties[feature]:
            penalties[feature] = np.inf
            partner = int((losses[feature] + penalties).argmin())
            pairs.append((feature, feature if penalties[partner] else partner))
            penalties[partner] = np.inf
    return np.array(pairs).T


def compute_sketches(points: Points, sketcher: Sketcher, threads: int) -> Sketches:
    """Return the sketch of every row of ``points.matrix``, in row order."""
    n_rows, n_features = points.matrix.shape
    n_components = sketcher.basis.shape[1]
    matrix = np.empty((n_rows, n_components))
    norms = np.empty(n_rows)

    def transform_block(start: int, stop: int) -> None:
        centered = np.empty((stop - start, n_features), np.float32)
        _center_rows(points, sketcher.center, sketcher.scale, start, centered, norms)
        np.divide(centered @ sketcher.basis, sketcher.scale, out=matrix[start:stop], dtype=float)

    with blas.limit_threads():
        map_blocks(transform_block, n_rows, _BLOCK_ELEMENTS // n_features + 1, threads)
    # Each component sums n_features rounded products. A feature contributes to one component for l1, and to all for l2.
    metric, n_terms = (L1, n_features) if points.metric == L1 else (L2, n_components)
    errors = _FLOAT32_EPSILON * (n_features + 2) * n_terms**0.5 * norms + 1e-30
    return Sketches(points._replace(matrix=as_readonly(matrix), metric=metric), errors / sketcher.scale)


@compile_fastmath_kernel
def _center_rows(
    points: Points, center: np.ndarray, scale: float, start: int, centered: np.ndarray, norms: np.ndarray
) -> None:
    """Center and scale rows from ``start``. One that would overflow float32 gets an infinite norm, and so passes."""
    for i in range(len(centered)):
        values = points.matrix[start + i]
        factor = points.inverse_norms[start + i] if points.metric == COSINE else 1.0
        squared_norm = 0.0
        for j in range(len(values)):
            value = (values[j] * factor - center[j]) * scale
            squared_norm += value * value
            centered[i, j] = value
        norms[start + i] = np.sqrt(squared_norm)
        if not squared_norm < 1e60:
            norms[start + i] = np.inf
            for j in range(len(values)):
                centered[i, j] = 0
