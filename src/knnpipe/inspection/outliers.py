"""Possible data errors: outlier scores for the features, and disagreement between a label and its neighbors' labels."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.model_selection.cross_validation import NeighborBatch, SearchResult
from knnpipe.model_selection.parameter_grid import DistanceConfig
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.splits import Splits
from knnpipe.models.base import Candidate
from knnpipe.models.prediction import Prediction
from knnpipe.neighbors.index import NeighborIndex
from knnpipe.neighbors.query import query_index
from knnpipe.preprocessing.preprocessor import Preprocessor, fit_preprocessor
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.utils.tables import Columns, concatenate_tables

N_NEIGHBORS = 10  # Fewer would often disagree with a correct label by chance.
_MAX_REFERENCE_ROWS = 5000  # An outlier is as far from a sample as from all rows.
_OUTLIER_FACTOR = 3  # A row is flagged above this multiple of the 95th percentile of the distances.
_BATCH_SIZE = 2**23  # Matrix elements per batch of queries.
_MIN_ROW_SIZE = 32  # Allows for the memory of a row's neighbors if it has few features.
_MAX_REPORTED_ROWS = 10
_FENCE_FACTOR = 1.5  # Tukey's upper fence is this many interquartile ranges above the third quartile.
_DECIMALS = 9  # Disagreements that are equal at this precision are tied.

type SearchLoader = Callable[[DistanceConfig, int], Iterable[SearchResult]]  # Takes a distance and a fold index.


class OutlierScores(NamedTuple):
    scores: np.ndarray  # Each row's distance to its tenth neighbor, divided by the median of these distances.
    flagged: list[tuple[int, str]]  # The index and most extreme feature of each outlier, by decreasing score.


def compute_outlier_scores(dataset: Dataset, splits: Splits, threads: int | None) -> OutlierScores:
    """Score every row by its distance from the non-test rows, with standardized features."""
    preprocessor = fit_preprocessor("standard", TrainingSet.from_dataset(dataset, splits.non_test_rows))
    reference_rows = splits.sample_rows(splits.non_test_rows, _MAX_REFERENCE_ROWS)
    distances = _compute_kth_distances(dataset, preprocessor, reference_rows, threads)
    if not distances.any():
        return OutlierScores(distances, [])
    median, percentile_95 = np.quantile(distances[distances > 0], [0.5, 0.95])
    n_outliers = np.count_nonzero(distances > _OUTLIER_FACTOR * percentile_95)
    rows = np.argsort(-distances, kind="stable")[:n_outliers]
    extreme_columns = np.abs(preprocessor.transform(dataset.values, rows)).argmax(axis=1)
    flagged = []
    for row, source_index in zip(rows.tolist(), preprocessor.encoder.source_indices_[extreme_columns], strict=True):
        source = dataset.schema.source_columns[source_index]
        if source not in dataset.schema.text_columns:  # An unusual text does not indicate a data-entry error.
            flagged.append((row, source.name))
    return OutlierScores(distances / median, flagged)


def _compute_kth_distances(
    dataset: Dataset, preprocessor: Preprocessor, reference_rows: np.ndarray, threads: int | None
) -> np.ndarray:
    """Return each row's distance to its `N_NEIGHBORS`-th neighbor in ``reference_rows``, excluding itself."""
    index = NeighborIndex(preprocessor.transform(dataset.values, reference_rows), "l2", threads)
    k = min(N_NEIGHBORS + 1, len(reference_rows))
    n_rows = len(dataset.target)
    n_batches = n_rows * max(preprocessor.encoder.n_features_out, _MIN_ROW_SIZE) // _BATCH_SIZE + 1
    batches = []
    for rows in np.array_split(np.arange(n_rows), n_batches):
        distances = query_index(index, preprocessor.transform(dataset.values, rows), k).distances
        batches.append(np.where(np.isin(rows, reference_rows), distances[:, -1], distances[:, max(k - 2, 0)]))
    return np.concatenate(batches)


