"""The checks of stored trials, and the sentences that sum them up."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.reply import hit_cache, server_fault
from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import stats
from dsv4lab.experiments.needle.judging import quoted
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.stats import Cell
from dsv4lab.frames import Rows, to_rows
from dsv4lab.verdicts import Check

CONDITIONS = ("task", "language", "style", "wording", "arm", "value", "settings")


def cached_pairs(trials: Rows) -> list[Json]:
    """Each prompt that was asked twice, and what `cached_tokens` says about the two askings."""
    rows = []
    for group in stats.grouped(to_rows(trials), "target_tokens", "depth", "repeat").values():
        askings = {trial.get("cache"): trial for trial in group}
        if not ((first := askings.get("cold")) and (again := askings.get("cached"))):
            continue
        hits = hit_cache(first), hit_cache(again)
        confirmed = "yes" if hits[1] and not hits[0] else "no"
        row = {"target_tokens": first["target_tokens"], "depth": first["depth"]}
        row.update(cold=first["outcome"], cached=again["outcome"])
        row.update(same_answer=first["answer"] == again["answer"])
        row.update(cold_s=first["seconds"], cached_s=again["seconds"])
        row.update(cold_cached_tokens=first["cached_tokens"], cached_tokens=again["cached_tokens"])
        rows.append(row | {"confirmed": "not reported" if hits == (None, None) else confirmed})
    return rows


def caveats(trials: list[NeedleRecord]) -> list[Sentence]:
    """What a reader has to know before trusting these trials' rates."""
    found = Cell(trials).unanswered()
    if cut_off := Cell(trials).count("cut_off"):
        found.insert(
            0,
            say(
                "Answers cut off by needle.max_tokens, and not counted as wrong: {count}.",
                count=cut_off,
            ),
        )
    for trial in (trial for trial in trials if trial["outcome"] != "truncated"):
        if 0 < (tokens := trial.get("prompt_tokens") or 0) < 0.98 * trial["target_tokens"] - 8:
            found.append(
                say(
                    "To leave room for the answer, a prompt of {length} had only {tokens} tokens.",
                    length=tokens_label(trial["target_tokens"]),
                    tokens=tokens,
                )
            )
            break
    if retried := sum(trial.get("attempt", 1) > 1 for trial in trials):
        found.append(
            say(
                "Trials that were asked again, whose earlier attempts stay in the records: "
                "{count}.",
                count=retried,
            )
        )
    if warm := sum(bool(hit_cache(trial)) for trial in stats.cold(trials)):
        found.append(say("Trials meant to be cold that hit the prefix cache: {count}.", count=warm))
    return found


def conclude(trials: Rows, pass_mark: float = 1.0) -> Conclusion:
    """Sum up the trials. Each length must meet the pass mark, under each varied setting."""
    rows = to_rows(trials)
    _check_columns(rows, pass_mark)
    whole = Cell(stats.cold(rows))
    found = Conclusion(_summary(whole), caveats(rows))
    if any(trial.get("wording") for trial in rows):
        found.warnings.append(say("The needle's wording, key or judge was not the one that ships."))
    if whole.judged:
        counts: Json = {"passed": whole.passed, "judged": len(whole.trials)}
        found.headlines.append(
            (
                "Needles",
                say(
                    "The model gave back {passed} of {judged} keys hidden in prompts of "
                    "{lengths} tokens.",
                    lengths=_lengths(whole),
                    **counts,
                ),
            )
        )
    found += (
        _other_settings(rows) + _each_length(whole, pass_mark) + _from_the_cache(rows, pass_mark)
    )
    found += Conclusion(Cell(rows).flaws())
    if not found.checks:
        found.checks.append(Check.not_made(say("needles"), say("No trial was given.")))
    return replace(found, badges=[whole.badge("needles", found.verdict)])


def _other_settings(rows: list[Any]) -> Conclusion:
    """Say so on the run's card if no trial was made with the run's own settings."""
    if not (rows and all(row.get("settings") for row in rows)):
        return Conclusion([])
    varied = dict.fromkeys(f"{k}={v}" for row in rows for k, v in row["settings"].items())
    line = say(
        "These needles say nothing of the run's own settings. They were asked with {settings}.",
        settings=", ".join(varied),
    )
    return Conclusion([line], headlines=[("Needles", line)])


def _check_columns(rows: list[Any], pass_mark: float) -> None:
    for name in ("outcome", "target_tokens") if rows else ():
        if not all(name in row for row in rows):
            raise BadInput(f"These trials have no column '{name}'. Give the whole frame.")
    if not 0 <= pass_mark <= 1:
        raise BadInput(f"A pass mark is a share from 0 to 1, such as 0.9, and not {pass_mark}.")


def _lengths(cell: Cell) -> str:
    return lengths_label(sorted({trial["target_tokens"] for trial in cell.trials}))


