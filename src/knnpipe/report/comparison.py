"""Compare the experiments of a study: ``comparison.csv`` and ``comparison.html``.

Experiments with the same test rows and score share their bootstrap weights, so the differences of their replicates give
paired intervals. Intervals of differences from the best experiment are Bonferroni-adjusted for all pairs.
"""

from collections.abc import Iterator, Mapping
from math import comb
from statistics import NormalDist
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd

from knnpipe.errors import format_names
from knnpipe.inspection.results import ScoreReplicates
from knnpipe.report.conclusion import CONCLUSION_LABELS, WORSE, ComparisonRow, compare_scores
from knnpipe.report.page import load_template
from knnpipe.report.summary import Difference, Summary
from knnpipe.report.wording import format_model_label
from knnpipe.scoring.intervals import ResampledScore
from knnpipe.utils.formatting import format_score

# Columns of comparison.csv.
_ERROR_COLUMN = "refused"  # The validation error of an experiment that could not run.
_CONCLUSION_COLUMN = "verdict"  # `_BEST`, or the result of `compare_scores` against the best experiment.
_FROM_REFERENCE = ["difference", "difference_low", "difference_high"]
_FROM_BEST = ["from_best", "from_best_low", "from_best_high"]
_COLUMN_DTYPES = {
    **dict.fromkeys(["experiment", "target", "model"], "str"),
    "selected": "bool",
    "score": "str",
    **dict.fromkeys(["value", "low", "high"], "float"),
    "reference": "str",
    **dict.fromkeys(_FROM_REFERENCE, "float"),
    **dict.fromkeys([_ERROR_COLUMN, "best", _CONCLUSION_COLUMN], "str"),
    **dict.fromkeys(_FROM_BEST, "float"),
}
_TAIL_PROBABILITY = 0.025
_BEST = "best"


class _ModelResult(NamedTuple):
    """The test score of one model in one experiment."""

    experiment: str
    model: str
    summary: Summary
    replicates: ResampledScore

    @property
    def value(self) -> float:
        value = self.summary.all_scores[self.model][self.summary.score]
        return np.nan if value is None else value

    def compute_difference(self, other: _ModelResult, interval_scale: float = 1) -> Difference:
        """Return this score minus that of ``other``, with a paired 95% interval scaled by ``interval_scale``."""
        difference = self.value - other.value
        if not self.summary.has_intervals:
            return [difference, None, None]
        _, low, high = difference + interval_scale * (self.replicates.compute_difference(other.replicates) - difference)
        return [difference, low, high]


def build_comparison_table(
    results: Mapping[str, tuple[Summary, ScoreReplicates]], errors: Mapping[str, str]
) -> pd.DataFrame:
    """Return the content of ``comparison.csv``: one row per experiment and model.

    Among experiments with the same test, each model is compared with the same model in the first experiment that has
    it, and each experiment's reported model is compared with the best.

    Parameters
    ----------
    results
        The results of each valid experiment, by name.
    errors
        The validation error of each other experiment, by name.
    """
    reported: dict[str, list[_ModelResult]] = {}  # By test hash.
    references: dict[tuple[str, str], _ModelResult] = {}  # By test hash and model.
    rows: dict[tuple[str, str], dict[str, Any]] = {}  # By experiment and model.
    for experiment, (summary, replicates) in results.items():
        for model, model_replicates in replicates.by_model.items():
            result = _ModelResult(experiment, model, summary, model_replicates)
            low, high = summary.all_intervals[model][summary.score]
            rows[experiment, model] = row = {
                "experiment": experiment,
                "target": summary.target.name,
                "model": model,
                "selected": model == summary.reported_model,
                "score": summary.score,
                "value": result.value,
                "low": low,
                "high": high,
            }
            reference = references.setdefault((replicates.test_hash, model), result)
            if reference is not result:
                row["reference"] = reference.experiment
                row.update(zip(_FROM_REFERENCE, result.compute_difference(reference), strict=True))
            if row["selected"] and not np.isnan(result.value):
                reported.setdefault(replicates.test_hash, []).append(result)
    for comparable in reported.values():
        for result, columns in _compare_with_best(comparable):
            rows[result.experiment, result.model] |= columns
    error_rows = [{"experiment": name, "selected": False, _ERROR_COLUMN: message} for name, message in errors.items()]
    return pd.DataFrame([*rows.values(), *error_rows], columns=list(_COLUMN_DTYPES)).astype(_COLUMN_DTYPES)


