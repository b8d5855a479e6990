"""Analyses of plain k-NN in one or two dimensions: fitted curves, decision regions and the effect of the metric."""

from dataclasses import replace

import numpy as np

from knnpipe.inspection.diagnostics import Diagnostics
from knnpipe.models import create_estimator, create_knn
from knnpipe.models.base import Candidate, NeighborEstimator, Samples
from knnpipe.neighbors.metrics import get_metric
from knnpipe.utils.tables import Columns, build_columns, concatenate_tables
lazy from knnpipe.datasets.schema import Schema
lazy from knnpipe.neighbors.query import find_neighbors
lazy from knnpipe.preprocessing.preprocessor import fit_preprocessor
lazy from knnpipe.preprocessing.training_set import TrainingSet

MAX_CURVE_ROWS = 20_000
MAX_CURVE_POINTS = 600
_CURVE_GRID_SIZE = 400

MAX_REGION_ROWS = 1500
REGION_GRID_SIZE = 90
_MAX_REGION_POINTS = 300

COMPARED_METRICS = ("l1", "l2", "cosine")
_N_REFERENCE_POINTS = 12
_MAX_METRIC_ROWS = 500


def _select_k_values(diagnostics: Diagnostics, n_rows: int) -> list[int]:
    """Return the grid's smallest, best and largest K. If the best K is one of the ends, the median replaces it."""
    k_values = [k for k in diagnostics.k_values if k <= n_rows] or [n_rows]
    middle_k = diagnostics.k if diagnostics.k in k_values[1:-1] else k_values[len(k_values) // 2]
    return sorted({k_values[0], middle_k, k_values[-1]})


def _get_unscaled_features(diagnostics: Diagnostics, rows: np.ndarray) -> np.ndarray:
    """Return the numeric features of ``rows`` in their original units, with missing values imputed."""
    encoder = fit_preprocessor("none", diagnostics.get_training_set(rows)).encoder
    columns = range(diagnostics.plan.metadata.n_features)
    return np.column_stack([encoder.impute_column(diagnostics.dataset.values, rows, column) for column in columns])


def compute_fitted_curves(diagnostics: Diagnostics) -> Columns:
    """Return predictions along the only feature for up to three values of K, and a sample of the training rows.

    In classification, y is the probability of the positive class or, without one, of the largest class.
    """
    plan = diagnostics.plan
    n_classes = len(plan.metadata.classes)
    class_index = plan.positive
    if n_classes and class_index < 0:
        class_index = int(np.argmax(plan.metadata.class_counts))
    rows = diagnostics.sample_rows(MAX_CURVE_ROWS)
    x = _get_unscaled_features(diagnostics, rows)[:, 0]
    grid = np.linspace(x.min(), x.max(), _CURVE_GRID_SIZE)
    samples = Samples.from_matrix(grid[:, None])

    k_values = _select_k_values(diagnostics, len(rows))
    neighbors = diagnostics.fit_estimator(rows).kneighbors(samples, k_values[-1])
    supports_weights = get_metric(str(diagnostics.candidate.metric)).supports_weights
    weightings = ["uniform", "distance"] if supports_weights else ["uniform"]
    curves = {(weights, k): neighbors.vote(k, weights) for k in k_values for weights in weightings}
    if "linear" in plan.grid.baselines:
        linear_model = create_estimator(Candidate("linear")).fit(diagnostics.get_training_set(rows))
        curves["linear", 0] = linear_model.predict(samples)

    plotted = np.searchsorted(rows, diagnostics.splits.sample_rows(rows, MAX_CURVE_POINTS))
    y = diagnostics.dataset.target[rows[plotted]]
    tables = [{"series": "rows", "k": 0, "x": x[plotted], "y": 1.0 * (y == class_index) if n_classes else y}]
    for (series, k), prediction in curves.items():
        y = prediction.to_probability_matrix(n_classes)[:, class_index] if n_classes else prediction.predicted[0]
        tables.append({"series": series, "k": k, "x": grid, "y": y})
    return concatenate_tables(tables)


def compute_decision_regions(diagnostics: Diagnostics) -> Columns:
    """Return predictions on a 2-D grid for up to three values of K, and a sample of the training rows.

    The axes are the two numeric features, or else two principal components. Classes are given by index.
    """
    rows = diagnostics.sample_rows(MAX_REGION_ROWS)
    if diagnostics.plan.metadata.is_two_dimensional:
        points = _get_unscaled_features(diagnostics, rows)
        estimator = diagnostics.fit_estimator(rows)
    else:
        points, estimator = _fit_on_principal_components(diagnostics, rows)
    grid = _make_grid(points)
    k_values = _select_k_values(diagnostics, len(rows))
    queries = grid
    if get_metric(str(diagnostics.candidate.metric)).is_imported:  # The margin may be outside the function's domain.
        queries = grid.clip(points.min(axis=0), points.max(axis=0))
    neighbors = estimator.kneighbors(Samples.from_matrix(queries), k_values[-1])
    predicted = {f"k={k}": estimator.predict_from_neighbors(neighbors, k).predicted[0] for k in k_values}
    plotted = np.searchsorted(rows, _sample_per_class(diagnostics, rows))
    actual = dict.fromkeys(predicted, diagnostics.dataset.target[rows[plotted]])
    row_table = {"kind": "row", "x": points[plotted, 0], "y": points[plotted, 1], **actual}
    return concatenate_tables([row_table, {"kind": "grid", "x": grid[:, 0], "y": grid[:, 1], **predicted}])


def _fit_on_principal_components(diagnostics: Diagnostics, rows: np.ndarray) -> tuple[np.ndarray, NeighborEstimator]:
    """Return the first two principal components of ``rows``, and a Euclidean k-NN that is fitted on them."""
    dataset = diagnostics.dataset
    preprocessor = fit_preprocessor(str(diagnostics.candidate.scaling), diagnostics.get_training_set(rows))
    points = _project_to_plane(preprocessor.transform(dataset.values, rows))
    schema = Schema.from_numeric(2, dataset.schema.classes)
    training = TrainingSet.from_matrix(schema, points, dataset.target[rows], may_have_missing=False)
    candidate = replace(diagnostics.candidate, scaling="none", metric="l2")
    return points, create_knn(candidate, diagnostics.threads).fit(training)


def _project_to_plane(matrix: np.ndarray) -> np.ndarray:
    """Project on the first two principal components by subspace iteration. Unlike BLAS, einsum is single-threaded."""
    centered = matrix - matrix.mean(axis=0)
    basis = np.random.default_rng(0).normal(size=(6, centered.shape[1]))
    for _ in range(5):
        product = np.einsum("ki,ij->jk", np.einsum("kj,ij->ki", basis, centered), centered)
        basis = np.linalg.qr(product).Q.T.copy()
    scores = np.einsum("ij,kj->ik", centered, basis)
    components = np.linalg.eigh(np.einsum("ik,il->kl", scores, scores)).eigenvectors[:, :-3:-1]
    points = np.einsum("ik,kc->ic", scores, components)
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def _make_grid(points: np.ndarray) -> np.ndarray:
    """Return a regular grid over the central 99% of ``points``, plus a margin."""
    low, high = np.quantile(points, [0.005, 0.995], axis=0)
    margin = np.where(high > low, 0.08 * (high - low), 1)
    x, y = np.linspace(low - margin, high + margin, REGION_GRID_SIZE).T
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def _sample_per_class(diagnostics: Diagnostics, rows: np.ndarray) -> np.ndarray:
    """Sample ``rows`` with the same limit for every class, so that small classes stay visible."""
    strata = diagnostics.dataset.target[rows] if diagnostics.plan.metadata.classes else np.zeros(len(rows))
    labels = np.unique(strata)
    max_rows = _MAX_REGION_POINTS // len(labels)
    samples = [diagnostics.splits.sample_rows(rows[strata == label], max_rows) for label in labels]
    return np.sort(np.concatenate(samples))


def compare_nearest_points(diagnostics: Diagnostics) -> Columns:
    """Return a few points, the query on whose nearest point the metrics disagree most, and each metric's answer."""
    points = _get_unscaled_features(diagnostics, diagnostics.sample_rows(_MAX_METRIC_ROWS))
    references = points[:_N_REFERENCE_POINTS]
    queries = points[_N_REFERENCE_POINTS:] if len(points) > _N_REFERENCE_POINTS else points
    results = [find_neighbors(references, queries, min(2, len(references)), metric, 1) for metric in COMPARED_METRICS]
    nearest = np.array([result.indices[:, 0] for result in results])
    n_distinct = [len(set(indices)) for indices in nearest.T]
    # The relative margin between the two nearest points is below 1, so it only breaks ties.
    margins = [1 - result.distances[:, 0] / np.maximum(result.distances[:, -1], 1e-300) for result in results]
    query = int(np.argmax(n_distinct + np.min(margins, axis=0)))
    records = [("query", *queries[query])]
    records += [(metric, *references[index]) for metric, index in zip(COMPARED_METRICS, nearest[:, query], strict=True)]
    records += [("row", *point) for point in references]
    return build_columns(["role", "x", "y"], records)
