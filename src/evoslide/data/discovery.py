"""Finding the slides or feature files in a directory, and recording why each other file is ignored."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from evoslide.data.feature_discovery import get_exclusion_reason, select_feature_set
from evoslide.data.ids import CONVERSION_HINTS, FEATURE_SUFFIXES, IMAGE_SUFFIXES, SLIDE_SUFFIXES, strip_suffix
from evoslide.slides.companions import get_data_directory, is_dicom_slide
from evoslide.utils import limits
from evoslide.utils.errors import EvoslideError, format_list

STUDY_MANIFEST = "study.json"

# Toolkits write previews and masks to these directories.
_AUXILIARY_DIRECTORIES = {"thumbnails", "contours", "contours_geojson", "visualization", "masks", "stitches"}
_CLAM_FORMAT_DIRECTORIES = {"h5_files", "pt_files"}  # the same features in two formats
_OFTEN_CONVERTED_SUFFIXES = {".czi", ".isyntax", ".qptiff", ".vsi"}  # a converted copy beside these is preferred
_SURROGATE = re.compile("[\ud800-\udfff]")  # Python decodes invalid UTF-8 in a path to surrogates


@dataclass
class DiscoveredFiles:
    """The result of `discover_files`. Its reasons are written to the `detail` column of cohort.csv.

    Attributes:
        files: The path of each usable file, by slide id.
        are_slides: Whether `files` are slides rather than feature files.
        unreadable: The path and the reason for each slide in an unsupported format, by slide id.
        ignored: The reason for ignoring each other file, by path.
    """

    files: dict[str, Path] = field(default_factory=dict)
    are_slides: bool = False
    unreadable: dict[str, tuple[Path, str]] = field(default_factory=dict)
    ignored: dict[Path, str] = field(default_factory=dict)


@dataclass
class _ClassifiedFiles:
    """Paths grouped by file type, before slide ids are assigned."""

    features: list[Path] = field(default_factory=list)
    slides: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    ignored: dict[Path, str] = field(default_factory=dict)


def discover_files(
    source: Path, *, only_slides: bool = False, encoder: str | None = None, excluded_directory: Path | None = None
) -> DiscoveredFiles:
    """Find the feature files in `source` or, if there are none, its slides.

    Args:
        source: One file, or a directory to search recursively.
        only_slides: Whether to ignore feature files.
        encoder: The encoder to use, if a toolkit's output has a directory for each of several.
        excluded_directory: A subdirectory to exclude, normally the output directory.

    Raises:
        EvoslideError: If there is no supported file, or if the choice of files is ambiguous.
    """
    if not source.exists():
        raise EvoslideError(f"{source} was not found. Check the path.")
    classified = _classify_files(source, only_slides, excluded_directory)
    result = DiscoveredFiles(ignored=classified.ignored)
    slide_ids = {strip_suffix(path.name) for path in classified.slides}
    if classified.features:
        _require_features_for_slides(source, slide_ids, classified.features)
        result.ignored |= dict.fromkeys(classified.slides, "its feature file is used")
        result.ignored |= dict.fromkeys(classified.images, "an image")
        _add_feature_files(result, source, classified.features, encoder)
    else:
        previews = {path for path in classified.images if _is_slide_preview(path, slide_ids)}
        result.ignored |= dict.fromkeys(previews, "an associated image of a slide")
        standalone_images = [path for path in classified.images if path not in previews]
        _add_slides(result, source, classified.slides + standalone_images)
    if not result.files and not result.unreadable:
        expected = "slides" if only_slides else "slides, feature files or table of vectors"
        raise EvoslideError(f"{source} contains no {expected} in a supported format. See docs/formats.md for the list.")
    return result


def _classify_files(source: Path, only_slides: bool, excluded_directory: Path | None) -> _ClassifiedFiles:
    is_directory = source.is_dir() and source.suffix != ".zarr"
    # The traversal skips the excluded directory because it counts as already visited.
    visited = {os.path.realpath(excluded_directory)} - {os.path.realpath(source)} if excluded_directory else set()
    paths = _walk_files(source, visited) if is_directory else [source]
    result = _ClassifiedFiles()
    for count, path in enumerate(paths):
        limits.require_within(source, count, 2 * limits.MAX_SLIDES, "files or more", "Pass a smaller directory.")
        suffix = path.suffix.lower()
        if _SURROGATE.search(str(path)):
            raise EvoslideError(f"The name of {path} is not valid UTF-8. Rename it.")
        if path.name.startswith("."):
            if path.name.startswith("._"):
                result.ignored[path] = "a macOS resource file"
        elif is_directory and path.parent != source and path.parent.name in _AUXILIARY_DIRECTORIES:
            result.ignored[path] = "a toolkit's auxiliary output"
        elif suffix in FEATURE_SUFFIXES and not only_slides:
            if is_directory and (reason := get_exclusion_reason(source, path)):
                result.ignored[path] = reason
            else:
                result.features.append(path)
        elif suffix in SLIDE_SUFFIXES or suffix in CONVERSION_HINTS:
            result.slides.append(path)
        elif suffix in IMAGE_SUFFIXES:
            result.images.append(path)
        elif is_dicom_slide(path):
            result.slides.append(path)
        else:
            result.ignored[path] = "not a slide" if only_slides else "not a slide or a feature file"
    return result


def _walk_files(directory: Path, visited: set[str]) -> Iterator[Path]:
    """Yield the files under `directory` in name order, treating a Zarr store as one file.

    Symbolic links are followed; `visited` collects real paths, so that each directory is listed once. Hidden
    directories, slides' data directories and study directories are skipped.
    """
    real_path = os.path.realpath(directory)
    if real_path in visited:
        return
    visited.add(real_path)
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    data_directories = (get_data_directory(Path(entry.name)) for entry in entries)
    data_names = {data_directory.name.casefold() for data_directory in data_directories if data_directory}
    for entry in entries:
        path = directory / entry.name
        if not entry.is_dir() or entry.name.endswith(".zarr"):
            yield path
            continue
        is_slide_data = entry.name.casefold() in data_names
        if not (entry.name.startswith(".") or is_slide_data or (path / STUDY_MANIFEST).exists()):
            yield from _walk_files(path, visited)


def _is_slide_preview(image: Path, slide_ids: set[str]) -> bool:
    """Return whether `image` is named after one of `slide_ids`, as a thumbnail, label or macro image is."""
    name = strip_suffix(image.name)
    prefixes = (name[: separator.start()] for separator in re.finditer(r"[_.\- (]", name))
    return name in slide_ids or any(prefix in slide_ids for prefix in prefixes)


def _require_features_for_slides(source: Path, slide_ids: set[str], feature_paths: list[Path]) -> None:
    unmatched_ids = slide_ids - {strip_suffix(path.name) for path in feature_paths}
    if unmatched_ids:
        raise EvoslideError(
            f"{source} contains both feature files ({feature_paths[0].name}) and slides without one "
            f"({format_list(sorted(unmatched_ids))}). Pass a directory of only slides or only feature files."
        )


def _add_feature_files(result: DiscoveredFiles, source: Path, paths: list[Path], encoder: str | None) -> None:
    """Add one of `paths` per slide id to `result`, preferring formats in the order of `FEATURE_SUFFIXES`."""
    selected_paths = select_feature_set(source, paths, encoder)
    result.ignored |= dict.fromkeys(set(paths) - set(selected_paths), "another encoder's features")
    for slide_id, candidates in _group_by(selected_paths, lambda path: strip_suffix(path.name)).items():
        if len(candidates) > 1:
            candidates.sort(key=lambda path: FEATURE_SUFFIXES.index(path.suffix.lower()))
            directories = {_get_feature_directory(path) for path in candidates}
            if len(directories) > 1 or candidates[0].suffix.lower() == candidates[1].suffix.lower():
                raise _create_collision_error(slide_id, candidates)
            result.ignored |= dict.fromkeys(candidates[1:], f"the same slide as {candidates[0].name}")
        result.files[slide_id] = candidates[0]


def _get_feature_directory(path: Path) -> Path:
    """Return the directory of `path`, treating CLAM's per-format directories as their parent."""
    return path.parent.parent if path.parent.name in _CLAM_FORMAT_DIRECTORIES else path.parent


