import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import knnpipe
from knnpipe.cli import app
from knnpipe.utils.storage import load_intermediate, replace_output, save_intermediate


@pytest.mark.parametrize(("fill_value", "dtype"), [(0.0, "f8"), (np.nan, "f4"), (1, "i4"), (-1, "i8")])
def test_mostly_constant_vector_is_stored_sparsely_and_round_trips(tmp_path, fill_value, dtype):
    array = np.full(200_000, fill_value, dtype)
    array[[0, 77, -1]] = 5, -0.0, -3
    save_intermediate(tmp_path / "file", {"contiguous": array, "strided": array[::2]})
    loaded = load_intermediate(tmp_path / "file")
    assert loaded["contiguous"].dtype == dtype
    assert loaded["contiguous"].tobytes() == array.tobytes()
    assert loaded["strided"].tobytes() == array[::2].tobytes()
    assert (tmp_path / "file").stat().st_size < 1000


def test_memory_map_is_released_without_garbage_collection(tmp_path):
    save_intermediate(tmp_path / "a.bin", {"ones": np.ones(100_000), "steps": np.arange(100_000.0)})
    gc.disable()  # A run collects garbage rarely, and each of its jobs maps files.
    try:
        mapping = weakref.ref(load_intermediate(tmp_path / "a.bin")["steps"].base)
        assert mapping() is None
    finally:
        gc.enable()


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("knnpipe.utils.storage.user_cache_path", lambda name: cache_directory)


def write_output(path, text):
    with replace_output(path) as temporary_path:
        temporary_path.write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_unedited_output_is_replaced(tmp_path):
    for text in ("first", "second"):
        write_output(tmp_path / "out.csv", text)
    assert read_files(tmp_path) == {"out.csv": "second"}


def test_each_edited_output_is_renamed(tmp_path):
    write_output(tmp_path / "out.csv", "first")
    for edit in ("edit 1", "edit 2"):
        (tmp_path / "out.csv").write_text(edit)
        write_output(tmp_path / "out.csv", "new")
    assert read_files(tmp_path) == {"out.csv": "new", "out.edited.csv": "edit 1", "out.edited2.csv": "edit 2"}


def test_failed_write_changes_no_file(tmp_path):
    (tmp_path / "out.csv").write_text("edit")
    with pytest.raises(RuntimeError), replace_output(tmp_path / "out.csv"):
        raise RuntimeError
    assert read_files(tmp_path) == {"out.csv": "edit"}


@pytest.mark.parametrize("subcommand", ["predict", "explain"])
def test_command_keeps_a_column_that_the_user_added(penguins, tmp_path, monkeypatch, subcommand):
    knnpipe.tune(penguins, target="species", models="knn", k_values=3, metrics="l2", folds=2).model.save(
        tmp_path / "model.npz"
    )
    penguins.head(2).to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.chdir(tmp_path)
    arguments = [subcommand, "model.npz", "new.csv", "-o", "out.csv"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    pd.read_csv(tmp_path / "out.csv").assign(note="checked").to_csv(tmp_path / "out.csv", index=False)
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert set(pd.read_csv(tmp_path / "out.edited.csv").note) == {"checked"}
    assert "note" not in pd.read_csv(tmp_path / "out.csv")
