"""Figures of feature importance, coefficients and partial dependence."""

import math

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection import resampling
from knnpipe.inspection.diagnostics import MAX_WEIGHTED_FEATURES, get_diagnostic_score, get_importance_model
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.report import style
from knnpipe.report.plots.base import DiagnosticPlot, Plot
from knnpipe.report.plots.forecasts import format_step_note
from knnpipe.report.style import COLORS, GRAY, MARKERS, TEXT_COLOR, format_label
from knnpipe.utils.formatting import format_number
lazy from knnpipe.report.wording import format_model_name, quote_name

_MAX_IMPORTANCE_BARS = 15
_MAX_COEFFICIENT_TERMS = 20
_MAX_COEFFICIENT_CLASSES = 6
_MIN_SHRINKAGE = 0.01  # Below this factor, partial dependence is flat.
_MAX_COLUMNS = 4


def _create_row_axes(labels: list[str], margin: float = 1.1) -> tuple[Figure, Axes, np.ndarray]:
    """Return a figure with one row per label and a line at x = 0, its axes, and the rows' positions."""
    figure, (axes,) = style.create_subplots(height=margin + style.ROW_HEIGHT * style.compute_row_positions(labels)[1])
    axes.axvline(0, color=GRAY, linewidth=0.6)
    axes.locator_params("x", nbins=3 if style.is_narrow() else 5)
    return figure, axes, style.set_row_axis(axes, labels)


class PermutationImportancePlot(DiagnosticPlot):
    title = "Permutation importance"
    section = "features"

    def draw(self, table: DataFrame) -> Figure:
        table = table.sort_values("loss", ascending=False, kind="stable").head(_MAX_IMPORTANCE_BARS)
        figure, axes, y = _create_row_axes([format_label(name, 36) for name in table.feature])
        error_bars = {"linewidth": 0.8, "ecolor": TEXT_COLOR}
        axes.barh(y, table.loss.fillna(0), 0.7, xerr=table.sd.fillna(0), color=COLORS[0], error_kw=error_bars)
        score = self.summary.get_score(get_diagnostic_score(self.summary.score))
        axes.set_xlabel(f"{'decrease' if score.sign > 0 else 'increase'} in {score.label}")
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        selected = summary.selection.selected_model
        model = get_importance_model(selected, summary.selection.best_neighbor_model)
        name = format_model_name(summary, model)
        label = summary.get_score(get_diagnostic_score(summary.score)).label
        text = (
            f"How much the validation {label} of {name} worsens when one feature is permuted: mean ± 1 s.d. over"
            " permutations, pooled over the folds that were used (only the last for learned k-NN or time-ordered data)."
            " Correlated features can each appear unimportant."
        )
        if model == LEARNED and (summary.selection.best_candidates[model].k or 0) > resampling.MAX_LEARNED_K:
            text += f" To limit run time, it is computed with K = {resampling.MAX_LEARNED_K}."
        if model != selected:
            text = (
                f"The selected model is the dummy, which learns nothing from the features, so {name} is shown. {text}"
            )
        if summary.forecast.is_enabled:
            text += " All lags of a column are permuted together."
        if len(summary.features.names) > resampling.MAX_UNGROUPED_FEATURES:
            text += " A label of the form “first … last” is a range of columns that are permuted together."
        if len(summary.features.names) > _MAX_IMPORTANCE_BARS or summary.forecast.is_enabled:
            text += f" At most the top {_MAX_IMPORTANCE_BARS} are shown."
        return text + format_step_note(summary) + self.format_sampling_note(model)


class CoefficientPlot(Plot):
    """The largest coefficients of the linear model. Its table exists only if that model is selected."""

    title = "Coefficients of the linear model"
    section = "features"

    def draw(self, table: DataFrame) -> Figure:
        n_classes = table["class"].nunique()
        table = table.head(_MAX_COEFFICIENT_TERMS * n_classes)  # Each term has one row per class.
        labels = [
            format_label(f"{term.feature}: {term.level} vs. {term.reference}" if term.level else term.feature, 44)
            for term in table[::n_classes].itertuples()
        ]
        figure, axes, y = _create_row_axes(labels, 1.1 if n_classes == 1 else 1.7)
        if n_classes == 1:
            bars = axes.barh(y, table.coefficient, 0.7, color=COLORS[0])
            axes.bar_label(bars, [format_number(value, 3) for value in table.coefficient], padding=2, fontsize="small")
            axes.use_sticky_edges = False
            axes.margins(x=0.4 if style.is_narrow() else 0.12)
        else:
            largest = table.coefficient.abs().groupby(table["class"]).max().nlargest(_MAX_COEFFICIENT_CLASSES)
            for index, (name, rows) in enumerate(table[table["class"].isin(largest.index)].groupby("class")):
                label = style.escape_legend_label(format_label(name, 20))
                axes.plot(rows.coefficient.to_numpy(), y, MARKERS[index], color=COLORS[index], label=label)
            axes.grid(axis="y", linewidth=0.3)
            style.add_legend(figure, _MAX_COEFFICIENT_CLASSES)
        target = self.summary.target
        unit = "log odds" if target.positive_class else "logit" if target.classes else target.name
        axes.set_xlabel(format_label(f"change in {unit}", 44))
        return figure

    @property
    def caption(self) -> str:
        summary, target = self.summary, self.summary.target
        output = f"the predicted {quote_name(target.name)}"
        if target.positive_class:
            output = f"the log odds of {quote_name(target.positive_class)}"
        elif target.classes:
            output = "each class's logit, centered over the classes,"
        text = (
            f"The change in {output} per standard deviation of a numeric feature, or for a level versus the most"
            " frequent level, with the other features held fixed."
        )
        if target.positive_class:
            text += " The odds ratio is exp(coefficient)."
        if summary.features.high_cardinality or any(column.type_name == "text" for column in summary.features.columns):
            text += " An “encoding” is a target encoding or a text topic, so only its magnitude is interpretable."
        text += f" At most the {_MAX_COEFFICIENT_TERMS} largest terms are shown"
        if len(target.classes) > _MAX_COEFFICIENT_CLASSES:
            text += f", for the {_MAX_COEFFICIENT_CLASSES} classes with the largest coefficients"
        return (
            f"{text}. The CSV table also has the coefficients per original unit. They are L2-regularized, and are not"
            f" causal effects.{format_step_note(summary)}"
        )


