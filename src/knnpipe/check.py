"""``knnpipe check``: report what a run would read, exclude and infer, using the run's own code but fitting no model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from knnpipe.config.experiment import parse_config
from knnpipe.datasets.base import InferredColumn
from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.coordinates import SPATIAL_GROUPS
from knnpipe.datasets.dataset import ROW_ORDER, Dataset
from knnpipe.datasets.footer import read_training_table
from knnpipe.datasets.parser import ColumnParser
from knnpipe.datasets.schema import Column, Schema
from knnpipe.datasets.type_inference import describe_excluded_columns, infer_features
from knnpipe.errors import SettingsError, format_count, format_names, shorten_text
from knnpipe.forecasting.lag_features import ForecastSchema
from knnpipe.io.table import ReadRequest
from knnpipe.model_selection.metadata import build_metadata
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.splits import Splits, make_splits, select_first_step
from knnpipe.notices import select_notices
from knnpipe.preparation import get_read_options, prepare_dataset
from knnpipe.report.summarize import summarize_split
from knnpipe.report.wording import describe_split, describe_validation
from knnpipe.utils.system import count_available_cpus

_MAX_LISTED_COLUMNS = 60


class CheckResult(NamedTuple):
    lines: list[str]
    settings: dict[str, Any]  # The user's raw config, completed with the inferred settings.

    def to_yaml(self) -> str:
        text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
        return f"# Edit this, and run: knnpipe run --config FILE\n# All settings: knnpipe settings\n{text}"


def check(raw_config: Mapping[str, Any]) -> CheckResult:
    """Describe the task, the split and the features of one experiment, or only the columns if it has no target."""
    if raw_config.get("experiments") or isinstance(raw_config.get("target"), list):
        raise SettingsError("check takes one experiment. Set a single target, and remove experiments.")
    raw_config = {"data": None, "target": None} | dict(raw_config)  # These two come first in the YAML.
    if raw_config["target"] is None:
        return _check_columns(raw_config)
    config = parse_config(raw_config)
    dataset = prepare_dataset(config.data, threads=count_available_cpus())
    all_splits = make_splits(dataset, config.split)
    plan = Plan(config, build_metadata(dataset, all_splits, config.data))
    splits = select_first_step(dataset, all_splits[0])[1]
    schema = dataset.schema
    notices = [*dataset.source.notices, *plan.metadata.warnings]
    lines = [
        f"{Path(config.data.data).name}: {format_count(len(splits.is_test), 'usable row')}.",
        _describe_target(schema, plan),
        *_describe_split(dataset, splits, plan),
        *([schema.describe_settings()] if isinstance(schema, ForecastSchema) else []),
        *_describe_features(schema.columns),
        *(f"Warning: {notice}" for notice in select_notices(notices, "critical", "warning")),
        *(f"Note: {notice}" for notice in select_notices(notices, "note")),
    ]
    return CheckResult(lines, _merge_config(raw_config, schema.columns, _get_inferred_settings(dataset, plan)))


def _check_columns(raw_config: dict[str, Any]) -> CheckResult:
    config = parse_config(raw_config | {"target": "any"}).data
    options = get_read_options(config)
    table = read_training_table(config.data, ReadRequest(options, []))
    notices = list(table.notices)
    features, excluded = infer_features(
        ColumnParser(table, options), config, {"target": ""}, InferredColumn(None), notices, count_available_cpus()
    )
    columns = [feature.column for feature in features if feature.column]
    lines = [
        f"{Path(config.data).name}: {format_count(len(table), 'row')}.",
        *_describe_features(columns),
        *(f"Note: {notice}" for notice in [*notices, *describe_excluded_columns(excluded, ())]),
        "Set --target to see the task and the split.",
    ]
    excluded_names = [name for names in excluded.values() for name in names]
    return CheckResult(lines, _merge_config(raw_config, columns, {"ignore": excluded_names}))


def _get_inferred_settings(dataset: Dataset, plan: Plan) -> dict[str, Any]:
    """Return the settings that reproduce what was inferred. Those that do not apply are None."""
    schema, group_column = dataset.schema, dataset.dependence.group_column
    model_names = (column.name for column in [schema.target, schema.time, *schema.input_columns] if column)
    used_names = {group_column, *dataset.source.display_columns, *model_names}
    return {
        "task": plan.task,
        "positive": schema.classes[plan.positive] if plan.positive >= 0 else None,
        "coordinates": list(schema.coordinates) or None,
        "group": group_column,
        "time": schema.time.name if schema.time and schema.time.name in schema.file_columns else None,
        "ignore": [name for name in schema.file_columns if name not in used_names],
    }


def _merge_config(raw_config: Mapping[str, Any], columns: list[Column], inferred: dict[str, Any]) -> dict[str, Any]:
    """Return ``raw_config`` with ``inferred`` and the categorical columns, where the user has not set them."""
    # Listing a mostly distinct column would make plain k-NN use it.
    categorical = [
        column.name for column in columns if column.type_name == "categorical" and not column.is_mostly_distinct
    ]
    settings = (inferred | {"categorical": categorical}).items()
    return {
        **raw_config,
        **{key: value for key, value in settings if value is not None and raw_config.get(key) is None},
    }


def _describe_target(schema: Schema, plan: Plan) -> str:
    task = "regression"
    if schema.classes:
        task = f"classification into {len(schema.classes):,} classes: {format_names(schema.classes, 6)}"
    if plan.positive >= 0:
        task += f"; {schema.classes[plan.positive]!r} is positive"
    label = plan.scoring.get_score(plan.score).label
    if user_score := plan.scoring.user_score:
        label = f"{user_score.name} ({'higher' if user_score.greater_is_better else 'lower'} is better)"
    return f"Target: {schema.target.name!r} ({task}). Models are selected by {label}."


def _describe_split(dataset: Dataset, splits: Splits, plan: Plan) -> list[str]:
    split = summarize_split(dataset, splits, plan)
    description = describe_split(split, bool(dataset.schema.classes))
    test = format_count(splits.is_test.sum(), "test row")
    if plan.n_outer_folds:
        test = f"nested cross-validation with {plan.n_outer_folds} outer folds"
    lines = [f"Split: {description.assignment}. Evaluation: {test}. Model selection: {describe_validation(split)}."]
    if split.is_inferred:
        lines.append(description.justification)
    for name in dataset.dependence.alternative_groupings:
        if name == ROW_ORDER:
            lines.append("Adjacent rows are correlated, so new blocks of consecutive rows are also scored.")
        elif name != SPATIAL_GROUPS:
            lines.append(
                f"Rows with the same {name!r} are correlated. It remains a feature, and a validation score on new"
                " values is also reported."
            )
    if dataset.schema.coordinates:
        lines.append(f"Coordinates: {format_names(dataset.schema.coordinates)}, encoded as one point on the sphere.")
    return lines


def _describe_features(columns: list[Column]) -> list[str]:
    names = [shorten_text(column.name, 40) for column in columns[:_MAX_LISTED_COLUMNS]]
    lines = [f"{format_count(len(columns), 'feature column')}:"]
    for name, column in zip(names, columns, strict=False):
        components = "" if get_column_type(column).is_text else ", ".join(column.components)
        details = format_names(column.levels, 4) or components or column.unit
        lines.append(f"  {name:{max(map(len, names))}}  {column.type_name:11}  {details}".rstrip())
    if len(columns) > len(names):
        lines.append(f"  and {len(columns) - len(names):,} more")
    return lines
