"""A search space: a map from bags to codes, and the cases that are searched under it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from evoslide.data.case_table import CaseTable
from evoslide.data.overlap import CaseIdentities, hash_ids
from evoslide.pooling.pooling import Pooling
from evoslide.progress import ProgressCallback, ignore_progress
from evoslide.reduction.code import Code
from evoslide.retrieval.case_store import CaseStore, Origin
from evoslide.retrieval.exact_index import ExactIndex, RowFilter
from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.errors import EvoslideError
from evoslide.utils.fingerprints import FingerprintMatcher

CODE_TOLERANCE = 1e-4  # relative to the norm of a code
TILE_BLOCK_SIZE = 2**16  # tile codes that are widened from float16 at once


@dataclass(frozen=True)
class SearchOptions:
    top: int
    other_hospitals: bool = False  # match only cases whose site is known and is not the query's
    same_patient: bool = False  # also match the query itself and its patient


@dataclass(frozen=True)
class Neighbour:
    slide_id: str
    label: str | None
    distance: float
    hospital: str | None

    def to_json(self) -> dict[str, Any]:
        return {"slide_id": self.slide_id, "label": self.label, "distance": self.distance, "hospital": self.hospital}


class TileMatch(TypedDict):
    """An archived tile, with the keys of `query --json`."""

    slide_id: str
    label: str | None
    x: int
    y: int
    side: int
    distance: float


@dataclass(frozen=True)
class SearchResult:
    neighbours: list[Neighbour]
    duplicate_of: str | None  # the id under which the same slide is archived, if that is not the query's


@dataclass(frozen=True)
class SearchSpace:
    pooling: Pooling
    code: Code
    cases: CaseStore
    # Of removed training slides, so that an overlap with them is still detected.
    removed: CaseIdentities = field(default_factory=CaseIdentities.create_empty)

    @classmethod
    def from_cases(
        cls,
        pooling: Pooling,
        code: Code,
        cases: CaseTable,
        origins: Origin | Ints,
        on_progress: ProgressCallback = ignore_progress,
    ) -> SearchSpace:
        """Encode `cases`. Calls `on_progress(1)` for each bag."""
        store = CaseStore.from_cases(cases, pooling.pool(cases.features), code, origins, on_progress)
        return cls(pooling, code, store)

    def with_cases(self, cases: CaseTable, on_progress: ProgressCallback = ignore_progress) -> SearchSpace:
        """Return a copy that also holds `cases`."""
        added = self.from_cases(self.pooling, self.code, cases, Origin.ADDED, on_progress)
        return replace(self, cases=self.cases.concatenate(added.cases))

    def without_cases(self, is_removed: Mask) -> SearchSpace:
        """Return a copy without the rows of `is_removed`."""
        identities = self.cases.get_identities(is_removed & self.cases.get_origin_mask(Origin.TRAINING))
        return replace(self, cases=self.cases.take(~is_removed), removed=self.removed.concatenate(identities))

    def get_training_identities(self) -> CaseIdentities:
        """Return what is known of the training slides, including removed ones."""
        return self.cases.get_identities(self.cases.get_origin_mask(Origin.TRAINING)).concatenate(self.removed)

    def get_training_patients(self) -> Ints:
        """Return the patient key of each training slide that is still archived."""
        return np.asarray(self.cases["patient_key"][self.cases.get_origin_mask(Origin.TRAINING)])

    def match_cases(self, cases: CaseTable) -> tuple[Ints, Ints]:
        """Return each case's row with the same id and content, and its first row with the same content; or -1."""
        matcher = FingerprintMatcher(cases.fingerprints, self.cases.get_fingerprints())
        id_rows = self.cases.find_rows(cases.slide_ids.tolist())
        is_same = matcher.compare_rows(id_rows)
        # A vector of few distinct values has no fingerprint. Under the same id, the same code identifies it.
        has_no_fingerprint = (id_rows >= 0) & np.isnan(cases.fingerprints[:, 0])
        if has_no_fingerprint.any():
            codes = self.code.transform(self.pooling.pool(cases.features.take(has_no_fingerprint)))
            errors = np.linalg.norm(codes - self.cases["code"][id_rows[has_no_fingerprint]], axis=1)
            is_same[has_no_fingerprint] = errors <= CODE_TOLERANCE * np.linalg.norm(codes, axis=1)
        duplicate_rows = matcher.find_rows((cases.identities.patient_keys, self.cases["patient_key"]))
        return np.where(is_same, id_rows, -1), duplicate_rows

    @cached_property
    def _index(self) -> ExactIndex:
        return ExactIndex(self.code.to_search_space(self.cases["code"]), self.cases["patient_key"])

    def search_cases(self, queries: CaseTable, options: SearchOptions) -> list[SearchResult]:
        """Find each query's nearest cases, one for each patient."""
        id_rows, duplicate_rows = self.match_cases(queries)
        row_filter = self._create_filter(queries, options, [id_rows, duplicate_rows])
        codes = self.code.to_search_space(self.code.transform(self.pooling.pool(queries.features)))
        results = []
        for query_index, (rows, distances) in enumerate(self._index.search(codes, options.top, row_filter)):
            duplicate_of = None
            if duplicate_rows[query_index] not in (-1, id_rows[query_index]):
                [duplicate_of] = self.cases.get_strings("id", duplicate_rows[[query_index]])
            results.append(SearchResult(self._describe_neighbours(rows, distances), duplicate_of))
        return results

    def _describe_neighbours(self, rows: Ints, distances: Floats) -> list[Neighbour]:
        slide_ids, labels, sites = (self.cases.get_strings(column, rows) for column in ("id", "label", "hospital"))
        return [
            Neighbour(slide_id, label or None, distance, site or None)
            for slide_id, label, distance, site in zip(slide_ids, labels, distances.tolist(), sites, strict=True)
        ]

    def _create_filter(self, queries: CaseTable, options: SearchOptions, matching_rows: list[Ints]) -> RowFilter:
        """Return the filter of rows that may match each query.

        Each array of `matching_rows` gives a row that holds the query itself, or -1. That row's patient and site
        count as the query's too.
        """

        def collect_keys(column: str, query_keys: Ints) -> Ints:
            keys = np.tile(query_keys[:, None], 1 + len(matching_rows))
            for position, rows in enumerate(matching_rows, 1):
                keys[rows >= 0, position] = self.cases[column][rows[rows >= 0]]
            return keys

        # A query without a patient gets a key that no row has: its own would match another slide with the same id.
        [blank_key] = hash_ids([""])
        query_keys = np.where(queries.patient_ids == "", blank_key, queries.identities.patient_keys)
        patient_keys = collect_keys("patient_key", query_keys)
        site_keys = collect_keys("hospital_key", hash_ids(queries.site_ids.tolist()))
        has_no_site = (site_keys == blank_key).all(axis=1)
        if options.other_hospitals and has_no_site.any():
            slide_id = queries.slide_ids[has_no_site.argmax()]
            raise EvoslideError(f"The hospital of {slide_id} is unknown. Give it in --sheet.")

        def filter_rows(query_index: int, rows: Ints) -> Mask:
            is_allowed = np.ones(len(rows), bool)
            if not options.same_patient:
                is_allowed &= (self.cases["patient_key"][rows, None] != patient_keys[query_index]).all(axis=1)
            if options.other_hospitals:
                is_allowed &= ~np.isin(self.cases["hospital_key"][rows], [blank_key, *site_keys[query_index]])
            return is_allowed

        return filter_rows

    def search_tiles(self, query: CaseTable, region_code: Floats, options: SearchOptions) -> list[TileMatch]:
        """Find the archived tiles nearest to `region_code` (code size,), a region of the one case in `query`."""
        if not len(self.cases["tile_code"]):
            raise EvoslideError("This model holds no tiles to search. Fit it on slides, or on bags with coordinates.")
        matching_rows = list(self.match_cases(query))
        is_allowed = self._create_filter(query, options, matching_rows)(0, np.arange(len(self.cases)))
        squared_distances = self._compute_tile_distances(self.code.to_search_space(region_code).astype(np.float32))
        squared_distances[np.repeat(~is_allowed, self.cases["tile_count"])] = np.inf
        nearest = _find_smallest(squared_distances, options.top)
        rows = np.searchsorted(np.cumsum(self.cases["tile_count"]), nearest, "right")
        slide_ids, labels = self.cases.get_strings("id", rows), self.cases.get_strings("label", rows)
        squares, distances = self.cases["tile_place"][nearest].tolist(), np.sqrt(squared_distances[nearest]).tolist()
        return [
            {"slide_id": slide_id, "label": label or None, "x": x, "y": y, "side": side, "distance": distance}
            for slide_id, label, (x, y, side), distance in zip(slide_ids, labels, squares, distances, strict=True)
        ]

    def _compute_tile_distances(self, point: Floats) -> Floats:
        """Return the squared distance from `point` to every archived tile."""
        tile_codes = self.cases["tile_code"]
        squared_distances = np.empty(len(tile_codes), np.float32)
        for start in range(0, len(tile_codes), TILE_BLOCK_SIZE):
            block = slice(start, start + TILE_BLOCK_SIZE)
            differences = tile_codes[block].astype(np.float32)
            differences -= point
            np.einsum("ij,ij->i", differences, differences, out=squared_distances[block])
        return squared_distances


def _find_smallest(values: Floats, count: int) -> Ints:
    """Return the indices of up to `count` smallest finite `values`, ascending. A tie goes to the earlier index."""
    rank = min(count, len(values)) - 1
    candidates = np.flatnonzero(values <= np.partition(values, rank)[rank])
    candidates = candidates[np.isfinite(values[candidates])]
    return candidates[np.argsort(values[candidates], kind="stable")[:count]]
