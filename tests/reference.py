"""Slow NumPy reference implementations of the search and the vote."""

import numpy as np


def compute_distances(train, query, metric):
    train, query = np.asarray(train, float), np.asarray(query, float)
    if metric == "dot":
        return -(train * query).sum(axis=1)
    if metric == "cosine":
        norms, query_norm = np.sqrt((train**2).sum(axis=1)), np.sqrt((query**2).sum())
        with np.errstate(all="ignore"):
            result = 0.5 * ((train * (1 / norms[:, None]) - query * (1 / query_norm)) ** 2).sum(axis=1)
        return np.where((norms <= 1e-150) | (query_norm <= 1e-150), 1.0, np.where(result > 1e-28, result, 0))
    differences = np.abs(train - query)
    if metric == "chebyshev":
        return differences.max(axis=1)
    if metric == "l1":
        return differences.sum(axis=1)
    if metric == "l2":
        return np.sqrt((differences**2).sum(axis=1))
    p, largest = float(metric[1:]), differences.max(axis=1, keepdims=True)
    return largest[:, 0] * ((differences / np.where(largest > 0, largest, 1)) ** p).sum(axis=1) ** (1 / p)


def find_neighbors(train, queries, k, metric):
    distance_matrix = np.array([compute_distances(train, query, metric) for query in queries])
    order = np.argsort(distance_matrix, axis=1, kind="stable")[:, :k]
    return order, np.take_along_axis(distance_matrix, order, axis=1)


def compute_vote_weights(train, query, k, metric, weights):
    """Return each training row's weight in the vote for one query, and its distance after merging ties."""
    distances = compute_distances(train, query, metric)
    kth_distance = np.sort(distances)[k - 1]
    tied = (distances >= kth_distance - 1e-9 * abs(kth_distance)) & (
        distances <= kth_distance + 1e-9 * abs(kth_distance)
    )
    nearer = (distances < kth_distance) & ~tied
    vote_weights = nearer + tied * (k - nearer.sum()) / tied.sum()
    distances = np.where(tied, kth_distance, distances)
    if weights in ("distance", "inverse_square"):
        vote_weights = vote_weights * (
            distances == 0 if (distances == 0).any() else distances ** (-1.0 if weights == "distance" else -2.0)
        )
    elif weights == "optimal":
        rank, n_features = np.arange(1, k + 1), train.shape[1]
        steps = rank ** (1 + 2 / n_features) - (rank - 1) ** (1 + 2 / n_features)
        by_rank = (1 + n_features / 2 - n_features / (2 * k ** (2 / n_features)) * steps) / k
        by_row = np.zeros(len(distances))
        by_row[np.argsort(distances)[:k]] = by_rank
        vote_weights = np.array([by_row[np.isclose(distances, value, rtol=1e-9, atol=0)].mean() for value in distances])
    elif weights != "uniform":
        scaled = distances / (kth_distance * (k + 1) / k) if kth_distance else np.zeros(len(distances))
        vote_weights = (
            vote_weights
            * {"triangular": 1 - scaled, "epanechnikov": 1 - scaled**2, "gaussian": np.exp(-2 * scaled**2)}[weights]
        )
    return vote_weights / vote_weights.sum(), distances


def predict_values(train, y, queries, k, metric="l2", weights="uniform"):
    return np.array([compute_vote_weights(train, query, k, metric, weights)[0] @ y for query in queries])


def predict_classes(train, y, queries, k, metric="l2", weights="uniform"):
    """Return the probabilities and predicted labels for classes 0, 1, ..."""
    probabilities, predicted, counts = [], [], np.bincount(y)
    for query in queries:
        vote_weights, distances = compute_vote_weights(train, query, k, metric, weights)
        votes = np.bincount(y, vote_weights, len(counts))
        best = np.flatnonzero(votes >= votes.max() * (1 - 1e-9))
        nearest = np.array([distances[y == label].min() for label in best])
        best = best[nearest <= nearest.min() + 1e-9 * abs(nearest.min())]
        probabilities.append(votes)
        predicted.append(best[np.argmax(counts[best])])
    return np.array(probabilities), np.array(predicted)
