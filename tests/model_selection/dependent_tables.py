"""Tables with and without dependence between their rows."""

import numpy as np
import pandas as pd


def make_visits(group_column, seed=0):
    """Return 8 nearly identical rows for each of 60 patients, whose class is random."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(60), 8)
    frame = pd.DataFrame(rng.normal(size=(60, 5))[patient] + 0.01 * rng.normal(size=(480, 5))).add_prefix("x")
    return frame.assign(**{group_column: patient}, y=rng.choice(["a", "b"], 60)[patient]).sample(frac=1, random_state=0)


def make_random_walks(seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(480, 4)).cumsum(axis=0), columns=list("abcy"))


def make_panel(series_count=10, length=100):
    """Return independent random walks in long format, with the series' index in `shop`."""
    walks = np.random.default_rng(0).normal(size=(series_count, length)).cumsum(axis=1)
    shop, step = np.divmod(np.arange(walks.size), length)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(step, "D")
    return pd.DataFrame({"date": dates, "shop": shop, "y": walks.ravel() + 30 * (shop * 7 % series_count)})


def make_independent_rows(n_rows=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=list("abcd"))
    return frame.assign(y=3 * frame.a + 0.2 * rng.normal(size=n_rows))


def make_varieties(labels):
    """Return a dose-response table with a large effect for each of the 12 ``labels``."""
    frame = pd.DataFrame({"variety": np.repeat(labels, 20), "dose": np.tile(np.arange(20), 12)})
    effects = np.repeat([0, 7, 2, 9, 1, 6, 3, 10, 0, 8, 4, 11], 20)
    return frame.assign(y=effects + frame.dose / 10 + np.random.default_rng(0).normal(size=240) / 3)
