"""The baseline that ignores the features."""

from collections.abc import Sequence

import numpy as np

from knnpipe.models.base import Baseline, ModelInfo, Samples
from knnpipe.models.prediction import ClassWeighting, Prediction, compute_class_weights
lazy from knnpipe.preprocessing.training_set import TrainingSet


class DummyModel(Baseline):
    """Predict the mean or the class frequencies or, in a time series, the naive forecast with the lowest error."""

    # It has the first precedence, since a model that only ties with it adds nothing.
    info = ModelInfo(label="dummy", color="#777777", linestyle=":", precedence=0, is_light=True)

    strategy_: str
    prior_: np.ndarray  # (1,) the mean, or (n_classes,) the class frequencies.
    source_columns_: list[int]  # Columns with earlier targets. The last one that is not missing is the forecast.

    def _fit(self, training: TrainingSet) -> None:
        target = training.target
        self.prior_ = (self.class_counts_ if training.n_classes else target.sum(keepdims=True)) / len(target)
        strategies: dict[str, list[int]] = training.schema.naive_forecasts | {
            "commonest class" if training.n_classes else "mean": []
        }

        def compute_loss(strategy: str) -> float:
            outputs = self._predict_outputs(Samples(training.values, training.rows), strategies[strategy])
            if training.n_classes:
                return float(np.count_nonzero(outputs.argmax(axis=1) != target))
            return float(((outputs[:, 0] - target) ** 2).sum())

        self.strategy_ = min(strategies, key=compute_loss) if len(strategies) > 1 else next(iter(strategies))
        self.source_columns_ = strategies[self.strategy_]

    def _predict_outputs(self, samples: Samples, source_columns: list[int]) -> np.ndarray:
        n_classes = len(self.class_counts_)
        outputs = np.tile(self.prior_, (len(samples.rows), 1))
        for column in source_columns:
            earlier_target = samples.values[samples.rows, column]
            if n_classes:
                is_present = earlier_target > 0  # Code 0 is a missing value, and the classes follow.
                outputs[is_present] = earlier_target[is_present, None] - 1 == np.arange(n_classes)
            else:
                outputs[:, 0] = np.where(np.isnan(earlier_target), outputs[:, 0], earlier_target)
        return outputs

    def predict_values(self, samples: Samples) -> np.ndarray:
        return self._predict_outputs(samples, self.source_columns_)[:, 0]

    def predict_proba(self, samples: Samples) -> np.ndarray:
        return self._predict_outputs(samples, self.source_columns_)

    def _get_class_weights(self, class_weightings: Sequence[ClassWeighting]) -> np.ndarray:
        """Follow a decision threshold, but not tuned class weights, which would only change the constant class."""
        has_threshold = any(isinstance(weighting, tuple) for weighting in class_weightings)
        return compute_class_weights(np.ones(len(self.class_counts_)), class_weightings if has_threshold else [0.0])

    def predict_leave_one_out(self, training: TrainingSet, class_weightings: Sequence[ClassWeighting]) -> Prediction:
        blocks = training.blocks
        block_sums = np.zeros((blocks.max() + 1, max(training.n_classes, 1)))
        if training.n_classes:
            np.add.at(block_sums, (blocks, training.target), 1)
        else:
            np.add.at(block_sums[:, 0], blocks, training.target)
        means = (block_sums.sum(axis=0) - block_sums[blocks]) / (len(blocks) - np.bincount(blocks)[blocks, None])
        if not training.n_classes:
            return Prediction.from_values(means[:, 0])
        return Prediction.from_probabilities(means, self._get_class_weights(class_weightings))
