"""What the calls show: one check for each suite under each condition.

A model that is right on 6 of 6 whole replies and on 3 of 6 streamed ones does not score 75%.
It fails when streamed.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client import background, form
from dsv4lab.client.reply import REFUSED, server_fault
from dsv4lab.conclusion import Conclusion, Sentence, joined, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.tool_calls.stage import ToolCallSettings
from dsv4lab.frames import Rows, to_rows
from dsv4lab.profile import Profile
from dsv4lab.runs.records import UNJUDGED
from dsv4lab.verdicts import Check

# For a model that is no stand-in, where the profile sets no mark. Our own cases are easy ones.
# The MI300X study had 82 to 84% on BFCL, and our checker is stricter.
USUAL_MARK, USUAL_BFCL_MARK = 0.9, 0.6
NO_TOOLS = re.compile(r"auto-tool-choice|tool-call-parser|not support (tool|function)", re.I)
CONDITIONS = {
    "streamed": "when streamed",
    "padding_tokens": "on a long prompt",
    "load_streams": "under load",
}


@dataclass(frozen=True)
class Condition:
    streamed: bool = False
    padding_tokens: int = 0  # other text before the request
    load_streams: int = 0


PLAIN = Condition()
Place = tuple[str, Condition]  # a suite, and how it was asked


def conditions(settings: ToolCallSettings) -> Iterator[Condition]:
    """The conditions that the profile asks for. Those under load come last."""
    loads = sorted({0, settings.load_streams})
    paddings = sorted({0, settings.long_prompt_tokens or 0})
    for streams, padding, streamed in itertools.product(loads, paddings, (False, True)):
        yield Condition(streamed, padding, streams)


def counted(calls: Rows) -> list[Json]:
    """The calls as they count. One whose load did not hold is neither right nor wrong."""
    records = []
    for record in to_rows(calls):
        if not background.held(record) and record["outcome"] not in UNJUDGED:
            record = record | {"outcome": "done"}
        records.append(record)
    return records


def faults(records: list[Json]) -> str:
    """The outcomes other than `pass`, such as "2 no_call, 1 timeout"."""
    outcomes = (r["outcome"] if background.held(r) else "load_not_held" for r in records)
    counts = Counter(outcome for outcome in outcomes if outcome != "pass")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def _name(suite: str, condition: Condition) -> Sentence:
    parts = [say("{suite} calls", suite=suite)]
    if condition.streamed:
        parts.append(say("when streamed"))
    if condition.padding_tokens:
        parts.append(say("after {length} tokens", length=tokens_label(condition.padding_tokens)))
    if condition.load_streams:
        parts.append(say("among {streams} other streams", streams=condition.load_streams))
    return joined(parts, "{first}, {second}")


def _cells(records: list[Json], settings: ToolCallSettings) -> dict[Place, stats.Cell]:
    """The calls by suite and condition. A place that was planned and never asked is empty."""
    suites = [*settings.suites, *(Path(path).name for path in settings.files)]
    planned: list[Place] = list(itertools.product(suites, conditions(settings)))
    if settings.bfcl_cases:
        planned.append(("bfcl", PLAIN))
    cells = {place: stats.Cell([]) for place in planned}
    for (suite, *how), cell in stats.cells(records, "suite", *CONDITIONS).items():
        cells[suite, Condition(*how)] = cell
    return cells


def _own_mark(suite: str, settings: ToolCallSettings) -> float | None:
    return settings.bfcl_pass_mark if suite == "bfcl" else settings.pass_mark


def _mark(suite: str, settings: ToolCallSettings, is_weak: bool) -> float:
    """The share of right calls that a suite needs. With 0, its rate is only reported."""
    mark = _own_mark(suite, settings)
    if mark is not None or is_weak:
        return mark or 0
    return USUAL_BFCL_MARK if suite == "bfcl" else USUAL_MARK


def _is_broken(record: Any, is_weak: bool) -> bool:
    """Whether a call shows a fault that no pass mark excuses."""
    leaks = record["outcome"] == "leaked_markup" and not is_weak
    return bool(leaks or record.get("flaw") or server_fault(record))


def _check(name: Sentence, cell: stats.Cell, mark: float, is_weak: bool) -> Check:
    check = cell.check(name, mark)
    if not mark:  # only the form is judged, and a reply that was cut off has one too
        judged = cell.judged + cell.count("cut_off")
        missing = check.missing if judged < check.planned else ""
        check = replace(check, fault=False, judged=judged, missing=missing)
    if not all(map(background.held, cell.trials)):
        check = replace(check, missing=background.NOT_HELD)
    is_broken = any(_is_broken(record, is_weak) for record in cell.trials)
    return replace(check, fault=check.fault or is_broken)


def _turned(cells: dict[Place, stats.Cell]) -> Iterator[tuple[Place, list[Json]]]:
    """For each place, its wrong calls whose case is right in the plain condition."""
    for (suite, condition), cell in cells.items():
        plain = cells.get((suite, PLAIN), stats.Cell([])).trials
        right = {record["case"] for record in plain if record["outcome"] == "pass"}
        wrong = [r for r in cell.trials if r["outcome"] not in ("pass", "done", *UNJUDGED)]
        turned = [record for record in wrong if record["case"] in right]
        if turned:
            yield (suite, condition), turned


def _scores(records: list[Json]) -> Iterator[Sentence]:
    for (suite,), cell in stats.cells(records, "suite").items():
        yield say(
            "{suite}: {passed} of {asked} calls were right.",
            suite=suite,
            passed=cell.passed,
            asked=len(cell.trials),
        )
        if rest := faults(cell.trials):
            yield say("{suite}, the rest: {faults}.", suite=suite, faults=rest)


def _judged(records: list[Json], settings: ToolCallSettings, is_weak: bool) -> Conclusion:
    found = Conclusion(list(_scores(records)))
    cells = _cells(records, settings)
    checks: dict[Place, Check] = {}
    for place, cell in cells.items():
        mark = _mark(place[0], settings, is_weak)
        checks[place] = _check(_name(*place), cell, mark, is_weak)
        if mark and cell.is_below(mark):
            found.lines.append(
                say(
                    "{what}: {score} right, which is below the pass mark of {mark:.0%}.",
                    what=_name(*place),
                    score=cell.score,
                    mark=mark,
                )
            )
            found.facts["below_mark"] = True
    for place, turned in _turned(cells):
        line = say(
            "{what}: cases that otherwise pass fail here: {faults}.",
            what=_name(*place),
            faults=faults(turned),
        )
        if is_weak or _own_mark(place[0], settings):
            found.warnings.append(line)
        else:
            found.lines.append(line)
            checks[place] = replace(checks[place], fault=True)
    found.checks += checks.values()
    whole = stats.Cell(records)
    if whole.judged and not whole.passed:
        found.lines.append(say("With no right answer, nothing shows that the server works."))
    if records and not whole.passed:
        found.checks.append(whole.check(say("a right call"), 0))
    return found


def _why_no_calls(records: list[Json], profile: Profile) -> Sentence | None:
    if profile.model.is_ours:
        return say("The workbench's own small models call no tools.")
    refusals = [r["error"] or "" for r in records if r.get("http_status") in REFUSED]
    all_refused = len(refusals) == len(records) and all(map(NO_TOOLS.search, refusals))
    if all_refused and not profile.launches:
        return say("The server says that it takes no tools.")
    return None


def _not_offered(records: list[Json], why: Sentence) -> Conclusion:
    """No call is expected. A server that breaks on the request is at fault all the same."""
    fault = any(_is_broken(record, is_weak=True) for record in records)
    check = Check.on(say("tool calls"), records, planned=0, judged=0, fault=fault)
    return Conclusion([], checks=[replace(check, not_applying=why)])


def conclude(calls: Rows, profile: Profile, strength: form.Model = "strong") -> Conclusion:
    """Judge each suite under each condition. `strength` is the lab's.

    With no pass mark, a stand-in needs only one right call and replies in form.
    """
    records, settings = counted(calls), ToolCallSettings.of(profile)
    is_weak = profile.model.stand_in or strength == "weak"
    excused = []
    # A stand-in copies the tools that are spelt out to it, or loops on them, on a sound server too.
    if is_weak and settings.tools_in_prompt and stats.Cell(records).passed:
        excused = [r for r in records if r.get("flaw") in (form.ECHO, form.LOOP)]
        records = [r | {"flaw": None} if r in excused else r for r in records]
    if records and (why := _why_no_calls(records, profile)):
        found = _not_offered(records, why)
    else:
        found = _judged(records, settings, is_weak)
    whole = stats.Cell(records)
    found.lines += [*whole.unanswered(), *whole.flaws()]
    found.warnings += stats.Cell(excused).flaws()
    if whole.flaws():
        found.facts["faulty"] = True
    if records:
        found.badges.append(whole.badge("tool calls", found.verdict))
    if records and settings.tools_in_prompt:
        found.warnings.append(say("The tools were also spelt out in the prompt, with an example."))
    if settings.speculation_toggle and not profile.launches:
        why = say("The server was started by someone else.")
        found.checks.append(Check.not_offered(say("speculation"), why))
    return found
