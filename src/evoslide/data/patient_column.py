"""Choosing the patient column of a sheet, and refusing a choice that another column puts in doubt.

Slides of one patient that are taken to be independent inflate every score, so a doubtful choice is never guessed.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from evoslide.data.columns import DEFAULT_NAMES
from evoslide.data.identity import is_missing_id, normalize_id
from evoslide.data.ids import parse_barcode_patient
from evoslide.io.table_text import map_distinct, normalize_name
from evoslide.utils.errors import EvoslideError, format_list

_FLAG_NAMES = {"case", "patient", "subject", "participant", "donor"}
_FLAG_VALUES = {"0", "1", "true", "false", "yes", "no", "y", "n", "case", "control"}
_MIN_FLAG_ROWS = 5  # with fewer rows, 0 and 1 may be two patients
_MAX_CATEGORY_COUNT = 5  # a column with no more values than this may be a category rather than an id
_MAX_SLIDES_PER_PATIENT = 12  # on average, for a column whose name does not mention patients
_MIN_LABEL_AGREEMENT = 0.9  # fraction of the repeated values whose slides follow one pattern of labels
_SAMPLE_ROWS = 200

_PERSON = "patient|paciente|paziente|subj|participant|person|individual|donor|proband|animal|mouse|mrn|nhs|case"
_ID = "id|no|nr|num|number|code|key|identifier|name|ref|pseudonym|hash|accession"
_PATIENT_NAME = re.compile(rf".*({_PERSON})(ect)?(.*({_ID}))?\d*")
_ID_NAME = re.compile(
    r".*(id|nr|number|identifier|pseudonym|accession|barcode)|no|(sur|last)?name|sample|specimen|block"
)
_OTHER_NAME = re.compile(
    r"fold|split|repeat|^cv|^age|age$|ageat|date|day|month|year|time|score|count|size|weight|height|scanner|batch|"
    r"stain|site|tnm|icd|snomed|^(f|x|v|feat|feature|dim|emb|embedding|pc)?\d+$"
)
_ID_VALUE = re.compile(r"(?!\d+[-/.]\d+[-/.]\d+( .*)?$)(\d+(\.0)?|(?![-+]?[\d.,]+(e[-+]?\d+)?$)\S* ?\S*\d\S*)", re.I)


def find_patient_column(path: Path, table: pd.DataFrame, prefer_barcodes: bool = False) -> str | None:
    """Return the column of `table` with a default name for patients, or None. Case-control flags are skipped.

    With `prefer_barcodes`, a candidate that holds TCGA barcodes is chosen, because it must also match file names.
    """
    groups = [
        [
            name
            for index, name in enumerate(table.columns)
            if normalize_name(name) in names and not _is_flag(name, table.iloc[:, index])
        ]
        for names in DEFAULT_NAMES["patient"]
    ]
    candidates = [name for group in groups for name in group]
    if repeated_names := [name for name in candidates if candidates.count(name) > 1]:
        raise EvoslideError(f"{path} has several candidate patient columns: {format_list(repeated_names)}. Rename one.")
    if len(groups[0]) > 1:
        raise EvoslideError(
            f"{path} has several candidate patient columns: {format_list(groups[0])}. Select one with --patient."
        )
    if prefer_barcodes:
        candidates.sort(key=lambda name: not any(map(parse_barcode_patient, table[name].head(_SAMPLE_ROWS))))
    return candidates[0] if candidates else None


def require_certain_patients(
    path: Path, table: pd.DataFrame, rows: pd.DataFrame, role_columns: Mapping[str, str]
) -> None:
    """Refuse a sheet in which a column without a role looks like patients, and groups the slides differently.

    Args:
        path: The sheet, for the message.
        table: All of its columns.
        rows: Its normalised columns, by role.
        role_columns: The column name of each role that has one.
    """
    chosen = role_columns.get("patient")
    patients = rows["patient"].mask(rows["patient"] == "", map_distinct(rows["id"], parse_barcode_patient))
    has_patients = chosen is not None or bool((patients != "").all())
    patients = patients.mask(patients == "", " " + rows["id"])
    suspects, flags = [], []
    for index, name in enumerate(table.columns):
        if name in role_columns.values():
            continue
        normalized_name = normalize_name(name)
        is_default_name = any(normalized_name in names for names in DEFAULT_NAMES["patient"])
        has_patient_name = is_default_name or bool(_PATIENT_NAME.fullmatch(normalized_name))
        if not has_patient_name and (has_patients or _OTHER_NAME.search(normalized_name)):
            continue
        cells = table.iloc[:, index]
        if _is_flag(name, cells):
            flags.append(name)
        elif has_patient_name or _resembles_patient_ids(normalized_name, cells, rows["label"]):
            keys = _get_keys(cells)
            if _contradicts(keys, patients[keys.index]):
                suspects.append(name or f"number {index + 1}")
    if suspects and chosen is not None:
        raise EvoslideError(
            f"{path} has several candidate patient columns, which group the slides differently: "
            f"{format_list([chosen, *suspects])}. Select one with --patient."
        )
    if suspects:
        raise EvoslideError(
            f"{path} has no patient column that evoslide recognises, but slides share values of "
            f"{format_list(suspects)}, as a patient's slides would. Name the column with --patient, or pass "
            "--patient none if the slides are independent."
        )
    if flags and not has_patients:
        raise EvoslideError(
            f"Column {flags[0]} of {path} has only two values, so it does not identify patients. Name the column that "
            "does with --patient, or pass --patient none if the slides are independent."
        )


def _get_keys(cells: pd.Series) -> pd.Series:
    """Return the normalised ids of the `cells` that are not missing."""
    keys = map_distinct(cells, lambda text: "" if is_missing_id(text) else normalize_id(text))
    return keys[keys != ""]


def _is_flag(name: str, cells: pd.Series) -> bool:
    """Return whether a column such as "case" says yes or no, as in a case-control study."""
    if normalize_name(name) not in _FLAG_NAMES or len(cells) < _MIN_FLAG_ROWS:
        return False
    values = set(_get_keys(cells))
    return bool(values) and values <= _FLAG_VALUES


def _resembles_patient_ids(normalized_name: str, cells: pd.Series, labels: pd.Series) -> bool:
    """Return whether `cells` form many small groups, and either their name or their values suggest ids."""
    has_id_name = bool(_ID_NAME.fullmatch(normalized_name))
    sample = [text for text in cells.head(_SAMPLE_ROWS) if not is_missing_id(text)]
    if not has_id_name and not all(map(_ID_VALUE.fullmatch, sample)):
        return False
    keys = _get_keys(cells)
    if keys.nunique() <= max(_MAX_CATEGORY_COUNT, len(keys) / _MAX_SLIDES_PER_PATIENT - 1):
        return False
    if has_id_name:
        return True
    groups = labels[keys.index][keys.duplicated(keep=False)].groupby(keys)
    label_counts = groups.nunique()
    # A patient's slides share one label, or else are matched pairs, such as a tumour and its normal tissue.
    agreement = max((label_counts == 1).mean(), (label_counts == groups.size()).mean())
    return len(label_counts) > _MAX_CATEGORY_COUNT and bool(agreement >= _MIN_LABEL_AGREEMENT)


def _contradicts(keys: pd.Series, patients: pd.Series) -> bool:
    """Return whether `keys` join rows of different `patients`, or `patients` look like a category beside them."""
    if keys.nunique() <= _MAX_CATEGORY_COUNT and patients.nunique() > _MAX_SLIDES_PER_PATIENT * keys.nunique():
        return False  # a counter within each patient, or a category
    is_category = patients.nunique() <= _MAX_CATEGORY_COUNT and keys.nunique() > 3 * patients.nunique()
    return is_category or bool((patients.groupby(keys).nunique() > 1).any())
