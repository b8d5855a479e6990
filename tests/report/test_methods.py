"""The statements of the methods section agree with the resolved configuration and the result tables."""

import json
import platform
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import RESOURCES
from samples import BASIC_MODELS, SMALL_GRID, make_airline_series, make_table
from sklearn.linear_model import Ridge

from knnpipe import __version__, tune
from knnpipe.report.checks import check_results
from knnpipe.report.methods import build_methods_section
from knnpipe.report.provenance import build_provenance
from knnpipe.report.references import REFERENCES, list_references
from knnpipe.report.summary_format import load_summary
from knnpipe.utils.formatting import format_score


class Methods:
    """An experiment, with its methods section and the settings of its ``resolved_config.yaml``."""

    def __init__(self, data, target, **settings):
        self.data = data
        self.experiment = tune(data, target, **SMALL_GRID | {"folds": 2} | settings)
        self.summary = self.experiment.summary
        self.settings = build_provenance(self.experiment._config, self.experiment._summary, {})["settings"]
        self.paragraphs = build_methods_section(self.experiment._summary, __version__)
        self.text = " ".join(self.paragraphs)
        self.partitions = self.experiment.splits.part
        self.validation_scores = self.experiment.cv_summary.query("score == @self.settings['score']")


def make_visit_table():
    """Return three visits for each of 80 patients, of which two visits have no outcome."""
    table = make_table(240)
    outcome = pd.Series(np.where(table.pop("y") > 1.8, "ill", "well")).mask(table.index < 2)
    return table.assign(outcome=outcome, patient=np.arange(240) // 3, empty=np.nan, cost=table.x0**2)


@pytest.fixture(scope="module")
def clinical():
    settings = {"group": "patient", "ignore": "cost", "positive": "ill", "min_sensitivity": 0.8, "k_values": [15, 35]}
    return Methods(make_visit_table(), "outcome", **settings)


@pytest.fixture(scope="module")
def nested():
    settings = {"models": "knn", "k_values": [3, 5, 7, 9, 11, 15], "metrics": ["l1", "l2"], "outer_folds": 3}
    return Methods(make_table(120, 2), "y", **settings)


@pytest.fixture(scope="module")
def regression():
    data = pd.read_csv(RESOURCES / "penguins.csv")
    settings = {"models": [*BASIC_MODELS, "learned"], "compare_with": {"forest": Ridge(alpha=3)}, "seed": 7}
    return Methods(data, "body_mass_g", **settings)


@pytest.fixture(scope="module")
def forecast():
    return Methods(make_airline_series(), "y", time="month", lags=3, horizon=2, rule="one_se")


@pytest.fixture(scope="module")
def imbalanced():
    table = make_table(200)
    return Methods(table.assign(y=table.y > 2.3), "y", score="balanced_accuracy", k_values=[5, 15])


@pytest.fixture(params=["clinical", "nested", "regression", "forecast", "imbalanced"])
def methods(request):
    return request.getfixturevalue(request.param)


def test_row_counts_match_splits(methods):
    dropped_count = (methods.partitions == "dropped").sum()
    assert f"The data had {len(methods.partitions) - dropped_count} rows" in methods.text
    assert re.findall(r"We dropped (\d+) ", methods.text) == ([str(dropped_count)] if dropped_count else [])
    assert f"saved model was fitted on {len(methods.experiment.model.row_numbers)} rows" in methods.text


def test_grid_matches_cv_summary_and_settings(methods):
    knn = methods.validation_scores.query("model == 'knn'")
    assert f"over K ({', '.join(map(str, sorted(set(knn.k))))})" in methods.text
    assert f"metric ({', '.join(methods.settings['metrics'])})" in methods.text
    assert f"weights ({', '.join(knn.weights.unique())})" in methods.text
    assert f"scaling ({', '.join(methods.settings['scalings'])})" in methods.text
    assert f"compared {len(methods.validation_scores)} combinations" in methods.text
    assert f"{methods.settings['folds']}-fold" in methods.text


def test_validation_score_matches_cv_summary(methods):
    selected = {key: value for key, value in methods.summary["selected"].items() if value is not None}
    scores = methods.validation_scores
    (row,) = scores[scores[list(selected)].eq(selected).all(axis=1)].itertuples()
    assert f"was {format_score(row.mean)} ± {format_score(row.sd)} (mean ± s.d." in methods.text
    assert ("one standard error" in methods.text) == (methods.settings["rule"] == "one_se")


def test_selected_model_has_lowest_validation_error(regression):
    scores = regression.validation_scores.query("model != 'forest'")
    best = scores.loc[scores["mean"].idxmin()]
    expected = {"linear": "linear regression", "learned": f"learned k-NN with K = {best.k}"}[best.model]
    assert "with the lowest mean validation RMSE was selected" in regression.text
    assert f"The selected model was {expected}" in regression.text


def test_software_versions_and_seed_are_stated(methods):
    assert f"knnpipe {__version__} on Python {platform.python_version()}" in methods.text
    assert f"NumPy {np.__version__}" in methods.text
    assert f"seed was {methods.settings['seed']}." in methods.text


def test_every_citation_has_one_reference(methods):
    citations = set(re.findall(r"(?:\(|; )([A-Z][^();]*, \d{4})\)", methods.text))
    assert "Cover and Hart, 1967" in citations
    assert list_references(methods.paragraphs) == sorted(REFERENCES[citation] for citation in citations)


def test_group_and_class_counts_match_splits(clinical):
    training, test = (clinical.data[clinical.partitions == partition] for partition in ("train", "test"))
    assert f"test set of {len(test)} rows in {test.patient.nunique()} groups" in clinical.text
    assert f"training set of {len(training)} rows in {training.patient.nunique()} groups" in clinical.text
    for rows, name in (training, "training"), (test, "test"):
        counts = rows.outcome.value_counts()
        assert f"{counts['ill']} (“ill”) and {counts['well']} (“well”) in the {name} set" in clinical.text
    assert f"of the {test.patient.nunique()} groups in the test data" in clinical.text


def test_excluded_columns_are_listed_by_reason(clinical):
    expected = "patient (group identifier); empty (no values); cost (by the configuration)."
    assert f"We excluded these columns from the features: {expected}" in clinical.text


def test_no_column_is_excluded_from_forecast(forecast):
    assert "We excluded" not in forecast.text


def test_tuned_threshold_separates_test_predictions(clinical):
    threshold = float(re.search(r"threshold, which was ([\d.]+) for", clinical.text)[1])
    predictions = clinical.experiment.test_predictions.query("model == @clinical.summary['selected']['model']")
    assert ((predictions.p_ill >= threshold) == (predictions.predicted == "ill")).all()
    assert "an expected sensitivity of at least 0.8" in clinical.text


def test_default_threshold_is_stated(nested):
    assert "threshold, which was 0.5 for the saved model. This is the default threshold" in nested.text


def test_class_weights_give_stated_threshold(imbalanced):
    power = float(re.search(r"had p = ([\d.]+)\.", imbalanced.text)[1])
    threshold = float(re.search(r"threshold, which was ([\d.]+) for", imbalanced.text)[1])
    weighted_counts = imbalanced.data.y[imbalanced.partitions == "train"].value_counts() ** power
    assert power > 0
    assert threshold == pytest.approx(weighted_counts[True] / weighted_counts.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("criterion", "expected"),
    [
        ({"threshold": 0.2}, "specified in advance"),
        ({"miss_cost": 5}, "minimize the cost, with a false negative costing 5 times as much"),
    ],
)
def test_threshold_criterion_is_stated(clinical, criterion, expected):
    summary = clinical.experiment._summary
    summary = replace(summary, threshold=replace(summary.threshold, criterion=criterion))
    assert expected in " ".join(build_methods_section(summary, __version__))


def test_nested_score_is_attributed_to_outer_fold_selections(nested):
    choices = Counter((choice["k"], choice["metric"]) for choice in nested.summary["nested"]["choices"])
    stated = re.findall(r"K = (\d+), (l\d) [^;(]*\((\d) folds?\)", nested.text)
    assert nested.summary["selected"] not in nested.summary["nested"]["choices"]
    assert {(int(k), metric): int(count) for k, metric, count in stated} == choices
    assert "nested cross-validation (Varma and Simon, 2006), with 3 outer folds" in nested.text
    assert f"on all rows, and selected k-NN with K = {nested.summary['selected']['k']}," in nested.text
    assert "The selected model was" not in nested.text
    assert "test set" not in nested.text


def test_warning_if_no_outer_fold_selects_saved_model(nested, monkeypatch):
    summary, results = nested.experiment._summary, nested.experiment._results
    code = "saved_model_not_in_outer_folds"
    assert code not in [notice.code for notice in check_results(summary, results)]
    others = [replace(candidate, model="learned") for candidate in summary.nested.fold_candidates]
    summary = replace(summary, nested=replace(summary.nested, fold_candidates=others))
    (warning,) = (notice for notice in check_results(summary, results) if notice.code == code)
    assert str(warning).endswith(f"k-NN scores {format_score(nested.summary['test']['knn']['error'])}.")
    monkeypatch.setattr("knnpipe.report.summarize.check_results", lambda *_: [warning])
    assert tune(nested.data, "y", models="knn", k_values=5, folds=2).summary["headline"][2] == str(warning)


def test_external_estimator_is_named_by_its_class(regression):
    assert "Ridge(alpha=3) (“forest”)" in regression.text
    assert "RandomForest" not in regression.text


def test_shrinkage_matches_fitted_model(regression):
    shrinkage = float(re.search(r"shrinkage factor was ([\d.]+) ", regression.text)[1])
    expected = regression.experiment._results.model.preprocessors["learned"].transformer.shrinkage_
    assert shrinkage == pytest.approx(expected, rel=5e-3)


def test_high_cardinality_columns_are_described_for_plain_knn():
    rows = np.arange(400)
    table = make_table(400).assign(shop=[f"s{row % 80}" for row in rows], code=[f"c{row % 280}" for row in rows])
    methods = Methods(table, "y", models=BASIC_MODELS, group="none")
    assert "For plain k-NN, the infrequent levels of shop were pooled." in methods.text
    assert "Plain k-NN did not use code, whose values were mostly distinct." in methods.text
    without_code = Methods(table, "y", models=BASIC_MODELS, group="none", ignore="code")
    assert without_code.summary["test"]["knn"] == pytest.approx(methods.summary["test"]["knn"])


def test_summary_without_later_keys_loads(clinical, tmp_path):
    content = json.loads(json.dumps(clinical.summary))
    for key in ("test_class_counts", "n_groups", "n_test_groups", "excluded_columns", "mostly_distinct"):
        del content["data"][key]
    del content["grid"]["class_weight_powers"], content["grid"]["external_estimators"]
    (tmp_path / "summary.json").write_text(json.dumps(content))
    summary = load_summary(tmp_path / "summary.json")
    assert summary.test == clinical.experiment._summary.test
    assert "The data had 238 rows and 3 features" in build_methods_section(summary, __version__)[0]
