import numpy as np
import pytest

from knnpipe.notices import MESSAGES, Notice, select_notices
from knnpipe.utils.storage import load_intermediate, save_intermediate

# A value for each parameter in the catalog.
PARAMETERS = {
    **dict.fromkeys(["source", "encoding", "text", "sheet", "column", "location", "target", "dependence"], "a"),
    **dict.fromkeys(["score", "cause", "remedy", "direction", "model", "models", "label"], "a"),
    **dict.fromkeys(["columns", "sheets", "arrays", "labels", "markers", "classes", "series"], ("a", "b")),
    **dict.fromkeys(["line_count", "line_number", "value_count", "level_count", "row_count", "skip_count"], 2),
    **dict.fromkeys(
        ["max_levels", "other_count", "lags", "defined_count", "iteration_count", "fit_count", "fold_count", "k"], 2
    ),
    **dict.fromkeys(["value", "fraction", "level", "coverage", "other_rmse", "min_sensitivity"], 0.5),
    **dict.fromkeys(["majority_fraction", "accuracy", "sensitivity", "specificity"], 0.5),
    **dict.fromkeys(["is_forecast", "is_weighted"], True),
    "reason": "identifier",
    "parsing_notice": None,
    "sensitivities": [("a", 0.5), ("b", None)],
    "features": [("a", "median 2", "median 1")] * 4,
    "outliers": [(1, "a"), (2, "b")],
    "residuals": [(1, 2.0, 3.0)],
}


@pytest.mark.parametrize("code", [code for messages in MESSAGES.values() for code in messages])
def test_message_renders_as_sentence(code):
    assert str(Notice(code, **PARAMETERS)).endswith(".")


def test_parameter_is_not_evaluated_as_template():
    assert "'{{ 1 + 1 }} <b>'" in str(Notice("zero_coordinate", column="{{ 1 + 1 }} <b>"))


def test_notice_with_numpy_scalar_round_trips(tmp_path):
    notice = Notice("small_test_set", row_count=np.int64(1200))
    save_intermediate(tmp_path / "notice.bin", notice)
    assert load_intermediate(tmp_path / "notice.bin") == Notice("small_test_set", row_count=1200)


def test_select_notices_orders_by_severity_and_then_by_position():
    codes = ["k_at_grid_edge", "repeated_hour", "empty_column", "feature_leakage"]
    selected = select_notices(map(Notice, codes), "critical", "warning")
    assert [notice.code for notice in selected] == ["empty_column", "k_at_grid_edge", "feature_leakage"]
