"""Detection of duplicate rows, so that a search processes each distinct row once."""

from typing import NamedTuple

import numpy as np

from knnpipe.utils.jit import as_readonly, compile_helper, compile_kernel

_SAMPLE_SIZE = 1024
_MIN_SAMPLE_DUPLICATES = 4


class Duplicates(NamedTuple):
    """Groups of equal rows, as linked lists of row indices. Both arrays have shape (n_rows,)."""

    first: np.ndarray  # The index of the first equal row.
    following: np.ndarray  # The index of the next equal row, or -1.

    @property
    def distinct(self) -> np.ndarray:
        """The index of each group's first row."""
        return np.flatnonzero(self.first == np.arange(len(self.first), dtype=np.int32)).astype(np.int32)


def find_duplicates(matrix: np.ndarray) -> Duplicates:
    """Group the equal rows of a matrix of shape (n_rows, n_features). NaN is equal to NaN."""
    n_rows = len(matrix)
    duplicates = Duplicates(np.empty(n_rows, np.int32), np.full(n_rows, -1, np.int32))
    hash_table = np.full(2 ** (2 * n_rows).bit_length(), -1, np.int32)
    _link_duplicates(as_readonly(matrix), hash_table, *duplicates)
    return duplicates


def find_frequent_duplicates(matrix: np.ndarray, factors: np.ndarray | None = None) -> Duplicates | None:
    """Group the equal rows, or return None if a sample shows that duplicates are too rare to slow a search.

    ``factors``, of shape (n_rows,), scales each row before the comparison.
    """

    def scale_rows(rows: np.ndarray | slice) -> np.ndarray:
        return matrix[rows] if factors is None else matrix[rows] * factors[rows, None]

    if len(matrix) < 2:
        return None
    if len(matrix) > 2 * _SAMPLE_SIZE:
        sample = scale_rows(np.random.default_rng(0).choice(len(matrix), _SAMPLE_SIZE, replace=False))
        if (find_duplicates(sample).following >= 0).sum() < _MIN_SAMPLE_DUPLICATES:
            return None
    duplicates = find_duplicates(scale_rows(slice(None)))
    return duplicates if (duplicates.following >= 0).any() else None


@compile_helper
def _to_canonical_bits(value: float) -> np.uint64:
    return np.float64(value + 0.0 if value == value else np.inf).view(np.uint64)  # -0.0 + 0.0 is 0.0.


@compile_kernel
def _link_duplicates(matrix: np.ndarray, hash_table: np.ndarray, first: np.ndarray, following: np.ndarray) -> None:
    """Fill ``first`` and ``following``, using a hash table with linear probing that holds each group's last row."""
    mask = np.uint64(len(hash_table) - 1)
    multiplier = np.uint64(0x9E3779B97F4A7C15)
    shift = np.uint64(32)
    for row in range(len(matrix)):
        row_hash = np.uint64(0)
        for j in range(matrix.shape[1]):
            mixed = _to_canonical_bits(matrix[row, j]) + np.uint64(j) * multiplier
            mixed = (mixed ^ mixed >> shift) * multiplier
            row_hash += (mixed ^ mixed >> shift) * multiplier
        slot = row_hash >> shift & mask
        first[row] = row
        while hash_table[slot] >= 0:
            other = hash_table[slot]
            differences = 0
            for j in range(matrix.shape[1]):
                differences += _to_canonical_bits(matrix[row, j]) != _to_canonical_bits(matrix[other, j])
            if not differences:
                first[row] = first[other]
                following[other] = row
                break
            slot = slot + np.uint64(1) & mask
        hash_table[slot] = row
