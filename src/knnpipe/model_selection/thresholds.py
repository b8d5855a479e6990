"""Decision thresholds for binary classification.

A threshold is represented as class weights. `threshold_tuning` chooses one for ``min_sensitivity`` or ``miss_cost``.
"""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context

import numpy as np

from knnpipe.models.prediction import ClassWeighting

SCORE_TOLERANCE = 1e-12  # Scores within this relative distance differ only by rounding error.
_TIE_BREAK_FACTOR = 1 + 1e-7  # A probability equal to the threshold is classified as positive.
_REPORTED_SENSITIVITIES = (0.5, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class OperatingPoint:
    """The performance of one threshold on the validation rows."""

    threshold: float
    sensitivity: float
    specificity: float
    false_negatives: float  # Per 1,000 rows.
    false_positives: float  # Per 1,000 rows.


def get_threshold_weighting(threshold: float, n_classes: int, positive: int) -> ClassWeighting:
    """Return the class weights that are equivalent to ``threshold``."""
    return tuple((1 - threshold) * _TIE_BREAK_FACTOR if index == positive else threshold for index in range(n_classes))


def compute_threshold(class_weights: np.ndarray, positive: int, negative: int) -> float:
    """Return the threshold equivalent to ``class_weights``, to six digits, given the two classes' indices."""
    return float(f"{class_weights[negative] / (class_weights[negative] + class_weights[positive]):.6g}")


def tabulate_thresholds(
    probabilities: np.ndarray, is_positive: np.ndarray, selected_threshold: float
) -> list[OperatingPoint]:
    """Evaluate ``selected_threshold``, 0.5 and the thresholds of some common sensitivities, in decreasing order.

    ``probabilities`` (of the positive class) and ``is_positive`` have shape (n_rows,). The result is empty if
    only one class is present.
    """
    if is_positive.all() or not is_positive.any():
        return []
    quantiles = np.quantile(probabilities[is_positive], 1 - np.array(_REPORTED_SENSITIVITIES), method="lower")
    round_down = Context(prec=2, rounding=ROUND_FLOOR)  # Rounding up would lower the sensitivity.
    rounded = [float(round_down.create_decimal(repr(value))) for value in quantiles.tolist()]
    points = []
    for threshold in sorted({selected_threshold, 0.5, *filter(None, rounded)}, reverse=True):
        is_predicted_positive = probabilities >= threshold * (1 - 1e-9)
        point = OperatingPoint(
            threshold=threshold,
            sensitivity=float(is_predicted_positive[is_positive].mean()),
            specificity=float(1 - is_predicted_positive[~is_positive].mean()),
            false_negatives=float(1000 * np.mean(is_positive & ~is_predicted_positive)),
            false_positives=float(1000 * np.mean(is_predicted_positive & ~is_positive)),
        )
        points.append(point)
    return points
