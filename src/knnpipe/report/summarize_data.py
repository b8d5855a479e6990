"""Summarize the target, the features and the row counts of an experiment."""

import numpy as np

from knnpipe.config.data import DataConfig
from knnpipe.datasets.column_types import get_column_type
from knnpipe.datasets.dataset import Dataset
from knnpipe.datasets.schema import Column
from knnpipe.inspection.results import InspectedResults
from knnpipe.io.table import is_default_name
from knnpipe.report import summary as records

# These two limit the size of summary.json.
_MAX_LEVELS = 10
_MAX_SAMPLE_VALUES = 2**20
_MIN_SAMPLE_ROWS = 1000


def summarize_data(
    results: InspectedResults,
) -> tuple[records.TargetSummary, records.FeatureSummary, records.RowCounts]:
    dataset, splits = results.first_step
    schema = dataset.schema
    plan = results.plan
    test_rows = results.dataset.select_step(results.test_rows, 1)
    sample_size = max(_MAX_SAMPLE_VALUES // len(schema.feature_names), _MIN_SAMPLE_ROWS)
    training_sample = splits.sample_rows(splits.non_test_rows, sample_size)
    test_sample = results.splits.sample_rows(test_rows, sample_size)

    code_offset = 1.0 if schema.classes else 0.0  # Class indices start at 0, but the codes of a column at 1.
    target = records.TargetSummary(
        column=_summarize_column(
            schema.target,
            dataset.target[training_sample] + code_offset,
            results.dataset.target[test_sample] + code_offset,
        ),
        classes=list(schema.classes),
        class_counts=list(plan.metadata.class_counts),
        positive_class=schema.classes[plan.positive] if plan.positive >= 0 else None,
        rare_classes=[schema.classes[index] for index in plan.metadata.rare_classes],
        truth_column=plan.config.data.truth,
        test_class_counts=schema.count_classes(results.dataset.target[test_rows]).tolist(),
    )

    training = _get_column_values(dataset, training_sample)
    test = _get_column_values(results.dataset, test_sample)
    derived = results.model.preprocessors["standard"].encoder.derived_features_
    features = records.FeatureSummary(
        columns=[_summarize_column(column, training[column.name], test[column.name]) for column in schema.columns],
        count=schema.n_features,
        plot_axes=schema.feature_names if plan.metadata.n_features == plan.metadata.n_numeric <= 2 else [],
        coordinates=list(schema.coordinates),
        trend=list(schema.trend_features),
        missing_indicators=[
            schema.feature_names[j] for feature in derived if feature.extractor_name == "gaps" for j in feature.columns
        ],
        has_imputed_values=bool(dataset.has_missing[: len(schema.feature_names)].any()),
        relative_to=schema.relative_to,
        high_cardinality=list(
            dict.fromkeys(column.name for column in filter(schema.has_high_cardinality, schema.source_columns))
        ),
        snv=schema.snv,
        mostly_distinct=list(
            dict.fromkeys(column.name for column in schema.source_columns if column.is_mostly_distinct)
        ),
        excluded=_find_excluded_columns(dataset, plan.config.data),
    )

    n_training_file_rows = int((dataset.row_numbers < dataset.source.n_training_rows).sum())
    row_counts = records.RowCounts(
        usable=len(dataset.target),
        dropped=dataset.source.n_rows - len(dataset.target),
        non_test=len(splits.non_test_rows),
        test=len(test_rows),
        test_predictions=len(results.test_rows),
        fitted=n_training_file_rows if plan.fits_all_rows else len(splits.non_test_rows),
        sampled=len(training_sample),
        groups=_count_groups(dataset, slice(None)),
        test_groups=_count_groups(results.dataset, test_rows),
    )
    return target, features, row_counts


def _count_groups(dataset: Dataset, rows: np.ndarray | slice) -> int:
    return 0 if dataset.groups is None or dataset.times is not None else len(np.unique(dataset.groups[rows]))


def _find_excluded_columns(dataset: Dataset, config: DataConfig) -> dict[str, list[str]]:
    """Return, by reason, the file's columns that are not features, other than the target, time and series keys."""
    schema = dataset.schema
    reasons = {dataset.dependence.group_column: "group"}
    for notice in dataset.source.notices:
        if notice.code in ("columns_excluded", "group_columns_excluded"):
            reasons |= dict.fromkeys(notice.parameters["columns"], notice.parameters.get("reason", "group"))
    used = {column.name for column in [schema.target, *schema.columns, *schema.input_columns]}
    used.update(schema.time.name.split(", ") if schema.time else ())
    excluded: dict[str, list[str]] = {}
    for name in schema.file_columns:
        # An empty, unnamed column is padding in a spreadsheet, and has no notice.
        is_padding = is_default_name(name) and name not in reasons and not (config.ignore or config.features)
        if name not in used and not is_padding:
            excluded.setdefault(reasons.get(name, "settings"), []).append(name)
    return excluded


def _get_column_values(dataset: Dataset, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return, by column name, the values of the first feature that each column yields."""
    by_name: dict[str, np.ndarray] = {}
    for column, values in zip(dataset.schema.source_columns, dataset.values[rows].astype(float).T, strict=False):
        by_name.setdefault(column.name, values)
    return by_name


def _summarize_column(column: Column, training: np.ndarray, test: np.ndarray) -> records.ColumnSummary:
    """Return the summary of a column, given its training and test values as the feature matrix encodes them."""
    column_type = get_column_type(column)
    if column_type.is_nominal or column_type.is_text:  # Codes start at 1, and 0 is missing.
        training, test = (np.where(codes == 0, np.nan, codes - 1) for codes in (training, test))
    is_continuous = not column.levels and not column_type.is_text
    observed = training[~np.isnan(training)]

    def summarize_distribution(values: np.ndarray) -> records.Distribution:
        present = values[~np.isnan(values)]
        missing_fraction = 1 - len(present) / len(values)
        if column.levels and len(observed):
            mode = int(np.bincount(observed.astype(int)).argmax())
            return records.Distribution([], column.levels[mode], float((values == mode).mean()), missing_fraction)
        quartiles = np.quantile(present, [0.25, 0.5, 0.75]).tolist() if is_continuous and len(present) else []
        return records.Distribution(quartiles, None, None, missing_fraction)

    has_range = is_continuous and len(observed)
    return records.ColumnSummary(
        name=column.name,
        type_name=column.type_name,
        levels=list(column.levels[:_MAX_LEVELS]),
        n_levels=len(column.levels),
        components=[] if column_type.is_text else list(column.components),
        unit=column.unit,
        minimum=observed.min() if has_range else None,
        maximum=observed.max() if has_range else None,
        training=summarize_distribution(training),
        test=summarize_distribution(test),
    )
