"""Whether a sweep examined what it planned. A missed needle is its subject, and fails nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, say, tokens_label
from dsv4lab.experiments import stats
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.model import TOPK, coverage
from dsv4lab.verdicts import Check


def _name(what: Sentence, series: Series, value: str, length: int) -> Sentence:
    return series.named(
        say(
            "{what} with {key} {value} at {length}",
            what=what,
            key=series.key,
            value=value,
            length=tokens_label(length),
        )
    )


def _is_starved(series: Series, value: str, length: int) -> bool:
    """Whether too small an index_topk explains garbage: it drops text, and a larger one passes."""
    if series.key != TOPK or coverage(int(value), length) == 1:
        return False
    return any(int(other) > int(value) for other in series.passing(length))


def garbled(series: Series, *, starved: bool) -> list[Any]:
    """The garbled trials that too small an index_topk explains, or those that it does not."""
    flawed = [trial for trial in series.trials if trial.get("flaw")]
    return [
        trial
        for trial in flawed
        if _is_starved(series, trial["value"], trial["target_tokens"]) == starved
    ]


def _needles(series: Series) -> Iterator[Check]:
    unexplained = garbled(series, starved=False)
    for (value, length), trials in stats.grouped(series.trials, "value", "target_tokens").items():
        cell = stats.Cell(trials)
        name = _name(say("needles"), series, value, length)
        check = cell.check(name, 1)
        if cell.missed and cell.judged + cell.count("cut_off") == len(trials):
            check = replace(check, judged=len(trials), missing="")  # one miss decides the cell
        if series.shows_nothing(length, value):
            check = replace(check, missing=say("Every needle is in the sliding window."))
        fault = any(server_fault(trial) or trial in unexplained for trial in trials)
        yield replace(check, fault=fault)


def _timings(series: Series) -> Iterator[Check]:
    for (value, length), timings in stats.grouped(series.timings, "value", "target_tokens").items():
        usable = stats.usable(timings)
        missing = ""
        if len(usable) < len(timings):
            missing = say("Some were refused, or came from the prefix cache.")
        elif not all(map(series.is_alike, timings)):
            missing = say("They are from other hardware than the baseline's. Use like nodes.")
        name = _name(say("timings"), series, value, length)
        fault = any(map(server_fault, timings))
        yield Check.on(name, timings, judged=len(usable), fault=fault, missing=missing)


def _unfinished(series: Series) -> Iterator[Check]:
    for value, failure in series.failures.items():
        why = say(
            "Its server failed ({kind}): {what} Mend that, or leave the value out.",
            kind=failure["diagnosis"]["kind"],
            what=failure["what"],
        )
        name = say("{key} {value}", key=series.key, value=value)
        yield Check.not_made(series.named(name), why)


def _some_passkey(results: list[Series]) -> Conclusion:
    """Misses say something of a value only at a length where some value finds a passkey."""
    trials = [trial for series in results for trial in series.trials]
    whole = stats.Cell(trials)
    if whole.judged and not whole.passed:
        line = say("With no right answer, nothing shows that the server works.")
        check = Check.fact(say("a key that was found"), False)
        return Conclusion([line], checks=[check], facts={"below_mark": True})
    conclusion = Conclusion([])
    for length in sorted({length for series in results for length in series.lengths}):
        at_length = [trial for trial in trials if trial["target_tokens"] == length]
        if not stats.Cell(at_length).passed:
            name = say("the values at {length}", length=tokens_label(length))
            why = say("No value found a key there. Add a value that does, or run the audit.")
            conclusion.checks.append(Check.not_made(name, why))
    return conclusion


def conclude(results: list[Series]) -> Conclusion:
    """One check for each value at each length, and the sentences on their faults."""
    conclusion = _some_passkey(results)
    for series in results:
        conclusion.checks += [*_needles(series), *_timings(series), *_unfinished(series)]
        lost = [record for record in (*series.trials, *series.timings) if server_fault(record)]
        flaws = stats.Cell(garbled(series, starved=False)).flaws()
        conclusion.lines += map(series.named, [*stats.Cell(lost).unanswered(), *flaws])
        if lost or flaws:
            conclusion.facts["faulty"] = True
    if not conclusion.checks:
        why = say("No point of the sweep gave a result.")
        conclusion.checks.append(Check.not_made(say("the sweep"), why))
    return conclusion
