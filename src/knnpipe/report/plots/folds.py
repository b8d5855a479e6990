"""Figures of the cross-validation folds: their scores and their layout."""

import math

import numpy as np
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection.validation import MAX_FOLDS
from knnpipe.report import style
from knnpipe.report.plots.base import Plot
from knnpipe.report.style import COLORS, LIGHT_GRAY, MARKERS, TEXT_COLOR, format_label
from knnpipe.utils.formatting import format_score

_MAX_FOLD_TICKS = 12
_MAX_DUMMY_DISTANCE = 4  # As a multiple of the range of the other models' scores.
_PARTITION_COLORS = {"train": COLORS[5], "validation": COLORS[4], "held back": LIGHT_GRAY, "test": TEXT_COLOR}


class FoldScorePlot(Plot):
    title = "Validation score by fold"
    section = "choice"

    def is_informative(self, table: DataFrame) -> bool:
        """Return False for random folds, which add nothing to the report's model comparison."""
        return bool(self.summary.split.time_column or self.summary.split.has_predefined_folds)

    def draw(self, table: DataFrame) -> Figure:
        figure, (axes,) = style.create_subplots(height=3.0)
        folds = table.fold.unique()
        for index, (model, rows) in enumerate(table.groupby("model", sort=False)):
            label = f"{self.format_legend_label(model)}: mean {format_score(rows.value.mean())}"
            scores = rows.value.to_numpy()
            options = style.get_model_style(model)
            if model == "dummy" and _is_dummy_off_scale(table):
                label += " (off scale)"
                scores = scores * np.nan
            else:
                axes.axhline(rows.value.mean(), **options, linewidth=0.8)
            x = np.arange(len(rows)) + 0.07 * (index - 1.5)  # The offset keeps equal scores visible.
            axes.plot(x, scores, MARKERS[index % len(MARKERS)], markersize=6, color=options["color"], label=label)
        step = math.ceil(len(folds) / (_MAX_FOLD_TICKS // 2 if style.is_narrow() else _MAX_FOLD_TICKS))
        axes.set_xticks(range(0, len(folds), step), [format_label(fold, 10, 2) for fold in folds[::step]])
        axes.set(
            xlabel="fold", ylabel=style.format_score_label(self.summary.get_score()), xlim=(-0.5, len(folds) - 0.5)
        )
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        score = self.summary.get_score().label
        return f"The validation {score} of each model with its best hyperparameters. Lines are the means over folds."


def _is_dummy_off_scale(table: DataFrame) -> bool:
    """Return whether plotting the dummy's scores would make those of the other models indistinguishable."""
    others = table[table.model != "dummy"]
    distance = abs(table.value[table.model == "dummy"].mean() - others.value.mean())
    score_range = others.value.max() - others.value.min()
    return bool(others.model.nunique() > 1 and score_range > 0 and distance > _MAX_DUMMY_DISTANCE * score_range)


class SplitPlot(Plot):
    title = "Data splits"
    section = "choice"

    def is_informative(self, table: DataFrame) -> bool:
        return bool(self.summary.split.time_column or self.summary.nested)

    def draw(self, table: DataFrame) -> Figure:
        stages = list(table.stage.unique())
        figure, (axes,) = style.create_subplots(height=1.5 + 0.28 * len(stages))
        for partition, color in _PARTITION_COLORS.items():
            spans = table[table.part == partition]
            if spans.empty:
                continue
            y = [stages.index(stage) for stage in spans.stage]
            bars = axes.barh(y, spans.stop - spans.start, 0.75, spans.start, color=color)
            bars[0].set_label("test set, held out" if partition == "held back" else partition)
        axes.set_yticks(range(len(stages)), [format_label(stage, 22) for stage in stages])
        axes.set_xlabel("rows, in time order" if self.summary.split.time_column else "rows, sorted by fold")
        axes.set_xlim(0, table.stop.max())
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params("x", nbins=4)
        axes.invert_yaxis()
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        split = self.summary.split
        text = "Each bar is one split. The test set is held out until the models are refitted."
        if split.n_outer_folds:
            text = "Nested cross-validation: model selection runs within the training rows of each outer fold."
        if split.time_column:
            text += " In every fold, the training rows precede the held-out rows."
        if split.group_column:
            text += " No group is split between partitions."
        if split.n_repeats > 1 and not split.n_outer_folds:
            text += " The first repeat is shown."
        if (split.n_outer_folds or split.n_folds) > MAX_FOLDS:
            text += f" The first {MAX_FOLDS} folds are shown."
        return text
