"""The description of a slide file that every format fills from its own metadata: a list of `Scene`s."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evoslide.slides.reader import SlideReader

type Size = tuple[int, int]  # (width, height)

SIZE_TOLERANCE = 1.5  # pixels; writers round a level's size in either direction
RGB_INDICES = (0, 1, 2)
# Anchored at the end, because converters put the file's name first, and that may hold any word.
_ASSOCIATED_NAME = re.compile(
    r"(?<![a-z])(slide ?)?(label|barcode|macro|overview|thumbnail|preview|navigator)"
    r"([ _-]?(image|mask|map|scan))*([\W\d_]|(?<=\d)x)*$",
    re.I,
)
_FLUOROPHORE = re.compile(r"(?<![a-z])(dapi|hoechst|fitc|tritc|e?gfp|cy ?\d|af ?\d{3}|alexa|opal|texas ?red)", re.I)
_PRIMARY_NAMES = [re.compile(rf"(?<![a-z])({name}|{name[0]})(?![a-z])", re.I) for name in ("red", "green", "blue")]


@dataclass(frozen=True)
class Channel:
    """One channel that a file stores as grey values."""

    name: str = ""
    is_fluorescent: bool = False  # whether the metadata says so, other than by the name


@dataclass(frozen=True)
class Scene:
    """One image of a slide file, at one focal plane. Describing it reads no pixels.

    Attributes:
        create_reader: Called with the scene, returns its reader.
        level_sizes: The stored (width, height) of each level, largest first.
        stated_downsamples: For each level, the downsample that the file states, or None. It may be empty.
        mpp: (x, y) microns per pixel at level 0.
        objective_power: The nominal magnification.
        bounds: (x, y, width, height) of the scanned area at level 0.
        name: The file's name for the image.
        channels: The grey channels, or none if the file stores the pixels as colour.
        sample_type: The NumPy name of the type of one stored sample.
        stack: A key that the focal planes of one area share.
        may_be_plane: Whether the file leaves open if this is a focal plane of the preceding scene, or another area.
    """

    create_reader: Callable[[Scene], SlideReader]
    level_sizes: list[Size]
    stated_downsamples: Sequence[float | None] = ()
    mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    bounds: tuple[int, int, int, int] | None = None
    name: str = ""
    channels: Sequence[Channel] = ()
    sample_type: str = "uint8"
    stack: Hashable = None
    may_be_plane: bool = False

    @property
    def is_rgb8(self) -> bool:
        return not self.channels and self.sample_type == "uint8"

    def find_rgb_indices(self) -> tuple[int, ...] | None:
        """Return the indices of the red, green and blue channels, or None if the metadata rules out brightfield."""
        if not self.channels:
            return RGB_INDICES
        if any(channel.is_fluorescent or _FLUOROPHORE.search(channel.name) for channel in self.channels):
            return None
        names = [channel.name for channel in self.channels]
        matches = [index for primary in _PRIMARY_NAMES for index, name in enumerate(names) if primary.search(name)]
        if len(matches) == len(set(matches)) == 3:
            return tuple(matches)
        return RGB_INDICES if len(names) == 3 else None

    def compute_downsamples(self) -> list[float]:
        """Return the size of each level's pixels in level-0 pixels."""
        stated_downsamples = self.stated_downsamples or [None] * len(self.level_sizes)
        return [
            resolve_downsample(self.level_sizes[0], size, stated)
            for size, stated in zip(self.level_sizes, stated_downsamples, strict=True)
        ]


def is_associated_name(name: str, allow_prefix: bool = True) -> bool:
    """Return whether `name` is that of a label, an overview or a similar photograph of the glass."""
    return bool(_ASSOCIATED_NAME.search(name) if allow_prefix else _ASSOCIATED_NAME.match(name))


def compute_size_ratio(base_size: Size, size: Size) -> float:
    """Return the mean of the width ratio and the height ratio, which is OpenSlide's definition of a downsample."""
    return (base_size[0] / size[0] + base_size[1] / size[1]) / 2


def is_reduced_size(base_size: Size, size: Size, downsample: float) -> bool:
    """Return whether `size` is `base_size` divided by `downsample`, apart from rounding."""
    return all(abs(base / downsample - length) <= SIZE_TOLERANCE for base, length in zip(base_size, size, strict=True))


def resolve_downsample(base_size: Size, size: Size, stated: float | None) -> float:
    """Return a level's downsample: `stated` if padding makes the sizes contradict it, and otherwise the size ratio."""
    ratio = compute_size_ratio(base_size, size)
    # Some writers repeat level 0's spacing on every level, or leave a printer's default there.
    if stated is None or not (stated > 1.05 and 0.8 < stated / ratio < 8):
        return ratio
    if math.isclose(stated, round(stated), rel_tol=0.02):
        stated = float(round(stated))
    has_rounded_spacing = math.isclose(stated, ratio, rel_tol=0.1) and not stated.is_integer()
    is_unpadded = is_reduced_size(base_size, size, round(ratio) if has_rounded_spacing else stated)
    return ratio if is_unpadded else stated
