"""The output of any estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# Probabilities are multiplied by class weights before the argmax. A float p gives the weights class_count ** -p,
# and a tuple is the weights themselves, which is how a decision threshold is expressed.
ClassWeighting = float | tuple[float, ...]


@dataclass(frozen=True)
class Prediction:
    """Predicted values or classes, with their uncertainty.

    The probabilities are a sparse matrix in coordinate format, since K neighbors cover few of many classes.
    """

    predicted: np.ndarray  # (n_class_weightings, n_samples) class indices or, in regression, (1, n_samples) values.
    entry_rows: np.ndarray  # (n_nonzero,), as are the next two.
    entry_classes: np.ndarray
    entry_probabilities: np.ndarray
    # (n_samples,) in regression, the expected size of the error, which scales the conformal interval. It is the
    # standard deviation of the neighbors' targets, plus the part of the value that is extrapolated.
    error_scale: np.ndarray
    nearest_distance: np.ndarray  # (n_samples,) the distance to the nearest training row.

    @classmethod
    def from_values(cls, values: np.ndarray) -> Prediction:
        """Wrap regression predictions of shape (n_samples,)."""
        no_entries = np.empty(0, np.int32)
        zeros = np.zeros(len(values))
        return cls(values[None], no_entries, no_entries, np.empty(0), zeros, zeros)

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, class_weights: np.ndarray) -> Prediction:
        """Wrap (n_samples, n_classes) probabilities, and predict a class under each row of ``class_weights``."""
        n_samples, n_classes = probabilities.shape
        is_nonzero = probabilities > 0
        rows = np.repeat(np.arange(n_samples, dtype=np.int32), is_nonzero.sum(axis=1))
        classes = np.broadcast_to(np.arange(n_classes, dtype=np.int32), probabilities.shape)[is_nonzero]
        predicted = np.array([(probabilities * weights).argmax(axis=1) for weights in class_weights], np.int32)
        zeros = np.zeros(n_samples)
        return cls(predicted, rows, classes, probabilities[is_nonzero], zeros, zeros)

    def filter_rows(self, mask: np.ndarray) -> Prediction:
        """Return the predictions of the rows where ``mask`` is true."""
        if mask.all():
            return self
        entry_mask = mask[self.entry_rows]
        new_indices = np.cumsum(mask, dtype=np.int32) - 1
        return Prediction(
            predicted=self.predicted[:, mask],
            entry_rows=new_indices[self.entry_rows[entry_mask]],
            entry_classes=self.entry_classes[entry_mask],
            entry_probabilities=self.entry_probabilities[entry_mask],
            error_scale=self.error_scale[mask],
            nearest_distance=self.nearest_distance[mask],
        )

    def reorder_rows(self, order: np.ndarray) -> Prediction:
        return replace(
            self,
            predicted=self.predicted[:, order],
            entry_rows=np.argsort(order).astype(np.int32)[self.entry_rows],
            error_scale=self.error_scale[order],
            nearest_distance=self.nearest_distance[order],
        )

    def select_weighting(self, index: int) -> Prediction:
        """Return the prediction under one of its class weightings."""
        return replace(self, predicted=self.predicted[index : index + 1])

    def get_class_probability(self, classes: np.ndarray) -> np.ndarray:
        """Return the probability of ``classes[i]`` for each row i."""
        is_match = self.entry_classes == classes[self.entry_rows]
        return np.bincount(self.entry_rows, self.entry_probabilities * is_match, len(classes))

    def to_probability_matrix(self, n_classes: int) -> np.ndarray:
        probabilities = np.zeros((len(self.nearest_distance), n_classes))
        probabilities[self.entry_rows, self.entry_classes] = self.entry_probabilities
        return probabilities


def concatenate_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Join the predictions of several batches of rows, in the given order."""
    if len(predictions) == 1:
        return predictions[0]
    offsets = np.cumsum([0, *(len(batch.nearest_distance) for batch in predictions[:-1])], dtype=np.int32)
    shifted = [
        replace(batch, entry_rows=batch.entry_rows + offset) for batch, offset in zip(predictions, offsets, strict=True)
    ]
    arrays_by_field = zip(*(vars(batch).values() for batch in shifted), strict=True)
    return Prediction(*(np.concatenate(arrays, axis=-1) for arrays in arrays_by_field))


def merge_predictions(predictions: Sequence[Prediction], rows: Sequence[np.ndarray]) -> Prediction:
    """Join the predictions of several batches, sorted by row. ``rows`` has each batch's row indices, ascending."""
    if len(predictions) == 1:
        return predictions[0]
    return concatenate_predictions(predictions).reorder_rows(np.argsort(np.concatenate(rows)))


def compute_class_weights(class_counts: np.ndarray, class_weightings: Sequence[ClassWeighting]) -> np.ndarray:
    """Return the class weights, of shape (n_class_weightings, n_classes)."""
    counts = np.maximum(class_counts, 1.0)
    return np.array(
        [weighting if isinstance(weighting, tuple) else counts**-weighting for weighting in class_weightings]
    )
