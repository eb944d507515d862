"""What a user can choose of a trial: its length and depth, its words, and its judge."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.privacy import MASK
from dsv4lab.client.prompts import Task
from dsv4lab.errors import BadInput
from dsv4lab.experiments.needle.records import NeedleRecord


@dataclass(frozen=True)
class Trial:
    """One needle question. Each trial has a prompt of its own, and draws its own passkey."""

    tokens: int  # the length of the prompt
    depth: float  # where the needle lies: from 0, the start of the prompt, to 1, its end
    repeat: int = 0  # tells apart the trials of one length and depth


@dataclass(frozen=True)
class Wording:
    """A needle in the user's own words. What is left out stays as it ships."""

    sentence: str | None = None  # with {key} where the passkey goes
    question: str | None = None
    key: str | Callable[[Trial], str] | None = None  # the passkey
    judge: Callable[[str, str], object] | None = None  # is this answer right for this passkey?

    def __post_init__(self) -> None:
        if self.sentence is not None and "{key}" not in self.sentence:
            raise BadInput("The needle's sentence must hold {key}, where the key goes.")

    def applied(self, task: Task, trial: Trial) -> Task:
        """Rewrite the shipped task in this wording."""
        if self.sentence is None and self.question is None and self.key is None:
            return task
        if len(task.needles) > 1:
            raise BadInput("A sentence, question or key of one's own needs needle.task=single.")
        shipped_passkey = task.passkeys[0]
        passkey = self._passkey(trial, shipped_passkey)
        sentence = self.sentence or task.needles[0].replace(shipped_passkey, "{key}")
        needle = " " + sentence.strip().replace("{key}", passkey)
        question = self.question or task.question
        return replace(task, needles=(needle,), question=question, passkeys=(passkey,))

    def _passkey(self, trial: Trial, shipped_passkey: str) -> str:
        given = self.key(trial) if callable(self.key) else self.key
        if given is None:
            return shipped_passkey
        passkey = str(given).strip()
        if not passkey:
            raise BadInput("The needle's key is empty.")
        return passkey

    def accepts(self, answer: str, passkey: str) -> bool:
        """Whether the user's judge calls this answer right."""
        is_right = self.judge(answer, passkey) if self.judge else False
        if is_right and isinstance(is_right, str):  # even "wrong" would count as true
            raise BadInput(f"A judge returns True or False, and this one gave {is_right[:80]!r}.")
        return bool(is_right)

    def agrees(self, record: NeedleRecord) -> bool:
        """Whether the user's judge would still give a stored answer the outcome that it has."""
        if not self.judge or record["error"] or record.get("flaw"):
            return True
        if MASK in record["answer"]:  # the judge saw another text than the stored one
            return True
        return self.accepts(record["answer"], record["key"]) == (record["outcome"] == "pass")

    def digest(self) -> str:
        """A hash that changes with the sentence, the question or the judge's code."""
        return files.digest(self.sentence, self.question, _code(self.judge))


SHIPPED = Wording()


def _code(function: Any) -> Any:
    """A function's code, in a form that gives the same hash in every process."""
    code = getattr(function, "__code__", function)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_code(constant) for constant in code.co_consts]
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return re.sub(r" at 0x\w+", "", repr(code))
