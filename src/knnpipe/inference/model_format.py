"""The names under which each class's attributes are stored in ``model.npz``.

The keys are attributes and may be renamed. The values are the file format: changing one needs a new `FORMAT_VERSION`,
a migration in `serialization`, and a fixture in ``tests/formats/``. Named tuples are stored as lists, by position.
"""

from typing import get_type_hints

from knnpipe.datasets.schema import Column, Schema
from knnpipe.forecasting.calendar import Calendar
from knnpipe.forecasting.lag_features import ForecastSchema, History
from knnpipe.inference.conformal import ConformalCalibration
from knnpipe.inference.evaluation_settings import EvaluationSettings
from knnpipe.io.table import ReadOptions
from knnpipe.models.base import Candidate
from knnpipe.models.dummy import DummyModel
from knnpipe.models.learned.additive import AdditiveFunction
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.models.learned.format2 import Format2Embedding
from knnpipe.models.learned.gam import GAM, PowerLink
from knnpipe.models.linear import LinearModel
from knnpipe.preprocessing import transformers
from knnpipe.preprocessing.derived import CoordinateProjector, DerivedFeatures, MissingIndicator
from knnpipe.preprocessing.encoding import FeatureEncoder
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.scalings import SCALINGS
from knnpipe.preprocessing.spectra import RowStandardizer
from knnpipe.preprocessing.target_encoding import ColumnEffects, TargetEncoder
from knnpipe.preprocessing.text import Format4TextEncoder

FORMAT_VERSION = 5

_SCHEMA_NAMES = {
    "columns": "columns",
    "target": "target",
    "read_options": "reading",
    "detected_options": "usual",
    "file_columns": "file_names",
    "time": "time",
    "relative_to": "relative_to",
    "max_levels": "max_levels",
    "passthrough_columns": "carried",
    "trend_features": "trend",
    "coordinates": "place",
    "has_text_labels": "has_text_labels",
    "snv": "snv",
}
_FORECAST_NAMES = {
    "lags": "lags",
    "calendar": "calendar",
    "history": "history",  # `serialization` moves it out of the schema, to the first step's entry.
    "horizon": "horizon",
    "series": "series",
    "known_ahead": "known_ahead",
    "unlagged_columns": "unlagged",
}
# What the file holds under those names if the model is not a forecast.
NO_FORECAST: dict[str, object] = {
    "lags": 0,
    "calendar": None,
    "horizon": 1,
    "series": [],
    "known_ahead": [],
    "unlagged": [],
}

