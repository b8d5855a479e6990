"""`Model.evaluate` gives the same scores for each form of the same labeled rows."""

import numpy as np
import pytest
from samples import make_table

from knnpipe import KnnpipeError, tune
from knnpipe.inference import input_batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETTINGS = {"models": "knn", "k_values": 5, "metrics": "l2", "weights": "uniform", "scalings": "standard", "folds": 2}


def make_sales(row_count, seed):
    table = make_table(row_count, seed=seed)[["x0", "x1", "y"]].round(2)
    table.insert(0, "shop", np.resize(["north", "south"], row_count))
    return table.assign(x1=(table.x1 * 100).round() + 5000, y=table.y.abs())


@pytest.fixture(scope="module")
def model():
    return tune(make_sales(80, 0), "y", **SETTINGS).model


@pytest.fixture
def sales():
    return make_sales(40, 1)


@pytest.mark.parametrize("suffix", ["", ",,,\n", ",,,\nSource: annual report,,,\n"])
@pytest.mark.parametrize(("label", "statistic"), [("Total", "sum"), ("Average", "mean")])
def test_footer_is_not_scored(model, sales, tmp_path, label, statistic, suffix):
    footer = ",".join([label, *map(str, sales.iloc[:, 1:].agg(statistic).round(4))])
    (path := tmp_path / "new.csv").write_text(f"{sales.to_csv(index=False)}{footer}\n{suffix}")
    summary = model.evaluate(path).summary
    assert summary["test"]["knn"] == pytest.approx(model.evaluate(sales).summary["test"]["knn"])
    assert any(label in notice for notice in summary["notices"])


def test_total_of_several_batches_is_not_scored(model, sales, monkeypatch):
    expected = model.evaluate(sales).summary["test"]["knn"]
    sales.loc[40] = ["Total", *sales.iloc[:, 1:].sum()]
    read_batches = input_batches.read_batches

    def read_small_batches(data, request):
        for start in range(0, len(data) + 15, 15):
            yield from read_batches(data[start : start + 15], request)

    monkeypatch.setattr(input_batches, "read_batches", read_small_batches)
    assert model.evaluate(sales).summary["test"]["knn"] == pytest.approx(expected)


def test_thousands_points_are_not_read_as_decimal_points(model, sales, tmp_path):
    grouped = sales.assign(x1=[f"{value:,.0f}".replace(",", ".") for value in sales.x1])
    grouped.to_csv(path := tmp_path / "new.csv", sep=";", decimal=",", index=False)
    with pytest.raises(KnnpipeError, match="Set decimal"):
        model.evaluate(path)
    expected = model.evaluate(sales).summary["test"]["knn"]
    assert model.evaluate(path, decimal=",").summary["test"]["knn"] == pytest.approx(expected)


@pytest.mark.parametrize("convert", [lambda data: data, np.asarray], ids=["frame", "array"])
def test_separate_features_and_target_give_the_same_scores(sales, convert):
    training = make_sales(80, 0)
    expected = tune(training.drop(columns="shop"), "y", **SETTINGS).model.evaluate(sales).summary["test"]["knn"]
    model = tune(convert(training[["x0", "x1"]]), convert(training.y), **SETTINGS).model
    evaluation = model.evaluate((convert(sales[["x0", "x1"]]), convert(sales.y)))
    assert evaluation.summary["test"]["knn"] == pytest.approx(expected)


def test_values_in_place_of_names_are_rejected(model, sales):
    with pytest.raises(KnnpipeError, match=r"evaluate\(\(X, y\)\)"):
        model.evaluate(sales.drop(columns="y"), sales.y)
    with pytest.raises(KnnpipeError, match="name of one column"):
        model.evaluate(sales, group=sales.shop)
