"""Errors of the Hugging Face hub, and of models' directories, as messages that name the real cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors

from evoslide.utils.errors import EvoslideError

MAX_CAUSE_LENGTH = 160
_ACCESS_DENIED_STATUS = re.compile(r"(?<![\w/-])40[13](?![\w/-])")
_NOT_FOUND_ERRORS = (errors.RepositoryNotFoundError, errors.HFValidationError)
_CONNECTION_ERRORS = (errors.LocalEntryNotFoundError, ConnectionError, TimeoutError)


@contextmanager
def wrap_load_errors(source: str, is_gated: bool = False) -> Iterator[None]:
    """Convert any failure to fetch or build the model `source` into an `EvoslideError` with a remedy."""
    try:
        yield
    except EvoslideError, MemoryError:
        raise
    except Exception as error:
        name = source.removeprefix("hf-hub:").removeprefix("local-dir:")
        cause = str(error).strip().partition("\n")[0][:MAX_CAUSE_LENGTH]
        remedy = _describe_remedy(name, _list_causes(error), is_gated)
        raise EvoslideError(f"The encoder {name} cannot be loaded ({cause}). {remedy}") from error


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the exceptions that led to it, which timm and transformers wrap in their own."""
    cause = error.__cause__ or error.__context__
    return [error, *_list_causes(cause)] if cause else [error]


def _describe_remedy(name: str, causes: list[BaseException], is_gated: bool) -> str:
    def has_cause(*error_types: type[Exception]) -> bool:
        return any(isinstance(cause, error_types) for cause in causes)

    if Path(name).exists():
        return "Check that its configuration and weights are complete."
    is_denied = any(_ACCESS_DENIED_STATUS.search(str(cause)) for cause in causes)
    if has_cause(errors.GatedRepoError) or (is_gated and is_denied):
        return (
            f"It is gated: ask for access at https://huggingface.co/{name}, then run `hf auth login`. "
            "Or give --weights."
        )
    if has_cause(*_NOT_FOUND_ERRORS):
        return "No directory or public model has that name. Check it; for a private model, run `hf auth login`."
    if is_denied:
        return "The hub or a proxy denied the request. Check the token and the proxy, or give --weights."
    if has_cause(*_CONNECTION_ERRORS):
        return "It is not cached, and the hub is unreachable. Check the network and HF_HUB_OFFLINE, or give --weights."
    return "Check that it is a timm or transformers model (`evoslide encoders` lists others), or give --weights."
