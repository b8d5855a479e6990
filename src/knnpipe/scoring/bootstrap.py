"""The block bootstrap. A *block* is a set of rows that is resampled as a unit: a group, a time interval or one row."""

import numpy as np

from knnpipe.models.prediction import Prediction
from knnpipe.scoring.scores import ScoringContext
from knnpipe.scoring.statistics import BootstrapWeights
from knnpipe.utils.groups import assign_group_folds
from knnpipe.utils.moments import compute_std

_MAX_BLOCKS = 600  # Limits the size of the weight matrix.
_N_STANDARD_ERROR_REPLICATES = 200


def draw_bootstrap(blocks: np.ndarray, n_replicates: int, rng: np.random.Generator) -> BootstrapWeights:
    """Sample blocks with replacement. ``blocks`` has the block index of each row.

    Above `_MAX_BLOCKS`, blocks are first merged at random, which preserves the variance.
    """
    n_blocks = int(blocks.max()) + 1
    if n_blocks > _MAX_BLOCKS:
        blocks, n_blocks = assign_group_folds(blocks, _MAX_BLOCKS, rng), _MAX_BLOCKS
    sampled = rng.integers(n_blocks, size=(n_blocks, n_replicates))
    flat_indices = sampled * n_replicates + np.arange(n_replicates)
    counts = np.bincount(flat_indices.ravel(), minlength=flat_indices.size).reshape(n_blocks, n_replicates)
    return BootstrapWeights(blocks.astype(np.int32), counts.astype(float))


def compute_standard_error(
    scoring: ScoringContext, score: str, target: np.ndarray, prediction: Prediction, blocks: np.ndarray
) -> float:
    """Return the bootstrap standard error of ``score``. ``target`` and ``blocks`` have shape (n_rows,)."""
    bootstrap = draw_bootstrap(blocks, _N_STANDARD_ERROR_REPLICATES, np.random.default_rng(0))
    replicates = scoring.compute_scores(target, prediction, [score], bootstrap)[0, 0]
    replicates = replicates[~np.isnan(replicates)]
    return float(compute_std(replicates, ddof=1)) if len(replicates) > 1 else np.nan
