"""Reading users' tables in any supported format, and writing CSV files that are safe to open in a spreadsheet."""

from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd

from evoslide.io import table_parsers
from evoslide.io.table_text import clean_text, normalize_name
from evoslide.utils import limits
from evoslide.utils.errors import wrap_read_errors
from evoslide.utils.files import atomic_write

_FORMULA_PREFIX_PATTERN = r"\s*[=+\-@]|[\t\r]"
_NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def read_table(
    path: Path,
    header_names: Collection[str],
    worksheet: str | None = None,
    is_numeric: Callable[[str], bool] | None = None,
) -> pd.DataFrame:
    """Read a delimited text file, a workbook or a Parquet file as a table of cleaned strings.

    Args:
        path: The file. Its suffix selects the parser.
        header_names: Expected column names, which identify the header row. Earlier rows are skipped.
        worksheet: The worksheet to read from a workbook. None detects it.
        is_numeric: Selects, by name, columns that keep their parsed type. This avoids converting a large feature
            table to strings.

    Returns:
        The table without blank rows and repeated headers, indexed by the file's 1-based row numbers.
    """
    normalized_names = {normalize_name(name) for name in header_names}
    is_numeric = is_numeric or (lambda name: False)
    suffix = path.suffix.lower()
    with wrap_read_errors(path, "Save it as CSV UTF-8, XLSX or Parquet."):
        may_contain_features = is_numeric("0")  # "0" is a typical name of a feature column
        max_bytes = limits.MAX_TABLE_BYTES if may_contain_features else limits.MAX_SHEET_BYTES
        limits.require_within(path, path.stat().st_size, max_bytes, "bytes", "Split it, or drop unused columns.")
        if suffix == ".parquet":
            table = table_parsers.parse_parquet(path, is_numeric)
        elif suffix in table_parsers.WORKBOOK_SUFFIXES:
            table = table_parsers.parse_workbook(path, normalized_names, worksheet)
        else:
            table = table_parsers.parse_delimited_text(path, normalized_names, is_numeric)
    limits.require_within(path, len(table), limits.MAX_SLIDES, "rows", "Split the cohort.")
    table.columns = clean_text(pd.Series(table.columns)).tolist()
    text_columns = [index for index, name in enumerate(table.columns) if not is_numeric(name)]
    for index in text_columns:
        table.isetitem(index, clean_text(table.iloc[:, index]))
    return _drop_non_data_rows(table, text_columns)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Atomically write `table` to `path` without its index, escaping formulas in the header and in text cells."""
    escaped_table = table.copy(deep=False)
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped_table.isetitem(index, escape_formulas(table.iloc[:, index]))
    header = escape_formulas(pd.Series(table.columns)).tolist()
    with atomic_write(path) as temporary_path:
        escaped_table.to_csv(temporary_path, index=False, header=header, lineterminator="\n")


def escape_formulas(cells: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each of `cells` that a spreadsheet would evaluate as a formula.

    Signed numbers and labels made only of signs, such as "++", are unchanged.
    """
    text = cells.astype("string")
    is_formula = text.str.match(_FORMULA_PREFIX_PATTERN) & ~text.str.fullmatch(f"{_NUMBER_PATTERN}|[+-]+")
    return text.mask(is_formula.fillna(False), "'" + text)


def _drop_non_data_rows(table: pd.DataFrame, text_columns: list[int]) -> pd.DataFrame:
    """Drop blank rows and repeats of the header. `text_columns` are the indices of the string columns."""
    text_cells = table.iloc[:, text_columns]
    # There may be thousands of numeric columns, so test them only in rows whose text cells are all empty.
    is_blank = (text_cells == "").all(axis=1)
    candidates = table[is_blank]
    is_blank[is_blank] = (candidates.isna() | (candidates == "")).all(axis=1)
    is_repeated_header = (text_cells == list(text_cells.columns)).all(axis=1) & (len(text_columns) > 0)
    return table[~is_blank & ~is_repeated_header]
