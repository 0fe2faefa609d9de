"""When two spellings are one id, and when a cell is a missing value. Every command and stored model uses these."""

import re
import unicodedata
from decimal import Decimal

_WHOLE_NUMBER_SUFFIX = re.compile(r"^('?\d+)[.,]0+$")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_SCIENTIFIC_NUMBER = re.compile(r"\d(\.\d+)?e\+\d\d")
_ACCENT = re.compile("[\u0300-\u036f]")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")

_PLACEHOLDER_PUNCTUATION = re.compile(r"""[\s\-\u2013\u2014_./\\'"#?!*<>()\[\]]+""")
_PUNCTUATION_PLACEHOLDER = re.compile(
    r"""'?(|[\s\-\u2013\u2014]+|[\s.?_]+|\\n|-99+|#(ref!|value!|div/0!|name\?|num!))"""
)
_PLACEHOLDER_WORDS = frozenset({
    "na", "nan", "null", "blank", "empty", "missing", "missingdata", "missingvalue", "nodata", "noinformation",
    "unknown", "unk", "notknown", "undefined", "unspecified", "unavailable", "unreported", "unlabeled", "unlabelled",
    "notavailable", "notapplicable", "notreported", "notevaluated", "notassessed", "notrecorded", "notspecified",
    "notstated", "notprovided", "notcollected", "notdetermined", "notdone", "notperformed", "nottested",
    "notallowedtocollect", "discrepancy", "pending", "tbd", "unbekannt", "inconnu", "desconocido",
})  # fmt: skip
_ID_PLACEHOLDER_WORDS = frozenset({"none", "nil", "anonymous", "anonymized", "anonymised", "redacted"})


def normalize_id(text: str) -> str:
    """Return the form that all spellings of one patient or site id share.

    Letter case and width, accents, separators, leading zeros and a spreadsheet's number formats ("7.0", "1,012",
    "1.2E+05") are ignored. Adjacent numbers stay apart, so "1-11" is not "11-1". Models store hashes of the result,
    so a change to it needs a new format version.
    """
    text = unicodedata.normalize("NFKD", text).casefold().strip()
    text = unicodedata.normalize("NFC", _ACCENT.sub("", text))
    if _GROUPED_NUMBER.fullmatch(text):
        text = text.replace(",", "")
    elif _SCIENTIFIC_NUMBER.fullmatch(text):
        text = format(Decimal(text), "f")
    parts, previous_is_number = [], False
    for token in _TOKEN.findall(_WHOLE_NUMBER_SUFFIX.sub(r"\1", text)):
        is_number = token.isdecimal()
        if is_number and previous_is_number:
            parts.append("-")
        parts.append((token.lstrip("0") or "0") if is_number else token)
        previous_is_number = is_number
    return "".join(parts) or text


def is_missing_value(text: str) -> bool:
    """Return whether a cell is blank or a placeholder, such as "n/a", "'--", "Unknown" or "[Not Evaluated]".

    "none" and "0" are values, because they can be classes.
    """
    text = text.strip().casefold()
    return bool(_PUNCTUATION_PLACEHOLDER.fullmatch(text)) or _remove_punctuation(text) in _PLACEHOLDER_WORDS


def is_missing_id(text: str) -> bool:
    """Return whether a patient or site cell is missing. Beyond `is_missing_value`, "None" identifies nobody."""
    return is_missing_value(text) or _remove_punctuation(text.casefold()) in _ID_PLACEHOLDER_WORDS


def _remove_punctuation(text: str) -> str:
    return _PLACEHOLDER_PUNCTUATION.sub("", text)
