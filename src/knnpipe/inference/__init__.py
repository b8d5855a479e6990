"""The saved model: its predictions, evaluation, conformal intervals, explanations and file format."""
