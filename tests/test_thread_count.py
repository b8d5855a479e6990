"""The `threads` argument of `tune`."""

from numpy.testing import assert_array_equal
from samples import SMALL_GRID, make_table

from knnpipe import tune


def test_all_threads_give_same_predictions_as_one():
    assert_array_equal(
        *(tune(make_table(), "y", threads, folds=2, **SMALL_GRID).test_predictions for threads in (-1, 1))
    )
