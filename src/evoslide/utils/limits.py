"""Input size limits. Each is far above typical use, and is checked before the data are read."""

from evoslide.utils.errors import EvoslideError

MAX_SLIDES = 2_000_000
MAX_FEATURES = 16_384
MAX_TILES = 5_000_000  # per slide
MAX_CLASSES = 500  # per organ
MAX_TABLE_BYTES = 8 * 2**30
MAX_SHEET_BYTES = 2**29  # of a sheet or a GeoJSON file
MAX_UNTILED_PIXELS = 170_000_000  # an untiled image is decoded in one piece
MAX_CNN2D_VALUES = 2**23  # tile count times code size; the cnn2d head treats a bag as one image
MAX_FEATURE_VALUE = 1e15  # squared distances must fit in float32
MAX_ID_LENGTH = 400


def require_within(source: object, count: float, limit: int, unit: str, remedy: str) -> None:
    """Raise `EvoslideError` if `count` exceeds `limit`.

    Args:
        source: The input that the message names, usually a path.
        count: The size of the input.
        limit: The maximum size, inclusive.
        unit: The plural noun for what is counted, such as "tiles".
        remedy: The message's last sentence.
    """
    if count > limit:
        raise EvoslideError(f"{source} has {count:,.0f} {unit}, and the limit is {limit:,}. {remedy}")
