"""The joining of scikit-learn's separate ``X`` and ``y`` into one data frame."""

from pathlib import Path
from typing import Any

import pandas as pd

from knnpipe.errors import DataError
from knnpipe.io.frames import convert_matrix, convert_to_pandas
from knnpipe.io.table import make_column_names
from knnpipe.utils.labels import normalize_column_name

_DEFAULT_TARGET = "target"


def join_target(X: Any, y: Any, name: str | None = None) -> tuple[pd.DataFrame, str]:
    """Return X with y as a column, and that column's name. Rows are paired by position, and X is not modified.

    Parameters
    ----------
    X : data frame, Series, array, sparse matrix or list of rows
    y : Series, array or list of shape (n_rows,), or a table of one column
    name : str, optional
        The target's name. By default it is that of y, or else "target".
    """
    if isinstance(X, str | Path):
        raise DataError(f"data is the path {str(X)!r}, so target must be the name of one of its columns.")
    frame, target = _convert_table(X, "X"), _convert_table(y, "y")
    if target.shape[1] != 1:
        raise DataError(f"y has {target.shape[1]} columns, but tune predicts one target. Call it once for each.")
    if len(target) != len(frame):
        raise DataError(f"X has {len(frame):,} rows, but y has {len(target):,} values. They must be equal.")
    has_indexes = all(isinstance(data, pd.DataFrame | pd.Series) for data in (X, y))
    if has_indexes and not frame.index.equals(target.index) and target.index.isin(frame.index).all():
        raise DataError(
            "The index of y has the labels of the index of X in another order, so the pairing of rows is ambiguous."
            " Pass y.loc[X.index] to pair them by label, or y.to_numpy() to pair them by position."
        )
    values = target.iloc[:, 0].set_axis(frame.index)
    if not isinstance(convert_to_pandas(y), pd.DataFrame | pd.Series):
        values = values.rename("")
    label = name or values.name
    name = make_column_names([label])[0] if label != "" else _make_default_name(frame)
    if name not in (names := make_column_names(frame.columns)):
        return frame.assign(**{name: values}), name
    if not frame.iloc[:, names.index(name)].astype(object).equals(values.astype(object)):
        if not isinstance(label, str):  # Both frames have pandas' default labels, which identify no column.
            return join_target(frame, values, _make_default_name(frame))
        raise DataError(
            f"y is named {name!r}, as is a column of X with other values. If y is computed from that column, drop it"
            " from X, since it would leak. Otherwise rename y."
        )
    return frame, name  # That column is y itself, so it becomes the target and not a feature.


def _convert_table(data: Any, source: str) -> pd.DataFrame:
    data = convert_to_pandas(data)
    if isinstance(data, pd.Series):
        return data.to_frame("" if data.name is None else data.name)
    if isinstance(data, pd.DataFrame | dict):
        return pd.DataFrame(data)
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.DataFrame({"": data})
    return convert_matrix(data, source)


def _make_default_name(frame: pd.DataFrame) -> str:
    """Return a name for the target that matches no column or index level of ``frame``."""
    used = {normalize_column_name(str(name)) for name in [*frame.columns, *frame.index.names]}
    name = _DEFAULT_TARGET
    while name in used:
        name += "_"
    return name
