"""The one rule that decides whether a stage or a command passed.

An experiment never says "passed" itself. It lists its checks, and `decide` reads them:

    checks = [
        Check("needles at 2K", planned=3, judged=3),
        Check("needles at 8K", planned=3, judged=1, missing="Raise needle.max_tokens."),
        Check.not_offered("logprobs", "The server returns none."),
    ]
    decide(checks)  # "not judged": nothing failed, and two needles have no verdict

A check's texts are sentences made with `say`, so that the report can translate them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

Verdict = Literal["passed", "failed", "not judged", "skipped"]
PASSED: Verdict = "passed"
FAILED: Verdict = "failed"
NOT_JUDGED: Verdict = "not judged"
SKIPPED: Verdict = "skipped"
# A command that examined nothing has not passed, so "skipped" does not exit with 0.
EXIT_STATUS: dict[Verdict, int] = {PASSED: 0, FAILED: 1, NOT_JUDGED: 3, SKIPPED: 3}


@dataclass(frozen=True)
class Check:
    """One thing that a stage set out to examine, such as the needles of one length."""

    name: str
    planned: int  # how many answers or facts it set out to judge
    judged: int  # how many of them it could judge, as right or as wrong
    fault: bool = False
    missing: str = ""  # why the evidence does not suffice, and what would settle it
    not_applying: str = ""  # why this server cannot offer it
    answers: tuple[str, ...] = ()  # the ids of the records that it rests on
    servers: tuple[str, ...] = ()  # the starts of the server that gave them

    @classmethod
    def fact(cls, name: str, holds: bool) -> Self:
        """Something that was looked at once, such as a file."""
        return cls(name, planned=1, judged=1, fault=not holds)

    @classmethod
    def on(
        cls,
        name: str,
        records: Sequence[Mapping[str, Any]],
        *,
        judged: int,
        planned: int | None = None,
        fault: bool = False,
        missing: str = "",
    ) -> Self:
        """A check that rests on stored requests. By default, one answer is planned for each."""
        answers = tuple(record["id"] for record in records if record.get("id"))
        starts = (record["start"] for record in records if record.get("start"))
        return cls(
            name,
            planned=len(records) if planned is None else planned,
            judged=judged,
            fault=fault,
            missing=missing,
            answers=answers,
            servers=tuple(dict.fromkeys(starts)),
        )

    @classmethod
    def not_made(cls, name: str, why: str) -> Self:
        """A check that applies, and for which there is no evidence."""
        return cls(name, planned=1, judged=0, missing=why)

    @classmethod
    def not_offered(cls, name: str, why: str) -> Self:
        """A check that this server or profile cannot offer. It is listed, and fails nothing."""
        return cls(name, planned=0, judged=0, not_applying=why)

    @property
    def verdict(self) -> Verdict:
        if self.fault:
            return FAILED
        if self.not_applying:
            return SKIPPED
        if self.missing or self.judged < max(self.planned, 1):
            return NOT_JUDGED
        return PASSED


def together(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict on a whole, from those on its parts. With no part, nothing was judged."""
    found = set(verdicts)
    for verdict in (FAILED, NOT_JUDGED, PASSED, SKIPPED):
        if verdict in found:
            return verdict
    return NOT_JUDGED


def decide(checks: Iterable[Check]) -> Verdict:
    return together(check.verdict for check in checks)
