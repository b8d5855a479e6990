"""The public interface of a trained model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from knnpipe.inference import prediction_table as predicting
from knnpipe.inference.explanations import build_explanation_table, explain_rows
from knnpipe.inference.fitted import FittedModels
from knnpipe.inference.serialization import read_model, write_model
from knnpipe.notices import Notice
lazy from knnpipe.evaluation import Evaluation, evaluate_model


@dataclass(frozen=True, repr=False)
class Model(FittedModels):
    """The refitted models of an experiment, ready for new rows.

    Get one from ``tune(...).model`` or `load_model`, and use `predict`, `evaluate`, `explain` and `save`.
    The constructor and the inherited methods are for knnpipe's own use.

    Attributes
    ----------
    selected : str
        The model that cross-validation selected, which `predict` uses by default.
    candidates : dict
        Each model's best hyperparameters, by model name: ``scaling``, ``metric``, ``weights`` and ``k``.

    Examples
    --------
    >>> import knnpipe
    >>> import pandas as pd
    >>> penguins = pd.read_csv("resources/penguins.csv")
    >>> model = knnpipe.tune(penguins, target="species", models=["knn", "dummy"], k_values=5).model
    >>> list(model.candidates)
    ['knn', 'dummy']
    >>> model.predict(penguins.head(2)).predicted.tolist()
    ['Adelie', 'Adelie']
    """

    @classmethod
    def from_fitted(cls, models: FittedModels) -> Model:
        return cls(**vars(models))

    def __repr__(self) -> str:
        return f"<knnpipe model of {self.schema.target.name!r}: {self.candidates[self.selected]}>"

    def save(self, path: str | Path) -> None:
        """Write the model to a file that `load_model` reads.

        The file holds the training rows, so share it only where you may share the data.

        Parameters
        ----------
        path : str or Path
            The file to write. An existing file is replaced.

        Examples
        --------
        >>> model.save("model.npz")
        """
        write_model(Path(path), self)

    def predict(
        self,
        data: Any,
        model: str | None = None,
        interval: float | None = None,
        neighbors: int = 0,
        **reading: Any,
    ) -> pd.DataFrame:
        """Predict each row of a data frame or a file.

        Parameters
        ----------
        data : DataFrame, dict or path
            The rows. Columns are matched by name, in any order.
        model : str, optional
            One of ``candidates``, such as ``"knn"`` or ``"linear"``. By default, the selected one.
        interval : float, optional
            Add conformal prediction intervals, or sets of classes, with this nominal coverage.
        neighbors : int, default 0
            List this many of the nearest training rows for each prediction.
        **reading
            How to read an ambiguous file: ``header``, ``sheet``, ``separator``, ``decimal``,
            ``date_order``, ``missing`` and ``encoding``. ``allow_unfamiliar`` names columns
            that may differ from those of the training rows.

        Returns
        -------
        DataFrame
            A row for each input row, in order, with a data frame's own index.
            A row with no value in any feature has an empty prediction.
            The input's identifiers and times come first, and then:

            ``predicted``
                The predicted value or class.
            ``p_<class>``
                Each class's probability.
            ``lower``, ``upper``, or ``set``
                With ``interval``: its ends, or the classes joined by ``|``.
            ``far``
                Whether the row is out of distribution.
            ``neighbor_<i>``, ``distance_<i>``, ``weight_<i>``, ``actual_<i>``
                With ``neighbors``: the i-th nearest row's number in the training file, its
                distance, its normalized weight and its target. A baseline lists plain k-NN's.
            ``guess``, ``guess_share``, ``residual_<i>``
                With ``neighbors``, under ``learned``: the base prediction, 1 minus the total weight
                of the K neighbors and, in regression, each neighbor's residual.
            ``step``, ``next``
                In a forecast: the row's forecast step, and the forecast for the step after it.

        Raises
        ------
        KnnpipeError
            If the rows cannot be read or lack a column, or if a setting is invalid.

        Examples
        --------
        With ``model`` and ``penguins`` as in the example for `Model`:

        >>> list(model.predict(penguins, interval=0.9).columns)
        ['predicted', 'p_Adelie', 'p_Chinstrap', 'p_Gentoo', 'set', 'far']
        """
        request = predicting.PredictionRequest(self, model, interval, neighbors)
        return predicting.predict_frame(request, data, reading)

    def evaluate(
        self,
        data: Any,
        model: str | None = None,
        *,
        group: str | None = None,
        subgroups: str | Sequence[str] | None = None,
        **reading: Any,
    ) -> Evaluation:
        """Score the model, unchanged, on labeled rows, and test their features for drift.

        Parameters
        ----------
        data : DataFrame, dict, path or (X, y)
            As for `predict`, with the target too. Rows that have no target are dropped.
        model : str, optional
            As for `predict`.
        group : str, optional
            The column whose rows are resampled together for the intervals. By default, that of the run.
        subgroups : str or list of str, optional
            The columns by which scores are broken down. By default, those of the run.
        **reading
            As for `predict`.

        Returns
        -------
        Evaluation
            It has the ``summary``, the ``predictions``, the ``report`` and ``save``, which writes all three.

        Raises
        ------
        KnnpipeError
            If the rows cannot be read, lack a column, or code the target differently than training did.

        Examples
        --------
        With ``penguins`` as in the example for `Model`:

        >>> import knnpipe
        >>> training, new = penguins[::2], penguins[1::2]
        >>> model = knnpipe.tune(training, target="species", models="knn", k_values=5).model
        >>> model.evaluate(new).summary["test"]["knn"]["accuracy"] > 0.9
        True
        """
        evaluation = evaluate_model(self, data, model, group, subgroups, reading)
        for message in evaluation.summary["notices"][: evaluation.summary["n_warnings"]]:
            warnings.warn(message, stacklevel=2)
        return evaluation

    def explain(
        self, rows: Any, model: str | None = None, *, interval: float | None = None, **reading: Any
    ) -> pd.DataFrame:
        """List the training rows that determine each prediction.

        Parameters
        ----------
        rows : DataFrame, dict or path
            As for `predict`.
        model : str, optional
            As for `predict`. A baseline lists plain k-NN's five nearest rows, with weight 0.
        interval : float, optional
            The nominal coverage of the prediction intervals or sets. By default it is 0.9, and they are omitted
            if the model has too few calibration rows.
        **reading
            As for `predict`.

        Returns
        -------
        DataFrame
            One row for each input row and each of its neighbors:

            ``row``, ``rank``
                The row explained, from 0, and the neighbor's rank, from 1.
            ``neighbor``, ``actual``, ``distance``
                The neighbor's number in the training file, its target, and its distance.
            ``weight``
                Its weight in the prediction. Under ``learned``, some are negative.
            ``predicted``, ``probability``
                The row's prediction and, for a class, its probability.
            ``guess``, ``residual``
                Under ``learned``, a predicted value is ``guess`` plus the sum of ``weight`` × ``residual``.
            ``lower``, ``upper``, ``set``, ``far``
                The row's prediction interval or set, and whether it is out of distribution, as in `predict`.

            The neighbor's ``show`` columns and features follow.

        Examples
        --------
        With ``model`` and ``penguins`` as in the example for `Model`:

        >>> table = model.explain(penguins.head(2), "knn")
        >>> table.query("rank == 1")[["row", "actual", "island"]].values.tolist()
        [[0, 'Adelie', 'Torgersen'], [1, 'Adelie', 'Torgersen']]
        """
        messages: list[Notice] = []
        explanations = list(explain_rows(self, rows, model, reading, messages, interval))
        for message in messages:
            warnings.warn(str(message), stacklevel=2)
        label_columns = ["predicted", "actual"]
        if explanations[0].contributions.base_prediction is not None:  # Otherwise "guess" may be a user's feature.
            label_columns.append("guess")
        return predicting.restore_label_types(build_explanation_table(explanations), self.schema, label_columns)


def load_model(path: str | Path, *, allow_import: bool = False) -> Model:
    """Open a saved model. It is never unpickled, and the code that it names runs only with ``allow_import``.

    Parameters
    ----------
    path : str or Path
        An experiment's directory, such as ``results/penguins``, or a file that `Model.save` wrote.
        Files from earlier releases open too.
    allow_import : bool, default False
        Allow this model to import and call the ``package.module:function`` that it names as its metric or score.
        Set it only for a file that you trust. SciPy's metrics do not need it.

    Returns
    -------
    Model
        It has the methods ``predict``, ``evaluate``, ``explain`` and ``save``.

    Raises
    ------
    KnnpipeError
        If the file is missing or damaged, or has a newer format than this release reads.
        Also if its metric is a function, and ``allow_import`` is false or the import fails.

    Examples
    --------
    >>> import knnpipe
    >>> knnpipe.tune("resources/penguins.csv", target="species", models="knn", k_values=5).model.save("model.npz")
    >>> model = knnpipe.load_model("model.npz")
    >>> model.predict("resources/penguins.csv").predicted[0]
    'Adelie'
    """
    return Model.from_fitted(read_model(path, allow_import))
