"""Normalisation of a table's column names and text cells."""

import re
from collections.abc import Callable

import pandas as pd


def normalize_name(name: object) -> str:
    """Case-fold a column or worksheet `name`, and remove its whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def map_distinct(cells: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """Apply `function` to `cells`, calling it once for each distinct value."""
    codes, values = pd.factorize(cells)
    return pd.Series([function(value) for value in values.tolist()]).take(codes).set_axis(cells.index)


def clean_text(cells: pd.Series) -> pd.Series:
    """Convert `cells` to NFC strings without invisible characters or redundant whitespace. Nulls become ""."""
    text = cells.fillna("").astype(str).str.normalize("NFC")
    text = text.str.replace("[\x00\u200b\ufeff]", "", regex=True)
    return text.str.replace("[\\s\u00a0\u202f]+", " ", regex=True).str.strip()
