"""Find a column that identifies groups of dependent rows, such as the visits of one patient.

The rows of a group have similar targets, but so do the rows of an informative category, and the values alone cannot
distinguish the two. A column therefore defines the split only if it is named like a group or if the target is constant
within it. Other columns on whose unseen values the probe's loss rises are *candidate groups*: they remain features, and
get an additional score.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnpipe.datasets.identifiers import is_named_as_identifier
from knnpipe.model_selection.split_inference.probe import Probe
from knnpipe.model_selection.split_inference.variables import (
    Variable,
    compute_agreement,
    correlate_rows,
    encode_column,
    factorize_values,
    is_nested,
    is_same_partition,
)

_GROUP_NAME = re.compile(
    r"(?i)id|(.*[\W_])?(subj(ect)?|patient|pat|pt|participant|person|individual|respondent|animal|user|customer"
    r"|client|speaker|worker|driver|player|student|child|donor|family|household|firm|cluster|sample(?=.*id))"
    r"[\W_]*(name|code|key|id|no|nr|num(ber)?|#)?"
)
_COUNTER_NAME = re.compile(r"(?i)index|idx|row")  # A counter repeats because it restarts within each group.
# The minimum numbers of repeated values.
_MIN_GROUPS = 3
_MIN_CANDIDATE_GROUPS = 5
_MIN_CONSTANT_TARGET_GROUPS = 8  # With fewer, a constant target is a rule that the model should learn.
_MIN_AGREEMENT = 0.95  # Within groups, for a column to count as constant.
_MAX_MEAN_GROUP_SIZE = 250  # Larger groups are categories.
_MIN_CATEGORICAL_RATIO = 1.05  # The loss ratio above which a categorical column is a candidate group.
_MIN_INTEGER_RATIO = 1.1  # The same for integers, which are more often measurements.
_MIN_GROUP_RATIO = 1.2  # The loss ratio that, with a constant target in each group, selects a grouped split.
_MIN_SMOOTH_CORRELATION = 0.5  # Between the targets at consecutive integers.
_MAX_CANDIDATE_COLUMNS = 2
_MAX_INTEGER_COLUMNS = 30  # Later integer columns are examined only if they are named like an identifier.
_MAX_PROBED_COLUMNS = 20
_MAX_PROBED_FEATURES = 5


class Grouping(NamedTuple):
    """A column with repeated values, and the groups that it defines."""

    column: Variable
    codes: np.ndarray
    n_repeated_values: int

    @property
    def has_group_name(self) -> bool:
        """Whether the name implies groups. An identifier that is a feature, such as store_id, may be a category."""
        name = self.column.name
        if _GROUP_NAME.fullmatch(name):
            return True
        return is_named_as_identifier(name) and not self.column.is_feature and not _COUNTER_NAME.search(name)

    def measure_loss_ratio(self, probe: Probe) -> float:
        """Return the probe's loss ratio for a split by these groups."""
        return probe.measure_groups(self.codes, is_ordered=not (self.column.is_categorical or self.has_group_name))


def find_groupings(columns: Sequence[Variable]) -> list[Grouping]:
    """Return the categorical, integer and identifier columns whose values repeat often enough to form groups."""
    groupings = []
    for index, column in enumerate(columns):
        is_identifier = is_named_as_identifier(column.name) or bool(_GROUP_NAME.fullmatch(column.name))
        if not (is_identifier or column.is_categorical or (index < _MAX_INTEGER_COLUMNS and _is_integer(column))):
            continue
        codes = factorize_values(column.values)
        sizes = np.bincount(codes)
        repeated_sizes = sizes[sizes > 1]
        # A dominant value indicates a category, and would not fit in one fold.
        is_balanced = sizes.max() / len(codes) <= max(0.25, 1.8 / len(sizes))
        is_repeated = repeated_sizes.sum() / len(codes) >= (0.05 if is_identifier else 0.5)
        if len(repeated_sizes) >= _MIN_GROUPS and is_balanced and is_repeated:
            groupings.append(Grouping(column, codes, len(repeated_sizes)))
    return groupings


