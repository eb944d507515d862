"""Loopback servers by name: those that are wrong, and those that are unusual and right.

    server = serve(FAULTY["every reply loops"].make, seed)
    server = serve(HEALTHY["always thinks, no parser"].make, seed)

The seed draws a fault's thresholds. Each is low enough for prompts of 3,000 tokens, 8 streams and
answers of 900 tokens. `server.faults_shown` says how many replies the fault has changed.
"""

import json
import re
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from fake_model import KEY, FakeModel, likeliest

OPENAI_FIELDS = {
    *("model", "messages", "prompt", "max_tokens", "max_completion_tokens", "temperature", "top_p"),
    *("seed", "stream", "stream_options", "stop", "n", "response_format", "tools", "tool_choice"),
    *("logprobs", "top_logprobs", "echo"),
}


# Symptoms. Each spoils the reply to one request.


def loop(asked):
    asked.fill(" the")


def empty(asked):
    asked.thought = []
    asked.fill("")


def no_text(asked):
    asked.thought, asked.said, asked.calls, asked.finish = [], [], [], "stop"


def echo(asked):
    asked.said, asked.finish = [asked.prompt[:250]], "length"


def wrong_digit(asked):
    if key := KEY.search("".join(asked.said)):
        asked.said = [re.sub(r"\d_", lambda digit: f"{9 - int(digit[0][0])}_", key[0])]


def neighbours_key(asked):
    asked.said = KEY.findall(" ".join(asked.others))[:1] or asked.said


