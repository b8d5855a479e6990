"""A score that the user's function computes from ``(y_true, y_pred)``.

The function takes no sample weights, so a bootstrap replicate repeats each row as many times as its block was sampled.
"""

import math
import reprlib
import threading
import warnings
from collections.abc import Callable, Iterator
from numbers import Real
from typing import NamedTuple

lazy import numpy as np

from knnpipe.config.external import import_object
from knnpipe.errors import SettingsError, format_count, shorten_text
lazy from knnpipe.scoring.statistics import BootstrapWeights

type Label = bool | int | float | str

# Neither the user's function nor `warnings.catch_warnings` is known to be thread-safe.
_CALL_LOCK = threading.RLock()


class UserScore(NamedTuple):
    """The setting ``score: package.module:function``. It is plain data, so jobs can store and exchange it."""

    name: str
    greater_is_better: bool
    labels: tuple[Label, ...] = ()  # The user's label of each class index. Empty in regression.
    code_version: tuple[str, ...] = ()  # Makes the scores of an edited function compare unequal, which reruns jobs.

    def compute_scores(
        self,
        target: np.ndarray,
        predicted: np.ndarray,
        bootstrap: BootstrapWeights | None = None,
        allow_failure: bool = False,
    ) -> np.ndarray:
        """Call the function for each class weighting and each bootstrap replicate.

        Parameters
        ----------
        target : ndarray of shape (n_rows,)
            Values or class indices.
        predicted : ndarray of shape (n_weightings, n_rows)
        bootstrap : BootstrapWeights, optional
            Its weights must be whole numbers. The default is one replicate that has each row once.
        allow_failure : bool
            Whether an exception means an undefined score. It always does in a bootstrap replicate, and if the target
            or the prediction is constant.

        Returns
        -------
        ndarray of shape (n_weightings, n_replicates)
            NaN where the score is undefined or infinite.

        Raises
        ------
        SettingsError
            If the function returns anything but one real number, or raises an exception that is not allowed.
        """
        function = import_object(self.name)
        labels = np.array(self.labels)
        allow_failure = allow_failure or bootstrap is not None
        scores: dict[bytes, list[float]] = {}  # Several class weightings often give the same predictions.
        # Warnings are ignored, since each would be repeated for hundreds of replicates.
        with _CALL_LOCK, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for values in predicted:
                if (key := values.tobytes()) not in scores:
                    samples = self._iter_samples(target, values, bootstrap)
                    scores[key] = [self._call_function(function, labels, *sample, allow_failure) for sample in samples]
        return np.array([scores[values.tobytes()] for values in predicted])

    def is_cost_sensitive(self) -> bool:
        """Return whether the cost of one error depends on its class, as it does in any score but an error count."""
        n_classes = len(self.labels)
        target = np.append(np.arange(n_classes).repeat(2), [0] * 3)  # Class 0 is the majority.
        scores = []
        for class_index in range(n_classes):
            predicted = target.copy()
            predicted[2 * class_index] = (class_index + 1) % n_classes
            scores.append(self.compute_scores(target, predicted[None], allow_failure=True).item())
            if not math.isclose(scores[-1], scores[0]):
                return True
        return False

    def _iter_samples(
        self, target: np.ndarray, predicted: np.ndarray, bootstrap: BootstrapWeights | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the target and the prediction of each replicate, as new arrays in row order."""
        if bootstrap is None:
            yield target.copy(), predicted.copy()
            return
        for block_counts in bootstrap.weights.T:
            counts = block_counts.astype(np.intp)[bootstrap.blocks]
            yield target.repeat(counts), predicted.repeat(counts)

    def _call_function(
        self,
        function: Callable[[np.ndarray, np.ndarray], object],
        labels: np.ndarray,
        target: np.ndarray,
        predicted: np.ndarray,
        allow_failure: bool,
    ) -> float:
        if not len(target):
            return math.nan
        allow_failure = allow_failure or np.ptp(target) == 0 or np.ptp(predicted) == 0
        try:
            result = function(labels[target], labels[predicted]) if self.labels else function(target, predicted)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:  # User code may raise anything.
            if allow_failure:
                return math.nan
            raise SettingsError(
                f"score {self.name!r} failed on {format_count(len(target), 'row')} with {type(error).__name__}:"
                f" {shorten_text(' '.join(str(error).split()), 400).rstrip('.')}. It must take (y_true, y_pred),"
                " and return a number, or NaN where it is undefined."
            ) from error
        value = result.item() if isinstance(result, np.ndarray | np.generic) and result.ndim == 0 else result
        if not isinstance(value, Real):
            raise SettingsError(f"score {self.name!r} must return one real number, not {reprlib.repr(result)}.")
        return float(value) if math.isfinite(value) else math.nan
