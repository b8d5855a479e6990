"""The input and output files of `predict`."""

import stat
from pathlib import Path

import pandas as pd
import pytest
from conftest import run_command
from numpy.testing import assert_allclose
from platformdirs import user_cache_dir
from samples import SMALL_GRID, make_table

from knnpipe import KnnpipeError, cli, tune

KNN_ONLY = SMALL_GRID | {"models": "knn", "folds": 2}


@pytest.fixture(scope="module")
def patients():
    return make_table(200).assign(record_id=[f"{i:04}" for i in range(200)], grade=["poor", "average"] * 100)


@pytest.fixture(scope="module")
def model(patients):
    return tune(patients, "y", **KNN_ONLY).model


def test_predictions_align_with_workbook_rows_and_keep_identifiers(patients, model, tmp_path):
    rows = patients[:4].drop(columns="y").iloc[:, ::-1].astype(object)
    rows.iloc[1] = None
    rows.to_excel(tmp_path / "new.xlsx", index=False)
    predictions = model.predict(tmp_path / "new.xlsx")
    assert predictions.record_id.fillna("").tolist() == ["0000", "", "0002", "0003"]
    assert predictions.predicted.isna().tolist() == [False, True, False, False]


def test_time_column_with_the_name_of_an_output_column_is_kept():
    frame = make_table(80).assign(step=range(100, 180))[["step", "y"]]
    model = tune(frame, "y", time="step", lags=2, horizon=2, folds=2, **SMALL_GRID).model
    table = model.predict(pd.DataFrame({"step": [180, 181]}))
    assert table.step.tolist() == [1, 2]
    assert table.step_.astype(int).tolist() == [180, 181]


def test_explanation_keeps_features_with_conflicting_names():
    frame = make_table(80, n_features=2).rename(columns={"x0": "weight", "x1": "weight_"})
    table = tune(frame, "y", folds=2, **SMALL_GRID).model.explain(frame.head(1), model="knn")
    assert_allclose(table["weight__"], frame.weight[table.neighbor])
    assert_allclose(table["weight_"], frame.weight_[table.neighbor])


def test_file_name_that_starts_with_a_tilde_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_table(80).to_csv(tmp_path / "~draft.csv", index=False)
    assert len(tune("~draft.csv", "y", folds=2, **SMALL_GRID).splits) == 80


def test_empty_row_is_kept_under_header_of_numbered_names(tmp_path):
    model = tune(make_table().set_axis(["c1", "c2", "c3", "y"], axis=1), "y", **KNN_ONLY).model
    (tmp_path / "new.csv").write_text("c1,c2,c3\n1,2,3\n,,\n3,2,1\n")
    assert len(model.predict(tmp_path / "new.csv")) == 3


def test_output_preserves_inputs_symlinks_and_file_mode(patients, model, tmp_path, monkeypatch):
    model.save(tmp_path / "model.npz")
    patients.to_csv(tmp_path / "in.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", user_cache_dir())
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(KnnpipeError, match="is an input"):
        cli.predict(Path("model.npz"), Path("~/in.csv"), output=Path("in.csv"))
    (tmp_path / "private.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("private.csv")
    cli.predict(Path("model.npz"), Path("~/in.csv"), output=Path("link.csv"))
    assert (tmp_path / "link.csv").is_symlink()
    assert stat.S_IMODE((tmp_path / "private.csv").stat().st_mode) == 0o600
    assert_allclose(pd.read_csv(tmp_path / "private.csv").predicted, model.predict(patients).predicted)
    output = run_command("knnpipe", "predict", "model.npz", "~/in.csv", "-o", "/dev/stdout", cwd=tmp_path)
    assert output.count(",") == 2 * 201
