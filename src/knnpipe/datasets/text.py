"""Column types whose values are split into words, and the tests that keep identifiers and personal data out."""

import re
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.datasets.base import ColumnType, InferredColumn
from knnpipe.datasets.identifiers import is_mostly_distinct
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column
from knnpipe.io.table import match_pattern

HASH_BITS = 24  # A token is the hash of a word, followed by the hash of its stem. 0 is padding.
_STEM_LENGTH = 5
_MIN_TOKENS = 16
_MAX_TOKENS = 384
_MAX_LEVEL_WORDS = 64
_PREFIX_LENGTHS = (1, 2, 3, 4)  # The prefixes of a postal code or a product code are its broader categories.
_SAMPLE_SIZE = 1000
_MIN_MEAN_WORDS = 1.5  # With fewer words per value, a column of distinct values holds codes.
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SINGLE_CHARACTER_TOKEN = rf"({_UNSPACED_SCRIPT}|[^\p{{L}}\p{{M}}\p{{N}}\s])"

_PERSONAL_COLUMN = re.compile(
    r"(?i)(.*[\W_])?((full|first|last|sur|user)?name|address|street|e?mail|url|path)s?[\W_]*\d?"
)
# Such a column is personal only if its values are short, since it may be `note_to_patient`.
_ROLE_COLUMN = re.compile(
    r"(?i)(.*[\W_])?(author|client|contact|customer|employee|member|owner|passenger|patient|person|student)s?[\W_]*\d?"
)
# Titles and product names are capitalized as personal names are, so only the column's name distinguishes them.
_TITLE_COLUMN = re.compile(
    r"(?i)(.*[\W_])?(title|headline|description|product|item|model|job|occupation|movie|film|book|song|track|album"
    r"|course|text|review|comment|note|query)s?([\W_]*name)?"
)
_MAX_NAME_WORDS = 5
_FUNCTION_WORD = r"(?i)(^| )(the|of|and|for|in|to|with) "  # It distinguishes a capitalized title from a name.
_ADDRESS_OR_LINK = r"^\d+\pL?,? +(\p{Lu}[\pL.]* +|\d+\p{Ll}\p{Ll} +)+\p{Lu}|^\S+@\S+$|^\S+://\S+$|^\pL+\.\pL+$"
_LOWERCASE_NAME = r"^\p{Ll}+,? \p{Ll}+$"
_MIN_PERSONAL_FRACTION = 0.7


class TextType(ColumnType):
    """Mostly distinct phrases, encoded as a fixed number of hashed tokens. Each fit derives its features from them."""

    is_text = True

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn | None:
        if not is_mostly_distinct(parser, name) or (not is_requested and is_personal(parser, name)):
            return None
        word_counts = _count_words(_sample_values(parser, name))
        return self.build_column(parser, name) if word_counts.mean() >= _MIN_MEAN_WORDS else None

    @staticmethod
    def build_column(parser: ColumnParser, name: str) -> InferredColumn:
        """Return the column as text, whatever its values."""
        words = _tokenize(parser.table.get_column(name))
        n_tokens = int(np.clip(2 * np.quantile(pc.list_value_length(words), 0.95), _MIN_TOKENS, _MAX_TOKENS))
        return InferredColumn(Column.from_token_count(name, "text", n_tokens), _encode_words(words, n_tokens))

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        return _encode_words(_tokenize(parser.table.get_column(column.name)), len(column.components))

    def extract_component(self, values: np.ndarray, component: str) -> np.ndarray:
        return values[:, int(component.split()[1]) - 1]


class LevelTokensType(TextType):
    """The prefixes and the words of the labels of a high-cardinality categorical column. See `Schema.token_columns`."""

    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> None:
        return None

    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        """Every variant of a known level gets the tokens of that level, and a missing value gets none."""
        codes = parser.match_labels(column)
        labels = pa.array(["", *column.levels]).take(codes.clip(0))
        raw = parser.table.get_column(column.name).cast(pa.string()).combine_chunks()
        encoded = pc.if_else(codes < 0, raw, labels).dictionary_encode()
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(encoded.dictionary))
        prefixes = [
            [_hash_word(f"{prefix} " if prefix else "") for prefix in pc.utf8_slice_codeunits(texts, 0, n).to_pylist()]
            for n in _PREFIX_LENGTHS
        ]
        words = _encode_words(_tokenize(pa.chunked_array([texts])), len(column.components) - len(prefixes))
        return np.column_stack([*prefixes, words])[encoded.indices.to_numpy()]


