"""Two-sample tests that name the features whose distribution differs between the training rows and new rows.

A numeric or ordinal feature gets the Kolmogorov-Smirnov test, in which a missing value ranks last. A categorical
feature gets the G-test of homogeneity, and its statistic is the total variation distance. Both statistics are the
largest difference between two fractions of rows. Holm's method (1979) adjusts the p-values for the number of features.

Rows of one group or time interval are not independent, so each sample size is divided by the design effect
``1 + (block_size - 1) * intraclass_correlation`` (Kish, 1965). A short stretch of a trending series then counts as
so few observations that the test has no power, so a median far outside the training range is reported regardless.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.special import chdtrc

from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.compatibility import is_allowed_unfamiliar
from knnpipe.datasets.matrix import find_empty_rows
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.io.table import ReadOptions
from knnpipe.notices import Notice
from knnpipe.utils.formatting import format_percent

SIGNIFICANCE_LEVEL = 0.01  # For all features together.
MIN_STATISTIC = 0.1  # A smaller difference is negligible. It is that of a normal shift by 0.25 standard deviations.
MIN_DRIFT_ROWS = 3  # With fewer, no Kolmogorov-Smirnov statistic is significant.
_MIN_EXPECTED_COUNT = 5  # Levels that are expected less often in either sample are pooled.
_RANGE_MARGIN = 2  # How far a median may lie outside the training range, as a multiple of that range.
# The tests use a random sample of the rows. At these sizes, its error is far below `MIN_STATISTIC`.
_MAX_SAMPLE_VALUES = 2**21
_SAMPLE_ROW_LIMITS = (1000, 10_000)


class FeatureDrift(NamedTuple):
    """The result of one feature's test. The field names are the keys of ``drift`` in ``summary.json``."""

    feature: str
    statistic: float
    p_value: float
    test: str
    training: str  # A description of the feature's values, as is the next.
    new: str


