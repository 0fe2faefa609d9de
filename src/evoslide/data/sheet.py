"""Reading the sheet: assigning its columns to roles, and normalising their values."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from evoslide.data.columns import DEFAULT_NAMES, SheetOptions
from evoslide.data.identity import is_missing_id, is_missing_value, normalize_id
from evoslide.data.ids import parse_barcode_patient
from evoslide.data.patient_column import find_patient_column, require_certain_patients
from evoslide.io.table_text import map_distinct, normalize_name
from evoslide.io.tables import read_table
from evoslide.utils.errors import EvoslideError, format_list, pluralize

CATEGORICAL_ROLES = ("label", "patient", "hospital", "organ")
_ID_ROLES = ("patient", "hospital")
_SIGN_PATTERN = r"'?[-\u2013\u2014]+"
_MAX_LISTED_COLUMNS = 12  # in an error message
_MAX_LISTED_PLACEHOLDERS = 12


@dataclass(frozen=True)
class Sheet:
    """A parsed sheet. Both tables are indexed by the file's 1-based row numbers.

    Attributes:
        path: The file.
        rows: One normalised column per role. `mpp` is numeric, with NaN for a missing value; the others are strings,
            with "" for a missing value or column.
        table: Every column of the file, as strings.
        role_columns: The column name for each role that has a column.
        messages: Messages for the user about the chosen columns and the normalised values.
    """

    path: Path
    rows: pd.DataFrame
    table: pd.DataFrame
    role_columns: dict[str, str]
    messages: list[str]


def read_sheet(path: Path, options: SheetOptions, require_labels: bool = True) -> Sheet:
    """Read a sheet and assign its columns to roles.

    Args:
        path: A delimited text file, a workbook or a Parquet file.
        options: The user's choice of columns, worksheet and slide table.
        require_labels: Whether the sheet is for training or scoring, so that a missing label column or a doubtful
            patient column is an error.

    Raises:
        EvoslideError: If a required column is missing, a role is ambiguous or a value is invalid.
    """
    table = read_table(path, options.names("id", "label", "patient"), options.worksheet)
    messages: list[str] = []
    if options.slide_table:
        table = _join_slide_table(path, table, Path(options.slide_table), options, messages)
    role_columns = _assign_roles(path, table, options, require_labels)
    if table.empty:
        raise EvoslideError(f"{path} has a header and no rows. Add one row per slide.")
    rows = pd.DataFrame({role: table[role_columns[role]] if role in role_columns else "" for role in DEFAULT_NAMES})
    for role in role_columns.keys() & CATEGORICAL_ROLES:
        rows[role] = _normalize_categories(rows[role], role, messages)
    if require_labels and options.patient is None:
        require_certain_patients(path, table, rows, role_columns)
    rows["mpp"] = _parse_mpp_column(path, rows["mpp"])
    assignments = ", ".join(f"{role} = {name}" for role, name in role_columns.items())
    return Sheet(path, rows, table, role_columns, [f"Columns of {path.name}: {assignments}.", *sorted(messages)])


def _assign_roles(path: Path, table: pd.DataFrame, options: SheetOptions, require_labels: bool) -> dict[str, str]:
    """Return the column name for each role that has a column."""
    columns = {role: _find_role_column(path, table, role, options.given(role)) for role in DEFAULT_NAMES}
    if columns["id"] is None:  # files may be named by patient id
        if options.patient is None:
            columns["patient"] = find_patient_column(path, table, prefer_barcodes=True)
        columns["id"] = columns["patient"]
    required_roles = ("id", "label") if require_labels else ("id",)
    for role in required_roles:
        if columns[role] is None:
            raise EvoslideError(
                f"{path} has no {role} column that evoslide recognises among "
                f"{format_list(table.columns, _MAX_LISTED_COLUMNS)}. Name it with --{role}."
            )
    return {role: name for role, name in columns.items() if name is not None}


def _find_role_column(path: Path, table: pd.DataFrame, role: str, requested: str | None) -> str | None:
    """Return the column for `role`, or None if there is none.

    `requested` is the user's column name. None searches the role's default names, and "none" disables the role.
    """
    if requested is None and role == "patient":
        return find_patient_column(path, table)
    if requested is None:
        name_groups = DEFAULT_NAMES[role]
    elif list(table.columns).count(requested) == 1:
        return requested
    elif normalize_name(requested) in ("none", ""):
        return None
    else:
        name_groups = [(normalize_name(requested),)]
    for names in name_groups:
        matches = [name for name in table.columns if normalize_name(name) in names]
        if len(matches) > 1:
            can_select = len(set(matches)) == len(matches) and role != "mpp"  # no option selects the mpp column
            remedy = f"Select one with --{role}." if can_select else "Rename one."
            raise EvoslideError(f"{path} has several candidate {role} columns: {format_list(matches)}. {remedy}")
        if matches:
            return str(matches[0])
    if requested is not None:
        raise EvoslideError(
            f"{path} has no column {requested!r}. "
            f"Set --{role} to one of {format_list(table.columns, _MAX_LISTED_COLUMNS)}."
        )
    return None


def _normalize_categories(cells: pd.Series, role: str, messages: list[str]) -> pd.Series:
    """Clear the missing values of a categorical column and merge its spellings. Append the changes to `messages`."""
    if role != "patient":
        cells = cells.str.replace(r"^(\d+)[.,]0$", r"\1", regex=True)  # 2.0 is the category 2
    else:
        cells = map_distinct(cells, _shorten_sample_barcode)
    cells = _clear_missing_values(cells, role, messages)
    return _merge_spellings(cells, role, messages)


def _shorten_sample_barcode(patient_id: str) -> str:
    """Return the patient's part of a TCGA sample or slide barcode. Any other `patient_id` is unchanged."""
    barcode = parse_barcode_patient(patient_id)
    return barcode if barcode and patient_id.upper().startswith(f"{barcode}-") else patient_id