STORED_NAMES: dict[type, dict[str, str]] = {
    ReadOptions: {
        "header": "header",
        "sheet": "sheet",
        "separator": "separator",
        "decimal": "decimal",
        "date_order": "date_order",
        "missing": "missing",
        "match_case": "match_case",
        "encoding": "encoding",
        "decimals": "decimals",
        "date_orders": "date_orders",
        "utc_offsets": "offsets",
        "zones": "zones",
        "allow_unfamiliar": "allow_unfamiliar",
        "fallback_encoding": "other_encoding",
    },
    Column: {
        "name": "name",
        "type_name": "kind",
        "levels": "levels",
        "components": "parts",
        "unit": "unit",
        "missing_codes": "gap_codes",
        "allows_non_numeric": "has_remarks",
        "n_tokens": "n_tokens",
        "is_mostly_distinct": "is_mostly_distinct",
    },
    Calendar: {
        "unit": "unit",
        "step": "step",
        "season": "season",
        "tolerance": "slack",
        "max_interval": "longest",
        "utc_offset": "shift",
        "cycles": "cycles",
    },
    ForecastSchema: _SCHEMA_NAMES | _FORECAST_NAMES,  # Subclasses come before their base classes.
    Schema: _SCHEMA_NAMES,
    History: {"times": "times", "series": "series", "values": "values", "utc_offsets": "offsets"},
    Preprocessor: {"name": "name", "encoder": "encoding", "transformer": "state"},
    FeatureEncoder: {
        "scaler_": "numeric",
        "categories_": "categories",
        "one_hot_value_": "hot",
        "source_indices_": "origins",
        "derived_features_": "derived",
    },
    DerivedFeatures: {
        "extractor_name": "kind",
        "columns": "columns",
        "extractor_": "state",
        "center_": "centre",
        "factor_": "factor",
    },
    CoordinateProjector: {"basis_": "axes"},
    MissingIndicator: {},
    RowStandardizer: {"medians_": "medians"},
    TargetEncoder: {
        "effects_": "effects",
        "training_rows_": "training_rows",
        "training_features_": "training_features",
    },
    ColumnEffects: {
        "inputs": "inputs",
        "has_code": "has_code",
        "hashes": "hashes",
        "outputs": "outputs",
        "vocabulary": "vocabulary",
        "idf": "idf",
        "token_coefficients": "token_coefficients",
    },
    Format4TextEncoder: {
        "vocabulary_": "terms",
        "idf_": "rarities",
        "coefficients_": "slopes",
        "intercepts_": "intercepts",
        "training_hashes_": "seen",
        "training_features_": "seen_numbers",
    },
    transformers.QuantileTransformer: {"knots_": "knots", "quantiles_": "quantiles"},
    transformers.StandardNormalVariate: {"n_features_": "n_numeric"},
    transformers.PCA: {"mean_": "mean", "components_": "components"},
    transformers.TopFeatureSelector: {"selected_columns_": "kept"},
    transformers.OutlierClipper: {"inlier_range_": "range", "bounds_": "fence"},
    LearnedEmbedding: {
        "clipper_": "fences",
        "center_": "centre",
        "factor_": "factor",
        "gam_": "reference",
        "target_bounds_": "bounds",
        "target_mean_": "mean",
        "shrinkage_": "trust",
        "embedding_": "axes",
        "kernel_parameters_": "kernels",
        "calibration_coefficients_": "sharpening",
    },
    Format2Embedding: {"gam_": "reference", "embedding_": "axes", "base_weight_": "reference_weight"},
    GAM: {"function_": "scores", "link_": "link", "classes_": "classes", "n_classes_": "n_classes"},
    PowerLink: {"power": "power", "max_score": "ceiling", "scale": "scale", "shift": "shift"},
    AdditiveFunction: {
        "intercepts": "offsets",
        "slopes": "slopes",
        "spline_columns": "curved",
        "knots": "knots",
        "knot_values": "heights",
    },
    Candidate: {
        "model": "model",
        "scaling": "scaling",
        "metric": "metric",
        "weights": "weights",
        "k": "k",
        "class_weighting": "balance",
    },
    ConformalCalibration: {
        "nonconformity_scores": "surprises",
        "labels": "labels",
        "periods": "periods",
        "rows_per_group": "rows_per_unit",
        "scale": "scale",
        "class_weights": "class_weights",
        "max_nearest_distance": "far",
    },
    EvaluationSettings: {
        "score": "score",
        "positive": "positive",
        "rare_classes": "rare_classes",
        "miss_cost": "miss_cost",
        "greater_is_better": "greater_is_better",
        "group_column": "group_column",
        "group_type": "group_type",
        "spatial_blocks": "spatial_blocks",
        "subgroups": "subgroups",
        "seed": "seed",
    },
    LinearModel: {"coefficients_": "coefficients", "intercepts_": "intercepts", "class_counts_": "class_counts"},
    DummyModel: {"strategy_": "rule", "prior_": "guess", "source_columns_": "earlier_targets"},
}
# Any other scaling's transformer is stored under the names of its annotated attributes.
for _scaling in SCALINGS.values():
    if _class := _scaling.transformer_class:
        STORED_NAMES.setdefault(_class, {name: name for name in get_type_hints(_class)})
