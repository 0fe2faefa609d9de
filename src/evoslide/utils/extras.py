"""Optional dependencies, and the extras that install them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from evoslide.utils.errors import EvoslideError

_EXTRA_BY_LIBRARY = {
    "czifile": "scanners",
    "distributed": "cluster",
    "isyntax": "scanners",
    "slideio": "scanners",
    "statsmodels": "compare",
    "transformers": "foundation",
    "umap": "compare",
    "xgboost": "compare",
    "zarr": "lazyslide",
}


def is_installed(library: str) -> bool:
    """Return whether the top-level package `library` is installed, without importing it."""
    return find_spec(library) is not None


def require_library(library: str, subject: object = "This") -> None:
    """Raise `EvoslideError`, naming `subject` and the extra to install, unless the package `library` is installed."""
    if not is_installed(library):
        raise EvoslideError(
            f"{subject} needs {library}, which is not installed. "
            f"In evoslide's source directory, run: pip install '.[{_EXTRA_BY_LIBRARY[library]}]'"
        )


def import_optional(module: str) -> ModuleType:
    """Import `module`, which may be a dotted name. Raise `EvoslideError` if its package is not installed."""
    require_library(module.partition(".")[0])
    return import_module(module)
