"""Select the best candidate of each model and the best model, and estimate the selection bias.

A *signed score* is a score multiplied by its sign, so that greater is always better. The selection bias is
estimated by bootstrap bias-corrected cross-validation (Tsamardinos, Greasidou and Borboudakis, 2018).
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.errors import SettingsError
from knnpipe.inference.conformal import ConformalCalibration, fit_conformal_calibration
from knnpipe.model_selection.aggregate import CVResults, RunLoader, load_candidate_run, should_tune_class_weights
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.splits import Splits
from knnpipe.model_selection.thresholds import SCORE_TOLERANCE
from knnpipe.models import KNN, get_model_info
from knnpipe.models.base import Candidate
from knnpipe.models.prediction import Prediction, compute_class_weights, concatenate_predictions
from knnpipe.notices import Notice
from knnpipe.scoring.bootstrap import draw_bootstrap
from knnpipe.scoring.intervals import ValidationResiduals
from knnpipe.scoring.scores import SCORES, SINGLE_CLASS_RATES
from knnpipe.scoring.statistics import BootstrapWeights
from knnpipe.utils.moments import compute_std

_N_REPLICATES = 200
_N_USER_SCORE_REPLICATES = 50  # A user's score takes one Python call per candidate and replicate.
_MAX_BOOTSTRAP_ROWS = 3000


@dataclass(frozen=True)
class Selection:
    best: dict[str, int]  # For each model, the index of its best candidate in `CVResults.candidates`.
    selected: str
    best_neighbor_model: str
    is_within_one_se: np.ndarray  # Marks the k-NN candidates within one standard error of their model's best.
    corrected_score: float | None  # The selected candidate's validation score, corrected for selection bias.
    calibrations: list[dict[str, ConformalCalibration]]  # By forecast step, then by model.
    out_of_fold: OutOfFold  # The selected candidate's.
    residuals: dict[str, ValidationResiduals]  # Of each model's best candidate. Empty in classification.
    notices: list[Notice]


class OutOfFold(NamedTuple):
    """A candidate's predictions of the sampled validation rows, under every class weighting."""

    rows: np.ndarray
    prediction: Prediction
    weighting_index: int  # The index of the candidate's own class weighting.

    def get_probabilities(self, class_index: int) -> np.ndarray:
        """Return the probabilities of one class, in row order."""
        return self.prediction.get_class_probability(np.full(len(self.rows), class_index))[np.argsort(self.rows)]

    def get_residuals(self, dataset: Dataset) -> ValidationResiduals:
        residuals = dataset.target[self.rows] - self.prediction.predicted[0]
        return ValidationResiduals(residuals, dataset.assign_blocks(self.rows))


class _Bootstrap(NamedTuple):
    """The signed scores of the candidates on shared bootstrap replicates."""

    in_bag: dict[int, np.ndarray]  # By candidate index, of shape (n_weightings, n_replicates).
    on_sample: dict[int, float]  # By candidate index, on the whole sample that is resampled.
    score_out_of_bag: Callable[[int, np.ndarray], np.ndarray]  # As `in_bag`, for a candidate and a mask of replicates.
    sample_fraction: float  # The size of the sample, as a fraction of the validation rows.


def select_best_candidate(
    candidates: list[Candidate], signed_scores: np.ndarray, min_score: float | None = None
) -> int:
    """Return the index of the candidate with the largest K among those whose signed score is at least ``min_score``.

    By default, ``min_score`` admits only the candidates that are tied with the best.
    """
    if min_score is None:
        min_score = _get_tie_threshold(signed_scores)

    def get_sort_key(index: int) -> tuple[int, float]:
        # Rounding resolves a tie in favor of the first candidate.
        return candidates[index].k or 0, float(f"{signed_scores[index]:.12g}")

    return max(np.flatnonzero(signed_scores >= min_score).tolist(), key=get_sort_key)


def _get_tie_threshold(signed_scores: np.ndarray) -> float:
    """Return the lowest signed score that counts as tied with the best."""
    best_score = np.nanmax(signed_scores)
    return best_score - SCORE_TOLERANCE * abs(best_score)


