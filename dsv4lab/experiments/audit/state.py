"""What a check works with, and what the audit gives back.

A check is a function of an `Audit`, which has one part for each thing that a check does:

    probe = audit.known.needle(2048)    # `known`: what earlier checks have learned of the server
    record = audit.asker.ask(probe)     # `asker`: sends requests, and stores them
    audit.card.mark_judged("length")    # `card`: takes the check's result
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from dsv4lab.conclusion import Sentence
from dsv4lab.errors import BadInput
from dsv4lab.experiments.audit.asking import Asker
from dsv4lab.experiments.audit.findings import AuditFinding, Condition, Scorecard
from dsv4lab.experiments.audit.judging import evidence
from dsv4lab.experiments.audit.probes import Probe, Probes
from dsv4lab.experiments.audit.records import AuditRecord, CheckName
from dsv4lab.experiments.audit.stage import AuditSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.lab import Lab
from dsv4lab.model import COMPRESSION, WINDOW_TOKENS
from dsv4lab.server import launcher
from dsv4lab.verdicts import Verdict

V4_BLOCK_TOKENS = 256  # a multiple of every other usual block size too
SHORT_PROMPT_TOKENS = 3 * WINDOW_TOKENS  # up to this, the counts are the same in every audit
NO_LIMIT = 1 << 30


@dataclass
class Known:
    """What is known of the server. The checks correct the first guesses as they go."""

    limit: int  # of a prompt and its answer, in tokens
    block_tokens: int
    # Learned from the first needles
    needle_style: str
    answer_tokens: int  # room for a needle's answer
    extra_tokens: int = 0  # by which the server's usage differs from its own count
    # For each length that was right: its lowest count, and the passkey words found there
    sound_words: dict[int, int] = field(default_factory=dict)
    right_at_first: list[Probe] = field(default_factory=list)  # needles, up to the first fault
    # Learned later
    streams: int = 1  # the most that are not known to go wrong. 0 if streaming itself does
    story_style: str = "chat"
    thinks: bool = False  # it shows reasoning when it is asked to
    used_tokens: int = 0  # that the audit had put into the cache, at its last needles
    served_tokens: int = 0  # by the server's own count, then

    @property
    def longest_prompt(self) -> int:
        """The longest prompt that leaves room for a needle's answer."""
        return self.limit - self.answer_tokens

    @property
    def sound_tokens(self) -> list[int]:
        """A token count for each length that was right, the shortest first."""
        return list(self.sound_words)

    def needle(self, tokens: int, **more: Any) -> Probe:
        """A needle in the manner that has been found to work."""
        return Probe(
            self.needle_style,
            tokens,
            output_tokens=self.answer_tokens,
            extra=self.extra_tokens,
            **more,
        )


@dataclass(frozen=True)
class Audit:
    """An audit under way."""

    lab: Lab
    settings: AuditSettings
    known: Known
    asker: Asker
    card: Scorecard

    @classmethod
    def begin(cls, lab: Lab) -> Self:
        engine = lab.profile.engine
        settings = AuditSettings.of(lab.profile)
        needles = NeedleSettings.of(lab.profile)
        asker = Asker(lab)
        stated_limit = engine.max_model_len if launcher.of(lab.profile).starts_server else None
        known = Known(
            limit=stated_limit or lab.endpoint.max_model_len or NO_LIMIT,
            block_tokens=math.lcm(WINDOW_TOKENS, engine.flags.get("block-size", V4_BLOCK_TOKENS)),
            needle_style=needles.style,
            answer_tokens=needles.max_tokens,
            streams=settings.streams,
        )
        if known.longest_prompt < SHORT_PROMPT_TOKENS + 8:
            raise BadInput(f"A limit of {known.limit:,} tokens leaves the audit's needles no room.")
        return cls(lab, settings, known, asker, Scorecard())

    @property
    def is_weak(self) -> bool:
        """Whether the model is a small stand-in, which makes some mistakes by itself."""
        return self.lab.strength == "weak"

    def token_counts(self) -> list[list[int]]:
        """The exact token counts to ask, in a group for each length, the shortest first.

        A group has each remainder modulo 4: at and beside a multiple of the block, and as near to
        the length as can be. For 2K that is 2046, 2047, 2048 and 2049. One more group is at a
        multiple of the window alone.
        """
        block = self.known.block_tokens
        longest = self.known.longest_prompt
        groups = {
            V4_BLOCK_TOKENS: [V4_BLOCK_TOKENS + offset for offset in (-2, -1, 0, 1)],
            SHORT_PROMPT_TOKENS: [SHORT_PROMPT_TOKENS + offset for offset in (-1, 0, 1)],
        }
        for wanted in self.settings.lengths:
            length = min(wanted, longest)
            if length <= SHORT_PROMPT_TOKENS:
                continue
            step = block if length > block else WINDOW_TOKENS
            multiple = min(length, longest - 1) // step * step
            nearest = length - (length - 2) % COMPRESSION  # it has the remainder 2
            groups[length] = sorted({nearest, multiple - 1, multiple, multiple + 1})
        return [groups[length] for length in sorted(groups)]

    def fail(
        self,
        check: CheckName,
        condition: Condition,
        record: AuditRecord,
        *rounds: Probes,
        advice: Sentence,
        tries: int = 1,
    ) -> None:
        """Report a finding. `record` is the wrong reply, and `rounds` are what a replay sends."""
        requests = [[self.asker.request(probe) for probe in probes] for probes in rounds]
        self.card.fail(AuditFinding(check, condition, evidence(record), advice, requests, tries))


@dataclass(frozen=True)
class AuditResult:
    """A finished audit."""

    lab: Lab
    card: Scorecard
    statuses: dict[CheckName, Verdict]  # of the checks that apply to this server, in their order
    replies: list[AuditRecord]  # to needles, stories and chats
    other_records: list[AuditRecord]  # of whole rounds, and of logprobs
    used_tokens: int  # as in `Known`
    served_tokens: int

    @property
    def findings(self) -> list[AuditFinding]:
        return self.card.findings
