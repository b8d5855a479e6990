"""The scores and tables of a saved model on labeled rows, computed by the functions of a run's own test."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from knnpipe.datasets.dataset import Dataset
from knnpipe.inference.conformal import COVERAGE_LEVELS
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.labeled_rows import LabeledPredictions
from knnpipe.inference.prediction_table import build_prediction_columns, decode_target, get_typed_labels
from knnpipe.inspection import predictions as tabulation
from knnpipe.model_selection.results import score_classes
from knnpipe.model_selection.thresholds import compute_threshold
from knnpipe.models.prediction import compute_class_weights
from knnpipe.notices import Notice, select_notices
from knnpipe.scoring.intervals import compute_score_intervals
from knnpipe.scoring.scores import SCORES, ScoringContext
from knnpipe.scoring.user_score import UserScore
from knnpipe.utils.labels import rename_conflicts
from knnpipe.utils.tables import Columns

_MAX_CHUNK_ELEMENTS = 2**20  # Of one chunk of the prediction table.


@dataclass(frozen=True)
class EvaluationResults:
    """The model ``name`` of ``models``, and its predictions of the labeled rows."""

    models: FittedModels
    name: str
    labeled: LabeledPredictions

    @property
    def dataset(self) -> Dataset:
        return self.labeled.dataset

    @cached_property
    def scoring(self) -> ScoringContext:
        settings, schema = self.models.settings, self.dataset.schema
        user_score = None
        if settings.score and settings.score not in SCORES and self.models.can_import:
            user_score = UserScore(settings.score, bool(settings.greater_is_better), get_typed_labels(schema))
        n_classes = len(schema.classes)
        return ScoringContext(n_classes, settings.positive, (), settings.rare_classes, settings.miss_cost, user_score)

    @property
    def score(self) -> str:
        """The run's selection score or, if that is unknown or may not be imported, a default."""
        if self.models.settings.score in self.scoring.names:
            return self.models.settings.score
        return "balanced_accuracy" if self.scoring.n_classes else "rmse"

    def compute_intervals(self, mask: np.ndarray) -> np.ndarray:
        """Return every score of the samples in ``mask``, and its interval, with shape (3, n_scores)."""
        blocks = self.dataset.assign_blocks(np.flatnonzero(mask))
        prediction = self.labeled.prediction.filter_rows(mask)
        seed = self.models.settings.seed
        return compute_score_intervals(self.scoring, self.dataset.target[mask], prediction, blocks, seed)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that a run's figures of the same names draw."""
        dataset, prediction = self.dataset, self.labeled.prediction
        rows = np.arange(len(dataset.target))
        tables: dict[str, Columns] = {}
        if classes := dataset.schema.classes:
            positive = self.scoring.positive
            tables["confusion"] = tabulation.tabulate_confusion(self.name, dataset.target, prediction, classes)
            tables["calibration"] = tabulation.tabulate_calibration(self.name, dataset.target, prediction, positive)
        else:
            sample = np.sort(np.random.default_rng(0).permutation(rows)[: tabulation.MAX_SCATTER_POINTS])
            tables["predicted_actual"] = {
                "model": np.full(len(sample), self.name),
                "row": dataset.row_numbers[sample],
                "actual": dataset.target[sample],
                "predicted": prediction.predicted[0][sample],
            }
        if dataset.source.subgroups:
            tables["subgroups"] = tabulation.tabulate_subgroups(
                self.name, dataset, rows, prediction, self.scoring, self.score, self.compute_intervals
            )
        return {name: pd.DataFrame(table) for name, table in tables.items()}

    def iter_prediction_chunks(self) -> Iterator[pd.DataFrame]:
        """Yield the content of ``predictions.csv`` in chunks of bounded size."""
        dataset, classes = self.dataset, self.dataset.schema.classes
        indices = np.arange(len(dataset.target))
        chunk_size = _MAX_CHUNK_ELEMENTS // (len(classes) + self.labeled.identifiers.shape[1] + 4) + 1
        for start in range(0, len(indices), chunk_size):
            mask = (start <= indices) & (indices < start + chunk_size)
            rows = dataset.row_numbers[mask]
            columns = {"row": rows, "model": self.name, "actual": decode_target(classes, dataset.target[mask])}
            columns |= build_prediction_columns(classes, self.labeled.prediction.filter_rows(mask))
            if dataset.steps is not None:
                columns["step"] = dataset.steps[mask]
            for name, labels in dataset.source.subgroups.items():
                columns[f"subgroup_{name}"] = pd.array(labels.levels, "str").take(labels.codes[rows], allow_fill=True)
            identifiers = self.labeled.identifiers.iloc[rows].reset_index(drop=True)
            yield pd.DataFrame(columns).join(identifiers.set_axis(rename_conflicts(identifiers, columns), axis=1))

    def build_summary(self) -> dict[str, Any]:
        """Return the content of ``summary.json``. A key that a run's summary has too has the same structure."""
        dataset, name, scoring = self.dataset, self.name, self.scoring
        classes = dataset.schema.classes
        estimates, *bounds = self.compute_intervals(np.ones(len(dataset.target), bool))
        notices = [*dataset.source.notices, *self._check_results(np.transpose(bounds))]
        warnings = select_notices(notices, "critical", "warning")
        row_count = len(np.unique(dataset.row_numbers))
        content = {
            "task": "classification" if classes else "regression",
            "target": dataset.schema.target.name,
            "score": self.score,
            "model": name,
            "classes": classes,
            "positive": classes[scoring.positive] if scoring.positive >= 0 else None,
            "threshold": self._compute_threshold(),
            "miss_cost": scoring.miss_cost,
            "data": {
                "source": self.labeled.source,
                "n_rows": row_count,
                "n_dropped": dataset.source.n_rows - row_count,
                "n_blocks": dataset.assign_blocks(np.arange(len(dataset.target))).max() + 1,
                "group": None if dataset.groups is None else self.models.settings.group_column,
                "time": dataset.schema.time and dataset.schema.time.name,
            },
            "test": {name: dict(zip(scoring.names, estimates, strict=True))},
            "test_interval": {name: dict(zip(scoring.names, np.transpose(bounds).tolist(), strict=True))},
            "by_step": {} if dataset.steps is None else {name: self._score_steps()},
            "per_class": score_classes(name, dataset.target, self.labeled.prediction, classes),
            "coverage": {
                name: [
                    {"level": level, "covered": covered_count / count, "size": total_size / count}
                    for level, (count, covered_count, total_size) in zip(
                        COVERAGE_LEVELS, self.labeled.coverage, strict=True
                    )
                    if count > 0
                ]
            },
            **{
                key: self.tables[key].to_dict("records") if key in self.tables else []
                for key in ("confusion", "calibration", "subgroups")
            },
            "drift": [result._asdict() for result in self.labeled.drift],
            "n_warnings": len(warnings),
            "notices": list(map(str, [*warnings, *select_notices(notices, "note")])),
        }
        # This converts NumPy scalars to Python's, and NaN and infinity to None.
        summary: dict[str, Any] = TypeAdapter(Any).dump_python(content, mode="json", fallback=np.generic.item)
        return summary

    def _score_steps(self) -> list[float]:
        masks = (np.asarray(self.dataset.steps == step) for step in range(1, self.dataset.schema.n_steps + 1))
        target, prediction = self.dataset.target, self.labeled.prediction
        return [
            self.scoring.compute_score(target[mask], prediction.filter_rows(mask), self.score) if mask.any() else np.nan
            for mask in masks
        ]

    def _compute_threshold(self) -> float | None:
        """Return the saved decision threshold in binary classification. A forecast's is that of its first step."""
        if (positive := self.scoring.positive) < 0:
            return None
        counts = self.models.schema.count_classes(self.models.target)
        weights = compute_class_weights(counts, [self.models.candidates[self.name].class_weighting])[0]
        negative = int(np.where(np.arange(len(counts)) == positive, -1, counts).argmax())
        return compute_threshold(weights, positive, negative)

    def _check_results(self, bounds: np.ndarray) -> Iterator[Notice]:
        """Yield the notices about the score and the classes. ``bounds`` has shape (n_scores, 2)."""
        stored_score, schema = self.models.settings.score, self.dataset.schema
        if stored_score is None:
            yield Notice("settings_not_stored")
        elif stored_score != self.score:
            yield Notice("score_not_imported", score=stored_score)
        if np.isnan(bounds).all():
            yield Notice("too_few_blocks")
        if classes := schema.classes:
            counts = schema.count_classes(self.dataset.target)
            if unseen_classes := classes[len(self.models.schema.classes) :]:
                yield Notice("class_not_in_training", classes=unseen_classes)
            if absent_classes := [label for label, count in zip(classes, counts, strict=True) if not count]:
                yield Notice("class_not_in_test", classes=absent_classes)
