"""The config sections that define the dataset and its split."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from knnpipe.config.fields import BaseConfig, FileName, Text, Texts, make_checked_text_type, make_choice_type
from knnpipe.utils.limits import MAX_COLUMNS, MAX_ELEMENTS, MAX_HORIZON, MAX_JOBS

DEFAULT_FOLDS = 5
_KILOMETERS_PER_UNIT = {"km": 1, "m": 0.001, "mi": 1.609344}


def parse_kilometers(length: str) -> float:
    """Convert a positive length with a unit, such as ``500m``, to kilometers."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(km|m|mi)", length.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("it must be a size with its unit, such as 25km, 500m or 10mi.")
    return float(match[1]) * _KILOMETERS_PER_UNIT[match[2]]


def _normalize_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("it is not the name of a text encoding, such as cp1251, gbk or shift_jis.") from None
    return codecs.lookup(name).name


def _parse_coordinate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    parts = names[0].split(",") if len(names) == 1 else names
    names = tuple(part.strip() for part in parts)
    if [name.lower() for name in names] == ["none"]:
        return ()
    if len(names) not in (0, 2):
        raise ValueError("it must be [latitude, longitude], or none.")
    return names


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_fraction_or_count(value: float) -> float:
    if 0 < value < 1:
        return value
    if value >= 1 and value % 1 == 0:
        return int(value)
    raise ValueError("it must be a fraction between 0 and 1, or a whole number of rows.")


Task: Any = make_choice_type(("classification", "regression"))
DateOrder: Any = make_choice_type(("dmy", "mdy", "ymd"))
Length: Any = make_checked_text_type(parse_kilometers)
Size = Annotated[float, AfterValidator(_parse_fraction_or_count), PlainSerializer(_parse_fraction_or_count, Any)]


class FileConfig(BaseConfig):
    """The options for reading a file, which `predict` also accepts."""

    header: bool | None = None
    sheet: Text | None = None
    separator: Annotated[str, Field(pattern=r"^([ -~\t]|tab|space)$")] | None = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None
    missing: Texts | None = None
    encoding: Annotated[Text, AfterValidator(_normalize_encoding)] | None = None
    allow_unfamiliar: Texts = ()


class DataConfig(FileConfig):
    """The input files, and the role and type of each column. These settings alone determine the `Dataset`."""

    data: FileName
    target: Text
    test_data: FileName | None = None
    match_case: bool | None = None
    task: Task | None = None
    features: Annotated[Texts, Field(min_length=1)] | None = None
    ignore: Texts = ()
    categorical: Texts = ()
    text: Texts = ()
    coordinates: Annotated[Texts, AfterValidator(_parse_coordinate_names)] | None = None
    ordinal: dict[Text, Texts] = {}
    max_levels: int = Field(50, ge=2, le=MAX_ELEMENTS)
    truth: Text | None = None
    split_column: Text | None = None
    fold_column: Text | None = None
    group: Text | None = None
    spatial_blocks: Length | None = None
    time: Text | None = None
    lags: Annotated[int, Field(ge=1, le=MAX_COLUMNS)] | None = None
    relative_to: Text | None = None
    horizon: int = Field(1, ge=1, le=MAX_HORIZON)
    known_ahead: Texts = ()
    series: Texts = ()
    subgroups: Texts = ()
    show: Texts = ()

    def get_column(self, role: str) -> str | None:
        """Return the column that the setting ``role`` names. For ``group`` and ``time``, ``none`` means no column."""
        name: str | None = getattr(self, role)
        if role in ("group", "time") and str(name).strip().lower() == "none":
            return None
        return name

    @property
    def is_forecast(self) -> bool:
        """Whether the features come from earlier rows of a time series."""
        return self.lags is not None

    @property
    def infers_split(self) -> bool:
        """Whether dependence between rows is inferred. ``group: none`` and ``time: none`` disable the inference."""
        return not (self.group or self.time or self.spatial_blocks)

    @model_validator(mode="after")
    def _check_forecast_settings(self) -> Self:
        if self.lags and not self.get_column("time"):
            raise ValueError("lags needs time, the column that orders the rows.")
        if self.series and not self.get_column("time"):
            raise ValueError("series needs time, the column that orders each series.")
        if self.known_ahead and not self.lags:
            raise ValueError("known_ahead needs lags. Without it, every feature is taken from the row itself.")
        if self.horizon > 1 and not self.lags:
            raise ValueError("horizon needs lags, the number of earlier rows to forecast from.")
        return self


class SplitConfig(BaseConfig):
    """The size of the test set and the cross-validation scheme."""

    test_size: Size | None = None
    folds: Annotated[Annotated[int, Field(ge=2)] | Literal["loo"] | None, BeforeValidator(_normalize_case)] = None
    outer_folds: Annotated[int, Field(ge=2)] | None = None
    repeats: int = Field(1, ge=1, le=100)
    validation_size: Size | None = None
    seed: int = Field(0, ge=0)

    @property
    def max_fold_count(self) -> int:
        """The number of folds over all repeats, unless the data reduce it or have a ``fold_column``."""
        if self.validation_size or self.folds == "loo":
            return self.repeats
        return (self.folds or DEFAULT_FOLDS) * self.repeats

    @model_validator(mode="after")
    def _check_fold_count(self) -> Self:
        n_folds = self.folds if isinstance(self.folds, int) else 1
        if n_folds * self.repeats * (self.outer_folds or 1) > MAX_JOBS:
            raise ValueError(f"folds × repeats × outer_folds exceeds the limit of {MAX_JOBS:,}.")
        return self
