"""The peer models that run through `isolated.call_isolated`."""

import pandas as pd


def predict_catboost(train_columns, y, test_columns, categorical_features, n_classes):
    """Fit CatBoost on a dict of lists. Return its predictions, or if ``n_classes`` > 0, (probabilities, classes)."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    options = {"one_hot_max_size": 16} if n_classes > 2 or len(categorical_features) > 20 else {}
    model_type = CatBoostClassifier if n_classes else CatBoostRegressor
    model = model_type(verbose=0, cat_features=categorical_features, allow_writing_files=False, **options)
    model.fit(pd.DataFrame(train_columns), y)
    X_test = pd.DataFrame(test_columns)
    return (model.predict_proba(X_test), model.classes_) if n_classes else model.predict(X_test)


def forecast_ets(histories, horizon, season_length):
    """Return AutoETS's forecast for each array in ``histories``."""
    from statsforecast.models import AutoETS

    return [AutoETS(season_length=season_length).forecast(y, horizon)["mean"] for y in histories]


def forecast_arima(series, horizon, season_length):
    """Return AutoARIMA's forecast for each (target, past covariates, future covariates) in ``series``."""
    from statsforecast.models import AutoARIMA

    model = AutoARIMA(season_length=season_length, approximation=True)
    return [model.forecast(y, horizon, X=X, X_future=X_future)["mean"] for y, X, X_future in series]