def compute_signed_scores(cv_results: CVResults, plan: Plan, score: str, models: Collection[str]) -> np.ndarray:
    """Return the signed mean of ``score``, of shape (n_candidates,), with NaN for ineligible candidates.

    A candidate is eligible if its model is in ``models``. A constant classifier would maximize a one-sided score,
    so there its skill (balanced accuracy above chance) must also be at least half of the best skill.
    A user's score must be defined in as many folds as for any plain k-NN candidate, so that means are comparable.
    Under ``min_sensitivity``, only the candidates that meet it are eligible or, if none does, those that come closest.
    """
    names = plan.scoring.names
    mean_scores = cv_results.mean_by_selection_score[:, names.index(score)]
    is_eligible = np.array([candidate.model in models for candidate in cv_results.candidates])
    if score not in SCORES:
        n_defined_folds = (~np.isnan(cv_results.scores[:, :, names.index(score)])).sum(axis=1)
        is_knn = [candidate.model == KNN for candidate in cv_results.candidates]
        is_eligible &= n_defined_folds >= n_defined_folds[is_knn].max()
    deficits = cv_results.sensitivity_deficits
    is_eligible &= deficits <= deficits[is_eligible].min(initial=1)
    if score in SINGLE_CLASS_RATES and plan.positive >= 0 and not plan.config.selection.min_sensitivity:
        skill = np.nan_to_num(mean_scores[:, names.index("balanced_accuracy")] - 0.5)
        best_skill = skill[is_eligible].max()
        is_eligible &= skill >= min(best_skill / 2, best_skill)
    return np.where(is_eligible, plan.scoring.get_score(score).sign * mean_scores[:, names.index(score)], np.nan)


def _select_model_candidate(candidates: list[Candidate], signed_scores: np.ndarray, model: str, plan: Plan) -> int:
    """Return the index of the best candidate of ``model``. Only plain k-NN must have an eligible one."""
    if not np.isnan(signed_scores).all():
        return select_best_candidate(candidates, signed_scores)
    if model == KNN:
        raise SettingsError(
            f"score {plan.score!r} is undefined in every fold, for every k-NN candidate: it is NaN or infinite, or"
            " it fails on a constant y_true or y_pred. Correct the function, or choose another score."
        )
    return [candidate.model for candidate in candidates].index(model)


def _select_best_model(cv_results: CVResults, plan: Plan, best: Mapping[str, int], models: list[str]) -> str:
    """Return the best of ``models``, comparing each at its candidate in ``best``."""
    signed_scores = compute_signed_scores(cv_results, plan, plan.score, models)[[best[model] for model in models]]
    if np.isnan(signed_scores).all():
        return KNN
    min_score = _get_tie_threshold(signed_scores)
    tied_models = [model for model, value in zip(models, signed_scores, strict=True) if value >= min_score]
    return min(tied_models, key=lambda model: get_model_info(model).precedence)


def select_models(
    cv_results: CVResults, load_runs: RunLoader, dataset: Dataset, splits: Splits, plan: Plan
) -> Selection:
    """Select the best candidate of each model and the best model, and calibrate their prediction intervals."""
    grid = plan.grid
    candidates = cv_results.candidates
    signed_scores = {model: compute_signed_scores(cv_results, plan, plan.score, [model]) for model in grid.models}
    best = {model: _select_model_candidate(candidates, scores, model, plan) for model, scores in signed_scores.items()}
    selected = _select_best_model(cv_results, plan, best, grid.selectable_models)
    best_neighbor_model = _select_best_model(cv_results, plan, best, grid.neighbor_models)
    best_score = signed_scores[selected][best[selected]]

    is_ineligible = np.isnan([signed_scores[model] for model in grid.selectable_models]).all(axis=0)
    eligible = np.flatnonzero(~is_ineligible).tolist()
    load_out_of_fold = partial(_load_out_of_fold, cv_results, load_runs, splits, plan)
    bootstrap = _bootstrap_candidates(eligible, load_out_of_fold, dataset, splits, plan)

    margins = {}  # By model, how far the rule lets a larger K fall below the best score.
    is_within_one_se = np.zeros(len(candidates), bool)
    for model in grid.neighbor_models:
        if best[model] not in eligible:
            continue
        standard_error = _estimate_standard_error(cv_results, best[model], bootstrap, plan)
        min_score = signed_scores[model][best[model]] - standard_error - SCORE_TOLERANCE * abs(best_score)
        is_within_one_se |= signed_scores[model] >= min_score
        if plan.config.selection.rule == "one_se":
            best[model] = select_best_candidate(candidates, signed_scores[model], min_score)
            margins[model] = standard_error
    deficits = cv_results.sensitivity_deficits
    competitors = {index: candidates[index] for index in eligible if deficits[index] <= deficits[best[selected]]}
    selected_score = signed_scores[selected][best[selected]]
    corrected_score = _correct_selection_bias(bootstrap, competitors, margins, best[selected], selected_score)

    out_of_fold = {model: load_out_of_fold(index) for model, index in best.items()}
    calibrations = [
        {model: _calibrate_step(candidates[best[model]], out_of_fold[model], dataset, splits, step) for model in best}
        for step in range(1, dataset.schema.n_steps + 1)
    ]
    sign = plan.scoring.get_score(plan.score).sign
    return Selection(
        best=best,
        selected=selected,
        best_neighbor_model=best_neighbor_model,
        is_within_one_se=is_within_one_se,
        corrected_score=None if corrected_score is None else sign * corrected_score,
        calibrations=calibrations,
        out_of_fold=out_of_fold[selected],
        residuals={}
        if dataset.schema.classes
        else {model: out_of_fold[model].get_residuals(dataset) for model in best},
        notices=_check_undefined_folds(cv_results, plan),
    )


