"""The one path from INPUT and SHEET to a `CaseTable`.

pandas is imported only with a sheet, so that a query on a bag starts quickly.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evoslide import progress
from evoslide.data.case_table import DEFAULT_ORGAN, CaseTable, LabelledCaseTable, encode_patients, encode_sites
from evoslide.data.columns import PER_HOSPITAL_IDS, SheetOptions
from evoslide.data.feature_loading import FeatureReader, SpecCheck, format_failures
from evoslide.data.ids import parse_barcode_patient
from evoslide.data.label_type import require_classes
from evoslide.data.sites import describe_site_exclusions, require_no_id_collisions, separate_patients_by_site
from evoslide.data.source import open_source
from evoslide.extraction.extractor import BagExtractor
from evoslide.tasks.classification import Classification
from evoslide.tasks.task import LABEL_TARGET, Task
from evoslide.utils.arrays import Ints, Mask, Strings
from evoslide.utils.errors import EvoslideError, format_list
from evoslide.utils.fingerprints import compute_fingerprints, find_duplicates
from evoslide.utils.splits import merge_groups

if TYPE_CHECKING:
    import pandas as pd

    from evoslide.data.roster import Roster
    from evoslide.data.sheet import Sheet

METADATA_COLUMNS = ("slide_id", "label", "patient", "hospital", "organ")


class SlideScope(Enum):
    """Which of a source's slides become cases."""

    COHORT = auto()  # those with a row in a labelled sheet, sorted by id; they are audited and checked for duplicates
    LISTED = auto()  # those with a row in the sheet, or all if there is no sheet
    ALL = auto()


