"""The character encoding of a text table."""

from pathlib import Path

from evoslide.utils.errors import EvoslideError

# Short tables cannot tell the legacy code pages apart, so only the commonest one is a candidate.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_MAX_CP1252_CHAOS = 0.2  # charset-normalizer's measure of implausible text
_BLOCK_BYTES = 2**18


def detect_encoding(path: Path) -> str:
    """Return the codec with which to open the text file at `path`: UTF-8, UTF-16 or Windows-1252."""
    sample = _read_sample(path)
    if not sample:
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    # A table is not prose, so no decodable candidate is dropped for its chaos, and UTF-8 outranks Windows-1252.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100.0, preemptive_behaviour=False)
    match = matches.best()
    if match is not None and match.encoding.startswith("utf_16"):
        return match.encoding
    if any("utf_8" in candidate.could_be_from_charset for candidate in matches):
        return "utf-8-sig"
    if match is None or match.chaos > _MAX_CP1252_CHAOS:
        raise EvoslideError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8 or XLSX.")
    return match.encoding


def _read_sample(path: Path) -> bytes:
    """Return the first block of the file that is not plain ASCII, or nothing. Memory use is one block."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            if not block.isascii() or b"\0" in block:
                # Do not end inside a character. Reading pairs of bytes keeps UTF-16 aligned.
                while not block[-2:].isascii() and len(block) < 2 * _BLOCK_BYTES and (pair := file.read(2)):
                    block += pair
                return block
    return b""
