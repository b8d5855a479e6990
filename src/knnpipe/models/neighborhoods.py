"""The search of the ``knn`` model, with results stored so that any K up to ``max_k`` can vote under the tie rule.

A neighborhood is a list of *aggregates* in order of distance. An aggregate holds the count and the target statistics
of rows that have the same class and distance. Duplicate rows form one aggregate per class. Rows beyond ``max_k`` that
tie with an earlier row are merged too, as long as no K could distinguish them. So the size of a neighborhood does not
grow with the number of ties.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knnpipe.models.base import NeighborContributions, Samples
from knnpipe.models.voting import TIE_TOLERANCE, Aggregates, VotingNeighborhoods
from knnpipe.neighbors.candidates import Matches
from knnpipe.neighbors.metrics import get_metric
from knnpipe.neighbors.query import Neighbors, make_index, query_index, query_with_ties
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.jit import compile_helper, compile_kernel


class _KeyedAggregates(NamedTuple):
    """The training rows as aggregates without distances, sorted by an integer key."""

    keys: np.ndarray
    aggregates: Aggregates


def _merge_rows(
    keys: np.ndarray | None, labels: np.ndarray, target: np.ndarray | None
) -> tuple[_KeyedAggregates, np.ndarray]:
    """Merge the rows that share a key, or none if ``keys`` is None. Also return each row's aggregate index."""
    if keys is None:
        keys = first_rows = aggregate_indices = np.arange(len(labels))
    else:
        keys, first_rows, aggregate_indices = np.unique(keys, return_index=True, return_inverse=True)
    sizes = np.bincount(aggregate_indices).astype(np.int32)
    means: np.ndarray = np.empty(0)
    sums_of_squares: np.ndarray = np.empty(0)
    if target is not None:
        means = np.bincount(aggregate_indices, target) / sizes
        sums_of_squares = np.bincount(aggregate_indices, (target - means[aggregate_indices]) ** 2)
    aggregates = Aggregates(np.empty(0), labels[first_rows], sizes, means, sums_of_squares)
    return _KeyedAggregates(keys, aggregates), aggregate_indices


