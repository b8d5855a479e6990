"""Reader for Stata, SPSS and SAS files, using their declared display formats and value labels."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
lazy import pyreadstat

from knnpipe.io.compression import format_file_name, open_seekable
from knnpipe.io.frames import format_value, read_frame
from knnpipe.io.table import ReadRequest, Table
from knnpipe.utils.labels import strip_label
from knnpipe.utils.limits import check_size

type TimeUnit = float | str  # A number of seconds, "week", or a key of `_MONTHS_PER_UNIT`.
type ValueLabels = dict[float | str, str]

_SECONDS_PER_DAY = 86_400
_MONTHS_PER_UNIT = {"month": 1, "quarter": 3, "half": 6}
# A date is stored as a count of units since an epoch. These map a pattern of display formats to the unit.
_STATA_UNITS: Mapping[str, TimeUnit] = {
    r"%-?t[cC].*": 0.001,
    r"%-?t?d.*": _SECONDS_PER_DAY,
    r"%-?tw.*": "week",
    r"%-?tm.*": "month",
    r"%-?tq.*": "quarter",
    r"%-?th.*": "half",
}
_SPSS_UNITS = {r"([AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR)[\d.]*": 1}
_SAS_UNITS = {
    r"(DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|[BE]8601D[NTXZ]|IS8601D[NTZ]|NLDATM[A-Z]*)[\d.]*": 1,
    r"(DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|WEEKDAT[EX]|WORDDAT[EX]|JULIAN|YEAR"
    r"|[BE]8601DA|IS8601DA|NLDATE[A-Z]*)[\d.]*": _SECONDS_PER_DAY,
}
_EPOCHS_AND_UNITS: dict[str, tuple[str, Mapping[str, TimeUnit]]] = {
    "dta": ("1960-01-01", _STATA_UNITS),
    "sav": ("1582-10-14", _SPSS_UNITS),
    "sas7bdat": ("1960-01-01", _SAS_UNITS),
    "xport": ("1960-01-01", _SAS_UNITS),
}


def read_statistical(file_format: str, path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield the table that ``pyreadstat.read_<file_format>`` reads.

    User-defined missing values are null, a column whose values are all labeled is categorical, and durations are
    in seconds.
    """
    read_file = getattr(pyreadstat, f"read_{file_format}")
    encoding = request.options.encoding and request.options.encoding.replace("_", "-")  # iconv's spelling.
    with open_seekable(path) as file:
        _, metadata = read_file(file, metadataonly=True, encoding=encoding)
        check_size(format_file_name(path), metadata.number_rows or 0, metadata.number_columns)
        file.seek(0)
        frame, metadata = read_file(file, encoding=encoding, disable_datetime_conversion=True)
    epoch, units = _EPOCHS_AND_UNITS[file_format]
    for name, display_format in metadata.original_variable_types.items():
        if unit := next((unit for pattern, unit in units.items() if re.fullmatch(pattern, display_format or "")), None):
            frame[name] = _convert_dates(frame[name].to_numpy(float, na_value=np.nan), epoch, unit)
    for name, declared_labels in metadata.variable_value_labels.items():
        labels = _deduplicate_labels(declared_labels)
        if request.levels is None:
            is_categorical = frame[name].dropna().isin(list(labels)).all()
        else:  # Follow the training data, regardless of the codes that occur in these rows.
            levels = request.get_levels(name)
            is_categorical = any(strip_label(label) in levels for label in labels.values())
        if is_categorical:
            frame[name] = _apply_labels(frame[name], labels, metadata.variable_measure.get(name) == "ordinal")
    yield read_frame(frame, format_file_name(path))


def _convert_dates(counts: np.ndarray, epoch: str, unit: TimeUnit) -> np.ndarray:
    if unit == "week":  # In Stata, every year has 52 weeks.
        years = np.datetime64(epoch, "Y") + (counts // 52).astype("timedelta64[Y]")
        return years.astype("datetime64[ms]") + (counts % 52 * 7).astype("timedelta64[D]")
    if isinstance(unit, str):
        months = np.datetime64(epoch, "M") + (counts * _MONTHS_PER_UNIT[unit]).astype("timedelta64[M]")
        return months.astype("datetime64[ms]")
    return np.datetime64(epoch, "ms") + (counts * unit * 1000).round().astype("timedelta64[ms]")


def _deduplicate_labels(labels: ValueLabels) -> ValueLabels:
    """Append the code to each label that several codes share."""
    counts = Counter(labels.values())
    return {code: label if counts[label] == 1 else f"{label} ({format_value(code)})" for code, label in labels.items()}


def _apply_labels(codes: pd.Series, labels: ValueLabels, is_ordered: bool) -> pd.Categorical:
    """Return a categorical with levels in the order of the codes. An unlabeled code is its own label."""
    labels = {code: format_value(code) for code in codes.dropna().unique()} | labels
    levels = [labels[code] for code in sorted(labels, key=lambda code: (isinstance(code, str), code))]
    return pd.Categorical(codes.map(labels), list(dict.fromkeys(levels)), is_ordered)
