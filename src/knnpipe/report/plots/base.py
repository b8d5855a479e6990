"""The base classes of all figures."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from knnpipe.inspection.diagnostics import MAX_VALIDATION_ROWS, get_max_training_rows
from knnpipe.models import KNN
from knnpipe.report.style import format_label
from knnpipe.report.summary import Summary
lazy from knnpipe.report.wording import format_model_label

_MAX_UNSAMPLED_ROWS = 1.25 * MAX_VALIDATION_ROWS  # Up to this count, sampling omits too few rows to mention.


class Plot(ABC):
    """A figure of one experiment. It is drawn from its table in `inspection.figure_tables` and the `Summary`."""

    title: str
    section: ClassVar[Literal["test", "features", "choice", "lectures"]]  # Of the report.

    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    def is_informative(self, table: DataFrame) -> bool:
        """Return whether the report shows the figure. Its files are written in either case."""
        return True

    @abstractmethod
    def draw(self, table: DataFrame) -> Figure: ...

    @property
    @abstractmethod
    def caption(self) -> str: ...

    def format_legend_label(self, model: str) -> str:
        """Return the name that the report's tables use for ``model``."""
        return format_label(format_model_label(self.summary, model))

    @property
    def best_k_label(self) -> str:
        """The annotation of plain k-NN's best K, which depends on whether that model was selected."""
        return "selected" if self.summary.selection.selected_model == KNN else "best"


class DiagnosticPlot(Plot):
    """A figure of an analysis in `knnpipe.inspection` that refits the model on non-test rows."""

    def format_sampling_note(self, model: str = KNN) -> str:
        """Return a sentence to append to the caption if the analysis used a sample of the rows."""
        if self.summary.row_counts.non_test <= _MAX_UNSAMPLED_ROWS:
            return ""
        max_rows = get_max_training_rows(model)
        return f" Computed on subsamples of at most {max_rows:,} training and {MAX_VALIDATION_ROWS:,} validation rows."
