"""A linear or logistic model with a sparse design, in which each term is a random effect with a variance of its own.

The variances maximize the marginal likelihood (MacKay, 1992). A term's effective degrees of freedom are a trace, which
is estimated by fitting random signs (Hutchinson, 1990). The design is the product of two factors, rows × inputs and
inputs × coefficients, so that a level's tokens are stored once and not once per row.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

type SparseMatrix = Any  # scipy.sparse.csr_matrix, which only `blas.import_library` may import.

_INITIAL_PENALTY = 1.0
_PENALTY_RANGE = (1e-3, 1e4)
_N_EVIDENCE_ITERATIONS = 7
_N_PROBES = 3
_MAX_EVIDENCE_ROWS = 50_000  # A variance does not depend on the number of rows, so a sample suffices.
_MAX_EVIDENCE_OUTPUTS = 4
_N_NEWTON_STEPS = 6
_MIN_CURVATURE = 0.01
_MAX_LOGIT_STEP = 4.0  # Of one row's working residual. With a rare class, an undamped Newton step overshoots.
_MAX_SOLVER_ITERATIONS = 60
_TOLERANCE = 1e-6  # On the squared norm of the preconditioned residual, relative to that of the right-hand side.


@dataclass(frozen=True)
class MixedModel:
    """The training data of a model whose design matrix is ``inputs @ expansion``.

    Coefficients have shape (n_coefficients, n_outputs), and ``penalties`` has an entry per term.
    """

    inputs: SparseMatrix  # (n_rows, n_inputs): the covariates and the level indicators.
    expansion: SparseMatrix  # (n_inputs, n_coefficients): the identity, and the tokens of each level.
    term_indices: np.ndarray  # (n_coefficients,) the coefficients of one term share a penalty.
    targets: np.ndarray  # (n_rows, n_outputs), centered.
    prevalence: float | None  # The mean that was subtracted from a binary target. None selects least squares.

    def take(self, rows: np.ndarray) -> Self:
        """Return the model of some rows, without the inputs that they do not use."""
        inputs = self.inputs[rows]
        is_used = np.bincount(inputs.indices, minlength=inputs.shape[1]) > 0
        return replace(self, inputs=inputs[:, is_used], expansion=self.expansion[is_used], targets=self.targets[rows])

    def compute_scores(self, coefficients: np.ndarray) -> np.ndarray:
        return self.inputs @ (self.expansion @ coefficients)

    def compute_residuals(self, scores: np.ndarray) -> np.ndarray:
        if self.prevalence is None:
            return self.targets - scores
        odds = self.prevalence / (1 - self.prevalence) * np.exp(scores.clip(-30, 30))
        return self.targets + self.prevalence - odds / (1 + odds)

    def fit_coefficients(self, penalties: np.ndarray) -> np.ndarray:
        coefficients = np.zeros((len(self.term_indices), self.targets.shape[1]))
        for _ in range(1 if self.prevalence is None else _N_NEWTON_STEPS):
            coefficients = self._solve_ridge(*self._linearize(coefficients), penalties, coefficients)
        return coefficients

    def estimate_penalties(self) -> np.ndarray:
        """Return each term's penalty: the ratio of the noise variance to the variance of its coefficients."""
        rng = np.random.default_rng(0)
        sample = self.take(np.sort(rng.permutation(len(self.targets))[:_MAX_EVIDENCE_ROWS]))
        sample = replace(sample, targets=sample.targets[:, :_MAX_EVIDENCE_OUTPUTS])
        n_rows, terms = len(sample.targets), self.term_indices
        signs = rng.choice([-1.0, 1.0], (n_rows, _N_PROBES))
        penalties = np.full(terms.max() + 1, _INITIAL_PENALTY)
        coefficients = sample.fit_coefficients(penalties)
        probe_coefficients = np.zeros((len(terms), _N_PROBES))
        for _ in range(_N_EVIDENCE_ITERATIONS):
            working_targets, weights = sample._linearize(coefficients)
            coefficients = sample._solve_ridge(working_targets, weights, penalties, coefficients)
            probe_coefficients = sample._solve_ridge(signs / weights**0.5, weights, penalties, probe_coefficients)
            leverages = sample._multiply_transposed(signs * weights**0.5) * probe_coefficients
            effective_dof = np.bincount(terms, leverages.mean(axis=1)).clip(1)
            noise_variance = 1.0
            if self.prevalence is None:
                squared_error = (sample.compute_residuals(sample.compute_scores(coefficients)) ** 2).mean(axis=1).sum()
                noise_variance = squared_error / max(n_rows - effective_dof.sum(), 1)
            variances = np.bincount(terms, (coefficients**2).mean(axis=1)) / effective_dof
            penalties = (noise_variance / variances.clip(1e-100)).clip(*_PENALTY_RANGE)
        return penalties

    def _linearize(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the working targets and the row weights of a step of iteratively reweighted least squares."""
        if self.prevalence is None:
            return self.targets, np.ones((len(self.targets), 1))
        scores = self.compute_scores(coefficients)
        residuals = self.compute_residuals(scores)
        errors = np.abs(residuals)
        weights = np.maximum(errors * (1 - errors), errors / _MAX_LOGIT_STEP).clip(_MIN_CURVATURE)
        return scores + residuals / weights, weights

    @cached_property
    def _squared_transposes(self) -> tuple[SparseMatrix, SparseMatrix]:
        return self.expansion.T.power(2), self.inputs.T.power(2)

    def _multiply_transposed(self, matrix: np.ndarray) -> np.ndarray:
        return self.expansion.T @ (self.inputs.T @ matrix)

    def _solve_ridge(
        self, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray, warm_start: np.ndarray
    ) -> np.ndarray:
        """Return the solution of weighted ridge regression, by Jacobi-preconditioned conjugate gradients."""
        ridge = penalties[self.term_indices, None]
        squared_expansion, squared_inputs = self._squared_transposes
        diagonal = squared_expansion @ (squared_inputs @ weights) + ridge

        def multiply_hessian(vectors: np.ndarray) -> np.ndarray:
            return self._multiply_transposed(weights * self.compute_scores(vectors)) + ridge * vectors

        right_side = self._multiply_transposed(weights * targets)
        stopping_norms = _TOLERANCE * _sum_products(right_side, right_side / diagonal)
        coefficients, residuals = warm_start.copy(), right_side - multiply_hessian(warm_start)
        directions = residuals / diagonal
        norms = _sum_products(residuals, directions)
        for _ in range(_MAX_SOLVER_ITERATIONS):
            if (norms <= stopping_norms).all():
                break
            products = multiply_hessian(directions)
            step = norms / _sum_products(directions, products).clip(1e-300)
            coefficients += step * directions
            residuals -= step * products
            preconditioned = residuals / diagonal
            previous_norms, norms = norms, _sum_products(residuals, preconditioned)
            directions = preconditioned + norms / previous_norms.clip(1e-300) * directions
        return coefficients


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the inner product of each pair of columns. Unlike BLAS, it does not depend on the number of threads."""
    return np.einsum("ij,ij->j", first, second)
