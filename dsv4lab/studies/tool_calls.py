"""Tool calls in every manner that production sees, and what their outcomes show."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict

from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.files import Json
from dsv4lab.probes import traffic
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.probes.tools import asking, bfcl, cases
from dsv4lab.probes.tools.asking import Manner
from dsv4lab.profile import Profile
from dsv4lab.studies.recall import UNJUDGED, wilson

MANNER = ("suite", "streamed", "padding_tokens", "load_streams")


def own_suites(target: Target, profile: Profile) -> list[Json]:
    settings = profile.tool_calls
    chosen = [case for suite in settings.suites for case in cases.own(suite)]
    records = []
    for streams in sorted({0, settings.load_streams}):
        with contextlib.ExitStack() as stack:
            loaded: set[str] = set()

            def prepare(
                endpoint: Endpoint, streams: int = streams, loaded: set[str] = loaded
            ) -> None:
                if streams and endpoint.start not in loaded:
                    stack.close()
                    stack.enter_context(traffic.background(endpoint, profile.load, streams))
                    loaded.add(endpoint.start)

            paddings = sorted({0, settings.long_prompt_tokens or 0})
            for padding, streamed, case in itertools.product(paddings, (False, True), chosen):
                records.append(
                    asking.ask(target, settings, case, Manner(streamed, padding, streams), prepare)
                )
    return records


def bfcl_subset(target: Target, profile: Profile) -> list[Json]:
    settings = profile.tool_calls
    chosen = bfcl.cases(settings.bfcl_cases) if settings.bfcl_cases else []
    return [asking.ask(target, settings, case, Manner(), lambda endpoint: None) for case in chosen]


def _score(records: list[Json]) -> tuple[int, int]:
    outcomes = [record["outcome"] for record in records if record["outcome"] not in UNJUDGED]
    return outcomes.count("pass"), len(outcomes)


def _faults(records: list[Json]) -> str:
    counts = Counter(record["outcome"] for record in records if record["outcome"] != "pass")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def _grouped(records: list[Json], *by: str) -> dict[tuple[object, ...], list[Json]]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[name] for name in by)].append(record)
    return groups


def rates(records: list[Json]) -> list[Json]:
    rows = []
    for manner, group in _grouped(records, *MANNER).items():
        passed, judged = _score(group)
        low, high = wilson(passed, judged) if judged else (None, None)
        score = {
            "pass": passed,
            "judged": judged,
            "low_95": low,
            "high_95": high,
            "other": _faults(group),
        }
        rows.append(dict(zip(MANNER, manner, strict=True)) | score)
    return rows


def listing(records: list[Json]) -> list[Json]:
    names = (*MANNER, "case", "outcome", "detail", "calls", "prompt_tokens", "seconds")
    return [{name: record[name] for name in names} for record in records]


def _only_when(records: list[Json]) -> list[Sentence]:
    """Cases that pass alone, short and whole, and fail in another manner: the server's doing."""
    plain = {
        (r["suite"], r["case"])
        for r in records
        if r["outcome"] == "pass" and not any(r[name] for name in MANNER[1:])
    }
    manners = {
        "streamed": "when streamed",
        "padding_tokens": "on a long prompt",
        "load_streams": "under load",
    }
    found = []
    for name, when in manners.items():
        alone = [
            r
            for r in records
            if r[name] and not any(r[other] for other in manners if other != name)
        ]
        broken = [
            r
            for r in alone
            if (r["suite"], r["case"]) in plain and r["outcome"] not in ("pass", *UNJUDGED)
        ]
        if broken:
            text = "Cases that otherwise pass fail {when}: {faults}."
            found.append(say(text, when=say(when), faults=_faults(broken)))
    return found


def conclude(records: list[Json], profile: Profile) -> Conclusion:
    settings = profile.tool_calls
    conclusion = Conclusion([], _only_when(records))
    for (suite,), group in _grouped(records, "suite").items():
        passed, judged = _score(group)
        low, high = wilson(passed, judged)
        text = (
            "{suite}: {passed} of {judged} calls were right (95% interval {low:.0%} to {high:.0%})."
        )
        conclusion.lines.append(
            say(text, suite=str(suite), passed=passed, judged=judged, low=low, high=high)
        )
        if faults := _faults(group):
            conclusion.lines.append(
                say("{suite}, the rest: {faults}.", suite=str(suite), faults=faults)
            )
        mark = settings.bfcl_pass_mark if suite == "bfcl" else settings.pass_mark
        if passed < mark * (judged or 1):
            conclusion.lines.append(say("That is below the pass mark of {mark:.0%}.", mark=mark))
            conclusion.passed = False
    if errors := [
        record["detail"] for record in records if record["outcome"] in ("error", "timeout")
    ]:
        text = "Requests with no answer, not counted as wrong: {count}. The first: {error}"
        conclusion.lines.append(say(text, count=len(errors), error=errors[0][:300]))
        conclusion.passed = False
    if settings.tools_in_prompt and records:
        conclusion.warnings.append(
            say("The tools were also spelt out in the prompt, with an example.")
        )
    return conclusion
