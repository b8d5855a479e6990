"""The rows to which a transformer or a model is fitted, and the dependence between them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from knnpipe.datasets.dataset import Dataset
from knnpipe.datasets.schema import Schema
from knnpipe.utils.groups import assign_group_folds


@dataclass(frozen=True)
class TrainingSet:
    """A subset of the rows of a matrix, which is not copied. A fit must read no other row."""

    schema: Schema
    values: np.ndarray  # All rows, of shape (n_all_rows, n_columns).
    all_targets: np.ndarray
    rows: np.ndarray  # The indices of the training rows in `values` and `all_targets`.
    may_have_missing: np.ndarray  # Per column. Medians are expensive, so they are computed only for these columns.
    blocks: np.ndarray  # A label from 0 for each of `rows`. Rows in the same block are dependent.
    dataset: Dataset | None = None  # The dataset that `values` belongs to, if there is one.

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: np.ndarray) -> Self:
        """Return some rows of ``dataset``, for a fit that is only applied to rows of the same dataset."""
        blocks = dataset.assign_blocks(rows)
        return cls(dataset.schema, dataset.values, dataset.target, rows, dataset.has_missing, blocks, dataset)

    @classmethod
    def from_matrix(cls, schema: Schema, values: np.ndarray, target: np.ndarray, may_have_missing: bool) -> Self:
        """Return all rows of ``values``, treated as independent."""
        rows = np.arange(values.shape[0])
        return cls(schema, values, target, rows, np.full(values.shape[1], may_have_missing), rows)

    @property
    def n_classes(self) -> int:
        """The number of classes, or 0 in regression."""
        return len(self.schema.classes)

    @property
    def target(self) -> np.ndarray:
        return self.all_targets[self.rows]

    @property
    def target_matrix(self) -> np.ndarray:
        """The target as (n_rows, 1) in regression, or one-hot encoded as (n_rows, n_classes)."""
        column = self.target[:, None]
        return 1.0 * (column == np.arange(self.n_classes)) if self.n_classes else column

    @property
    def is_independent(self) -> bool:
        return bool(self.blocks.max() + 1 == len(self.rows))

    def sample_rows(self, max_rows: int) -> Self:
        """Return a reproducible random sample of at most ``max_rows`` rows, in their original order."""
        if len(self.rows) <= max_rows:
            return self
        indices = np.sort(np.random.default_rng(0).choice(len(self.rows), max_rows, replace=False))
        return replace(self, rows=self.rows[indices], blocks=np.unique(self.blocks[indices], return_inverse=True)[1])

    def assign_inner_folds(self, n_folds: int) -> np.ndarray:
        """Return each row's fold for cross-validation within a fit. No block is split, unless it is the only one."""
        blocks = self.blocks if self.blocks.max() else np.arange(len(self.rows))
        return assign_group_folds(blocks, n_folds, seed=0)
