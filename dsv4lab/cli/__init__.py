"""The `dsv4lab` command.

Every module with commands is read at each start. So a command imports its work when it runs.
"""

import atexit
import functools
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from dsv4lab import experiments, workspace
from dsv4lab.base import privacy
from dsv4lab.cli import (
    compare,
    examine,
    handing_on,
    importing,
    patch,
    plan,
    publish,
    run,
    server,
    setting_up,
    trace,
)
from dsv4lab.errors import LabError, refuse_twins

app = typer.Typer(
    help="A workbench for bringing up DeepSeek-V4-Flash on vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    build: Annotated[bool, typer.Option("--build", help="The same, with its code's hash.")] = False,
) -> None:
    if version or build:
        whole = workspace.version()
        print(whole if build else f"dsv4lab {whole.partition('+')[0]}")
        raise typer.Exit


@functools.cache
def whole_app() -> typer.Typer:
    """The command with all its subcommands. An experiment's are in its command.py."""
    own = (run, setting_up, examine, plan, importing, trace, publish, compare, handing_on)
    groups = [module.app for module in (*own, *experiments.parts("command"))]
    commands = [command for group in groups for command in group.registered_commands]
    refuse_twins((each.name or each.callback.__name__ for each in commands), "commands")
    for group in groups:
        app.add_typer(group)
    app.add_typer(patch.app, name="patch")
    app.add_typer(server.app, name="server")
    return app


def main() -> None:
    atexit.register(gc.freeze)  # a last collection would only delay the exit
    os.environ.update(workspace.NO_TELEMETRY)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    # A scheduler's SIGTERM and a closed terminal clean up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        _clear_orphans()
        whole_app()(_arguments(), prog_name="dsv4lab")
    except LabError as error:
        _leave(str(error), error.exit_status)
    except OSError as error:
        _leave(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)


def _arguments() -> list[str]:
    """The command line's words. `--resume=RUN` means the same as `--resume RUN`."""
    words = []
    for word in sys.argv[1:]:
        words += word.split("=", 1) if word.startswith("--resume=") else [word]
    return words


def _clear_orphans() -> None:
    """Stop the server of a killed run, which would hold its GPU until someone noticed."""
    if any((workspace.cache() / "servers").glob("*/*.json")):
        from dsv4lab.server import registry

        if any(server.orphaned for server in registry.known()):
            registry.running()


def _leave(message: str, status: int) -> None:
    print(privacy.redact(message), file=sys.stderr)
    sys.exit(status)
