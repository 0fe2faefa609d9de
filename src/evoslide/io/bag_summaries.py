"""Each bag's mean vector and extraction settings, cached between runs."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evoslide import progress
from evoslide.io.bag_file import BagFile
from evoslide.io.feature_spec import FeatureSpec
from evoslide.utils.arrays import Floats
from evoslide.utils.cache import get_cache_path, load_cache, save_cache
from evoslide.utils.errors import EvoslideError
from evoslide.utils.files import get_cache_directory
from evoslide.utils.seeds import compute_digest

_MIN_BAGS_TO_CACHE = 8


@dataclass(frozen=True)
class BagSummary:
    """The result of one pass over a bag.

    Attributes:
        mean: Shape (features,). The mean of the finite tiles.
        spec: The extraction settings.
        tile_count: The number of finite tiles.
        dropped_tile_count: The number of tiles with NaN or infinite values.
        has_ink: Whether tiles were excluded because of pen ink.
        cache_key: A digest that changes whenever the file does.
    """

    mean: Floats
    spec: FeatureSpec
    tile_count: int
    dropped_tile_count: int
    has_ink: bool
    cache_key: str


def summarize_bags(files: Sequence[BagFile]) -> list[BagSummary | EvoslideError]:
    """Return, for each of `files`, its summary or the error that reading it raised.

    Unchanged files are not read again. The cache is keyed by digests, so it contains no file names.
    """
    cache_path = _get_summary_cache_path(files)
    summaries = _load_summaries(cache_path) if cache_path else {}
    cached_count = len(summaries)
    results: list[BagSummary | EvoslideError] = []
    with progress.track_progress("Reading bags", len(files) - 1) as on_progress:  # no progress bar for one file
        for file in files:
            try:
                cache_key = _compute_cache_key(file)
                if cache_key not in summaries:
                    summaries[cache_key] = _summarize_bag(file, cache_key)
                results.append(summaries[cache_key])
            except EvoslideError as error:
                results.append(error)
            except OSError as error:
                results.append(EvoslideError(f"{file.path} cannot be opened ({error.strerror}). Check the path."))
            on_progress(1)
    if cache_path and len(summaries) > cached_count:
        with suppress(OSError):  # the cache is optional, so a full disk is not an error
            _save_summaries(cache_path, [result for result in results if isinstance(result, BagSummary)])
    return results


def _summarize_bag(file: BagFile, cache_key: str) -> BagSummary:
    with file.open() as bag:
        mean, finite_count = bag.compute_mean()
        return BagSummary(mean, bag.spec, finite_count, bag.tile_count - finite_count, bag.has_ink, cache_key)


def _compute_cache_key(file: BagFile) -> str:
    """Hash the path, the encoder, and the size and timestamps of the file or of each member of a Zarr store."""
    paths = sorted(file.path.rglob("*")) if file.path.suffix == ".zarr" else [file.path]
    stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)]
    return compute_digest(str(file.path.absolute()), file.encoder, stats)[:32]


def _get_summary_cache_path(files: Sequence[BagFile]) -> Path | None:
    """Return the cache entry for the first file's directory, or None if `files` are not to be cached."""
    if len(files) < _MIN_BAGS_TO_CACHE:
        return None
    cache_directory = get_cache_directory("means-2")
    if cache_directory is None:
        return None
    return get_cache_path(cache_directory, [str(files[0].path.absolute().parent)])


def _save_summaries(cache_path: Path, summaries: list[BagSummary]) -> None:
    """Store the concatenated means, and a JSON index with the distinct specs and one row per bag."""
    spec_indices: dict[FeatureSpec, int] = {}
    rows = []
    for summary in summaries:
        spec_index = spec_indices.setdefault(summary.spec, len(spec_indices))
        rows.append((summary.cache_key, spec_index, summary.tile_count, summary.dropped_tile_count, summary.has_ink))
    index = json.dumps({"recipes": [spec.to_json() for spec in spec_indices], "rows": rows})
    means = np.concatenate([summary.mean for summary in summaries])
    save_cache(cache_path, {"means": means, "index": np.array(index.encode())})


def _load_summaries(cache_path: Path) -> dict[str, BagSummary]:
    """Invert `_save_summaries`. The result is keyed by `cache_key`, and is empty on a cache miss."""
    arrays = load_cache(cache_path)
    if arrays is None:
        return {}
    means = arrays["means"]
    index = json.loads(arrays["index"].item())
    specs = [FeatureSpec.from_json(fields) for fields in index["recipes"]]
    summaries = {}
    start = 0
    for cache_key, spec_index, finite_count, dropped_count, has_ink in index["rows"]:
        spec = specs[spec_index]
        end = start + spec.feature_count
        summaries[cache_key] = BagSummary(means[start:end], spec, finite_count, dropped_count, has_ink, cache_key)
        start = end
    return summaries
