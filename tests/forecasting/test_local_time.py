"""Forecasts of a series whose times have UTC offsets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import SMALL_GRID

from knnpipe import tune


@pytest.mark.parametrize(("start", "end"), [("2024-03-04", "2024-04-02"), ("2024-10-01", "2024-10-29")])
def test_forecast_follows_local_time_across_daylight_saving_change(start, end):
    times = pd.date_range(start, f"{end} 10:00", freq="h", tz="Europe/Berlin")
    noise = np.random.default_rng(0).normal(size=len(times))
    frame = pd.DataFrame({"time": times.astype(str), "load": 20 + 100 * times.hour.isin(range(8, 18)) + noise})
    experiment = tune(frame[:-3], "load", time="time", lags=3, horizon=3, folds=2, **SMALL_GRID | {"models": "knn"})
    assert experiment.summary["test"]["knn"]["rmse"] < 2
    local_times = frame.time[-3:]
    for new_times in (local_times, local_times.str[:-6], pd.to_datetime(local_times, utc=True)):
        forecasts = experiment.model.predict(new_times.to_frame(), "knn")
        assert forecasts.step.tolist() == [1, 2, 3]
        assert_allclose(forecasts.predicted, 120, atol=4)
