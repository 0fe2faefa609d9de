"""The commands, each with the function that prints its result."""

import json
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import evoslide
from evoslide import progress
from evoslide.cli.output import exit_on_failures, print_answers, print_lines, print_table
from evoslide.cli.registration import register_command
from evoslide.commands import declarations
from evoslide.commands.interface import Parameter
from evoslide.utils.errors import pluralize

if TYPE_CHECKING:
    from evoslide.commands.check import CheckResult
    from evoslide.commands.compare import CompareResult
    from evoslide.commands.demo import DemoResult
    from evoslide.commands.embed import EmbedResult
    from evoslide.commands.evaluate import EvaluateResult
    from evoslide.commands.fit import FitResult
    from evoslide.commands.query import QueryResult
    from evoslide.commands.tumour import TumourResult
    from evoslide.retrieval.archive import AddResult

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_lines(f"evoslide {evoslide.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Compact, evolved codes for whole-slide images. Research software, not a diagnostic device."""


@register_command(app, declarations.DEMO)
def print_demo(result: DemoResult) -> None:
    print_lines(*result.study.metrics["verdict"], "")
    print_answers(result.query.answers)
    print_lines("", result.notice, f"Report: {result.study.report}", f"Query page: {result.query.pages[0]}")


@register_command(
    app, declarations.CHECK, Parameter("list_all", bool, "List every row and file.", False, flags=("--all",))
)
def print_check(result: CheckResult, list_all: bool) -> None:
    if list_all:
        columns = ["slide_id", "file", "status", "detail"]
        print_table(columns, result.table[columns].itertuples(index=False))
    print_lines(result.summary, *result.exclusions, *result.warnings)
    exit_on_failures(result.failures, any_succeeded=bool((result.table["status"] == "used").any()))


@register_command(app, declarations.EMBED)
def print_embed(results: EmbedResult | dict[str, EmbedResult]) -> None:
    if not isinstance(results, dict):
        _print_bags(results)
        exit_on_failures(results.failures, any_succeeded=len(results.failures) < len(results.slides))
        return
    failures: dict[str, str] = {}
    for name, result in results.items():
        print_lines(f"{name}:")
        _print_bags(result)
        failures |= {f"{name}/{slide_id}": reason for slide_id, reason in result.failures.items()}
    exit_on_failures(failures, any_succeeded=len(failures) < sum(len(result.slides) for result in results.values()))


def _print_bags(result: EmbedResult) -> None:
    rows = [
        (slide.job.slide_id, slide.status, slide.tile_count, "; ".join(slide.warnings) if slide.tile_count else "")
        for slide in result.slides
    ]
    print_table(("slide", "status", "tiles", "warnings"), rows)
    if estimate := result.estimate:
        duration, megabytes = progress.format_duration(estimate.seconds), estimate.disk_bytes / 1e6
        print_lines(
            f"To do: {pluralize(estimate.tile_count, 'tile')}, about {duration} and {megabytes:,.1f} MB of disk."
        )
    elif result.bags:
        print_lines(f"{pluralize(len(result.bags), 'bag')} and a contact sheet are in {result.output_directory}")


@register_command(app, declarations.FIT)
def print_fit(result: FitResult) -> None:
    model_path = result.output_directory / "model.evoslide"
    print_lines(*result.metrics["verdict"], f"Report: {result.report}", f"Model: {model_path}")
    progress.log_message(
        "The model holds patient data: ids, labels, codes and images. To share it: evoslide export --shareable."
    )
    exit_on_failures(result.failures)


@register_command(app, declarations.QUERY, Parameter("as_json", bool, "Print JSON.", False, flags=("--json",)))
def print_query(result: QueryResult, as_json: bool) -> None:
    if as_json:
        print(json.dumps([answer.to_json() for answer in result.answers], indent=2))
    else:
        print_answers(result.answers)
    for page in result.pages:
        progress.log_message(f"Page: {page}")
    exit_on_failures(result.failures)


@register_command(app, declarations.EVALUATE)
def print_evaluate(result: EvaluateResult) -> None:
    print_lines(*result.metrics["verdict"], f"Report: {result.output_directory / 'report.html'}")
    exit_on_failures(result.failures)


@register_command(app, declarations.ADD)
def print_add(result: AddResult) -> None:
    message = f"Added {pluralize(len(result.added), 'slide')}."
    if result.updated:
        message += f" Updated: {len(result.updated):,}."
    if unchanged_count := len(result.present) - len(result.updated):
        message += f" Already there: {unchanged_count:,}."
    print_lines(message)
    exit_on_failures(result.failures)


@register_command(app, declarations.REMOVE)
def print_remove(removed_count: int) -> None:
    print_lines(
        f"Removed {pluralize(removed_count, 'case')} from the model.",
        "A study's tables, report and bags still name them.",
    )


@register_command(app, declarations.EXPORT)
def print_export(path: Path) -> None:
    print_lines(f"Wrote {path}")


@register_command(app, declarations.COMPARE)
def print_compare(result: CompareResult) -> None:
    print_lines(*(f"{name}: {state}" for name, state in result.states.items()))
    print_lines(f"Report: {result.output_directory / 'report.html'}")
    exit_on_failures(result.failures)


@register_command(app, declarations.TUMOUR)
def print_tumour(result: TumourResult) -> None:
    if isnan(result.dice):
        print_lines("Too few slides for a held-out Dice score.")
    else:
        interval = f"95 % CI {result.low:.3f} to {result.high:.3f}"
        print_lines(f"Held-out Dice {result.dice:.3f} ({interval}), on {pluralize(result.tile_count, 'tile')}.")
    print_lines(f"Wrote {result.path}")
    exit_on_failures(result.failures)


@app.command("encoders", epilog="Example: evoslide encoders")
def print_encoders() -> None:
    """List the encoders that --encoder can name."""
    from evoslide.encoders.catalogue import CATALOGUE

    rows = []
    for spec in CATALOGUE.values():
        access = "gated" if spec.gated else "open" if spec.source else "--weights"
        status = "verified" if spec.verified else "unverified"
        rows.append((spec.name, spec.mpp, spec.tile_px, spec.licence, access, status))
    print_table(("name", "um/px", "px", "licence", "access", "real weights"), rows)
