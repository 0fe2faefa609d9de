"""The merged cells of an ODS workbook, which calamine does not report."""

import zipfile
from collections import defaultdict
from itertools import chain
from pathlib import Path
from xml.parsers import expat

type CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and last (row, column), from 0

_TABLE = "urn:oasis:names:tc:opendocument:xmlns:table:1.0 "
_VALUE_TYPE = "urn:oasis:names:tc:opendocument:xmlns:office:1.0 value-type"


def read_merged_ranges(path: Path) -> dict[str, list[CellRange]]:
    """Return the cells that span several rows, by worksheet name.

    A range ends above the next visible value in its column, because pandas writes spans that are too long.
    """
    ranges: dict[str, dict[int, list[CellRange]]] = defaultdict(lambda: defaultdict(list))  # by worksheet and column
    worksheet, row, next_row, column = "", 0, 0, 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal worksheet, row, next_row, column

        def get_count(name: str) -> int:
            return int(attributes.get(f"{_TABLE}number-{name}", 1))

        match tag.removeprefix(_TABLE):
            case "table":
                worksheet, next_row = attributes.get(f"{_TABLE}name", ""), 0
            case "table-row":
                row, next_row, column = next_row, next_row + get_count("rows-repeated"), 0
            case "covered-table-cell":
                column += get_count("columns-repeated")
            case "table-cell":
                if _VALUE_TYPE in attributes and (column_ranges := ranges[worksheet].get(column)):
                    first_cell, (last_row, _) = column_ranges[-1]
                    column_ranges[-1] = first_cell, (min(last_row, row - 1), column)
                if (row_count := get_count("rows-spanned")) > 1:
                    ranges[worksheet][column].append(((row, column), (row + row_count - 1, column)))
                column += get_count("columns-repeated")

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = start_element
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as file:
        parser.ParseFile(file)
    return {name: list(chain.from_iterable(by_column.values())) for name, by_column in ranges.items()}
