"""The results of cross-validation and of the test, from which the summary and the figures are built."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.datasets.dataset import Dataset
from knnpipe.inference.evaluation_settings import EvaluationSettings
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.prediction_table import build_prediction_columns, decode_target
from knnpipe.model_selection.aggregate import CANDIDATE_COLUMNS, CVResults
from knnpipe.model_selection.holdout import (
    Holdout,
    evaluate_holdout,
    fit_final_model,
    measure_scale,
    score_unseen_groups,
)
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.probability_scale import convert_scale
from knnpipe.model_selection.selection import Selection
from knnpipe.model_selection.splits import Splits, select_first_step
from knnpipe.model_selection.thresholds import compute_threshold
from knnpipe.models import SELECTED
from knnpipe.models.base import Candidate
from knnpipe.models.prediction import Prediction, compute_class_weights, merge_predictions
from knnpipe.scoring.bootstrap import compute_standard_error
from knnpipe.scoring.intervals import BlockBootstrap, ResampledScore, build_difference_table, build_interval_table
from knnpipe.scoring.scores import PER_CLASS_SCORES
from knnpipe.scoring.statistics import ScoreStatistics


@dataclass(frozen=True)
class TestResults:
    """The pooled test predictions and scores, keyed by model name.

    An *interval table* has shape (3, n_scores): the value of each score, and the ends of its 95% interval.
    """

    rows: np.ndarray
    reported_model: str  # The model whose score is reported as the run's.
    holdouts: list[Holdout]
    predictions: dict[str, Prediction]
    scores: dict[str, np.ndarray]  # Interval tables.
    unweighted: np.ndarray  # (n_scores,) the reported model's scores without class weights.
    differences: dict[str, dict[str, np.ndarray]]  # Interval tables of each k-NN model minus each compared model.
    differences_from_reported: dict[str, np.ndarray]  # Interval tables of the reported model minus each other one.
    replicates: dict[str, ResampledScore]  # Of the selection score.
    n_blocks: int  # The number of independent units that the bootstrap resamples.
    n_replicates: int


@dataclass(frozen=True)
class ExperimentResults:
    """Everything that one experiment computed. A ``mask`` argument selects among the test rows."""

    dataset: Dataset
    splits: Splits
    plan: Plan
    cv_results: CVResults
    selection: Selection
    model: FittedModels  # The model that was tested.
    saved_model: FittedModels  # The model in ``model.npz``, which may be fitted on the test rows too.
    test: TestResults
    unseen_group_scores: dict[str, float]  # The selection score on unseen values of each candidate group column.
    threads: int | None

    def get_best_candidate(self, model: str) -> Candidate:
        return self.cv_results.candidates[self.selection.best[model]]

    @property
    def test_rows(self) -> np.ndarray:
        return self.test.rows

    @cached_property
    def prediction_table(self) -> pd.DataFrame:
        """The content of ``test_predictions.csv``."""
        dataset, rows = self.dataset, self.test_rows
        classes = dataset.schema.classes
        actual = decode_target(classes, self.test_target)
        optional = {"step": dataset.steps, "outer_fold": self.splits.outer_fold}
        last_columns = {name: array[rows] for name, array in optional.items() if array is not None}
        tables = []
        for model, prediction in self.test.predictions.items():
            first_columns = {"row": dataset.row_numbers[rows], "model": model, "actual": actual}
            tables.append(pd.DataFrame(first_columns | build_prediction_columns(classes, prediction) | last_columns))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def threshold(self) -> float | None:
        """The decision threshold of the saved model, in binary classification."""
        if self.plan.positive < 0:
            return None
        model = self.saved_model
        counts = model.schema.count_classes(model.target)
        weights = compute_class_weights(counts, [model.candidates[self.selection.selected].class_weighting])[0]
        return compute_threshold(weights, self.plan.positive, self.plan.selection_score.negative)

    def compute_validation_probabilities(self) -> np.ndarray:
        """Return the selected model's out-of-fold probabilities of the positive class, on the scale of `threshold`."""
        name, probabilities = self.selection.selected, self.selection.out_of_fold.get_probabilities(self.plan.positive)
        if not self.cv_results.thresholds:
            return probabilities
        scale = measure_scale(self.saved_model, name, self.dataset, self.splits, self.plan)
        folds = self.splits.assignment[0, self.splits.is_sampled]
        converted = probabilities.astype(np.float32).astype(float)  # As the scales are, so that ties are exact.
        for fold, fold_scale in enumerate(self.cv_results.thresholds[self.selection.best[name]].fold_scales):
            converted[folds == fold] = convert_scale(converted[folds == fold], fold_scale, scale)
        return converted

    @cached_property
    def first_step(self) -> tuple[Dataset, Splits]:
        return select_first_step(self.dataset, self.splits)

    @cached_property
    def training_scores(self) -> dict[str, np.ndarray]:
        return {
            model: np.mean([holdout.training_scores[model] for holdout in self.test.holdouts], axis=0)
            for model in self.plan.grid.models
        }

    def compute_subset_intervals(self, model: str, mask: np.ndarray) -> np.ndarray:
        """Return the interval table of a subset of the test rows."""
        bootstrap = _make_bootstrap(self.dataset, self.splits, self.plan, self.test_rows[mask])
        prediction = self.test.predictions[model].filter_rows(mask)
        residuals = self.selection.residuals.get(self.selection.selected if model == SELECTED else model)
        return build_interval_table(bootstrap.resample_scores(prediction, residuals))

    def compute_subset_differences(self, mask: np.ndarray) -> dict[str, np.ndarray]:
        """Return each other model's selection score minus the reported model's, and its paired 95% interval."""
        bootstrap = _make_bootstrap(self.dataset, self.splits, self.plan, self.test_rows[mask])
        scores = {
            model: bootstrap.resample_scores(prediction.filter_rows(mask))[self.plan.score]
            for model, prediction in self.test.predictions.items()
        }
        reported = scores.pop(self.test.reported_model)
        return {model: score.compute_difference(reported) for model, score in scores.items()}

    def score_subset(self, model: str, mask: np.ndarray) -> float:
        """Return the selection score on a subset of the test rows."""
        prediction = self.test.predictions[model].filter_rows(mask)
        return self.plan.scoring.compute_score(self.test_target[mask], prediction, self.plan.score)

    def compute_subset_standard_error(self, model: str, mask: np.ndarray) -> float:
        """Return the standard error of `score_subset`."""
        prediction = self.test.predictions[model].filter_rows(mask)
        blocks = self.dataset.assign_blocks(self.test_rows[mask])
        return compute_standard_error(self.plan.scoring, self.plan.score, self.test_target[mask], prediction, blocks)

    @cached_property
    def scores_by_step(self) -> dict[str, list[float | None]]:
        """Each model's selection score at each forecast step."""
        if self.dataset.steps is None:
            return {}
        steps = self.dataset.steps[self.test_rows]
        all_steps = range(1, self.dataset.schema.n_steps + 1)
        return {
            model: [self.score_subset(model, steps == step) for step in all_steps] for model in self.test.predictions
        }

    @cached_property
    def test_target(self) -> np.ndarray:
        return self.dataset.target[self.test_rows]

    @property
    def plotted_model(self) -> str:
        """The model whose test predictions the figures show: the reported model, unless that is the dummy."""
        return self.selection.best_neighbor_model if self.test.reported_model == "dummy" else self.test.reported_model

    @property
    def plotted_prediction(self) -> Prediction:
        return self.test.predictions[self.plotted_model]

    @cached_property
    def candidate_columns(self) -> dict[str, np.ndarray]:
        """The candidates' fields as arrays, with "" or 0 for a hyperparameter that a model lacks."""
        defaults = dict.fromkeys(CANDIDATE_COLUMNS, "") | {"k": 0}
        return {
            key: np.array([getattr(candidate, key) or default for candidate in self.cv_results.candidates])
            for key, default in defaults.items()
        }

    @cached_property
    def per_class(self) -> list[dict[str, Any]]:
        """The test scores of each model and class."""
        return [
            record
            for model, prediction in self.test.predictions.items()
            for record in score_classes(model, self.test_target, prediction, self.plan.metadata.classes)
        ]


