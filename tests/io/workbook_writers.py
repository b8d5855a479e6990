"""Minimal writers for the workbook formats that openpyxl cannot write.

Each takes a dictionary of sheets, as lists of rows, and the merged ranges of every sheet as
``(column, first_row, last_row)``, from 0. None is an empty cell.
"""

import struct
import zipfile
from datetime import date, datetime, timedelta
from itertools import groupby
from xml.sax.saxutils import escape, quoteattr

import openpyxl

EXCEL_EPOCH = datetime(1899, 12, 30)
ODS_MIME_TYPE = "application/vnd.oasis.opendocument.spreadsheet"
RELATIONSHIP_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_xlsx(path, sheets, merged_ranges=(), hidden=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for column, first_row, last_row in merged_ranges:
            sheet.merge_cells(None, first_row + 1, column + 1, last_row + 1, column + 1)
    workbook.save(path)


def format_ods_value(value):
    """Return the attributes and the content of an OpenDocument cell."""
    match value:
        case None:
            return "", ""
        case bool():
            return f'office:value-type="boolean" office:boolean-value="{str(value).lower()}"', ""
        case int() | float():
            return f'office:value-type="float" office:value="{value}"', ""
        case date():
            return f'office:value-type="date" office:date-value="{value.isoformat()}"', ""
        case timedelta():
            minutes, seconds = divmod(int(value.total_seconds()), 60)
            duration = f"PT{minutes // 60:02}H{minutes % 60:02}M{seconds:02}S"
            return f'office:value-type="time" office:time-value="{duration}"', ""
    return 'office:value-type="string"', f"<text:p>{escape(value)}</text:p>"


def encode_runs(elements, attribute):
    """Serialize (tag, attributes, content) tuples, run-length encoded as LibreOffice does."""
    return "".join(
        f'<table:{tag} table:{attribute}="{len(list(run))}" {attributes}>{content}</table:{tag}>'
        for (tag, attributes, content), run in groupby(elements)
    )


def format_ods_row(row, row_index, merged_ranges):
    cells = [("table-cell", *format_ods_value(value)) for value in row]
    for column, first_row, last_row in merged_ranges:
        if row_index == first_row:
            tag, attributes, content = cells[column]
            cells[column] = tag, f'{attributes} table:number-rows-spanned="{last_row - first_row + 1}"', content
        elif first_row < row_index <= last_row:
            cells[column] = "covered-table-cell", "", ""
    return "table-row", "", encode_runs(cells, "number-columns-repeated")


def write_ods(path, sheets, merged_ranges=(), hidden=()):
    # LibreOffice pads a formatted sheet to the full grid with repeated empty cells.
    padding = (
        '<table:table-row table:number-rows-repeated="1048000">'
        '<table:table-cell table:number-columns-repeated="16384"/></table:table-row>'
    )
    tables = ""
    for name, rows in sheets.items():
        elements = [format_ods_row(row, index, merged_ranges) for index, row in enumerate(rows)]
        tables += f'<table:table table:name={quoteattr(name)} table:style-name="{"hidden" if name in hidden else ""}">'
        tables += f"{encode_runs(elements, 'number-rows-repeated')}{padding}</table:table>"
    prefixes = ["office", "style", "table", "text"]
    namespaces = " ".join(f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"' for prefix in prefixes)
    content = (
        f"<office:document-content {namespaces}><office:automatic-styles>"
        '<style:style style:name="hidden" style:family="table"><style:table-properties table:display="false"/>'
        "</style:style></office:automatic-styles>"
        f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body></office:document-content>"
    )
    write_zip(path, {"mimetype": ODS_MIME_TYPE, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def encode_record(record_type, payload=b""):
    """Return a BIFF12 record. The comments at each call give the record's name in the [MS-XLSB] specification."""
    return encode_varint(record_type) + encode_varint(len(payload)) + payload


def encode_string(text):
    encoded = text.encode("utf-16-le")
    return struct.pack("<I", len(encoded) // 2) + encoded


def encode_xlsb_cell(column, value):
    style = 0
    if isinstance(value, date):
        style, value = 1, (datetime.fromisoformat(value.isoformat()) - EXCEL_EPOCH) / timedelta(days=1)
    elif isinstance(value, timedelta):
        style, value = 2, value / timedelta(days=1)
    cell = struct.pack("<II", column, style)
    if isinstance(value, bool):
        return encode_record(4, cell + bytes([value]))  # BrtCellBool
    if isinstance(value, str):
        return encode_record(6, cell + encode_string(value))  # BrtCellSt
    return encode_record(5, cell + struct.pack("<d", value))  # BrtCellReal


def encode_xlsb_sheet(rows, merged_ranges):
    dimensions = struct.pack("<4I", 0, len(rows) - 1, 0, max(map(len, rows)) - 1)
    content = encode_record(129) + encode_record(148, dimensions)  # BrtBeginSheet, BrtWsDim
    content += encode_record(145)  # BrtBeginSheetData
    for index, row in enumerate(rows):
        content += encode_record(0, struct.pack("<I", index) + bytes(13))  # BrtRowHdr
        content += b"".join(encode_xlsb_cell(column, value) for column, value in enumerate(row) if value is not None)
    content += encode_record(146)  # BrtEndSheetData
    if merged_ranges:
        content += encode_record(177, struct.pack("<I", len(merged_ranges)))  # BrtBeginMergeCells
        for column, first_row, last_row in merged_ranges:
            content += encode_record(176, struct.pack("<4I", first_row, last_row, column, column))  # BrtMergeCell
        content += encode_record(178)  # BrtEndMergeCells
    return content + encode_record(130)  # BrtEndSheet


def write_xlsb(path, sheets, merged_ranges=(), hidden=()):
    members = {}
    sheet_records = b""
    relationships = ""
    for number, (name, rows) in enumerate(sheets.items(), 1):
        target = f"worksheets/sheet{number}.bin"
        members[f"xl/{target}"] = encode_xlsb_sheet(rows, merged_ranges)
        relationships += f'<Relationship Id="rId{number}" Type="{RELATIONSHIP_NAMESPACE}/worksheet" Target="{target}"/>'
        payload = struct.pack("<II", name in hidden, number) + encode_string(f"rId{number}") + encode_string(name)
        sheet_records += encode_record(156, payload)  # BrtBundleSh
    # BrtBeginBook, BrtBeginBundleShs, the sheets, BrtEndBundleShs, BrtEndBook
    workbook = encode_record(131) + encode_record(143) + sheet_records + encode_record(144) + encode_record(132)
    members["xl/workbook.bin"] = workbook
    members["xl/_rels/workbook.bin.rels"] = f"<Relationships>{relationships}</Relationships>"
    # BrtBeginCellXFs, and a BrtXF for each built-in format: general, date and time, elapsed time.
    styles = [encode_record(47, struct.pack("<HH", 0, format_id) + bytes(12)) for format_id in (0, 22, 46)]
    members["xl/styles.bin"] = encode_record(617, struct.pack("<I", len(styles))) + b"".join(styles)
    write_zip(path, members)
