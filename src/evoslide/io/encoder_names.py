"""Encoders' names as other toolkits spell them."""

import re

# STAMP's `gigapath-5d3e9f0a`: a hash of its own source code, which changes with each of its versions.
CODE_HASH_SUFFIX = re.compile(r"-[0-9a-f]{5,64}$")
_ALIASES = {
    "univ1": "uni",
    "mahmooduni": "uni",
    "univ2": "uni2h",
    "uni2": "uni2h",
    "conchv1": "conch",
    "mahmoodconch": "conch",
    "conch15": "conchv15",
    "provgigapath": "gigapath",
    "gigapathslide": "gigapath",
    "midnight12k": "midnight",
}
_PUBLISHED_NAME = re.compile(
    r"uni(2h)?|conch(v15)?|virchow(2|full)?|gigapath|hoptimus\d|h0mini|phikon(v2)?|midnight|hibou[bl]|musk|plip|mstar"
    r"|(chief)?ctranspath|kimianet|(resnet|densenet)\d+|titan|chief|prism2?|madeleine|threads|feather|cobra2?|eagle"
)


def normalize_encoder_name(name: str) -> str:
    """Return one spelling for `uni_v2`, `UNI2-h` and so on. TRIDENT's `mean-uni_v2` is the mean of those tiles."""
    key = re.sub(r"[\W_]", "", name.casefold().removeprefix("mean-"))
    return _ALIASES.get(key, key)


def is_published_encoder(name: str) -> bool:
    """Return whether `name` is that of a well-known encoder, rather than a word such as `train`."""
    return bool(_PUBLISHED_NAME.fullmatch(normalize_encoder_name(name)))


def is_same_encoder(name: str, other_name: str) -> bool:
    """Return whether two names differ only in spelling, or in a code hash that one of them has."""
    return any(
        normalize_encoder_name(first) in map(normalize_encoder_name, (second, CODE_HASH_SUFFIX.sub("", second)))
        for first, second in ((name, other_name), (other_name, name))
    )
