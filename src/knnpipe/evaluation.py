"""`Evaluation`: the result of scoring a saved model on labeled rows, and its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from knnpipe.errors import KnnpipeError, SettingsError
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.input_batches import parse_read_options
from knnpipe.inference.labeled_rows import predict_labeled_rows
from knnpipe.inference.prediction_table import resolve_model_name, restore_label_types
from knnpipe.inspection.evaluation import EvaluationResults
from knnpipe.io.features_and_target import join_target
from knnpipe.report.evaluation import format_evaluation, render_evaluation
from knnpipe.report.page import embed_report
from knnpipe.utils.storage import compute_checksum, expand_path, read_json, write_atomically, write_json, write_text
from knnpipe.utils.tables import to_csv_bytes

_OUTPUT_NAMES = ("predictions.csv", "report.html", "summary.json")
_MANIFEST_NAME = ".evaluation.json"  # The checksums that each output has or, after an interrupted write, may have.


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The result of ``Model.evaluate``. Printing it gives a short summary, and a notebook displays the report.

    Attributes
    ----------
    summary : dict
        The content of ``summary.json``. ``test`` and ``test_interval`` are keyed by model and then by score.
        ``drift`` lists the features whose distribution differs from training.
    predictions : DataFrame
        One row per labeled row: ``row``, ``model``, ``actual``, ``predicted`` and ``p_<class>``.
    report : str
        The report, as one HTML page that needs no network.
    """

    _results: EvaluationResults
    summary: dict[str, Any]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        table = pd.concat(self._results.iter_prediction_chunks(), ignore_index=True)
        return restore_label_types(table, self._results.dataset.schema, ["actual", "predicted"])

    @cached_property
    def report(self) -> str:
        return render_evaluation(self._results, self.summary)

    def save(self, directory: str | Path) -> None:
        """Write ``summary.json``, ``predictions.csv`` and ``report.html``.

        Parameters
        ----------
        directory : str or Path
            It is created if it is missing. Only the unedited files of an earlier evaluation are replaced.
        """
        directory = expand_path(directory)
        check_output_directory(directory)
        with (
            write_atomically(directory / "summary.json") as summary_path,
            write_atomically(directory / "report.html") as report_path,
            write_atomically(directory / "predictions.csv") as predictions_path,
        ):
            write_json(summary_path, self.summary)
            write_text(report_path, self.report)
            with predictions_path.open("wb") as file:
                for index, chunk in enumerate(self._results.iter_prediction_chunks()):
                    file.write(to_csv_bytes(chunk, header=index == 0))
            paths = [predictions_path, report_path, summary_path, *(directory / name for name in _OUTPUT_NAMES)]
            write_json(directory / _MANIFEST_NAME, [compute_checksum(path) for path in paths if path.exists()])

    def __repr__(self) -> str:
        return "\n".join(format_evaluation(self._results, self.summary))

    def _repr_html_(self) -> str:
        return embed_report(self.report)


def check_output_directory(directory: Path) -> None:
    """Raise an error if saving an evaluation in ``directory`` would replace any file but its own unedited output."""
    if directory.exists() and not directory.is_dir():
        raise KnnpipeError(f"The output directory {str(directory)!r} is a file. Name a directory.")
    checksums = read_json(directory / _MANIFEST_NAME) or []
    for path in (directory / name for name in _OUTPUT_NAMES):
        if path.is_symlink() or (path.exists() and compute_checksum(path) not in checksums):
            raise KnnpipeError(
                f"{str(path)!r} was not written by knnpipe evaluate, or was edited. Name another output directory."
            )


def evaluate_model(
    models: FittedModels,
    data: Any,
    model_name: str | None,
    group: str | None,
    subgroups: str | Sequence[str] | None,
    raw_options: Mapping[str, Any],
) -> Evaluation:
    """Score one of ``models`` on ``data``. See ``Model.evaluate`` for the parameters."""
    name = resolve_model_name(models, model_name)
    if isinstance(data, tuple) and len(data) == 2:
        data, _ = join_target(data[0], data[1], models.schema.target.name)
    settings, required_columns = models.settings, {models.schema.target.name: "The target"}
    if group is not None:
        if not isinstance(group, str):
            raise SettingsError(f"group must be the name of one column, but its type is {type(group).__name__}.")
        if models.schema.time:
            raise SettingsError(f"group is {group!r}, but this model's intervals resample blocks of time. Remove it.")
        settings = replace(settings, group_column=group)
        required_columns[group] = "group"
    if subgroups is not None:
        settings = replace(settings, subgroups=(subgroups,) if isinstance(subgroups, str) else tuple(subgroups))
        required_columns |= dict.fromkeys(settings.subgroups, "subgroups")
    models = replace(models, settings=settings)
    labeled = predict_labeled_rows(models, name, data, parse_read_options(raw_options), required_columns)
    results = EvaluationResults(models, name, labeled)
    return Evaluation(results, results.build_summary())
