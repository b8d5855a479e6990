"""Write and read a ``model.npz`` of any format."""

from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from knnpipe.config.external import import_object
from knnpipe.datasets.dataset import Labels
from knnpipe.datasets.schema import Schema
from knnpipe.errors import DataError, SettingsError, format_names
from knnpipe.forecasting.calendar import infer_calendar
from knnpipe.forecasting.lag_features import ForecastSchema, History
from knnpipe.inference.conformal import ConformalCalibration
from knnpipe.inference.evaluation_settings import EvaluationSettings
from knnpipe.inference.fitted import FittedModels, fit_shared_preprocessors
from knnpipe.inference.model_format import FORMAT_VERSION, NO_FORECAST, STORED_NAMES
from knnpipe.io.compression import open_seekable
from knnpipe.models import KNN, MODELS, create_estimator
from knnpipe.models.base import Baseline, Candidate
from knnpipe.models.dummy import DummyModel
from knnpipe.models.learned.embedding import LearnedEmbedding
from knnpipe.models.learned.format2 import Format2Embedding, Format2KNN
from knnpipe.models.linear import LinearModel
from knnpipe.neighbors.metrics import get_metric
from knnpipe.preprocessing.derived import EXTRACTORS, DerivedFeatures
from knnpipe.preprocessing.preprocessor import Preprocessor
from knnpipe.preprocessing.scalings import LEARNED, LEARNED_FORMAT2, get_scaling
from knnpipe.preprocessing.text import Format4TextEncoder
from knnpipe.preprocessing.training_set import TrainingSet
from knnpipe.preprocessing.transformers import OutlierClipper
from knnpipe.utils.storage import load_archive, save_archive, validate_as


def write_model(path: Path, models: FittedModels) -> None:
    save_archive(path, _encode_models(models), FORMAT_VERSION)


def _encode_models(models: FittedModels) -> dict[str, Any]:
    """A k-NN model is fully described by its candidate, its preprocessor and the training rows."""
    baselines = {name: model for name, model in models.estimators.items() if isinstance(model, Baseline)}
    schema = NO_FORECAST | _encode(models.schema)
    history = schema.pop("history", None)
    return {
        "schema": schema,
        "values": models.values,
        "target": models.target,
        "rows": models.row_numbers,
        "selected": models.selected,
        "candidates": _encode(models.candidates),
        "calibrations": _encode(models.calibrations),
        "baselines": {name: _encode_baseline(baseline) for name, baseline in baselines.items()},
        "recipes": _encode(models.preprocessors),
        "history": history,
        "later": [_encode_models(step) | {"history": None} for step in models.later_steps],
        "shown": _encode(models.display_columns),
        "blocks": models.blocks,
        "settings": _encode(models.settings),
    }


def _decode_schema(content: dict[str, Any]) -> Schema:
    """Return the schema, which all forecast steps share."""
    if content["schema"].get("lags"):
        return _decode(content["schema"] | {"history": content["history"]}, ForecastSchema)
    return _decode(content["schema"], Schema)


def _decode_models(content: dict[str, Any], schema: Schema) -> FittedModels:
    training = TrainingSet.from_matrix(schema, content["values"], content["target"], may_have_missing=True)
    _check_rows(training, len(content["rows"]))
    preprocessors = _decode(content["recipes"], dict[str, Preprocessor])
    estimators = {}
    for name, candidate in _decode(content["candidates"], dict[str, Candidate]).items():
        estimator = Format2KNN(candidate) if candidate.scaling == LEARNED_FORMAT2 else MODELS[name](candidate)
        if estimator.preprocessor_name:
            estimator.preprocessor = preprocessors[estimator.preprocessor_name]
        if isinstance(estimator, Baseline):
            _restore_baseline(estimator, content["baselines"][name], training)
        else:
            estimator.fit(training, estimator.preprocessor)
        estimators[name] = estimator
    models = FittedModels(
        schema=schema,
        values=training.values,
        target=training.all_targets,
        row_numbers=content["rows"],
        selected=content["selected"],
        estimators=estimators,
        calibrations=_decode(content["calibrations"], dict[str, ConformalCalibration]),
        preprocessors=preprocessors,
        later_steps=[_decode_models(step, schema) for step in content["later"]],
        display_columns=_decode(content.get("shown", {}), dict[str, Labels]),
        blocks=content["blocks"],
        settings=_decode(content["settings"], EvaluationSettings),
    )
    _check_models(models)
    return models


def _encode_baseline(baseline: Baseline) -> dict[str, Any]:
    """A class that is not in `STORED_NAMES` stores its fitted attributes under their own names."""
    if type(baseline) not in STORED_NAMES:
        return {name: value for name, value in vars(baseline).items() if name.endswith("_")}
    content: dict[str, Any] = _encode(baseline)
    if not isinstance(baseline, LinearModel):
        return content | {"n_classes": len(baseline.class_counts_)}
    clipping = {"fences": _encode(baseline.clipping_)} if baseline.clipping_ else {}
    return content | {"note": str(baseline.notice or "")} | clipping


