"""Notes and warnings as records, and the catalog of their messages.

Code that produces a notice gives a code and parameters, and code that filters notices compares ``code``. To add a
notice, add one entry to `MESSAGES`, under its severity.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

lazy import jinja2
lazy import numpy as np

from knnpipe.errors import format_count, format_names, shorten_text
from knnpipe.utils.formatting import format_number, format_percent, format_score

# A note informs, and a warning asks for an action. A critical warning means that the test score or the predictions
# would mislead, so the report prints it directly after the test score.
type Severity = Literal["note", "warning", "critical"]

_CLASS_IMBALANCE = (
    "Accuracy is misleading for these imbalanced classes: always predicting the majority class scores"
    " {{ majority_fraction | percent(1) }}. The selected model has accuracy {{ accuracy | percent(1) }}, sensitivity"
    " {{ sensitivity | score }} and specificity {{ specificity | score }}."
)

_INDEPENDENT_ROWS = (
    "The intervals treat rows as independent, and are too narrow if groups repeat. To name the groups' column, pass"
    " --group, or group to evaluate."
)

# Jinja templates, by severity and code. `_get_environment` defines the filters.
MESSAGES: dict[Severity, dict[str, str]] = {
    "note": {
        # Fitting the baselines.
        "logistic_subsampled": (
            "To limit run time, logistic regression was fitted on a sample of {{ row_count | count('row') }}."
        ),
        "logistic_not_converged": (
            "To limit run time, logistic regression was stopped after {{ iteration_count }} iterations, before"
            " convergence."
        ),
        "pooled_leave_one_out": (
            "The {{ model }} baseline was validated on {{ fold_count }} pooled folds, since leave-one-out would"
            " refit it {{ fit_count | count('time') }}."
        ),
        # Reading a file.
        "encoding_assumed": (
            "{{ source }} is not Unicode, and was decoded as {{ encoding }}. If characters look wrong, set encoding."
        ),
        "preamble_skipped": "Skipped {{ line_count | count('line') }} above the table: {{ text | quote }}.",
        "subheader_skipped": (
            "Skipped {{ line_count | count('line') }} of units or descriptions below the header: {{ text | quote }}."
        ),
        "trailing_lines_skipped": "Skipped {{ line_count | count('line') }} below the table: {{ text | quote }}.",
        "non_data_lines_skipped": "Skipped {{ line_count | count('line') }}: blank, # comment or repeated header.",
        "footer_skipped": "Line {{ line_number }} is a footnote or a summary row, and was skipped: {{ text | quote }}.",
        "row_names_assumed": (
            "The header has one field fewer than the rows, so the first column was read as row names, as R writes them."
        ),
        "duplicate_columns_renamed": (
            "Several columns are named {{ columns | names }}, so the duplicates are numbered from 2."
        ),
        "unnamed_index_skipped": "The index of row labels has no name, and was not read. Name it to make it a column.",
        "first_sheet_read": "Loaded sheet {{ sheet | quote }}. To load another of {{ sheets | names }}, set sheet.",
        "arrays_skipped": "Skipped {{ arrays | names }}: only non-object arrays with one value per row are read.",
        # Parsing columns.
        "censored_values": (
            "In {{ column | quote }}, {{ value_count | count('censored value') }} (such as <5) {{ 'was' if"
            " value_count == 1 else 'were' }} replaced by the censoring limit."
        ),
        "non_numeric_values": (
            "In {{ column | quote }}, read {{ value_count | count('non-numeric value') }} as missing."
        ),
        "missing_value_code": (
            "In {{ column | quote }}, {{ '%.12g' % value }} was read as missing. If it is a valid value,"
            " set missing: []."
        ),
        "zero_coordinate": (
            "In {{ column | quote }}, 0 was read as missing. If (0, 0) is a valid location, set missing: []."
        ),
        "labels_merged": (
            "In {{ column | quote }}, {{ labels | names }} are read as one label. To distinguish them, set"
            " match_case: true."
        ),
        "levels_pooled": (
            "{{ column | quote }} has {{ level_count | count('level') }}. The learned k-NN and the linear model use"
            " target encoding. Plain k-NN {% if max_levels %}pools all but the {{ max_levels }} most frequent"
            " (max_levels){% else %}omits it, since most values are distinct{% endif %}."
        ),
        "columns_excluded": (
            "Excluded as {{ EXCLUSION_REASONS[reason] }}: {{ columns | names }}."
            "{% if reason != 'empty' %} To use a column, list it and all other features in the 'features'"
            " setting.{% endif %}"
        ),
        "group_columns_excluded": "Excluded as the group column of the split: {{ columns | names }}.",
        "count_target": (
            "{% if parsing_notice %}{{ parsing_notice }} {% endif %}{{ column | quote }} looks like a"
            " count, so the task is regression. To predict classes, set task: classification."
        ),
        "missing_target": (
            "Dropped {{ row_count | count('row') }} with no {{ column | quote }}.{% if markers %} {{ markers | names }}"
            " was read as missing. To make it a class, set missing to the true missing-value markers only, such as"
            " missing: [].{% endif %}"
        ),
        "total_dropped": "Dropped the total at {{ location }}.",
        # Times.
        "missing_time": (
            "{{ column | quote }} is missing in {{ row_count | count('row') }}, which are used for training only."
        ),
        "repeated_hour": (
            "An hour occurs twice, as at the end of daylight saving time. Both are read, in the order of the file."
        ),
        "irregular_series": (
            "The series skips a time step {{ skip_count | count('time') }}. lags counts rows, not time."
        ),
        # Results.
        "trend_excluded": (
            "Excluded the trend (elapsed time) feature {{ columns | names }}, since it did not improve predictions of"
            " the later training rows."
        ),
        "feature_outliers": (
            "Possible data-entry errors, well outside the range of the column's other values:"
            " {% for row, column in outliers %}row {{ row }} (in {{ column | quote(40) }})"
            "{{ ', ' if not loop.last }}{% endfor %}{% if other_count %} and {{ other_count | count('other row') }}"
            "{% endif %}. The 'isolation' column of rows.csv has each row's outlier score."
        ),
        "sensitivity_by_model": (
            "Each model has its own decision threshold. Test sensitivity is {% for model, value in sensitivities %}"
            "{{ value | score }} for {{ model }}{{ ', ' if not loop.last }}{% endfor %}."
        ),
        "small_test_set": (
            "With only {{ row_count | count('test row') }}, the test score has high variance. To test on more rows by"
            " nested cross-validation, set outer_folds: 5."
        ),
        "rare_classes": (
            "There are only a few rows of {{ classes | names }}. Macro-averaged scores, such as balanced accuracy,"
            " exclude such rare classes."
        ),
        "class_imbalance": _CLASS_IMBALANCE,
        # Evaluating a saved model.
        "rows_without_history": "Dropped {{ row_count | count('row') }} with too few earlier rows for the lags.",
        "settings_not_stored": (
            "The model file predates format 5, and does not store the run's score, positive, miss_cost, group or"
            " subgroups. The defaults are used."
        ),
        "too_few_blocks": "There are too few independent rows, groups or time blocks for confidence intervals.",
    },
    "warning": {
        "feature_leakage": (
            "{{ columns | names }}: on its own, {{ 'each' if columns[1:] else 'this' }} feature almost determines"
            " {{ target | quote }}, which suggests target leakage. If it is unknown at prediction time, list it in"
            " ignore."
        ),
        "identity_leakage": (
            "Possible target leakage: {{ target | quote }} is an exact sum, product or ratio of {{ columns | names }}."
            " List in ignore any of them that is unknown at prediction time."
        ),
        "duplicate_leakage": (
            "In the predefined split, {{ fraction | percent }} of the test rows are duplicates of training rows, more"
            " than expected by chance. The test score is optimistically biased: remove them from either set."
        ),
        "group_leakage": (
            "The predefined split has the same {% if column %}values of {{ column | quote }}{% else %}"
            "{{ 'near-duplicate rows' if dependence == 'twins' else dependence }}{% endif %} in the training and test"
            " sets, so the score does not apply to new groups. If it should, assign each group to one set."
        ),
        "short_series": (
            "There is no forecast for {{ series | names }}, since a series needs {{ lags }} rows with a target (lags)."
        ),
        "score_undefined": (
            "{{ score }} is defined in only {{ defined_count }} of {{ fold_count }} folds, and its mean is over those:"
            " {{ cause }}. To pool the folds, set {{ remedy }}."
        ),
        "user_score_undefined": (
            "score {{ score }} is undefined in some folds for: {{ models }}. It was NaN or infinite, or the function"
            " failed. Means are over the other folds. A hyperparameter combination with more undefined folds than"
            " plain k-NN is not selected."
        ),
        "k_at_grid_edge": "The best K, {{ k }}, is at the edge of the grid. Add {{ direction }} k_values.",
        "low_coverage": (
            "Prediction intervals with nominal coverage {{ level | percent }} covered only {{ coverage | percent }} of"
            " the test rows, which suggests that errors grow over time."
            " {% if is_forecast %}Refit as new rows arrive.{% else %}Set lags, to forecast from recent"
            " values.{% endif %}"
        ),
        "residual_outliers": (
            "{{ fraction | percent }} of the squared test error comes from"
            " {% for row, actual, predicted in residuals %}row"
            " {{ row }} ({{ actual | number }}, predicted {{ predicted | number }}){{ ', ' if not loop.last }}"
            "{% endfor %}. On the other rows the RMSE is {{ other_rmse | score }}. Check for data-entry errors."
        ),
        "class_never_predicted": (
            "On the test rows, {{ classes | names }} {{ 'are' if classes[1:] else 'is' }} never predicted by"
            " {{ model }}. If that matters, {% if is_weighted %}merge it with another class{% else %}set score:"
            " balanced_accuracy{% endif %}."
        ),
        "class_not_in_training": (
            "{{ classes | names }} occurs only in the test set, so all such rows count as errors. Check the labels."
        ),
        "class_not_in_test": (
            "The test set has no rows of {{ classes | names }}, so the test score does not apply to"
            " {{ 'those classes' if classes[1:] else 'that class' }}."
        ),
        "sensitivity_not_reached": (
            "No decision threshold has an expected sensitivity of min_sensitivity={{ '%g' % min_sensitivity }} on new"
            " rows. The highest validation sensitivity is {{ sensitivity | score }}. Add larger k_values."
        ),
        "too_few_positives": (
            "min_sensitivity={{ '%g' % min_sensitivity }} needs more than {{ row_count | count('positive row') }} in"
            " validation. A threshold with no false negatives on them has an expected sensitivity of"
            " {{ (row_count / (row_count + 1)) | score }} on new rows."
        ),
        "score_not_imported": (
            "The run's score {{ score | quote }} was not computed, because importing it runs code. If you trust the"
            " file and that code, pass --allow-import, or allow_import=True to load_model."
        ),
        "subgroup_column_absent": "{{ source }} lacks {{ columns | names }}, so those subgroups are not scored.",
        "time_column_absent": "{{ source }} lacks {{ columns | names }}, so its rows are assumed to be in time order.",
        "group_column_absent": "{{ source }} lacks the group column {{ columns | names }}. " + _INDEPENDENT_ROWS,
        "groups_unknown": "The training rows had groups, but the model names no group column. " + _INDEPENDENT_ROWS,
        "misleading_accuracy": _CLASS_IMBALANCE + " To weight the classes equally, set score: balanced_accuracy.",
    },
    "critical": {
        "saved_model_not_in_outer_folds": (
            "Model selection is unstable: no outer fold selected {{ model }}, which is the saved model. Tuned within"
            " each outer fold, {{ model }} scores {{ value | score }}."
        ),
        "empty_column": "In {{ source }}, {{ column | quote }} is empty, but was rarely missing in training.",
        "drift": (
            "In {{ source }}, the distribution differs from training for"
            " {% for column, new, training in features[:3] %}"
            "{{ column | quote }} ({{ new }}; in training {{ training }}){{ ', ' if not loop.last }}{% endfor %}"
            "{% if features[3:] %}, and for {{ features[3:] | map('first') | list | names }}{% endif %}. Check the"
            " units and the population: predictions may be less accurate, and intervals may undercover."
        ),
        "empty_in_labeled_rows": (
            "The model cannot use {{ columns | names }}: only rows with no target have values there. If a group's"
            " attributes are on a separate row, copy them to its other rows."
        ),
        "training_rows_evaluated": (
            "In {{ source }}, {{ fraction | percent }} of the labeled rows equal a training row, so the scores are"
            " optimistically biased. Evaluate on rows that the model was not fitted on."
        ),
        "oversampled_class": (
            "The test score is optimistically biased: many rows of {{ label | quote }} are interpolated between others,"
            " as in oversampling by SMOTE, so test rows derive from training rows. Run on the original rows."
        ),
    },
}
# The values of the parameter `reason` of columns_excluded.
EXCLUSION_REASONS = {
    "empty": "empty",
    "identifier": "an identifier",
    "counter": "a row counter or serial number",
    "free_text": "an identifier, a name or an address",
    "text_with_lags": "free text, which is not lagged",
    "predefined_split": "a predefined split, which split_column would use",
    "not_lagged": "non-numeric (only numeric columns are lagged by default)",
    "outside_matrix": "not part of the matrix X",
}
_SEVERITIES = {code: severity for severity, messages in MESSAGES.items() for code in messages}


@dataclass(init=False)
class Notice:
    """A note or a warning, such as ``Notice("rare_classes", classes=["a"])``. ``str(notice)`` is its message.

    Parameters are strings, numbers, or lists and tuples of them, so that a notice can be stored between jobs.
    """

    code: str
    severity: Severity
    parameters: dict[str, Any]

    def __init__(self, code: str, /, **parameters: object) -> None:
        self.code = code
        self.severity = _SEVERITIES[code]
        self.parameters = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in parameters.items()
        }

    def __str__(self) -> str:
        return _get_environment().from_string(MESSAGES[self.severity][self.code]).render(self.parameters)


def select_notices(notices: Iterable[Notice], *severities: Severity) -> list[Notice]:
    """Return the notices of the given severities, ordered as ``severities`` and otherwise as in ``notices``."""
    selected = (notice for notice in notices if notice.severity in severities)
    return sorted(selected, key=lambda notice: severities.index(notice.severity))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.globals["EXCLUSION_REASONS"] = EXCLUSION_REASONS
    environment.filters |= {
        "count": format_count,
        "names": format_names,
        "number": lambda value: format_number(value, 4),
        "percent": format_percent,
        "quote": lambda text, max_length=60: repr(shorten_text(text, max_length)),
        "score": format_score,
    }
    return environment
