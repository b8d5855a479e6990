"""The config sections that define the parameter grid and the selection of a candidate.

Names are validated against the registries of metrics, scalings, weights, models and scores, so this is the only module
of the package that imports from later layers.
"""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from knnpipe.config.external import import_object, parse_external_names
from knnpipe.config.fields import BaseConfig, SnvMode, Text, make_choice_type, make_list_type
from knnpipe.errors import SettingsError
from knnpipe.models import KNN, MODELS
from knnpipe.models.weights import WEIGHTS
from knnpipe.neighbors.metrics import get_metric, normalize_metric_name
from knnpipe.preprocessing.scalings import get_scaling, normalize_scaling_name
from knnpipe.scoring.scores import SCORES
from knnpipe.utils.limits import MAX_K

_THRESHOLD_CRITERIA = ("threshold", "min_sensitivity", "miss_cost")


def _parse_metric(name: str) -> str:
    if get_metric(name).is_imported:
        import_object(name.strip())  # Reject an invalid function before any job starts.
    return normalize_metric_name(name)


def _parse_score(value: object, parse_built_in_name: ValidatorFunctionWrapHandler) -> Any:
    """Return the name of a built-in score, or ``package.module:function`` after checking that it can be imported."""
    if callable(value):
        raise ValueError("it must be the function's name, as the text package.module:function.")
    if isinstance(value, str) and ("." in value or ":" in value):
        import_object(value.strip())
        return value.strip()
    return parse_built_in_name(value)


KValues: Any = make_list_type(Annotated[int, Field(ge=1, le=MAX_K)])
Metrics: Any = make_list_type(Annotated[str, AfterValidator(_parse_metric)])
Weights: Any = make_list_type(make_choice_type(WEIGHTS))
Scalings: Any = make_list_type(Annotated[Text, AfterValidator(normalize_scaling_name)])
Models: Any = make_list_type(make_choice_type(MODELS))
ExternalEstimators: Any = Annotated[
    tuple[str, ...],
    PlainValidator(parse_external_names, json_schema_input_type=str | list[str]),
    PlainSerializer(list, list[str]),
]
Score: Any = Annotated[make_choice_type(SCORES), WrapValidator(_parse_score)]
Rule: Any = make_choice_type(("best", "one_se"))
FinalFit: Any = make_choice_type(("training", "all"))


class GridConfig(BaseConfig):
    """The models and hyperparameter values to cross-validate. None selects a default that depends on the data."""

    k_values: KValues | None = None
    metrics: Metrics | None = None
    weights: Weights = ("uniform", "distance")
    scalings: Scalings | None = None
    models: Models = tuple(MODELS)
    compare_with: ExternalEstimators = ()

    @property
    def relative_scaling(self) -> str | None:
        """The first of ``scalings`` that subtracts a reference feature, if any."""
        return next((scaling for scaling in self.scalings or () if get_scaling(scaling).is_relative), None)

    @property
    def snv_mode(self) -> SnvMode:
        """Whether the models other than plain k-NN apply ``snv``. With "auto", each fit decides."""
        if "snv" not in (self.scalings or ()):
            return "never"
        return "always" if self.scalings == ("snv",) else "auto"

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        for metric in self.metrics or ():
            if not get_metric(metric).supports_weights and "uniform" not in self.weights:
                raise ValueError(
                    f"metrics includes {metric}, which takes uniform weights only. Add uniform to weights."
                )
        if KNN not in self.models:
            raise ValueError("models must include knn, with which the other models are compared.")
        return self


class SelectionConfig(BaseConfig):
    """The score and rule that select a candidate, its decision threshold, and the rows of the final fit."""

    score: Score | None = None
    greater_is_better: bool | None = None
    rule: Rule = "best"
    positive: Text | None = None
    balance: bool = True
    final_fit: FinalFit | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    min_sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    miss_cost: Annotated[float, Field(gt=0, le=1e6)] | None = None

    @property
    def threshold_criterion(self) -> str | None:
        """The name of the setting that determines the decision threshold, if any."""
        return next((key for key in _THRESHOLD_CRITERIA if getattr(self, key) is not None), None)

    @property
    def tunes_threshold(self) -> bool:
        """Whether the decision threshold is tuned on the out-of-fold probabilities."""
        return self.min_sensitivity is not None or self.miss_cost is not None

    def check_direction(self, score: str) -> None:
        """Raise `SettingsError` if ``greater_is_better`` is missing for a user's score, or contradicts a built-in."""
        if score not in SCORES:
            if self.greater_is_better is None:
                raise SettingsError(f"score {score!r} is a function, so greater_is_better must be true or false.")
        elif self.greater_is_better not in (None, SCORES[score].sign > 0):
            raise SettingsError(
                f"greater_is_better is {str(self.greater_is_better).lower()}, which contradicts score {score}."
                " Remove it: only a score of the form package.module:function needs it."
            )

    @model_validator(mode="after")
    def _check_score_direction(self) -> Self:
        if self.score:
            self.check_direction(self.score)
        return self

    @model_validator(mode="after")
    def _check_threshold_settings(self) -> Self:
        keys = [key for key in _THRESHOLD_CRITERIA if getattr(self, key) is not None]
        if len(keys) > 1:
            raise ValueError(f"{keys[0]} and {keys[1]} cannot both be set: each decides the threshold. Remove one.")
        if self.score == "cost" and self.miss_cost is None:
            raise ValueError("score is cost, which needs miss_cost.")
        return self
