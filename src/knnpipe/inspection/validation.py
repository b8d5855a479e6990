"""Figure tables of the cross-validation. `report.plots` imports the constants, so heavy imports are lazy."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from knnpipe.utils.tables import Columns, build_columns, concatenate_tables
lazy from knnpipe.inspection.results import InspectedResults
lazy from knnpipe.model_selection.splits import Splits

MAX_FOLDS = 12

type _Span = tuple[str, str, int, int]  # The fit, the partition, and the start and stop positions.


def build_validation_curve_table(results: InspectedResults) -> Columns:
    """Return one row for every candidate of every model."""
    cv_results = results.cv_results
    score_index = results.plan.score_index
    has_threshold = results.plan.config.selection.threshold_criterion
    weightings = [0.0 if has_threshold else candidate.class_weighting for candidate in cv_results.candidates]
    columns = results.candidate_columns | {
        "mean": cv_results.mean[:, score_index],
        "sd": cv_results.sd[:, score_index],
        "train_mean": cv_results.training_mean[:, score_index],
        "near_best": results.selection.is_within_one_se,
        "chosen": np.isin(np.arange(len(cv_results.candidates)), list(results.selection.best.values())),
        "balance": np.array(weightings),
        "train_sd": cv_results.training_sd[:, score_index],
    }
    if results.plan.config.selection.min_sensitivity:
        columns["misses_sensitivity"] = cv_results.sensitivity_deficits > 0
    return columns


def build_generalization_gap_table(results: InspectedResults) -> Columns:
    score_index = results.plan.score_index
    cv_results = results.cv_results
    test_differences = np.full((len(cv_results.candidates), 3), np.nan)
    for model, index in results.selection.best.items():
        training_score = results.training_scores[model][score_index]
        test_differences[index] = results.test.scores[model][:, score_index] - training_score
    return results.candidate_columns | {
        "validation_minus_training": cv_results.mean[:, score_index] - cv_results.training_mean[:, score_index],
        "test_minus_training": test_differences[:, 0],
        "test_low": test_differences[:, 1],
        "test_high": test_differences[:, 2],
    }


def build_fold_score_table(results: InspectedResults) -> Columns:
    scores = results.cv_results.scores[:, :, results.plan.score_index]
    labels = results.plan.metadata.fold_labels
    best = results.selection.best
    return concatenate_tables([{"model": model, "fold": labels, "value": scores[best[model]]} for model in best])


def build_span_table(results: InspectedResults) -> Columns:
    """Return the partitions of each fit as ranges, with the rows sorted by fold and the test rows last."""
    _, splits = results.first_step
    if splits.outer_fold is None:
        spans = _iterate_fold_spans(splits)
    else:
        spans = _iterate_outer_fold_spans(splits.outer_fold, results.plan.metadata.has_time)
    records = [(stage, partition, start, stop) for stage, partition, start, stop in spans if stop > start]
    return build_columns(["stage", "part", "start", "stop"], records)


def _iterate_outer_fold_spans(outer_fold: np.ndarray, has_time: bool) -> Iterator[_Span]:
    n_rows = len(outer_fold)
    boundaries = np.bincount(outer_fold + 1).cumsum()
    for fold, (start, stop) in enumerate(pairwise(boundaries[: MAX_FOLDS + 1])):
        stage = f"outer fold {fold}"
        yield stage, "train", 0, start
        yield stage, "test", start, stop
        if not has_time:
            yield stage, "train", stop, n_rows
    yield "final fit", "train", 0, n_rows


def _iterate_fold_spans(splits: Splits) -> Iterator[_Span]:
    n_rows = len(splits.is_test)
    n_non_test_rows = len(splits.non_test_rows)
    for label, start, stop, n_training_rows in _iterate_validation_ranges(splits):
        stage = f"fold {label}"
        yield stage, "train", 0, start
        yield stage, "validation", start, stop
        yield stage, "train", stop, stop + n_training_rows - start
        yield stage, "held back", n_non_test_rows, n_rows
    yield "refit", "train", 0, n_non_test_rows
    yield "refit", "test", n_non_test_rows, n_rows


def _iterate_validation_ranges(splits: Splits) -> Iterator[tuple[str, int, int, int]]:
    """Yield each plotted fold's label, the start and stop of its validation rows, and its number of training rows."""
    if splits.is_leave_one_out:
        sizes = np.unique(splits.groups[splits.non_test_rows], return_counts=True)[1].tolist()
        for fold in sorted({*range(min(3, len(sizes))), len(sizes) - 1}):
            yield f"{fold + 1} of {len(sizes)}", sum(sizes[:fold]), sum(sizes[: fold + 1]), sum(sizes) - sizes[fold]
        return
    start = int(np.count_nonzero(splits.assignment[0, splits.non_test_rows] < 0))  # These rows are never validated.
    for fold in range(min(splits.folds_per_repeat, MAX_FOLDS)):
        stop = start + len(splits.get_validation_rows(fold))
        yield splits.fold_labels[fold], start, stop, len(splits.get_training_rows(fold))
        start = stop
