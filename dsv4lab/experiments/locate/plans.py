"""What is asked, and of which servers: the canary's questions, a needle, or a user's requests."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from dsv4lab.base.files import Json
from dsv4lab.client import replay
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Sentence, say, tokens_label
from dsv4lab.experiments.needle import judging, prompting
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.needle.wording import Trial
from dsv4lab.lab import Lab, replaying
from dsv4lab.verdicts import Check


@dataclass(frozen=True)
class Question:
    body: Json  # with no model
    judge: Callable[[Reply], bool | None]  # whether a reply is right. None if nothing shows it
    expected: str | None = None
    is_the_canarys: bool = False


@dataclass(frozen=True)
class Round:
    """Requests that are sent at once."""

    name: Sentence
    questions: list[Question]
    cache: str  # rounds with the same word share the prefix cache
    needs: Literal["cache hit", "batch", "drafts", "selection"] | None = None  # to mean anything
    distance: int | None = None  # how many bytes into the KV pool its blocks are to lie


@dataclass(frozen=True)
class Plan:
    """One server. Its rounds are made with the observer's lab, which may have to count tokens."""

    lab: Lab
    rounds: Callable[[Lab], list[Round]]
    left_out: Sequence[Check] = ()  # what its rounds say nothing of


def of_replay(lab: Lab, stored: replay.Replay) -> Plan:
    rounds: list[Round] = []
    for attempt in range(stored.tries):
        for requests in stored.rounds:
            name = say("round {number} of the file", number=len(rounds) + 1)
            rounds.append(Round(name, [_replayed(lab, each) for each in requests], str(attempt)))
    return Plan(lab, lambda _: rounds)


def _replayed(lab: Lab, request: replay.Request) -> Question:
    def judge(reply: Reply) -> bool | None:
        _, outcome = replaying.judged(request, reply, lab.strength)
        if outcome == "wrong":
            return False
        return True if outcome == "pass" and request.expected else None

    return Question(request.body, judge, request.expected)


def of_needle(lab: Lab, tokens: int) -> Plan:
    """A needle of the profile's wording at each of its depths."""
    trials = [Trial(tokens, depth, 0) for depth in NeedleSettings.of(lab.profile).depths]
    return Plan(lab, lambda observed: [_needle(observed, trial) for trial in trials])


def _needle(lab: Lab, trial: Trial) -> Round:
    settings = NeedleSettings.of(lab.profile)
    task = prompting.task_of(lab, trial)
    prompt = prompting.prompt(lab, trial)
    body = lab.endpoint.body(prompt, settings.style)
    del body["model"]
    body |= {"max_tokens": settings.max_tokens, "temperature": 0}
    judge = functools.partial(_holds_the_passkeys, task.passkeys, task.decoys)
    name = say(
        "a needle of {length} at depth {depth:.0%}",
        length=tokens_label(trial.tokens),
        depth=trial.depth,
    )
    return Round(name, [Question(body, judge, task.passkeys[0])], cache=str(trial.depth))


def _holds_the_passkeys(
    passkeys: Sequence[str], decoys: Sequence[str], reply: Reply
) -> bool | None:
    return {"pass": True, "wrong": False}.get(judging.judge(reply, passkeys, decoys))
