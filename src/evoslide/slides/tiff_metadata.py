"""Names, scales and channels, as each TIFF dialect states them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from evoslide.slides.description import Channel, Size, is_associated_name
from evoslide.slides.scale import is_plausible

MICRONS_PER_UNIT = {
    **dict.fromkeys(["um", "µm", "μm", r"\u00b5m", "micron", "micrometer", "micrometre"], 1.0),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
    **{"pm": 1e-6, "å": 1e-4, "cm": 1e4, "m": 1e6, "in": 25_400.0, "inch": 25_400.0},
}
MICRONS_PER_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # by the ResolutionUnit tag
OME_PRIMARY_COLOURS = {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}
_NUMBER = r"(\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_DESCRIPTION_MPP = re.compile(rf"(?:(?:^|[|;\n])\s*MPP\s*[=:]\s*|<PixelSizeMicrons>){_NUMBER}", re.IGNORECASE)
_DESCRIPTION_POWER = re.compile(rf"\|\s*AppMag\s*=\s*{_NUMBER}")
_APERIO_ASSOCIATED_NAME = re.compile(r"^(label|macro)\b", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class ImageMetadata:
    """What a file states about one image. `channels` applies only if the pixels are stored as grey."""

    name: str = ""
    mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    channels: tuple[Channel, ...] = ()
    size: Size | None = None


def read_page_metadata(pages: list[Any]) -> ImageMetadata:
    """Return what the tags of `pages`, the channels of one image, state."""
    page = pages[0]
    mpp = read_resolution_mpp(page)
    if (stated := _search_number(_DESCRIPTION_MPP, page.description)) and (page.is_svs or not is_plausible(mpp)):
        mpp = stated, stated
    channels = tuple(
        Channel(_find_xml_text(page, "Name"), _find_xml_text(page, "IsUnmixedComponent") == "True") for page in pages
    )
    return ImageMetadata(read_page_name(page), mpp, _search_number(_DESCRIPTION_POWER, page.description), channels)


def read_page_name(page: Any) -> str:
    """Return the name of `page` if it marks an associated image, and otherwise ""."""
    prefix = _APERIO_ASSOCIATED_NAME.search(page.description)
    names = [_find_xml_text(page, "ImageType"), str(page.tags.valueof("PageName", "")), prefix[1] if prefix else ""]
    if len(page.description) < 40:
        names.append(page.description)
    return next(filter(is_associated_name, names), "")


def read_resolution_mpp(page: Any) -> tuple[float, float] | None:
    """Return the scale in the resolution tags of `page`. ImageJ states their unit in the first page's description."""
    imagej_unit = (page.parent.imagej_metadata or {}).get("unit", "")
    unit = _parse_unit(str(imagej_unit)) or MICRONS_PER_TIFF_UNIT.get(page.resolutionunit)
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]


def read_ome_metadata(xml: str) -> Iterator[ImageMetadata]:
    """Yield the metadata of each image in OME-XML."""
    for image in ElementTree.fromstring(xml).iterfind("{*}Image"):
        for pixels in image.iterfind("{*}Pixels"):
            x_mpp, y_mpp = (_read_ome_length(pixels, f"PhysicalSize{axis}") for axis in "XY")
            yield ImageMetadata(
                name=image.get("Name", ""),
                mpp=(x_mpp, y_mpp or x_mpp) if x_mpp else None,
                channels=_read_ome_channels(pixels),
                size=(int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])),
            )


def read_leica_metadata(xml: str) -> Iterator[ImageMetadata]:
    """Yield the metadata of each image in a Leica SCN's XML. An image that spans the whole glass is its macro."""
    for collection in ElementTree.fromstring(xml).iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            [view] = image.findall("{*}view")
            base = max(image.iterfind(".//{*}dimension"), key=lambda dimension: int(dimension.attrib["sizeX"]))
            width, height = int(base.attrib["sizeX"]), int(base.attrib["sizeY"])
            is_macro = all(view.get(name) == collection.get(name) for name in ("sizeX", "sizeY"))
            is_fluorescent = image.findtext(".//{*}illuminationSource") == "fluorescence"
            yield ImageMetadata(
                name="macro" if is_macro else "",
                mpp=(int(view.attrib["sizeX"]) / width / 1000, int(view.attrib["sizeY"]) / height / 1000),
                channels=(Channel(is_fluorescent=is_fluorescent),),
                size=(width, height),
            )


def _read_ome_length(pixels: ElementTree.Element, name: str) -> float:
    """Return the attribute `name` in microns, or 0 if it is absent or its unit is no length."""
    return float(pixels.get(name, 0)) * _parse_unit(pixels.get(f"{name}Unit", "um"))


def _read_ome_channels(pixels: ElementTree.Element) -> tuple[Channel, ...]:
    """Return the channels. Those without a name are named after their display colour, if that is a primary."""
    channels = []
    for element in pixels.iterfind("{*}Channel"):
        methods = f"{element.get('ContrastMethod')} {element.get('IlluminationType')}".casefold()
        colour = OME_PRIMARY_COLOURS.get(int(element.get("Color", -1)) >> 8 & 0xFFFFFF, "")
        channels.append(Channel(element.get("Name") or colour, "fluorescence" in methods or bool(element.get("Fluor"))))
    return tuple(channels)


def _parse_unit(unit: str) -> float:
    return MICRONS_PER_UNIT.get(unit.strip().lower(), MICRONS_PER_UNIT.get(unit.strip().lower().removesuffix("s"), 0))


def _search_number(pattern: re.Pattern[str], text: str) -> float | None:
    match = pattern.search(text)
    return float(match[1].replace(",", ".")) if match else None


def _find_xml_text(page: Any, tag: str) -> str:
    """Return the text of the top-level element `tag` in a QPTIFF page's description, or ""."""
    if "PerkinElmer-QPI" in page.description[:200]:
        with suppress(ElementTree.ParseError):
            return ElementTree.fromstring(page.description).findtext(tag, "")
    return ""
