"""The text and the additive terms that show how a model computed each explained row's prediction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnpipe.inference.explanations import Explanation
from knnpipe.inference.feature_contributions import (
    FeatureContributions,
    decompose_base_predictions,
    decompose_linear_prediction,
)
from knnpipe.model_selection.thresholds import compute_threshold
from knnpipe.models import NEIGHBOR_MODELS
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.models.linear import LinearModel
from knnpipe.models.prediction import compute_class_weights
from knnpipe.report.wording import format_list
from knnpipe.utils.formatting import format_number, format_percent

_MAX_FEATURE_TERMS = 20
_SIGNIFICANT_DIGITS = 4  # Of the largest contribution. All terms of a row have the same number of decimals.
_MIN_RELATIVE_SCALE = 0.01  # Of the largest term. It keeps rounding errors from setting the number of decimals.


class TableRow(NamedTuple):
    """One variable's formatted values for the explained row and for each of its neighbors."""

    name: str
    value: str
    neighbor_values: Sequence[str]
    highlighted: Sequence[int] = ()  # The indices of the neighbors whose value differs substantially.


class Term(NamedTuple):
    """A line of a sum. A total is the sum of the previous total, if any, and the lines in between."""

    label: str
    value: str
    is_total: bool


class PredictionBreakdown(NamedTuple):
    """How a prediction was computed."""

    sentence: str
    target_rows: list[TableRow]  # The neighbors' targets and contributions.
    terms: list[Term]


type _RawTerm = tuple[str, float, bool]  # The fields of `Term`, before formatting.


class BreakdownBuilder:
    """Builds the `PredictionBreakdown` of each row of a batch. ``training_sample`` is a feature matrix."""

    def __init__(self, explanation: Explanation, training_sample: np.ndarray) -> None:
        self._explanation = explanation
        self._schema = schema = explanation.model.schema
        self._estimator = explanation.model.estimators[explanation.name]
        self._predicted = explanation.prediction.predicted[0]
        self._base_decompositions: list[FeatureContributions] = []
        # The learned model of format 2 has a base prediction, but another transformer.
        has_base = explanation.contributions.base_prediction is not None
        if has_base and isinstance(self._estimator.preprocessor.transformer, LearnedEmbedding):
            outputs = self._predicted if schema.classes else np.zeros(len(self._predicted), int)
            self._base_decompositions = decompose_base_predictions(
                self._estimator.preprocessor, schema, explanation.values, training_sample, outputs
            )

    def build_breakdown(self, index: int, neighbors: np.ndarray) -> PredictionBreakdown:
        """Return the breakdown of row ``index`` of the batch. ``neighbors`` are the training rows to display."""
        if self._schema.classes:
            return self._explain_classification(index, neighbors)
        return self._explain_regression(index, neighbors)

    def _explain_regression(self, index: int, neighbors: np.ndarray) -> PredictionBreakdown:
        explanation, name = self._explanation, self._schema.target.name
        contributions = explanation.contributions
        targets = explanation.model.target[neighbors]
        predicted = float(self._predicted[index])
        estimate = format_number(predicted, 4)
        sentence = f"The predicted {name} is {estimate}."
        if "lower" in explanation.uncertainty:
            lower, upper = (format_number(explanation.uncertainty[key].iloc[index], 4) for key in ("lower", "upper"))
            sentence += f" The {self._format_level()} prediction interval is {lower} to {upper}."
        rows = [TableRow(name, f"predicted {estimate}", list(map(format_number, targets)))]
        if explanation.name not in NEIGHBOR_MODELS:
            return PredictionBreakdown(sentence, rows, _format_terms(self._list_linear_terms(index)))

        weights = contributions.weights[index, : len(neighbors)]
        preprocessor = self._estimator.preprocessor
        if contributions.base_prediction is not None and contributions.residuals is not None:
            label, start = "base prediction", float(contributions.base_prediction[index])
            residuals = contributions.residuals[index, : len(neighbors)]
            sentence += " The prediction is the base prediction plus the weighted sum of the neighbors' residuals."
            terms = [*self._list_base_terms(index), ("Base prediction", start, True)]
        elif preprocessor.encoder.scaler_.reference_column >= 0:
            label = f"offset ({self._schema.relative_to})"
            start = float(preprocessor.get_target_offset(explanation.values, np.array([index]))[0])
            residuals = targets - preprocessor.get_target_offset(explanation.model.values, neighbors)
            sentence += (
                f" Under relative scaling, the prediction is this row's offset, {self._schema.relative_to}, plus the"
                " weighted mean of the neighbors' residuals from their own offsets."
            )
            terms = [(f"Offset ({self._schema.relative_to})", start, True)]
        else:
            sentence += " The prediction is the weighted mean of the neighbors' targets."
            return PredictionBreakdown(sentence, [*rows, _format_weights(weights)], [])

        shown_sum = float(weights @ residuals)
        terms.append((f"Contribution of {_describe_neighbors(len(neighbors))}", shown_sum, False))
        if not math.isclose(start + shown_sum, predicted, rel_tol=1e-9):
            terms.append(("Contribution of the other neighbors", predicted - start - shown_sum, False))
        rows += [
            TableRow(label, format_number(start, 4), [format_number(value, 4) for value in targets - residuals]),
            TableRow("residual", "", list(map(_format_signed, residuals))),
            _format_weights(weights),
            TableRow("contribution (weight × residual)", "", list(map(_format_signed, weights * residuals))),
        ]
        return PredictionBreakdown(sentence, rows, _format_terms([*terms, ("Prediction", predicted, True)]))

    def _explain_classification(self, index: int, neighbors: np.ndarray) -> PredictionBreakdown:
        explanation, classes, name = self._explanation, self._schema.classes, self._schema.target.name
        prediction = explanation.prediction
        predicted = int(self._predicted[index])
        label = classes[predicted]
        probability = prediction.get_class_probability(self._predicted)[index]
        sentence = f"The predicted {name} is “{label}”, with a probability of {format_percent(probability)}."
        if probability < prediction.entry_probabilities[prediction.entry_rows == index].max():
            sentence += f" Another class is more probable, but {self._describe_decision_rule(predicted)}."
        if "set" in explanation.uncertainty:
            sentence += f" The {self._format_level()} prediction set contains {self._format_set(index)}."
        targets = explanation.model.target[neighbors]
        rows = [TableRow(name, f"predicted {label}", [classes[target] for target in targets])]
        if explanation.name not in NEIGHBOR_MODELS:
            return PredictionBreakdown(sentence, rows, _format_terms(self._list_linear_terms(index)))

        sentence += f" The predicted class occurs in {(targets == predicted).sum()} of {len(targets)} neighbors shown."
        rows.append(_format_weights(explanation.contributions.weights[index, : len(neighbors)]))
        if explanation.contributions.base_prediction is None:
            return PredictionBreakdown(sentence, rows, [])
        terms = self._list_base_terms(index)
        base = sum(value for _, value, _ in terms)
        if not terms:
            preprocessor = self._estimator.preprocessor
            encoded = preprocessor.encode(explanation.values, np.array([index]))
            base = preprocessor.transformer.predict_base(encoded)[0, predicted]
        terms += [
            (f"Base prediction (probability of “{label}”)", base, True),
            ("Contribution of the neighbors and of calibration", probability - base, False),
            ("Predicted probability", probability, True),
        ]
        return PredictionBreakdown(sentence, rows, _format_terms(terms, max_decimals=3))

    def _format_level(self) -> str:
        return f"{format_number(100 * self._explanation.level)}%"

    def _format_set(self, index: int) -> str:
        members = self._explanation.uncertainty["set"].iloc[index]
        if any("|" in label for label in self._schema.classes):  # The separator would be ambiguous.
            return str(members)
        return format_list([f"“{label}”" for label in members.split("|")])

    def _describe_decision_rule(self, predicted: int) -> str:
        class_counts = self._schema.count_classes(self._explanation.model.target)
        if len(class_counts) != 2:
            return "this one has a larger class weight"
        class_weights = compute_class_weights(class_counts, [self._estimator.candidate.class_weighting])[0]
        threshold = compute_threshold(class_weights, predicted, 1 - predicted)
        return f"the decision threshold for this one is {format_percent(threshold, 1)}"

    def _list_base_terms(self, index: int) -> list[_RawTerm]:
        if not self._base_decompositions:
            return []
        return _list_feature_terms("Intercept (every feature at its mean effect)", self._base_decompositions[index])

    def _list_linear_terms(self, index: int) -> list[_RawTerm]:
        """Return the terms of a linear model's prediction or log odds, or none for another baseline."""
        if not isinstance(self._estimator, LinearModel):
            return []
        classes = self._schema.classes
        predicted = int(self._predicted[index]) if classes else 0
        row = self._explanation.values[index]
        decomposition, runner_up = decompose_linear_prediction(self._estimator, self._schema, row, predicted)
        label = f"Log odds of “{classes[predicted]}” against “{classes[runner_up]}”" if classes else "Prediction"
        total = decomposition.constant + decomposition.by_feature.sum()
        return [*_list_feature_terms("Intercept", decomposition), (label, total, True)]


