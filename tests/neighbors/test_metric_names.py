import pytest

from knnpipe.errors import SettingsError
from knnpipe.neighbors.metrics import L2, MINKOWSKI, get_metric, normalize_metric_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" Euclidean ", "l2"),
        ("cityblock", "l1"),
        ("manhattan", "l1"),
        ("minkowski", "l2"),
        ("minkowski:3", "l3"),
        ("BrayCurtis", "braycurtis"),
        (" My.Module:Distance ", "My.Module:Distance"),
        ("linf", "chebyshev"),
        ("minkowski3", "l3"),
        ("minkowski(p=1.5)", "l1.5"),
        ("l_4", "l4"),
        ("l2.0", "l2"),
        ("l1000", "l1000"),
    ],
)
def test_normalize_metric_name_returns_canonical_name(name, expected):
    assert normalize_metric_name(name) == expected


@pytest.mark.parametrize("name", ["", "l0", "l0.99", "l1001", "l-2", "module:", "a:b:c", "path/file.py:f"])
def test_normalize_metric_name_rejects_invalid_name(name):
    with pytest.raises(SettingsError, match="is not a metric"):
        normalize_metric_name(name)


def test_get_metric_parses_minkowski_exponent():
    assert get_metric("minkowski2.5")[:2] == (MINKOWSKI, 2.5)


def test_get_metric_uses_l2_kernel_for_exponent_two():
    assert get_metric("minkowski2").code == L2
