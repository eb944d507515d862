"""Needle trials: hide a key in a long prompt, and ask for it back."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from random import Random

from dsv4lab import files
from dsv4lab.conclusion import tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.probes import filler, haystack, scoring, tasks
from dsv4lab.probes.endpoint import Endpoint
from dsv4lab.probes.target import Target
from dsv4lab.profile.schema import Needle

MAX_TEXT_BYTES = 64 << 20


@dataclass(frozen=True)
class Trial:
    tokens: int
    depth: float
    repeat: int = 0


def seed_of(target: Target, settings: Needle) -> int:
    return target.seed if settings.seed is None else settings.seed


@functools.lru_cache(maxsize=4)
def _own_filler(path: str, modified_ns: int) -> tuple[filler.Filler, str]:
    text = files.read_text(Path(path), MAX_TEXT_BYTES)
    if len(text.strip()) < 20 or "\0" in text:
        raise BadInput(f"{path} is empty or is not text, so it cannot be filler.")
    return filler.own(text), files.digest(text)


def filler_of(settings: Needle, seed: int) -> tuple[filler.Filler, str]:
    """The filler, and a name that changes when its text does."""
    if settings.text is None:
        return filler.generated(settings.language, seed), "generated"
    path = Path(settings.text)
    return _own_filler(settings.text, path.stat().st_mtime_ns if path.exists() else 0)


def task_of(settings: Needle, seed: int, trial: Trial) -> tasks.Task:
    place = {"tokens": trial.tokens, "repeat": trial.repeat, "seed": seed}
    return tasks.draw(settings.task, settings.language, settings.style, depth=trial.depth, **place)


def check_lengths(endpoint: Endpoint, lengths: list[int]) -> None:
    if not lengths:
        raise BadInput("No needle lengths are set. Give some, such as 2K,8K.")
    if endpoint.max_model_len and max(lengths) > endpoint.max_model_len:
        raise BadInput(
            f"A prompt of {tokens_label(max(lengths))} tokens is over this server's limit of "
            f"{endpoint.max_model_len:,}. Shorten the lengths, or raise max-model-len."
        )


def prompt_of(
    target: Target, settings: Needle, trial: Trial, task: tasks.Task | None = None
) -> str:
    """The trial's prompt, with room left for the answer."""
    seed, limit = seed_of(target, settings), target.endpoint.max_model_len
    check_lengths(target.endpoint, [trial.tokens])
    if limit and limit - settings.max_tokens < trial.tokens // 2:
        raise BadInput(f"needle.max_tokens leaves no room for a prompt within {limit:,} tokens.")
    task = task or task_of(settings, seed, trial)
    return haystack.build(
        task,
        filler_of(settings, seed)[0],
        lambda text: target.count(text, settings.style),
        tokens=trial.tokens,
        depth=trial.depth,
        ceiling=limit - settings.max_tokens if limit else None,
        like=task_of(settings, seed, Trial(0, 0, trial.repeat)),
        rng=Random(task.heading),
    )


def _question(settings: Needle, seed: int, trial: Trial, cache: str) -> Json:
    task = task_of(settings, seed, trial)
    return {
        "target_tokens": trial.tokens,
        "depth": trial.depth,
        "repeat": trial.repeat,
        "cache": cache,
        "key": " ".join(task.keys),
        "filler": filler_of(settings, seed)[1],
        **settings.model_dump(include={"task", "style", "language", "max_tokens"}),
        "seed": seed,
    }


def ask(target: Target, settings: Needle, trial: Trial, cache: str = "cold") -> Json:
    """One trial's record. `cache` names a further asking of the same prompt."""
    seed = seed_of(target, settings)
    task = task_of(settings, seed, trial)

    def request(endpoint: Endpoint) -> Json:
        reply = endpoint.ask(
            prompt_of(target, settings, trial), settings.max_tokens, settings.style
        )
        outcome = scoring.judge_needle(reply, task.keys, task.decoys)
        near = scoring.near_miss(reply.text, task.keys) if outcome == "wrong" else None
        return {"outcome": outcome, "near_miss": near, **reply.record()}

    return target.measure("needle", _question(settings, seed, trial, cache), request)


def grid(target: Target, settings: Needle) -> list[Json]:
    """Every length x depth x repeat, shortest first."""
    places = itertools.product(settings.lengths, settings.depths, range(settings.repeats))
    planned, seed = list(itertools.starmap(Trial, places)), seed_of(target, settings)
    if not all(target.stored("needle", _question(settings, seed, t, "cold")) for t in planned):
        check_lengths(target.endpoint, settings.lengths)
    trials = []
    for trial in planned:
        trials.append(ask(target, settings, trial))
        if settings.compare_cached and trial.repeat == 0 and not trials[-1]["error"]:
            trials.append(ask(target, settings, trial, "cached"))
    return trials
