"""What the trials show: one check for each length, and the sentences that sum them up.

A server that finds 6 of 6 passkeys at 2K and 3 of 6 at 8K does not score 75%. With a pass mark of
70%, the check "needles at 2K" passes, the check "needles at 8K" fails, and so the stage fails.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, TypedDict

from dsv4lab.client.reply import hit_cache, server_fault
from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments import stats
from dsv4lab.experiments.needle.judging import quoted
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.stats import Cell
from dsv4lab.frames import Rows, to_rows
from dsv4lab.verdicts import Check

# Trials that differ in one of these are judged apart.
CONDITIONS = ("task", "language", "style", "wording", "arm", "value", "settings")
MISSES_SHOWN = 3


def conclude(trials: Rows, pass_mark: float = 1.0) -> Conclusion:
    """Sum up the trials. Each length must meet the pass mark, under each varied setting."""
    records: list[NeedleRecord] = to_rows(trials)
    _check_input(records, pass_mark)
    cold = Cell(stats.cold(records))

    conclusion = _summary(cold)
    conclusion.warnings += caveats(records)
    if any(record.get("wording") for record in records):
        conclusion.warnings.append(
            say("The needle's wording, key or judge was not the one that ships.")
        )
    conclusion += _other_settings(records)
    conclusion += _judge_lengths(cold, pass_mark)
    conclusion += _judge_second_askings(records, pass_mark)
    conclusion.lines += Cell(records).flaws()

    if not conclusion.checks:
        conclusion.checks.append(Check.not_made(say("needles"), say("No trial was given.")))
    conclusion.badges.append(cold.badge("needles", conclusion.verdict))
    return conclusion


def _check_input(trials: list[NeedleRecord], pass_mark: float) -> None:
    for column in ("outcome", "target_tokens"):
        if not all(column in trial for trial in trials):
            raise BadInput(f"These trials have no column '{column}'. Give the whole frame.")
    if not 0 <= pass_mark <= 1:
        raise BadInput(f"A pass mark is a share from 0 to 1, such as 0.9, and not {pass_mark}.")


# The checks


def _judge_lengths(cold: Cell, pass_mark: float) -> Conclusion:
    conclusion = Conclusion([])
    for name, cell in _by_length_and_condition(cold.trials):
        conclusion += _judge_cell(name, cell, pass_mark)

    by_length = stats.cells(cold.trials, "target_tokens")
    all_wrong = [tokens for (tokens,), cell in by_length.items() if cell.judged and not cell.passed]
    if all_wrong and cold.passed:
        lengths = lengths_label(sorted(all_wrong))
        line = say("No key was found at {lengths} tokens.", lengths=lengths)
        conclusion.headlines.append(("Failures", line))
    return conclusion


def _by_length_and_condition(trials: list[NeedleRecord]) -> Iterator[tuple[Sentence, Cell]]:
    """The trials of each length, apart for each task, language and server setting among them."""
    varied = [name for name in CONDITIONS if len({str(trial.get(name)) for trial in trials}) > 1]
    groups = defaultdict(list)
    for trial in trials:
        condition = ", ".join(f"{name} {trial.get(name)}" for name in varied if trial.get(name))
        groups[trial["target_tokens"], condition].append(trial)
    for (tokens, condition), group in sorted(groups.items()):
        name = say("needles at {length}", length=tokens_label(tokens))
        if condition:
            name = say("{name} ({condition})", name=name, condition=condition)
        yield name, Cell(group)


def _judge_cell(name: Sentence, cell: Cell, pass_mark: float) -> Conclusion:
    """The check of some trials against the pass mark, and a sentence if they are below it."""
    conclusion = Conclusion([], checks=[cell.check(name, pass_mark)])
    if any(trial.get("flaw") or server_fault(trial) for trial in cell.trials):
        conclusion.facts["faulty"] = True
    if cell.is_below(pass_mark):
        conclusion.lines.append(_below_the_mark(name, cell, pass_mark))
        conclusion.facts["below_mark"] = True
    return conclusion


def _below_the_mark(name: Sentence, cell: Cell, pass_mark: float) -> Sentence:
    if pass_mark:
        return say(
            "Below the pass mark of {mark:.0%}: {what}, with {score}.",
            mark=pass_mark,
            what=name,
            score=cell.score,
        )
    return say(
        "No right answer, which fails at any pass mark: {what}, with {score}.",
        mark=pass_mark,
        what=name,
        score=cell.score,
    )


# The sentences


def _summary(cold: Cell) -> Conclusion:
    """How many passkeys were found, and the first misses."""
    if not cold.judged:
        return Conclusion([say("No trial gave an answer that can be judged.")])
    num_asked = len(cold.trials)
    lengths = lengths_label(sorted({trial["target_tokens"] for trial in cold.trials}))
    low, high = stats.wilson(cold.passed, num_asked)
    lines = [
        say(
            "Found {passed} of {judged} keys at {lengths} tokens (95% interval {low:.0%} to "
            "{high:.0%}).",
            lengths=lengths,
            passed=cold.passed,
            judged=num_asked,
            low=low,
            high=high,
        )
    ]

    by_length = sorted(stats.cells(cold.trials, "target_tokens").items())
    if not cold.clean() and len(by_length) > 1:
        scores = ", ".join(f"{tokens_label(tokens)} {cell.score}" for (tokens,), cell in by_length)
        lines.append(say("By length: {scores}.", scores=scores))

    misses = [trial for trial in cold.trials if trial["outcome"] == "wrong"]
    lines += map(_describe_miss, misses[:MISSES_SHOWN])

    headline = say(
        "The model gave back {passed} of {judged} keys hidden in prompts of {lengths} tokens.",
        lengths=lengths,
        passed=cold.passed,
        judged=num_asked,
    )
    return Conclusion(lines, headlines=[("Needles", headline)])


def _describe_miss(trial: NeedleRecord) -> Sentence:
    return say(
        "A miss at {length}, depth {depth:.0%}: the key was {key}, and it answered {answer}.",
        length=tokens_label(trial["target_tokens"]),
        depth=trial["depth"],
        key=trial["key"],
        answer=trial["near_miss"] or quoted(trial["answer"]),
    )


def _other_settings(trials: list[NeedleRecord]) -> Conclusion:
    """A line for the run's card, if no trial was asked with the run's own settings."""
    if not trials or not all(trial.get("settings") for trial in trials):
        return Conclusion([])
    changes = [f"{key}={value}" for trial in trials for key, value in trial["settings"].items()]
    line = say(
        "These needles say nothing of the run's own settings. They were asked with {settings}.",
        settings=", ".join(dict.fromkeys(changes)),
    )
    return Conclusion([line], headlines=[("Needles", line)])


def caveats(trials: list[NeedleRecord]) -> list[Sentence]:
    """What a reader has to know before trusting these trials' pass rates."""
    lines = []
    cell = Cell(trials)
    if num_cut_off := cell.count("cut_off"):
        lines.append(
            say(
                "Answers cut off by needle.max_tokens, and not counted as wrong: {count}.",
                count=num_cut_off,
            )
        )
    lines += cell.unanswered()
    if shortened := next(filter(_was_shortened, trials), None):
        lines.append(
            say(
                "To leave room for the answer, a prompt of {length} had only {tokens} tokens.",
                length=tokens_label(shortened["target_tokens"]),
                tokens=shortened["prompt_tokens"] or 0,
            )
        )
    if num_retried := sum(trial.get("attempt", 1) > 1 for trial in trials):
        lines.append(
            say(
                "Trials that were asked again, whose earlier attempts stay in the records: "
                "{count}.",
                count=num_retried,
            )
        )
    if num_hits := sum(bool(hit_cache(trial)) for trial in stats.cold(trials)):
        lines.append(
            say("Trials meant to be cold that hit the prefix cache: {count}.", count=num_hits)
        )
    return lines


