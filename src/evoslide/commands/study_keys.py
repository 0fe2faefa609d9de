"""The digests in study.json, which decide whether an output directory holds the same study."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from evoslide.data.case_table import CaseTable
from evoslide.data.loader import CaseLoader
from evoslide.evaluation.schemes import Scheme
from evoslide.training.options import TrainingOptions
from evoslide.utils.seeds import compute_digest


def compute_settings_key(options: TrainingOptions, seed: int, variant: bool) -> str:
    """Digest `options`, with files by their contents. `variant` is the command's one further setting."""

    def digest_contents(path: Path) -> list[str]:
        paths = sorted(path.glob("*json")) if path.is_dir() else [path]
        return [compute_digest(file.name, file.read_bytes()) for file in paths]

    return compute_digest(options.to_json(digest_contents), seed, variant)


def pack_strings(*columns: np.ndarray) -> np.ndarray:
    """Return a table (rows, columns) of the narrowest string type, since an array's digest includes its type."""
    return np.array([column.tolist() for column in columns], str).T


def compute_slides_key(loader: CaseLoader, default_mpp: float | None) -> str | None:
    """Digest the image files of `loader` and their given scales, or return None if it holds features.

    It detects other inputs before any slide is extracted into an existing study.
    """
    if not loader.source.has_slides:
        return None
    from evoslide.extraction.cache import compute_file_digest

    paths, slide_mpps, parts = loader.source.discovered.files, loader.slide_mpps, []
    for slide_id in loader.slide_ids:
        with suppress(KeyError, OSError):  # such a slide fails later, with its reason
            parts.append((slide_id, compute_file_digest(paths[slide_id]), slide_mpps.get(slide_id, default_mpp)))
    return compute_digest(parts)


def compute_inputs_key(cases: CaseTable, schemes: Mapping[str, Sequence[Scheme]]) -> str:
    """Digest the metadata and features of `cases`, and each organ's splits."""
    metadata = pack_strings(cases.slide_ids, cases.labels, cases.patient_ids, cases.site_ids, cases.organs)
    features = cases.features
    tile_counts = [] if features.tile_counts is None else features.tile_counts.tolist()
    split_parts = [
        part
        for organ_schemes in schemes.values()
        for scheme in organ_schemes
        for split in scheme.splits
        for part in (split.name, split.train_mask, split.validation_mask, split.test_mask)
    ]
    return compute_digest(
        metadata, features.means, tile_counts, features.spec.to_json(), *split_parts, *features.feature_names
    )
