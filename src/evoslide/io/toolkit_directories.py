"""What a toolkit's directory names and JSON sidecars state about its feature files."""

import json
import re
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from evoslide.io.encoder_names import is_published_encoder
from evoslide.utils.errors import wrap_read_errors

_FEATURES_DIRECTORY = re.compile(r"(slide_)?features_(.+)")  # TRIDENT and torchmil
_STAMP_DIRECTORY = re.compile(r"(.+?)(-slide|-pat)?(-[0-9a-f]{8})?", re.DOTALL)
_TRIDENT_TILING_DIRECTORY = re.compile(r"(\d+(?:\.\d+)?)x_(\d+)px(?:_\d+px_overlap)?")
_TORCHMIL_TILING_DIRECTORY = re.compile(r"patches_(\d+)")


class FeatureSetName(NamedTuple):
    encoder: str
    level: str  # "tile", "slide" or "patient"


def parse_directory_name(name: str) -> FeatureSetName | None:
    """Return the feature set that a directory's `name` denotes, or None if it follows no toolkit's pattern."""
    if match := _FEATURES_DIRECTORY.fullmatch(name):
        return FeatureSetName(match[2], "slide" if match[1] else "tile")
    match = _STAMP_DIRECTORY.fullmatch(name)
    if match and (match[3] or is_published_encoder(match[1])):
        return FeatureSetName(match[1], {"-slide": "slide", "-pat": "patient"}.get(match[2], "tile"))
    return None


@lru_cache
def infer_spec_fields(directory: PurePath) -> dict[str, Any]:
    """Return the settings that the path `directory` states, under the keys of `FeatureSpec.to_json`.

    Outside a toolkit's own layout, only a published encoder's name counts: `features_train` names none.
    """
    fields: dict[str, Any] = {}
    parent = directory.parent
    if match := _TRIDENT_TILING_DIRECTORY.fullmatch(parent.name):
        fields = {"magnification": float(match[1]), "tile_px": int(match[2])}
    elif parent.name == "features" and (match := _TORCHMIL_TILING_DIRECTORY.fullmatch(parent.parent.name)):
        fields = {"tile_px": int(match[1])}
    name = parse_directory_name(directory.name)
    if name and (fields or is_published_encoder(name.encoder)):
        fields["encoder"] = name.encoder
    return fields


def read_sidecar(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    with wrap_read_errors(path, "It is damaged or incomplete: copy it again."):
        return dict(json.loads(path.read_bytes()))
