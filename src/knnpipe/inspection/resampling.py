"""Analyses that refit on resampled rows: permutation importance, bias and variance, and the learning curve."""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from knnpipe.inspection.diagnostics import Diagnostics
from knnpipe.models import KNN, NEIGHBOR_MODELS, create_estimator
from knnpipe.models.base import NeighborEstimator, Samples
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.utils.groups import assign_group_folds, shuffle_groups
from knnpipe.utils.limits import MAX_K
from knnpipe.utils.moments import compute_std
from knnpipe.utils.tables import Columns, build_columns, compute_mean_and_sd
lazy from knnpipe.datasets.schema import Schema
lazy from knnpipe.scoring.bootstrap import compute_standard_error

# Each permutation costs a search, so many features are permuted in groups, and a large matrix only once.
MAX_UNGROUPED_FEATURES = 30
_MAX_UNGROUPED_FEATURES_IF_SMALL = 100
_SMALL_MATRIX_SIZE = 2e6
_N_FEATURE_GROUPS = 20
_N_PERMUTATIONS = 3
_MAX_REPEATED_WORK = 2e7  # Matrix size × feature groups.
MAX_LEARNED_K = 15  # The learned model's weights decay with distance, so a larger K would only be slower.

_MAX_K_VALUES = 16
_MIN_HALF_SPLITS = 4  # Enough for a standard deviation.

MAX_CURVE_TRAINING_SCORE_ROWS = 300
MAX_CURVE_VALIDATION_ROWS = 5000
_N_CURVE_SIZES = 6


def _predict(estimator: NeighborEstimator, samples: Samples, k: int) -> Prediction:
    return estimator.predict_from_neighbors(estimator.kneighbors(samples, k), k)


def _fit_predictor(diagnostics: Diagnostics, rows: np.ndarray) -> Callable[[Samples], Prediction]:
    """Fit the candidate, which may be a baseline, on ``rows`` and return its prediction function."""
    candidate = diagnostics.candidate
    if candidate.model not in NEIGHBOR_MODELS:
        return create_estimator(candidate, diagnostics.threads).fit(diagnostics.get_training_set(rows)).predict
    k = min(diagnostics.k, len(rows), MAX_K if candidate.model == KNN else MAX_LEARNED_K)
    return partial(_predict, diagnostics.fit_estimator(rows), k=k)


