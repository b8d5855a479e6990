"""Simulate the coverage and width of 95% confidence intervals, and the rate of false model comparisons.

Each design generates a small table to tune on, and a large population on which the fitted models' true scores are
measured. With a holdout, the interval is conditional on the fitted models, so each fit is tested on several newly
generated test sets. Under nested cross-validation, each repetition is a whole run. A verdict is false if it is
"better" or "worse", and the true difference is 0 or has the other sign. The reference for the width is the ordinary
paired percentile bootstrap of the same blocks.

    python benchmarks/interval_coverage.py [--repetitions N] [--first-seed SEED] [--cache DIRECTORY] [DESIGN ...]

A DESIGN is the name of its function without the prefix make_. The cache holds the simulated predictions, so a change
to the intervals is measured without refitting.
"""

import argparse
from dataclasses import replace
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.signal import lfilter

from knnpipe import tune
from knnpipe.models.prediction import Prediction
from knnpipe.report.conclusion import BETTER, WORSE, compare_scores
from knnpipe.scoring.intervals import BlockBootstrap, ValidationResiduals
from knnpipe.scoring.scores import ScoringContext

POPULATION_SIZE = 10_000
TEST_SETS_PER_FIT = 20
BASELINES = ("linear", "dummy")
SETTINGS = {
    "models": ["knn", *BASELINES],
    "metrics": "l2",
    "weights": "uniform",
    "scalings": "standard",
    "k_values": [1, 5, 15],
    "folds": 2,
    "final_fit": "training",  # The saved model is then the one that was tested.
    "threads": 1,
}


def make_features(rng, n_rows):
    return pd.DataFrame(rng.normal(size=(n_rows, 3))).add_prefix("x")


def make_imbalanced_noise(rng, n_rows=200):
    return make_features(rng, n_rows).assign(y=np.where(np.arange(n_rows) % 25, "well", "ill"))


def make_imbalanced_signal(rng, n_rows=400):
    table = make_imbalanced_noise(rng, n_rows)
    return table.assign(x0=table.x0 + 1.5 * (table.y == "ill"))


def make_nearly_separable(rng, n_rows=200):
    table = make_features(rng, n_rows)
    return table.assign(y=np.where(table.x0 + 0.1 * rng.normal(size=n_rows) > 0, "a", "b"))


def make_nested_noise(rng, n_rows=64):
    return make_features(rng, n_rows).assign(y=np.where(np.arange(n_rows) % 2, "a", "b"))


def make_nested_gaussian(rng, n_rows=64):
    return make_gaussian(rng, n_rows)


def make_lognormal(rng, n_rows=200):
    table = make_features(rng, n_rows)
    return table.assign(y=np.exp(0.5 * table.x0 + rng.normal(size=n_rows)))


def make_gaussian(rng, n_rows=60):
    table = make_features(rng, n_rows)
    return table.assign(y=table.x0 + rng.normal(size=n_rows))


def make_large_gaussian(rng, n_rows=2000):
    return make_gaussian(rng, n_rows)


def make_few_groups(rng, n_rows=240):
    patient = np.arange(n_rows) // 20
    table = make_features(rng, n_rows)
    return table.assign(patient=patient, y=table.x0 + rng.normal(size=n_rows)[patient] + 0.5 * rng.normal(size=n_rows))


def make_many_groups(rng, n_rows=600):
    return make_few_groups(rng, n_rows)


def make_autocorrelated(rng, n_rows=400):
    table = make_features(rng, n_rows)
    errors = lfilter([1], [1, -0.9], rng.normal(size=n_rows + 100))[100:] * 0.19**0.5
    return table.assign(day=make_days(n_rows), y=0.5 * table.x0 + errors)


def make_days(n_rows):
    """Return the time column. The population repeats the 100 test days."""
    return np.arange(n_rows) if n_rows < POPULATION_SIZE else 300 + np.arange(n_rows) % 100


def make_trend(rng, n_rows=400):
    table = make_features(rng, n_rows)
    return table.assign(day=make_days(n_rows), y=0.5 * table.x0 + make_days(n_rows) / 30 + rng.normal(size=n_rows))


def make_lognormal_subgroups(rng, n_rows=300):
    return make_lognormal(rng, n_rows).assign(arm=rng.choice(list("abcd"), n_rows))


def make_grouped_classes(rng, n_rows=800):
    patient = np.arange(n_rows) // 5
    table = make_features(rng, n_rows)
    table = table.assign(patient=patient, x0=0.5 * table.x0 + rng.normal(size=n_rows)[patient])
    risk = table.x0 + 0.7 * rng.normal(size=n_rows)[patient] + 0.3 * rng.normal(size=n_rows)
    return table.assign(y=np.where(risk > 1, "ill", "well"))


