"""The Typer application. Each command imports its libraries when called, so `--help` is instant."""

import atexit
import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import stillhouse
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.logging import configure_console_logging
from stillhouse.utils.urls import redact_urls


class _RedactingGroup(TyperGroup):
    """Removes credentials from usage errors, which quote the rejected argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = redact_urls(error.message)
            raise


def main() -> None:
    """Run the command in `sys.argv`. A StillhouseError ends it with one message and status 1."""
    # At the default threshold, a quarter of the import time goes to collections that free nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # the final collection would take as long again
    if sys.stdout.errors == "strict":  # a class or file name may be outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    configure_console_logging()
    app = build_app()
    try:
        app()
    except StillhouseError as error:
        sys.exit(f"Error: {error}")


def build_app() -> typer.Typer:
    """Register the commands. Typer takes each command's name and help from its function."""
    from stillhouse.cli import convert, evaluate, inspect, manual, pipeline, predict, release, sweep

    app = typer.Typer(
        cls=_RedactingGroup,
        help="Turn labelled images into a tiny, accurate classifier.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_declare_global_options)
    commands = (
        *pipeline.COMMANDS,
        release.release,
        sweep.sweep,
        convert.convert,
        inspect.inspect,
        predict.predict,
        evaluate.evaluate,
        manual.manual,
    )
    for command in commands:
        app.command()(command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"stillhouse {stillhouse.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass
