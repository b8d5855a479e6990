"""The cross-validation jobs of the workflow, run in one process for `tune`."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

from knnpipe.datasets.dataset import Dataset
from knnpipe.model_selection.cross_validation import (
    Fold,
    RunResult,
    SearchResult,
    fit_fold_preprocessors,
    score_candidate,
    score_neighbors,
    search_fold,
)
from knnpipe.model_selection.parameter_grid import DistanceConfig, FoldJob
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.splits import Splits
from knnpipe.utils.system import map_blocks

_MIN_ROWS_FOR_PARALLEL_FOLDS = 2000  # On a smaller table, the threads would only contend for the GIL.
_MAX_PARALLEL_FOLDS = 4


class CrossValidator:
    """Run the cross-validation jobs in memory: fit the preprocessors, search, and score each K and each baseline."""

    def __init__(self, dataset: Dataset, all_splits: list[Splits], plan: Plan, threads: int) -> None:
        self.plan = plan
        self.threads = threads
        self.folds = [Fold.from_index(dataset, all_splits, index) for index in plan.all_folds]
        self.preprocessors: dict[str, list[Any]] = {}  # By name, and then by fold.
        is_large = len(dataset.target) >= _MIN_ROWS_FOR_PARALLEL_FOLDS
        self._n_workers = min(threads, len(self.folds), _MAX_PARALLEL_FOLDS) if is_large else 1

    def iter_searches(self, distance: DistanceConfig, fold: int, threads: int | None = None) -> Iterator[SearchResult]:
        """Yield each chunk of a fold's search. Repeating a search costs less than keeping them all in memory."""
        candidate = distance.make_candidate(self.plan.grid.get_max_k(distance.model))
        search = partial(search_fold, self.folds[fold], candidate, self.preprocessors[distance.preprocessor_name][fold])
        n_chunks = self.plan.search_size.n_chunks
        for chunk in range(n_chunks):
            yield search(chunk=chunk, n_chunks=n_chunks, threads=threads or self.threads)

    def run_jobs(self) -> dict[FoldJob, list[RunResult]]:
        grid, scoring, fold_indices = self.plan.grid, self.plan.scoring, self.plan.all_folds
        results = {}

        def score_distance(distance: DistanceConfig, fold: int) -> None:
            chunks = list(self.iter_searches(distance, fold, math.ceil(self.threads / self._n_workers)))
            for k in grid.get_k_values(distance.model):
                job = FoldJob(distance.make_candidate(k), fold)
                results[job] = score_neighbors(chunks, job.candidate, grid.get_weights(distance), scoring)

        def score_baseline(model: str, fold: int) -> None:
            job = FoldJob.from_baseline(model, fold)
            results[job] = score_candidate(self.folds[fold], job.candidate, scoring)

        for name in grid.preprocessor_names:
            distances = [distance for distance in grid.distances if distance.preprocessor_name == name]
            candidate = distances[0].make_candidate(1)
            self.preprocessors[name] = self._map_product(fit_fold_preprocessors, self.folds, [candidate])
            self._map_product(score_distance, distances, fold_indices)
        self._map_product(score_baseline, grid.baselines, fold_indices)
        return results

    def _map_product[A, B, T](self, function: Callable[[A, B], T], first: Iterable[A], second: Iterable[B]) -> list[T]:
        """Call ``function`` on every pair of arguments, in parallel."""
        pairs = list(product(first, second))
        return map_blocks(lambda index, _: function(*pairs[index]), len(pairs), 1, self._n_workers)
