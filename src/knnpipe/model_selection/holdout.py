"""Refit each model's best candidate, and predict the held-out rows: the test rows, or those of an outer fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.forecasting.direct import split_by_step
from knnpipe.inference.fitted import FittedModels, fit_shared_preprocessors
from knnpipe.model_selection.aggregate import CVResults, RunLoader, aggregate_runs, set_threshold
from knnpipe.model_selection.cross_validation import sample_training_rows
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.probability_scale import estimate_scale
from knnpipe.model_selection.selection import Selection, select_models
from knnpipe.model_selection.splits import Splits
from knnpipe.model_selection.threshold_tuning import tabulate_prediction
from knnpipe.models import create_estimator
from knnpipe.models.base import Candidate, Samples
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.notices import Notice
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.groups import assign_group_folds

_N_UNSEEN_GROUP_FOLDS = 4
_MAX_UNSEEN_GROUP_ROWS = 2000  # Once this many rows are predicted, the remaining folds are skipped.
_TRAINING_TIME_QUANTILE = 0.75


@dataclass(frozen=True)
class Holdout:
    """Every model's predictions of one split's test rows. The dictionaries are keyed by model name."""

    rows: np.ndarray
    selected: str
    candidates: dict[str, Candidate]
    predictions: dict[str, Prediction]  # With the candidate's class weighting, and then with none.
    training_scores: dict[str, np.ndarray]  # (n_scores,) on a sample of the training rows.
    coverage: dict[str, np.ndarray]  # From `ConformalCalibration.measure_coverage`.
    truncation_notes: dict[str, Notice]  # For each model whose fit was truncated.


def refit_models(
    dataset: Dataset,
    splits: Splits,
    plan: Plan,
    rows_by_step: Sequence[np.ndarray],
    cv_results: CVResults,
    selection: Selection,
    threads: int | None,
) -> FittedModels:
    """Fit each model's best candidate on the rows of each forecast step. Ordinary data has one step."""
    steps = []
    for rows, calibrations in zip(rows_by_step, selection.calibrations, strict=True):
        # New rows may have missing values in columns where the dataset has none.
        values, target, row_numbers = dataset.values[rows], dataset.target[rows], dataset.row_numbers[rows]
        training = TrainingSet.from_matrix(dataset.schema, values, target, may_have_missing=True)
        training = replace(training, blocks=dataset.assign_blocks(rows))
        estimators = {name: create_estimator(cv_results.candidates[i], threads) for name, i in selection.best.items()}
        preprocessors = fit_shared_preprocessors(estimators.values(), training)
        for estimator in estimators.values():
            estimator.fit(training, preprocessors.get(estimator.preprocessor_name or ""))
        models = FittedModels(
            schema=dataset.schema,
            values=values,
            target=target,
            row_numbers=row_numbers,
            selected=selection.selected,
            estimators=estimators,
            calibrations=calibrations,
            preprocessors=preprocessors,
            display_columns={name: labels.take(row_numbers) for name, labels in dataset.source.display_columns.items()},
            blocks=None if dataset.groups is None and dataset.times is None else training.blocks,
        )
        steps.append(models)
    fitted = replace(steps[0], later_steps=steps[1:])
    if cv_results.thresholds:
        for name, index in selection.best.items():
            threshold = cv_results.thresholds[index].convert_to(measure_scale(fitted, name, dataset, splits, plan))
            for models in steps:
                models.estimators[name].candidate = set_threshold(cv_results.candidates[index], threshold, plan)
    return fitted


def measure_scale(models: FittedModels, name: str, dataset: Dataset, splits: Splits, plan: Plan) -> np.ndarray:
    """Return the probability scale of a refitted model. Its sample of rows overlaps the folds', so errors cancel."""
    rows = sample_training_rows(dataset, splits, splits.non_test_rows)
    prediction = models.get_estimator(name).predict(Samples.from_dataset(dataset, rows))
    return estimate_scale(name, tabulate_prediction(dataset.target[rows], prediction, plan.scoring), plan.positive)


