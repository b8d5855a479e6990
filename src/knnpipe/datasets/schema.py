"""`Schema`: the columns that a model uses, and how they map to the columns of its feature matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from knnpipe.config.fields import SnvMode
from knnpipe.io.table import ReadOptions


@dataclass(frozen=True)
class Column:
    """A column of the user's table.

    A categorical column is stored as codes: 1, 2, ... for its levels, 0 for a missing value and -1 for an unseen level.
    """

    name: str
    type_name: str  # A key of the registry in `datasets.column_types`.
    levels: tuple[str, ...] = ()
    components: tuple[str, ...] = ()  # The names of its matrix columns if it expands into several, as a date does.
    unit: str = ""  # The suffix that its numbers may have. Any other unit is an error, since it would need converting.
    missing_codes: tuple[float, ...] = ()
    allows_non_numeric: bool = False  # Non-numeric values are read as missing.
    n_tokens: int = 0  # Of each label of a high-cardinality categorical column. See `Schema.token_columns`.
    is_mostly_distinct: bool = False  # Its frequent levels cover too few rows for a one-hot encoding to be useful.

    @classmethod
    def from_token_count(cls, name: str, type_name: str, n_tokens: int, levels: tuple[str, ...] = ()) -> Column:
        """Return a column with a component for each token."""
        return cls(name, type_name, levels, components=tuple(f"word {index + 1}" for index in range(n_tokens)))


@dataclass(frozen=True)
class Schema:
    """The inputs and the target of a model whose features all come from the row that it predicts.

    `forecasting.lag_features.ForecastSchema` extends it with features from earlier rows.
    """

    columns: list[Column]
    target: Column
    read_options: ReadOptions  # As configured.
    detected_options: ReadOptions  # As detected in the training file.
    file_columns: list[str]
    time: Column | None = None
    relative_to: str | None = None  # The feature that the scaling `relative` subtracts.
    max_levels: int = 50
    passthrough_columns: tuple[str, ...] = ()  # They identify a row, and are copied to its prediction.
    trend_features: tuple[str, ...] = ()  # They increase with time. Each fit decides whether to use them.
    coordinates: tuple[str, ...] = ()  # The latitude and the longitude, which are encoded as one point on the sphere.
    has_text_labels: bool = False  # The target had a string dtype, so the label "1" is not returned as the number 1.
    snv: SnvMode = "never"

    is_forecast: ClassVar[bool] = False  # Whether the features come from earlier rows of a time series.

    @classmethod
    def from_numeric(cls, n_features: int, classes: Sequence[str]) -> Schema:
        """Return the schema of a numeric matrix. ``classes`` is empty for regression."""
        columns = [Column(f"c{index + 1}", "numeric") for index in range(n_features)]
        target = Column("y", "categorical" if classes else "numeric", tuple(classes))
        return cls(columns, target, read_options=ReadOptions(), detected_options=ReadOptions(), file_columns=[])

    @property
    def classes(self) -> tuple[str, ...]:
        """The class labels, which are empty for regression."""
        return self.target.levels

    def count_classes(self, target: np.ndarray) -> np.ndarray:
        """Return the number of samples in each class, or an empty array for regression."""
        return np.bincount(target, minlength=len(self.classes)) if self.classes else np.empty(0, np.int64)

    @property
    def text_columns(self) -> list[Column]:
        return [column for column in self.columns if column.type_name == "text"]

    @cached_property
    def token_columns(self) -> list[Column]:
        """The tokens of the labels of each high-cardinality column, which are all that is known of an unseen level."""
        return [
            Column.from_token_count(column.name, "level_tokens", column.n_tokens, column.levels)
            for column in self.columns
            if column.n_tokens
        ]

    @property
    def parsed_columns(self) -> list[Column]:
        """The columns whose components make up a row of the matrix, in its order."""
        return [*self.columns, *self.token_columns]

    def has_high_cardinality(self, column: Column) -> bool:
        return column.type_name in ("categorical", "level_tokens") and len(column.levels) > self.max_levels

    @cached_property
    def feature_names(self) -> list[str]:
        """The name of each feature column of the matrix."""
        return [name for name, _ in self._list_features()]

    @cached_property
    def source_columns(self) -> list[Column]:
        """For each feature column of the matrix, the table column that it is derived from."""
        return [column for _, column in self._list_features()]

    def _list_features(self) -> list[tuple[str, Column]]:
        """Return the name and the source of each feature column of the matrix."""
        return [
            (f"{column.name} ({component})" if component else column.name, column)
            for column in self.parsed_columns
            for component in column.components or [""]
        ]

    @property
    def n_features(self) -> int:
        """The number of features as reported to users, in which a column's tokens do not count."""
        n_tokens = sum(len(column.components) for column in [*self.text_columns, *self.token_columns])
        return len(self.feature_names) - n_tokens + len(self.text_columns)

    @property
    def n_matrix_columns(self) -> int:
        """The number of columns of the matrix. Any after the features are used only by `naive_forecasts`."""
        return len(self.feature_names)

    @property
    def input_columns(self) -> list[Column]:
        """The columns that are read from a table to predict."""
        return self.columns

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that every table to predict must have."""
        return [column.name for column in self.columns]

    @property
    def non_relative_columns(self) -> tuple[str, ...]:
        """The names of the columns from which the scaling `relative` must not subtract `relative_to`."""
        return ()

    @property
    def n_steps(self) -> int:
        """The number of separately fitted forecast steps, which is 1 for ordinary data."""
        return 1

    @property
    def naive_forecasts(self) -> dict[str, list[int]]:
        """The baseline forecasts that repeat an earlier target, such as "last value", by label.

        Each is a list of matrix columns that hold earlier targets, of which the last non-missing one is the forecast.
        """
        return {}
