"""Find rows that are more similar than independent rows would be: duplicates, replicates, sites and SMOTE samples.

Duplicates are distinguished from chance matches in two ways. If rows match in every column by chance, then more rows
match in all columns but one. And if f1, f2 and f3 distinct rows occur once, twice and three times, independent draws
from any distribution give f2² ≤ 1.5 f1 f3, whereas a table appended to itself has f1 = f3 = 0.

Replicates are detected from the distance d[k] to the k-th nearest neighbor. For independent rows, the *log spacing*
k · log(d[k + 1] / d[k]) has about the same exponential distribution at every k. Replicate groups of equal size cause a
peak in its mean at one k. Very close replicates give most rows a *jump*, at any k, where d[k + 1] far exceeds d[k].
"""

import re
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd

from knnpipe.datasets.coordinates import LATITUDE_NAME
from knnpipe.model_selection.split_inference.variables import Variable
from knnpipe.neighbors.index import NeighborIndex
from knnpipe.neighbors.query import query_index
from knnpipe.utils import blas
from knnpipe.utils.duplicates import find_duplicates

# Duplicates.
_MIN_DUPLICATE_FRACTION = 0.02  # Of the rows. Fewer duplicates barely affect a score.
_MAX_NEAR_MATCH_FRACTION = 0.25  # Of the repeated rows. Above it, chance explains the exact matches.
_MAX_MULTIPLICITY_FRACTION = 0.2  # A more frequent row is a default value, and would not fit in one fold.
_MAX_COLUMN_BLOCKS = 24
_MAX_HASHED_ROWS = 20_000
# Replicates and sites.
_MIN_ROWS = 40
_MAX_COLUMNS = 40
_MAX_REPLICATES = 40
_MAX_QUERIES = 500
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 11)  # The knots of the quantile transform.
_MIN_PEAK_RATIO = 1.3  # Of a mean log spacing to those at adjacent k.
_PEAK_NOISE = 4  # Divided by sqrt(n_queries), the sampling error that is added to `_MIN_PEAK_RATIO`.
_MIN_JUMP_RATIO = 4  # Under a third of independent rows have such a jump, even in one dimension.
_MIN_JUMP_FRACTION = 0.6
_MAX_GROUP_FRACTION = 0.25
_LONGITUDE_NAME = re.compile(r"(?i)(.*[\W_])?(decimal)?(lon(g|gitude)?|lng)([\W_].*)?")
_MIN_MEAN_SITE_ROWS = 2.5
_MIN_SITES = 8
# Oversampling.
_MIN_COLLINEAR_COSINE = 0.9999
_MIN_COLLINEAR_FRACTION = 0.1  # Of an oversampled class's rows. Another class must have under a fifth of this.


