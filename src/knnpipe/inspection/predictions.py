"""Figure tables of the test predictions. `report.plots` imports the constants, so heavy imports are lazy."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from knnpipe.utils.tables import Columns, build_columns, concatenate_tables
lazy from knnpipe.datasets.dataset import Dataset
lazy from knnpipe.inspection.results import InspectedResults
lazy from knnpipe.models.logistic import LogisticProblem
lazy from knnpipe.models.prediction import Prediction
lazy from knnpipe.scoring.scores import SINGLE_CLASS_RATES, ScoringContext
lazy from knnpipe.utils import blas

MAX_CURVES = 6
_MAX_CURVE_POINTS = 400

_BIN_EDGES = (0.01, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.99)
_MIN_BIN_ROWS = 10
_MIN_PROBABILITY = 1e-3  # Keeps the log odds of a unanimous vote finite.
_Z = 1.96  # The normal quantile of a 95% interval.

MAX_SCATTER_POINTS = 1500
_MAX_MAP_ROWS = 2000
_ROWS_PER_MAP_CELL = 5  # If the rows were spread uniformly over a square.
_MAP_CELL_COUNT_RANGE = (4, 30)  # Along the longer side of the map.
_MIN_LONGITUDE_SCALE = 0.2  # Bounds the aspect ratio near the poles.
MAX_TIMES = 400
_SECONDS_PER_DAY = 86400


def build_confusion_table(results: InspectedResults) -> Columns:
    classes = results.plan.metadata.classes
    return tabulate_confusion(results.plotted_model, results.test_target, results.plotted_prediction, classes)


def tabulate_confusion(model: str, target: np.ndarray, prediction: Prediction, classes: Sequence[str]) -> Columns:
    """Return the row count of each pair of an actual and a predicted class that occurs."""
    pair_codes = target.astype(np.int64) * len(classes) + prediction.predicted[0]
    pair_codes, counts = np.unique(pair_codes, return_counts=True)
    actual, predicted = np.array(classes)[np.array(np.divmod(pair_codes, len(classes)))]
    return concatenate_tables([{"model": model, "actual": actual, "predicted": predicted, "rows": counts}])


def build_roc_table(results: InspectedResults) -> Columns:
    """Return one curve per model in a binary task, and otherwise one-vs-rest curves of the lowest-AUC classes."""
    if results.plan.positive >= 0:
        curves = [(model, results.plan.positive) for model in results.test.predictions]
    else:
        areas = [scores["roc_auc"] for scores in results.per_class if scores["model"] == results.plotted_model]
        class_indices = sorted(np.argsort(areas, kind="stable")[:MAX_CURVES])
        curves = [(results.plotted_model, class_index) for class_index in class_indices]
    return concatenate_tables([_compute_roc_curve(results, model, class_index) for model, class_index in curves])


def _compute_roc_curve(results: InspectedResults, model: str, class_index: int) -> dict[str, np.ndarray | str]:
    labels = np.full(len(results.test_target), class_index)
    probabilities = results.test.predictions[model].get_class_probability(labels).round(12)
    negated_thresholds, ranks = np.unique(-probabilities, return_inverse=True)
    true_positives = np.bincount(ranks, results.test_target == class_index).cumsum()
    predicted_positives = np.bincount(ranks).cumsum()
    false_positives = predicted_positives - true_positives
    with np.errstate(all="ignore"):
        sensitivity = true_positives / true_positives[-1]
        false_positive_rate = false_positives / false_positives[-1]
    # Subsample at equal distances along the curve.
    path_length = np.nan_to_num(sensitivity + false_positive_rate)
    indices = np.unique(np.searchsorted(path_length, np.linspace(0, path_length[-1], _MAX_CURVE_POINTS)))
    return {
        "model": model,
        "class": results.plan.metadata.classes[class_index],
        "threshold": -negated_thresholds[indices],
        "sensitivity": sensitivity[indices],
        "false_positive_rate": false_positive_rate[indices],
        "precision": (true_positives / predicted_positives)[indices],
    }


def build_calibration_table(results: InspectedResults) -> Columns:
    positive = results.plan.positive
    return tabulate_calibration(results.plotted_model, results.test_target, results.plotted_prediction, positive)


def tabulate_calibration(model: str, target: np.ndarray, prediction: Prediction, positive: int) -> Columns:
    """Bin the probability of the positive class in a binary task, and otherwise of each row's most probable class."""
    labels = np.full(len(target), positive)
    if positive < 0:
        # In this order, the last assignment to each row is its most probable class.
        order = np.lexsort((-prediction.entry_classes, prediction.entry_probabilities))
        labels[prediction.entry_rows[order]] = prediction.entry_classes[order]
    probabilities = prediction.get_class_probability(labels)
    outcomes = 1.0 * (target == labels)
    bins = _assign_bins(probabilities)
    bin_sizes = np.bincount(bins)
    observed = np.bincount(bins, outcomes) / bin_sizes
    low, high = _compute_wilson_interval(observed, bin_sizes)
    table = {
        "model": model,
        "predicted": np.bincount(bins, probabilities) / bin_sizes,
        "observed": observed,
        "rows": bin_sizes,
        "slope": fit_calibration_slope(probabilities, outcomes),
        "observed_to_expected": outcomes.sum() / probabilities.sum() if probabilities.any() else np.nan,
        "low": low,
        "high": high,
    }
    return concatenate_tables([table])


