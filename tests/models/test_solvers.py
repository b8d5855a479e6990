"""The ridge and logistic solvers, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from knnpipe.models.linear import _RIDGE_PENALTIES, Ridge
from knnpipe.models.logistic import LogisticProblem, compute_softmax


@pytest.mark.parametrize("n_features", [4, 50])
def test_ridge_and_its_leave_one_out_residuals_match_scikit_learn(n_features):
    rng = np.random.default_rng(0)
    X, y = rng.normal(2, 1, (20, n_features)), rng.normal(size=20)
    ridge, penalty_index = Ridge(X, y), 14
    reference = linear_model.Ridge(alpha=len(X) * _RIDGE_PENALTIES[penalty_index]).fit(X, y)
    assert_allclose(ridge.coefficients[:, penalty_index], reference.coef_)
    assert ridge.intercepts[penalty_index] == pytest.approx(reference.intercept_)
    expected_residuals = y - cross_val_predict(reference, X, y, cv=LeaveOneOut())
    assert_allclose(ridge.compute_loo_residuals(slice(None))[:, penalty_index], expected_residuals)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_logistic_probabilities_match_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    labels = (X[:, :n_classes] + rng.normal(size=(200, n_classes))).argmax(axis=1)
    design = np.column_stack([X, np.ones(200)])
    solution = LogisticProblem(design, labels, n_classes).solve(np.array([2.0, 2, 2, 0]), max_iter=100)
    expected = linear_model.LogisticRegression(alpha=2, tol=1e-8).fit(X, labels).predict_proba(X)
    assert solution.is_converged
    assert_allclose(compute_softmax(design @ solution.coefficients), expected, atol=1e-3)
