"""One greedy continuation, compared with a prefill of the same tokens.

Decoding and prefill use different kernels, and must agree. So the server first continues a text
token by token. Then it reads that whole text at once, and the logprobs of each step are compared.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import background, logprobs
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.logprobs import Step, steps_of
from dsv4lab.client.reply import PASSING
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments.audit.asking import Asker, Declined, NoAnswer, NoLoad
from dsv4lab.experiments.audit.records import AuditRecord

CUTS = 8  # the steps that are prefilled one by one, where the prompt's own logprobs are no use
LONGEST_ECHO_CHARS = 400
FEWEST_STEPS = 3
DISAGREEING_SHARE = 0.25
IMPOSSIBLE_GAP = 5.0  # a greedy token is impossible so many nats below a prefill's likeliest
UNLISTED_GAP = 3.0  # less is enough if it is not among the five likeliest at all
MOST_SUSPECTS = 4  # in one text

Purpose = Literal["decode", "echo", "prefill", "again"]
StepPair = tuple[Step, Step]  # as it was decoded, and as it was prefilled


def is_impossible(decoded: Step, prefilled: Step) -> bool:
    """Whether a prefill rules out the token that greedy decoding wrote."""
    token = decoded.token
    top = prefilled.top
    if not top or not token or "\ufffd" in token or token.startswith("bytes:"):
        return False
    best = max(*top.values(), decoded.top.get(token, -math.inf))
    if token in top:
        return best - top[token] >= IMPOSSIBLE_GAP
    unlisted_share = max(1 - sum(map(math.exp, top.values())), 0.001)  # the logprobs are rounded
    return best - min(*top.values(), math.log(unlisted_share)) >= UNLISTED_GAP


def disagreement(pairs: list[StepPair]) -> Sentence | None:
    """What shows that decoding is wrong. A few steps may differ, where a router is undecided."""
    differing = [pair for pair in pairs if logprobs.disagree(*pair)]
    if len(differing) < max(FEWEST_STEPS, DISAGREEING_SHARE * len(pairs)):
        return None
    if not all(step.top for pair in differing for step in pair):
        return say("the logprobs are missing or are not numbers")
    decoded, prefilled = differing[0]
    return say(
        "the logprobs differ from a prefill of the same tokens at {count} of {steps} steps: "
        "first {decoded}, against {prefilled}",
        count=len(differing),
        steps=len(pairs),
        decoded=_likeliest_with_logprob(decoded),
        prefilled=_likeliest_with_logprob(prefilled),
    )


def _likeliest(step: Step) -> str:
    return max(step.top, key=lambda token: step.top[token])


def _likeliest_with_logprob(step: Step) -> str:
    token = _likeliest(step)
    return f"{token!r} at {step.top[token]:.2f}"


def _by_distance_from_the_end(steps: list[Step]) -> dict[int, Step]:
    """Steps by the number of characters after them, which another tokenization does not move."""
    distances = itertools.accumulate((len(step.token) for step in reversed(steps)), initial=0)
    return dict(zip(distances, reversed(steps), strict=False))


class Continuation:
    """Asks for a continuation when it is made. With another `turn`, the same is asked again."""

    def __init__(
        self, asker: Asker, prompt: str, max_tokens: int, streams: int = 1, turn: int = 0
    ) -> None:
        self._asker = asker
        self._turn = turn
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.streams = streams
        record = self._ask("decode", 0, max_tokens, streams)
        self.steps = steps_of(record)
        self._prompt_tokens = record["prompt_tokens"]
        self._echoed = self._echo()

    def pairs(self) -> list[StepPair]:
        """Steps of decoding, each with its prefill. The first token is the prefill's own."""
        if self._echoed:
            return [(self.steps[index], prefilled) for index, prefilled in self._echoed.items()]
        pairs = []
        for index in self._cuts():
            if prefilled := steps_of(self._ask("prefill", index, 1)):
                pairs.append((self.steps[index], prefilled[0]))
        return pairs

    def impossible_token(self) -> Sentence | None:
        """A single token that a prefill of exactly the text before it rules out."""
        if 2 * sum(step.token in step.top for step in self.steps) < len(self.steps):
            return None  # this server names its likeliest tokens in another way
        for index, step in itertools.islice(self._suspects(), 2 * MOST_SUSPECTS):
            record = self._ask("prefill", index, 1)
            before = self._prompt_tokens
            if before and record["prompt_tokens"] and record["prompt_tokens"] != before + index:
                continue  # the text was read as other tokens than were written
            prefilled = steps_of(record)
            if prefilled and is_impossible(step, prefilled[0]):
                return say(
                    "step {step} wrote {token}, which a prefill of the same text finds "
                    "impossible (it expects {expected})",
                    step=index + 1,
                    token=repr(step.token),
                    expected=repr(_likeliest(prefilled[0])),
                )
        return None

    def _ask(
        self, purpose: Purpose, steps_taken: int, max_tokens: int, streams: int = 1
    ) -> AuditRecord:
        """Continue the prompt after so many of the decoded steps.

        The record has no steps if the server refuses, or gives no logprobs.
        """
        prompt = self.prompt
        if steps_taken:
            prompt += "".join(step.token for step in self.steps[:steps_taken])

        def send(endpoint: Endpoint) -> Json:
            salt = f"{self._asker.lab.run.seed}-{endpoint.start}-{purpose}-{streams}"
            return logprobs.ask(endpoint, prompt, max_tokens, salt, streams, echo=purpose == "echo")

        question: Json = {
            "request": files.digest(prompt, max_tokens),
            "part": purpose,
            "streams": streams,
        }
        if self._turn:
            question["turn"] = self._turn
        record = self._asker.under_load("audit_steps", question, send)
        if record["http_status"] in PASSING:
            raise Declined([], record)
        if logprobs.is_broken(record):
            raise NoAnswer([], record)
        if not background.held(record):
            raise NoLoad
        return record

    def _echo(self) -> dict[int, Step]:
        """What one prefill of the whole text gives for each step. Empty where that is no use."""
        count = len(self.steps)
        if count <= FEWEST_STEPS or len(self.prompt) > LONGEST_ECHO_CHARS:
            return {}
        prefilled = _by_distance_from_the_end(steps_of(self._ask("echo", count, 1))[:-1])
        decoded = _by_distance_from_the_end(self.steps)
        last_first = range(count - 1, 0, -1)
        matched = {}
        for index, (distance, step) in zip(last_first, decoded.items(), strict=False):
            if distance in prefilled and prefilled[distance].token == step.token:
                matched[index] = prefilled[distance]
        if len(matched) <= count / 2:
            return {}
        return dict(sorted(matched.items()))

    def _cuts(self) -> list[int]:
        """A few steps, evenly spread. A cut inside a word could be tokenized in another way."""
        indexes = list(range(1, len(self.steps)))
        word_starts = [index for index in indexes if self.steps[index].token.startswith(" ")]
        places = word_starts or indexes
        if not places:
            return []
        return sorted({places[cut * len(places) // CUTS] for cut in range(CUTS)})

    def _suspects(self) -> Iterator[tuple[int, Step]]:
        """The steps that are worth a prefill of their own, each with its index."""
        for index, step in enumerate(self.steps[1:], 1):
            is_unmatched = bool(self._echoed) and index not in self._echoed
            if is_unmatched or is_impossible(step, self._echoed.get(index, step)):
                yield index, step
        if not self._echoed and len(self.prompt) <= LONGEST_ECHO_CHARS:
            yield from self._where_a_second_decoding_differs()

    def _where_a_second_decoding_differs(self) -> Iterator[tuple[int, Step]]:
        """Without echo, decode again from within the text. At a fault, the two texts part."""
        start = 1
        for _ in range(MOST_SUSPECTS):
            if start >= len(self.steps):
                return
            again = steps_of(self._ask("again", start, len(self.steps) - start))
            pairs = zip(self.steps[start:], again, strict=False)
            for index, (first, second) in enumerate(pairs, start):
                if first.token != second.token:
                    yield index, first
                    yield index, second
                    break
            else:
                return
            start = index + 1