def _is_integer(column: Variable) -> bool:
    # The first rows rule out most continuous columns without a full pass.
    return not ((column.values[:200] % 1 > 0).any() or (column.values % 1 > 0).any())


def find_named_grouping(groupings: Sequence[Grouping], probe: Probe) -> Grouping | None:
    """Of the columns named like a group, return the coarsest that contains the one with the highest loss ratio."""
    named = [grouping for grouping in groupings if grouping.has_group_name][:_MAX_PROBED_COLUMNS]
    named = [grouping for grouping in named if grouping.n_repeated_values >= _MIN_CONSTANT_TARGET_GROUPS] or named
    if not named:
        return None
    strongest = max(named, key=lambda grouping: grouping.measure_loss_ratio(probe))
    enclosing = (grouping for grouping in named if is_nested(strongest.codes, grouping.codes))
    return min(enclosing, key=lambda grouping: grouping.codes.max())


def find_constant_target_grouping(groupings: Sequence[Grouping], probe: Probe, rows: np.ndarray) -> Grouping | None:
    """Return the first identifier within which the target is constant on ``rows``, which must exclude duplicates."""
    for grouping in groupings:
        is_constant = _is_constant_within(factorize_values(grouping.codes[rows]), probe.target.take(rows))
        if is_constant and (grouping.column.is_categorical or _is_identifier_code(grouping, probe)):
            return grouping
    return None


def is_leaking(codes: np.ndarray, probe: Probe) -> bool:
    """Return whether the groups have a constant target, which the probe predicts worse for a new group."""
    return _is_constant_within(codes, probe.target) and probe.measure_groups(codes) > _MIN_GROUP_RATIO


def _is_constant_within(codes: np.ndarray, column: Variable) -> bool:
    n_groups = int((np.bincount(codes) > 1).sum())
    return n_groups >= _MIN_CONSTANT_TARGET_GROUPS and compute_agreement(codes, column.values) >= _MIN_AGREEMENT


def _is_identifier_code(grouping: Grouping, probe: Probe) -> bool:
    """Return whether the target or another feature jumps between consecutive integers, unlike along a measurement."""
    targets = encode_column(probe.target.take(np.unique(grouping.codes, return_index=True)[1]))
    if correlate_rows(targets[1:], targets[:-1]) < _MIN_SMOOTH_CORRELATION:
        return True
    return any(
        grouping.measure_loss_ratio(Probe(probe.features, feature)) > _MIN_GROUP_RATIO
        for feature in probe.features[:_MAX_PROBED_FEATURES]
        if not (feature.is_categorical or _is_constant_within(grouping.codes, feature))
    )


def find_candidate_groups(groupings: Sequence[Grouping], probe: Probe) -> dict[str, np.ndarray]:
    """Return the codes, by column name, of the distinct groupings with the highest loss ratios."""
    eligible = [
        grouping
        for grouping in groupings
        if grouping.n_repeated_values >= _MIN_CANDIDATE_GROUPS
        and len(grouping.codes) <= _MAX_MEAN_GROUP_SIZE * grouping.n_repeated_values
    ]
    scored = []
    for grouping in sorted(eligible, key=lambda grouping: not grouping.column.is_categorical)[:_MAX_PROBED_COLUMNS]:
        ratio = grouping.measure_loss_ratio(probe)
        if grouping.column.is_categorical:
            is_candidate = ratio > _MIN_CATEGORICAL_RATIO
        else:  # A measurement that determines the target is a function to learn.
            is_candidate = ratio > _MIN_INTEGER_RATIO and not _is_constant_within(grouping.codes, probe.target)
        if is_candidate:
            scored.append((ratio, grouping))
    candidates: dict[str, np.ndarray] = {}
    for _, grouping in sorted(scored, key=lambda pair: -pair[0]):
        if len(candidates) == _MAX_CANDIDATE_COLUMNS:
            break
        if not any(is_same_partition(grouping.codes, codes) for codes in candidates.values()):
            candidates[grouping.column.name] = grouping.codes
    return candidates
