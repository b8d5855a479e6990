"""Colors, matplotlib settings and layout helpers that all figures share."""

import re
from collections.abc import Iterable
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import numpy as np
lazy import matplotlib
lazy from cycler import cycler
lazy from matplotlib import font_manager
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import ScalarFormatter

from knnpipe.errors import shorten_text
from knnpipe.models import get_model_info
from knnpipe.scoring.scores import Score
from knnpipe.utils.formatting import format_number

type Options = dict[str, Any]  # Keyword arguments of a matplotlib call.
# The Okabe-Ito palette, which is safe for color blindness. Markers and line styles differ too.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
# Figures refer to the color cycle by index, so that a user's style sheet can replace the colors.
COLORS = tuple(f"C{index}" for index in range(len(_PALETTE)))
TEXT_COLOR = f"C{len(_PALETTE)}"
GRAY = "#777777"
LIGHT_GRAY = "#d9d9d9"
MARKERS = "os^DvP*X"
DEFAULT_WIDTH = 7.6  # Inches, as are the next two.
_DEFAULT_HEIGHT = 3.4
_NARROW_WIDTH = 5.0  # A narrower figure is laid out for a phone or a single journal column.
_MIN_SCALE = 0.85
_NARROW_SCALE = 0.8
_MAX_NARROW_LABEL_WIDTH = 22  # In characters.
ROW_HEIGHT = 0.24  # Inches per row of a categorical y axis.
_EXTRA_LINE_HEIGHT = 0.75  # Of each further line of a wrapped label, in rows.
_MAX_MARKERS = 30  # More would hide the line.
_TICK_SUFFIXES = {1: "", 1e6: " M", 1e9: " bn"}
_DEFAULT_FONT = "DejaVu Sans"  # It is bundled with matplotlib.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
)


@cache
def get_default_font_characters() -> frozenset[str]:
    """Return the characters for which the default font has a glyph."""
    return frozenset(map(chr, font_manager.get_font(font_manager.findfont(_DEFAULT_FONT)).get_charmap()))


