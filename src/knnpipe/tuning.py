"""`tune`: a whole experiment in memory, through the same functions as the workflow."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from knnpipe.config.data import DEFAULT_FOLDS
from knnpipe.config.experiment import Config, parse_config
from knnpipe.datasets.dataset import Dataset
from knnpipe.errors import SettingsError
from knnpipe.inference.prediction_table import get_typed_labels
from knnpipe.inspection.figure_tables import build_diagnostic_tables, build_result_tables
from knnpipe.inspection.results import InspectedResults, build_rows_table
from knnpipe.io.features_and_target import join_target
from knnpipe.io.frames import convert_to_pandas
from knnpipe.io.table import make_column_names
from knnpipe.model_selection.aggregate import aggregate_runs, build_cv_runs_table, build_cv_summary_table
from knnpipe.model_selection.external_splitter import ExternalSplitter
from knnpipe.model_selection.holdout import evaluate_outer_fold
from knnpipe.model_selection.in_memory import CrossValidator
from knnpipe.model_selection.metadata import build_metadata
from knnpipe.model_selection.plan import Plan
from knnpipe.model_selection.results import refit_and_test
from knnpipe.model_selection.selection import select_models
from knnpipe.model_selection.splits import build_split_table, make_splits
from knnpipe.preparation import prepare_dataset
from knnpipe.report.conclusion import format_conclusion
from knnpipe.report.explanations import explain_example_rows
from knnpipe.report.page import embed_report, render_report
from knnpipe.report.plots import FIGURES
from knnpipe.report.provenance import build_provenance
from knnpipe.report.summarize import summarize_results
from knnpipe.report.summary import Summary
from knnpipe.report.summary_format import encode_summary
from knnpipe.saved_model import Model
from knnpipe.utils.storage import write_text
from knnpipe.utils.system import resolve_threads
lazy from knnpipe.estimators.tuned import TunedClassifier, TunedRegressor, wrap_selected_model
lazy from knnpipe.report.drawing import draw_figure, render_figure, render_narrow_svg


@dataclass(frozen=True, repr=False, eq=False)
class Experiment:
    """The results of `tune`.

    Printing it gives a short summary, and a notebook displays the whole report. The tables are those
    that the workflow writes. They, and the figures, are computed on first access. In every table, ``row``
    counts from 0 among the rows of ``data``, and continues through those of ``test_data``.

    Attributes
    ----------
    model : Model
        The fitted model, to predict with or to save.
    estimator : scikit-learn estimator
        The selected model, for scikit-learn's inspection, calibration and cross-validation.
    summary : dict
        The selected model, the test scores and the notices.
    cv_summary, cv_runs : DataFrame
        Every candidate's validation scores, over all folds and in each.
    test_predictions, rows, splits : DataFrame
        The test rows' predictions, every row's prediction, and every row's partition.
    figures, tables : dict
        Each figure, and the table that it draws.
    report : str
        The report, as HTML. `save_report` writes it to a file.

    Examples
    --------
    >>> experiment = knnpipe.tune("penguins.csv", target="species")
    >>> experiment.cv_summary.query("score == 'error'").nsmallest(3, "mean")
    >>> experiment.figures["error_by_k"].savefig("error_by_k.png")
    """

    _config: Config
    _results: InspectedResults
    _summary: Summary
    _validator: CrossValidator
    _labels: pd.Series

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Every number that the report quotes, as in ``summary.json``.

        ``selected`` is the selected candidate, and ``score`` is the selection score. ``test`` and
        ``test_interval`` are keyed by model and then by score. ``notices`` lists the warnings, then the notes.
        """
        return encode_summary(self._summary)

    @cached_property
    def model(self) -> Model:
        """The refitted models, with ``predict``, ``explain`` and ``save``. By default the selected one predicts.

        The setting ``final_fit`` decides whether they were fitted on the test rows too.
        """
        return Model.from_fitted(self._results.saved_model)

    @cached_property
    def estimator(self) -> TunedClassifier | TunedRegressor:
        """The selected model as a fitted scikit-learn estimator, whose predictions are those of `model`.

        ``fit`` refits the preprocessing and the model with the selected hyperparameters, and does not change `model`.
        A forecast with ``lags`` has no estimator.
        """
        return wrap_selected_model(self.model, self._labels)

    @property
    def test_predictions(self) -> pd.DataFrame:
        """One row per model and test row: ``row``, ``model``, ``actual``, ``predicted`` and ``p_<class>``."""
        return self._results.prediction_table

    @cached_property
    def splits(self) -> pd.DataFrame:
        """One row per row of the data: ``row``, ``part`` and ``fold``.

        ``part`` is the row's partition: "train", "validation", "test" or "dropped". ``fold`` is the fold in which
        the row is validated, and further repeats add ``fold_2`` and so on.
        """
        return build_split_table(self._results.dataset, self._results.splits)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Every row's out-of-fold or test prediction, with scores for label errors and outliers.

        The columns are ``row``, ``part``, ``actual``, ``predicted``, ``p_<class>`` and these two:

        ``contradiction``
            The label disagreement: the fraction of its ten nearest training rows that have another class or, in
            regression, the absolute difference between their mean and its target. High values suggest label errors.
        ``isolation``
            The outlier score: the distance to its tenth nearest row, divided by the median of that distance.
        """
        return build_rows_table(self._results, self._validator.iter_searches)

    @cached_property
    def cv_runs(self) -> pd.DataFrame:
        """One row per candidate, fold and score.

        The columns are ``model``, ``scaling``, ``metric``, ``weights``, ``k``, ``fold``, ``score`` and ``value``.
        """
        return build_cv_runs_table(self._results.cv_results, self._results.plan)

    @cached_property
    def cv_summary(self) -> pd.DataFrame:
        """One row per candidate and score, over the folds in which that score is defined.

        The columns are ``model``, ``scaling``, ``metric``, ``weights``, ``k``, ``score``, ``mean``, ``sd``,
        ``n_folds`` and ``train_mean``. ``sd`` divides by n - 1.
        """
        return build_cv_summary_table(self._results.cv_results, self._results.plan)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The data frame behind each figure, by the figure's name.

        One more, ``contradicted``, has the rows whose neighbors disagree with them most. Some figures refit
        the model many times, so the first use takes a while.
        """
        results = self._results
        tables = build_result_tables(results) | build_diagnostic_tables(
            results.dataset,
            results.splits,
            results.plan,
            results.cv_results,
            results.selection,
            self._validator.iter_searches,
            results.threads,
        )
        return {name: pd.DataFrame(tables[name]) for name in [*FIGURES, "contradicted"] if name in tables}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """A matplotlib ``Figure`` for each name, such as "error_by_k". The set of figures depends on the data."""
        names = [name for name in FIGURES if name in self.tables]
        return {name: draw_figure(name, self.tables[name], self._summary, self._config.report.style) for name in names}

    @cached_property
    def report(self) -> str:
        """The report, as the text of one HTML page that needs no network. It shows some rows of the data."""
        summary = self._summary
        style = self._config.report.style
        svgs = {name: render_figure(figure, ["svg"], style)["svg"] for name, figure in self.figures.items()}
        narrow_svgs = {name: render_narrow_svg(name, self.tables[name], summary, style) for name in svgs}
        provenance = build_provenance(self._config, summary, {})
        return render_report(summary, provenance, svgs, narrow_svgs, self.tables, explain_example_rows(self._results))

    def save_report(self, path: str | Path) -> None:
        """Write `report` to a file.

        Parameters
        ----------
        path : str or Path
            An existing file is replaced, and missing directories are created.
        """
        write_text(path, self.report)

    def __repr__(self) -> str:
        return "\n".join(format_conclusion(self._summary))

    def _repr_html_(self) -> str:
        return embed_report(self.report)


