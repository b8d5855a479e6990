"""The refitted estimators of an experiment."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from knnpipe.datasets.dataset import Labels
from knnpipe.datasets.matrix import get_missing_mask
from knnpipe.datasets.schema import Schema
from knnpipe.forecasting.direct import DirectForecaster
from knnpipe.inference.conformal import ConformalCalibration
from knnpipe.inference.evaluation_settings import EvaluationSettings
from knnpipe.models import KNN
from knnpipe.models.base import BaseEstimator, BaseKNN, Candidate, Estimator, Samples
from knnpipe.preprocessing.preprocessor import Preprocessor, fit_preprocessor
from knnpipe.preprocessing.training_set import TrainingSet

_MAX_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class FittedModels:
    """Each model's best candidate, fitted on the same training rows."""

    schema: Schema
    values: np.ndarray  # The training matrix.
    target: np.ndarray
    row_numbers: np.ndarray  # Of the training rows, in the data file.
    selected: str
    estimators: dict[str, BaseEstimator]  # By model name, as is the next.
    calibrations: dict[str, ConformalCalibration]
    preprocessors: dict[str, Preprocessor]  # By name: those of the estimators, and always "standard".
    later_steps: list[FittedModels] = field(default_factory=list)  # In a forecast, the models of steps 2, 3, ...
    display_columns: dict[str, Labels] = field(default_factory=dict)  # The training rows' ``show`` columns.
    blocks: np.ndarray | None = None  # Each training row's group or time interval, unless the rows are independent.
    settings: EvaluationSettings = EvaluationSettings(None)
    can_import: bool = True  # Whether the user's score that `settings` names may be imported. It is not stored.

    @property
    def candidates(self) -> dict[str, Candidate]:
        return {name: estimator.candidate for name, estimator in self.estimators.items()}

    @property
    def by_step(self) -> list[FittedModels]:
        """The models of each forecast step, starting with these."""
        return [self, *self.later_steps]

    @cached_property
    def max_training_norm(self) -> float:
        chunks = np.array_split(np.arange(len(self.values)), self.values.size // _MAX_CHUNK_ELEMENTS + 1)
        return max(float(self.compute_norms(Samples(self.values, rows)).max()) for rows in chunks)

    @cached_property
    def has_missing(self) -> np.ndarray:
        """Whether each feature is missing in any training row."""
        return np.asarray(get_missing_mask(self.schema, self.values).any(axis=0))

    def compute_norms(self, samples: Samples) -> np.ndarray:
        """Return each sample's Euclidean norm after standardization."""
        return np.linalg.norm(self.preprocessors["standard"].transform(samples.values, samples.rows), axis=1)

    def get_estimator(self, name: str) -> Estimator:
        """Return the named model's estimator, which in a multi-step forecast covers all steps."""
        if not self.later_steps:
            return self.estimators[name]
        return DirectForecaster.from_fitted([models.estimators[name] for models in self.by_step])

    def get_knn(self, name: str) -> BaseKNN:
        """Return the named estimator or, if it uses no neighbors, plain k-NN."""
        estimator = self.estimators[name]
        return estimator if isinstance(estimator, BaseKNN) else self.get_knn(KNN)

    def select_models(self, names: Collection[str]) -> Self:
        """Return a copy with only the named models."""
        return replace(
            self,
            estimators={name: estimator for name, estimator in self.estimators.items() if name in names},
            calibrations={name: calibration for name, calibration in self.calibrations.items() if name in names},
            later_steps=[models.select_models(names) for models in self.later_steps],
        )


def fit_shared_preprocessors(estimators: Iterable[BaseEstimator], training: TrainingSet) -> dict[str, Preprocessor]:
    """Fit each preprocessor that the estimators need once, for `FittedModels.preprocessors`."""
    preprocessors = {"standard": fit_preprocessor("standard", training)}
    for estimator in estimators:
        if estimator.preprocessor_name not in preprocessors and (preprocessor := estimator.fit_preprocessor(training)):
            preprocessors[preprocessor.name] = preprocessor
    return preprocessors
