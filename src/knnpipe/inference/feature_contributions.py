"""Decompose a linear prediction, or the base prediction of the learned k-NN, into a contribution per feature.

The additive model's terms sum to its linear predictor, but the base prediction is a nonlinear function of that: an
inverse link, clipping and shrinkage. Each term's deviation from its training mean is therefore multiplied by the mean
slope of that function between the mean linear predictor and the row's, as in integrated gradients (Sundararajan, Taly
and Yan, 2017). The slopes are finite differences along the path, so the contributions have an exact sum.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from knnpipe.datasets.schema import Schema
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.models.linear import LinearModel
from knnpipe.preprocessing.preprocessor import Preprocessor

_PATH_STEP_COUNT = 256
_MIN_PATH_LENGTH = 1e-9  # On the scale of the linear predictor.


class FeatureContributions(NamedTuple):
    """A value, as a constant plus the contribution of each feature."""

    constant: float
    by_feature: pd.Series  # Indexed by feature name, in descending order of magnitude.


def decompose_linear_prediction(
    estimator: LinearModel, schema: Schema, row: np.ndarray, predicted: int
) -> tuple[FeatureContributions, int]:
    """Return the decomposition of a prediction and, in classification, the class that it is compared with.

    In classification, the value is the log odds of the class ``predicted`` against the most probable other class.
    """
    terms = estimator.compute_terms(row)
    runner_up = 0
    if schema.classes:
        runner_up = next(int(other) for other in np.argsort(-terms.sum(axis=0)) if other != predicted)
        terms = terms[:, [predicted]] - terms[:, [runner_up]]
    return FeatureContributions(terms[-1, 0], _sum_by_feature(terms[:-1, 0], estimator.preprocessor, schema)), runner_up


def decompose_base_predictions(
    preprocessor: Preprocessor[LearnedEmbedding],
    schema: Schema,
    values: np.ndarray,
    training_sample: np.ndarray,
    outputs: np.ndarray,
) -> list[FeatureContributions]:
    """Return the decomposition of each row's base prediction, after shrinkage.

    Parameters
    ----------
    values, training_sample : ndarray of shape (n_rows, n_columns)
        The rows to explain, and the rows over which each term's mean is taken. The constant is the base prediction
        with every term at that mean.
    outputs : ndarray of shape (n_rows,)
        The class whose probability is decomposed, or 0 in regression.
    """
    embedding = preprocessor.transformer
    function = embedding.gam_.function_
    matrix, background = (
        embedding.standardize_features(preprocessor.encode(rows, np.arange(len(rows))))
        for rows in (values, training_sample)
    )
    mean_scores = function.evaluate(background).mean(axis=0)
    centered = matrix - background.mean(axis=0)
    spline_terms = {}  # Each includes its column's linear term.
    for column in function.spline_columns:
        term = function.select_columns(np.array([column]))
        spline_terms[column] = term.evaluate(matrix) - term.evaluate(background).mean(axis=0)

    decompositions = []
    for index, output in enumerate(outputs):
        terms = centered[index, :, None] * function.slopes
        for column, column_terms in spline_terms.items():
            terms[column] = column_terms[index]
        compute_base = partial(_compute_shrunk_base, embedding, int(output))
        slopes = _compute_mean_slopes(compute_base, mean_scores, terms.sum(axis=0))
        constant = float(compute_base(mean_scores[None])[0])
        decompositions.append(FeatureContributions(constant, _sum_by_feature(terms @ slopes, preprocessor, schema)))
    return decompositions


def _compute_shrunk_base(embedding: LearnedEmbedding, output: int, scores: np.ndarray) -> np.ndarray:
    return embedding.shrink_predictions(embedding.convert_scores(scores))[:, output]


def _compute_mean_slopes(
    function: Callable[[np.ndarray], np.ndarray], start: np.ndarray, displacement: np.ndarray
) -> np.ndarray:
    """Return the mean slope of ``function`` in each input, on a path that changes one input at a time."""
    displacement = np.where(np.abs(displacement) < _MIN_PATH_LENGTH, _MIN_PATH_LENGTH, displacement)
    cycle_count = max(_PATH_STEP_COUNT // len(start), 1)
    steps = np.tile(np.diag(displacement / cycle_count), (cycle_count, 1))
    path = np.vstack([start, steps]).cumsum(axis=0)
    return np.diff(function(path)).reshape(cycle_count, -1).sum(axis=0) / displacement


def _sum_by_feature(terms: np.ndarray, preprocessor: Preprocessor, schema: Schema) -> pd.Series:
    """Sum the terms of the encoded columns by table column. Each lag is a feature, and the coordinates are one."""
    names = schema.feature_names if schema.is_forecast else [column.name for column in schema.source_columns]
    names = [", ".join(schema.coordinates) if name in schema.coordinates else name for name in names]
    sums = pd.Series(terms).groupby(np.take(names, preprocessor.encoder.source_indices_)).sum()
    return sums.sort_values(key=abs, ascending=False, kind="stable")
