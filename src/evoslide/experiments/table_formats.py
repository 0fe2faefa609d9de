"""An experiment's table as text cells, and as LaTeX."""

import math
from collections.abc import Iterable

import pandas as pd

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",  # this and * would be read as arguments of the preceding row's \\
        "*": "{*}",
    }
)


def format_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the rows of `table` as strings. Floats under 10 have three decimals, others one, and NaN is empty."""
    return [[_format_cell(value) for value in row] for row in table.itertuples(index=False)]


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"


def format_latex(table: pd.DataFrame) -> str:
    """Return `table` as a LaTeX tabular environment, with its text escaped and its numbers right-aligned."""
    alignments = "".join("r" if dtype.kind in "fi" else "l" for dtype in table.dtypes)
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        _format_latex_row(table.columns),
        r"\hline",
        *map(_format_latex_row, format_cells(table)),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: Iterable[object]) -> str:
    return " & ".join(str(cell).translate(LATEX_ESCAPES) for cell in cells) + r" \\"
