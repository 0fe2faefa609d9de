"""A slide's microns per pixel (mpp): the file's value if it is plausible, otherwise the user's."""

import math
from dataclasses import dataclass
from pathlib import Path

from evoslide.slides.reader import SlideReader
from evoslide.utils.errors import EvoslideError

MIN_MPP, MAX_MPP = 0.07, 10.0
PLACEHOLDER_MPPS = [25_400 / dpi for dpi in (1, 72, 96, 150, 300)]  # the default resolutions of image editors


@dataclass(frozen=True)
class ScaleOverride:
    """The scales that the user gave for a slide. Neither replaces a plausible scale in the file."""

    default_mpp: float | None = None  # from --slide-mpp: used if the file states no scale
    sheet_mpp: float | None = None  # from the sheet: also used if the file states an implausible scale

    @property
    def mpp(self) -> float | None:
        return self.sheet_mpp or self.default_mpp


@dataclass(frozen=True)
class SlideScale:
    mpp: float  # at level 0
    is_stated: bool  # whether it came from the file
    warnings: tuple[str, ...] = ()


def is_plausible(mpp: tuple[float, float] | None) -> bool:
    """Return whether a microscope could have the scale `mpp`."""
    return mpp is not None and MIN_MPP <= mpp[0] <= MAX_MPP


def resolve_scale(reader: SlideReader, override: ScaleOverride) -> SlideScale:
    """Return the scale to use for a slide. Raise `EvoslideError` if there is no plausible one."""
    x_mpp, y_mpp = reader.mpp or (0.0, 0.0)
    if is_plausible(reader.mpp):
        return SlideScale(x_mpp, is_stated=True, warnings=reader.warnings + _check_stated_scale(reader, x_mpp, y_mpp))

    is_missing = not x_mpp or any(math.isclose(x_mpp, placeholder, rel_tol=0.01) for placeholder in PLACEHOLDER_MPPS)
    mpp = override.mpp if is_missing else override.sheet_mpp
    if mpp is None:
        cause = f"states an implausible scale, {x_mpp:.4g} um/px" if x_mpp else "states no scale (mpp)"
        sources = "with --slide-mpp, or in a sheet's mpp column" if is_missing else "in a sheet's mpp column"
        raise EvoslideError(f"{reader.path} {cause}. Give its microns per pixel {sources}.")
    if not MIN_MPP <= mpp <= MAX_MPP:
        raise EvoslideError(f"{reader.path} was given an implausible scale, {mpp:g} um/px. Scanners give 0.1 to 2.")
    return SlideScale(mpp, is_stated=False, warnings=reader.warnings)


def require_square_pixels(path: Path, x_mpp: float, y_mpp: float) -> None:
    """Raise `EvoslideError` unless `x_mpp` and `y_mpp` are nearly equal."""
    if not math.isclose(x_mpp, y_mpp, rel_tol=0.03):
        raise EvoslideError(f"{path} has non-square pixels ({x_mpp:.3g} by {y_mpp:.3g} um). Export it again.")


def _check_stated_scale(reader: SlideReader, x_mpp: float, y_mpp: float) -> tuple[str, ...]:
    """Return the warnings about a plausible scale. Raise `EvoslideError` if the pixels are not square."""
    require_square_pixels(reader.path, x_mpp, y_mpp)
    power = reader.objective_power
    if power and not 0.7 < x_mpp * power / 10 < 1.4:  # 10x is nominally 1 um/px
        return (f"it states {power:g}x and {x_mpp:.3g} um/px; the um/px is used",)
    return ()
