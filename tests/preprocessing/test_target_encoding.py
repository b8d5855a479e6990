"""High-cardinality categories: their effects, leakage, new levels and the saved model."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, run_command
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import knnpipe
from knnpipe.config.data import DataConfig
from knnpipe.errors import DataError
from knnpipe.preparation import prepare_dataset
from knnpipe.preprocessing.preprocessor import fit_preprocessor
from knnpipe.preprocessing.random_effects import MixedModel
from knnpipe.preprocessing.training_set import TrainingSet

SETTINGS = {"k_values": 15, "metrics": "l2", "weights": "uniform", "folds": 2, "group": "none"}
PRICES = {"wool": 6, "cotton": 0, "silk": 12}


def make_products(n_rows=1500, n_levels=150, seed=0):
    """The price is a material's, plus a product's own effect with s.d. 2, plus x, plus noise with s.d. 0.5."""
    rng = np.random.default_rng(seed)
    names = np.array([f"{list(PRICES)[index % 3]} item {index}" for index in range(n_levels)])
    effects = np.resize(list(PRICES.values()), n_levels) + 2 * rng.normal(size=n_levels)
    levels, x = rng.integers(n_levels, size=n_rows), rng.normal(size=n_rows)
    return pd.DataFrame({"product": names[levels], "x": x, "y": effects[levels] + x + 0.5 * rng.normal(size=n_rows)})


def encode_training_rows(frame, **settings):
    """Return the dataset, and the linear model's cross-fitted features of all its rows."""
    dataset = prepare_dataset(DataConfig(data="table", target="y", **settings), frame)
    rows = np.arange(len(frame))
    preprocessor = fit_preprocessor("linear", TrainingSet.from_dataset(dataset, rows))
    return dataset, preprocessor.encode(dataset.values, rows, is_training=True)


@pytest.fixture(scope="module")
def experiment():
    return knnpipe.tune(make_products(), "y", **SETTINGS)


def make_level_model(n_levels, n_rows, is_binary):
    """Return a model of level effects with variance 1. The noise of a numeric target has variance 4."""
    rng = np.random.default_rng(0)
    levels = rng.integers(n_levels, size=n_rows)
    effects = rng.normal(size=n_levels)[levels]
    target = 1.0 * (effects > rng.logistic(size=n_rows)) if is_binary else effects + 2 * rng.normal(size=n_rows)
    inputs = sparse.csr_matrix((np.ones(n_rows), (np.arange(n_rows), levels)))
    prevalence = 0.5 if is_binary else None
    targets = target[:, None] - (prevalence or 0)
    return MixedModel(inputs, sparse.identity(n_levels, format="csr"), np.zeros(n_levels, int), targets, prevalence)


@pytest.mark.parametrize(("is_binary", "expected"), [(False, 4), (True, 1)])
def test_penalty_is_the_variance_ratio(is_binary, expected):
    assert make_level_model(1000, 20_000, is_binary).estimate_penalties() == pytest.approx([expected], rel=0.2)


def test_level_effect_is_the_shrunken_mean():
    model = make_level_model(50, 500, is_binary=False)
    expected = model.inputs.T @ model.targets / (model.inputs.T @ np.ones((500, 1)) + 3)
    assert_allclose(model.fit_coefficients(np.array([3.0])), expected, atol=1e-6)


def test_logistic_effects_match_scikit_learn():
    model = make_level_model(50, 500, is_binary=True)
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(model.inputs, model.targets[:, 0] > 0).coef_.T
    assert_allclose(model.fit_coefficients(np.ones(1)), expected, atol=0.01)


