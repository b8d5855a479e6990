"""The transformer of the learned model: a GAM and two concatenated embeddings, each with its own kernel.

The first embedding has an l1 kernel, which suits thresholds and axis-aligned rules, and has an extra component for each
strong term of the GAM. The second has an l2 kernel and a full mixing matrix, which suits smooth targets. Each feature's
initial scale increases with its contribution to the GAM.
"""

import math
from typing import Self

import numpy as np

from knnpipe.models.learned.additive import AdditiveFunction, Basis, concatenate_outputs
from knnpipe.models.learned.calibration import ProbabilityCalibrator
from knnpipe.models.learned.gam import GAM
from knnpipe.models.learned.kernels import Kernel
from knnpipe.models.learned.metric_learning import KrigingTargets, optimize_metrics, predict_leave_one_out
from knnpipe.preprocessing.preprocessor import Preprocessor, fit_encoder
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import (
    UNIFORM_TO_UNIT_STD,
    FeatureLayout,
    OutlierClipper,
    argsort_descending,
    clip_to_limits,
    compute_principal_components,
)
from knnpipe.utils import blas

# The fit uses a sample of the training rows, because more rows hardly change it.
_MAX_ROWS = 50_000
_MAX_ELEMENTS = 2**24  # Rows × max(features, classes).
_MIN_ROWS = 2000  # Takes precedence over `_MAX_ELEMENTS`.

# Base predictions may exceed the target range by (this constant / unexplained variance fraction) times that range.
_EXTRAPOLATION_MARGIN = 0.1
_MULTIPLICATIVE_EXTRAPOLATION_MARGIN = 0.01  # For a link other than the identity, which diverges faster.

_MAX_UNREDUCED_COLUMNS = 100  # A wider matrix is reduced to its top columns and principal components of the others.
_N_TOP_COLUMNS = 32
_N_PRINCIPAL_COMPONENTS = 80
_IMPORTANCE_SCALE = 0.3  # The initial scale of a feature, per unit of importance.
_BASE_SCALE = 0.3  # The norm of an initial scale that all features get, as one may matter only in interactions.
_TERM_SCALE = 0.5  # The standard deviation of a GAM term's component, per unit of importance.
_MIN_TERM_IMPORTANCE = 0.05
_MAX_SAMPLE_ROWS = 2000
_MAX_FULL_SAMPLE_OUTPUTS = 100  # With more classes, a term is evaluated on proportionally fewer rows.


