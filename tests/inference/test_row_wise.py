"""`predict` returns one row per input row, and a row's result does not depend on the other rows."""

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from samples import SMALL_GRID

from knnpipe import KnnpipeError, tune

pytestmark = pytest.mark.filterwarnings("ignore:.*Check the units")

# For each column, values in the conventions of the training data, and then values in other conventions.
VALUES = {
    "label": (["yes", "no", "YES", ""], ["y", "T", "+", "-", "Na", "Mg", "NA", "Aa", "AA", "Max", "Total"]),
    "amount": (["5,200", "700", "1,250", ""], ["1,2", "1.234", "1.234,5", "2,345.5", "<1,500", "-9999", "?"]),
    "day": (["02/11/2024", "25/03/2024", ""], ["03/25/2024", "2024-05-06", "05/06/24", "2024-W07"]),
    "timestamp": (
        ["2024-03-05 09:00+01:00", "2024-03-05 10:00", ""],
        ["2024-07-05 09:00Z", "03/04/2024", "13/04/2024"],
    ),
    "unused": (["a", ""], ["1,2", "0.5", "12/31/2024"]),
}
ROWS = st.fixed_dictionaries(
    {name: st.sampled_from(4 * familiar + unfamiliar) for name, (familiar, unfamiliar) in VALUES.items()}
)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    amounts = rng.integers(500, 9000, 300)
    timestamps = pd.Timestamp("2024-01-01", tz="Europe/Berlin") + pd.to_timedelta(rng.integers(8000, size=300), "h")
    frame = pd.DataFrame(
        {
            "label": rng.choice(["yes", "no"], 300),
            "amount": [f"{amount:,}" for amount in amounts],
            "day": rng.permutation(pd.date_range("2024-01-01", periods=300).strftime("%d/%m/%Y")),
            "timestamp": timestamps.astype(str),
            "y": amounts / 10 + rng.normal(size=300),
        }
    )
    frame.loc[:59, "label"] = None
    return tune(frame, "y", metrics="l2", k_values=5, validation_size=0.3, final_fit="training", time="none").model


def make_rows(**columns):
    return pd.DataFrame({name: familiar[0] for name, (familiar, _) in VALUES.items()} | columns)


@pytest.mark.parametrize("separator", [None, ",", ";"])
@settings(max_examples=15, phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(rows=st.lists(ROWS, min_size=2, max_size=4), name=st.sampled_from(["knn", "learned", "linear"]))
def test_row_has_same_result_alone_and_in_batch(model, tmp_path, separator, rows, name):
    def predict_or_none(frame):
        data = frame
        if separator:
            frame.to_csv(data := tmp_path / "rows.csv", sep=separator, index=False)
        try:
            return model.predict(data, name, interval=0.9)[["predicted", "lower", "far"]]
        except KnnpipeError:
            return None

    frame = pd.DataFrame(rows)
    if separator == ";":  # Such a file cannot have the training file's thousands separator.
        frame["amount"] = frame.amount.replace({"5,200": "5200", "1,250": "1250,5"})
    batch = predict_or_none(frame)
    assume(batch is not None)
    assert len(batch) == len(frame)
    for index in range(len(frame)):
        if (single_result := predict_or_none(frame.iloc[[index]])) is not None:
            assert_frame_equal(single_result.set_axis([index]), batch.iloc[[index]], rtol=1e-9)


def test_first_row_is_not_skipped_as_units_when_later_rows_have_missing_values(model, tmp_path):
    rows = make_rows(label=["yes"] * 3 + [""], amount=[""] + ["700"] * 3, unused=["a"] * 3 + ["0.5"])
    rows.loc[0, "timestamp"] = rows.loc[3, "day"] = ""
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert len(model.predict(tmp_path / "rows.csv", "knn")) == 4


def test_unused_column_does_not_change_the_decimal_separator(model):
    rows = make_rows(amount=["5,200", "700"], unused=["a", "1,2"])
    assert model.predict(rows, "linear").predicted[0] == pytest.approx(520, abs=2)


def test_conflicting_decimal_separators_raise_error(model):
    with pytest.raises(KnnpipeError, match="'5,200'.*Set decimal"):
        model.predict(make_rows(amount=["5,200", "1,2"]))


def test_month_first_date_raises_error_in_day_first_model(model):
    rows = make_rows(day=["02/11/2024", "03/25/2024"])
    with pytest.raises(KnnpipeError, match="'03/25/2024'.*date_order"):
        model.predict(rows)
    assert model.predict(rows, date_order="mdy").predicted.notna().all()


@pytest.mark.parametrize("empty_count", [1, 3])
def test_empty_rows_get_empty_predictions(model, empty_count):
    rows = make_rows(amount=["700"] * 3)
    rows.iloc[:empty_count] = None
    predictions = model.predict(rows, interval=0.9, neighbors=1)
    assert predictions[["predicted", "lower", "neighbor_1"]].isna().sum().tolist() == [empty_count] * 3
    assert predictions.far[:empty_count].all()
    assert set(model.explain(rows, "knn").row) == set(range(empty_count, 3))


@pytest.fixture(scope="module")
def classifier():
    return tune(RESOURCES / "penguins.csv", "species", folds=2, **SMALL_GRID).model


def test_empty_row_gets_no_class(classifier, penguins):
    predictions = classifier.predict(penguins[:1].reindex([0, 1]), interval=0.9)
    assert predictions[["predicted", "p_Adelie", "set"]].isna().to_numpy().tolist() == [
        [False] * 3,
        [True] * 3,
    ]


@pytest.mark.parametrize("row_count", [2, 5, 100])
def test_column_that_training_often_lacked_may_be_empty(model, row_count):
    assert model.predict(make_rows(label=[None] * row_count)).predicted.notna().all()


def test_column_that_training_rarely_lacked_warns_when_empty(classifier, penguins):
    with pytest.warns(UserWarning, match="'sex' is empty"):
        assert classifier.predict(penguins.assign(sex=None)).predicted.notna().all()
