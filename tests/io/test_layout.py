"""Detection of the header, and of the lines that are not data."""

import numpy as np
import pandas as pd
import pytest
from io_samples import FRAME, MIXED, assert_matches_csv, to_csv
from samples import SMALL_GRID

from knnpipe import KnnpipeError, tune
from knnpipe.datasets.footer import read_training_table
from knnpipe.io.readers import read_table
from knnpipe.io.table import ReadOptions, ReadRequest

RNG = np.random.default_rng(0)


NUMBERS = pd.DataFrame({"age": RNG.choice(range(18, 99), 60, replace=False), "y": RNG.normal(500, 90, 60).round(2)})


CUSTOMERS = NUMBERS.assign(name=[f"customer{index}" for index in range(60)])[["name", "age", "y"]]


CSV = CUSTOMERS.to_csv(index=False)


STATISTICS = {"Total": "sum", "Mean": "mean", "Median": "median", "Min": "min", "Max": "max", "SD": "std"}


@pytest.fixture
def count_rows(tmp_path):
    def count_file_rows(content, is_prediction=False, header=None):
        path = tmp_path / "data.csv"
        path.write_text(content)
        read_dataset = read_table if is_prediction else read_training_table
        return len(
            read_dataset(
                path, ReadRequest(ReadOptions(header=header), ["age" if is_prediction else "y"], is_prediction)
            )
        )

    return count_file_rows


def format_summary_row(label):
    age, target = NUMBERS.agg(STATISTICS[label])
    return f"{label},{age:.1f},{target:.2f}\n"


def test_headerless_file_keeps_its_first_row(read_dataset):
    dataset = read_dataset(to_csv(MIXED, header=False), "c6")
    assert (len(dataset.row_numbers), dataset.schema.classes) == (60, ("Mild", "None", "Sévère"))
    with pytest.raises(KnnpipeError, match="no header, so its columns are c1 to c6"):
        read_dataset(to_csv(MIXED, header=False), "y")


def test_numeric_header_is_detected(read_dataset):
    assert read_dataset("y,1,2\n" + "a,3,4.5\nb,2,1.5\n" * 5).schema.feature_names == ["1", "2"]


def test_survey_subheader_is_skipped(read_dataset):
    answers = FRAME.assign(y=["Yes", "No"] * 30).to_csv(index=False)
    dataset = read_dataset(answers.replace("y\n", "y\n,Response,Response\n", 1))
    assert dataset.schema.classes == ("No", "Yes")
    assert dataset.source.notices[0].code == "subheader_skipped"


def test_orange_subheaders_are_skipped(read_dataset):
    assert_matches_csv(
        read_dataset, read_dataset(to_csv(FRAME).replace("y\n", "y\ncontinuous,discrete,continuous\n,class,\n", 1))
    )


def test_transposed_table_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="Transpose"):
        read_dataset(FRAME.assign(y=["ill", "well"] * 30).T.to_csv())


def test_duplicate_target_name_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="both named 'y'"):
        read_dataset(to_csv(FRAME).replace("x,c,y", "y,c,y"))


def test_duplicate_names_are_numbered(read_dataset):
    assert read_dataset(to_csv(FRAME).replace("x,c,y", "x,x,y")).schema.feature_names == ["x", "x (2)"]


def test_leading_percent_sign_is_part_of_the_name(read_dataset):
    assert read_dataset(to_csv(FRAME).replace("x,", "% fat,", 1)).schema.columns[0].name == "% fat"


def test_long_comment_preamble_with_sodium_and_midnight_values(read_dataset):
    frame = FRAME.assign(c=["Na", "Mg", "Ca"] * 20, hour=[f"{1 + i % 24:02}:00" for i in range(60)])
    dataset = read_dataset("# a note of six words\n" * 90 + frame.to_csv(sep=" ", index=False))
    _, element, hour = dataset.schema.columns
    assert element.levels == ("Ca", "Mg", "Na")
    assert hour.type_name == "date"
    assert len(dataset.target) == 60


@pytest.mark.parametrize("line", ["#12,41", "Max Smith,41"])
def test_truncated_row_is_an_error_and_not_a_comment_or_note(count_rows, line):
    with pytest.raises(KnnpipeError, match="line 62: expected 3 fields, got 2"):
        count_rows(f"{CSV}{line}\n")


@pytest.mark.parametrize("row", ["Max,None,", "Max,..,", "Max,unknown,", ",,"])
def test_first_prediction_row_is_not_a_subheader(count_rows, row):
    assert count_rows(CSV.replace("y\n", f"y\n{row}\n", 1), is_prediction=True) == 61


@pytest.mark.parametrize("is_prediction", [False, True])
@pytest.mark.parametrize("units", [",years,EUR", ",,$", ",%,%"])
def test_units_are_skipped(count_rows, units, is_prediction):
    assert count_rows(CSV.replace("y\n", f"y\n{units}\n", 1), is_prediction) == 60


def test_first_row_with_rare_labels_and_no_number_is_kept(count_rows):
    assert count_rows("town,age,y\nRye,,rare\n" + "Ely,30,a\nEly,40,b\n" * 20) == 41


def test_sparse_first_row_of_a_headerless_file_is_kept(count_rows):
    assert count_rows("Max,,\n" + CSV.partition("\n")[2], is_prediction=True, header=False) == 61


def test_empty_line_is_a_row_to_predict_in_a_file_of_one_column(count_rows):
    assert count_rows("age\n30\n\n40\n", is_prediction=True) == 3


def test_row_that_equals_a_numeric_header_is_kept(count_rows):
    assert count_rows("0,1,2\n5,4,3\n0,1,2\n", header=True) == 2


