"""What the calls show: one check for each suite under each condition.

A model that is right on 6 of 6 whole replies and on 3 of 6 streamed ones does not score 75%.
It fails when streamed.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dsv4lab.client import background, form
from dsv4lab.client.reply import REFUSED, server_fault
from dsv4lab.conclusion import Conclusion, Sentence, joined, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.stats import Cell
from dsv4lab.experiments.tool_calls.cases import BFCL
from dsv4lab.experiments.tool_calls.conditions import (
    CONDITIONS,
    PLAIN,
    Condition,
    planned_conditions,
)
from dsv4lab.experiments.tool_calls.records import ToolCall
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.frames import Rows, to_rows
from dsv4lab.profile import Profile
from dsv4lab.runs.records import UNJUDGED
from dsv4lab.server import launcher
from dsv4lab.verdicts import Check

# The pass marks of a model that is no stand-in, where the profile sets none
USUAL_MARK = 0.9  # our own cases are easy ones
USUAL_BFCL_MARK = 0.6  # the MI300X study had 82 to 84%, and our judge is stricter
# How servers word it when they take no tools
NO_TOOLS = re.compile(r"auto-tool-choice|tool-call-parser|not support (tool|function)", re.I)


class Place(NamedTuple):
    """A suite, and how it was asked."""

    suite: str
    condition: Condition


def conclude(calls: Rows, profile: Profile, strength: form.Model = "strong") -> Conclusion:
    """Judge each suite under each condition. `strength` is the lab's.

    With no pass mark, a stand-in needs only one right call and replies in form.
    """
    settings = ToolCallSettings.of(profile)
    is_weak = profile.model.stand_in or strength == "weak"
    records = counted(to_rows(calls))
    excused: list[ToolCall] = []
    # A stand-in copies the tools that are spelt out to it, or loops on them, on a sound server too.
    if is_weak and settings.tools_in_prompt and Cell(records).passed:
        excused = [call for call in records if call.get("flaw") in (form.ECHO, form.LOOP)]
        records = [{**call, "flaw": ""} if call in excused else call for call in records]

    if why := _why_no_call_is_expected(records, profile):
        conclusion = _not_offered(records, why)
    else:
        conclusion = _judge_places(records, settings, is_weak)

    whole = Cell(records)
    conclusion.lines += [*whole.unanswered(), *whole.flaws()]
    conclusion.warnings += Cell(excused).flaws()
    if whole.flaws():
        conclusion.facts["faulty"] = True
    if records:
        conclusion.badges.append(whole.badge("tool calls", conclusion.verdict))
    if records and settings.tools_in_prompt:
        conclusion.warnings.append(
            say("The tools were also spelt out in the prompt, with an example.")
        )
    if settings.speculation_toggle and not launcher.of(profile).starts_server:
        why = say("The server was started by someone else.")
        conclusion.checks.append(Check.not_offered(say("speculation"), why))
    return conclusion


def counted(calls: list[ToolCall]) -> list[ToolCall]:
    """The calls as they count. One whose load did not hold is neither right nor wrong."""
    records = []
    for call in calls:
        if not background.held(call) and call["outcome"] not in UNJUDGED:
            call = {**call, "outcome": "done"}
        records.append(call)
    return records


def other_outcomes(calls: list[ToolCall]) -> str:
    """The outcomes other than `pass`, such as "2 no_call, 1 timeout"."""
    outcomes = (call["outcome"] if background.held(call) else "load_not_held" for call in calls)
    counts = Counter(outcome for outcome in outcomes if outcome != "pass")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


# A model or a server that calls no tools


def _why_no_call_is_expected(calls: list[ToolCall], profile: Profile) -> Sentence | None:
    if not calls:
        return None
    if profile.model.is_ours:
        return say("The workbench's own small models call no tools.")
    if all(map(_refuses_tools, calls)) and not launcher.of(profile).starts_server:
        return say("The server says that it takes no tools.")
    return None


def _refuses_tools(call: ToolCall) -> bool:
    return call.get("http_status") in REFUSED and bool(NO_TOOLS.search(call["error"] or ""))


def _not_offered(calls: list[ToolCall], why: Sentence) -> Conclusion:
    """No call is expected. A server that breaks on the request is at fault all the same."""
    fault = any(_is_broken(call, is_weak=True) for call in calls)
    check = Check.on(say("tool calls"), calls, planned=0, judged=0, fault=fault)
    return Conclusion([], checks=[replace(check, not_applying=why)])


# The checks


def _judge_places(calls: list[ToolCall], settings: ToolCallSettings, is_weak: bool) -> Conclusion:
    conclusion = Conclusion(list(_scores(calls)))
    cells = _cells(calls, settings)
    checks: dict[Place, Check] = {}
    for place, cell in cells.items():
        mark = _pass_mark(place.suite, settings, is_weak)
        checks[place] = _check(_name(place), cell, mark, is_weak)
        if mark and cell.is_below(mark):
            conclusion.lines.append(
                say(
                    "{what}: {score} right, which is below the pass mark of {mark:.0%}.",
                    what=_name(place),
                    score=cell.score,
                    mark=mark,
                )
            )
            conclusion.facts["below_mark"] = True

    for place, regressions in _regressions(cells):
        line = say(
            "{what}: cases that otherwise pass fail here: {faults}.",
            what=_name(place),
            faults=other_outcomes(regressions),
        )
        if is_weak or _users_mark(place.suite, settings):
            conclusion.warnings.append(line)
        else:
            conclusion.lines.append(line)
            checks[place] = replace(checks[place], fault=True)
    conclusion.checks += checks.values()

    whole = Cell(calls)
    if whole.judged and not whole.passed:
        conclusion.lines.append(say("With no right answer, nothing shows that the server works."))
    if calls and not whole.passed:
        conclusion.checks.append(whole.check(say("a right call"), 0))
    return conclusion


def _cells(calls: list[ToolCall], settings: ToolCallSettings) -> dict[Place, Cell]:
    """The calls by suite and condition. A place that was planned and never asked is empty."""
    suites = [*settings.suites, *(Path(path).name for path in settings.files)]
    planned = itertools.product(suites, planned_conditions(settings))
    cells = {Place(suite, condition): Cell([]) for suite, condition in planned}
    if settings.bfcl_cases:
        cells[Place(BFCL, PLAIN)] = Cell([])
    for (suite, *condition), cell in stats.cells(calls, "suite", *CONDITIONS).items():
        cells[Place(suite, Condition(*condition))] = cell
    return cells


def _users_mark(suite: str, settings: ToolCallSettings) -> float | None:
    return settings.bfcl_pass_mark if suite == BFCL else settings.pass_mark


def _pass_mark(suite: str, settings: ToolCallSettings, is_weak: bool) -> float:
    """The share of right calls that a suite needs. With 0, its rate is only reported."""
    users_mark = _users_mark(suite, settings)
    if users_mark is not None:
        return users_mark
    if is_weak:
        return 0
    return USUAL_BFCL_MARK if suite == BFCL else USUAL_MARK


def _check(name: Sentence, cell: Cell, mark: float, is_weak: bool) -> Check:
    check = cell.check(name, mark)
    if not mark:  # only the form is judged, and a reply that was cut off has one too
        judged = cell.judged + cell.count("cut_off")
        missing = check.missing if judged < check.planned else ""
        check = replace(check, fault=False, judged=judged, missing=missing)
    if not all(map(background.held, cell.trials)):
        check = replace(check, missing=background.NOT_HELD)
    is_broken = any(_is_broken(call, is_weak) for call in cell.trials)
    return replace(check, fault=check.fault or is_broken)


def _is_broken(call: ToolCall, is_weak: bool) -> bool:
    """Whether a call shows a fault that no pass mark excuses."""
    leaks = call["outcome"] == "leaked_markup" and not is_weak
    return bool(leaks or call.get("flaw") or server_fault(call))


def _regressions(cells: dict[Place, Cell]) -> Iterator[tuple[Place, list[ToolCall]]]:
    """Each place that has wrong calls whose case is right in the plain condition, with those."""
    for place, cell in cells.items():
        baseline = cells.get(Place(place.suite, PLAIN), Cell([]))
        right_cases = {call["case"] for call in baseline.trials if call["outcome"] == "pass"}
        wrong = [call for call in cell.trials if call["outcome"] not in ("pass", "done", *UNJUDGED)]
        if regressions := [call for call in wrong if call["case"] in right_cases]:
            yield place, regressions


# The sentences


def _name(place: Place) -> Sentence:
    condition = place.condition
    parts = [say("{suite} calls", suite=place.suite)]
    if condition.streamed:
        parts.append(say("when streamed"))
    if condition.padding_tokens:
        parts.append(say("after {length} tokens", length=tokens_label(condition.padding_tokens)))
    if condition.load_streams:
        parts.append(say("among {streams} other streams", streams=condition.load_streams))
    return joined(parts, "{first}, {second}")


def _scores(calls: list[ToolCall]) -> Iterator[Sentence]:
    for (suite,), cell in stats.cells(calls, "suite").items():
        yield say(
            "{suite}: {passed} of {asked} calls were right.",
            suite=suite,
            passed=cell.passed,
            asked=len(cell.trials),
        )
        if rest := other_outcomes(cell.trials):
            yield say("{suite}, the rest: {faults}.", suite=suite, faults=rest)
