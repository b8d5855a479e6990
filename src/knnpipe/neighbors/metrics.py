"""The registry of distance metrics, and the parsing of their names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from knnpipe.errors import SettingsError, suggest_choice

# Metric codes, on which the kernels branch.
L1, L2, CHEBYSHEV, MINKOWSKI, DOT, COSINE = range(6)
# An *opcode* selects the arithmetic of a distance estimate. It is a metric code for float64, or one of these 8-bit
# operations: the inner product, and the sum of absolute differences.
INT8_DOT, INT8_SAD = 8, 9
PAIRWISE = -1  # The code of a metric that has no kernel, and is computed by `Metric.function`.


class Metric(NamedTuple):
    """A distance metric, and the constraints that it puts on the rest of the pipeline."""

    code: int
    p: float = 0.0  # The exponent, for MINKOWSKI only.
    description: str = "the p-th root of the summed p-th powers of the differences"
    supports_weights: bool = True  # Distances are non-negative, as distance weights and outlier detection require.
    is_angular: bool = False  # A row with an extreme norm does not get a large distance.
    is_geodesic: bool = False  # Rows are 3-D points in km, and chord lengths are converted to great-circle distances.
    preprocessor: str = ""  # A required preprocessor, which overrides the `scalings` setting.
    reported_scaling: str = ""  # The scaling that result tables show for that preprocessor.
    scalings: tuple[str, ...] = ()  # If not empty, the only scalings that are meaningful. The first is the default.
    function: str = ""  # For PAIRWISE: a metric name of SciPy's cdist, or package.module:function.
    whitening: str = ""  # "variance" or "covariance": the statistic of the training rows by which rows are whitened.
    is_nonnegative: bool = False  # The features must not be negative.
    is_boolean: bool = False  # Each nonzero feature is converted to true.

    @property
    def is_imported(self) -> bool:
        """Whether a search imports and runs the user's code."""
        return ":" in self.function

    def resolve_scaling(self, scaling: str, configured_scalings: Sequence[str]) -> str:
        """Return ``scaling`` if the metric supports it, else a configured scaling that it supports, or its default."""
        if not self.scalings:
            return self.reported_scaling or scaling
        return next(name for name in (scaling, *configured_scalings, *self.scalings) if name in self.scalings)


_NONNEGATIVE = Metric(PAIRWISE, scalings=("nonnegative", "none", "minmax"), is_nonnegative=True)
_BOOLEAN = Metric(PAIRWISE, scalings=("none",), is_boolean=True)
_SCIPY_METRICS = {
    "braycurtis": _NONNEGATIVE._replace(description="the sum of absolute differences divided by the sum of both rows"),
    "jensenshannon": _NONNEGATIVE._replace(description="the square root of the Jensen-Shannon divergence"),
    "canberra": Metric(
        PAIRWISE, description="the sum of |x − y| / (|x| + |y|)", scalings=("none", "nonnegative", "minmax")
    ),
    "correlation": Metric(PAIRWISE, description="1 minus the Pearson correlation of two rows"),
    "sqeuclidean": Metric(PAIRWISE, description="the sum of squared differences"),
    "hamming": Metric(PAIRWISE, description="the fraction of columns that differ", scalings=("none",)),
    "jaccard": _BOOLEAN._replace(description="1 minus the intersection over union of two rows' nonzero columns"),
    "dice": _BOOLEAN._replace(description="the Dice dissimilarity of two rows' nonzero columns"),
    "rogerstanimoto": _BOOLEAN._replace(description="the Rogers-Tanimoto dissimilarity of two rows' nonzero columns"),
    "russellrao": _BOOLEAN._replace(description="the fraction of columns that are 0 in either row"),
    "sokalsneath": _BOOLEAN._replace(description="the Sokal-Sneath dissimilarity of two rows' nonzero columns"),
    "yule": _BOOLEAN._replace(description="the Yule dissimilarity of two rows' nonzero columns"),
}

METRICS = {
    "l1": Metric(L1, description="the Manhattan distance, Σ|x − y|"),
    "l2": Metric(L2, description="the Euclidean distance"),
    "cosine": Metric(COSINE, description="1 minus the cosine similarity", is_angular=True),
    "dot": Metric(DOT, description="the negative inner product", supports_weights=False, is_angular=True),
    "chebyshev": Metric(CHEBYSHEV, description="the maximum absolute difference, max |x − y|"),
    "haversine": Metric(
        L2,
        description="the great-circle distance, in km",
        preprocessor="haversine",
        reported_scaling="none",
        is_geodesic=True,
    ),
    "gower": Metric(
        L1,
        description="the mean absolute difference, as a fraction of each column's range",
        preprocessor="gower",
        reported_scaling="minmax",
    ),
    "seuclidean": Metric(
        L2, description="the Euclidean distance after scaling columns to unit variance", whitening="variance"
    ),
    "mahalanobis": Metric(L2, description="the Euclidean distance between whitened rows", whitening="covariance"),
    **{name: metric._replace(function=name) for name, metric in _SCIPY_METRICS.items()},
}
_ALIASES = {
    "manhattan": "l1",
    "cityblock": "l1",
    "euclidean": "l2",
    "minkowski": "l2",  # SciPy's default exponent.
    "linf": "chebyshev",
    "chebychev": "chebyshev",
    "matching": "hamming",
}
_FUNCTION_PATTERN = re.compile(r"\w+(\.\w+)*:(?!\d)\w+")
_MINKOWSKI_PATTERN = re.compile(r"(?:l|minkowski)[ _:(]?(?:p=)?(\d+(?:\.\d+)?)\)?")


def normalize_metric_name(metric: str) -> str:
    """Return the canonical name of a metric, such as ``l2`` for ``euclidean`` or ``l3`` for ``minkowski3``.

    The name of a function keeps its case, and is not imported.
    """
    name = str(metric).strip()
    if _FUNCTION_PATTERN.fullmatch(name):
        return name
    name = name.lower()
    name = _ALIASES.get(name, name)
    if name in METRICS:
        return name
    if (match := _MINKOWSKI_PATTERN.fullmatch(name)) and 1 <= float(match[1]) <= 1000:
        return f"l{float(match[1]):g}"
    raise SettingsError(
        f"{metric!r} is not a metric. {suggest_choice(name, [*METRICS, *_ALIASES])} "
        "Write a Minkowski distance as l<p>, with p from 1 to 1000, such as l1.5 or l3, "
        "and your own metric as package.module:function."
    )


def get_metric(metric: str) -> Metric:
    """Return the metric for any name that `normalize_metric_name` accepts. This imports nothing."""
    name = normalize_metric_name(metric)
    if ":" in name:
        return Metric(PAIRWISE, description="a user-defined function", function=name)
    return METRICS[name] if name in METRICS else Metric(MINKOWSKI, float(name[1:]))
