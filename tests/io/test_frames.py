"""In-memory data frames."""

import numpy as np
import pandas as pd
import pytest
from io_samples import FRAME
from numpy.testing import assert_array_equal

from knnpipe import tune
from knnpipe.config.experiment import parse_config
from knnpipe.preparation import prepare_dataset


def test_extension_dtypes_are_converted():
    x = np.arange(40) % 7
    frame = pd.DataFrame(
        {"cut": pd.cut(x, 3), "sparse": pd.arrays.SparseArray(x), "mixed": pd.Categorical([1, "a"] * 20)}
    )
    frame = frame.assign(
        wait=pd.to_timedelta(x, "s").as_unit("ms"), nullable=pd.array([None, *x[1:]], "Int64"), y=x / 3
    )
    dataset = prepare_dataset(parse_config({"data": "frame", "target": "y"}).data, frame)
    assert [column.type_name[:3] for column in dataset.schema.columns] == ["ord", "num", "cat", "num", "num"]
    assert_array_equal(dataset.values[1:, [1, 3, 4]].T, [x[1:]] * 3)


@pytest.mark.parametrize("labels", [["1", "2"], [1, 2], pd.Categorical([1, 2]), pd.Categorical(["a", "A"])])
def test_predicted_labels_keep_their_type(labels):
    frame = FRAME.assign(y=pd.Series(labels).take(1 * (FRAME.x > 0)).array)
    model = tune(frame, target="y", models="knn", k_values=1, metrics="l2", folds=2, final_fit="all").model
    assert model.predict(frame).predicted.tolist() == frame.y.tolist()
