"""Numeric features that are derived from coordinates, spectra, high-cardinality strings and missing values."""

from typing import ClassVar, Protocol, Self

import numpy as np

from knnpipe.errors import SettingsError
from knnpipe.preprocessing.scalings import ColumnStatistics, Scaling
from knnpipe.preprocessing.spectra import RowStandardizer
from knnpipe.preprocessing.target_encoding import TargetEncoder
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.haversine import KM_PER_DEGREE, check_degrees, to_unit_vectors

_MIN_INDICATOR_COUNT = 5  # Required both of the missing and of the observed values.
_MAX_ASSOCIATION_ROWS = 20_000
_CHI_SQUARED_MARGIN = 11  # With one degree of freedom, P(χ² > 1 + 11) is about 1 / 2,000.


class FeatureExtractor(Protocol):
    """A transformer of a set of unencoded columns. ``values`` has only those columns."""

    replaces_columns: ClassVar[bool]  # Whether the encoder drops the input columns.

    @staticmethod
    def find_columns(training: TrainingSet, scaling: Scaling) -> np.ndarray:
        """Return the indices of the input columns, which are empty if the extractor does not apply."""

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        """Return the input column to which each output feature is attributed."""

    def fit(self, columns: np.ndarray, training: TrainingSet) -> Self: ...

    def transform(self, values: np.ndarray) -> np.ndarray: ...


