"""Needle trials: hide a key in a long prompt, ask for it back, and judge the answer."""

import contextlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, cast

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.privacy import MASK, mask
from dsv4lab.client import prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import MAX_STORED_CHARS
from dsv4lab.conclusion import tokens_label
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments.needle.concluding import cached_pairs, caveats, conclude
from dsv4lab.experiments.needle.judging import inspected, judge, names_a_key, near_miss, quoted
from dsv4lab.experiments.needle.reading import (
    heatmap,
    listing,
    matrix,
    matrix_size,
    place_of,
    show,
    verdicts,
    workload,
)
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

__all__ = ["Trial", "Wording", "ask", "conclude", "grid", "heatmap", "measure", "prompt", "show"]
# For the other experiments
__all__ += ["cached_pairs", "caveats", "listing", "matrix", "matrix_size", "place_of", "verdicts"]
__all__ += ["inspected", "judge", "names_a_key", "near_miss", "quoted", "workload"]
MAX_KEPT_PROMPTS = 200  # in one run


# The prompt


@dataclass(frozen=True)
class Trial:
    tokens: int
    depth: float  # from 0, the start of the prompt, to 1
    repeat: int = 0


@dataclass(frozen=True)
class Wording:
    """A needle of one's own. What is left out stays as it ships."""

    sentence: str | None = None  # with {key} in it
    question: str | None = None
    key: str | Callable[[Trial], str] | None = None
    judge: Callable[[str, str], object] | None = None  # is this answer right for this key?

    def __post_init__(self) -> None:
        if self.sentence is not None and "{key}" not in self.sentence:
            raise BadInput("The needle's sentence must hold {key}, where the key goes.")

    def applied(self, task: prompts.Task, trial: Trial) -> prompts.Task:
        """Rewrite the shipped task in this wording."""
        if (self.sentence, self.question, self.key) == (None, None, None):
            return task
        if len(task.needles) > 1:
            raise BadInput("A sentence, question or key of one's own needs needle.task=single.")
        given = self.key(trial) if callable(self.key) else self.key
        if not (key := task.keys[0] if given is None else str(given).strip()):
            raise BadInput("The needle's key is empty.")
        sentence = self.sentence or task.needles[0].replace(task.keys[0], "{key}")
        needle = " " + sentence.strip().replace("{key}", key)
        question = self.question or task.question
        return replace(task, needles=(needle,), question=question, keys=(key,))

    def accepts(self, answer: str, key: str) -> bool:
        """Whether the user's judge calls this answer right. Text such as "wrong" is refused."""
        if (right := self.judge and self.judge(answer, key)) and isinstance(right, str):
            raise BadInput(f"A judge returns True or False, and this one gave {right[:80]!r}.")
        return bool(right)

    def agrees(self, record: NeedleRecord) -> bool:
        """Whether the judge would still give a stored answer its outcome."""
        if not self.judge or record["error"] or record.get("flaw") or MASK in record["answer"]:
            return True
        return self.accepts(record["answer"], record["key"]) == (record["outcome"] == "pass")


SHIPPED = Wording()


def _code(function: Any) -> Any:
    """A function's code, in a form that gives the same hash in every process."""
    code = getattr(function, "__code__", function)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_code(constant) for constant in code.co_consts]
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return re.sub(r" at 0x\w+", "", repr(code))


def _seed(lab: Lab) -> int:
    seed = NeedleSettings.of(lab.profile).seed
    return lab.run.seed if seed is None else seed


def filler_of(settings: NeedleSettings, seed: int) -> tuple[prompts.Filler, str]:
    """The filler, and a name that changes when its text does."""
    if settings.text is None:
        return prompts.generated_filler(settings.language, seed), "generated"
    path = Path(settings.text)
    return prompts.own_filler(path, path.stat().st_mtime_ns if path.exists() else 0)


def task_of(lab: Lab, trial: Trial, wording: Wording = SHIPPED) -> prompts.Task:
    """What the trial hides and asks."""
    settings = NeedleSettings.of(lab.profile)
    kind = settings.task, settings.language, settings.style
    return wording.applied(prompts.draw_task(*kind, seed=_seed(lab), **vars(trial)), trial)


def check_lengths(lengths: list[int], limit: int | None) -> None:
    if not lengths:
        raise BadInput("No needle lengths are set. Give some, such as 2K,8K.")
    if limit and max(lengths) > limit:
        fault = f"A prompt of {tokens_label(max(lengths))} tokens is over this server's limit"
        raise BadInput(f"{fault} of {limit:,}. Shorten the lengths, or raise max-model-len.")


def prompt(lab: Lab, trial: Trial, wording: Wording = SHIPPED, heading: str | None = None) -> str:
    """The text that the model gets in this trial. It leaves room for the answer."""
    settings, limit = NeedleSettings.of(lab.profile), lab.backend.max_model_len
    if not 0 <= trial.depth <= 1:
        raise BadInput(f"A needle's depth lies between 0 and 1, and {trial.depth} does not.")
    check_lengths([trial.tokens], limit)
    if limit and limit - settings.max_tokens < trial.tokens // 2:
        raise BadInput(f"needle.max_tokens leaves no room for a prompt within {limit:,} tokens.")
    task = task_of(lab, trial, wording)
    task = replace(task, heading=heading or task.heading)
    filler, count = filler_of(settings, _seed(lab))[0], partial(lab.count, style=settings.style)
    like = task_of(lab, Trial(0, 0, trial.repeat)) if wording == SHIPPED else task
    ceiling = fitting(lab, trial.tokens, settings.max_tokens)
    return prompts.build(task, filler, count, trial.tokens, trial.depth, ceiling, like)