def _restore_baseline(baseline: Baseline, content: dict[str, Any], training: TrainingSet) -> None:
    baseline.class_counts_ = training.schema.count_classes(training.target)
    names = STORED_NAMES.get(type(baseline)) or {name: name for name in content if name.endswith("_")}
    vars(baseline).update({attribute: content[stored] for attribute, stored in names.items()})
    if isinstance(baseline, LinearModel) and "fences" in content:
        baseline.clipping_ = _decode(content["fences"], OutlierClipper)


def _encode(value: Any) -> Any:
    """Return ``value`` as dictionaries, lists and arrays, under the names in `STORED_NAMES`."""
    for cls, names in STORED_NAMES.items():
        if isinstance(value, cls):
            return {stored: _encode(getattr(value, attribute)) for attribute, stored in names.items()}
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    return [_encode(item) for item in value] if isinstance(value, list | tuple) else value


def _decode[T](content: Any, annotation: type[T]) -> T:
    """Invert `_encode`, and validate the result against ``annotation``."""
    return validate_as(_restore_names(content, annotation), annotation)


def _restore_names(content: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    is_fitted_class = annotation in STORED_NAMES and not is_dataclass(annotation)
    if is_fitted_class and isinstance(content, dict):
        return _restore_fitted(content, annotation)
    if annotation in STORED_NAMES and isinstance(content, dict):
        hints = get_type_hints(annotation)
        names = {attribute: stored for attribute, stored in STORED_NAMES[annotation].items() if stored in content}
        return {attribute: _restore_names(content[stored], hints[attribute]) for attribute, stored in names.items()}
    if origin is dict:
        return {key: _restore_names(item, arguments[1]) for key, item in content.items()}
    if origin in (list, tuple) and arguments[0] in STORED_NAMES:
        return [_restore_names(item, arguments[0]) for item in content]
    return _restore_names(content, arguments[0]) if origin is Union and content is not None else content


def _restore_fitted[T](content: dict[str, Any], cls: type[T]) -> T:
    """Return an instance of ``cls`` with the stored attributes, each validated against its annotation."""
    hints = get_type_hints(cls)
    # The file holds no class names, so another field determines the class of these two attributes.
    if cls is Preprocessor:
        learned_class = Format2Embedding if content["name"] == LEARNED_FORMAT2 else LearnedEmbedding
        hints["transformer"] = get_scaling(content["name"]).transformer_class or learned_class
    elif cls is DerivedFeatures:
        hints["extractor_"] = Format4TextEncoder if content["kind"] == "text" else EXTRACTORS[content["kind"]]
    instance = object.__new__(cls)
    for attribute, stored in STORED_NAMES[cls].items():
        setattr(instance, attribute, _decode(content[stored], hints[attribute]))
    return instance


def read_model(path: str | Path, allow_import: bool = False) -> FittedModels:
    """Read a file of any format, or the ``model.npz`` in a directory.

    A model whose metric is a function is rejected unless ``allow_import`` is true, because its searches run that code.
    """
    models = _read_file(path)  # This builds no index, so it imports no function.
    candidates = [candidate for step in models.by_step for candidate in step.candidates.values()]
    metrics = [get_metric(candidate.metric) for candidate in candidates if candidate.metric]
    function_names = sorted({metric.function for metric in metrics if metric.is_imported})
    if function_names and not allow_import:
        raise SettingsError(
            f"The model at {str(path)!r} uses the metric {format_names(function_names)}, and importing it runs code."
            " If you trust the file and that code, pass --allow-import, or allow_import=True to load_model."
        )
    for name in function_names:
        import_object(name)
    return replace(models, can_import=allow_import)


def _read_file(path: str | Path) -> FittedModels:
    file = Path(path) / "model.npz" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise DataError(f"There is no model at {str(file)!r}. Name a directory under results/ whose run has finished.")
    open_seekable(file).close()  # This checks the size of the arrays.
    try:
        version, content = load_archive(file)
        if version <= FORMAT_VERSION:
            return _migrate_and_decode(version, content)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, NumPy, json and pydantic each raise their own exceptions.
        raise DataError(f"{file} is damaged, or is not a knnpipe model ({type(error).__name__}).") from None
    raise DataError(f"{file} has format {version}, and this knnpipe reads up to {FORMAT_VERSION}. Upgrade knnpipe.")


def _migrate_and_decode(version: int, content: dict[str, Any]) -> FittedModels:
    if version == 1:
        content = _migrate_format_1(content)
    if version == 2:
        for step in [content, *content["later"]]:
            _migrate_format_2(step)
    if version in (2, 3):
        for step in [content, *content["later"]]:
            _migrate_format_3(step)
    schema = content["schema"] if version == 1 else _decode_schema(content)
    if version <= 4:
        for step in [content, *content["later"]]:
            _migrate_format_4(step, schema)
    return _decode_models(content, schema)


def _migrate_format_4(content: dict[str, Any], schema: Schema) -> None:
    """Format 4 stored no test settings and no blocks. Runs of consecutive rows approximate the blocks."""
    n_rows = len(content["rows"])
    rows_per_group = content["calibrations"][KNN]["rows_per_unit"]
    block_size = n_rows**0.5 if schema.time else rows_per_group
    content["blocks"] = (np.arange(n_rows) // block_size).astype(np.int32) if block_size > 1 else None
    settings = EvaluationSettings.from_class_counts(schema, schema.count_classes(content["target"]).tolist())
    content["settings"] = _encode(replace(settings, group_type="unknown" if rows_per_group > 1 else ""))


def _migrate_format_3(content: dict[str, Any]) -> None:
    """Format 3 had at most one series column, and its calendar was in UTC."""
    series = content["schema"].get("series")
    content["schema"]["series"] = [series] if series else []
    if history := content.get("history"):
        history["offsets"] = np.zeros(len(history["times"]))


def _migrate_format_2(content: dict[str, Any]) -> None:
    """In format 2 the linear model shared the standard preprocessor, and the learned model was a soft vote."""
    for preprocessor in content["recipes"].values():
        preprocessor["encoding"]["derived"] = []
    content["recipes"]["linear"] = content["recipes"]["standard"]
    if learned := content["recipes"].pop(LEARNED, None):
        content["recipes"][LEARNED_FORMAT2] = learned | {"name": LEARNED_FORMAT2}
        content["candidates"][LEARNED]["scaling"] = LEARNED_FORMAT2


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no preprocessors and no dummy, so they are refitted from its training rows."""
    schema = _decode(content["schema"], Schema)
    if schema.time and content["schema"].get("lags"):
        times = content["history"][:, 0]
        history = History(times, np.zeros(len(times), np.int32), content["history"][:, 1:], np.zeros(len(times)))
        calendar = infer_calendar(times, history.series, schema.time.type_name == "date")[0]
        # The few stored rows cannot show the series' longest interval, so no interval is rejected.
        calendar = replace(calendar, season=0, cycles={}, tolerance=calendar.max_interval, max_interval=np.inf)
        schema = _decode_schema({"schema": content["schema"] | {"calendar": calendar}, "history": history})
    training = TrainingSet.from_matrix(schema, content["values"], content["target"], may_have_missing=True)
    _check_rows(training, len(content["rows"]))
    candidates = _decode(content["choices"], dict[str, Candidate])
    baselines: dict[str, Any] = {}
    if content["linear"]:
        baselines["linear"] = content["linear"] | {"class_counts": schema.count_classes(training.target)}
    if "dummy" in candidates:
        # In a time series, the dummy of format 1 always used the last value.
        dummy = DummyModel(candidates["dummy"]).fit(training)
        if schema.naive_forecasts:
            dummy.strategy_, dummy.source_columns_ = next(iter(schema.naive_forecasts.items()))
        baselines["dummy"] = _encode_baseline(dummy)
    defaults = {"labels": np.empty(0, np.int32), "periods": np.empty(0, np.int32), "rows_per_unit": 1.0}
    return content | {
        "calibrations": {model: fields | defaults for model, fields in content["calibrations"].items()},
        "schema": schema,
        "later": [],
        "candidates": candidates,
        "baselines": baselines,
        "recipes": fit_shared_preprocessors(map(create_estimator, candidates.values()), training),
    }


def _require_valid(condition: object) -> None:
    """Compiled kernels do not check bounds, so an inconsistent file must be rejected before it reaches them."""
    if not condition:
        raise ValueError("the stored arrays are inconsistent")


def _check_rows(training: TrainingSet, n_rows: int) -> None:
    _require_valid(n_rows > 0 and training.target.shape == (n_rows,))
    _require_valid(training.values.shape == (n_rows, training.schema.n_matrix_columns))
    if training.n_classes:
        _require_valid(0 <= training.target.min() <= training.target.max() < training.n_classes)


def _check_models(model: FittedModels) -> None:
    _require_valid({KNN, model.selected} <= model.candidates.keys() == model.calibrations.keys())
    _require_valid(model.blocks is None or model.blocks.shape == model.row_numbers.shape)
    class_indices = model.settings.positive, *model.settings.rare_classes
    _require_valid(all(-1 <= index < len(model.schema.classes) for index in class_indices))
    for preprocessor in model.preprocessors.values():
        _check_preprocessor(preprocessor, model.values.shape[1], len(model.schema.classes) or 1)


def _check_preprocessor(preprocessor: Preprocessor, n_columns: int, n_outputs: int) -> None:
    scaler, transformer = preprocessor.encoder.scaler_, preprocessor.transformer
    _require_valid(scaler.fill_values.shape == (n_columns,) and scaler.reference_column < n_columns)
    _require_valid(((scaler.columns >= 0) & (scaler.columns < n_columns)).all())
    _require_valid(scaler.columns.shape == scaler.is_relative.shape == scaler.center.shape == scaler.factor.shape)
    _require_valid(preprocessor.encoder.n_numeric <= preprocessor.encoder.n_features_out)
    if isinstance(transformer, LearnedEmbedding):
        n_components = [kernel.n_components for kernel in transformer.kernels]
        _require_valid(min(n_components) >= 1 and sum(n_components) == len(transformer.embedding_.intercepts))
        _require_valid(transformer.target_mean_.shape == (n_outputs,))