def _compare_with_best(results: list[_ModelResult]) -> Iterator[tuple[_ModelResult, dict[str, Any]]]:
    """Yield each of ``results`` with its columns of the comparison with the best."""
    if len(results) < 2:
        return
    score = results[0].summary.get_score()
    best = max(results, key=lambda result: score.sign * result.value)
    # Any experiment could have been the best, so the adjustment is for all pairs.
    normal_quantile = NormalDist().inv_cdf
    interval_scale = normal_quantile(_TAIL_PROBABILITY / comb(len(results), 2)) / normal_quantile(_TAIL_PROBABILITY)
    yield best, {"best": best.experiment, _CONCLUSION_COLUMN: _BEST}
    for result in results:
        if result is not best:
            difference = result.compute_difference(best, interval_scale)
            columns = {"best": best.experiment, _CONCLUSION_COLUMN: compare_scores(difference, best.value, score)}
            yield result, columns | dict(zip(_FROM_BEST, difference, strict=True))


def render_comparison(name: str, table: pd.DataFrame, summaries: Mapping[str, Summary]) -> str:
    """Return the HTML page of the study ``name``, given the result of `build_comparison_table`."""
    selected = table[table.selected]
    by_test = selected.groupby(selected.best.fillna(selected.experiment), sort=False)
    rankings = [_rank_experiments(rows, summaries[best].get_score().sign) for best, rows in by_test]
    return load_template("comparison.html.j2").render(
        name=name,
        rankings=[(rows, _describe_ranking(rows, summaries[rows[0].name].get_score().label)) for rows in rankings],
        summaries=summaries,
        model_labels={key: format_model_label(summary, summary.reported_model) for key, summary in summaries.items()},
        links={experiment: f"{quote(experiment)}/report.html" for experiment in summaries},
        errors=dict(table.dropna(subset=_ERROR_COLUMN)[["experiment", _ERROR_COLUMN]].to_numpy()),
    )


def _rank_experiments(table: pd.DataFrame, sign: int) -> list[ComparisonRow]:
    """Return the rows of experiments that share a test, best first. ``sign`` is that of their score."""
    table = table.sort_values("value", ascending=sign < 0, kind="stable")
    return [
        ComparisonRow(
            name=row["experiment"],
            value=row["value"],
            low=row["low"],
            high=row["high"],
            is_reference=row[_CONCLUSION_COLUMN] in (_BEST, None),
            conclusion=CONCLUSION_LABELS.get(row[_CONCLUSION_COLUMN], ""),
            difference=[row[column] for column in _FROM_BEST],
        )
        for row in table.astype(object).where(table.notna(), None).to_dict("records")
    ]


def _describe_ranking(rows: list[ComparisonRow], score_label: str) -> str:
    best, *others = rows
    if not others:
        return f"No other experiment has the same test rows and score as {best.name!r}, so it is not compared."
    text = f"{best.name!r} has the best test {score_label}, {format_score(best.value)}."
    worse = [row.name for row in others if row.conclusion == CONCLUSION_LABELS[WORSE]]
    tied = [row.name for row in others if row.name not in worse]
    if not tied:
        return f"{text} It is significantly better than {'each of the others' if len(worse) > 1 else repr(worse[0])}."
    if not worse:
        return f"{text} It is not significantly better than {'any of the others' if len(tied) > 1 else repr(tied[0])}."
    return (
        f"{text} It is significantly better than {format_names(worse)}. Its difference from {format_names(tied)} is"
        " not significant."
    )
