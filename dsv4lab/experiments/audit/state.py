"""An audit under way: what it plans to ask, and what it has found."""

import math
from dataclasses import dataclass, field
from typing import Any

from dsv4lab.client import form
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.probes import TEXT, Asker, Probe, Probes
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import Request
from dsv4lab.experiments.audit.stage import AuditSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.lab import Lab
from dsv4lab.model import COMPRESSION, WINDOW_TOKENS
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED, Verdict

V4_BLOCK_TOKENS = 256  # a multiple of every other usual block size too
NO_LIMIT = 1 << 30
UNLIKELY = 0.001  # misses that chance gives less often than this are a finding
DOUBTFUL = 0.01  # and these are too many to pass
RAMBLES_FROM = 4  # tokens. A loop from the first word on is not the model's own
TRY_PARSERS = say(
    "That is a parser's leak. Try without --tool-call-parser, --reasoning-parser or any proxy, "
    "and check --tokenizer-mode and the model's end token."
)


@dataclass(frozen=True)
class Finding:
    """One way in which the server is wrong."""

    check: str
    condition: Sentence  # such as "With 4 streams at once"
    evidence: Sentence
    advice: Sentence
    rounds: list[list[Request]]  # that show it. Those of a round are sent together
    tries: int = 1  # how often a replay may have to send them

    @property
    def line(self) -> Sentence:
        parts = {"condition": self.condition, "evidence": self.evidence, "advice": self.advice}
        return say("{condition}, {evidence}. {advice}", **parts)


def evidence(record: AuditRecord) -> Sentence:
    """What is wrong with a reply, as the end of a sentence."""
    if record["error"]:
        return say("the request failed: {error}", error=clip(record["error"], 300).rstrip("."))
    if "flaw" in record:
        return say(
            "the reply has {flaw}: {text}", flaw=say(record["flaw"]), text=repr(record["flaw_text"])
        )
    if record["outcome"] == "cut_off":
        return say("the tokens ran out before any key: {answer}", answer=stats.excerpt(record))
    return say(
        "the key was {key}, and it answered {answer}",
        key=str(record["key"]),
        answer=stats.excerpt(record),
    )


def is_certain(record: AuditRecord) -> bool:
    """Whether a reply is wrong in a way that no model is by chance."""
    return "flaw" in record or record["outcome"] == "truncated"


def is_right(record: AuditRecord) -> bool:
    return bool(stats.is_right(record))


def is_wrong(record: AuditRecord) -> bool:
    """Whether a reply counts against the server. One that was cut off while thinking does not."""
    is_thinking = record["outcome"] == "cut_off" and record["reasoning"] and not record["answer"]
    return is_certain(record) or not (is_right(record) or is_thinking)


def is_leak(record: AuditRecord) -> bool:
    """Whether a reply is sound but for markup that should have been taken out of it."""
    if record.get("flaw") not in (form.MARKUP, form.SPECIAL):
        return False
    rest = record["answer"]
    leaks = 0
    for kind in (form.SPECIAL, form.MARKUP):
        rest, count = form.LEAKS[kind].subn("", rest)
        leaks += count * (kind == form.SPECIAL)
    has_key = (record.get("key") or "") in rest
    return has_key and leaks <= 2 and bool(rest.strip()) and not form.first_loop(rest)