class FeatureWeightPlot(Plot):
    """The learned model's feature weights, and the partial dependence of its base prediction."""

    title = "Feature weights and partial dependence of the learned k-NN"
    section = "features"

    def is_informative(self, table: DataFrame) -> bool:
        return self.summary.selection.best_neighbor_model == LEARNED and table.feature.nunique() > 1

    @property
    def _has_constant_base(self) -> bool:
        return (self.summary.fit.shrinkage or 0) < _MIN_SHRINKAGE

    def draw(self, table: DataFrame) -> Figure:
        positive_class = self.summary.target.positive_class
        weights = table.drop_duplicates("feature").head(MAX_WEIGHTED_FEATURES)
        curves = table[table.guess.notna() & (not self._has_constant_base)].groupby("feature", sort=False)
        n_columns = min(max(curves.ngroups, 1), 2 if style.is_narrow() else _MAX_COLUMNS)
        n_rows = math.ceil(curves.ngroups / n_columns)
        labels = [format_label(name, 30) for name in weights.feature]
        bars_height = 0.8 + style.ROW_HEIGHT * style.compute_row_positions(labels)[1]
        curves_height = (2.0 if style.is_narrow() else 1.7) * n_rows
        figure, (placeholder,) = style.create_subplots(height=bars_height + curves_height)
        placeholder.remove()
        upper, lower = np.array(figure.subfigures(2, 1, height_ratios=[bars_height, curves_height or 0.01]))
        self._draw_weights(upper.subplots(), weights, labels)
        if not n_rows:
            return figure
        grid = list(lower.subplots(n_rows, n_columns, sharey=True, squeeze=False).flat)
        for axes, (feature, curve) in zip(grid, curves, strict=False):
            self._draw_partial_dependence(axes, curve)
            axes.set_xlabel(format_label(feature, 20))
            if self.summary.target.classes and not positive_class:
                axes.set_title(f"P({format_label(curve['class'].iloc[0], 16)})")
        for axes in grid[curves.ngroups :]:
            axes.set_visible(False)
        for axes in grid[::n_columns]:
            axes.set_ylabel(f"P({format_label(positive_class, 14)})" if positive_class else "base prediction")
        return figure

    def _draw_weights(self, axes: Axes, weights: DataFrame, labels: list[str]) -> None:
        y = style.set_row_axis(axes, labels)
        color = style.get_model_style(LEARNED)["color"]
        if self._has_constant_base:
            axes.barh(y, weights.distance_share, 0.6, color=color)
        else:
            axes.barh(y - 0.2, weights.distance_share, 0.4, color=color, label="learned distance")
            axes.barh(y + 0.2, weights.guess_share, 0.4, color=GRAY, label="additive model")
            axes.legend(loc="lower right")
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
        axes.set_xlabel("relative weight")

    @staticmethod
    def _draw_partial_dependence(axes: Axes, curve: DataFrame) -> None:
        if curve.value.notna().all():
            axes.plot(curve.value, curve.guess, "-" if len(curve) > 8 else "o-", color=GRAY)
            axes.locator_params("x", nbins=2, steps=[1, 2, 4, 5, 10])
            return
        axes.plot(range(len(curve)), curve.guess, "o", color=GRAY)
        labels = [format_label(level, 20, 1) for level in curve.level]
        axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize="small")
        axes.margins(x=0.15)

    @property
    def caption(self) -> str:
        summary = self.summary
        if self._has_constant_base:
            return (
                "The features with the largest relative weights in the learned distance. The additive model is not"
                " shown, because shrinkage made the base prediction practically constant."
            )
        text = (
            "Top: each feature's relative weight (the s.d. of its contribution, normalized to sum to 1) in the learned"
            " distance and in the additive model"
        )
        if summary.features.count > MAX_WEIGHTED_FEATURES:
            text += f", for the top {MAX_WEIGHTED_FEATURES} features"
        text += ". Bottom: the partial dependence of the base prediction"
        if summary.target.classes and not summary.target.positive_class:
            text += ", for the class whose probability varies most"
        shrinkage = format_number(summary.fit.shrinkage or 0, 3)
        return (
            f"{text}, after shrinkage toward the mean (factor {shrinkage}, where 1 is no shrinkage and 0 gives a"
            " constant). It excludes the neighbors' correction. A categorical feature shows its most frequent levels"
            " in a sample. These are not causal effects."
        )