def score_classes(
    model: str, target: np.ndarray, prediction: Prediction, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return a record of each class's counts and one-vs-rest scores. There are none in regression."""
    if not classes:
        return []
    statistics = ScoreStatistics(target, prediction, len(classes))
    with np.errstate(all="ignore"):
        scores = {score: getattr(statistics, score).ravel() for score in PER_CLASS_SCORES}
    n_actual = statistics.class_counts.ravel()
    n_predicted = (statistics.true_positives + statistics.false_positives).ravel()
    return [
        {"model": model, "class": label, "rows": int(n_actual[i]), "predicted": int(n_predicted[i])}
        | {score: values[i] for score, values in scores.items()}
        for i, label in enumerate(classes)
    ]


def refit_and_test(
    dataset: Dataset,
    splits: Splits,
    plan: Plan,
    cv_results: CVResults,
    selection: Selection,
    outer_holdouts: list[Holdout],
    threads: int | None,
) -> ExperimentResults:
    """Refit the best candidates and test them. Under nested cross-validation, ``outer_holdouts`` are the test."""
    saved_names = plan.grid.selectable_models
    saved_selection = replace(selection, best={name: selection.best[name] for name in saved_names})
    fit_saved_model = partial(fit_final_model, dataset, splits, plan, cv_results, saved_selection)
    if outer_holdouts:
        saved = model = fit_saved_model(None, threads)
        holdouts = outer_holdouts
    else:
        model, holdout = evaluate_holdout(dataset, splits, plan, cv_results, selection, threads)
        saved = fit_saved_model(holdout, threads) if plan.fits_all_rows else model
        holdouts = [holdout]
    test = _score_holdouts(holdouts, dataset, splits, plan, selection)
    unseen_group_scores = {
        name: score_unseen_groups(groups, dataset, splits, model.candidates[selection.selected], plan, threads)
        for name, groups in dataset.dependence.alternative_groupings.items()
    }
    saved = replace(saved.select_models(saved_names), settings=_build_evaluation_settings(dataset, plan))
    return ExperimentResults(
        dataset, splits, plan, cv_results, selection, model, saved, test, unseen_group_scores, threads
    )


def _build_evaluation_settings(dataset: Dataset, plan: Plan) -> EvaluationSettings:
    return EvaluationSettings(
        score=plan.score,
        positive=plan.positive,
        rare_classes=plan.scoring.rare_classes,
        miss_cost=plan.scoring.miss_cost,
        greater_is_better=plan.config.selection.greater_is_better,
        group_column=dataset.dependence.group_column,
        group_type=dataset.dependence.group_type,
        spatial_blocks=plan.config.data.spatial_blocks,
        subgroups=tuple(dataset.source.subgroups),
        seed=plan.config.split.seed,
    )


def _score_holdouts(
    holdouts: list[Holdout], dataset: Dataset, splits: Splits, plan: Plan, selection: Selection
) -> TestResults:
    grid = plan.grid
    holdout_rows = [holdout.rows for holdout in holdouts]
    rows = np.sort(np.concatenate(holdout_rows))
    predictions = {
        name: merge_predictions([holdout.predictions[name] for holdout in holdouts], holdout_rows)
        for name in grid.models
    }
    reported = SELECTED if plan.n_outer_folds else selection.selected
    if plan.n_outer_folds:
        predictions[SELECTED] = merge_predictions(_get_selected_predictions(holdouts), holdout_rows)
    bootstrap = _make_bootstrap(dataset, splits, plan, rows)
    residuals = {} if plan.n_outer_folds else selection.residuals  # A nested test already has every row.
    scores = {name: bootstrap.resample_scores(predictions[name], residuals.get(name)) for name in predictions}

    def compare(model: str, other: str) -> np.ndarray:
        return build_difference_table(scores[model], scores[other])

    return TestResults(
        rows=rows,
        reported_model=reported,
        holdouts=holdouts,
        predictions={name: prediction.select_weighting(0) for name, prediction in predictions.items()},
        scores={name: build_interval_table(scores[name]) for name in predictions},
        unweighted=plan.scoring.compute_scores(dataset.target[rows], predictions[reported])[-1, :, 0],
        differences={
            name: {other: compare(name, other) for other in grid.get_compared_models(name)}
            for name in grid.neighbor_models
        },
        differences_from_reported={other: compare(reported, other) for other in grid.models if other != reported},
        replicates={name: scores[name][plan.score] for name in predictions},
        n_blocks=bootstrap.n_blocks,
        n_replicates=bootstrap.n_replicates,
    )


def _make_bootstrap(dataset: Dataset, splits: Splits, plan: Plan, test_rows: np.ndarray) -> BlockBootstrap:
    blocks = dataset.assign_blocks(test_rows)
    return BlockBootstrap(plan.scoring, dataset.target[test_rows], blocks, splits.seed, bool(plan.n_outer_folds))


def _get_selected_predictions(holdouts: list[Holdout]) -> list[Prediction]:
    """Return the predictions of each outer fold's selected model, all with the same number of class weightings."""
    predictions = [holdout.predictions[holdout.selected] for holdout in holdouts]
    weightings = [0, -1] if any(len(prediction.predicted) > 1 for prediction in predictions) else [0]
    return [replace(prediction, predicted=prediction.predicted[weightings]) for prediction in predictions]
