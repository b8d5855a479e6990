"""One fold's rows and predictions, as tables for users' own rules."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from knnpipe.datasets.dataset import Dataset
from knnpipe.datasets.matrix import decode_rows
from knnpipe.inference.prediction_table import build_prediction_columns, decode_target
from knnpipe.model_selection.cross_validation import Fold, concatenate_batches, predict_fold
from knnpipe.models.base import Candidate


def build_fold_rows_table(dataset: Dataset, rows: np.ndarray) -> pd.DataFrame:
    """Return the features as they were parsed, neither scaled nor imputed, and the target."""
    schema = dataset.schema
    columns = decode_rows(schema, dataset.values[rows])
    columns[schema.target.name] = decode_target(schema.classes, dataset.target[rows])
    renamed = {f"{name}_" if name in ("row", "step") else name: values for name, values in columns.items()}
    return pd.DataFrame(_build_key_columns(dataset, rows) | renamed)


def build_fold_predictions_table(fold: Fold, candidates: Iterable[Candidate], threads: int) -> pd.DataFrame:
    """Return each candidate's predictions of all the fold's validation rows, as cross-validation made them."""
    classes = fold.dataset.schema.classes
    tables = []
    for candidate in candidates:
        batches = predict_fold(fold, candidate, [candidate.class_weighting], threads).validation
        samples, prediction = concatenate_batches(batches)
        order = np.argsort(samples.rows)
        columns = {"model": candidate.model, "actual": decode_target(classes, samples.target[order])}
        columns |= build_prediction_columns(classes, prediction.reorder_rows(order))
        tables.append(pd.DataFrame(_build_key_columns(fold.dataset, samples.rows[order]) | columns))
    return pd.concat(tables, ignore_index=True)


def _build_key_columns(dataset: Dataset, rows: np.ndarray) -> dict[str, np.ndarray]:
    steps = {} if dataset.steps is None else {"step": dataset.steps[rows]}
    return {"row": dataset.row_numbers[rows]} | steps
