"""Confidence intervals agree with closed-form results and NumPy references."""

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from knnpipe.models.prediction import Prediction
from knnpipe.scoring.bounds import compute_mover_bounds, compute_wilson_bounds
from knnpipe.scoring.intervals import BlockBootstrap, ValidationResiduals, compute_score_intervals
from knnpipe.scoring.scores import ScoringContext
from knnpipe.scoring.user_score import UserScore

BINARY = ScoringContext(2, 1, (0.0,))
REGRESSION = ScoringContext(0, -1, (0.0,))
ROWS = np.arange(60, dtype=np.int32)


def make_prediction(target, error_count=0, n_classes=2):
    """Return a prediction that misclassifies the first ``error_count`` rows."""
    labels = np.where(np.arange(len(target)) < error_count, (target + 1) % n_classes, target)
    return Prediction.from_probabilities(np.eye(n_classes)[labels], np.ones((1, n_classes)))


def compute_intervals(scoring, target, prediction, blocks=None):
    blocks = np.arange(len(target)) if blocks is None else blocks
    return dict(zip(scoring.names, compute_score_intervals(scoring, target, prediction, blocks).T, strict=True))


@pytest.mark.parametrize("error_count", [0, 3, 12, 60])
def test_error_interval_matches_wilson(error_count):
    interval = compute_intervals(BINARY, ROWS % 2, make_prediction(ROWS % 2, error_count))["error"]
    expected = error_count / 60, *binomtest(error_count, 60).proportion_ci(method="wilson")
    assert interval == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("error_count", [0, 12])
def test_repeating_rows_within_blocks_changes_no_interval(error_count):
    target = ROWS % 2
    expected = compute_score_intervals(BINARY, target, make_prediction(target, error_count), ROWS)
    repeated = target.repeat(5)
    intervals = compute_score_intervals(BINARY, repeated, make_prediction(repeated, 5 * error_count), ROWS.repeat(5))
    np.testing.assert_allclose(intervals, expected, atol=1e-9)


@pytest.mark.parametrize(
    "scoring",
    [
        BINARY._replace(miss_cost=5),
        ScoringContext(3, -1, (0.0,)),
        BINARY._replace(user_score=UserScore("sklearn.metrics:accuracy_score", True, ("a", "b"))),
    ],
)
def test_perfect_classifier_has_intervals_of_positive_width(scoring):
    target = ROWS % scoring.n_classes
    _, low, high = compute_score_intervals(scoring, target, make_prediction(target, 0, scoring.n_classes), ROWS)
    assert (high - low > 0.02).all()


def test_balanced_accuracy_interval_reflects_small_class_without_errors():
    target = (np.arange(400) >= 397).astype(np.int32)
    intervals = compute_intervals(BINARY, target, make_prediction(target, 20))
    sensitivity_low = binomtest(3, 3).proportion_ci(method="wilson").low
    assert intervals["sensitivity"][1] == pytest.approx(sensitivity_low, abs=0.01)
    assert intervals["balanced_accuracy"][1] == pytest.approx((sensitivity_low + 377 / 397) / 2, abs=0.01)


def test_score_of_absent_class_has_no_interval():
    target = np.zeros(60, np.int32)
    intervals = compute_intervals(BINARY, target, make_prediction(target, 3))
    assert np.isnan([intervals["sensitivity"], intervals["roc_auc"]]).all()
    assert np.isfinite(intervals["specificity"]).all()


def test_interval_requires_five_blocks():
    assert np.isnan(compute_score_intervals(BINARY, ROWS % 2, make_prediction(ROWS % 2, 3), ROWS % 4)[1:]).all()


def test_mover_bounds_match_newcombe_example():
    first, second = (
        np.array([count / total, *compute_wilson_bounds(count / total, total, 1.96)])
        for count, total in [(56, 70), (48, 80)]
    )
    assert compute_mover_bounds(first, second, 0) == pytest.approx([0.0524, 0.3339], abs=1e-4)


@pytest.mark.parametrize(("other_error_count", "is_significant"), [(10, False), (11, False), (25, True)])
def test_difference_interval_excludes_zero_only_for_large_difference(other_error_count, is_significant):
    bootstrap = BlockBootstrap(BINARY, ROWS % 2, ROWS, seed=0)
    first, second = (
        bootstrap.resample_scores(make_prediction(ROWS % 2, count))["error"] for count in (10, other_error_count)
    )
    difference, _, upper = first.compute_difference(second)
    assert difference == pytest.approx((10 - other_error_count) / 60)
    assert (upper < 0) == is_significant


def test_regression_difference_is_close_to_paired_t_interval():
    errors = np.random.default_rng(0).uniform(size=(2, 12))
    bootstrap = BlockBootstrap(REGRESSION, np.zeros(12), np.arange(12), seed=0)
    first, second = (bootstrap.resample_scores(Prediction.from_values(values))["mae"] for values in errors)
    expected = list(ttest_1samp(errors[0] - errors[1], 0).confidence_interval())
    assert first.compute_difference(second)[1:] == pytest.approx(expected, abs=0.1 * np.ptp(expected))


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_regression_interval_scales_with_target(scale):
    target = np.random.default_rng(0).normal(size=60)
    prediction = Prediction.from_values(np.zeros(60))
    expected = scale * compute_intervals(REGRESSION, target, prediction)["rmse"]
    np.testing.assert_allclose(compute_intervals(REGRESSION, scale * target, prediction)["rmse"], expected)


@pytest.mark.parametrize("error_count", [0, 1, 2])
def test_regression_interval_is_bounded_when_most_errors_are_equal(error_count):
    target = np.where(error_count > ROWS, 3.0, 0.1)
    estimate, low, high = compute_intervals(REGRESSION, target, Prediction.from_values(np.zeros(60)))["mae"]
    assert 0 <= low <= estimate <= high <= target.max() + 1e-9
    assert (high > 1.2 * estimate) == (error_count > 0)


def test_nested_interval_is_wider():
    target = np.random.default_rng(0).normal(size=60)
    plain, nested = (
        BlockBootstrap(REGRESSION, target, ROWS, 0, is_nested).resample_scores(Prediction.from_values(0 * target))
        for is_nested in (False, True)
    )
    assert np.ptp(nested["mae"].interval) == pytest.approx(1.5**0.5 * np.ptp(plain["mae"].interval))


def test_validation_residuals_widen_the_interval_of_a_test_that_lacks_the_tail():
    rng = np.random.default_rng(0)
    target, residuals = rng.normal(size=len(ROWS)), rng.normal(size=400)
    bootstrap = BlockBootstrap(REGRESSION, target, ROWS, 0)

    def compute_interval(residuals):
        validation = ValidationResiduals(residuals, np.arange(400))
        return bootstrap.resample_scores(Prediction.from_values(0 * target), validation)["rmse"].interval

    light, heavy = compute_interval(residuals), compute_interval(np.append(residuals[2:], [20, -20]))
    assert light[0] == heavy[0]
    losses, pooled = target**2, np.append(target, residuals) ** 2
    samples = rng.choice(pooled, (20_000, len(losses)))
    pivots = (samples.mean(axis=1) - pooled.mean()) / samples.std(axis=1)
    expected = (losses.mean() - losses.std() * np.quantile(pivots, [0.975, 0.025])) ** 0.5
    assert light[1:] == pytest.approx(expected, abs=0.1 * np.ptp(expected))
    assert light[2] < 1.3 * light[0] < heavy[2]