def evaluate_holdout(
    dataset: Dataset, splits: Splits, plan: Plan, cv_results: CVResults, selection: Selection, threads: int | None
) -> tuple[FittedModels, Holdout]:
    """Refit on the non-test rows, and predict the test rows."""
    rows = np.flatnonzero(splits.is_test)
    training_rows, test_rows = zip(*split_by_step(dataset, splits.groups, splits.non_test_rows, rows), strict=True)
    model = refit_models(dataset, splits, plan, training_rows, cv_results, selection, threads)
    sampled_rows = sample_training_rows(dataset, splits, np.concatenate(training_rows))
    predictions, training_scores, coverage = {}, {}, {}
    for name, candidate in model.candidates.items():
        estimator = model.get_estimator(name)
        prediction = estimator.predict(Samples.from_dataset(dataset, rows), [candidate.class_weighting, 0.0])
        predictions[name] = prediction
        coverage_by_step = [
            step.calibrations[name].measure_coverage(
                prediction.filter_rows(np.isin(rows, subset)), dataset.target[subset], Samples(dataset.values, subset)
            )
            for step, subset in zip(model.by_step, test_rows, strict=True)
        ]
        coverage[name] = np.sum(coverage_by_step, axis=0)
        on_training = estimator.predict(Samples.from_dataset(dataset, sampled_rows))
        scores = plan.scoring.compute_scores(dataset.target[sampled_rows], on_training, allow_failure=True)
        training_scores[name] = scores[0, :, 0]
    notices = {name: estimator.notice for name, estimator in model.estimators.items() if estimator.notice}
    return model, Holdout(rows, selection.selected, model.candidates, predictions, training_scores, coverage, notices)


def evaluate_outer_fold(
    dataset: Dataset, all_splits: Sequence[Splits], plan: Plan, load_runs: RunLoader, fold: int, threads: int | None
) -> Holdout:
    """Select within one outer fold, and predict its rows. ``load_runs`` returns the runs of its inner folds."""
    splits = all_splits[1 + fold]
    dataset = splits.truncate_dataset(dataset)
    cv_results = aggregate_runs(load_runs, plan)
    selection = select_models(cv_results, load_runs, dataset, splits, plan)
    return evaluate_holdout(dataset, splits, plan, cv_results, selection, threads)[1]


def fit_final_model(
    dataset: Dataset,
    splits: Splits,
    plan: Plan,
    cv_results: CVResults,
    selection: Selection,
    holdout: Holdout | None,
    threads: int | None,
) -> FittedModels:
    """Fit on all rows except those of ``test_data``.

    In a time series the test errors are the most recent, so they are added to the conformal calibration.
    """
    steps = range(1, dataset.schema.n_steps + 1)
    is_training = dataset.row_numbers < dataset.source.n_training_rows
    calibrations = [dict(by_model) for by_model in selection.calibrations]
    if holdout and dataset.times is not None:
        for step, by_model in zip(steps, calibrations, strict=True):
            rows = dataset.select_step(holdout.rows[is_training[holdout.rows]], step)
            mask = np.isin(holdout.rows, rows)
            periods = np.zeros(len(rows), np.int32)
            for name, prediction in holdout.predictions.items():
                by_model[name] = by_model[name].add_rows(prediction.filter_rows(mask), dataset, rows, periods)
    rows_by_step = [dataset.select_step(np.flatnonzero(is_training), step) for step in steps]
    selection = replace(selection, calibrations=calibrations)
    return refit_models(dataset, splits, plan, rows_by_step, cv_results, selection, threads)


def score_unseen_groups(
    groups: np.ndarray, dataset: Dataset, splits: Splits, candidate: Candidate, plan: Plan, threads: int | None
) -> float:
    """Return the candidate's score under a K-fold split of the non-test rows that is grouped by ``groups``.

    The run's own split still applies within each fold: validation rows are later in time, or from other groups.
    """
    rows = splits.non_test_rows
    folds = assign_group_folds(groups[rows], _N_UNSEEN_GROUP_FOLDS, splits.seed)
    can_train = can_validate = np.ones(len(rows), bool)
    if dataset.times is not None:
        can_validate = dataset.times[rows] > np.quantile(dataset.times[rows], _TRAINING_TIME_QUANTILE)
        can_train = ~can_validate
    elif dataset.dependence.group_column and dataset.groups is not None:
        can_validate = assign_group_folds(dataset.groups[rows], _N_UNSEEN_GROUP_FOLDS, splits.seed) == 0
        can_train = ~can_validate
    validation_rows: list[np.ndarray] = []
    predictions = []
    for fold in np.unique(folds[can_validate]):
        training_rows = rows[can_train & (folds != fold)]
        if len(training_rows) and sum(map(len, validation_rows)) < _MAX_UNSEEN_GROUP_ROWS:
            validation_rows.append(rows[can_validate & (folds == fold)])
            estimator = create_estimator(candidate, threads).fit(TrainingSet.from_dataset(dataset, training_rows))
            predictions.append(estimator.predict(Samples(dataset.values, validation_rows[-1])))
    if not predictions:
        return np.nan
    target = dataset.target[np.concatenate(validation_rows)]
    return plan.scoring.compute_score(target, concatenate_predictions(predictions), plan.score)
