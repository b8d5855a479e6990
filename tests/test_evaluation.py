"""`knnpipe evaluate` and `Model.evaluate`."""

import json

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import ROOT
from pandas.testing import assert_frame_equal
from samples import SMALL_GRID, make_airline_series, make_island_table, make_table
from sklearn import metrics

from knnpipe import KnnpipeError, cli, load_model, tune
from knnpipe.inference import input_batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tune_knn(data, target="y", **settings):
    return tune(data, target, **SMALL_GRID | {"models": "knn", "folds": 2} | settings)


def make_visits(n_patients, seed=0):
    """Return four similar rows for each patient."""
    patients = make_table(n_patients, 2, seed).assign(patient=np.arange(n_patients) + 1000 * seed)
    patients["site"] = np.resize(["north", "south"], n_patients)
    visits = patients.loc[patients.index.repeat(4)].reset_index(drop=True)
    noise = np.random.default_rng(seed).normal(0, 0.1, len(visits))
    return visits.assign(x0=visits.x0 + noise, y=np.where(visits.y, "ill", "well"))


def get_test_rows(experiment, data):
    return data.iloc[experiment.test_predictions.row.unique()]


@pytest.fixture(scope="module")
def clinical():
    settings = {"group": "patient", "subgroups": "site", "ignore": "site", "positive": "ill", "miss_cost": 3}
    return tune_knn(make_visits(120), k_values=15, **settings)


@pytest.fixture
def visits():
    return make_visits(60, seed=1)


@pytest.fixture(scope="module")
def regressor():
    return tune_knn(make_table()).model


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (make_table(), {"models": ["knn", "linear", "dummy"]}),
        (make_table(n_classes=3), {"models": ["knn", "linear", "dummy"]}),
        (make_visits(80), {"group": "patient", "positive": "ill", "miss_cost": 3}),
        (make_table().assign(day=np.arange(200) // 2), {"time": "day", "final_fit": "training"}),
        (make_island_table(200).rename(columns={"rain": "y"}), {"spatial_blocks": "100 km"}),
    ],
    ids=["regression", "classes", "groups", "time", "spatial_blocks"],
)
def test_test_rows_reproduce_run_summary(data, settings, tmp_path):
    experiment = tune_knn(data, **settings)
    experiment.model.save(tmp_path / "model.npz")
    expected = experiment.summary
    for name in expected["test"]:
        summary = load_model(tmp_path).evaluate(get_test_rows(experiment, data), name).summary
        assert summary["test"][name] == pytest.approx(expected["test"][name])
        assert summary["coverage"][name] == [pytest.approx(row) for row in expected["coverage"][name]]
        assert summary["data"]["n_blocks"] == expected["data"]["n_test_units"]
        assert summary["threshold"] == expected["threshold"]


def test_forecast_reproduces_test_predictions_at_every_step():
    data = make_airline_series()
    experiment = tune_knn(data[:120], time="month", lags=3, horizon=2, test_data=data[120:], final_fit="training")
    evaluation = experiment.model.evaluate(data[120:])
    assert evaluation.summary["test"]["knn"] == pytest.approx(experiment.summary["test"]["knn"])
    assert evaluation.summary["by_step"]["knn"] == pytest.approx(experiment.summary["by_step"]["knn"])
    assert evaluation.summary["data"]["n_blocks"] == 6
    assert "forecast step" in evaluation.report


