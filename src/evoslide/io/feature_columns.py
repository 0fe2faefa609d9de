"""Which numeric columns of a table are features, and which of them a model's feature names refer to."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np

from evoslide.utils.arrays import Floats
from evoslide.utils.errors import format_list

NUMBERED_COLUMN = re.compile(r"(\D*)(\d+)")  # a prefix and a number, such as f12
SPLIT_COLUMN = re.compile(r"fold|split|repeat|^cv|^unnamed", re.IGNORECASE)

MIN_EMBEDDING_SIZE = 16  # numbered columns that are the features whatever their numbers
MIN_SHEET_EMBEDDING_SIZE = 4  # consecutive columns that are the features among any number of clinical ones

_GENERIC_COLUMN = re.compile(r"([a-z]?|pc|dim|feat(ure)?s?|emb(edding)?s?)[\W_]*\d+", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_DATE_WORDS = {"date", "datetime", "timestamp", "dob"}
_METADATA_WORDS = _DATE_WORDS | {"id", "idx", "row", "mrn", "accession", "barcode", "batch", "scanner", "site", "year"}
_MIN_ROW_INDEX_LENGTH = 8


def group_numbered_columns(names: Collection[str]) -> list[list[tuple[int, str]]]:
    """Return the numbers and names of each prefix's columns, ordered by prefix and then by number."""
    columns_by_prefix = defaultdict(list)
    for name in names:
        if match := NUMBERED_COLUMN.fullmatch(name):
            prefix, number = match.groups()
            columns_by_prefix[prefix.casefold()].append((int(number), name))
    return [sorted(columns) for _, columns in sorted(columns_by_prefix.items())]


def select_numbered_columns(names: Collection[str]) -> list[str]:
    """Return the columns of the large groups of numbered `names`.

    A group is large if it has more than half as many columns as the largest, so mean_0... and std_0... both count.
    """
    groups = group_numbered_columns(names)
    max_size = max(map(len, groups), default=0)
    return [name for group in groups if max_size > 1 and 2 * len(group) > max_size for _, name in group]


def sort_columns(names: Collection[str]) -> list[str]:
    """Return `names` in the order that a model is fitted in, which does not depend on the file's order."""
    numbered = select_numbered_columns(names)
    return numbered if len(numbered) == len(names) else sorted(names)


def _are_consecutive(names: Collection[str]) -> bool:
    """Return whether each prefix's numbers count up from 0 or 1."""
    groups = [[number for number, _ in group] for group in group_numbered_columns(names)]
    return all(numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[-1] + 1)) for numbers in groups)


def is_positional(names: Sequence[str]) -> bool:
    """Return whether `names` state only positions, as f0, f1 and so on do."""
    groups = group_numbered_columns(names)
    return len(groups) == 1 and len(groups[0]) == len(names) and _are_consecutive(names)


def choose_columns(
    names: Sequence[str], get_values: Callable[[str], Floats], is_sheet: bool
) -> tuple[list[str], str | None]:
    """Choose the features among the columns `names`.

    Args:
        names: The columns that have no other role.
        get_values: Returns a column's numbers, with NaN for any other cell.
        is_sheet: Whether the table is also the sheet, whose unnumbered columns may be clinical values.

    Returns:
        The features, and a clause that says why they are doubtful, or None.
    """
    numbered = select_numbered_columns([name for name in names if not SPLIT_COLUMN.search(name)])
    others = [name for name in sorted(set(names) - set(numbered)) if _is_measurement(name, get_values(name))]
    if numbered:
        is_large = len(numbered) >= MIN_EMBEDDING_SIZE
        if _are_consecutive(numbered):
            # A descriptive prefix, as in haralick_0, may name one family among many measurements.
            is_generic = all(_GENERIC_COLUMN.fullmatch(name) for name in numbered)
            is_majority = len(numbered) > len(others) if is_generic else len(numbered) >= 4 * len(others)
            is_embedding = is_majority or (is_sheet and len(numbered) >= MIN_SHEET_EMBEDDING_SIZE)
        else:
            is_embedding = is_large and len(numbered) >= 4 * len(others)
        if is_embedding or not others:
            return numbered, None
        if is_sheet or _are_consecutive(numbered) or len(numbered) > len(others):
            return numbered, (
                f"it has the numbered columns {format_list(numbered)} and the numeric columns {format_list(others)}, "
                "and either or both may be the features"
            )
    if is_sheet:
        return [], None
    chosen = sort_columns([*numbered, *others])
    if suspects := [name for name in others if _may_be_metadata(name, get_values(name))]:
        return chosen, f"{format_list(suspects)} may be an id, a date or a batch, and not a feature"
    return chosen, None


def _split_words(name: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(name)}


def _is_measurement(name: str, values: Floats) -> bool:
    """Return whether a column is numeric, and is not clearly a date, a split or a saved index."""
    numbers = values[np.isfinite(values)]
    if 2 * len(numbers) <= len(values) or _split_words(name) & _DATE_WORDS:
        return False
    return not (SPLIT_COLUMN.search(name) and (numbers % 1 == 0).all())  # fold_change and cv_area are features


def _may_be_metadata(name: str, values: Floats) -> bool:
    numbers = values[np.isfinite(values)]
    is_unix_time = ((numbers > 1e9) & (numbers < 2.2e9)).all() and np.ptp(numbers) < 0.3 * numbers.min()
    if (numbers % 1).any():
        return bool(is_unix_time)
    year, month, day = numbers // 10000, numbers // 100 % 100, numbers % 100
    is_date = ((year >= 1900) & (year <= 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all()
    is_row_index = len(numbers) >= _MIN_ROW_INDEX_LENGTH and (np.diff(np.sort(numbers)) == 1).all()
    return bool(_split_words(name) & _METADATA_WORDS or is_unix_time or is_date or is_row_index)


def expand_patterns(patterns: Sequence[str], names: Collection[str], candidates: Collection[str]) -> list[list[str]]:
    """Return the columns of each of `patterns`: one of `names`, or those of `candidates` that its wildcards match."""
    return [
        [name] if name else sort_columns([name for name in candidates if fnmatchcase(name.lower(), pattern.lower())])
        for pattern, name in zip(patterns, match_names(patterns, names), strict=True)
    ]


def match_names(expected_names: Sequence[str], names: Collection[str]) -> list[str | None]:
    """Return the only one of `names` that spells each of `expected_names`, or None.

    An exact match is preferred, then one that ignores letter case, then one that also ignores separators.
    """
    matches: dict[str, str] = {}
    normalizers: list[Callable[[str], str]] = [str, str.casefold, _remove_separators]
    for normalize in normalizers:
        taken = set(matches.values())
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in dict.fromkeys(expected_names):
            if name not in matches:
                groups[normalize(name)][0].append(name)
        for name in names:
            if name not in taken:
                groups[normalize(name)][1].append(name)
        matches |= {expected[0]: found[0] for expected, found in groups.values() if len(expected) == len(found) == 1}
    return [matches.get(name) for name in expected_names]


def _remove_separators(name: str) -> str:
    return re.sub(r"[\s_.]|-(?=\w)", "", name.casefold())  # the sign of CD4- is kept
