"""A summary of the dataset and its folds, from which a `Plan` is built without loading the data."""

from dataclasses import dataclass

lazy import numpy as np

from knnpipe.config.data import DataConfig
from knnpipe.errors import format_names
from knnpipe.notices import Notice
from knnpipe.scoring.scores import SCORES_REQUIRING_VARIANCE, find_rare_classes
from knnpipe.scoring.user_score import Label
lazy from knnpipe.datasets.column_types import get_column_type
lazy from knnpipe.datasets.dataset import Dataset
lazy from knnpipe.forecasting.direct import split_by_step
lazy from knnpipe.inference.prediction_table import get_typed_labels
lazy from knnpipe.model_selection.leakage import find_leakage_warnings
lazy from knnpipe.model_selection.splits import Splits, select_first_step
lazy from knnpipe.preprocessing.target_encoding import MAX_FEATURES_PER_COLUMN


@dataclass(frozen=True)
class DatasetMetadata:
    """The sizes and class counts that determine the defaults of the grid and the score."""

    target: str
    classes: tuple[str, ...]
    class_counts: tuple[int, ...]  # Among the non-test rows.
    n_rows: int
    n_features: int
    n_numeric: int
    n_encoded_features: int  # An upper bound.
    is_target_encoded: bool  # Whether it has a text or a high-cardinality category.
    has_coordinates: bool
    splitter_name: str
    fold_labels: tuple[str, ...]
    min_training_rows: int
    max_validation_rows: int
    has_time: bool
    undefined_scores: tuple[str, ...]  # The scores that are undefined in every fold.
    warnings: tuple[Notice, ...]
    typed_labels: tuple[Label, ...] = ()  # `classes`, with the type that they have in the user's table.

    @property
    def n_folds(self) -> int:
        return len(self.fold_labels)

    @property
    def rare_classes(self) -> tuple[int, ...]:
        return find_rare_classes(self.class_counts)

    @property
    def non_rare_class_counts(self) -> dict[int, int]:
        """The row count by class index, excluding empty and rare classes."""
        rare_classes = self.rare_classes
        return {index: count for index, count in enumerate(self.class_counts) if count and index not in rare_classes}

    @property
    def undefined_cause(self) -> str:
        """A clause that explains why a score is undefined in a fold."""
        if not self.classes:
            return "a fold's targets are all the same"
        count = min(self.class_counts)
        rarest = format_names([self.classes[self.class_counts.index(count)]])
        return f"class {rarest} has {count} non-test rows, and not every fold has one"

    @property
    def leave_one_out_settings(self) -> str:
        """The settings that select leave-one-out, which scores all validation rows together."""
        return "time: none and folds: loo" if self.has_time else "folds: loo"

    @property
    def is_two_dimensional(self) -> bool:
        return self.n_features == self.n_numeric == 2


def build_metadata(dataset: Dataset, all_splits: list[Splits], config: DataConfig) -> DatasetMetadata:
    """Summarize a dataset and the result of `make_splits`."""
    schema = dataset.schema
    first_step, splits = select_first_step(dataset, all_splits[0])
    nominal = [column for column in schema.source_columns if get_column_type(column).is_nominal]
    n_one_hot = sum(min(len(column.levels), schema.max_levels) + 1 for column in nominal)
    n_numeric = schema.n_features - len(nominal) - len(schema.text_columns)
    n_text_features = len(schema.text_columns) * MAX_FEATURES_PER_COLUMN
    fold_statistics = [_measure_folds(split.truncate_dataset(dataset), split) for split in all_splits]
    training_sizes, validation_sizes, has_variance = zip(*fold_statistics, strict=True)
    return DatasetMetadata(
        target=schema.target.name,
        classes=schema.classes,
        class_counts=tuple(schema.count_classes(first_step.target[splits.non_test_rows]).tolist()),
        n_rows=len(dataset.target),
        n_features=schema.n_features,
        n_numeric=n_numeric,
        n_encoded_features=n_numeric + n_one_hot + bool(schema.coordinates) + n_text_features,
        is_target_encoded=bool(schema.text_columns or schema.token_columns),
        has_coordinates=bool(schema.coordinates),
        splitter_name=splits.splitter_name,
        fold_labels=tuple(splits.fold_labels),
        min_training_rows=min(training_sizes),
        max_validation_rows=max(validation_sizes),
        has_time=dataset.times is not None,
        undefined_scores=() if all(has_variance) else SCORES_REQUIRING_VARIANCE,
        warnings=tuple(find_leakage_warnings(first_step, splits, config)),
        typed_labels=get_typed_labels(schema),
    )


def _measure_folds(dataset: Dataset, splits: Splits) -> tuple[int, int, bool]:
    """Return the smallest training size, the largest validation size, and whether any fold's target varies."""
    validation_sets = [splits.get_validation_rows(fold) for fold in range(len(splits.fold_labels))]
    min_training_rows = min(
        len(training)
        for fold, rows in enumerate(validation_sets)
        for training, _ in split_by_step(dataset, splits.groups, splits.get_training_rows(fold), rows)
    )
    if splits.is_leave_one_out:
        min_training_rows -= int(np.bincount(splits.groups[splits.non_test_rows]).max())
    has_variance = any(np.ptp(dataset.target[rows]) > 0 for rows in validation_sets)
    return min_training_rows, max(map(len, validation_sets)), has_variance
