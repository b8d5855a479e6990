"""Figures of the test errors: by predicted value, by location and by subgroup."""

import numpy as np
lazy from matplotlib.collections import PolyCollection
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection.predictions import MAX_SCATTER_POINTS
from knnpipe.report import style
from knnpipe.report.plots.base import Plot
from knnpipe.report.style import COLORS, GRAY, TEXT_COLOR, Options, format_label
from knnpipe.scoring.scores import SCORES, SINGLE_CLASS_RATES, Score
lazy from knnpipe.report.wording import format_model_name, format_test_size

SUBGROUP_CAPTION = (
    "The test score of each subgroup, with its 95% confidence interval and, in parentheses, its row count. The dashed"
    " line is the score on the whole test set. A subgroup with fewer than 5 rows or groups has no interval, and an"
    " undefined score is omitted."
)
_DENSE_POINT_COUNT = 300  # From this count, markers are more transparent.
_FULL_CELL_ROWS = 10  # The area of a map cell with fewer rows is reduced in proportion, as its mean is noisy.


class PredictionErrorPlot(Plot):
    title = "Predicted vs. actual values, and residuals"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        return draw_prediction_errors(table, self.summary.target.name)

    @property
    def caption(self) -> str:
        is_sampled = self.summary.row_counts.test_predictions > MAX_SCATTER_POINTS
        prefix = f"A sample of {MAX_SCATTER_POINTS:,} of the" if is_sampled else "The"
        return (
            f"{prefix} {format_test_size(self.summary)}. The lines mark zero error. A trend in the residuals"
            " indicates bias, and a varying spread indicates heteroscedasticity."
        )


def draw_prediction_errors(table: DataFrame, target_name: str) -> Figure:
    """Return the figure of the table ``predicted_actual``."""
    figure, (left, right) = style.create_subplots(1, 2)
    target = format_label(target_name, 26)
    actual = table.actual.to_numpy()
    predicted = table.predicted.to_numpy()
    limits = [actual.min(), actual.max()]
    alpha = 0.6 if len(table) < _DENSE_POINT_COUNT else 0.3
    marker: Options = {"color": COLORS[0], "alpha": alpha, "markersize": 3.5, "markeredgewidth": 0}
    left.plot(actual, predicted, "o", **marker)
    left.plot(limits, limits, color=TEXT_COLOR, linewidth=0.8)
    model = style.get_model_label(table.model.iloc[0], is_classification=False)
    left.set(title=model, xlabel=f"actual {target}", ylabel="predicted")
    right.plot(predicted, actual - predicted, "o", **marker)
    right.axhline(0, color=TEXT_COLOR, linewidth=0.8)
    right.set(title="residuals", xlabel=f"predicted {target}", ylabel="actual − predicted")
    for axes in (left, right):
        axes.locator_params(nbins=4)
    return figure


class ErrorMapPlot(Plot):
    title = "Test error by location"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        cells = table.dropna().drop_duplicates(["cell_latitude", "cell_longitude"])
        figure, (axes,) = style.create_subplots(height=4.6)
        centers = cells[["cell_longitude", "cell_latitude"]].to_numpy()
        sizes = cells[["cell_width", "cell_height"]].to_numpy()
        scales = np.sqrt(cells[["cell_rows"]].to_numpy() / _FULL_CELL_ROWS).clip(max=1)
        corners = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
        vertices = centers[:, None] + corners * (sizes * scales)[:, None]
        squares = PolyCollection(list(vertices), array=cells.cell_mean_error, edgecolors=GRAY, linewidths=0.3)
        axes.add_collection(squares)
        if self.summary.target.classes:
            squares.set(cmap="Reds", clim=(0, 1))
            figure.colorbar(squares, label="error rate")
        else:
            # On the scale of a single residual, a cell whose residuals cancel is nearly white.
            limit = (table.error**2).mean() ** 0.5 or 1
            squares.set(cmap="RdBu_r", clim=(-limit, limit))
            label = "mean residual (actual − predicted)\n← overpredicted      underpredicted →"
            figure.colorbar(squares, extend="both", label=label)
        axes.set(xlabel="longitude", ylabel="latitude")
        axes.autoscale_view()
        if len(cells):
            axes.set_aspect(sizes[0, 0] / sizes[0, 1], "datalim")
        axes.locator_params(nbins=5)
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        model = format_model_name(summary, summary.test.plotted_model)
        quantity = "error rate" if summary.target.classes else "mean residual (actual − predicted)"
        text = f"The {quantity} of {model} in each grid cell, over the {format_test_size(summary)}."
        if not summary.target.classes:
            text += " Red is positive: the predictions are too low. Blue is negative: they are too high."
        return f"{text} Cells with fewer than {_FULL_CELL_ROWS} rows are drawn smaller, since their means are noisy."


class SubgroupPlot(Plot):
    title = "Test score by subgroup"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        return draw_subgroups(table, self.summary.score, self.summary.get_score(), self.summary.reported_scores)

    @property
    def caption(self) -> str:
        return f"Model: {format_model_name(self.summary, self.summary.reported_model)}. {SUBGROUP_CAPTION}"


def draw_subgroups(table: DataFrame, name: str, score: Score, overall: dict[str, float | None]) -> Figure:
    """Return one panel for the score ``name`` and, in a binary task, one each for sensitivity and specificity."""
    panels = {name: (score, ["value", "low", "high"])}
    if "sensitivity" in table:
        panels = {} if name in SINGLE_CLASS_RATES else panels
        panels |= {rate: (SCORES[rate], [rate, f"{rate}_low", f"{rate}_high"]) for rate in SINGLE_CLASS_RATES}
    labels = []
    for row in table.itertuples():
        column, subgroup = format_label(row.column), f"{format_label(row.subgroup)} ({row.rows:,})"
        is_long = len(column) + len(subgroup) > (24 if style.is_narrow() else 44)
        labels.append(f"{column}:{'\n' if is_long else ' '}{subgroup}")
    height = 1.0 + style.ROW_HEIGHT * style.compute_row_positions(labels)[1]
    n_rows = len(panels) if style.is_narrow() else 1
    figure, all_axes = style.create_subplots(n_rows, len(panels) // n_rows, height * n_rows, sharey=True)
    for axes, (panel_name, (panel_score, columns)) in zip(all_axes, panels.items(), strict=True):
        y = style.set_row_axis(axes, labels)
        values, low, high = table[columns].to_numpy(float).T
        axes.hlines(y, low, high, color=COLORS[0], linewidth=1)
        axes.plot(values, y, "o", color=COLORS[0])
        if (overall_score := overall[panel_name]) is not None:
            axes.axvline(overall_score, color=GRAY, linewidth=0.8, linestyle="--")
        axes.set_xlabel(style.format_score_label(panel_score))
        axes.locator_params("x", nbins=4)
    return figure
