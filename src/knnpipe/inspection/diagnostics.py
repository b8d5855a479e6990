"""`Diagnostics`: the shared setup of the analyses that refit a candidate on samples of the non-test rows.

The figure registry imports this module, `resampling` and `geometry`, so they import heavy libraries lazily.
`Diagnostics` is not a dataclass, which would evaluate its annotations and so trigger those imports.
"""

import math

import numpy as np

from knnpipe.models import KNN, NEIGHBOR_MODELS, create_knn
from knnpipe.models.base import Candidate, NeighborEstimator
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.scoring.scores import SINGLE_CLASS_RATES
lazy from knnpipe.datasets.dataset import Dataset
lazy from knnpipe.model_selection.plan import Plan
lazy from knnpipe.model_selection.splits import Splits
lazy from knnpipe.models.prediction import Prediction
lazy from knnpipe.preprocessing.training_set import TrainingSet

MAX_VALIDATION_ROWS = 1000
MAX_WEIGHTED_FEATURES = 12  # The number of features whose partial dependence is tabulated.
_MAX_FOLDS = 5
_SMALL_MATRIX_SIZE = 2**18  # Below this number of values, an analysis is fast enough to repeat on several folds.


def get_diagnostic_score(selection_score: str) -> str:
    """Return the score of the analyses. ROC AUC replaces a one-sided score, which a worse model can improve."""
    return "roc_auc" if selection_score in SINGLE_CLASS_RATES else selection_score


def get_importance_model(selected_model: str, best_neighbor_model: str) -> str:
    """Return the model whose permutation importance is measured: the selected one, unless that is the dummy."""
    return best_neighbor_model if selected_model == "dummy" else selected_model


def get_max_training_rows(model: str) -> int:
    """Return the number of rows on which an analysis refits ``model``. A baseline has the limit of plain k-NN."""
    return NEIGHBOR_MODELS.get(model, NEIGHBOR_MODELS[KNN]).max_diagnostic_rows


class Diagnostics:
    """The data and candidates of the analyses.

    Parameters
    ----------
    dataset, splits, plan
        Those of the experiment, restricted to the first forecast step.
    candidate : Candidate
        The candidate to refit.
    importance_candidate : Candidate
        The best candidate of `get_importance_model`.
    threads : int or None
    """

    def __init__(
        self,
        dataset: Dataset,
        splits: Splits,
        plan: Plan,
        candidate: Candidate,
        importance_candidate: Candidate,
        threads: int | None,
    ) -> None:
        self.dataset = dataset
        self.splits = splits
        self.plan = plan
        self.candidate = candidate
        self.importance_candidate = importance_candidate
        self.threads = threads
        self.k = candidate.k or 1
        self.k_values = plan.grid.get_k_values(KNN)
        self.score = get_diagnostic_score(plan.score)

    def copy_with_candidate(self, candidate: Candidate) -> Diagnostics:
        """Return a copy that refits ``candidate``."""
        return Diagnostics(self.dataset, self.splits, self.plan, candidate, self.importance_candidate, self.threads)

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.splits.seed)

    def sample_rows(self, max_rows: int) -> np.ndarray:
        """Return a reproducible sample of the non-test rows."""
        return self.splits.sample_rows(self.splits.non_test_rows, max_rows)

    def sample_folds(
        self, max_training_rows: int | None = None, max_validation_rows: int = MAX_VALIDATION_ROWS
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return sampled (training rows, validation rows): several folds of a small dataset, or one of a large one."""
        splits = self.splits
        if splits.is_leave_one_out:
            folds = splits.approximate_leave_one_out(_MAX_FOLDS)
        else:
            # In forward chaining, only the last fold trains on nearly all rows.
            n_usable = 1 if self.plan.metadata.has_time else _MAX_FOLDS
            indices = range(splits.folds_per_repeat)[-n_usable:]
            folds = [(splits.get_training_rows(fold), splits.get_validation_rows(fold)) for fold in indices]
        n_folds = 1
        # The learned model is too slow to refit on every fold.
        if self.dataset.values.size < _SMALL_MATRIX_SIZE and self.candidate.model != LEARNED:
            _, last_validation_rows = folds[-1]
            n_folds = math.ceil(max_validation_rows / len(last_validation_rows))
        max_training_rows = max_training_rows or get_max_training_rows(self.candidate.model)
        return [
            (splits.sample_rows(training, max_training_rows), splits.sample_rows(validation, max_validation_rows))
            for training, validation in folds[-n_folds:]
        ]

    def get_training_set(self, rows: np.ndarray) -> TrainingSet:
        return TrainingSet.from_dataset(self.dataset, rows)

    def fit_estimator(self, rows: np.ndarray) -> NeighborEstimator:
        """Return the k-NN candidate's estimator, fitted on ``rows``."""
        return create_knn(self.candidate, self.threads).fit(self.get_training_set(rows))

    def compute_score(self, rows: np.ndarray, prediction: Prediction) -> float:
        """Return the diagnostic score of a prediction of ``rows``."""
        return self.plan.scoring.compute_score(self.dataset.target[rows], prediction, self.score)
