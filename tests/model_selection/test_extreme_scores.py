"""Statistics of scores whose squares are outside the range of float64."""

import pytest
from numpy.testing import assert_allclose
from samples import SMALL_GRID, make_table

from knnpipe import tune


def tune_scaled_target(factor, **settings):
    frame = make_table(60)
    return tune(frame.assign(y=frame.y * factor), "y", score="mse", **SMALL_GRID | settings)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("factor", [1e99, 1e-99])
def test_standard_deviation_of_mse_scales_with_target(factor):
    expected, actual = (tune_scaled_target(scale, folds=3).cv_summary.query("score == 'mse'") for scale in (1, factor))
    assert_allclose(actual.sd, expected.sd * factor**2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("factor", [1e99, 1e-99])
def test_one_se_rule_on_one_fold_ignores_target_scale(factor):
    settings = {"validation_size": 0.3, "rule": "one_se", "k_values": [1, 5, 9, 15, 26]}
    expected, actual = (tune_scaled_target(scale, **settings).summary["best_knn"]["k"] for scale in (1, factor))
    assert actual == expected
