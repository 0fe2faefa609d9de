"""Scores and labels as text."""

import math
from collections.abc import Collection, Mapping

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.progress import escape_control_characters

type Scores = Mapping[str, float]  # by the column names of comparison.csv

SECONDARY_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUROC",
    "patient_macro_f1": "Patient-level macro-F1",
    "calibration_slope": "Calibration slope",
}
DECIMAL_COUNTS = {"auc": 3, "calibration_slope": 2}


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage without the unit, as in "91.4". None and NaN give an empty string."""
    return "" if fraction is None or math.isnan(fraction) else f"{100 * fraction:.1f}"


def format_metric(metric: str, value: float | None) -> str:
    """Format the `value` of `metric`: one in `DECIMAL_COUNTS` as a plain number, and any other as a percentage."""
    if metric not in DECIMAL_COUNTS:
        return format_percent(value)
    return "" if value is None or math.isnan(value) else f"{value:.{DECIMAL_COUNTS[metric]}f}"


def format_range(values: Collection[int]) -> str:
    """Format the lowest and the highest of `values`, as in "2 to 16", or "16" if they are equal."""
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def format_macro_f1_interval(scores: Scores) -> str:
    """Format the confidence interval of macro-F1, as in "88.0 to 94.1"."""
    return f"{format_percent(scores['macro_f1_low'])} to {format_percent(scores['macro_f1_high'])}"


def format_macro_f1(scores: Scores) -> str:
    """Format macro-F1 for a sentence, as in "91.4 % (95 % CI 88.0 to 94.1)"."""
    return f"{format_percent(scores['macro_f1'])} % (95 % CI {format_macro_f1_interval(scores)})"


def format_gain_interval(scores: Scores) -> str:
    """Format the confidence interval of the model's gain in percentage points, as in "-1.2 to +3.4"."""
    return f"{100 * scores['gain_low']:+.1f} to {100 * scores['gain_high']:+.1f}"


def prefix_organ(organ: str, text: str) -> str:
    """Put `organ` before `text`, unless the cohort has no organ column."""
    return text if organ == DEFAULT_ORGAN else f"{organ}: {text}"


def truncate_label(label: object, max_length: int = 30) -> str:
    """Return `label` on one line of at most `max_length` characters, with an ellipsis in the middle if it is cut."""
    text = escape_control_characters(str(label)).replace("\n", " ")
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[:half_length]}…{text[1 - half_length :]}"
