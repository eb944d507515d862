"""One visit of a contest: a fresh start, the checks of its answers, and one level of load."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, tokens_label
from dsv4lab.experiments import needle, rates, stats
from dsv4lab.experiments.launch import gating
from dsv4lab.experiments.load import concluding, judging, measuring
from dsv4lab.experiments.load.records import SHAPE, Level
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.points.tour import Tour, Visit
from dsv4lab.lab import Lab
from dsv4lab.verdicts import FAILED, PASSED

DEPTHS = (0.0, 0.5)
USUAL_TOKENS = 1024
WORKLOAD = {*SHAPE, "output_tokens_at", "rounds", "arrivals", "duration_s"}


class Demands(NamedTuple):
    """What a point must stand. The rest of its load comes from the profile's `load`."""

    streams: int
    rate: float | None  # requests a second. With a rate, the streams only warm up
    lengths: list[int]  # of the needles. With none, the shortest of the profile's is asked


@dataclass
class Measured:
    """The level that a visit measured, or why the point cannot be ranked."""

    level: Level | None = None
    fault: str | None = None
    log: str | None = None
    judged: bool = True  # False if the point showed no fault, and the evidence is too thin to rank


class Ending(TypedDict, total=False):
    """How a visit ended, as its record of the kind "visit" has it."""

    level: str  # the id of its level of load
    fault: str | None
    final: bool  # a wrong answer is final. After other faults, the next run tries again
    judged: bool


def lengths(lab: Lab, demands: Demands) -> list[int]:
    """The lengths of the needles that a point must find."""
    shortest = NeedleSettings.of(lab.profile).lengths[:1] or [needle.fitting(lab, USUAL_TOKENS, 0)]
    return demands.lengths or shortest


def measure(tour: Tour, point: Point, demands: Demands, turn: int) -> Measured:
    """Visit a point in this round, which counts from 0. A visit that is stored needs no start."""
    work = functools.partial(_work, demands=demands, turn=turn)
    outcome = tour.make(Visit(point, work, {"point": str(point.name)}, fresh=turn > 0))
    if outcome.failure:
        return Measured(fault=outcome.fault)
    return outcome.results[0]


def _work(lab: Lab, demands: Demands, turn: int) -> Iterator[Measured]:
    def request(endpoint: Endpoint) -> Json:
        log = lab.server().log
        ending = _failed_gate(lab)
        if not ending and turn == 0:
            ending = _missed_needle(lab, demands)
        if not ending:
            ending = _put_under_load(lab, demands, turn, endpoint.start)
        return {"outcome": "done", "log": log, **ending}

    def level_of(record: Any) -> Level:
        return measuring.up_to_date(lab, lab.run.records.with_id(record["level"])[-1])

    def is_settled(record: Any) -> bool:
        """An earlier release kept levels that are not sound, and those are measured again."""
        if not record["final"]:
            return False
        return bool(record["fault"]) or not _unsound(level_of(record))

    question: Json = {"turn": turn, "lengths": lengths(lab, demands)}
    question |= {"streams": demands.streams, "rate": demands.rate}
    question |= LoadSettings.of(lab.profile).model_dump(mode="json", include=WORKLOAD)
    record = lab.measure("visit", question, request, valid=is_settled)
    if record["fault"]:
        yield Measured(fault=record["fault"], judged=record.get("judged", True))
    else:
        yield Measured(level_of(record), log=record["log"])


def _failed_gate(lab: Lab) -> Ending | None:
    for gate in gating.ask_server(lab):
        if gate["status"] != FAILED:
            continue
        fault = f"{gate['gate']}: {gate['detail']}"
        answers = lab.run.records.of("short")
        last = answers[-1] if answers else None
        if last and last["outcome"] != "pass" and last["start"] == lab.endpoint.start:
            return _after(last, fault)
        return Ending(fault=fault, final=False, judged=True)
    return None


def _missed_needle(lab: Lab, demands: Demands) -> Ending | None:
    for tokens, depth in itertools.product(lengths(lab, demands), DEPTHS):
        record = needle.ask(lab, needle.Trial(tokens, depth))
        if not stats.is_right(record):
            detail = record["error"] or stats.excerpt(record)
            return _after(
                record, f"needle at {tokens_label(tokens)}: {record['outcome']}, {detail}"
            )
    return None


def _after(record: Any, fault: str) -> Ending:
    """The ending after a request that did not pass. A refused request shows nothing of a point."""
    is_wrong = record["outcome"] == "wrong" or bool(record.get("flaw"))
    return Ending(fault=fault, final=is_wrong, judged=is_wrong or server_fault(record))


def _put_under_load(lab: Lab, demands: Demands, turn: int, start: str) -> Ending:
    """Measure one level on the start of the server whose answers were just checked."""
    # With this label, no level of an earlier visit is reused.
    lab = lab.labelled({"visit": len(lab.run.records.of("visit"))})
    measuring.warm_up(lab, demands.streams)
    if demands.rate:
        level = rates.level(lab, demands.rate, turn)
    else:
        level = measuring.level(lab, demands.streams, turn)
    if ending := _unsound(level):
        return ending
    if lab.endpoint.start != start:
        return Ending(fault="the server was lost on the way", final=False, judged=True)
    return Ending(level=level["id"], fault=None, final=True)


def _unsound(level: Level) -> Ending | None:
    """Why a level of load cannot be ranked. None if its checks pass."""
    conclusion = Conclusion([], checks=judging.checks(level))
    if conclusion.verdict == PASSED:
        return None
    if conclusion.verdict == FAILED:
        return Ending(
            fault=" ".join(concluding.findings([level])), final=not level["failed"], judged=True
        )
    return Ending(fault=" ".join(conclusion.gaps()), final=False, judged=False)