def test_stacked_header_with_the_target_above_two_columns_is_rejected(read_dataset):
    header = pd.DataFrame([["", "Grain", "Excess"], ["", "dry", "Yield"], ["Plot", "Yield", "share"]])
    sheet = pd.concat([header, CUSTOMERS.set_axis(header.columns, axis=1)])
    with pytest.raises(KnnpipeError, match="several header rows"):
        read_dataset(lambda path: sheet.to_excel(path, index=False, header=False), "Yield", ".xlsx")


@pytest.mark.parametrize("is_prediction", [False, True])
@pytest.mark.parametrize("name", [*STATISTICS, "Count", "Max Smith", "#12"])
@pytest.mark.parametrize("cells", ["41,512.25", "41,"])
def test_last_row_is_kept_regardless_of_its_label(count_rows, name, cells, is_prediction):
    assert count_rows(f"{CSV}{name},{cells}\n", is_prediction) == 61


@pytest.mark.parametrize("label", STATISTICS)
def test_summary_row_that_matches_its_columns_is_dropped(count_rows, label):
    assert count_rows(CSV + format_summary_row(label)) == 60


def test_summary_rows_and_footnote_are_dropped_without_the_last_data_row(count_rows):
    footer = "".join(map(format_summary_row, STATISTICS)) + "Source: our shop,,\n"
    assert count_rows(CSV.replace("customer59", "Max") + footer) == 60


def test_row_that_ties_with_the_maximum_is_kept(count_rows):
    ratings = "".join(f"customer{index},{index % 5 + 1}\n" for index in range(60))
    assert count_rows(f"name,y\n{ratings}Max,5\n") == 61


def test_row_that_rounds_to_the_maximum_is_kept(count_rows):
    assert count_rows(f"{CSV}Max,,{NUMBERS.y.max():.0f}\n") == 61


def test_total_with_decimal_commas_is_dropped(count_rows):
    assert count_rows((CSV + format_summary_row("Total")).replace(",", ";").replace(".", ",")) == 60


def test_multi_field_footnotes_are_dropped(read_dataset):
    content = NUMBERS.assign(price=NUMBERS.age * 1.5)[["age", "price", "y"]].to_csv(index=False)
    assert len(read_dataset(content + "age is estimated,price is provisional,\n").target) == 60
    assert len(read_dataset(content + ",price is provisional,\n").target) == 60


def test_unlabeled_total_and_shuffled_index_are_dropped(read_dataset):
    frame = pd.DataFrame({"year": range(1960, 2020), "y": np.arange(60) * 1.5}).sample(40, random_state=0)
    dataset = read_dataset(frame.to_csv() + f",,{frame.y.sum()}\n")
    assert (dataset.schema.feature_names, len(dataset.row_numbers)) == (["year"], 40)


@pytest.fixture(scope="module")
def model():
    return tune(CUSTOMERS, "y", **SMALL_GRID).model


@pytest.mark.parametrize("name", ["Max", "Min", "SD", "Total"])
def test_predict_returns_one_row_per_input_row(model, tmp_path, name):
    (tmp_path / "new.csv").write_text(f"name,age\nAnn,30\n,\nBo,30\n{name},60\n")
    predicted = model.predict(tmp_path / "new.csv").predicted
    assert len(predicted) == 4
    assert predicted[3] == model.predict(pd.DataFrame({"age": [60]})).predicted[0]


@pytest.mark.parametrize("first_row", ["3+,5+", "4+,6+"])
def test_first_row_of_labels_above_numerals_is_predicted(tmp_path, first_row):
    frame = NUMBERS.assign(rooms=["1", "2", "3+"] * 20, children=["0", "1", "2", "5+"] * 15)
    model = tune(frame, "y", features=["rooms", "children"], folds=2, **SMALL_GRID).model
    (tmp_path / "new.csv").write_text(f"rooms,children\n{first_row}\n" + "1,0\n2,1\n" * 6)
    assert len(model.predict(tmp_path / "new.csv")) == 13


def test_first_row_of_configured_missing_markers_is_predicted(tmp_path):
    model = tune(NUMBERS, "y", missing="unknown", folds=2, **SMALL_GRID).model
    (tmp_path / "new.csv").write_text("age\nUnknown\n" + "30\n40\n" * 4)
    assert model.predict(tmp_path / "new.csv").predicted.isna().tolist() == [True] + [False] * 8


def test_first_training_row_of_configured_missing_markers_is_kept(read_dataset):
    content = NUMBERS.to_csv(index=False).replace("y\n", "y\nunknown,refused\n", 1)
    assert read_dataset(content, missing=["unknown", "refused"]).row_numbers.tolist() == list(range(1, 61))


def test_first_row_with_a_comment_is_predicted_if_training_had_comments(tmp_path):
    ages = [*map(str, NUMBERS.age[:45]), *(f"not asked on day {day}" for day in range(15))]
    model = tune(NUMBERS.assign(age=ages), "y", folds=2, **SMALL_GRID).model
    (tmp_path / "new.csv").write_text("age\nforgot\n" + "30\n40\n" * 4)
    assert len(model.predict(tmp_path / "new.csv")) == 9


def test_units_of_numeric_and_categorical_columns_are_not_predicted(tmp_path):
    model = tune(NUMBERS.assign(rooms=["1", "2", "3+"] * 20), "y", folds=2, **SMALL_GRID).model
    (tmp_path / "new.csv").write_text("age,rooms\nyears,count\n" + "30,1\n40,2\n" * 4)
    assert len(model.predict(tmp_path / "new.csv")) == 8
