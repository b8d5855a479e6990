"""Figures of a classifier's test predictions."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection.predictions import MAX_CURVES
from knnpipe.report import style
from knnpipe.report.plots.base import Plot
from knnpipe.report.style import COLORS, GRAY, Options, format_label
from knnpipe.utils.formatting import format_percent, format_score
lazy from knnpipe.report.wording import format_model_name, format_test_size, quote_name

_MAX_CLASSES = 30
_MAX_NARROW_CLASSES = 10
_MAX_UNROTATED_CHARACTERS = 24  # Longer tick labels overlap unless they are rotated.
_WHITE_TEXT_FRACTION = 0.6  # Cells above this fraction are too dark for black text.

_NEAR_PERFECT_AUC = 0.99
_LINE_STYLES = ("-", "--", "-.", ":")

_PROBABILITY_TICKS = (0, 0.05, 0.2, 0.5, 0.8, 0.95, 1)
_MIN_COUNT_SPACING = 0.07  # Between the bins' row counts, as a fraction of the x axis.


class ConfusionMatrixPlot(Plot):
    title = "Confusion matrix"
    section = "test"

    def draw(self, table: DataFrame) -> Figure:
        return draw_confusion_matrix(table, self.summary.target.classes)

    @property
    def caption(self) -> str:
        return f"The {format_test_size(self.summary)}. Shading is normalized by actual class. Empty cells are 0."


def draw_confusion_matrix(table: DataFrame, all_classes: list[str]) -> Figure:
    """Return the figure of the table ``confusion``."""
    classes = _select_classes(table, all_classes)
    n_classes = len(classes)
    figure, (axes,) = style.create_subplots(height=min(2.4 + (0.3 if style.is_narrow() else 0.18) * n_classes, 7))
    labels = [format_label(name, 18, 2) if n_classes <= 6 else format_label(name, 28, 1) for name in classes]
    rotation: Options = {}
    if sum(map(len, labels)) > _MAX_UNROTATED_CHARACTERS and max(map(len, labels)) > 2:
        rotation = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    _draw_cells(axes, table, classes)
    axes.set_xticks(range(n_classes), labels, **rotation)
    axes.set_yticks(range(n_classes), labels)
    title = style.get_model_label(table.model.iloc[0], is_classification=True)
    if n_classes < len(all_classes):
        title += f":\nthe {n_classes} classes with most errors"
    axes.set(xlabel="predicted", ylabel="actual", title=title)
    axes.grid(False)
    axes.spines[:].set_visible(True)
    return figure


def _select_classes(table: DataFrame, all_classes: list[str]) -> list[str]:
    """Return the classes with the most errors, in their original order."""
    error_counts = table[table.actual != table.predicted].groupby("actual").rows.sum()
    max_classes = _MAX_NARROW_CLASSES if style.is_narrow() else _MAX_CLASSES
    selected = set(sorted(all_classes, key=lambda name: -error_counts.get(name, 0))[:max_classes])
    return [name for name in all_classes if name in selected]


def _draw_cells(axes: Axes, table: DataFrame, classes: list[str]) -> None:
    n_classes = len(classes)
    indices = {name: index for index, name in enumerate(classes)}
    fractions = np.zeros((n_classes, n_classes))
    class_counts = table.groupby("actual").rows.sum()
    font_size = "medium" if n_classes <= (5 if style.is_narrow() else 12) else "x-small"
    options: Options = {"fontsize": font_size, "in_layout": False, "ha": "center", "va": "center"}
    for actual, predicted, count in zip(table.actual, table.predicted, table.rows, strict=True):
        if actual in indices and predicted in indices:
            fraction = fractions[indices[actual], indices[predicted]] = count / class_counts[actual]
            color = "white" if fraction > _WHITE_TEXT_FRACTION else "black"
            text = _format_cell(count, fraction, n_classes)
            axes.text(indices[predicted], indices[actual], text, color=color, **options)
    axes.imshow(fractions, "Blues", vmin=0, vmax=1, interpolation="none")


def _format_cell(count: int, fraction: float, n_classes: int) -> str:
    if n_classes <= 5:
        return f"{count:,}\n{format_percent(fraction)}"
    return f"{count}" if count < 10_000 else f"{count / 1000:.0f}k"


class RocPlot(Plot):
    title = "ROC and precision-recall curves"
    section = "test"

    def is_informative(self, table: DataFrame) -> bool:
        """Return False if all curves overlap in the top left corner."""
        curves = set(zip(table.model, table["class"], strict=True))
        return any(
            scores["roc_auc"] is not None and scores["roc_auc"] < _NEAR_PERFECT_AUC
            for scores in self.summary.test.per_class
            if (scores["model"], scores["class"]) in curves and scores["model"] != "dummy"
        )

    def draw(self, table: DataFrame) -> Figure:
        summary = self.summary
        figure, (left, right) = style.create_subplots(1, 2, 4.0)
        class_scores = {(scores["model"], scores["class"]): scores for scores in summary.test.per_class}
        left.plot([0, 1], [0, 1], color=GRAY, linewidth=0.5)
        for index, ((model, class_name), curve) in enumerate(table.groupby(["model", "class"], sort=False)):
            # The dummy's curve is the diagonal, and a class with no test rows has none.
            if model == "dummy" or curve.sensitivity.isna().all():
                continue
            if summary.target.positive_class:
                options = style.get_model_style(model)
                label = self.format_legend_label(model)
            else:
                options = {"color": COLORS[index], "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}
                label = format_label(class_name, 18)
            scores = class_scores[model, class_name]
            label = style.escape_legend_label(f"{label}: AUC {format_score(scores['roc_auc'])}")
            low, high = summary.all_intervals[model]["roc_auc"]
            if summary.target.positive_class and low is not None and not style.is_narrow():
                label += f" ({format_score(low)} to {format_score(high)})"
            sensitivity = [0, *curve.sensitivity]
            left.plot([0, *curve.false_positive_rate], sensitivity, **options, label=label)
            right.plot(sensitivity, [curve.precision.iloc[0], *curve.precision], **options, drawstyle="steps-pre")
            if None not in (scores["sensitivity"], scores["specificity"]):
                marker: Options = {"color": options["color"], "markersize": 7, "markeredgecolor": "white", "zorder": 5}
                left.plot(1 - scores["specificity"], scores["sensitivity"], "o", **marker)
                right.plot(scores["sensitivity"], scores["precision"], "o", **marker)
        limits = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
        left.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity", **limits)
        right.set(title="precision-recall", xlabel="recall (sensitivity)", ylabel="precision", **limits)
        style.add_legend(figure, 2)
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        text = "Computed on the test set. Each dot is the model's operating point."
        if summary.target.positive_class:
            positive_class = quote_name(summary.target.positive_class)
            return f"{text} The positive class is {positive_class}. Ranges in the legend are 95% confidence intervals."
        text += f" The curves are one-vs-rest, for {format_model_name(summary, summary.test.plotted_model)}"
        if len(summary.target.classes) > MAX_CURVES:
            text += f" and the {MAX_CURVES} classes with the lowest AUC"
        return f"{text}. The predicted class depends on all classes' probabilities, so a dot can lie off its curve."


class CalibrationPlot(Plot):
    title = "Calibration curve"
    section = "test"

    def is_informative(self, table: DataFrame) -> bool:
        return len(table) > 1

    def draw(self, table: DataFrame) -> Figure:
        return draw_calibration(table, self.summary.target.positive_class)

    @property
    def caption(self) -> str:
        return format_calibration_caption(self.summary.target.positive_class)


def draw_calibration(table: DataFrame, positive_class: str | None) -> Figure:
    """Return the figure of the table ``calibration``."""
    model = table.model.iloc[0]
    figure, (axes,) = style.create_subplots(height=3.8)
    axes.set_xscale("function", functions=(_apply_arcsine, _invert_arcsine))
    axes.set_yscale("function", functions=(_apply_arcsine, _invert_arcsine))
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.6)
    color = style.get_model_style(model)["color"]
    axes.vlines(table.predicted, table.low, table.high, color=color, linewidth=1, clip_on=False)
    axes.plot(table.predicted.to_numpy(), table.observed.to_numpy(), "o", color=color, clip_on=False)
    positions = _spread_positions(_apply_arcsine(table.predicted.to_numpy()) / _apply_arcsine(np.ones(1)))
    options: Options = {"fontsize": "small", "ha": "center", "va": "bottom", "rotation": 90 * style.is_narrow()}
    for position, count in zip(positions, table.rows, strict=True):
        axes.text(position, 1.03, f"{count:,}", transform=axes.transAxes, **options)
    event = f"P({format_label(positive_class, 20)})" if positive_class else "P(most probable class)"
    tick_labels = [f"{tick:g}" for tick in _PROBABILITY_TICKS]
    axes.set_xticks(_PROBABILITY_TICKS, tick_labels)
    axes.set_yticks(_PROBABILITY_TICKS, tick_labels)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=f"predicted {event}", ylabel="observed frequency")
    slope, ratio = map(format_score, table[["slope", "observed_to_expected"]].iloc[0])
    label = style.get_model_label(model, is_classification=True)
    figure.suptitle(f"{label}: slope {slope}, O/E {ratio}", fontsize="medium")
    return figure


def _spread_positions(positions: np.ndarray) -> np.ndarray:
    """Shift ascending ``positions`` in [0, 1] so that consecutive ones are at least `_MIN_COUNT_SPACING` apart."""
    offsets = _MIN_COUNT_SPACING * np.arange(len(positions))
    return np.asarray(np.maximum.accumulate(positions - offsets).clip(max=1 - offsets[-1]) + offsets)


def format_calibration_caption(positive_class: str | None) -> str:
    event = quote_name(positive_class) if positive_class else "their most probable class"
    return (
        f"Test rows, binned by the predicted probability of {event}, with each bin's row count at the top. Bars are 95%"
        " Wilson intervals, which assume independent rows. Both axes have an arcsine scale, and the diagonal is perfect"
        " calibration. A calibration slope below 1 indicates overconfidence. O/E is the ratio of observed to expected"
        " counts."
    )


def _apply_arcsine(proportion: np.ndarray) -> np.ndarray:
    """Apply the variance-stabilizing transform of a proportion, which also separates the bins near 0 and 1."""
    return np.arcsin(np.sqrt(np.clip(proportion, 0, 1)))


def _invert_arcsine(angle: np.ndarray) -> np.ndarray:
    return np.sin(angle) ** 2
