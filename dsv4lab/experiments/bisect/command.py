"""The commands `bisect` and `try-fix`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dsv4lab.base.files import Json, expand
from dsv4lab.cli.common import AsJson, Outputs, Set, answering, use_outputs

if TYPE_CHECKING:
    from dsv4lab.experiments.bisect.storing import Answered

app = typer.Typer()
END_HELP = "A profile, a run or a launch file."
JudgeName = Annotated[str | None, Option(help="canary, needle, audit or fingerprint.")]
ReplayFile = Annotated[Path | None, Option(help="Judge by these requests: JSONL, or an audit's.")]
COMMAND_HELP = "Judge by this shell command. It gets $URL, and exits 0 if right and 1 if wrong."
Command = Annotated[str | None, Option(help=COMMAND_HELP)]
Tries = Annotated[int, Option(help="Starts of the failing launch, until its fault shows.")]
MaxStarts = Annotated[int, Option(help="Stop after so many mixtures.")]
Again = Annotated[bool, Option("--again", help="Use no stored start.")]
FOR_PROGRAMS = ("guilty", "starts", "judge", "changes", "suspects", "differences", "mended", "fix")


@app.command()
def bisect(
    good: Annotated[str, Argument(metavar="GOOD", help=END_HELP)],
    bad: Annotated[str, Argument(metavar="BAD", help=END_HELP)],
    judge: JudgeName = None,
    replay: ReplayFile = None,
    command: Command = None,
    settings: Set = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the changes, and stop.")] = False,
    tries: Tries = 12,
    max_starts: MaxStarts = 200,
    again: Again = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Find the change between two launches that makes the server wrong. --set changes both.

    Exits 1 when it has found one, and 3 when it could not tell.
    """
    from dsv4lab.experiments.bisect import bisecting, choosing

    with answering(as_json) as answer:
        use_outputs(out)
        if dry_run:
            choice = choosing.Choice(judge, expand(replay) if replay else None, command)
            answer |= {"ok": True} | bisecting.preview(good, bad, choice, settings)
            return
        found = bisecting.search(
            good,
            bad,
            judge=judge,
            replay=replay,
            command=command,
            settings=settings,
            tries=tries,
            max_starts=max_starts,
            again=again,
            words=sys.argv[1:],
        )
        answer |= _told(found)


@app.command("try-fix")
def try_fix(
    failing: Annotated[
        str, Argument(metavar="FAILING", help=f"{END_HELP} Best, a bisection's run.")
    ],
    diff: Annotated[list[Path] | None, Option(help="A diff or an edited file to add.")] = None,
    release: Annotated[str | None, Option(help="An interpreter, an image or a version.")] = None,
    settings: Set = None,
    judge: JudgeName = None,
    replay: ReplayFile = None,
    command: Command = None,
    tries: Tries = 12,
    max_starts: MaxStarts = 200,
    again: Again = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Does this diff, release or setting mend a failing launch?

    Exits 0 if it is mended, 1 if it is not, and 3 when it could not tell.
    """
    from dsv4lab.experiments.bisect import fixes

    with answering(as_json) as answer:
        use_outputs(out)
        tried = fixes.try_fix(
            failing,
            diffs=diff or (),
            release=release,
            settings=settings,
            judge=judge,
            replay=replay,
            command=command,
            tries=tries,
            max_starts=max_starts,
            again=again,
            words=sys.argv[1:],
        )
        answer |= _told(tried)


def _told(answered: Answered) -> Json:
    """Print the conclusion, and return the command's answer."""
    print(f"\n{answered}\nStarts: {answered.starts}. Stored in {answered.run.path}")
    facts = answered.facts
    answer = {"ok": answered.conclusion["passed"], "verdict": answered.verdict}
    answer |= {name: facts[name] for name in FOR_PROGRAMS if name in facts}
    answer |= {"ending": facts["ending"], "profile": facts["profile"]}
    return answer | {"run": str(answered.run.path), "message": str(answered)}
