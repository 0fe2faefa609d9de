"""The exception for invalid user input, and helpers that validate values and format messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_CAUSE_LENGTH = 200


class EvoslideError(ValueError):
    """Invalid input or settings. The message names the file, the cause and the remedy."""


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas and count the rest, as in "a, b and 3 more"."""
    names = [str(item) for item in items]
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder


def pluralize(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 slide" or "3 classes"."""
    if count == 1:
        return f"{count:,} {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise `EvoslideError` unless `value`, of the parameter `name`, is one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise EvoslideError(f"{name} must be one of {', '.join(allowed)}; got {value!r}.")


def require_integers(minimum: int = 1, /, **values: object) -> None:
    """Raise `EvoslideError` unless each of `values`, keyed by parameter name, is None or an integer >= `minimum`."""
    for name, value in values.items():
        if value is not None and not (hasattr(value, "__index__") and value.__index__() >= minimum):
            raise EvoslideError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


@contextmanager
def wrap_read_errors(source: object, remedy: str, passthrough: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Convert any exception raised in the block to an `EvoslideError`.

    Args:
        source: The file being read, which the message names.
        remedy: The message's last sentence, unless the cause is not the file's contents.
        passthrough: Types of exception that propagate unchanged.
    """
    try:
        yield
    except EvoslideError:
        raise
    except passthrough:
        raise
    except FileNotFoundError as error:
        raise EvoslideError(f"{source} was not found. Check the path.") from error
    except PermissionError as error:
        raise EvoslideError(f"{source} cannot be read: permission denied. Ask its owner for access.") from error
    except MemoryError as error:
        raise EvoslideError(f"{source} cannot be read: out of memory. Use a machine with more.") from error
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:_MAX_CAUSE_LENGTH] or type(error).__name__
        raise EvoslideError(f"{source} cannot be read ({cause}). {remedy}") from error