class DriftDetector:
    """Collects a bounded random sample of new rows, batch by batch, and compares it with the training rows.

    Parameters
    ----------
    schema : Schema
    training : ndarray of shape (n_training_rows, n_columns)
    training_blocks : ndarray of shape (n_training_rows,) or None
        Each training row's 0-based group or time interval. None means that the rows are independent.
    """

    def __init__(self, schema: Schema, training: np.ndarray, training_blocks: np.ndarray | None) -> None:
        self._schema = schema
        self._training = training
        self._training_blocks = training_blocks
        self._max_rows = int(np.clip(_MAX_SAMPLE_VALUES // training.shape[1], *_SAMPLE_ROW_LIMITS))
        self._row_count = 0
        self._sample = training[:0]
        self._sample_groups = np.empty(0, np.uint64)
        self._sample_keys = np.empty(0)  # Random numbers. The sample consists of the rows with the smallest.
        self._has_groups = False

    def add_rows(self, values: np.ndarray, groups: np.ndarray | None = None) -> None:
        """Add a batch of new rows. ``groups`` has a hash of each row's group, if that is known."""
        rows = np.flatnonzero(~find_empty_rows(self._schema, values))
        keys = np.append(self._sample_keys, np.random.default_rng(self._row_count).random(len(rows)))
        self._row_count += len(rows)
        self._has_groups = groups is not None
        is_sampled = keys <= np.sort(keys)[: self._max_rows].max(initial=0)
        is_retained, is_added = np.split(is_sampled, [len(self._sample_keys)])
        self._sample_keys = keys[is_sampled]
        self._sample = np.vstack([self._sample[is_retained], values[rows[is_added]]])
        if groups is not None:
            self._sample_groups = np.append(self._sample_groups[is_retained], groups[rows[is_added]])

    def find_drift(self) -> list[FeatureDrift]:
        """Return the features that differ significantly by `MIN_STATISTIC` or are out of range, the largest first."""
        if self._row_count < MIN_DRIFT_ROWS:
            return []
        rows = np.random.default_rng(0).permutation(len(self._training))[: self._max_rows]
        training = self._training[rows]
        blocks = np.arange(len(rows)) if self._training_blocks is None else self._training_blocks[rows]
        blocks = np.unique(blocks, return_inverse=True)[1]
        block_sizes = np.array([_compute_block_size(blocks), self._estimate_new_block_size()])
        min_design_effects = np.array([1, _compute_repetition_factor(training, self._sample)])
        results = []
        for index, column in _list_tested_features(self._schema):
            samples = training[:, index].astype(float), self._sample[:, index].astype(float)
            correlation = _compute_intraclass_correlation(samples[0], blocks)
            design_effects = np.maximum(1 + (block_sizes - 1) * correlation, min_design_effects)
            sizes = np.array([len(training), len(self._sample)]) / design_effects
            compare = _compare_levels if get_column_type(column).is_nominal else _compare_numbers
            results.append(compare(column, *samples, sizes))
        p_values = adjust_p_values(np.array([result.p_value for result in results]))
        drift = []
        for result, p_value, (index, column) in zip(
            results, p_values, _list_tested_features(self._schema), strict=True
        ):
            adjusted = result._replace(p_value=float(p_value))
            if p_value < SIGNIFICANCE_LEVEL and result.statistic >= MIN_STATISTIC:
                drift.append(adjusted)
            elif not column.levels and _is_out_of_range(training[:, index], self._sample[:, index]):
                drift.append(adjusted._replace(test="range"))
        return sorted(drift, key=lambda result: -result.statistic)

    def _estimate_new_block_size(self) -> float:
        """Return the block size in the sample. If the groups are unknown, assume blocks like those of training."""
        if self._has_groups:
            return _compute_block_size(self._sample_groups)
        if self._training_blocks is None:
            return 1
        block_size = min(_compute_block_size(self._training_blocks), self._row_count)
        return 1 + (block_size - 1) * len(self._sample) / self._row_count


def build_drift_notices(drift: list[FeatureDrift], source: str, options: ReadOptions) -> list[Notice]:
    """Return a warning that names the features in ``drift``, unless ``allow_unfamiliar`` lists them all."""
    drift = [result for result in drift if not is_allowed_unfamiliar(options, result.feature)]
    features = [(result.feature, result.new, result.training) for result in drift]
    return [Notice("drift", source=source, features=features)] if drift else []


def hash_groups(parser: ColumnParser, name: str | None) -> np.ndarray | None:
    """Return a uint64 hash of each row's label in the column ``name``, or None if the table has no such column."""
    if name is None or parser.table.find_index(name) is None:
        return None
    labels = parser.get_raw_labels(name)
    hashes = pd.util.hash_array(np.array(["", *labels.levels], object))[labels.codes + 1]
    return np.where(labels.codes < 0, parser.table.line_numbers.astype(np.uint64), hashes)


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each row of a matrix, which does not depend on its dtype."""
    hashes = np.zeros(len(values), np.uint64)
    for column in values.T:
        bits = np.where(np.isnan(column), np.inf, column.astype(float) + 0.0).view(np.uint64)
        hashes = pd.util.hash_array(hashes * np.uint64(3) + bits)
    return hashes


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Return the p-values after Holm's step-down correction, which controls the family-wise error rate."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def _list_tested_features(schema: Schema) -> Iterator[tuple[int, Column]]:
    """Yield each column's first index in the matrix. Dates and trends advance by design, and text has no order."""
    names = set(schema.trend_features)
    for index, column in enumerate(schema.source_columns):
        if column.name not in names and column.type_name not in ("date", "text"):
            names.add(column.name)
            yield index, column


def _compute_block_size(blocks: np.ndarray) -> float:
    """Return the size of a row's block, averaged over the rows."""
    counts = np.unique(blocks, return_counts=True)[1]
    return float((counts**2).sum() / len(blocks))


def _compute_repetition_factor(training: np.ndarray, new: np.ndarray) -> float:
    """Return how many times as often each new row is repeated as the duplicates among the training rows predict."""
    duplicate_probability = (_compute_block_size(hash_rows(training)) - 1) / max(len(training) - 1, 1)
    return _compute_block_size(hash_rows(new)) / (1 + (len(new) - 1) * duplicate_probability)


def _compute_intraclass_correlation(values: np.ndarray, blocks: np.ndarray) -> float:
    """Return the fraction of the ranks' variance that lies between blocks, or 1 if that cannot be estimated."""
    block_sizes = np.bincount(blocks)
    if len(block_sizes) == len(values):
        return 1
    ranks = pd.Series(values).rank(na_option="bottom").to_numpy()
    residuals = ranks - (np.bincount(blocks, ranks) / block_sizes)[blocks]
    within_variance = (residuals**2).sum() / (len(values) - len(block_sizes))
    return max(float(1 - within_variance / ranks.var(ddof=1)), 0) if ranks.var() else 1


def _is_out_of_range(training: np.ndarray, new: np.ndarray) -> bool:
    """Return whether most new values are more than `_RANGE_MARGIN` training ranges outside that range."""
    low, high = float(np.fmin.reduce(training)), float(np.fmax.reduce(training))
    margin = _RANGE_MARGIN * (high - low)
    return bool(margin > 0 and ((new < low - margin) | (new > high + margin)).mean() > 0.5)


def _compare_numbers(column: Column, training: np.ndarray, new: np.ndarray, sizes: np.ndarray) -> FeatureDrift:
    """Apply the Kolmogorov-Smirnov test, given the two effective sample ``sizes``."""
    training, new = np.sort(training), np.sort(new)
    pooled = np.append(training, new)
    training_cdf, new_cdf = (np.searchsorted(values, pooled, "right") / len(values) for values in (training, new))
    statistic = float(np.abs(training_cdf - new_cdf).max())
    # The first term of Kolmogorov's series, which bounds its sum from above.
    p_value = 2 * np.exp(-2 * statistic**2 * sizes.prod() / sizes.sum())
    descriptions = (_describe_numbers(column, values) for values in (training, new))
    return FeatureDrift(column.name, statistic, p_value, "Kolmogorov-Smirnov", *descriptions)


def _describe_numbers(column: Column, sorted_values: np.ndarray) -> str:
    """Return the median, the quartiles and the fraction of missing values."""
    present = sorted_values[~np.isnan(sorted_values)]
    parts = []
    if len(present):
        quartiles = present[len(present) * np.arange(1, 4) // 4]
        low, median, high = (
            column.levels[int(value)] if column.levels else get_column_type(column).format(value) for value in quartiles
        )
        parts.append(f"median {median}, quartiles {low} to {high}")
    if len(present) < len(sorted_values):
        parts.append(f"{format_percent(1 - len(present) / len(sorted_values))} missing")
    return ", ".join(parts)


def _compare_levels(column: Column, training: np.ndarray, new: np.ndarray, sizes: np.ndarray) -> FeatureDrift:
    """Apply the G-test, given the two effective sample ``sizes``. The level that changed most is described."""
    labels = ["unknown levels", "missing", *map(repr, column.levels)]  # Codes start at -1.
    fractions = np.array(
        [np.bincount(codes.astype(int) + 1, minlength=len(labels)) / len(codes) for codes in (training, new)]
    )
    index = int(np.abs(fractions[0] - fractions[1]).argmax())
    descriptions = [f"{format_percent(fraction)} {labels[index]}" for fraction in fractions[:, index]]

    is_rare = sizes @ fractions / sizes.sum() * sizes.min() < _MIN_EXPECTED_COUNT
    is_rare[(sizes @ fractions).argmax()] = False
    fractions = np.column_stack([fractions[:, ~is_rare], fractions[:, is_rare].sum(axis=1)])
    fractions = fractions[:, fractions.any(axis=0)]
    statistic = float(np.abs(fractions[0] - fractions[1]).sum() / 2)
    ratios = np.where(fractions > 0, fractions / (sizes @ fractions / sizes.sum()), 1)
    deviance = max(2 * (sizes @ (fractions * np.log(ratios))).sum(), 0)
    p_value = chdtrc(max(fractions.shape[1] - 1, 1), deviance)
    return FeatureDrift(column.name, statistic, p_value, "G-test", *descriptions)
