"""Building a command's Python function from the declaration that the command line also uses."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any, get_args, get_origin

from evoslide.utils.errors import EvoslideError
from evoslide.utils.options import get_option_help

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: Any  # the type that the command line parses
    help: str
    default: Any = REQUIRED
    section: str = "Options"
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # on the command line; by default the name with dashes

    def describe(self) -> str:
        """Return the help, with the default where it is a value."""
        has_value = self.default is not REQUIRED and self.default and self.default is not True
        return f"{self.help} Default: {self.default}." if has_value else self.help

    def convert(self, value: Any) -> Any:
        """Convert a caller's `value`: None to the default, a string to a path or to a list of one."""
        if value is None:
            return None if self.default is REQUIRED else self.default
        if isinstance(value, str | os.PathLike) and Path in (self.annotation, *get_args(self.annotation)):
            return Path(value)
        if isinstance(value, str) and get_origin(self.annotation) is list:
            return [value]
        if isinstance(value, list | tuple | set) and not self._accepts_several():
            raise EvoslideError(f"{self.name} takes one value, not a {type(value).__name__}; got {value!r}.")
        return value

    def _accepts_several(self) -> bool:
        return any(get_origin(option) in (list, tuple) for option in (self.annotation, *get_args(self.annotation)))


@dataclass(frozen=True)
class OptionGroup:
    """The options that are fields of `config_type`. The implementation receives one instance, as `keyword`."""

    keyword: str
    config_type: Any  # a dataclass, with fields from `define_option` and optionally a method `check()`
    only: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    def iterate_parameters(self) -> Iterator[Parameter]:
        for field in fields(self.config_type):
            option = get_option_help(field)
            if option and field.name not in self.exclude and (self.only is None or field.name in self.only):
                yield Parameter(field.name, field.type, option.text, field.default, option.section, option.metavar)


@dataclass(frozen=True)
class Command:
    """A command's declaration. Its implementation is the function `name` in `evoslide.commands.<name>`."""

    name: str
    summary: str
    example: str  # the arguments of an example on the command line
    arguments: Sequence[Parameter]  # positional in Python, and on the command line unless they have `flags`
    options: Sequence[Parameter] = ()
    groups: Sequence[OptionGroup] = ()

    @property
    def keyword_parameters(self) -> list[Parameter]:
        return [*self.options, *(parameter for group in self.groups for parameter in group.iterate_parameters())]


def implements[Result](command: Command) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Turn an implementation into the public function, with a named and documented parameter for every option."""

    def decorate(implementation: Callable[..., Result]) -> Callable[..., Result]:
        parameters = [*command.arguments, *command.keyword_parameters]
        signature = _create_signature(command, inspect.signature(implementation))

        @wraps(implementation)
        def function(*args: Any, **kwargs: Any) -> Result:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{command.name}() {error}") from None
            values = {parameter.name: parameter.convert(given.get(parameter.name)) for parameter in parameters}
            configs = {}
            for group in command.groups:
                names = [parameter.name for parameter in group.iterate_parameters()]
                configs[group.keyword] = config = group.config_type(**{name: values.pop(name) for name in names})
                if hasattr(config, "check"):
                    config.check()
            return implementation(**values, **configs)

        vars(function)["__signature__"] = signature
        function.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        function.__annotations__["return"] = signature.return_annotation
        function.__doc__ = _create_docstring(command, signature, inspect.getdoc(implementation) or "")
        return function

    return decorate


def _create_signature(command: Command, implemented: inspect.Signature) -> inspect.Signature:
    def convert_parameter(parameter: Parameter, kind: Any) -> inspect.Parameter:
        annotation = parameter.annotation
        if parameter.name in implemented.parameters:
            annotation = implemented.parameters[parameter.name].annotation
        if get_origin(annotation) is not tuple and Path in (annotation, *get_args(annotation)):
            annotation = str | annotation
        return inspect.Parameter(parameter.name, kind, default=parameter.default, annotation=annotation)

    positional = [convert_parameter(item, inspect.Parameter.POSITIONAL_OR_KEYWORD) for item in command.arguments]
    keywords = [convert_parameter(item, inspect.Parameter.KEYWORD_ONLY) for item in command.keyword_parameters]
    return inspect.Signature([*positional, *keywords], return_annotation=implemented.return_annotation)


def _create_docstring(command: Command, signature: inspect.Signature, implementation_docstring: str) -> str:
    """Return a numpydoc docstring. `implementation_docstring` holds any details, then the section `Returns`."""
    details, heading, returns = implementation_docstring.partition("Returns\n-------")
    lines = ["Parameters", "----------"]
    for parameter in [*command.arguments, *command.keyword_parameters]:
        type_name = inspect.formatannotation(signature.parameters[parameter.name].annotation)
        lines += [f"{parameter.name} : {type_name}", f"    {parameter.describe()}"]
    return "\n\n".join(filter(None, [command.summary, details.strip(), "\n".join(lines), heading + returns]))
