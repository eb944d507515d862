"""The audit's probes, and how each becomes a request. The same probe always gives the same one."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import stream
from dsv4lab.client.dialect import TEMPLATE, THINKING_ROOM
from dsv4lab.client.endpoint import Endpoint, Unanswered
from dsv4lab.errors import TooLong
from dsv4lab.experiments import needle
from dsv4lab.experiments.audit import chats
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.requests import SHORT_ANSWER_TOKENS, Request
from dsv4lab.lab import Lab

WORDS = files.data_beside(__file__, "prompts.yaml")
MIDDLE = 0.5  # a needle here moves with the prompt's length, so it meets every alignment
TEMPERATURE = 1.0
TOP_P = 0.95
TOP_K = 20


@dataclass(frozen=True)
class Probe:
    """All that decides a request: a needle in so many `tokens`, or with none a story.

    A record's id and the prompt's random digits come from this class's name and fields. To rename
    or add one makes every stored audit ask again.
    """

    style: str
    tokens: int = 0
    depth: float = MIDDLE
    words: int = 0  # chooses the words of the passkey, or the story's topic
    serial: int = 0  # another one gives a prompt that is in no cache, and other digits
    extra: int = 0  # corrects a prompt whose count came out wrong
    output_tokens: int = SHORT_ANSWER_TOKENS
    sampled: bool = False
    narrow: bool = False  # sample from the likeliest tokens only
    forced: bool = False  # go on past the end token


Probes = Sequence[Probe | Chat]


class RequestWriter:
    """Writes the request of each probe."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self.story_room = THINKING_ROOM  # for thinking, until a first story has shown its length
        # A seed of its own keeps these prompts apart from the needle stage's, which are cached.
        settings = {"task": "single", "seed": lab.run.seed + 1}
        self.needle_labs = {
            style: lab.at({"needle": settings | {"style": style}}) for style in stream.PATHS
        }

    def request(self, probe: Probe | Chat) -> Request:
        rng = Random(f"{self._lab.run.seed} {probe}")
        options: Json = {"temperature": 0, "max_tokens": probe.output_tokens}
        if probe.sampled:
            options |= {"temperature": TEMPERATURE, "top_p": TOP_P}
        if isinstance(probe, Chat):
            return _chat_request(probe, options, rng)
        return self._needle_or_story(probe, options, rng)

    def _needle_or_story(self, probe: Probe, options: Json, rng: Random) -> Request:
        passkey = None
        if probe.tokens:
            prompt, passkey = self._needle(probe, rng)
        else:
            prompt = _story(probe, rng)
        # A seed lets a reply be replayed. But it takes vLLM off its usual sampling kernel.
        if probe.sampled and probe.serial % 2 == 0:
            options["seed"] = rng.randrange(10**9)
        if probe.narrow:
            options["top_k"] = TOP_K
        if probe.forced:
            options["ignore_eos"] = True
        # Thinking would use up a story's tokens, and leave no text to judge.
        thinking = self._lab.profile.requests.thinking and bool(passkey)
        body = Endpoint("", thinking=thinking).body(prompt, probe.style)
        body.pop("model", None)
        path: Any = stream.PATHS[probe.style]
        is_short_story = not passkey and probe.output_tokens <= SHORT_ANSWER_TOKENS
        return Request(
            path=path,
            body=body | options,
            key=passkey,
            prompt_tokens=probe.tokens,
            room=self.story_room if is_short_story else THINKING_ROOM,
        )

    def _needle(self, probe: Probe, rng: Random) -> tuple[str, str]:
        """A needle's prompt and passkey. With the needle in the middle, its count is exact.

        Neighbouring counts pad one prompt, since without /tokenize each count costs a prefill.
        """
        lab = self.needle_labs[probe.style]
        base_tokens = (probe.tokens + 2) // 8 * 8 - 2 + min(probe.extra, 0)
        trial = needle.Trial(base_tokens, probe.depth, base_tokens + probe.words)
        base = needle.prompt(lab, trial)
        task = needle.task_of(lab, trial)
        missing = 0
        if probe.depth == MIDDLE:
            with contextlib.suppress(Unanswered, TooLong):  # the request itself will say why
                missing = probe.tokens + probe.extra - lab.count(base, probe.style)
        is_truncated = missing >= 32 + base_tokens // 50  # the server counted only a part of it
        padding = rng.choices(self._padding(probe.style), k=0 if is_truncated else missing)
        number = 37 * probe.serial + 11 * probe.tokens + int(10 * probe.depth) + lab.run.seed
        passkey = re.sub(r"\d+", str(1000 + number % 9000), task.passkeys[0])
        heading = re.sub(r"\d+", str(rng.randrange(10**5, 10**6)), task.heading)
        rest = base.removeprefix(task.heading).replace(task.passkeys[0], passkey)
        return heading + "".join(padding) + rest, passkey

    def _padding(self, style: str) -> list[str]:
        """Pieces of text that each add one token."""

        def count(pieces: list[str]) -> int:
            return self._lab.count(f"Notes:{''.join(pieces)} Today", style)

        for pieces in WORDS["padding"]:
            if count(2 * pieces) - count([]) == 2 * len(pieces):
                return list(pieces)
        return list(WORDS["padding"][0])


def _story(probe: Probe, rng: Random) -> str:
    templates = WORDS["long" if probe.output_tokens > SHORT_ANSWER_TOKENS else "short"]
    topic = WORDS["topics"][probe.words % len(WORDS["topics"])]
    return f"{rng.randrange(10**6)}. {templates[probe.style].format(topic)}"


def _chat_request(chat: Chat, options: Json, rng: Random) -> Request:
    fields, passkey = chats.draw(chat, rng)
    return Request(
        path="/v1/chat/completions",
        body=fields | options | {TEMPLATE: {"thinking": chat.thinking}},
        key=passkey,
        streamed=chat.streamed,
        reasons=chat.reasons,
        held_to_format=chat.held_to_format,
        must_call=chat.must_call,
    )
