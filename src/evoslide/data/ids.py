"""Slide ids: deriving them from file names, and matching a sheet's ids to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from difflib import get_close_matches
from itertools import accumulate

from evoslide.slides.formats import list_slide_suffixes

SLIDE_SUFFIXES = list_slide_suffixes()
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
FEATURE_SUFFIXES = (".h5", ".hdf5", ".zarr", ".h5ad", ".npy", ".pt", ".pth", ".npz")  # in order of preference
_BIOFORMATS_HINT = "Convert it to OME-TIFF with bioformats2raw and raw2ometiff --rgb."
CONVERSION_HINTS = {  # unsupported slide formats, by suffix
    ".lif": _BIOFORMATS_HINT,
    ".nd2": _BIOFORMATS_HINT,
    ".jp2": "Convert it to a tiled TIFF with vips tiffsave --tile --pyramid.",
    ".i2syntax": "Export it as a TIFF from the scanner's software.",
    ".kfb": "Export it as an SVS from the scanner's software.",
    ".sdpc": "Export it as an SVS from the scanner's software.",
}
_ALL_SUFFIXES = (*SLIDE_SUFFIXES, *IMAGE_SUFFIXES, *FEATURE_SUFFIXES, *CONVERSION_HINTS)
_SUFFIX_PATTERN = re.compile(rf"((\.ome)?({'|'.join(map(re.escape, _ALL_SUFFIXES))}))+$", re.IGNORECASE)
_TCGA_PATIENT_PATTERN = re.compile(r"TCGA-\w\w-\w{4}(?![A-Z0-9])", re.IGNORECASE)
# The patient, then optionally the sample type, the vial, the portion and the slide.
_TCGA_BARCODE_PATTERN = re.compile(r"(TCGA-\w\w-\w{4})(?:(-\d\d)([A-Z])?(-\w\w\w?)?(-[A-Z0-9]+)?)?(?![A-Z0-9])")
_TCGA_NORMAL_SAMPLE_PATTERN = re.compile(r"-1\d")
_NUMBER_PATTERN = re.compile(r"\d+(\.\d*)?([eE][+-]?\d{1,3})?")
_ACCESSION_NUMBER_PATTERN = re.compile(r"[^/\\]*\d[/\\]\d+")

# Fuzzy matching is slow, so its inputs are truncated.
_MAX_FUZZY_NAMES = 50
_MAX_FUZZY_CANDIDATES = 500
_MAX_FUZZY_NAME_LENGTH = 200
_MIN_FUZZY_SIMILARITY = 0.75


def strip_suffix(name: str) -> str:
    """Remove surrounding whitespace and any slide, image or feature suffixes from `name`, and normalise it to NFC."""
    return unicodedata.normalize("NFC", _SUFFIX_PATTERN.sub("", name.strip()) or name)


def get_base_name(name: str) -> str:
    """Remove the directories, in POSIX or Windows style, and the file suffixes from `name`."""
    components = re.split(r"[/\\]", name.rstrip("/\\"))
    return strip_suffix(components[-1])


def parse_barcode_patient(slide_id: str) -> str:
    """Return the upper-case TCGA patient barcode with which the base name of `slide_id` starts, or ""."""
    if "tcga" not in slide_id.casefold():
        return ""
    match = _TCGA_PATIENT_PATTERN.match(get_base_name(slide_id))
    return match[0].upper() if match else ""


def match_ids(names: Sequence[str], slide_ids: Sequence[str]) -> list[int]:
    """Return, for each of `names`, the index of its unique match in `slide_ids`, or -1.

    Names are compared exactly, then without file suffixes, then without directories, then without letter case.
    Each pass considers only unmatched names, and the last two also consider only unmatched slides.
    """
    exact_indices = {slide_id: index for index, slide_id in enumerate(slide_ids)}
    matches = [exact_indices.get(name, -1) for name in names]
    for normalize in (strip_suffix, get_base_name, _casefold_base_name):
        if -1 not in matches:
            break
        excluded_indices = set() if normalize is strip_suffix else set(matches)
        indices_by_key = defaultdict(list)
        for index, slide_id in enumerate(slide_ids):
            if index not in excluded_indices:
                indices_by_key[normalize(slide_id)].append(index)
        for row, name in enumerate(names):
            if matches[row] >= 0 or _is_accession_number(name):
                continue
            candidates = indices_by_key.get(normalize(name), [])
            if len(candidates) == 1:
                matches[row] = candidates[0]
    return matches


def match_barcodes(names: Iterable[str], slide_ids: Sequence[str], candidates: Iterable[int]) -> dict[str, list[int]]:
    """Map each of `names` that is a TCGA patient, sample or slide barcode, in upper case, to its slides' indices.

    Only the indices `candidates` of `slide_ids` are considered, and each goes to the longest barcode that it starts
    with. A patient's row describes the tumour, so it is not matched to a slide of normal tissue.
    """
    barcodes = {name.upper() for name in names}
    indices_by_barcode = defaultdict(list)
    for index in candidates:
        if match := _TCGA_BARCODE_PATTERN.match(get_base_name(slide_ids[index]).upper()):
            prefixes = list(accumulate(filter(None, match.groups())))
            if _TCGA_NORMAL_SAMPLE_PATTERN.fullmatch(match[2] or ""):
                del prefixes[0]
            if listed := [prefix for prefix in prefixes if prefix in barcodes]:
                indices_by_barcode[listed[-1]].append(index)
    return indices_by_barcode


def match_coerced_numbers(names: Sequence[str], slide_ids: Sequence[str]) -> list[int]:
    """Return, for each of `names`, the index of the only one of `slide_ids` that is the same number, or -1.

    This suits a list that a program derived from `slide_ids`, and in which 1012 may have become 1012.0.
    """
    indices_by_number = defaultdict(list)
    for index, slide_id in enumerate(map(get_base_name, slide_ids)):
        if _NUMBER_PATTERN.fullmatch(slide_id):
            indices_by_number[Decimal(slide_id)].append(index)
    matches = [indices_by_number[Decimal(name)] if _NUMBER_PATTERN.fullmatch(name) else [] for name in names]
    return [indices[0] if len(indices) == 1 else -1 for indices in matches]


def suggest_matches(names: Iterable[str], slide_ids: Sequence[str]) -> dict[str, str]:
    """Map each of the unmatched `names` to a similar id in `slide_ids`, where there is one.

    The suggestions are for messages only, and are never used to join rows to files.
    """
    ids_by_key = {}
    for slide_id in slide_ids:
        for variant in (slide_id.partition(".")[0], slide_id):
            ids_by_key[_get_approximate_key(variant)] = slide_id
    fuzzy_candidates = slide_ids[:_MAX_FUZZY_CANDIDATES]
    suggestions = {}
    for row, name in enumerate(names):
        key = _get_approximate_key(name)
        if key in ids_by_key:
            suggestions[name] = ids_by_key[key]
        elif row < _MAX_FUZZY_NAMES:
            closest = get_close_matches(name[:_MAX_FUZZY_NAME_LENGTH], fuzzy_candidates, 1, _MIN_FUZZY_SIMILARITY)
            if closest:
                suggestions[name] = closest[0]
    return suggestions


def _casefold_base_name(name: str) -> str:
    return get_base_name(name).casefold()


def _is_accession_number(name: str) -> bool:
    """Return whether `name` looks like 12/345, whose slash is not a path separator."""
    return bool(_ACCESSION_NUMBER_PATTERN.fullmatch(name)) and not _SUFFIX_PATTERN.search(name)


def _get_approximate_key(name: str) -> str:
    """Normalise `name` so that letter case, punctuation, leading zeros and number formatting do not matter."""
    name = _casefold_base_name(name)
    try:
        return repr(float(name))  # a spreadsheet converts 007 to 7, and 1E5 to 100000
    except ValueError:
        return re.sub(r"[\W_]+|(?<!\d)0+(?=\d)", "", name)
