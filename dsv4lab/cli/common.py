"""Options and output that the commands share."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from dsv4lab import verdicts
from dsv4lab.base import privacy
from dsv4lab.base.files import Json, expand
from dsv4lab.errors import BadInput, LabError
from dsv4lab.verdicts import Check

ProfileName = Annotated[str, typer.Argument(metavar="PROFILE", help="A profile's name or path.")]
SET_HELP = "Change a setting, such as needle.lengths=2K,8K."
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=SET_HELP)]
AnyProfile = Annotated[str | None, typer.Argument(metavar="[PROFILE]", help="A name or path.")]
DEFAULT_PROFILES = ["cpu", "mini"]
Profiles = Annotated[
    list[str] | None, typer.Argument(help="Names or paths. By default cpu, then mini.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Outputs = Annotated[Path | None, typer.Option("--out", help="The folder for runs/ and site/.")]


def use_outputs(folder: Path | None) -> None:
    if folder is not None:
        if (path := expand(folder).absolute()).exists() and not path.is_dir():
            raise BadInput(f"--out {folder} is a file, not a folder.")
        os.environ["DSV4LAB_OUT"] = str(path)


@contextlib.contextmanager
def answering(as_json: bool) -> Iterator[Json]:
    """Yields the answer to fill in. With --json it is all that standard output gets."""
    answer: Json = {}
    try:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield answer
    except (LabError, OSError) as error:
        answer |= {"ok": False, "error": privacy.redact(str(error))}
        raise
    finally:
        if as_json and answer:
            print(json.dumps(privacy.mask(answer), indent=1))
    if "verdict" in answer:
        raise typer.Exit(verdicts.EXIT_STATUS[answer["verdict"]])
    if answer.get("ok") is False:
        raise typer.Exit(1)


def judged(checks: Iterable[Check]) -> Json:
    """The keys of a command's answer that give its verdict, and so its exit status."""
    verdict = verdicts.decide(checks)
    return {"ok": verdict == verdicts.PASSED, "verdict": verdict}


def tell(as_json: bool, *lines: object) -> None:
    """Print the answer in words, where JSON was not asked for."""
    if as_json:
        return
    for line in lines:
        print(privacy.mask(str(line)))
