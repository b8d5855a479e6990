"""The first step of every preprocessor: median imputation, scaling and one-hot encoding, fused into one pass."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from knnpipe.datasets.column_types import get_column_type
from knnpipe.preprocessing.derived import DerivedFeatures, fit_derived_features
from knnpipe.preprocessing.scalings import ColumnStatistics, get_scaling
from knnpipe.preprocessing.target_encoding import TargetEncoder
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import FeatureLayout
from knnpipe.utils.jit import as_readonly, compile_helper, compile_kernel
from knnpipe.utils.limits import check_size

_MEDIAN_BATCH_ELEMENTS = 2**22
_N_LEVEL_BUCKETS = 16  # More help some tables, but slow the search and dilute the other features.
_TRUE_LEVELS = {"true", "t", "yes", "y", "1", "present"}
_BOOLEAN_LEVELS = _TRUE_LEVELS | {"false", "f", "no", "n", "0", "absent"}


class NumericScaler(NamedTuple):
    """Computes ``(imputed[columns] - is_relative * imputed[reference_column] - center) * factor`` for each row.

    It is a named tuple so that kernels accept it. ``model.npz`` stores the fields by position.
    """

    columns: np.ndarray
    fill_values: np.ndarray  # The training median of each column of the input, including those not in `columns`.
    is_relative: np.ndarray  # 0.0 or 1.0.
    reference_column: int  # -1 if there is none.
    center: np.ndarray
    factor: np.ndarray

    def as_readonly(self) -> NumericScaler:
        return NumericScaler._make(as_readonly(field) if isinstance(field, np.ndarray) else field for field in self)

    def transform(self, values: np.ndarray, rows: np.ndarray, n_features_out: int) -> np.ndarray:
        """Return the scaled columns of ``values[rows]``, padded with zeros to ``n_features_out`` columns."""
        scaled = np.zeros((len(rows), n_features_out))
        _scale_rows(as_readonly(values), as_readonly(rows, np.int64), self.as_readonly(), scaled)
        return scaled

    def compute_statistics(self, training: TrainingSet) -> ColumnStatistics:
        """Return the statistics of the scaled training rows, without materializing them."""
        values, rows = as_readonly(training.values), as_readonly(training.rows, np.int64)
        n_columns = len(self.columns)
        # Moments are taken about the first row, so that a large offset causes no cancellation.
        origin = self.transform(values, rows[:1], n_columns)[0]
        accumulators = np.array([origin, origin, 0 * origin, 0 * origin])
        _accumulate_statistics(values, rows, self.as_readonly(), origin, np.empty(n_columns), accumulators)
        mean, mean_square = accumulators[2:] / len(rows)
        return ColumnStatistics(
            minimum=accumulators[0],
            maximum=accumulators[1],
            mean=origin + mean,
            std=np.sqrt(np.maximum(mean_square - mean**2, 0)),
            get_matrix=lambda: self.transform(values, rows, n_columns),
        )


class FeatureEncoder:
    """Encode rows of `Dataset.values` as a float matrix, with the columns that `FeatureLayout` describes.

    Features that are constant in the training rows are dropped.

    Parameters
    ----------
    scaling_name : str
        A name that `get_scaling` accepts.
    excluded_columns : sequence of int
        Numeric input columns to drop.
    """

    scaler_: NumericScaler
    categories_: list[tuple[int, np.ndarray]]  # An input column, and the output column of each of its codes, or -1.
    one_hot_value_: float
    source_indices_: np.ndarray  # The input column of each output column.
    derived_features_: list[DerivedFeatures]

    def __init__(self, scaling_name: str, excluded_columns: Sequence[int] = ()) -> None:
        self.scaling_name = scaling_name
        self.excluded_columns = excluded_columns

    @property
    def n_numeric(self) -> int:
        return len(self.scaler_.columns) + sum(len(derived.center_) for derived in self.derived_features_)

    @property
    def n_features_out(self) -> int:
        """The number of output columns. If every feature is constant, the output is one column of zeros."""
        return max(len(self.source_indices_), 1)

    @property
    def is_target_encoded(self) -> bool:
        return any(isinstance(derived.extractor_, TargetEncoder) for derived in self.derived_features_)

    @property
    def layout(self) -> FeatureLayout:
        groups = self.source_indices_.copy()
        derived_columns = np.arange(len(self.scaler_.columns), self.n_numeric)
        groups[derived_columns] = groups.max(initial=0) + 1 + derived_columns
        return FeatureLayout(len(self.scaler_.columns), self.n_numeric, np.unique(groups, return_inverse=True)[1])

    def fit(self, training: TrainingSet) -> Self:
        scaling = get_scaling(self.scaling_name)
        self.derived_features_ = fit_derived_features(training, scaling)
        sources = training.schema.source_columns
        is_used = np.array(
            [not (scaling.is_coordinates_only or get_column_type(source).is_text) for source in sources], bool
        )
        is_nominal = np.array([get_column_type(source).is_nominal for source in sources], bool)
        for derived in self.derived_features_:
            is_used[derived.columns] &= not derived.extractor_.replaces_columns
        is_hashed = is_nominal & ~is_used & scaling.hashes_levels
        is_used &= np.array([not source.is_mostly_distinct for source in sources], bool) | scaling.encodes_levels
        self._fit_scaler(training, np.flatnonzero(is_used & ~is_nominal))

        source_indices = self.scaler_.columns.tolist()
        for derived in self.derived_features_:
            source_indices.extend(derived.source_indices)
        self.categories_ = []
        for column in np.flatnonzero((is_used & is_nominal) | is_hashed).tolist():
            ranks = _rank_levels(training, column, is_hashed[column])
            levels = [level.casefold() for level in training.schema.source_columns[column].levels]
            is_boolean = scaling.omits_false_levels and _BOOLEAN_LEVELS.issuperset(levels)
            if is_boolean:  # The first code is for a missing value, and the last for an unseen level.
                ranks = np.array([-1, *(0 if level in _TRUE_LEVELS else -1 for level in levels), -1])
            if is_boolean or ranks.max() > 0:
                self.categories_.append((column, np.where(ranks >= 0, len(source_indices) + ranks, -1)))
                source_indices += [column] * int(ranks.max() + 1)
        check_size("Once encoded, the data", len(training.rows), len(source_indices))
        self.source_indices_ = np.array(source_indices, np.int64)
        self.one_hot_value_ = 0.5 / training.schema.n_features if scaling.is_gower else 1.0
        return self

    def _fit_scaler(self, training: TrainingSet, columns: np.ndarray) -> None:
        schema, scaling = training.schema, get_scaling(self.scaling_name)
        is_relative = [
            scaling.is_relative
            and get_column_type(source).is_numeric
            and source.name not in schema.non_relative_columns
            for source in schema.source_columns
        ]
        imputer = NumericScaler(
            columns=columns,
            fill_values=_compute_medians(training, columns[training.may_have_missing[columns]]),
            is_relative=np.array(is_relative, float)[columns],
            reference_column=schema.feature_names.index(str(schema.relative_to)) if scaling.is_relative else -1,
            center=np.zeros(len(columns)),
            factor=np.ones(len(columns)),
        )
        statistics = imputer.compute_statistics(training)
        is_included = ~np.isin(columns, self.excluded_columns)
        is_selected = (statistics.is_varying & is_included) | scaling.keeps_all_columns
        center, scale = scaling.get_center_and_scale(statistics)
        if scaling.is_gower:
            scale = scale * schema.n_features
        self.scaler_ = imputer._replace(
            columns=columns[is_selected],
            is_relative=imputer.is_relative[is_selected],
            center=center[is_selected],
            factor=(is_included / np.where(statistics.is_varying, scale, 1))[is_selected],
        )

    def transform(self, values: np.ndarray, rows: np.ndarray, is_training: bool = False) -> np.ndarray:
        """Return ``values[rows]`` encoded as (n_rows, n_features_out). An unseen level is encoded as zeros."""
        encoded = self.scaler_.transform(values, rows, self.n_features_out)
        if self.derived_features_:
            features = np.hstack([derived.transform(values, rows, is_training) for derived in self.derived_features_])
            encoded[:, len(self.scaler_.columns) : self.n_numeric] = features
        for column, output_column_by_code in self.categories_:
            output_columns = output_column_by_code[values[rows, column].astype(int)]
            is_known = output_columns >= 0
            encoded[np.flatnonzero(is_known), output_columns[is_known]] = self.one_hot_value_
        return encoded

    def impute_column(self, values: np.ndarray, rows: np.ndarray, column: int) -> np.ndarray:
        """Return the unscaled ``values[rows, column]``, with missing values replaced by the training median."""
        column_values = values[rows, column].astype(float)
        return np.where(np.isnan(column_values), self.scaler_.fill_values[column], column_values)


def _compute_medians(training: TrainingSet, columns: np.ndarray) -> np.ndarray:
    """Return a value per input column: its median if it is in ``columns`` and has any value, and otherwise 0."""
    medians = np.zeros(training.values.shape[1])
    batch_size = _MEDIAN_BATCH_ELEMENTS // len(training.rows) + 1
    for start in range(0, len(columns), batch_size):
        batch = columns[start : start + batch_size]
        transposed = np.ascontiguousarray(training.values[np.ix_(training.rows, batch)].T)
        for column, values in zip(batch, transposed, strict=True):
            observed = values[~np.isnan(values)] if values.dtype.kind == "f" else values
            if len(observed):
                medians[column] = np.median(observed)
    return medians


def _rank_levels(training: TrainingSet, column: int, is_hashed: bool) -> np.ndarray:
    """Return each code's rank by descending frequency, capped at ``max_levels``, or -1 if no training row has it.

    If ``is_hashed``, the ranks wrap around instead, and a level of one row has none.
    """
    n_codes = len(training.schema.source_columns[column].levels) + 2  # Includes the missing and the unseen code.
    counts = np.bincount(training.values[training.rows, column].astype(int), minlength=n_codes)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    if is_hashed:
        return np.where(counts > 1, ranks % _N_LEVEL_BUCKETS, -1)
    return np.where(counts > 0, np.minimum(ranks, training.schema.max_levels), -1)


@compile_helper
def _scale_row(row: np.ndarray, scaler: NumericScaler, out: np.ndarray) -> None:
    """Impute and scale one row. ``x == x`` is false only for NaN."""
    columns, fill_values = scaler.columns, scaler.fill_values
    reference = 0.0
    if scaler.reference_column >= 0:
        reference = np.float64(row[scaler.reference_column])
        reference = reference if reference == reference else fill_values[scaler.reference_column]
    if len(columns) == len(row):  # Without the indirect indexing, this loop is vectorized.
        for j in range(len(columns)):
            out[j] = row[j] if row[j] == row[j] else fill_values[j]
    else:
        for j in range(len(columns)):
            value = np.float64(row[np.uint64(columns[j])])
            out[j] = value if value == value else fill_values[np.uint64(columns[j])]
    for j in range(len(columns)):
        out[j] = (out[j] - reference * scaler.is_relative[j] - scaler.center[j]) * scaler.factor[j]


@compile_kernel
def _scale_rows(values: np.ndarray, rows: np.ndarray, scaler: NumericScaler, out: np.ndarray) -> None:
    for i, row in enumerate(rows):
        _scale_row(values[row], scaler, out[i])


@compile_kernel
def _accumulate_statistics(
    values: np.ndarray, rows: np.ndarray, scaler: NumericScaler, origin: np.ndarray, buffer: np.ndarray, out: np.ndarray
) -> None:
    """Update the rows of ``out``: each column's minimum, maximum, and sum and sum of squares about ``origin``."""
    minimum, maximum, total, sum_of_squares = out[0], out[1], out[2], out[3]
    for row in rows:
        _scale_row(values[row], scaler, buffer)
        for j in range(len(buffer)):
            minimum[j] = buffer[j] if buffer[j] < minimum[j] else minimum[j]
            maximum[j] = buffer[j] if buffer[j] > maximum[j] else maximum[j]
        for j in range(len(buffer)):
            total[j] += buffer[j] - origin[j]
            sum_of_squares[j] += (buffer[j] - origin[j]) ** 2