def find_duplicate_groups(values: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the index of each row's first duplicate, or None if chance explains the duplicates."""
    n_rows = len(target)
    first = find_duplicates(np.column_stack([find_duplicates(values).first, target]).astype(float)).first
    unique_rows, counts = np.unique(first, return_counts=True)
    is_repeated = (counts > 1) & (counts <= _MAX_MULTIPLICITY_FRACTION * n_rows)
    if is_repeated.sum() < 3 or (counts[is_repeated] - 1).sum() < _MIN_DUPLICATE_FRACTION * n_rows:
        return None
    if not _violates_frequency_bound(counts):
        columns = [*values[unique_rows].T, target[unique_rows]]
        if _find_near_matches(columns)[is_repeated].mean() > _MAX_NEAR_MATCH_FRACTION or len(columns) < 3:
            return None
    return np.where(np.isin(first, unique_rows[is_repeated]), first, np.arange(n_rows))


def drop_differing_column(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Drop the column without which most rows are equal, such as `source`. The rows must be in random order."""
    sample = np.column_stack([values[:_MAX_HASHED_ROWS], target[:_MAX_HASHED_ROWS]])
    hashes = pd.util.hash_array(sample.ravel()).reshape(sample.shape) * _draw_hash_multipliers(sample.shape[1])
    row_hashes = hashes.sum(axis=1)
    return np.delete(values, np.argmin([len(pd.unique(row_hashes - column)) for column in hashes.T[:-1]]), axis=1)


def _draw_hash_multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) * 2 + 1


def _violates_frequency_bound(counts: np.ndarray) -> bool:
    """Test f[m]² ≤ 1.5 f[m - 1] f[m + 1] for m from 2 to 10, allowing each frequency three standard errors."""
    frequencies = np.bincount(counts, minlength=12)[:12].astype(float)
    lower = np.maximum(frequencies - 3 * frequencies**0.5, 0)
    upper = frequencies + 3 * frequencies**0.5 + 3
    return bool((lower[2:-1] ** 2 > 1.5 * upper[1:-2] * upper[3:]).any())


def _find_near_matches(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the rows that differ from another in one column or, in a wide table, one block of columns."""
    multipliers = _draw_hash_multipliers(len(columns))
    block_hashes = np.zeros((min(len(columns), _MAX_COLUMN_BLOCKS), len(columns[0])), np.uint64)
    for index, column in enumerate(columns):
        block_hashes[index % len(block_hashes)] += pd.util.hash_array(column) * multipliers[index]
    row_hashes = block_hashes.sum(axis=0)
    return np.any([pd.Series(row_hashes - block).duplicated(keep=False) for block in block_hashes], axis=0)


def stack_continuous_features(columns: Sequence[Variable]) -> np.ndarray:
    """Return a (n_rows, n_columns) matrix of the numeric features with few repeated values, with medians imputed."""
    numeric = [column.values for column in columns if column.is_feature and not column.is_categorical]
    continuous: list[np.ndarray] = []
    for values in numeric[:: len(numeric) // (4 * _MAX_COLUMNS) + 1]:
        sample = values[:300][~np.isnan(values[:300])]
        if len(np.unique(sample)) > max(20, 0.3 * min(len(values), 300)) and len(continuous) < _MAX_COLUMNS:
            continuous.append(np.where(np.isnan(values), np.median(sample), values))
    return np.column_stack(continuous) if continuous else np.empty((0, 0))


def find_replicates(continuous: np.ndarray) -> np.ndarray | None:
    """Return each row's replicate group, or None if the rows of ``continuous`` have no replicates."""
    if continuous.shape[1] < 2:
        return None
    # A quantile transform keeps heavy tails from dominating. The linear term separates rows beyond the outer knots.
    knots = np.quantile(continuous[:5000], [NormalDist().cdf(score) for score in _NORMAL_SCORES], axis=0).T
    transformed = [
        np.interp(values, column_knots, _NORMAL_SCORES) + 0.5 * values / np.ptp(values)
        for values, column_knots in zip(continuous.T, knots, strict=True)
    ]
    return _cluster_replicates(np.column_stack(transformed))


def find_sites(columns: Sequence[Variable], coordinates: Sequence[str] | None) -> np.ndarray | None:
    """Return each row's site, if the rows repeat a few locations exactly or approximately.

    ``coordinates`` holds the columns that the setting names, or is None if they are to be inferred.
    """
    numeric = [column for column in columns if not column.is_categorical]
    if coordinates is None:
        latitudes = [column.values for column in numeric if LATITUDE_NAME.fullmatch(column.name)]
        longitudes = [column.values for column in numeric if _LONGITUDE_NAME.fullmatch(column.name)]
        axes = latitudes[:1] + longitudes[:1]
    else:
        axes = [column.values for column in numeric if column.name in coordinates]
    if len(axes) != 2:
        return None
    points = np.nan_to_num(np.column_stack(axes))
    max_sites = len(points) / _MIN_MEAN_SITE_ROWS
    for sites in (find_duplicates(points).first, _cluster_replicates(points)):
        if sites is None:
            continue
        sizes = np.unique(sites, return_counts=True)[1]
        if _MIN_SITES <= len(sizes) <= max_sites and sizes.max() <= _MAX_GROUP_FRACTION * len(points):
            return sites
    return None


def _cluster_replicates(points: np.ndarray) -> np.ndarray | None:
    """Link each point to its neighbors before the jump or the peak, and return the connected components."""
    duplicates = find_duplicates(points)
    unique_points = points[duplicates.distinct]
    n_points = len(unique_points)
    if n_points < _MIN_ROWS:
        return None
    index = NeighborIndex(unique_points, "l2", 1)
    n_neighbors = min(_MAX_REPLICATES, n_points // 4) + 2
    distances = query_index(index, unique_points[:_MAX_QUERIES], n_neighbors).distances
    if (_count_neighbors_before_jump(distances) > 0).mean() > _MIN_JUMP_FRACTION:
        neighbors = query_index(index, unique_points, n_neighbors)
        n_replicates = _count_neighbors_before_jump(neighbors.distances)
    elif peak := _find_spacing_peak(distances):
        neighbors = query_index(index, unique_points, peak + 1)
        n_replicates = np.full(n_points, peak)
    else:
        return None
    is_replicate = np.arange(neighbors.indices.shape[1]) <= n_replicates[:, None]
    edges = np.nonzero(is_replicate)[0], neighbors.indices[is_replicate]
    graph = blas.import_library("scipy.sparse").coo_array((np.ones(len(edges[0]), bool), edges), (n_points, n_points))
    components = blas.import_library("scipy.sparse.csgraph").connected_components(graph, directed=False)[1]
    codes = components[np.searchsorted(duplicates.distinct, duplicates.first)]
    return codes if np.bincount(codes).max() <= _MAX_GROUP_FRACTION * len(points) else None


def _compute_log_spacings(distances: np.ndarray) -> np.ndarray:
    """Return the log spacings for k = 1, 2, ... Column 0 of ``distances`` is each query's distance to itself."""
    return np.arange(1, distances.shape[1] - 1) * np.diff(np.log(distances[:, 1:] + 1e-300), axis=1)


def _find_spacing_peak(distances: np.ndarray) -> int:
    """Return the first k whose mean log spacing significantly exceeds the two on either side, or 0."""
    means = _compute_log_spacings(distances).mean(axis=0)
    min_ratio = _MIN_PEAK_RATIO + _PEAK_NOISE / len(distances) ** 0.5
    for index in range(len(means) - 2):
        max_adjacent = np.delete(means[max(index - 2, 0) : index + 3], min(index, 2)).max()
        if means[index] > min_ratio * max_adjacent > 0:
            return index + 1
    return 0


def _count_neighbors_before_jump(distances: np.ndarray) -> np.ndarray:
    """Return each query's number of neighbors before its largest jump, or 0 if it has no jump."""
    is_jump = distances[:, 2:] > _MIN_JUMP_RATIO * distances[:, 1:-1]
    return np.where(is_jump.any(axis=1), (_compute_log_spacings(distances) * is_jump).argmax(axis=1) + 1, 0)


def find_oversampled_class(continuous: np.ndarray, target: Variable) -> int | None:
    """Return a class whose rows are interpolated between each other, as by SMOTE, if another class's are not."""
    if not target.is_categorical or continuous.shape[1] < 3:
        return None
    classes, counts = np.unique(target.values, return_counts=True)
    if len(classes) > 20 or counts.min() < _MIN_ROWS:
        return None
    fractions = []
    for code in classes:
        points = continuous[target.values == code][:5000] / continuous[:5000].std(axis=0)
        queries = points[:200]
        neighbors = query_index(NeighborIndex(points, "l2", 1), queries, 7)
        directions = (points[neighbors.indices[:, 1:]] - queries[:, None]) / (neighbors.distances[:, 1:, None] + 1e-300)
        # An interpolated row has two neighbors in opposite directions.
        min_cosines = np.einsum("qij,qkj->qik", directions, directions).min(axis=(1, 2))
        fractions.append((min_cosines < -_MIN_COLLINEAR_COSINE).mean())
    if max(fractions) > _MIN_COLLINEAR_FRACTION > 5 * min(fractions):
        return int(classes[np.argmax(fractions)])
    return None
