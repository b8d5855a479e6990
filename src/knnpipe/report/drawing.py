"""Draw a figure from its table, and render it to image formats."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import pandas as pd
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from PIL import Image

from knnpipe.config.experiment import FigureStyle, parse_inches
from knnpipe.report import style
from knnpipe.report.plots import FIGURES
from knnpipe.report.summary import Summary
from knnpipe.utils.storage import expand_path

_rc_params_lock = threading.Lock()  # rcParams are global, so only one thread may draw at a time.
PHONE_WIDTH = "3.7in"
# Omitting dates and versions makes the files reproducible.
_SAVE_OPTIONS: dict[str, style.Options] = {
    "svg": {"metadata": dict.fromkeys(["Date", "Creator", "Format", "Type"])},
    "pdf": {"metadata": {"CreationDate": None}},
}


@contextmanager
def _use_style(figure_style: FigureStyle, text: str = "") -> Iterator[None]:
    """Activate the rcParams of ``figure_style``, with fallback fonts if the characters of ``text`` need them."""
    needs_fallback_fonts = not style.get_default_font_characters().issuperset(text)
    width = parse_inches(figure_style.width) if figure_style.width else style.DEFAULT_WIDTH
    style_sheets = [str(expand_path(figure_style.style))] if figure_style.style else []
    with (
        _rc_params_lock,
        matplotlib.style.context(["default", style.get_default_rc_params(needs_fallback_fonts, width), *style_sheets]),
        matplotlib.rc_context(style.get_fixed_rc_params(width)),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        yield


def draw_figure(name: str, table: pd.DataFrame, summary: Summary, figure_style: FigureStyle) -> Figure:
    """Draw ``FIGURES[name]`` from its table."""
    names = [summary.target.name, *summary.features.names, *summary.target.classes, summary.split.time_column or ""]
    return draw_table(FIGURES[name](summary).draw, table, names, figure_style)


def draw_table(
    draw: Callable[[pd.DataFrame], Figure], table: pd.DataFrame, names: Sequence[str], figure_style: FigureStyle
) -> Figure:
    """Call ``draw`` with fonts for the text of ``table`` and ``names``, and fix the figure's layout and colors."""
    labels = set(table.select_dtypes(exclude="number").to_numpy().ravel())
    with _use_style(figure_style, "".join(map(str, [*names, *labels]))):
        figure = draw(table)
        for axes in figure.axes:
            style.abbreviate_large_ticks(axes)
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)  # Otherwise, saving each format would repeat the layout.
        lines = [line for axes in figure.axes for line in axes.lines]
        for line in lines + [line for legend in figure.legends for line in legend.get_lines()]:
            # A line resolves a color such as "C0" only when it is saved, when another style may be active.
            line.set_color(to_rgba(line.get_color()))
        return figure


def render_figure(figure: Figure, formats: Sequence[str], figure_style: FigureStyle) -> dict[str, bytes]:
    """Return the file content for each extension in ``formats``."""
    images = {}
    with _use_style(figure_style):  # Each text keeps the fonts that were active when it was drawn.
        for extension in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=extension, dpi=figure_style.dpi, **_SAVE_OPTIONS.get(extension, {}))
            images[extension] = _flatten_tiff(buffer, figure_style.dpi) if extension == "tiff" else buffer.getvalue()
    return images


def render_narrow_svg(name: str, table: pd.DataFrame, summary: Summary, figure_style: FigureStyle) -> bytes:
    """Return the figure redrawn at a phone's width, or no bytes if the report omits it."""
    if not FIGURES[name](summary).is_informative(table):
        return b""
    figure_style = figure_style._replace(width=PHONE_WIDTH)
    return render_figure(draw_figure(name, table, summary, figure_style), ["svg"], figure_style)["svg"]


def _flatten_tiff(content: io.BytesIO, dpi: int) -> bytes:
    """Remove the alpha channel, which journals reject."""
    image = Image.open(content)
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    buffer = io.BytesIO()
    background.save(buffer, "tiff", compression="tiff_lzw", dpi=(dpi, dpi))
    return buffer.getvalue()
