"""The config of an experiment, resolved against the dataset's metadata.

Snakemake estimates resources from a `Plan`, so this module must not load numba, pandas or scikit-learn.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from knnpipe.config.experiment import Config
from knnpipe.config.external import get_code_version
from knnpipe.config.grid import SelectionConfig
from knnpipe.errors import SettingsError, suggest_choice
from knnpipe.model_selection.metadata import DatasetMetadata
from knnpipe.model_selection.parameter_grid import FoldJob, ParameterGrid, StaticGrid
from knnpipe.model_selection.thresholds import get_threshold_weighting
from knnpipe.models.prediction import ClassWeighting
from knnpipe.scoring.scores import CLASS_WEIGHT_OBJECTIVES, SCORES, ScoringContext, choose_positive_class, list_scores
from knnpipe.scoring.user_score import UserScore
from knnpipe.utils import limits
from knnpipe.utils.labels import match_levels

_CLASS_WEIGHT_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25)
_MIN_IMBALANCE_RATIO = 1.5  # Class weights are tuned if the largest class exceeds the smallest by this factor.
_SCORE_BY_THRESHOLD_CRITERION = {"min_sensitivity": "specificity", "miss_cost": "cost"}

_MAX_CHUNK_COST = 2e12  # Queries × rows × features in one chunk of a search, which takes seconds to minutes.
_MAX_CHUNK_NEIGHBORS = 2**24  # Queries × K in one chunk, which is held in memory.
_MAX_CHUNKS = 64
_MAX_TREE_FEATURES = 4  # Up to this many features, a k-d tree makes the search time negligible.
_MIN_FEATURES_IN_COST = 16  # A scan of fewer features is no faster.


@dataclass(frozen=True)
class SelectionScore:
    """The score that selects a candidate, and the context in which all scores are computed."""

    config: SelectionConfig
    metadata: DatasetMetadata
    match_case: bool | None  # For matching the ``positive`` setting to a class.

    @cached_property
    def name(self) -> str:
        """The ``score`` setting, or a default that depends on the task and the class imbalance."""
        if self.config.score:
            return self.config.score
        counts = self.metadata.non_rare_class_counts.values()
        if not counts:
            return "rmse"
        if self.config.threshold_criterion in _SCORE_BY_THRESHOLD_CRITERION:
            return _SCORE_BY_THRESHOLD_CRITERION[self.config.threshold_criterion]
        mean_count = sum(counts) / len(counts)
        if min(counts) >= mean_count / 2:
            return "error"
        return "brier" if "balanced_accuracy" in self.metadata.undefined_scores else "balanced_accuracy"

    @cached_property
    def context(self) -> ScoringContext:
        n_classes = len(self.metadata.classes)
        weightings = self._choose_class_weightings()
        user_score = None
        if self.name not in SCORES:
            code_version = tuple(get_code_version(self.name))
            user_score = UserScore(
                self.name, bool(self.config.greater_is_better), self.metadata.typed_labels, code_version
            )
        return ScoringContext(
            n_classes,
            self.positive,
            weightings,
            self.metadata.rare_classes,
            self.config.miss_cost,
            user_score,
            self.config.tunes_threshold,
        )

    @cached_property
    def class_weight_objectives(self) -> dict[str, str]:
        """`CLASS_WEIGHT_OBJECTIVES`, and a user's score unless it only counts errors, which needs no class weights."""
        user_score = self.context.user_score
        if user_score and user_score.is_cost_sensitive():
            return CLASS_WEIGHT_OBJECTIVES | {self.name: self.name}
        return CLASS_WEIGHT_OBJECTIVES

    @cached_property
    def positive(self) -> int:
        """The index of the positive class, or -1 if the task is not binary. Additional rare classes are ignored."""
        classes = self.metadata.classes
        indices = [0, 1] if len(classes) == 2 else list(self.metadata.non_rare_class_counts)
        if len(indices) != 2:
            return -1
        if self.config.positive is not None:
            return match_levels([self.config.positive], classes, self.match_case)[0]
        return choose_positive_class(indices[0], indices[1], classes, self.metadata.class_counts)

    @property
    def negative(self) -> int:
        """The index of the negative class in a binary task."""
        return next(index for index in [*self.metadata.non_rare_class_counts, 0, 1] if index != self.positive)

    def _choose_class_weightings(self) -> tuple[ClassWeighting, ...]:
        """Return the class weightings that every job scores, so that changing ``score`` reruns no job."""
        if self.config.threshold_criterion:  # A tuned threshold replaces 0.5 once all folds are known.
            return (get_threshold_weighting(self.config.threshold or 0.5, len(self.metadata.classes), self.positive),)
        counts = self.metadata.non_rare_class_counts.values()
        if counts and max(counts) > _MIN_IMBALANCE_RATIO * min(counts):
            return _CLASS_WEIGHT_EXPONENTS
        return (0.0,)


