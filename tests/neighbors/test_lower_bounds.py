"""The invariants on which the filters' exactness depends."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from knnpipe.neighbors import kd_tree, quantization
from knnpipe.neighbors.index import NeighborIndex
from knnpipe.neighbors.inverted_file import fit_directions
from knnpipe.neighbors.kd_tree import LEFT_CHILD
from knnpipe.neighbors.microkernels import LEAF_SIZE
from knnpipe.neighbors.simd import ZERO_POINT
from knnpipe.neighbors.sketches import compute_sketches, fit_sketcher

SCIPY_METRICS = {"l1": "cityblock", "l2": "euclidean"}


def make_points(matrix, metric="l2"):
    return NeighborIndex(matrix, metric)._points


def make_noise(n_rows, n_features):
    return np.random.default_rng(0).normal(size=(n_rows, n_features))


def test_l2_quantization_error_is_a_tight_upper_bound():
    rows = make_noise(300, 20) * np.geomspace(1e-3, 1e3, 300)[:, None]
    quantizer, quantized = quantization.quantize_rows(make_points(rows), interleave=False, threads=1)
    decoded = (quantized.codes[:, :20].astype(int) - ZERO_POINT) * quantized.step[:, None]
    errors = np.linalg.norm((rows - quantizer.center) * quantizer.scale - decoded, axis=1)
    assert (errors <= quantized.error).all()
    assert (quantized.error < 1.01 * errors).all()


def test_l1_code_distance_minus_errors_is_a_lower_bound():
    rows = np.random.default_rng(0).standard_cauchy((300, 20))  # Outliers are clipped.
    quantizer, quantized = quantization.quantize_rows(make_points(rows, "l1"), interleave=False, threads=1)
    bounds = cdist(quantized.codes, quantized.codes, "cityblock") - np.add.outer(quantized.error, quantized.error)
    assert (bounds <= cdist(rows, rows, "cityblock") * quantizer.scale).all()


def test_row_that_overflows_float32_has_infinite_error():
    rows = make_noise(300, 20)
    rows[7] *= 1e40
    _, quantized = quantization.quantize_rows(make_points(rows), interleave=False, threads=1)
    assert np.flatnonzero(np.isinf(quantized.error)).tolist() == [7]


@pytest.mark.parametrize("metric", ["l1", "l2", "cosine"])
def test_sketcher_is_fitted_only_for_correlated_features(metric):
    noise = make_noise(3000, 400)
    assert fit_sketcher(make_points(noise, metric)) is None
    assert fit_sketcher(make_points(noise.cumsum(axis=1), metric)).basis.shape[1] < 100


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_sketch_distance_minus_errors_is_a_lower_bound(metric):
    points = make_points(make_noise(1500, 200).cumsum(axis=1), metric)
    sketches = compute_sketches(points, fit_sketcher(points), threads=1)
    rows, sketch_rows, errors = points.matrix[:100], sketches.points.matrix[:100], sketches.errors[:100]
    bounds = cdist(sketch_rows, sketch_rows, SCIPY_METRICS[metric]) - np.add.outer(errors, errors)
    assert (bounds <= cdist(rows, rows, SCIPY_METRICS[metric])).all()


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_projection_is_non_expansive(metric):
    rows = make_noise(200, 30).cumsum(axis=1)
    projections = rows @ fit_directions(make_points(rows, metric)).T
    bounds = cdist(projections, projections, SCIPY_METRICS[metric]) - 1e-11  # For l1, some are equal up to rounding.
    assert (bounds <= cdist(rows, rows, SCIPY_METRICS[metric])).all()


@pytest.mark.parametrize(
    ("rows", "threads"),
    [(make_noise(1000, 3), 1), (make_noise(20_000, 2), 3), (np.exp(20 * make_noise(1000, 1)), 1)],
    ids=["gaussian", "parallel build", "skewed"],
)
def test_kd_tree_has_balanced_nodes_and_tight_boxes(rows, threads):
    points = make_points(rows)
    tree = kd_tree.build_tree(points, threads)
    assert_array_equal(np.sort(points.rows), np.arange(len(rows)))
    assert_array_equal(tree.columns[:, : len(rows)].T, rows[points.rows])
    stack = [0]
    while stack:
        node = stack.pop()
        start, stop, left, _ = tree.nodes[node]
        node_rows = rows[points.rows[start:stop]]
        assert_array_equal(tree.boxes[node, :, : rows.shape[1]], [node_rows.min(axis=0), node_rows.max(axis=0)])
        if tree.nodes[node, LEFT_CHILD]:
            middle = tree.nodes[left, kd_tree.STOP]
            assert min(middle - start, stop - middle) >= (stop - start) / 8
            stack += [left, left + 1]
        else:
            assert stop - start <= LEAF_SIZE