def _clear_missing_values(cells: pd.Series, role: str, messages: list[str]) -> pd.Series:
    """Replace placeholders such as "n/a" with "". In a label column that contains "+", a dash means negative."""
    is_missing = map_distinct(cells, is_missing_id if role in _ID_ROLES else is_missing_value)
    if role == "label" and cells.str.fullmatch(r"'?\++").any():
        is_missing &= ~cells.str.fullmatch(_SIGN_PATTERN) | (cells == "'--")  # the GDC's placeholder
    counts = cells[is_missing & (cells != "")].value_counts().sort_index()
    if len(counts):
        values = format_list((f"{value} ({count:,})" for value, count in counts.items()), _MAX_LISTED_PLACEHOLDERS)
        messages.append(f"Read as missing in the {role} column: {values}.")
    return cells.mask(is_missing, "")


def _merge_spellings(cells: pd.Series, role: str, messages: list[str]) -> pd.Series:
    """Use the most frequent spelling of each value.

    Patients and hospitals are compared by `normalize_id`, the others without case, NFKC form or trailing full stops.
    """
    counts = cells.value_counts().sort_index().sort_values(ascending=False, kind="stable")  # ties are alphabetical
    spellings = counts.index.to_series()
    if role in _ID_ROLES:
        keys = spellings.map(normalize_id)
    else:
        keys = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    canonical_spellings = spellings.groupby(keys).transform("first")
    replacements = canonical_spellings[canonical_spellings != spellings]
    if len(replacements):
        changes = [f"{spelling} as {canonical}" for spelling, canonical in replacements.items()]
        messages.append(f"Spellings merged in the {role} column: {format_list(changes)}.")
    return cells.map(canonical_spellings)


def _parse_mpp_column(path: Path, cells: pd.Series) -> pd.Series:
    """Parse `cells` as microns per pixel, accepting decimal commas. Missing values become NaN."""
    mpps = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    is_invalid = ~(mpps > 0) & ~map_distinct(cells, is_missing_value)
    if is_invalid.any():
        raise EvoslideError(
            f"{path}, row {is_invalid.idxmax()}: the mpp {cells[is_invalid].iloc[0]!r} is not a positive number. "
            "Enter microns per pixel, such as 0.25, or leave it blank."
        )
    return mpps


def _join_slide_table(
    path: Path, patients: pd.DataFrame, slide_table_path: Path, options: SheetOptions, messages: list[str]
) -> pd.DataFrame:
    """Left-join STAMP's slide table to its clinical table `patients`, read from `path`, giving one row per slide.

    Where both tables have a column, the slide table's is used. Patients without a slide are appended to `messages`.
    """
    slides = read_table(slide_table_path, options.names("id", "patient"))
    if slides.empty:
        raise EvoslideError(f"{slide_table_path} has a header and no rows. Add one row per slide.")
    patient_keys = _get_join_keys(path, patients, options)
    slide_keys = _get_join_keys(slide_table_path, slides, options)

    is_distinct = (patient_keys != "") & ~patients.duplicated()
    patients, patient_keys = patients[is_distinct], patient_keys[is_distinct]
    is_conflict = patient_keys.duplicated()
    if is_conflict.any():
        raise EvoslideError(
            f"{path}, row {is_conflict.idxmax()}, repeats a patient with different values. Keep one row per patient."
        )
    slide_keys = _respell_join_keys(path, slide_keys, patient_keys)
    unmatched_patients = sorted(set(patient_keys) - set(slide_keys))
    if unmatched_patients:
        patient_count = pluralize(len(unmatched_patients), "patient")
        messages.append(f"No slide in {slide_table_path.name} for {patient_count}: {format_list(unmatched_patients)}.")

    slide_columns = {normalize_name(name) for name in slides.columns}
    is_new = [normalize_name(name) not in slide_columns and name != patient_keys.name for name in patients.columns]
    values_by_patient = patients.loc[:, is_new].set_axis(patient_keys)
    values_by_slide = values_by_patient.reindex(slide_keys).fillna("").set_axis(slides.index)
    return pd.concat([slides, values_by_slide], axis=1)


def _respell_join_keys(path: Path, slide_keys: pd.Series, patient_keys: pd.Series) -> pd.Series:
    """Give each of `slide_keys` that is not among `patient_keys`, read from `path`, the spelling that it has there."""
    exact_keys = set(patient_keys)
    spellings = defaultdict(list)
    for key in patient_keys:
        spellings[normalize_id(key)].append(key)

    def respell(key: str) -> str:
        candidates = [key] if key in exact_keys else spellings.get(normalize_id(key), [key])
        if len(candidates) > 1:
            raise EvoslideError(
                f"The slide table's patient {key} could be any of {format_list(candidates)} in {path}. "
                "Spell it as that table does."
            )
        return candidates[0]

    return map_distinct(slide_keys, respell)


def _get_join_keys(path: Path, table: pd.DataFrame, options: SheetOptions) -> pd.Series:
    """Return the case-folded patient column of `table`, which was read from `path`, with "" for a missing value."""
    name = _find_role_column(path, table, "patient", options.patient)
    if name is None:
        raise EvoslideError(f"{path} has no patient column to join the two tables on. Name it with --patient.")
    return map_distinct(table[name], lambda text: "" if is_missing_id(text) else text.casefold())
