"""Saving and loading a model, and its prediction table."""

import doctest
import io

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES, ROOT, run_command
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from knnpipe import KnnpipeError, cli, load_model, tune
from knnpipe.inference import prediction_table
from knnpipe.saved_model import Model
from knnpipe.utils.tables import to_csv_bytes

KNN_ONLY = {"models": "knn", "k_values": 3, "metrics": "l2", "folds": 2}


@pytest.fixture(scope="module")
def experiment():
    return tune(RESOURCES / "penguins.csv", "species", k_values=5, metrics="l2", folds=2)


@pytest.fixture
def model_path(experiment, tmp_path):
    experiment.model.save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.mark.parametrize("name", ["knn", "learned", "linear", "dummy"])
def test_saved_model_reproduces_test_predictions(experiment, model_path, penguins, name, monkeypatch):
    monkeypatch.setattr(prediction_table, "_MAX_CHUNK_ELEMENTS", 200)
    expected = experiment.test_predictions.query("model == @name").set_index("row").rename_axis(None)
    rows = penguins.loc[expected.index].iloc[:, ::-1].rename(columns=str.upper).drop(columns="SPECIES")
    predictions = load_model(model_path.parent).predict(rows, name)
    assert_frame_equal(predictions.drop(columns="far"), expected.drop(columns=["model", "actual"]), check_exact=True)


@pytest.mark.parametrize("documented_object", [Model, load_model])
def test_docstring_examples(documented_object, experiment, penguins, tmp_path, monkeypatch):
    (tmp_path / "resources").symlink_to(RESOURCES)
    monkeypatch.chdir(tmp_path)
    namespace = {"model": experiment.model, "penguins": penguins}
    runner = doctest.DocTestRunner()
    for examples in doctest.DocTestFinder().find(documented_object, globs=namespace):
        runner.run(examples)
    assert runner.tries > 0
    assert runner.failures == 0


def test_format_1_model_predicts_as_when_saved(penguins):
    predictions = load_model(ROOT / "tests/formats/model_1.npz").predict(penguins, interval=0.9)
    expected = pd.read_csv(ROOT / "tests/formats/model_1.csv")
    assert_frame_equal(predictions, expected.fillna({"set": expected.predicted}))  # Format 1 allowed empty sets.


@pytest.mark.parametrize("name", ["model_2", "model_2_numbers", "model_3"])
def test_older_format_predicts_same_before_and_after_saving(penguins, name, tmp_path):
    expected = pd.read_csv(ROOT / f"tests/formats/{name}.csv", index_col=0)
    n_neighbors = 2 if "neighbor_1" in expected else 0
    load_model(ROOT / f"tests/formats/{name}.npz").save(tmp_path / "model.npz")
    for path in (ROOT / f"tests/formats/{name}.npz", tmp_path):
        predictions = load_model(path).predict(penguins[::6], "learned", interval=0.9, neighbors=n_neighbors)
        assert_frame_equal(predictions, expected)


def test_predict_command_matches_api_and_keeps_output_on_error(experiment, model_path, penguins, tmp_path):
    predict = ["knnpipe", "predict", model_path.name, "new.csv", "-o"]
    penguins.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    run_command(*predict, "out.csv", "--interval", 0.9, "--neighbors", 2, cwd=tmp_path)
    output = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert_frame_equal(output, experiment.model.predict(penguins, interval=0.9, neighbors=2))

    penguins.drop(columns="sex").to_csv(tmp_path / "new.csv", index=False)
    message = run_command(*predict, "out.csv", cwd=tmp_path, should_succeed=False)
    assert message == "knnpipe: error: new.csv lacks 'sex', which the model needs.\n"
    assert len(pd.read_csv(tmp_path / "out.csv")) == 344


def test_predict_command_does_not_overwrite_its_input(model_path, penguins, tmp_path):
    penguins.to_csv(data := tmp_path / "new.csv", index=False)
    with pytest.raises(KnnpipeError, match="is an input"):
        cli.predict(model_path.parent, data, output=data)


def test_unseen_level_unseen_missing_value_and_outlier_are_far(experiment, penguins):
    rows = penguins.head(3).assign(island=["Atlantis", None, "DREAM "], body_mass_g=[np.nan, 4000, 1e6])
    assert experiment.model.predict(rows).far.tolist() == [True, True, True]


def test_label_variant_and_familiar_missing_value_are_not_far(experiment, penguins):
    assert not experiment.model.predict(penguins.head(1).assign(sex=None, island="TORGERSEN ")).far.any()


def test_input_without_rows_returns_columns(experiment, penguins):
    predictions = experiment.model.predict(penguins.head(0), interval=0.9, neighbors=1)
    assert list(predictions)[:2] == ["predicted", "p_Adelie"]


def test_predicted_labels_have_target_type(penguins):
    for labels in (penguins.species.str.len(), penguins.species == "Gentoo"):
        model = tune(penguins.assign(species=labels), "species", **KNN_ONLY).model
        assert (model.predict(penguins).predicted == labels).mean() > 0.95


