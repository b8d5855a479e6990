"""The sentences of the methods section on the data, the split and the preprocessing."""

from collections.abc import Iterator, Sequence

from knnpipe.datasets.column_types import COLUMN_TYPES
from knnpipe.errors import format_count, shorten_text
from knnpipe.model_selection.cross_validation import MAX_LEAVE_ONE_OUT_FITS
from knnpipe.model_selection.splitters import SPLITTERS
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.report.summary import Summary
from knnpipe.report.wording import describe_split, format_list, format_model_name

_MAX_LISTED_NAMES = 12
_MAX_NAME_LENGTH = 60
# The keys are those of `FeatureSummary.excluded`. All but the first two are inferred from the data.
_EXCLUSION_PHRASES = {
    "settings": "by the configuration",
    "group": "group identifier",
    "empty": "no values",
    "identifier": "inferred to be an identifier",
    "counter": "inferred to be a row counter",
    "free_text": "inferred to be an identifier, a name or an address",
    "text_with_lags": "free text, which is not lagged",
    "predefined_split": "inferred to be a predefined split",
    "not_lagged": "not numeric, so not lagged",
    "outside_matrix": "outside the feature matrix",
}


def format_names(names: Sequence[str]) -> str:
    """Return "a, b and c". Beyond `_MAX_LISTED_NAMES`, the remaining names are only counted."""
    listed = [shorten_text(name, _MAX_NAME_LENGTH) for name in names[:_MAX_LISTED_NAMES]]
    remaining_count = len(names) - len(listed)
    return format_list([*listed, format_count(remaining_count, "other")] if remaining_count else listed)


def describe_data(summary: Summary) -> Iterator[str]:
    """Yield the sentences on the task, the rows and the columns."""
    target, features, forecast, counts = summary.target, summary.features, summary.forecast, summary.row_counts
    task = f"classification with {len(target.classes):,} classes" if target.classes else "regression"
    positive = f", of which “{target.positive_class}” was the positive class" if target.positive_class else ""
    yield f"The target was {target.name}, and the task was {task}{positive}."
    groups = f" in {format_count(counts.groups, 'group')}" if counts.groups else ""
    calendar = f", and the calendar features of {summary.split.time_column}" if forecast.cycles else ""
    yield (
        f"The data had {counts.usable:,} rows{groups} and {format_count(features.count, 'feature')}, from the"
        f" {'column' if len(features.names) == 1 else 'columns'} {format_names(features.names)}{calendar}."
    )
    if counts.dropped:
        reason = "a missing target or too few earlier rows" if forecast.is_enabled else "no usable target"
        yield f"We dropped {format_count(counts.dropped, 'row')} with {reason}; the counts here exclude them."
    if features.excluded:
        groups_by_reason = (
            f"{format_names(names)} ({_EXCLUSION_PHRASES.get(reason, reason)})"
            for reason, names in features.excluded.items()
        )
        yield f"We excluded these columns from the features: {'; '.join(groups_by_reason)}."
    if forecast.is_enabled:
        series = forecast.series_name
        scope = f", within each of the {forecast.n_series:,} series identified by {series}" if series else ""
        yield f"The lag features were the values in the previous {format_count(forecast.n_lags, 'row')}{scope}."
    if known_ahead := [*forecast.known_ahead, *forecast.cycles]:
        yield f"These features were known in advance for the predicted time step: {format_names(known_ahead)}."
    if forecast.is_multi_step:
        yield (
            f"A separate model was fitted for each horizon from 1 to {forecast.n_steps} (the direct strategy), and"
            " scores were pooled over the horizons."
        )


