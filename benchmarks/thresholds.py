"""Simulate the true sensitivity, specificity and cost of the refitted models, under a tuned threshold.

Each trial tunes on a small table, and measures every saved model on a large population from the same distribution.

    python benchmarks/thresholds.py [N_TRIALS] [FIRST_SEED] [DESIGN ...]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

from knnpipe import tune

POPULATION_CLASS_SIZE = 3000


def make_gaussian(rng, y):
    """The best classifier has a specificity of 0.91 at a sensitivity of 0.9."""
    return pd.DataFrame(rng.normal(size=(len(y), 3)) + 1.5 * y[:, None]).add_prefix("x").assign(y=y)


def make_weak(rng, y):
    """One feature of three has a signal. The best specificity at a sensitivity of 0.9 is 0.59."""
    table = pd.DataFrame(rng.normal(size=(len(y), 3))).add_prefix("x")
    return table.assign(x0=table.x0 + 1.5 * y, y=y)


def make_grouped(rng, y):
    """Five visits of each patient, with one outcome and strongly correlated features."""
    table = make_gaussian(rng, y[::5]).loc[np.arange(len(y)) // 5].reset_index(names="patient")
    table[["x0", "x1", "x2"]] += 0.3 * rng.normal(size=(len(y), 3))
    return table


FAST_MODELS = {"models": "knn,linear", "metrics": "l2"}
# Name -> the generator, the numbers of positive and negative rows, and the settings.
DESIGNS = {
    "rare": (make_gaussian, 40, 1960, {"min_sensitivity": 0.9}),
    "rare_weak": (make_weak, 40, 1960, {"min_sensitivity": 0.9, **FAST_MODELS}),
    "knn_only": (make_weak, 40, 260, {"min_sensitivity": 0.9, "models": "knn"}),
    "common": (make_weak, 400, 600, {"min_sensitivity": 0.9, **FAST_MODELS}),
    "grouped": (make_grouped, 200, 800, {"min_sensitivity": 0.9, "group": "patient", **FAST_MODELS}),
    "cost": (make_gaussian, 40, 1960, {"miss_cost": 20, **FAST_MODELS}),
}


def run_trial(design, seed):
    """Return a record of true scores for the selected model, and for each saved model."""
    make_table, n_positives, n_negatives, settings = DESIGNS[design]
    rng = np.random.default_rng(seed)
    table = make_table(rng, np.repeat([1, 0], [n_positives, n_negatives]))
    table = table.sample(frac=1, random_state=seed, ignore_index=True)
    population = make_table(rng, np.repeat([1, 0], POPULATION_CLASS_SIZE))
    model = tune(table, "y", threads=1, seed=seed, time="none", **settings).model
    warnings.filterwarnings("ignore", ".*distribution differs from training")  # The population has balanced classes.
    records = {}
    for name in model.candidates:
        is_correct = model.predict(population, model=name).predicted.astype(int) == population.y
        specificity, sensitivity = is_correct.groupby(population.y).mean()
        records[name] = {"sensitivity": sensitivity, "specificity": specificity}
        if "miss_cost" in settings:
            total_cost = settings["miss_cost"] * n_positives * (1 - sensitivity) + n_negatives * (1 - specificity)
            records[name]["cost"] = total_cost / len(table)
    return [{"model": name, **scores} for name, scores in ({"selected": records[model.selected]} | records).items()]


def main(n_trials=40, first_seed=1000, *designs):
    seeds = range(int(first_seed), int(first_seed) + int(n_trials))
    with ProcessPoolExecutor() as pool:
        for design in designs or DESIGNS:
            trials = pool.map(partial(run_trial, design), seeds)
            table = pd.DataFrame([record for trial in trials for record in trial])
            statistics = table.groupby("model", sort=False).agg(["mean", "sem", "min"])
            print(design, statistics.round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
