"""Declaring an option once, as a dataclass field, for both Python and the command line."""

from dataclasses import Field, dataclass, field
from typing import Any


@dataclass(frozen=True)
class OptionHelp:
    text: str
    section: str  # the heading in `--help`
    metavar: str | None = None


def define_option(text: str, default: Any = None, *, section: str = "Options", metavar: str | None = None) -> Any:
    """Return a dataclass field with `default` that commands expose as an option, documented by `text`."""
    return field(default=default, metadata={"help": OptionHelp(text, section, metavar)})


def get_option_help(option_field: Field[Any]) -> OptionHelp | None:
    """Return the help of a field from `define_option`, or None for a field that users do not set."""
    return option_field.metadata.get("help")


def format_flag(name: str) -> str:
    """Convert a keyword such as `max_size` to its flag, `--max-size`."""
    return "--" + name.replace("_", "-")
