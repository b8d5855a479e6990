"""Figures of plain k-NN in one or two dimensions."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import ListedColormap, to_rgba
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Circle, Polygon
lazy from pandas import DataFrame

from knnpipe.inspection import geometry
from knnpipe.report import style
from knnpipe.report.plots.base import DiagnosticPlot
from knnpipe.report.style import COLORS, GRAY, MARKERS, TEXT_COLOR, Options, format_label
from knnpipe.report.summary import Summary


class GeometryPlot(DiagnosticPlot):
    section = "lectures"

    def _format_k_title(self, k: int) -> str:
        return f"K = {k} ({self.best_k_label})" if k == self.summary.selection.best_knn.k else f"K = {k}"

    def _format_sample_size(self, max_rows: int) -> str:
        return f"a sample of {max_rows:,}" if self.summary.row_counts.non_test > max_rows else "all"


class FittedCurvePlot(GeometryPlot):
    title = "Fitted curves by K"

    def draw(self, table: DataFrame) -> Figure:
        summary = self.summary
        points = table.loc[table.series == "rows", ["x", "y"]].to_numpy().T
        linear_fit = table.loc[table.series == "linear", ["x", "y"]].to_numpy().T
        linear_label = self.format_legend_label("linear")
        k_values = table.k[table.k > 0].unique()
        figure, grid = style.create_subplots(len(k_values), 1, 0.9 + 1.9 * len(k_values), sharex=True, sharey=True)
        y_label = format_label(summary.target.name, 22)
        if summary.target.classes:
            largest_class = summary.target.classes[np.argmax(summary.target.class_counts)]
            y_label = f"P({format_label(summary.target.positive_class or largest_class, 18)})"
        for axes, k in zip(grid, k_values, strict=True):
            axes.plot(*points, "o", color=GRAY, alpha=0.35, markersize=3, markeredgewidth=0, label="training rows")
            for index, (weights, curve) in enumerate(table[table.k == k].groupby("series", sort=False)):
                options: Options = {"color": COLORS[index], "linewidth": 0.8 if index else 2, "zorder": 4 - index}
                axes.plot(curve.x.to_numpy(), curve.y.to_numpy(), **options, label=f"{weights} weights")
            if linear_fit.size:
                axes.plot(*linear_fit, **style.get_model_style("linear"), linewidth=1.2, zorder=5, label=linear_label)
            axes.set(title=self._format_k_title(k), ylabel=y_label)
        grid[-1].set_xlabel(format_label(summary.features.plot_axes[0], 60))
        style.add_legend(figure)
        return figure

    @property
    def caption(self) -> str:
        return (
            f"Plain k-NN fitted on {self._format_sample_size(geometry.MAX_CURVE_ROWS)} non-test rows, of which at most"
            f" {geometry.MAX_CURVE_POINTS} are drawn. A small K has high variance (overfitting), and a large K high"
            " bias (underfitting). With distance weights, the curve follows the nearest training targets."
        )


class DecisionRegionPlot(GeometryPlot):
    title = "Decision boundaries by K"

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        if not summary.target.classes:
            self.title = "Prediction surface by K"

    def draw(self, table: DataFrame) -> Figure:
        summary = self.summary
        points = table[table.kind == "row"]
        mesh = table[table.kind == "grid"]
        k_columns = [name for name in table.columns if name.startswith("k=")]
        actual = points[k_columns[0]]
        figure, grid = style.create_subplots(1, len(k_columns), 3.6, sharex=True, sharey=True)
        extent = mesh.x.min(), mesh.x.max(), mesh.y.min(), mesh.y.max()
        colors: Options = {"cmap": "viridis", "vmin": actual.min(), "vmax": actual.max()}
        if summary.target.classes:
            colormap = ListedColormap([to_rgba(color) for color in COLORS[: len(summary.target.classes)]])
            colors = {"cmap": colormap, "vmin": -0.5, "vmax": len(summary.target.classes) - 0.5, "alpha": 0.35}
        x_name, y_name = summary.features.plot_axes or ["principal component 1", "principal component 2"]
        marker: Options = {"markersize": 3.5, "markeredgewidth": 0.3, "markeredgecolor": "white"}
        for axes, column in zip(grid, k_columns, strict=True):
            regions = mesh[column].to_numpy().reshape(geometry.REGION_GRID_SIZE, -1)
            image = axes.imshow(regions, origin="lower", extent=extent, aspect="auto", interpolation="none", **colors)
            for index, class_name in enumerate(summary.target.classes):
                x, y = points.loc[actual == index, ["x", "y"]].to_numpy().T
                label = style.escape_legend_label(format_label(class_name, 20))
                axes.plot(x, y, MARKERS[index], color=COLORS[index], **marker, label=label)
            k = int(column.removeprefix("k="))
            axes.set_title(self._format_k_title(k) if summary.features.plot_axes else f"K = {k}")
            axes.set(xlabel=format_label(x_name, 26), ylabel=format_label(y_name, 30), xlim=extent[:2], ylim=extent[2:])
            axes.locator_params(nbins=4)
            axes.grid(False)
            axes.label_outer()
        if summary.target.classes:
            style.add_legend(figure)
        else:
            figure.colorbar(image, ax=grid, label=f"predicted {format_label(summary.target.name, 20)}")
        return figure

    @property
    def caption(self) -> str:
        summary = self.summary
        sample = self._format_sample_size(geometry.MAX_REGION_ROWS)
        rows = "rows" if summary.nested else "non-test rows"
        text = f"Color is the prediction of plain k-NN at each point, fitted on {sample} {rows}"
        if summary.target.classes:
            text += ". Markers are a sample of those rows, with the same maximum count per class"
        if summary.features.plot_axes:
            return f"{text}. Hyperparameters other than K have their best values."
        return (
            f"{text}. It uses l2 distance on the first two principal components of the encoded features, so it"
            " illustrates the effect of K and is not the model that was tested."
        )


class NearestPointPlot(GeometryPlot):
    title = "Nearest neighbor by metric"

    def draw(self, table: DataFrame) -> Figure:
        figure, grid = style.create_subplots(1, 3, 3.1, sharex=True, sharey=True)
        references = table[table.role == "row"]
        points = {row.role: np.array([row.x, row.y]) for row in table.itertuples()}
        wedge_radius = 4 * np.abs(table[["x", "y"]].to_numpy()).max()
        x_label, y_label = (format_label(name, 24) for name in self.summary.features.plot_axes)
        for axes, metric in zip(grid, geometry.COMPARED_METRICS, strict=True):
            _draw_ball(axes, metric, points["query"], points[metric], wedge_radius)
            axes.plot(0, 0, "+", color=TEXT_COLOR, markersize=7, label="origin")
            axes.plot(references.x.to_numpy(), references.y.to_numpy(), "o", color=GRAY, label="training rows")
            axes.plot(*points[metric], "s", color=COLORS[0], markersize=7, label="nearest neighbor")
            axes.plot(*points["query"], "*", color=COLORS[1], markersize=11, label="query")
            axes.set(title=metric, xlabel=x_label, ylabel=y_label, aspect="equal")
            axes.label_outer()
        style.add_legend(figure, 5)
        return figure

    @property
    def caption(self) -> str:
        return (
            "One query and 12 training rows, unscaled. The shaded region is closer to the query than its nearest"
            " neighbor is: a diamond for l1, a circle for l2, and a cone from the origin for cosine distance."
        )


def _draw_ball(axes: Axes, metric: str, query: np.ndarray, nearest: np.ndarray, wedge_radius: float) -> None:
    """Shade the points that are closer to ``query`` than ``nearest`` is. Under cosine, the region is unbounded."""
    options: Options = {"color": COLORS[0], "alpha": 0.2, "label": "closer than the nearest neighbor"}
    if metric == "l1":
        vertices = np.abs(nearest - query).sum() * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
        axes.add_patch(Polygon(query + vertices, **options))
    elif metric == "l2":
        axes.add_patch(Circle((query[0], query[1]), float(np.hypot(*(nearest - query))), **options))
    else:
        query_angle = np.arctan2(query[1], query[0])
        nearest_angle = np.arctan2(nearest[1], nearest[0])
        angles = nearest_angle, 2 * query_angle - nearest_angle
        corners = [(wedge_radius * np.cos(angle), wedge_radius * np.sin(angle)) for angle in angles]
        axes.add_artist(Polygon([(0, 0), *corners], **options))
