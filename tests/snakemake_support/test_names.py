import pytest

from knnpipe.config.loading import parse_study


@pytest.mark.parametrize(
    "suffix",
    [".csv", ".csv.gz", ".csv.xz", ".CSV.BZ2", ".csv.zst", ".csv.zip", ".csv.tgz", ".csv.tar.xz", ".tar.gz"]
    + [".zip", ".parquet.gzip"],
)
@pytest.mark.parametrize("stem", ["a", "sales.2024"])
def test_default_name_omits_format_and_compression_suffixes(stem, suffix):
    assert parse_study({"data": f"data.d/{stem}{suffix}", "target": "y"}).name == stem
