"""The figure registry. To add a figure, add a `Plot` to `FIGURES` and its table to `inspection.figure_tables`.

The workflow imports this package while it builds its job graph, so its modules must import matplotlib, pandas and
numba lazily. A change here reruns only the figures and the report, so no stored result may be computed here.
"""

from knnpipe.report.plots import classification, complexity, errors, features, folds, forecasts, geometry
from knnpipe.report.plots.base import Plot

# By file name, in the order of the report.
FIGURES: dict[str, type[Plot]] = {
    "confusion": classification.ConfusionMatrixPlot,
    "roc": classification.RocPlot,
    "calibration": classification.CalibrationPlot,
    "predicted_actual": errors.PredictionErrorPlot,
    "error_map": errors.ErrorMapPlot,
    "forecast": forecasts.ForecastPlot,
    "error_by_step": forecasts.ScoreByStepPlot,
    "subgroups": errors.SubgroupPlot,
    "importance": features.PermutationImportancePlot,
    "coefficients": features.CoefficientPlot,
    "learned_distance": features.FeatureWeightPlot,
    "folds": folds.FoldScorePlot,
    "splits": folds.SplitPlot,
    "error_by_k": complexity.ValidationCurvePlot,
    "fitted_curves": geometry.FittedCurvePlot,
    "decision_regions": geometry.DecisionRegionPlot,
    "generalisation_gap": complexity.GeneralizationGapPlot,
    "bias_variance": complexity.BiasVariancePlot,
    "learning_curve": complexity.LearningCurvePlot,
    "nearest_point": geometry.NearestPointPlot,
}