def tune(data: Any, target: Any, threads: int | None = None, **settings: Any) -> Experiment:
    """Select a model by cross-validation, refit it and test it.

    The test rows are set aside first. Each candidate is then scored on folds of the other rows: k-NN at every
    scaling, metric, weighting and K, and the baselines. Each model's best candidate is tested once. The
    numbers are those that the workflow gives, and no results are written to disk.

    Parameters
    ----------
    data : DataFrame, array or path
        A table with a row for each example, such as a pandas or Polars frame. Columns may hold numbers, categories,
        dates, text and missing values. The columns of an array, a sparse matrix or a list of rows are c1, c2, ...
    target : str, or array-like of shape (n_rows,)
        The name of the column to predict or, as in ``tune(X, y)``, its values. Whether it holds classes or numbers
        is inferred, unless ``task`` says.
    threads : int, optional
        By default, every CPU that the process may use.
    **settings
        Any setting of one experiment. The command ``knnpipe settings`` lists them all. The most common are:

        features, ignore : list of str
            The columns to use, or to leave out.
        k_values, metrics, weights, scalings : list, or one value
            The grid of k-NN candidates.
        models : list of str
            Of "knn", "learned", "linear" and "dummy". By default all, and "knn" is always needed.
        compare_with : list of str, or dict
            Other models to test, such as "boosting", or scikit-learn estimators by name.
        score : str
            The selection score. By default "rmse", "error" or, with a rare class, "balanced_accuracy".
        test_size : float or int, default 0.25
            A fraction of the rows, or a count. ``test_data`` replaces it: a table, or ``(X_test, y_test)``.
        folds : int, "loo" or scikit-learn splitter, default 5
            A splitter divides the non-test rows.
        group, time : str
            A column whose rows stay together, or that puts the rows in order. Both are inferred.
        seed : int, default 0

    Returns
    -------
    Experiment
        It has the ``model``, the ``summary``, tables, figures and the report. See ``help(experiment)``.

    Raises
    ------
    KnnpipeError
        If a setting is invalid, or the data cannot be used.

    Notes
    -----
    Among a model's candidates with equal validation scores, the largest K is selected. Among models with
    equal scores, the order of precedence is dummy, knn, learned, linear.

    Examples
    --------
    >>> import knnpipe
    >>> from sklearn.datasets import load_iris
    >>> flowers = load_iris(as_frame=True).frame
    >>> experiment = knnpipe.tune(flowers, target="target", k_values=[1, 5, 15])
    >>> experiment.summary["score"]
    'error'
    >>> experiment.model.predict(flowers.head(3))["predicted"].tolist()
    [0, 0, 0]
    """
    if "experiments" in settings or _lists_columns(data, target):
        raise SettingsError("tune runs one experiment. For several, call it in a loop, or use knnpipe run.")
    data, target, test_data = _combine_inputs(data, target, settings.get("test_data"))
    splitter = settings.get("folds") if hasattr(settings.get("folds"), "get_n_splits") else None
    if splitter is not None:
        if settings.get("repeats") not in (None, 1):
            raise SettingsError("repeats cannot be set if folds is a splitter. Use one such as RepeatedKFold.")
        settings["folds"] = DEFAULT_FOLDS  # A splitter conflicts with the same settings as a number of folds.
    names = {"data": _get_source_name(data), "test_data": _get_source_name(test_data), "target": target}
    config = parse_config(settings | names)
    threads = resolve_threads(threads)

    dataset = prepare_dataset(config.data, data, test_data, threads, config.grid.snv_mode)
    external = None if splitter is None else ExternalSplitter(splitter, config.split.seed)
    if external:
        dataset = external.apply_time_order(dataset)
    all_splits = make_splits(dataset, config.split, external)
    plan = Plan(config, build_metadata(dataset, all_splits, config.data))
    validator = CrossValidator(dataset, all_splits, plan, threads)
    runs = validator.run_jobs()
    outer_holdouts = []
    for fold in range(plan.n_outer_folds):
        inner_runs = {job: runs[plan.get_inner_job(fold, job)] for job in plan.grid.fold_jobs}
        outer_holdouts.append(evaluate_outer_fold(dataset, all_splits, plan, inner_runs.__getitem__, fold, threads))
    cv_results = aggregate_runs(runs.__getitem__, plan)
    selection = select_models(cv_results, runs.__getitem__, dataset, all_splits[0], plan)
    results = refit_and_test(dataset, all_splits[0], plan, cv_results, selection, outer_holdouts, threads)
    inspected = InspectedResults.from_results(results)
    return Experiment(config, inspected, summarize_results(inspected), validator, _find_labels(data, dataset))


