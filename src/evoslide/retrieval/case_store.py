"""The stored cases of one search space: their ids, their codes, and what a page needs to show them."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.data.case_table import CaseTable
from evoslide.data.overlap import CaseIdentities, hash_ids, hash_strings
from evoslide.io.bag import Bag
from evoslide.progress import ProgressCallback, ignore_progress
from evoslide.reduction.code import Code
from evoslide.utils.arrays import ArrayDict, Floats, Ints, Mask, Strings
from evoslide.utils.fingerprints import FingerprintColumns
from evoslide.utils.seeds import create_rng

MAX_STORED_TILES = 1000  # of each slide, for region search
MAX_FULL_TILE_FEATURES = 64  # tiles of longer uncompressed vectors would make the model a copy of the bags
FLOAT16_LIMIT = 6e4
THUMBNAIL_SIZE = (256, 256)

# The names of the arrays in a model file. Each column has one row for each case.
STRING_COLUMNS = ("id", "label", "patient", "hospital")
COLUMNS = (
    *STRING_COLUMNS, "id_key", "patient_key", "hospital_key", "code", "sketch", "signature", "signature_scale",
    "origin", "tile_count", "picture_count",
)  # fmt: skip
# Ragged arrays hold all cases' rows end to end. Each maps to the column that counts a case's rows.
RAGGED_ARRAYS = {"tile_code": "tile_count", "tile_place": "tile_count", "picture": "picture_count"}


class Origin(IntEnum):
    """How a case entered the archive. Models store the values."""

    TRAINING = 0
    UNLABELLED = 1
    ADDED = 2


@dataclass(frozen=True)
class CaseImages:
    thumbnail: bytes  # JPEG
    tiles: list[bytes]  # JPEGs of representative tiles
    tile_codes: Floats  # (tiles, code size), in the search space


class CaseStore:
    """The arrays of `COLUMNS` and `RAGGED_ARRAYS`, each read by `load_array(name)` when it is first used."""

    def __init__(self, load_array: Callable[[str], NDArray[Any]]) -> None:
        self._load_array = load_array
        self._arrays: ArrayDict = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            self._arrays[name] = self._load_array(name)
        return self._arrays[name]

    def __len__(self) -> int:
        return len(self["origin"])

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> CaseStore:
        return cls(arrays.__getitem__)

    def to_arrays(self) -> ArrayDict:
        return {name: self[name] for name in (*COLUMNS, *RAGGED_ARRAYS)}

    @classmethod
    def from_cases(
        cls,
        cases: CaseTable,
        vectors: Floats,
        code: Code,
        origins: Origin | Ints,
        on_progress: ProgressCallback = ignore_progress,
    ) -> CaseStore:
        """Encode `cases`, whose pooled `vectors` are (cases, features). Calls `on_progress(1)` for each bag."""
        fingerprints = FingerprintColumns.from_rows(cases.fingerprints)
        arrays: ArrayDict = {
            "id": _pack_strings(cases.slide_ids),
            "label": _pack_strings(cases.labels),
            "patient": _pack_strings(cases.patient_ids),
            "hospital": _pack_strings(cases.site_ids),
            "id_key": cases.identities.slide_keys,
            "patient_key": cases.identities.patient_keys,
            "hospital_key": hash_ids(cases.site_ids.tolist()),
            "code": code.transform(vectors).astype(np.float32),
            "sketch": fingerprints.sketches,
            "signature": fingerprints.signatures.astype(np.int16),
            "signature_scale": fingerprints.scales,
            "origin": np.full(len(cases), origins, np.uint8),
            "tile_count": np.zeros(len(cases), np.int32),
            "picture_count": np.zeros(len(cases), np.int32),
        }
        empty: ArrayDict = {
            "tile_code": np.empty((0, code.size), np.float16),
            "tile_place": np.empty((0, 3), np.int32),
            "picture": np.empty(0, np.uint8),
        }
        ragged_parts = [empty]
        for index in range(len(cases) if cases.features.has_tiles else 0):
            with cases.features.get_bag_file(index).open() as bag:
                part = empty | _encode_tiles(bag, code) | _pack_images(bag, code)
            for name, count_column in RAGGED_ARRAYS.items():
                arrays[count_column][index] = len(part[name])
            ragged_parts.append(part)
            on_progress(1)
        for name in RAGGED_ARRAYS:
            arrays[name] = np.concatenate([part[name] for part in ragged_parts])
        return cls.from_arrays(arrays)

    def get_strings(self, column: str, selector: Any = slice(None)) -> list[str]:
        """Decode the rows of one of `STRING_COLUMNS` that `selector` picks."""
        return unpack_strings(self[column][selector])

    def get_fingerprints(self) -> FingerprintColumns:
        return FingerprintColumns(self["sketch"], self["signature_scale"], self["signature"])

    def get_identities(self, mask: Mask) -> CaseIdentities:
        return CaseIdentities(self["id_key"][mask], self["patient_key"][mask], self.get_fingerprints().to_rows(mask))

    def with_strings(self, column: str, rows: Ints, values: Strings) -> CaseStore:
        """Return a copy whose label, patient or hospital `column` has the non-empty `values` at `rows`."""
        arrays = self.to_arrays()
        arrays[column], packed = _pad_strings([self[column], _pack_strings(values)])
        arrays[column][rows] = packed
        if (key_column := f"{column}_key") in arrays:
            arrays[key_column] = self[key_column].copy()
            arrays[key_column][rows] = hash_ids(values.tolist())
        return self.from_arrays(arrays)

    def find_rows(self, slide_ids: Sequence[str]) -> Ints:
        """Return the row of each of `slide_ids`, or -1."""
        keys = hash_strings(slide_ids)
        rows = np.flatnonzero(np.isin(self["id_key"], keys))
        row_by_key = dict(zip(self["id_key"][rows].tolist(), rows.tolist(), strict=True))
        return np.array([row_by_key.get(key, -1) for key in keys.tolist()], int)

    def get_origin_mask(self, origin: Origin) -> Mask:
        return np.asarray(self["origin"] == origin)

    def take(self, mask: Mask) -> CaseStore:
        """Return the cases of `mask`."""
        ragged_masks = {name: np.repeat(mask, self[count_column]) for name, count_column in RAGGED_ARRAYS.items()}
        return self.from_arrays({name: array[ragged_masks.get(name, mask)] for name, array in self.to_arrays().items()})

    def concatenate(self, other: CaseStore) -> CaseStore:
        """Return these cases followed by those of `other`."""
        arrays: ArrayDict = {}
        for name, array in self.to_arrays().items():
            parts = [array, other[name]]
            arrays[name] = np.concatenate(_pad_strings(parts) if name in STRING_COLUMNS else parts)
        return self.from_arrays(arrays)

    def read_images(self, row: int) -> CaseImages | None:
        """Return the images of the case at `row`, or None if it came without pixels."""
        start, byte_count = self["picture_count"][:row].sum(), self["picture_count"][row]
        if not byte_count:
            return None
        with np.load(io.BytesIO(self["picture"][start : start + byte_count].tobytes())) as stored:
            thumbnail, *tiles = (stored[f"arr_{index}"].tobytes() for index in range(len(stored) - 1))
            return CaseImages(thumbnail, tiles, stored["codes"])


def _pack_strings(strings: Strings) -> NDArray[np.uint8]:
    """Encode `strings` as zero-padded UTF-8: (strings, bytes)."""
    encoded = np.array([string.encode() for string in strings.tolist()], "S")
    return encoded.view(np.uint8).reshape(len(strings), encoded.itemsize)


def unpack_strings(packed: NDArray[np.uint8]) -> list[str]:
    """Invert `_pack_strings`."""
    return [value.decode() for value in packed.view(f"S{packed.shape[1]}").ravel().tolist()]


def _pad_strings(parts: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """Return copies of the packed strings in `parts`, all with the same byte count."""
    byte_count = max(part.shape[1] for part in parts)
    return [np.pad(part, ((0, 0), (0, byte_count - part.shape[1]))) for part in parts]


def _encode_tiles(bag: Bag, code: Code) -> ArrayDict:
    """Return the search codes of a seeded sample of tiles, with each tile's x, y and side."""
    layout = bag.get_tile_layout()
    if layout is None or code.size == bag.feature_count > MAX_FULL_TILE_FEATURES:
        return {}
    rng = create_rng(0, "archive", bag.tile_count)
    tile_indices = np.sort(rng.permutation(bag.tile_count)[:MAX_STORED_TILES])
    features = bag.read_rows(tile_indices)
    is_finite = np.isfinite(features).all(axis=1)
    codes = code.to_search_space(code.transform(np.nan_to_num(features, posinf=0, neginf=0)))
    squares = np.column_stack([layout.coords[tile_indices], np.full(len(tile_indices), layout.side)])
    return {
        "tile_code": codes[is_finite].clip(-FLOAT16_LIMIT, FLOAT16_LIMIT).astype(np.float16),
        "tile_place": np.rint(squares[is_finite]).astype(np.int32),
    }


def _pack_images(bag: Bag, code: Code) -> ArrayDict:
    """Return the bytes of an .npz file with a small thumbnail, the bag's tile images and their search codes."""
    images = bag.read_images()
    if images is None:
        return {}
    from PIL import Image

    thumbnail = Image.open(io.BytesIO(images.thumbnail))
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    thumbnail_buffer, npz_buffer = io.BytesIO(), io.BytesIO()
    thumbnail.save(thumbnail_buffer, "JPEG", quality=80)
    jpegs = [np.frombuffer(jpeg, np.uint8) for jpeg in (thumbnail_buffer.getvalue(), *images.tiles)]
    np.savez(npz_buffer, *jpegs, codes=code.to_search_space(code.transform(bag.read_rows(images.rows))))
    return {"picture": np.frombuffer(npz_buffer.getvalue(), np.uint8)}
