"""Validation of the flat config of one experiment."""

import subprocess
import sys

import pytest

from knnpipe.config.experiment import CONFIG_KEYS, SECTIONS, parse_config
from knnpipe.errors import SettingsError


def make_config(**settings):
    return parse_config({"data": "birds.csv", "target": "y", **settings})


def test_every_key_belongs_to_exactly_one_section():
    assert sorted(key for model in SECTIONS.values() for key in model.model_fields) == sorted(CONFIG_KEYS)


@pytest.mark.parametrize(
    ("section", "key", "value", "expected"),
    [
        ("data", "target", 1, "1"),
        ("data", "ignore", "a,b", ("a,b",)),
        ("data", "encoding", "Windows-1251", "cp1251"),
        ("data", "coordinates", "lat, lon", ("lat", "lon")),
        ("data", "coordinates", "None", ()),
        ("data", "max_levels", "7", 7),
        ("split", "folds", " LOO", "loo"),
        ("split", "test_size", "30", 30),
        ("split", "seed", None, 0),
        ("grid", "k_values", "3, 1,3", (3, 1)),
        ("grid", "k_values", range(1, 4), (1, 2, 3)),
        ("grid", "compare_with", "Forest,boosting", ("forest", "boosting")),
        ("selection", "score", "Recall", "sensitivity"),
        ("selection", "rule", "one-se", "one_se"),
        ("report", "figure_formats", "tif", ("tiff",)),
        ("report", "figure_style", "ggplot", "ggplot"),
    ],
)
def test_value_is_normalized_in_its_section(section, key, value, expected):
    assert getattr(getattr(make_config(**{key: value}), section), key) == expected


@pytest.mark.parametrize("exclude_defaults", [False, True])
def test_flatten_round_trips(exclude_defaults):
    config = make_config(test_size=30, k_values=[1, 3], ordinal={"size": ["s", "m"]}, threshold=0.2, name="run")
    flat = config.flatten(exclude_defaults)
    assert parse_config({key: value for key, value in flat.items() if value is not None}) == config


def test_flatten_lists_keys_in_schema_order():
    assert tuple(make_config().flatten()) == CONFIG_KEYS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": None}, "target is not set"),
        ({"data": ["a.csv", "b.csv"]}, "name of one file"),
        ({"k_vals": 3}, "Did you mean 'k_values'"),
        ({"grid": {"k_values": 3}}, "'grid' is not a setting"),
        ({"max_levels": 1}, "max_levels cannot be 1"),
        ({"encoding": "klingon"}, "not the name of a text encoding"),
        ({"spatial_blocks": "25"}, "size with its unit"),
        ({"horizon": 2}, "horizon needs lags"),
        ({"lags": 2, "time": "none"}, "lags needs time"),
        ({"folds": 1000, "repeats": 100}, "exceeds the limit"),
        ({"test_size": 0.2, "test_data": "b.csv"}, "test_size and test_data cannot both be set"),
        ({"group": "id", "time": "date"}, "group and time cannot both be set"),
        ({"folds": "loo", "repeats": 2}, "loo cannot be used with repeats"),
        ({"scalings": None}, "scalings is empty"),
        ({"scalings": "relative"}, "needs relative_to or lags"),
        ({"models": "linear"}, "models must include knn"),
        ({"compare_with": "no_such_module:Model"}, "cannot be imported"),
        ({"threshold": 0.2, "miss_cost": 3}, "threshold and miss_cost cannot both be set"),
        ({"score": "cost"}, "needs miss_cost"),
        ({"outer_folds": 3, "final_fit": "training"}, "final_fit can only be all"),
        ({"figure_width": "1mm"}, "width from 60mm"),
        ({"figure_style": "ggplt"}, "Did you mean 'ggplot'"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(SettingsError, match=message):
        make_config(**settings)


def test_errors_of_all_sections_are_reported_together():
    with pytest.raises(SettingsError) as error:
        make_config(colour=1, figure_dpi=1, k_values=[0, -1], seed=-1)
    assert [line.split()[0] for line in str(error.value).splitlines()] == ["seed", "k_values", "figure_dpi", "'colour'"]


def test_none_disables_inference_without_conflict():
    data = make_config(group="none", time="None", repeats=2).data
    assert data.get_column("time") is None
    assert not data.infers_split


@pytest.mark.parametrize(("has_classes", "expected"), [(False, ("standard", "relative")), (True, ("standard",))])
def test_default_scalings_of_forecast_depend_on_task(has_classes, expected):
    assert make_config(time="t", lags=2).get_scalings(has_classes) == expected


def test_parsing_and_planning_import_no_slow_library():
    code = (
        "import sys, knnpipe.model_selection.plan; from knnpipe.config.loading import parse_study;"
        "parse_study({'data': 'a.csv', 'target': 'y', 'metrics': 'l1', 'scalings': 'standard'});"
        "print(sorted({'matplotlib', 'numba', 'pandas', 'sklearn'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