def _list_feature_terms(constant_label: str, decomposition: FeatureContributions) -> list[_RawTerm]:
    by_feature = decomposition.by_feature
    terms = [(str(name), value, False) for name, value in by_feature.iloc[:_MAX_FEATURE_TERMS].items()]
    if len(by_feature) > _MAX_FEATURE_TERMS:
        terms.append(("Other features", by_feature.iloc[_MAX_FEATURE_TERMS:].sum(), False))
    return [(constant_label, decomposition.constant, False), *terms]


def _format_terms(terms: list[_RawTerm], max_decimals: int = 20) -> list[Term]:
    """Format the lines of a sum. Each has a sign, except the first and the totals."""
    is_signed = [index > 0 and not is_total for index, (_, _, is_total) in enumerate(terms)]
    magnitudes = np.abs([value for _, value, _ in terms])
    scales = magnitudes * np.where(is_signed, 1, _MIN_RELATIVE_SCALE)
    scale = scales[np.isfinite(scales)].max(initial=0) or 1  # A class with no training row has an infinite intercept.
    decimals = min(max(_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale)), 0), max_decimals)
    return [
        Term(label, f"{value:{'+' if has_sign else ''}z,.{decimals}f}".replace("-", "−"), is_total)
        for (label, value, is_total), has_sign in zip(terms, is_signed, strict=True)
    ]


def _format_weights(weights: np.ndarray) -> TableRow:
    return TableRow("weight", "", [format_percent(weight, 1).replace("-", "−") for weight in weights])


def _format_signed(value: float) -> str:
    return f"{'+' if value >= 0 else ''}{format_number(value, 4)}"


def _describe_neighbors(count: int) -> str:
    return "the nearest neighbor" if count == 1 else f"the {count} nearest neighbors"
