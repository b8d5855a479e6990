"""The base class of column types."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column
from knnpipe.notices import Notice
from knnpipe.utils.formatting import format_number


class InferredColumn(NamedTuple):
    """A column with its parsed values. If `column` is None, it is excluded, and `exclusion_reason` says why."""

    column: Column | None
    values: np.ndarray = np.empty(0)
    notice: Notice | None = None
    exclusion_reason: str = ""  # A key of `notices.EXCLUSION_REASONS`.


class ColumnType(ABC):
    """Infers, parses and formats the columns of one type.

    A column type is stateless: what it learns from the training rows goes into the `Column` that `infer` returns,
    whose `type_name` is the type's key in `COLUMN_TYPES`. A column may yield several features, its *components*,
    such as the trend and season of a date.

    Attributes
    ----------
    is_nominal : bool
        The values are codes of unordered levels, and are one-hot encoded. 0 is missing, and -1 is an unseen level.
    is_numeric : bool
        The values are on an interval scale, unlike ranks: they are lagged, and shifted by the `relative` scaling.
    is_text : bool
        The components are hashed tokens, padded with 0. Together they count as one feature, and cannot be decoded.
    has_primary_component : bool
        The first component determines the others, so tables show it alone, through `format`.
    """

    is_nominal = False
    is_numeric = False
    is_text = False
    has_primary_component = False

    @abstractmethod
    def infer(self, parser: ColumnParser, name: str, is_requested: bool) -> InferredColumn | None:
        """Return the training column `name` as this type, or None if it is of another type.

        `is_requested` means that the user asked for the column, so it must not be excluded as an identifier.
        """

    @abstractmethod
    def parse(self, parser: ColumnParser, column: Column) -> np.ndarray:
        """Return the values of `column`, with one entry per row. An entry must not depend on the other rows."""

    def format(self, value: float) -> str:
        """Return a parsed value as the report displays it."""
        return format_number(value, digits=4)

    def extract_component(self, values: np.ndarray, component: str) -> np.ndarray:
        """Return the feature, of shape (n_rows,), for one of `Column.components`."""
        return values

    def describe_drift(self, parser: ColumnParser, column: Column, training: np.ndarray, new: np.ndarray) -> str:
        """Return "" to accept the `new` values, or else the part of an error message that follows the column's name."""
        return ""

    @property
    def missing_value(self) -> float:
        return 0 if self.is_nominal else np.nan

    def is_missing(self, values: np.ndarray) -> np.ndarray:
        return values == 0 if self.is_nominal else np.isnan(values)
