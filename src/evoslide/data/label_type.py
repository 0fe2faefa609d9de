"""Telling a column of measurements from a column of classes that are written as numbers."""

import re

import numpy as np

from evoslide.utils.arrays import Ints, Strings
from evoslide.utils.errors import EvoslideError, format_list

_MAX_CERTAIN_CLASSES = 5
_MAX_GRADE = 10  # integers from 0 to this are grades
_MIN_CLASS_PATIENTS = 3  # the median, for numbers that are class codes
_MIN_CODE_DIGITS = 4  # of a nomenclature such as ICD-O, whose codes all have one length
_MIN_NUMERIC_FRACTION = 0.9  # of the rows; the rest may be free text

_MEASUREMENT = re.compile(
    r"[<>\u2264\u2265~]?=? ?([-+\u2212]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?) ?"
    r"(\+|%|y|yo|yrs?|years?|months?|weeks?|days?|[cm\u00b5]m|kg|g)?",
    re.IGNORECASE,
)
_MEASUREMENT_NAME = re.compile(
    r"(?<![a-z])(age|days?|weeks?|months?|years?|time|count|size|score|percent|pct|nodes)(?![a-z])", re.IGNORECASE
)


def require_classes(values: Strings, patients: Ints, column_name: str, description: str) -> None:
    """Refuse `values` (rows,) that are measurements, such as ages. Grades and class codes pass.

    Args:
        values: The labels, none of them missing.
        patients: Shape (rows,). Each row's patient index.
        column_name: The sheet's name for the labels.
        description: The subject of the error message.
    """
    names, indices, row_counts = np.unique(values, return_inverse=True, return_counts=True)
    is_numeric = np.array([bool(_MEASUREMENT.fullmatch(name)) for name in names.tolist()], bool)
    if is_numeric.sum() <= _MAX_CERTAIN_CLASSES or row_counts[is_numeric].sum() < _MIN_NUMERIC_FRACTION * len(values):
        return
    numbers = names[is_numeric].tolist()
    integers = sorted(int(name) for name in numbers if name.removeprefix("-").isdecimal())
    are_integers = len(integers) == len(numbers)
    if are_integers and integers[0] >= -1 and integers[-1] <= _MAX_GRADE:
        return
    patient_counts = np.bincount(np.unique(np.column_stack([indices, patients]), axis=0)[:, 0])
    are_consecutive = are_integers and integers[0] <= 1 and integers[-1] - integers[0] < len(integers) + 2
    digit_counts = set(map(len, numbers))
    are_fixed_width = are_integers and len(digit_counts) == 1 and min(digit_counts) >= _MIN_CODE_DIGITS
    has_code_values = len(numbers) <= _MAX_GRADE or are_consecutive or are_fixed_width
    are_codes = has_code_values and np.median(patient_counts) >= _MIN_CLASS_PATIENTS
    if not are_codes or _MEASUREMENT_NAME.search(column_name):
        raise EvoslideError(
            f"{description}, {column_name}, holds {len(numbers):,} different numbers ({format_list(numbers, 3)}), "
            "which look like measurements rather than classes. A continuous value needs --target, which is not "
            "available yet. Group the values into classes, give numbered classes names such as class_12, or name "
            "another column with --label."
        )
