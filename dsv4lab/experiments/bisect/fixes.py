"""Does this diff, release or setting mend it?

The failing launch and the same with the fix are started in turn, and the same judge asks both. It
is "mended" only if the fault shows without the fix, and then stays away for too long to be luck.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Badge, Conclusion, Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.bisect import bisecting, choosing, concluding, ends, judges, storing
from dsv4lab.experiments.bisect.changes import Changes, listed_files
from dsv4lab.experiments.bisect.choosing import Choice
from dsv4lab.experiments.bisect.ends import End, Source
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG, Evidence, Outcome
from dsv4lab.experiments.bisect.judges import Answer, Judge
from dsv4lab.experiments.bisect.narrowing import GOOD, MAX_STARTS, TRIES, Ending, Search
from dsv4lab.experiments.bisect.starting import LAUNCH, Starter
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, fitting, launcher, patching
from dsv4lab.verdicts import Check

STAGE = "try_fix"
NAMES = ("with the fix", "without the fix")
VERSION = re.compile(r"v?(\d+\.\d+\.\d+\S*)")
MENDED = say("whether the fix mends it")


class _FixStarter(Starter):
    def _once_it_starts(self, judge: Judge, lab: Lab) -> Answer:
        """A server that now starts, and gives wrong answers, is not mended."""
        answer = self._as_the_judge_says(judge, lab)
        if answer.outcome is not WRONG:
            return super()._once_it_starts(judge, lab)
        why = say("It now starts, but fails in another way. {why}", why=answer.why or "")
        return Answer(UNJUDGED, why, judge=LAUNCH)


def try_fix(
    failing: Source,
    *,
    diffs: Iterable[str | Path] | str | Path = (),
    release: str | Path | None = None,
    settings: Settings = None,
    judge: str | None = None,
    replay: str | Path | None = None,
    command: str | None = None,
    tries: int = TRIES,
    max_starts: int = MAX_STARTS,
    again: bool = False,
    words: list[str] | None = None,
) -> storing.Answered:
    """Whether a fix mends a failing launch: a bisection's run, another run, a profile or a file.

    The fix is `diffs`, another `release` (an interpreter, an image or a version), `settings`, or
    all of them. A bisection's own judge is used, unless another is named.
    """
    choice = Choice(judge, files.expand(replay) if replay else None, command)
    bisecting.require_limits(tries, max_starts)
    paths = [diffs] if isinstance(diffs, str | Path) else list(diffs)
    if not (paths or release or settings):
        raise BadInput("Name a fix to try, with --diff, --release or --set.")
    with ends.opened([failing], settings=None) as (end,):
        fixed = _with_diffs(_with_release(end.profile, release, settings), paths)
        choice, earlier = _as_the_bisection_did(choice, end)
        changes = Changes(fixed, choosing.with_needles(choice, end.profile, fixed))
        if not changes:
            raise BadInput(f"That fix changes nothing that reaches the engine of {end.name}.")
        panels = choosing.panels(choice, end)
        own = changes.mixed(GOOD)
        storing.require_sound_settings(own, changes.bad)
        tried = "; ".join(concluding.described(each.shown(), ("bad", "good")) for each in changes)
        print(f"The fix: {tried}")
        outcomes = [Outcome(each) for each in earlier.get("starts_with_the_fault", ())]
        expected = _starts_expected(outcomes)
        print(f'"Mended" takes about {expected} starts, and "not mended" 2.')
        words = words or [
            "try-fix",
            end.name,
            *_as_words(paths, release, settings),
            *choice.words(),
        ]
        baseline = _baseline(end) if choice.judge == "fingerprint" else None
        judged_by = files.digest(choosing.digest(choice, panels), baseline, earlier.get("fault"))
        with storing.opened(
            STAGE, own, changes, judged_by, words, again, only_open=True
        ) as results:
            if baseline:
                files.write(results.run.path / STAGE / judges.BASELINE, baseline)
            for panel in panels:
                starter = _FixStarter(results.run, STAGE, changes, panel, NAMES, expected)
                if earlier:
                    starter.fault = Answer.from_json(earlier["fault"])
                evidence = Evidence(starter, max_starts)
                is_last = panel is panels[-1]
                ending = Search(evidence, len(changes)).try_fix(tries if is_last else 1, outcomes)
                if is_last or ending not in (Ending.BAD_IS_RIGHT, Ending.BAD_NOT_JUDGED):
                    break
                print("The canary does not show the fault, so the real model is asked.")
            conclusion = _conclude(results, starter, evidence, ending, tried)
            if outcomes and ending is Ending.MENDED:
                conclusion.lines.insert(2, _in_the_bisection(outcomes))
            conclusion.warnings += end.warnings + ends.to_unset(end, own)
            return storing.conclude(results, changes, conclusion)


def _starts_expected(earlier: list[Outcome]) -> int:
    """The starts that a fix takes if it works, and if the fault shows whenever it is asked for."""
    evidence = Evidence(lambda mixture, enough: [WRONG if mixture else RIGHT], MAX_STARTS)
    Search(evidence, 1).try_fix(earlier=earlier)
    return len(evidence.starts)


# The fix


def _as_words(diffs: list[str | Path], release: str | Path | None, settings: Settings) -> list[str]:
    words = ["--release", str(release)] if release else []
    for diff in diffs:
        words += ["--diff", str(diff)]
    return words + bisecting.as_words(settings)


def _with_release(profile: Profile, release: str | Path | None, settings: Settings) -> Profile:
    """The profile on another engine, with the flags that its `releases` give for that one."""
    changed = profiles.change(
        profile, _release_as_settings(profile, str(release)) if release else {}
    )
    changed = profiles.change(changed, settings)
    if not launcher.of(changed).starts_server:
        raise BadInput("A fix is tried on a server that the workbench starts.")
    if launcher.of(changed).is_on_this_machine and not engines.ensure(changed.engine):
        raise BadInput(engines.missing(changed.engine))
    has_moved = patching.installed(changed) != patching.installed(profile)
    return fitting.to_release(changed) if has_moved else changed


def _release_as_settings(profile: Profile, release: str) -> Json:
    if not launcher.of(profile).is_on_this_machine:
        return {"stack.image": release, "patches.vllm_dir": None}
    if version := VERSION.fullmatch(release):
        return {"engine.python": _interpreter_with(profile, version[1])}
    path = files.expand(release)
    if path.is_dir():
        path = path / "bin" / "python"
    return {"engine.python": str(path.absolute()) if "/" in str(path) else release}


def _interpreter_with(profile: Profile, version: str) -> str:
    for python in engines.other_interpreters():
        installed = str(engines.describe(python).get(profile.engine.kind))
        if version in (installed, installed.partition("+")[0]):
            return python
    raise BadInput(
        f"No interpreter on PATH has {engines.label(profile)} {version}. Install it in an "
        "environment of its own, and give that folder to --release."
    )


def _with_diffs(profile: Profile, diffs: list[str | Path]) -> Profile:
    """The diffs go on last. A new version of a file that the profile has takes its place."""
    if not diffs:
        return profile
    if not engines.is_vllm(profile):
        raise BadInput(f"Only vLLM can be patched, and this engine is {engines.label(profile)}.")
    paths = listed_files(profile)
    for diff in (files.expand(each).absolute() for each in diffs):
        if not diff.exists():
            raise BadInput(f"There is no file {diff}.")
        names = [Path(path).name for path in paths]
        if names.count(diff.name) == 1:
            paths[names.index(diff.name)] = str(diff)
        else:
            paths.append(str(diff))
    return profiles.change(profile, {"patches.files": paths})


# The judge


def _as_the_bisection_did(choice: Choice, end: End) -> tuple[Choice, Json]:
    """The judge of a bisection's run, and that run's facts if they speak of the same judge."""
    conclusion = Results(end.run, bisecting.STAGE).read()["conclusion"] if end.run else None
    if not (end.run and conclusion and conclusion["facts"]["fault"]):
        return choice, {}
    facts = conclusion["facts"]
    judge = facts["judge"]
    if judge == "command" and not choice.words():
        # A run may come from someone else, so what it stores is never run.
        raise BadInput(
            f"The run {end.name} was judged by a command. Give it again, with --command."
        )
    if choice.words():
        is_the_same = choice.judge == judge or choice.digest() == facts["judge_digest"]
        return choice, facts if is_the_same else {}
    if judge == "replay":
        return Choice(replay=end.run.path / bisecting.STAGE / storing.REPLAY), facts
    return Choice("needle" if judge == LAUNCH else judge), facts


def _baseline(end: End) -> str:
    """The fingerprint of a server that is right, as JSON."""
    from dsv4lab.experiments.accuracy import fingerprint

    source = profiles.value(end.profile, "accuracy.against")
    if end.run and (of_good := end.run.path / bisecting.STAGE / judges.BASELINE).is_file():
        source = of_good
    if not source:
        raise BadInput("The fingerprint needs a baseline. Bisect first, or set accuracy.against.")
    return fingerprint.load(source).model_dump_json()


# The conclusion


def _conclude(
    results: Results, starter: Starter, evidence: Evidence, ending: Ending, tried: str
) -> Conclusion:
    changes = starter.changes
    lines = []
    facts: Json = {
        "mended": {Ending.MENDED: True, Ending.GOOD_IS_WRONG: False}.get(ending),
        "fix": [change.key for change in changes],
        "judge": starter.judge,
        "ending": str(ending),
        "profile": None,
    }
    if ending is Ending.MENDED:
        about = f"{changes.bad.name} with a fix."
        facts["profile"] = str(storing.write_profile(results, changes.mixed(GOOD), about))
        lines = [say("Mended, by {changes}.", changes=tried), _how_often(starter, evidence)]
        if starter.judge == LAUNCH:
            lines.append(say("The server now starts, and the judge found no wrong answer."))
        lines.append(say("That profile is {path}", path=facts["profile"]))
        check = Check.fact(MENDED, holds=True)
    elif ending is Ending.GOOD_IS_WRONG:
        lines = [say("Not mended, by {changes}.", changes=tried), starter.why(GOOD)]
        check = Check.fact(MENDED, holds=False)
    else:
        check = Check.not_made(MENDED, _why_not_judged(starter, evidence, ending))
    conclusion = Conclusion(lines, facts=facts, checks=[check])
    conclusion.badges.append(Badge(name="try fix", status=conclusion.verdict))
    return conclusion


def _how_often(starter: Starter, evidence: Evidence) -> Sentence:
    without = evidence.with_the_fault()
    return say(
        "Without the fix, the judge {judge} saw the fault in {wrong} of {starts} starts. With it, "
        "in 0 of {others}.",
        judge=starter.judge,
        wrong=sum(start.outcome is WRONG for start in without),
        starts=len(without),
        others=sum(start.mixture == GOOD for start in evidence.starts),
    )


def _in_the_bisection(outcomes: list[Outcome]) -> Sentence:
    return say(
        "The bisection had seen it in {wrong} of {starts} starts.",
        wrong=outcomes.count(WRONG),
        starts=len(outcomes),
    )


def _why_not_judged(starter: Starter, evidence: Evidence, ending: Ending) -> Sentence:
    if ending is Ending.OUT_OF_STARTS:
        return concluding.out_of_starts(evidence)
    without = say("The server without the fix")
    if ending is Ending.BAD_IS_RIGHT:
        return concluding.no_fault_shown(without, evidence)
    name = without if ending is Ending.BAD_NOT_JUDGED else say("The server with the fix")
    why = starter.why(evidence.starts[-1].mixture)
    return say("{name} could not be judged. {why}", name=name, why=why)
