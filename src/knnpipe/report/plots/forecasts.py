"""Figures of forecasts, and the note that forecasting adds to other captions."""

from itertools import cycle

lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection.predictions import MAX_TIMES
from knnpipe.report import style
from knnpipe.report.plots.base import Plot
from knnpipe.report.style import COLORS, GRAY, MARKERS, format_label
from knnpipe.report.summary import Summary
lazy from knnpipe.report.wording import format_model_name

_MAX_STEP_OFFSET = 0.2  # Separates the intervals of different models at the same step.


def format_step_note(summary: Summary) -> str:
    """Return a sentence to append to the caption of an analysis that uses only the first of several steps."""
    return " Computed for the first forecast step only." if summary.forecast.is_multi_step else ""


class ForecastPlot(Plot):
    title = "Forecasts and residuals over time"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        summary = self.summary
        figure, (top, bottom) = style.create_subplots(2, 1, 4.6, sharex=True, height_ratios=[2, 1])
        times = table.time.to_numpy()
        top.plot(times, table.actual.to_numpy(), color=COLORS[4], linewidth=1.8, label="actual")
        baselines = ["dummy"] if "dummy" in table else []
        for model in dict.fromkeys([*baselines, summary.test.plotted_model]):
            label = self.format_legend_label(model)
            top.plot(times, table[model].to_numpy(), **style.get_model_style(model), linewidth=0.9, label=label)
            bottom.plot(times, (table.actual - table[model]).to_numpy(), **style.get_model_style(model), linewidth=0.8)
        bottom.axhline(0, color=GRAY, linewidth=0.6)
        top.set_ylabel(format_label(summary.target.name))
        bottom.set(xlabel=format_label(summary.split.time_column), ylabel="actual −\nforecast")
        if times.dtype.kind != "M":
            bottom.locator_params("x", nbins=4 if style.is_narrow() else 8)
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        text = "The test rows in time order. Rows with the same timestamp are averaged."
        if self.summary.row_counts.test > MAX_TIMES:
            text += f" At most the last {MAX_TIMES} timestamps are shown."
        if self.summary.forecast.is_enabled:
            text += " Forecasts are one step ahead, from the observed earlier values."
        return text


class ScoreByStepPlot(Plot):
    title = "Test score by forecast step"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        score = self.summary.get_score()
        has_differences = bool(table.difference.notna().any())
        figure, panels = style.create_subplots(1 + has_differences, 1, 5.0 if has_differences else 3.1, sharex=True)
        top, bottom = panels[0], panels[-1]
        curves = table.groupby("model", sort=False)
        for index, (marker, (model, curve)) in enumerate(zip(cycle(MARKERS), curves, strict=False)):
            options = style.get_model_style(model)
            steps = curve.step.to_numpy()
            label = self.format_legend_label(model)
            top.plot(steps, curve.value.to_numpy(), **options, marker=style.get_marker(marker, len(curve)), label=label)
            if curve.difference.notna().any():
                x = steps + _MAX_STEP_OFFSET * (2 * (index + 0.5) / curves.ngroups - 1)
                bottom.vlines(x, curve.difference_low, curve.difference_high, color=options["color"], linewidth=1.2)
                bottom.plot(x, curve.difference.to_numpy(), marker, color=options["color"])
        top.set_ylabel(style.format_score_label(score))
        if has_differences:
            bottom.axhline(0, **style.get_model_style(self.summary.reported_model), linewidth=0.8)
            bottom.set_ylabel("difference from\nthe selected model")
        bottom.locator_params("x", integer=True)
        bottom.set_xlabel("forecast step")
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        score = summary.get_score()
        text = f"The test {score.label} at each forecast step, with a separate fit per step."
        if len(summary.all_scores) == 1:
            return text
        return (
            f"{text} The lower panel shows each model's score minus that of"
            f" {format_model_name(summary, summary.reported_model)}, with a paired 95% confidence interval that is not"
            f" adjusted for multiple comparisons. A model whose interval is entirely"
            f" {'below' if score.sign > 0 else 'above'} zero is significantly worse at that step."
        )
