"""Choosing one set of feature files in a toolkit's output, which also holds labels, coordinates and other sets."""

from collections import defaultdict
from pathlib import Path

from evoslide.data.ids import strip_suffix
from evoslide.io import slide2vec_dialect
from evoslide.io.encoder_names import is_same_encoder, normalize_encoder_name
from evoslide.io.toolkit_directories import FeatureSetName, parse_directory_name
from evoslide.utils.errors import EvoslideError, format_list

_COORDINATES_REASON = "tile coordinates without features"
_REASONS_BY_DIRECTORY = {  # torchmil's, and slide2vec's
    "coords": _COORDINATES_REASON,
    **dict.fromkeys(["labels", "patch_labels", "inst_labels"], "labels without features"),
    "slide_latents": "a toolkit's auxiliary output",
}


def get_exclusion_reason(source: Path, path: Path) -> str | None:
    """Return why `path`, a file below `source` with a feature file's suffix, holds no features; None if it may."""
    if path.parent != source and path.parent.name in _REASONS_BY_DIRECTORY:
        return _REASONS_BY_DIRECTORY[path.parent.name]
    if path.name.endswith((".index.npy", ".index.npz", ".coordinates.npz")) or _is_tiling_output(path):
        return _COORDINATES_REASON
    if path.suffix.lower() == ".npz" and not path.with_suffix(".meta.json").exists():  # slide2vec's have one
        return "not a slide or a feature file"
    return None


def _is_tiling_output(path: Path) -> bool:
    is_named_patches = "patches" in (path.parent.name, path.stem.rpartition("_")[2])
    if not is_named_patches or path.suffix != ".h5":
        return False
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            return "features" not in file and "feats" not in file
    except OSError:
        return False


def select_feature_set(source: Path, paths: list[Path], encoder: str | None) -> list[Path]:
    """Return `paths` if they form one feature set, and otherwise those in the directories of `encoder`.

    One set may span several directories, as long as no slide is in two of them.
    """
    paths_by_parent = defaultdict(list)
    for path in paths:
        paths_by_parent[path.parent].append(path)
    names: dict[Path, FeatureSetName] = {}
    paths_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for parent, children in paths_by_parent.items():
        for directory in (parent, *parent.parents):
            if source in directory.parents and (name := _read_set_name(directory, children[0])):
                names[directory] = name
                paths_by_directory[directory] += children
                break

    directories = list(names)
    if len({(normalize_encoder_name(name.encoder), name.level) for name in names.values()}) > 1:
        directories = _match_directories(names, encoder) if encoder else []
        paths = [path for directory in directories for path in paths_by_directory[directory]]
    if not paths or _has_shared_slides([paths_by_directory[directory] for directory in directories]):
        listing = format_list(directory.relative_to(source) for directory in directories or names)
        cause = f"no features of {encoder}, only" if encoder and not paths else "several sets of features:"
        raise EvoslideError(f"{source} contains {cause} {listing}. Pass one of those directories.")
    return paths


def _read_set_name(directory: Path, example_path: Path) -> FeatureSetName | None:
    """Return the feature set of `directory`, if it is a toolkit's. `example_path` is one of its files."""
    if level := slide2vec_dialect.LEVELS_BY_DIRECTORY.get(directory.name):
        metadata = slide2vec_dialect.read_metadata(example_path)
        return FeatureSetName((metadata and slide2vec_dialect.get_encoder_name(metadata)) or directory.name, level)
    return parse_directory_name(directory.name)


def _match_directories(names: dict[Path, FeatureSetName], encoder: str) -> list[Path]:
    """Return the directories of `encoder`: its tile features if it has any, unless it starts with `slide_`."""
    levels = ["slide"] if encoder.startswith("slide_") else ["tile", "slide", "patient"]
    matches = [path for path, name in names.items() if is_same_encoder(name.encoder, encoder.removeprefix("slide_"))]
    matches_by_level = ([path for path in matches if names[path].level == level] for level in levels)
    return next(filter(None, matches_by_level), [])


def _has_shared_slides(path_groups: list[list[Path]]) -> bool:
    if len(path_groups) < 2:
        return False
    id_sets = [{strip_suffix(path.name) for path in paths} for paths in path_groups]
    return len(set().union(*id_sets)) < sum(map(len, id_sets))
