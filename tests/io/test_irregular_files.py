"""Encodings, layouts and formats that are easy to misread."""

import gzip
import os
import uuid

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from conftest import run_command
from project import SMALL
from samples import SMALL_GRID

from knnpipe import KnnpipeError, tune
from knnpipe.config.experiment import parse_config
from knnpipe.preparation import prepare_dataset
from knnpipe.utils import limits

X = (np.arange(100) * 37 % 101 + 0.5).tolist()


def make_lines(header, format_row):
    return header + "\n" + "".join(format_row(index, x) + "\n" for index, x in enumerate(X))


def get_type_names(dataset):
    return {column.name: column.type_name for column in dataset.schema.columns}


@pytest.mark.parametrize("label", ["Δp", "ÉLEVÉ", "✓"])
def test_valid_utf8_is_decoded_without_notice(read_dataset, label):
    dataset = read_dataset(make_lines("x,y", lambda i, x: f"{x},{[label, 'b'][i % 2]}"))
    assert label in dataset.schema.classes
    assert not dataset.source.notices


@pytest.mark.parametrize(
    ("label", "codec"), [("мир", "cp1251"), ("kadın", "cp1254"), ("男", "gbk"), ("女性", "shift_jis")]
)
def test_legacy_encoding_is_reported_and_can_be_set(read_dataset, label, codec):
    content = make_lines("x,y", lambda i, x: f"{x},{[label, 'b'][i % 2]}").encode(codec)
    assert label in read_dataset(content, encoding=codec).schema.classes
    try:
        message = " ".join(map(str, read_dataset(content).source.notices))
    except KnnpipeError as error:
        message = str(error)
    assert "set encoding" in message.lower()


@pytest.mark.parametrize("ditto_rows", [(20, 70), (20, 21), (98,)])
@pytest.mark.parametrize("template", ["{town},{x},{y}", "{x},{town},{y}", "{x},{y},{town}"])
def test_ditto_mark_raises_error_instead_of_merging_rows(read_dataset, ditto_rows, template):
    header = template.format(town="town", x="x", y="y")
    content = make_lines(
        header, lambda i, x: template.format(town='"' if i in ditto_rows else "Ely", x=x, y="ab"[i % 2])
    )
    with pytest.raises(KnnpipeError, match=f"line {ditto_rows[0] + 2}"):
        read_dataset(content)


@pytest.mark.parametrize("value", ["1 Main St\nSpringfield, IL, USA", "word " * 40_000], ids=["multiline", "long"])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_long_and_multiline_values_are_read(read_dataset, value, suffix):
    value = value if suffix == ".csv" else value[:30_000]
    frame = pd.DataFrame({"x": X, "y": list("ab") * 50, "address": ["Ely", value, *["Ely"] * 98]})
    write = frame.to_csv if suffix == ".csv" else frame.to_excel
    assert read_dataset(lambda path: write(path, index=False), suffix=suffix).values[:, 0].tolist() == X


@pytest.mark.parametrize(
    "header", ["x,y\ncm,-", 'x,y\n"How tall\nare you?",Which?\n"{""ImportId"":""Q1""}","{""ImportId"":""Q2""}"']
)
def test_units_and_questions_below_header_are_skipped(read_dataset, header):
    dataset = read_dataset(make_lines(header, lambda i, x: f"{x},{'ab'[i % 2]}"))
    assert dataset.values[:, 0].tolist() == X
    assert dataset.schema.classes == ("a", "b")
    assert dataset.source.notices[0].code == "subheader_skipped"


def test_censored_first_row_is_not_skipped_as_units(read_dataset):
    assert read_dataset(make_lines("conc,y\n<0.1,low", lambda i, x: f"{x},{'ab'[i % 2]}")).values[0, 0] == 0.1


def test_header_in_comment_is_read(read_dataset):
    dataset = read_dataset(make_lines("% Year, Hour, Dust", lambda i, x: f"{2000 + i % 3}\t{i % 5}\t{x}"), "Dust")
    assert dataset.schema.feature_names == ["Year", "Hour"]
    assert dataset.target.tolist() == X