def _was_shortened(trial: NeedleRecord) -> bool:
    """Whether we sent a prompt that is clearly shorter than the trial's length."""
    if trial["outcome"] == "truncated":  # then the server shortened it
        return False
    prompt_tokens = trial.get("prompt_tokens") or 0
    return 0 < prompt_tokens < 0.98 * trial["target_tokens"] - 8


# The prompts that needle.compare_cached asks twice


class CachedPair(TypedDict):
    """One prompt, asked cold and then again."""

    target_tokens: int
    depth: float
    cold: str  # the first outcome
    cached: str  # the second outcome
    same_answer: bool
    cold_s: float
    cached_s: float
    cold_cached_tokens: int | None
    cached_tokens: int | None
    confirmed: Literal["yes", "no", "not reported"]  # that only the second was a cache hit


def cached_pairs(trials: Rows) -> list[CachedPair]:
    """A row for each prompt that was asked twice."""
    pairs = []
    for group in stats.grouped(to_rows(trials), "target_tokens", "depth", "repeat").values():
        askings = {trial.get("cache"): trial for trial in group}
        if "cold" in askings and "cached" in askings:
            pairs.append(_pair(askings["cold"], askings["cached"]))
    return pairs


def _pair(first: NeedleRecord, second: NeedleRecord) -> CachedPair:
    pair = CachedPair(
        target_tokens=first["target_tokens"],
        depth=first["depth"],
        cold=first["outcome"],
        cached=second["outcome"],
        same_answer=first["answer"] == second["answer"],
        cold_s=first["seconds"],
        cached_s=second["seconds"],
        cold_cached_tokens=first["cached_tokens"],
        cached_tokens=second["cached_tokens"],
        confirmed="no",
    )
    if hit_cache(first) is None and hit_cache(second) is None:
        pair["confirmed"] = "not reported"
    elif hit_cache(second) and not hit_cache(first):
        pair["confirmed"] = "yes"
    return pair


