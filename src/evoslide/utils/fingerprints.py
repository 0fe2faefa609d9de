"""Fingerprints that detect a duplicate slide vector, also after rounding or from another device.

A fingerprint is one row: a sketch of 7 numbers, then the scale of a signature, then the signature's 48 integers.
Cases from format version 1 have only the sketch, and a scale of NaN. Models store fingerprints, so their definition
must never change.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.duplicate_search import DuplicateSearch, PointSet

SKETCH_SIZE = 7
SIGNATURE_SIZE = 48

_SKETCH_PRIMES = (2, 3, 5, 7, 11, 13)
_SIGNATURE_LIMIT = np.iinfo(np.int16).max
_BLOCK_ROWS = 1024
_MAX_SAMPLED_FEATURES = 256
_MIN_DISTINCT_VALUES = 5


@dataclass(frozen=True)
class FingerprintColumns:
    """The parts of some fingerprints, as a model stores them."""

    sketches: Floats  # (slides, SKETCH_SIZE)
    scales: Floats  # (slides,)
    signatures: NDArray[Any]  # (slides, SIGNATURE_SIZE), integral

    @classmethod
    def from_rows(cls, fingerprints: Floats) -> FingerprintColumns:
        return cls(fingerprints[:, :SKETCH_SIZE], fingerprints[:, SKETCH_SIZE], fingerprints[:, SKETCH_SIZE + 1 :])

    @classmethod
    def from_sketches(cls, sketches: Floats) -> FingerprintColumns:
        """Migrate the fingerprints of format version 1."""
        scales = np.full(len(sketches), np.nan, np.float32)
        return cls(sketches, scales, np.zeros((len(sketches), SIGNATURE_SIZE), np.int16))

    def to_rows(self, selector: Any = slice(None)) -> Floats:
        return np.column_stack([self.sketches[selector], self.scales[selector], self.signatures[selector]])

    def get_sketch_points(self, is_included: Mask | bool) -> PointSet:
        is_valid = is_included & np.isfinite(self.sketches[:, 0])
        return PointSet(self.sketches, np.where(is_valid, np.float32(1), np.float32(np.nan)))


def compute_fingerprints(vectors: Floats) -> Floats:
    """Project each vector onto fixed axes.

    Args:
        vectors: Shape (slides, features).

    Returns:
        Shape (slides, 56), float32. Vectors of flags or small counts can be equal by chance, so a vector with few
        distinct values gets NaN for its sketch and scale, and matches nothing.
    """
    feature_count = vectors.shape[1]
    phases = np.outer(np.arange(1.0, feature_count + 1) ** 2, np.sqrt(_SKETCH_PRIMES))
    sketch_axes = np.sin(phases) / np.sqrt(feature_count)
    stride = -(-feature_count // _MAX_SAMPLED_FEATURES)  # ceiling division
    fingerprints = np.empty((len(vectors), SKETCH_SIZE + 1 + SIGNATURE_SIZE), np.float32)
    for start in range(0, len(vectors), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block, sampled = vectors[rows].astype(np.float64), vectors[rows, ::stride].astype(np.float32)
        root_mean_square = np.sqrt((block**2).mean(axis=1))
        signatures = _compress_outliers(vectors[rows], sampled) @ _create_signature_axes(feature_count)
        scales = np.abs(signatures).max(axis=1, keepdims=True) / _SIGNATURE_LIMIT
        integers = np.rint(signatures / np.where(scales > 0, scales, 1))
        fingerprints[rows] = np.column_stack([block @ sketch_axes, root_mean_square, scales, integers])
        distinct_counts = 1 + (np.diff(np.sort(sampled, axis=1), axis=1) > 0).sum(axis=1)
        fingerprints[rows][distinct_counts < min(feature_count, _MIN_DISTINCT_VALUES), : SKETCH_SIZE + 1] = np.nan
    return fingerprints


def _compress_outliers(vectors: Floats, sampled: Floats) -> Floats:
    """Put values far above a row's typical magnitude on a logarithmic scale, so that no unit dominates a distance."""
    magnitudes = np.sort(np.abs(sampled), axis=1)
    column_count = magnitudes.shape[1]
    typical = magnitudes[:, (column_count - 1) // 2 : 1 + 3 * (column_count - 1) // 4].mean(axis=1, keepdims=True)
    threshold = 4 * np.where(typical > 1e-20, typical, 1 + magnitudes[:, -1:])
    return np.asarray(threshold * np.arcsinh(vectors / threshold), np.float64)


@cache
def _create_signature_axes(feature_count: int) -> Floats:
    """Return pseudorandom axes (features, SIGNATURE_SIZE). Those within the feature count are orthonormal."""
    axis_count = min(feature_count, SIGNATURE_SIZE)
    random_bytes = hashlib.shake_128(b"evoslide signature").digest(feature_count * axis_count)
    axes, triangle = np.linalg.qr(np.frombuffer(random_bytes, np.uint8).reshape(feature_count, axis_count) - 127.5)
    return np.pad(axes * np.sign(np.diag(triangle)), ((0, 0), (0, SIGNATURE_SIZE - axis_count)))


class FingerprintMatcher:
    """Compares `queries`, from `compute_fingerprints`, with `references`: by signature, or else by sketch."""

    def __init__(self, queries: Floats, references: FingerprintColumns) -> None:
        columns = FingerprintColumns.from_rows(queries)
        self._query_count = len(queries)
        signatures = PointSet(references.signatures, references.scales)
        self._searches = [DuplicateSearch(PointSet(columns.signatures, columns.scales), signatures)]
        if (has_no_signature := np.isnan(references.scales)).any():
            sketches = references.get_sketch_points(has_no_signature)
            self._searches.append(DuplicateSearch(columns.get_sketch_points(True), sketches))

    def find_rows(self, patients: tuple[Ints, Ints] | None = None) -> Ints:
        """Return the first reference that duplicates each query, or -1. `patients` is as in `find_duplicates`."""

        def is_same_patient(query_indices: Ints, rows: Ints) -> Mask:
            return patients[0][query_indices] == patients[1][rows] if patients else np.zeros(len(rows), bool)

        no_row = np.iinfo(np.int64).max
        first_rows = np.full(self._query_count, no_row)
        for search in self._searches:
            for query_indices, rows in search.find_pairs(is_same_patient):
                np.minimum.at(first_rows, query_indices, rows)
        return np.where(first_rows == no_row, -1, first_rows)

    def compare_rows(self, rows: Ints) -> Mask:
        """Return whether each query duplicates the reference at the same position of `rows`, where -1 is none."""
        query_indices = np.flatnonzero(rows >= 0)
        is_match = np.zeros(len(rows), bool)
        for search in self._searches if len(query_indices) else ():
            is_match[query_indices] |= search.compare_pairs(query_indices, rows[query_indices])
        return is_match


def find_duplicates(queries: Floats, references: Floats, patients: tuple[Ints, Ints] | None = None) -> Ints:
    """Find the first reference fingerprint that equals each query fingerprint, within tolerance.

    Args:
        queries: From `compute_fingerprints`.
        references: From `compute_fingerprints`, or from a stored model.
        patients: An integer for the patient of each query, and of each reference. Serial sections can be as close
            as the results of two devices, so one patient's slides are duplicates only if they differ by rounding.

    Returns:
        Shape (queries,): a row index of `references`, or -1 where there is no duplicate.
    """
    return FingerprintMatcher(queries, FingerprintColumns.from_rows(references)).find_rows(patients)
