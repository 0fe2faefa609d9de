"""Slides that consist of several files. Nothing here loads a decoder."""

from pathlib import Path

from evoslide.utils.errors import EvoslideError

DICOM_SLIDE_CLASS_UID = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # VL Whole Slide Microscopy Image Storage
DICOM_HEADER_BYTES = 512


def is_dicom_slide(path: Path) -> bool:
    """Return whether `path` is named .dcm, or has a DICOM slide's header. Image archives often omit the suffix."""
    if path.suffix.lower() == ".dcm":
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            header = stream.read(DICOM_HEADER_BYTES)
    except OSError:
        return False
    return header[128:132] == b"DICM" and DICOM_SLIDE_CLASS_UID in header


def get_data_directory(path: Path) -> Path | None:
    """Return the directory that holds the pixels of the slide at `path`, or None if its format has none."""
    name = {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(path.suffix.lower())
    return path.parent / name if name else None


def require_data_directory(path: Path) -> None:
    """Raise `EvoslideError` if the slide at `path` should have a data directory and has none."""
    if (directory := get_data_directory(path)) and not directory.is_dir():
        raise EvoslideError(f"{path} lacks its data directory, {directory.name}. Copy that directory beside it.")


def list_companion_files(path: Path) -> list[Path]:
    """Return the files whose contents the slide at `path` may depend on, if it consists of several."""
    if directory := get_data_directory(path):
        return [entry for entry in directory.rglob("*") if entry.is_file()]
    if path.suffix.lower() == ".dcm":
        return list(path.parent.glob("*.dcm"))
    return [entry for entry in path.parent.iterdir() if is_dicom_slide(entry)] if is_dicom_slide(path) else []
