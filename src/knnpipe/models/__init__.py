"""The models that cross-validation compares: k-NN models, and the baselines that they have to beat.

The workflow reads `MODELS` while it builds its job graph, so the estimators' modules import heavy libraries lazily.
"""

from knnpipe.models.base import BaseEstimator, BaseKNN, Candidate, ModelInfo
from knnpipe.models.dummy import DummyModel
from knnpipe.models.external import ExternalModel
from knnpipe.models.knn import LearnedKNN, VotingKNN
from knnpipe.models.linear import LinearModel

KNN = "knn"
SELECTED = "selected"  # In nested cross-validation, the model that each outer fold selected.
MODELS: dict[str, type[BaseEstimator]] = {
    KNN: VotingKNN,
    "learned": LearnedKNN,
    "linear": LinearModel,
    "dummy": DummyModel,
}
NEIGHBOR_MODELS = {name: model.info for name, model in MODELS.items() if issubclass(model, BaseKNN)}
BASELINES = {name: model.info for name, model in MODELS.items() if name not in NEIGHBOR_MODELS}


def get_model_info(name: str) -> ModelInfo:
    """Return the `ModelInfo` of a name in `MODELS` or in ``compare_with``, or of `SELECTED`."""
    if name == SELECTED:
        return ModelInfo(label="selected model (nested CV)", color="#7b3294", linestyle="-")
    return MODELS[name].info if name in MODELS else ExternalModel.get_info(name)


def create_estimator(candidate: Candidate, threads: int | None = None) -> BaseEstimator:
    """Return an unfitted estimator with the candidate's hyperparameters."""
    return MODELS.get(candidate.model, ExternalModel)(candidate, threads)


def create_knn(candidate: Candidate, threads: int | None = None) -> BaseKNN:
    """Return `create_estimator` for a candidate of one of `NEIGHBOR_MODELS`."""
    estimator = create_estimator(candidate, threads)
    assert isinstance(estimator, BaseKNN)
    return estimator
