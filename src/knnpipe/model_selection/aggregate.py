"""Aggregate the scores of the cross-validation runs over folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from knnpipe.model_selection.cross_validation import RunResult
from knnpipe.model_selection.parameter_grid import FoldJob
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.probability_scale import apply_thresholds
from knnpipe.model_selection.threshold_tuning import (
    FoldProbabilities,
    PooledProbabilities,
    TunedThreshold,
    choose_max_miss_rate,
    rescore_at_threshold,
)
from knnpipe.model_selection.thresholds import get_threshold_weighting
from knnpipe.models.base import Candidate
from knnpipe.models.prediction import Prediction
from knnpipe.notices import Notice
from knnpipe.utils.moments import compute_nanmean, compute_nanstd
from knnpipe.utils.tables import escape_csv_field

CANDIDATE_COLUMNS = ["model", "scaling", "metric", "weights", "k"]
type RunLoader = Callable[[FoldJob], list[RunResult]]


@dataclass(frozen=True)
class CVResults:
    """The cross-validation scores of every candidate. Statistics ignore the folds where a score is NaN."""

    candidates: list[Candidate]
    scores: np.ndarray  # (n_candidates, n_folds, n_scores)
    mean: np.ndarray  # (n_candidates, n_scores), as are the next three.
    sd: np.ndarray
    training_mean: np.ndarray
    training_sd: np.ndarray
    # Element [c, i, j] is candidate c's mean of score j, under the class weighting that score i would select.
    mean_by_selection_score: np.ndarray
    notes: list[Notice]
    thresholds: list[TunedThreshold]  # By candidate. Empty unless the threshold is tuned.

    @property
    def sensitivity_deficits(self) -> np.ndarray:
        """(n_candidates,) positive for a candidate that cannot meet ``min_sensitivity``, and otherwise 0."""
        return np.array([tuned.sensitivity_deficit for tuned in self.thresholds] or [0.0] * len(self.candidates))

    def get_fold_candidate(self, index: int, fold: int, plan: Plan) -> Candidate:
        """Return a candidate with the threshold at which it was scored in ``fold``."""
        if not self.thresholds:
            return self.candidates[index]
        return set_threshold(self.candidates[index], self.thresholds[index].fold_values[fold].item(), plan)

    def apply_fold_thresholds(self, index: int, prediction: Prediction, folds: np.ndarray, plan: Plan) -> Prediction:
        """Return a candidate's out-of-fold ``prediction`` at its tuned thresholds. ``folds`` has each row's fold."""
        if not self.thresholds:
            return prediction
        thresholds = self.thresholds[index].fold_values[folds]
        return apply_thresholds(prediction, thresholds, plan.scoring.n_classes, plan.positive)


def set_threshold(candidate: Candidate, threshold: float, plan: Plan) -> Candidate:
    """Return a copy of ``candidate`` that predicts with ``threshold``."""
    return replace(candidate, class_weighting=get_threshold_weighting(threshold, plan.scoring.n_classes, plan.positive))


def should_tune_class_weights(plan: Plan, score: str) -> bool:
    """Return whether selecting by ``score`` also selects the class weighting."""
    config = plan.config.selection
    return config.balance and not config.threshold_criterion and score in plan.selection_score.class_weight_objectives


def aggregate_runs(load_runs: RunLoader, plan: Plan) -> CVResults:
    """Collect the scores of all runs in ``plan``, with each candidate at its best class weighting or threshold."""
    fold_scores: dict[Candidate, dict[int, np.ndarray]] = {}
    notes = {}
    for job in plan.grid.fold_jobs:
        for run in load_runs(job):
            fold_scores.setdefault(run.candidate, {})[job.fold] = np.array([run.validation, run.training])
            notes[run.candidate.model] = run.notice

    thresholds = _tune_thresholds(list(fold_scores), load_runs, plan) if plan.scoring.tunes_threshold else {}
    candidates = []
    selected_scores = []
    mean_by_selection_score = []
    for candidate, by_fold in fold_scores.items():
        # The shape is (n_folds, 2, n_weightings, n_scores), where axis 1 is validation and training.
        all_scores = np.array([by_fold[fold] for fold in range(plan.n_folds)])
        if tuned := thresholds.get(candidate):
            _rescore_folds(all_scores[:, :, 0], _load_probabilities(candidate, load_runs, plan), tuned, plan)
        mean_scores = compute_nanmean(all_scores[:, 0], axis=0)
        weighting_indices = _select_class_weightings(mean_scores, plan)
        weighting_index = weighting_indices[plan.score_index]
        weighted = replace(candidate, class_weighting=plan.scoring.class_weightings[weighting_index])
        candidates.append(set_threshold(candidate, tuned.value, plan) if tuned else weighted)
        selected_scores.append(all_scores[:, :, weighting_index])
        mean_by_selection_score.append(mean_scores[weighting_indices])

    scores, training_scores = np.moveaxis(np.array(selected_scores), 2, 0)
    return CVResults(
        candidates=candidates,
        scores=scores,
        mean=compute_nanmean(scores, axis=1),
        sd=compute_nanstd(scores, axis=1),
        training_mean=compute_nanmean(training_scores, axis=1),
        training_sd=compute_nanstd(training_scores, axis=1),
        mean_by_selection_score=np.array(mean_by_selection_score),
        notes=list(filter(None, notes.values())),
        thresholds=list(thresholds.values()),
    )


def _select_class_weightings(mean_scores: np.ndarray, plan: Plan) -> np.ndarray:
    """Return the index of the weighting that each score would select. ``mean_scores`` is (n_weightings, n_scores)."""
    names = plan.scoring.names
    indices = np.zeros(len(names), int)
    for score, objective in plan.selection_score.class_weight_objectives.items():
        if score in names and should_tune_class_weights(plan, score):
            signed_scores = plan.scoring.get_score(objective).sign * mean_scores[:, names.index(objective)]
            signed_scores = np.nan_to_num(signed_scores, nan=-np.inf)
            indices[names.index(score)] = signed_scores.round(12).argmax()  # A tie selects the weakest weighting.
    return indices


def load_candidate_run(candidate: Candidate, fold: int, load_runs: RunLoader) -> RunResult:
    runs = load_runs(FoldJob.from_candidate(candidate, fold))
    return next(run for run in runs if run.candidate.weights == candidate.weights)


def _load_probabilities(candidate: Candidate, load_runs: RunLoader, plan: Plan) -> list[FoldProbabilities]:
    runs = (load_candidate_run(candidate, fold, load_runs) for fold in range(plan.n_folds))
    return [run.probabilities for run in runs if run.probabilities]


def _tune_thresholds(candidates: list[Candidate], load_runs: RunLoader, plan: Plan) -> dict[Candidate, TunedThreshold]:
    """Return each candidate's threshold. Only one candidate's predictions are in memory at a time."""

    def pool_folds(candidate: Candidate) -> PooledProbabilities:
        folds = _load_probabilities(candidate, load_runs, plan)
        return PooledProbabilities.from_folds(candidate.model, folds, plan.positive)

    config = plan.config.selection
    if config.miss_cost:
        return {candidate: pool_folds(candidate).minimize_cost(config.miss_cost) for candidate in candidates}
    assert config.min_sensitivity
    groups = np.concatenate([fold.positive_groups for fold in _load_probabilities(candidates[0], load_runs, plan)])
    selectable = (pool_folds(candidate) for candidate in candidates if candidate.model in plan.grid.selectable_models)
    max_miss_rate = choose_max_miss_rate(selectable, groups, config.min_sensitivity)
    return {candidate: pool_folds(candidate).limit_miss_rate(max_miss_rate) for candidate in candidates}


def _rescore_folds(scores: np.ndarray, folds: list[FoldProbabilities], tuned: TunedThreshold, plan: Plan) -> None:
    """Overwrite the validation and training ``scores``, of shape (n_folds, 2, n_scores), with those at ``tuned``."""
    for fold_scores, fold, threshold in zip(scores, folds, tuned.fold_values, strict=True):
        for index, table in enumerate((fold.validation, fold.training)):
            fold_scores[index] = rescore_at_threshold(fold_scores[index], table, threshold, plan.scoring)


def _build_candidate_table(candidates: list[Candidate], n_repeats: int) -> pd.DataFrame:
    columns = {
        name: pd.array([getattr(candidate, name) for candidate in candidates], "Int64" if name == "k" else "str")
        for name in CANDIDATE_COLUMNS
    }
    return pd.DataFrame({name: column.repeat(n_repeats) for name, column in columns.items()})


def build_cv_runs_table(cv_results: CVResults, plan: Plan) -> pd.DataFrame:
    """Return ``cv_runs.csv``, with one row per candidate, fold and score."""
    n_candidates, n_folds, n_scores = cv_results.scores.shape
    return _build_candidate_table(cv_results.candidates, n_folds * n_scores).assign(
        fold=np.tile(np.repeat(plan.metadata.fold_labels, n_scores), n_candidates),
        score=np.tile(plan.scoring.names, n_candidates * n_folds),
        value=cv_results.scores.ravel(),
    )


def format_run_scores(runs: Sequence[RunResult], fold: int, plan: Plan) -> str:
    """Return the validation scores of one job as CSV, with the columns of ``cv_runs.csv``.

    The class weighting is selected over all folds, so these are the scores under the most uniform one.
    """
    weightings = plan.scoring.class_weightings
    weighting_index = min(range(len(weightings)), key=lambda index: np.ptp(weightings[index]))
    fold_label = plan.metadata.fold_labels[fold] if fold < plan.n_folds else fold
    rows: list[list[object]] = [[*CANDIDATE_COLUMNS, "fold", "score", "value"]]
    for run in runs:
        candidate = [getattr(run.candidate, name) or "" for name in CANDIDATE_COLUMNS]
        for score, value in zip(plan.scoring.names, run.validation[weighting_index].tolist(), strict=True):
            rows.append([*candidate, fold_label, score, "" if np.isnan(value) else value])
    return "".join(",".join(escape_csv_field(str(value)) for value in row) + "\n" for row in rows)


def build_cv_summary_table(cv_results: CVResults, plan: Plan) -> pd.DataFrame:
    """Return ``cv_summary.csv``, with one row per candidate and score."""
    n_candidates, n_scores = cv_results.mean.shape
    return _build_candidate_table(cv_results.candidates, n_scores).assign(
        score=np.tile(plan.scoring.names, n_candidates),
        mean=cv_results.mean.ravel(),
        sd=cv_results.sd.ravel(),
        n_folds=(~np.isnan(cv_results.scores)).sum(axis=1).ravel(),
        train_mean=cv_results.training_mean.ravel(),
    )
