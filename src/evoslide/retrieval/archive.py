"""The archive: cases in named search spaces. It depends on no predictor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from evoslide import progress
from evoslide.data.case_table import CaseTable
from evoslide.data.ids import parse_barcode_patient
from evoslide.data.overlap import CaseIdentities, find_overlap
from evoslide.retrieval.case_store import Origin
from evoslide.retrieval.search_space import SearchSpace
from evoslide.utils.arrays import Ints, Mask
from evoslide.utils.errors import format_list


@dataclass(frozen=True)
class AddResult:
    """What `add` did, by slide id."""

    added: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)  # already archived, with the same features
    updated: list[str] = field(default_factory=list)  # those of `present` whose label, patient or hospital changed
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class Archive:
    """A fitted model has one space for each organ, named after it. A slide id is in at most one space."""

    spaces: dict[str, SearchSpace]

    def __len__(self) -> int:
        return sum(len(space.cases) for space in self.spaces.values())

    def list_slide_ids(self, origin: Origin | None = None) -> list[str]:
        """Return the ids of all cases, or of those with `origin`."""
        slide_ids = []
        for space in self.spaces.values():
            selector = slice(None) if origin is None else space.cases.get_origin_mask(origin)
            slide_ids += space.cases.get_strings("id", selector)
        return slide_ids

    def contains(self, slide_ids: Sequence[str]) -> Mask:
        """Return which of `slide_ids` are archived."""
        return np.logical_or.reduce([space.cases.find_rows(slide_ids) >= 0 for space in self.spaces.values()])

    def find_training_overlap(self, cases: CaseTable) -> Mask:
        """Return which of `cases` share an id, a patient or a feature vector with a training slide."""
        masks = [find_overlap(cases.identities, space.get_training_identities()) for space in self.spaces.values()]
        return np.asarray(np.logical_or.reduce(masks))

    def add_cases(self, space_name: str, cases: CaseTable, result: AddResult) -> None:
        """Add the new ones of `cases` to the space `space_name`, and update the metadata of those that it holds.

        Every case is recorded in `result`.
        """
        space = self.spaces[space_name]
        is_new = ~self.contains(cases.slide_ids.tolist())
        rows, duplicate_rows = space.match_cases(cases)
        is_present = (rows >= 0) & ~_find_relabelled(space, cases, rows)
        for slide_id in cases.slide_ids[~is_new & ~is_present].tolist():
            result.failures[slide_id] = (
                f"{slide_id} is already in the archive, with other features, another organ or another training label. "
                "To replace it, remove it first."
            )
        if is_present.any():
            result.present.extend(cases.slide_ids[is_present].tolist())
            space = _update_metadata(space, cases.filter(is_present), rows[is_present], result)
        if is_new.any():
            cases = cases.filter(is_new)
            _log_duplicates(space, cases, duplicate_rows[is_new])
            step_count = len(cases) - 1 if cases.features.has_tiles else 0
            with progress.track_progress("Archiving", step_count) as on_progress:
                space = space.with_cases(cases, on_progress)
            result.added.extend(cases.slide_ids.tolist())
        self.spaces[space_name] = space

    def remove_cases(self, slide_ids: Sequence[str]) -> list[str]:
        """Remove the cases `slide_ids`. Returns the names of the spaces that lost a training slide."""
        affected_names = []
        for name, space in self.spaces.items():
            is_removed = np.isin(np.arange(len(space.cases)), space.cases.find_rows(slide_ids))
            if is_removed.any():
                self.spaces[name] = space.without_cases(is_removed)
            if (is_removed & space.cases.get_origin_mask(Origin.TRAINING)).any():
                affected_names.append(name)
        return affected_names


def _find_relabelled(space: SearchSpace, cases: CaseTable, rows: Ints) -> Mask:
    """Return which of `cases`, archived at `rows` or -1, are training slides and now have another label."""
    is_relabelled = (rows >= 0) & (cases.labels != "")
    rows = rows[is_relabelled]
    differs = cases.labels[is_relabelled] != np.array(space.cases.get_strings("label", rows), str)
    is_relabelled[is_relabelled.copy()] = differs & space.cases.get_origin_mask(Origin.TRAINING)[rows]
    return np.asarray(is_relabelled)


def _update_metadata(space: SearchSpace, cases: CaseTable, rows: Ints, result: AddResult) -> SearchSpace:
    """Store the labels, patients and sites of `cases`, which are archived at `rows`. A blank changes nothing."""
    store, is_updated = space.cases, np.zeros(len(cases), bool)
    for column, values in (("label", cases.labels), ("patient", cases.patient_ids), ("hospital", cases.site_ids)):
        stored = np.array(store.get_strings(column, rows), str)
        is_changed = (values != "") & (values != stored)
        if column == "patient":  # a barcode only fills a blank
            barcodes = np.array([parse_barcode_patient(slide_id) for slide_id in cases.slide_ids.tolist()], str)
            is_changed &= (stored == "") | (values != barcodes)
        if is_changed.any():
            store = store.with_strings(column, rows[is_changed], values[is_changed])
            is_updated |= is_changed
    result.updated.extend(cases.slide_ids[is_updated].tolist())
    # A training patient is still detected under the former id.
    is_renamed = (store["patient_key"] != space.cases["patient_key"]) & store.get_origin_mask(Origin.TRAINING)
    former = replace(CaseIdentities.create_empty(), patient_keys=space.cases["patient_key"][is_renamed])
    return replace(space, cases=store, removed=space.removed.concatenate(former))


def _log_duplicates(space: SearchSpace, cases: CaseTable, rows: Ints) -> None:
    if (rows >= 0).any():
        pairs = zip(cases.slide_ids[rows >= 0], space.cases.get_strings("id", rows[rows >= 0]), strict=True)
        progress.log_message(f"Copies of archived slides: {format_list(f'{new} = {old}' for new, old in pairs)}.")
