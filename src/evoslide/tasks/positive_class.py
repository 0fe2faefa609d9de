"""The positive class of a binary task, inferred from the two class names."""

import re
import unicodedata
from collections.abc import Sequence

from evoslide.utils.errors import EvoslideError, format_list

NEGATION_POLARITY = -2
TERMS_BY_POLARITY = {
    -3: "normal benign healthy control ctrl negative neg no n false f absent none zero wt wild wildtype "
    "mss stable pmmr mmrp proficient hrp intact retained alive living censored nr nat diploid",
    NEGATION_POLARITY: "non not without free other others rest",
    -1: "low lo l lgg early mild",
    1: "positive pos yes y true t present case high hi h severe mut mutant mutated mutation altered amplified "
    "msi msih dmmr mmrd deficient hrd loss tumor tumour cancer carcinoma malignant metastasis metastatic invasive "
    "dead deceased event recurrence relapse pcr d deleted codel gain fusion methylated",
}
POLARITIES = {term: polarity for polarity, terms in TERMS_BY_POLARITY.items() for term in terms.split()}
NEGATIONS = ("no", "non", "not", "without", "free")
NEGATION_PREFIXES = ("non", "not", "no", "un")
ROMAN_NUMERALS = {"i": "1", "ii": "2", "iii": "3", "iv": "4"}
SYMBOL_TERMS = {
    r"triple\W?negative": "tnbc",  # a subtype, not a negative result
    r"\+(?!\w)|\+ve\b": " positive ",
    r"[-\N{MINUS SIGN}\N{EN DASH}](?!\w)|-ve\b": " negative ",
    r"[>≥]": " high ",
    r"[<≤]": " low ",
}
TOKEN = re.compile(r"(?<!\w)-\d+|\d+(?:\.\d+)?|[^\W\d_]+")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[a-z]{2})")


def find_positive_class(class_names: Sequence[str]) -> int:
    """Return the index of the positive class among two `class_names`; 1 if the names do not decide it.

    Only the terms in which the names differ are ranked, and of two numbers the larger is positive.

    >>> find_positive_class(["MSI-H", "MSS"]), find_positive_class(["normal", "tumour"])
    (0, 1)
    """
    first, second = map(_split_terms, class_names)
    for index, (terms, other_terms) in enumerate([(first, second), (second, first)]):
        if _is_negation(other_terms, terms):
            is_double_negative = _rank_terms(terms)[0] < 0  # `non-wildtype`
            return 1 - index if is_double_negative else index
    first_rank = _rank_terms([term for term in first if term not in second])
    second_rank = _rank_terms([term for term in second if term not in first])
    return 0 if first_rank > second_rank else 1


def _split_terms(class_name: str) -> list[str]:
    """Split `class_name` into lower-case words and numbers; `+`, `-`, `<` and `>` become words."""
    text = CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFKC", class_name)).casefold()
    for pattern, replacement in SYMBOL_TERMS.items():
        text = re.sub(pattern, replacement, text)
    return [ROMAN_NUMERALS.get(term, term) for term in TOKEN.findall(text)]


def _is_negation(terms: list[str], other_terms: list[str]) -> bool:
    """Return whether `terms` are `other_terms` with a negation: `non-MSI-H`, `nonMSIH` or `MGMT unmethylated`."""
    text, other_text = "".join(terms), "".join(other_terms)
    for index, term in enumerate(terms):
        prefixes = [term] if term in NEGATIONS else [prefix for prefix in NEGATION_PREFIXES if term.startswith(prefix)]
        start = len("".join(terms[:index]))
        if any(text[:start] + text[start + len(prefix) :] == other_text for prefix in prefixes):
            return True
    return False


def _rank_terms(terms: list[str]) -> tuple[int, list[float]]:
    """Return a sort key: the polarity, in which a negative term outweighs a positive one, and then the numbers."""
    numbers = [float(term) for term in terms if term[-1].isdecimal()]
    polarities = [POLARITIES.get(term, NEGATION_POLARITY if term.startswith("non") else 0) for term in terms]
    if numbers and max(numbers) <= 0:
        polarities.append(POLARITIES["zero"])
    lowest = min(polarities, default=0)
    return lowest if lowest < 0 else max(polarities, default=0), numbers


def choose_explained_output(output_names: Sequence[str], predicted: str, requested: str | None) -> int:
    """Return the index of the output to explain: `requested`, else the positive of two classes, else `predicted`.

    With two classes it is the same for every slide, so that a negative slide's heat map stays cold.
    """
    if requested:
        folded_names = [name.casefold() for name in output_names]
        if requested.casefold() not in folded_names:
            raise EvoslideError(f"--explain must be one of {format_list(output_names, 30)}; got {requested!r}.")
        return folded_names.index(requested.casefold())
    if len(output_names) == 1:
        return 0
    if len(output_names) == 2:
        return find_positive_class(output_names)
    return output_names.index(predicted)