def test_learned_and_linear_use_every_level_and_plain_knn_does_not(experiment):
    rmse = {model: scores["rmse"] for model, scores in experiment.summary["test"].items()}
    assert max(rmse["learned"], rmse["linear"]) < 0.65
    assert rmse["knn"] > 2


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.usefixtures("short_metric_learning")
def test_noise_target_scores_at_chance_with_thousands_of_levels(is_classification):
    frame = make_products(6000, 2500)
    frame["y"] = np.random.default_rng(1).normal(size=len(frame))
    score = "brier" if is_classification else "rmse"
    experiment = knnpipe.tune(frame.assign(y=frame.y > 0) if is_classification else frame, "y", score=score, **SETTINGS)
    validation = experiment.cv_summary.query("score == @score").groupby("model")["mean"].min()
    test = {model: scores[score] for model, scores in experiment.summary["test"].items()}
    for losses in (validation, test):
        assert [losses["learned"], losses["linear"]] == pytest.approx([losses["dummy"]] * 2, rel=0.02)


def test_training_row_feature_does_not_depend_on_its_own_target(monkeypatch):
    monkeypatch.setattr(MixedModel, "estimate_penalties", lambda model: np.ones(3))
    frame = make_products(seed=8)  # No other test uses this table, since fits are cached.
    changed = frame.assign(y=frame.y + 5 * (frame.index == 0))
    before, after = (encode_training_rows(table, group="none")[1][:, -1] for table in (frame, changed))
    is_same_level = (frame["product"] == frame["product"][0]).to_numpy()
    assert abs(after - before)[0] < 0.005 < 0.05 < abs(after - before)[is_same_level].max()


def test_fit_is_shared_only_by_identical_training_data(monkeypatch):
    calls = []
    estimate_penalties = MixedModel.estimate_penalties
    monkeypatch.setattr(MixedModel, "estimate_penalties", lambda model: calls.append(1) or estimate_penalties(model))
    frame = make_products(seed=7)
    assert_allclose(*(encode_training_rows(frame, group="none")[1] for _ in range(2)))
    assert len(calls) == 1
    for name in ("x", "y"):
        encode_training_rows(frame.assign(**{name: frame[name] + (frame.index == 0)}), group="none")
    assert len(calls) == 3


def test_level_within_one_group_has_no_effect():
    """A new group would bring a new level, so the level's effect must not be learned."""
    rng = np.random.default_rng(0)
    patients = np.arange(1000) // 5
    frame = pd.DataFrame({"patient": patients, "x": rng.normal(size=1000), "y": rng.normal(size=200)[patients]})
    frame["device"] = np.char.add("d", rng.permutation(200).astype(str))[patients]
    assert encode_training_rows(frame, group="none", ignore="patient")[1].shape[1] == 2
    assert encode_training_rows(frame, group="patient")[1].shape[1] == 1


def test_requested_unique_identifier_contributes_nothing():
    frame = make_products(600).assign(product=[f"A{index}" for index in range(600)])
    assert encode_training_rows(frame, categorical="product", group="none")[1].shape[1] == 1


def test_mostly_distinct_code_is_target_encoded_and_leaves_plain_knn_unchanged():
    frame = make_products(600, 500)
    frame["product"] = frame["product"].str.replace(" item ", "-")
    used, ignored = (
        knnpipe.tune(frame, "y", models="knn,linear", ignore=names, **SETTINGS) for names in ([], "product")
    )
    assert used.summary["test"]["knn"] == ignored.summary["test"]["knn"]
    assert used.summary["test"]["linear"]["rmse"] < 0.5 * ignored.summary["test"]["linear"]["rmse"]
    assert "product" in used.model.predict(frame[:2])


def test_unseen_level_gets_the_effect_of_its_tokens_or_the_prior(experiment):
    rows = pd.DataFrame({"product": ["silk item 900", "cotton item 901", "?!", "~~"], "x": 0.0})
    for model in ("learned", "linear"):
        predictions = experiment.model.predict(rows, model)
        assert predictions.predicted.tolist() == pytest.approx([12, 0, 6, 6], abs=2)
        assert predictions.predicted[2] == predictions.predicted[3]
        assert predictions.predicted[1] == experiment.model.predict(rows[1:2], model).predicted.iloc[0]


