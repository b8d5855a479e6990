import pandas as pd
import pytest

from knnpipe.utils.tables import to_csv_bytes


@pytest.mark.parametrize("label", ["+A1", "-A1+B1", "-1+A1", "+1+1", "-Sheet2.A1", "--A1", "+E1", "=A1", "@A1"])
def test_formula_is_escaped_in_header_and_cells(label):
    assert to_csv_bytes(pd.DataFrame({label: [label]})).decode() == f"'{label}\n'{label}\n"


@pytest.mark.parametrize("label", ["-1", "+2.5", "-1e-05", "-5%", "-", "++", "A+"])
def test_number_or_sign_is_unchanged(label):
    assert to_csv_bytes(pd.DataFrame({label: [label]})).decode() == f"{label}\n{label}\n"
