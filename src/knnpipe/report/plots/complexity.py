"""Figures of plain k-NN's overfitting and underfitting, as K or the number of training rows varies."""

import math

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection import resampling
from knnpipe.inspection.diagnostics import get_diagnostic_score
from knnpipe.models import KNN, NEIGHBOR_MODELS, get_model_info
from knnpipe.report import style
from knnpipe.report.plots.base import DiagnosticPlot, Plot
from knnpipe.report.plots.forecasts import format_step_note
from knnpipe.report.style import COLORS, GRAY, LIGHT_GRAY, MARKERS, TEXT_COLOR, Options
from knnpipe.report.summary import Summary
from knnpipe.utils.formatting import format_score
lazy from knnpipe.report.wording import format_hyperparameters, format_list

# Detail panels are added if the best validation scores span less than this fraction of the main panels' range.
_MAX_DETAIL_FRACTION = 0.25
# Column -> label and color, from the bottom of the stack.
_ERROR_COMPONENTS = {
    "noise": ("noise", LIGHT_GRAY),
    "bias2": ("bias²", COLORS[4]),
    "bias2_and_noise": ("bias² + noise", LIGHT_GRAY),
    "variance": ("variance", COLORS[0]),
}


def _get_weights_style(weights: str, summary: Summary) -> Options:
    """Return a marker for a neighbor weighting, and a color that no other model of the experiment uses."""
    index = summary.grid.weights.index(weights)
    used_colors = {get_model_info(name).color for name in [*NEIGHBOR_MODELS, *summary.test.scores] if name != KNN}
    colors = [color for color in COLORS if color not in used_colors]
    return {"color": colors[index % len(colors)], "marker": MARKERS[index]}


def _compute_padded_limits(values: np.ndarray) -> tuple[float, float]:
    low = np.nanmin(values)
    high = np.nanmax(values)
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 0.01
    return low - margin, high + margin


