"""The format of ``summary.json``: one table of keys, which drives both the writer and the reader."""

import json
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any, get_args, get_origin

from knnpipe.model_selection.thresholds import OperatingPoint
from knnpipe.models.base import Candidate
from knnpipe.report import summary as records
from knnpipe.report.summary import Summary

_CANDIDATE_KEYS = {"model": "model", "scaling": "scaling", "metric": "metric", "weights": "weights", "k": "k"}
# For each class, the JSON keys in file order, and the attribute that each holds. A dot denotes nesting on either side.
# The file repeats some values. Such a key maps to a property, or to a field of another record, and is not read back.
_KEYS: dict[type, dict[str, str]] = {
    Summary: {
        "task": "target.task",
        "target": "target.name",
        "score": "score",
        "greater_is_better": "greater_is_better",
        "features": "features.names",
        "classes": "target.classes",
        "positive": "target.positive_class",
        "stray_classes": "target.rare_classes",
        "selected": "selection.selected",
        "selected.model": "selection.selected_model",
        "best_knn": "selection.best_knn",
        "best_learned": "selection.best_learned",
        "described": "selection.best_neighbor_model",
        "learned_shares": "fit.feature_weights",
        "balance": "selection.class_weight_powers",
        "validation": "selection.validation_scores",
        "validation_corrected": "selection.corrected_score",
        "test": "test.scores",
        "test_interval": "test.intervals",
        "test_unweighted": "test.unweighted_scores",
        "nested": "nested",
        "by_step": "test.scores_by_step",
        "dummy_rule": "fit.dummy_rule",
        "cut_short": "fit.truncated_models",
        "knn_minus_baseline": "test.knn_differences",
        "learned_minus": "test.learned_differences",
        "training": "selection.training_scores",
        "coverage": "test.coverage",
        "per_class": "test.per_class",
        "best_knn_by_score": "selection.best_knn_by_score",
        "best_by_score": "selection.best_by_score",
        "grid.k_values": "grid.knn_k_values",
        "grid.learned_k_values": "grid.learned_k_values",
        "grid.scalings": "grid.scalings",
        "grid.metrics": "grid.metrics",
        "grid.weights": "grid.weights",
        "grid.rule": "grid.selection_rule",
        "grid.n_settings": "grid.n_candidates",
        "grid.n_near_best": "selection.n_within_one_se",
        "grid.k_by_model": "grid.k_values",
        "grid.class_weight_powers": "grid.class_weight_powers",
        "grid.external_estimators": "grid.external_estimators",
        "data.n_rows": "row_counts.usable",
        "data.n_dropped": "row_counts.dropped",
        "data.n_test": "row_counts.test",
        "data.n_forecasts": "row_counts.test_predictions",
        "data.n_kept": "row_counts.non_test",
        "data.n_fitted": "row_counts.fitted",
        "data.n_described": "row_counts.sampled",
        "data.n_features": "features.count",
        "data.axes": "features.plot_axes",
        "data.class_counts": "target.class_counts",
        "data.test_class_counts": "target.test_class_counts",
        "data.n_groups": "row_counts.groups",
        "data.n_test_groups": "row_counts.test_groups",
        "data.mostly_distinct": "features.mostly_distinct",
        "data.excluded_columns": "features.excluded",
        "data.scheme": "split.splitter_name",
        "data.n_folds": "split.n_folds",
        "data.repeats": "split.n_repeats",
        "data.group": "split.group_column",
        "data.time": "split.time_column",
        "data.split_inferred": "split.is_inferred",
        "data.copies_together": "split.has_implicit_groups",
        "data.tie": "split.group_type",
        "data.lags": "forecast.n_lags",
        "data.place": "features.coordinates",
        "data.known_ahead": "forecast.known_ahead",
        "data.cycles": "forecast.cycles",
        "data.horizon": "forecast.n_steps",
        "data.series": "forecast.series_name",
        "data.n_series": "forecast.n_series",
        "data.outer_folds": "split.n_outer_folds",
        "data.relative_to": "features.relative_to",
        "data.own_split": "split.has_predefined_test",
        "data.own_folds": "split.has_predefined_folds",
        "data.seed": "split.seed",
        "data.truth": "target.truth_column",
        "data.n_test_units": "test.n_blocks",
        "data.n_resamples": "test.n_replicates",
        "data.has_imputed": "features.has_imputed_values",
        "data.telling_gaps": "features.missing_indicators",
        "data.trend": "features.trend",
        "data.high_cardinality": "features.high_cardinality",
        "data.snv": "features.snv",
        "data.spatial_blocks": "split.spatial_blocks",
        "data.columns": "features.columns",
        "data.target": "target.column",
        "headline": "messages.conclusion",
        "n_warnings": "messages.warning_count",
        "notices": "messages.notices",
        "on_new": "selection.unseen_group_scores",
        "threshold": "threshold.value",
        "aim": "threshold.criterion",
        "thresholds": "threshold.alternatives",
        "best": "selection.best_candidates",
        "leads": "test.reported_differences",
        "shown": "test.plotted_model",
        "link_power": "fit.link_power",
        "guess_trust": "fit.shrinkage",
    },
    Candidate: _CANDIDATE_KEYS,
    records.ScoredCandidate: {key: f"candidate.{key}" for key in _CANDIDATE_KEYS} | {"mean": "mean_score"},
    records.FoldStatistics: {"mean": "mean", "sd": "std"},
    records.Coverage: {"level": "nominal", "covered": "empirical", "size": "mean_size"},
    records.NestedSummary: {
        "test": "scores",
        "test_interval": "intervals",
        "choices": "fold_candidates",
        "scores": "fold_scores",
    },
    records.UnseenGroupScore: {"what": "grouping", "score": "score"},
    OperatingPoint: {
        "threshold": "threshold",
        "sensitivity": "sensitivity",
        "specificity": "specificity",
        "missed": "false_negatives",
        "false_alarms": "false_positives",
    },
    records.Distribution: {
        "quartiles": "quartiles",
        "level": "mode",
        "share": "mode_fraction",
        "gaps": "missing_fraction",
    },
    records.ColumnSummary: {
        "name": "name",
        "kind": "type_name",
        "levels": "levels",
        "parts": "components",
        "unit": "unit",
        "n_levels": "n_levels",
        "gaps": "training.missing_fraction",
        "min": "minimum",
        "max": "maximum",
        "training": "training",
        "test": "test",
    },
}


