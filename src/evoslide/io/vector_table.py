"""Readers for a table with one feature vector per slide.

pandas is imported lazily, because reading an .npz file does not need it.
"""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evoslide.io import feature_columns
from evoslide.utils import limits
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError, format_list, wrap_read_errors

if TYPE_CHECKING:
    import pandas as pd

_MAX_METADATA_COLUMNS = 100  # allowed in addition to limits.MAX_FEATURES
_MISSING_NUMBERS = ["", "na", "nan", "n/a", "#n/a", "null", "none"]
_ORIENTATION_REMEDY = "Store one row per slide and one column per feature."


def read_npz(path: Path) -> tuple[list[str], Floats]:
    """Read the slide ids and the float32 vectors (slides, features) from the .npz file at `path`."""
    remedy = "Save it with numpy.savez(path, slide_id=numpy.array(ids, dtype=str), features=matrix)."
    with wrap_read_errors(path, remedy), np.load(path) as npz_file:
        if not {"slide_id", "features"} <= set(npz_file):
            raise EvoslideError(
                f"{path} must contain the arrays slide_id and features, but contains {format_list(npz_file)}. {remedy}"
            )
        uncompressed_bytes = sum(member.file_size for member in npz_file.zip.infolist())
        limits.require_within(path, uncompressed_bytes, limits.MAX_TABLE_BYTES, "bytes", "Split it.")
        ids, vectors = npz_file["slide_id"], npz_file["features"]
        if vectors.ndim != 2 or ids.shape != vectors.shape[:1] or vectors.dtype.kind not in "fiub" or not vectors.size:
            raise EvoslideError(
                f"{path} has slide_id of shape {ids.shape} and {vectors.dtype} features of shape {vectors.shape}; "
                f"expected (slides,) and a non-empty numeric (slides, features). {remedy}"
            )
        limits.require_within(path, len(vectors), limits.MAX_SLIDES, "rows", "Split the cohort.")
        limits.require_within(path, vectors.shape[1], limits.MAX_FEATURES, "features", _ORIENTATION_REMEDY)
        slide_ids = [(value.decode() if isinstance(value, bytes) else str(value)).strip() for value in ids.tolist()]
        with np.errstate(over="ignore"):
            return slide_ids, vectors.astype(np.float32, copy=False)


