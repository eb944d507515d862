"""The commands that write files for someone who has no workbench."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dsv4lab.base.files import Json
from dsv4lab.cli.common import AsJson, ProfileName, Set, answering, tell
from dsv4lab.cli.setting_up import STACK_FORCE_HELP

if TYPE_CHECKING:
    from dsv4lab.report.handed_on import Written

app = typer.Typer()
RUNS_HELP = "A failed run, or a profile for its latest. A bisect or a locate adds what is guilty."
Folder = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]


@app.command()
def export(
    name: ProfileName,
    out: Folder,
    settings: Set = None,
    force: Annotated[bool, Option("--force", help=STACK_FORCE_HELP)] = False,
    as_json: AsJson = False,
) -> None:
    """Write the patched stack as one patch, a start script and a Dockerfile."""
    from dsv4lab.report import export as exporting

    with answering(as_json) as answer:
        answer |= _answer(exporting.write(name, out, settings, force), as_json)
        tell(as_json, "There, run: MODEL_DIR=/path/to/weights PYTHON=/path/to/python ./start.sh")


@app.command("bug-report")
def bug_report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help=RUNS_HELP)],
    out: Folder,
    stage: Annotated[str | None, Option(help="By default the first that failed.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a failed run as an issue for vLLM, with a script that shows the fault."""
    from dsv4lab.report import bug_report as reporting

    with answering(as_json) as answer:
        answer |= _answer(reporting.write(runs, out, stage), as_json)
        tell(as_json, "Nothing was posted. Read them, and paste issue.md into a new issue.")


def _answer(written: Written, as_json: bool) -> Json:
    tell(as_json, *(f"Warning: {line}" for line in written.warnings))
    tell(as_json, f"Written to {written.folder}: {', '.join(written.names)}")
    return {"ok": True, "files": list(map(str, written.files)), "warnings": written.warnings}
