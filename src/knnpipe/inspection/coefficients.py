"""The coefficients of the linear model, per standard deviation of a feature or relative to a reference level."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.schema import Schema
from knnpipe.inspection.results import InspectedResults
from knnpipe.models.linear import LinearModel
from knnpipe.preprocessing.derived import CoordinateProjector, DerivedFeatures, MissingIndicator
from knnpipe.preprocessing.encoding import FeatureEncoder
from knnpipe.preprocessing.target_encoding import TargetEncoder
from knnpipe.utils.tables import Columns, build_columns

_MAX_TABLE_ROWS = 5000  # The report embeds the table.


class _Term(NamedTuple):
    feature: str
    level: str  # Empty for a numeric feature, as is the next.
    reference: str
    coefficients: np.ndarray  # (n_outputs,)
    std: float = np.nan  # Of a numeric feature, in its original unit.


def build_coefficient_table(results: InspectedResults) -> Columns:
    """Return the coefficients by decreasing magnitude, or no columns unless the linear model is selected.

    In binary classification they are log odds of the positive class. With more classes, each class has its own, and
    they are centered over the classes, since the softmax is invariant to a shift.
    """
    models, plan = results.model, results.plan
    estimator = models.estimators[models.selected]
    if not isinstance(estimator, LinearModel):
        return {}
    coefficients, classes = estimator.coefficients_, np.array(plan.metadata.classes or [""])
    if plan.positive >= 0:
        coefficients = coefficients[:, [plan.positive]] - coefficients[:, [plan.selection_score.negative]]
        classes = classes[[plan.positive]]
    elif plan.metadata.classes:
        is_fitted = np.isfinite(estimator.intercepts_)
        coefficients, classes = coefficients[:, is_fitted], classes[is_fitted]
        coefficients = coefficients - coefficients.mean(axis=1, keepdims=True)
    encoder = estimator.preprocessor.encoder
    terms = [
        *_iterate_numeric_terms(encoder, models.schema, models.values, coefficients),
        *_iterate_level_terms(encoder, models.schema, coefficients),
    ]
    terms.sort(key=lambda term: -np.abs(term.coefficients).max())
    records = [
        (term.feature, term.level, term.reference, class_name, coefficient, coefficient / term.std)
        for term in terms[: _MAX_TABLE_ROWS // len(classes) or 1]
        for class_name, coefficient in zip(classes, term.coefficients, strict=True)
    ]
    columns = ["feature", "level", "reference", "class", "coefficient", "per_unit"]
    return build_columns(columns, records) if records else {}


def _iterate_numeric_terms(
    encoder: FeatureEncoder, schema: Schema, values: np.ndarray, coefficients: np.ndarray
) -> Iterator[_Term]:
    """Yield the terms of the standardized and the derived features. ``values`` is the training matrix."""
    scaler = encoder.scaler_
    for column, factor, row in zip(scaler.columns, scaler.factor, coefficients, strict=False):
        if factor:
            yield _Term(schema.feature_names[column], "", "", row, 1 / factor)
    start = len(scaler.columns)
    for derived in encoder.derived_features_:
        rows = coefficients[start : start + len(derived.factor_)]
        start += len(rows)
        if isinstance(derived.extractor_, CoordinateProjector):  # Its outputs share one scale.
            rows = rows * derived.transform(values, np.arange(len(values)), False).std(axis=0)[:, None]
        for name, factor, row in zip(_get_derived_names(derived, schema), derived.factor_, rows, strict=True):
            if isinstance(derived.extractor_, MissingIndicator):
                yield _Term(name, "(missing)", "(not missing)", row * factor)
            elif factor:
                yield _Term(name, "", "", row)


def _get_derived_names(derived: DerivedFeatures, schema: Schema) -> list[str]:
    if isinstance(derived.extractor_, CoordinateProjector):
        return [f"coordinates ({axis})" for axis in ("north", "east", "curvature")]
    if not isinstance(derived.extractor_, TargetEncoder):
        return [schema.feature_names[column] for column in derived.source_indices]
    counts: Counter[str] = Counter()
    names = []
    for column in derived.source_indices:
        name = schema.source_columns[column].name
        counts[name] += 1
        names.append(f"{name} (encoding {counts[name]})")
    return names


def _iterate_level_terms(encoder: FeatureEncoder, schema: Schema, coefficients: np.ndarray) -> Iterator[_Term]:
    """Yield each level's difference from the most frequent one. A full one-hot encoding identifies only these."""
    for column, output_by_code in encoder.categories_:
        levels: dict[int, str] = {}
        for level, output in zip(("(missing)", *schema.source_columns[column].levels), output_by_code, strict=False):
            if output >= 0:
                levels[output] = "(other levels)" if output in levels else level
        reference, *others = sorted(levels)  # The outputs are in order of decreasing frequency.
        for output in others:
            difference = coefficients[output] - coefficients[reference]
            yield _Term(schema.feature_names[column], levels[output], levels[reference], difference)
