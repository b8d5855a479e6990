"""Score a candidate on one fold.

For a k-NN model the work has three stages, each shared by all that follow: fit the preprocessor, search once at the
largest K, and predict for each K. Each stage is a job of the workflow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.forecasting.direct import split_by_step, wrap_estimator
from knnpipe.model_selection.splits import TRAINING_SAMPLE_SIZE, Splits
from knnpipe.model_selection.threshold_tuning import FoldProbabilities, collect_fold_probabilities
from knnpipe.models import KNN, create_estimator, create_knn
from knnpipe.models.base import Candidate, Estimator, Neighborhoods, Samples
from knnpipe.models.prediction import ClassWeighting, Prediction, concatenate_predictions
from knnpipe.notices import Notice
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.scoring.scores import ScoringContext

# A model that must be refitted for each left-out row is validated on this many folds instead.
MAX_LEAVE_ONE_OUT_FITS = 20


class EvaluationSet(NamedTuple):
    """Some rows of a dataset, with all that is needed to score their predictions."""

    rows: np.ndarray
    target: np.ndarray
    is_sampled: np.ndarray  # Whether the row's prediction is kept for model selection and conformal calibration.
    groups: np.ndarray


class NeighborBatch(NamedTuple):
    samples: EvaluationSet
    neighbors: Neighborhoods


class PredictionBatch(NamedTuple):
    samples: EvaluationSet
    prediction: Prediction


@dataclass(frozen=True)
class SearchResult:
    """The neighbors of one chunk of a fold's validation rows and, in the first chunk, of some training rows."""

    validation: list[NeighborBatch]
    training: NeighborBatch | None


@dataclass(frozen=True)
class FoldPredictions:
    validation: list[PredictionBatch]
    training: PredictionBatch  # Of a sample of the training rows.
    notice: Notice | None = None


@dataclass(frozen=True)
class RunResult:
    """The scores of one candidate on one fold, and its predictions of the sampled validation rows."""

    candidate: Candidate
    validation: np.ndarray  # (n_class_weightings, n_scores), as is the next.
    training: np.ndarray
    sample_rows: np.ndarray
    sample: Prediction
    probabilities: FoldProbabilities | None  # Only if the threshold is tuned.
    notice: Notice | None = None


@dataclass(frozen=True)
class Fold:
    """One training/validation split. With several forecast steps, its rows are ordered by step."""

    dataset: Dataset
    splits: Splits
    index: int

    @classmethod
    def from_index(cls, dataset: Dataset, all_splits: Sequence[Splits], index: int) -> Fold:
        """Return a fold by an index that continues through the inner folds of each outer fold."""
        splits_index, index = divmod(index, len(all_splits[0].fold_labels))
        splits = all_splits[splits_index]
        return cls(splits.truncate_dataset(dataset), splits, index)

    def get_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training rows and the validation rows."""
        training, validation = self.splits.get_training_rows(self.index), self.splits.get_validation_rows(self.index)
        all_pairs = split_by_step(self.dataset, self.splits.groups, training, validation)
        pairs = [pair for pair in all_pairs if len(pair[1])]
        training, validation = map(np.concatenate, zip(*pairs, strict=True))
        return training, validation

    def get_evaluation_set(self, rows: np.ndarray) -> EvaluationSet:
        is_first_repeat = self.index < self.splits.folds_per_repeat
        is_sampled = self.splits.is_sampled[rows] & is_first_repeat
        return EvaluationSet(rows, self.dataset.target[rows], is_sampled, self.splits.groups[rows])

    def predict_rows(
        self, estimator: Estimator, rows: np.ndarray, class_weightings: Sequence[ClassWeighting]
    ) -> PredictionBatch:
        prediction = estimator.predict(Samples.from_dataset(self.dataset, rows), class_weightings)
        return PredictionBatch(self.get_evaluation_set(rows), prediction)


def sample_training_rows(dataset: Dataset, splits: Splits, training_rows: np.ndarray) -> np.ndarray:
    """Return the rows for a fit's training score. It pools the forecast steps, as the validation score does."""
    n_steps = dataset.schema.n_steps
    max_rows = math.ceil(TRAINING_SAMPLE_SIZE / n_steps)
    rows_by_step = (dataset.select_step(training_rows, step) for step in range(1, n_steps + 1))
    return np.concatenate([splits.sample_rows(rows, max_rows) for rows in rows_by_step])


def predict_fold(
    fold: Fold, candidate: Candidate, class_weightings: Sequence[ClassWeighting], threads: int | None = None
) -> FoldPredictions:
    """Fit any candidate on the fold's training rows, and predict its validation rows and some training rows."""
    dataset = fold.dataset
    training_rows, validation_rows = fold.get_rows()
    training = TrainingSet.from_dataset(dataset, training_rows)
    estimator = create_estimator(candidate, threads)
    fitted = wrap_estimator(estimator, dataset).fit(training)
    on_training = fold.predict_rows(fitted, sample_training_rows(dataset, fold.splits, training_rows), class_weightings)
    if not fold.splits.is_leave_one_out:
        return FoldPredictions([fold.predict_rows(fitted, validation_rows, class_weightings)], on_training)
    if prediction := estimator.predict_leave_one_out(training, class_weightings):
        return FoldPredictions([PredictionBatch(fold.get_evaluation_set(training_rows), prediction)], on_training)

    batches = []
    for training_rows, validation_rows in fold.splits.approximate_leave_one_out(MAX_LEAVE_ONE_OUT_FITS):
        fitted = create_estimator(candidate, threads).fit(TrainingSet.from_dataset(dataset, training_rows))
        batches.append(fold.predict_rows(fitted, validation_rows, class_weightings))
    n_groups = int(training.blocks.max()) + 1  # Exact leave-one-out would need one fit for each.
    notice = Notice("pooled_leave_one_out", model=str(candidate.model), fold_count=len(batches), fit_count=n_groups)
    return FoldPredictions(batches, on_training, notice if len(batches) < n_groups else None)


