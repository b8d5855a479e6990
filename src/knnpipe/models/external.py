"""The scikit-learn estimators of ``compare_with``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
lazy from threadpoolctl import threadpool_limits

from knnpipe.errors import SettingsError
from knnpipe.models.base import Baseline, ModelInfo, Samples
lazy from knnpipe.config.external import BUILT_IN_ESTIMATORS, NamedEstimator, import_object
lazy from knnpipe.preprocessing.training_set import TrainingSet
lazy from knnpipe.utils import blas

_COLORS = {"boosting": "C1", "forest": "C4"}
_AUTO_EARLY_STOPPING_ROWS = 10_000  # Above this, scikit-learn's histogram gradient boosting stops early.


class ExternalModel(Baseline):
    """A scikit-learn estimator, fitted on standardized, one-hot encoded features. It is never selected or saved."""

    estimator_: Any
    classes_: np.ndarray  # The classes that have training rows. Some estimators need consecutive labels.

    @staticmethod
    def get_info(name: str) -> ModelInfo:
        return ModelInfo(label=name.rpartition(":")[2], color=_COLORS.get(name, "C5"), scaling="standard")

    @property
    def preprocessor_name(self) -> str:
        return "external"

    def _create_estimator(self, is_classification: bool) -> Any:
        name = self.candidate.model
        base = blas.import_library("sklearn.base")
        if isinstance(name, NamedEstimator):
            estimator = base.clone(name.estimator, safe=False)
        elif name in BUILT_IN_ESTIMATORS:
            estimator = getattr(blas.import_library("sklearn.ensemble"), BUILT_IN_ESTIMATORS[name][is_classification])()
        else:
            estimator = import_object(name)()
        if isinstance(estimator, base.RegressorMixin if is_classification else base.ClassifierMixin):
            task = "classification" if is_classification else "regression"
            raise SettingsError(f"the task is {task}, which this estimator does not support.")
        if getattr(estimator, "random_state", 0) is None:
            estimator.random_state = 0
        if hasattr(estimator, "set_params"):  # Nested estimators, such as the steps of a Pipeline.
            unset = [key for key, value in estimator.get_params().items() if value is None]
            estimator.set_params(**{key: 0 for key in unset if key.endswith("__random_state")})
        return estimator

    def _fit(self, training: TrainingSet) -> None:
        with self._wrap_errors():
            self.estimator_ = self._create_estimator(bool(training.n_classes))
        rows, target = training.rows, training.target
        if training.n_classes and self._uses_early_stopping(len(rows)):
            # Its stratified validation split fails on a class of one row, and without early stopping the fit diverges.
            is_kept = self.class_counts_[target] > 1
            rows, target = rows[is_kept], target[is_kept]
        self.classes_, labels = np.unique(target, return_inverse=True)
        X = self.preprocessor.transform(training.values, rows, is_training=True)
        self._call_method("fit", X, labels if training.n_classes else target)

    def _uses_early_stopping(self, n_rows: int) -> bool:
        setting = getattr(self.estimator_, "early_stopping", False)
        return n_rows > _AUTO_EARLY_STOPPING_ROWS if setting == "auto" else setting is True

    def predict_values(self, samples: Samples) -> np.ndarray:
        X = self.preprocessor.transform(samples.values, samples.rows)
        return np.ravel(self._call_method("predict", X)).astype(float)

    def predict_proba(self, samples: Samples) -> np.ndarray:
        X = self.preprocessor.transform(samples.values, samples.rows)
        probabilities = np.zeros((len(X), len(self.class_counts_)))
        if hasattr(self.estimator_, "predict_proba"):
            probabilities[:, self.classes_] = self._call_method("predict_proba", X)[:, : len(self.classes_)]
        else:
            probabilities[np.arange(len(X)), self.classes_[np.ravel(self._call_method("predict", X))]] = 1
        return probabilities

    def _call_method(self, name: str, *arrays: np.ndarray) -> Any:
        """Call a method of the estimator on one thread, since jobs run in parallel."""
        with self._wrap_errors(), threadpool_limits(1, "openmp"):
            return getattr(self.estimator_, name)(*arrays)

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            with blas.limit_threads():
                yield
        except MemoryError:
            raise
        except Exception as error:  # User code may raise anything.
            raise SettingsError(f"compare_with {str(self.candidate.model)!r} failed: {error}") from error
