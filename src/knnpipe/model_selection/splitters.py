"""The splitters that assign rows to validation folds.

Every splitter assigns whole groups. A group is a value of the group column, a time step, or else a single row. Groups
are stratified by sorting them by class and assigning them round-robin, which works for classes of any size. This
balances the folds' numbers of groups, not their numbers of rows.

To add a splitter, subclass `Splitter`, list it in `SPLITTERS` and construct it in `make_splitter`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from knnpipe.config.data import DEFAULT_FOLDS, SplitConfig
from knnpipe.datasets.dataset import VALIDATION, Dataset
from knnpipe.errors import SettingsError

_TOLERANCE = 1e-9  # Prevents a fraction that equals a whole number of rows from being rounded up.


@dataclass(frozen=True)
class RowGroups:
    """The groups of rows that a splitter keeps together."""

    codes: np.ndarray  # (n_rows,) Each row's 0-based group.
    sizes: np.ndarray  # (n_groups,) Row counts.
    strata: np.ndarray  # (n_groups,) The frequency rank of the rarest class in each group, or 0 for regression.
    noun: str = "rows"  # What error messages call the groups.
    is_ordered: bool = False  # The groups are time steps.
    is_inferred: bool = False
    n_warmup_steps: int = 0  # The initial time steps of a multi-step forecast, which no fold can validate.

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> RowGroups:
        """Group the rows by the dataset's groups, or else by its times, or else individually."""
        if dataset.groups is not None:
            noun, codes = "groups", np.unique(dataset.groups, return_inverse=True)[1]
        elif dataset.times is not None:
            noun, codes = "times", np.unique(dataset.times, return_inverse=True)[1]
        else:
            noun, codes = "rows", np.arange(len(dataset.target))
        # A row of the file counts once, even if it is forecast at several steps.
        sizes = np.bincount(codes, None if dataset.steps is None else dataset.steps == 1)
        strata = np.zeros(len(sizes), np.int16)
        if dataset.schema.classes:
            classes_by_frequency = np.argsort(-np.bincount(dataset.target), kind="stable")
            frequency_ranks = np.argsort(classes_by_frequency).astype(np.int16)
            np.maximum.at(strata, codes, frequency_ranks[dataset.target])
        # Half of the warm-up steps have no sample at the largest step, and half separate training from validation.
        n_warmup_steps = 2 * (dataset.schema.n_steps - 1)
        is_ordered = dataset.times is not None
        return cls(codes, sizes, strata, noun, is_ordered, dataset.dependence.is_inferred, n_warmup_steps)

    def select_groups(self, mask: np.ndarray) -> np.ndarray:
        """Return the sorted groups of the rows in ``mask``."""
        return np.flatnonzero(np.bincount(self.codes[mask]))

    def shuffle_by_stratum(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the groups of the rows in ``mask``, sorted by stratum and in random order within each."""
        shuffled = rng.permutation(self.select_groups(mask))
        return shuffled[np.argsort(self.strata[shuffled], kind="stable")]

    def check_fold_count(self, mask: np.ndarray, n_folds: int, key: str) -> None:
        """Raise an error that names the setting ``key`` if ``mask`` has too few groups for ``n_folds``."""
        n_groups = len(self.select_groups(mask))
        max_folds = n_groups - self.is_ordered - self.n_warmup_steps
        if n_folds > max_folds:
            condition = " at this horizon" if self.n_warmup_steps else ""
            remedy = f"Set {key} to {max_folds} or fewer." if max_folds > 1 else "That is too few to validate on."
            alternative = " For a random split, set group: none." if self.is_inferred else ""
            raise SettingsError(
                f"{key}={n_folds} is too many for the {n_groups} non-test {self.noun}{condition}. {remedy}{alternative}"
            )


class Folds(NamedTuple):
    """The result of a splitter."""

    assignment: np.ndarray  # (n_repeats, n_rows) The fold within the repeat in which a row is validated, or -1.
    labels: list[str]  # One for each fold of each repeat.

    @classmethod
    def from_assignment(cls, assignment: np.ndarray, folds_per_repeat: int) -> Folds:
        """Label the folds 0, 1, ... across all repeats."""
        return cls(assignment, [str(fold) for fold in range(folds_per_repeat * len(assignment))])


class Splitter(Protocol):
    """A cross-validation scheme."""

    description: ClassVar[str]  # For the report. ``{n_folds}`` and ``{unit}`` ("one" or "one-group") are substituted.
    uses_fold_count: ClassVar[bool] = False  # The ``folds`` setting is its number of folds.
    is_leave_one_out: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The scheme in summary.json, and its key in `SPLITTERS`."""

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        """Assign the rows in the boolean ``mask`` to validation folds."""

    @staticmethod
    def get_training_mask(assignment: np.ndarray, fold: int) -> np.ndarray:
        """Return the rows that ``fold`` may train on, given one repeat's assignment. The caller excludes test rows."""
        return assignment != fold


@dataclass(frozen=True)
class KFold(Splitter):
    """Shuffled K-fold cross-validation, which is both grouped and stratified."""

    n_folds: int
    n_repeats: int = 1
    key: str = "folds"  # The setting that error messages name.

    name = "folds"
    description = "{n_folds}-fold cross-validation"
    uses_fold_count = True

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        groups.check_fold_count(mask, self.n_folds, self.key)
        group_folds = np.empty((self.n_repeats, len(groups.sizes)), int)
        for repeat_folds in group_folds:
            order = groups.shuffle_by_stratum(mask, rng)
            repeat_folds[order] = np.arange(len(order)) % self.n_folds
        return Folds.from_assignment(np.where(mask, group_folds[:, groups.codes], -1), self.n_folds)


@dataclass(frozen=True)
class ForwardChaining(Splitter):
    """Consecutive blocks of time, each validated after training on the earlier ones, as in ``TimeSeriesSplit``."""

    n_folds: int
    key: str = "folds"

    name = "time"
    description = "{n_folds}-fold forward-chaining cross-validation, in which each fold trains on earlier rows only"
    uses_fold_count = True

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        groups.check_fold_count(mask, self.n_folds, self.key)
        times = groups.select_groups(mask)
        n_warmup_steps = groups.n_warmup_steps
        if n_warmup_steps:
            # Extend the warm-up to two fifths of the times, since few training rows favor the simplest model.
            n_warmup_steps = min(max(n_warmup_steps, len(times) * 2 // 5), len(times) - self.n_folds - 1)
        offsets = (np.arange(len(times)) - n_warmup_steps).clip(0)
        time_folds = np.empty(len(groups.sizes), int)
        # The first interval only trains, so its fold is -1.
        time_folds[times] = offsets * (self.n_folds + 1) // (len(times) - n_warmup_steps) - 1
        return Folds.from_assignment(np.where(mask, time_folds[groups.codes], -1)[None], self.n_folds)

    @staticmethod
    def get_training_mask(assignment: np.ndarray, fold: int) -> np.ndarray:
        return assignment < fold


class LeaveOneOut(Splitter):
    """A single fold that both trains on and validates every row. The estimator omits each query's own group."""

    name = "loo"
    description = "leave-{unit}-out cross-validation"
    is_leave_one_out = True

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        groups.check_fold_count(mask, 2, "folds")
        return Folds(np.where(mask, 0, -1)[None], ["loo"])

    @staticmethod
    def get_training_mask(assignment: np.ndarray, fold: int) -> np.ndarray:
        return assignment >= 0


@dataclass(frozen=True)
class Holdout(Splitter):
    """One fold per repeat: the latest times, or else a stratified random sample of the groups."""

    size: float  # A fraction of all rows, or a row count.
    n_repeats: int = 1
    key: str = "validation_size"

    name = "validation"
    description = "a held-out validation set"

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        masks = [self.sample_rows(groups, mask, rng) for _ in range(self.n_repeats)]
        return Folds.from_assignment(np.where(masks, 0, -1), 1)

    def sample_rows(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of whole groups from ``mask``, with as close to `size` rows as possible."""
        n_rows = math.ceil(self.size * groups.sizes.sum() - _TOLERANCE) if self.size < 1 else int(self.size)
        if groups.is_ordered:
            order = groups.select_groups(mask)[::-1]
        else:
            order = _interleave_strata(groups.shuffle_by_stratum(mask, rng), groups.strata)
        if n_rows >= groups.sizes[order].sum() or len(order) < 2:
            raise SettingsError(
                f"{self.key}={self.size:g} leaves none of the {len(order):,} {groups.noun} to train on."
                f" Reduce {self.key}."
            )
        # An inferred split leaves enough groups for two folds.
        min_remaining = 2 + groups.is_ordered if groups.is_inferred else 1
        cumulative_sizes = np.cumsum(groups.sizes[order[: max(len(order) - min_remaining, 1)]])
        n_groups = np.abs(cumulative_sizes - n_rows).argmin() + 1
        return np.isin(groups.codes, order[:n_groups])


def _interleave_strata(sorted_groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Reorder groups that are sorted by stratum, so that every prefix has the strata in proportion."""
    sorted_strata = strata[sorted_groups]
    counts = np.bincount(sorted_strata)
    starts = np.cumsum(counts) - counts
    ranks = np.arange(len(sorted_groups)) - starts[sorted_strata]
    return sorted_groups[np.argsort((ranks + 0.5) / counts[sorted_strata], kind="stable")]


@dataclass(frozen=True)
class PredefinedFolds(Splitter):
    """The folds of ``fold_column``."""

    codes: np.ndarray  # (n_rows,) Indices into `labels`.
    labels: tuple[str, ...]

    name = KFold.name
    description = KFold.description

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        used_codes, folds = np.unique(self.codes[mask], return_inverse=True)
        if len(used_codes) < 2:
            raise SettingsError("fold_column must hold at least two folds among the non-test rows.")
        assignment = np.full((1, len(mask)), -1)
        assignment[0, mask] = folds
        return Folds(assignment, [self.labels[code] for code in used_codes])


@dataclass(frozen=True)
class PredefinedHoldout(Splitter):
    """The rows that ``split_column`` marks as validation rows."""

    is_validation: np.ndarray

    name = Holdout.name
    description = Holdout.description

    def split(self, groups: RowGroups, mask: np.ndarray, rng: np.random.Generator) -> Folds:
        if self.is_validation[mask].all():
            raise SettingsError("split_column marks no row as train.")
        return Folds.from_assignment(np.where(self.is_validation, 0, -1)[None], 1)


# A predefined splitter is reported, and trains, as the scheme whose name it shares.
SPLITTERS: dict[str, type[Splitter]] = {
    KFold.name: KFold,
    ForwardChaining.name: ForwardChaining,
    LeaveOneOut.name: LeaveOneOut,
    Holdout.name: Holdout,
}


def make_splitter(dataset: Dataset, config: SplitConfig, n_groups: int) -> Splitter:
    """Return the splitter for a dataset with ``n_groups`` non-test groups."""
    predefined = dataset.predefined
    if predefined.partitions is not None and (is_validation := predefined.partitions == VALIDATION).any():
        if config.folds or config.validation_size or predefined.folds is not None or config.repeats > 1:
            raise SettingsError(
                "split_column marks validation rows, so folds, repeats, validation_size and fold_column cannot be set."
            )
        return PredefinedHoldout(is_validation)
    if config.validation_size:
        return Holdout(config.validation_size, config.repeats)
    if predefined.folds is not None:
        return PredefinedFolds(predefined.folds, predefined.fold_labels)
    if config.folds == "loo":
        return LeaveOneOut()
    has_time = dataset.times is not None
    n_folds = config.folds or DEFAULT_FOLDS
    if dataset.dependence.is_inferred and not config.folds:
        n_folds = max(2, min(n_folds, n_groups - has_time))
    return ForwardChaining(n_folds) if has_time else KFold(n_folds, config.repeats)
