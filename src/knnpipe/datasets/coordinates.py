"""Detection of a latitude and a longitude among the features, and their partition into spatial blocks."""

import re
from dataclasses import replace

import numpy as np

from knnpipe.config.data import DataConfig, parse_kilometers
from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.dataset import Dataset
from knnpipe.datasets.parser import ColumnParser
from knnpipe.errors import SettingsError
from knnpipe.notices import Notice
from knnpipe.utils.haversine import KM_PER_DEGREE, to_unit_vectors

SPATIAL_GROUPS = "places"  # The name of the spatial regions among the candidate groups, as results show it.
# Darwin Core's `decimalLatitude` identifies sites in split inference, but is paired only by the `coordinates` setting.
LATITUDE_NAME = re.compile(r"(?i)(?P<prefix>(.*[\W_])?(decimal)?)lat(itude)?(?P<suffix>[\W_].*)?")
_LONGITUDE_NAME = re.compile(r"(?i)(?P<prefix>(.*[\W_])?)(lon|lng|long|longitude)(?P<suffix>[\W_].*)?")
_MAX_DEGREES = {"latitude": 90, "longitude": 360}
_N_BISECTIONS = 3  # This gives 8 regions.
_MIN_LOCATIONS = 32


def find_coordinates(parser: ColumnParser, features: list[InferredColumn], config: DataConfig) -> tuple[str, ...]:
    """Return the names of the latitude and the longitude, or () if there are none.

    Unless they are configured, they are the first pair of numeric features with matching names and valid ranges.
    """
    numeric = {column.name: values for column, values, *_ in features if column and column.type_name == "numeric"}
    if config.coordinates is None and not config.is_forecast:
        latitudes = _index_by_affixes(numeric, LATITUDE_NAME, _MAX_DEGREES["latitude"])
        longitudes = _index_by_affixes(numeric, _LONGITUDE_NAME, _MAX_DEGREES["longitude"])
        return next(((name, longitudes[affixes]) for affixes, name in latitudes.items() if affixes in longitudes), ())
    names = tuple(parser.table.resolve_name(name, "coordinates") for name in config.coordinates or ())
    if names and (config.is_forecast or len(set(names) & numeric.keys()) != 2):
        raise SettingsError(f"coordinates={list(names)} must name two numeric features, and cannot be used with lags.")
    check_coordinates(parser, names)
    return names


def _index_by_affixes(
    columns: dict[str, np.ndarray], pattern: re.Pattern[str], max_degrees: float
) -> dict[tuple[str, ...], str]:
    """Key the matching columns by the rest of their names, so that pickup_lat pairs with pickup_lon."""
    return {
        match.group("prefix", "suffix"): name
        for name, values in columns.items()
        if (match := pattern.fullmatch(name.lower())) and not (np.abs(values) > max_degrees).any()
    }


def check_coordinates(parser: ColumnParser, names: tuple[str, ...]) -> None:
    """Raise an error if the latitude or the longitude in `names`, which may be empty, is out of range."""
    for name, (axis, max_degrees) in zip(names, _MAX_DEGREES.items(), strict=False):
        problem = f"is not a {axis} in degrees, within ±{max_degrees}. Are the two coordinates swapped?"
        parser.reject_values(name, np.abs(parser.parse_numbers(name).values) > max_degrees, problem)


def mask_zero_coordinates(
    features: list[InferredColumn], names: tuple[str, ...], notices: list[Notice]
) -> list[InferredColumn]:
    """Return the features with (0, 0), the result of failed geocoding, as missing if it is far from other values."""
    pair = {index: feature for index, feature in enumerate(features) if feature.column and feature.column.name in names}
    is_origin = np.all([feature.values == 0 for feature in pair.values()], axis=0)
    features = list(features)
    for index, (column, values, *_) in pair.items():
        others = values[~is_origin & ~np.isnan(values)]
        if column and is_origin.any() and len(others) and np.abs(others).min() > np.ptp(others) / 2:
            column = replace(column, missing_codes=(*column.missing_codes, 0.0))
            features[index] = InferredColumn(column, np.where(is_origin, np.nan, values))
            notices.append(Notice("zero_coordinate", column=column.name))
    return features


def apply_spatial_blocks(dataset: Dataset, block_size: str | None) -> Dataset:
    """Return the dataset grouped by square blocks of `block_size`, such as "10 km".

    Without `block_size`, a dataset that is split at random gets spatial regions as candidate groups, for a second
    score on unseen regions.
    """
    schema, dependence = dataset.schema, dataset.dependence
    if not schema.coordinates:
        if block_size:
            raise SettingsError("spatial_blocks needs a latitude and a longitude. Name them in coordinates.")
        return dataset
    degrees = dataset.values[:, [schema.feature_names.index(name) for name in schema.coordinates]]
    if block_size:
        squares = assign_spatial_blocks(degrees, parse_kilometers(block_size))
        blocks = np.unique(squares, axis=0, return_inverse=True)[1].ravel()
        return replace(dataset, groups=blocks, dependence=replace(dependence, group_type="blocks"))
    is_random_split = dataset.predefined.partitions is None and not dependence.group_column
    if not is_random_split or (regions := _assign_regions(degrees)) is None:
        return dataset
    alternative_groupings = dependence.alternative_groupings | {SPATIAL_GROUPS: regions}
    return replace(dataset, dependence=replace(dependence, alternative_groupings=alternative_groupings))


def _assign_regions(degrees: np.ndarray) -> np.ndarray | None:
    """Return each row's region, from recursive median splits along the first principal axis, or None for few sites."""
    points = np.nan_to_num(to_unit_vectors(degrees))
    if len(np.unique(points[:: len(points) // 5000 + 1], axis=0)) < _MIN_LOCATIONS:
        return None
    regions = np.zeros(len(points), np.int64)
    for _ in range(_N_BISECTIONS):
        regions *= 2
        for region in np.unique(regions):
            rows = np.flatnonzero(regions == region)
            centered = points[rows] - points[rows].mean(axis=0)
            projection = (centered * np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]).sum(axis=1)
            regions[rows] += projection > np.median(projection)
    return np.unique(regions, return_inverse=True)[1]


def assign_spatial_blocks(degrees: np.ndarray, side_km: float) -> np.ndarray:
    """Return each row's latitude band and its square in that band, shape (n_rows, 2). A missing index is -1."""
    side_degrees = side_km / KM_PER_DEGREE
    bands = np.floor(degrees[:, 0] / side_degrees)
    n_blocks_in_band = np.maximum(np.round(360 / side_degrees * np.cos(np.radians((bands + 0.5) * side_degrees))), 1)
    blocks = np.column_stack([bands, np.floor(degrees[:, 1] % 360 / 360 * n_blocks_in_band)])
    return np.nan_to_num(blocks, nan=-1)
