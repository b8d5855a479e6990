"""Inspections of a finished experiment: the shared ones, the per-row and feature tables, and the score replicates."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from knnpipe.inference.prediction_table import build_prediction_columns, decode_target
from knnpipe.inspection.diagnostics import MAX_WEIGHTED_FEATURES
from knnpipe.inspection.outliers import (
    N_NEIGHBORS,
    OutlierScores,
    SearchLoader,
    compute_label_disagreement,
    compute_outlier_scores,
    iterate_neighbor_batches,
)
from knnpipe.inspection.partial_dependence import FeatureWeight, compute_feature_weights
from knnpipe.model_selection.cross_validation import Fold, predict_batch, predict_fold
from knnpipe.model_selection.results import ExperimentResults
from knnpipe.model_selection.splits import build_split_table
from knnpipe.models import KNN, NEIGHBOR_MODELS
from knnpipe.models.base import Samples
from knnpipe.models.prediction import Prediction, concatenate_predictions
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.scoring.intervals import ResampledScore
from knnpipe.utils.tables import Columns, build_columns

_MAX_FEATURE_WEIGHT_ROWS = 500


class InspectedResults(ExperimentResults):
    """Results with the inspections that several outputs share. Each is computed once, on first use."""

    @classmethod
    def from_results(cls, results: ExperimentResults) -> Self:
        return cls(**{field.name: getattr(results, field.name) for field in fields(results)})

    @cached_property
    def outliers(self) -> OutlierScores:
        return compute_outlier_scores(*self.first_step, self.threads)

    @cached_property
    def feature_weights(self) -> dict[str, FeatureWeight]:
        """The weight of each feature in the learned model, in decreasing order. Empty without that model."""
        if LEARNED not in self.model.preprocessors:
            return {}
        rows = self.splits.sample_rows(self.splits.non_test_rows, _MAX_FEATURE_WEIGHT_ROWS)
        dataset = self.dataset
        return compute_feature_weights(self.model.preprocessors[LEARNED], dataset.schema, dataset.values[rows])


def build_rows_table(results: InspectedResults, load_searches: SearchLoader) -> pd.DataFrame:
    """Return ``rows.csv``: each row's out-of-sample prediction, label disagreement and outlier score.

    In a multi-step forecast, these are for the first step.
    """
    dataset = results.dataset
    classes = dataset.schema.classes

    def index_by_file_row(rows: np.ndarray, columns: Mapping[str, object]) -> pd.DataFrame:
        is_first_step = np.isin(rows, dataset.select_step(rows, 1))
        frame = pd.DataFrame(columns, index=dataset.row_numbers[rows])[is_first_step]
        return frame[~frame.index.duplicated()]

    all_rows = np.arange(len(dataset.target))
    predicted_rows, predictions = zip(*_iterate_predictions(results, load_searches), strict=True)
    prediction_columns = build_prediction_columns(classes, concatenate_predictions(predictions))
    scored_rows, disagreements = zip(*_iterate_disagreements(results, load_searches), strict=True)
    frames = [
        index_by_file_row(all_rows, {"actual": decode_target(classes, dataset.target)}),
        index_by_file_row(np.concatenate(predicted_rows), prediction_columns),
        index_by_file_row(np.concatenate(scored_rows), {"contradiction": np.concatenate(disagreements)}),
        index_by_file_row(dataset.select_step(all_rows, 1), {"isolation": results.outliers.scores}),
    ]
    return build_split_table(dataset, results.splits)[["row", "part"]].join(frames).astype({"row": int})


def _iterate_predictions(
    results: InspectedResults, load_searches: SearchLoader
) -> Iterator[tuple[np.ndarray, Prediction]]:
    """Yield batches of rows with the selected model's predictions: the test rows, and then the validation rows."""
    yield results.test_rows, results.test.predictions[results.test.reported_model]
    if results.plan.n_outer_folds:  # The outer folds' test rows are all rows.
        return
    splits, out_of_fold = results.splits, results.selection.out_of_fold
    if len(out_of_fold.rows) == sum(len(splits.get_validation_rows(fold)) for fold in range(splits.folds_per_repeat)):
        yield out_of_fold.rows, out_of_fold.prediction.select_weighting(out_of_fold.weighting_index)
        return
    # The runs of a large table store only a sample of their predictions.
    best = results.get_best_candidate(results.selection.selected)
    if best.model in NEIGHBOR_MODELS:  # The stored searches make refitting unnecessary.
        searches = iterate_neighbor_batches(splits, best, load_searches)
        batches = (predict_batch(batch, best, threads=results.threads) for batch in searches)
    else:
        folds = (Fold(results.dataset, splits, index) for index in range(splits.folds_per_repeat))
        batches = (batch for fold in folds for batch in predict_fold(fold, best, [best.class_weighting]).validation)
    index = results.selection.best[best.model]
    for samples, prediction in batches:
        row_folds = splits.assignment[0, samples.rows]
        rows = samples.rows.copy()  # A view would keep the fold's whole search mapped in memory.
        yield rows, results.cv_results.apply_fold_thresholds(index, prediction, row_folds, results.plan)


