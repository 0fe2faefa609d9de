"""Deciding whether an existing bag is still valid for its slide and the extraction settings."""

from pathlib import Path

import h5py
import numpy as np

from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.slide_record import SlideRecord
from evoslide.io import bag_format
from evoslide.io.feature_spec import FeatureSpec
from evoslide.slides.companions import list_companion_files
from evoslide.slides.scale import ScaleOverride
from evoslide.utils.errors import EvoslideError
from evoslide.utils.seeds import compute_digest

MAX_SAMPLE_COUNT = 32
SAMPLE_BYTES = 2**16


def compute_file_digest(path: Path) -> str:
    """Return a digest of a file's size and sampled contents. Dates are excluded, so a moved file keeps its digest."""
    size = path.stat().st_size
    sample_count = min(MAX_SAMPLE_COUNT, 2 + size // SAMPLE_BYTES)
    samples = []
    with path.open("rb") as file:
        for offset in np.linspace(0, max(0, size - SAMPLE_BYTES), sample_count).astype(int):
            file.seek(offset)
            samples.append(np.frombuffer(file.read(SAMPLE_BYTES), np.uint8))
    companion_sizes = sorted(companion.stat().st_size for companion in list_companion_files(path))
    return compute_digest(size, *samples, companion_sizes)


def compute_path_digest(path: Path) -> str:
    """Return a digest of a file's location, by which a bag recognises its slide without revealing the path."""
    return compute_digest(str(path.parent.resolve() / path.name))[:32]


def compute_bag_key(spec: FeatureSpec, config: ExtractionConfig, slide_path: Path, mask: str | Path) -> str:
    """Return the cache key that a bag stores. `mask` is a mask's name, or the slide's annotation file."""
    mask_key = mask if isinstance(mask, str) else compute_file_digest(mask)
    return compute_digest(spec.to_json(), (mask_key, config.max_tiles, config.views), compute_file_digest(slide_path))


def load_valid_record(bag_path: Path, key: str, override: ScaleOverride) -> SlideRecord | None:
    """Return the slide record of the bag at `bag_path`, or None if the bag is missing or out of date.

    Raise `EvoslideError` if the file is not one of evoslide's bags, so that it is not overwritten.
    """
    if not bag_path.exists():
        return None
    try:
        with h5py.File(bag_path, "r", locking=False) as file:
            record = SlideRecord.from_json(bag_format.read_header(file, bag_path)["slide"])
    except (OSError, KeyError) as error:
        raise EvoslideError(
            f"{bag_path} is in the way: evoslide did not write it, or it is damaged. Move it, "
            "or give -o another directory."
        ) from error
    has_same_scale = record.is_mpp_stated or override.mpp in (None, record.mpp)
    return record if record.cache_key == key and has_same_scale else None
