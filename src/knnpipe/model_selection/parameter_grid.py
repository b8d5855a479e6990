"""The candidates that an experiment cross-validates, and the jobs that evaluate them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from knnpipe.config.grid import GridConfig
from knnpipe.model_selection.metadata import DatasetMetadata
from knnpipe.models import BASELINES, KNN, MODELS, NEIGHBOR_MODELS, get_model_info
from knnpipe.models.base import Candidate
from knnpipe.models.knn import get_preprocessor_name
from knnpipe.neighbors.metrics import get_metric

# The cost of kriging is about rows × K² × (features + overhead), which bounds the K values of metric-learning k-NN.
_MAX_KRIGING_COST = 6e9  # About a second.
_PAIR_OVERHEAD = 30  # The fixed cost of a pair of neighbors, in features.
_MAX_FEATURES_IN_COST = 100
_MIN_K_GRID_SIZE = 12
# Further default K values under `min_sensitivity`. No threshold finds a positive row that has no positive neighbor.
_SENSITIVITY_K = (101, 201, 301)


class DistanceConfig(NamedTuple):
    """A scaling and a metric. Candidates that differ only in K or weights share one neighbor search."""

    scaling: str
    metric: str

    @classmethod
    def from_candidate(cls, candidate: Candidate) -> DistanceConfig:
        return cls(str(candidate.scaling), str(candidate.metric))

    @property
    def preprocessor_name(self) -> str:
        return get_preprocessor_name(self.scaling, self.metric)

    @property
    def model(self) -> str:
        return self.scaling if self.scaling in NEIGHBOR_MODELS else KNN

    def make_candidate(self, k: int) -> Candidate:
        return Candidate(self.model, self.scaling, self.metric, k=k)


class FoldJob(NamedTuple):
    """The evaluation of a candidate on a fold, for all neighbor weights and class weightings."""

    candidate: Candidate
    fold: int

    @classmethod
    def from_candidate(cls, candidate: Candidate, fold: int) -> FoldJob:
        return cls(replace(candidate, weights=None, class_weighting=0.0), fold)

    @classmethod
    def from_baseline(cls, model: str, fold: int) -> FoldJob:
        return cls(Candidate(model, get_model_info(model).scaling), fold)


@dataclass(frozen=True)
class StaticGrid:
    """Every model, distance, K value and weight function that the settings could need, whatever the data."""

    config: GridConfig
    scalings: tuple[str, ...]  # From `Config.get_scalings`.
    has_min_sensitivity: bool

    @property
    def neighbor_models(self) -> list[str]:
        return [model for model in NEIGHBOR_MODELS if model in self.config.models]

    @property
    def baselines(self) -> list[str]:
        """The built-in baselines, followed by the estimators of ``compare_with``."""
        return [*(model for model in BASELINES if model in self.config.models), *self.config.compare_with]

    @property
    def models(self) -> list[str]:
        return [*self.neighbor_models, *self.baselines]

    @property
    def selectable_models(self) -> list[str]:
        """All models except the estimators of ``compare_with``."""
        return [model for model in self.models if model in MODELS]

    def get_compared_models(self, model: str) -> list[str]:
        """Return the models that a neighbor model is compared with: the preceding ones and the baselines."""
        return [*self.neighbor_models[: self.neighbor_models.index(model)], *self.baselines]

    @cached_property
    def distances(self) -> list[DistanceConfig]:
        """The distinct searches. A metric with its own preprocessor occurs once, regardless of ``scalings``."""
        knn_distances = (
            DistanceConfig(get_metric(metric).resolve_scaling(scaling, self.scalings), metric)
            for scaling in self.scalings
            for metric in self.config.metrics or self._default_metrics
        )
        learned_distances = [DistanceConfig(model, "l2") for model in self.neighbor_models if model != KNN]
        return [*dict.fromkeys(knn_distances), *learned_distances]

    @property
    def preprocessor_names(self) -> list[str]:
        return list(dict.fromkeys(distance.preprocessor_name for distance in self.distances))

    def get_weights(self, distance: DistanceConfig) -> tuple[str, ...]:
        """Return the names of the neighbor weights that are evaluated with ``distance``."""
        if fixed_weights := NEIGHBOR_MODELS[distance.model].weights:
            return (fixed_weights,)
        return self.config.weights if get_metric(distance.metric).supports_weights else ("uniform",)

    def get_k_values(self, model: str) -> list[int]:
        """Return the K values of a neighbor model, in increasing order."""
        return self._k_values.get(model, [])

    def get_max_k(self, model: str) -> int:
        """Return the number of neighbors that the model's searches must find."""
        return self.get_k_values(model)[-1]

    @cached_property
    def max_k(self) -> int:
        return max(map(self.get_max_k, self.neighbor_models))

    @property
    def _default_metrics(self) -> tuple[str, ...]:
        return ("l1", "l2", "cosine")

    @cached_property
    def _k_values(self) -> dict[str, list[int]]:
        return {model: self._choose_k_values(model) for model in self.neighbor_models}

    def _choose_k_values(self, model_name: str) -> list[int]:
        model = NEIGHBOR_MODELS[model_name]
        default_k = model.default_k + (_SENSITIVITY_K if self.has_min_sensitivity and model_name == KNN else ())
        return sorted({min(k, model.max_k) for k in self.config.k_values or default_k})


@dataclass(frozen=True)
class ParameterGrid(StaticGrid):
    """The subset of a `StaticGrid` that applies to the data."""

    metadata: DatasetMetadata

    @cached_property
    def fold_jobs(self) -> list[FoldJob]:
        """The jobs of the folds outside nested cross-validation, in the order of the result tables."""
        folds = range(self.metadata.n_folds)
        candidates = [
            distance.make_candidate(k) for distance in self.distances for k in self.get_k_values(distance.model)
        ]
        jobs = [FoldJob(candidate, fold) for candidate in candidates for fold in folds]
        return jobs + [FoldJob.from_baseline(model, fold) for model in self.baselines for fold in folds]

    @property
    def _default_metrics(self) -> tuple[str, ...]:
        return ("l2",) if self.metadata.n_features == 1 else super()._default_metrics

    def _choose_k_values(self, model_name: str) -> list[int]:
        model, k_values = NEIGHBOR_MODELS[model_name], super()._choose_k_values(model_name)
        pair_cost = min(self.metadata.n_encoded_features, _MAX_FEATURES_IN_COST) + _PAIR_OVERHEAD
        max_k_squared = _MAX_KRIGING_COST / self.metadata.n_rows / pair_cost
        if not self.config.k_values:
            # The cost limit never truncates the default grid below the largest K of plain k-NN.
            max_k = max(NEIGHBOR_MODELS[KNN].default_k[-1], max_k_squared**0.5)
            return [k for k in k_values if k <= min(max_k, self.metadata.min_training_rows)]
        while (
            model.vote_cost > 1  # It uses kriging.
            and len(k_values) > _MIN_K_GRID_SIZE
            and sum(k * k for k in k_values) > max_k_squared
        ):
            k_values = sorted(k_values[::-2])  # Drop every second value, and keep the largest.
        return k_values
