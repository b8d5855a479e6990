"""k-NN as scikit-learn estimators, with the pipeline's search, tie rules and weights."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from knnpipe.estimators.base import BaseKNNEstimator

_SHARED_DOC = """Parameters
    ----------
    k : int, default 5
        The number of neighbors: scikit-learn's ``n_neighbors``.
    metric : str, default "l2"
        "l1", "l2", "cosine", "dot", "chebyshev", "gower", or Minkowski's as "l3", "l1.5" and so on.
        "haversine" is in km, and takes two columns: latitude and longitude, in degrees.
        Also any metric name of `scipy.spatial.distance.cdist`, or "package.module:function", which takes two
        matrices and returns their pairwise distances.
    weights : str, default "uniform"
        "uniform", "distance", "inverse_square", "triangular", "epanechnikov", "gaussian" or "optimal".
    scaling : str, default "none"
        "none", "standard", "minmax", "robust", "nonnegative", "rank", "snv", "pca<N>" or "top<N>". "learned"
        learns the metric and the weights too, and so replaces both. It performs best with k ≥ 25.
    threads : int, optional
        scikit-learn's ``n_jobs``. By default, every CPU that the process may use.

    Notes
    -----
    Rows tied at the k-th distance share the remaining weight. With m rows nearer and t tied, each tied row
    has weight (k - m) / t, so no prediction depends on the order of the rows.

    ``X`` is an array, a sparse matrix, or a pandas or Polars frame. Missing values, and a frame's categories and
    dates, are encoded as in `tune`. A sparse matrix cannot have missing values."""


class KNNClassifier(ClassifierMixin, BaseKNNEstimator):
    __doc__ = f"""Classify by the vote of the k nearest training rows.

    {_SHARED_DOC}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels. Several targets give a list of such arrays.

    Examples
    --------
    >>> from knnpipe import KNNClassifier
    >>> model = KNNClassifier(k=3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
    >>> model.predict([[0.9]]).tolist()
    ['a']
    >>> model.predict_proba([[0.9]]).round(2)
    array([[0.67, 0.33]])
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the scaling, and index the training rows.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_rows, n_features)
        y : array of shape (n_rows,) or (n_rows, n_targets)
            The class labels.

        Returns
        -------
        self
        """
        X, y = self._validate_training_data(X, y)
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        encoded = [np.unique(column, return_inverse=True) for column in y.reshape(len(y), -1).T]
        classes, labels = zip(*encoded, strict=True)
        self._classes = list(classes)
        self.classes_ = self._classes if y.ndim == 2 else classes[0]
        return self._fit_targets(X, list(labels), list(map(len, classes)))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each query.

        A tied vote goes to the class with the nearest row, then to the more frequent in training, and then
        to the first in ``classes_``.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_queries, n_features)

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_targets)
        """
        labels = [
            classes[prediction.predicted[0]]
            for prediction, classes in zip(self._predict_targets(X), self._classes, strict=True)
        ]
        return labels[0] if len(labels) == 1 else np.column_stack(labels)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's fraction of the weighted vote.

        The winner of a tied vote is raised by one unit in the last place, so that ``argmax`` agrees with `predict`.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_queries, n_features)

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            In the order of ``classes_``. Several targets give a list of such arrays.
        """
        outputs = []
        for prediction, classes in zip(self._predict_targets(X), self._classes, strict=True):
            probabilities = prediction.to_probability_matrix(len(classes))
            predicted = prediction.predicted[0]
            tied_rows = np.flatnonzero(probabilities.argmax(axis=1) != predicted)
            probabilities[tied_rows, predicted[tied_rows]] = np.nextafter(probabilities[tied_rows].max(axis=1), 1)
            outputs.append(probabilities)
        return outputs[0] if len(outputs) == 1 else outputs


class KNNRegressor(RegressorMixin, BaseKNNEstimator):
    __doc__ = f"""Predict the mean target of the k nearest training rows.

    {_SHARED_DOC}

    Examples
    --------
    >>> from knnpipe import KNNRegressor
    >>> model = KNNRegressor(k=2).fit([[0], [1], [2]], [0, 10, 40])
    >>> model.predict([[0.2]])
    array([5.])

    Here the first and last rows tie at the second-nearest distance, and have weight 1/2 each:

    >>> model.predict([[1]])
    array([15.])
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the scaling, and index the training rows.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_rows, n_features)
        y : array of shape (n_rows,) or (n_rows, n_targets)
            The target values.

        Returns
        -------
        self
        """
        X, y = self._validate_training_data(X, y, y_numeric=True)
        self._is_multioutput = y.ndim == 2
        targets = list(np.array(y.reshape(len(y), -1).T, np.float64, order="C"))
        return self._fit_targets(X, targets, [0] * len(targets))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the weighted mean target of each query's neighbors.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_queries, n_features)

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_targets)
            With as many dimensions as ``y`` had.
        """
        outputs = [prediction.predicted[0] for prediction in self._predict_targets(X)]
        return np.column_stack(outputs) if self._is_multioutput else outputs[0]
