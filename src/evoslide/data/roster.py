"""The join of a sheet's rows to a source's files, in which every row and every file has a status."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from evoslide.data import ids
from evoslide.data.audit import format_organ_suffix
from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.data.identity import is_missing_id
from evoslide.data.sheet import CATEGORICAL_ROLES, Sheet
from evoslide.data.source import Source
from evoslide.utils.arrays import Ints, Strings
from evoslide.utils.errors import EvoslideError, format_list, pluralize

# The values of cohort.csv's status column.
USED, UNLABELLED, FAILED, IGNORED = "used", "unlabelled", "failed", "ignored"
NO_FILE, NO_ROW, NO_ID, NO_ORGAN, REPEATED = "no file", "no row", "no id", "no organ", "repeated row"
STATUS_DESCRIPTIONS = {
    UNLABELLED: "Slides with no label, neither trained on nor scored",
    FAILED: "Slides that failed",
    IGNORED: "Files that were ignored",
    NO_FILE: "Rows with no file",
    NO_ROW: "Files with no row",
    NO_ID: "Rows with no id",
    NO_ORGAN: "Slides with no organ",
    REPEATED: "Rows that repeat an earlier one",
}
COLUMNS = ["slide_id", "status", "detail", "row", "file", "label", "patient", "hospital", "organ"]


class Roster:
    """An entry for each row of `sheet`, then one for each of `slide_ids` that has no row. It becomes cohort.csv."""

    def __init__(self, sheet: Sheet, slide_ids: Sequence[str], has_ids_per_hospital: bool = False) -> None:
        self._has_ids_per_hospital = has_ids_per_hospital
        self._categorical_roles = [role for role in CATEGORICAL_ROLES if role in sheet.role_columns]
        table = sheet.rows.rename(columns={"id": "slide_id"}).assign(row=sheet.rows.index, status=USED, detail="")
        matches = np.array(ids.match_ids(table["slide_id"].tolist(), slide_ids), int)
        matches[table["slide_id"] == ""] = -1
        table, matches = _expand_barcode_rows(table, matches, slide_ids)
        is_placeholder = table["slide_id"][matches < 0].map(is_missing_id).astype(bool)
        table.loc[is_placeholder.index[is_placeholder], "slide_id"] = ""
        table.loc[matches >= 0, "slide_id"] = [slide_ids[index] for index in matches[matches >= 0]]
        table["patient"] = _fill_patients_from_barcodes(table)

        table.loc[table["label"] == "", "status"] = UNLABELLED
        if "organ" in sheet.role_columns:
            table.loc[table["organ"] == "", "status"] = NO_ORGAN
        table.loc[matches < 0, "status"] = NO_FILE
        table.loc[_find_repeated_rows(sheet.path, table[table["slide_id"] != ""]), "status"] = REPEATED
        table.loc[table["slide_id"] == "", "status"] = NO_ID
        if "organ" not in sheet.role_columns:
            table["organ"] = DEFAULT_ORGAN

        self._table = table
        self._add_unlisted([slide_ids[index] for index in np.setdiff1d(np.arange(len(slide_ids)), matches)])

    def _add_unlisted(self, unlisted_ids: list[str]) -> None:
        """Append the slides that have no row, and note where a row without a file may have meant one of them."""
        has_no_file = self._table["status"] == NO_FILE
        unmatched_names = self._table.loc[has_no_file, "slide_id"]
        suggestions = ids.suggest_matches(unmatched_names, unlisted_ids)
        self._table.loc[has_no_file, "detail"] = [_format_hint("file", suggestions.get(n)) for n in unmatched_names]
        row_names = {slide_id: name for name, slide_id in suggestions.items()}
        details = [_format_hint("row", row_names.get(slide_id)) for slide_id in unlisted_ids]
        self._append(pd.DataFrame({"slide_id": unlisted_ids, "status": NO_ROW, "detail": details}))

    def _append(self, entries: pd.DataFrame) -> None:
        table = pd.concat([self._table, entries]) if len(entries) else self._table
        blanks = {name: "" for name in COLUMNS if name != "row"}
        self._table = table.reset_index(drop=True).fillna(blanks).astype({"row": "Int64"})

    def add_files(self, source: Source, sheet_path: Path) -> None:
        """Enter each slide's file, relative to `source`, and append the files that were ignored."""

        def format_path(path: Path) -> str:
            return path.name if path == source.path else str(path.relative_to(source.path))

        discovered = source.discovered
        paths = {slide_id: path for slide_id, (path, _) in discovered.unreadable.items()} | discovered.files
        slide_ids = self._table["slide_id"]
        self._table["file"] = [format_path(paths[slide_id]) if slide_id in paths else "" for slide_id in slide_ids]
        ignored = {format_path(path): reason for path, reason in discovered.ignored.items() if path != sheet_path}
        self._append(pd.DataFrame({"file": list(ignored), "status": IGNORED, "detail": list(ignored.values())}))

    def get_entries(self, *statuses: str) -> pd.DataFrame:
        """Return the entries that have one of `statuses`, sorted by slide id."""
        return self._table[self._table["status"].isin(statuses)].sort_values("slide_id")

    def get_slide_mpps(self) -> dict[str, float]:
        """Return the sheet's microns per pixel, by slide id."""
        return dict(self._table.loc[self._table["mpp"].notna(), ["slide_id", "mpp"]].itertuples(index=False))

    def get_sheet_rows(self, slide_ids: Strings) -> Ints:
        """Return the sheet's row number of each of the labelled slides `slide_ids`."""
        return np.asarray(self.get_entries(USED).set_index("slide_id").loc[slide_ids, "row"].to_numpy(int))

    def exclude(self, status: str, details: Mapping[str, str]) -> None:
        """Give `status` to the slides in `details`, which maps slide ids to reasons."""
        is_excluded = self._is_active() & self._table["slide_id"].isin(details)
        self._table.loc[is_excluded, "detail"] = [details[name] for name in self._table.loc[is_excluded, "slide_id"]]
        self._table.loc[is_excluded, "status"] = status

    def rename_organs(self, new_names: Mapping[str, str]) -> None:
        """Rename the organs of the slides that are in use."""
        is_active = self._is_active()
        self._table.loc[is_active, "organ"] = self._table.loc[is_active, "organ"].replace(dict(new_names))

    def _is_active(self) -> pd.Series:
        return self._table["status"].isin([USED, UNLABELLED])

    def describe_exclusions(self) -> list[str]:
        """Return a sentence for each status but `USED`, naming its first entries."""
        sentences = []
        for status, entries in self._table[self._table["status"] != USED].groupby("status"):
            names = []
            details_first = entries.sort_values("detail", key=lambda details: details == "", kind="stable")
            for entry in details_first.itertuples():
                name = entry.slide_id or entry.file or f"row {entry.row}"
                names.append(f"{name} ({entry.detail})" if entry.detail and status != FAILED else name)
            sentences.append(f"{STATUS_DESCRIPTIONS[status]} ({len(entries):,}): {format_list(names)}.")
        return sentences

    def summarize(self) -> str:
        """Count the labelled slides, and their classes, patients, hospitals and organs, in one sentence."""
        used = self._table[self._table["status"] == USED]
        counts = [pluralize(len(used), "labelled slide"), pluralize(len(used.groupby(["organ", "label"])), "class")]
        for role in ("patient", "hospital", "organ"):
            columns = [role, "hospital"] if role == "patient" and self._has_ids_per_hospital else [role]
            if (count := len(used.loc[used[role] != "", columns].drop_duplicates())) > 1:
                counts.append(pluralize(count, role))
        return ", ".join(counts) + "."

    def describe_classes(self) -> list[str]:
        """Return a sentence for each organ that names its classes and counts their slides."""
        sentences = []
        for organ, entries in self._table[self._table["status"] == USED].groupby("organ"):
            counts = entries["label"].value_counts().sort_index()
            classes = ", ".join(f"{label} ({count:,})" for label, count in counts.items())
            sentences.append(f"Classes{format_organ_suffix(organ)}: {classes}.")
        return sentences

    def describe_missing_values(self) -> list[str]:
        """Return a sentence that counts the missing values of each role among slides with a file, if there are any."""
        entries = self._table[self._table["status"].isin([USED, UNLABELLED, NO_ORGAN])]
        counts = {role: int((entries[role] == "").sum()) for role in self._categorical_roles}
        phrases = [f"{role} ({pluralize(count, 'slide')})" for role, count in counts.items() if count]
        return [f"Missing values: {', '.join(phrases)}."] if phrases else []

    def to_frame(self) -> pd.DataFrame:
        """Return the contents of cohort.csv. Requires `add_files`."""
        return self._table[COLUMNS]


