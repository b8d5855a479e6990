"""The formulas of the scores, evaluated for many bootstrap replicates in one pass.

scikit-learn's metrics take one weight vector per call and dense probabilities, which is too slow for
a thousand replicates or thousands of classes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnpipe.models.prediction import Prediction
from knnpipe.utils.jit import as_readonly, compile_kernel

MIN_PROBABILITY = np.finfo(float).eps  # The log loss clips probabilities here, as scikit-learn's does.
_CLASS_SHIFT = 50  # A sort key holds the class index above this bit, and the rounded probability below it.


class BootstrapWeights(NamedTuple):
    blocks: np.ndarray  # Shape (n_rows,), int32: the block index of each row.
    weights: np.ndarray  # Shape (n_blocks, n_replicates).


class ScoreStatistics:
    """Lazily computed statistics of one prediction, including a property for each score. An undefined one is NaN.

    The last axis of every statistic is the replicate. A per-class statistic has a class axis before it and, if it
    depends on the predicted labels, a class weighting axis before that. See `ScoringContext` for the parameters.
    """

    def __init__(
        self,
        target: np.ndarray,
        prediction: Prediction,
        n_classes: int,
        positive: int = -1,
        rare_classes: Sequence[int] = (),
        miss_cost: float = 1.0,
        bootstrap: BootstrapWeights | None = None,
    ) -> None:
        self.bootstrap = bootstrap
        bootstrap = bootstrap or BootstrapWeights(np.zeros(len(target), np.int32), np.ones((1, 1)))
        self.n_replicates: int = bootstrap.weights.shape[1]
        self.target = as_readonly(target)
        self.prediction = prediction
        self._n_classes = n_classes
        self._positive = positive
        self._is_binary = positive >= 0
        self._rare_classes = list(rare_classes)
        self._miss_cost = miss_cost
        self._blocks = as_readonly(bootstrap.blocks)
        self._weights = as_readonly(bootstrap.weights)

    def _sum_rows(self, values: np.ndarray) -> np.ndarray:
        if len(self._weights) == 1:
            return values.sum() * self._weights[0]
        return np.einsum("u,ub->b", np.bincount(self._blocks, values, len(self._weights)), self._weights)

    def _average_rows(self, values: np.ndarray) -> np.ndarray:
        """Return each replicate's weighted mean of ``values``, of shape (n_rows,)."""
        return self._sum_rows(values) / self.total_weight

    def _average_classes(self, per_class: np.ndarray) -> np.ndarray:
        """Average over the non-rare classes where ``per_class`` is defined. A binary task requires both classes."""
        is_defined = ~np.isnan(per_class)
        is_defined[..., self._rare_classes, :] = False
        n_defined = is_defined.sum(axis=-2)
        mean = np.where(is_defined, per_class, 0).sum(axis=-2) / n_defined
        return np.where(n_defined >= (2 if self._is_binary else 1), mean, np.nan)

    def reduce_classes(self, per_class: np.ndarray) -> np.ndarray:
        """Return the value of the positive class in a binary task, and the macro average otherwise."""
        return per_class[..., self._positive, :] if self._is_binary else self._average_classes(per_class)

    @cached_property
    def total_weight(self) -> np.ndarray:
        return self.class_counts.sum(axis=0) if self._n_classes else self._sum_rows(np.ones(len(self.target)))

    @cached_property
    def mse(self) -> np.ndarray:
        return self._average_rows((self.target - self.prediction.predicted[0]) ** 2)

    @property
    def rmse(self) -> np.ndarray:
        return self.mse**0.5

    @property
    def mae(self) -> np.ndarray:
        return self._average_rows(np.abs(self.target - self.prediction.predicted[0]))

    @property
    def r2(self) -> np.ndarray:
        shifted = self.target - self.target[0]  # Limits cancellation if the target has a large offset.
        mean_square = self._average_rows(shifted**2)
        variance = mean_square - self._average_rows(shifted) ** 2
        return 1 - self.mse / np.where(variance > 1e-13 * mean_square, variance, np.nan)

    @cached_property
    def _confusion_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        predicted = as_readonly(self.prediction.predicted)
        class_counts = np.zeros((self._n_classes, self.n_replicates))
        predicted_counts = np.zeros((len(predicted), 2, *class_counts.shape))
        _count_predictions(self.target, predicted, self._blocks, self._weights, class_counts, predicted_counts)
        return class_counts, predicted_counts[:, 1], predicted_counts[:, 0]

    @property
    def class_counts(self) -> np.ndarray:
        return self._confusion_counts[0]

    @property
    def true_positives(self) -> np.ndarray:
        return self._confusion_counts[1]

    @property
    def false_positives(self) -> np.ndarray:
        return self._confusion_counts[2]

    @property
    def error(self) -> np.ndarray:
        return (self.total_weight - self.true_positives.sum(axis=1)) / self.total_weight

    @property
    def accuracy(self) -> np.ndarray:
        return self.true_positives.sum(axis=1) / self.total_weight

    @property
    def balanced_accuracy(self) -> np.ndarray:
        return self._average_classes(self.sensitivity)

    @cached_property
    def sensitivity(self) -> np.ndarray:
        return self.true_positives / self.class_counts

    @property
    def specificity(self) -> np.ndarray:
        # Rounding in the weighted sums could make it slightly negative.
        return np.maximum(1 - self.false_positives / (self.total_weight - self.class_counts), 0)

    @property
    def precision(self) -> np.ndarray:
        """0 for a class that occurs in the target but is never predicted."""
        predicted_counts = self.true_positives + self.false_positives
        return self.true_positives / np.where(predicted_counts > 0, predicted_counts, self.class_counts)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.true_positives / (self.true_positives + self.false_positives + self.class_counts)

    @property
    def cost(self) -> np.ndarray:
        false_negatives = self.class_counts[self._positive] - self.true_positives[:, self._positive]
        return (self._miss_cost * false_negatives + self.false_positives[:, self._positive]) / self.total_weight

    @cached_property
    def _is_true_class(self) -> np.ndarray:
        """One flag for each entry of the sparse probabilities."""
        return self.prediction.entry_classes == self.target[self.prediction.entry_rows]

    @cached_property
    def _true_class_probability(self) -> np.ndarray:
        return self.prediction.get_class_probability(self.target)

    @property
    def log_loss(self) -> np.ndarray:
        # Unary minus would give -0.0 for a probability of 1.
        return self._average_rows(0 - np.log(np.maximum(self._true_class_probability, MIN_PROBABILITY)))

    @property
    def brier(self) -> np.ndarray:
        squares = self.prediction.entry_probabilities**2 * ~self._is_true_class
        other_class_errors = np.bincount(self.prediction.entry_rows, squares, len(self.target))
        squared_errors = (1 - self._true_class_probability) ** 2 + other_class_errors
        return self._average_rows(squared_errors / (2 if self._is_binary else 1))

    @property
    def roc_auc(self) -> np.ndarray:
        return self._curve_areas[0]

    @property
    def average_precision(self) -> np.ndarray:
        return self._curve_areas[1]

    @cached_property
    def _curve_areas(self) -> np.ndarray:
        """The one-vs-rest areas under the ROC and precision-recall curves, of shape (2, n_classes, n_replicates)."""
        prediction = self.prediction
        entries = np.flatnonzero(prediction.entry_classes == self._positive) if self._is_binary else slice(None)
        # Round to about 12 digits, so that probabilities that differ only by rounding error are tied.
        probability_bits = (prediction.entry_probabilities[entries].view(np.int64) + 2**11) >> 12
        # Sort by class, and then by decreasing probability.
        keys = ((prediction.entry_classes[entries].astype(np.int64) + 1) << _CLASS_SHIFT) - 1 - probability_bits
        order = np.argsort(keys)
        positives = self.class_counts
        negatives = self.total_weight - positives
        remaining = np.array([positives, negatives])
        areas = np.zeros_like(remaining)
        _accumulate_areas(
            keys[order],
            self._is_true_class[entries][order],
            self._blocks[prediction.entry_rows[entries][order]],
            self._weights,
            positives,
            self.total_weight,
            remaining,
            areas,
            np.zeros((2, self.n_replicates)),
        )
        # The remaining rows have no entry, so they are tied at probability 0.
        areas += remaining[0] * np.array([remaining[1] / 2, positives / self.total_weight])
        return areas / np.array([positives * negatives, positives])


