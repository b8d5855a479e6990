"""The k-NN estimators."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knnpipe.models.base import BaseKNN, Neighborhoods, NeighborModelInfo, Samples, Searcher
from knnpipe.models.prediction import ClassWeighting, Prediction
from knnpipe.neighbors.metrics import get_metric
from knnpipe.preprocessing.scalings import ALL_COLUMNS_PREFIX, PRESENCE_PREFIX, get_scaling
from knnpipe.utils.limits import MAX_KRIGING_K
from knnpipe.utils.system import resolve_threads
lazy from knnpipe.datasets.schema import Schema
lazy from knnpipe.models.learned.embedding import LearnedEmbedding, fit_learned_preprocessor
lazy from knnpipe.models.learned.kriging import KrigingNeighborhoods, KrigingSearcher
lazy from knnpipe.models.neighborhoods import VotingSearcher
lazy from knnpipe.preprocessing.preprocessor import Preprocessor
lazy from knnpipe.preprocessing.training_set import TrainingSet


def get_preprocessor_name(scaling: str, metric: str) -> str:
    """Return ``scaling``, unless the metric has its own preprocessor, as gower and haversine do.

    A pairwise metric also gets the constant columns: they affect a ratio, and a function may select columns by index.
    """
    if get_metric(metric).function and not get_scaling(scaling).is_sized:
        return (PRESENCE_PREFIX if get_metric(metric).scalings else ALL_COLUMNS_PREFIX) + scaling
    return get_metric(metric).preprocessor or scaling


class VotingKNN(BaseKNN):
    """The weighted vote, or weighted mean, of the K nearest training rows."""

    info = NeighborModelInfo(
        label="plain k-NN",
        color="C0",
        linestyle="-",
        precedence=1,
        has_fixed_scale=True,
        default_k=(1, 3, 5, 7, 9, 11, 15, 21, 25, 35, 51),
    )

    @property
    def preprocessor_name(self) -> str:
        return get_preprocessor_name(str(self.candidate.scaling), str(self.candidate.metric))

    def _build_searcher(self, groups: np.ndarray | None = None) -> VotingSearcher:
        return VotingSearcher(self.training, self.preprocessor, str(self.candidate.metric), self.threads, groups)

    def supports_leave_one_out(self, schema: Schema) -> bool:
        """One preprocessor serves all rows, so it must not be fitted on their targets."""
        return not (get_scaling(self.preprocessor_name).is_supervised or schema.text_columns)

    def kneighbors_leave_one_out(self, rows: np.ndarray, k: int) -> Neighborhoods:
        blocks = self.training.blocks.astype(np.int32)
        query_blocks = blocks[np.searchsorted(self.training.rows, rows)]
        return self._build_searcher(blocks).search(Samples(self.training.values, rows), k, query_blocks)


class LearnedKNN(BaseKNN):
    """An additive model, corrected by kriging among the K nearest rows in a learned embedding."""

    info = NeighborModelInfo(
        label="learned k-NN",
        color="C2",
        linestyle="-",
        precedence=2,
        method="added the weighted residuals of the K nearest training rows to a base prediction",
        default_k=(1, 5, 15, 25, 51, 101),  # The weights decay with distance, so adjacent values of K differ little.
        max_k=MAX_KRIGING_K,
        vote_cost=30,
        distance="learned distance",
        weights="kriging",
        max_diagnostic_rows=3000,
    )

    def fit_preprocessor(self, training: TrainingSet) -> Preprocessor[LearnedEmbedding]:
        return fit_learned_preprocessor(training)

    def _build_searcher(self) -> Searcher:
        return KrigingSearcher(self.training, self.preprocessor, self.threads)

    def predict_from_neighbors(
        self, neighbors: Neighborhoods, k: int, class_weightings: Sequence[ClassWeighting] = ()
    ) -> Prediction:
        if isinstance(neighbors, KrigingNeighborhoods):
            neighbors = replace(neighbors, threads=resolve_threads(self.threads))
        return super().predict_from_neighbors(neighbors, k, class_weightings)
