"""The estimator protocols, and base classes that implement their common parts.

They follow scikit-learn's conventions, with two differences. Inputs are views of one feature matrix (`TrainingSet`
and `Samples`), so that no fold copies the data. `predict` returns a `Prediction`, which also holds the class
probabilities, so that one neighbor search serves both.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from knnpipe.models.prediction import ClassWeighting, Prediction, compute_class_weights, concatenate_predictions
from knnpipe.notices import Notice
from knnpipe.utils.limits import MAX_K
lazy from knnpipe.datasets.dataset import Dataset
lazy from knnpipe.datasets.schema import Schema
lazy from knnpipe.neighbors.query import Neighbors
lazy from knnpipe.preprocessing.preprocessor import Preprocessor, fit_preprocessor
lazy from knnpipe.preprocessing.training_set import TrainingSet

_MAX_BATCH_NEIGHBORS = 2**22


@dataclass(frozen=True)
class Candidate:
    """A model's name in `MODELS` and its hyperparameters. Those that the model lacks are None."""

    model: str
    scaling: str | None = None
    metric: str | None = None
    weights: str | None = None
    k: int | None = None
    class_weighting: ClassWeighting = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """How a model is scheduled, ranked and displayed."""

    label: str
    task_labels: tuple[str, str] | None = None  # In a sentence, for regression and for classification.
    method: str = ""  # What the report's Methods section adds to the label.
    color: str = "C3"  # A matplotlib color.
    linestyle: str = "-."
    precedence: int = 9  # Among models with equal validation scores, the lowest value is selected.
    scaling: str | None = None  # The fixed scaling of a model that takes none from the parameter grid.
    is_light: bool = False  # Too fast to be worth a cluster job.
    has_fixed_scale: bool = False  # Its probabilities are vote fractions, which mean the same in every fit.


@dataclass(frozen=True, kw_only=True)
class NeighborModelInfo(ModelInfo):
    """The `ModelInfo` of a k-NN model."""

    default_k: tuple[int, ...]
    max_k: int = MAX_K
    distance: str = ""  # The label of the model's own distance. If empty, the grid's scalings and metrics apply.
    weights: str = ""  # The name of the model's own neighbor weights. If empty, the grid's weights apply.
    vote_cost: int = 1  # Time per neighbor, relative to the vote of `VotingKNN`.
    max_diagnostic_rows: int = 10_000  # Diagnostics refit the model many times, on at most this many rows.


class Samples(NamedTuple):
    """The rows to predict, as a view of a feature matrix that has the training matrix's columns."""

    values: np.ndarray  # (n_matrix_rows, n_features)
    rows: np.ndarray  # (n_samples,) indices into ``values``.
    steps: np.ndarray | None = None  # (n_matrix_rows,) forecast steps, which only `DirectForecaster` reads.

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: np.ndarray) -> Samples:
        return cls(dataset.values, rows, dataset.steps)

    @classmethod
    def from_matrix(cls, values: np.ndarray) -> Samples:
        return cls(values, np.arange(values.shape[0]))

    def split_batches(self, k: int) -> list[Samples]:
        """Return consecutive batches, each of whose ``k`` neighbors fit in bounded memory."""
        n_batches = len(self.rows) * k // _MAX_BATCH_NEIGHBORS + 1
        return [self._replace(rows=rows) for rows in np.array_split(self.rows, n_batches)]


class NeighborContributions(NamedTuple):
    """The nearest training rows of each query and their weights, as (n_queries, n_neighbors), nearest first."""

    neighbors: np.ndarray  # Indices into the training rows.
    distances: np.ndarray
    weights: np.ndarray
    base_prediction: np.ndarray | None = None  # (n_queries,) the value or class that the neighbors correct.
    base_weight: np.ndarray | None = None  # (n_queries,) 1 minus the total weight of the neighbors.
    residuals: np.ndarray | None = None  # In regression, each neighbor's target minus its base prediction.


class Neighborhoods(Protocol):
    """The result of one search. It holds all that a prediction needs, for any K up to the K of the search."""

    def vote(self, k: int, weights: str, class_weightings: Sequence[ClassWeighting] = (0.0,)) -> Prediction: ...


class Estimator(Protocol):
    """What cross-validation, refitting, prediction and inspection need of a model."""

    def fit(self, training: TrainingSet) -> Self: ...

    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction:
        """Predict with each of ``class_weightings``, or by default with the candidate's own."""

    def predict_proba(self, samples: Samples) -> np.ndarray:
        """Return the class probabilities, of shape (n_samples, n_classes)."""


class NeighborEstimator(Estimator, Protocol):
    """An estimator whose prediction has two stages, so that one search serves every K."""

    def kneighbors(self, samples: Samples, k: int) -> Neighborhoods: ...

    def predict_from_neighbors(
        self, neighbors: Neighborhoods, k: int, class_weightings: Sequence[ClassWeighting] = ()
    ) -> Prediction:
        """Predict from stored neighbors. This does not need a fitted estimator."""


