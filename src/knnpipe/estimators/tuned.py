"""The selected model of an experiment, as a scikit-learn estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d

from knnpipe.datasets.column_types import CategoricalType, get_column_type
from knnpipe.datasets.matrix import parse_matrix
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Schema
from knnpipe.errors import SettingsError
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.input_batches import read_frame_parser
from knnpipe.io.frames import convert_to_pandas
from knnpipe.io.table import is_default_name
from knnpipe.models import create_estimator
from knnpipe.models.base import Candidate, Samples
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.preprocessing.training_set import TrainingSet

_MAX_BATCH_ELEMENTS = 2**22  # Queries × the largest of their numbers of features, classes and neighbors.


class BaseTunedEstimator(BaseEstimator):
    """A model with the hyperparameters and the column types that `tune` selected. See `Experiment.estimator`.

    Parameters
    ----------
    candidate : Candidate
        The hyperparameters. Class weights are in the order of the sorted labels.
    schema : Schema
        The columns and their types.
    threads : int, optional
    """

    def __init__(self, candidate: Candidate, schema: Schema, threads: int | None = None):
        self.candidate = candidate
        self.schema = schema
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{type(self).__name__}({self.candidate})"

    def _fit_target(self, X: Any, target: np.ndarray, n_classes: int) -> Self:
        """Fit the preprocessing and the model. The levels of each categorical column are those of X."""
        check_consistent_length(X, target)
        parser = _read_features(X, self.schema)
        columns = [
            replace(column, levels=(CategoricalType.build_column(parser, column.name).column or column).levels)
            if get_column_type(column).is_nominal
            else column
            for column in self.schema.columns
        ]
        target_column = replace(self.schema.target, levels=tuple(map(str, range(n_classes))))
        schema = replace(self.schema, columns=columns, target=target_column)
        training = TrainingSet.from_matrix(
            schema, parse_matrix(parser, schema.parsed_columns), target, may_have_missing=True
        )
        return self._set_fitted(schema, create_estimator(self.candidate, self.threads).fit(training))

    def _set_fitted(self, schema: Schema, estimator: Any) -> Self:
        self.schema_ = schema
        self.estimator_ = estimator
        self.feature_names_in_ = np.array([name for name in schema.file_columns if name != schema.target.name], object)
        self.n_features_in_ = len(self.feature_names_in_)
        return self

    def _predict(self, X: Any) -> Prediction:
        """Predict with no check for drift, since inspection tools pass constant and permuted columns."""
        check_is_fitted(self)
        values = parse_matrix(_read_features(X, self.schema_), self.schema_.parsed_columns)
        row_size = max(values.shape[1], len(self.schema_.classes), self.candidate.k or 1)
        batches = np.array_split(np.arange(len(values)), len(values) * row_size // _MAX_BATCH_ELEMENTS + 1)
        return concatenate_predictions([self.estimator_.predict(Samples(values, rows)) for rows in batches])


class TunedClassifier(ClassifierMixin, BaseTunedEstimator):
    __doc__ = BaseTunedEstimator.__doc__

    classes_: np.ndarray
    _class_order: np.ndarray  # For each of `classes_`, its index in the classes of `schema_`.

    def fit(self, X: Any, y: Any) -> Self:
        """Refit the preprocessing and the model on X and the labels y, with the same hyperparameters."""
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, target = np.unique(y, return_inverse=True)
        weights = self.candidate.class_weighting
        if isinstance(weights, tuple) and len(weights) != len(classes):
            raise SettingsError(f"y has {len(classes)} classes, but the decision threshold is for {len(weights)}.")
        self.classes_, self._class_order = classes, np.arange(len(classes))
        return self._fit_target(X, target.astype(np.int32), len(classes))

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's label, at the decision threshold or class weights that `tune` selected."""
        class_indices = self._predict(X).predicted[0]
        return self.classes_[np.argsort(self._class_order)[class_indices]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, of shape (n_rows, n_classes), in the order of ``classes_``."""
        return self._predict(X).to_probability_matrix(len(self.classes_))[:, self._class_order]


class TunedRegressor(RegressorMixin, BaseTunedEstimator):
    __doc__ = BaseTunedEstimator.__doc__

    def fit(self, X: Any, y: Any) -> Self:
        """Refit the preprocessing and the model on X and the values y, with the same hyperparameters."""
        target = check_array(column_or_1d(y, warn=True), dtype=np.float64, ensure_2d=False, copy=True, input_name="y")
        return self._fit_target(X, target, 0)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's predicted value."""
        return self._predict(X).predicted[0]


def _read_features(X: Any, schema: Schema) -> ColumnParser:
    """Return the parser of X. As in scikit-learn, a model of unnamed columns takes a frame's columns by position."""
    X = convert_to_pandas(X)
    names = [name for name in schema.file_columns if name != schema.target.name]
    is_unnamed = all(map(is_default_name, names))
    if is_unnamed and isinstance(X, pd.DataFrame) and X.shape[1] == len(names) and set(names).isdisjoint(X.columns):
        X = X.set_axis(names, axis=1)
    return read_frame_parser(X, schema)


def wrap_selected_model(models: FittedModels, labels: pd.Series) -> TunedClassifier | TunedRegressor:
    """Return the selected model of ``models`` as a fitted estimator.

    ``labels`` has the user's label for each of the schema's classes, and is empty for regression.
    """
    schema, estimator = models.schema, models.estimators[models.selected]
    if schema.is_forecast:
        raise SettingsError(
            "With lags, a prediction depends on earlier rows, so the model is not a scikit-learn estimator."
            " Use Experiment.model."
        )
    candidate = estimator.candidate
    if not schema.classes:
        return TunedRegressor(candidate, schema, estimator.threads)._set_fitted(schema, estimator)
    classes, order = np.unique(labels.to_numpy(), return_index=True)
    if isinstance(weights := candidate.class_weighting, tuple):
        candidate = replace(candidate, class_weighting=tuple(weights[index] for index in order))
    classifier = TunedClassifier(candidate, schema, estimator.threads)
    classifier.classes_, classifier._class_order = classes, order
    return classifier._set_fitted(schema, estimator)
