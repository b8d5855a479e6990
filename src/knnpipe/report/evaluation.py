"""The text and the HTML page of an evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.config.experiment import ReportConfig
from knnpipe.datasets.drift import MIN_STATISTIC, SIGNIFICANCE_LEVEL
from knnpipe.errors import format_count
from knnpipe.inspection.evaluation import EvaluationResults
from knnpipe.inspection.predictions import MAX_SCATTER_POINTS
from knnpipe.models import get_model_info
from knnpipe.report.page import MAX_TABLE_ROWS, embed_figure, load_template
from knnpipe.report.plots import classification, errors
from knnpipe.report.wording import format_hyperparameters, quote_name
from knnpipe.scoring.scores import PER_CLASS_SCORES, SINGLE_CLASS_RATES
from knnpipe.utils.formatting import format_number, format_score
lazy from knnpipe.report.drawing import PHONE_WIDTH, draw_table, render_figure


class _Plot(NamedTuple):
    title: str
    caption: str
    draw: Callable[[DataFrame], Figure]


def format_conclusion(results: EvaluationResults, summary: dict[str, Any]) -> list[str]:
    """Return the sentences that state the main scores, the threshold and the absence of drift."""
    scores, intervals = summary["test"][results.name], summary["test_interval"][results.name]

    def format_result(name: str) -> str:
        low, high = intervals[name]
        interval = "" if low is None else f" (95% CI {format_score(low)} to {format_score(high)})"
        return f"{results.scoring.get_score(name).label} is {format_score(scores[name])}{interval}"

    rows = format_count(summary["data"]["n_rows"], "row")
    is_in_next_sentence = summary["positive"] is not None and results.score in SINGLE_CLASS_RATES
    main_result = format_result("roc_auc" if is_in_next_sentence else results.score)
    sentences = [f"On {rows} of {summary['data']['source']}, the {main_result}."]
    if summary["positive"] is not None:
        sentences.append(
            f"At the saved decision threshold of {format_number(summary['threshold'], 3)} for"
            f" {quote_name(summary['positive'])}, {format_result('sensitivity')} and {format_result('specificity')}."
        )
    return sentences if summary["drift"] else [*sentences, "No drift from the training data was detected."]


def format_evaluation(results: EvaluationResults, summary: dict[str, Any]) -> list[str]:
    """Return the lines for the terminal: the conclusion, the warnings and the notes."""
    notices = [
        f"{'Warning' if index < summary['n_warnings'] else 'Note'}: {notice}"
        for index, notice in enumerate(summary["notices"])
    ]
    return [*format_conclusion(results, summary), *notices]


def render_evaluation(results: EvaluationResults, summary: dict[str, Any]) -> str:
    """Return the report of an evaluation as one self-contained HTML page."""
    candidate = results.models.candidates[results.name]
    info = get_model_info(results.name)
    names = [summary["target"], *summary["classes"]]
    style = ReportConfig.model_construct().style
    figures = {}
    for name, table in results.tables.items():
        plot = _get_plot(name, results, summary)
        svg, narrow_svg = (
            render_figure(draw_table(plot.draw, table, names, sized), ["svg"], sized)["svg"]
            for sized in (style, style._replace(width=PHONE_WIDTH))
        )
        figures[name] = embed_figure(plot, svg, narrow_svg, table)
    per_class = summary["per_class"]
    if len(per_class) > MAX_TABLE_ROWS:
        per_class = sorted(per_class, key=lambda row: row["f1"] if row["rows"] else 1)[:MAX_TABLE_ROWS]
    return load_template("evaluation.html.j2").render(
        summary=summary,
        conclusion=format_conclusion(results, summary),
        model_label=info.task_labels[bool(summary["classes"])] if info.task_labels else info.label,
        hyperparameters=format_hyperparameters(candidate) if candidate.k else "",
        training_row_count=len(results.models.row_numbers),
        scores={name: results.scoring.get_score(name) for name in results.scoring.names},
        figures=figures,
        per_class=per_class,
        class_scores=PER_CLASS_SCORES,
        significance_level=SIGNIFICANCE_LEVEL,
        min_statistic=MIN_STATISTIC,
    )


def _get_plot(name: str, results: EvaluationResults, summary: dict[str, Any]) -> _Plot:
    """Return the figure of the table ``name``, which is drawn as in a run's report."""
    positive_class = summary["positive"]
    score = results.scoring.get_score(results.score)
    plots = {
        "confusion": _Plot(
            classification.ConfusionMatrixPlot.title,
            "Counts of the evaluated rows, as the saved model classifies them. Shading is normalized by actual class.",
            partial(classification.draw_confusion_matrix, all_classes=summary["classes"]),
        ),
        "calibration": _Plot(
            classification.CalibrationPlot.title,
            classification.format_calibration_caption(positive_class),
            partial(classification.draw_calibration, positive_class=positive_class),
        ),
        "predicted_actual": _Plot(
            errors.PredictionErrorPlot.title,
            f"The evaluated rows, or a sample of {MAX_SCATTER_POINTS:,}. Points on the lines are predicted exactly.",
            partial(errors.draw_prediction_errors, target_name=summary["target"]),
        ),
        "subgroups": _Plot(
            errors.SubgroupPlot.title,
            errors.SUBGROUP_CAPTION,
            partial(errors.draw_subgroups, name=results.score, score=score, overall=summary["test"][results.name]),
        ),
    }
    return plots[name]
