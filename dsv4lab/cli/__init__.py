"""The `dsv4lab` command."""

import atexit
import functools
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from dsv4lab import workspace
from dsv4lab.base import privacy
from dsv4lab.cli import examine, importing, patch, trace
from dsv4lab.errors import LabError

app = typer.Typer(
    help="A workbench for bringing up DeepSeek-V4-Flash on vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(examine.app)
app.add_typer(importing.app)
app.add_typer(trace.app)
app.add_typer(patch.app, name="patch")
# These commands load few modules.
QUICK = {"check", "env", "verify", "diagnose", "plan", "import", "patch", "trace"}
QUICK |= {"--version", "--build"}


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
    """The command with all its subcommands, also those that are slow to import."""
    from dsv4lab import experiments
    from dsv4lab.cli import compare, publish, server, study

    for module in (study, *experiments.parts("command"), publish, compare):
        app.add_typer(module.app)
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
    if not set(sys.argv[1:2]) & QUICK:
        whole_app()
    try:
        _clear_orphans()
        # `--resume=RUN` means the same as `--resume RUN`.
        parts = [w.split("=", 1) if w.startswith("--resume=") else [w] for w in sys.argv[1:]]
        app([word for part in parts for word in part], prog_name="dsv4lab")
    except LabError as error:
        _leave(str(error), error.exit_status)
    except OSError as error:
        _leave(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)


def _clear_orphans() -> None:
    """Stop the server of a killed run, which would hold its GPU until someone noticed."""
    if any((workspace.cache() / "servers").glob("*/*.json")):
        from dsv4lab.server import registry

        if any(server.orphaned for server in registry.known()):
            registry.running()


def _leave(message: str, status: int) -> None:
    print(privacy.redact(message), file=sys.stderr)
    sys.exit(status)
