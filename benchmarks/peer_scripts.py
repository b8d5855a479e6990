"""The scripts that knnpipe replaces: python benchmarks/peer_scripts.py grid|expert FILE [FRACTION]

`grid` is a GridSearchCV, and `expert` searches once per metric and fold. Both classify column y, and print the test
accuracy. With FRACTION, they instead time that fraction of one fold's validation rows for each metric, and print the
extrapolated seconds for the whole grid. `expert` needs scikit-learn-intelex, so run it with
.venv/peers/bin/python.
"""

import sys
import time

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, normalize
from threadpoolctl import threadpool_limits

K_VALUES = [1, 3, 5, 7, 9, 11, 15, 21, 25, 35, 51]
METRICS = ["manhattan", "euclidean", "cosine"]


def load_data(path):
    if path.endswith(".npz"):
        arrays = np.load(path)
        return arrays["X"], arrays["y"], StandardScaler()
    table = pd.read_csv(path)
    X, y = table.drop(columns="y"), pd.factorize(table.y)[0]
    if X.select_dtypes(exclude="number").empty:
        return X.to_numpy(), y, StandardScaler()
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categorical = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return (
        X,
        y,
        make_column_transformer((numeric, make_column_selector(dtype_include="number")), remainder=categorical),
    )


def take_rows(X, indices):
    return X.iloc[indices] if isinstance(X, pd.DataFrame) else X[indices]


def run_grid_search(X, y, X_test, y_test, scaler, fraction):
    pipeline = Pipeline([("scale", scaler), ("knn", KNeighborsClassifier())])
    if not fraction:
        parameter_grid = {
            "knn__n_neighbors": K_VALUES,
            "knn__metric": METRICS,
            "knn__weights": ["uniform", "distance"],
        }
        return GridSearchCV(pipeline, parameter_grid, n_jobs=2).fit(X, y).score(X_test, y_test)
    (train, validation), *_ = StratifiedKFold().split(X, y)
    validation, seconds = validation[: int(fraction * len(validation))], 0
    threadpool_limits(1)  # GridSearchCV runs two fits in parallel, each on one thread.
    for metric in METRICS:
        pipeline.set_params(knn__metric=metric, knn__n_neighbors=11).fit(take_rows(X, train), y[train])
        pipeline.predict(take_rows(X, validation[:50]))  # Warm up, so that start-up costs are not extrapolated.
        start = time.perf_counter()
        pipeline.score(take_rows(X, validation), y[validation])
        seconds += (time.perf_counter() - start) / fraction * 5 * 2 * len(K_VALUES) / 2
    return seconds


def evaluate_fold(X, y, queries, y_true, scaler, metric):
    """Search once, and return the accuracy for each K and weighting, and the seconds that the queries took."""
    from sklearnex.neighbors import NearestNeighbors

    X, queries = scaler.fit_transform(X).astype(np.float32), scaler.transform(queries).astype(np.float32)
    if metric == "cosine":
        X, queries, metric = normalize(X), normalize(queries), "euclidean"
    index = NearestNeighbors(n_neighbors=max(K_VALUES), metric=metric, algorithm="brute").fit(X)
    index.kneighbors(queries[:2])  # Warm up, so that start-up costs are not extrapolated.
    start = time.perf_counter()
    distances, neighbors = index.kneighbors(queries)
    accuracies, query_indices = [], np.arange(len(queries))
    for weights in (np.ones_like(distances), 1 / np.maximum(distances, 1e-12)):
        votes = np.zeros((len(queries), y.max() + 1))
        for k in range(1, max(K_VALUES) + 1):
            votes[query_indices, y[neighbors[:, k - 1]]] += weights[:, k - 1]
            accuracies += [np.mean(votes.argmax(axis=1) == y_true)] if k in K_VALUES else []
    return accuracies, time.perf_counter() - start


def run_expert_script(X, y, X_test, y_test, scaler, fraction):
    folds = list(StratifiedKFold().split(X, y))

    def evaluate(train, validation, metric):
        return evaluate_fold(take_rows(X, train), y[train], take_rows(X, validation), y[validation], scaler, metric)

    if fraction:
        train, validation = folds[0]
        times = [evaluate(train, validation[: int(fraction * len(validation))], metric)[1] for metric in METRICS]
        # The test search costs about twice a fold's, and is counted with the fastest metric.
        return (5 * sum(times) + 2 * min(times)) / fraction
    scores = [[evaluate(*fold, metric)[0] for fold in folds] for metric in METRICS]
    means = np.mean(scores, axis=1)
    best_metric, best_index = np.unravel_index(means.argmax(), means.shape)
    return evaluate_fold(X, y, X_test, y_test, scaler, METRICS[best_metric])[0][best_index]


if __name__ == "__main__":
    X, y, scaler = load_data(sys.argv[2])
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    run_script = {"grid": run_grid_search, "expert": run_expert_script}[sys.argv[1]]
    print(run_script(X, y, X_test, y_test, scaler, float(sys.argv[3]) if sys.argv[3:] else 0))