def _summary(whole: Cell) -> list[Sentence]:
    """The count of all that was asked, and the first misses."""
    if not whole.judged:
        return [say("No trial gave an answer that can be judged.")]
    text = (
        "Found {passed} of {judged} keys at {lengths} tokens (95% interval {low:.0%} to "
        "{high:.0%})."
    )
    asked = len(whole.trials)
    low, high = stats.wilson(whole.passed, asked)
    counts: Json = {"passed": whole.passed, "judged": asked, "low": low, "high": high}
    lines = [say(text, lengths=_lengths(whole), **counts)]
    if not whole.clean() and len(cells := stats.cells(whole.trials, "target_tokens")) > 1:
        each = (f"{tokens_label(n)} {cell.score}" for (n,), cell in sorted(cells.items()))
        lines.append(say("By length: {scores}.", scores=", ".join(each)))
    for miss in [trial for trial in whole.trials if trial["outcome"] == "wrong"][:3]:
        answer = miss["near_miss"] or quoted(miss["answer"])
        length = tokens_label(miss["target_tokens"])
        lines.append(
            say(
                "A miss at {length}, depth {depth:.0%}: the key was {key}, and it answered "
                "{answer}.",
                length=length,
                depth=miss["depth"],
                key=miss["key"],
                answer=answer,
            )
        )
    return lines


def _conditions(trials: list[Any]) -> Iterator[tuple[Sentence, Cell]]:
    """The trials of each length, apart for each task, language and server setting among them."""
    varied = [name for name in CONDITIONS if len({str(trial.get(name)) for trial in trials}) > 1]
    groups = defaultdict(list)
    for trial in trials:
        condition = ", ".join(f"{name} {trial[name]}" for name in varied if trial.get(name))
        groups[trial["target_tokens"], condition].append(trial)
    for (tokens, condition), group in sorted(groups.items()):
        name = say("needles at {length}", length=tokens_label(tokens))
        if condition:
            name = say("{name} ({condition})", name=name, condition=condition)
        yield name, Cell(group)


def _each_length(whole: Cell, pass_mark: float) -> Conclusion:
    found = Conclusion([])
    for name, cell in _conditions(whole.trials):
        found += _against_the_mark(name, cell, pass_mark)
    cells = stats.cells(whole.trials, "target_tokens")
    lost = sorted(tokens for (tokens,), cell in cells.items() if cell.judged and not cell.passed)
    if lost and whole.passed:
        line = say("No key was found at {lengths} tokens.", lengths=lengths_label(lost))
        found.headlines.append(("Failures", line))
    return found


def _against_the_mark(name: Sentence, cell: Cell, pass_mark: float) -> Conclusion:
    found = Conclusion([], checks=[cell.check(name, pass_mark)])
    if any(trial.get("flaw") or server_fault(trial) for trial in cell.trials):
        found.facts["faulty"] = True
    if cell.is_below(pass_mark):
        text = "Below the pass mark of {mark:.0%}: {what}, with {score}."
        if not pass_mark:
            text = "No right answer, which fails at any pass mark: {what}, with {score}."
        found.lines.append(say(text, mark=pass_mark, what=name, score=cell.score))
        found.facts["below_mark"] = True
    return found


def _from_the_cache(trials: list[NeedleRecord], pass_mark: float) -> Conclusion:
    """Sum up the prompts that were asked again. Those that passed cold must meet the mark again."""
    if not (pairs := cached_pairs(trials)):
        return Conclusion([])
    text = (
        "Prompts asked again: {count}. cached_tokens confirms a cold and a cached run for "
        "{confirmed}."
    )
    confirmed = sum(pair["confirmed"] == "yes" for pair in pairs)
    found = Conclusion([say(text, count=len(pairs), confirmed=confirmed)])
    if differing := sum({pair["cold"], pair["cached"]} == {"pass", "wrong"} for pair in pairs):
        found.warnings.append(
            say(
                "Prompts with one outcome when cold and another when cached: {count}.",
                count=differing,
            )
        )
    missed_cold = {_place(trial) for trial in stats.cold(trials) if trial["outcome"] != "pass"}
    again = [trial for trial in trials if trial.get("cache") == "cached"]
    # A second miss says nothing of the cache, unless it is garbled or got no answer.
    alike = [t for t in again if _place(t) in missed_cold and t["outcome"] in ("wrong", "cut_off")]
    alike = [trial for trial in alike if not trial.get("flaw")]
    cell = Cell([trial for trial in again if trial not in alike])
    if not cell.clean() and cell.trials:
        found.lines.append(
            say(
                "Of {count} keys that were found cold, {passed} were found from the cache.",
                count=len(cell.trials),
                passed=cell.passed,
            )
        )
    for name, group in _conditions(cell.trials):
        found += _against_the_mark(say("{name}, asked again", name=name), group, pass_mark)
    found.checks.append(_was_cached(again))
    return found


def _place(trial: Any) -> tuple[Any, ...]:
    return trial["target_tokens"], trial["depth"], trial["repeat"]


def _was_cached(again: list[NeedleRecord]) -> Check:
    """Whether the second askings did come from the prefix cache."""
    name = say("answers from the prefix cache")
    hits = [hit_cache(trial) for trial in again]
    if set(hits) == {None}:
        why = say("The server does not report cached tokens, so it may have computed them again.")
        return replace(Check.on(name, again, judged=0, planned=0), not_applying=why)
    advice = say(
        "Not every prompt was cached. Turn prefix caching on, or needle.compare_cached off."
    )
    served = hits.count(True)
    return Check.on(name, again, judged=served, missing=advice if served < len(again) else "")
