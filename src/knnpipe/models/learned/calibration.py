"""Probability calibration of kriging votes, which may lie outside [0, 1]."""

from typing import NamedTuple, Self

import numpy as np

from knnpipe.models.logistic import compute_log_loss, compute_softmax
from knnpipe.utils import blas

_PRIOR_MEAN = np.array([1.0, 0.7, 0.0])
_PENALTIES = np.array([0.05, 0.3, 1.5])  # On the squared deviations from `_PRIOR_MEAN`.
# If one of two classes is rare, most rows have nearly the same vote, and a threshold needs the base probability to rank
# them. Otherwise the coefficients are unbounded, since a negative one often lowers the loss.
_RARE_FRACTION = 0.1
_MIN_COEFFICIENTS = (0.0, 0.0, 0.05)


class ProbabilityCalibrator(NamedTuple):
    """The softmax of a linear combination of the vote, its logarithm and the logarithm of the base probability.

    All classes share the three coefficients. ``votes`` and ``base_probabilities`` have shape (n_rows, n_classes).
    """

    coefficients: np.ndarray

    @classmethod
    def from_votes(cls, votes: np.ndarray, base_probabilities: np.ndarray, labels: np.ndarray) -> Self:
        """Return the calibrator that minimizes the penalized log loss of leave-one-out votes."""
        features = _build_features(votes, base_probabilities)

        def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            probabilities = _compute_probabilities(coefficients, features)
            weighted_deviations = _PENALTIES * (coefficients - _PRIOR_MEAN)
            loss = compute_log_loss(probabilities, labels) + weighted_deviations @ (coefficients - _PRIOR_MEAN)
            probabilities[np.arange(len(labels)), labels] -= 1
            return loss, np.array([(probabilities * feature).sum() for feature in features]) + 2 * weighted_deviations

        minimize = blas.import_library("scipy.optimize").minimize
        has_rare_class = votes.shape[1] == 2 and not _RARE_FRACTION < labels.mean() < 1 - _RARE_FRACTION
        bounds = [(minimum, None) for minimum in _MIN_COEFFICIENTS] if has_rare_class else None
        return cls(minimize(compute_loss_and_gradient, _PRIOR_MEAN, jac=True, method="L-BFGS-B", bounds=bounds).x)

    def predict_proba(self, votes: np.ndarray, base_probabilities: np.ndarray) -> np.ndarray:
        if votes.shape[1] == 1:
            return np.ones_like(votes)
        return _compute_probabilities(self.coefficients, _build_features(votes, base_probabilities))


def _build_features(votes: np.ndarray, base_probabilities: np.ndarray) -> list[np.ndarray]:
    # With many classes, a constant smoothing term would sum to more than the votes.
    smoothing = min(0.02, 0.2 / votes.shape[1])
    return [votes, np.log(votes.clip(0) + smoothing), np.log(base_probabilities + smoothing / 2)]


def _compute_probabilities(coefficients: np.ndarray, features: list[np.ndarray]) -> np.ndarray:
    terms = [coefficient * feature for coefficient, feature in zip(coefficients, features, strict=True)]
    return compute_softmax(np.add.reduce(terms))