def count_level_tokens(levels: tuple[str, ...]) -> int:
    """Return the number of tokens per value that `LevelTokensType` needs for ``levels``."""
    word_counts = pc.list_value_length(_tokenize(pa.chunked_array([levels])))
    return len(_PREFIX_LENGTHS) + int(np.clip(np.quantile(word_counts, 0.99, method="higher"), 1, _MAX_LEVEL_WORDS))


def is_personal(parser: ColumnParser, name: str) -> bool:
    """Return whether a column's name or its values indicate personal names, addresses or links."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    if _TITLE_COLUMN.fullmatch(spaced_name):
        return False
    if _PERSONAL_COLUMN.fullmatch(spaced_name):
        return True
    values = _sample_values(parser, name)
    if _ROLE_COLUMN.fullmatch(spaced_name) and np.median(_count_words(values)) <= _MAX_NAME_WORDS:
        return True
    is_match = _is_proper_name(values) | match_pattern(values, f"{_LOWERCASE_NAME}|{_ADDRESS_OR_LINK}")
    return bool(is_match.mean() >= _MIN_PERSONAL_FRACTION)


def _is_proper_name(values: pa.Array) -> np.ndarray:
    """Return a mask of the values that have few words, most of them not in lowercase, as names and addresses do.

    A house number and a word of a caseless script are not in lowercase. A particle such as "van" or "rue" is.
    """
    padded = pc.replace_substring_regex(values, r"^|$|[ ,]+", "  ")  # Adjacent matches then share no space.
    n_fields = pc.count_substring_regex(padded, r" \S*[\pL\pN]").to_numpy()
    n_lowercase = pc.count_substring_regex(padded, r" [^\p{Lu} ]*\p{Ll}[^\p{Lu} ]* ").to_numpy()
    n_words = _count_words(pc.replace_substring_regex(padded, r"\S*\d\S*", ""))  # A code, such as SW1A, is no word.
    is_short = (n_words >= 2) & (n_words <= _MAX_NAME_WORDS)
    return is_short & (2 * n_lowercase < n_fields) & ~match_pattern(values, _FUNCTION_WORD)


def _count_words(values: pa.Array) -> np.ndarray:
    """Return each value's number of words with two adjacent letters, plus its characters of an unspaced script."""
    spaced = pc.replace_substring_regex(values, _UNSPACED_SCRIPT, " word ")
    return pc.count_substring_regex(spaced, r"\pL\pM*\pL\S*").to_numpy()


def _sample_values(parser: ColumnParser, name: str) -> pa.Array:
    """Return a sample of a column's values, without repeats, so that a placeholder such as "unknown" counts once."""
    values = parser.table.get_column(name).drop_null()
    indices = np.linspace(0, len(values) - 1, min(_SAMPLE_SIZE, len(values))).astype(int)
    return pc.utf8_trim_whitespace(pc.utf8_normalize(pc.unique(values.take(indices).cast(pa.string())), "NFKC"))


def _tokenize(raw: pa.ChunkedArray) -> pa.ListArray:
    """Split each text into lowercase words. A symbol is a word, and so is each character of an unspaced script."""
    lowercase = pc.utf8_lower(pc.utf8_normalize(raw.cast(pa.string()).fill_null(""), "NFKC"))
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(lowercase, _SINGLE_CHARACTER_TOKEN, r" \1 "))
    return pc.utf8_split_whitespace(spaced.cast(pa.large_string())).combine_chunks()


def _hash_word(word: str) -> int:
    word_hash, stem_hash = (crc32(text.encode()) % (2**HASH_BITS - 1) + 1 for text in (word, f"{word[:_STEM_LENGTH]}-"))
    return (word_hash << HASH_BITS) + stem_hash if word else 0


def _encode_words(words: pa.ListArray, n_tokens: int) -> np.ndarray:
    """Return the hashed words, of shape (n_rows, n_tokens). A longer text keeps its start and its end."""
    encoded = words.flatten().dictionary_encode()
    hashes = np.array([*map(_hash_word, encoded.dictionary.to_pylist())], float)[encoded.indices.to_numpy()]
    offsets = words.offsets.to_numpy()
    rows = words.value_parent_indices().to_numpy()
    positions = np.arange(len(rows)) - offsets[rows]
    n_dropped = np.maximum(np.diff(offsets) - n_tokens, 0)[rows]
    is_head = positions < n_tokens // 2
    is_retained = is_head | (positions >= n_tokens // 2 + n_dropped)
    tokens = np.zeros((len(words), n_tokens))
    tokens[rows[is_retained], np.where(is_head, positions, positions - n_dropped)[is_retained]] = hashes[is_retained]
    return tokens
