"""Encode high-cardinality categories and texts by their effects on the target.

One mixed model is fitted to all such columns, with the other features as covariates. A column's effect is the sum of
two random effects: one for each distinct value, and one for each of its tokens, weighted by TF-IDF. An unseen value
has only the second. The effects of training rows are cross-fitted, as in scikit-learn's ``TargetEncoder``, so that
they are no more accurate than those of new rows.
"""

from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, NamedTuple, Self

import numpy as np

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.schema import Schema
from knnpipe.preprocessing import text
from knnpipe.preprocessing.random_effects import MixedModel, SparseMatrix
from knnpipe.preprocessing.scalings import Scaling
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils import blas
from knnpipe.utils.memoization import ResultCache, hash_arrays

_MAX_SCORED_CLASSES = 32  # Only the most frequent classes get an effect.
MAX_FEATURES_PER_COLUMN = _MAX_SCORED_CLASSES + text.N_TOPICS
_N_FOLDS = 5
_MIN_Z_SCORE = 2.0  # Of the association between a column's cross-fitted effects and the target.
_MIN_SKEWNESS = 1.0  # Above this, a non-negative target's logarithm gets an effect too.
_ZERO_OFFSET = 0.02  # This multiple of the mean is added to a target with zeros before its logarithm is taken.
_MAX_COVARIATES = 30
_MAX_COVARIATE_SAMPLE_ROWS = 5000
_KNOT_QUANTILES = np.linspace(0, 1, 9)
_HASH_BATCH_ELEMENTS = 2**22
# The preprocessors of the learned model, the linear model and plain k-NN need the same fit of each fold.
_FITS = ResultCache[tuple[list["ColumnEffects"], np.ndarray]](max_size=6)


@dataclass
class ColumnEffects:
    """The fitted encoding of one column. Its outputs are the effects, followed by the topics if it is a text."""

    inputs: np.ndarray  # Indices into the encoder's input: the level's code, if it has one, and then the tokens.
    has_code: bool
    hashes: np.ndarray  # Of the distinct training values, sorted.
    outputs: np.ndarray  # (n_values, n_outputs)
    vocabulary: np.ndarray
    idf: np.ndarray
    token_coefficients: np.ndarray  # (n_terms, n_outputs)

    def transform(self, values: np.ndarray) -> np.ndarray:
        values = values[:, self.inputs]
        indices, is_known = text.find_hashes(self.hashes, text.hash_texts(values))
        features = self.outputs[indices] * is_known[:, None]
        if len(self.vocabulary) and not is_known.all():
            counts = text.count_terms(values[~is_known, self.has_code :])
            features[~is_known] = text.compute_tfidf(counts, self.vocabulary, self.idf) @ self.token_coefficients
        return features


