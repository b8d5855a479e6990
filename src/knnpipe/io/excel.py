"""Reader for Excel and OpenDocument workbooks. A sheet is converted to CSV, to share its layout detection."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO
lazy from xml.etree.ElementTree import iterparse

lazy import python_calamine as calamine

from knnpipe.errors import SettingsError, suggest_choice
from knnpipe.io.compression import format_file_name, open_seekable
from knnpipe.io.csv import parse_csv
from knnpipe.io.frames import format_value
from knnpipe.io.table import ReadRequest, Table
from knnpipe.notices import Notice
from knnpipe.utils.labels import normalize_column_name, normalize_name
from knnpipe.utils.limits import check_size

type CellRange = tuple[tuple[int, int], tuple[int, int]]  # The first and last (row, column), from 0.

_HEADER_SEARCH_ROWS = 40
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"  # The XML namespace of tables.
# In .ods, calamine returns a duration of under 24 hours as a time of day, and a longer one as ISO 8601 text.
_ODS_DURATION = re.compile(rb'(?<!")"PT(\d+)H(\d\d)M([\d.]+)S"')


def read_workbook(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield batches of the sheet named by ``request.options.sheet``, or else of the one with the expected columns."""
    with open_seekable(path) as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
        sheet_names = workbook.sheet_names
        if request.options.sheet is None:
            name = _infer_sheet(workbook, request.expected_keys)
        else:
            name = _resolve_sheet(request.options.sheet, sheet_names, format_file_name(path))
        source = f"{format_file_name(path)}, sheet {name!r}"
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            is_ods = False
        except calamine.MergedCellsNotSupported:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            is_ods = True
        check_size(source, sheet.height, sheet.width, path.stat().st_size)
        content = _convert_sheet(sheet, _read_ods_merged_ranges(file, name) if is_ods else sheet.merged_cell_ranges)
    if is_ods:
        content = _ODS_DURATION.sub(rb'"\1:\2:\3"', content)
    notices = []
    if len(sheet_names) > 1 and not request.options.sheet:
        notices.append(Notice("first_sheet_read", sheet=name, sheets=sheet_names))
    request = replace(request, options=replace(request.options, separator=",", encoding="utf-8"))
    for table in parse_csv(lambda: io.BytesIO(content), source, request):
        yield replace(table, line_label="row", notices=notices + table.notices)


def _convert_sheet(sheet: calamine.CalamineSheet, merged_ranges: Iterable[CellRange]) -> bytes:
    """Return the sheet as CSV with the same row numbers. A vertically merged value is repeated in each of its rows."""
    rows = sheet.to_python()
    top, left = sheet.start or (0, 0)
    for (first_row, column), (last_row, _) in merged_ranges:
        if top <= first_row < top + len(rows) and left <= column < left + len(rows[0]):
            for row in rows[first_row - top + 1 : last_row - top + 1]:
                row[column - left] = rows[first_row - top][column - left]
    text = io.StringIO()
    text.write("\n" * top)
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(format_value, row) for row in rows)
    return text.getvalue().encode()


def _read_ods_merged_ranges(file: IO[bytes], sheet_name: str) -> Iterator[CellRange]:
    """Yield the first column of each vertically merged range in an ``.ods`` sheet, which calamine does not report."""
    with zipfile.ZipFile(file) as archive:
        content = archive.read("content.xml")
    if b"number-rows-spanned" not in content:
        return
    for event, element in iterparse(io.BytesIO(content), ["start", "end"]):
        if (event, element.tag) == ("start", f"{_ODS}table"):
            is_selected = element.get(f"{_ODS}name") == sheet_name
            row = 0
        elif (event, element.tag) == ("end", f"{_ODS}table-row"):
            column = 0
            for cell in element if is_selected else ():
                if (row_span := int(cell.get(f"{_ODS}number-rows-spanned", 1))) > 1:
                    yield (row, column), (row + row_span - 1, column)
                column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
            row += int(element.get(f"{_ODS}number-rows-repeated", 1))
            element.clear()


def _resolve_sheet(sheet: str, sheet_names: list[str], source: str) -> str:
    """Return the name of the sheet that is given by its name, in any case, or by its number from 1."""
    by_key = {str(number): name for number, name in enumerate(sheet_names, 1)}
    by_key |= {normalize_name(name): name for name in sheet_names}
    if normalize_name(sheet) not in by_key:
        raise SettingsError(f"sheet {sheet!r} is not in {source}. {suggest_choice(sheet, sheet_names)}")
    return by_key[normalize_name(sheet)]


def _infer_sheet(workbook: calamine.CalamineWorkbook, expected_keys: set[str]) -> str:
    """Return the first best sheet. The criteria, in order: has an expected column, visible, numeric, nonempty."""
    scores = {}
    for metadata in workbook.sheets_metadata:
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        values = (
            [value for row in islice(sheet.iter_rows(), _HEADER_SEARCH_ROWS) for value in row] if sheet.height else []
        )
        has_column = any(normalize_column_name(str(value)) in expected_keys for value in values)
        has_numbers = any(isinstance(value, int | float) for value in values)
        is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
        scores[metadata.name] = has_column, is_visible, has_numbers and has_column, bool(values)
        if all(scores[metadata.name]):  # Loading a sheet is slow, and no later one can score higher.
            break
    return max(scores, key=scores.__getitem__)