@dataclass
class Audit:
    """The state of an audit, and in the end its result."""

    lab: Lab
    findings: list[Finding] = field(default_factory=list)
    # A check, or a part of one, with the reason: what does not apply, and what was not judged.
    skipped: list[tuple[str, Sentence]] = field(default_factory=list)
    left_open: list[tuple[str, Sentence]] = field(default_factory=list)
    notes: list[Sentence] = field(default_factory=list)
    made: set[str] = field(default_factory=set)  # the checks that judged something
    # For each length that was right, one of its counts, and a key's words that were found there.
    sound_words: dict[int, int] = field(default_factory=dict)
    right_at_first: list[Probe] = field(default_factory=list)  # needles, up to the first miss
    thinks: bool = False  # it shows reasoning when it is asked to
    used_tokens: int = 0  # that the audit had put into the cache, at its last needles
    served_tokens: int = 0  # by the server's own count, then

    def __post_init__(self) -> None:
        profile = self.lab.profile
        self.asker, self.settings = Asker(self.lab), AuditSettings.of(profile)
        self.streams = self.settings.streams  # the most that are not known to go wrong
        self.style: str = NeedleSettings.of(profile).style  # of the needles
        self.story_style = "chat"
        stated = profile.engine.max_model_len if profile.launches else None
        self.limit = stated or self.lab.endpoint.max_model_len or NO_LIMIT
        self.answer_tokens = NeedleSettings.of(profile).max_tokens
        self.extra = 0  # by which the usage differs from a count
        block = profile.engine.flags.get("block-size", V4_BLOCK_TOKENS)
        self.block = math.lcm(WINDOW_TOKENS, block)
        if self.ceiling < 2 * V4_BLOCK_TOKENS - WINDOW_TOKENS + 8:
            raise BadInput(f"A limit of {self.limit:,} tokens leaves the audit's needles no room.")

    @property
    def ceiling(self) -> int:
        """The longest prompt that leaves room for a needle's answer."""
        return self.limit - self.answer_tokens

    def needle(self, tokens: int, **more: Any) -> Probe:
        """A needle in the manner that has been found to work."""
        return Probe(self.style, tokens, output_tokens=self.answer_tokens, extra=self.extra, **more)

    @property
    def sound_tokens(self) -> list[int]:
        return list(self.sound_words)

    @property
    def counts(self) -> list[list[int]]:
        """The exact token counts to ask, in a group for each length, the shortest first.

        A group has each remainder modulo 4: at and beside a multiple of the block, and as near to
        the length as can be. One more is at a multiple of the window alone.
        """
        window = 3 * WINDOW_TOKENS
        groups = {V4_BLOCK_TOKENS: [*range(V4_BLOCK_TOKENS - 2, V4_BLOCK_TOKENS + 2)]}
        groups[window] = [window - 1, window, window + 1]
        for length in (min(length, self.ceiling) for length in self.settings.lengths):
            step = self.block if length > self.block else WINDOW_TOKENS
            multiple = min(length, self.ceiling - 1) // step * step
            top = length - (length - 2) % COMPRESSION
            if length > window:
                groups[length] = sorted({top, multiple - 1, multiple, multiple + 1})
        return [groups[length] for length in sorted(groups)]

    def is_flawed(self, probe: Probe | Chat, record: AuditRecord) -> bool:
        """A weak model that has begun to chat may fall into a loop by itself."""
        may_ramble = self.lab.strength == "weak" and isinstance(probe, Chat)
        if may_ramble and record.get("flaw") == form.LOOP:
            return record["flaw_token"] < RAMBLES_FROM
        return "flaw" in record

    def find(
        self,
        check: str,
        condition: Sentence,
        record: AuditRecord,
        *rounds: Probes,
        tries: int = 1,
        advice: Sentence | None = None,
    ) -> None:
        """Add a finding, with the record and the requests that show it."""
        requests = [[self.asker.request(probe) for probe in probes] for probes in rounds]
        advice = advice or (TRY_PARSERS if is_leak(record) else say(TEXT[f"try {check}"]))
        self.findings.append(Finding(check, condition, evidence(record), advice, requests, tries))

    def skip(self, check: str, why: Sentence) -> None:
        """List a check, or a part of one, that this server or profile cannot offer."""
        if (check, why) not in self.skipped:
            self.skipped.append((check, why))

    def leave_open(self, check: str, why: Sentence) -> None:
        """List a check that applies and lacks evidence. The audit then does not pass."""
        if (check, why) not in self.left_open:
            self.left_open.append((check, why))

    def status(self, check: str) -> Verdict:
        if any(finding.check == check for finding in self.findings):
            return FAILED
        if check in dict(self.left_open):
            return NOT_JUDGED
        if check in self.made:
            return PASSED
        return SKIPPED if check in dict(self.skipped) else NOT_JUDGED