@dataclass(frozen=True)
class SearchSize:
    """The size of one fold's neighbor search."""

    cost: float  # Queries × rows × features.
    n_chunks: int  # The queries are divided into chunks, which a cluster can search in separate jobs.

    @classmethod
    def estimate(cls, metadata: DatasetMetadata, max_k: int) -> SearchSize:
        """Return the size of the largest search, with enough chunks to bound each one's time and memory."""
        n_queries, n_features = metadata.max_validation_rows, metadata.n_encoded_features
        cost = float(n_queries) * metadata.min_training_rows * max(n_features, _MIN_FEATURES_IN_COST)
        chunks_for_time = 0 if n_features <= _MAX_TREE_FEATURES else min(math.ceil(cost / _MAX_CHUNK_COST), _MAX_CHUNKS)
        chunks_for_memory = math.ceil(n_queries * max_k / _MAX_CHUNK_NEIGHBORS)
        return cls(cost, min(max(chunks_for_time, chunks_for_memory), n_queries))


def check_job_count(grid: StaticGrid, n_folds: int) -> None:
    """Raise `SettingsError` if the grid has too many runs of k-NN."""
    count = n_folds * sum(len(grid.get_k_values(distance.model)) for distance in grid.distances)
    if count > limits.MAX_JOBS:
        raise SettingsError(
            f"scalings × metrics × folds × k_values is {count:,}, and the limit is {limits.MAX_JOBS:,}."
        )


class Plan:
    """The parameter grid, selection score, folds and search size of an experiment.

    Raises
    ------
    SettingsError
        If ``config`` is incompatible with the data.
    """

    def __init__(self, config: Config, metadata: DatasetMetadata) -> None:
        self.config = config
        self.metadata = metadata
        self.task = "classification" if metadata.classes else "regression"
        self.n_folds = metadata.n_folds
        self.n_outer_folds = config.split.outer_folds or 0
        # The top-level folds, followed by the inner folds of each outer fold.
        self.all_folds = range(self.n_folds * (1 + self.n_outer_folds))
        scalings = config.get_scalings(bool(metadata.classes))
        self.grid = ParameterGrid(config.grid, scalings, config.selection.min_sensitivity is not None, metadata)
        self.selection_score = SelectionScore(config.selection, metadata, config.data.match_case)
        self.score = self.selection_score.name
        self.positive = self.selection_score.positive
        self.scoring = self.selection_score.context
        self._check_training_size()
        self._check_binary_settings()
        self._check_score()
        self._check_scalings()
        self._check_limits()
        self.search_size = SearchSize.estimate(metadata, self.grid.max_k)

    @property
    def score_index(self) -> int:
        """The index of the selection score in ``scoring.names``."""
        return self.scoring.names.index(self.score)

    @property
    def fits_all_rows(self) -> bool:
        """Whether the saved model is refitted on the test rows too."""
        default = "all" if self.metadata.has_time or self.n_outer_folds else "training"
        return (self.config.selection.final_fit or default) == "all"

    def get_inner_job(self, outer_fold: int, job: FoldJob) -> FoldJob:
        """Return the job that corresponds to ``job`` among the inner folds of ``outer_fold``."""
        return job._replace(fold=job.fold + self.n_folds * (1 + outer_fold))

    def _check_training_size(self) -> None:
        n_rows = self.metadata.min_training_rows
        if n_rows < 1:
            raise SettingsError(
                "The series is too short for this horizon: a step has no training rows. Reduce horizon."
            )
        if self.grid.max_k > n_rows:
            raise SettingsError(
                f"k_values includes {self.grid.max_k}, but the smallest training fold has {n_rows} rows."
                f" Keep k_values at or below {n_rows}."
            )

    def _check_binary_settings(self) -> None:
        if self.positive >= 0:
            return
        label = self.config.selection.positive
        target, classes = self.metadata.target, self.metadata.classes
        if label is not None and len(classes) == 2:
            raise SettingsError(f"positive {label!r} is not a class of {target!r}. {suggest_choice(label, classes)}")
        if key := self.config.selection.threshold_criterion if label is None else "positive":
            raise SettingsError(f"{key} is for two classes, and {target!r} has {len(classes) or 'numbers'}. Remove it.")

    def _check_score(self) -> None:
        self.config.selection.check_direction(self.score)
        if self.scoring.get_score(self.score).task not in (self.task, None):
            raise SettingsError(
                f"score {self.score} does not apply: {self.metadata.target!r} is a {self.task} target."
                f" {suggest_choice('', list_scores(self.task))} Or set task."
            )
        if self.score in self.metadata.undefined_scores:
            raise SettingsError(
                f"score {self.score} is undefined in every fold: {self.metadata.undefined_cause}."
                f" Choose another score, or set {self.metadata.leave_one_out_settings}."
            )

    def _check_scalings(self) -> None:
        if self.config.grid.relative_scaling and self.metadata.classes and not self.config.data.relative_to:
            raise SettingsError(
                "scalings includes relative, but the target is a class. Set relative_to to a numeric feature."
            )

    def _check_limits(self) -> None:
        n_rows = self.metadata.n_rows
        check_job_count(self.grid, len(self.all_folds))
        for quantity, count, limit in (
            ("rows × the largest of k_values", n_rows * self.grid.max_k, limits.MAX_NEIGHBORS),
            ("rows × classes", n_rows * len(self.metadata.classes), limits.MAX_PROBABILITIES),
        ):
            if count > limit:
                raise SettingsError(f"{quantity} is {count:,}, and the limit is {limit:,}.")
