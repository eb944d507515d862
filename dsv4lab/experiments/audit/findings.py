"""What the checks report: findings, and the scorecard from which each check gets its status."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.audit.records import CheckName
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED, Verdict

HIDDEN = say("An earlier finding would hide its result.")


class Fault(enum.StrEnum):
    """The code of a finding, for programs. Its sentences say the same to people."""

    ALWAYS = "always"
    NO_ANSWER = "no_answer"
    NO_PATTERN = "no_pattern"
    # By the prompt
    TRUNCATED_PROMPT = "truncated_prompt"
    PAST_A_LENGTH = "past_a_length"
    FADING_RECALL = "fading_recall"
    OFTEN_AT_A_LENGTH = "often_at_a_length"
    RANDOM_MISSES = "random_misses"
    REMAINDER = "remainder"
    BOUNDARY = "boundary"
    # By the server's state
    CACHE_HIT = "cache_hit"
    USED_CACHE = "used_cache"
    CONCURRENT = "concurrent"
    # By what is asked for
    STREAMED = "streamed"
    NOT_STREAMED = "not_streamed"
    FREE_TEXT = "free_text"
    SAMPLING = "sampling"
    LONG_ANSWER = "long_answer"
    THINKING = "thinking"
    CHAT_SHAPE = "chat_shape"
    DECODING = "decoding"
    REJECTED_DRAFTS = "rejected_drafts"


class Condition(NamedTuple):
    """When a server goes wrong."""

    code: Fault
    text: Sentence  # the start of a sentence, such as "With 4 concurrent streams"


def concurrent_streams(streams: int) -> Condition:
    return Condition(Fault.CONCURRENT, say("With {streams} concurrent streams", streams=streams))


def random_misses(missed: int, asked: int) -> Condition:
    text = say(
        "At random lengths ({count} of {asked} needles, too many for chance)",
        count=missed,
        asked=asked,
    )
    return Condition(Fault.RANDOM_MISSES, text)


@dataclass(frozen=True)
class AuditFinding:
    """One way in which the server is wrong."""

    check: CheckName
    condition: Condition
    evidence: Sentence
    advice: Sentence
    rounds: list[list[Request]]  # that show it. Those of a round are sent together
    tries: int = 1  # how often a replay may have to send them

    @property
    def code(self) -> Fault:
        return self.condition.code

    @property
    def line(self) -> Sentence:
        return say(
            "{condition}, {evidence}. {advice}",
            condition=self.condition.text,
            evidence=self.evidence,
            advice=self.advice,
        )


class Gap(NamedTuple):
    """A check, or a part of one, that gave no result."""

    check: CheckName
    why: Sentence


@dataclass
class Scorecard:
    """All that the checks have reported. A check that has reported nothing is not judged."""

    findings: list[AuditFinding] = field(default_factory=list)
    skipped: list[Gap] = field(default_factory=list)
    left_open: list[Gap] = field(default_factory=list)
    notes: list[Sentence] = field(default_factory=list)
    _judged: set[CheckName] = field(default_factory=set)

    def fail(self, finding: AuditFinding) -> None:
        self.findings.append(finding)

    def mark_judged(self, check: CheckName) -> None:
        """Report that a check has judged something. It passes, unless it fails or is left open."""
        self._judged.add(check)

    def unmark_judged(self, check: CheckName) -> None:
        self._judged.discard(check)

    def skip(self, check: CheckName, why: Sentence) -> None:
        """List a check, or a part of one, that this server or profile cannot offer."""
        if Gap(check, why) not in self.skipped:
            self.skipped.append(Gap(check, why))

    def leave_open(self, check: CheckName, why: Sentence) -> None:
        """List a check that applies and lacks evidence. The audit then does not pass."""
        if Gap(check, why) not in self.left_open:
            self.left_open.append(Gap(check, why))

    def note(self, line: Sentence) -> None:
        """Keep something that is too little for a finding, as a warning."""
        self.notes.append(line)

    def let_last_finding_explain(self, since: int) -> None:
        """Withdraw the findings from the index `since` on, but for the last, which caused them."""
        for finding in self.findings[since:-1]:
            self.leave_open(finding.check, HIDDEN)
        del self.findings[since:-1]

    def has_judged(self, check: CheckName) -> bool:
        return check in self._judged

    def has_failed(self, check: CheckName) -> bool:
        return any(finding.check == check for finding in self.findings)

    def why_open(self, check: CheckName) -> list[Sentence]:
        return [gap.why for gap in self.left_open if gap.check == check]

    def why_skipped(self, check: CheckName) -> list[Sentence]:
        return [gap.why for gap in self.skipped if gap.check == check]

    def status(self, check: CheckName) -> Verdict:
        if self.has_failed(check):
            return FAILED
        if self.why_open(check):
            return NOT_JUDGED
        if self.has_judged(check):
            return PASSED
        return SKIPPED if self.why_skipped(check) else NOT_JUDGED
