"""Detection of a latitude and a longitude, and of failed geocoding."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from raw_tables import make_csv

LATITUDES, LONGITUDES = np.random.default_rng(0).uniform([51, 4], [52, 5], (200, 2)).round(4).T


@pytest.mark.parametrize(
    ("names", "is_pair"),
    [
        (("Latitude", "Longitude"), True),
        (("pickup_lat", "pickup_lng"), True),
        (("pickup_lat", "dropoff_lon"), False),
        (("flat", "long"), False),
    ],
)
def test_coordinates_are_paired_by_name(read_dataset, names, is_pair):
    content = make_csv(**dict(zip(names, [LATITUDES, LONGITUDES], strict=True)))
    assert read_dataset(content, group="none").schema.coordinates == (names if is_pair else ())


def test_out_of_range_values_are_not_coordinates(read_dataset):
    assert read_dataset(make_csv(lat=LATITUDES + 100, lon=LONGITUDES), group="none").schema.coordinates == ()


def test_isolated_zero_coordinates_are_missing(read_dataset):
    is_unknown = np.arange(200) % 20 == 0

    def make_content(fill):
        return make_csv(lat=np.where(is_unknown, fill, LATITUDES), lon=np.where(is_unknown, fill, LONGITUDES))

    assert_array_equal(read_dataset(make_content(0)).values, read_dataset(make_content(np.nan)).values)
    assert read_dataset(make_content(0), missing=[]).values[0, 1:].tolist() == [0, 0]


def test_zero_coordinates_among_other_locations_are_kept(read_dataset):
    latitudes, longitudes = np.divmod(np.arange(200), 20)
    assert not read_dataset(make_csv(lat=latitudes, lon=longitudes), group="none").has_missing.any()
