"""The assignment of a dataset's rows to the test set and to validation folds."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from knnpipe.config.data import SplitConfig
from knnpipe.datasets.dataset import TEST, Dataset
from knnpipe.errors import SettingsError
from knnpipe.model_selection.external_splitter import ExternalSplitter
from knnpipe.model_selection.splitters import SPLITTERS, ForwardChaining, Holdout, KFold, RowGroups, make_splitter
from knnpipe.utils.groups import assign_group_folds

TRAINING_SAMPLE_SIZE = 1000
DEFAULT_TEST_SIZE = 0.25
# Every job stores its predictions for a sample of the validation rows, which is smaller if there are many classes.
_MAX_SAMPLED_PROBABILITIES = 200_000
_MIN_SAMPLED_ROWS = 2000
_MAX_SAMPLED_ROWS = 10_000
_ROW_FIELDS = ("is_test", "assignment", "groups", "sampling_order", "is_sampled", "outer_fold")
_PARTITIONS = ["train", "validation", "test", "dropped"]


@dataclass(frozen=True)
class Splits:
    """The test rows and the validation folds. Arrays have one element per row of the dataset."""

    splitter_name: str  # A key of `SPLITTERS`.
    is_test: np.ndarray
    assignment: np.ndarray  # (n_repeats, n_rows) The fold within the repeat in which a row is validated, or -1.
    fold_labels: list[str]  # One for each fold of each repeat. Leave-one-out is a single fold.
    groups: np.ndarray  # The rows of a group are never separated.
    sampling_order: np.ndarray  # A seeded permutation that determines every sample of rows.
    is_sampled: np.ndarray  # The rows whose validation predictions are stored.
    seed: int
    outer_fold: np.ndarray | None = None  # In nested cross-validation, the outer fold that tests each row, or -1.
    external_splitter: str | None = None  # The label of the scikit-learn splitter that assigned the folds.

    @property
    def folds_per_repeat(self) -> int:
        return len(self.fold_labels) // len(self.assignment)

    @property
    def is_leave_one_out(self) -> bool:
        return SPLITTERS[self.splitter_name].is_leave_one_out

    @property
    def non_test_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.is_test)

    def truncate_dataset(self, dataset: Dataset) -> Dataset:
        """Drop the rows after the end of this split: in a time series, those after an outer fold's test rows."""
        return dataset.take(slice(len(self.is_test)))

    def get_validation_rows(self, fold: int) -> np.ndarray:
        """Return the indices of the validation rows of ``fold``, which is an index into `fold_labels`."""
        repeat, fold = divmod(fold, self.folds_per_repeat)
        return np.flatnonzero(self.assignment[repeat] == fold)

    def get_training_rows(self, fold: int) -> np.ndarray:
        """Return the indices of the training rows of ``fold``. For leave-one-out, these are all non-test rows."""
        repeat, fold = divmod(fold, self.folds_per_repeat)
        is_training = SPLITTERS[self.splitter_name].get_training_mask(self.assignment[repeat], fold)
        return np.flatnonzero(is_training & ~self.is_test)

    def approximate_leave_one_out(self, max_folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (training, validation) rows of a grouped K-fold split with at most ``max_folds`` folds."""
        rows = self.get_training_rows(0)
        folds = assign_group_folds(self.groups[rows], max_folds, self.seed)
        return [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]

    def sample_rows(self, rows: np.ndarray, max_rows: int) -> np.ndarray:
        """Return at most ``max_rows`` of the indices ``rows``: those that come first in `sampling_order`."""
        if len(rows) <= max_rows:
            return rows
        return np.sort(rows[np.argpartition(self.sampling_order[rows], max_rows)[:max_rows]])


def make_splits(dataset: Dataset, config: SplitConfig, external: ExternalSplitter | None = None) -> list[Splits]:
    """Return the split on which the model is selected, followed by the split of each outer fold.

    With ``outer_folds``, the first split has no test rows. If the rows are in time order, the split of an outer fold
    ends with its test rows: see `Splits.truncate_dataset`. ``external`` replaces the folds that ``config`` defines.
    """
    if dataset.dependence.is_inferred and dataset.schema.time and (config.folds == "loo" or config.repeats > 1):
        raise SettingsError(
            f"The target is autocorrelated along {dataset.schema.time.name}, so each fold must train on the past, which"
            " repeats and folds: loo do not. Remove that setting, or set time: none for a random split."
        )
    groups = RowGroups.from_dataset(dataset)
    rng = np.random.default_rng(config.seed)
    all_rows = np.ones(len(dataset.target), bool)
    if config.outer_folds:
        outer_splitter = (ForwardChaining if groups.is_ordered else KFold)(config.outer_folds, key="outer_folds")
        outer_fold = outer_splitter.split(groups, all_rows, rng).assignment[0].astype(np.int32)
        all_splits = [replace(_assign_folds(dataset, config, ~all_rows, groups, rng, external), outer_fold=outer_fold)]
        for fold in range(config.outer_folds):
            end = np.count_nonzero(outer_fold <= fold) if groups.is_ordered else None
            subset, is_test = dataset.take(slice(end)), outer_fold[:end] == fold
            all_splits.append(_assign_folds(subset, config, is_test, RowGroups.from_dataset(subset), rng, external))
        if external and len({(len(splits.assignment), len(splits.fold_labels)) for splits in all_splits}) > 1:
            raise SettingsError(f"folds={external.label} must yield the same number of folds in each of outer_folds.")
        return all_splits
    if dataset.predefined.partitions is not None:
        is_test = dataset.predefined.partitions == TEST
    else:
        is_test = Holdout(config.test_size or DEFAULT_TEST_SIZE, key="test_size").sample_rows(groups, all_rows, rng)
    if is_test.all() or not is_test.any():
        raise SettingsError("split_column or test_data must give both train and test rows that have a target.")
    return [_assign_folds(dataset, config, is_test, groups, rng, external)]


def select_first_step(dataset: Dataset, splits: Splits) -> tuple[Dataset, Splits]:
    """Return the samples of the first forecast step, in which each row of the file occurs once."""
    if dataset.steps is None:
        return dataset, splits
    rows = np.flatnonzero(dataset.steps == 1)
    arrays = {name: getattr(splits, name) for name in _ROW_FIELDS}
    selected = {name: array[..., rows] for name, array in arrays.items() if array is not None}
    return replace(dataset.take(rows), steps=None), replace(splits, **selected)


def _assign_folds(
    dataset: Dataset,
    config: SplitConfig,
    is_test: np.ndarray,
    groups: RowGroups,
    rng: np.random.Generator,
    external: ExternalSplitter | None,
) -> Splits:
    splitter = make_splitter(dataset, config, len(groups.select_groups(~is_test)))
    if external:  # The call above still rejects a split_column that marks validation rows.
        splitter = external.make_splitter(dataset, groups, ~is_test)
    assignment, labels = splitter.split(groups, ~is_test, rng)
    if not groups.is_inferred:
        _check_predefined_split(dataset, groups, np.where(is_test, len(labels), assignment[0]))
    splits = Splits(
        splitter_name=splitter.name,
        is_test=is_test,
        assignment=assignment.astype(np.int32),
        fold_labels=labels,
        groups=groups.codes.astype(np.int32),
        sampling_order=rng.permutation(len(is_test)).astype(np.int32),
        is_sampled=np.zeros(len(is_test), bool),
        seed=config.seed,
        external_splitter=external.label if external else None,
    )
    max_rows = _MAX_SAMPLED_PROBABILITIES // max(len(dataset.schema.classes), 1)
    n_sampled = min(max(max_rows, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
    splits.is_sampled[splits.sample_rows(np.flatnonzero(assignment[0] >= 0), n_sampled)] = True
    return splits


def _check_predefined_split(dataset: Dataset, groups: RowGroups, row_folds: np.ndarray) -> None:
    """Reject a split that separates a group or violates the time order. ``row_folds`` numbers the test rows last."""
    group_folds = np.empty(len(groups.sizes), int)
    group_folds[groups.codes] = row_folds
    if (is_separated := group_folds[groups.codes] != row_folds).any():
        key = "group" if dataset.groups is not None else "time"
        raise SettingsError(
            f"Row {dataset.row_numbers[is_separated.argmax()]} has the same {key} as a row in another part of your"
            f" split. Keep such rows together, or remove {key}."
        )
    if groups.is_ordered and (is_early := np.diff(row_folds) < 0).any():
        raise SettingsError(
            f"With time, test rows come last and validation rows before them, but in your split row "
            f"{dataset.row_numbers[is_early.argmax()]} is too early for its part."
        )


def build_split_table(dataset: Dataset, splits: Splits) -> pd.DataFrame:
    """Return splits.csv: the partition and fold of each row of the file, with one fold column per repeat."""

    def expand_to_file_rows(values: np.ndarray, fill_value: int) -> np.ndarray:
        column = np.full(dataset.source.n_rows, fill_value)
        column[dataset.row_numbers] = values
        return column

    partitions = np.full(len(splits.is_test), _PARTITIONS.index("train"))
    if splits.splitter_name == Holdout.name:
        partitions[splits.get_validation_rows(0)] = _PARTITIONS.index("validation")
    partitions[splits.is_test] = _PARTITIONS.index("test")
    table = {
        "row": np.arange(dataset.source.n_rows),
        "part": pd.array(_PARTITIONS, "str").take(expand_to_file_rows(partitions, _PARTITIONS.index("dropped"))),
    }
    labels = pd.array(splits.fold_labels, "str")
    for repeat, assignment in enumerate(splits.assignment):
        name = f"fold_{repeat + 1}" if repeat else "fold"
        folds = np.where(assignment >= 0, assignment + repeat * splits.folds_per_repeat, -1)
        table[name] = labels.take(expand_to_file_rows(folds, -1), allow_fill=True)
    if splits.outer_fold is not None:
        outer_fold = expand_to_file_rows(splits.outer_fold, -1)
        table["outer_fold"] = pd.arrays.IntegerArray(outer_fold, outer_fold < 0)
    return pd.DataFrame(table)
