"""The learned model of ``model.npz`` format 2, which is loaded but never fitted.

Each neighbor has weight exp(−distance), and the base prediction has a constant weight of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from knnpipe.models.base import NeighborContributions, Samples
from knnpipe.models.knn import LearnedKNN
from knnpipe.models.learned.additive import AdditiveFunction
from knnpipe.models.learned.gam import GAM
from knnpipe.models.neighborhoods import VotingSearcher
from knnpipe.models.prediction import ClassWeighting, Prediction, compute_class_weights
from knnpipe.models.voting import VotingNeighborhoods
from knnpipe.models.weights import EXPONENTIAL
from knnpipe.neighbors.query import Neighbors
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import FeatureLayout

_MAX_BASE_CLASSES = 32  # The base prediction is truncated to its most probable classes.


class Format2Embedding:
    """The transformer of a learned model of format 2. It can be loaded and applied, but not fitted."""

    gam_: GAM
    embedding_: AdditiveFunction
    base_weight_: float  # The weight of the base prediction in the vote.

    def fit(self, matrix: np.ndarray, layout: FeatureLayout, training: TrainingSet) -> Self:
        raise TypeError("A model of format 2 cannot be refitted. Use LearnedEmbedding.")

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        return self.embedding_.evaluate(matrix)

    def predict_base(self, matrix: np.ndarray) -> np.ndarray:
        """Return the GAM's predictions, as (n_rows,), or probabilities as (n_rows, n_classes)."""
        return self.gam_.predict(matrix)


@dataclass(frozen=True)
class Format2Neighborhoods:
    voting: VotingNeighborhoods
    base_predictions: np.ndarray
    base_weight: float

    def compute_neighbor_fraction(self, totals: np.ndarray) -> np.ndarray:
        """Return the neighbors' fraction of each prediction. ``totals`` are relative to the nearest one's weight."""
        weight = totals * np.exp(-self.voting.nearest_distance)
        return weight / (weight + self.base_weight)

    def vote(self, k: int, weights: str, class_weightings: Sequence[ClassWeighting] = (0.0,)) -> Prediction:
        class_counts = self.voting.class_counts
        vote, totals = self.voting.vote_with_totals(k, EXPONENTIAL, class_weightings)
        fraction = self.compute_neighbor_fraction(totals)
        if not len(class_counts):
            return replace(vote, predicted=self.base_predictions + vote.predicted * fraction)
        base = self.base_predictions
        if base.shape[1] > _MAX_BASE_CLASSES:
            base = base * (base >= np.partition(base, -_MAX_BASE_CLASSES, axis=1)[:, [-_MAX_BASE_CLASSES]])
            base /= base.sum(axis=1, keepdims=True)
        mixture = fraction[:, None] * vote.to_probability_matrix(len(class_counts)) + (1 - fraction[:, None]) * base
        prediction = Prediction.from_probabilities(mixture, compute_class_weights(class_counts, class_weightings))
        return replace(prediction, nearest_distance=vote.nearest_distance)


class Format2Searcher:
    """An l2 search in the embedding. In regression the neighbors' targets are residuals."""

    def __init__(
        self, training: TrainingSet, preprocessor: Preprocessor[Format2Embedding], threads: int | None
    ) -> None:
        self._preprocessor = preprocessor
        if not training.n_classes:
            residuals = training.all_targets - self._predict_base(Samples(training.values, training.rows))
            training = replace(training, all_targets=residuals)
        self._training = training
        self._searcher = VotingSearcher(training, preprocessor, "l2", threads)

    def _predict_base(self, samples: Samples) -> np.ndarray:
        return self._preprocessor.transformer.predict_base(self._preprocessor.encode(samples.values, samples.rows))

    def list_neighbors(self, samples: Samples, n_neighbors: int) -> Neighbors:
        return self._searcher.list_neighbors(samples, n_neighbors)

    def search(self, samples: Samples, max_k: int) -> Format2Neighborhoods:
        base_weight = self._preprocessor.transformer.base_weight_
        return Format2Neighborhoods(self._searcher.search(samples, max_k), self._predict_base(samples), base_weight)

    def compute_contributions(
        self, neighborhoods: Format2Neighborhoods, nearest: Neighbors, k: int, _weights: str
    ) -> NeighborContributions:
        weights, totals = neighborhoods.voting.compute_row_weights(k, EXPONENTIAL, nearest.distances)
        fraction = neighborhoods.compute_neighbor_fraction(totals)
        weights *= fraction[:, None]
        base = neighborhoods.base_predictions
        if self._training.n_classes:
            return NeighborContributions(*nearest, weights, base.argmax(axis=1), 1 - fraction)
        return NeighborContributions(*nearest, weights, base, 1 - fraction, self._training.target[nearest.indices])


class Format2KNN(LearnedKNN):
    """A GAM, corrected by the neighbors' vote with weights exp(−distance)."""

    def _build_searcher(self) -> Format2Searcher:
        return Format2Searcher(self.training, self.preprocessor, self.threads)