def make_four_classes(rng, n_rows=400):
    table = make_features(rng, n_rows)
    return table.assign(y=np.array(list("abcd"))[np.digitize(table.x0 + 0.3 * rng.normal(size=n_rows), [-1, 0, 1])])


def make_user_score(rng, n_rows=200):
    return make_lognormal(rng, n_rows)


DESIGNS = {
    "noise, 8 positives in 200": make_imbalanced_noise,
    "signal, 16 positives in 400": make_imbalanced_signal,
    "nearly separable, n = 200": make_nearly_separable,
    "lognormal target, n = 200": make_lognormal,
    "Gaussian, n = 60": make_gaussian,
    "Gaussian, n = 2,000": make_large_gaussian,
    "noise, n = 64, outer_folds: 5": make_nested_noise,
    "Gaussian, n = 64, outer_folds: 5": make_nested_gaussian,
    "12 groups of 20": make_few_groups,
    "30 groups of 20": make_many_groups,
    "AR(0.9) errors, n = 400": make_autocorrelated,
    "a strong trend, n = 400": make_trend,
    "lognormal, n = 300, four subgroups": make_lognormal_subgroups,
    "160 groups of 5, ROC AUC": make_grouped_classes,
    "four classes, n = 400, macro F1": make_four_classes,
    "lognormal, n = 200, median absolute error": make_user_score,
}


DESIGN_SETTINGS = {
    make_nested_noise: {"outer_folds": 5, "final_fit": "all"},
    make_nested_gaussian: {"outer_folds": 5, "final_fit": "all"},
    make_lognormal_subgroups: {"ignore": "arm"},
    make_grouped_classes: {"score": "roc_auc", "group": "patient"},
    make_four_classes: {"score": "f1"},
    make_user_score: {"score": "sklearn.metrics:median_absolute_error", "greater_is_better": False},
}


class Trial(NamedTuple):
    """One test set, with each model's predictions and true scores."""

    scoring: ScoringContext
    score: str
    target: np.ndarray
    blocks: np.ndarray
    predictions: dict[str, Prediction]
    true_scores: dict[str, np.ndarray]  # Of shape (n_scores,).
    reported_model: str
    is_nested: bool
    prediction_coverage: float
    residuals: dict[str, ValidationResiduals]


def encode_labels(labels, classes):
    return pd.Index(classes).get_indexer(labels).astype(np.int32) if classes else labels.to_numpy()


def predict_table(model, name, table):
    """Return the `Prediction` of the model ``name`` for the rows of ``table``."""
    classes = model.schema.classes
    columns = model.predict(table, name)
    predicted = encode_labels(columns.predicted, classes)
    if not classes:
        return Prediction.from_values(predicted)
    probabilities = columns[[f"p_{label}" for label in classes]].to_numpy()
    return replace(Prediction.from_probabilities(probabilities, np.ones((1, len(classes)))), predicted=predicted[None])


def compute_prediction_coverage(predictions, actual):
    """Return the fraction of rows whose prediction set or interval contains the actual value."""
    if "set" in predictions:
        return np.mean([label in labels for label, labels in zip(actual, predictions["set"], strict=True)])
    return actual.between(predictions.lower, predictions.upper).mean()


def simulate_trials(design_name, seed):
    """Tune on one simulated table, and return its trials."""
    design = globals()[f"make_{design_name}"]
    rng = np.random.default_rng(seed)
    experiment = tune(design(rng), "y", **SETTINGS | DESIGN_SETTINGS.get(design, {}))
    results = experiment._results
    model, scoring, rows = experiment.model, results.plan.scoring, results.test_rows
    classes, reported = model.schema.classes, results.test.reported_model

    population = design(rng, POPULATION_SIZE)
    population_target = encode_labels(population.y, classes)
    true_scores = {
        name: scoring.compute_scores(population_target, predict_table(model, name, population))[0, :, 0]
        for name in SETTINGS["models"]
    }
    true_scores[reported] = true_scores[model.selected]
    if design in (make_imbalanced_noise, make_nested_noise):
        for scores in true_scores.values():
            scores[scoring.names.index(results.plan.score)] = 0.5
    trial = Trial(
        scoring,
        results.plan.score,
        results.test_target,
        results.dataset.assign_blocks(rows),
        results.test.predictions,
        true_scores,
        reported,
        bool(results.plan.n_outer_folds),
        compute_prediction_coverage(model.predict(population, interval=0.9), population.y),
        {} if results.plan.n_outer_folds else results.selection.residuals,
    )
    if trial.is_nested:
        return [trial]

    tests = pd.concat([design(rng).iloc[rows] for _ in range(TEST_SETS_PER_FIT)], ignore_index=True)
    predictions = {name: predict_table(model, name, tests) for name in SETTINGS["models"]}
    trials = []
    for index in range(TEST_SETS_PER_FIT):
        mask = tests.index // len(rows) == index
        blocks = trial.blocks
        if design is make_lognormal_subgroups:  # Subgroups are identically distributed, so they share the true score.
            mask &= (tests.arm == "a").to_numpy()
            blocks = np.arange(mask.sum())
        subset = {name: prediction.filter_rows(mask) for name, prediction in predictions.items()}
        trials.append(trial._replace(target=encode_labels(tests.y[mask], classes), blocks=blocks, predictions=subset))
    return trials


