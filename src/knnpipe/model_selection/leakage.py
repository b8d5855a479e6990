"""Warnings about target leakage and duplicated test rows, which only the user can resolve."""

import numpy as np

from knnpipe.config.data import DataConfig
from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.dataset import Dataset
from knnpipe.model_selection.split_inference.replicates import find_duplicate_groups
from knnpipe.model_selection.splits import Splits
from knnpipe.notices import Notice
from knnpipe.utils import blas

_MIN_DUPLICATE_FRACTION = 0.05  # Of the test rows.
_MAX_ROWS = 1500
# With fewer rows, or fewer expected class changes, a feature may determine the target by chance.
_MIN_ROWS = 20
_MIN_EXPECTED_CHANGES = 8
_MAX_RELATIVE_ERROR = 0.02  # Relative to the error for rows in a random order.
_MAX_DISCRETE_FRACTION = 0.3  # A feature with fewer distinct values per row is treated as discrete.
_MIN_TREND = 0.5  # Increases minus decreases, as a fraction of the time steps.
_MIN_COMPLETE_FRACTION = 0.5  # A feature with more missing values is tested on all rows, as if they were a level.
_MAX_IDENTITY_RESIDUAL = 0.01  # Relative to the target's standard deviation. It allows for rounding.


def find_leakage_warnings(dataset: Dataset, splits: Splits, config: DataConfig) -> list[Notice]:
    """Return warnings about features that determine the target, and about test rows that duplicate training rows."""
    warnings = []
    # Use one row per group. Otherwise any group-level feature would appear to determine a group-level target.
    first_indices = np.unique(splits.groups[splits.non_test_rows], return_index=True)[1]
    rows = splits.sample_rows(splits.non_test_rows[np.sort(first_indices)], _MAX_ROWS)
    if columns := _find_leaking_features(dataset, rows):
        warnings.append(Notice("feature_leakage", columns=columns, target=dataset.schema.target.name))
    elif columns := _find_identity_features(dataset, rows):
        warnings.append(Notice("identity_leakage", columns=columns, target=dataset.schema.target.name))
    is_user_defined = dataset.predefined.partitions is not None or config.get_column("group")
    if is_user_defined and (duplicates := find_duplicate_groups(dataset.values, dataset.target)) is not None:
        fraction = np.isin(duplicates[splits.is_test], duplicates[~splits.is_test]).mean()
        if fraction >= _MIN_DUPLICATE_FRACTION:
            warnings.append(Notice("duplicate_leakage", fraction=fraction))
    return warnings


def _find_leaking_features(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Return the features in whose sort order each row's target is nearly equal to the next row's."""
    schema = dataset.schema
    if schema.is_forecast or len(rows) < _MIN_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(rows)
    columns = np.ascontiguousarray(dataset.values[rows].T)
    determines_target = _determines_class if schema.classes else _determines_number
    is_leaking = determines_target(columns, dataset.target[rows])
    for index in np.flatnonzero(~is_leaking):
        is_present = ~get_column_type(schema.source_columns[index]).is_missing(columns[index])
        if max(_MIN_ROWS, _MIN_COMPLETE_FRACTION * len(rows)) <= is_present.sum() < len(rows):
            is_leaking[index] = determines_target(columns[[index]][:, is_present], dataset.target[rows[is_present]])[0]
    if dataset.times is not None:  # Any feature that is monotonic in time would appear to determine a smooth series.
        differences = np.diff(columns[:, np.argsort(rows)], axis=1)
        is_leaking &= np.abs(np.sign(np.nan_to_num(differences)).mean(axis=1)) < _MIN_TREND
    return list(dict.fromkeys(schema.source_columns[index].name for index in np.flatnonzero(is_leaking)))


def _determines_class(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Test each of ``columns`` by the class changes in its sort order, beyond those that a perfect feature has."""
    fractions = np.bincount(target) / len(target)
    expected_changes = (1 - fractions @ fractions) * len(target)
    is_new_value = np.diff(np.sort(columns, axis=1), axis=1) != 0
    is_new_class = np.diff(target[np.argsort(columns, axis=1)], axis=1) != 0
    changes_within_levels = (is_new_class & ~is_new_value).sum(axis=1)
    excess_changes = is_new_class.sum(axis=1) - (np.count_nonzero(fractions) - 1)
    is_discrete = is_new_value.mean(axis=1) < _MAX_DISCRETE_FRACTION
    errors = np.where(is_discrete, changes_within_levels, excess_changes)
    return (errors <= _MAX_RELATIVE_ERROR * expected_changes) & (expected_changes >= _MIN_EXPECTED_CHANGES)


def _determines_number(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Test each of ``columns`` by the mean squared successive difference, which is 2 × variance in a random order."""
    differences = np.diff(target[np.argsort(columns, axis=1)], axis=1)
    return (differences**2).mean(axis=1) < _MAX_RELATIVE_ERROR * 2 * target.var()


def _find_identity_features(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Return the numeric features of which the target, or its logarithm, is an exact linear function."""
    schema = dataset.schema
    if schema.is_forecast or schema.classes:
        return []
    values = np.column_stack([dataset.values[rows], dataset.target[rows]]).astype(float)
    is_numeric = np.array([*(get_column_type(source).is_numeric for source in schema.source_columns), True])
    with np.errstate(all="ignore"), blas.limit_threads():
        for matrix in (values, np.log(values)):
            is_finite = np.isfinite(matrix)
            is_usable = is_numeric & (is_finite.mean(axis=0) >= _MIN_COMPLETE_FRACTION)
            complete = matrix[is_finite[:, is_usable].all(axis=1)][:, is_usable]
            if not is_usable[-1] or len(complete) < _MIN_ROWS + 2 * complete.shape[1]:
                continue
            standardized = np.nan_to_num((complete - complete.mean(axis=0)) / complete.std(axis=0))
            features, target = standardized[:, :-1], standardized[:, -1]
            coefficients = np.linalg.lstsq(features, target)[0]
            if np.std(target - features @ coefficients) < _MAX_IDENTITY_RESIDUAL:
                indices = np.flatnonzero(is_usable)[:-1][np.abs(coefficients) > _MAX_IDENTITY_RESIDUAL]
                return [schema.source_columns[index].name for index in indices]
    return []
