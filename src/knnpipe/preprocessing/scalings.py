"""The registry of scalings. A scaling configures the `FeatureEncoder` and names the `Transformer` that follows it.

To add one, write a `Transformer` class and add an entry to `SCALINGS`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnpipe.errors import SettingsError, suggest_choice
from knnpipe.preprocessing.transformers import (
    PCA,
    IdentityTransformer,
    QuantileTransformer,
    StandardNormalVariate,
    TopFeatureSelector,
    Transformer,
)

LEARNED = "learned"
LEARNED_FORMAT2 = "soft_vote"  # The stored name of the learned model of model.npz format 2.
# Prefixes of a scaling's name. Both set `Scaling.keeps_all_columns`, and the second also `Scaling.omits_false_levels`.
ALL_COLUMNS_PREFIX, PRESENCE_PREFIX = "all-", "presence-"
_RELATIVE_TOLERANCE = 16 * np.finfo(float).eps

type CenterAndScale = tuple[np.ndarray, np.ndarray]


class ColumnStatistics(NamedTuple):
    """Statistics of the imputed numeric training columns, and each way to derive a center and a scale from them."""

    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    get_matrix: Callable[[], np.ndarray]  # Deferred, because only quartiles need the whole matrix.

    @property
    def is_varying(self) -> np.ndarray:
        """Whether each column varies by more than rounding error."""
        magnitude = np.maximum(np.abs(self.minimum), np.abs(self.maximum))
        return (self.maximum - self.minimum > _RELATIVE_TOLERANCE * magnitude) & (self.std > 0)

    def get_identity_scale(self) -> CenterAndScale:
        return np.zeros_like(self.mean), np.ones_like(self.std)

    def get_standard_scale(self) -> CenterAndScale:
        return self.mean, self.std

    def get_minmax_scale(self) -> CenterAndScale:
        return self.minimum, self.maximum - self.minimum

    def get_nonnegative_scale(self) -> CenterAndScale:
        """Return the shift that raises each negative minimum to 0."""
        return np.minimum(self.minimum, 0), np.ones_like(self.std)

    def get_robust_scale(self) -> CenterAndScale:
        """Return the median and the interquartile range, or the standard deviation where that range is 0."""
        lower, median, upper = np.quantile(self.get_matrix(), [0.25, 0.5, 0.75], axis=0)
        return median, np.where(upper - lower > _RELATIVE_TOLERANCE * np.abs(median), upper - lower, self.std)


class Scaling(NamedTuple):
    get_center_and_scale: Callable[[ColumnStatistics], CenterAndScale] = ColumnStatistics.get_standard_scale
    transformer_class: type[Transformer] | None = IdentityTransformer  # None if the model supplies the transformer.
    label: str = ""  # Precedes the word "scaling" in the report. The default is the name.
    is_sized: bool = False  # The name ends in an integer, which is passed to `transformer_class`.
    is_supervised: bool = False  # Fitting uses the target.
    extrapolates: bool = False  # The model that uses it extrapolates a linear trend.
    encodes_levels: bool = False  # A high-cardinality category is target encoded, in place of pooling its levels.
    hashes_levels: bool = False  # Its levels also share a few indicators, so that rows of one level are closer.
    follows_snv: bool = False  # Rows are standardized first, as `Schema.snv` says.
    is_relative: bool = False  # `Schema.relative_to` is subtracted from the other quantities and from the target.
    is_coordinates_only: bool = False  # The only output is the position on the sphere, in km.
    is_gower: bool = False  # The l1 distance is the mean over features of a difference in [0, 1], as in Gower's.
    keeps_all_columns: bool = False  # No numeric column is dropped, so each has the same index in every fit.
    omits_false_levels: bool = False  # A true/false or yes/no category is one column, in which 0 means absent.

    @property
    def has_transformer(self) -> bool:
        return self.transformer_class is not IdentityTransformer


SCALINGS = {
    "standard": Scaling(),
    "minmax": Scaling(ColumnStatistics.get_minmax_scale, label="min-max"),
    "robust": Scaling(ColumnStatistics.get_robust_scale),
    "none": Scaling(ColumnStatistics.get_identity_scale, label="no"),
    "nonnegative": Scaling(ColumnStatistics.get_nonnegative_scale, label="non-negative"),
    "relative": Scaling(ColumnStatistics.get_identity_scale, is_relative=True),
    "rank": Scaling(ColumnStatistics.get_identity_scale, QuantileTransformer),
    "snv": Scaling(ColumnStatistics.get_identity_scale, StandardNormalVariate, label="row-wise (SNV)"),
    "pca": Scaling(transformer_class=PCA, is_sized=True),
    "top": Scaling(transformer_class=TopFeatureSelector, is_sized=True, is_supervised=True),
}
# Implied by a metric or a model, and not valid in the ``scalings`` setting.
_IMPLICIT_SCALINGS = {
    "linear": Scaling(extrapolates=True, encodes_levels=True, follows_snv=True),
    "external": Scaling(follows_snv=True),
    "haversine": Scaling(ColumnStatistics.get_identity_scale, is_coordinates_only=True),
    "gower": Scaling(ColumnStatistics.get_minmax_scale, is_gower=True),
    LEARNED: Scaling(
        transformer_class=None,
        is_supervised=True,
        extrapolates=True,
        encodes_levels=True,
        hashes_levels=True,
        follows_snv=True,
    ),
    LEARNED_FORMAT2: Scaling(transformer_class=None),
}


def parse_scaling_name(name: str) -> tuple[str, int]:
    """Split ``pca10`` into ``("pca", 10)``. A name that does not end in an integer has size 0."""
    match = re.fullmatch(r"(.*?)[ _-]?(\d{1,9})", name)
    return (match[1], int(match[2])) if match else (name, 0)


def normalize_scaling_name(name: str) -> str:
    """Return the canonical form of a value of ``scalings``, or raise `SettingsError` if it is invalid."""
    stem, size = parse_scaling_name(name.strip().lower())
    if stem in SCALINGS and SCALINGS[stem].is_sized == (size > 0):
        return f"{stem}{size or ''}"
    if stem == LEARNED:
        raise SettingsError("learned is a model. List it in models.")
    examples = [f"{key}10" if scaling.is_sized else key for key, scaling in SCALINGS.items()]
    raise SettingsError(suggest_choice(stem, examples))


def get_scaling(name: str) -> Scaling:
    """Return the scaling with a canonical name, such as ``pca10`` or ``gower``."""
    if name.startswith((ALL_COLUMNS_PREFIX, PRESENCE_PREFIX)):
        scaling = get_scaling(name.partition("-")[2])
        return scaling._replace(keeps_all_columns=True, omits_false_levels=name.startswith(PRESENCE_PREFIX))
    return _IMPLICIT_SCALINGS.get(name) or SCALINGS[parse_scaling_name(name)[0]]