@pytest.mark.parametrize("name", ["guess", "next", "actual_1"])
def test_input_column_named_like_label_column_is_unchanged(name, tmp_path):
    data = pd.DataFrame({"x": np.arange(60) / 7, "y": np.arange(60) // 30})

    renamed = data.rename(columns={"x": name})
    explanation = tune(renamed, "y", **KNN_ONLY).model.explain(renamed[:1], "knn")
    assert_allclose(explanation[name], data.x[explanation.neighbor])

    identifiers = [f"id{index}" for index in range(60)]
    data.assign(**{name: identifiers}).to_csv(tmp_path / "rows.csv", index=False)
    model = tune(tmp_path / "rows.csv", "y", **KNN_ONLY).model
    assert model.predict(tmp_path / "rows.csv")[name].tolist() == identifiers


def test_corrupt_model_file_raises_error(model_path):
    content = model_path.read_bytes()
    for corrupt_content in (content[: len(content) // 2], content[:9000] + b"x" * 9 + content[9009:], b""):
        model_path.write_bytes(corrupt_content)
        with pytest.raises(KnnpipeError, match="damaged"):
            load_model(model_path)


def test_edited_or_newer_model_file_raises_error(model_path):
    arrays = dict(np.load(model_path))
    for changes, message in (
        ({"format_version": 99}, "format 99.*Upgrade"),
        ({"array_1": arrays["array_1"] + 5}, "damaged"),
        ({"array_0": np.array([{}])}, "damaged"),
    ):
        np.savez(model_path, **arrays | changes)
        with pytest.raises(KnnpipeError, match=message):
            load_model(model_path)


def test_weighted_neighbor_targets_sum_to_prediction():
    data = pd.read_csv(RESOURCES / "teaching.csv").drop(columns="true_y")
    model = tune(data, "y", weights="distance", **KNN_ONLY | {"k_values": 4}).model
    predictions = model.predict(data[:50] + 0.01, "knn", neighbors=6)
    weights, targets = (predictions.filter(like=prefix).to_numpy() for prefix in ("weight_", "actual_"))
    assert_allclose((weights * targets).sum(axis=1), predictions.predicted)
    assert_allclose(targets, data.y.to_numpy()[predictions.filter(like="neighbor_")])
    assert not weights[:, 4:].any()


@pytest.mark.parametrize("k", [1, 15])
@pytest.mark.parametrize("is_classification", [False, True])
def test_intervals_and_sets_have_nominal_coverage(is_classification, k):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 12_000)
    y = np.sin(3 * x) + x * rng.normal(size=len(x)) / 4
    data = pd.DataFrame({"x": x, "z": rng.random(len(x)), "y": np.digitize(y, [-0.5, 0.5]) if is_classification else y})
    experiment = tune(data, "y", k_values=k, metrics="l2", weights="uniform", models="knn")
    test = data[experiment.splits.part == "test"]
    predictions = experiment.model.predict(test, "knn", 0.9)
    if is_classification:
        coverage = np.mean([str(label) in members for label, members in zip(test.y, predictions["set"], strict=True)])
    else:
        coverage = test.y.between(predictions.lower, predictions.upper).mean()
        widths = predictions.upper - predictions.lower
        if k > 1:  # The noise grows with x, which a single neighbor cannot show.
            assert widths[test.x > 2].mean() > 1.5 * widths[test.x < 1].mean()
    assert coverage == pytest.approx(0.9, abs=0.02)
    assert experiment.summary["coverage"]["knn"][2]["covered"] == pytest.approx(coverage)


def test_csv_output_preserves_floats_and_escapes_formulas():
    table = pd.DataFrame({"=x": [0.1 + 0.2, np.nan, 1e-300, 4], "label": ['a,"b"\n', "=1+1", "-1", "@cmd"]})
    parsed = pd.read_csv(io.BytesIO(to_csv_bytes(table)))
    assert parsed["label"].tolist() == ['a,"b"\n', "'=1+1", "-1", "'@cmd"]
    assert_array_equal(parsed["'=x"], table["=x"])


def test_new_file_may_have_other_csv_conventions(tmp_path):
    rows = "".join(f"{['poor', 'average'][index % 2]};{index},5;{index * 3},25\n" for index in range(40))
    (tmp_path / "train.csv").write_text(f"grade;x;y\n{rows}")
    (tmp_path / "new.csv").write_text("grade,x\npoor,1.125\n\n,\naverage,3\n")
    model = tune(tmp_path / "train.csv", "y", **KNN_ONLY | {"models": "knn,linear"}).model
    expected = model.predict(pd.DataFrame({"grade": ["poor", None, "average"], "x": [1.125, None, 3]}))
    assert_frame_equal(model.predict(tmp_path / "new.csv"), expected)
    assert_frame_equal(model.predict({"grade": "poor", "x": 1.125}), expected[:1])


def test_unnamed_columns_are_matched_by_position(tmp_path):
    (tmp_path / "train.csv").write_text("a,red,big\nb,blue,small\n" * 20)
    (tmp_path / "new.csv").write_text("blue,small\n")
    model = tune(tmp_path / "train.csv", "c1", **KNN_ONLY).model
    assert model.predict(tmp_path / "new.csv").predicted.tolist() == ["b"]
    with pytest.raises(KnnpipeError, match="5 unnamed columns"):
        model.predict(np.ones((2, 5)))


def test_date_order_resolves_ambiguous_dates(weather, tmp_path):
    model = tune(weather, "temp_max", time="none", **KNN_ONLY).model
    rows = weather[1:5]
    rows.to_csv(path := tmp_path / "new.csv", index=False, date_format="%m/%d/%Y")
    with pytest.raises(KnnpipeError, match="Set date_order"):
        model.predict(path)
    assert model.predict(path, date_order="mdy").predicted.tolist() == model.predict(rows).predicted.tolist()
