"""The generalized additive model (GAM) that gives the base prediction.

The coefficients of each term have a Gaussian prior whose variance maximizes the marginal likelihood (the evidence
approximation of MacKay, 1992). This shrinks uninformative terms to zero and needs no validation rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.dataset import compute_design_effect
from knnpipe.models.learned.additive import AdditiveFunction, Basis
from knnpipe.models.logistic import LogisticProblem, compute_softmax
from knnpipe.preprocessing.training_set import TrainingSet

_N_INNER_FOLDS = 5
_MAX_CROSS_FIT_ROWS_PER_COEFFICIENT = 50  # With more rows, in-sample predictions are not optimistically biased.
_N_EVIDENCE_ITERATIONS = 10
_POOLING_STRENGTH = 0.1  # In degrees of freedom. Shrinks a term's prior variance toward that of its `TermType`.
_POWERS = (0.5, 0.0)  # The transformations to try on a skewed, non-negative target. 0 is the logarithm.
_MIN_SKEWNESS = 0.3
_ZERO_OFFSET = 0.02  # This multiple of the mean is added to a target with zeros before it is transformed.
_MAX_LOO_ROWS = 5000  # For comparing the powers.
_LOGISTIC_FLOP_BUDGET = 6e9


@dataclass(frozen=True)
class PowerLink:
    """The inverse link is ``scale * score ** (1 / power) + shift``, with ``exp(score)`` for power 0.

    Above ``max_score`` it continues linearly, so that extrapolation cannot grow exponentially.
    """

    power: float = 1.0
    max_score: float = 0.0
    scale: float = 1.0
    shift: float = 0.0

    def inverse_transform(self, scores: np.ndarray) -> np.ndarray:
        if self.power == 1:
            return scores
        clipped = np.minimum(scores, self.max_score)
        values = clipped.clip(0) ** (1 / self.power) if self.power else np.exp(clipped)
        derivatives = values ** (1 - self.power) / (self.power or 1)
        return self.scale * (values + derivatives * (scores - clipped)) + self.shift


class _Posterior(NamedTuple):
    coefficients: np.ndarray
    covariance: np.ndarray
    prior_variances: np.ndarray  # Per term.
    noise_variance: float  # Multiplied by the design effect if rows are dependent.


class _PowerFit(NamedTuple):
    loo_error: float  # The leave-one-out mean squared error of the untransformed target.
    function: AdditiveFunction
    link: PowerLink
    transformed_target: np.ndarray
    posterior: _Posterior


class GAM:
    """Additive regression with a power link, or additive logistic regression."""

    function_: AdditiveFunction  # The linear predictor.
    link_: PowerLink  # Only used in regression.
    classes_: np.ndarray  # The classes that occur in the training rows.
    n_classes_: int  # Includes classes with no training row. It is 0 in regression.

    def fit_predict(self, basis: Basis, training: TrainingSet) -> np.ndarray:
        """Fit the model, and return out-of-fold predictions of shape (n_rows, 1) or (n_rows, n_classes).

        In-sample predictions can be almost exact, in which case the neighbors would appear to add nothing.
        """
        self.n_classes_ = training.n_classes
        gram = basis.design.T @ basis.design
        fit = self._fit_classifier if training.n_classes else self._fit_regressor
        return fit(basis, gram, training)

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        """Return predictions of shape (n_rows,), or probabilities of shape (n_rows, n_classes)."""
        return self.convert_scores(self.function_.evaluate(matrix))

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the result of `predict`, given the linear predictor, of shape (n_rows, n_outputs)."""
        return self._compute_probabilities(scores) if self.n_classes_ else self.link_.inverse_transform(scores[:, 0])

    def _compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        probabilities = np.zeros((len(scores), self.n_classes_))
        probabilities[:, self.classes_] = compute_softmax(scores) if len(self.classes_) > 1 else 1
        return probabilities

    def _fit_regressor(self, basis: Basis, gram: np.ndarray, training: TrainingSet) -> np.ndarray:
        """Select the link by leave-one-out error, because effects on prices and counts are often multiplicative."""
        target = training.target
        skewness = (((target - target.mean()) / (target.std() or 1)) ** 3).mean()
        fits = [_fit_power(basis, gram, training, 1.0, warm_start=None)]
        if target.min() >= 0 and skewness > _MIN_SKEWNESS:
            for power in _POWERS:
                fits.append(_fit_power(basis, gram, training, power, warm_start=fits[-1].posterior))
        _, self.function_, self.link_, transformed, posterior = min(fits, key=lambda fit: fit.loo_error)
        self.classes_ = np.empty(0, int)

        penalties = np.diag(posterior.noise_variance / posterior.prior_variances[basis.term_indices])
        scores = np.full(len(transformed), transformed.mean())
        for is_validation in _get_validation_masks(training):
            validation = basis.design[is_validation]
            cross_products = basis.design.T @ ((transformed - transformed.mean()) * ~is_validation)
            coefficients = np.linalg.solve(gram - validation.T @ validation + penalties, cross_products)
            scores[is_validation] += validation @ coefficients
        return self.link_.inverse_transform(scores)[:, None]

    def _fit_classifier(self, basis: Basis, gram: np.ndarray, training: TrainingSet) -> np.ndarray:
        """Estimate the priors by least squares on class indicators, which is much faster, then fit the logistic model.

        As in linear discriminant analysis, a logistic coefficient is approximately the least-squares coefficient
        divided by the residual variance.
        """
        self.classes_, labels = np.unique(training.target, return_inverse=True)
        n_classes = max(len(self.classes_), 2)
        first_class = 1 if n_classes == 2 else 0  # A binary target has one output, for the second class.
        indicators = 1.0 * (labels[:, None] == np.arange(first_class, n_classes))
        std = indicators.var(axis=0).mean() ** 0.5 or 1.0
        posterior = _maximize_evidence(basis, gram, (indicators - indicators.mean(axis=0)) / std, training)
        unexplained = 1 - (posterior.coefficients * (gram @ posterior.coefficients)).sum() / indicators.size
        prior_variances = posterior.prior_variances[basis.term_indices]
        penalties = posterior.noise_variance * max(unexplained, 0.02) * std**2 / prior_variances
        max_iter = int(np.clip(_LOGISTIC_FLOP_BUDGET / (indicators.size * (len(penalties) + 100)), 10, 25))

        # Append an unpenalized intercept column.
        penalties = np.append(penalties, 0)
        design = np.ones((len(labels), len(penalties)), np.float32)
        design[:, :-1] = basis.design
        gram = np.pad(gram, (0, 1))
        gram[-1, -1] = len(labels)
        coefficients = LogisticProblem(design, labels, n_classes, gram).solve(penalties, max_iter).coefficients
        self.function_ = basis.build_function(coefficients[:-1], coefficients[-1])
        self.link_ = PowerLink()

        scores = design @ coefficients.astype(np.float32)
        if len(labels) < _MAX_CROSS_FIT_ROWS_PER_COEFFICIENT * len(penalties):
            for is_validation in _get_validation_masks(training):
                validation = design[is_validation]
                fold_gram = gram - validation.T @ validation
                problem = LogisticProblem(design[~is_validation], labels[~is_validation], n_classes, fold_gram)
                scores[is_validation] = validation @ problem.solve(penalties, max_iter).coefficients
        return self._compute_probabilities(scores)


