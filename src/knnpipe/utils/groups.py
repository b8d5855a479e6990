"""Random assignment of whole groups of rows to folds."""

import numpy as np
lazy import pandas as pd


def shuffle_groups(groups: np.ndarray, seed: int | np.random.Generator) -> np.ndarray:
    """Renumber the integer ``groups`` of the rows as 0, 1, ... in a random order."""
    codes, unique_groups = pd.factorize(groups, sort=True)
    return np.random.default_rng(seed).permutation(len(unique_groups))[codes]


def assign_group_folds(groups: np.ndarray, n_folds: int, seed: int | np.random.Generator) -> np.ndarray:
    """Return a random fold index for each row, without stratification. The rows of a group share a fold."""
    return shuffle_groups(groups, seed) % n_folds
