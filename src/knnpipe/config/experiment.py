"""The config of one experiment.

Users write a flat mapping. `parse_config` distributes its keys among the sections of `Config`, and `Config.flatten`
is the inverse. To add a setting, add a field to a section.
"""

import re
from annotationlib import get_annotations
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator
lazy from matplotlib import style as matplotlib_style

from knnpipe.config.data import DataConfig, SplitConfig
from knnpipe.config.fields import (
    BaseConfig,
    Text,
    check_value_count,
    make_checked_text_type,
    make_choice_type,
    make_list_type,
    parse_model,
)
from knnpipe.config.grid import GridConfig, SelectionConfig
from knnpipe.errors import SettingsError, suggest_choice
from knnpipe.utils.storage import expand_path

_UNITS_PER_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72}
_MIN_INCHES = 60 / 25.4
_MAX_INCHES = 20
_MAX_NAME_BYTES = 200  # File systems allow 255.
_COMPRESSED_SUFFIXES = re.compile(r"(?i)(\.[a-z]\w*)?(\.(gz|gzip|bz2|xz|lzma|lz4|zstd?|zip|tar|tgz))+$")
_MUTUALLY_EXCLUSIVE_KEYS = (
    ("test_size", "test_data", "each chooses the test rows"),
    ("test_size", "split_column", "each chooses the test rows"),
    ("folds", "validation_size", "each chooses the validation rows"),
    ("folds", "fold_column", "each chooses the validation rows"),
    ("validation_size", "fold_column", "each chooses the validation rows"),
    ("repeats", "fold_column", "predefined folds are the same in every repeat"),
    ("repeats", "time", "folds in time order are the same in every repeat"),
    ("fold_column", "time", "folds in time order must train on the past only"),
    ("outer_folds", "test_size", "each chooses the test rows"),
    ("outer_folds", "test_data", "each chooses the test rows"),
    ("outer_folds", "split_column", "each chooses the test rows"),
    ("outer_folds", "fold_column", "each outer fold assigns its own inner folds"),
    ("spatial_blocks", "group", "each defines the groups"),
    ("spatial_blocks", "time", "a block's rows cannot both stay together and be split by time"),
    ("group", "time", "a group's rows cannot both stay together and be split by time"),
)


class FigureStyle(NamedTuple):
    """The settings that affect how a figure is rendered."""

    dpi: int
    style: str | None
    width: str | None


def parse_inches(width: str) -> float:
    """Convert a figure width with a unit, such as ``85mm``, to inches."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(in|cm|mm|pt)", width.strip().lower())
    inches = float(match[1]) / _UNITS_PER_INCH[match[2]] if match else 0
    if not _MIN_INCHES <= inches <= _MAX_INCHES:
        raise ValueError("it must be a width from 60mm to 20in, with its unit, such as 85mm or 7in.")
    return inches


def sanitize_directory_name(text: str) -> str:
    """Return ``text`` as a single path component, without braces, which Snakemake would parse as wildcards."""
    name = re.sub(r"[/\\{}\x00-\x1f\ud800-\udfff]|^\.", "_", text.strip())
    return name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore") or "data"


Formats: Any = make_list_type(make_choice_type(("svg", "png", "pdf", "tiff")))
Width: Any = make_checked_text_type(parse_inches)


class ReportConfig(BaseConfig):
    """The name of the output directory and the format of the figures."""

    name: Text | None = None
    figure_formats: Formats = ("svg", "png")
    figure_dpi: int = Field(120, ge=50, le=1200)
    figure_style: Text | None = None
    figure_width: Width | None = None

    @property
    def style(self) -> FigureStyle:
        return FigureStyle(self.figure_dpi, self.figure_style, self.figure_width)

    @property
    def style_file(self) -> Path | None:
        path = expand_path(self.figure_style or "")
        return path if path.is_file() else None

    @property
    def figure_extensions(self) -> tuple[str, ...]:
        """The extensions of a figure's files: its table, the SVG that the report embeds, and ``figure_formats``."""
        return tuple(dict.fromkeys(("csv", "svg", *self.figure_formats)))

    @model_validator(mode="after")
    def _check_name_and_style(self) -> Self:
        if self.name is not None and sanitize_directory_name(self.name) != self.name:
            raise ValueError(
                f"name {self.name!r} must be one directory name of at most {_MAX_NAME_BYTES} bytes,"
                " with no / \\ { }, leading dot or surrounding spaces."
            )
        if self.figure_style and not self.style_file:
            styles = ["default", *matplotlib_style.available]
            if self.figure_style not in styles:
                hint = suggest_choice(self.figure_style, styles)
                raise ValueError(f"figure_style {self.figure_style!r} is neither a file nor a matplotlib style. {hint}")
        return self