def test_header_without_name_for_row_names_is_aligned(read_dataset):
    dataset = read_dataset(make_lines("a,b,y", lambda i, x: f"r{i % 40},{i % 3},{i % 5},{x}"), group="none")
    assert dataset.schema.feature_names[-2:] == ["a", "b"]
    assert dataset.target.tolist() == X


def test_skipped_lines_are_counted(read_dataset):
    extra_lines = {5: "\n", 9: "\n# note", 11: "\nx,y"}
    dataset = read_dataset("Title\n" + make_lines("x,y", lambda i, x: f"{x},{i % 2}" + extra_lines.get(i, "")))
    assert len(dataset.row_numbers) == 100
    skipped = [(notice.code, notice.parameters["line_count"]) for notice in dataset.source.notices]
    assert skipped == [("preamble_skipped", 1), ("non_data_lines_skipped", 3)]


def test_repeated_header_of_numbered_names_is_skipped(read_dataset):
    content = make_lines("c1,y", lambda i, x: f"{x},{'ab'[i % 2]}")
    assert len(read_dataset(content * 2).row_numbers) == 200


@pytest.mark.parametrize(
    ("template", "target"),
    [
        ("{x},{label}", "a"),
        ("{x},{x},{digit}", "0"),
        ("{label},{town},{label}{label}", "aa"),
        ("{label},{town},{label}{label}", "bb"),
    ],
)
def test_data_row_that_contains_target_name_is_not_a_header(read_dataset, template, target):
    rows = (template.format(x=x, label="ab"[i % 2], digit=i % 2, town="PQR"[i % 3]) for i, x in enumerate(X))
    with pytest.raises(KnnpipeError, match="seems to have no header"):
        read_dataset("\n".join(rows), target)


@pytest.mark.parametrize(
    ("header", "template"), [("x,y", "{x},{answer}"), ("color,y", "red,{answer}"), ("x,1,2,3,y", "{x},7,7,7,{answer}")]
)
def test_target_may_be_named_as_one_of_its_classes(read_dataset, header, template):
    dataset = read_dataset(make_lines(header, lambda i, x: template.format(x=x, answer="yn"[i % 2])))
    assert len(dataset.row_numbers) == 100
    assert dataset.schema.classes == ("n", "y")


def test_hidden_sheet_is_skipped_and_merged_cells_are_filled_down(read_dataset):
    workbook = openpyxl.Workbook()
    for sheet, row_count in ((workbook.active, 10), (workbook.create_sheet("Now"), 30)):
        for row in [("site", "x", "y"), *((f"s{i // 10}", X[i], i % 2) for i in range(row_count))]:
            sheet.append(row)
    workbook.active.sheet_state = "hidden"
    workbook.active = 1
    for first in (2, 12, 22):
        sheet.merge_cells(f"A{first}:A{first + 9}")
    assert read_dataset(workbook.save, suffix=".xlsx").values[:, 0].tolist() == np.repeat([1, 2, 3], 10).tolist()


def test_uuid_column_is_excluded(read_dataset):
    keys = pa.array([uuid.UUID(int=i).bytes for i in range(100)], pa.uuid())
    content = pa.table({"key": keys, "x": X, "site": list("ab") * 50, "y": X})
    assert read_dataset(lambda path: pq.write_table(content, path), suffix=".parquet").schema.feature_names == [
        "x",
        "site",
    ]


def test_big_endian_arrays_are_read(read_dataset):
    values = np.array(X, ">f8")
    config = parse_config({"data": "frame", "target": "y"}).data
    assert prepare_dataset(config, pd.DataFrame({"x": values, "y": values})).target.tolist() == X
    assert read_dataset(lambda path: np.savez(path, X=values[:, None], y=values), suffix=".npz").target.tolist() == X


