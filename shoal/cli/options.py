"""Makes commands whose flags are settings, so that each is declared once."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any

import typer

from shoal.errors import ShoalError
from shoal.process import logs
from shoal.process.exits import INTERRUPTED, REFUSED
from shoal.process.settings import FLAGS, REPEATED, Settings, flag, variable

_CONFIG = typer.Option(metavar="FILE.yaml", help="A file of settings. Variable: SHOAL_CONFIG.")
_SCRIPT = typer.Argument(help="A Python script and its arguments.")


@contextmanager
def refusing(command: str) -> Iterator[None]:
    """Turn bad input into a message and an exit status."""
    try:
        yield
    except ShoalError as error:
        logs.show(f"shoal {command}: {error}")
        raise typer.Exit(REFUSED) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShoalError(
            f"{error}. Install Shoal with its extra {name!r}: in its checkout, run "
            f'pip install ".[{name}]"'
        ) from None


def add_command(
    app: typer.Typer,
    function: Callable[..., int],
    *names: str,
    script: bool = False,
    asks: Sequence[str] = (),
) -> None:
    """`function` gets the settings, and the script if it takes one, and returns an exit status.

    Of the settings in `asks`, it gets only those given as flags, or else only the first: a variable
    or a config file may have them for another command.
    """

    def command(config: str | None, script: list[str] | None = None, **flags: Any) -> None:
        with refusing(function.__name__):
            joined = {name: ",".join(flags[name]) for name in REPEATED if flags.get(name)}
            settings = Settings.load(flags | dict.fromkeys(REPEATED) | joined, config)
            asked = [name for name in asks if flags[name]] or asks[:1]
            unasked: dict[str, Any] = dict.fromkeys(set(asks) - set(asked))
            settings = replace(settings, **unasked)
            logs.configure(function.__name__, settings)
            if script and not os.path.isfile(script[0]):
                raise ShoalError(
                    f"There is no script {script[0]!r}. Name a Python file after the flags."
                )
            status = function(settings, script) if script else function(settings)
        raise typer.Exit(status)

    annotations: dict[str, Any] = {"script": Annotated[list[str], _SCRIPT]} if script else {}
    annotations |= {name: _option(name) for name in (*asks, *names, "log_level", "log_format")}
    annotations["config"] = Annotated[str | None, _CONFIG]
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if name == "script" else None,
            annotation=annotation,
        )
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = annotations
    # What follows the script's name is the script's, even if it looks like one of our flags.
    context = {"allow_interspersed_args": False}
    app.command(function.__name__, help=function.__doc__, context_settings=context)(command)


def _option(name: str) -> Any:
    setting = FLAGS[name]
    default = f" Default: {setting.default}." if setting.default else ""
    text = f"{setting.metadata['help']}{default} Variable: {variable(name)}."
    if setting.type is bool:
        return Annotated[bool | None, typer.Option(flag(name), help=text)]
    option = typer.Option(flag(name), metavar=setting.metadata["metavar"], help=text)
    return (
        Annotated[list[str] | None, option] if name in REPEATED else Annotated[str | None, option]
    )
