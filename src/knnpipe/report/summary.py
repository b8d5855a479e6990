"""`Summary`: every number that the report quotes. `summary_format` maps it to the keys of ``summary.json``.

Dictionaries are keyed by model name and then by score name. An undefined number is None. A `Candidate` here has
only its grid hyperparameters: its class weighting is in `SelectionSummary.class_weight_powers` or `ThresholdSummary`.
"""

from dataclasses import dataclass, field
from typing import Any

from knnpipe.model_selection.thresholds import OperatingPoint
from knnpipe.models import KNN, SELECTED
from knnpipe.models.base import Candidate
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.scoring.scores import Score, get_score

type Number = float | None
type Interval = list[Number]  # [low, high] of a 95% interval.
type Difference = list[Number]  # [difference, low, high], with a paired 95% interval.


@dataclass(frozen=True)
class Distribution:
    """A column's values in some rows: quartiles for numbers, or the frequency of the training mode for labels."""

    quartiles: list[Number]
    mode: str | None
    mode_fraction: Number
    missing_fraction: float


@dataclass(frozen=True)
class ColumnSummary:
    """One column of the user's table."""

    name: str
    type_name: str
    levels: list[str]  # The first few of `n_levels`.
    n_levels: int
    components: list[str]
    unit: str
    minimum: Number
    maximum: Number
    training: Distribution
    test: Distribution


@dataclass(frozen=True)
class TargetSummary:
    """The target and its classes."""

    column: ColumnSummary
    classes: list[str]  # Empty in regression.
    class_counts: list[int]  # In the non-test rows.
    positive_class: str | None
    rare_classes: list[str]  # Excluded from means over classes.
    truth_column: str | None  # The noise-free target of simulated data.
    test_class_counts: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"


@dataclass(frozen=True)
class FeatureSummary:
    """The feature columns, and the features that are derived from them."""

    columns: list[ColumnSummary]
    count: int  # A column can yield several features.
    plot_axes: list[str]  # The feature names, if there are at most two and all are numeric.
    coordinates: list[str]
    trend: list[str]
    missing_indicators: list[str]  # The features that have a missing-value indicator.
    has_imputed_values: bool
    relative_to: str | None
    high_cardinality: list[str]  # The categorical columns that have more than ``max_levels`` levels.
    snv: str  # See `GridConfig.snv_mode`.
    mostly_distinct: list[str] = field(default_factory=list)  # The categorical columns that plain k-NN omits.
    excluded: dict[str, list[str]] = field(default_factory=dict)  # By "settings", "group" or `EXCLUSION_REASONS` key.

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


@dataclass(frozen=True)
class RowCounts:
    """The number of rows in each role."""

    usable: int
    dropped: int
    non_test: int  # Used for model selection.
    test: int
    test_predictions: int  # In a multi-step forecast, a test row is predicted once per step.
    fitted: int  # Stored in model.npz.
    sampled: int  # The non-test rows from which each `Distribution` is computed.
    groups: int = 0  # The number of groups, if the split is grouped.
    test_groups: int = 0


@dataclass(frozen=True)
class SplitSummary:
    """How the rows were assigned to the test set and to folds."""

    splitter_name: str
    n_folds: int
    n_repeats: int
    n_outer_folds: int
    seed: int
    time_column: str | None
    group_column: str | None
    group_type: str  # As in `DependenceInfo`.
    has_implicit_groups: bool  # There are groups that no column defines, such as sets of duplicate rows.
    spatial_blocks: str | None
    is_inferred: bool
    has_predefined_test: bool
    has_predefined_folds: bool
    external_splitter: str | None = None  # The scikit-learn splitter that `tune` was given as ``folds``.


@dataclass(frozen=True)
class ForecastSummary:
    """The design of a forecast. Other experiments have no lags and one step."""

    n_lags: int
    n_steps: int
    series_name: str | None
    n_series: int
    known_ahead: list[str]
    cycles: list[str]

    @property
    def is_enabled(self) -> bool:
        return self.n_lags > 0

    @property
    def is_multi_step(self) -> bool:
        return self.n_steps > 1


@dataclass(frozen=True)
class GridSummary:
    """The hyperparameter grid. ``scalings``, ``metrics`` and ``weights`` are those of plain k-NN."""

    k_values: dict[str, list[int]]
    scalings: list[str]
    metrics: list[str]
    weights: list[str]
    selection_rule: str
    n_candidates: int
    class_weight_powers: list[float] = field(default_factory=list)  # Empty unless class weights were tuned.
    external_estimators: dict[str, str] = field(default_factory=dict)  # The constructor of each of ``compare_with``.

    @property
    def knn_k_values(self) -> list[int]:
        return self.k_values[KNN]

    @property
    def learned_k_values(self) -> list[int]:
        return self.k_values.get(LEARNED, [])


@dataclass(frozen=True)
class ScoredCandidate:
    """A candidate and its mean validation score."""

    candidate: Candidate
    mean_score: Number


@dataclass(frozen=True)
class FoldStatistics:
    """The mean and standard deviation of a score over folds."""

    mean: Number
    std: Number


@dataclass(frozen=True)
class UnseenGroupScore:
    """The validation score when the folds keep each group of ``grouping`` together."""

    grouping: str  # A column name, SPATIAL_GROUPS or ROW_ORDER.
    score: Number


