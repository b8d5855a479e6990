"""Compute the `Summary` of an experiment from its results. This module must not import the plots or the pages."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from knnpipe.config.external import describe_estimator
from knnpipe.datasets.dataset import Dataset
from knnpipe.datasets.schema import Schema
from knnpipe.forecasting.lag_features import ForecastSchema
from knnpipe.inference.conformal import COVERAGE_LEVELS
from knnpipe.inspection.results import InspectedResults
from knnpipe.model_selection.aggregate import should_tune_class_weights
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.selection import compute_signed_scores, select_best_candidate
from knnpipe.model_selection.splits import Splits
from knnpipe.model_selection.thresholds import SCORE_TOLERANCE, tabulate_thresholds
from knnpipe.models import KNN, SELECTED
from knnpipe.models.base import Candidate
from knnpipe.models.dummy import DummyModel
from knnpipe.notices import select_notices
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.report import summary as records
from knnpipe.report.checks import check_results
from knnpipe.report.conclusion import build_conclusion
from knnpipe.report.summarize_data import summarize_data
from knnpipe.scoring.scores import SINGLE_CLASS_RATES
from knnpipe.utils.storage import validate_as

# These two limit the size of summary.json.
_MAX_FEATURE_WEIGHTS = 40
# Distributions are computed on a sample, so that a large table is summarized quickly.


def summarize_results(results: InspectedResults) -> records.Summary:
    """Return the summary of an experiment, including its rendered conclusion and notices."""
    truncation_notes = {
        model: note for holdout in results.test.holdouts for model, note in holdout.truncation_notes.items()
    }
    target, features, row_counts = summarize_data(results)
    user_score = results.plan.scoring.user_score
    summary = records.Summary(
        score=results.plan.score,
        target=target,
        features=features,
        row_counts=row_counts,
        split=summarize_split(*results.first_step, results.plan),
        forecast=_summarize_forecast(results.dataset.schema),
        grid=_summarize_grid(results),
        selection=_summarize_selection(results),
        test=_summarize_test(results),
        nested=_summarize_nested(results) if results.plan.n_outer_folds else None,
        threshold=_summarize_threshold(results),
        fit=_summarize_fit(results, list(truncation_notes)),
        messages=records.Messages([], [], 0),
        greater_is_better=user_score.greater_is_better if user_score else None,
    )
    # The round trip converts NumPy scalars to Python's, and NaN and infinity to None.
    content = TypeAdapter(Any).dump_python(summary, mode="json", fallback=np.generic.item)
    summary = validate_as(content, records.Summary)

    data_notices = [*results.dataset.source.notices, *results.plan.metadata.warnings, *results.selection.notices]
    result_notices = check_results(summary, results)
    all_notices = [*data_notices, *result_notices]
    warnings = select_notices(all_notices, "warning")
    notes = [
        *select_notices(data_notices, "note"),
        *results.cv_results.notes,
        *truncation_notes.values(),
        *select_notices(result_notices, "note"),
    ]
    conclusion = build_conclusion(summary, select_notices(all_notices, "critical"))
    return replace(summary, messages=records.Messages(conclusion, list(map(str, [*warnings, *notes])), len(warnings)))


def summarize_split(dataset: Dataset, splits: Splits, plan: Plan) -> records.SplitSummary:
    """Return how ``splits`` assigns the rows of ``dataset``. It needs no fitted model."""
    dependence = dataset.dependence
    return records.SplitSummary(
        splitter_name=splits.splitter_name,
        n_folds=splits.folds_per_repeat,
        n_repeats=len(splits.assignment),
        n_outer_folds=plan.n_outer_folds,
        seed=plan.config.split.seed,
        time_column=dataset.schema.time.name if dataset.schema.time else None,
        group_column=dependence.group_column,
        group_type=dependence.group_type,
        has_implicit_groups=dataset.groups is not None and dependence.group_column is None,
        spatial_blocks=plan.config.data.spatial_blocks,
        is_inferred=dependence.is_inferred,
        has_predefined_test=dataset.predefined.partitions is not None,
        has_predefined_folds=dataset.predefined.folds is not None,
        external_splitter=splits.external_splitter,
    )


def _summarize_forecast(schema: Schema) -> records.ForecastSummary:
    if not isinstance(schema, ForecastSchema):
        return records.ForecastSummary(n_lags=0, n_steps=1, series_name=None, n_series=1, known_ahead=[], cycles=[])
    return records.ForecastSummary(
        n_lags=schema.lags,
        n_steps=schema.n_steps,
        series_name=schema.series_name if schema.series else None,
        n_series=len(schema.series[0].levels) if schema.series else 1,
        known_ahead=list(schema.known_ahead),
        cycles=list(schema.calendar.cycles),
    )


def _summarize_grid(results: InspectedResults) -> records.GridSummary:
    plan = results.plan
    distances = [distance for distance in plan.grid.distances if distance.model == KNN]
    powers = [weighting for weighting in plan.scoring.class_weightings if not isinstance(weighting, tuple)]
    return records.GridSummary(
        k_values={model: plan.grid.get_k_values(model) for model in plan.grid.neighbor_models},
        scalings=list(dict.fromkeys(distance.scaling for distance in distances)),
        metrics=list(dict.fromkeys(distance.metric for distance in distances)),
        weights=list(plan.config.grid.weights),
        selection_rule=plan.config.selection.rule,
        n_candidates=len(results.cv_results.candidates),
        class_weight_powers=powers if len(powers) > 1 and should_tune_class_weights(plan, plan.score) else [],
        external_estimators={
            name: describe_estimator(name, bool(results.dataset.schema.classes))
            for name in plan.config.grid.compare_with
        },
    )


def _summarize_selection(results: InspectedResults) -> records.SelectionSummary:
    selection = results.selection
    cv_results = results.cv_results
    score_index = results.plan.score_index
    best = {model: results.get_best_candidate(model) for model in selection.best}
    is_best_neighbor_model = results.candidate_columns["model"] == selection.best_neighbor_model
    return records.SelectionSummary(
        selected_model=selection.selected,
        best_neighbor_model=selection.best_neighbor_model,
        best_candidates={model: _drop_class_weighting(candidate) for model, candidate in best.items()},
        class_weight_powers={
            # A tuple holds the class weights of a decision threshold.
            model: 0.0 if isinstance(candidate.class_weighting, tuple) else candidate.class_weighting
            for model, candidate in best.items()
        },
        validation_scores={
            model: records.FoldStatistics(cv_results.mean[index, score_index], cv_results.sd[index, score_index])
            for model, index in selection.best.items()
        },
        training_scores=_key_by_score_name(results.training_scores, results.plan),
        corrected_score=selection.corrected_score,
        n_within_one_se=int(selection.is_within_one_se[is_best_neighbor_model].sum()),
        best_by_score=_find_best_by_score(results),
        best_knn_by_score=_find_best_knn_by_score(results),
        unseen_group_scores=[records.UnseenGroupScore(*item) for item in results.unseen_group_scores.items()],
    )


def _drop_class_weighting(candidate: Candidate) -> Candidate:
    return replace(candidate, class_weighting=0.0)


def _find_best_knn_by_score(results: InspectedResults) -> dict[str, records.ScoredCandidate]:
    """Return the plain k-NN candidate that each score would have selected."""
    cv_results = results.cv_results
    best = {}
    for score_index, score in enumerate(results.plan.scoring.names):
        signed_scores = compute_signed_scores(cv_results, results.plan, score, [KNN])
        if not np.isnan(signed_scores).all():
            index = select_best_candidate(cv_results.candidates, signed_scores)
            mean_score = cv_results.mean_by_selection_score[index, score_index, score_index]
            best[score] = records.ScoredCandidate(_drop_class_weighting(cv_results.candidates[index]), mean_score)
    return best


def _find_best_by_score(results: InspectedResults) -> dict[str, records.ScoredCandidate]:
    """Return the best candidate by each score, under this run's class weights. The selected one wins a tie."""
    cv_results = results.cv_results
    selected_index = results.selection.best[results.selection.selected]
    best = {}
    for score_index, score in enumerate(results.plan.scoring.names):
        signed_scores = results.plan.scoring.get_score(score).sign * cv_results.mean[:, score_index]
        if score in SINGLE_CLASS_RATES:  # A constant prediction makes these perfect.
            signed_scores[results.candidate_columns["model"] == "dummy"] = np.nan
        if not np.isnan(signed_scores).all():
            index = select_best_candidate(cv_results.candidates, signed_scores)
            if np.isclose(signed_scores[selected_index], signed_scores[index], rtol=SCORE_TOLERANCE, atol=0):
                index = selected_index
            candidate = _drop_class_weighting(cv_results.candidates[index])
            best[score] = records.ScoredCandidate(candidate, cv_results.mean[index, score_index])
    return best


