"""The one check of whether cases were seen before: by slide id, by patient, or by content."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from evoslide.data.identity import normalize_id
from evoslide.utils.arrays import ArrayDict, Floats, Ints, Mask
from evoslide.utils.fingerprints import compute_fingerprints, find_duplicates


def hash_strings(strings: Iterable[str]) -> Ints:
    """Return a 64-bit key for each string, so that millions compare quickly. Models store these keys."""
    digests = (hashlib.blake2b(string.encode(), digest_size=8).digest() for string in strings)
    return np.frombuffer(b"".join(digests), "<i8")


def hash_ids(ids: Sequence[str]) -> Ints:
    """Return a key for each patient or site id, which all its spellings share."""
    index_by_id = {name: index for index, name in enumerate(dict.fromkeys(ids))}
    return hash_strings(map(normalize_id, index_by_id))[[index_by_id[name] for name in ids]]


def hash_patients(slide_ids: Sequence[str], patient_ids: Sequence[str]) -> Ints:
    """Return each slide's patient key. A slide without a patient gets a key of its own."""
    keys = hash_ids(patient_ids)
    blank_rows = [row for row, patient_id in enumerate(patient_ids) if not patient_id]
    keys[blank_rows] = hash_strings(f"\0{slide_ids[row]}" for row in blank_rows)
    return keys


@dataclass(frozen=True)
class CaseIdentities:
    """What identifies a set of cases. For stored cases, the three arrays may differ in length."""

    slide_keys: Ints
    patient_keys: Ints
    fingerprints: Floats

    def concatenate(self, other: CaseIdentities) -> CaseIdentities:
        """Return the identities of both sets. The keys are sorted, so that none is linked to a fingerprint."""
        return CaseIdentities(
            np.sort(np.concatenate([self.slide_keys, other.slide_keys])),
            np.sort(np.concatenate([self.patient_keys, other.patient_keys])),
            np.concatenate([self.fingerprints, other.fingerprints]),
        )

    def to_arrays(self) -> ArrayDict:
        return {"slide_keys": self.slide_keys, "patient_keys": self.patient_keys, "fingerprints": self.fingerprints}

    @classmethod
    def create_empty(cls) -> CaseIdentities:
        return cls(hash_strings([]), hash_strings([]), compute_fingerprints(np.empty((0, 1))))


def find_overlap(cases: CaseIdentities, known: CaseIdentities) -> Mask:
    """Return which of `cases` share a slide id, a patient or a feature vector with `known`: (cases,)."""
    return (
        np.isin(cases.slide_keys, known.slide_keys)
        | np.isin(cases.patient_keys, known.patient_keys)
        | (find_duplicates(cases.fingerprints, known.fingerprints) >= 0)
    )
