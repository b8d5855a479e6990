"""Compressed files and archives are read by their inner format."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from io_samples import CSV
from numpy.testing import assert_array_equal
from workbook_writers import write_zip

from knnpipe import KnnpipeError

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)).round(2), columns=["x", "y"])


ARFF = "@relation r\n@attribute x real\n@attribute y real\n@data\n" + FRAME.to_csv(index=False, header=False)


def write_stream(frame, file):
    table = pa.table(frame)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    ".csv": lambda frame, file: frame.to_csv(file, index=False),
    ".jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    ".arff": lambda frame, file: file.write(ARFF.encode()),
    ".json": lambda frame, file: frame.to_json(file, orient="records"),
    ".xlsx": lambda frame, file: frame.to_excel(file, index=False),
    ".dta": lambda frame, file: frame.to_stata(file, write_index=False),
    ".npz": lambda frame, file: np.savez(file, X=frame[["x"]], y=frame.y),
    ".parquet": pd.DataFrame.to_parquet,
    ".feather": pd.DataFrame.to_feather,
    ".arrows": write_stream,
}


def serialize_frame(suffix):
    WRITERS[suffix](FRAME, file := io.BytesIO())
    return file.getvalue()


def assert_equals_frame(dataset):
    assert_array_equal(dataset.values[:, 0], FRAME.x)
    assert_array_equal(dataset.target, FRAME.y)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("outer_suffix", "compress"),
    [(".gz", gzip.compress), (".xz", lzma.compress), (".bz2", bz2.compress), (".zst", zstd.compress)],
)
def test_compressed_file_is_read_by_its_inner_format(read_dataset, suffix, outer_suffix, compress):
    assert_equals_frame(read_dataset(compress(serialize_frame(suffix)), suffix=suffix + outer_suffix))


@pytest.mark.parametrize("suffix", WRITERS)
def test_archive_is_read_by_its_members_format(read_dataset, suffix):
    content = serialize_frame(suffix)

    def write_zip_archive(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"export/table{suffix}", content)
            archive.writestr(f"__MACOSX/._table{suffix}", b"metadata")

    def write_tar(path):
        member = tarfile.TarInfo(f"export/table{suffix}")
        member.size = len(content)
        with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
            archive.addfile(member, io.BytesIO(content))

    assert_equals_frame(read_dataset(write_zip_archive, suffix=".zip"))
    assert_equals_frame(read_dataset(write_tar, suffix=".tar.gz"))
    assert_equals_frame(read_dataset(write_tar, suffix=".tar.zst"))


@pytest.mark.parametrize(
    ("written_as", "suffix"),
    [
        (".parquet", ".parquet.gzip"),
        (".parquet", ".gz"),
        (".parquet", ""),
        (".arrows", ".arrow"),
        (".feather", ".ipc"),
    ],
)
def test_parquet_and_arrow_are_detected_by_signature(read_dataset, written_as, suffix):
    assert_equals_frame(read_dataset(serialize_frame(written_as), suffix=suffix))


def test_zstd_with_skippable_and_multiple_frames_is_read(read_dataset):
    content = serialize_frame(".csv")
    skippable_frame = struct.pack("<II", 0x184D2A50, 4) + bytes(4)  # As written by pzstd.
    compressed = skippable_frame + zstd.compress(content[:100]) + zstd.compress(content[100:])
    assert_equals_frame(read_dataset(compressed, suffix=".csv.zst"))


def test_truncated_zstd_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="data.csv.zst cannot be read"):
        read_dataset(zstd.compress(serialize_frame(".csv"))[:-10], suffix=".csv.zst")


def test_archive_with_several_files_is_rejected(read_dataset):
    with pytest.raises(KnnpipeError, match="'a.csv'.*Extract"):
        read_dataset(lambda path: write_zip(path, {"a.csv": CSV, "b.csv": CSV}), suffix=".zip")