class CoordinateProjector:
    """Convert latitude and longitude to Cartesian offsets from the training centroid: north, east and up, in degrees.

    Euclidean distances between outputs are chord lengths, so they do not depend on the longitude convention.
    """

    replaces_columns: ClassVar[bool] = True
    basis_: np.ndarray  # (3, 3): the unit vectors north, east and up, as rows.

    @staticmethod
    def find_columns(training: TrainingSet, scaling: Scaling) -> np.ndarray:
        return np.array([training.schema.feature_names.index(name) for name in training.schema.coordinates], int)

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        return columns[[0, 1, 1]]

    def fit(self, columns: np.ndarray, training: TrainingSet) -> Self:
        x, y, z = np.nansum(to_unit_vectors(training.values[np.ix_(training.rows, columns)]), axis=0)
        latitude, longitude = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
        north, east, up = [latitude + 90, longitude], [0, longitude + 90], [latitude, longitude]
        self.basis_ = to_unit_vectors(np.array([north, east, up]))
        return self

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return (n_rows, 3) offsets. A row with a missing coordinate is imputed with the centroid."""
        offsets = np.degrees(to_unit_vectors(values) - self.basis_[2])
        return np.nan_to_num((offsets[:, None] * self.basis_).sum(axis=2))


class MissingIndicator:
    """Add a binary feature for each numeric column whose missingness is associated with the target."""

    replaces_columns: ClassVar[bool] = False

    @staticmethod
    def find_columns(training: TrainingSet, scaling: Scaling) -> np.ndarray:
        training = training.sample_rows(_MAX_ASSOCIATION_ROWS)
        candidates = np.flatnonzero(training.may_have_missing[: len(training.schema.feature_names)])
        columns = [j for j in candidates if _is_informative(np.isnan(training.values[training.rows, j]), training)]
        return np.array(columns, int)

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def fit(self, columns: np.ndarray, training: TrainingSet) -> Self:
        return self

    def transform(self, values: np.ndarray) -> np.ndarray:
        return np.isnan(values).astype(float)


def _is_informative(is_missing: np.ndarray, training: TrainingSet) -> bool:
    """Return whether a χ² test rejects the independence of ``is_missing`` and the target."""
    n_rows = len(is_missing)
    if not _MIN_INDICATOR_COUNT <= is_missing.sum() <= n_rows - _MIN_INDICATOR_COUNT or not np.ptp(training.target):
        return False
    if training.n_classes:
        class_counts = np.bincount(training.target)
        missing_rates = np.bincount(training.target, is_missing) / np.maximum(class_counts, 1)
        r2 = class_counts @ (missing_rates - is_missing.mean()) ** 2 / n_rows / is_missing.var()
        degrees_of_freedom = int(np.count_nonzero(class_counts)) - 1
    else:
        r2, degrees_of_freedom = np.corrcoef(is_missing, training.target)[0, 1] ** 2, 1
    return bool(n_rows * r2 > degrees_of_freedom + _CHI_SQUARED_MARGIN * degrees_of_freedom**0.5)


# The keys are stored in model.npz.
EXTRACTORS: dict[str, type[FeatureExtractor]] = {
    "place": CoordinateProjector,
    "snv": RowStandardizer,
    "effects": TargetEncoder,
    "gaps": MissingIndicator,
}


class DerivedFeatures:
    """The scaled output of ``EXTRACTORS[extractor_name]`` on some input columns."""

    extractor_name: str
    columns: np.ndarray
    extractor_: FeatureExtractor
    center_: np.ndarray
    factor_: np.ndarray  # 0 for a constant feature.

    def __init__(self, extractor_name: str, columns: np.ndarray) -> None:
        self.extractor_name = extractor_name
        self.columns = columns

    @property
    def source_indices(self) -> np.ndarray:
        return self.extractor_.get_source_indices(self.columns)

    def fit(self, training: TrainingSet, scaling: Scaling) -> Self:
        self.extractor_ = extractor = EXTRACTORS[self.extractor_name]().fit(self.columns, training)
        if scaling.is_coordinates_only:
            self.center_, self.factor_ = np.zeros(3), np.full(3, KM_PER_DEGREE)
            return self
        features = self._extract_features(training.values, training.rows, is_training=True)
        statistics = ColumnStatistics(
            features.min(axis=0), features.max(axis=0), features.mean(axis=0), features.std(axis=0), lambda: features
        )
        self.center_, scale = scaling.get_center_and_scale(statistics)
        scale = np.where(statistics.is_varying, scale, 0)
        if isinstance(extractor, CoordinateProjector):  # One common scale keeps distances isotropic.
            scale = np.full(3, np.sqrt((scale**2).sum() / 2))
        if scaling.is_gower:  # All the features of a text together have the weight of one.
            n_shared = (
                np.bincount(self.source_indices)[self.source_indices] if isinstance(extractor, TargetEncoder) else 1
            )
            scale = scale * training.schema.n_features * n_shared
        self.factor_ = np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 0)
        return self

    def transform(self, values: np.ndarray, rows: np.ndarray, is_training: bool) -> np.ndarray:
        return (self._extract_features(values, rows, is_training) - self.center_) * self.factor_

    def _extract_features(self, values: np.ndarray, rows: np.ndarray, is_training: bool) -> np.ndarray:
        if is_training and isinstance(self.extractor_, TargetEncoder):
            return self.extractor_.get_training_features(rows)
        return self.extractor_.transform(values[np.ix_(rows, self.columns)])


def fit_derived_features(training: TrainingSet, scaling: Scaling) -> list[DerivedFeatures]:
    """Fit every extractor that applies to the training set."""
    if not scaling.is_coordinates_only:
        return [
            DerivedFeatures(name, columns).fit(training, scaling)
            for name, extractor_class in EXTRACTORS.items()
            if len(columns := extractor_class.find_columns(training, scaling))
        ]
    schema = training.schema
    # If the only features are two numeric columns, they are the coordinates whatever their names.
    is_numeric_pair = len(schema.feature_names) == 2 and not any(source.levels for source in schema.source_columns)
    if not schema.coordinates and not is_numeric_pair:
        raise SettingsError("metrics=haversine requires a latitude and a longitude column. Name them in coordinates.")
    columns = CoordinateProjector.find_columns(training, scaling) if schema.coordinates else np.arange(2)
    check_degrees(training.values[np.ix_(training.rows, columns)], "the features")
    return [DerivedFeatures("place", columns).fit(training, scaling)]
