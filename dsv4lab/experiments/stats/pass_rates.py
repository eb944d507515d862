"""Trials, counted and judged in groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Badge, Sentence, clip, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.stats.distributions import wilson
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.runs.records import UNANSWERED, UNJUDGED
from dsv4lab.verdicts import PASSED, Check, Verdict


class Cell:
    """Some trials. The score counts all that were asked, and the rate those that were judged."""

    def __init__(self, trials: list[Any]) -> None:
        self.trials = trials
        self.passed = self.count("pass")
        self.judged = len(trials) - self.count("done", *UNJUDGED)
        self.wrong = self.judged - self.passed
        self.missed = self.wrong > 0
        self.rate = self.passed / self.judged if self.judged else None
        self.interval = wilson(self.passed, self.judged)
        self.score = f"{self.passed}/{len(trials)}"

    def count(self, *outcomes: str) -> int:
        return sum(trial["outcome"] in outcomes for trial in self.trials)

    def clean(self, planned: int = 1) -> bool:
        """Whether there are at least `planned` trials, and all passed."""
        return len(self.trials) >= planned and self.passed == len(self.trials)

    @property
    def label(self) -> str:
        """The score, and a further line for each outcome that was not judged."""
        lines = [self.score] if self.judged else []
        for outcome in UNJUDGED:
            if count := self.count(outcome):
                lines.append(f"{count} {outcome.replace('_', ' ')}")
        return "\n".join(lines)

    def row(self) -> Json:
        """The counts and the pass rate, for a table. The rare `truncated` is left out at 0."""
        row: Json = {"asked": len(self.trials), "pass": self.passed, "wrong": self.wrong}
        row |= {outcome: self.count(outcome) for outcome in UNJUDGED}
        if not row["truncated"]:
            del row["truncated"]
        low, high = self.interval if self.judged else (None, None)
        return row | {"pass_rate": self.rate, "low_95": low, "high_95": high}

    def badge(self, name: str, verdict: Verdict) -> Badge:
        """The score as the run's card shows it."""
        status = "mixed" if verdict == PASSED and not self.clean() else verdict
        return {"name": name, "status": status, "score": self.score}

    def unanswered(self) -> list[Sentence]:
        """Sentences on the requests that got no answer, or an answer to a truncated prompt."""
        lines = []
        if lost := [trial for trial in self.trials if trial["outcome"] in UNANSWERED]:
            lines.append(
                say(
                    "Requests with no answer, not counted as wrong: {count}. The first: {error}",
                    count=len(lost),
                    error=clip(lost[0].get("detail") or lost[0]["error"], 300),
                )
            )
        if truncated := [trial for trial in self.trials if trial["outcome"] == "truncated"]:
            lines.append(
                say(
                    "Prompts that the server truncated, and so not judged: {count}. The first: "
                    "{error}.",
                    count=len(truncated),
                    error=truncated[0]["error"],
                )
            )
        return lines

    def flaws(self) -> list[Sentence]:
        """A sentence on the garbled replies, if there are any."""
        flawed = [trial for trial in self.trials if trial.get("flaw")]
        if not flawed:
            return []
        return [
            say(
                "Garbled replies: {count}. The first has {flaw}: {answer}",
                count=len(flawed),
                flaw=say(flawed[0]["flaw"]),  # a flaw is stored as its template
                answer=excerpt(flawed[0]),
            )
        ]

    def is_below(self, mark: float, planned: int | None = None) -> bool:
        """Whether the wrong answers alone rule the mark out. With all wrong, any mark is missed."""
        total = max(planned or 0, len(self.trials))
        at_best = total - self.wrong
        return total > 0 and (at_best == 0 or at_best / total < mark)

    def check(self, name: str, mark: float, planned: int | None = None) -> Check:
        """Judge these trials against a pass mark.

        No mark excuses a garbled reply, or a request that the server lost. An answer that was cut
        off needs no verdict if the mark is met without it.
        """
        total = max(planned or 0, len(self.trials))
        is_broken = any(trial.get("flaw") or server_fault(trial) for trial in self.trials)
        fault = is_broken or self.is_below(mark, planned)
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


Cells = dict[Any, Cell]  # by their place, such as a depth and a length


def grouped(records: Iterable[Any], *by: str) -> dict[Any, list[Any]]:
    """Group records by their values of some keys. The groups keep the order of the records."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record.get(name) for name in by)].append(record)
    return dict(groups)


def is_right(record: Any) -> bool | None:
    """Whether a request passed. None if it got no verdict."""
    if record["outcome"] in UNJUDGED:
        return None
    return record["outcome"] == "pass" and not record.get("flaw")


def excerpt(record: Any) -> str:
    """The start of what a reply said, in quotes."""
    text = record["answer"].strip() or record.get("reasoning") or ""
    return repr(clip(text, 120))


def cold(trials: Rows) -> list[Any]:
    """Keep the first asking of each prompt. A second asking is not an independent trial."""
    return [trial for trial in to_rows(trials) if trial.get("cache") in (None, "cold")]


def cells(trials: Rows, *by: str) -> Cells:
    """Group trials by their values of some keys. Only cold trials count, unless by `cache`."""
    chosen = to_rows(trials) if "cache" in by else cold(trials)
    return {place: Cell(group) for place, group in grouped(chosen, *by).items()}


def rates(trials: Rows, by: str | Sequence[str] = ()) -> Frame:
    """Counts of each `outcome`, and the pass rate with its 95% interval, for each group."""
    trials = to_rows(trials)
    names = [by] if isinstance(by, str) else by
    for name in ("outcome", *names):
        if trials and not any(name in trial for trial in trials):
            raise BadInput(f"These trials have no column '{name}'.")
    rows = []
    for place, cell in cells(trials, *names).items():
        rows.append(dict(zip(names, place, strict=True)) | cell.row())
    return to_frame(rows)