def _load_out_of_fold(cv_results: CVResults, load_runs: RunLoader, splits: Splits, plan: Plan, index: int) -> OutOfFold:
    """Concatenate the predictions of candidate ``index`` that are stored for the folds of the first repeat."""
    candidate = cv_results.candidates[index]
    runs = [load_candidate_run(candidate, fold, load_runs) for fold in range(splits.folds_per_repeat)]
    rows = np.concatenate([run.sample_rows for run in runs])
    prediction = concatenate_predictions([run.sample for run in runs])
    prediction = cv_results.apply_fold_thresholds(index, prediction, splits.assignment[0, rows], plan)
    # There is only one weighting under a threshold, and for the dummy, which ignores the others.
    is_weighted = len(prediction.predicted) > 1
    weighting_index = plan.scoring.class_weightings.index(candidate.class_weighting) if is_weighted else 0
    return OutOfFold(rows, prediction, weighting_index)


def _bootstrap_candidates(
    indices: list[int], load_out_of_fold: Callable[[int], OutOfFold], dataset: Dataset, splits: Splits, plan: Plan
) -> _Bootstrap:
    """Score the out-of-fold predictions of the candidates ``indices`` on shared bootstrap replicates."""
    rows = splits.sample_rows(np.flatnonzero(splits.is_sampled), _MAX_BOOTSTRAP_ROWS)
    n_replicates = _N_USER_SCORE_REPLICATES if plan.scoring.user_score else _N_REPLICATES
    blocks, counts = draw_bootstrap(dataset.assign_blocks(rows), n_replicates, np.random.default_rng(splits.seed))
    row_blocks = np.full(len(dataset.target), -1, np.int32)
    row_blocks[rows] = blocks
    selects_weighting = should_tune_class_weights(plan, plan.score) and plan.score not in SINGLE_CLASS_RATES

    def score_replicates(index: int, weights: np.ndarray) -> np.ndarray:
        """Return a candidate's signed scores, of shape (n_weightings, n_columns), for each column of ``weights``."""
        predicted_rows, prediction, weighting_index = load_out_of_fold(index)
        if not selects_weighting:
            prediction = prediction.select_weighting(weighting_index)
        is_sampled = row_blocks[predicted_rows] >= 0
        sampled_rows = predicted_rows[is_sampled]
        bootstrap = BootstrapWeights(row_blocks[sampled_rows], weights)
        target = dataset.target[sampled_rows]
        scores = plan.scoring.compute_scores(target, prediction.filter_rows(is_sampled), [plan.score], bootstrap)
        return plan.scoring.get_score(plan.score).sign * scores[:, 0]

    weights = np.hstack([counts, np.ones((len(counts), 1))])  # The last column is the whole sample.
    signed_scores = {index: score_replicates(index, weights) for index in indices}
    return _Bootstrap(
        in_bag={index: scores[:, :-1] for index, scores in signed_scores.items()},
        on_sample={index: np.fmax.reduce(scores[:, -1]) for index, scores in signed_scores.items()},
        score_out_of_bag=lambda index, mask: score_replicates(index, 1.0 * (mask & (counts == 0))),
        sample_fraction=len(rows) / np.count_nonzero(splits.assignment[0] >= 0),
    )


