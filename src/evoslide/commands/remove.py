"""`remove`: deleting cases from a model's archive."""

from collections.abc import Sequence
from pathlib import Path

from evoslide.commands.declarations import REMOVE
from evoslide.commands.interface import implements
from evoslide.inference.model import Model


@implements(REMOVE)
def remove(model: Path, ids: Sequence[str]) -> int:
    """If any id is unknown, nothing is removed.

    Returns
    -------
    int
        The number of cases that were removed.
    """
    slide_ids = list(dict.fromkeys(ids))
    with Model.edit(model) as current:
        current.remove_cases(slide_ids)
    return len(slide_ids)
