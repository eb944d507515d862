"""What a bisection found, in words and as facts.

A guilty change is a fault that was found, so its verdict is "failed". Any other ending is "not
judged": a bisection never passes a server.
"""

from collections.abc import Iterator

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Badge, Conclusion, Sentence, clip, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.bisect import storing
from dsv4lab.experiments.bisect.changes import Changes
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG, Evidence, Mixture, Outcome
from dsv4lab.experiments.bisect.narrowing import GOOD, Cause, Ending, Result
from dsv4lab.experiments.bisect.starting import LAUNCH, Starter
from dsv4lab.runs.results import Results
from dsv4lab.verdicts import Check

GUILT = say("which change is guilty")


def of_a_search(
    results: Results, starter: Starter, evidence: Evidence, result: Result
) -> Conclusion:
    changes = starter.changes
    with_it, without = _with_and_without(evidence, result.causes)
    facts: Json = {
        "guilty": changes.keys(result.guilty),
        "changes": [changes[number].shown() for number in result.guilty],
        "suspects": changes.keys(result.suspects),
        "differences": [change.shown() for change in changes],
        "judge": starter.judge,
        "ending": str(result.ending),
        "fault": starter.fault.to_json() if starter.fault else None,
        "starts_with_the_fault": list(map(str, with_it)),
        "profile": None,
        "profile_is_right": result.rest_outcome is RIGHT,
    }
    lines = [line for cause in result.causes for line in _blame(changes, cause)]
    if len(result.causes) > 1:
        lines.insert(0, say("BAD has {count} causes. Each is enough.", count=len(result.causes)))
    if starter.fault:
        why = starter.fault.why or ""
        lines.append(say("BAD's fault, by the judge {judge}: {why}", judge=starter.judge, why=why))
    if result.causes:
        lines.append(_how_often(with_it, without))
    if result.rest is not None:
        left_out = ", ".join(changes.keys(set(range(len(changes))) - result.rest))
        path = _write_the_rest(results, changes, result.rest, left_out)
        facts["profile"] = path
        lines += _about_the_rest(starter, result, left_out)
        if path:
            lines.append(say("That profile is {path}", path=path))

    if result.ending is Ending.FOUND:
        check = Check.fact(GUILT, holds=False)
    else:
        check = Check.not_made(GUILT, _why_not_judged(starter, evidence, result))
    conclusion = Conclusion(lines, facts=facts, checks=[check])
    conclusion.badges.append(Badge(name="bisect", status=conclusion.verdict))
    return conclusion


def _write_the_rest(results: Results, changes: Changes, rest: Mixture, left_out: str) -> str | None:
    try:
        mixed = changes.mixed(rest)
    except BadInput:  # its diffs do not apply, which the conclusion says
        return None
    return str(storing.write_profile(results, mixed, f"{changes.bad.name} without {left_out}."))


def _blame(changes: Changes, cause: Cause) -> Iterator[Sentence]:
    guilty = "; ".join(described(changes[number].shown()) for number in sorted(cause.guilty))
    if len(cause.guilty) == 1:
        yield say("The guilty change: {changes}.", changes=guilty)
    else:
        yield say("These changes are wrong only together: {changes}.", changes=guilty)
    if needed := cause.changes - cause.guilty:
        yield say(
            "It could not be judged without {changes}, which may have a part in the fault.",
            changes=", ".join(changes.keys(needed)),
        )


def described(shown: Json, sides: tuple[str, str] = ("good", "bad")) -> str:
    before, after = (clip(storing.written(shown[side]), 200) for side in sides)
    return f"{shown['key']} ({before} -> {after})"


def _with_and_without(
    evidence: Evidence, causes: list[Cause]
) -> tuple[list[Outcome], list[Outcome]]:
    """The outcomes of the judged starts that had a cause, and those of the others."""
    with_it: list[Outcome] = []
    without: list[Outcome] = []
    for start in evidence.starts:
        has_a_cause = any(cause.changes <= start.mixture for cause in causes)
        if start.outcome is not UNJUDGED:
            (with_it if has_a_cause else without).append(start.outcome)
    return with_it, without


def _how_often(with_it: list[Outcome], without: list[Outcome]) -> Sentence:
    return say(
        "With the cause, the fault showed in {wrong} of {starts} starts. Without it, in "
        "{wrong_without} of {others}.",
        wrong=with_it.count(WRONG),
        starts=len(with_it),
        wrong_without=without.count(WRONG),
        others=len(without),
    )


def _about_the_rest(starter: Starter, result: Result, left_out: str) -> Iterator[Sentence]:
    assert result.rest is not None
    if result.rest_outcome is not RIGHT:
        yield say(
            "BAD without {changes} could not be judged, so it may have another cause. {why}",
            changes=left_out,
            why=starter.why(result.rest),
        )
    elif starter.judge == LAUNCH:
        yield say("BAD starts without {changes}. Its answers were not judged.", changes=left_out)
    else:
        yield say("BAD without {changes} is right, as far as this judge sees.", changes=left_out)


def _why_not_judged(starter: Starter, evidence: Evidence, result: Result) -> Sentence:
    """Why no change is blamed, and what would settle it."""
    bad = frozenset(range(len(starter.changes)))
    suspects = ", ".join(starter.changes.keys(result.suspects))
    match result.ending:
        case Ending.BAD_IS_RIGHT:
            return no_fault_shown("BAD", evidence)
        case Ending.BAD_NOT_JUDGED:
            return say("{name} could not be judged. {why}", name="BAD", why=starter.why(bad))
        case Ending.GOOD_NOT_JUDGED:
            return say("{name} could not be judged. {why}", name="GOOD", why=starter.why(GOOD))
        case Ending.GOOD_IS_WRONG:
            return say(
                "GOOD is wrong too, so none of these changes is the cause. Choose a GOOD that the "
                "judge finds right. {why}",
                why=starter.why(GOOD),
            )
        case Ending.INSEPARABLE:
            return say(
                "The cause is among {changes}. No mixture that parts them could be judged.",
                changes=suspects,
            )
        case Ending.TOO_RARE:
            return say("The fault has come back too seldom to be searched for.")
        case Ending.NOT_CONFIRMED:
            return say(
                "A cause is among {changes}. A mixture that had been judged could not be judged "
                "again, so look at the machine, and run this again.",
                changes=suspects,
            )
    if not suspects:
        return out_of_starts(evidence)
    return say("A cause is among {changes}. {why}", changes=suspects, why=out_of_starts(evidence))


def no_fault_shown(name: str, evidence: Evidence) -> Sentence:
    return say(
        "{name} showed no fault. Starts: {starts}. Choose a judge that sees the fault, with "
        "--judge, --replay or --command. In a replay, give each request its expected answer.",
        name=name,
        starts=sum(bool(start.mixture) for start in evidence.starts),
    )


def out_of_starts(evidence: Evidence) -> Sentence:
    return say(
        "The limit of {count} starts was reached. To go on, raise --max-starts.",
        count=len(evidence.starts),
    )
