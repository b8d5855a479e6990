"""The base class of the scikit-learn estimators: input validation, fitting, and neighbor queries."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from knnpipe.config.experiment import parse_config
from knnpipe.datasets.schema import Schema
from knnpipe.datasets.type_inference import infer_frame_schema, parse_frame
from knnpipe.errors import SettingsError, format_names
from knnpipe.estimators.neighbors import MAX_DENSIFIED_FEATURES, BaseNeighbors, concatenate_neighbors
from knnpipe.io.frames import convert_to_pandas
from knnpipe.models import KNN, NEIGHBOR_MODELS, create_knn
from knnpipe.models.base import BaseKNN, Candidate, Samples
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.neighbors.metrics import get_metric
from knnpipe.neighbors.query import Neighbors
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.haversine import check_degrees
from knnpipe.utils.limits import check_size
from knnpipe.utils.system import resolve_threads


class _IdentityPreprocessor:
    """The preprocessor of a matrix that stays sparse."""

    def transform(self, values: csr_array, rows: np.ndarray, is_training: bool = False) -> csr_array:
        return values[rows]

    def get_target_offset(self, values: csr_array, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows))


def _get_finiteness(X: Any) -> bool | str:
    """Return scikit-learn's ``ensure_all_finite`` for X. A sparse matrix cannot have missing values."""
    return issparse(X) or "allow-nan"


class BaseKNNEstimator(MultiOutputMixin, BaseNeighbors):
    """A k-NN estimator with one or more targets. Subclasses encode the targets and decode the predictions."""

    estimators_: list[BaseKNN]  # One for each target.
    _is_geodesic: bool
    _has_medians: bool  # Whether the fit computed the medians that impute missing values.
    _schema: Schema | None  # Set for a data frame that has non-numeric columns.

    def __init__(
        self,
        k: int = 5,
        metric: str = "l2",
        weights: str = "uniform",
        scaling: str = "none",
        threads: int | None = None,
    ):
        self.k = k
        self.metric = metric
        self.weights = weights
        self.scaling = scaling
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _make_candidate(self, n_samples: int) -> Candidate:
        """Validate the parameters as a run's settings are validated, and normalize their names."""
        if not isinstance(self.k, Integral) or not 1 <= int(self.k) <= n_samples:
            raise SettingsError(f"k={self.k!r} must be an integer from 1 to n_samples = {n_samples}.")
        for name in ("metric", "weights", "scaling"):
            if not isinstance(value := getattr(self, name), str):
                raise SettingsError(f"{name}={value!r} must be one name, as a string.")
        info = NEIGHBOR_MODELS.get(self.scaling) if self.scaling != KNN else None
        scaling = "standard" if info else self.scaling
        options = {"metrics": [self.metric], "weights": [self.weights], "scalings": [scaling]}
        grid = parse_config({"data": "X", "target": "y", **options}).grid
        if info:
            return Candidate(self.scaling, self.scaling, "l2", info.weights, int(self.k))
        assert grid.metrics and grid.scalings
        supported = get_metric(grid.metrics[0]).scalings
        if supported and grid.scalings[0] not in supported:
            raise SettingsError(
                f"scaling={self.scaling!r} does not apply to metric={self.metric!r}. Use {format_names(supported)}."
            )
        return Candidate(KNN, grid.scalings[0], grid.metrics[0], grid.weights[0], int(self.k))

    def _validate_training_data(self, X: Any, y: Any, **options: Any) -> tuple[Any, np.ndarray]:
        """Return X and y as arrays, and record how queries are to be converted."""
        self._schema = None
        X = convert_to_pandas(X)
        is_frame = isinstance(X, pd.DataFrame)
        options |= {"multi_output": True, "ensure_all_finite": _get_finiteness(X)}
        if not is_frame or y is None or X.empty:
            X, y = validate_data(self, X, y, dtype=np.float64, accept_sparse="csr", **options)
        else:
            validate_data(self, X, y, skip_check_array=True)
            if X.select_dtypes("number").shape != X.shape:
                self._schema = infer_frame_schema(X)
            X, y = check_X_y(self._convert_frame(X), y, **options)
        # The medians of a large matrix take longer than its search, so they are deferred if it is complete.
        self._has_medians = is_frame or (not issparse(X) and bool(np.isnan(X).any()))
        return X, y.toarray() if issparse(y) else y

    def _convert_frame(self, X: pd.DataFrame) -> np.ndarray:
        return parse_frame(X, self._schema) if self._schema else X.to_numpy(np.float64, na_value=np.nan)

    def _fit_targets(self, X: Any, targets: list[np.ndarray], class_counts: list[int]) -> Self:
        n_samples, n_features = X.shape
        candidate = self._make_candidate(n_samples)
        threads = resolve_threads(self.threads)
        is_unscaled = create_knn(candidate).preprocessor_name == "none"
        is_unscaled &= not get_metric(str(candidate.metric)).whitening
        self._is_sparse = issparse(X) and is_unscaled and n_features > MAX_DENSIFIED_FEATURES
        if issparse(X) and not self._is_sparse:
            check_size("As a dense matrix, X", n_samples, n_features)
        self._is_geodesic = get_metric(str(candidate.metric)).is_geodesic
        X = self._match_sparsity(X)
        preprocessor: Any = _IdentityPreprocessor() if self._is_sparse else None
        self.estimators_ = []
        for target, n_classes in zip(targets, class_counts, strict=True):
            schema = Schema.from_numeric(0 if self._is_sparse else n_features, list(map(str, range(n_classes))))
            if self._schema:
                schema = replace(self._schema, target=schema.target)
            training = TrainingSet.from_matrix(schema, X, target, may_have_missing=self._has_medians)
            estimator = create_knn(candidate, threads).fit(training, preprocessor)
            estimator.build_index()
            self.estimators_.append(estimator)
        self.n_samples_fit_ = n_samples
        return self

    def _iter_batches(self, X: Any, k: int) -> Iterator[Samples]:
        """Validate the queries, and yield them in batches of bounded memory."""
        X = convert_to_pandas(X)
        if self._schema is None:
            finiteness = self._is_sparse or _get_finiteness(X)
            X = validate_data(self, X, reset=False, dtype=np.float64, accept_sparse="csr", ensure_all_finite=finiteness)
        elif isinstance(X, pd.DataFrame):
            X = self._convert_frame(validate_data(self, X, reset=False, skip_check_array=True))
            X = check_array(X, ensure_all_finite="allow-nan")
        else:
            raise SettingsError("This estimator was fitted on a data frame with categories, so X must be one too.")
        for batch in self._iter_matrices(X, k):
            if not (self._has_medians or self._is_sparse) and (is_missing := np.isnan(batch)).any():
                batch = np.where(is_missing, np.median(self.estimators_[0].training.values, axis=0), batch)
            if self._is_geodesic:
                check_degrees(batch, "X")
            yield Samples.from_matrix(batch)

    def _predict_targets(self, X: Any) -> list[Prediction]:
        """Return one prediction for each target."""
        check_is_fitted(self)
        batches = self._iter_batches(X, self.estimators_[0].k)
        by_batch = [[estimator.predict(batch) for estimator in self.estimators_] for batch in batches]
        return [concatenate_predictions(predictions) for predictions in zip(*by_batch, strict=True)]

    def _find_neighbors(self, X: Any, k: int) -> Neighbors:
        estimator = self.estimators_[0]
        batches = [Samples.from_matrix(estimator.training.values)] if X is None else self._iter_batches(X, k)
        return concatenate_neighbors(estimator.searcher.list_neighbors(batch, k) for batch in batches)
