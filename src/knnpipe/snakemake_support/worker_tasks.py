"""The functions that jobs run in the `ProcessPool`. A worker cannot import ``workflow/scripts/``."""

from collections.abc import Sequence
from pathlib import Path

lazy from pandas import DataFrame

from knnpipe.config.experiment import FigureStyle
from knnpipe.models.base import Candidate
from knnpipe.report.summary import Summary
from knnpipe.utils.storage import load_intermediate, save_intermediate
lazy from knnpipe.model_selection.cross_validation import Fold, fit_fold_preprocessors
lazy from knnpipe.report.drawing import draw_figure, render_figure, render_narrow_svg


def write_preprocessors(dataset_path: Path, splits_path: Path, fold: int, candidate: Candidate, output: Path) -> None:
    """Fit the candidate's preprocessor on a fold. The worker maps the files, so the data is not copied to it."""
    dataset, all_splits = load_intermediate(dataset_path), load_intermediate(splits_path)
    save_intermediate(output, fit_fold_preprocessors(Fold.from_index(dataset, all_splits, fold), candidate))


def render_images(
    name: str, table: DataFrame, summary: Summary, style: FigureStyle, formats: Sequence[str]
) -> dict[str, bytes]:
    """Return a figure in each of ``formats``, and for phones as ``narrow.svg``."""
    images = render_figure(draw_figure(name, table, summary, style), formats, style)
    return images | {"narrow.svg": render_narrow_svg(name, table, summary, style)}
