"""Pass rates with their intervals, and whether one setting is faster than another.

Times are compared as logarithms, because their noise is proportional.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.reply import hit_cache, server_fault
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.errors import BadInput
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.runs.records import UNANSWERED, UNJUDGED, Timing
from dsv4lab.verdicts import PASSED, Check, Verdict

Z95 = 1.959963984540054
FALSE_WINNER_RATE = 0.04
LEAST_GAIN = -math.log(0.95)
FEWEST_RUNS = 3
STRAY_MISS_RATE = 0.05  # a sound server and model may miss so many needles for no reason
FASTER, SLOWER, SAME, TOO_FEW = "faster", "slower", "no difference", "too few runs"
WORSE, BETTER, UNLIKE = "regression", "improvement", "not comparable"
CHANGED = "changed"  # beyond the noise, for better or worse
TURNS = {("passed", "failed"): WORSE, ("failed", "passed"): BETTER}
Cells = dict[Any, "Cell"]  # by their place, such as a depth and a length


def grouped(records: Iterable[Any], *by: str) -> dict[Any, list[Any]]:
    """Group records by their values of some keys. The groups keep the order of the records."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record.get(name) for name in by)].append(record)
    return dict(groups)


def wilson(passed: int, total: int) -> tuple[float, float]:
    """The 95% interval of a pass rate."""
    if total == 0:
        return 0.0, 1.0
    centre = (passed + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(passed * (total - passed) / total + Z95**2 / 4) / (total + Z95**2)
    return (centre - half if passed else 0.0), (centre + half if passed < total else 1.0)


def chance(misses: int, trials: int, rate: float = STRAY_MISS_RATE) -> float:
    """How likely so many misses are, or more, if each trial misses by itself at this rate."""
    if not misses:
        return 1.0
    from scipy.special import bdtrc

    return float(bdtrc(misses - 1, trials, rate))


def fisher(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The one-sided p-value that the second group passes less often than the first."""
    from scipy.stats import fisher_exact

    table = [[sum(side), len(side) - sum(side)] for side in (first, second)]
    return float(fisher_exact(table, alternative="greater").pvalue)


class Cell:
    """Some trials. The score counts all that were asked, and the rate those that were judged."""

    def __init__(self, trials: list[Any]) -> None:
        self.trials = trials
        self.passed = self.count("pass")
        self.judged = len(trials) - self.count("done", *UNJUDGED)
        self.missed = self.passed < self.judged
        self.rate = self.passed / self.judged if self.judged else None
        self.interval = wilson(self.passed, self.judged)
        self.score = f"{self.passed}/{len(trials)}"

    def count(self, *outcomes: str) -> int:
        return sum(trial["outcome"] in outcomes for trial in self.trials)

    def clean(self, planned: int = 1) -> bool:
        """Whether all of at least `planned` trials passed."""
        return self.passed == len(self.trials) >= planned

    @property
    def label(self) -> str:
        """The score, and a further line for each outcome that was not judged."""
        others = [f"{self.count(o)} {o.replace('_', ' ')}" for o in UNJUDGED if self.count(o)]
        return "\n".join([self.score, *others] if self.judged else others)

    def row(self) -> Json:
        low, high = self.interval if self.judged else (None, None)
        counts = {"asked": len(self.trials), "pass": self.passed}
        counts |= {"wrong": self.judged - self.passed}
        counts |= {o: self.count(o) for o in UNJUDGED if o != "truncated" or self.count(o)}
        return counts | {"pass_rate": self.rate, "low_95": low, "high_95": high}

    def badge(self, name: str, verdict: Verdict) -> Json:
        status = "mixed" if verdict == PASSED and not self.clean() else verdict
        return {"name": name, "status": status, "score": self.score}

    def unanswered(self) -> list[Sentence]:
        """Sentences on the requests that got no answer, or one to a truncated prompt."""
        errors = [t.get("detail") or t["error"] for t in self.trials if t["outcome"] in UNANSWERED]
        lines = [
            say(
                "Requests with no answer, not counted as wrong: {count}. The first: {error}",
                count=len(errors),
                error=clip(error, 300),
            )
            for error in errors[:1]
        ]
        cut = [t["error"] for t in self.trials if t["outcome"] == "truncated"]
        return lines + [
            say(
                "Prompts that the server truncated, and so not judged: {count}. The first: "
                "{error}.",
                count=len(cut),
                error=error,
            )
            for error in cut[:1]
        ]

    def flaws(self) -> list[Sentence]:
        """A sentence on the garbled replies, if there are any."""
        flawed = [trial for trial in self.trials if trial.get("flaw")]
        return [
            say(
                "Garbled replies: {count}. The first has {flaw}: {answer}",
                count=len(flawed),
                flaw=say(first["flaw"]),
                answer=excerpt(first),
            )
            for first in flawed[:1]
        ]

    def is_below(self, mark: float, planned: int | None = None) -> bool:
        """Whether the wrong answers alone rule the mark out. With all wrong, any mark is missed."""
        total = max(planned or 0, len(self.trials))
        at_best = total - (self.judged - self.passed)
        return total > 0 and (at_best == 0 or at_best / total < mark)

    def check(self, name: str, mark: float, planned: int | None = None) -> Check:
        """Judge these trials against a pass mark.

        No mark excuses a garbled reply, or a request that the server lost. An answer that was cut
        off needs no verdict if the mark is met without it.
        """
        total = max(planned or 0, len(self.trials))
        broken = any(trial.get("flaw") or server_fault(trial) for trial in self.trials)
        fault = broken or self.is_below(mark, planned)
        judged = self.judged
        if self.passed and self.passed / total >= mark:
            judged += self.count("cut_off")
        missing = self._what_would_settle_it() if judged < total else ""
        return Check.on(
            name, self.trials, judged=judged, planned=total, fault=fault, missing=missing
        )

    def _what_would_settle_it(self) -> Sentence:
        if self.count(*UNANSWERED):
            return say("The server refused requests. Mend the cause, and run the stage again.")
        if self.count("truncated"):
            return say("The server read only a part of the prompt. Raise its limit, or ask less.")
        if self.count("cut_off"):
            return say("Answers ran out of tokens. Raise max_tokens, and run the stage again.")
        return say("Not every planned request was asked and judged. Run the whole stage.")


def is_right(record: Any) -> bool | None:
    """Whether a request passed. None if it got no verdict."""
    if record["outcome"] in UNJUDGED:
        return None
    return record["outcome"] == "pass" and not record.get("flaw")


def excerpt(record: Any) -> str:
    """The start of what a reply said, in quotes."""
    return repr(clip((record["answer"].strip() or record.get("reasoning") or ""), 120))


def cold(trials: Rows) -> list[Any]:
    """Keep the first asking of each prompt. A second asking is not an independent trial."""
    return [trial for trial in to_rows(trials) if trial.get("cache") in (None, "cold")]


def cells(trials: Rows, *by: str) -> Cells:
    """Group trials into cells by their values of some keys: the cold ones, unless by `cache`."""
    chosen = to_rows(trials) if "cache" in by else cold(trials)
    return {place: Cell(group) for place, group in grouped(chosen, *by).items()}


def rates(trials: Rows, by: str | Sequence[str] = ()) -> Frame:
    """Counts of each `outcome`, and the pass rate with its 95% interval, for each group."""
    trials, names = to_rows(trials), [by] if isinstance(by, str) else by
    for name in ("outcome", *names) if trials else ():
        if not any(name in trial for trial in trials):
            raise BadInput(f"These trials have no column '{name}'.")
    found = cells(trials, *names)
    return to_frame(dict(zip(names, at, strict=True)) | cell.row() for at, cell in found.items())


def t_quantile(probability: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, probability))


class Block:
    """The timings of one setting under one start of the server."""

    def __init__(self, seconds: Sequence[float], when: float = 0.0) -> None:
        self.seconds, self.runs, self.when = seconds, len(seconds), when
        self.level = fmean(map(math.log, seconds))
        self.typical_s = math.exp(self.level)

    def interval_s(self) -> tuple[float, float] | tuple[None, None]:
        """The 95% interval of the typical time. One run has none."""
        if self.runs < 2:
            return None, None
        spread, freedom = pooled_spread([self])
        half = t_quantile(0.975, freedom) * spread / math.sqrt(self.runs)
        return math.exp(self.level - half), math.exp(self.level + half)

    def row(self) -> Json:
        low, high = self.interval_s()
        return {"runs": self.runs, "ttft_s": self.typical_s, "low_95_s": low, "high_95_s": high}


def pooled_spread(blocks: Sequence[Block]) -> tuple[float, int]:
    squares = sum((math.log(s) - block.level) ** 2 for block in blocks for s in block.seconds)
    freedom = sum(block.runs - 1 for block in blocks)
    return math.sqrt(squares / freedom), freedom


class Comparison:
    """Settings timed at one length.

    The first is the baseline, and `again` its timing at the end. A line through those two gives
    what the baseline would have taken at any moment between.
    """

    def __init__(self, blocks: dict[str, Block], again: Block | None) -> None:
        self.blocks, self.again, self.baseline = blocks, again, next(iter(blocks))
        self.drift = again.level - blocks[self.baseline].level if again else 0.0

    def level(self, name: str) -> float:
        """The logarithm of a setting's time, with the drift up to its turn taken out."""
        return self.blocks[name].level - self._progress(name) * self.drift

    def verdict(self, name: str, other: str) -> str:
        """Whether `name` is faster or slower than `other`, beyond the noise and the drift."""
        again, involved = self.again, [self.blocks[n] for n in (self.baseline, name, other)]
        if again is None or min(block.runs for block in [again, *involved]) < FEWEST_RUNS:
            return TOO_FEW
        # The difference is a weighted sum of block means; the weights give its standard error.
        apart = self._progress(name) - self._progress(other)
        weights: dict[str, float] = defaultdict(float)
        for setting, weight in ((name, 1), (other, -1), (self.baseline, apart)):
            weights[setting] += weight
        variance = sum(w**2 / self.blocks[n].runs for n, w in weights.items())
        variance += apart**2 / again.runs
        spread, freedom = pooled_spread([*self.blocks.values(), again])
        chance = FALSE_WINNER_RATE / max(len(self.blocks) - 1, 1)
        noise = t_quantile(1 - chance, freedom) * spread * math.sqrt(variance)
        gain = self.level(other) - self.level(name)
        if abs(gain) <= max(noise, abs(self.drift), LEAST_GAIN):
            return SAME
        return FASTER if gain > 0 else SLOWER

    def winner(self) -> tuple[str, str] | None:
        """The setting that is faster, and the one it has to beat again to be confirmed.

        The baseline wins only by beating every other setting.
        """
        best, *rest = sorted(self.blocks, key=self.level)
        rivals = rest if best == self.baseline else [self.baseline]
        if rivals and all(self.verdict(best, rival) == FASTER for rival in rivals):
            return best, rivals[0]
        return None

    def _progress(self, name: str) -> float:
        start = self.blocks[self.baseline].when
        span = self.again.when - start if self.again else 0
        return min(max((self.blocks[name].when - start) / span, 0), 1) if span > 0 else 0.0


def lost_a_turn(winner: Sequence[Block], rival: Sequence[Block]) -> bool:
    turns = zip(winner, rival, strict=False)
    return any(theirs.level - ours.level <= LEAST_GAIN for ours, theirs in turns)


def holds_across_restarts(
    winner: Sequence[Block], rival: Sequence[Block], *, chosen_from: int = 1
) -> bool | None:
    """Whether the winner won every turn, and beyond the spread between restarts.

    None when there are too few restarts to tell. The test is stricter for the best of several.
    """
    if lost_a_turn(winner, rival):
        return False
    if min(len(winner), len(rival)) < 2:
        return None
    ours, theirs = (Block([block.typical_s for block in side]) for side in (winner, rival))
    spread, freedom = pooled_spread([ours, theirs])
    error = spread * math.sqrt(1 / ours.runs + 1 / theirs.runs)
    return theirs.level - ours.level > t_quantile(1 - 0.05 / chosen_from, freedom) * error


def usable(records: Iterable[Timing]) -> list[Timing]:
    """The timings that finished, and that the prefix cache did not serve."""
    return [record for record in records if record["ttft_s"] and not hit_cache(record)]


def blocks(records: Iterable[Timing]) -> dict[tuple[str, str], Block]:
    """A block for each setting and phase, in the order in which they were measured."""
    return {
        place: Block([r["ttft_s"] for r in group], fmean(r["time"] for r in group))
        for place, group in grouped(usable(records), "value", "phase").items()
    }


def comparison(records: Iterable[Timing]) -> Comparison | None:
    timed = blocks(records)
    swept = {value: block for (value, phase), block in timed.items() if phase == "sweep"}
    return Comparison(swept, timed.get((next(iter(swept)), "again"))) if swept else None