@compile_kernel
def _count_predictions(
    target: np.ndarray,
    predicted: np.ndarray,
    blocks: np.ndarray,
    weights: np.ndarray,
    class_counts: np.ndarray,
    predicted_counts: np.ndarray,
) -> None:
    """Add row weights to ``class_counts[class]`` and ``predicted_counts[weighting, is_correct, predicted class]``."""
    for row, true_class in enumerate(target):
        row_weights = weights[blocks[row]]
        counts = class_counts[true_class]
        for b in range(len(row_weights)):
            counts[b] += row_weights[b]
        for weighting in range(len(predicted)):
            predicted_class = predicted[weighting, row]
            counts = predicted_counts[weighting, np.int64(predicted_class == true_class), predicted_class]
            for b in range(len(row_weights)):
                counts[b] += row_weights[b]


@compile_kernel
def _accumulate_areas(
    keys: np.ndarray,
    is_positive: np.ndarray,
    blocks: np.ndarray,
    weights: np.ndarray,
    class_counts: np.ndarray,
    total_weight: np.ndarray,
    remaining: np.ndarray,
    areas: np.ndarray,
    tied: np.ndarray,
) -> None:
    """Add the unnormalized ROC and precision-recall areas to ``areas``, visiting entries in order of ``keys``.

    ``remaining`` holds the weights of the positives and negatives below the current threshold, and the
    buffer ``tied`` holds the weights of those at the threshold.
    """
    for entry, key in enumerate(keys):
        row_weights = weights[blocks[entry]]
        tied_weights = tied[np.int64(not is_positive[entry])]
        for b in range(len(row_weights)):
            tied_weights[b] += row_weights[b]
        if entry + 1 == len(keys) or keys[entry + 1] != key:
            class_index = key >> _CLASS_SHIFT
            positives = remaining[0, class_index]
            negatives = remaining[1, class_index]
            roc_area = areas[0, class_index]
            precision_area = areas[1, class_index]
            for b in range(len(row_weights)):
                positives[b] -= tied[0, b]
                negatives[b] -= tied[1, b]
                roc_area[b] += tied[0, b] * (negatives[b] + tied[1, b] / 2)
                true_positives = class_counts[class_index, b] - positives[b]
                predicted_positives = max(total_weight[b] - positives[b] - negatives[b], 1e-9)
                precision_area[b] += tied[0, b] * true_positives / predicted_positives
                tied[0, b] = tied[1, b] = 0.0