def test_command_writes_scores_that_scikit_learn_reproduces(clinical, visits, tmp_path):
    clinical.model.save(model_path := tmp_path / "model.npz")
    model_bytes = model_path.read_bytes()
    visits.to_csv(tmp_path / "new.csv", index=False)
    cli.evaluate(model_path, tmp_path / "new.csv", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    table = pd.read_csv(tmp_path / "out/predictions.csv")
    actual, predicted = table.actual == "ill", table.predicted == "ill"
    expected = {
        "error": metrics.zero_one_loss(actual, predicted),
        "accuracy": metrics.accuracy_score(actual, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(actual, predicted),
        "sensitivity": metrics.recall_score(actual, predicted),
        "specificity": metrics.recall_score(~actual, ~predicted),
        "precision": metrics.precision_score(actual, predicted),
        "f1": metrics.f1_score(actual, predicted),
        "roc_auc": metrics.roc_auc_score(actual, table.p_ill),
        "average_precision": metrics.average_precision_score(actual, table.p_ill),
        "log_loss": metrics.log_loss(actual, table.p_ill),
        "brier": metrics.brier_score_loss(actual, table.p_ill),
        "cost": (3 * (actual & ~predicted) + (predicted & ~actual)).mean(),
    }
    assert summary["test"]["knn"] == pytest.approx(expected)
    assert predicted.equals(table.p_ill >= summary["threshold"] * (1 - 1e-5))
    assert table.predicted.tolist() == clinical.model.predict(visits).predicted.tolist()
    confusion = {(row["actual"], row["predicted"]): row["rows"] for row in summary["confusion"]}
    assert confusion == table.value_counts(["actual", "predicted"]).to_dict()
    assert model_path.read_bytes() == model_bytes
    assert BeautifulSoup((tmp_path / "out/report.html").read_text(), "html.parser").select("#calibration img")


def test_subgroups_have_both_rates_with_counts(clinical, visits):
    evaluation = clinical.model.evaluate(visits)
    run_table = clinical.test_predictions.assign(subgroup_site=lambda table: make_visits(120).site[table.row].values)
    for page, records, table in (
        (evaluation.report, evaluation.summary["subgroups"], evaluation.predictions),
        (clinical.report, clinical.tables["subgroups"].to_dict("records"), run_table),
    ):
        html_rows = BeautifulSoup(page, "html.parser").select("#by-subgroup tbody tr")
        for record, html_row, (_, rows) in zip(records, html_rows, table.groupby("subgroup_site"), strict=True):
            for rate, label in (("sensitivity", "ill"), ("specificity", "well")):
                is_correct = rows.predicted[rows.actual == label] == label
                assert record[rate] == pytest.approx(is_correct.mean())
                assert f"{is_correct.sum()} of {len(is_correct)}" in html_row.text


def test_intervals_resample_groups_and_absent_columns_warn(clinical, visits):
    grouped = clinical.model.evaluate(visits).summary
    renamed = visits.rename(columns={"patient": "person"}).drop(columns="site")
    with pytest.warns(UserWarning, match="lacks the group column 'patient'"):
        ungrouped = clinical.model.evaluate(renamed).summary
    widths = [np.ptp(summary["test_interval"]["knn"]["accuracy"]) for summary in (grouped, ungrouped)]
    assert widths[0] > 1.4 * widths[1]
    assert any("lacks 'site'" in notice for notice in ungrouped["notices"])
    assert clinical.model.evaluate(renamed, group="person").summary["test_interval"] == grouped["test_interval"]
    with pytest.raises(KnnpipeError, match="group 'persons' is not a column"):
        clinical.model.evaluate(renamed, group="persons")


def test_batches_give_same_result_as_one_table(clinical, visits, monkeypatch):
    visits.loc[[3, 200], "y"] = ["unsure", "Unsure"]
    expected = clinical.model.evaluate(visits)
    read_batches = input_batches.read_batches

    def read_small_batches(data, request):
        for start in range(0, len(data), 50):
            yield from read_batches(data[start : start + 50], request)

    monkeypatch.setattr(input_batches, "read_batches", read_small_batches)
    evaluation = clinical.model.evaluate(visits)
    assert evaluation.summary["test_interval"] == expected.summary["test_interval"]
    assert evaluation.summary["coverage"] == expected.summary["coverage"]
    labels = {"Unsure": "unsure"}
    tables = (result.predictions.replace(labels).rename(columns=str.lower) for result in (evaluation, expected))
    assert_frame_equal(*tables)


def test_letter_case_and_unlabeled_rows_do_not_change_scores(clinical, visits):
    edited = pd.concat([visits[:8].assign(y=None), visits.assign(y=visits.y.str.upper())]).rename(columns=str.upper)
    evaluation = clinical.model.evaluate(edited)
    assert evaluation.summary["test"] == clinical.model.evaluate(visits).summary["test"]
    assert evaluation.summary["data"]["n_dropped"] == 8
    assert evaluation.predictions.row.tolist() == list(range(8, len(edited)))


def test_unseen_class_counts_as_error(clinical, visits):
    visits.loc[:11, "y"] = "dead"
    with pytest.warns(UserWarning, match="'dead' occurs only"):
        evaluation = clinical.model.evaluate(visits)
    table = evaluation.predictions
    assert table.actual.tolist() == visits.y.tolist()
    assert evaluation.summary["test"]["knn"]["accuracy"] == pytest.approx((table.actual == table.predicted).mean())
    assert "dead" in evaluation.report


@pytest.mark.parametrize("row_count", [1, 100])
def test_single_class_leaves_its_complement_undefined(clinical, visits, row_count):
    evaluation = clinical.model.evaluate(visits[visits.y == "well"][:row_count])
    scores = evaluation.summary["test"]["knn"]
    assert scores["specificity"] == pytest.approx((evaluation.predictions.predicted == "well").mean())
    assert (scores["sensitivity"], scores["roc_auc"]) == (None, None)
    assert "The test set has no rows of" in evaluation.report


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table.drop(columns="y"), "The target 'y' is not a column"),
        (lambda table: table.assign(y=None), "No row .* has a value of the target"),
        (lambda table: table[:0], "No row .* has a value of the target"),
        (lambda table: table.assign(y=1 * (table.y == "ill")), "holds '0', '1', but the model's classes are 'ill'"),
    ],
)
def test_unusable_target_is_rejected(clinical, visits, edit, message):
    with pytest.raises(KnnpipeError, match=message):
        clinical.model.evaluate(edit(visits))