class _IndexedColumn(NamedTuple):
    """The distinct training values of one column."""

    inputs: np.ndarray
    has_code: bool
    hashes: np.ndarray
    value_indices: np.ndarray  # (n_rows,) indices into `hashes`.
    vocabulary: np.ndarray
    idf: np.ndarray
    tfidf: SparseMatrix  # (n_values, n_terms)

    @classmethod
    def from_values(cls, values: np.ndarray, inputs: np.ndarray, has_code: bool) -> Self:
        values = values[:, inputs]
        hashes, first_rows, value_indices = np.unique(text.hash_texts(values), return_index=True, return_inverse=True)
        counts = text.count_terms(values[first_rows, has_code:])
        vocabulary, idf = text.select_vocabulary(counts)
        tfidf = text.compute_tfidf(counts, vocabulary, idf)
        return cls(inputs, has_code, hashes, value_indices, vocabulary, idf, tfidf)

    def compute_effects(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the effect of each distinct value, given the coefficients of the values and then of the tokens."""
        return coefficients[: len(self.hashes)] + self.tfidf @ coefficients[len(self.hashes) :]

    def build_effects(self, coefficients: np.ndarray) -> ColumnEffects:
        with blas.limit_threads():
            topics = np.empty((len(self.vocabulary), 0)) if self.has_code else text.compute_topics(self.tfidf)
        outputs = np.hstack([self.compute_effects(coefficients), self.tfidf @ topics]).astype(np.float32)
        token_coefficients = np.hstack([coefficients[len(self.hashes) :], topics]).astype(np.float32)
        return ColumnEffects(
            self.inputs, self.has_code, self.hashes, outputs, self.vocabulary, self.idf, token_coefficients
        )


class TargetEncoder:
    """The `FeatureExtractor` of all texts and, if the scaling `encodes_levels`, all high-cardinality categories."""

    replaces_columns: ClassVar[bool] = True
    effects_: list[ColumnEffects]  # A column with no significant effect is omitted.
    training_rows_: np.ndarray  # Sorted.
    training_features_: np.ndarray  # The cross-fitted output for each of `training_rows_`.

    @staticmethod
    def find_columns(training: TrainingSet, scaling: Scaling) -> np.ndarray:
        schema = training.schema
        is_encoded = [
            source.type_name == "text" or (scaling.encodes_levels and schema.has_high_cardinality(source))
            for source in schema.source_columns
        ]
        return np.flatnonzero(is_encoded)

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        inputs = [effects.inputs[0] for effects in self.effects_ for _ in range(effects.outputs.shape[1])]
        return columns[np.array(inputs, int)]

    def fit(self, columns: np.ndarray, training: TrainingSet) -> Self:
        schema = training.schema
        n_batches = len(training.rows) * training.values.shape[1] // _HASH_BATCH_ELEMENTS + 1
        batches = (training.values[rows] for rows in np.array_split(training.rows, n_batches))
        digest = hash_arrays(chain([columns, training.target, training.blocks], batches))
        column_types = tuple((source.name, source.type_name, len(source.levels)) for source in schema.source_columns)
        key = digest, column_types, schema.max_levels, training.n_classes
        self.effects_, features = _FITS.get_or_compute(key, lambda: _fit_effects(columns, training))
        order = np.argsort(training.rows)
        self.training_rows_ = training.rows[order].astype(np.int32)
        self.training_features_ = features[order]
        return self

    def transform(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([np.empty((len(values), 0)), *(effects.transform(values) for effects in self.effects_)])

    def get_training_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the cross-fitted output for ``rows``, which are among those of the fit."""
        return self.training_features_[np.searchsorted(self.training_rows_, rows)].astype(float)


def _fit_effects(columns: np.ndarray, training: TrainingSet) -> tuple[list[ColumnEffects], np.ndarray]:
    """Return the significant effects, and their cross-fitted output for the training rows."""
    values = training.values[np.ix_(training.rows, columns)]
    indexed = [_IndexedColumn.from_values(values, *pair) for pair in _group_inputs(training.schema, columns)]
    model = _build_model(training, indexed)
    penalties = model.estimate_penalties()

    def split_coefficients(coefficients: np.ndarray) -> list[np.ndarray]:
        """Return those of each column. Term 0 is the covariates, and each column has the next two terms."""
        return [coefficients[(model.term_indices - 1) // 2 == index] for index in range(len(indexed))]

    folds = training.assign_inner_folds(_N_FOLDS)
    scores = np.zeros(model.targets.shape)
    cross_fitted = np.zeros((len(indexed), *scores.shape), np.float32)
    for fold in np.unique(folds):
        in_fold = folds == fold
        # A warm start from the fit to all rows would leak this fold's targets, as the solver stops early.
        coefficients = model.take(~in_fold).fit_coefficients(penalties)
        scores[in_fold] = model.take(in_fold).compute_scores(coefficients)
        for column, effects, part in zip(indexed, cross_fitted, split_coefficients(coefficients), strict=True):
            effects[in_fold] = column.compute_effects(part)[column.value_indices[in_fold]]

    all_effects, features = [], [np.empty((len(scores), 0), np.float32)]
    parts = split_coefficients(model.fit_coefficients(penalties))
    for column, effects, part in zip(indexed, cross_fitted, parts, strict=True):
        if _compute_z_score(effects, model.compute_residuals(scores - effects)) > _MIN_Z_SCORE:
            all_effects.append(fitted := column.build_effects(part))
            features += [effects, fitted.outputs[column.value_indices, scores.shape[1] :]]
    return all_effects, np.hstack(features)


def _group_inputs(schema: Schema, columns: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Return each encoded feature's indices into ``columns``, and whether the first is a level's code."""
    sources = [schema.source_columns[column] for column in columns]
    names = np.array([source.name for source in sources])
    is_code = np.array([get_column_type(source).is_nominal for source in sources])
    groups = [(np.append(i, np.flatnonzero((names == names[i]) & ~is_code)), True) for i in np.flatnonzero(is_code)]
    return groups + [
        (np.flatnonzero(names == name), False) for name in dict.fromkeys(names) if name not in names[is_code]
    ]


def _encode_target(training: TrainingSet) -> np.ndarray:
    """Return the centered indicators of the most frequent classes, or the standardized target and its logarithm."""
    target = training.target
    if training.n_classes:
        classes = np.argsort(-training.schema.count_classes(target), kind="stable")
        indicators = 1.0 * (target[:, None] == classes[: 1 if training.n_classes == 2 else _MAX_SCORED_CLASSES])
        return indicators - indicators.mean(axis=0)
    outputs = [_standardize(target)]
    if target.min() >= 0 and (outputs[0] ** 3).mean() > _MIN_SKEWNESS:
        outputs.append(_standardize(np.log(target + (0 if target.min() else _ZERO_OFFSET * target.mean()))))
    return np.column_stack(outputs)


def _standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-300)


def _build_indicators(indices: np.ndarray, weights: np.ndarray, n_columns: int) -> SparseMatrix:
    """Return the matrix whose row i has the ``weights[i]`` in the columns ``indices[i]``."""
    offsets = np.arange(0, indices.size + 1, indices.size // len(indices))
    sparse = blas.import_library("scipy.sparse")
    return sparse.csr_matrix((weights.ravel(), indices.ravel(), offsets), shape=(len(indices), n_columns))


def _build_covariates(training: TrainingSet, targets: np.ndarray) -> list[SparseMatrix]:
    """Return an intercept, the indicators of each small category, and a linear spline basis of each number."""
    schema, ones = training.schema, np.ones(len(targets))
    columns = np.flatnonzero(
        [
            not (get_column_type(source).is_text or schema.has_high_cardinality(source))
            for source in schema.source_columns
        ]
    )
    sample = slice(None, None, len(targets) // _MAX_COVARIATE_SAMPLE_ROWS + 1)
    if len(columns) > _MAX_COVARIATES:
        standardized = _standardize(np.nan_to_num(training.values[np.ix_(training.rows[sample], columns)]))
        covariances = np.linalg.norm(np.einsum("ij,ik->jk", standardized, targets[sample]), axis=1)
        columns = columns[np.argsort(-covariances, kind="stable")[:_MAX_COVARIATES]]
    matrices = [_build_indicators(0 * training.rows, ones, 1)]
    for column in columns:
        values, source = training.values[training.rows, column].astype(float), schema.source_columns[column]
        if get_column_type(source).is_nominal:
            matrices.append(_build_indicators(values.astype(int) + 1, ones, len(source.levels) + 2))
        elif not np.isnan(values[sample]).all():
            knots = np.unique(np.nanquantile(values[sample], _KNOT_QUANTILES))
            # A missing value has a position of its own, after the last knot.
            positions = np.where(np.isnan(values), len(knots), np.interp(values, knots, np.arange(len(knots))))
            fractions, lower = np.modf(positions)
            indices = lower.astype(int)[:, None] + [0, 1]
            matrices.append(_build_indicators(indices, np.column_stack([1 - fractions, fractions]), len(knots) + 2))
    return matrices


def _build_model(training: TrainingSet, columns: list[_IndexedColumn]) -> MixedModel:
    sparse = blas.import_library("scipy.sparse")
    targets = _encode_target(training)
    inputs = _build_covariates(training, targets)
    term_sizes = [sum(matrix.shape[1] for matrix in inputs)]
    expansions = [sparse.identity(term_sizes[0])]
    for column in columns:
        n_values = len(column.hashes)
        inputs.append(_build_indicators(column.value_indices, np.ones(len(targets)), n_values))
        expansions.append(sparse.hstack([sparse.identity(n_values), column.tfidf]))
        term_sizes += [n_values, len(column.vocabulary)]
    term_indices = np.repeat(np.arange(len(term_sizes)), term_sizes)
    # With more classes, least squares on the indicators is about as accurate, and several times faster.
    prevalence = -float(targets.min()) if training.n_classes == 2 and targets.any() else None
    expansion = sparse.block_diag(expansions, "csr", float)
    return MixedModel(sparse.hstack(inputs, "csr"), expansion, term_indices, targets, prevalence)


def _compute_z_score(effects: np.ndarray, partial_residuals: np.ndarray) -> float:
    """Return the score statistic for a positive association. Both arrays have shape (n_rows, n_outputs)."""
    products = ((effects - effects.mean(axis=0)) * partial_residuals).sum(axis=1)
    return float(products.sum() / (np.sqrt((products**2).sum()) or 1))
