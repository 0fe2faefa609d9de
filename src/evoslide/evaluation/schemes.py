"""The outer splits of each organ."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evoslide.data.audit import format_organ_suffix
from evoslide.data.case_table import UNKNOWN_SITE, LabelledCaseTable, get_patient_names
from evoslide.data.loader import CaseLoader
from evoslide.data.sites import describe_site_exclusions, find_multi_site_rows
from evoslide.utils.arrays import Mask
from evoslide.utils.errors import EvoslideError, format_list, pluralize
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import assign_grouped_folds

FOLD_COUNT = 5
PATIENT_SCHEME, SITE_SCHEME, GIVEN_SCHEME = "patient", "hospital", "given"  # keys of metrics.json, and seed strings

type GivenFolds = tuple[pd.DataFrame, bool]  # as `read_folds` returns them


@dataclass(frozen=True)
class Split:
    name: str
    train_mask: Mask
    validation_mask: Mask
    test_mask: Mask

    def get_training_cases(self, cases: LabelledCaseTable) -> LabelledCaseTable:
        """Return all that training may see of `cases`: the training rows, and the validation rows marked as such."""
        is_visible = self.train_mask | self.validation_mask
        return cases.take(is_visible).with_validation(self.validation_mask[is_visible])


@dataclass(frozen=True)
class Scheme:
    name: str
    splits: list[Split]
    pooled: bool = True  # the test sets are disjoint, and are scored as one

    def trains_every_stratum(self, cases: LabelledCaseTable) -> bool:
        """Return whether each split's training rows include every stratum of `cases`."""
        stratum_count = len(np.unique(cases.strata))
        return all(len(np.unique(cases.strata[split.train_mask])) == stratum_count for split in self.splits)


def plan_schemes(
    loader: CaseLoader,
    cases_by_organ: Mapping[str, LabelledCaseTable],
    given_folds: GivenFolds | None,
    seed: int,
    allow_overlap: bool,
) -> dict[str, list[Scheme]]:
    """Return each organ's schemes: the `given_folds`, or else grouped folds. Warnings go to `loader.warnings`."""
    schemes: dict[str, list[Scheme]] = {}
    for organ, cases in cases_by_organ.items():
        if not cases.task.is_learnable(cases.targets):
            schemes[organ] = []
            continue
        if given_folds is None:
            schemes[organ] = create_grouped_schemes(cases, seed, organ)
            if cases.sites is not None:
                suffix = format_organ_suffix(organ)
                loader.warnings += describe_site_exclusions(cases.slide_ids, cases.sites, cases.groups, suffix)
        else:
            schemes[organ] = _create_given_schemes(loader, cases, given_folds, allow_overlap)
        if not schemes[organ]:
            loader.warnings.append(f"No split of {organ} has both training and test slides, so it has no score.")
    if given_folds is not None and not any(schemes.values()):
        raise EvoslideError("No split in --folds has both training and test slides of two classes. Check the column.")
    return schemes


def create_grouped_schemes(cases: LabelledCaseTable, seed: int, organ: str) -> list[Scheme]:
    """Return stratified folds that keep each patient whole and, where there are sites, folds that keep each site.

    Slides of unknown site, and patients seen at several sites, are on neither side of the site folds.
    """
    groupings = {PATIENT_SCHEME: (cases.groups, np.ones(len(cases), bool))}
    if cases.sites is not None:
        has_one_site = (cases.sites != UNKNOWN_SITE) & ~find_multi_site_rows(cases.sites, cases.groups)
        if has_one_site.any() and cases.task.is_learnable(cases.targets[has_one_site]):
            groupings[SITE_SCHEME] = cases.sites, has_one_site
    schemes, no_rows = [], np.zeros(len(cases), bool)
    for name, (groups, mask) in groupings.items():
        folds = np.full(len(cases), -1)
        folds[mask] = assign_grouped_folds(cases.strata[mask], groups[mask], FOLD_COUNT, create_rng(seed, organ, name))
        splits = [Split(str(fold), mask & (folds != fold), no_rows, folds == fold) for fold in np.unique(folds[mask])]
        if len(splits) > 1:
            schemes.append(Scheme(name, splits))
    return schemes


def _create_given_schemes(
    loader: CaseLoader, cases: LabelledCaseTable, given_folds: GivenFolds, allow_overlap: bool
) -> list[Scheme]:
    table, pooled = given_folds
    table = table.loc[loader.roster.get_sheet_rows(cases.slide_ids)]
    splits = []
    for name, parts in table.items():
        train_mask, validation_mask, test_mask = ((parts == part).to_numpy() for part in ("train", "val", "test"))
        if train_mask.any() and test_mask.any():
            splits.append(Split(str(name), train_mask, validation_mask, test_mask))
    if overlap := _describe_divided_groups(cases, splits):
        if not allow_overlap:
            raise EvoslideError(f"{overlap} Leave out --folds, or pass --allow-overlap.")
        loader.warnings.append(overlap)
    is_unassigned = (table == "").all(axis=1).to_numpy()
    if is_unassigned.any():
        slide_ids = format_list(cases.slide_ids[is_unassigned])
        loader.warnings.append(f"In no given fold, so only the final model has them: {slide_ids}.")
    return [Scheme(GIVEN_SCHEME, splits, pooled)] if splits else []


def _describe_divided_groups(cases: LabelledCaseTable, splits: list[Split]) -> str | None:
    """Name the patients whose group is in both the test rows and the other rows of a split, if there are any."""
    is_divided = np.zeros(len(cases), bool)
    for split in splits:
        is_divided |= split.test_mask & np.isin(cases.groups, cases.groups[split.train_mask | split.validation_mask])
    if not is_divided.any():
        return None
    patients = np.unique(np.strings.strip(get_patient_names(cases.slide_ids, cases.patient_ids)[is_divided]))
    return (
        f"The given folds put {pluralize(len(patients), 'patient')} on both sides of a split "
        f"({format_list(patients, 3)}). That overlap inflates the scores."
    )