def score_candidate(fold: Fold, candidate: Candidate, scoring: ScoringContext) -> list[RunResult]:
    """Fit and score a candidate in one stage, as the baselines are."""
    return [_score_predictions(candidate, scoring, predict_fold(fold, candidate, scoring.class_weightings))]


def _list_fits(fold: Fold, candidate: Candidate) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (training, validation) rows of each fit. There are several only if K-fold replaces leave-one-out."""
    if fold.splits.is_leave_one_out and not create_knn(candidate).supports_leave_one_out(fold.dataset.schema):
        return fold.splits.approximate_leave_one_out(MAX_LEAVE_ONE_OUT_FITS)
    return [fold.get_rows()]


def fit_fold_preprocessors(fold: Fold, candidate: Candidate) -> list[Any]:
    """Return the result of the k-NN candidate's ``fit_preprocessor`` for each of the fold's fits."""
    estimator = wrap_estimator(create_knn(candidate), fold.dataset)
    pairs = _list_fits(fold, candidate)
    return [estimator.fit_preprocessor(TrainingSet.from_dataset(fold.dataset, rows)) for rows, _ in pairs]


def search_fold(
    fold: Fold,
    candidate: Candidate,
    preprocessors: Sequence[Any],
    *,
    chunk: int = 0,
    n_chunks: int = 1,
    threads: int | None = None,
) -> SearchResult:
    """Find the neighbors of one chunk of the fold's validation rows, for any K up to the candidate's.

    ``preprocessors`` is the result of `fit_fold_preprocessors`.
    """
    assert candidate.k
    dataset = fold.dataset
    batches = []
    training_batch = None
    for preprocessor, (training_rows, validation_rows) in zip(preprocessors, _list_fits(fold, candidate), strict=True):
        knn = create_knn(candidate, threads)
        estimator = wrap_estimator(knn, dataset).fit(TrainingSet.from_dataset(dataset, training_rows), preprocessor)
        rows = np.array_split(validation_rows, n_chunks)[chunk]
        if fold.splits.is_leave_one_out and knn.supports_leave_one_out(dataset.schema):
            neighbors = knn.kneighbors_leave_one_out(rows, candidate.k)
        else:
            neighbors = estimator.kneighbors(Samples.from_dataset(dataset, rows), candidate.k)
        batches.append(NeighborBatch(fold.get_evaluation_set(rows), neighbors))
        if chunk == 0 and training_batch is None:
            rows = sample_training_rows(dataset, fold.splits, training_rows)
            neighbors = estimator.kneighbors(Samples.from_dataset(dataset, rows), candidate.k)
            training_batch = NeighborBatch(fold.get_evaluation_set(rows), neighbors)
    return SearchResult(batches, training_batch)


def predict_batch(
    batch: NeighborBatch, candidate: Candidate, class_weightings: Sequence[ClassWeighting] = (), threads: int | None = 1
) -> PredictionBatch:
    """Predict from stored neighbors, with the candidate's K and weights."""
    assert candidate.k
    prediction = create_knn(candidate, threads).predict_from_neighbors(batch.neighbors, candidate.k, class_weightings)
    return PredictionBatch(batch.samples, prediction)


def score_neighbors(
    chunks: Sequence[SearchResult], candidate: Candidate, weights: Sequence[str], scoring: ScoringContext
) -> list[RunResult]:
    """Score the candidate's K on stored neighbors, once for each of the neighbor weight functions ``weights``."""
    batches = [batch for chunk in chunks for batch in chunk.validation]
    assert chunks[0].training
    results = []
    for weighted in (replace(candidate, weights=name) for name in weights):
        validation = [predict_batch(batch, weighted, scoring.class_weightings) for batch in batches]
        training = predict_batch(chunks[0].training, weighted, scoring.class_weightings)
        results.append(_score_predictions(weighted, scoring, FoldPredictions(validation, training)))
    return results


def concatenate_batches(batches: Sequence[PredictionBatch]) -> PredictionBatch:
    samples, predictions = zip(*batches, strict=True)
    return PredictionBatch(
        EvaluationSet(*map(np.concatenate, zip(*samples, strict=True))), concatenate_predictions(predictions)
    )


def _score_predictions(candidate: Candidate, scoring: ScoringContext, predictions: FoldPredictions) -> RunResult:
    samples, prediction = concatenate_batches(predictions.validation)
    training_samples, training_prediction = predictions.training
    # Other models may predict values outside the domain of a user's score, such as negative counts.
    compute_scores = partial(scoring.compute_scores, allow_failure=candidate.model != KNN)
    probabilities = None
    if scoring.tunes_threshold:
        validation, training = (samples.target, prediction), (training_samples.target, training_prediction)
        probabilities = collect_fold_probabilities(validation, training, samples.rows, samples.groups, scoring)
    return RunResult(
        candidate=candidate,
        validation=compute_scores(samples.target, prediction)[:, :, 0],
        training=compute_scores(training_samples.target, training_prediction)[:, :, 0],
        sample_rows=samples.rows[samples.is_sampled],
        sample=prediction.filter_rows(samples.is_sampled),
        probabilities=probabilities,
        notice=predictions.notice,
    )