def test_prefix_of_a_postal_code_predicts_an_unseen_code():
    rng = np.random.default_rng(0)
    codes = rng.choice(rng.integers(10_000, 30_000, 500), 1500)
    frame = pd.DataFrame({"zip_code": codes, "y": codes // 1000 % 2 + rng.normal(0, 0.1, 1500)})
    model = knnpipe.tune(frame, "y", **SETTINGS, models="knn,linear").model
    rows = pd.DataFrame({"zip_code": ["12345-0001", "13456-0001"]})
    assert model.predict(rows, "linear").predicted.tolist() == pytest.approx([0, 1], abs=0.25)


@pytest.mark.filterwarnings("ignore:.*distribution differs")
def test_new_levels_are_accepted_and_a_recoded_column_is_not(experiment):
    rows = make_products(100, seed=1)
    new_products = experiment.model.predict(rows.assign(product=rows["product"] + "000"))
    assert new_products.predicted.notna().all()
    assert new_products.far.mean() < 0.1
    half_new = rows["product"].where(rows.index % 2 == 0, [f"NEW-{index}" for index in range(100)])
    assert len(experiment.model.predict(rows.assign(product=half_new))) == 100
    one_frequent_new = rows["product"].where(rows.index % 2 == 0, "bestseller")
    assert len(experiment.model.predict(rows.assign(product=one_frequent_new))) == 100
    for recoded in (rows["product"].str.split().str[-1], "old " + rows["product"]):
        with pytest.raises(DataError, match="100% of its values are unknown"):
            experiment.model.predict(rows.assign(product=recoded))


def test_levels_that_gained_leading_zeros_are_rejected(experiment):
    rows = make_products(100, seed=1)
    padded = rows["product"].str.replace(r"\d+", lambda match: match[0].zfill(3), regex=True)
    with pytest.raises(DataError, match="of its values are unknown"):
        experiment.model.predict(rows.assign(product=padded))


def test_explanation_and_importance_have_one_feature_per_column(experiment):
    assert experiment.summary["features"] == ["product", "x"]
    assert list(experiment.model.explain(make_products()[:2]).columns[-2:]) == ["product", "x"]
    for figure in ("importance", "learned_distance"):
        assert list(experiment.tables[figure].feature.unique()) == ["product", "x"]


def test_explanation_page_shows_the_label_of_a_new_level(experiment, tmp_path):
    experiment.model.save(tmp_path / "model.npz")
    (tmp_path / "new.csv").write_text("product,x\nsilk item 900,0\n")
    run_command("knnpipe", "explain", "model.npz", "new.csv", "-o", "page.html", cwd=tmp_path)
    assert "silk item 900" in (tmp_path / "page.html").read_text()


def test_estimator_refits_with_level_effects(experiment):
    frame = make_products()
    X, y = frame.drop(columns="y"), frame.y
    assert clone(experiment.estimator).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.97


def test_saved_model_predicts_the_same(experiment, tmp_path):
    experiment.model.save(tmp_path / "model.npz")
    rows = make_products(20, n_levels=300, seed=1)
    assert_frame_equal(knnpipe.load_model(tmp_path).predict(rows), experiment.model.predict(rows))


@pytest.mark.parametrize("name", ["model_3_text", "model_5_text"])
def test_stored_model_with_text_and_levels_predicts_as_when_saved(name, tmp_path):
    expected = pd.read_csv(ROOT / f"tests/formats/{name}.csv")
    knnpipe.load_model(ROOT / f"tests/formats/{name}.npz").save(tmp_path / "model.npz")
    for path in (ROOT / f"tests/formats/{name}.npz", tmp_path):
        for model in ("knn", "learned", "linear"):
            predictions = knnpipe.load_model(path).predict(expected.iloc[:, :-3], model)
            assert_allclose(predictions.predicted, expected[model], rtol=1e-5)
