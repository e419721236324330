"""The `tensorferry` command. Exit status: 0 done, 1 a check found a fault, 2 the job could not be done."""

import importlib
import io
import pkgutil
import signal
import sys
from typing import Annotated

import typer

from tensorferry.cli import commands
from tensorferry.cli.terminal import print_error
from tensorferry.errors import TensorferryError
from tensorferry.limits import room_for_nesting


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("tensorferry", version("tensorferry"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Bring TensorFlow models, checkpoints and TFRecords to PyTorch, without TensorFlow."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A polite kill then removes unfinished outputs, as Ctrl-C does.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with room_for_nesting():
            build_app()(arguments, prog_name="tensorferry")
    except (TensorferryError, OSError) as error:
        print_error(str(error))
        sys.exit(2)
    except MemoryError:
        print_error("There is not enough memory for this job.")
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, handler)