def iterate_neighbor_batches(
    splits: Splits, candidate: Candidate, load_searches: SearchLoader
) -> Iterator[NeighborBatch]:
    """Yield the neighbors of the first repeat's validation rows, under the distance of ``candidate``."""
    for fold in range(splits.folds_per_repeat):
        for search in load_searches(DistanceConfig.from_candidate(candidate), fold):
            yield from search.validation


def compute_label_disagreement(dataset: Dataset, rows: np.ndarray, prediction: Prediction) -> np.ndarray:
    """Return how strongly the neighbors' ``prediction`` of each of ``rows`` disagrees with the row's target.

    In regression, this is the absolute residual. In classification, it is 1 minus the probability of the row's class.
    """
    if not dataset.schema.classes:
        return np.abs(dataset.target[rows] - prediction.predicted[0])
    return (1 - prediction.get_class_probability(dataset.target[rows])).round(12)


def find_label_disagreements(
    dataset: Dataset, splits: Splits, plan: Plan, candidate: Candidate, load_searches: SearchLoader
) -> Columns:
    """Return ``contradicted_rows.csv``: the validation rows that disagree most with their neighbors in other folds.

    A row is listed only if its disagreement is above Tukey's fence for its class, since it is normal for a member of a
    rare class to have neighbors of another. In classification, the probability of the neighbors' class must also reach
    that class's threshold in confident learning: its mean probability over the rows that are labeled with it.
    """
    k = min(max(candidate.k or 1, N_NEIGHBORS), plan.grid.get_k_values(candidate.model)[-1])
    batches = iterate_neighbor_batches(splits, candidate, load_searches)
    votes = concatenate_tables([_tabulate_votes(dataset, batch, k) for batch in batches])
    actual, predicted, disagreements = dataset.target[votes["row"]], votes["predicted"], votes["disagreement"]
    if classes := dataset.schema.classes:
        margins = votes["probability"] - (1 - disagreements)
        is_listed = np.zeros(len(actual), bool)
        thresholds = np.zeros(len(classes))
        for label in np.unique(actual):
            in_class = actual == label
            is_listed[in_class] = _exceeds_fence(disagreements[in_class])
            thresholds[label] = 1 - disagreements[in_class].mean()
        is_listed &= votes["probability"] > thresholds[predicted] - 10**-_DECIMALS
    else:
        margins, is_listed = disagreements, _exceeds_fence(disagreements)
    row_numbers = dataset.row_numbers[votes["row"]]
    order = np.lexsort((row_numbers, votes["nearest"], -margins.round(_DECIMALS)))
    listed = order[(is_listed & (margins > 10**-_DECIMALS))[order]][:_MAX_REPORTED_ROWS]
    return {
        "row": row_numbers[listed],
        "actual": np.array(classes)[actual[listed]] if classes else actual[listed],
        "neighbors_say": np.array(classes)[predicted[listed]] if classes else predicted[listed],
        "gap": margins[listed],
        "nearest": votes["nearest"][listed],
        "k": np.full(len(listed), k),
    }


def _exceeds_fence(values: np.ndarray) -> np.ndarray:
    lower_quartile, upper_quartile = np.quantile(values, [0.25, 0.75])
    return np.asarray(values > upper_quartile + _FENCE_FACTOR * (upper_quartile - lower_quartile) + 10**-_DECIMALS)


def _tabulate_votes(dataset: Dataset, batch: NeighborBatch, k: int) -> Columns:
    """Return the uniform vote of ``k`` neighbors for each row of ``batch``, in a forecast for the first step only."""
    rows = dataset.select_step(batch.samples.rows, 1)
    prediction = batch.neighbors.vote(k, "uniform").filter_rows(np.isin(batch.samples.rows, rows))
    votes = {
        "row": rows.copy(),  # A view would keep the fold's whole search mapped in memory.
        "predicted": prediction.predicted[0],
        "disagreement": compute_label_disagreement(dataset, rows, prediction),
        "nearest": prediction.nearest_distance.copy(),
    }
    if dataset.schema.classes:
        votes["probability"] = prediction.get_class_probability(prediction.predicted[0])
    return votes
