"""A rating table as an Excel workbook, in which no text is a formula, link or number."""

import datetime as dt
import io
import math
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from fastglm.design.levels import MISSING
from fastglm.errors import DataError, require
from fastglm.files import WORKBOOK_MARK, write_whole
from fastglm.model.rating.axes import MOST_ROWS

FIRST_SHEET = "Base rate"
# Excel's limits: the characters of a sheet's name and of a cell, and a number's digits.
_NAME_LENGTH, _CELL_LENGTH, _EXACT_BELOW = 31, 32_767, 10**15
_LEAST_WIDTH, _MOST_WIDTH = 12, 60


def _sheet_names(names: Iterable[str]) -> list[str]:
    """Names that Excel accepts, and that differ in more than their case."""
    taken, found = {FIRST_SHEET.lower(), "history"}, []  # Excel reserves History
    for name in names:
        plain = re.sub(r"[\[\]*?/\\'\x00-\x1f]", "_", name.replace(":", " x "))
        sheet, count = plain[:_NAME_LENGTH], 1
        while not sheet or sheet.lower() in taken:
            count += 1
            sheet = f"{plain[: _NAME_LENGTH - len(str(count)) - 3]} ({count})"
        taken.add(sheet.lower())
        found.append(sheet)
    return found


def _is_day(moment: pd.Timestamp) -> bool:
    return moment.tzinfo is None and moment == moment.normalize()


def _write_key(sheet: Any, row: int, column: int, value: Any) -> None:
    """A value to look up by. An id too long for Excel's numbers is text."""
    if pd.isna(value):
        sheet.write_string(row, column, MISSING)
    elif isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float) and abs(value) < _EXACT_BELOW:
        sheet.write_number(row, column, value)
    elif isinstance(value, dt.date) and _is_day(pd.Timestamp(value)):
        sheet.write_datetime(row, column, value)
    elif sheet.write_string(row, column, str(value)):
        raise DataError(f"A level is longer than Excel's {_CELL_LENGTH:,} characters.")


def _write_table(sheet: Any, table: pd.DataFrame, styles: Mapping[str, Any]) -> None:
    keys = table.shape[1] - 3
    for column, name in enumerate(table):
        own, is_key = table[name], column < keys
        if own.dtype == "float32":  # 0.1, as it would be typed, for 0.10000000149
            own = own.astype(str).astype(float)
        values = own.tolist()
        longest = max(map(len, map(str, [name, *values]))) + 3 if is_key else 0
        width = min(max(longest, _LEAST_WIDTH), _MOST_WIDTH)
        sheet.set_column(column, column, width, styles["key" if is_key else "ratio"])
        sheet.write_string(0, column, name, styles["heading"])
        for row, value in enumerate(values, 1):
            if is_key:
                _write_key(sheet, row, column, value)
            elif math.isfinite(value):
                sheet.write_number(row, column, value)
            elif column == keys:  # a blank would multiply as zero
                sheet.write_string(row, column, "no estimate")
    sheet.freeze_panes(1, 0)
    sheet.repeat_rows(0)
    sheet.autofilter(0, 0, len(table), table.shape[1] - 1)


def write(
    base: float,
    tables: Mapping[str, pd.DataFrame],
    facts: Mapping[str, str],
    path: str | os.PathLike[str],
) -> None:
    """See `RatingTable.to_excel`."""
    for name, table in tables.items():
        if len(table) > MOST_ROWS:
            raise DataError(
                f"The table of {name} has {len(table):,} rows, and a sheet holds "
                f"{MOST_ROWS:,}. Write it with pandas' to_csv or to_parquet."
            )
    content, names = io.BytesIO(), _sheet_names(tables)
    options = {"in_memory": True, "default_date_format": "yyyy-mm-dd"}
    with require("xlsxwriter", "tables").Workbook(content, options) as book:
        styles = {
            "heading": book.add_format({"bold": True, "bg_color": "#e9eef3"}),
            "key": book.add_format({"align": "left"}),
            "ratio": book.add_format({"num_format": "0.0000"}),
        }
        first = book.add_worksheet(FIRST_SHEET)
        first.set_column(0, 0, _NAME_LENGTH)
        first.set_column(1, 1, _MOST_WIDTH, styles["key"])
        rule = {"Rate": "The base rate times one relativity from each table"}
        lines = [*(rule | dict(facts)).items(), ("", ""), ("Sheet", "Looked up by")]
        first.write_string(0, 0, FIRST_SHEET, styles["heading"])
        first.write_number(0, 1, base)
        for row, line in enumerate([*lines, *zip(names, tables)], 1):
            style = styles["heading"] if row == len(lines) else None
            for column, text in enumerate(line):
                first.write_string(row, column, text[:_CELL_LENGTH], style)
        for name, table in zip(names, tables.values()):
            _write_table(book.add_worksheet(name), table, styles)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = WORKBOOK_MARK
    write_whole(path, content.getvalue())