class ValidationCurvePlot(Plot):
    """One panel per distance, with every score. If that flattens the validation curves, a detail panel is below it."""

    title = "Training and validation curves"
    section = "lectures"

    def draw(self, table: DataFrame) -> Figure:
        curves = table[table.model == KNN]
        other_models = table[table.chosen & (table.model != KNN)]
        bands = [*self._compute_band(curves, "mean", "sd"), *self._compute_band(curves, "train_mean", "train_sd")]
        limits = _compute_padded_limits(
            np.concatenate([*bands, curves["mean"], curves.train_mean, other_models["mean"]])
        )
        detail_limits = self._compute_detail_limits(curves)
        has_detail = curves.k.nunique() > 1 and np.ptp(detail_limits) < _MAX_DETAIL_FRACTION * np.ptp(limits)
        heights = [2.0, 0.9] if has_detail else [2.0]
        distances = curves.groupby(["scaling", "metric"], sort=False)
        n_columns = min(distances.ngroups, 3 if distances.ngroups % 4 else 2 if style.is_narrow() else 4)
        n_rows = math.ceil(distances.ngroups / n_columns)
        height = (1.7 if style.is_narrow() else 0.7) + (0.6 + sum(heights)) * n_rows
        figure, grid = style.create_subplots(
            len(heights) * n_rows, n_columns, height, height_ratios=heights * n_rows, can_stack=False
        )
        for axes in grid:
            axes.set_visible(False)
        for index, ((scaling, metric), candidates) in enumerate(distances):
            row, column = divmod(index, n_columns)
            panels = grid[len(heights) * row * n_columns + column :: n_columns][: len(heights)]
            main = panels[0]
            for axes, y_limits in zip(panels, (limits, detail_limits), strict=False):
                for weights, curve in candidates.groupby("weights", sort=False):
                    self._draw_curves(axes, curve, weights, has_training=axes is main)
                self._draw_other_models(axes, other_models, candidates.k.to_numpy())
                for best in candidates[candidates.chosen].itertuples():
                    axes.axvline(best.k, color=TEXT_COLOR, linewidth=0.5, zorder=1)
                    axes.plot(best.k, best.mean, "o", markersize=11, mfc="none", color=TEXT_COLOR, zorder=5)
                max_intervals = 12 if n_columns == 1 else 3 if style.is_narrow() else 6
                style.set_log_x_axis(axes, candidates.k, "K" if axes is panels[-1] else "", max_intervals)
                axes.set(ylim=y_limits, visible=True)
                axes.locator_params("y", nbins=5 if axes is main else 3)
                axes.tick_params(labelleft=column == 0, labelbottom=axes is panels[-1])
                if column == 0:
                    axes.set_ylabel(style.format_score_label(self.summary.get_score()) if axes is main else "zoomed in")
            main.set_title(self._format_title(scaling, metric, candidates.k[candidates.chosen].tolist(), n_columns))
        style.add_legend(figure, 4)
        return figure

    def _format_title(self, scaling: str, metric: str, best_k_values: list[int], n_columns: int) -> str:
        width = 15 if style.is_narrow() and n_columns > 2 else 22
        lines = [style.format_label(metric if ":" in metric else f"{metric} distance", width)]
        if self.summary.grid.scalings != ["standard"]:
            lines.append(f"{'no' if scaling == 'none' else scaling} scaling")
        return "\n".join([*lines, *(f"{self.best_k_label}: K = {k}" for k in best_k_values)])

    def _compute_band(self, rows: DataFrame, mean: str, sd: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the column ``mean`` ± the column ``sd``."""
        return style.compute_band(rows[mean].to_numpy(), rows[sd].to_numpy(), self.summary.get_score())

    def _compute_detail_limits(self, curves: DataFrame) -> tuple[float, float]:
        """Return limits that include the best candidate's band, the best 75% of candidates, and each curve's best."""
        sign = self.summary.get_score().sign
        signed_scores = sign * curves["mean"]
        best = curves.loc[[signed_scores.idxmax()]]
        curve_maxima = signed_scores.groupby([curves.scaling, curves.metric, curves.weights]).max()
        band = self._compute_band(best, "mean", "sd")
        quartile = sign * signed_scores.quantile(0.25)
        return _compute_padded_limits(np.concatenate([*band, sign * curve_maxima, [quartile]]))

    def _draw_curves(self, axes: Axes, curve: DataFrame, weights: str, has_training: bool) -> None:
        options = _get_weights_style(weights, self.summary)
        color = options["color"]
        k = curve.k.to_numpy()
        mean = curve["mean"].to_numpy()
        is_within_one_se = curve.near_best.to_numpy()
        marker = style.get_marker(options["marker"], len(k))
        band_style: Options = {"color": color, "alpha": 0.12, "linewidth": 0}
        axes.fill_between(k, *self._compute_band(curve, "mean", "sd"), **band_style)
        axes.plot(k, mean, marker=marker, markerfacecolor="white", color=color, label=f"{weights} weights: validation")
        axes.plot(k[is_within_one_se], mean[is_within_one_se], linestyle="", **options)
        if "misses_sensitivity" in curve and (is_infeasible := curve.misses_sensitivity.to_numpy()).any():
            axes.plot(
                k[is_infeasible], mean[is_infeasible], "x", color=TEXT_COLOR, zorder=4, label="sensitivity too low"
            )
        if has_training:
            axes.fill_between(k, *self._compute_band(curve, "train_mean", "train_sd"), **band_style)
            line_style = "--" if len(k) > 1 else "_"
            axes.plot(
                k,
                curve.train_mean.to_numpy(),
                line_style,
                color=color,
                linewidth=1,
                label=f"{weights} weights: training",
            )

    def _draw_other_models(self, axes: Axes, candidates: DataFrame, k: np.ndarray) -> None:
        x = [0.9 * k.min(), 1.1 * k.max()]
        for row in candidates.itertuples():
            label = f"{self.format_legend_label(row.model)}: {format_score(row.mean)}"
            axes.plot(x, [row.mean] * 2, **style.get_model_style(row.model), linewidth=1, label=label)

    @property
    def caption(self) -> str:
        summary = self.summary
        n_folds = summary.split.n_folds * summary.split.n_repeats
        text = (
            f"Validation (solid) and training (dashed) {summary.get_score().label} of plain k-NN, with"
            f" {format_list(summary.grid.weights)} weights"
        )
        if n_folds > 1:
            text += f": mean ± 1 s.d. over {n_folds} folds"
        text += f". The {self.best_k_label} K is circled, and filled markers are within one standard error of the best."
        text += " A lower panel, where present, enlarges the validation curves near the best score."
        if len(summary.test.scores) > 1:
            text += " Horizontal lines are the validation scores of the other models."
        if summary.threshold.criterion.keys() - {"threshold"}:
            text += " The decision threshold is tuned separately for each point."
        if "min_sensitivity" in summary.threshold.criterion:
            text += " Any point marked × does not reach the required sensitivity."
        return (
            f"{text} Training scores (at most 1,000 rows) are optimistically biased for small K and for distance"
            " weights, since each row is its own nearest neighbor."
        )


class GeneralizationGapPlot(Plot):
    title = "Generalization gap"
    section = "lectures"

    def draw(self, table: DataFrame) -> Figure:
        summary = self.summary
        figure, (axes,) = style.create_subplots(height=3.1)
        score = summary.get_score()
        best = summary.selection.best_knn
        table = table[(table.scaling == best.scaling) & (table.metric == best.metric)]
        for weights, curve in table.groupby("weights", sort=False):
            options = _get_weights_style(weights, summary)
            options["marker"] = style.get_marker(options["marker"], len(curve))
            differences = -score.sign * curve.validation_minus_training.to_numpy()
            axes.plot(curve.k.to_numpy(), differences, **options, label=f"{weights} weights: validation")
        if not summary.nested:  # Each outer fold selects a different K.
            for row in table.dropna(subset="test_minus_training").itertuples():
                difference, low, high = -score.sign * np.array([row.test_minus_training, row.test_low, row.test_high])
                axes.vlines(row.k, low, high, color=TEXT_COLOR, linewidth=1)
                axes.plot(row.k, difference, "*", markersize=13, color=TEXT_COLOR, label=f"{row.weights} weights: test")
        axes.axhline(0, color=GRAY, linewidth=0.6)
        formula = "held-out − training" if score.sign < 0 else "training − held-out"
        axes.set_ylabel(f"{score.label}:\n{formula}")
        style.set_log_x_axis(axes, table.k, "K", 14)
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        metric = self.summary.selection.best_knn.metric
        text = f"How much worse plain k-NN ({metric} distance) scores on held-out rows than on its training rows."
        if "distance" in self.summary.grid.weights:
            text += (
                " With distance weights, each training row dominates its own prediction, so a large difference does"
                " not by itself indicate overfitting."
            )
        if not self.summary.nested:
            interval = ", with its 95% confidence interval" if self.summary.has_intervals else ""
            text += f" The star is the refitted model on the test set{interval}."
        return text


class BiasVariancePlot(DiagnosticPlot):
    title = "Bias–variance decomposition"
    section = "lectures"

    def draw(self, table: DataFrame) -> Figure:
        figure, (axes,) = style.create_subplots(height=3.2)
        columns = [column for column in _ERROR_COMPONENTS if column in table]
        labels, colors = zip(*(_ERROR_COMPONENTS[column] for column in columns), strict=True)
        k = table.k.to_numpy()
        axes.stackplot(k, table[columns].to_numpy().T, labels=labels, colors=colors, alpha=0.85)
        axes.plot(k, table.error.to_numpy(), "o-", color=TEXT_COLOR, linewidth=1, label="validation error ± 1 s.d.")
        axes.vlines(k, table.error - table.error_sd, table.error + table.error_sd, color=TEXT_COLOR, linewidth=0.8)
        axes.set_title(f"fitted on {table.training_rows.iloc[0]:,} rows")
        axes.set_ylabel("Brier score" if self.summary.target.classes else "MSE")
        style.set_log_x_axis(axes, k, "K", 14)
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        text = (
            "Plain k-NN with uniform weights. The variance is estimated from fits on two disjoint random halves of a"
            " fold's training rows, and the s.d. is over such splits. "
        )
        if self.summary.target.truth_column:
            text += (
                "The noise-free target is known, so bias² and noise are estimated separately. The three terms sum to"
                " the validation error, up to sampling error."
            )
        else:
            text += "The noise-free target is unknown, so bias² and noise cannot be separated."
        return text + format_step_note(self.summary) + self.format_sampling_note()


class LearningCurvePlot(DiagnosticPlot):
    title = "Learning curve"
    section = "lectures"

    @property
    def _has_training_curve(self) -> bool:
        """False if every training row predicts itself, because that perfect score would compress the y axis."""
        return self.summary.selection.best_knn.weights == "uniform" and self.summary.selection.best_knn.k != 1

    def draw(self, table: DataFrame) -> Figure:
        score = self.summary.get_score(get_diagnostic_score(self.summary.score))
        figure, (axes,) = style.create_subplots(height=3.1)
        sizes = table.training_rows.to_numpy()
        mean = table["mean"].to_numpy()
        low, high = style.compute_band(mean, 2 * table.standard_error.to_numpy(), score)
        axes.fill_between(sizes, low, high, color=COLORS[0], alpha=0.13, linewidth=0, label="± 2 standard errors")
        axes.plot(sizes, mean, "o-", color=COLORS[0], label="validation")
        if self._has_training_curve:
            axes.plot(sizes, table.train_mean.to_numpy(), "s--", color=COLORS[1], linewidth=1, label="training")
        axes.set_ylabel(style.format_score_label(score))
        style.set_log_x_axis(axes, sizes, "training rows", 12)
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        text = (
            f"Plain k-NN with {format_hyperparameters(summary.selection.best_knn)}, fitted on increasing subsets of a"
            " fold's training rows. If the validation score still improves at the largest size, more data is likely"
            " to help."
        )
        if self._has_training_curve:
            text += (
                f" The training score is computed on at most {resampling.MAX_CURVE_TRAINING_SCORE_ROWS} rows per fold."
            )
        if summary.split.time_column or summary.row_counts.non_test > resampling.MAX_CURVE_VALIDATION_ROWS:
            text += " Only some folds are used, so the last point may differ from the mean validation score."
        return text + format_step_note(summary)
