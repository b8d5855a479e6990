"""The tie-aware weighted vote, or weighted mean, of the ``knn`` model.

With m rows nearer than the K-th distance and t rows tied at it, each tied row has weight (K − m) / t. A tied vote
goes to the class with the nearest row, then to the more frequent class in training, then to the first class. So no
prediction depends on the order of the training rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from knnpipe.models.prediction import ClassWeighting, Prediction, compute_class_weights
from knnpipe.models.weights import ALL_WEIGHTS, TieGroup
from knnpipe.neighbors.simd import prefetch
from knnpipe.utils.jit import as_readonly, compile_helper, compile_kernel

TIE_TOLERANCE = 1e-9  # Distances, or votes, with a smaller relative difference are equal.
_PREFETCH_DISTANCE = 4  # In queries.


class Aggregates(NamedTuple):
    """Parallel arrays. Each element summarizes the training rows of one class at one distance from a query."""

    distance: np.ndarray
    label: np.ndarray  # 0 in regression.
    size: np.ndarray  # The number of rows.
    mean: np.ndarray  # Of the rows' targets. Empty in classification, as is the next.
    sum_of_squares: np.ndarray  # Of the targets about that mean.


class _VoteOptions(NamedTuple):
    k: int
    weight_function: int  # An index into `ALL_WEIGHTS`.
    n_features: float


class _KernelInputs(NamedTuple):
    bounds: np.ndarray
    aggregates: Aggregates
    options: _VoteOptions
    weights: np.ndarray  # Scratch, for the weights of one query's aggregates.


@dataclass(frozen=True)
class VotingNeighborhoods:
    """Each query's aggregates, in order of distance."""

    bounds: np.ndarray  # (n_queries, 2) each query's start and stop in `aggregates`. Duplicate queries share theirs.
    aggregates: Aggregates
    target_offsets: np.ndarray  # (n_queries,) in regression, added to each prediction under `relative` scaling.
    class_counts: np.ndarray  # In training. Empty in regression.
    n_features: int

    @property
    def nearest_distance(self) -> np.ndarray:
        return self.aggregates.distance[self.bounds[:, 0]]

    def vote(self, k: int, weights: str, class_weightings: Sequence[ClassWeighting] = (0.0,)) -> Prediction:
        return self.vote_with_totals(k, weights, class_weightings)[0]

    def vote_with_totals(
        self, k: int, weights: str, class_weightings: Sequence[ClassWeighting]
    ) -> tuple[Prediction, np.ndarray]:
        """Return the prediction from the k nearest rows, and each query's total neighbor weight."""
        n_queries, n_classes = len(self.bounds), len(self.class_counts)
        inputs = self._make_kernel_inputs(k, weights)
        error_scale, totals = np.zeros((2, n_queries))
        if not n_classes:
            means = np.empty(n_queries)
            _average_targets(inputs, means, error_scale, totals)
            prediction = Prediction.from_values(self.target_offsets + means)
            return replace(prediction, error_scale=error_scale, nearest_distance=self.nearest_distance), totals
        predicted = np.empty((len(class_weightings), n_queries), np.int32)
        max_nonzero = n_queries * min(n_classes, len(inputs.weights))
        rows, classes = np.empty((2, max_nonzero), np.int32)
        probabilities = np.empty(max_nonzero)
        class_weights = compute_class_weights(self.class_counts, class_weightings)
        buffers = np.zeros((2, n_classes))
        outputs = predicted, rows, classes, probabilities, totals
        end = _count_votes(inputs, as_readonly(self.class_counts), class_weights, buffers, *outputs)
        sparse_probabilities = rows[:end], classes[:end], probabilities[:end]
        return Prediction(predicted, *sparse_probabilities, error_scale, self.nearest_distance), totals

    def compute_row_weights(self, k: int, weights: str, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normalized weight of one row at each of ``distances``, and each query's total weight."""
        row_weights = np.zeros(distances.shape)
        totals = np.empty(len(distances))
        _look_up_weights(self._make_kernel_inputs(k, weights), distances, row_weights, totals)
        return row_weights, totals

    def _make_kernel_inputs(self, k: int, weights: str) -> _KernelInputs:
        max_aggregates = int((self.bounds[:, 1] - self.bounds[:, 0]).max(initial=0))
        options = _VoteOptions(k, list(ALL_WEIGHTS).index(weights), float(self.n_features))
        aggregates = Aggregates(*map(as_readonly, self.aggregates))
        return _KernelInputs(as_readonly(self.bounds), aggregates, options, np.empty(max_aggregates))


def _compile_dispatch(functions: list[Callable[[TieGroup], float]]) -> Any:
    """Compile ``lambda index, group: functions[index](group)``."""
    first = compile_helper(functions[0])
    if len(functions) == 1:
        return compile_helper(lambda index, group: first(group))
    others = _compile_dispatch(functions[1:])
    return compile_helper(lambda index, group: first(group) if index == 0 else others(index - 1, group))


_evaluate_weight_function = _compile_dispatch(list(ALL_WEIGHTS.values()))


@compile_helper
def _compute_aggregate_weights(
    distances: np.ndarray, sizes: np.ndarray, options: _VoteOptions, weights: np.ndarray
) -> tuple[int, float]:
    """Write the weight per row of each aggregate. Return the number of aggregates that vote, and the K-th distance."""
    k = options.k
    n_rows = 0
    kth_distance = 0.0
    for i in range(len(sizes)):
        n_rows += sizes[i]
        kth_distance = distances[i]
        if n_rows >= k:
            break
    low, high = kth_distance - TIE_TOLERANCE * abs(kth_distance), kth_distance + TIE_TOLERANCE * abs(kth_distance)
    start = 0
    n_nearer = 0
    has_infinite = False
    inverse_k = 1 / k
    inverse_bandwidth = k / (k + 1)
    while n_nearer < k and start < len(sizes):  # Each iteration handles one tie group, start:stop.
        is_last = distances[start] >= low
        limit = high if is_last else min(distances[start] + TIE_TOLERANCE * abs(distances[start]), low)
        stop = start + 1
        n_tied = int(sizes[start])
        is_inclusive = is_last or limit < low
        while stop < len(sizes) and (distances[stop] <= limit if is_inclusive else distances[stop] < low):
            stop, n_tied = stop + 1, n_tied + sizes[stop]
        n_ranks = k - n_nearer if is_last else n_tied
        ratio = 1.0 if is_last else distances[start] / kth_distance
        first, last = n_nearer * inverse_k, (n_nearer + n_ranks) * inverse_k
        group = TieGroup(
            ratio, ratio * inverse_bandwidth, first, last, options.n_features, distances[start] - distances[0]
        )
        weight = _evaluate_weight_function(options.weight_function, group)
        has_infinite |= weight == np.inf
        weight = np.float64(weight == np.inf) if has_infinite else weight
        for i in range(start, stop):
            weights[i] = weight * n_ranks / n_tied if is_last else weight
        start = stop
        n_nearer += n_ranks
    return start, kth_distance


@compile_helper
def _prefetch_aggregates(inputs: _KernelInputs, query: int) -> None:
    """The aggregates are stored in the order of the search, so those of consecutive queries are far apart."""
    if query < len(inputs.bounds):
        aggregates, start = inputs.aggregates, inputs.bounds[query, 0]
        for index in range(start, start + inputs.options.k + 1, 8):
            for array in (aggregates.distance, aggregates.mean, aggregates.sum_of_squares):
                prefetch(np.int64(array.ctypes.data) + 8 * index)
            for integers in (aggregates.label, aggregates.size):
                prefetch(np.int64(integers.ctypes.data) + 4 * index)


@compile_kernel
def _average_targets(inputs: _KernelInputs, out_means: np.ndarray, out_sds: np.ndarray, out_totals: np.ndarray) -> None:
    bounds, aggregates, options, weights = inputs
    for query in range(len(bounds)):
        start, stop = bounds[query, 0], bounds[query, 1]
        _prefetch_aggregates(inputs, query + _PREFETCH_DISTANCE)
        sizes = aggregates.size[start:stop]
        means = aggregates.mean[start:stop]
        sums_of_squares = aggregates.sum_of_squares[start:stop]
        n_aggregates, _ = _compute_aggregate_weights(aggregates.distance[start:stop], sizes, options, weights)
        total = first_moment = second_moment = 0.0
        for i in range(n_aggregates):  # Moments are about the nearest target, so equal targets give exactly that value.
            weight = weights[i] * sizes[i]
            deviation = means[i] - means[0]
            total += weight
            first_moment += weight * deviation
            second_moment += weight * deviation * deviation + weights[i] * sums_of_squares[i]
        out_totals[query] = total
        out_means[query] = means[0] + first_moment / total
        out_sds[query] = math.sqrt(max(second_moment / total - (first_moment / total) ** 2, 0.0))


@compile_helper
def _choose_class(
    classes: np.ndarray, votes: np.ndarray, class_weights: np.ndarray, nearest: np.ndarray, class_counts: np.ndarray
) -> int:
    """Return the class with the largest weighted vote. ``classes`` have votes, and are ordered by nearest row."""
    max_vote = 0.0
    for label in classes:
        max_vote = max(max_vote, votes[label] * class_weights[label])
    winner = -1
    max_distance = np.inf
    for label in classes:
        if votes[label] * class_weights[label] >= max_vote * (1 - TIE_TOLERANCE) and nearest[label] <= max_distance:
            if winner < 0:
                winner = label
                max_distance = nearest[label] + TIE_TOLERANCE * abs(nearest[label])
            elif (class_counts[label], winner) > (class_counts[winner], label):
                winner = label
    return winner


@compile_kernel
def _count_votes(
    inputs: _KernelInputs,
    class_counts: np.ndarray,
    class_weights: np.ndarray,
    buffers: np.ndarray,
    out_predicted: np.ndarray,
    out_rows: np.ndarray,
    out_classes: np.ndarray,
    out_probabilities: np.ndarray,
    out_totals: np.ndarray,
) -> int:
    """Write the predicted classes and the sparse probabilities. Return the number of nonzero probabilities."""
    bounds, aggregates, options, weights = inputs
    votes, nearest = buffers[0], buffers[1]
    n_nonzero = 0
    for query in range(len(bounds)):
        start, stop = bounds[query, 0], bounds[query, 1]
        _prefetch_aggregates(inputs, query + _PREFETCH_DISTANCE)
        first = n_nonzero
        distances = aggregates.distance[start:stop]
        sizes = aggregates.size[start:stop]
        labels = aggregates.label[start:stop]
        n_aggregates, kth_distance = _compute_aggregate_weights(distances, sizes, options, weights)
        for i in range(n_aggregates):
            label = np.uint32(labels[i])
            if votes[label] == 0 and weights[i] > 0:
                out_rows[n_nonzero] = query
                out_classes[n_nonzero] = label
                is_at_kth = distances[i] >= kth_distance - TIE_TOLERANCE * abs(kth_distance)
                nearest[label] = kth_distance if is_at_kth else distances[i]
                n_nonzero += 1
            votes[label] += weights[i] * sizes[i]
        classes = out_classes[first:n_nonzero]
        for weighting in range(len(class_weights)):
            out_predicted[weighting, query] = _choose_class(
                classes, votes, class_weights[weighting], nearest, class_counts
            )
        total = 0.0
        for label in classes:
            total += votes[label]
        out_totals[query] = total
        for i, label in enumerate(classes):
            out_probabilities[first + i] = votes[label] / total
            votes[label] = 0.0
    return n_nonzero


@compile_kernel
def _look_up_weights(
    inputs: _KernelInputs, row_distances: np.ndarray, out_weights: np.ndarray, out_totals: np.ndarray
) -> None:
    bounds, aggregates, options, weights = inputs
    for query in range(len(bounds)):
        start, stop = bounds[query, 0], bounds[query, 1]
        distances = aggregates.distance[start:stop]
        sizes = aggregates.size[start:stop]
        n_aggregates, kth_distance = _compute_aggregate_weights(distances, sizes, options, weights)
        total = 0.0
        for i in range(n_aggregates):
            total += weights[i] * sizes[i]
        out_totals[query] = total
        aggregate = 0
        for rank, distance in enumerate(row_distances[query]):
            while aggregate + 1 < n_aggregates and distances[aggregate + 1] <= distance:
                aggregate += 1
            is_voting = distance <= kth_distance + TIE_TOLERANCE * abs(kth_distance)
            out_weights[query, rank] = weights[aggregate] / total * is_voting
