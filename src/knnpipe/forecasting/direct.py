"""The direct strategy for multi-step forecasts: one estimator for each step ahead.

With a horizon above 1, a `Dataset` has each target once per step, with the features known that many steps earlier.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.models.base import BaseEstimator, BaseKNN, Neighborhoods, Samples
from knnpipe.models.prediction import ClassWeighting, Prediction, merge_predictions
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.training_set import TrainingSet


@dataclass(frozen=True)
class StepNeighborhoods:
    """The neighborhoods of each forecast step, and the positions of that step's samples among all samples."""

    neighborhoods: list[Neighborhoods]
    positions: list[np.ndarray]

    def vote(self, k: int, weights: str, class_weightings: Sequence[ClassWeighting] = (0.0,)) -> Prediction:
        predictions = [neighbors.vote(k, weights, class_weightings) for neighbors in self.neighborhoods]
        return merge_predictions(predictions, self.positions)


class DirectForecaster:
    """Fit a copy of ``estimator`` for each step from 1 to ``horizon``, and predict each sample with its step's copy.

    It is an `Estimator`, and a `NeighborEstimator` if ``estimator`` is one.
    """

    estimators_: dict[int, BaseEstimator]  # By step. A step with no training rows has none.

    def __init__(self, estimator: BaseEstimator, horizon: int) -> None:
        self.estimator = estimator
        self.horizon = horizon

    @classmethod
    def from_fitted(cls, estimators: Sequence[BaseEstimator]) -> Self:
        """Combine the fitted estimators of steps 1, 2, ..."""
        forecaster = cls(estimators[0], len(estimators))
        forecaster.estimators_ = dict(enumerate(estimators, 1))
        return forecaster

    def _split_training_set(self, training: TrainingSet) -> dict[int, TrainingSet]:
        dataset = training.dataset
        assert dataset is not None
        rows_by_step = {step: dataset.select_step(training.rows, step) for step in range(1, self.horizon + 1)}
        return {step: TrainingSet.from_dataset(dataset, rows) for step, rows in rows_by_step.items() if len(rows)}

    def fit_preprocessor(self, training: TrainingSet) -> dict[int, Preprocessor | None]:
        subsets = self._split_training_set(training)
        return {step: self.estimator.fit_preprocessor(subset) for step, subset in subsets.items()}

    def fit(self, training: TrainingSet, preprocessor: dict[int, Preprocessor | None] | None = None) -> Self:
        self.estimators_ = {
            step: copy(self.estimator).fit(subset, preprocessor[step] if preprocessor else None)
            for step, subset in self._split_training_set(training).items()
        }
        return self

    def _map_steps[T](
        self, samples: Samples, function: Callable[[BaseEstimator, Samples], T]
    ) -> tuple[list[T], list[np.ndarray]]:
        """Apply ``function`` to each step's estimator and samples. Return the results and the samples' positions."""
        assert samples.steps is not None
        steps = samples.steps[samples.rows]
        positions = [np.flatnonzero(steps == step) for step in self.estimators_]
        pairs = zip(self.estimators_.values(), positions, strict=True)
        return [function(model, Samples(samples.values, samples.rows[at])) for model, at in pairs], positions

    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction:
        return merge_predictions(*self._map_steps(samples, lambda model, part: model.predict(part, class_weightings)))

    def predict_proba(self, samples: Samples) -> np.ndarray:
        probabilities, positions = self._map_steps(samples, lambda model, part: model.predict_proba(part))
        return np.vstack(probabilities)[np.argsort(np.concatenate(positions))]

    def kneighbors(self, samples: Samples, k: int) -> StepNeighborhoods:
        return StepNeighborhoods(*self._map_steps(samples, lambda model, part: _as_knn(model).kneighbors(part, k)))

    def predict_from_neighbors(
        self, neighbors: Neighborhoods, k: int, class_weightings: Sequence[ClassWeighting] = ()
    ) -> Prediction:
        return _as_knn(self.estimator).predict_from_neighbors(neighbors, k, class_weightings)


def _as_knn(estimator: BaseEstimator) -> BaseKNN:
    if not isinstance(estimator, BaseKNN):
        raise TypeError(f"{type(estimator).__name__} does not use neighbors.")
    return estimator


def wrap_estimator[T: BaseEstimator](estimator: T, dataset: Dataset) -> T | DirectForecaster:
    """Return a `DirectForecaster` of ``estimator`` if the dataset has several forecast steps, else the estimator."""
    return estimator if dataset.steps is None else DirectForecaster(estimator, dataset.schema.n_steps)


def split_by_step(
    dataset: Dataset, time_ranks: np.ndarray, training: np.ndarray, held_out: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (training, held-out) rows for each forecast step. Training ends at the step's first forecast origin.

    ``time_ranks`` has the rank of each sample's time among the distinct times, as `Splits.groups` does in a forecast.
    """
    if dataset.steps is None:
        return [(training, held_out)]
    start = time_ranks[held_out].min() if len(held_out) else np.inf
    pairs = []
    for step in range(1, dataset.schema.n_steps + 1):
        observed = training[time_ranks[training] <= start - step]
        pairs.append((dataset.select_step(observed, step), dataset.select_step(held_out, step)))
    return pairs
