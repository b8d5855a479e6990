"""Loading a raw config, and expanding it into a study."""

import pytest

from knnpipe.config.loading import load_raw_config, parse_study
from knnpipe.errors import SettingsError


def test_overrides_and_arguments_take_precedence_over_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("data: a.csv\ntarget: no\nseed: 1\ngroup: 007\ntime: null\n")
    raw_config = load_raw_config(path, ["seed=2", "k_values=[1, 3]", "data=b.csv"], data="c.csv", target=None)
    expected = {"data": "c.csv", "target": "no", "seed": "2", "group": "007", "time": None, "k_values": ["1", "3"]}
    assert raw_config == expected


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [("a: [", [], "not valid YAML"), ("- a", [], "key: value"), ("", ["seed"], "KEY=VALUE")],
)
def test_malformed_input_is_rejected(tmp_path, text, overrides, message):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_raw_config(path, overrides)


def test_study_has_one_experiment_per_name_and_target():
    study = parse_study({"data": "d.csv", "target": ["a", "b"], "experiments": {"one": None, "two": {"seed": 1}}})
    assert list(study.experiments) == ["d/one-a", "d/one-b", "d/two-a", "d/two-b"]


def test_null_override_restores_default():
    study = parse_study({"data": "d.csv", "target": "y", "seed": 3, "experiments": {"a": {}, "b": {"seed": "null"}}})
    assert [config.split.seed for config in study.experiments.values()] == [3, 0]


def test_invalid_experiment_does_not_reject_study():
    study = parse_study({"data": "d.csv", "target": "y", "experiments": {"valid": {}, "invalid": {"folds": 1}}})
    assert list(study.experiments) == ["d/valid"]
    assert "folds cannot be 1" in study.errors["d/invalid"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"experiments": ["a"]}, "must map each name"),
        ({"experiments": {"a": {"name": "b"}}}, "name is for the whole study"),
        ({"experiments": {"a": {}, "A": {}}}, "share the directory"),
        ({"experiments": {"a": {}}, "fold": 3}, "'fold' is not a setting"),
        ({"target": []}, "empty list"),
    ],
)
def test_invalid_study_is_rejected(settings, message):
    with pytest.raises(SettingsError, match=message):
        parse_study({"data": "d.csv", "target": "y", **settings})