def _iterate_disagreements(
    results: InspectedResults, load_searches: SearchLoader
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of rows with their label disagreement under the distance of the best plain k-NN."""
    dataset = results.dataset
    k = min(N_NEIGHBORS, results.plan.grid.get_max_k(KNN))
    for samples, neighbors in iterate_neighbor_batches(results.splits, results.get_best_candidate(KNN), load_searches):
        yield samples.rows.copy(), compute_label_disagreement(dataset, samples.rows, neighbors.vote(k, "uniform"))
    if not results.plan.n_outer_folds:
        for batch in Samples(dataset.values, dataset.select_step(results.test_rows, 1)).split_batches(k):
            neighbors = results.model.get_knn(KNN).kneighbors(batch, k)
            yield batch.rows, compute_label_disagreement(dataset, batch.rows, neighbors.vote(k, "uniform"))


def build_feature_weight_table(results: InspectedResults) -> Columns:
    """Return one row per partial dependence point of the top features, and one row for every other feature."""
    classes = results.plan.metadata.classes
    positive = results.plan.positive
    records = []
    for rank, (feature, weight) in enumerate(results.feature_weights.items()):
        prefix = feature, weight.distance, weight.base
        if rank >= MAX_WEIGHTED_FEATURES or weight.partial_dependence is None:
            records.append((*prefix, np.nan, "", "", np.nan))
            continue
        values, predictions = weight.partial_dependence()
        class_index = positive if positive >= 0 else int(np.ptp(predictions, axis=0).argmax())
        class_name = classes[class_index] if classes else ""
        for value, prediction in zip(values, predictions[:, class_index], strict=True):
            number, level = (np.nan, value) if isinstance(value, str) else (value, "")
            records.append((*prefix, number, level, class_name, prediction))
    return build_columns(["feature", "distance_share", "guess_share", "value", "level", "class", "guess"], records)


@dataclass(frozen=True)
class ScoreReplicates:
    """The bootstrap replicates of an experiment's test scores. They are paired if `test_hash` is equal."""

    test_hash: str  # Of the test rows, their targets, the score and the resampling.
    by_model: dict[str, ResampledScore]


def get_score_replicates(results: ExperimentResults) -> ScoreReplicates:
    """Return what a study needs, besides the summary, to compare this experiment with others."""
    dataset, plan, rows = results.dataset, results.plan, results.test_rows
    # These two settings change what a score means, whereas a fixed threshold is a property of the model.
    criteria = plan.config.selection.miss_cost, plan.config.selection.min_sensitivity
    score = plan.score, plan.scoring.get_score(plan.score).sign, criteria
    digest = hashlib.sha256(repr((dataset.schema.classes, score, plan.positive, results.splits.seed)).encode())
    for array in (dataset.row_numbers[rows], results.test_target, dataset.assign_blocks(rows)):
        digest.update(array.tobytes())
    digest.update(np.array(plan.n_outer_folds).tobytes())
    return ScoreReplicates(digest.hexdigest(), results.test.replicates)
