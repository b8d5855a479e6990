"""Free text as a feature."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import run_command
from numpy.testing import assert_allclose
from samples import make_review_table
from sklearn.feature_extraction.text import TfidfTransformer

import knnpipe
from knnpipe.datasets.text import HASH_BITS
from knnpipe.models.learned import metric_learning
from knnpipe.preprocessing.text import compute_tfidf, count_terms, select_vocabulary

SMALL_GRID = {"target": "liked", "models": "knn", "k_values": 15, "metrics": "l2", "weights": "uniform", "folds": 2}
WITH_LEARNED = SMALL_GRID | {"models": "knn,learned"}


@pytest.fixture
def few_iterations(monkeypatch):
    """Shorten metric learning, for tests that do not depend on its convergence."""
    monkeypatch.setattr(metric_learning, "_MIN_ITERATIONS", 20)
    monkeypatch.setattr(metric_learning, "_MAX_ITERATIONS", 20)


def make_tokens(n_texts, seed=0):
    """Return texts of 12 words from a vocabulary of 300, with no stems."""
    return np.random.default_rng(seed).integers(1, 301, (n_texts, 12)) * 2.0**HASH_BITS


def test_tfidf_matches_scikit_learn():
    training_counts, query_counts = count_terms(make_tokens(200)), count_terms(make_tokens(20, seed=1))
    vocabulary, idf = select_vocabulary(training_counts)
    expected = (
        TfidfTransformer(sublinear_tf=True).fit(training_counts[:, vocabulary]).transform(query_counts[:, vocabulary])
    )
    assert_allclose(compute_tfidf(query_counts, vocabulary, idf).toarray(), expected.toarray(), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"n_words": 2},
        {"n_words": 600, "neutral_words": ["the", "of", "and", "it"]},
        {
            "separator": "",
            "positive_words": ["很好", "美味"],
            "negative_words": ["难吃", "失望"],
            "neutral_words": list("我你他的了在是有这个们来到时大地为子中"),
        },
    ],
    ids=["short", "long", "unspaced"],
)
@pytest.mark.usefixtures("few_iterations")
def test_text_column_predicts_target(options):
    summary = knnpipe.tune(make_review_table(**options), **WITH_LEARNED).summary
    assert summary["features"] == ["review"]
    assert summary["test"]["learned"]["error"] < 0.05


@pytest.mark.usefixtures("few_iterations")
def test_uninformative_text_scores_at_chance():
    data = make_review_table(800)
    data["liked"] = np.random.default_rng(1).permutation(data.liked)
    experiment = knnpipe.tune(data, **WITH_LEARNED)
    assert experiment.cv_summary.query("score == 'error'")["mean"].min() > 0.42
    assert experiment.summary["test"]["learned"]["error"] > 0.4


def test_identifier_columns_are_excluded_unless_listed_in_text():
    data = make_review_table(200)
    data["name"] = [f"Smith{i}, Mr. John Henry" for i in range(200)]
    data["address"] = [f"{i} the old mill by the long lane" for i in range(200)]
    data["ticket"] = [f"A/5 {i}" for i in range(200)]
    assert knnpipe.tune(data, **SMALL_GRID).summary["features"] == ["review"]
    assert knnpipe.tune(data, text="name", **SMALL_GRID).summary["features"] == ["review", "name"]


@pytest.mark.slow
def test_text_works_in_workflow_saved_model_and_explanations(tmp_path):
    data = make_review_table().assign(price=np.arange(400) % 7 / 2)
    data.loc[3, "review"] = None
    data.to_csv(tmp_path / "shop.csv", index=False)
    run_command("knnpipe", "run", "shop.csv", "--target", "liked", "--set", "figure_formats=svg", cwd=tmp_path)
    results = tmp_path / "results/shop"
    summary = json.loads((results / "summary.json").read_text())
    assert summary["test"] == knnpipe.tune(data, target="liked").summary["test"]
    for figure in ["importance", "learned_distance"]:
        assert set(pd.read_csv(results / f"figures/{figure}.csv").feature) == {"review", "price"}

    model = knnpipe.load_model(results)
    queries = pd.DataFrame({"review": ["A LOVELY thing, really!", "so stale", None], "price": 1.0})
    assert model.predict(queries).predicted[:2].tolist() == ["yes", "no"]
    assert model.predict(queries[:1]).p_yes[0] == model.predict(queries).p_yes[0]
    explanation = model.explain(queries[:2])
    assert explanation.review.fillna("").tolist() == data.review[explanation.neighbor].fillna("").tolist()


def test_multiline_text_with_commas_is_one_value(tmp_path):
    data = make_review_table()[["liked", "review"]]
    data.loc[5, "review"] = "well\nso, good\nand, cheap\nreally, great"
    data.to_csv(tmp_path / "shop.csv", index=False)
    assert len(knnpipe.tune(tmp_path / "shop.csv", **SMALL_GRID).rows) == len(data)


FIRST_WORDS = ["Anna", "Boris", "Chen", "Dara", "Emil", "Fatima", "Gita", "Hugo", "Ines", "Jon"]
PAIRS = [f"{first} {second}son" for first in FIRST_WORDS for second in FIRST_WORDS]


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("title", PAIRS, True),
        ("productName", PAIRS, True),
        ("c", [f"{pair} and the {index} thieves" for index, pair in enumerate(PAIRS)], True),
        ("c", [pair.lower() for pair in PAIRS], False),
        ("comment", [pair.lower() for pair in PAIRS], True),
        ("c", [f"{pair.lower()} kit" for pair in PAIRS], True),
        ("c", PAIRS, False),
        ("c", [pair.replace(" ", ", Mrs. ") + " de Vries" for pair in PAIRS], False),
        ("customer", [f"jo {pair.lower()}" for pair in PAIRS], False),
        ("c", [f"{index} {pair} Street, Springfield, IL" for index, pair in enumerate(PAIRS)], False),
        ("c", [f"{pair.replace(' ', '.')}@example.org" for pair in PAIRS], False),
        ("c", [pair.replace(" ", ",") for pair in PAIRS[:70] + PAIRS[:30]], False),
        ("c", [pair.replace(" ", " binti al-") for pair in PAIRS], False),
        ("c", [f"{pair} ({index})" for index, pair in enumerate(PAIRS)], False),
        ("c", PAIRS[:60] + ["not given"] * 40, False),
        ("c", [f"محمد {chr(0x633 + index // 10)}ل{chr(0x633 + index % 10)}" for index in range(100)], False),
        ("c", [f"{index} rue {pair}" for index, pair in enumerate(PAIRS)], False),
        ("c", [f"{index} W 5th St" for index in range(100)], False),
        ("c", [f"Berliner Straße {index}, 10115 Köln" for index in range(100)], False),
        ("c", [f"SW{index}A 1AA" for index in range(100)], True),
        ("c", [pair.replace(" ", " of ") for pair in PAIRS], True),
        ("c", [f"这家店的菜很好吃{chr(0x4E00 + index)}" for index in range(100)], True),
        ("note_to_patient", [f"take {index} drops twice a day with water" for index in range(100)], True),
        ("c", [f"Sample {index}" for index in range(100)], False),
    ],
)
def test_short_phrases_are_features_unless_personal(read_dataset, name, values, is_feature):
    frame = pd.DataFrame({name: values, "x": np.arange(100) % 7 / 2, "y": np.arange(100) % 3})
    schema = read_dataset(frame.to_parquet, suffix=".parquet", group="none").schema
    assert (name in [column.name for column in schema.columns]) == is_feature
    assert name in schema.passthrough_columns