def fitting(lab: Lab, tokens: int, max_tokens: int) -> int:
    """A prompt's length, shortened if the server's limit would leave no room for the answer."""
    limit = lab.backend.max_model_len
    return min(tokens, limit - max_tokens) if limit else tokens


# Measuring


def _question(lab: Lab, trial: Trial, wording: Wording, cache: str) -> Json:
    """All that decides a trial's answer, the server aside. The same question is asked only once."""
    settings, seed = NeedleSettings.of(lab.profile), _seed(lab)
    question: Json = {"target_tokens": trial.tokens, "depth": trial.depth, "repeat": trial.repeat}
    question.update(cache=cache, key=" ".join(task_of(lab, trial, wording).keys))
    question.update(filler=filler_of(settings, seed)[1], seed=seed)
    if wording != SHIPPED:
        question["wording"] = files.digest(wording.sentence, wording.question, _code(wording.judge))
    return question | settings.model_dump(include={"task", "style", "language", "max_tokens"})


def ask(lab: Lab, trial: Trial, wording: Wording = SHIPPED, cache: str = "cold") -> NeedleRecord:
    """Ask one trial, and return its record. Another `cache` label asks the same prompt again."""
    settings, task = NeedleSettings.of(lab.profile), task_of(lab, trial, wording)
    question = _question(lab, trial, wording, cache)

    def request(endpoint: Endpoint) -> Json:
        text = prompt(lab, trial, wording)
        reply = endpoint.ask(text, settings.max_tokens, settings.style)
        reply = reply.unless_truncated(fitting(lab, trial.tokens, settings.max_tokens))
        reply = inspected(lab, reply, text, task.keys[0], settings.style, bool(wording.question))
        outcome = judge(reply, task.keys, task.decoys)
        if wording.judge and not (reply.failure or reply.flaw):
            try:
                right = wording.accepts(reply.text[:MAX_STORED_CHARS], question["key"])
            except Exception:  # the answer may have taken minutes
                lab.backend.store({"kind": "unjudged", **question, **reply.record("done")})
                raise
            outcome = "pass" if right else "cut_off" if outcome == "cut_off" else "wrong"
        near = near_miss(reply.text, task.keys) if outcome == "wrong" else None
        own = {"sentence": task.needles[0].strip(), "question": task.question}
        found = reply.record(outcome) | {"near_miss": near} | (own if wording != SHIPPED else {})
        return found | (_kept_prompt(lab, text) if outcome == "wrong" else {})

    record = lab.measure("needle", question, request, line=_line, valid=wording.agrees)
    return cast(NeedleRecord, record)


def _kept_prompt(lab: Lab, text: str) -> Json:
    """Store a missed trial's prompt, and give the record's key that names it."""
    path = lab.run.path / "prompts" / f"{files.digest(text)}.txt"
    if not path.exists() and len(list(path.parent.glob("*.txt"))) < MAX_KEPT_PROMPTS:
        with contextlib.suppress(Failed):  # on a full disk the answer matters more
            files.write(path, mask(text))
    return {"prompt_file": path.name} if path.exists() else {}


def _line(record: NeedleRecord) -> str:
    line = f"{tokens_label(record['target_tokens']):>6} at {record['depth']:4.0%}"
    line += f"  {record['outcome']:7} {record['seconds']:7.1f} s"
    if record["cache"] == "cached":
        line += "  (asked again)"
    if record["outcome"] != "pass":
        said = record["error"] or record["near_miss"] or record["answer"].strip()
        line += f"  {record['key']} -> {quoted(said, 120)}"
    return f"{line}  ({record['flaw']})" if "flaw" in record else line


def grid(lab: Lab, wording: Wording = SHIPPED) -> list[NeedleRecord]:
    """Ask the profile's lengths x depths x repeats, shortest first."""
    settings = NeedleSettings.of(lab.profile)
    places = itertools.product(settings.lengths, settings.depths, range(settings.repeats))
    planned = [Trial(*place) for place in places]
    stored = all(lab.stored("needle", _question(lab, t, wording, "cold")) for t in planned)
    check_lengths(settings.lengths, None if stored else lab.endpoint.max_model_len)
    trials = []
    for trial in planned:
        trials.append(ask(lab, trial, wording))
        if settings.compare_cached and trial.repeat == 0 and not trials[-1]["error"]:
            trials.append(ask(lab, trial, wording, "cached"))
    return trials


def answered(lab: Lab, wording: Wording = SHIPPED) -> list[NeedleRecord]:
    """Every trial of this stage with this server and wording, also from an earlier grid."""

    def question(record: NeedleRecord) -> Json:
        trial = Trial(record["target_tokens"], record["depth"], record["repeat"])
        return _question(lab, trial, wording, record["cache"])

    trials = lab.answers("needle", question, valid=wording.agrees)
    return sorted(trials, key=lambda t: (t["target_tokens"], t["depth"], t["repeat"]))


def measure(lab: Lab, wording: Wording = SHIPPED) -> Frame:
    """Ask the profile's grid. The frame has a row a trial, those of earlier grids included."""
    grid(lab, wording)
    return to_frame({**trial, **trial.get("settings", {})} for trial in answered(lab, wording))