def _lists_columns(data: Any, target: Any) -> bool:
    """Return whether ``target`` is a list of column names, as in a study, and not the values of y."""
    if not isinstance(target, list | tuple) or not all(isinstance(item, str) for item in target):
        return False
    columns = getattr(data, "columns", ())
    return isinstance(data, str | Path) or (set(target) <= set(columns) and len(target) != len(data))


def _combine_inputs(data: Any, target: Any, test_data: Any) -> tuple[Any, Any, Any]:
    """Return ``data``, ``target`` and ``test_data`` as tables that contain the target, and its name."""
    if target is not None and not np.isscalar(target):
        data, target = join_target(data, target)
        if isinstance(test_data, tuple) and len(test_data) == 2:
            test_data, _ = join_target(*test_data, name=target)
    return convert_to_pandas(data), target, test_data


def _find_labels(data: Any, dataset: Dataset) -> pd.Series:
    """Return each class's label: its most frequent value in a data frame, or else the label that `Model` returns."""
    labels = list(get_typed_labels(dataset.schema))
    names = make_column_names(data.columns) if isinstance(data, pd.DataFrame) else []
    if labels and dataset.schema.target.name in names:
        is_training = dataset.row_numbers < len(data)
        values = data.iloc[dataset.row_numbers[is_training], names.index(dataset.schema.target.name)]
        for index, class_values in values.groupby(dataset.target[is_training]):
            labels[index] = class_values.value_counts().index[0]
    return pd.Series(labels)


def _get_source_name(source: Any) -> str | Path | None:
    return source if isinstance(source, str | Path | None) else "a data frame"
