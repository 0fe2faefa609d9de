"""Printing to standard output, and the exit statuses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import typer

from evoslide import progress

if TYPE_CHECKING:
    from evoslide.inference.answers import Answer

EXIT_PARTIAL, EXIT_REFUSED, EXIT_BUG = 1, 2, 3


def print_lines(*lines: str) -> None:
    """Print `lines`, with any control characters from users' text escaped."""
    for line in lines:
        print(progress.escape_control_characters(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print `rows` under `header`, in left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_lines(indent + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def exit_on_failures(failures: Mapping[str, str], any_succeeded: bool = True) -> None:
    """Log each of `failures`, which maps slide ids to reasons, and exit with an error status if there are any."""
    for slide_id, reason in failures.items():
        progress.log_message(f"Failed, {slide_id}: {reason}")
    if failures:
        raise typer.Exit(EXIT_PARTIAL if any_succeeded else EXIT_REFUSED)


def print_answers(answers: Sequence[Answer]) -> None:
    """Print each answer's class, probabilities, nearest cases and nearest tiles."""
    for answer in answers:
        ranked = sorted(answer.probabilities.items(), key=lambda item: -item[1])
        probabilities = ", ".join(f"{name} {probability:.3f}" for name, probability in ranked)
        if answer.predicted is None:
            print_lines(f"{answer.slide_id}: no prediction, as the model has no labelled slide of {answer.organ}")
        else:
            print_lines(f"{answer.slide_id}: {answer.predicted}", f"  {probabilities}")
        if answer.unfamiliar:
            print_lines("  Out of distribution: it is unlike the training slides, so do not rely on its class.")
        if answer.copy_of:
            print_lines(f"  It is a copy of {answer.copy_of} in the archive.")
        if answer.neighbours:
            cases = [(case.slide_id, case.label or "", f"{case.distance:.3f}") for case in answer.neighbours]
            print_table(("nearest case", "label", "distance"), cases, indent="  ")
        if answer.tiles:
            tiles = [
                (tile["slide_id"], tile["label"] or "", tile["x"], tile["y"], f"{tile['distance']:.3f}")
                for tile in answer.tiles
            ]
            print_table(("nearest tile in", "label", "x", "y", "distance"), tiles, indent="  ")
