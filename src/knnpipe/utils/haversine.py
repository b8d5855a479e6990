"""Distances on a spherical Earth. Chord length is monotonic in great-circle distance."""

import numpy as np

from knnpipe.errors import DataError

RADIUS = 6371.0088  # The mean radius, in km.
KM_PER_DEGREE = RADIUS * np.pi / 180


def check_degrees(degrees: np.ndarray, name: str) -> None:
    """Raise `DataError` unless the matrix called ``name`` holds (latitude, longitude) pairs. NaN is accepted."""
    if degrees.shape[1] != 2 or (np.abs(degrees[:, 0]) > 90).any():
        raise DataError(f"For haversine, {name} must have two columns in degrees: latitude (-90 to 90) and longitude.")


def to_unit_vectors(degrees: np.ndarray) -> np.ndarray:
    """Convert (latitude, longitude) pairs of shape (n_rows, 2) to unit vectors of shape (n_rows, 3)."""
    latitude = np.radians(degrees[:, 0].astype(float))
    longitude = np.radians(degrees[:, 1].astype(float) % 360)
    return np.column_stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    )


def great_circle(chords: np.ndarray) -> np.ndarray:
    """Convert chord lengths to great-circle distances, both in km."""
    return 2 * RADIUS * np.arcsin(np.minimum(chords / (2 * RADIUS), 1))
