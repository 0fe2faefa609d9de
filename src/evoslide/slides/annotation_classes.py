"""What the names of annotation classes mean: tumour, other tissue, an area to leave out, or a doubtful case."""

import re
from enum import Enum, auto

TUMOUR_WORD = (
    r"(?:tumou?r|\w*carcinom|cancer|malignan|neoplas|metasta|invasive|\w*sarcom|melanom|lymphom|gliom|\w*blastom"
    r"|mesotheliom|seminom|gleason|(?:idc|ilc|gist|hcc|scc|rcc)\b)\w*"
)
OTHER_WORD = (
    r"(?:strom|norm|benign|healthy|necro|immune|lymphocyt|inflam|fibros|fat\b|adipos|muscle|vessel|blood|mucosa"
    r"|nerve|cartilage|bone|other|negative|microenv)\w*"
)
NEGATION = r"(?:no|not|without|(?:free|clear|devoid) (?:of|from)|neg(?:ative)? for|(?:absence|lack) of|uninvolved by)"
NEGATING_PREFIX = r"(?:non|no|not|peri|para|extra|adjacent(?: to)?|next to|near)"
QUALIFIER = (  # may stand between a negation and its tumour word
    r"(?:an?|any|the|of|for|by|evidence|signs?|residual|remaining|recurrent|viable|definite|obvious|visible|gross"
    r"|microscopic|identifiable|detectable|involved|invasive)"
)
ABSENCE = r"(?:absent|none|not (?:seen|present|identified|found|detected))"

EXCLUDED = re.compile(r"\b(?:ignor|exclu)")
ARTEFACT = re.compile(r"\b(?:arte?i?fact|background|glass\b|ink\b|pen\b|folds?\b|blur|out of focus)")
CONTAINER = re.compile(r"(?:region|roi|tissue|whole slide|core|annotation)(?: \d+)?")
DISEASE_PHRASE = re.compile(
    r"non ?(?:small|hodgkin|kerat|mucin|seminom)\w*|no special type|not otherwise specified|stromal(?= (?:tumo|sarc))"
)
NEGATED_TUMOUR = re.compile(
    rf"\b(?:{NEGATING_PREFIX} ?(?!invasive)|{NEGATION} (?:{QUALIFIER} )*){TUMOUR_WORD}(?: {TUMOUR_WORD})*"
    rf"|(?:\b{TUMOUR_WORD} )+(?:(?:cells? |is )?(?:free|{ABSENCE})\b|adjacent|associated|infiltrating"
    rf"|(?!negative|other){OTHER_WORD})"
)
ANY_NEGATION = re.compile(rf"\b(?:{NEGATION}|{ABSENCE}|free)\b")
DOUBTFUL = re.compile(
    r"\?|\b(?:in ?situ|[dl]?cis|non ?invasive|pre ?(?:cancer|malig|invas|neopl)\w*|dysplas\w*|adenoma|atypi\w*|margins?"
    r"|border|front|bed|edge|suspicious|suspect\w*|possibl\w*|probabl\w*|uncertain|maybe)\b"
)


class ClassRole(Enum):
    TUMOUR = auto()
    OTHER = auto()  # tissue that is not tumour
    EXCLUDED = auto()  # such as QuPath's Ignore*
    CONTAINER = auto()  # such as QuPath's Region*, which says nothing about the tissue within it
    DOUBTFUL = auto()  # tumour for some studies and not for others
    UNKNOWN = auto()


def infer_class_role(name: str) -> ClassRole:
    """Return the role of the class `name`, whatever its letter case and punctuation."""
    words = re.sub(r"[^a-z0-9?]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold()).strip()
    words = " ".join(DISEASE_PHRASE.sub(" ", words).split())
    has_tumour_word = bool(re.search(rf"\b{TUMOUR_WORD}|intratumo", NEGATED_TUMOUR.sub(" ", words)))
    has_other_word = bool(re.search(rf"\b{OTHER_WORD}", re.sub(r"(?<=.) negative$", "", words)))
    if EXCLUDED.search(words):
        return ClassRole.EXCLUDED
    if ARTEFACT.search(words):
        return ClassRole.DOUBTFUL if has_tumour_word else ClassRole.EXCLUDED
    if CONTAINER.fullmatch(words):
        return ClassRole.CONTAINER
    if NEGATED_TUMOUR.search(words):
        return ClassRole.DOUBTFUL if has_tumour_word else ClassRole.OTHER
    if DOUBTFUL.search(words) or (has_tumour_word and (has_other_word or ANY_NEGATION.search(words))):
        return ClassRole.DOUBTFUL
    if has_tumour_word:
        is_bare_negative = re.fullmatch(rf"{TUMOUR_WORD} negative", words) and ":" not in name
        return ClassRole.DOUBTFUL if is_bare_negative else ClassRole.TUMOUR
    return ClassRole.OTHER if has_other_word else ClassRole.UNKNOWN
