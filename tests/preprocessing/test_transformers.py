"""The encoder and each transformer, against scikit-learn or a NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata
from sklearn import decomposition, preprocessing
from sklearn.feature_selection import f_classif, r_regression
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from knnpipe import KnnpipeError
from knnpipe.datasets.schema import Column, Schema
from knnpipe.preprocessing.encoding import FeatureEncoder
from knnpipe.preprocessing.preprocessor import fit_encoder, fit_preprocessor
from knnpipe.preprocessing.scalings import SCALINGS, Scaling
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import (
    FeatureLayout,
    OutlierClipper,
    compute_principal_components,
    score_features,
)


def make_matrix(n_rows=200, n_features=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features)) * np.arange(1, n_features + 1) + 1


def make_training_set(X, y=None, classes=(), **schema_fields):
    schema = replace(Schema.from_numeric(X.shape[1], classes), **schema_fields)
    return TrainingSet.from_matrix(schema, X, np.zeros(len(X)) if y is None else y, may_have_missing=True)


def make_layout(X):
    return FeatureLayout(X.shape[1], X.shape[1], np.arange(X.shape[1]))


def transform_queries(scaling, X, queries, y=None):
    return fit_preprocessor(scaling, make_training_set(X, y)).transform(queries, np.arange(len(queries)))


@pytest.mark.parametrize(
    ("scaling", "scaler"),
    [
        ("standard", preprocessing.StandardScaler()),
        ("minmax", preprocessing.MinMaxScaler()),
        ("robust", preprocessing.RobustScaler()),
        ("none", "passthrough"),
    ],
)
def test_encoder_matches_median_imputer_and_scaler(scaling, scaler):
    X, queries = make_matrix(), make_matrix(20, seed=1)
    X[::7, 1] = queries[::3, 1] = queries[0, 2] = np.nan
    expected = make_pipeline(SimpleImputer(strategy="median"), scaler).fit(X).transform(queries)
    assert_allclose(transform_queries(scaling, X, queries), expected, atol=1e-12)


def test_encoder_is_accurate_with_large_offset():
    X = make_matrix()
    assert_allclose(transform_queries("standard", X + 1e9, X + 1e9), preprocessing.scale(X), atol=1e-6)


def test_encoder_drops_constant_and_excluded_columns():
    X = make_matrix()
    X[:, 1] = 5
    encoder = FeatureEncoder("standard", excluded_columns=[3]).fit(make_training_set(X))
    assert encoder.source_indices_.tolist() == [0, 2]


def test_encoder_ignores_rows_outside_training_set():
    X = make_matrix()
    rows = np.arange(50)
    encoder = FeatureEncoder("standard").fit(replace(make_training_set(X), rows=rows, blocks=rows))
    assert_allclose(encoder.transform(X, rows), preprocessing.scale(X[:50]))


def test_encoder_orders_levels_by_frequency_and_pools_rare_levels():
    codes = np.repeat([1.0, 2, 3, 4], [2, 9, 5, 1])[:, None]
    training = make_training_set(codes, columns=[Column("c", "categorical", tuple("abcd"))], max_levels=2)
    encoder = FeatureEncoder("standard").fit(training)
    encoded = encoder.transform(np.array([[2.0], [3], [1], [4], [-1]]), np.arange(5))
    assert encoded.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert encoder.layout.feature_groups.tolist() == [0, 0, 0]


def test_relative_scaling_subtracts_reference_column():
    X, rows = make_matrix(), np.arange(200)
    preprocessor = fit_preprocessor("relative", make_training_set(X, relative_to="c1"))
    assert_allclose(preprocessor.transform(X, rows), X[:, 1:] - X[:, :1])
    assert_array_equal(preprocessor.get_target_offset(X, rows), X[:, 0])


@pytest.mark.parametrize("classes", [(), ("low", "high")])
def test_missing_indicator_is_added_only_if_associated_with_target(classes):
    X, y = make_matrix(n_features=2), np.repeat([0, 1], 100)
    X[:60, 0] = X[::4, 1] = np.nan
    encoder = FeatureEncoder("none").fit(make_training_set(X, y, classes))
    assert encoder.source_indices_.tolist() == [0, 1, 0]
    assert_array_equal(encoder.transform(X, np.arange(200))[:, 2], np.isnan(X[:, 0]))


@pytest.mark.parametrize(("final_slope", "expected_columns"), [(1, [0, 1]), (-3, [1])])
def test_trend_feature_is_kept_only_if_trend_continues(final_slope, expected_columns):
    X = np.column_stack([np.arange(200.0), make_matrix(n_features=1)])
    y = np.where(np.arange(200) < 150, 1.0, final_slope).cumsum()
    encoder = fit_encoder("linear", make_training_set(X, y, trend_features=("c1",)))
    assert encoder.source_indices_.tolist() == expected_columns


def test_rank_scaling_matches_average_ranks():
    X = np.random.default_rng(0).poisson(3, (200, 2)) ** 3.0
    assert_allclose(transform_queries("rank", X, X), ((rankdata(X, axis=0) - 0.5) / 200 - 0.5) * 12**0.5)


def test_rank_scaling_is_constant_beyond_training_range():
    X = make_matrix(n_features=2)
    at_maximum, beyond_maximum = transform_queries("rank", X, np.array([X.max(axis=0), [1e9, 1e9]]))
    assert_allclose(beyond_maximum, at_maximum)


def test_snv_matches_row_wise_standardization():
    X = make_matrix()
    assert_allclose(transform_queries("snv", X, X), preprocessing.scale(X, axis=1))


def test_snv_rejects_fewer_than_three_features():
    with pytest.raises(KnnpipeError, match="snv requires at least 3 .* has 2"):
        fit_preprocessor("snv", make_training_set(make_matrix(n_features=2)))


def test_pca_matches_scikit_learn():
    X, queries = np.split(make_matrix(300, 7), [250])
    expected = make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(3)).fit(X).transform(queries)
    assert_allclose(transform_queries("pca3", X, queries), expected, atol=1e-9)
    assert transform_queries("pca99", X, queries).shape == queries.shape


@pytest.mark.parametrize("shape", [(50, 6), (6, 50)])
def test_principal_components_match_scikit_learn_up_to_sign(shape):
    X = make_matrix(*shape)
    expected = decomposition.PCA(3).fit(X).components_
    assert_allclose(np.abs(expected @ compute_principal_components(X, 3)), np.eye(3), atol=1e-9)


def test_regression_feature_scores_match_quadratic_least_squares():
    X = preprocessing.scale(make_matrix())
    y = X[:, 0] + X[:, 1] ** 2
    fitted = np.column_stack([np.polyval(np.polyfit(x, y, 2), x) for x in X.T])
    assert_allclose(score_features(X, make_layout(X), make_training_set(X, y)), r_regression(fitted, y) ** 2 - 2 / 200)


def test_classification_feature_scores_match_anova():
    X = preprocessing.scale(make_matrix())
    y = (X[:, 0] > 0.3).astype(int)
    f_statistics = f_classif(X, y)[0]
    linear_only = FeatureLayout(0, 0, np.arange(4))
    scores = score_features(X, linear_only, make_training_set(X, y, ("low", "high")))
    assert_allclose(scores, f_statistics / (f_statistics + 198) - 1 / 200)


def test_outlier_clipper_allows_extrapolation_only_on_sides_without_outliers():
    X = np.append(np.linspace(0, 1, 199), 1000)[:, None]
    clipper = OutlierClipper().fit(X, make_layout(X), make_training_set(X))
    assert clipper.inlier_range_.tolist() == [[0], [1]]
    assert clipper.transform(np.array([[-6], [-4], [0.5], [1.5]])).ravel().tolist() == [0, -4, 0.5, 1]


def test_new_scaling_needs_one_class_and_one_entry(monkeypatch):
    class MaxAbsScaler:
        scale_: np.ndarray

        def fit(self, matrix, layout, training):
            self.scale_ = np.abs(matrix).max(axis=0)
            return self

        def transform(self, matrix):
            return matrix / self.scale_

    monkeypatch.setitem(SCALINGS, "maxabs", Scaling(transformer_class=MaxAbsScaler))
    X = make_matrix()
    assert_allclose(transform_queries("maxabs", X, X), preprocessing.maxabs_scale(preprocessing.scale(X)))


def test_fit_preprocessor_rejects_learned_model():
    with pytest.raises(ValueError, match="fit_learned_preprocessor"):
        fit_preprocessor("learned", make_training_set(make_matrix()))
