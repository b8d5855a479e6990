"""Every score agrees with scikit-learn, with and without bootstrap weights."""

import numpy as np
import pytest
from sklearn import metrics

from knnpipe.models.prediction import Prediction
from knnpipe.scoring.scores import SCORES, ScoringContext, choose_positive_class, find_rare_classes, list_scores
from knnpipe.scoring.statistics import BootstrapWeights

N_ROWS = 60
BLOCKS = np.arange(N_ROWS, dtype=np.int32) // 3
BOOTSTRAP = BootstrapWeights(BLOCKS, np.random.default_rng(0).exponential(size=(N_ROWS // 3, 2)))
REGRESSION_METRICS = {
    "mse": metrics.mean_squared_error,
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "r2": metrics.r2_score,
}
with_and_without_bootstrap = pytest.mark.parametrize("bootstrap", [None, BOOTSTRAP], ids=["unweighted", "bootstrap"])


def get_sample_weights(bootstrap):
    return [None] if bootstrap is None else bootstrap.weights[bootstrap.blocks].T


def make_context(n_classes, **fields):
    return ScoringContext(n_classes, 1 if n_classes == 2 else -1, (0.0,), **fields)


def make_prediction(probabilities):
    probabilities = np.asarray(probabilities, float)
    return Prediction.from_probabilities(probabilities, np.ones((1, probabilities.shape[1])))


def compute_reference_scores(target, probabilities, sample_weight):
    n_classes = probabilities.shape[1]
    labels = target, probabilities.argmax(axis=1)
    weighted = {"sample_weight": sample_weight}
    averaged = weighted | {"average": "binary" if n_classes == 2 else "macro"}
    classes = [1] if n_classes == 2 else range(n_classes)

    def average_classes(metric):
        return np.mean([metric(target == label, probabilities[:, label], **weighted) for label in classes])

    return {
        "error": metrics.zero_one_loss(*labels, **weighted),
        "accuracy": metrics.accuracy_score(*labels, **weighted),
        "balanced_accuracy": metrics.balanced_accuracy_score(*labels, **weighted),
        "sensitivity": metrics.recall_score(*labels, **averaged),
        "specificity": np.mean(
            [metrics.recall_score(target != label, labels[1] != label, **weighted) for label in classes]
        ),
        "precision": metrics.precision_score(*labels, **averaged),
        "f1": metrics.f1_score(*labels, **averaged),
        "roc_auc": average_classes(metrics.roc_auc_score),
        "average_precision": average_classes(metrics.average_precision_score),
        "log_loss": metrics.log_loss(target, probabilities, **weighted),
        "brier": metrics.brier_score_loss(target, probabilities, **weighted),
    }


@with_and_without_bootstrap
@pytest.mark.parametrize("name", list_scores("regression"))
def test_regression_score_matches_scikit_learn(name, bootstrap):
    target, noise = np.random.default_rng(0).normal(size=(2, N_ROWS))
    scores = make_context(0).compute_scores(target, Prediction.from_values(target + noise), [name], bootstrap)
    metric = REGRESSION_METRICS[name]
    expected = [metric(target, target + noise, sample_weight=weights) for weights in get_sample_weights(bootstrap)]
    assert scores[0, 0] == pytest.approx(expected)


@with_and_without_bootstrap
@pytest.mark.parametrize("n_classes", [2, 3])
def test_classification_scores_match_scikit_learn(n_classes, bootstrap):
    rng = np.random.default_rng(0)
    target = rng.integers(n_classes, size=N_ROWS, dtype=np.int32)
    # The votes of four neighbors include tied and zero probabilities.
    probabilities = rng.multinomial(4, (np.eye(n_classes)[target] + 1) / (n_classes + 1)) / 4
    context = make_context(n_classes)
    scores = context.compute_scores(target, make_prediction(probabilities), bootstrap=bootstrap)
    for replicate, weights in zip(scores[0].T, get_sample_weights(bootstrap), strict=True):
        expected = compute_reference_scores(target, probabilities, weights)
        assert dict(zip(context.names, replicate, strict=True)) == pytest.approx(expected)


def test_cost_weights_false_negatives_by_miss_cost():
    target = np.array([1, 1, 1, 0, 0], np.int32)
    prediction = make_prediction(np.eye(2)[[0, 0, 1, 1, 0]])
    assert make_context(2, miss_cost=10).compute_score(target, prediction, "cost") == pytest.approx((2 * 10 + 1) / 5)


@pytest.mark.parametrize("name", SCORES)
def test_sign_favors_the_correct_prediction(name):
    target = np.array([0, 1, 0, 1], np.int32)
    if SCORES[name].task == "regression":
        context, target = make_context(0), target.astype(float)
        predictions = map(Prediction.from_values, [target, 1 - target])
    else:
        context = make_context(2, miss_cost=2)
        predictions = map(make_prediction, [np.eye(2)[target], np.eye(2)[1 - target]])
    correct, wrong = (SCORES[name].sign * context.compute_score(target, prediction, name) for prediction in predictions)
    assert correct > wrong


def test_r2_is_undefined_for_constant_target():
    assert np.isnan(make_context(0).compute_score(np.ones(3), Prediction.from_values(np.arange(3.0)), "r2"))


@pytest.mark.parametrize("name", ["balanced_accuracy", "roc_auc"])
def test_binary_score_is_undefined_with_one_class(name):
    assert np.isnan(make_context(2).compute_score(np.ones(2, np.int32), make_prediction(np.eye(2)), name))


def test_macro_average_excludes_rare_classes():
    target = np.arange(4, dtype=np.int32)
    prediction = make_prediction(np.eye(4)[[0, 1, 2, 0]])
    assert make_context(4, rare_classes=(3,)).compute_score(target, prediction, "balanced_accuracy") == 1


@pytest.mark.parametrize(
    ("class_counts", "expected"), [([100, 3, 80], (1,)), ([100, 3], ()), ([100, 10, 80], ()), ([9, 8, 7], ())]
)
def test_find_rare_classes(class_counts, expected):
    assert find_rare_classes(class_counts) == expected


@pytest.mark.parametrize(
    ("classes", "class_counts", "expected"),
    [(["no", "Yes"], [1, 9], 1), (["a", "b"], [1, 9], 0), (["a", "b"], [5, 5], 1)],
)
def test_choose_positive_class(classes, class_counts, expected):
    assert choose_positive_class(0, 1, classes, class_counts) == expected