class CaseLoader:
    """Joins a source to a sheet when it is created, which reads no bag or image. `load` then reads the features.

    `encoder` picks among a toolkit's sets of features, and `output_directory` is not searched for inputs.
    """

    task_type: type[Task] = Classification  # of the label column

    def __init__(
        self,
        source_path: Path,
        sheet_path: Path | None,
        sheet_options: SheetOptions,
        scope: SlideScope,
        encoder: str | None = None,
        output_directory: Path | None = None,
    ) -> None:
        self.scope = scope
        self._has_ids_per_hospital = sheet_options.patient_ids == PER_HOSPITAL_IDS
        self.failures: dict[str, str] = {}  # the reason, by slide id
        self.warnings: list[str] = []
        self._sheet = self._read_sheet(sheet_path, sheet_options) if sheet_path else None
        self.source = open_source(source_path, encoder, sheet_options, sheet_path, output_directory)
        self._roster: Roster | None = None
        if self._sheet is not None:
            from evoslide.data.roster import Roster

            self._roster = Roster(self._sheet, self.source.slide_ids, self._has_ids_per_hospital)
        self._metadata = self._select_cohort() if scope is SlideScope.COHORT else self._select_slides()
        if scope is SlideScope.COHORT and sheet_options.patient_ids is None:
            columns = (self._metadata[name] for name in ("slide_id", "patient", "hospital"))
            require_no_id_collisions(self.sheet.path, *columns)

    def _read_sheet(self, path: Path, options: SheetOptions) -> Sheet:
        from evoslide.data.sheet import read_sheet

        sheet = read_sheet(path, options, require_labels=self.scope is SlideScope.COHORT)
        for message in sheet.messages:
            progress.log_message(message)
        return sheet

    def _select_cohort(self) -> dict[str, Strings]:
        from evoslide.data.roster import UNLABELLED, USED

        self.roster.add_files(self.source, self.sheet.path)
        entries = self.roster.get_entries(USED, UNLABELLED)
        if not (entries["status"] == USED).any():
            raise EvoslideError(
                f"No labelled row of {self.sheet.path} matches a slide in {self.source.path}. Check --id and --label.\n"
                + "\n".join(self.roster.describe_exclusions())
            )
        return {name: entries[name].to_numpy(str) for name in METADATA_COLUMNS}

    def _select_slides(self) -> dict[str, Strings]:
        slide_ids, sheet_rows = self.source.slide_ids, self._get_listed_rows()
        if self._sheet is not None and (unlisted := [name for name in slide_ids if name not in sheet_rows]):
            if self.scope is SlideScope.ALL:
                progress.log_message(f"No row in {self.sheet.path.name}: {format_list(unlisted)}.")
            elif sheet_rows:
                progress.log_message(f"No row in {self.sheet.path.name}, so left out: {format_list(unlisted)}.")
                slide_ids = [slide_id for slide_id in slide_ids if slide_id in sheet_rows]
            else:
                raise EvoslideError(
                    f"No row of {self.sheet.path} matches a slide in {self.source.path}, such as {unlisted[0]}. "
                    "Check --id."
                )
        organ = "" if self.has_organ_column else DEFAULT_ORGAN
        rows = [sheet_rows.get(name) or (name, "", parse_barcode_patient(name), "", organ) for name in slide_ids]
        columns = zip(*rows, strict=True)
        return {name: np.array(values, str) for name, values in zip(METADATA_COLUMNS, columns, strict=True)}

    def _get_listed_rows(self) -> dict[str, tuple[str, ...]]:
        """Return the `METADATA_COLUMNS` of each slide that has a row in the sheet, by slide id."""
        if self._roster is None:
            return {}
        from evoslide.data.roster import NO_ORGAN, UNLABELLED, USED

        entries = self._roster.get_entries(USED, UNLABELLED, NO_ORGAN)
        return {row[0]: row for row in entries[list(METADATA_COLUMNS)].itertuples(index=False, name=None)}

    @property
    def sheet(self) -> Sheet:
        assert self._sheet is not None
        return self._sheet

    @property
    def roster(self) -> Roster:
        """The status of every row and file. Requires a sheet."""
        assert self._roster is not None
        return self._roster

    @property
    def has_organ_column(self) -> bool:
        return self._sheet is not None and "organ" in self._sheet.role_columns

    @property
    def slide_ids(self) -> list[str]:
        """The slides that are still in scope."""
        return list(self._metadata["slide_id"].tolist())

    @property
    def slide_mpps(self) -> dict[str, float]:
        return self._roster.get_slide_mpps() if self._roster else {}

    def _keep(self, mask: Mask) -> None:
        self._metadata = {name: values[mask] for name, values in self._metadata.items()}

    def rename_organs(self, rename: Callable[[str], str]) -> None:
        """Replace each slide's organ by `rename(organ)`."""
        names, indices = np.unique(self._metadata["organ"], return_inverse=True)
        new_names = {name: rename(name) for name in names.tolist()}
        self._metadata["organ"] = np.array(list(new_names.values()), str)[indices]
        if self._roster:
            self._roster.rename_organs(new_names)

    def restrict_to_slides(self, slide_ids: Sequence[str]) -> None:
        """Take all slides but `slide_ids` out of scope."""
        self._keep(np.isin(self._metadata["slide_id"], slide_ids))

    def restrict_to_organ(self, organ: str) -> None:
        """Exclude the slides of other organs, ignoring letter case."""
        from evoslide.data.roster import NO_ORGAN

        is_match = np.array([name.casefold() == organ.casefold() for name in self._metadata["organ"].tolist()])
        if not is_match.any():
            raise EvoslideError(f"{self.sheet.path} has no slide of {organ}. Leave out --organ.")
        self.roster.exclude(NO_ORGAN, dict.fromkeys(self._metadata["slide_id"][~is_match].tolist(), "another organ"))
        self._keep(is_match)

    def validate_targets(self) -> None:
        """Refuse a label column that cannot be trained on."""
        from evoslide.data.audit import format_organ_suffix

        labels, organs = self._metadata["label"], self._metadata["organ"]
        patients = self._encode_patients()
        for organ in np.unique(organs).tolist():
            description = f"The label column of {self.sheet.path}{format_organ_suffix(organ)}"
            mask = (organs == organ) & (labels != "")
            if issubclass(self.task_type, Classification):
                require_classes(labels[mask], patients[mask], self.sheet.role_columns["label"], description)
            self.task_type.validate_values(labels[mask], description)

    def _encode_patients(self) -> Ints:
        patients = encode_patients(self._metadata["slide_id"], self._metadata["patient"])
        if self._has_ids_per_hospital:
            return separate_patients_by_site(patients, self._metadata["hospital"])
        return patients

    def describe_site_exclusions(self) -> list[str]:
        """Return warnings about the labelled slides that site-grouped folds would leave out. Needs no features."""
        from evoslide.data.audit import format_organ_suffix

        metadata, patients, warnings = self._metadata, self._encode_patients(), []
        for organ in np.unique(metadata["organ"]).tolist():
            mask = (metadata["organ"] == organ) & (metadata["label"] != "")
            if (sites := encode_sites(metadata["hospital"][mask])) is not None:
                suffix = format_organ_suffix(organ)
                warnings += describe_site_exclusions(metadata["slide_id"][mask], sites, patients[mask], suffix)
        return warnings

    def record_failures(self, failures: Mapping[str, str]) -> None:
        """Take the slides in `failures`, which maps slide ids to reasons, out of scope."""
        if not failures:
            return
        self.failures |= {slide_id: failures[slide_id] for slide_id in self.slide_ids if slide_id in failures}
        self._keep(~np.isin(self._metadata["slide_id"], list(failures)))
        if self._roster:
            from evoslide.data.roster import FAILED

            self._roster.exclude(FAILED, failures)

    def audit_metadata(self, original_indices: Ints) -> None:
        """Add the warnings that need no features. `original_indices` gives each slide's first duplicate."""
        from evoslide.data.audit import audit_metadata

        self.warnings += audit_metadata(self._to_frame(), original_indices)

    def _to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self._metadata).assign(patient_index=self._encode_patients())

    def load(self, extractor: BagExtractor, bag_directory: Path, check_spec: SpecCheck | None = None) -> CaseTable:
        """Read the features of the slides in scope. Images are extracted into `bag_directory`.

        `check_spec` may refuse the extraction settings by raising.
        """
        reader = FeatureReader(self.source, self.slide_mpps)
        features = reader.read(self.slide_ids, extractor, bag_directory, check_spec)
        self.record_failures(reader.failures)
        metadata = self._metadata
        groups = self._encode_patients()
        if self.scope is SlideScope.COHORT:
            from evoslide.data.audit import audit_features

            fingerprints = compute_fingerprints(features.means)
            original_indices = find_duplicates(fingerprints, fingerprints, (groups, groups))
            groups = merge_groups(groups, np.where(original_indices < 0, np.arange(len(groups)), original_indices))
            self.audit_metadata(original_indices)
            self.warnings += audit_features(self._to_frame(), features.means, reader.inked_slide_ids)
        self.warnings += reader.warnings
        return CaseTable(
            slide_ids=metadata["slide_id"],
            patient_ids=metadata["patient"],
            site_ids=metadata["hospital"],
            organs=metadata["organ"],
            target_values={LABEL_TARGET: metadata["label"]},
            groups=groups,
            features=features,
        )

    def create_tasks(self, cases: CaseTable) -> dict[str, LabelledCaseTable]:
        """Return each organ's labelled `cases`, bound to a task that is created from their labels."""
        labelled = {}
        for organ, organ_cases in cases.split_by_organ():
            values = organ_cases.labels[organ_cases.labels != ""]
            if len(values):
                labelled[organ] = organ_cases.bind_task(self.task_type.from_values(LABEL_TARGET, values))
        if not labelled:
            raise EvoslideError(f"No labelled slide could be used.{format_failures(self.failures)}")
        return labelled
