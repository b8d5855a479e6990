"""Latitude and longitude as a point on the sphere."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_island_table
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import knnpipe
from knnpipe.check import check
from knnpipe.datasets.schema import Schema
from knnpipe.preprocessing.derived import CoordinateProjector
from knnpipe.preprocessing.training_set import TrainingSet

EARTH_RADIUS_KM = 6371.0088
SMALL_GRID = {"target": "rain", "models": "knn", "k_values": 3, "metrics": "l2", "weights": "uniform", "folds": 2}


def fit_projector(coordinates):
    training = TrainingSet.from_matrix(Schema.from_numeric(2, []), coordinates, coordinates[:, 0], False)
    return CoordinateProjector().fit(np.arange(2), training)


def test_projector_preserves_chord_lengths():
    coordinates = make_island_table(50)[["Lat", "Lon"]].to_numpy()
    projected = fit_projector(coordinates).transform(coordinates)
    chords = 2 * np.sin(haversine_distances(np.radians(coordinates)) / 2)
    assert_allclose(cdist(projected, projected), np.degrees(chords), atol=1e-9)


def test_projector_orders_axes_and_imputes_centroid():
    projector = fit_projector(np.array([[1.0, 10], [-1, 10]]))
    projected = projector.transform(np.array([[1, 10], [0, 11], [np.nan, 50]]))
    assert_allclose(projected, [[1, 0, 0], [0, 1, 0], [0, 0, 0]], atol=0.01)


def test_haversine_search_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X, queries = (rng.uniform([-90, -180], [90, 360], (n_rows, 2)) for n_rows in (900, 50))
    distances = haversine_distances(np.radians(queries), np.radians(X)) * EARTH_RADIUS_KM
    neighbors = knnpipe.find_neighbors(X, queries, 600, "haversine")
    assert_array_equal(neighbors.indices, distances.argsort(axis=1)[:, :600])
    assert_allclose(neighbors.distances, np.sort(distances, axis=1)[:, :600])
    regressor = knnpipe.KNNRegressor(k=1, metric="haversine").fit(X, np.arange(900.0))
    assert_array_equal(regressor.predict(queries), distances.argmin(axis=1))


@pytest.mark.parametrize("metric", ["l2", "haversine"])
def test_results_do_not_depend_on_longitude_convention(tmp_path, metric):
    signed = make_island_table()
    eastward = signed.assign(Lon=signed.Lon % 360)
    first, second = (knnpipe.tune(data, **SMALL_GRID | {"metrics": metric}) for data in (signed, eastward))
    assert first.summary["test"]["knn"]["rmse"] == pytest.approx(second.summary["test"]["knn"]["rmse"])
    first.model.save(tmp_path / "model.npz")
    assert_allclose(knnpipe.load_model(tmp_path).predict(eastward).predicted, first.model.predict(signed).predicted)


def test_predict_rejects_swapped_coordinates():
    data = make_island_table()
    model = knnpipe.tune(data, **SMALL_GRID).model
    with pytest.raises(knnpipe.KnnpipeError, match="swapped"):
        model.predict(data.rename(columns={"Lat": "Lon", "Lon": "Lat"})[:1])


def test_haversine_distances_are_in_kilometers():
    data = make_island_table()
    query = pd.DataFrame({"Lat": [40.0], "Lon": [10.0]})
    prediction = knnpipe.tune(data, **SMALL_GRID | {"metrics": "haversine"}).model.predict(query, neighbors=1)
    nearest = data.loc[prediction.neighbor_1, ["Lat", "Lon"]]
    expected = haversine_distances(np.radians(query), np.radians(nearest)).item() * EARTH_RADIUS_KM
    assert prediction.distance_1[0] == pytest.approx(expected)
    assert prediction.far[0]


def test_haversine_requires_coordinates():
    with pytest.raises(knnpipe.KnnpipeError, match="haversine requires a latitude and a longitude"):
        knnpipe.KNNRegressor(k=1, metric="haversine").fit(np.eye(3), np.arange(3.0))


def test_random_split_also_scores_unseen_locations():
    experiment = knnpipe.tune(make_island_table(), **SMALL_GRID)
    (unseen,) = experiment.summary["on_new"]
    assert unseen["what"] == "places"
    assert unseen["score"] > 1.5 * experiment.summary["test"]["knn"]["rmse"]
    assert len(experiment.tables["error_map"]) == 150


def test_spatial_blocks_are_not_split():
    data = make_island_table()
    clustered = data.assign(Lat=data.Lat.round() + 0.3 + data.rain / 1e5, Lon=data.Lon.round() + 0.3)
    experiment = knnpipe.tune(clustered, spatial_blocks="50km", **SMALL_GRID)
    assert experiment.splits.groupby([data.Lat.round(), clustered.Lon % 360]).part.nunique().max() == 1
    assert "new spatial blocks" in str(experiment)


def test_coordinates_setting_names_or_disables_columns():
    data = make_island_table()
    named = knnpipe.tune(data.set_axis(["a", "b", "rain"], axis=1), coordinates="a,b", **SMALL_GRID)
    assert named.summary["test"] == knnpipe.tune(data, **SMALL_GRID).summary["test"]
    assert not knnpipe.tune(data, coordinates="none", **SMALL_GRID).summary["on_new"]


def test_check_reports_inferred_coordinates(tmp_path):
    make_island_table().to_csv(tmp_path / "rain.csv", index=False)
    result = check({"data": str(tmp_path / "rain.csv"), "target": "rain"})
    assert len(result.settings["coordinates"]) == 2
    assert "one point on the sphere" in " ".join(result.lines)
