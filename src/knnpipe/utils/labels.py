"""Normalization of column names and labels, and the default markers of missing values."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "missing", "?", "-", "--", "–", "—", ".", "<na>", "\\n"}
    | {"#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
_INVISIBLE_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\u200b\ufeff]")
_BOOLEAN_CODES = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(["false", "f", "no", "n"], "0")
_MAX_CACHED_COLUMNS = 64  # A model matches the same levels in every call of `predict`.
INTEGER_PATTERN = re.compile(r"[+-]?\d+(\.0*|,0{1,2})?")


def normalize_text(text: str) -> str:
    """Return the NFC form, with whitespace collapsed and without ANSI colors, control or zero-width characters."""
    return " ".join(_INVISIBLE_CHARACTERS.sub("", unicodedata.normalize("NFC", text)).split())


def normalize_name(name: str) -> str:
    """Return the case-folded `normalize_text`."""
    return normalize_text(name).casefold()


@lru_cache(2**14)
def normalize_column_name(name: str) -> str:
    """Return a key that is equal for ``temp_max``, ``Temp Max`` and ``tempMax``."""
    uncommented = normalize_name(name).removeprefix("# ").removeprefix("% ")
    return re.sub(r"(?<=\w)[ _.-]+(?=[^\W\d])|(?<=[^\W\d])[ _.]+(?=\d)", "", uncommented)


def strip_label(text: str) -> str:
    """Return `normalize_text` without enclosing quotes."""
    text = normalize_text(text)
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def normalize_label(text: str, options: LabelNormalization) -> str:
    """Return a key that is equal for the variants of a label, such as ``1`` and ``1.0``, or ``Yes`` and ``y``."""
    if INTEGER_PATTERN.fullmatch(text) and not (options.match_case and text.startswith("0")):
        return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}"
    text = re.sub(r"^([+-]?\d+),(\d{1,2})$", r"\1.\2", text)
    key = text if options.match_case else unicodedata.normalize("NFKC", text).casefold()
    key = re.sub(r"(?<=[^\W\d])\.$", "", key)
    return _BOOLEAN_CODES.get(key, key) if options.is_boolean else key


class LabelNormalization(NamedTuple):
    """The options of `normalize_label` for one column."""

    match_case: bool
    is_boolean: bool

    @classmethod
    def from_labels(cls, texts: Sequence[str], match_case: bool | None) -> LabelNormalization:
        """Infer the options. If ``match_case`` is None, case is significant only in an alphabet or a genotype."""
        folded = {text.casefold() for text in texts}
        if match_case is None:
            is_alphabet = len(folded) > 12 and all(len(text) == 1 for text in texts)
            pairs = (text for text in texts if len(text) == 2 == len(set(text)))
            is_genotype = any(pair[0] == pair[1].upper() and pair.upper() in texts for pair in pairs)  # Aa
            match_case = is_alphabet or is_genotype
        # Initials from both t/f and y/n, as in {T, N, F}, are not Boolean.
        mixes_initials = bool(folded & {"t", "f"}) and bool(folded & {"y", "n"})
        return cls(match_case, folded <= {*_BOOLEAN_CODES, "0", "1"} and not mixes_initials)


def match_levels(texts: Sequence[str], levels: Sequence[str], match_case: bool | None) -> list[int]:
    """Return the index of each text in ``levels``, or -1. An exact match takes precedence over a normalized one."""
    exact_indices = _index_levels(tuple(levels))
    if all(text in exact_indices for text in texts):
        return [exact_indices[text] for text in texts]
    options, indices = _index_normalized_levels(tuple(levels), match_case)
    return [exact_indices.get(text, indices.get(normalize_label(strip_label(text), options), -1)) for text in texts]


@lru_cache(_MAX_CACHED_COLUMNS)
def _index_levels(levels: tuple[str, ...]) -> dict[str, int]:
    return {level: i for i, level in enumerate(levels)}


@lru_cache(_MAX_CACHED_COLUMNS)
def _index_normalized_levels(
    levels: tuple[str, ...], match_case: bool | None
) -> tuple[LabelNormalization, dict[str, int]]:
    options = LabelNormalization.from_labels(levels, match_case)
    return options, {normalize_label(strip_label(level), options): i for i, level in enumerate(levels)}


def rename_conflicts(names: Collection[str], reserved: Collection[str]) -> list[str]:
    """Return ``names``, with underscores appended to each reserved one until it is unique."""
    used = {*names, *reserved}
    renamed = []
    for name in names:
        if name in reserved:
            while name in used:
                name += "_"
            used.add(name)
        renamed.append(name)
    return renamed
