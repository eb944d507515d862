"""The run of a bisection or of a tried fix: which one to go on with, and what it ends in."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import display, verdicts
from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.bisect import starting
from dsv4lab.experiments.bisect.changes import Changes
from dsv4lab.experiments.bisect.judges import Answer
from dsv4lab.experiments.bisect.narrowing import Ending
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab.evidence import date
from dsv4lab.profile import Profile
from dsv4lab.runs import Run, every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import launcher, patching, pinning, preflight, registry, surroundings, weights

QUESTION = "question"  # the file that says what a run asks, in its folder for the stage
REPLAY = "replay.json"  # its copy of the judge's requests


@dataclass(frozen=True)
class Answered:
    """What `search` and `try_fix` return. All of it is stored in the run."""

    run: Run
    stage: str
    conclusion: Json

    @property
    def verdict(self) -> verdicts.Verdict:
        verdict: verdicts.Verdict = self.conclusion["verdict"]
        return verdict

    @property
    def facts(self) -> Json:
        return dict(self.conclusion["facts"])

    @property
    def guilty(self) -> list[str]:
        return list(self.facts.get("guilty", ()))

    @property
    def starts(self) -> int:
        return int(self.facts["starts"])

    @property
    def profile(self) -> Path | None:
        """The profile that was written: BAD without its guilty changes, or with the fix."""
        return Path(self.facts["profile"]) if self.facts["profile"] else None

    def frame(self) -> Frame:
        """Each start, one a row."""
        return to_frame(_rows_of_starts(self.run))

    def __str__(self) -> str:
        return "\n".join(display.conclusion_lines(self.conclusion))

    def __repr__(self) -> str:
        return f"<{self.stage}: {self.verdict}, in the run {self.run.name}>"


def require_sound_settings(*ends: Profile) -> None:
    """Mixtures are started with no preflight, so a mistake in an end is reported now."""
    for end in ends:
        unguarded = profiles.change(end, starting.UNGUARDED)
        if problems := preflight.blocking(unguarded, preflight.settings_problems(unguarded)):
            raise BadInput(f"{end.name}: {problems[0].message}")


def _question(changes: Changes, judged_by: str) -> str:
    """A name for all that decides the starts. Stored ones count only while it is the same."""
    parts: list[object] = [judged_by]
    for end in (changes.good, changes.bad):
        parts += [end.model_dump(mode="json"), pinning.machine(end), surroundings.digest(end)]
        parts.append(patching.content(patching.plan(end)))
        if weights.are_here(end.model):
            with contextlib.suppress(BadInput):  # the start says what is wrong with them
                parts.append(launcher.load(end).model_names({}))
    return files.digest(parts)


def _to_continue(stage: str, question: str, only_open: bool) -> Run | None:
    """The latest run with this question, unless it has ended for a reason that may be mended."""
    for run in reversed(every_run()):
        path = run.path / stage / QUESTION
        if path.is_file() and files.read_text(path, 100) == question:
            ending = Results(run, stage).fact("ending")
            is_open = ending in (None, Ending.OUT_OF_STARTS)
            has_a_verdict = run.read()["stages"].get(stage, {}).get("status") != verdicts.NOT_JUDGED
            return run if is_open or (has_a_verdict and not only_open) else None
    return None


@contextlib.contextmanager
def opened(
    stage: str,
    own: Profile,
    changes: Changes,
    judged_by: str,
    words: list[str],
    again: bool,
    only_open: bool,
) -> Iterator[Results]:
    """The results of a run of the profile `own`. Its servers are stopped when the block ends.

    With `only_open`, a run that has its verdict is not used again. That is for a question that
    the user may have changed unseen, in a module that a command imports or in a rebuilt library.
    """
    earlier = None if again else _to_continue(stage, _question(changes, judged_by), only_open)
    run = earlier or Run.create(own, command=shlex.join(["dsv4lab", *words]), only=[stage])
    print(f"{'Going on with' if earlier else 'Storing it in'} {run.path}")
    results = Results(run, stage)
    with run.claimed():
        path = run.path / stage / QUESTION
        files.write(path, _question(changes, judged_by))
        had_the_weights = [weights.are_here(end.model) for end in (changes.good, changes.bad)]
        results.begin()
        try:
            yield results
        except BaseException as error:
            results.fail(error)
            raise
        finally:
            registry.release(run.key)
            if not all(had_the_weights):  # they may have been fetched
                files.write(path, _question(changes, judged_by))


def write_profile(results: Results, profile: Profile, about: str) -> Path:
    """Write a profile that starts just this server, whatever the release and the shell say."""
    name = f"{profile.name.removesuffix('-mended')[:56]}-mended"
    settings = {"name": name, "about": about, "releases": [], "model.from_variables": False}
    path = results.run.path / results.stage / f"{name}.yaml"
    profiles.save(profiles.change(profile, settings), path)
    return path


def rows_of_changes(changes: Changes) -> list[Json]:
    rows = []
    for number, change in enumerate(changes, start=1):
        shown = change.shown()
        good, bad = (written(shown[side]) for side in ("good", "bad"))
        rows.append({"#": number, "change": change.key, "good": good, "bad": bad})
    return rows


def written(value: object) -> str:
    if value is None:
        return say("not set")
    return value if isinstance(value, str) else profiles.written(value)


def _rows_of_starts(run: Run) -> list[Json]:
    rows = []
    for record in run.records.of(starting.KIND):
        answer = Answer.from_json(record["answer"])
        row = {"mixture": record["name"], "judge": answer.judge, "answers": starting.tally(record)}
        rows.append(row | {"seconds": record["seconds"], "why": answer.why or ""})
    return rows


def conclude(results: Results, changes: Changes, conclusion: Conclusion) -> Answered:
    run = results.run
    conclusion.facts["starts"] = starting.engine_starts(run)
    times = [record["time"] for record in run.records.of(starting.KIND)]
    if older := [time for time in times if time < results.opened_at]:
        line = say(
            "Stored starts reused: {count}, the last from {time}. To make them anew, pass --again.",
            count=len(older),
            time=date(max(older)),
        )
        conclusion.lines.append(line)
    results.add_rows("table", "changes", say("What differs"), rows_of_changes(changes))
    results.add_rows("table", "starts", say("The starts"), _rows_of_starts(run))
    return Answered(run, results.stage, results.conclude(conclusion))


def show(answered: Answered) -> None:
    """Show the changes, the starts and the conclusion in a notebook."""
    results = Results(answered.run, answered.stage)
    for exhibit in results.intact(results.read()["exhibits"]):
        display.table(exhibit["file"], exhibit["title"]["text"], exhibit["rows"])
    display.conclusion(answered.conclusion)
