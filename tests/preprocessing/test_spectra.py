"""The standard normal variate in the models other than plain k-NN."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import knnpipe

pytestmark = pytest.mark.usefixtures("short_metric_learning")
SETTINGS = {"k_values": 5, "metrics": "l2", "weights": "uniform", "folds": 2, "group": "none"}


def make_spectra(n_rows=160):
    """Return spectra with a random offset and gain, the height of their second peak, and the offset."""
    rng = np.random.default_rng(0)
    wavelengths, height, offset = np.linspace(0, 1, 20), rng.uniform(size=(n_rows, 1)), rng.normal(size=(n_rows, 1))
    signal = 3 * np.exp(-50 * (wavelengths - 0.3) ** 2) + height * np.exp(-50 * (wavelengths - 0.7) ** 2)
    spectra = offset + rng.lognormal(0, 0.7, (n_rows, 1)) * (signal + 0.01 * rng.normal(size=signal.shape))
    return pd.DataFrame(spectra).add_prefix("x"), height[:, 0], offset[:, 0]


@pytest.mark.filterwarnings("ignore:.*distribution differs")
def test_every_model_is_invariant_to_offset_and_gain(tmp_path):
    X, height, _ = make_spectra()
    experiment = knnpipe.tune(X, height, scalings="snv", compare_with="forest", **SETTINGS)
    assert max(experiment.summary["test"][name]["rmse"] for name in ("knn", "learned", "linear", "forest")) < 0.03
    experiment.model.save(tmp_path / "model.npz")
    for name in ("knn", "learned", "linear"):
        expected = experiment.model.predict(X[:10], name).predicted
        assert_allclose(knnpipe.load_model(tmp_path).predict(3 * X[:10] + 7, name).predicted, expected, atol=1e-4)


@pytest.mark.parametrize("is_offset_target", [False, True])
def test_each_fit_decides_if_snv_is_one_of_several_scalings(is_offset_target):
    X, height, offset = make_spectra()
    summary = knnpipe.tune(X, offset if is_offset_target else height, scalings="standard,snv", **SETTINGS).summary
    assert min(summary["test"][name]["r2"] for name in ("learned", "linear")) > 0.98
