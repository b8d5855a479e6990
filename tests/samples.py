"""Synthetic tables and settings shared by tests."""

import numpy as np
import pandas as pd
import yaml
from conftest import ROOT

from knnpipe import tune

BASIC_MODELS = ["knn", "linear", "dummy"]
SMALL_GRID = {"metrics": "l2", "weights": "uniform", "k_values": [1, 5], "models": BASIC_MODELS}
POSITIVE_WORDS = ["lovely", "great", "superb", "tasty"]
NEGATIVE_WORDS = ["awful", "stale", "bitter", "broken"]


def make_table(n_rows=200, n_classes=0, seed=0, signal=1.0, n_features=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) * np.arange(1, n_features + 1) + 1
    y = signal * X[:, 0] + rng.normal(size=n_rows)
    return pd.DataFrame(X).add_prefix("x").assign(y=pd.qcut(y, n_classes, labels=False) if n_classes else y)


def make_airline_series(n_rows=156, seed=0):
    t = np.arange(n_rows)
    noise = 1 + 0.01 * np.random.default_rng(seed).normal(size=n_rows)
    level = (100 + 3 * t) * (1 + 0.2 * np.sin(t * np.pi / 6))
    return pd.DataFrame({"month": pd.date_range("1949-01-31", periods=n_rows, freq="ME"), "y": level * noise})


def make_promotion_series():
    rng = np.random.default_rng(0)
    dates = pd.date_range("2022-01-01", periods=400)
    promo = (rng.random(400) < 0.2).astype(int)
    sales = 20 + 30 * promo + rng.normal(size=400)
    return pd.DataFrame({"date": dates, "promo": promo, "sales": sales}), dates[-1] + pd.to_timedelta([1, 2], "D")


def make_island_table(n_rows=600):
    """Return rows on both sides of the antimeridian."""
    rng = np.random.default_rng(0)
    lat, lon = rng.uniform(-20, -10, n_rows), rng.uniform(175, 185, n_rows)
    rain = np.sin(lat * 1.5) + np.cos(lon * 1.5) + rng.normal(0, 0.05, n_rows)
    return pd.DataFrame({"Lat": lat, "Lon": (lon + 180) % 360 - 180, "rain": rain})


def make_review_table(
    n_rows=400,
    n_words=8,
    separator=" ",
    positive_words=POSITIVE_WORDS,
    negative_words=NEGATIVE_WORDS,
    neutral_words=None,
):
    rng = np.random.default_rng(0)
    neutral_words = neutral_words or [f"word{'abcdefghij'[i % 10]}{'klmnopqrst'[i // 10]}" for i in range(100)]
    liked = rng.random(n_rows) < 0.5
    texts = [
        separator.join(
            [*rng.choice(neutral_words, n_words), rng.choice(positive_words if is_liked else negative_words)]
        )
        for is_liked in liked
    ]
    return pd.DataFrame({"review": texts, "liked": np.where(liked, "yes", "no")})


def tune_example(name):
    settings = yaml.safe_load((ROOT / f"config/examples/{name}.yaml").read_text())
    return tune(ROOT / settings.pop("data"), **settings)
