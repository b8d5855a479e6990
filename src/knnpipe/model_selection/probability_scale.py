"""Make the probabilities of different fits of one candidate comparable, by quantile normalization.

Each fit estimates its own penalty, calibration or number of iterations, so equal probabilities of two fits do not mean
the same. With a rare class, the probability that `learned` gives a typical negative row varies by a factor of three.
A fit's *scale* is the quantile function of the probabilities that it gives its own negative training rows. These are
optimistic, but similarly so in every fit, and they involve no held-out row.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from knnpipe.models import get_model_info
from knnpipe.models.prediction import Prediction

_QUANTILE_LEVELS = np.linspace(0, 1, 51)


class ProbabilityTable(NamedTuple):
    """The distinct predictions of some rows in a binary task, which suffice to score any threshold."""

    probabilities: np.ndarray  # Of the positive class, ascending.
    target: np.ndarray
    other_classes: np.ndarray  # The class that is predicted below the threshold.
    counts: np.ndarray

    @classmethod
    def from_rows(cls, probabilities: np.ndarray, other_classes: np.ndarray, target: np.ndarray) -> Self:
        """Count the distinct rows of a result of `compute_positive_probabilities`."""
        values, value_indices = np.unique(probabilities, return_inverse=True)
        n_classes = int(max(target.max(), other_classes.max())) + 1
        shape = len(values), n_classes, n_classes
        keys, counts = np.unique(
            np.ravel_multi_index((value_indices, target, other_classes), shape), return_counts=True
        )
        value_indices, *classes = np.unravel_index(keys, shape)
        target, other_classes = np.array(classes, np.min_scalar_type(n_classes))
        return cls(values[value_indices], target, other_classes, counts.astype(np.min_scalar_type(counts.max())))

    def classify_rows(self, threshold: float, positive: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the actual and the predicted class of every row, as int32."""
        predicted = np.where(self.probabilities >= threshold, np.int32(positive), self.other_classes)
        return self.target.repeat(self.counts).astype(np.int32), predicted.repeat(self.counts).astype(np.int32)


def compute_positive_probabilities(
    prediction: Prediction, n_classes: int, positive: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability that a threshold is compared with, and the most probable other class, of each row.

    A binary task may have further rare classes, so the probability is relative to those two classes. It is float32,
    which merges votes that differ only by rounding error.
    """
    matrix = prediction.to_probability_matrix(n_classes)
    probabilities = matrix[:, positive].copy()
    matrix[:, positive] = -1
    return (probabilities / (probabilities + matrix.max(axis=1))).astype(np.float32), matrix.argmax(axis=1)


def apply_thresholds(prediction: Prediction, thresholds: np.ndarray, n_classes: int, positive: int) -> Prediction:
    """Return ``prediction`` with the classes that a threshold for each row gives."""
    probabilities, other_classes = compute_positive_probabilities(prediction, n_classes, positive)
    predicted = np.where(probabilities >= thresholds, positive, other_classes)
    return replace(prediction, predicted=predicted[None].astype(np.int32))


def estimate_scale(model: str, training: ProbabilityTable, positive: int) -> np.ndarray:
    """Return the scale of one fit of ``model``, given its predictions of training rows. It runs from 0 to 1."""
    negatives = training.probabilities.repeat(training.counts * (training.target != positive))
    if get_model_info(model).has_fixed_scale or not len(negatives):
        return _QUANTILE_LEVELS
    return np.array([0, *np.quantile(negatives.astype(float), _QUANTILE_LEVELS[1:-1]), 1])


def convert_scale(probabilities: np.ndarray | float, source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Map probabilities to those with the same quantile level on another scale. Tied quantiles have their mid-rank."""
    ranks = np.arange(len(source))
    first, stop = np.searchsorted(source, probabilities), np.searchsorted(source, probabilities, "right")
    positions = np.where(stop > first, (first + stop - 1) / 2, np.interp(probabilities, source, ranks))
    # No threshold accepts a probability of 0, on any scale.
    return np.where(np.equal(probabilities, 0), 0, np.interp(positions, ranks, destination))
