"""The conversion of a scikit-learn splitter, which `tune` accepts as ``folds``, to a `Splitter`.

The user's splitter divides the non-test rows or, if they are in time order, their time steps. Its folds are either
used exactly as it yields them, or rejected.
"""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from sklearn import model_selection

from knnpipe.datasets.dataset import ROW_ORDER, Dataset
from knnpipe.datasets.schema import Column
from knnpipe.errors import SettingsError
from knnpipe.model_selection.splitters import Folds, ForwardChaining, Holdout, KFold, LeaveOneOut, RowGroups, Splitter

_MAX_SPLITS = 1000


@dataclass(frozen=True)
class _FixedFolds(Splitter):
    """Folds that are already assigned. They are reported, and train, as the scheme ``scheme``."""

    scheme: str
    folds: Folds

    description = ""  # The report uses that of `scheme`.

    @property
    def name(self) -> str:
        return self.scheme

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        return self.folds


class ExternalSplitter:
    """A copy of an object with scikit-learn's ``split`` and ``get_n_splits``. An unseeded shuffle gets ``seed``."""

    def __init__(self, splitter: Any, seed: int) -> None:
        if isinstance(splitter, type):
            raise SettingsError(f"folds is the class {splitter.__name__}. Pass an instance: {splitter.__name__}(...).")
        self._splitter = deepcopy(splitter)
        if getattr(splitter, "random_state", 0) is None and getattr(splitter, "shuffle", True):
            self._splitter.random_state = seed
        self._is_predefined = isinstance(splitter, model_selection.PredefinedSplit)
        has_short_repr = type(splitter).__module__.startswith("sklearn.") and not self._is_predefined
        self.label = " ".join(repr(self._splitter).split()) if has_short_repr else type(splitter).__name__

    def apply_time_order(self, dataset: Dataset) -> Dataset:
        """Use the row order as the time for a ``TimeSeriesSplit``, so that the test rows are the last ones."""
        if not isinstance(self._splitter, model_selection.TimeSeriesSplit) or dataset.times is not None:
            return dataset
        if dataset.groups is not None:
            raise self._make_error(
                "needs a time order, but the rows are split by group. Set time to the column that orders the rows or,"
                " to use the row order, set group='none'."
            )
        schema = replace(dataset.schema, time=Column(ROW_ORDER, "numeric"))
        return replace(dataset, schema=schema, times=dataset.row_numbers.astype(float))

    def make_splitter(self, dataset: Dataset, groups: RowGroups, mask: np.ndarray) -> Splitter:
        """Return the splitter's folds of the rows in ``mask``, or raise `SettingsError` if they would leak."""
        has_groups = dataset.groups is not None
        leave_one_out_type = model_selection.LeaveOneGroupOut if has_groups else model_selection.LeaveOneOut
        if type(self._splitter) is leave_one_out_type and not groups.is_ordered:
            return LeaveOneOut()
        validation_masks = []
        for is_training, is_validation in self._iter_masks(dataset, groups, mask):
            self._check_fold(dataset, groups, mask, is_training, is_validation)
            validation_masks.append(is_validation)
        if not validation_masks:
            raise self._make_error("yields no folds.")
        folds = _arrange_repeats(np.array(validation_masks))
        if groups.is_ordered:
            assignment = folds.assignment[0, mask]
            if len(folds.assignment) > 1 or (np.diff(assignment) < 0).any():
                raise self._make_error("must validate consecutive blocks of time, up to the last non-test row.")
            return _FixedFolds(ForwardChaining.name, folds)
        return _FixedFolds(KFold.name if len(folds.labels) > len(folds.assignment) else Holdout.name, folds)

    def _iter_masks(self, dataset: Dataset, groups: RowGroups, mask: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yield each fold's training mask and validation mask, of shape (n_rows,)."""
        units, y, labels = dataset.row_numbers, None, None  # The splitter's indices select among `split_units`.
        if self._is_predefined:
            split_units = np.arange(dataset.source.n_training_rows)
            if (length := len(self._splitter.test_fold)) != len(split_units):
                raise self._make_error(f"has a test_fold of length {length}, but data has {len(split_units)} rows.")
        elif groups.is_ordered:
            units, split_units = groups.codes, groups.select_groups(mask)
        else:
            split_units, y = units[mask], dataset.target[mask]
            labels = None if dataset.groups is None else dataset.groups[mask]
        arguments = np.zeros((len(split_units), 1)), y, labels
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The groups parameter is ignored")  # `_check_fold` checks the groups.
                n_splits = self._splitter.get_n_splits(*arguments)
                splits = list(deepcopy(self._splitter).split(*arguments)) if n_splits <= _MAX_SPLITS else []
            unit_splits = [(split_units[training], split_units[validation]) for training, validation in splits]
        except (ValueError, TypeError, IndexError) as error:
            remedy = " Set group to the column that defines the groups." if "'groups'" in str(error) else ""
            raise self._make_error(f"cannot split the non-test {groups.noun}: {error}{remedy}") from error
        if n_splits > _MAX_SPLITS:
            raise self._make_error(f"yields {n_splits:,} folds, and the limit is {_MAX_SPLITS:,}.")
        for unit_split in unit_splits:
            yield [mask & np.isin(units, selected) for selected in unit_split]

    def _check_fold(
        self, dataset: Dataset, groups: RowGroups, mask: np.ndarray, is_training: np.ndarray, is_validation: np.ndarray
    ) -> None:
        if not (is_training.any() and is_validation.any()):
            raise self._make_error("yields a fold with no training rows or no validation rows outside the test set.")
        if (is_training & is_validation).any():
            raise self._make_error("yields a fold that trains on its validation rows.")
        expected = mask & ~is_validation
        if dataset.schema.time and groups.is_ordered:
            expected &= groups.codes < groups.codes[is_validation].min()
            if (is_training & ~expected).any():
                remedy = ", or set time='none' for a random split" if groups.is_inferred else ""
                raise self._make_error(
                    f"trains on rows that are not earlier in {dataset.schema.time.name!r} than its validation rows."
                    f" Use TimeSeriesSplit or a number of folds{remedy}."
                )
            if (n_steps := len(groups.select_groups(is_training))) <= groups.n_warmup_steps:
                raise self._make_error(f"trains on only {n_steps} time steps, too few for horizon. Use fewer splits.")
        elif np.isin(groups.codes[is_training], groups.codes[is_validation]).any():
            column = dataset.dependence.group_column
            members = f"rows with the same {column!r}" if column else "dependent rows (duplicates, sites or blocks)"
            remedy = ", or set group='none' if the rows are independent" if groups.is_inferred else ""
            raise self._make_error(
                f"puts {members} in both training and validation. Use a group splitter such as GroupKFold, or a number"
                f" of folds{remedy}."
            )
        if (is_training != expected).any():
            raise self._make_error(
                "leaves rows out of both training and validation, which is not supported. Remove train_size, gap or"
                " max_train_size."
            )

    def _make_error(self, problem: str) -> SettingsError:
        return SettingsError(f"folds={self.label} {problem}")


def _arrange_repeats(validation_masks: np.ndarray) -> Folds:
    """Group masks of shape (n_splits, n_rows) into the fewest equal repeats that each validate a row at most once."""
    n_splits, n_rows = validation_masks.shape
    for n_repeats in (count for count in range(1, n_splits + 1) if n_splits % count == 0):
        repeats = validation_masks.reshape(n_repeats, -1, n_rows)
        counts = repeats.sum(axis=1)
        if counts.max() == 1 and (counts == counts[0]).all():
            break  # Otherwise, the last iteration makes each split a repeat.
    return Folds.from_assignment(np.where(counts, repeats.argmax(axis=1), -1), n_splits // n_repeats)