class VotingSearcher:
    """The preprocessed and indexed training rows. With ``groups``, a search can exclude each query's own group."""

    def __init__(
        self,
        training: TrainingSet,
        preprocessor: Preprocessor,
        metric: str,
        threads: int | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        rows, n_classes = training.rows, training.n_classes
        self._preprocessor = preprocessor
        self._is_nonnegative = get_metric(metric).is_nonnegative
        points = preprocessor.transform(training.values, rows, is_training=True)
        self._index = make_index(points, metric, threads, groups)
        labels = training.target.astype(np.int32) if n_classes else np.zeros(len(rows), np.int32)
        target = None if n_classes else training.target - preprocessor.get_target_offset(training.values, rows)
        self._class_counts = training.schema.count_classes(labels)

        duplicates = self._index.duplicates
        key_stride = max(n_classes, 1) if duplicates else 1
        keys = duplicates.first.astype(np.int64) * key_stride + labels if duplicates else None
        self._by_row, aggregate_indices = _merge_rows(keys, labels, target)
        # The aggregates of the distinct row r are offsets[r]:offsets[r + 1].
        self._aggregate_offsets = np.searchsorted(self._by_row.keys, np.arange(len(rows) + 1) * key_stride)
        # Each group's part of each aggregate, which is subtracted for that group's queries.
        self._by_group = self._by_row._replace(keys=np.empty(0, np.int64))
        if groups is not None and duplicates:
            self._by_group, _ = _merge_rows(aggregate_indices << 32 | groups, labels, target)

    def _transform_queries(self, samples: Samples) -> np.ndarray:
        """Preprocess the samples. A value below the training minimum may be scaled to a negative one, so clip it."""
        queries = self._preprocessor.transform(samples.values, samples.rows)
        return np.maximum(queries, 0) if self._is_nonnegative else queries

    def list_neighbors(self, samples: Samples, n_neighbors: int) -> Neighbors:
        return query_index(self._index, self._transform_queries(samples), n_neighbors)

    def compute_contributions(
        self, neighborhoods: VotingNeighborhoods, nearest: Neighbors, k: int, weights: str
    ) -> NeighborContributions:
        return NeighborContributions(*nearest, neighborhoods.compute_row_weights(k, weights, nearest.distances)[0])

    def search(self, samples: Samples, max_k: int, groups: np.ndarray | None = None) -> VotingNeighborhoods:
        """Return the samples' neighborhoods. ``groups`` has the group to exclude for each sample."""
        values, rows = samples.values, samples.rows
        queries = self._transform_queries(samples)
        query_groups = np.full(len(rows), -1, np.int32) if groups is None else groups.astype(np.int32)
        convert = partial(self._aggregate_matches, query_groups, max_k)
        bounds, arrays = query_with_ties(self._index, queries, max_k, TIE_TOLERANCE, convert, groups)
        is_classification = len(self._class_counts) > 0
        return VotingNeighborhoods(
            bounds=bounds,
            aggregates=Aggregates(*arrays),
            target_offsets=np.empty(0) if is_classification else self._preprocessor.get_target_offset(values, rows),
            class_counts=self._class_counts,
            n_features=queries.shape[1],
        )

    def _aggregate_matches(
        self, query_groups: np.ndarray, max_k: int, query_indices: np.ndarray, matches: Matches
    ) -> tuple[np.ndarray, ...]:
        """Return the number of aggregates of each query, followed by the arrays of `Aggregates`."""
        neighbors = matches.rows[: matches.offsets[-1]]
        capacity = len(neighbors)
        if self._index.duplicates:
            capacity = int((self._aggregate_offsets[1:][neighbors] - self._aggregate_offsets[neighbors]).sum())
        labels, sizes = np.empty((2, capacity), np.int32)
        means, sums_of_squares = np.empty((2, 0 if len(self._class_counts) else capacity))
        aggregates = Aggregates(np.empty(capacity), labels, sizes, means, sums_of_squares)
        offsets = np.zeros(len(query_indices) + 1, np.int64)
        latest_by_class = np.full(len(self._class_counts) + 1, -1)
        training = self._aggregate_offsets, self._by_row.aggregates, self._by_group
        _build_aggregates(matches, query_groups[query_indices], max_k, *training, aggregates, offsets, latest_by_class)
        if offsets[-1] < capacity:
            aggregates = Aggregates(*(array[: offsets[-1]].copy() for array in aggregates))
        return np.diff(offsets), *aggregates


@compile_helper
def _find_key(keys: np.ndarray, key: int) -> int:
    """Return the index of ``key`` in the sorted ``keys``, or -1."""
    index = int(np.searchsorted(keys, key))
    return index if index < len(keys) and keys[index] == key else -1


@compile_kernel
def _build_aggregates(
    matches: Matches,
    groups: np.ndarray,
    max_k: int,
    aggregate_offsets: np.ndarray,
    training: Aggregates,
    by_group: _KeyedAggregates,
    out: Aggregates,
    out_offsets: np.ndarray,
    latest_by_class: np.ndarray,
) -> None:
    """Write each query's aggregates, without its own group's rows.

    ``latest_by_class`` is a buffer that holds, for each class, the latest aggregate written beyond ``max_k``.
    """
    is_regression = len(training.mean) > 0
    excluded = by_group.aggregates
    end = 0
    for query in range(len(groups)):
        # The aggregates up to `head_end` hold the first max_k rows. A later row is kept only if it ties with one of
        # them. `first_tied` is the first such aggregate. Later rows with the same `first_tied` and class are merged.
        first_tied = head_end = merge_start = end
        n_rows = 0
        for match in range(matches.offsets[query], matches.offsets[query + 1]):
            distance = matches.distances[match]
            row = matches.rows[match]
            for aggregate in range(aggregate_offsets[row], aggregate_offsets[row + 1]):
                label = training.label[aggregate]
                size: Any = np.int64(training.size[aggregate])
                mean = training.mean[aggregate] if is_regression else 0.0
                squares = training.sum_of_squares[aggregate] if is_regression else 0.0

                own = _find_key(by_group.keys, aggregate << 32 | groups[query]) if groups[query] >= 0 else -1
                if own >= 0:  # Remove the query's own group from the aggregate's statistics.
                    size -= excluded.size[own]
                    if size == 0:
                        continue
                    if is_regression:
                        difference = mean - excluded.mean[own]
                        correction = difference * excluded.size[own] / size
                        mean += correction
                        squares -= excluded.sum_of_squares[own] + difference * correction * training.size[aggregate]
                        squares = max(squares, 0.0) if size > 1 else 0.0

                if n_rows < max_k:
                    n_rows += size
                    head_end = merge_start = end + 1
                else:
                    while first_tied < head_end:
                        if distance <= out.distance[first_tied] + TIE_TOLERANCE * abs(out.distance[first_tied]):
                            break
                        first_tied += 1
                        merge_start = end
                    if first_tied == head_end:
                        break
                    latest = latest_by_class[label]
                    if latest >= merge_start:
                        total = out.size[latest] + size
                        if is_regression:
                            delta = mean - out.mean[latest]
                            out.mean[latest] += delta * size / total
                            out.sum_of_squares[latest] += squares + delta * delta * size * out.size[latest] / total
                        out.size[latest] = total
                        continue
                    latest_by_class[label] = end

                out.distance[end] = distance
                out.label[end] = label
                out.size[end] = size
                if is_regression:
                    out.mean[end] = mean
                    out.sum_of_squares[end] = squares
                end += 1
            if first_tied == head_end and n_rows >= max_k:
                break
        out_offsets[query + 1] = end
