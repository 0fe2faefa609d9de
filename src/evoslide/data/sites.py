"""Which slides site-grouped folds can use, and whether patient ids are unique across sites."""

from pathlib import Path

import numpy as np

from evoslide.data.case_table import UNKNOWN_SITE, encode_patients, encode_sites
from evoslide.utils.arrays import Ints, Mask, Strings, encode_labels
from evoslide.utils.errors import EvoslideError, format_list, pluralize

# More multi-site patients than this fraction of a site's or the cohort's patients suggests that ids collide.
_MAX_MULTI_SITE_FRACTION = 0.25
_MAX_MULTI_SITE_PATIENTS_IN_SITE = 5  # so few are never taken for a collision
_MAX_MULTI_SITE_PATIENTS_IN_COHORT = 2


def find_multi_site_rows(sites: Ints, groups: Ints) -> Mask:
    """Return the rows whose group has slides from several known `sites`. All three have shape (rows,)."""
    pairs = np.unique(np.column_stack([groups, sites])[sites != UNKNOWN_SITE], axis=0)
    return np.asarray(np.bincount(pairs[:, 0], minlength=groups.max() + 1)[groups] > 1)


def describe_site_exclusions(slide_ids: Strings, sites: Ints, groups: Ints, organ_suffix: str) -> list[str]:
    """Return a warning for each reason for which slides are left out of site-grouped folds."""
    warnings = []
    is_unknown = sites == UNKNOWN_SITE
    is_multi_site = find_multi_site_rows(sites, groups) & ~is_unknown
    if is_unknown.any():
        warnings.append(
            f"Left out of site-grouped cross-validation{organ_suffix}: {pluralize(int(is_unknown.sum()), 'slide')} "
            f"of unknown hospital ({format_list(slide_ids[is_unknown], 3)})."
        )
    if is_multi_site.any():
        patient_count = pluralize(len(np.unique(groups[is_multi_site])), "patient")
        warnings.append(
            f"Left out of site-grouped cross-validation{organ_suffix}: {patient_count} seen at several hospitals, "
            f"with {pluralize(int(is_multi_site.sum()), 'slide')} ({format_list(slide_ids[is_multi_site], 3)})."
        )
    return warnings


def require_no_id_collisions(sheet_path: Path, slide_ids: Strings, patient_ids: Strings, site_ids: Strings) -> None:
    """Refuse a cohort in which so many patient ids occur at several sites that each site may number its own."""
    sites = encode_sites(site_ids)
    if sites is None:
        return
    patients = encode_patients(slide_ids, patient_ids)
    is_multi_site = find_multi_site_rows(sites, patients)
    _, rows = np.unique(np.column_stack([patients, sites]), axis=0, return_index=True)
    rows = rows[sites[rows] != UNKNOWN_SITE]  # one for each patient and site
    site_counts = np.bincount(sites[rows], is_multi_site[rows])
    site_limits = np.maximum(_MAX_MULTI_SITE_PATIENTS_IN_SITE, _MAX_MULTI_SITE_FRACTION * np.bincount(sites[rows]))
    cohort_limit = max(_MAX_MULTI_SITE_PATIENTS_IN_COHORT, _MAX_MULTI_SITE_FRACTION * len(np.unique(patients[rows])))
    shared_ids = np.unique(patient_ids[is_multi_site])
    if len(shared_ids) > cohort_limit or (site_counts > site_limits).any():
        raise EvoslideError(
            f"In {sheet_path}, {pluralize(len(shared_ids), 'patient id')} occur at several hospitals: "
            f"{format_list(shared_ids)}. Pass --patient-ids per-hospital if each hospital numbers its own patients, "
            "or --patient-ids shared if an id is the same person everywhere."
        )


def separate_patients_by_site(patients: Ints, site_ids: Strings) -> Ints:
    """Split each of `patients` (rows,) by site. One with a slide of unknown site stays whole, as it could be any."""
    sites = encode_sites(site_ids)
    if sites is None:
        return patients
    is_ambiguous = np.isin(patients, patients[sites == UNKNOWN_SITE])
    return encode_labels(patients * (sites.max() + 1) + np.where(is_ambiguous, 0, sites))