def _key_by_score_name(by_model: dict[str, np.ndarray], plan: Plan, rows: int | slice = slice(None)) -> dict[str, Any]:
    """Return ``rows`` of each model's array, keyed by the score names that index its last axis."""
    return {
        model: dict(zip(plan.scoring.names, scores[rows].T.tolist(), strict=True))
        for model, scores in by_model.items()
        if model != SELECTED
    }


def _summarize_test(results: InspectedResults) -> records.TestSummary:
    test = results.test
    plan = results.plan
    return records.TestSummary(
        scores=_key_by_score_name(test.scores, plan, 0),
        intervals=_key_by_score_name(test.scores, plan, slice(1, None)),
        unweighted_scores=dict(zip(plan.scoring.names, test.unweighted, strict=True)),
        scores_by_step=results.scores_by_step,
        per_class=results.per_class,
        coverage={model: _compute_coverage(results, model) for model in results.selection.best},
        knn_differences=_key_by_score_name(test.differences[KNN], plan),
        learned_differences=_key_by_score_name(test.differences.get(LEARNED, {}), plan),
        reported_differences={
            model: differences[:, plan.score_index].tolist()
            for model, differences in test.differences_from_reported.items()
        },
        n_blocks=test.n_blocks,
        n_replicates=test.n_replicates,
        plotted_model=results.plotted_model,
    )


