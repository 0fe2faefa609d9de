"""Turning a command's declaration into a Typer command."""

import inspect
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from evoslide.commands.interface import REQUIRED, Command, Parameter
from evoslide.utils.errors import EvoslideError
from evoslide.utils.options import format_flag

type Printer = Callable[..., None]


class _SingleValueCommand(TyperCommand):
    """Refuses a repeated option that takes one value. Typer would keep the last value and drop the others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise EvoslideError(
                    f"{option.opts[0]} was given {count} times, but cannot be repeated. Give it once, and run the "
                    "command again for each other value."
                )
        return super().parse_args(ctx, args)


def register_command(app: typer.Typer, command: Command, *print_options: Parameter) -> Callable[[Printer], Printer]:
    """Add `command` to `app`. The decorated function receives the command's result, and `print_options` by keyword.

    The command's module is imported only when it runs, so that `--help` is fast.
    """

    def decorate(print_result: Printer) -> Printer:
        def run_command(**arguments: Any) -> None:
            print_arguments = {option.name: arguments.pop(option.name) for option in print_options}
            function = getattr(import_module(f"evoslide.commands.{command.name}"), command.name)
            print_result(function(**arguments), **print_arguments)

        parameters = [_convert_parameter(argument, not argument.flags) for argument in command.arguments]
        parameters += [_convert_parameter(option, False) for option in (*print_options, *command.keyword_parameters)]
        vars(run_command)["__signature__"] = inspect.Signature(parameters)
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        example = f"Example: evoslide {command.name} {command.example}"
        app.command(command.name, cls=_SingleValueCommand, help=command.summary, epilog=example)(run_command)
        return print_result

    return decorate


def _convert_parameter(parameter: Parameter, is_positional: bool) -> inspect.Parameter:
    """Return Typer's form of `parameter`. An omitted one becomes None, which the command replaces by its default."""
    settings: dict[str, Any] = {"help": parameter.describe(), "metavar": parameter.metavar, "show_default": False}
    if is_positional:
        declaration = typer.Argument(**settings)
    else:
        flags = parameter.flags or (format_flag(parameter.name),)
        declaration = typer.Option(*flags, rich_help_panel=parameter.section, **settings)
    is_required = parameter.default is REQUIRED
    annotation = parameter.annotation if is_required else parameter.annotation | None
    return inspect.Parameter(
        parameter.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=REQUIRED if is_required else None,
        annotation=Annotated[annotation, declaration],
    )
