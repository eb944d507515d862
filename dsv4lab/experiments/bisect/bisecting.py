"""A bisection, from its two ends to its stored run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dsv4lab.base import files, privacy
from dsv4lab.conclusion import Sentence, clip
from dsv4lab.errors import BadInput
from dsv4lab.experiments.bisect import choosing, concluding, ends, storing
from dsv4lab.experiments.bisect.changes import Changes
from dsv4lab.experiments.bisect.choosing import Choice, Panel
from dsv4lab.experiments.bisect.ends import End, Source
from dsv4lab.experiments.bisect.evidence import Evidence
from dsv4lab.experiments.bisect.narrowing import MAX_STARTS, TRIES, Ending, Search, starts_expected
from dsv4lab.experiments.bisect.own_judges import Replay
from dsv4lab.experiments.bisect.starting import Starter
from dsv4lab.frames import Frame, to_frame
from dsv4lab.profile import Settings, layers, written
from dsv4lab.runs.results import Results

STAGE = "bisect"
MAX_CHANGES = 500
# After these, another judge may do better.
UNCONFIRMED_ENDS = (
    *(Ending.BAD_IS_RIGHT, Ending.BAD_NOT_JUDGED),
    *(Ending.GOOD_IS_WRONG, Ending.GOOD_NOT_JUDGED),
)


def differences(good: Source, bad: Source, settings: Settings = None) -> Frame:
    """What differs between two launches, one change a row. Nothing is started."""
    with _compared(good, bad, settings, Choice(), install=False) as (changes, _, _):
        return to_frame(storing.rows_of_changes(changes))


def preview(good: Source, bad: Source, choice: Choice, settings: Settings) -> files.Json:
    """Print what a bisection would search and cost, and return that."""
    with _compared(good, bad, settings, choice, install=False) as (changes, bad_end, warnings):
        _announce(changes, choosing.panels(choice, bad_end), warnings, MAX_STARTS)
    shown = [change.shown() for change in changes]
    return {"differences": shown, "starts": starts_expected(len(changes)), "warnings": warnings}


def search(
    good: Source,
    bad: Source,
    *,
    judge: str | None = None,
    replay: str | Path | None = None,
    command: str | None = None,
    settings: Settings = None,
    tries: int = TRIES,
    max_starts: int = MAX_STARTS,
    again: bool = False,
    words: list[str] | None = None,
) -> storing.Answered:
    """Find the smallest set of BAD's changes that makes GOOD wrong.

    Each end is a profile, a run or a launch file, and `settings` change both. BAD gets up to
    `tries` starts to show its fault. The same call goes on with its stored starts, unless `again`.
    `words` are those of the command that makes this call.
    """
    choice = Choice(judge, files.expand(replay) if replay else None, command)
    require_limits(tries, max_starts)
    with _compared(good, bad, settings, choice, install=True) as (changes, bad_end, warnings):
        panels = choosing.panels(choice, bad_end)
        storing.require_sound_settings(changes.good, changes.bad)
        _announce(changes, panels, warnings, max_starts)
        options = [*choice.words(), *as_words(settings)]
        words = words or [STAGE, _as_a_word(good), _as_a_word(bad), *options]
        judged_by = choosing.digest(choice, panels)
        expected = starts_expected(len(changes))
        with storing.opened(
            STAGE, changes.bad, changes, judged_by, words, again, only_open=bool(command)
        ) as results:
            for panel in panels:
                keep_the_replay(results, panel)
                starter = Starter(results.run, STAGE, changes, panel, ("GOOD", "BAD"), expected)
                evidence = Evidence(starter, max_starts)
                is_last = panel is panels[-1]
                searching = Search(evidence, len(changes))
                result = searching.run(tries if is_last else 1, panel[0].needs_good_first)
                if is_last or result.ending not in UNCONFIRMED_ENDS:
                    break
                print("The canary does not tell the ends apart, so the real model is asked.")
            conclusion = concluding.of_a_search(results, starter, evidence, result)
            conclusion.warnings += warnings
            if conclusion.facts["profile"]:
                conclusion.warnings += ends.to_unset(bad_end, changes.mixed(result.rest or ()))
            conclusion.facts["judge_digest"] = choice.digest()
            return storing.conclude(results, changes, conclusion)


def require_limits(tries: int, max_starts: int) -> None:
    if tries < 1 or max_starts < 2:
        raise BadInput("--tries must be 1 or more, and --max-starts 2 or more.")


def keep_the_replay(results: Results, panel: Panel) -> None:
    """Copy the judge's requests into the run, so that a fix can be tried with them later."""
    if isinstance(panel[0], Replay):
        text = files.read_text(panel[0].path, files.JSON_LIMIT_BYTES)
        files.write(results.run.path / results.stage / storing.REPLAY, privacy.mask(text))


def as_words(settings: Settings) -> list[str]:
    """Settings as a command takes them."""
    assignments = [f"{key}={written(value)}" for key, value in layers.pairs(settings)]
    return [word for assignment in assignments for word in ("--set", assignment)]


def _as_a_word(source: Source) -> str:
    return str(source) if isinstance(source, str | Path) else source.name


@contextlib.contextmanager
def _compared(
    good: Source, bad: Source, settings: Settings, choice: Choice, install: bool
) -> Iterator[tuple[Changes, End, list[Sentence]]]:
    """The changes, BAD, and what could not be compared."""
    with ends.opened([good, bad], settings, install) as (good_end, bad_end):
        warnings = list(dict.fromkeys(good_end.warnings + bad_end.warnings))
        judged = choosing.with_needles(choice, bad_end.profile, good_end.profile)
        changes = Changes(good_end.profile, judged)
        if not changes:
            both = f"{good_end.name} and {bad_end.name}"
            same = f"Nothing that reaches the engine differs between {both}."
            raise BadInput("\n".join([same, *warnings]))
        if len(changes) > MAX_CHANGES:
            raise BadInput(f"{len(changes):,} differences is over the limit of {MAX_CHANGES}.")
        yield changes, bad_end, warnings


def _announce(
    changes: Changes, panels: list[Panel], warnings: list[Sentence], max_starts: int
) -> None:
    print("From GOOD to BAD:")
    for row in storing.rows_of_changes(changes):
        good, bad = (clip(row[side], 200) for side in ("good", "bad"))
        print(f"  {row['#']:3}  {row['change']}: {good} -> {bad}")
    for warning in warnings:
        print(f"Warning: {warning}")
    names = [judge.name for panel in panels for judge in panel]
    which = (
        names[0] if len(names) == 1 else f"the first that finds BAD wrong, of {', '.join(names)}"
    )
    print(f"The judge: {which}.")
    expected = starts_expected(len(changes))
    print(
        f"One guilty change takes at most {expected} starts. Two take about {3 * expected}, and a "
        f"fault that hides in some starts takes {6 * expected} or more. It stops at {max_starts}.\n"
        "Ctrl-C is safe: the same command goes on where it stopped."
    )
