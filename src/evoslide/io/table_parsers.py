"""Parsers for delimited text, workbooks and Parquet. Each indexes its result by the file's 1-based row numbers."""

import csv
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from evoslide.io.ods_merges import CellRange, read_merged_ranges
from evoslide.io.table_text import clean_text, normalize_name
from evoslide.io.text_encoding import detect_encoding
from evoslide.utils import limits
from evoslide.utils.errors import EvoslideError, format_list

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50
_MIN_METADATA_ROWS = 3  # so many rows that start with "#" are never a commented header
_MAX_LINE_LENGTH = 2**20  # per read, while searching for the header


@dataclass(frozen=True)
class _HeaderCandidate:
    """A row that may be the header. The default stands for a table with no rows."""

    index: int = 0
    has_expected_name: bool = False
    nonempty_count: int = 0

    @property
    def score(self) -> tuple[bool, int, int]:
        """The sort key. Prefer an expected column name, then more non-empty cells, then the earlier row."""
        return self.has_expected_name, self.nonempty_count, -self.index

    @property
    def first_data_row(self) -> int:
        """The 1-based number of the next row."""
        return self.index + 2


def parse_delimited_text(path: Path, header_names: Collection[str], is_numeric: Callable[[str], bool]) -> pd.DataFrame:
    """Parse a text table, detecting its encoding, its delimiter and its header row.

    Args:
        path: The file.
        header_names: Normalised column names that identify the header row.
        is_numeric: Selects, by name, the columns whose type pandas infers. The others are read as strings.
    """
    with path.open(encoding=detect_encoding(path), newline="") as file:
        delimiter, header, names = _detect_text_layout(file, header_names)
        if not header.nonempty_count:
            raise _create_empty_table_error(path)
        file.seek(0)
        _skip_rows(file, delimiter, header.index + 1)
        text_columns = [index for index, name in enumerate(names) if not is_numeric(name.strip())]
        numeric_columns = set(range(len(names))) - set(text_columns)
        overflow_column = len(names)  # an extra column, which detects a cell split by an unquoted delimiter
        table = pd.read_csv(
            file,
            sep=delimiter,
            header=None,
            names=range(overflow_column + 1),
            dtype=dict.fromkeys([*text_columns, overflow_column], str),
            keep_default_na=False,
            na_values={index: [""] for index in numeric_columns},
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=True,
        )
    has_overflow = clean_text(table.pop(overflow_column)).to_numpy() != ""
    # If the first row has even more cells, pandas uses the leading ones as the index.
    if has_overflow.any() or not isinstance(table.index, pd.RangeIndex):
        raise EvoslideError(
            f"{path}, row {has_overflow.argmax() + header.first_data_row}, has more cells than the header. "
            f"Name every column, and quote any cell that contains {delimiter!r}."
        )
    return table.set_axis(names, axis=1).set_axis(table.index + header.first_data_row)


def parse_workbook(path: Path, header_names: Collection[str], worksheet: str | None) -> pd.DataFrame:
    """Parse one worksheet of an Excel or ODS workbook, as strings.

    Args:
        path: The file.
        header_names: Normalised column names that identify the header row.
        worksheet: The worksheet's name. None selects the only worksheet with one of `header_names`, or else the
            only non-empty one.
    """
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_path(str(path))
    names = workbook.sheet_names
    if worksheet is not None:
        names = [name for name in names if normalize_name(name) == normalize_name(worksheet)]
    if not names:
        raise EvoslideError(
            f"{path} has no worksheet {worksheet!r}. Set --worksheet to one of {format_list(workbook.sheet_names)}."
        )
    ods_ranges = read_merged_ranges(path) if path.suffix.lower() == ".ods" else None
    rows_by_name = {
        name: _read_worksheet_rows(workbook, name, None if ods_ranges is None else ods_ranges.get(name, []))
        for name in names
    }
    headers = {name: _find_header(rows[:_MAX_HEADER_SEARCH_ROWS], header_names) for name, rows in rows_by_name.items()}
    name = _select_worksheet(path, headers)
    rows, header = rows_by_name[name], headers[name]
    row_numbers = range(header.first_data_row, len(rows) + 1)
    return pd.DataFrame(rows[header.index + 1 :], columns=rows[header.index], index=row_numbers, dtype=object)