def markup(asked):
    asked.said.insert(len(asked.said) // 2 + 3, " </｜DSML｜invoke>")


def stray(asked):
    asked.said.insert(len(asked.said) // 2, "的")


def end_token(asked):
    asked.said.append("<｜end▁of▁sentence｜>")


def special_tokens(asked):
    asked.said = [*asked.said[:12], "."]
    asked.fill("<｜begin▁of▁sentence｜>", len(asked.said))


def http_500(asked):
    asked.status = 500


def other_logprobs(asked):
    asked.top[1:] = [likeliest([asked.rng.random()]) for _ in asked.top[1:]]


def no_numbers(asked):
    asked.top[1:] = [dict.fromkeys(top) for top in asked.top[1:]]


def doubled_start(asked):
    asked.said = asked.said[:5] + asked.said


def ends_in_reasoning(asked):
    asked.thought, asked.said, asked.calls, asked.finish = asked.thought[:40], [], [], "stop"


def garbled_arguments(asked):
    garbled = json.dumps({"locker": "the " * 60 + "<｜begin▁of▁sentence｜>"})
    asked.calls = [(name, garbled) for name, _ in asked.calls]


def no_call(asked):
    asked.calls, asked.said, asked.finish = [], ["Sure."], "stop"


def debris(asked, after):
    for at in range(after, len(asked.said)):
        letters = asked.rng.choices(string.ascii_letters, k=asked.rng.randint(2, 6))
        asked.said[at] = asked.rng.choice((" ", " ", "", "-")) + "".join(letters)


def impossible_token(asked, rate):
    """Decoding now and then finds one odd token likeliest, and goes on rightly from it."""
    count = len(asked.top)
    for at in range(1, count):
        if asked.rng.random() < rate:
            asked.said[at:], asked.top[at:] = [" zebra"], [{" zebra": -0.1}]
            asked.go_on(count)


def when(condition, symptom):
    return lambda asked: condition(asked) and symptom(asked)


def at_times(rate, symptom):
    return when(lambda asked: asked.rng.random() < rate, symptom)


# What the audit's finding must say


def numbers(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


def says(words):
    return lambda said: words in said


def between(wanted):
    """The finding gives a value that was right and one that was wrong, around this one."""
    return lambda said: min(numbers(said)[:2]) <= wanted < max(numbers(said)[:2])


def _faults(rng):
    """By name: the fault, the audit's check that has to find it, and a test of what that says."""
    length, remainder, streams = rng.randrange(400, 2990), rng.randrange(4), rng.randrange(1, 8)
    late, rate, off = rng.randrange(100, 800), rng.uniform(0.025, 0.2), rng.choice((-1, 0, 1))
    used = rng.randrange(8_000, 30_000)
    found = {
        "NaN logits": (empty, "short", says("Always")),
        "one token": (lambda asked: asked.fill("!"), "short", says("Always")),
        "every reply loops": (loop, "short", says("Always")),
        "special tokens after a sentence": (special_tokens, "short", says("Always")),
        "HTTP 500 at times": (at_times(0.2, http_500), None, says("the request failed")),
        "cache": (when(lambda a: a.cached and a.tokens > length, empty), "cache", says("cache")),
        "cache, a wrong key": (when(lambda a: a.cached, wrong_digit), "cache", says("cache")),
        "boundary": (
            when(lambda a: a.tokens > length - 200 and a.tokens % 256 == off % 256, wrong_digit),
            "token_count",
            says(f"a multiple of 256, {off:+}"),
        ),
        "window": (when(lambda a: a.tokens % 256 == 128, loop), "token_count", says("of 128, +0")),
        "long": (
            when(lambda a: len(a.said) > late, lambda a: a.fill(" and so on", late)),
            "long_answer",
            lambda said: late / 3 < numbers(said)[0] <= late,
        ),
        "late debris": (
            lambda a: debris(a, min(late, 700)),
            "long_answer",
            lambda said: "debris" in said and abs(numbers(said)[0] - min(late, 700)) < 150,
        ),
        "decode": (other_logprobs, "decode", says("In decoding, the logprobs differ")),
        "decode, NaN": (no_numbers, "decode", says("not numbers")),
        "decode, long": (
            when(lambda a: a.tokens > 900, other_logprobs),
            "decode",
            says("a prompt"),
        ),
        "decode, busy": (when(lambda a: a.streams > 2, other_logprobs), "decode", says("streams")),
        "impossible token": (lambda a: impossible_token(a, 0.01), "decode", says("' zebra'")),
        "doubled JSON": (
            when(lambda a: a.thinks and "response_format" in a.body, doubled_start),
            "structured",
            says("with thinking on"),
        ),
        "no text after a system message": (
            when(lambda a: "system" in a.roles, no_text),
            "conversations",
            says("system message"),
        ),
        "no text in a later turn": (
            when(lambda a: "assistant" in a.roles, no_text),
            "conversations",
            says("earlier turn"),
        ),
        "ends inside its reasoning": (
            when(lambda a: a.thinks, at_times(0.1, ends_in_reasoning)),
            "thinking",
            says("inside its reasoning"),
        ),
        "markup when tools are offered": (
            when(lambda a: "tools" in a.body, markup),
            "tools",
            says("tool markup"),
        ),
        "garbled arguments": (garbled_arguments, "tools", says("broken tool call")),
        "calls lost when streamed": (
            when(lambda a: a.calls and a.streamed, no_call),
            "tools",
            says("when streamed"),
        ),
        "end token in whole replies": (
            when(lambda a: a.roles and not a.streamed, end_token),
            "short",
            lambda said: "not streamed" in said and not re.search("Always|AITER", said),
        ),
        "end token in streamed replies": (
            when(lambda a: a.roles and a.streamed, end_token),
            "streams",
            lambda said: "is streamed" in said and "parser" in said,
        ),
        "cache used far": (when(lambda a: a.used > used, wrong_digit), "cache_use", says("used")),
        "cache used far, long prompts": (
            when(lambda a: a.used > used and a.tokens > 900, wrong_digit),
            "cache_use",
            says("used"),
        ),
    }
    for symptom in (loop, echo, wrong_digit):
        fault = when(lambda a: a.tokens > length, symptom)
        found[f"length, {symptom.__name__}"] = fault, "length", between(length)
    for name, least in (("short", 0), ("long", min(length, 2800))):
        fault = when(
            lambda a, least=least: a.tokens > least and a.tokens % 4 == remainder, wrong_digit
        )
        found[f"remainder, {name}"] = fault, "token_count", says(f"of {remainder} modulo 4")
    for symptom in (loop, wrong_digit, neighbours_key, markup):
        fault = when(lambda a: a.streams > streams, symptom)
        found[f"streams, {symptom.__name__}"] = fault, "streams", between(streams)
    for symptom in (stray, loop):
        fault = when(lambda a: a.sampled, at_times(rate, symptom))
        found[f"sampling, {symptom.__name__}"] = fault, "sampling", says("When sampling")
    return found


@dataclass(frozen=True)
class Faulty:
    name: str
    check: str | None  # the audit's check that finds it. None where any may

    def _drawn(self, seed):
        return _faults(Random(f"{self.name} {seed}"))[self.name]

    def fault(self, seed=0):
        """The function that spoils a reply."""
        return self._drawn(seed)[0]

    def make(self, seed=0, **habits) -> FakeModel:
        """The server, not yet started."""
        return FakeModel(self.fault(seed), seed, **habits)

    def is_named(self, seed) -> Callable[[str], bool]:
        """A test of whether the audit's finding gives this server's condition."""
        return self._drawn(seed)[2]


@dataclass(frozen=True)
class Healthy:
    habits: dict = field(default_factory=dict)  # FakeModel's
    lacks: tuple[str, ...] = ()  # the audit's checks that do not apply to it

    def make(self, seed=0, **habits) -> FakeModel:
        """The server, not yet started."""
        return FakeModel(None, seed, **self.habits | habits)


NO_ROUTES = {"tokenize": False, "tokenize_status": 404}
FAULTY = {name: Faulty(name, check) for name, (_, check, _) in _faults(Random(0)).items()}
HEALTHY = {
    "plain": Healthy({"counts_tokens": True}),
    "always thinks": Healthy({"thinks": "always"}),
    "always thinks, no parser": Healthy({"thinks": "always", "reasoning_field": None}),
    "never thinks": Healthy({"thinks": "never"}, ("thinking",)),
    "refuses unknown fields": Healthy(
        {"known_fields": OPENAI_FIELDS, "offers_completions": False, **NO_ROUTES},
        ("thinking", "decode"),
    ),
    "refuses fields without naming them": Healthy(
        {"known_fields": OPENAI_FIELDS - {"stream_options"}, "refusal": "Invalid request"},
        ("thinking",),
    ),
    "DeepSeek's hosted API": Healthy(
        {"thinks": "unless disabled", "reasoning_field": "reasoning_content", **NO_ROUTES}
        | {"wants_reasoning_back": True, "offers_completions": False},
        ("decode",),
    ),
    "no logprobs": Healthy({"logprobs": False}, ("decode",)),
    "no echo, noisy logprobs": Healthy({"echoes": False, "noise": 0.05}),
    "no tool parser": Healthy({"offers_tools": False}, ("tools",)),
    "no prefix cache": Healthy({"caches": False}, ("cache",)),
    "cache hits only in /metrics": Healthy({"reports_cache": False, "counts_tokens": True}),
    "no report of its cache": Healthy({"reports_cache": False, "tokenize": False}, ("cache",)),
    "ends its answers early": Healthy({"ends_after": 300}),
    "speculates": Healthy({"accepts": 0.76}),
}
