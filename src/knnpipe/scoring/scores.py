"""The score registry, and the class conventions under which scores are computed.

To add a score, add an entry to `SCORES` and a property of the same name to `ScoreStatistics`. Config parsing imports
this module, so it loads numba lazily.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

lazy import numpy as np

from knnpipe.models.prediction import ClassWeighting
from knnpipe.scoring.user_score import UserScore
from knnpipe.utils.labels import normalize_name
lazy from knnpipe.models.prediction import Prediction
lazy from knnpipe.scoring.statistics import BootstrapWeights, ScoreStatistics


class Score(NamedTuple):
    task: str | None  # None for a user's score, which applies to either task.
    label: str
    sign: int  # 1 if greater is better, otherwise -1.
    definition: str  # Completes "The score is …" in the report.
    minimum: float = 0
    maximum: float = 1

    @property
    def optimum(self) -> float:
        """The score of a perfect prediction, which is infinite if it is unknown."""
        return self.maximum if self.sign > 0 else self.minimum


_MAXIMIZE = 1
_MINIMIZE = -1
SCORES = {
    "mse": Score("regression", "MSE", _MINIMIZE, "the mean squared error", maximum=math.inf),
    "rmse": Score(
        "regression", "RMSE", _MINIMIZE, "the root mean squared error, in the target's units", maximum=math.inf
    ),
    "mae": Score("regression", "MAE", _MINIMIZE, "the mean absolute error", maximum=math.inf),
    "r2": Score(
        "regression",
        "R²",
        _MAXIMIZE,
        "the coefficient of determination, 1 − MSE / variance of the target",
        minimum=-math.inf,
    ),
    "error": Score("classification", "error rate", _MINIMIZE, "the fraction of rows that are misclassified"),
    "accuracy": Score("classification", "accuracy", _MAXIMIZE, "the fraction of rows that are classified correctly"),
    "balanced_accuracy": Score(
        "classification",
        "balanced accuracy",
        _MAXIMIZE,
        "the mean recall of the classes",
    ),
    "sensitivity": Score("classification", "sensitivity", _MAXIMIZE, "the true positive rate (recall), TP / (TP + FN)"),
    "specificity": Score("classification", "specificity", _MAXIMIZE, "the true negative rate, TN / (TN + FP)"),
    "precision": Score("classification", "precision", _MAXIMIZE, "TP / (TP + FP), or 0 with no predicted positives"),
    "f1": Score("classification", "F1", _MAXIMIZE, "the harmonic mean of precision and recall"),
    "roc_auc": Score(
        "classification", "ROC AUC", _MAXIMIZE, "the area under the receiver operating characteristic curve"
    ),
    "average_precision": Score(
        "classification", "average precision", _MAXIMIZE, "the area under the precision-recall curve"
    ),
    "log_loss": Score(
        "classification",
        "log loss",
        _MINIMIZE,
        "the mean negative log probability of the true class",
        maximum=math.inf,
    ),
    "brier": Score(
        "classification",
        "Brier score",
        _MINIMIZE,
        "the mean squared error of the predicted probabilities, summed over the classes if there are more than two",
        maximum=math.inf,
    ),
    "cost": Score(
        "classification", "cost", _MINIMIZE, "(false positives + miss_cost × false negatives) / rows", maximum=math.inf
    ),
}
# Scores that `ScoreStatistics` computes for each class, and that `reduce_classes` then summarizes.
PER_CLASS_SCORES = ("sensitivity", "specificity", "precision", "f1", "roc_auc", "average_precision")
# Classification scores that do not depend on the predicted classes.
PROBABILITY_SCORES = ("roc_auc", "average_precision", "log_loss", "brier")
# Selection score -> the objective for tuning class weights. Maximizing sensitivity itself would predict the
# positive class for every row.
CLASS_WEIGHT_OBJECTIVES = {"balanced_accuracy": "balanced_accuracy", "sensitivity": "balanced_accuracy", "f1": "f1"}
# Scores that are undefined or uninformative when the target is constant.
SCORES_REQUIRING_VARIANCE = ("r2", "balanced_accuracy", *PER_CLASS_SCORES)
# Scores that a constant classifier maximizes.
SINGLE_CLASS_RATES = ("sensitivity", "specificity")

_RARE_CLASS_LIMIT = 10  # A rare class has fewer rows than this...
_RARE_CLASS_RATIO = 5  # ...and every other class has at least this many times its rows.
_POSITIVE_LABELS = {"1", "+1", "true", "t", "yes", "y", "positive", "pos"}
_NEGATIVE_LABELS = {"0", "-1", "false", "f", "no", "n", "negative", "neg"}


def get_score(name: str, greater_is_better: bool | None = None) -> Score:
    """Return the label, direction and range of a score, without importing a user's function.

    ``greater_is_better`` is required for ``package.module:function``, and ignored for a key of `SCORES`.
    """
    if name in SCORES:
        return SCORES[name]
    assert greater_is_better is not None
    sign = _MAXIMIZE if greater_is_better else _MINIMIZE
    return Score(None, name.rpartition(":")[2], sign, f"the value of the function {name}", -math.inf, math.inf)


def list_scores(task: str) -> list[str]:
    """Return the names of the scores of ``task``, except "cost", which requires ``miss_cost``."""
    return [name for name, score in SCORES.items() if score.task == task and name != "cost"]


def find_rare_classes(class_counts: Sequence[int]) -> tuple[int, ...]:
    """Return the indices of classes with very few rows, such as a typo. The two largest classes are never rare."""
    rare_counts = [
        count
        for count, next_count in pairwise(sorted(class_counts)[:-1])
        if count < _RARE_CLASS_LIMIT and count * _RARE_CLASS_RATIO <= next_count
    ]
    max_rare_count = max(rare_counts, default=0)
    return tuple(index for index, count in enumerate(class_counts) if 0 < count <= max_rare_count)


def choose_positive_class(first: int, second: int, classes: Sequence[str], class_counts: Sequence[int]) -> int:
    """Return the positive one of two class indices: "yes" of a yes/no pair, else the smaller class, else ``second``."""
    for positive, negative in ((first, second), (second, first)):
        is_yes = normalize_name(classes[positive]) in _POSITIVE_LABELS
        if is_yes and normalize_name(classes[negative]) in _NEGATIVE_LABELS:
            return positive
    return first if class_counts[first] < class_counts[second] else second


class ScoringContext(NamedTuple):
    """The properties of an experiment that determine its scores."""

    n_classes: int  # 0 for regression.
    positive: int  # The index of the positive class, or -1 unless the task is binary.
    class_weightings: tuple[ClassWeighting, ...]
    rare_classes: tuple[int, ...] = ()  # Excluded from macro averages.
    miss_cost: float | None = None  # The cost of a false negative, relative to a false positive.
    user_score: UserScore | None = None
    tunes_threshold: bool = False  # Whether the decision threshold is tuned on the out-of-fold probabilities.

    @property
    def names(self) -> list[str]:
        """The names of all applicable scores."""
        names = list_scores("classification" if self.n_classes else "regression")
        if self.miss_cost:
            names.append("cost")
        return [*names, self.user_score.name] if self.user_score else names

    def get_score(self, name: str) -> Score:
        """Return the label and direction of one of `names`."""
        return get_score(name, self.user_score.greater_is_better if self.user_score else None)

    def compute_scores(
        self,
        target: np.ndarray,
        prediction: Prediction,
        names: Sequence[str] | None = None,
        bootstrap: BootstrapWeights | None = None,
        allow_failure: bool = False,
    ) -> np.ndarray:
        """Compute scores under each class weighting of ``prediction``, and for each bootstrap replicate.

        Parameters
        ----------
        target : ndarray of shape (n_rows,)
            Values, or int32 class indices.
        prediction : Prediction
        names : sequence of str, optional
            A subset of `names`, which is the default.
        bootstrap : BootstrapWeights, optional
            The default is one replicate in which every row has weight 1.
        allow_failure : bool
            Whether an exception in a user's score gives NaN. See `UserScore.compute_scores`.

        Returns
        -------
        ndarray of shape (n_weightings, n_scores, n_replicates)
            NaN where a score is undefined.
        """
        return self.extract_scores(self.build_statistics(target, prediction, bootstrap), names, allow_failure)

    def build_statistics(
        self, target: np.ndarray, prediction: Prediction, bootstrap: BootstrapWeights | None = None
    ) -> ScoreStatistics:
        """Return the lazily computed statistics of ``prediction``. See `compute_scores` for the parameters."""
        return ScoreStatistics(
            target, prediction, self.n_classes, self.positive, self.rare_classes, self.miss_cost or 1.0, bootstrap
        )

    def extract_scores(
        self, statistics: ScoreStatistics, names: Sequence[str] | None = None, allow_failure: bool = False
    ) -> np.ndarray:
        """Return the same as `compute_scores`, given the result of `build_statistics`."""
        names = self.names if names is None else names
        target, predicted = statistics.target, statistics.prediction.predicted
        scores = np.empty((len(predicted), len(names), statistics.n_replicates))
        with np.errstate(all="ignore"):
            for index, name in enumerate(names):
                if self.user_score and name == self.user_score.name:
                    values = self.user_score.compute_scores(target, predicted, statistics.bootstrap, allow_failure)
                else:
                    values = getattr(statistics, name)
                scores[:, index] = statistics.reduce_classes(values) if name in PER_CLASS_SCORES else values
        return scores

    def compute_score(self, target: np.ndarray, prediction: Prediction, name: str) -> float:
        """Compute one score under the first class weighting, on a subset of rows, where it may be undefined (NaN)."""
        return float(self.compute_scores(target, prediction.select_weighting(0), [name], allow_failure=True)[0, 0, 0])