class Config(BaseConfig):
    """The settings of one experiment. config/README.md explains each."""

    data: DataConfig
    split: SplitConfig
    grid: GridConfig
    selection: SelectionConfig
    report: ReportConfig

    @property
    def experiment_name(self) -> str:
        """The name of the directory under ``results/``."""
        path = Path(self.data.data)
        stem, suffix_count = _COMPRESSED_SUFFIXES.subn("", path.name)
        return self.report.name or sanitize_directory_name(stem if suffix_count else path.stem)

    def get_scalings(self, has_classes: bool) -> tuple[str, ...]:
        """Return the ``scalings`` setting or its default, which includes ``relative`` for a numeric forecast."""
        default = ("standard", "relative") if self.data.lags and not has_classes else ("standard",)
        return self.grid.scalings or default

    def flatten(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the settings as a flat, JSON-serializable mapping that `parse_config` accepts."""
        sections = self.model_dump(mode="json", exclude_defaults=exclude_defaults).values()
        values = {key: value for section in sections for key, value in section.items()}
        return {key: values[key] for key in CONFIG_KEYS if key in values}

    @model_validator(mode="after")
    def _check_section_consistency(self) -> Self:
        used_keys = {
            *self.split.model_dump(exclude_defaults=True),
            *filter(self.data.get_column, ("group", "time")),
            *self.data.model_dump(exclude_defaults=True, exclude={"group", "time"}),
        }
        for first, second, reason in _MUTUALLY_EXCLUSIVE_KEYS:
            if {first, second} <= used_keys:
                raise ValueError(f"{first} and {second} cannot both be set: {reason}. Remove one.")
        for key in ("time", "repeats"):
            if self.split.folds == "loo" and key in used_keys:
                raise ValueError(f"folds: loo cannot be used with {key}. Remove one.")
        if self.grid.relative_scaling and not (self.data.relative_to or self.data.lags):
            raise ValueError(f"scalings includes {self.grid.relative_scaling}, which needs relative_to or lags.")
        if self.split.outer_folds and self.selection.final_fit == "training":
            raise ValueError("With outer_folds every row is tested, so final_fit can only be all.")
        return self


SECTIONS: dict[str, type[BaseConfig]] = get_annotations(Config)
# In the order of provenance.json and the JSON schema, which list compare_with after the selection settings.
CONFIG_KEYS = (
    *DataConfig.model_fields,
    *SplitConfig.model_fields,
    *(key for key in GridConfig.model_fields if key != "compare_with"),
    *SelectionConfig.model_fields,
    "compare_with",
    *ReportConfig.model_fields,
)


def parse_config(raw_config: Mapping[str, Any]) -> Config:
    """Validate a flat mapping of settings, in which None selects the default.

    Raises
    ------
    SettingsError
        With one line for each invalid or unknown setting.
    """
    if "scalings" in raw_config and raw_config["scalings"] is None:
        raise SettingsError("scalings is empty. For no scaling, write scalings: [none].")
    check_value_count(raw_config)
    sections = {}
    messages = []
    for name, model in SECTIONS.items():
        try:
            sections[name] = parse_model(model, {key: raw_config.get(key) for key in model.model_fields})
        except SettingsError as error:
            messages.append(str(error))
    messages += [_describe_unknown_key(str(key)) for key in raw_config if key not in CONFIG_KEYS]
    if messages:
        raise SettingsError("\n".join(messages))
    return parse_model(Config, sections)


def _describe_unknown_key(key: str) -> str:
    suggestions = get_close_matches(key.casefold(), CONFIG_KEYS, 3)
    suggestions += [name for name in CONFIG_KEYS if key.casefold() in name.split("_")]
    hint = f"Did you mean {' or '.join(map(repr, dict.fromkeys(suggestions)))}? " if suggestions else ""
    return f"{key!r} is not a setting. {hint}`knnpipe settings` lists them all."


def build_config_schema() -> dict[str, Any]:
    """Return the JSON schema of a config file, which is flat and may define several experiments."""
    schemas = [model.model_json_schema()["properties"] for model in SECTIONS.values()]
    properties = {key: schema[key] for key in CONFIG_KEYS for schema in schemas if key in schema}
    properties["target"] = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    properties["experiments"] = {"type": "object", "additionalProperties": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}
    return {
        "additionalProperties": False,
        "description": Config.__doc__,
        "properties": properties,
        "title": "Settings",
        "type": "object",
    }