class BaseEstimator(ABC):
    """Base class of every model in `MODELS`.

    Fitted attributes end in an underscore, and are saved in ``model.npz``. They must be arrays or JSON values.
    """

    info: ClassVar[ModelInfo]
    preprocessor: Preprocessor  # Set by `fit`, unless `preprocessor_name` is None.
    notice: Notice | None = None  # Set if the fit was truncated to bound its time.

    def __init__(self, candidate: Candidate, threads: int | None = None) -> None:
        self.candidate = candidate
        self.threads = threads

    @property
    def preprocessor_name(self) -> str | None:
        """Estimators with the same name here can share one fitted preprocessor."""
        return self.candidate.scaling

    def fit_preprocessor(self, training: TrainingSet) -> Preprocessor | None:
        return fit_preprocessor(self.preprocessor_name, training) if self.preprocessor_name else None

    def fit(self, training: TrainingSet, preprocessor: Preprocessor | None = None) -> Self:
        """Fit the model. ``preprocessor`` is the result of `fit_preprocessor`, if that is already available."""
        if preprocessor := preprocessor or self.fit_preprocessor(training):
            self.preprocessor = preprocessor
        self._fit(training)
        return self

    def predict_leave_one_out(
        self, training: TrainingSet, class_weightings: Sequence[ClassWeighting]
    ) -> Prediction | None:
        """Predict each row that `fit` saw without its own block, or return None if that requires refitting."""
        return None

    @abstractmethod
    def _fit(self, training: TrainingSet) -> None: ...

    @abstractmethod
    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction: ...

    @abstractmethod
    def predict_proba(self, samples: Samples) -> np.ndarray: ...


class Baseline(BaseEstimator):
    """Base class of the models that use no neighbors. Implement `_fit`, `predict_values` and `predict_proba`."""

    class_counts_: np.ndarray  # (n_classes,) training rows per class. Empty in regression.

    def fit(self, training: TrainingSet, preprocessor: Preprocessor | None = None) -> Self:
        self.class_counts_ = training.schema.count_classes(training.target)
        return super().fit(training, preprocessor)

    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction:
        if not len(self.class_counts_):
            return Prediction.from_values(self.predict_values(samples))
        class_weights = self._get_class_weights(class_weightings or [self.candidate.class_weighting])
        return Prediction.from_probabilities(self.predict_proba(samples), class_weights)

    def _get_class_weights(self, class_weightings: Sequence[ClassWeighting]) -> np.ndarray:
        return compute_class_weights(self.class_counts_, class_weightings)

    @abstractmethod
    def predict_values(self, samples: Samples) -> np.ndarray:
        """Return the regression predictions, of shape (n_samples,)."""


class Searcher[T: Neighborhoods](Protocol):
    """The indexed training rows of a k-NN model."""

    def search(self, samples: Samples, k: int, /) -> T: ...

    def list_neighbors(self, samples: Samples, n_neighbors: int) -> Neighbors:
        """Return exactly ``n_neighbors`` training rows per sample, ordered by distance and then by index."""

    def compute_contributions(
        self, neighborhoods: T, nearest: Neighbors, k: int, weights: str, /
    ) -> NeighborContributions:
        """Return the weight of each row of ``nearest``, a result of `list_neighbors`, in the prediction."""


class BaseKNN(BaseEstimator):
    """Base class of the k-NN models. Implement `_build_searcher`."""

    info: ClassVar[NeighborModelInfo]
    training: TrainingSet
    _searcher: Searcher | None = None

    def _fit(self, training: TrainingSet) -> None:
        self.training = training
        self._searcher = None

    @abstractmethod
    def _build_searcher(self) -> Searcher: ...

    def build_index(self) -> Searcher:
        """Index the training rows now, and not on first use."""
        self._searcher = self._build_searcher()
        return self._searcher

    @property
    def searcher(self) -> Searcher:
        """The index is built on first use, so loading a model costs nothing for the estimators that go unused."""
        return self._searcher or self.build_index()

    @property
    def k(self) -> int:
        """The candidate's K, limited to the number of training rows."""
        return min(self.candidate.k or 1, len(self.training.rows))

    def kneighbors(self, samples: Samples, k: int) -> Neighborhoods:
        return self.searcher.search(samples, k)

    def supports_leave_one_out(self, schema: Schema) -> bool:
        """Return whether `kneighbors_leave_one_out` is available and free of leakage."""
        return False

    def kneighbors_leave_one_out(self, rows: np.ndarray, k: int) -> Neighborhoods:
        """Search for the neighbors of some training rows, each among the rows outside its own block."""
        raise NotImplementedError

    def predict_leave_one_out(
        self, training: TrainingSet, class_weightings: Sequence[ClassWeighting]
    ) -> Prediction | None:
        if not self.supports_leave_one_out(training.schema):
            return None
        neighbors = self.kneighbors_leave_one_out(training.rows, self.k)
        return self.predict_from_neighbors(neighbors, self.k, class_weightings)

    def predict_from_neighbors(
        self, neighbors: Neighborhoods, k: int, class_weightings: Sequence[ClassWeighting] = ()
    ) -> Prediction:
        return neighbors.vote(k, str(self.candidate.weights), class_weightings or [self.candidate.class_weighting])

    def predict(self, samples: Samples, class_weightings: Sequence[ClassWeighting] = ()) -> Prediction:
        searches = (self.kneighbors(batch, self.k) for batch in samples.split_batches(self.k))
        return concatenate_predictions(
            [self.predict_from_neighbors(found, self.k, class_weightings) for found in searches]
        )

    def predict_proba(self, samples: Samples) -> np.ndarray:
        return self.predict(samples).to_probability_matrix(self.training.n_classes)

    def compute_contributions(self, samples: Samples, neighbors: Neighborhoods, count: int) -> NeighborContributions:
        """Return the ``count`` nearest training rows with their weights. ``neighbors`` is from `kneighbors`."""
        nearest = self.searcher.list_neighbors(samples, count)
        return self.searcher.compute_contributions(neighbors, nearest, self.k, str(self.candidate.weights))
