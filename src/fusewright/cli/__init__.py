"""The command line. Each module of `commands` holds one command: a function of the module's own name."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import fusewright
from fusewright.cli import commands
from fusewright.cli.terminal import USER_ERROR, complain, warn
from fusewright.errors import Error, InputError


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fusewright {fusewright.__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile, run and inspect neural networks. The exit status is 0, 1 for a difference found, or 2 for an error."""


def _with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: a parameter that is a dataclass of options becomes one for each field."""
    own = inspect.signature(command, eval_str=True).parameters
    types: dict[str, type] = {name: item.annotation for name, item in own.items()}
    groups = {name: types[name] for name in own if dataclasses.is_dataclass(types[name])}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [item for name in own for item in (fields[name].values() if name in groups else [own[name]])]

    @functools.wraps(command)
    def spread(**arguments: object) -> None:
        built = {name: group(**{key: arguments.pop(key) for key in fields[name]}) for name, group in groups.items()}
        command(**arguments, **built)

    spread.__signature__ = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in parameters])  # type: ignore[attr-defined]
    spread.__annotations__ = {item.name: item.annotation for item in parameters}
    return spread


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    modules = {module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    app = typer.Typer(
        callback=_overview,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Importing only the command that was asked for keeps the start quick.
    for name in [name for name in arguments[:1] if name in modules] or modules:
        module = importlib.import_module(f"{commands.__name__}.{modules[name]}")
        command = _with_groups_spread(getattr(module, modules[name]))
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: warn(str(message))
            app(arguments, prog_name="fusewright")
    except (Error, OSError, MemoryError) as problem:
        complain(problem)
        if isinstance(problem, InputError) and not any(word.startswith(("-i", "--input")) for word in arguments):
            print("The inputs were random. Give real ones with -i, or their shapes with --shape.", file=sys.stderr)
        sys.exit(USER_ERROR)
