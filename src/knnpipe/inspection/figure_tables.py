"""The registry of the figures' tables, by figure name. An experiment has a figure if it has that figure's table."""

from collections.abc import Callable
from typing import NamedTuple

from knnpipe.datasets.dataset import Dataset
from knnpipe.inspection import geometry, predictions, resampling, validation
from knnpipe.inspection.coefficients import build_coefficient_table
from knnpipe.inspection.diagnostics import Diagnostics, get_importance_model
from knnpipe.inspection.outliers import SearchLoader, find_label_disagreements
from knnpipe.inspection.results import InspectedResults, build_feature_weight_table
from knnpipe.model_selection.aggregate import CVResults
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.selection import Selection
from knnpipe.model_selection.splits import Splits, select_first_step
from knnpipe.models import KNN
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.utils.tables import Columns

_MIN_RESAMPLED_ROWS = 12
MAX_REGION_CLASSES = 8  # Each class needs its own color.


class TableBuilder[Source](NamedTuple):
    """The function that builds a table, and the predicate of the experiments that have it.

    A table that depends on which model is selected has no columns if it does not apply.
    """

    build: Callable[[Source], Columns]
    is_applicable: Callable[[Plan], bool] = lambda plan: True


def _has_classes(plan: Plan) -> bool:
    return bool(plan.metadata.classes)


def _can_resample(plan: Plan) -> bool:
    """Return whether every fold has enough training rows to refit on subsets of them."""
    return plan.metadata.min_training_rows >= _MIN_RESAMPLED_ROWS


def _has_decision_regions(plan: Plan) -> bool:
    n_classes = len(plan.metadata.classes)
    can_project = n_classes > 0 and plan.metadata.n_features > 1
    return n_classes <= MAX_REGION_CLASSES and (plan.metadata.is_two_dimensional or can_project)


RESULT_TABLES: dict[str, TableBuilder[InspectedResults]] = {
    "confusion": TableBuilder(predictions.build_confusion_table, _has_classes),
    "roc": TableBuilder(predictions.build_roc_table, _has_classes),
    "calibration": TableBuilder(predictions.build_calibration_table, _has_classes),
    "predicted_actual": TableBuilder(predictions.build_prediction_error_table, lambda plan: not _has_classes(plan)),
    "error_map": TableBuilder(predictions.build_error_map_table, lambda plan: plan.metadata.has_coordinates),
    "forecast": TableBuilder(
        predictions.build_forecast_table, lambda plan: plan.metadata.has_time and not _has_classes(plan)
    ),
    "error_by_step": TableBuilder(predictions.build_step_score_table, lambda plan: plan.config.data.horizon > 1),
    "subgroups": TableBuilder(predictions.build_subgroup_table, lambda plan: bool(plan.config.data.subgroups)),
    "coefficients": TableBuilder(build_coefficient_table),
    "learned_distance": TableBuilder(build_feature_weight_table, lambda plan: LEARNED in plan.grid.models),
    "folds": TableBuilder(
        validation.build_fold_score_table, lambda plan: len(plan.grid.models) > 1 and plan.n_folds > 1
    ),
    "splits": TableBuilder(validation.build_span_table),
    "error_by_k": TableBuilder(validation.build_validation_curve_table),
    "generalisation_gap": TableBuilder(validation.build_generalization_gap_table),
}
# These refit the model on non-test rows.
DIAGNOSTIC_TABLES: dict[str, TableBuilder[Diagnostics]] = {
    "importance": TableBuilder(
        resampling.compute_permutation_importance, lambda plan: plan.metadata.n_features > 1 and _can_resample(plan)
    ),
    "fitted_curves": TableBuilder(
        geometry.compute_fitted_curves, lambda plan: plan.metadata.n_features == plan.metadata.n_numeric == 1
    ),
    "decision_regions": TableBuilder(geometry.compute_decision_regions, _has_decision_regions),
    "bias_variance": TableBuilder(resampling.compute_bias_variance, _can_resample),
    "learning_curve": TableBuilder(resampling.compute_learning_curve, _can_resample),
    "nearest_point": TableBuilder(
        geometry.compare_nearest_points,
        lambda plan: plan.metadata.is_two_dimensional and plan.config.data.truth is not None,
    ),
}


def build_result_tables(results: InspectedResults) -> dict[str, Columns]:
    """Return the applicable `RESULT_TABLES` by name."""
    tables = {name: table.build(results) for name, table in RESULT_TABLES.items() if table.is_applicable(results.plan)}
    return {name: columns for name, columns in tables.items() if columns}


def build_diagnostic_tables(
    dataset: Dataset,
    splits: Splits,
    plan: Plan,
    cv_results: CVResults,
    selection: Selection,
    load_searches: SearchLoader,
    threads: int | None,
) -> dict[str, Columns]:
    """Return the applicable `DIAGNOSTIC_TABLES` by name, and the label disagreements as "contradicted"."""
    plain_candidate = cv_results.candidates[selection.best[KNN]]
    importance_model = get_importance_model(selection.selected, selection.best_neighbor_model)
    importance_candidate = cv_results.candidates[selection.best[importance_model]]
    diagnostics = Diagnostics(*select_first_step(dataset, splits), plan, plain_candidate, importance_candidate, threads)
    tables = {name: table.build(diagnostics) for name, table in DIAGNOSTIC_TABLES.items() if table.is_applicable(plan)}
    return tables | {"contradicted": find_label_disagreements(dataset, splits, plan, plain_candidate, load_searches)}
