"""Why an engine failed, from its log."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab.files import Json
from dsv4lab.serving import logs

KV_BUDGET = re.compile(
    r"\((?P<needed_gib>[\d.]+) GiB KV cache is needed.*?\((?P<available_gib>[\d.]+) GiB\)"
    r".*?estimated maximum model length is (?P<estimated_max_model_len>\d+)"
)


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    figures: Json = field(default_factory=dict)
    evidence: list[str] = field(default_factory=list)
    fix: str = ""

    def __str__(self) -> str:
        return "\n".join([f"Cause: {self.kind}", *(f"  | {e}" for e in self.evidence), self.fix])


def diagnose_file(path: Path) -> Diagnosis:
    return diagnose_text(logs.tail(path, 2000))


def diagnose_text(text: str) -> Diagnosis:
    lines = [logs.plain(line) for line in text.splitlines()]
    for line in lines:
        if "maximum context length" in line:
            return Diagnosis("prompt_too_long", {}, [line], "Shorten it, or raise max-model-len.")
        if match := KV_BUDGET.search(line):
            figures = {k: float(v) if "." in v else int(v) for k, v in match.groupdict().items()}
            fix = "Lower max-num-batched-tokens or max-model-len, or give the cache more memory."
            return Diagnosis("kv_budget", figures, [line], fix)
    return Diagnosis("unknown", {}, lines[-12:])
