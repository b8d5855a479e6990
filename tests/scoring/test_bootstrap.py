"""Bootstrap standard errors agree with closed-form results."""

import numpy as np
import pytest

from knnpipe.models.prediction import Prediction
from knnpipe.scoring.bootstrap import compute_standard_error, draw_bootstrap
from knnpipe.scoring.scores import ScoringContext


@pytest.mark.parametrize("block_size", [1, 4])
def test_standard_error_counts_blocks_not_rows(block_size):
    errors = np.random.default_rng(0).exponential(size=400)
    target = errors.repeat(block_size)
    prediction = Prediction.from_values(np.zeros(len(target)))
    blocks = np.arange(len(errors)).repeat(block_size)
    standard_error = compute_standard_error(ScoringContext(0, -1, (0.0,)), "mae", target, prediction, blocks)
    assert standard_error == pytest.approx(errors.std() / len(errors) ** 0.5, rel=0.15)


def test_draw_bootstrap_preserves_number_of_blocks():
    bootstrap = draw_bootstrap(np.arange(20) // 2, 5, np.random.default_rng(0))
    assert bootstrap.weights.sum(axis=0).tolist() == [10] * 5
