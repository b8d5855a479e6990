"""`Dataset`: the samples of a user's table as arrays, with what is known about their source and how to split them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from knnpipe.datasets.schema import Schema
from knnpipe.notices import Notice

ROW_ORDER = "row order"  # The name of the row order as a time index or candidate group, as results show it.

TRAIN, VALIDATION, TEST = range(3)


class Labels(NamedTuple):
    """A column of strings, stored as integer codes."""

    codes: np.ndarray  # Indices into `levels`, or -1 for a missing value.
    levels: list[str]  # The most frequent variant of each label. Numbers are sorted first, then other strings.
    merged_variants: list[list[str]]  # The variants of each level that has more than one.

    def take(self, rows: np.ndarray) -> Labels:
        """Return the labels of ``rows``, without unused levels."""
        used_codes, codes = np.unique(np.append(-1, self.codes[rows]), return_inverse=True)
        return Labels(codes[1:].astype(np.int32) - 1, [self.levels[code] for code in used_codes[1:]], [])

    def to_strings(self, rows: np.ndarray) -> list[str | None]:
        """Return the label of each of ``rows``, or None where it is missing."""
        return [self.levels[code] if code >= 0 else None for code in self.codes[rows]]


@dataclass(frozen=True)
class SourceInfo:
    """The input files of a dataset. Its columns are indexed by file row, as given by `Dataset.row_numbers`."""

    n_rows: int  # Including the rows of test_data, and rows that yield no sample.
    n_training_rows: int  # Excluding the rows of test_data.
    notices: list[Notice]
    subgroups: dict[str, Labels]  # The columns by which test scores are broken down.
    display_columns: dict[str, Labels]  # The columns that explanations show.


@dataclass(frozen=True)
class PredefinedSplit:
    """The user's own assignment of samples to partitions and folds."""

    partitions: np.ndarray | None = None  # TRAIN, VALIDATION or TEST, from split_column or test_data.
    folds: np.ndarray | None = None  # Indices into `fold_labels`, from fold_column.
    fold_labels: tuple[str, ...] = ()

    def take(self, rows: slice | np.ndarray) -> Self:
        """Return the assignment of ``rows``."""
        return replace(self, partitions=_take(self.partitions, rows), folds=_take(self.folds, rows))


@dataclass(frozen=True)
class DependenceInfo:
    """Where a dataset's groups and times come from, and other groupings that may matter."""

    group_column: str | None = None  # The column that defines `Dataset.groups`, if there is one.
    group_type: str = ""  # What the groups are, unless the user named a column: "subject", "sites", "blocks", ...
    is_inferred: bool = False  # The groups or times were inferred rather than configured.
    # By name, each sample's code in a grouping that does not affect the split but gets a score on unseen groups.
    alternative_groupings: dict[str, np.ndarray] = field(default_factory=dict)

    def take(self, rows: slice | np.ndarray) -> Self:
        """Return a copy whose candidate groups are those of ``rows``."""
        return replace(
            self, alternative_groupings={name: codes[rows] for name, codes in self.alternative_groupings.items()}
        )


@dataclass(frozen=True)
class Dataset:
    """One sample for each row that has a target, in time order if there are times. It holds no fitted state.

    In a multi-step forecast, a row yields one sample for each step at which it can be forecast.
    """

    schema: Schema
    values: np.ndarray  # (n_samples, schema.n_matrix_columns)
    target: np.ndarray  # Floats, or int32 indices into `schema.classes`.
    row_numbers: np.ndarray  # Each sample's 0-based data row in the file. The rows of test_data are numbered last.
    has_missing: np.ndarray  # For each column of `values`, whether it contains NaN.
    source: SourceInfo
    predefined: PredefinedSplit = PredefinedSplit()
    dependence: DependenceInfo = field(default_factory=DependenceInfo)
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    steps: np.ndarray | None = None  # Each sample's 1-based forecast step, if `schema.n_steps` > 1.
    noise_free_target: np.ndarray | None = None

    def take(self, rows: slice | np.ndarray) -> Self:
        """Return the dataset restricted to the samples ``rows``."""
        return replace(
            self,
            values=self.values[rows],
            target=self.target[rows],
            row_numbers=self.row_numbers[rows],
            predefined=self.predefined.take(rows),
            dependence=self.dependence.take(rows),
            groups=_take(self.groups, rows),
            times=_take(self.times, rows),
            steps=_take(self.steps, rows),
            noise_free_target=_take(self.noise_free_target, rows),
        )

    def select_step(self, rows: np.ndarray, step: int) -> np.ndarray:
        """Return those of ``rows`` that are forecast ``step`` steps ahead, or all of them if there is one step."""
        return rows if self.steps is None else rows[self.steps[rows] == step]

    def assign_blocks(self, rows: np.ndarray) -> np.ndarray:
        """Return a 0-based block index for each of ``rows``. Blocks can be resampled as independent units.

        A block is a contiguous interval of time, a group, or else a single row.
        """
        if self.times is not None:  # Blocks of about sqrt(n) time steps are longer than most autocorrelation.
            unique_times, time_ranks = np.unique(self.times[rows], return_inverse=True)
            n_blocks = round(len(unique_times) ** 0.5)
            return time_ranks * n_blocks // len(unique_times)
        if self.groups is not None:
            return np.unique(self.groups[rows], return_inverse=True)[1]
        return np.arange(len(rows))


def compute_design_effect(values: np.ndarray, blocks: np.ndarray) -> float:
    """Return the factor by which dependence within blocks inflates the variance of the mean of ``values``.

    The result is the number of rows per independent observation, between 1 and the mean block size.
    """
    mean_block_size = len(blocks) / (blocks.max() + 1)
    deviations = values - values.mean()
    if not deviations.any():
        return float(mean_block_size)
    deviations /= np.abs(deviations).max()  # Prevents overflow in the squares.
    block_sums = np.bincount(blocks, deviations)
    variance_ratio = (block_sums**2).sum() / (deviations**2).sum()
    return float(np.clip(variance_ratio, 1, mean_block_size))


def _take(array: np.ndarray | None, rows: slice | np.ndarray) -> np.ndarray | None:
    return None if array is None else array[rows]