class ColumnTable:
    """A delimited text file, a workbook or a Parquet file with one row for each slide.

    Args:
        path: The file.
        id_names: The accepted names of the slide id column.
        reserved_names: The names of columns that are not features by default.

    Attributes:
        slide_ids: One for each row.
        names: The named columns, other than the id's.
        candidates: Those of `names` that are not reserved.
    """

    def __init__(self, path: Path, id_names: Collection[str], reserved_names: Collection[str]) -> None:
        from evoslide.io.table_text import normalize_name
        from evoslide.io.tables import read_table

        excluded_names = {normalize_name(name) for name in (*id_names, *reserved_names)}

        def is_candidate(name: str) -> bool:
            return bool(name) and normalize_name(name) not in excluded_names and not name.lower().startswith("unnamed")

        table = read_table(path, id_names, is_numeric=is_candidate)
        min_feature_count = table.shape[1] - _MAX_METADATA_COLUMNS
        limits.require_within(path, min_feature_count, limits.MAX_FEATURES, "features", _ORIENTATION_REMEDY)
        id_column = _find_id_column(path, table, id_names)
        duplicate_names = [name for name in table.columns[table.columns.duplicated()] if name]
        if duplicate_names:
            raise EvoslideError(f"{path} has two columns named {format_list(duplicate_names)}. Rename or remove one.")
        if table.empty:
            raise EvoslideError(f"{path} has a header and no rows. Add one row per slide.")
        self.path, self._table = path, table
        # Select by position, because the id column may be one of several unnamed columns.
        self.slide_ids: list[str] = table.iloc[:, list(table.columns).index(id_column)].tolist()
        self.names = [name for name in table.columns if name and name != id_column]
        self.candidates = list(filter(is_candidate, self.names))

    def contains_lists(self, name: str) -> bool:
        return bool(self._table[name].dtype == object and np.ndim(self._table[name].iloc[0]) == 1)

    def _get_values(self, name: str) -> Floats:
        return np.asarray(_coerce_to_numeric(self._table[name]).to_numpy(np.float64, na_value=np.nan))

    def choose_columns(self, is_sheet: bool) -> tuple[list[str], str | None]:
        """Return one column of lists, or else the result of `feature_columns.choose_columns`."""
        if list_columns := list(filter(self.contains_lists, self.candidates)):
            return list_columns, f"{format_list(list_columns)} all hold lists" if len(list_columns) > 1 else None
        return feature_columns.choose_columns(self.candidates, self._get_values, is_sheet)

    def choose_columns_as_version_1(self, is_sheet: bool) -> list[str]:
        """Return the columns that a model of format version 1, which stores no names, would have been fitted on."""
        candidates = [name for name in self.candidates if not feature_columns.SPLIT_COLUMN.search(name)]
        if list_columns := list(filter(self.contains_lists, candidates)):
            return list_columns if len(list_columns) == 1 else []
        if (numbered := feature_columns.select_numbered_columns(candidates)) or is_sheet:
            return numbered
        return sorted(name for name in candidates if np.isnan(self._get_values(name)).mean() < 0.5)

    def list_other_columns(self, columns: Collection[str]) -> list[str]:
        excluded = set(columns)
        return [name for name in self.names if name not in excluded]

    def stack_features(self, columns: list[str]) -> Floats:
        """Convert `columns` to a C-contiguous float32 array (slides, features)."""
        with np.errstate(over="ignore"):
            if list_columns := list(filter(self.contains_lists, columns)):
                if len(columns) > 1:
                    raise EvoslideError(f"{self.path}: {list_columns[0]} holds lists, so give it alone in --features.")
                with wrap_read_errors(self.path, f"Make every list in column {columns[0]} the same length."):
                    return np.stack(self._table[columns[0]].tolist()).astype(np.float32)
            return np.array(
                [_parse_feature_column(self.path, self._table[name]) for name in columns], np.float32
            ).T.copy()


def _find_id_column(path: Path, table: pd.DataFrame, id_names: Collection[str]) -> str:
    """Return the only column named in `id_names`, or else an unnamed first column, which is a saved index."""
    from evoslide.io.table_text import normalize_name

    normalized_names = {normalize_name(name) for name in id_names}
    matches = [name for name in table.columns if normalize_name(name) in normalized_names]
    if not matches:
        matches = [name for name in table.columns[:1] if not name]
    if len(matches) != 1:
        raise EvoslideError(
            f"{path} needs exactly one id column, but has {format_list(matches) or 'none'}. Name it slide_id."
        )
    return matches[0]


def _coerce_to_numeric(column: pd.Series) -> pd.Series:
    """Parse `column`, accepting decimal commas and Unicode minus signs. A numeric column is returned as it is."""
    import pandas as pd

    if pd.api.types.is_numeric_dtype(column):
        return column
    text = column.astype("string").str.strip().str.replace(",", ".").str.replace("\u2212", "-")
    return pd.to_numeric(text, errors="coerce")


def _parse_feature_column(path: Path, column: pd.Series) -> Floats:
    """Convert `column` to float64, with NaN for missing values. Raise `EvoslideError` for any other text."""
    numbers = _coerce_to_numeric(column)
    if numbers is not column:
        text = column.astype("string").fillna("").str.strip()
        is_invalid = numbers.isna() & ~text.str.casefold().isin(_MISSING_NUMBERS)
        if text.str.contains(".", regex=False).any():  # with decimal points, a comma may be a thousands separator
            is_invalid |= text.str.contains(",", regex=False)
        if is_invalid.any():
            row = is_invalid.idxmax()
            raise EvoslideError(
                f"{path}, row {row}, column {column.name}: {text[row]!r} is not a valid number. Correct or clear it."
            )
    return np.asarray(numbers.to_numpy(np.float64, na_value=np.nan))
