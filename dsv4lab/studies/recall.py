"""Pass rates of needle trials."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.files import Json
from dsv4lab.probes import prefill

Z95 = 1.959963984540054
UNJUDGED = ("cut_off", "error", "timeout")
TRIAL_COLUMNS = (
    *("target_tokens", "prompt_tokens", "depth", "repeat", "outcome", "key", "near_miss"),
    *("answer", "seconds", "cached_tokens", "attempt", "error"),
)


def wilson(passed: int, total: int) -> tuple[float, float]:
    """The 95% interval of a pass rate."""
    if total == 0:
        return 0.0, 1.0
    centre = (passed + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(passed * (total - passed) / total + Z95**2 / 4) / (total + Z95**2)
    return (centre - half if passed else 0.0), (centre + half if passed < total else 1.0)


@dataclass(frozen=True)
class Cell:
    """Some trials. Only a right or a wrong answer counts towards the rate."""

    trials: list[Json]

    def count(self, outcome: str) -> int:
        return sum(trial["outcome"] == outcome for trial in self.trials)

    @property
    def judged(self) -> int:
        return self.count("pass") + self.count("wrong")

    @property
    def rate(self) -> float | None:
        return self.count("pass") / self.judged if self.judged else None

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.count("pass"), self.judged)

    @property
    def missed(self) -> bool:
        return self.count("wrong") > 0

    def clean(self, planned: int = 1) -> bool:
        """Whether all of at least `planned` trials passed."""
        return self.count("pass") == len(self.trials) >= planned

    @property
    def label(self) -> str:
        score = [f"{self.count('pass')}/{self.judged}"] * bool(self.judged)
        others = [f"{self.count(o)} {o.replace('_', ' ')}" for o in UNJUDGED if self.count(o)]
        return "\n".join(score + others)

    def row(self) -> Json:
        low, high = self.interval if self.judged else (None, None)
        counts = {outcome: self.count(outcome) for outcome in ("pass", "wrong", *UNJUDGED)}
        return counts | {"pass_rate": self.rate, "low_95": low, "high_95": high}


def cold(trials: Iterable[Json]) -> list[Json]:
    """The first asking of each prompt. Asking it again is no independent trial."""
    return [trial for trial in trials if trial.get("cache", "cold") == "cold"]


def cells(trials: Iterable[Json], *by: str) -> dict[tuple[Any, ...], Cell]:
    groups = defaultdict(list)
    for trial in cold(trials):
        groups[tuple(trial[name] for name in by)].append(trial)
    return {place: Cell(group) for place, group in groups.items()}


def rates(trials: Iterable[Json], *by: str) -> list[Json]:
    return [dict(zip(by, at, strict=True)) | cell.row() for at, cell in cells(trials, *by).items()]


def listing(trials: Iterable[Json], *first: str) -> list[Json]:
    return [{name: trial.get(name) for name in (*first, *TRIAL_COLUMNS)} for trial in trials]


def cached_pairs(trials: list[Json]) -> list[Json]:
    """Each prompt that was asked twice, and what `cached_tokens` says about the two askings."""

    def place(trial: Json) -> tuple[Any, ...]:
        return trial["target_tokens"], trial["depth"], trial["repeat"]

    firsts = {place(trial): trial for trial in cold(trials)}
    rows = []
    for again in (trial for trial in trials if trial.get("cache") == "cached"):
        first = firsts[place(again)]
        hits = prefill.hit_cache(first), prefill.hit_cache(again)
        confirmed = "yes" if hits[1] and not hits[0] else "no"
        rows.append(
            {
                "target_tokens": first["target_tokens"],
                "depth": first["depth"],
                "cold": first["outcome"],
                "cached": again["outcome"],
                "same_answer": first["answer"] == again["answer"],
                "cold_s": first["seconds"],
                "cached_s": again["seconds"],
                "cold_cached_tokens": first["cached_tokens"],
                "cached_tokens": again["cached_tokens"],
                "confirmed": "not reported" if hits == (None, None) else confirmed,
            }
        )
    return rows


def caveats(trials: list[Json]) -> list[Sentence]:
    """What a reader has to know before trusting these trials' rates."""
    counts = Counter(trial["outcome"] for trial in trials)
    found = []
    if counts["cut_off"]:
        text = "Answers cut off by needle.max_tokens, and not counted as wrong: {count}."
        found.append(say(text, count=counts["cut_off"]))
    if errors := [trial["error"] for trial in trials if trial["outcome"] in ("error", "timeout")]:
        text = "Requests with no answer, not counted as wrong: {count}. The first: {error}"
        found.append(say(text, count=len(errors), error=errors[0][:300]))
    short = [t for t in trials if 0 < (t.get("prompt_tokens") or 0) < 0.98 * t["target_tokens"] - 8]
    if short:
        text = "To leave room for the answer, a prompt of {length} had only {tokens} tokens."
        found.append(
            say(
                text,
                length=tokens_label(short[0]["target_tokens"]),
                tokens=short[0]["prompt_tokens"],
            )
        )
    if retried := sum(trial.get("attempt", 1) > 1 for trial in trials):
        text = "Trials asked again after a failed attempt, which stays in the records: {count}."
        found.append(say(text, count=retried))
    if warm := sum(bool(prefill.hit_cache(trial)) for trial in cold(trials)):
        text = "Trials meant to be cold that hit the prefix cache: {count}."
        found.append(say(text, count=warm))
    return found


def conclude(trials: list[Json], pass_mark: float = 0.0) -> Conclusion:
    whole = Cell(cold(trials))
    warnings = caveats(trials)
    if whole.rate is None:
        return Conclusion([say("No trial gave an answer that can be judged.")], warnings, False)
    low, high = whole.interval
    lines = [
        say(
            "Found {passed} of {judged} keys at {lengths} tokens (95% interval {low:.0%} to "
            "{high:.0%}).",
            passed=whole.count("pass"),
            judged=whole.judged,
            lengths=lengths_label(
                sorted({t["target_tokens"] for t in whole.trials if t["outcome"] not in UNJUDGED})
            ),
            low=low,
            high=high,
        )
    ]
    for miss in [trial for trial in whole.trials if trial["outcome"] == "wrong"][:3]:
        lines.append(
            say(
                "A miss at {length}, depth {depth:.0%}: the key was {key}, "
                "and it answered {answer}.",
                length=tokens_label(miss["target_tokens"]),
                depth=miss["depth"],
                key=miss["key"],
                answer=miss["near_miss"] or repr(miss["answer"][:80]),
            )
        )
    if pairs := cached_pairs(trials):
        confirmed = [pair for pair in pairs if pair["confirmed"] == "yes"]
        text = (
            "Prompts asked again: {count}. cached_tokens confirms a cold and a cached run for "
            "{confirmed}."
        )
        lines.append(say(text, count=len(pairs), confirmed=len(confirmed)))
        if differing := sum({p["cold"], p["cached"]} == {"pass", "wrong"} for p in pairs):
            text = "Prompts with one outcome when cold and another when cached: {count}."
            warnings.append(say(text, count=differing))
    if whole.rate < pass_mark:
        lines.append(say("That is below the pass mark of {mark:.0%}.", mark=pass_mark))
    answered = not any(trial["outcome"] in ("error", "timeout") for trial in trials)
    return Conclusion(lines, warnings, answered and whole.rate >= pass_mark)
