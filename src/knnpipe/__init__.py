"""From a table to a tested k-nearest-neighbour model and a report.

The command ``knnpipe run`` does the same as `tune`, as a Snakemake workflow that writes its results to files.

Routine Listings
----------------
tune
    Choose a model by cross-validation, refit it and test it.
load_model
    Read a ``model.npz`` that a run or ``Model.save`` wrote.
KNNClassifier, KNNRegressor
    One k-NN setting, as a scikit-learn estimator.
NearestNeighbors
    A reusable index for exact queries.
find_neighbors
    The exact search on its own.
KnnpipeError
    What is raised for a mistake in the data or the settings.

Examples
--------
>>> import knnpipe
>>> from sklearn.datasets import load_iris
>>> flowers = load_iris(as_frame=True).frame
>>> experiment = knnpipe.tune(flowers, target="target")
>>> experiment.model.predict(flowers.head(3))["predicted"].tolist()
[0, 0, 0]
"""

lazy from knnpipe.errors import KnnpipeError
lazy from knnpipe.estimators import KNNClassifier, KNNRegressor
lazy from knnpipe.estimators.neighbors import NearestNeighbors
lazy from knnpipe.neighbors.query import find_neighbors
lazy from knnpipe.saved_model import load_model
lazy from knnpipe.tuning import tune

__all__ = ["KNNClassifier", "KNNRegressor", "KnnpipeError", "NearestNeighbors", "find_neighbors", "load_model", "tune"]
__version__ = "0.4.0"
