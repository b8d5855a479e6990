"""The order statistic, its corrections, and the conversion between probability scales."""

import numpy as np
import pytest
from scipy.special import ndtr

from knnpipe.model_selection.probability_scale import ProbabilityTable, convert_scale
from knnpipe.model_selection.threshold_tuning import (
    FoldProbabilities,
    PooledProbabilities,
    TunedThreshold,
    choose_max_miss_rate,
)


def pool_probabilities(positives, negatives):
    probabilities = np.r_[positives, negatives].astype(np.float32)
    target = np.repeat([1, 0], [len(positives), len(negatives)])
    table = ProbabilityTable.from_rows(probabilities, np.zeros_like(target), target)
    fold = FoldProbabilities(table, table, probabilities[target == 1], np.arange(len(positives)))
    return PooledProbabilities.from_folds("knn", [fold], positive=1)


@pytest.mark.parametrize(("n_positives", "n_misses"), [(5, 0), (18, 0), (19, 1), (28, 1), (29, 2), (99, 9)])
def test_one_candidate_gets_conformal_rank(n_positives, n_misses):
    pooled = pool_probabilities(np.linspace(0.1, 0.9, n_positives), [0.05])
    assert choose_max_miss_rate([pooled], np.arange(n_positives), 0.9) == n_misses / n_positives


def test_group_of_copies_counts_as_one_row():
    pooled = pool_probabilities(np.linspace(0.1, 0.9, 40).repeat(5), [0.05])
    threshold = pooled.limit_miss_rate(choose_max_miss_rate([pooled], np.arange(40).repeat(5), 0.9)).value
    assert np.count_nonzero(np.linspace(0.1, 0.9, 40) < threshold) == 3  # The fourth lowest misses 4 / 41.


def test_selected_candidate_meets_sensitivity_on_average():
    rng = np.random.default_rng(0)
    sensitivities = []
    for _ in range(100):
        # Positive rows have uniform probabilities, so a threshold's true sensitivity is 1 − threshold.
        positives = ndtr(0.9 * rng.normal(size=60) + 0.19**0.5 * rng.normal(size=(10, 60)))
        candidates = [pool_probabilities(row, np.linspace(0, 1, 1000)) for row in positives]
        max_miss_rate = choose_max_miss_rate(candidates, np.arange(60), 0.9)
        sensitivities.append(1 - max(pooled.limit_miss_rate(max_miss_rate).value for pooled in candidates))
    assert 0.9 <= np.mean(sensitivities) <= 0.93


def test_threshold_lies_between_vote_steps():
    pooled = pool_probabilities([0.2, 0.4, 0.4, 0.4, 0.8], [0, 0.2, 0.4])
    assert pooled.limit_miss_rate(0.4).value == pytest.approx(0.3)


def test_positive_rows_without_votes_give_deficit():
    assert pool_probabilities([0, 0, 1, 1], [0, 1]).limit_miss_rate(0.25).sensitivity_deficit == pytest.approx(
        0.25, 1e-3
    )


@pytest.mark.parametrize("miss_cost", [0.01, 1, 7, 1000])
def test_threshold_minimizes_cost(miss_cost):
    rng = np.random.default_rng(0)
    positives, negatives = rng.beta(2, 2, 30).round(2), np.append(rng.beta(1, 4, 300).round(2), 0.99)

    def compute_cost(threshold):
        return miss_cost * np.sum(positives < threshold) + np.sum(negatives >= threshold)

    threshold = pool_probabilities(positives, negatives).minimize_cost(miss_cost).value
    assert compute_cost(threshold) == min(map(compute_cost, np.arange(0.005, 1, 0.01)))


def test_convert_scale_keeps_quantile_level():
    source, destination = np.array([0, 0.1, 0.1, 0.1, 0.5, 1]), np.array([0, 0.01, 0.02, 0.03, 0.05, 1])
    assert convert_scale(np.array([0, 0.1, 0.3, 1]), source, destination) == pytest.approx([0, 0.02, 0.04, 1])


@pytest.mark.parametrize(("value", "is_accepted"), [(0.3, True), (0.5, False)])
def test_tie_in_refit_is_decided_by_its_mid_rank(value, is_accepted):
    tuned = TunedThreshold(value, np.linspace(0, 1, 6)[None])
    assert (tuned.convert_to(np.array([0, 0.1, 0.1, 0.1, 0.5, 1])) <= 0.1) == is_accepted