def encode_summary(summary: Summary) -> dict[str, Any]:
    """Return the content of ``summary.json``."""
    content: dict[str, Any] = _encode_value(summary)
    if summary.greater_is_better is None:  # Only a user's score has this key.
        del content["greater_is_better"]
    if summary.split.external_splitter:  # Only `tune` has this key.
        content["data"]["splitter"] = summary.split.external_splitter
    return content


def load_summary(path: str | Path) -> Summary:
    """Return the summary that is stored in a ``summary.json``."""
    summary: Summary = _decode_value(json.loads(Path(path).read_bytes()), Summary)
    return summary


def _encode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if not is_dataclass(value):
        return value
    content: dict[str, Any] = {}
    for key, attribute in _KEYS[type(value)].items():
        parent_key, _, child_key = key.rpartition(".")
        parent = content.setdefault(parent_key, {}) if parent_key else content
        parent[child_key] = _encode_value(attrgetter(attribute)(value))
    return content


def _decode_value(content: Any, annotation: Any) -> Any:
    """Invert `_encode_value` for a value whose type is ``annotation``."""
    if content is None:
        return None
    if annotation in _KEYS:
        by_attribute = {}
        for key, name in _KEYS[annotation].items():
            with suppress(KeyError):  # An earlier release did not write this key, so the field has its default.
                by_attribute[name] = reduce(getitem, key.split("."), content)
        return _build_record(annotation, by_attribute)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is list:
        return [_decode_value(item, arguments[0]) for item in content]
    if origin is dict:
        return {key: _decode_value(item, arguments[1]) for key, item in content.items()}
    is_optional = type(None) in arguments
    return _decode_value(content, arguments[0]) if is_optional else content


def _build_record(record_type: Any, by_attribute: dict[str, Any], prefix: str = "") -> Any:
    """Return a ``record_type`` whose fields are the entries of ``by_attribute`` under ``prefix``, or their defaults."""
    values = {}
    for field in fields(record_type):
        attribute = prefix + field.name
        if attribute in by_attribute:
            values[field.name] = _decode_value(by_attribute[attribute], field.type)
        elif is_dataclass(field.type):
            values[field.name] = _build_record(field.type, by_attribute, f"{attribute}.")
    return record_type(**values)