def parse_parquet(path: Path, is_numeric: Callable[[str], bool]) -> pd.DataFrame:
    """Parse the Parquet file at `path`. Columns whose names fail `is_numeric` are converted to strings."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        limits.require_within(path, file.metadata.num_rows, limits.MAX_SLIDES, "rows", "Split the cohort.")
    table = pd.read_parquet(path)
    has_default_index = table.index.name is None and table.index.dtype.kind == "i"
    table = table.reset_index(drop=has_default_index)
    for index, name in enumerate(table.columns):
        column = table.iloc[:, index]
        if not is_numeric(str(name)) and not pd.api.types.is_string_dtype(column):
            table.isetitem(index, column.astype(object).map(_format_cell))
    return table.set_axis(table.index + 1)


def _find_header(rows: Sequence[Sequence[str]], header_names: Collection[str]) -> _HeaderCandidate:
    name_counts = [sum(normalize_name(cell) in header_names for cell in row) for row in rows]
    comment_count = _count_comment_rows(rows, name_counts)
    candidates = [
        _HeaderCandidate(index, name_counts[index] > 0, nonempty_count=sum(bool(cell.strip()) for cell in rows[index]))
        for index in range(comment_count, len(rows))
    ]
    return max(candidates, key=lambda candidate: candidate.score, default=_HeaderCandidate())


def _count_comment_rows(rows: Sequence[Sequence[str]], name_counts: Sequence[int]) -> int:
    """Return the number of leading rows to skip because they start with "#", as cBioPortal's metadata rows do.

    A header may itself start with "#", so they are skipped only if the next row is at least as good a header.
    `name_counts` gives each row's number of expected column names.
    """
    for index, row in enumerate(rows):
        if (text := "".join(row).strip()) and not text.startswith("#"):
            min_name_count = 1 if index >= _MIN_METADATA_ROWS else max([1, *name_counts[:index]])
            return index if name_counts[index] >= min_name_count else 0
    return 0


def _detect_text_layout(file: TextIO, header_names: Collection[str]) -> tuple[str, _HeaderCandidate, list[str]]:
    """Return the delimiter that gives the best header row, that row, and its column names."""
    all_lines = iter(lambda: file.readline(_MAX_LINE_LENGTH), "")
    lines = list(islice(all_lines, _MAX_HEADER_SEARCH_ROWS))
    layouts = []
    for delimiter in _DELIMITERS:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        header = _find_header(rows, header_names)
        layouts.append((delimiter, header, rows[header.index] if rows else []))
    return max(layouts, key=lambda layout: layout[1].score)


def _skip_rows(file: TextIO, delimiter: str, row_count: int) -> None:
    """Advance `file` by `row_count` rows. A quoted cell may span several lines."""
    reader = csv.reader(iter(file.readline, ""), delimiter=delimiter, skipinitialspace=True)
    for _ in range(row_count):
        next(reader, None)


def _read_worksheet_rows(workbook: Any, name: str, merged_ranges: list[CellRange] | None) -> list[list[str]]:
    """Read a worksheet as strings, copying a vertically merged cell to each row that it spans.

    `merged_ranges` is None where the workbook reports them itself.
    """
    worksheet = workbook.get_sheet_by_name(name, load_merged_cells=merged_ranges is None)
    rows = [[_format_cell(cell) for cell in row] for row in worksheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in worksheet.merged_cell_ranges if merged_ranges is None else merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]  # the column may be out of range
    return rows


def _select_worksheet(path: Path, headers: dict[str, _HeaderCandidate]) -> str:
    candidates = [name for name, header in headers.items() if header.has_expected_name]
    if not candidates:
        candidates = [name for name, header in headers.items() if header.nonempty_count]
    if not candidates:
        raise _create_empty_table_error(path)
    if len(candidates) > 1:
        raise EvoslideError(
            f"{path} has several candidate worksheets: {format_list(candidates)}. Select one with --worksheet."
        )
    return candidates[0]


def _format_cell(cell: Any) -> str:
    """Convert `cell` to a string. A null becomes "", and an integral float loses its decimal point."""
    if pd.isna(cell) is True:  # for a list cell, isna returns an array
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def _create_empty_table_error(path: Path) -> EvoslideError:
    return EvoslideError(f"{path} is empty. Add a header row, then one row per slide.")
