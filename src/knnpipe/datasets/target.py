"""Parsing and validation of the target, and inference of the task: classification or regression."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.column_types import CategoricalType, NumericType, get_column_type, is_declared_or_zero_padded
from knnpipe.datasets.numbers import MAX_DISCRETE_VALUES
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.errors import DataError, format_names
from knnpipe.notices import Notice
from knnpipe.utils.labels import INTEGER_PATTERN
from knnpipe.utils.limits import MAX_CLASSES

_MIN_CLASS_FRACTION = 0.1  # A missing-value marker in this fraction of the rows may be a class.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Of a name in snake_case or camelCase.
# The first group also ends compounds, such as "subtype". The others do not: "upgrade" is no grade.
_CLASS_WORD = re.compile(
    r"(\w*(class|label|categor(y|ical|ies)|type|code|group)|classification|cluster|digit|status|stage|grade|specie)"
    r"(?P<plural>e?s)?",
    re.IGNORECASE,
)
_COUNT_NAME = re.compile(r"(?i)(n|num|no|number)[\W_].+|(.*[\W_])?(counts?|visits|claims|children|events)")


def infer_target(parser: ColumnParser, name: str, task: str | None, is_series: bool = False) -> InferredColumn:
    """Parse the target, inferring the task from its values if `task` is None.

    Returns
    -------
    InferredColumn
        For regression, a numeric column with NaN for a missing value. For classification, a categorical column with
        1-based codes and 0 for a missing value. With `is_series`, small integers such as sales are a regression target.
    """
    remedy = ", or set task: classification"
    if is_declared_or_zero_padded(parser, name):
        task = task or "classification"
    if task != "classification" and (numeric := NumericType.build_column(parser, name, remedy)):
        if numeric.column and numeric.column.missing_codes:
            raise _make_ambiguity_error(name, [f"{code:.12g}" for code in numeric.column.missing_codes])
        values = numeric.values[~np.isnan(numeric.values)]
        if task or not len(values):
            return numeric
        is_numeric_series = is_series and not np.isin(values, (0, 1)).all() and not _is_class_name(name)
        if is_numeric_series or not _are_class_codes(name, values):
            if _are_few_integers(values):
                return numeric._replace(notice=Notice("count_target", column=name, parsing_notice=numeric.notice))
            return numeric
    elif task == "regression":
        parser.validate_values(name, parser.parse_numbers(name), "number", remedy)

    if (n_labels := pc.count_distinct(parser.table.get_column(name)).as_py()) > MAX_CLASSES:
        raise DataError(f"The target {name!r} has {n_labels:,} distinct labels. The limit is {MAX_CLASSES:,} classes.")
    target = CategoricalType.build_column(parser, name)
    assert target.column is not None
    if parser.options.missing is None and not all(map(INTEGER_PATTERN.fullmatch, target.column.levels)):
        markers = [marker.strip() for marker in _get_missing_markers(parser, name, target.values == 0)]
        if len(markers) >= _MIN_CLASS_FRACTION * len(target.values):
            raise _make_ambiguity_error(name, sorted(set(markers)))
    return target


def _is_class_name(name: str) -> bool:
    """Return whether a name has a word such as "class" or "grade", and does not count such things."""
    matches = [_CLASS_WORD.fullmatch(word) for word in _WORD.findall(name)]
    if _COUNT_NAME.fullmatch(name):  # n_stage is a class, whereas n_stages and stage_count are counts.
        return any(match and not match["plural"] for match in matches[-1:])
    return any(matches)


def _are_class_codes(name: str, values: np.ndarray) -> bool:
    distinct, frequencies = np.unique(values, return_counts=True)
    if len(distinct) == 2 < len(values):
        return True
    if (distinct != np.round(distinct)).any() or _are_counts(name, distinct, frequencies):
        return False
    if len(distinct) <= min(MAX_DISCRETE_VALUES, len(values) / 3):
        return True
    # Many classes are numbered consecutively from 0 or 1, and none of them is rare.
    is_consecutive = distinct[0] in (0, 1) and np.ptp(distinct) == len(distinct) - 1
    return bool(is_consecutive and len(distinct) <= 1000 and frequencies.min() >= max(5, frequencies.mean() / 3))


def _are_counts(name: str, distinct: np.ndarray, frequencies: np.ndarray) -> bool:
    """Return whether integers are counts: they start at 0 or have mode 1, and their frequencies then decay."""
    if len(distinct) < 3 or distinct[0] < 0 or _is_class_name(name):
        return False
    if _COUNT_NAME.fullmatch(name):
        return True
    mode_index = int(frequencies.argmax())
    tail = frequencies[mode_index:]
    tolerance = 3 * np.sqrt(tail[:-1] + tail[1:]) + 0.02 * tail[0]  # About three Poisson standard errors.
    is_decreasing = len(tail) >= 4 and (np.diff(tail) <= tolerance).all()
    starts_low = distinct[0] == 0 or (distinct[mode_index] == 1 and len(distinct) >= 6)
    return bool(starts_low and is_decreasing and tail[-1] < 0.15 * tail[0])


def _are_few_integers(values: np.ndarray) -> bool:
    has_few_values = len(np.unique(values[:5000])) <= MAX_DISCRETE_VALUES
    return has_few_values and len(values) > 3 * MAX_DISCRETE_VALUES and not (values % 1).any()


def _get_missing_markers(parser: ColumnParser, name: str, is_missing: np.ndarray) -> list[str]:
    """Return the string, such as NA, of each missing value that is not blank."""
    values = parser.table.get_column(name).filter(is_missing).to_pylist()
    return [value for value in values if isinstance(value, str) and value.strip()]


def _make_ambiguity_error(name: str, values: list[str]) -> DataError:
    return DataError(
        f"The target {name!r} holds {format_names(values)}, which may be a value or mean that the value is missing. Set"
        f" missing: [] to keep those rows, or missing: {values} to drop them."
    )


def check_target(parser: ColumnParser, target: InferredColumn, notices: list[Notice]) -> np.ndarray:
    """Return the boolean mask of the rows that have a target, or raise an error if it cannot be learned.

    A last row that holds the total of the others counts as having none. Notices are appended to `notices`.
    """
    table = parser.table
    column = target.column
    assert column is not None
    is_categorical = get_column_type(column).is_nominal
    has_target = ~get_column_type(column).is_missing(target.values)
    _check_learnable(parser, column, target.values, has_target)
    if target.notice:
        notices.append(target.notice)
    if n_missing := np.count_nonzero(~has_target):
        markers = list(dict.fromkeys(_get_missing_markers(parser, column.name, ~has_target))) if is_categorical else []
        notices.append(Notice("missing_target", column=column.name, row_count=n_missing, markers=markers))
    if is_categorical:
        _check_test_classes(column, *np.split(target.values, [table.n_original_rows]))
    else:
        for row in _find_totals(target.values, table.n_original_rows):
            has_target[row] = False
            notices.append(Notice("total_dropped", location=table.format_location(row, column.name)))
    return has_target


def _check_learnable(parser: ColumnParser, column: Column, values: np.ndarray, has_target: np.ndarray) -> None:
    subject = f"The target {column.name!r}"
    if not has_target.any():
        raise DataError(f"{subject} is empty in every row of {parser.table.source}.")
    if np.ptp(values[has_target]) == 0:
        markers = format_names(sorted(set(_get_missing_markers(parser, column.name, ~has_target))))
        remedy = f" If {markers} is a class, set missing: [] and task: classification." if markers else ""
        raise DataError(f"{subject} has the same value in every row that has one.{remedy}")
    n_classes, n_rows = len(column.levels), has_target.sum()
    if n_classes > max(20, 0.8 * n_rows):
        raise DataError(f"{subject} has {n_classes:,} labels in {n_rows:,} rows, too few of each to learn.")


def _find_totals(values: np.ndarray, n_training_rows: int) -> Iterator[int]:
    """Yield the last row of the training file and of the test file, if its target is the sum of those above."""
    for file_rows in np.split(np.arange(len(values)), [n_training_rows]):
        rows = file_rows[~np.isnan(values[file_rows])]
        above = values[rows[:-1]]
        are_summable = np.count_nonzero(above) > 5 and above.min() >= 0  # Fewer values may add up by chance.
        if are_summable and np.isclose(above.sum(), values[rows[-1]], rtol=1e-6, atol=0):
            yield int(rows[-1])


def _check_test_classes(column: Column, training_codes: np.ndarray, test_codes: np.ndarray) -> None:
    """Reject test_data if most of its rows are of classes that the training file lacks."""

    def format_classes(codes: np.ndarray) -> str:
        return format_names(column.levels[code - 1] for code in np.unique(codes[codes > 0]))

    is_seen = np.isin(test_codes[test_codes > 0], training_codes)
    if len(is_seen) > 1 and is_seen.mean() < 0.5:
        raise DataError(
            f"In test_data, {column.name!r} holds {format_classes(test_codes)}, but in data"
            f" {format_classes(training_codes)}. Use one coding in both."
        )


class NewTargetParser:
    """Parses the target of new rows, batch by batch. A label that training lacked becomes an additional class."""

    def __init__(self, schema: Schema) -> None:
        self._training_column = self._column = schema.target
        self._n_training_classes = len(schema.classes)
        self._missing_count = self._unseen_count = 0
        self._values = np.empty(0)  # A numeric target's values in all batches so far, to recognize their total.
        self.labeled_count = 0

    def parse(self, parser: ColumnParser, notices: list[Notice]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's value or 0-based class index, and the mask of the rows that have one."""
        column_type = get_column_type(self._column)
        values = column_type.parse(parser, self._training_column)
        has_target = ~column_type.is_missing(values)
        self._missing_count += int((~has_target).sum())
        if self._column.levels:
            if (is_unseen := values < 0).any():
                values[is_unseen] = self._add_classes(parser, is_unseen)[is_unseen]
            self._unseen_count += int((values > self._n_training_classes).sum())
            values = (values - 1).astype(np.int32)
        else:
            offset, self._values = len(self._values), np.append(self._values, values)
            for row in (index - offset for index in _find_totals(self._values, len(self._values)) if index >= offset):
                has_target[row] = False
                notices.append(Notice("total_dropped", location=parser.table.format_location(row, self._column.name)))
        self.labeled_count += int(has_target.sum())
        return values, has_target

    def _add_classes(self, parser: ColumnParser, is_unseen: np.ndarray) -> np.ndarray:
        """Add the labels of the rows ``is_unseen`` to the classes, and return every row's 1-based code."""
        name = self._column.name
        labels = parser.parse_labels(name).take(np.flatnonzero(parser.match_labels(self._column) < 0)).levels
        self._column = replace(self._column, levels=(*self._column.levels, *labels))
        if len(self._column.levels) > MAX_CLASSES:
            raise self._make_coding_error(parser.table.source)
        codes = parser.match_labels(self._column)
        parser.reject_values(
            name, is_unseen & (codes <= 0), "is not a class of the model. Correct it, or list it in missing."
        )
        return codes

    def validate_targets(self, source: str, notices: list[Notice]) -> Column:
        """Return the target with all of its classes, or raise an error if it is empty or mostly unknown labels."""
        if not self.labeled_count:
            raise DataError(f"No row of {source} has a value of the target {self._column.name!r}, so none is scored.")
        if self._unseen_count > self.labeled_count / 2:
            raise self._make_coding_error(source)
        if self._missing_count:
            notices.append(
                Notice("missing_target", column=self._column.name, row_count=self._missing_count, markers=[])
            )
        return self._column

    def _make_coding_error(self, source: str) -> DataError:
        known, unseen = self._column.levels[: self._n_training_classes], self._column.levels[self._n_training_classes :]
        return DataError(
            f"In {source}, {self._column.name!r} mostly holds {format_names(unseen)}, but the model's classes are"
            f" {format_names(known)}. Use the coding of the training data."
        )
