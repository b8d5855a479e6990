"""Time-series forecasting as tabular prediction: lag features, calendar features and one model per step."""
