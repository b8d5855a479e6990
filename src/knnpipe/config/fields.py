"""The base class of config sections, the shared field types, and the formatting of validation errors."""

from collections.abc import Callable, Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)

from knnpipe.errors import SettingsError, shorten_text, suggest_choice
from knnpipe.utils.limits import MAX_SETTING_VALUES

_SYNONYMS = {"recall": "sensitivity", "selectivity": "specificity", "auc": "roc_auc", "tif": "tiff"}

type SnvMode = Literal["never", "auto", "always"]  # See `GridConfig.snv_mode`.


class BaseConfig(BaseModel):
    """An immutable group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def _coerce_text(value: object) -> object:
    """Convert a number, boolean or path to text, since YAML and ``--config`` parse a column named 1 as a number."""
    return str(value) if isinstance(value, Real | Path) else value


def _coerce_file_name(value: object) -> str:
    if not isinstance(value, str | Real | Path):
        raise ValueError("it must be the name of one file.")
    return str(value)


def _coerce_list(value: Any) -> list[object]:
    is_collection = hasattr(value, "__iter__") and not isinstance(value, str | dict)
    return list(value) if is_collection else [value]


def _split_commas(value: object) -> list[object]:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else _coerce_list(value)


Text = Annotated[str, BeforeValidator(_coerce_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_coerce_list)]
# pydantic's own str type rejects the surrogate escapes of a file name that is not valid UTF-8.
FileName = Annotated[str, PlainValidator(_coerce_file_name, json_schema_input_type=str), PlainSerializer(str, Any)]


def make_choice_type(choices: Collection[str]) -> Any:
    """Return a field type that accepts one of ``choices``, case-insensitively."""

    def normalize_choice(value: object) -> str:
        name = str(value).strip().lower().replace("-", "_")
        name = _SYNONYMS.get(name, name)
        if name not in choices:
            raise ValueError(suggest_choice(name, choices))
        return name

    return Annotated[str, BeforeValidator(normalize_choice), Field(json_schema_extra={"examples": list(choices)})]


def make_checked_text_type(parse: Callable[[str], object]) -> Any:
    """Return a field type that keeps its text unchanged, provided that ``parse`` accepts it."""

    def check_text(text: str) -> str:
        parse(text)
        return text

    return Annotated[Text, AfterValidator(check_text)]


def make_list_type(item_type: Any) -> Any:
    """Return a field type that accepts a list, a single value or ``a,b``, and removes duplicates."""
    deduplicate = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
    return Annotated[tuple[item_type, ...], BeforeValidator(_split_commas), Field(min_length=1), deduplicate]


def check_value_count(raw_config: object) -> None:
    """Reject settings that expand to too many values, as nested YAML aliases and long ranges can."""
    pending = [raw_config]
    count = 0
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping | list | tuple | range):
            if (count := count + len(value)) > MAX_SETTING_VALUES:
                raise SettingsError(f"The settings expand to over {MAX_SETTING_VALUES:,} values, which is the limit.")
            pending.extend(value.values() if isinstance(value, Mapping) else value)


def parse_model[Model: BaseConfig](model: type[Model], raw_config: Mapping[str, object]) -> Model:
    """Validate ``raw_config`` as a ``model``, treating None as the default value.

    Raises
    ------
    SettingsError
        With one line for each invalid setting.
    """
    check_value_count(raw_config)
    try:
        return model(**{key: value for key, value in raw_config.items() if value is not None})
    except ValidationError as error:
        messages: dict[object, str] = {}
        for details in error.errors():
            key = details["loc"][0] if details["loc"] else None
            messages.setdefault(key, _format_error(key, details))
        raise SettingsError("\n".join(messages.values())) from None


def _format_error(key: object, details: Mapping[str, Any]) -> str:
    if details["type"] == "missing":
        return f"{key} is not set. Name the {'file' if key == 'data' else 'column to predict'}."
    reason: str = details["msg"].removeprefix("Value error, ")
    return f"{key} cannot be {shorten_text(repr(details['input']), 200)}: {reason}" if key else reason