@dataclass(frozen=True)
class SelectionSummary:
    """The result of model selection, on validation rows."""

    selected_model: str
    best_neighbor_model: str  # The k-NN model that the inspection figures describe.
    best_candidates: dict[str, Candidate]
    class_weight_powers: dict[str, float]  # Probabilities are divided by the class counts to this power.
    validation_scores: dict[str, FoldStatistics]
    training_scores: dict[str, dict[str, Number]]
    corrected_score: Number  # The selected candidate's validation score, corrected for selection bias.
    n_within_one_se: int  # The candidates of `best_neighbor_model` within one standard error of its best.
    best_by_score: dict[str, ScoredCandidate]
    best_knn_by_score: dict[str, ScoredCandidate]
    unseen_group_scores: list[UnseenGroupScore]

    @property
    def selected(self) -> Candidate:
        return self.best_candidates[self.selected_model]

    @property
    def best_knn(self) -> Candidate:
        return self.best_candidates[KNN]

    @property
    def best_learned(self) -> Candidate | None:
        return self.best_candidates.get(LEARNED)

    @property
    def class_weight_power(self) -> float:
        return self.class_weight_powers[self.selected_model]


@dataclass(frozen=True)
class Coverage:
    """The coverage of prediction intervals or sets on the test rows."""

    nominal: float
    empirical: float
    mean_size: Number  # The width of an interval, or the number of classes in a set.


@dataclass(frozen=True)
class TestSummary:
    """The test performance of each model's best candidate."""

    scores: dict[str, dict[str, Number]]
    intervals: dict[str, dict[str, Interval]]
    unweighted_scores: dict[str, Number]  # Those of the selected model without its class weights.
    scores_by_step: dict[str, list[Number]]  # The selection score at each step of a multi-step forecast.
    per_class: list[dict[str, Any]]  # As `ExperimentResults.per_class`.
    coverage: dict[str, list[Coverage]]
    # Each is the named model's score minus that of the key.
    knn_differences: dict[str, dict[str, Difference]]
    learned_differences: dict[str, dict[str, Difference]]
    reported_differences: dict[str, Difference]  # For `Summary.reported_model`, in the selection score only.
    n_blocks: int  # The units that the bootstrap resamples.
    n_replicates: int
    plotted_model: str  # The model whose test predictions the figures show.


@dataclass(frozen=True)
class NestedSummary:
    """Nested cross-validation: each outer fold is predicted by the candidate that was selected without it."""

    scores: dict[str, Number]
    intervals: dict[str, Interval]
    fold_candidates: list[Candidate]
    fold_scores: list[Number]


@dataclass(frozen=True)
class ThresholdSummary:
    """The selected model's decision threshold in binary classification."""

    value: Number
    criterion: dict[str, float]  # The setting that determined it, if any, and its value.
    alternatives: list[OperatingPoint]  # Including `value` itself.


@dataclass(frozen=True)
class FitSummary:
    """Properties of the refitted models."""

    dummy_rule: str | None
    truncated_models: list[str]  # Their fit stopped before convergence, or used a sample.
    # The remaining fields describe the learned k-NN.
    feature_weights: dict[str, list[float]]  # Fractions of [the distance, the base prediction].
    link_power: Number  # The additive model is fitted to this power of the target. 0 is the logarithm.
    shrinkage: Number  # The factor on the base prediction's deviation from the mean.


@dataclass(frozen=True)
class Messages:
    """The rendered conclusion and notices."""

    conclusion: list[str]
    notices: list[str]  # Warnings first.
    warning_count: int

    @property
    def warnings(self) -> list[str]:
        return self.notices[: self.warning_count]

    @property
    def notes(self) -> list[str]:
        return self.notices[self.warning_count :]


@dataclass(frozen=True)
class Summary:
    """The results of one experiment."""

    score: str  # The name of the selection score.
    target: TargetSummary
    features: FeatureSummary
    row_counts: RowCounts
    split: SplitSummary
    forecast: ForecastSummary
    grid: GridSummary
    selection: SelectionSummary
    test: TestSummary
    nested: NestedSummary | None
    threshold: ThresholdSummary
    fit: FitSummary
    messages: Messages
    greater_is_better: bool | None = None  # The direction of a user's score. None for a built-in one.

    def get_score(self, name: str | None = None) -> Score:
        """Return the label and direction of a score, by default the selection score."""
        return get_score(name or self.score, self.greater_is_better)

    @property
    def reported_model(self) -> str:
        """The model whose test score the conclusion gives: with outer folds, the selection procedure itself."""
        return SELECTED if self.nested else self.selection.selected_model

    @property
    def all_scores(self) -> dict[str, dict[str, Number]]:
        """The test scores of every model, preceded by those of nested cross-validation."""
        return {SELECTED: self.nested.scores, **self.test.scores} if self.nested else self.test.scores

    @property
    def all_intervals(self) -> dict[str, dict[str, Interval]]:
        return {SELECTED: self.nested.intervals, **self.test.intervals} if self.nested else self.test.intervals

    @property
    def reported_scores(self) -> dict[str, Number]:
        return self.all_scores[self.reported_model]

    @property
    def has_intervals(self) -> bool:
        return self.all_intervals[self.reported_model][self.score][0] is not None