def _get_validation_masks(training: TrainingSet) -> list[np.ndarray]:
    folds = training.assign_inner_folds(_N_INNER_FOLDS)
    return [folds == fold for fold in np.unique(folds)]


def _maximize_evidence(
    basis: Basis, gram: np.ndarray, targets: np.ndarray, training: TrainingSet, warm_start: _Posterior | None = None
) -> _Posterior:
    """Return the posterior after MacKay's fixed-point updates. ``targets`` is standardized, (n_rows, n_outputs)."""
    n_rows, terms = len(targets), basis.term_indices
    term_types = np.unique([term.term_type for term in basis.terms], return_inverse=True)[1]
    cross_products = basis.design.T @ targets
    if warm_start:
        variances, noise = warm_start.prior_variances, warm_start.noise_variance
    else:  # Initially the terms share half of the variance, and the other half is noise.
        variances = 0.5 / len(term_types) / np.maximum(np.bincount(terms, gram.diagonal()) / n_rows, 1)
        noise = 0.5
    for _ in range(_N_EVIDENCE_ITERATIONS // 3 if warm_start else _N_EVIDENCE_ITERATIONS):
        covariance = np.linalg.inv(gram / noise + np.diag(1 / variances[terms]))
        coefficients = covariance @ cross_products / noise
        effective_dof = np.bincount(terms, 1 - covariance.diagonal() / variances[terms]).clip(1e-9)
        squared_norms = np.bincount(terms, (coefficients**2).mean(axis=1))
        type_dof = np.bincount(term_types, effective_dof)
        type_variances = (np.bincount(term_types, np.sqrt(squared_norms * effective_dof)) / type_dof) ** 2
        pooled_norms = squared_norms + _POOLING_STRENGTH * type_variances[term_types]
        variances = (pooled_norms / (effective_dof + _POOLING_STRENGTH)).clip(1e-12)
        explained = (coefficients * (2 * cross_products - gram @ coefficients)).sum() / targets.shape[1]
        noise = max((n_rows - explained) / max(n_rows - 1 - effective_dof.sum(), 1), 1e-7)
        if not training.is_independent:
            noise *= compute_design_effect(targets[:, 0] - basis.design @ coefficients[:, 0], training.blocks)
    return _Posterior(coefficients, covariance, variances, noise)


def _fit_power(
    basis: Basis, gram: np.ndarray, training: TrainingSet, power: float, warm_start: _Posterior | None
) -> _PowerFit:
    """Fit the additive model to ``target ** power``, or to the logarithm if ``power`` is 0."""
    target = training.target
    offset = _ZERO_OFFSET * target.mean() if power < 1 and target.min() == 0 else 0
    transformed = (target + offset) ** power if power else np.log(target + offset)
    mean, std = transformed.mean(), transformed.std() or 1.0
    posterior = _maximize_evidence(basis, gram, (transformed[:, None] - mean) / std, training, warm_start)
    coefficients = std * posterior.coefficients

    sample = slice(None, None, len(target) // _MAX_LOO_ROWS + 1)
    design = basis.design[sample]
    leverages = ((design @ posterior.covariance) * design).sum(axis=1) / posterior.noise_variance
    residuals = transformed[sample] - mean - design @ coefficients[:, 0]
    loo_scores = transformed[sample] - residuals / (1 - leverages).clip(0.01)
    link = PowerLink() if power == 1 else _fit_link(power, float(transformed.max()), loo_scores, target[sample])
    loo_error = ((link.inverse_transform(loo_scores) - target[sample]) ** 2).mean()
    return _PowerFit(loo_error, basis.build_function(coefficients, np.array([mean])), link, transformed, posterior)


def _fit_link(power: float, max_score: float, scores: np.ndarray, target: np.ndarray) -> PowerLink:
    """Correct the retransformation bias: regress the target on the back-transformed scores, which are medians."""
    medians = PowerLink(power, max_score).inverse_transform(scores)
    scale = float(np.mean((medians - medians.mean()) * target) / (medians.var() or np.inf))
    return PowerLink(power, max_score, scale, shift=float(target.mean() - scale * medians.mean()))
