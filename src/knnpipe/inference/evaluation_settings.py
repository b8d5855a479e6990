"""The settings of a run's test, which a saved model keeps so that new rows are scored in the same way."""

from dataclasses import dataclass

from knnpipe.datasets.schema import Schema
from knnpipe.scoring.scores import choose_positive_class, find_rare_classes


@dataclass(frozen=True)
class EvaluationSettings:
    """The score, the class conventions, and the columns that define groups and subgroups."""

    score: str | None  # The selection score. It is None in model formats 1 to 4, which stored no settings.
    positive: int = -1  # The index of the positive class, or -1 unless the task is binary.
    rare_classes: tuple[int, ...] = ()
    miss_cost: float | None = None
    greater_is_better: bool | None = None  # The direction of a user's score.
    group_column: str | None = None
    group_type: str = ""  # As in `DependenceInfo`.
    spatial_blocks: str | None = None
    subgroups: tuple[str, ...] = ()
    seed: int = 0

    @classmethod
    def from_class_counts(cls, schema: Schema, class_counts: list[int]) -> EvaluationSettings:
        """Return the defaults of a run whose training rows have ``class_counts``, which is empty for regression."""
        rare_classes = find_rare_classes(class_counts)
        indices = [index for index, count in enumerate(class_counts) if count and index not in rare_classes]
        if len(indices) != 2:
            return cls(None, rare_classes=rare_classes)
        return cls(None, choose_positive_class(indices[0], indices[1], schema.classes, class_counts), rare_classes)
