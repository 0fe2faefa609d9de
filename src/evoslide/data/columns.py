"""Which column of a sheet has which role."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evoslide.utils.errors import require_choice
from evoslide.utils.options import define_option

SHARED_IDS, PER_HOSPITAL_IDS = "shared", "per-hospital"  # the values of --patient-ids

_ID_WORDS = ("id", "submitterid", "barcode", "identifier", "no", "nr", "num", "number", "code", "uid", "uuid")

# Column names that are recognised without an option, in normalised form. For each role, a later group is searched
# only if the sheet has no name of an earlier group.
DEFAULT_NAMES: dict[str, list[tuple[str, ...]]] = {
    "id": [
        ("slideid", "slide", "slidename", "filename", "wsi", "wsiid", "imageid"),
        ("file", "image", "sampleid", "id"),
    ],
    "label": [("label", "diagnosis"), ("class", "subtype", "dx", "target")],
    "patient": [
        ("patientid", "patient", "caseid", "case", "subjectid", "subject"),
        ("mrn", "pid", "participantid"),
        ("bcrpatientbarcode", "casessubmitterid", "medicalrecordnumber", "usubjid", "subjid"),
        tuple(noun + word for noun in ("patient", "pat", "pt") for word in _ID_WORDS if noun + word != "patientid"),
        ("participant", "donor", "donorid", "personid"),
        tuple(noun + word for noun in ("subject", "participant", "case") for word in _ID_WORDS[1:]),
    ],
    "hospital": [("hospital", "hospitalid"), ("centre", "center", "institution", "sourcesite")],
    "organ": [("organ",)],
    "mpp": [("mpp", "slidempp")],
}

_define = partial(define_option, section="The sheet")


@dataclass(frozen=True)
class SheetOptions:
    """How to read a sheet. For a column, None searches `DEFAULT_NAMES`, and "none" disables the role."""

    id: str | None = _define("The column of slide ids.")
    label: str | None = _define("The column of diagnoses.")
    patient: str | None = _define("The column of patients, or none.")
    hospital: str | None = _define("The column of hospitals, or none.")
    organ: str | None = _define("The column of organs, or none.")
    worksheet: str | None = _define("The worksheet of a workbook.")
    slide_table: Path | None = _define("STAMP's second table, which lists each patient's files.")
    features: str | None = _define(
        "The feature columns of a table of vectors: names or patterns such as 'f*', separated by commas."
    )
    patient_ids: str | None = _define(
        "Whether one patient id at two hospitals is one person (shared) or two (per-hospital).",
        metavar="shared|per-hospital",
    )

    def check(self) -> None:
        """Raise `EvoslideError` for an invalid value."""
        if self.patient_ids is not None:
            require_choice("--patient-ids", self.patient_ids, (SHARED_IDS, PER_HOSPITAL_IDS))

    def given(self, role: str) -> str | None:
        """Return the column that the user named for `role`, if any."""
        columns = {
            "id": self.id,
            "label": self.label,
            "patient": self.patient,
            "hospital": self.hospital,
            "organ": self.organ,
        }
        return columns.get(role)

    def names(self, *roles: str) -> list[str]:
        """Return every column name that could have one of `roles`."""
        default_names = [name for role in roles for group in DEFAULT_NAMES[role] for name in group]
        return [*default_names, *filter(None, map(self.given, roles))]
