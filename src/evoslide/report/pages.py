"""Self-contained HTML pages. Jinja escapes every value, so user input is never interpreted as markup."""

from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from evoslide.utils.files import write_text

GENERATOR_TAG = b'<meta name="generator" content="evoslide">'
HEADER_BYTE_COUNT = 512  # `GENERATOR_TAG` lies within this prefix of every page
# Okabe and Ito's colours, then Tol's: both palettes are designed for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933")


def _encode_data_uri(image: bytes, subtype: str = "jpeg") -> str:
    return f"data:image/{subtype};base64,{b64encode(image).decode()}"


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("evoslide.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["embedded"] = _encode_data_uri
    return environment


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render templates/`template`.html with `values`, and write it to `path`."""
    write_text(path, _get_environment().get_template(f"{template}.html").render(values))


def is_free(path: Path) -> bool:
    """Return whether `path` may be written: it does not exist, or is a page that evoslide generated."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return GENERATOR_TAG in file.read(HEADER_BYTE_COUNT)
