"""Exceptions for invalid data or settings, which are shown without a traceback, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

ERROR_PREFIX = "knnpipe: error: "


class KnnpipeError(ValueError):
    """The base class of the errors that knnpipe raises for invalid data or settings.

    Its message states the problem and a remedy. It is a `ValueError`. The subclasses
    ``SettingsError`` and ``DataError`` are in ``knnpipe.errors``.

    Examples
    --------
    >>> import knnpipe
    >>> try:
    ...     knnpipe.tune("penguins.csv", target="sex", weights="distanse")
    ... except knnpipe.KnnpipeError as error:
    ...     print(error)
    weights cannot be 'distanse': Did you mean 'distance'?
    """


class SettingsError(KnnpipeError):
    """A setting is invalid, or incompatible with the data."""


class DataError(KnnpipeError):
    """An input file or one of its values is invalid."""


def format_exception(error: BaseException) -> str:
    """Return the message to show for an exception."""
    if isinstance(error, MemoryError):
        return "There is not enough memory for this run. Use fewer rows or columns, fewer --cores, or a larger machine."
    if isinstance(error, OSError):
        return f"A file could not be read or written: {error}"
    return str(error)


def prefix_error_lines(message: str) -> str:
    return "\n".join(ERROR_PREFIX + line for line in message.splitlines())


def format_names(names: Iterable[object], max_names: int = 12) -> str:
    """Return the first ``max_names`` names, quoted, followed by a count of the others."""
    quoted = [repr(shorten_text(str(name), 60)) for name in names]
    shown = ", ".join(quoted[:max_names])
    n_others = len(quoted) - max_names
    return f"{shown} and {n_others:,} more" if n_others > 0 else shown


def shorten_text(text: str, max_length: int) -> str:
    """Truncate text to ``max_length`` by eliding its middle, since names often differ only at one end."""
    suffix_length = max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice most similar to ``value`` or, if none is similar, lists them."""
    by_key = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(value.casefold(), by_key, n=1)
    return f"Did you mean {by_key[matches[0]]!r}?" if matches else f"The choices are {format_names(by_key.values())}."


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
