"""The neighbor weight functions of the ``weights`` setting. `voting` compiles each with numba."""

import math
from collections.abc import Callable
from typing import NamedTuple


class TieGroup(NamedTuple):
    """The neighbors that lie at one distance from a query, and therefore have the same weight."""

    distance_ratio: float  # Their distance divided by the K-th distance.
    scaled_distance: float  # Their distance divided by the kernel bandwidth, (K + 1) / K × the K-th distance.
    start_fraction: float  # They occupy the ranks from start_fraction × K to stop_fraction × K.
    stop_fraction: float
    n_features: float  # After encoding.
    excess_distance: float  # Their distance minus the nearest neighbor's.


def _compute_optimal_weight(group: TieGroup) -> float:
    """Return the rank weight of Samworth (2012), averaged over the group's ranks."""
    power = 1 + 2 / group.n_features
    secant = (group.stop_fraction**power - group.start_fraction**power) / (group.stop_fraction - group.start_fraction)
    return 1 + group.n_features / 2 * (1 - secant)


# If some neighbors have an infinite weight, they share the whole vote.
WEIGHTS: dict[str, Callable[[TieGroup], float]] = {
    "uniform": lambda group: 1.0,
    "distance": lambda group: 1 / group.distance_ratio,
    "inverse_square": lambda group: 1 / (group.distance_ratio * group.distance_ratio),
    "triangular": lambda group: 1 - group.scaled_distance,
    "epanechnikov": lambda group: 1 - group.scaled_distance * group.scaled_distance,
    "gaussian": lambda group: math.exp(-2 * group.scaled_distance * group.scaled_distance),
    "optimal": _compute_optimal_weight,
}
# Learned models of format 2 use exp(−distance). It is taken relative to the nearest neighbor, to avoid underflow.
EXPONENTIAL = "exponential"
ALL_WEIGHTS = WEIGHTS | {EXPONENTIAL: lambda group: math.exp(-group.excess_distance)}