def _assign_bins(probabilities: np.ndarray) -> np.ndarray:
    """Return bin indices for `_BIN_EDGES`, merging each bin that has too few rows into its neighbor."""
    edges: list[float] = []
    for edge in _BIN_EDGES:
        is_in_bin = (probabilities > (edges[-1] if edges else -1)) & (probabilities <= edge)
        if min(is_in_bin.sum(), (probabilities > edge).sum()) >= _MIN_BIN_ROWS:
            edges.append(edge)
    return np.searchsorted(edges, probabilities)


def _compute_wilson_interval(proportion: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    center = (proportion + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half_width = _Z * np.sqrt(proportion * (1 - proportion) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return (center - half_width).clip(0), (center + half_width).clip(max=1)


def fit_calibration_slope(probabilities: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the slope of a logistic regression of 0/1 ``outcomes`` on the log odds, or NaN if they are separable."""
    probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    positives = probabilities[outcomes == 1]
    negatives = probabilities[outcomes == 0]
    if not len(positives) or not len(negatives):
        return np.nan
    if positives.min() >= negatives.max() or negatives.min() >= positives.max():
        return np.nan
    design = np.column_stack([np.log(probabilities / (1 - probabilities)), np.ones(len(probabilities))])
    with blas.limit_threads():
        return float(LogisticProblem(design, outcomes.astype(int), 2).solve(np.zeros(2), 200).coefficients[0, 0])


def build_prediction_error_table(results: InspectedResults) -> Columns:
    rows = results.splits.sample_rows(results.test_rows, MAX_SCATTER_POINTS)
    indices = np.searchsorted(results.test_rows, rows)
    table = {
        "model": results.plotted_model,
        "row": results.dataset.row_numbers[rows],
        "actual": results.test_target[indices],
        "predicted": results.plotted_prediction.predicted[0][indices],
    }
    return concatenate_tables([table])


def build_error_map_table(results: InspectedResults) -> Columns:
    """Return a sample of the test rows that includes every map cell, with each cell's mean over all test rows."""
    dataset, rows = results.dataset, results.test_rows
    schema = dataset.schema
    actual, predicted = results.test_target, results.plotted_prediction.predicted[0]
    latitude, longitude = (dataset.values[rows, schema.feature_names.index(name)] for name in schema.coordinates)
    error = (actual != predicted).astype(float) if schema.classes else actual - predicted
    table = {"row": dataset.row_numbers[rows], "latitude": latitude, "longitude": longitude, "error": error}

    located = np.flatnonzero(~np.isnan(latitude + longitude))
    centers, cell_size = _assign_map_cells(latitude[located], longitude[located])
    _, cells, counts = np.unique(centers @ [1, 1j], return_inverse=True, return_counts=True)
    cell_columns = {
        "cell_latitude": centers[:, 0],
        "cell_longitude": centers[:, 1],
        "cell_height": cell_size[0],
        "cell_width": cell_size[1],
        "cell_rows": counts[cells],
        "cell_mean_error": (np.bincount(cells, error[located]) / counts)[cells],
    }
    for name, values in cell_columns.items():
        table[name] = np.full(len(rows), np.nan)
        table[name][located] = values

    is_listed = np.isin(rows, results.splits.sample_rows(rows, _MAX_MAP_ROWS))
    unlisted_cells = np.setdiff1d(cells, cells[is_listed[located]])
    is_listed[located[np.unique(cells, return_index=True)[1][unlisted_cells]]] = True
    return {name: column[is_listed] for name, column in table.items()}


def _assign_map_cells(latitude: np.ndarray, longitude: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the center of each point's cell, as (n_points, 2), and the height and width of a cell, in degrees.

    Cells are square on the ground at the mean latitude. Longitudes are wrapped to [−180, 180) or [0, 360), whichever
    gives the smaller range.
    """
    if not len(latitude):
        return np.empty((0, 2)), np.ones(2)
    longitude = min((longitude + 180) % 360 - 180, longitude % 360, key=lambda degrees: np.ptp(degrees).round(3))
    points = np.column_stack([latitude, longitude]).astype(float)
    scale = np.array([1, max(np.cos(np.radians(latitude.mean())), _MIN_LONGITUDE_SCALE)])
    extent = np.ptp(np.quantile(points * scale, [0.01, 0.99], axis=0), axis=0).max() or 1  # Ignores remote points.
    cell_size = extent / np.clip((len(points) / _ROWS_PER_MAP_CELL) ** 0.5, *_MAP_CELL_COUNT_RANGE) / scale
    origin = points.min(axis=0)
    return origin + ((points - origin) // cell_size + 0.5) * cell_size, cell_size


def build_subgroup_table(results: InspectedResults) -> Columns:
    model, plan = results.test.reported_model, results.plan
    prediction, compute_intervals = results.test.predictions[model], partial(results.compute_subset_intervals, model)
    return tabulate_subgroups(
        model, results.dataset, results.test_rows, prediction, plan.scoring, plan.score, compute_intervals
    )


def tabulate_subgroups(
    model: str,
    dataset: Dataset,
    rows: np.ndarray,
    prediction: Prediction,
    scoring: ScoringContext,
    score: str,
    compute_intervals: Callable[[np.ndarray], np.ndarray],
) -> Columns:
    """Return ``score`` in each subgroup of ``rows`` and, in a binary task, both rates with their counts.

    ``compute_intervals`` maps a mask of ``rows`` to every score and its bounds, with shape (3, n_scores).
    """
    is_positive = dataset.target[rows] == scoring.positive
    is_correct = is_positive == (prediction.predicted[0] == scoring.positive)
    counted_masks = {
        "positives": is_positive,
        "true_positives": is_positive & is_correct,
        "negatives": ~is_positive,
        "true_negatives": ~is_positive & is_correct,
    }
    records = []
    for column, labels in dataset.source.subgroups.items():
        codes = labels.codes[dataset.row_numbers[rows]]
        for code in np.unique(codes):
            mask = codes == code
            intervals = dict(zip(scoring.names, compute_intervals(mask).T, strict=True))
            subgroup = labels.levels[code] if code >= 0 else "(missing)"
            record = {"column": column, "subgroup": subgroup, "model": model, "rows": mask.sum()}
            record |= zip(["value", "low", "high"], intervals[score], strict=True)
            if scoring.positive >= 0:
                record |= {name: counted[mask].sum() for name, counted in counted_masks.items()}
                for rate in SINGLE_CLASS_RATES:
                    record |= zip([rate, f"{rate}_low", f"{rate}_high"], intervals[rate], strict=True)
            records.append(record)
    return build_columns(list(records[0]), [tuple(record.values()) for record in records])


def build_forecast_table(results: InspectedResults) -> Columns:
    """Return the one-step predictions of the test rows, averaged over the rows that share a time."""
    dataset = results.dataset
    assert dataset.times is not None and dataset.schema.time is not None
    is_first_step = np.isin(results.test_rows, dataset.select_step(results.test_rows, 1))
    row_times = dataset.times[results.test_rows[is_first_step]]
    times, time_indices, counts = np.unique(row_times, return_inverse=True, return_counts=True)
    if dataset.schema.time.type_name == "date":
        times = (times * _SECONDS_PER_DAY).round().astype("datetime64[s]")
    series = {"actual": results.test_target}
    series |= {model: prediction.predicted[0] for model, prediction in results.test.predictions.items()}
    table = {"time": times}
    table |= {name: np.bincount(time_indices, values[is_first_step]) / counts for name, values in series.items()}
    return {name: column[-MAX_TIMES:] for name, column in table.items()}


def build_step_score_table(results: InspectedResults) -> Columns:
    """Return each model's test score by forecast step.

    The reported model has a standard error. Each other model has its difference from the reported model, with a paired
    95% confidence interval.
    """
    assert results.dataset.steps is not None
    steps, n_steps = results.dataset.steps[results.test_rows], results.dataset.schema.n_steps
    differences = [results.compute_subset_differences(steps == step) for step in range(1, n_steps + 1)]
    records = []
    for model, scores in results.scores_by_step.items():
        is_reported = model == results.test.reported_model
        for step, score in enumerate(scores, 1):
            standard_error = results.compute_subset_standard_error(model, steps == step) if is_reported else np.nan
            records.append((model, step, score, standard_error, *differences[step - 1].get(model, [np.nan] * 3)))
    columns = ["model", "step", "value", "standard_error", "difference", "difference_low", "difference_high"]
    return build_columns(columns, records)