def _add_slides(result: DiscoveredFiles, source: Path, paths: list[Path]) -> None:
    """Add one of `paths` per case-insensitive slide id to `result`, preferring a supported format."""
    result.are_slides = True
    other_suffixes = {*SLIDE_SUFFIXES, *IMAGE_SUFFIXES, *CONVERSION_HINTS} - {".dcm"}
    slides = [(strip_suffix(path.name), path) for path in paths if path.suffix.lower() in other_suffixes]
    dicom_paths = [path for path in paths if path.suffix.lower() not in other_suffixes]
    for slide_id, members in _group_dicom_slides(source, dicom_paths):
        slides.append((slide_id, members[0]))
        result.ignored |= dict.fromkeys(members[1:], f"part of the DICOM slide {slide_id}")

    for candidates in _group_by(slides, lambda slide: slide[0].casefold()).values():
        readable = [(slide_id, path) for slide_id, path in candidates if path.suffix.lower() not in CONVERSION_HINTS]
        readable = [slide for slide in readable if slide[1].suffix.lower() not in _OFTEN_CONVERTED_SUFFIXES] or readable
        if len(readable) > 1:
            raise _create_collision_error(readable[0][0], [path for _, path in readable])
        if readable:
            slide_id, path = readable[0]
            result.files[slide_id] = path
            result.ignored |= {other: "its converted copy is used" for _, other in candidates if other != path}
        else:
            slide_id, path = candidates[0]
            reason = f"{path} is in a format that evoslide cannot read. {CONVERSION_HINTS[path.suffix.lower()]}"
            result.unreadable[slide_id] = path, reason


def _group_dicom_slides(source: Path, paths: list[Path]) -> Iterator[tuple[str, list[Path]]]:
    """Yield the id and files of each DICOM slide, which is a series with one file per pyramid level.

    The only series in a directory is named after the directory, unless it is a single file directly in `source`.
    Any other series is named after its first file.
    """
    for directory, files in _group_by(paths, lambda path: path.parent).items():
        all_series = list(_group_by(files, _read_series_uid).values()) if len(files) > 1 else [files]
        use_directory_name = len(all_series) == 1 and source.is_dir() and (directory != source or len(files) > 1)
        for members in all_series:
            slide_id = directory.resolve().name if use_directory_name else strip_suffix(members[0].name)
            yield slide_id, members


def _read_series_uid(path: Path) -> str:
    import pydicom

    try:
        return str(pydicom.dcmread(path, stop_before_pixels=True).SeriesInstanceUID)
    except Exception:  # treat a corrupt file as a separate slide, whose error is reported when it is opened
        return str(path)


def _group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _create_collision_error(slide_id: str, paths: list[Path]) -> EvoslideError:
    return EvoslideError(
        f"Several files have the slide id {slide_id}: {format_list(paths)}. "
        "Rename one, or pass a directory that contains only one."
    )