def test_total_row_is_not_scored(regressor):
    table = make_table(50, seed=1).assign(y=lambda table: table.y.abs())
    with_total = pd.concat([table, table.sum().to_frame().T], ignore_index=True)
    assert regressor.evaluate(with_total).summary["test"] == regressor.evaluate(table).summary["test"]


def test_training_rows_warn_and_new_rows_do_not(regressor):
    with pytest.warns(UserWarning, match="75% of the labeled rows equal a training row"):
        regressor.evaluate(make_table())
    assert regressor.evaluate(make_table(seed=1)).summary["notices"] == []


def test_drift_is_listed_and_column_names_stay_text():
    name = "<script>alert(1)</script>"
    model = tune_knn(make_table().rename(columns={"x1": name})).model
    evaluation = model.evaluate(make_table(seed=1).assign(**{name: lambda table: table.x1 + 3}))
    assert [record["feature"] for record in evaluation.summary["drift"]] == [name]
    page = BeautifulSoup(evaluation.report, "html.parser")
    assert page.select_one("#drift tbody th").text == name
    assert page.select("script") == []


def test_user_score_is_imported_only_when_allowed(tmp_path):
    score, table = "sklearn.metrics:median_absolute_error", make_table(20, seed=1)
    tune_knn(make_table(60), score=score, greater_is_better=False).model.save(tmp_path / "model.npz")
    with pytest.warns(UserWarning, match="--allow-import"):
        assert score not in load_model(tmp_path).evaluate(table).summary["test"]["knn"]
    evaluation = load_model(tmp_path, allow_import=True).evaluate(table)
    expected = metrics.median_absolute_error(evaluation.predictions.actual, evaluation.predictions.predicted)
    assert evaluation.summary["test"]["knn"][score] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["summary.json", "predictions.csv", "report.html"])
def test_save_replaces_only_its_own_unedited_files(regressor, tmp_path, name):
    first, second = (regressor.evaluate(make_table(20, seed=seed)) for seed in (1, 2))
    (tmp_path / name).write_text("notes")
    with pytest.raises(KnnpipeError, match=f"{name}' was not written by knnpipe evaluate"):
        first.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]

    (tmp_path / name).rename(tmp_path / "notes.txt")
    first.save(tmp_path)
    second.save(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text()) == second.summary
    (tmp_path / name).write_text("edited")
    with pytest.raises(KnnpipeError, match="was edited"):
        first.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "notes"


@pytest.mark.parametrize("name", ["model_1", "model_2", "model_2_numbers", "model_3"])
def test_older_format_is_evaluated_with_default_settings(penguins, name):
    model = load_model(ROOT / f"tests/formats/{name}.npz")
    evaluation = model.evaluate(penguins)
    predictions = evaluation.predictions
    expected = model.predict(penguins).predicted[predictions.row]
    assert predictions.predicted.tolist() == expected.tolist()
    assert any("predates format 5" in notice for notice in evaluation.summary["notices"])


@pytest.mark.parametrize("name", ["model_3_series", "model_4_series"])
def test_older_forecast_format_is_evaluated(name):
    expected = pd.read_csv(ROOT / f"tests/formats/{name}.csv")[::2]
    rows = expected.drop(columns="predicted").assign(y=expected.predicted + 1)
    predictions = load_model(ROOT / f"tests/formats/{name}.npz").evaluate(rows, "knn").predictions
    assert predictions.query("step == 1").predicted.tolist() == pytest.approx(expected.predicted.tolist())


def test_format_5_keeps_test_settings(penguins):
    evaluation = load_model(ROOT / "tests/formats/model_5.npz").evaluate(penguins[::7])
    assert_frame_equal(evaluation.predictions, pd.read_csv(ROOT / "tests/formats/model_5.csv"), check_dtype=False)
    summary = evaluation.summary
    assert (summary["score"], summary["positive"], summary["miss_cost"]) == ("cost", "male", 2)
    assert summary["data"]["group"] == "body_mass_g"
    assert {record["column"] for record in summary["subgroups"]} == {"island"}
