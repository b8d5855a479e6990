"""The import of the user's code that a setting names, and the validation of ``compare_with``."""

import re
import sys
from collections.abc import Mapping
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from knnpipe.errors import SettingsError
from knnpipe.utils.storage import compute_checksum

# The scikit-learn class names for regression and for classification.
BUILT_IN_ESTIMATORS = {
    "boosting": ("HistGradientBoostingRegressor", "HistGradientBoostingClassifier"),
    "forest": ("RandomForestRegressor", "RandomForestClassifier"),
}
_RESERVED_NAMES = {"knn", "learned", "linear", "dummy", "selected"}


class NamedEstimator(str):
    """A model name with the estimator instance that was passed to `tune` under that name."""

    estimator: Any


def parse_external_names(value: object) -> tuple[str, ...]:
    """Return the model names of a ``compare_with`` value: a list, ``a,b``, or a mapping from names to estimators."""
    if isinstance(value, Mapping):
        return tuple(_attach_estimator(str(name), estimator) for name, estimator in value.items())
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("it must list names or, in tune, map a name to each estimator.")
    names = [item.strip() if ":" in item else item.strip().lower() for item in items]
    for name in names:
        if ":" in name:
            import_object(name)  # Reject an invalid name before any job starts.
        elif name not in BUILT_IN_ESTIMATORS:
            raise SettingsError(f"{name!r} is not boosting, forest or package.module:Class.")
    return tuple(dict.fromkeys(names))


def _attach_estimator(name: str, estimator: Any) -> NamedEstimator:
    if name in _RESERVED_NAMES or not hasattr(estimator, "fit"):
        raise ValueError(f"{name!r} must be a new name, for an estimator with fit and predict.")
    named_estimator = NamedEstimator(name)
    named_estimator.estimator = estimator
    return named_estimator


def describe_estimator(name: str, is_classification: bool) -> str:
    """Return the constructor call of a model of ``compare_with``, or its class if the call cannot be printed."""
    if isinstance(name, NamedEstimator):
        text = " ".join(repr(name.estimator).split())
        return type(name.estimator).__name__ if " at 0x" in text else text  # An address differs between runs.
    return f"{BUILT_IN_ESTIMATORS[name][is_classification] if name in BUILT_IN_ESTIMATORS else name}()"


def import_object(name: str) -> Any:
    """Import the class or function ``package.module:name``, from an installed package or the working directory.

    Raises `SettingsError` if the name is malformed, if the import fails, or if the object is not callable.
    """
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise SettingsError(f"{name!r} does not have the form package.module:name.")
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if module_name not in sys.modules:
        invalidate_caches()  # The module's file may be newer than the cached directory listing.
    try:
        imported = getattr(import_module(module_name), attribute)
    except (Exception, SystemExit) as error:  # User code may raise anything.
        raise SettingsError(f"{name!r} cannot be imported: {type(error).__name__}: {error}") from None
    if not callable(imported):
        raise SettingsError(f"{name!r} must be a function or a class, but its type is {type(imported).__name__}.")
    return imported


def get_code_version(name: str) -> list[str]:
    """Return the package versions and file checksums of ``package.module:name``, for the config hash.

    They cover the module in the name and the module that defines the object. A name without a colon has none.
    """
    if ":" not in name:
        return []
    defining_module = getattr(import_object(name), "__module__", None)
    versions = []
    for module_name in dict.fromkeys([name.partition(":")[0], str(defining_module)]):
        versions.append(str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", "")))
        file = getattr(sys.modules.get(module_name), "__file__", None)
        if file and Path(file).is_file():  # A built-in module, or one in a zip archive, has no file.
            versions.append(compute_checksum(file))
    return versions
