"""The kinds of failure, their fixes, and the rules that tell a kind from an error's shape."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

from dsv4lab.base import files
from dsv4lab.tools.diagnosis.tracebacks import Raised


def _hold(conditions: str, facts: Collection[str]) -> bool:
    """Whether conditions such as "graphs, not eager" hold."""
    for condition in filter(None, conditions.split(", ")):
        is_wanted = not condition.startswith("not ")
        is_there = condition.removeprefix("not ") in facts
        if is_there != is_wanted:
            return False
    return True


@dataclass(frozen=True)
class Kind:
    """One entry of failures.yaml, which explains the fields."""

    cause: str
    sentences: tuple[tuple[str, str], ...] = ()  # of the fix, each after its conditions
    patterns: str = ""
    figures: str = ""
    rank: int = 1

    @classmethod
    def read(cls, entry: files.Json) -> "Kind":
        fix = entry.pop("fix", [])
        steps = [fix] if isinstance(fix, str) else fix
        sentences: list[tuple[str, str]] = []
        for step in steps:
            if isinstance(step, str):
                sentences.append(("", step))
            else:
                sentences += step.items()
        return cls(sentences=tuple(sentences), **entry)

    def advice(self, facts: Collection[str]) -> str:
        """The fix for a log that shows these facts."""
        return " ".join(text for conditions, text in self.sentences if _hold(conditions, facts))

    @property
    def fix(self) -> str:
        return self.advice(())


@dataclass(frozen=True)
class ErrorRule:
    """One rule of shapes.yaml or cures.yaml. The first explains the fields."""

    kind: str = ""
    patch: str = ""
    type: str = ""
    says: str = ""
    at: str = ""
    within: str = ""
    during: str = ""
    fix: str = ""
    vllm: str = ""

    def fits(self, raised: Raised, phase: str = "") -> bool:
        # What was raised in torch was raised at the last frame outside it.
        outside = [frame for frame in raised.frames if not frame.startswith("torch/")]
        tests = (
            (self.type, raised.type),
            (self.says, f"{raised.message}\n{raised.more}"),
            (self.at, "".join(outside[-1:])),
            (self.within, raised.stack),
            (self.during, phase),
        )
        matches = (re.search(_spelled(regex), text, re.I | re.M) for regex, text in tests if regex)
        return all(matches)


@functools.cache
def _spelled(regex: str) -> str:
    """A rule's expression, with its <terms> written out and no spaces around a bar."""
    return re.sub(r"<(\w+)>", lambda term: f"(?:{TERMS[term[1]]})", regex).replace(" | ", "|")


def _cure(rule: files.Json) -> ErrorRule:
    usual_fix = _CURES["fix"].format(patch=rule.get("patch"))
    return ErrorRule(**{"fix": usual_fix, **rule})


_KINDS = files.data_beside(__file__, "failures.yaml")["kinds"]
_SHAPES = files.data_beside(__file__, "shapes.yaml")
_CURES = files.data_beside(__file__, "cures.yaml")
KINDS = {name: Kind.read(entry) for name, entry in _KINDS.items()}
TERMS: dict[str, str] = _SHAPES["terms"]
SHAPES = [ErrorRule(**rule) for rule in _SHAPES["rules"]]
TRAITS = {name: ErrorRule(**rule) for name, rule in _SHAPES["traits"].items()}
CURES = [_cure(rule) for rule in _CURES["rules"]]


def kind_of(raised: Raised, phase: str) -> str:
    return next(rule.kind for rule in SHAPES if rule.fits(raised, phase))


def traits_of(raised: Raised) -> set[str]:
    """The facts that an error itself shows, such as the feature that it was raised in."""
    traits = {name for name, rule in TRAITS.items() if rule.fits(raised)}
    return {raised.type, *raised.alarms, *traits}


def cure_of(raised: Raised, facts: Collection[str], vllm: str) -> ErrorRule | None:
    """The known cure of this error. `vllm` is the log's version, or empty."""
    if not _hold(_CURES["given"], facts):
        return None
    cures = (cure for cure in CURES if not vllm or re.match(cure.vllm or _CURES["vllm"], vllm))
    return next((cure for cure in cures if cure.fits(raised)), None)
