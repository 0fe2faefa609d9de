"""The table of cases that every command works on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evoslide.data.identity import normalize_id
from evoslide.data.overlap import CaseIdentities, hash_patients, hash_strings
from evoslide.io.slide_features import SlideFeatures
from evoslide.tasks.task import LABEL_TARGET, Targets, Task
from evoslide.utils.arrays import Floats, Ints, Mask, Strings
from evoslide.utils.fingerprints import compute_fingerprints

DEFAULT_ORGAN = "all"  # of every slide, when the sheet has no organ column
UNKNOWN_SITE = -1


def get_patient_names(slide_ids: Strings, patient_ids: Strings) -> Strings:
    """Return each slide's patient id. A missing one becomes the slide id after a space, which no cell starts with."""
    return np.where(patient_ids == "", np.strings.add(" ", slide_ids), patient_ids)


def encode_patients(slide_ids: Strings, patient_ids: Strings) -> Ints:
    """Return each slide's patient index. Spellings of one id share an index, and each missing id gets a unique one."""
    return _encode_ids(get_patient_names(slide_ids, patient_ids))


def encode_sites(site_ids: Strings) -> Ints | None:
    """Return each slide's site index or `UNKNOWN_SITE`; or None if fewer than two sites are known."""
    is_known = site_ids != ""
    sites = np.full(len(site_ids), UNKNOWN_SITE)
    sites[is_known] = _encode_ids(site_ids[is_known])
    return sites if (sites > 0).any() else None


def _encode_ids(names: Strings) -> Ints:
    """Index `names` by normalised id, in the order of each id's first sorted spelling, on which folds depend."""
    spellings, spelling_indices = np.unique(names, return_inverse=True)
    index_by_key: dict[str, int] = {}
    keys = (name if name.startswith(" ") else normalize_id(name) for name in spellings.tolist())
    return np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys], np.int64)[spelling_indices]


@dataclass(frozen=True)
class CaseTable:
    """One row for each slide. A missing value is an empty string."""

    slide_ids: Strings
    patient_ids: Strings
    site_ids: Strings
    organs: Strings
    target_values: Mapping[str, Strings]  # as in the sheet, by target
    groups: Ints  # cohort-wide: a patient's slides and their duplicates share a group, which no split divides
    features: SlideFeatures

    def __len__(self) -> int:
        return len(self.slide_ids)

    @property
    def labels(self) -> Strings:
        """The diagnoses, which the archive shows beside its cases."""
        return self.target_values[LABEL_TARGET]

    def take(self, selector: Mask | Ints) -> Self:
        """Return the rows that a mask or an array of indices selects."""
        return replace(
            self,
            slide_ids=self.slide_ids[selector],
            patient_ids=self.patient_ids[selector],
            site_ids=self.site_ids[selector],
            organs=self.organs[selector],
            target_values={target: values[selector] for target, values in self.target_values.items()},
            groups=self.groups[selector],
            features=self.features.take(selector),
        )

    def filter(self, mask: Mask) -> Self:
        """Return the rows of `mask`, without a copy if that is all of them."""
        return self if mask.all() else self.take(mask)

    def get_case(self, index: int) -> Self:
        """Return the table of the one row at `index`."""
        return self.take(np.array([index]))

    def split_by_organ(self) -> Iterator[tuple[str, Self]]:
        """Yield each organ with its rows, in alphabetical order."""
        for organ in np.unique(self.organs).tolist():
            yield organ, self.filter(self.organs == organ)

    def bind_task(self, task: Task) -> LabelledCaseTable:
        """Return the rows that have a value of `task.target`, with those values encoded."""
        cases = self.filter(self.target_values[task.target] != "")
        return LabelledCaseTable(
            slide_ids=cases.slide_ids,
            patient_ids=cases.patient_ids,
            site_ids=cases.site_ids,
            organs=cases.organs,
            target_values=cases.target_values,
            groups=cases.groups,
            features=cases.features,
            task=task,
            targets=task.encode_targets(cases.target_values[task.target]),
        )

    def normalize_targets(self, task: Task) -> Self:
        """Return a copy whose values of `task.target` are spelt as in the task's training cohort."""
        values = task.normalize_values(self.target_values[task.target])
        return replace(self, target_values={**self.target_values, task.target: values})

    @cached_property
    def sites(self) -> Ints | None:
        """Each row's index among this table's sites, or `UNKNOWN_SITE`. None if fewer than two sites are known."""
        return encode_sites(self.site_ids)

    @cached_property
    def fingerprints(self) -> Floats:
        return compute_fingerprints(self.features.means)

    @cached_property
    def identities(self) -> CaseIdentities:
        slide_ids = self.slide_ids.tolist()
        patient_keys = hash_patients(slide_ids, self.patient_ids.tolist())
        return CaseIdentities(hash_strings(slide_ids), patient_keys, self.fingerprints)


@dataclass(frozen=True)
class LabelledCaseTable(CaseTable):
    """The cases of one organ that have a value of one task's target."""

    task: Task
    targets: Targets
    validation_mask: Mask | None = None  # rows that serve only for model selection and early stopping

    def take(self, selector: Mask | Ints) -> Self:
        validation_mask = None if self.validation_mask is None else self.validation_mask[selector]
        return replace(super().take(selector), targets=self.targets[selector], validation_mask=validation_mask)

    @property
    def strata(self) -> Ints:
        return self.task.get_strata(self.targets)

    @property
    def train_mask(self) -> Mask:
        return np.ones(len(self), bool) if self.validation_mask is None else ~self.validation_mask

    def with_validation(self, validation_mask: Mask | None) -> Self:
        """Set the validation rows. Those of a stratum that has no training row are dropped."""
        if validation_mask is None or not validation_mask.any():
            return replace(self, validation_mask=None)
        is_covered = np.isin(self.strata, self.strata[~validation_mask])
        if not is_covered.all():
            return self.take(is_covered).with_validation(validation_mask[is_covered])
        return replace(self, validation_mask=validation_mask)
