"""The registry of slide formats. To add a format, write its module and add a row to `SLIDE_FORMATS`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from evoslide.utils.errors import EvoslideError, wrap_read_errors

if TYPE_CHECKING:
    from evoslide.slides.reader import SlideReader

DAMAGED_FILE_REMEDY = "It is damaged, incomplete or of an unknown kind: copy it again, or convert it to a tiled TIFF."


@dataclass(frozen=True)
class SlideFormat:
    """A family of slide files.

    Attributes:
        module: The module that defines `open_reader(path)`, which returns a `SlideReader`, or None for a file of
            another format. It is imported on first use, so listing files loads no decoder.
        suffixes: The file name endings by which slides are found in a directory. Opening goes by content.
    """

    module: str
    suffixes: tuple[str, ...]


# Tried in this order. The last accepts any file.
SLIDE_FORMATS = [
    SlideFormat("evoslide.slides.vsi_reader", (".vsi",)),
    SlideFormat("evoslide.slides.tiff_formats", (".svs", ".ndpi", ".scn", ".qptiff", ".tif", ".tiff", ".btf", ".tf8")),
    SlideFormat("evoslide.slides.dicom_formats", (".dcm",)),
    SlideFormat("evoslide.slides.czi_reader", (".czi",)),
    SlideFormat("evoslide.slides.isyntax_reader", (".isyntax",)),
    SlideFormat("evoslide.slides.openslide_reader", (".mrxs", ".bif", ".vms", ".vmu", ".svslide", ".avs")),
    SlideFormat("evoslide.slides.image_reader", ()),
]


def list_slide_suffixes() -> tuple[str, ...]:
    """Return the suffixes of every format."""
    return tuple(suffix for slide_format in SLIDE_FORMATS for suffix in slide_format.suffixes)


def open_slide(path: Path) -> SlideReader:
    """Open `path` with the first format that recognises it. Raise `EvoslideError` if it cannot be read."""
    with wrap_read_errors(path, DAMAGED_FILE_REMEDY):
        for slide_format in SLIDE_FORMATS:
            reader: SlideReader | None = import_module(slide_format.module).open_reader(path)
            if reader is not None:
                return reader
    raise EvoslideError(f"{path} cannot be read. {DAMAGED_FILE_REMEDY}")
