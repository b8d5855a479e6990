"""L2-penalized logistic regression, binary or multinomial, by preconditioned L-BFGS. Use `blas.limit_threads`."""

from typing import NamedTuple

import numpy as np

from knnpipe.utils import blas

_MAX_GRAM_FEATURES = 1000  # With more, a full preconditioner costs more than the iterations that it saves.
_MAX_LOGIT = 36  # Smaller probabilities would produce subnormal numbers, which are very slow.
_TOLERANCE = 1e-6
_TYPICAL_CURVATURE = 0.15  # Of p * (1 - p), whose maximum is 0.25.


class LogisticSolution(NamedTuple):
    coefficients: np.ndarray  # (n_features, n_classes), or (n_features, 1) for the second of two classes.
    is_converged: bool


def compute_softmax(scores: np.ndarray) -> np.ndarray:
    """Return probabilities from scores of shape (n_rows, n_classes), or from binary logits of shape (n_rows, 1)."""
    if scores.shape[1] == 1:
        positive = 1 / (1 + np.exp(-scores[:, 0].clip(-_MAX_LOGIT, _MAX_LOGIT)))
        return np.array([1 - positive, positive]).T
    result = scores - scores.max(axis=1, keepdims=True)
    np.exp(np.maximum(result, -_MAX_LOGIT, out=result), out=result)
    result /= result.sum(axis=1, keepdims=True)
    return result


def compute_log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the log loss, summed over rows."""
    return -float(np.log(probabilities[np.arange(len(labels)), labels] + 1e-30).sum(dtype=float))


class LogisticProblem:
    """The training data of a logistic regression, which can be solved for several penalties.

    Parameters
    ----------
    matrix : ndarray of shape (n_rows, n_features)
        The design matrix, including a column of ones for the intercept. Its dtype sets the precision.
    labels : ndarray of shape (n_rows,)
        Class indices below ``n_classes``.
    gram : ndarray of shape (n_features, n_features), optional
        The precomputed ``matrix.T @ matrix``.
    """

    def __init__(self, matrix: np.ndarray, labels: np.ndarray, n_classes: int, gram: np.ndarray | None = None) -> None:
        self.matrix = matrix
        self.labels = labels
        self.n_outputs = 1 if n_classes == 2 else n_classes
        self.gram = gram
        if gram is None and matrix.shape[1] <= _MAX_GRAM_FEATURES:
            self.gram = (matrix.T @ matrix).astype(float)

    def _compute_preconditioner(self, penalties: np.ndarray) -> np.ndarray:
        """Return an inverse square root of the approximate Hessian, or only its diagonal if there is no Gram matrix."""
        curvature = _TYPICAL_CURVATURE / self.n_outputs
        if self.gram is None:
            return (curvature * len(self.matrix) + penalties[:, None]) ** -0.5
        jitter = 1e-5 * self.gram.diagonal() + 1e-6
        hessian = curvature * self.gram + np.diag(penalties + jitter)
        return blas.import_library("scipy.linalg").lapack.dtrtri(np.linalg.cholesky(hessian).T)[0]

    def solve(self, penalties: np.ndarray, max_iter: int, warm_start: np.ndarray | None = None) -> LogisticSolution:
        """Minimize the summed log loss plus ``sum(penalties[:, None] * coefficients**2) / 2``."""
        initial = np.zeros((self.matrix.shape[1], self.n_outputs)) if warm_start is None else warm_start
        preconditioner = self._compute_preconditioner(penalties)
        is_diagonal = self.gram is None
        rows = np.arange(len(self.labels))

        def to_coefficients(parameters: np.ndarray) -> np.ndarray:
            step = parameters.reshape(initial.shape)
            return initial + (preconditioner * step if is_diagonal else preconditioner @ step)

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = to_coefficients(parameters)
            # Column-major scores make the sums over classes several times faster.
            probabilities = compute_softmax((coefficients.T.astype(self.matrix.dtype) @ self.matrix.T).T)
            penalty_gradient = penalties[:, None] * coefficients
            loss = compute_log_loss(probabilities, self.labels) + (penalty_gradient * coefficients).sum() / 2
            probabilities[rows, self.labels] -= 1
            gradient = (probabilities[:, -self.n_outputs :].T @ self.matrix).T + penalty_gradient
            return loss, (preconditioner * gradient if is_diagonal else preconditioner.T @ gradient).ravel()

        minimize = blas.import_library("scipy.optimize").minimize
        options = {"maxiter": max_iter, "ftol": _TOLERANCE}
        result = minimize(
            compute_loss_and_gradient, np.zeros(initial.size), jac=True, method="L-BFGS-B", options=options
        )
        return LogisticSolution(to_coefficients(result.x), result.nit < max_iter)