def _repeat_selection(
    bootstrap: _Bootstrap, candidates: Mapping[int, Candidate], margins: Mapping[str, float]
) -> np.ndarray:
    """Return the candidate index and the weighting index that each replicate selects, as (2, n_replicates)."""
    # Each row of `scores` is one candidate under one class weighting.
    scores = np.nan_to_num(np.vstack([bootstrap.in_bag[index] for index in candidates]), nan=-np.inf)
    keys = np.array([(index, row) for index in candidates for row in range(len(bootstrap.in_bag[index]))])
    models = np.array([candidates[index].model for index in keys[:, 0]])
    k_values = np.array([[candidates[index].k or 0] for index in keys[:, 0]])
    selected = scores.argmax(axis=0)
    for model, margin in margins.items():
        is_within_margin = (models == model)[:, None] & (scores >= scores.max(axis=0) - margin)
        largest_k = np.lexsort((scores, k_values * is_within_margin), axis=0)[-1]
        selected = np.where(models[selected] == model, largest_k, selected)
    return keys[selected].T


def _correct_selection_bias(
    bootstrap: _Bootstrap, candidates: Mapping[int, Candidate], margins: Mapping[str, float], index: int, score: float
) -> float | None:
    """Return the mean out-of-bag signed score of the candidate that each replicate selects.

    ``index`` is the candidate that the validation rows selected. Its signed ``score`` caps the result.
    """
    indices, weightings = _repeat_selection(bootstrap, candidates, margins)
    out_of_bag = np.empty(len(indices))
    for selected in np.unique(indices).tolist():
        mask = indices == selected
        out_of_bag[mask] = bootstrap.score_out_of_bag(selected, mask)[weightings[mask], mask]
    if not np.isfinite(out_of_bag).any():
        return None
    corrected_score = out_of_bag[np.isfinite(out_of_bag)].mean()
    if bootstrap.sample_fraction < 1:
        # The bias is proportional to the standard error, so it is smaller on all rows than on the sample.
        on_sample = np.fmax.reduce([bootstrap.on_sample[other] for other in candidates])
        if candidates[index].model in margins:
            on_sample = bootstrap.on_sample[index]
        corrected_score = score - (on_sample - corrected_score) * bootstrap.sample_fraction**0.5
    return float(np.fmin(corrected_score, score))


def _estimate_standard_error(cv_results: CVResults, index: int, scores: _Bootstrap, plan: Plan) -> float:
    """Return the standard error of candidate ``index``, from the folds or, with only one fold, from the bootstrap."""
    n_folds = np.count_nonzero(~np.isnan(cv_results.scores[index, :, plan.score_index]))
    if n_folds > 1:
        return float(cv_results.sd[index, plan.score_index] / n_folds**0.5)
    replicates = scores.in_bag[index][0]
    replicates = replicates[np.isfinite(replicates)]
    return float(compute_std(replicates) * scores.sample_fraction**0.5) if len(replicates) else 0.0


def _calibrate_step(
    candidate: Candidate, out_of_fold: OutOfFold, dataset: Dataset, splits: Splits, step: int
) -> ConformalCalibration:
    class_counts = dataset.schema.count_classes(dataset.target[splits.non_test_rows])
    class_weights = compute_class_weights(class_counts, [candidate.class_weighting])[0]
    rows = dataset.select_step(out_of_fold.rows, step)
    prediction = out_of_fold.prediction.filter_rows(np.isin(out_of_fold.rows, rows))
    periods = None if dataset.times is None else splits.assignment[0, rows]
    return fit_conformal_calibration(prediction, dataset, rows, class_weights, periods)


def _check_undefined_folds(cv_results: CVResults, plan: Plan) -> list[Notice]:
    """Return a notice if the selection score of any candidate is NaN in any fold."""
    is_defined = ~np.isnan(cv_results.scores[:, :, plan.score_index])
    n_defined = int(is_defined.sum(axis=1).min())
    if n_defined == plan.n_folds:
        return []
    if plan.scoring.user_score:
        models = dict.fromkeys(cv_results.candidates[index].model for index in np.flatnonzero(~is_defined.all(axis=1)))
        return [Notice("user_score_undefined", score=plan.score, models=", ".join(models))]
    counts = {"defined_count": n_defined, "fold_count": plan.n_folds}
    cause, remedy = plan.metadata.undefined_cause, plan.metadata.leave_one_out_settings
    return [Notice("score_undefined", score=plan.score, **counts, cause=cause, remedy=remedy)]
