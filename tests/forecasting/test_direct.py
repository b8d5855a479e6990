"""`DirectForecaster` and `split_by_step`, on a series whose value at time t is 2 ** t."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knnpipe.forecasting.direct import DirectForecaster, split_by_step, wrap_estimator
from knnpipe.models import create_estimator
from knnpipe.models.base import Candidate, Samples
from knnpipe.preprocessing.training_set import TrainingSet

NEAREST_NEIGHBOR = Candidate("knn", "none", "l2", "uniform", k=1)
DOUBLING_SERIES = "t,y\n" + "".join(f"{time},{2**time}\n" for time in range(10))


@pytest.fixture
def dataset(read_dataset):
    return read_dataset(DOUBLING_SERIES, time="t", lags=1, horizon=3)


def fit_forecaster(dataset, rows=None, candidate=NEAREST_NEIGHBOR):
    rows = np.arange(len(dataset.target)) if rows is None else rows
    return wrap_estimator(create_estimator(candidate), dataset).fit(TrainingSet.from_dataset(dataset, rows))


def make_samples(last_values, steps):
    return Samples(np.array(last_values, float)[:, None], np.arange(len(steps)), np.array(steps))


def test_each_sample_is_predicted_by_the_estimator_of_its_step(dataset):
    prediction = fit_forecaster(dataset).predict(make_samples([4, 4, 4, 8], steps=[3, 1, 2, 1]))
    assert_array_equal(prediction.predicted[0], [32, 8, 16, 16])


def test_fit_reads_only_the_training_rows(dataset):
    forecaster = fit_forecaster(dataset, np.flatnonzero(dataset.times <= 5))
    assert_array_equal(forecaster.predict(make_samples([64] * 3, steps=[1, 2, 3])).predicted[0], [32, 32, 32])


def test_fit_leaves_the_wrapped_estimator_unfitted(dataset):
    assert vars(fit_forecaster(dataset).estimator).keys() == vars(create_estimator(NEAREST_NEIGHBOR)).keys()


def test_step_without_training_rows_has_no_estimator(dataset):
    assert list(fit_forecaster(dataset, np.flatnonzero(dataset.times <= 2)).estimators_) == [1, 2]


def test_fit_uses_the_given_preprocessor_of_each_step(dataset):
    training = TrainingSet.from_dataset(dataset, np.arange(len(dataset.target)))
    forecaster = DirectForecaster(create_estimator(NEAREST_NEIGHBOR), horizon=3)
    preprocessors = forecaster.fit_preprocessor(training)
    forecaster.fit(training, preprocessors)
    for step in (1, 2, 3):
        assert forecaster.estimators_[step].preprocessor is preprocessors[step]


@pytest.mark.parametrize(("k", "expected"), [(1, [16, 8]), (2, [12, 6])])
def test_one_search_serves_every_smaller_k(dataset, k, expected):
    forecaster = fit_forecaster(dataset)
    neighbors = forecaster.kneighbors(make_samples([4, 4], steps=[2, 1]), k=3)
    assert_array_equal(forecaster.predict_from_neighbors(neighbors, k).predicted[0], expected)


def test_from_fitted_numbers_the_estimators_from_step_one(dataset):
    forecaster = DirectForecaster.from_fitted(list(fit_forecaster(dataset).estimators_.values()))
    assert forecaster.horizon == 3
    assert_array_equal(forecaster.predict(make_samples([4, 4], steps=[3, 1])).predicted[0], [32, 8])


def test_probabilities_are_in_the_order_of_the_samples(read_dataset):
    content = "t,y\n" + "".join(f"{time},{'abc'[time % 3]}\n" for time in range(12))
    dataset = read_dataset(content, time="t", lags=1, horizon=2)
    samples = make_samples([1, 1, 2], steps=[2, 1, 2])  # The codes 1 and 2 are the classes a and b.
    assert_array_equal(fit_forecaster(dataset).predict_proba(samples), [[0, 0, 1], [0, 1, 0], [1, 0, 0]])


def test_kneighbors_rejects_a_baseline(dataset):
    with pytest.raises(TypeError, match="does not use neighbors"):
        fit_forecaster(dataset, candidate=Candidate("dummy")).kneighbors(make_samples([4], steps=[1]), k=1)


def test_estimator_is_not_wrapped_for_one_step(read_dataset):
    estimator = create_estimator(NEAREST_NEIGHBOR)
    assert wrap_estimator(estimator, read_dataset(DOUBLING_SERIES, time="t", lags=1)) is estimator


def test_split_by_step_ends_training_at_the_first_forecast_origin(dataset):
    times = dataset.times
    pairs = split_by_step(dataset, times, np.flatnonzero(times < 8), np.flatnonzero(times >= 8))
    assert [times[training].max() for training, _ in pairs] == [7, 6, 5]
    assert [dataset.steps[held_out].tolist() for _, held_out in pairs] == [[1, 1], [2, 2], [3, 3]]