def describe_partitions(summary: Summary) -> Iterator[str]:
    """Yield the sentences on the test set or the outer folds, with their counts of rows, groups and classes."""
    split, counts, target = summary.split, summary.row_counts, summary.target
    assignment = describe_split(split, bool(target.classes)).assignment
    if summary.nested:
        yield (
            f"Performance was estimated by nested cross-validation (Varma and Simon, 2006), with {split.n_outer_folds}"
            f" outer folds assigned {assignment}."
        )
        if split.time_column:
            yield f"Each outer fold was predicted from earlier rows only, so {counts.test:,} rows were tested."
        if target.classes:
            yield f"The class counts were {_format_class_counts(target.classes, target.class_counts)}."
    else:
        test_groups = f" in {format_count(counts.test_groups, 'group')}" if counts.groups else ""
        origin = "predefined" if split.has_predefined_test else f"held out {assignment}"
        # A predefined test set may share groups with the training set.
        has_disjoint_groups = counts.groups and not split.has_predefined_test
        groups = f" in {format_count(counts.groups - counts.test_groups, 'group')}" if has_disjoint_groups else ""
        yield (
            f"A test set of {counts.test:,} rows{test_groups} was {origin}, which left a training set of"
            f" {counts.non_test:,} rows{groups}."
        )
        if target.test_class_counts:
            yield (
                f"The class counts were {_format_class_counts(target.classes, target.class_counts)} in the training"
                f" set, and {_format_class_counts(target.classes, target.test_class_counts)} in the test set."
            )
    if split.is_inferred and (split.time_column or counts.groups):
        yield f"The {'time order' if split.time_column else 'grouping'} was inferred from the data, not specified."


def _format_class_counts(classes: list[str], counts: list[int]) -> str:
    if len(classes) > _MAX_LISTED_NAMES:
        return f"from {min(counts):,} to {max(counts):,}"
    labels = (shorten_text(label, _MAX_NAME_LENGTH) for label in classes)
    return format_list([f"{count:,} (“{label}”)" for label, count in zip(labels, counts, strict=True)])


def describe_preprocessing(summary: Summary) -> Iterator[str]:
    """Yield the sentences on imputation, encoding and scaling, and on the rows to which they were fitted."""
    features = summary.features
    models = [format_model_name(summary, model) for model in (LEARNED, "linear") if model in summary.test.scores]
    yield "Column types that the configuration did not specify were inferred from the data before it was split."
    if features.has_imputed_values:
        yield "Missing numeric values were imputed with the training median."
    if features.missing_indicators:
        yield f"Missing-value indicators were added for {format_names(features.missing_indicators)}."
    if any(COLUMN_TYPES[column.type_name].is_nominal for column in features.columns):
        yield "Categorical features were one-hot encoded, with missing values as a separate level."
    if features.coordinates:
        yield f"The coordinates {format_names(features.coordinates)} were encoded as one point on the sphere."
    if features.trend:
        yield (
            f"Each fit kept {format_names(features.trend)} as a trend feature only if that reduced the error on its"
            " latest training rows."
        )
    yield from _describe_target_encoding(summary, models)
    if features.snv != "never" and models:
        condition = ", in each fit where that reduced the error of ridge regression" if features.snv == "auto" else ""
        yield (
            f"For {format_list(models)}, each row's numeric features were standardized by the standard normal variate"
            f" transformation (SNV; Barnes et al., 1989){condition}."
        )
    if models:
        yield (
            f"For {format_list(models)}, numeric features were standardized, and extreme outliers were clipped to the"
            " range of the other training values."
        )
    if SPLITTERS[summary.split.splitter_name].is_leave_one_out:
        yield (
            "Unsupervised preprocessing was fitted once, before the rows were left out. For any step or model that"
            f" needed a refit for each row, at most {MAX_LEAVE_ONE_OUT_FITS} folds replaced leave-one-out."
        )
    else:
        yield "Imputation, encoding and scaling were fitted on the training rows of each fold only."


def _describe_target_encoding(summary: Summary, models: list[str]) -> Iterator[str]:
    features = summary.features
    text_columns = [column.name for column in features.columns if COLUMN_TYPES[column.type_name].is_text]
    if text_columns:
        yield (
            f"The text of {format_names(text_columns)} was represented by a truncated singular value decomposition of"
            " its TF-IDF matrix, and by its target encoding."
        )
    is_target_encoded = bool(features.high_cardinality and models)
    if is_target_encoded:
        yield f"For {format_list(models)}, the levels of {format_names(features.high_cardinality)} were target encoded."
    if pooled := [name for name in features.high_cardinality if name not in features.mostly_distinct]:
        yield f"For plain k-NN, the infrequent levels of {format_names(pooled)} were pooled."
    if features.mostly_distinct:
        yield f"Plain k-NN did not use {format_names(features.mostly_distinct)}, whose values were mostly distinct."
    if text_columns or is_target_encoded:
        yield (
            "A target encoding was the sum of random effects for the value and for its tokens, adjusted for the other"
            " features and cross-fitted within each fit's training rows. It was dropped if it was not"
            " significantly associated with the target."
        )