def _expand_barcode_rows(table: pd.DataFrame, matches: Ints, slide_ids: Sequence[str]) -> tuple[pd.DataFrame, Ints]:
    """Repeat each unmatched row whose id is a TCGA barcode, once for each unmatched slide that starts with it.

    `matches` gives each row's index in `slide_ids`, or -1. Returns both anew, the table with a default index.
    """
    unmatched_indices = np.setdiff1d(np.arange(len(slide_ids)), matches).tolist() if (matches < 0).any() else []
    indices_by_barcode = ids.match_barcodes(table["slide_id"][matches < 0], slide_ids, unmatched_indices)
    if indices_by_barcode:
        row_matches = [
            [match] if match >= 0 else indices_by_barcode.get(name.upper(), [-1])
            for name, match in zip(table["slide_id"], matches.tolist(), strict=True)
        ]
        table = table.iloc[np.repeat(np.arange(len(table)), [len(indices) for indices in row_matches])]
        matches = np.concatenate(row_matches)
    return table.reset_index(drop=True), matches


def _fill_patients_from_barcodes(table: pd.DataFrame) -> pd.Series:
    """Fill blank patients from TCGA barcodes, using the sheet's own name for a barcode where it has one."""
    patients, barcodes = table["patient"], table["slide_id"].map(ids.parse_barcode_patient)
    name_by_barcode = patients[(patients != "") & (barcodes != "")].groupby(barcodes).first()
    return patients.mask(patients == "", barcodes.map(name_by_barcode).astype("string").fillna(barcodes))


def _find_repeated_rows(sheet_path: Path, table: pd.DataFrame) -> pd.Index:
    """Return the rows that repeat an earlier row. Rows that disagree about one slide are refused."""
    distinct = table.drop_duplicates(["slide_id", "label", "patient", "hospital", "organ"])
    is_conflict = distinct["slide_id"].duplicated()
    if is_conflict.any():
        slide_id = distinct["slide_id"][is_conflict].iloc[0]
        first, second = distinct["row"][distinct["slide_id"] == slide_id].iloc[:2]
        raise EvoslideError(
            f"{sheet_path} lists {slide_id} in rows {first} and {second} with different values. Keep the right one."
        )
    return table.index.difference(distinct.index)


def _format_hint(kind: str, name: str | None) -> str:
    return f"did you mean the {kind} {name}?" if name else ""