class LearnedEmbedding:
    """A `Transformer` into the learned metric space, which also gives the base prediction.

    Each method takes an encoded matrix of shape (n_rows, n_features), and may overwrite it.
    """

    clipper_: OutlierClipper
    center_: np.ndarray  # With `factor_`, standardizes the numeric columns again after clipping.
    factor_: np.ndarray
    gam_: GAM
    target_bounds_: np.ndarray  # In regression: min base prediction, min target, max target, max base prediction.
    target_mean_: np.ndarray  # Of shape (1,), or the class priors.
    shrinkage_: float  # Kriging starts from target_mean_ + shrinkage_ * (base prediction - target_mean_).
    embedding_: AdditiveFunction
    kernel_parameters_: np.ndarray  # A row of `Kernel` fields per embedding.
    calibration_coefficients_: np.ndarray  # Empty in regression.

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels, each of which applies to the next ``n_components`` output columns."""
        return [
            Kernel(int(n_components), bool(is_l1), smoothness, noise)
            for n_components, is_l1, smoothness, noise in self.kernel_parameters_
        ]

    @property
    def calibrator(self) -> ProbabilityCalibrator:
        return ProbabilityCalibrator(self.calibration_coefficients_)

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        self.clipper_ = OutlierClipper().fit(matrix, layout, training)
        numeric = self.clipper_.transform(matrix)[:, : layout.n_numeric]
        self.center_ = numeric.mean(axis=0)
        self.factor_ = 1 / np.maximum(numeric.std(axis=0), 1e-100)
        matrix = self._rescale_numeric(matrix)
        with blas.limit_threads():
            basis = Basis(matrix, layout, training)
            self.gam_ = GAM()
            out_of_fold = self.gam_.fit_predict(basis, training)
            in_sample = self.gam_.predict(matrix).reshape(out_of_fold.shape)
            target_matrix = training.target_matrix
            self.target_mean_ = mean = target_matrix.mean(axis=0)
            targets = KrigingTargets(target_matrix - mean, in_sample - mean, out_of_fold - mean, training.blocks)

            embeddings = _initialize_embeddings(matrix, layout, basis, self.gam_.function_)
            points = [embedding.evaluate(matrix) for embedding in embeddings]
            metrics, self.shrinkage_ = optimize_metrics(points, targets, training.schema.n_steps)
            pairs = zip(embeddings, metrics, strict=True)
            self.embedding_ = concatenate_outputs([initial.project_outputs(metric.matrix) for initial, metric in pairs])
            self.kernel_parameters_ = np.array([metric.kernel for metric in metrics], float)

            self.target_bounds_, self.calibration_coefficients_ = np.empty(0), np.empty(0)
            if training.n_classes:
                rows, votes = predict_leave_one_out(metrics, targets, self.shrinkage_)
                calibrator = ProbabilityCalibrator.from_votes(votes + mean, out_of_fold[rows], training.target[rows])
                self.calibration_coefficients_ = calibrator.coefficients
            else:
                self.target_bounds_ = self._compute_target_bounds(training.target, out_of_fold[:, 0])
        return self

    def _compute_target_bounds(self, target: np.ndarray, out_of_fold: np.ndarray) -> np.ndarray:
        low, high = target.min(), target.max()
        unexplained = np.mean((target - out_of_fold) ** 2) / (target.var() or 1)
        factor = _EXTRAPOLATION_MARGIN if self.gam_.link_.power == 1 else _MULTIPLICATIVE_EXTRAPOLATION_MARGIN
        margin = (high - low) * factor / max(unexplained, 1e-6)
        return np.array([low - margin, low, high, high + margin])

    def _rescale_numeric(self, matrix: np.ndarray) -> np.ndarray:
        numeric = matrix[:, : len(self.center_)]
        numeric -= self.center_
        numeric *= self.factor_
        return matrix

    def standardize_features(self, matrix: np.ndarray) -> np.ndarray:
        """Return the clipped and standardized matrix, which is the input of ``gam_`` and ``embedding_``."""
        return self._rescale_numeric(self.clipper_.transform(matrix))

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        return self.embedding_.evaluate(self.standardize_features(matrix))

    def predict_base(self, matrix: np.ndarray) -> np.ndarray:
        """Return the GAM's predictions before shrinkage, as (n_rows, 1), or probabilities as (n_rows, n_classes)."""
        return self.convert_scores(self.gam_.function_.evaluate(self.standardize_features(matrix)))

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the result of `predict_base`, given the GAM's linear predictor in place of an encoded matrix."""
        predictions = self.gam_.convert_scores(scores)
        if self.gam_.n_classes_:
            return predictions
        return predictions.clip(self.target_bounds_[0], self.target_bounds_[3])[:, None]

    def shrink_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return the result of `predict_base`, shrunk toward the training mean."""
        return self.target_mean_ + self.shrinkage_ * (predictions - self.target_mean_)

    def compute_extrapolation(self, matrix: np.ndarray) -> np.ndarray:
        """Return the part of each regression base prediction that is due to extrapolation, in target units."""

        def predict_clipped(limits: np.ndarray) -> np.ndarray:
            return self.gam_.predict(self._rescale_numeric(clip_to_limits(matrix.copy(), limits)))

        interpolated = predict_clipped(self.clipper_.inlier_range_).clip(*self.target_bounds_[1:3])
        return np.abs(predict_clipped(self.clipper_.bounds_) - interpolated)


def fit_learned_preprocessor(training: TrainingSet) -> Preprocessor[LearnedEmbedding]:
    """Fit the learned model's encoder to all training rows, and its embedding to a sample of bounded size."""
    encoder = fit_encoder(LEARNED, training)
    max_rows = max(_MAX_ELEMENTS // max(encoder.n_features_out, training.n_classes), _MIN_ROWS, 10 * training.n_classes)
    sample = training.sample_rows(min(_MAX_ROWS, max_rows))
    matrix = encoder.transform(sample.values, sample.rows, is_training=True)
    return Preprocessor(LEARNED, encoder, LearnedEmbedding().fit(matrix, encoder.layout, sample))


def _initialize_embeddings(
    matrix: np.ndarray, layout: FeatureLayout, basis: Basis, gam_function: AdditiveFunction
) -> list[AdditiveFunction]:
    """Return the initial l1 and l2 embeddings of a standardized matrix."""
    sample = matrix[:: len(matrix) // _MAX_SAMPLE_ROWS + 1]
    groups = layout.feature_groups if len(layout.feature_groups) else np.zeros(1, int)
    feature_std = gam_function.compute_feature_std(sample, groups, int(groups.max()) + 1)
    importances = feature_std / (np.linalg.norm(feature_std) or 1)
    scales = (_IMPORTANCE_SCALE * importances + _BASE_SCALE / len(importances) ** 0.5)[groups]
    scales[layout.n_numeric :] *= 2**0.5  # Two levels are then as far apart as 2 standard deviations.

    columns = np.arange(matrix.shape[1])
    principal_components = []
    if len(columns) > _MAX_UNREDUCED_COLUMNS:
        columns = np.sort(argsort_descending(scales * sample.std(axis=0))[:_N_TOP_COLUMNS])
        others = np.setdiff1d(np.arange(len(scales)), columns)
        components = compute_principal_components(sample[:, others] * scales[others], _N_PRINCIPAL_COMPONENTS)
        projection = basis.build_zero_function(components.shape[1])
        projection.slopes[others] = scales[others, None] * components
        principal_components.append(projection)
    terms = []
    for group in argsort_descending(importances)[:_N_TOP_COLUMNS]:
        if importances[group] > _MIN_TERM_IMPORTANCE:
            term = gam_function.select_columns(np.flatnonzero(groups == group))
            terms.append(_project_to_first_component(term, sample, _TERM_SCALE * importances[group]))
    return [
        concatenate_outputs([_embed_columns(basis, columns, scales, rank_weight=0.5), *principal_components, *terms]),
        concatenate_outputs([_embed_columns(basis, columns, scales, rank_weight=0.1), *principal_components]),
    ]


def _embed_columns(basis: Basis, columns: np.ndarray, scales: np.ndarray, rank_weight: float) -> AdditiveFunction:
    """Return an output per column. A column with knots is blended with its rank, which reduces heavy tails."""
    embedding = basis.build_zero_function(len(columns))
    for output, column in enumerate(columns):
        is_spline = basis.spline_columns == column
        if is_spline.any():
            ranks = (basis.knot_quantiles[is_spline] - 0.5) * UNIFORM_TO_UNIT_STD
            blended = rank_weight * ranks + (1 - rank_weight) * basis.knots[is_spline].clip(-5, 5)
            embedding.knot_values[is_spline, :, output] = scales[column] * blended
        else:
            embedding.slopes[column, output] = scales[column]
    return embedding


def _project_to_first_component(function: AdditiveFunction, sample: np.ndarray, std: float) -> AdditiveFunction:
    """Return the first principal component of the function's outputs, scaled to standard deviation ``std``."""
    outputs = function.evaluate(sample[:: math.ceil(len(function.intercepts) / _MAX_FULL_SAMPLE_OUTPUTS)])
    component = compute_principal_components(outputs, 1)
    return function.project_outputs(component * std / ((outputs @ component).std() or 1))