def write_partitioned_parquet(path):
    pq.write_to_dataset(pa.table({"x": X, "site": list("ab") * 50, "y": X}), path, ["site"])


def test_partitioned_parquet_directory_is_read(read_dataset):
    dataset = read_dataset(write_partitioned_parquet, suffix="", time="none")
    assert len(dataset.target) == 100
    assert get_type_names(dataset) == {"x": "numeric", "site": "categorical"}


@pytest.mark.slow
def test_workflow_accepts_partitioned_parquet_directory(tmp_path):
    write_partitioned_parquet(tmp_path / "parts")
    output = run_command(
        "knnpipe", "run", "parts", "--target", "y", "--set", "k_values=3", "--set", "folds=2", cwd=tmp_path
    )
    assert "from 100 rows. Columns: 1 numeric, 1 categorical" in output


@pytest.mark.slow
def test_workflow_accepts_latin1_file_name(project):
    name = os.fsdecode(b"donn\xe9es.csv")
    (project.directory / "birds.csv").rename(project.directory / name)
    options = [argument for key, value in SMALL.items() for argument in ("--set", f"{key}={value}")]
    for _ in range(2):
        assert "Report: results/donn_es/" in run_command("knnpipe", "run", name, *options, cwd=project.directory)
    assert "Wrote 344" in run_command("knnpipe", "predict", "results/donn_es", name, "-o", "out", cwd=project.directory)


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_value_labels_and_declared_missing_values_are_applied(read_dataset, suffix):
    frame = pd.DataFrame({"x": [98.0, *X[1:]], "agree": [1, 2, 3, 3] * 25, "y": [1, 2] * 50})
    options = {"variable_value_labels": {"y": {1: "ill", 2: "well"}, "agree": {1: "not at all", 3: "fully"}}}
    if suffix == ".sav":
        dataset = read_dataset(
            lambda path: pyreadstat.write_sav(frame, path, missing_ranges={"x": [98]}, **options), suffix=suffix
        )
        assert np.isnan(dataset.values[0, 0])
    else:
        dataset = read_dataset(lambda path: pyreadstat.write_dta(frame, path, **options), suffix=suffix)
    assert dataset.schema.classes == ("ill", "well")
    assert get_type_names(dataset) == {"x": "numeric", "agree": "numeric"}


def test_arff_declares_types_and_missing_values(read_dataset):
    header = "@relation r\n@attribute x numeric\n@attribute c {1,2}\n@attribute y {'très bon',b}\n@data"
    content = make_lines(header, lambda i, x: f"{x if i else '?'},{i % 2 + 1},{['b', repr('très bon')][i % 2]}")
    dataset = read_dataset(content, suffix=".arff")
    assert get_type_names(dataset) == {"x": "numeric", "c": "categorical"}
    assert np.isnan(dataset.values[0, 0])


def test_libsvm_rows_may_omit_features(tmp_path):
    (tmp_path / "rows").write_text("".join(f"{i % 2 * 2 - 1:+} 1:{X[i]} 2:{i % 2} 4:{i % 3}\n" for i in range(100)))
    (tmp_path / "new.libsvm").write_text("0 2:1\n0 1:3\n")
    assert tune(tmp_path / "rows", "y", **SMALL_GRID).model.predict(tmp_path / "new.libsvm").predicted.tolist() == [
        1,
        -1,
    ]


def test_compression_bomb_is_rejected(read_dataset, monkeypatch):
    monkeypatch.setattr(limits, "UNCHECKED_DECOMPRESSED_BYTES", 2**20)
    with pytest.raises(KnnpipeError, match="400 times its size"):
        read_dataset(gzip.compress(b"x,y\n" + b"0,0\n" * 2**20), suffix=".csv.gz")


def test_row_limit_applies_to_carriage_return_line_endings(read_dataset, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 50)
    with pytest.raises(KnnpipeError, match="limit is 50"):
        read_dataset("x,y\r" + "1,2\r" * 60)