def _judge_second_askings(trials: list[NeedleRecord], pass_mark: float) -> Conclusion:
    """Judge the prompts that were asked again. Those that passed cold must meet the mark again."""
    pairs = cached_pairs(trials)
    if not pairs:
        return Conclusion([])
    conclusion = _pairs_summary(pairs)

    second_askings = [trial for trial in trials if trial.get("cache") == "cached"]
    missed_cold = {_place(trial) for trial in stats.cold(trials) if trial["outcome"] != "pass"}

    def only_missed_again(trial: NeedleRecord) -> bool:
        """A second miss says nothing of the cache, unless it is garbled or got no answer."""
        is_plain_miss = trial["outcome"] in ("wrong", "cut_off") and not trial.get("flaw")
        return is_plain_miss and _place(trial) in missed_cold

    judged = Cell([trial for trial in second_askings if not only_missed_again(trial)])
    if judged.trials and not judged.clean():
        conclusion.lines.append(
            say(
                "Of {count} keys that were found cold, {passed} were found from the cache.",
                count=len(judged.trials),
                passed=judged.passed,
            )
        )
    for name, cell in _by_length_and_condition(judged.trials):
        conclusion += _judge_cell(say("{name}, asked again", name=name), cell, pass_mark)
    conclusion.checks.append(_cache_hits_check(second_askings))
    return conclusion


def _pairs_summary(pairs: list[CachedPair]) -> Conclusion:
    line = say(
        "Prompts asked again: {count}. cached_tokens confirms a cold and a cached run for "
        "{confirmed}.",
        count=len(pairs),
        confirmed=sum(pair["confirmed"] == "yes" for pair in pairs),
    )
    num_differing = sum({pair["cold"], pair["cached"]} == {"pass", "wrong"} for pair in pairs)
    if not num_differing:
        return Conclusion([line])
    warning = say(
        "Prompts with one outcome when cold and another when cached: {count}.", count=num_differing
    )
    return Conclusion([line], [warning])


def _place(trial: NeedleRecord) -> tuple[int, float, int]:
    return trial["target_tokens"], trial["depth"], trial["repeat"]


def _cache_hits_check(second_askings: list[NeedleRecord]) -> Check:
    """Whether the second askings did come from the prefix cache."""
    name = say("answers from the prefix cache")
    hits = [hit_cache(trial) for trial in second_askings]
    if set(hits) == {None}:
        why = say("The server does not report cached tokens, so it may have computed them again.")
        return replace(Check.on(name, second_askings, judged=0, planned=0), not_applying=why)
    missing = ""
    if not all(hits):
        missing = say(
            "Not every prompt was cached. Turn prefix caching on, or needle.compare_cached off."
        )
    return Check.on(name, second_askings, judged=hits.count(True), missing=missing)