def compute_permutation_importance(diagnostics: Diagnostics) -> Columns:
    """Return the mean and s.d. of the loss in score when each feature is permuted among the validation rows."""
    diagnostics = diagnostics.copy_with_candidate(diagnostics.importance_candidate)
    values = diagnostics.dataset.values
    rng = diagnostics.create_rng()
    folds = diagnostics.sample_folds()
    names, column_names = _get_permuted_features(diagnostics.dataset.schema)
    matrix_size = values.shape[1] * len(folds[0][0])
    max_ungrouped = _MAX_UNGROUPED_FEATURES_IF_SMALL if matrix_size < _SMALL_MATRIX_SIZE else MAX_UNGROUPED_FEATURES
    groups = np.array_split(names, len(names) if len(names) <= max_ungrouped else _N_FEATURE_GROUPS)
    n_repeats = math.ceil(_N_PERMUTATIONS / len(folds)) if matrix_size * len(groups) < _MAX_REPEATED_WORK else 1
    # The groups share about 10,000 queries, or fewer if there are many columns.
    max_queries = min(max(10_000 // len(groups), 200), 200_000 // len(column_names) + 100)

    sign = diagnostics.plan.scoring.get_score(diagnostics.score).sign
    losses: list[list[float]] = [[] for _ in groups]
    for training_rows, validation_rows in folds:
        rows = diagnostics.splits.sample_rows(validation_rows, max_queries)
        predict = _fit_predictor(diagnostics, training_rows)
        baseline_score = diagnostics.compute_score(rows, predict(Samples(values, rows)))
        for group, group_losses in list(zip(groups, losses, strict=True)) * n_repeats:
            permuted = values[rows]
            columns = np.flatnonzero(np.isin(column_names, group))
            permuted[:, columns] = permuted[:, columns][rng.permutation(len(rows))]
            score = diagnostics.compute_score(rows, predict(Samples.from_matrix(permuted)))
            group_losses.append(sign * (baseline_score - score))
    labels = [group[0] if len(group) == 1 else f"{group[0]} … {group[-1]}" for group in groups]
    records = [(label, *compute_mean_and_sd(loss)) for label, loss in zip(labels, losses, strict=True)]
    return build_columns(["feature", "loss", "sd", "model"], [(*row, diagnostics.candidate.model) for row in records])


def _get_permuted_features(schema: Schema) -> tuple[list[str], np.ndarray]:
    """Return the distinct names of the features to permute, and the name that each matrix column belongs to.

    A coordinate pair is one feature, as are the elements of a vector and the columns derived from one source.
    If that leaves only one feature, its columns are permuted separately, unless they are tokens.
    """
    column_names = [
        " and ".join(schema.coordinates) if source.name in schema.coordinates else re.sub(r"\[\d+\]$", "", source.name)
        for source in schema.source_columns
    ]
    names = list(dict.fromkeys(column_names))
    if len(names) == 1 and not (schema.text_columns or schema.token_columns):
        names = column_names = schema.feature_names
    return names, np.array(column_names)


def compute_bias_variance(diagnostics: Diagnostics) -> Columns:
    """Decompose the squared error under uniform weights, for each K.

    Fits on two disjoint halves give independent predictions a and b. The variance is the mean of (a − b)² / 2, and
    bias² is the mean of (a − f)(b − f). If the true function f is unknown, the target is used, which adds the noise.
    """
    dataset = diagnostics.dataset
    n_classes = len(dataset.schema.classes)
    half_splits = _make_half_splits(diagnostics)
    n_training_rows = min(len(half) for halves, _ in half_splits for half in halves)
    k_values = [k for k in diagnostics.k_values if k <= n_training_rows] or [n_training_rows]
    k_values = [k_values[i] for i in np.unique(np.linspace(0, len(k_values) - 1, _MAX_K_VALUES).round().astype(int))]

    terms = np.zeros((len(half_splits), len(k_values), 4))
    for split_terms, (halves, rows) in zip(terms, half_splits, strict=True):
        samples = Samples(dataset.values, rows)
        neighborhoods = [diagnostics.fit_estimator(half).kneighbors(samples, k_values[-1]) for half in halves]
        target = np.eye(n_classes, dtype=bool)[dataset.target[rows]] if n_classes else dataset.target[rows]
        truth = target if dataset.noise_free_target is None else dataset.noise_free_target[rows]
        # Both classes of a binary task have the same squared error, which the Brier score counts once.
        denominator = len(rows) * (2 if n_classes == 2 else 1)
        for index, k in enumerate(k_values):
            votes = [neighbors.vote(k, "uniform") for neighbors in neighborhoods]
            a, b = (vote.to_probability_matrix(n_classes) if n_classes else vote.predicted[0] for vote in votes)
            error = ((a - target) ** 2 + (b - target) ** 2) / 2
            variance = (a - b) ** 2 / 2
            bias = (a - truth) * (b - truth)
            noise = (1.0 * target - truth) ** 2
            split_terms[index] = [term.sum() / denominator for term in (error, variance, bias, noise)]
    error, variance, bias, noise = terms.mean(axis=0).T
    return {
        "k": np.array(k_values),
        "training_rows": np.full(len(k_values), n_training_rows),
        "error": error,
        "variance": variance,
        **({"bias2_and_noise": bias} if dataset.noise_free_target is None else {"bias2": bias, "noise": noise}),
        "error_sd": compute_std(terms[:, :, 0], ddof=1),
    }


def _make_half_splits(diagnostics: Diagnostics) -> list[tuple[list[np.ndarray], np.ndarray]]:
    """Return pairs of disjoint halves of a fold's training rows, each with the fold's validation rows."""
    folds = diagnostics.sample_folds()
    rng = diagnostics.create_rng()
    half_splits = []
    for training_rows, validation_rows in folds * math.ceil(_MIN_HALF_SPLITS / len(folds)):
        blocks = diagnostics.dataset.assign_blocks(training_rows)
        if blocks.max() == 0:  # A single block is split by row.
            blocks = np.arange(len(training_rows))
        half = assign_group_folds(blocks, 2, rng)
        half_splits.append(([training_rows[half == 0], training_rows[half == 1]], validation_rows))
    return half_splits


def compute_learning_curve(diagnostics: Diagnostics) -> Columns:
    """Return the validation and training scores for geometrically increasing numbers of training rows."""
    dataset = diagnostics.dataset
    folds = diagnostics.sample_folds(len(diagnostics.splits.non_test_rows), MAX_CURVE_VALIDATION_ROWS)
    rng = diagnostics.create_rng()
    folds = [(_order_training_rows(diagnostics, training, rng), validation) for training, validation in folds]
    max_size = min(len(training) for training, _ in folds)
    # Start with at least 2K rows, unless the size could then not double.
    min_size = max(2 * diagnostics.k, max_size // 2 ** (_N_CURVE_SIZES - 1), 5)
    min_size = min(min_size, max(max_size // 2, 1))
    if diagnostics.k + 1 < max_size:  # With at most K rows, every row would be a neighbor.
        min_size = max(min_size, diagnostics.k + 1)
    pooled_rows = np.concatenate([validation for _, validation in folds])

    records = []
    for size in np.unique(np.geomspace(min_size, max_size, _N_CURVE_SIZES).round().astype(int)).tolist():
        k = min(diagnostics.k, size)
        predictions = []
        validation_scores = []
        training_scores = []
        for training_rows, validation_rows in folds:
            estimator = diagnostics.fit_estimator(training_rows[:size])
            predictions.append(_predict(estimator, Samples(dataset.values, validation_rows), k))
            validation_scores.append(diagnostics.compute_score(validation_rows, predictions[-1]))
            rows = diagnostics.splits.sample_rows(training_rows[:size], MAX_CURVE_TRAINING_SCORE_ROWS)
            training_prediction = _predict(estimator, Samples(dataset.values, rows), k)
            training_scores.append(diagnostics.compute_score(rows, training_prediction))
        standard_error = compute_standard_error(
            diagnostics.plan.scoring,
            diagnostics.score,
            dataset.target[pooled_rows],
            concatenate_predictions(predictions),
            dataset.assign_blocks(pooled_rows),
        )
        training_mean, _ = compute_mean_and_sd(training_scores)
        records.append((size, *compute_mean_and_sd(validation_scores), training_mean, standard_error))
    return build_columns(["training_rows", "mean", "sd", "train_mean", "standard_error"], records)


def _order_training_rows(diagnostics: Diagnostics, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``rows`` in the order in which the curve adds them: latest first, or else by shuffled block."""
    if diagnostics.plan.metadata.has_time:
        return rows[::-1]
    blocks = diagnostics.dataset.assign_blocks(rows)
    return rows[np.argsort(shuffle_groups(blocks, rng), kind="stable")]
