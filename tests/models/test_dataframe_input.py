"""The scikit-learn estimators accept data frames with categories and missing values."""

from sklearn.model_selection import cross_val_score

from knnpipe import KNNClassifier, KNNRegressor


def test_classifier_accepts_categories_and_missing_values(penguins):
    features = penguins.drop(columns="species")
    assert features.isna().any(axis=None)
    assert cross_val_score(KNNClassifier(scaling="standard"), features, penguins.species).mean() > 0.95


def test_regressor_accepts_categories(penguins):
    data = penguins[["species", "body_mass_g"]].dropna()
    regressor = KNNRegressor(k=1).fit(data, data.body_mass_g)
    assert regressor.predict(data).tolist() == data.body_mass_g.tolist()