def collect_trials(design_name, repetition_count, first_seed, cache_directory=None):
    """Return ``repetition_count`` trials, from consecutive seeds."""
    simulate = Memory(cache_directory, verbose=0).cache(simulate_trials)
    trials = chain.from_iterable(simulate(design_name, seed) for seed in count(first_seed))
    return list(islice(trials, repetition_count))


def check_coverage(interval, true_value):
    """Return whether ``interval``, an estimate and its bounds, contains ``true_value``, or NaN if it has no bounds."""
    _, low, high = interval
    return np.nan if np.isnan(low) else float(low <= true_value <= high)


def measure_interval(interval, replicates, true_value):
    """Return the coverage and the width of ``interval``, and those of the percentile interval of ``replicates``."""
    low, high = np.nanquantile(replicates, [0.025, 0.975])
    return {
        "coverage": check_coverage(interval, true_value),
        "width": interval[2] - interval[1],
        "percentile_coverage": check_coverage([interval[0], low, high], true_value),
        "percentile_width": high - low,
    }


def measure_trial(trial, seed):
    """Measure the intervals of the reported score and of k-NN minus the linear model, and the verdicts on k-NN."""
    bootstrap = BlockBootstrap(trial.scoring, trial.target, trial.blocks, seed, trial.is_nested)
    scores = {
        name: bootstrap.resample_scores(trial.predictions[name], trial.residuals.get(name))[trial.score]
        for name in {trial.reported_model, *SETTINGS["models"]}
    }
    true_scores = {name: values[trial.scoring.names.index(trial.score)] for name, values in trial.true_scores.items()}
    definition = trial.scoring.get_score(trial.score)
    is_false, is_significant = [], []
    for baseline in BASELINES:
        difference = scores["knn"].compute_difference(scores[baseline])
        terms = [None if np.isnan(term) else term for term in difference]
        direction = {BETTER: 1, WORSE: -1}.get(compare_scores(terms, scores[baseline].interval[0], definition), 0)
        true_gain = definition.sign * (true_scores["knn"] - true_scores[baseline])
        is_significant.append(direction != 0)
        is_false.append(direction != 0 and direction * true_gain <= 0)

    reported, knn, linear = (scores[name] for name in (trial.reported_model, "knn", "linear"))
    measurements = {
        "score": measure_interval(reported.interval, reported.replicates, true_scores[trial.reported_model]),
        "difference": measure_interval(
            knn.compute_difference(linear),
            knn.replicates - linear.replicates,
            true_scores["knn"] - true_scores["linear"],
        ),
        "verdict": {"false": np.mean(is_false), "power": np.mean(is_significant) - np.mean(is_false)},
        "prediction": {"coverage_90": trial.prediction_coverage},
    }
    return {(kind, name): value for kind, values in measurements.items() for name, value in values.items()}


def summarize_trials(trials):
    """Return the mean of each measurement, with the widths replaced by the ratio of their means."""
    means = pd.DataFrame(measure_trial(trial, seed) for seed, trial in enumerate(trials)).mean().to_dict()
    for kind in ("score", "difference"):
        means[kind, "width_ratio"] = means.pop((kind, "width")) / means.pop((kind, "percentile_width"))
    return pd.Series(means)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*")
    parser.add_argument("--repetitions", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--cache")
    arguments = parser.parse_args()
    results = {}
    for label, design in DESIGNS.items():
        name = design.__name__.removeprefix("make_")
        if not arguments.designs or name in arguments.designs:
            trials = collect_trials(name, arguments.repetitions, arguments.first_seed, arguments.cache)
            results[label] = summarize_trials(trials)
    print(pd.DataFrame(results).sort_index().T.round(3).to_string())


if __name__ == "__main__":
    main()