@cache
def get_default_rc_params(needs_fallback_fonts: bool, width: float) -> dict[Any, Any]:
    """Return the rcParams that a user's style sheet may override. Fallback fonts slow down all text rendering."""
    installed = {font.name for font in font_manager.fontManager.ttflist if needs_fallback_fonts}
    scale = _NARROW_SCALE if width < _NARROW_WIDTH else min(max(width / DEFAULT_WIDTH, _MIN_SCALE), 1)
    return {
        "font.family": [_DEFAULT_FONT, *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"],
        "font.size": 9.5 * scale,
        "axes.titlesize": "medium",
        "axes.titley": 1.0,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GRAY,
        "axes.formatter.useoffset": False,
        "axes.formatter.limits": (-8, 13),
        "axes.prop_cycle": cycler(color=_PALETTE),
        "legend.frameon": False,
        "legend.columnspacing": 1.2,
        "lines.linewidth": 1.5 * scale,
        "lines.markersize": 4 * scale,
        "date.converter": "concise",
        "text.hinting": "no_hinting",  # Makes the width of text independent of the resolution.
        "figure.constrained_layout.w_pad": 0.06,
        "svg.fonttype": "none",  # Text stays searchable, and the browser supplies missing glyphs.
        "pdf.fonttype": 42,  # TrueType, because journals reject Type 3 fonts.
    }


def get_fixed_rc_params(width: float) -> dict[Any, Any]:
    """Return the rcParams that override any style sheet. Call this while the style sheet is active."""
    colors = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", _PALETTE)
    return {
        "axes.prop_cycle": cycler(color=[*islice(cycle(colors), len(COLORS)), matplotlib.rcParams["text.color"]]),
        "figure.figsize": (width, _DEFAULT_HEIGHT),
        "savefig.bbox": "standard",
        "text.parse_math": False,  # Column names must not be parsed as markup.
        "text.usetex": False,
        "svg.hashsalt": "knnpipe",
    }


def is_narrow() -> bool:
    """Return whether the active figure width calls for the single-column layout."""
    return bool(matplotlib.rcParams["figure.figsize"][0] < _NARROW_WIDTH)


def create_subplots(
    n_rows: int = 1, n_columns: int = 1, height: float = _DEFAULT_HEIGHT, can_stack: bool = True, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order. ``height`` is in inches at the default width.

    If ``can_stack`` is true, a narrow figure has one column. ``options`` are passed to `Figure.subplots`.
    """
    width = matplotlib.rcParams["figure.figsize"][0]
    if not is_narrow():
        height *= max(width / DEFAULT_WIDTH, _MIN_SCALE)
    elif n_columns > 1 and can_stack:
        n_rows *= n_columns
        n_columns = 1
        height = 0.6 + 0.62 * width * n_rows
        options = {key: value for key, value in options.items() if value is True}
    else:
        height *= _NARROW_SCALE
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(n_rows, n_columns, squeeze=False, **options).flat)


def get_marker(marker: str, n_points: int) -> str:
    """Return ``marker``, or no marker for a line with many points."""
    return marker if n_points <= _MAX_MARKERS else ""


def get_model_style(model: str) -> Options:
    info = get_model_info(model)
    return {"color": info.color, "linestyle": info.linestyle}


def get_model_label(model: str, is_classification: bool) -> str:
    info = get_model_info(model)
    return format_label(info.task_labels[is_classification] if info.task_labels else info.label)


def format_label(text: object, width: int = 32, max_lines: int = 3) -> str:
    """Remove unprintable characters, and wrap the text to ``width``. Only text beyond ``max_lines`` is elided."""
    width = min(width, _MAX_NARROW_LABEL_WIDTH) if is_narrow() else width
    remainder = "".join(character for character in str(text) if character.isprintable())
    lines: list[str] = []
    while len(remainder) > width and len(lines) < max_lines - 1:
        # Break after the last separator in the second half of the line, or else at its end.
        match = re.match(rf".{{{width // 2},{width - 1}}}[ _./:-]", remainder)
        stop = match.end() if match else width
        lines.append(remainder[:stop].rstrip())
        remainder = remainder[stop:].lstrip()
    return "\n".join([*lines, shorten_text(remainder, width)])


def compute_row_positions(labels: Iterable[str]) -> tuple[np.ndarray, float]:
    """Return the center of each label's row on a categorical y axis, and the total height. One line has height 1."""
    heights = np.array([1 + _EXTRA_LINE_HEIGHT * label.count("\n") for label in labels])
    return heights.cumsum() - heights / 2, float(heights.sum())


def set_row_axis(axes: Axes, labels: list[str]) -> np.ndarray:
    """List ``labels`` on the y axis from the top, and return their positions."""
    positions, total_height = compute_row_positions(labels)
    axes.set_yticks(positions, labels)
    axes.set_ylim(total_height + 0.1, -0.1)
    return positions


def escape_legend_label(text: str) -> str:
    """Prefix a zero-width space, because matplotlib omits labels that start with an underscore."""
    return f"\u200b{text}"


def format_score_label(score: Score, separator: str = "\n") -> str:
    return f"{format_label(score.label)}{separator}({'higher' if score.sign > 0 else 'lower'} is better)"


def compute_band(mean: np.ndarray, half_width: np.ndarray, score: Score) -> tuple[np.ndarray, np.ndarray]:
    """Return mean ± ``half_width``, clipped to the range of ``score``."""
    limits = score.minimum, score.maximum
    return np.clip(mean - half_width, *limits), np.clip(mean + half_width, *limits)


def add_legend(figure: Figure, max_columns: int = 4) -> None:
    """Add one legend for all axes, below them."""
    artists = {}
    for axes in figure.axes:
        for artist in [*axes.lines, *axes.collections, *axes.patches]:
            label = str(artist.get_label())
            if label and not label.startswith("_"):
                artists[label] = artist
    character_width = 0.56 * matplotlib.rcParams["font.size"]  # In points.
    characters_per_line = figure.get_figwidth() * 72 / character_width
    lines = [line for label in artists for line in label.splitlines()]
    characters_per_entry = max(map(len, lines), default=0) + 7  # Includes the handle and the spacing.
    n_columns = min(max_columns, max(int(characters_per_line / characters_per_entry), 1))
    figure.legend(list(artists.values()), list(artists), loc="outside lower center", ncols=n_columns)


def set_log_x_axis(axes: Axes, values: Iterable[int], label: str, max_intervals: int) -> None:
    """Make the x axis logarithmic, with ticks at a subset of ``values``."""
    sorted_values = np.unique(list(values))
    n_intervals = min(max_intervals, 6) if is_narrow() else max_intervals
    min_spacing = np.log(sorted_values[-1] / sorted_values[0]) / n_intervals
    ticks = [sorted_values[-1]]
    for value in sorted_values[-2::-1]:
        if np.log(ticks[-1] / value) >= min_spacing:
            ticks.append(value)
    if len(ticks) > 1:
        ticks[-1] = sorted_values[0]  # Both ends of the range are labeled.
    axes.set_xscale("log")
    axes.xaxis.minorticks_off()
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xlabel(label)


def abbreviate_large_ticks(axes: Axes) -> None:
    """Format large tick values as 30,000 or 3 bn."""
    for axis, limits in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        magnitude = max(map(abs, limits))
        if isinstance(axis.get_major_formatter(), ScalarFormatter) and magnitude >= 1e4:
            scale = max(scale for scale in _TICK_SUFFIXES if scale <= magnitude / 2)
            axis.set_major_formatter(partial(_format_tick, scale))


def _format_tick(scale: float, value: float, position: int) -> str:
    return format_number(value / scale, 12) + _TICK_SUFFIXES[scale] if value else "0"
