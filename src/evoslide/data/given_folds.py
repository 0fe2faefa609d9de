"""User-defined folds: a column of fold numbers, columns of train, val and test, or CLAM's split files."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from evoslide.data import ids
from evoslide.data.identity import is_missing_value
from evoslide.data.sheet import Sheet
from evoslide.io.table_text import map_distinct, normalize_name
from evoslide.io.tables import read_table
from evoslide.utils.errors import EvoslideError, format_list

_MAX_FOLDS = 1000
_SUBSET_BY_ALIAS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("test", "testing"), "test")
    | dict.fromkeys(("val", "valid", "validation", "dev"), "val")
)


def read_folds(sheet: Sheet, folds: str) -> tuple[pd.DataFrame, bool]:
    """Read the splits that `--folds` specifies.

    Args:
        sheet: The sheet whose rows are split.
        folds: A column name or pattern in `sheet`, or else a directory or glob of CLAM's split files.

    Returns:
        A table with the index of `sheet.rows` and one column per split, whose cells are "train", "val", "test" or
        "" (unused); and whether the splits come from fold numbers, so that their test sets form one partition.
    """
    names = _match_fold_columns(sheet, folds)
    if not names:
        return _read_split_files(sheet, folds), False
    cells = sheet.table[sorted(names, key=_get_natural_sort_key)]
    subsets = cells.apply(lambda column: map_distinct(column, _parse_subset))
    if len(names) == 1 and not subsets.isin(["train", "test"]).any(axis=None):
        is_missing = subsets[names[0]] == ""
        return _expand_fold_numbers(sheet.path, cells[names[0]].mask(is_missing, "")), True
    for name, column in subsets.items():
        if column.isna().any():
            row = column.isna().idxmax()
            raise EvoslideError(
                f"{sheet.path}, row {row}, column {name}: {cells.at[row, name]!r} is not train, val or test. "
                "Correct it, or set --folds to one column of fold numbers."
            )
    return subsets, False


def _parse_subset(text: str) -> str | None:
    """Return "train", "val" or "test"; "" for a missing value; or None for anything else."""
    return "" if is_missing_value(text) else _SUBSET_BY_ALIAS.get(text.casefold())


def _match_fold_columns(sheet: Sheet, pattern: str) -> list[str]:
    """Return the column named exactly `pattern`, or else those that match it as a glob or as a normalised name."""
    columns = list(sheet.table.columns)
    matches = [name for name in columns if name == pattern]
    if not matches:
        matches = [
            name
            for name in columns
            if fnmatchcase(name.casefold(), pattern.casefold()) or normalize_name(name) == normalize_name(pattern)
        ]
    if any(columns.count(name) > 1 for name in matches):
        raise EvoslideError(f"{sheet.path} has two columns named {matches[0]}. Rename one.")
    return matches


def _expand_fold_numbers(path: Path, column: pd.Series) -> pd.DataFrame:
    """Build one split per distinct value of `column`, which tests on that fold and trains on the others."""
    row_folds = column.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)  # 1.0 is fold 1
    fold_names = sorted(set(row_folds) - {""}, key=_get_natural_sort_key)
    if not 2 <= len(fold_names) <= _MAX_FOLDS:
        raise EvoslideError(
            f"Column {column.name} of {path} has {len(fold_names):,} folds. Use between 2 and {_MAX_FOLDS:,}."
        )
    all_train = pd.Series("train", row_folds.index).mask(row_folds == "", "")
    return pd.DataFrame({fold: all_train.mask(row_folds == fold, "test") for fold in fold_names})


def _read_split_files(sheet: Sheet, pattern: str) -> pd.DataFrame:
    """Read one split from each of CLAM's split files in the directory or glob `pattern`."""
    if Path(pattern).is_dir():
        matches = list(Path(pattern).glob("splits_*.csv"))
    else:
        matches = [Path(match) for match in glob.glob(pattern)]  # noqa: PTH207 - the pattern may be absolute
    paths = {path.stem: path for path in matches if not path.stem.endswith("_descriptor")}
    # CLAM writes each split twice: as lists of slides, and as a "_bool" table. Prefer the lists.
    names = [name for name in paths if not (name.endswith("_bool") and name.removesuffix("_bool") in paths)]
    if not names:
        raise EvoslideError(
            f"--folds {pattern!r} matches no column of {sheet.path} and no split file. "
            f"The columns are {format_list(sheet.table.columns, 12)}."
        )
    names.sort(key=_get_natural_sort_key)
    return pd.DataFrame({name.removesuffix("_bool"): _read_clam_split(sheet, paths[name]) for name in names})


def _read_clam_split(sheet: Sheet, path: Path) -> pd.Series:
    """Return the subset that the split file at `path` assigns to each row of `sheet`, or "" for none."""
    row_ids = sheet.rows["id"]
    slide_ids = row_ids.drop_duplicates().tolist()
    row_subsets = pd.Series("", sheet.rows.index)
    for subset, names in _read_subset_members(path).items():
        indices = ids.match_ids(names, slide_ids)
        if -1 in indices:
            coerced_indices = ids.match_coerced_numbers(names, slide_ids)
            indices = [coerced if index < 0 else index for index, coerced in zip(indices, coerced_indices, strict=True)]
        unknown_names = [
            name for name, index in zip(names, indices, strict=True) if index < 0 and not is_missing_value(name)
        ]
        if unknown_names:
            raise EvoslideError(
                f"{path} lists slides that are not in {sheet.path}: {format_list(unknown_names)}. "
                "Use the sheet from which the split was made."
            )
        is_member = row_ids.isin([slide_ids[index] for index in indices if index >= 0])
        is_conflict = is_member & (row_subsets != "")
        if is_conflict.any():
            raise EvoslideError(
                f"{path} assigns {format_list(row_ids[is_conflict])} to two subsets. "
                "List each slide under only one of train, val and test."
            )
        row_subsets[is_member] = subset
    return row_subsets


def _read_subset_members(path: Path) -> dict[str, list[str]]:
    """Return the slide names of each subset in a split file, which holds either lists of names or Boolean flags."""
    table = read_table(path, ["train", "val", "test"])
    columns = {}
    for name in table.columns:
        if subset := _SUBSET_BY_ALIAS.get(normalize_name(name)):
            columns[subset] = table[name]
    if not {"train", "test"} <= columns.keys():
        raise EvoslideError(f"{path} needs columns named train and test, as in CLAM's split files.")
    if table.empty:
        raise EvoslideError(f"{path} has a header and no rows. List the slides of the split, or remove the file.")
    is_boolean = all(column.str.casefold().isin(["true", "false", ""]).all() for column in columns.values())
    other_indices = [index for index, name in enumerate(table.columns) if normalize_name(name) not in _SUBSET_BY_ALIAS]
    if is_boolean and other_indices:
        names = table.iloc[:, other_indices[0]]
        return {subset: names[column.str.casefold() == "true"].tolist() for subset, column in columns.items()}
    return {subset: column[column != ""].tolist() for subset, column in columns.items()}


def _get_natural_sort_key(name: object) -> list[tuple[int, str]]:
    """Return a sort key that compares digit runs as numbers, so that fold_2 precedes fold_10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(name))]
