"""The conclusion of the GEMM tuning: whether the table is kept, and whether shapes are left."""

from collections import Counter

from dsv4lab.conclusion import Conclusion, clip, joined, say
from dsv4lab.experiments.gemms.new_rows import (
    NO_KERNEL,
    OUT_OF_TIME,
    TIMED_OUT,
    TUNED,
    ShapeResult,
)
from dsv4lab.experiments.points.contest import THROUGHPUT, Contest, save
from dsv4lab.frames import Rows, to_rows
from dsv4lab.lab import Lab
from dsv4lab.verdicts import PASSED, Check

PROFILE_NAME = "gemms"


def conclude(lab: Lab, shapes: Rows, tuned: Rows, contest: Contest | None) -> Conclusion:
    """Say whether the table is kept. If it is, write a profile that names it."""
    (lab.run.path / f"{PROFILE_NAME}.yaml").unlink(missing_ok=True)
    counts = Counter[ShapeResult](shape["result"] for shape in to_rows(tuned))
    conclusion = Conclusion([], facts={"kept": False})
    if contest:
        conclusion += _of_table(contest)
    elif counts[TUNED]:
        why = say("It was not tried on the server. Run the whole notebook.")
        conclusion.checks.append(Check.not_made(say("the table"), why))
    return conclusion + _of_shapes(len(to_rows(shapes)), counts)


def _of_table(contest: Contest) -> Conclusion:
    """Whether the table is kept. A server that is wrong, with it or without it, is a fault."""
    old, new = contest.contenders
    conclusion = Conclusion([], checks=[old.check(), new.check()])
    if new.audit:
        conclusion.checks.append(new.audit.check)
        conclusion.warnings += new.audit.notes
    figures = {
        "old": old.figure(THROUGHPUT) or 0.0,
        "new": new.figure(THROUGHPUT) or 0.0,
        "streams": contest.rules.demands.streams,
    }
    if wrong := [contender for contender in (new, old) if contender.fault and contender.judged]:
        line = say(
            "The table is not kept. The server failed {rows}: {fault}",
            rows=wrong[0].name,
            fault=clip(str(wrong[0].fault), 500),
        )
    elif conclusion.verdict != PASSED:
        line = say("The table is not kept, since the server is not known to be right with it.")
    elif contest.winner is new and contest.confirmed:
        line = say(
            "The table is kept: {old:.4g} became {new:.4g} tok/s at streams = {streams}. "
            "Fresh restarts confirmed it, and the audit found no fault.",
            **figures,
        )
        conclusion.facts["kept"] = True
        conclusion.lines.append(save(new.point.lab, "tuned GEMM tables", PROFILE_NAME))
    else:
        line = say(
            "The table is not kept: {new:.4g} against {old:.4g} tok/s at streams = {streams}. "
            "Fresh restarts did not confirm a gain of 5% or more.",
            **figures,
        )
    conclusion.lines.insert(0, line)
    conclusion.headlines.append(("GEMM tables", line))
    return conclusion


def _of_shapes(num_missing: int, counts: Counter[ShapeResult]) -> Conclusion:
    """Whether the tuner got through the shapes that it was given."""
    name = say("the tuning of shapes")
    if not num_missing:
        why = say(
            "No log or trace shows a block-scaled FP8 GEMM that lacks a row. If "
            "AITER's log is silenced, run notebook 09b with enforce-eager first."
        )
        return Conclusion([], checks=[Check.not_offered(name, why)])
    line = say(
        "Shapes with no row: {missing}. Tuned: {tuned}.", tuned=counts[TUNED], missing=num_missing
    )
    warnings = []
    if count := counts[NO_KERNEL]:
        warnings.append(say("Shapes with no kernel within gemms.err_ratio: {count}.", count=count))
    reasons = []
    if count := counts[OUT_OF_TIME]:
        reasons.append(
            say(
                "Shapes that gemms.budget_s left no time for: {count}. Run the notebook again to "
                "go on.",
                count=count,
            )
        )
    if count := counts[TIMED_OUT]:
        reasons.append(
            say(
                "Shapes on which the tuner hung: {count}. Run the notebook again to retry them.",
                count=count,
            )
        )
    check = Check(
        name,
        planned=counts.total(),
        judged=counts[TUNED] + counts[NO_KERNEL],
        missing=joined(reasons) if reasons else "",
    )
    return Conclusion([line], warnings, checks=[check])
