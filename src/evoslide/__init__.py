"""Compact, evolved codes for whole-slide images."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0.dev0"

# Each public name's module. It is imported on first use, since scikit-learn and Numba take seconds to load.
_MODULES = {
    "EvolutionaryProjection": "evoslide.reduction.projection",
    "EvolutionarySelector": "evoslide.reduction.selector",
    "EvoslideError": "evoslide.utils.errors",
    "Model": "evoslide.inference.model",
    "add": "evoslide.commands.add",
    "check": "evoslide.commands.check",
    "compare": "evoslide.commands.compare",
    "embed": "evoslide.commands.embed",
    "evaluate": "evoslide.commands.evaluate",
    "export": "evoslide.commands.export",
    "fit": "evoslide.commands.fit",
    "query": "evoslide.commands.query",
    "remove": "evoslide.commands.remove",
    "tumour": "evoslide.commands.tumour",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'evoslide' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