def _compute_coverage(results: InspectedResults, model: str) -> list[records.Coverage]:
    totals = np.sum([holdout.coverage[model] for holdout in results.test.holdouts], axis=0)
    return [
        records.Coverage(level, covered_count / row_count, total_size / row_count)
        for level, (row_count, covered_count, total_size) in zip(COVERAGE_LEVELS, totals, strict=True)
        if row_count > 0
    ]


def _summarize_nested(results: InspectedResults) -> records.NestedSummary:
    score_names = results.plan.scoring.names
    scores = results.test.scores[SELECTED]
    holdouts = results.test.holdouts
    return records.NestedSummary(
        scores=dict(zip(score_names, scores[0], strict=True)),
        intervals=dict(zip(score_names, scores[1:].T.tolist(), strict=True)),
        fold_candidates=[_drop_class_weighting(holdout.candidates[holdout.selected]) for holdout in holdouts],
        fold_scores=[results.score_subset(SELECTED, np.isin(results.test_rows, holdout.rows)) for holdout in holdouts],
    )


def _summarize_threshold(results: InspectedResults) -> records.ThresholdSummary:
    config = results.plan.config.selection
    criterion = {name: getattr(config, name)} if (name := config.threshold_criterion) else {}
    if results.threshold is None:
        return records.ThresholdSummary(None, criterion, [])
    is_positive = results.dataset.target[results.splits.is_sampled] == results.plan.positive
    alternatives = tabulate_thresholds(results.compute_validation_probabilities(), is_positive, results.threshold)
    return records.ThresholdSummary(results.threshold, criterion, alternatives)


def _summarize_fit(results: InspectedResults, truncated_models: list[str]) -> records.FitSummary:
    estimators = (estimator for step in results.model.by_step for estimator in step.estimators.values())
    dummy_rules = {estimator.strategy_ for estimator in estimators if isinstance(estimator, DummyModel)}
    learned = results.model.preprocessors.get(LEARNED)
    largest_weights = islice(results.feature_weights.items(), _MAX_FEATURE_WEIGHTS)
    return records.FitSummary(
        dummy_rule="best naive forecast at each step" if len(dummy_rules) > 1 else next(iter(dummy_rules), None),
        truncated_models=truncated_models,
        feature_weights={name: [weight.distance, weight.base] for name, weight in largest_weights},
        link_power=None if learned is None else learned.transformer.gam_.link_.power,
        shrinkage=None if learned is None else float(learned.transformer.shrinkage_),
    )
