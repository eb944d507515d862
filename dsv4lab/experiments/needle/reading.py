"""What stored trials show: the conclusion, tables, heatmap and verdicts for `compare`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dsv4lab import display
from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, percent, say, tokens_label
from dsv4lab.experiments import Figure, Json, Lab, Verdict, stats
from dsv4lab.experiments.needle.judging import quoted
from dsv4lab.experiments.stats import Cell, Cells
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.records import UNJUDGED, NeedleRecord

TRIAL_COLUMNS = (
    *("target_tokens", "prompt_tokens", "depth", "repeat", "outcome", "key", "near_miss"),
    *("answer", "seconds", "cached_tokens", "attempt", "error", "flaw"),
)
# One miss makes a setting unsafe, so every rate short of 100% is a shade of orange.
SHADES = [(0, "#f0a04b"), (0.99, "#fdeedc"), (0.995, "#9ecae1"), (1, "#9ecae1")]


def listing(trials: Rows, *first: str) -> Frame:
    """A row for each trial, with the usual columns after those named."""
    return to_frame(to_rows(trials), *first, *TRIAL_COLUMNS)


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
        text = "Answers cut off by needle.max_tokens, and not counted as wrong: {count}."
        found.insert(0, say(text, count=cut_off))
    for trial in (trial for trial in trials if trial["outcome"] != "truncated"):
        if 0 < (tokens := trial.get("prompt_tokens") or 0) < 0.98 * trial["target_tokens"] - 8:
            text = "To leave room for the answer, a prompt of {length} had only {tokens} tokens."
            found.append(say(text, length=tokens_label(trial["target_tokens"]), tokens=tokens))
            break
    if retried := sum(trial.get("attempt", 1) > 1 for trial in trials):
        text = "Trials asked again after a failed attempt, which stays in the records: {count}."
        found.append(say(text, count=retried))
    if warm := sum(bool(hit_cache(trial)) for trial in stats.cold(trials)):
        text = "Trials meant to be cold that hit the prefix cache: {count}."
        found.append(say(text, count=warm))
    return found


def conclude(trials: Rows, pass_mark: float = 0.0) -> Conclusion:
    """Sum up the trials. It fails below the pass mark, or on a garbled or missing reply."""
    rows = to_rows(trials)
    whole, warnings = Cell(stats.cold(rows)), caveats(rows)
    if not whole.judged:
        line = say("No trial gave an answer that can be judged.")
        badges = [whole.badge("needles", False)]
        return Conclusion([line], warnings, False, badges) + whole.in_form()
    lengths = sorted({t["target_tokens"] for t in whole.trials if t["outcome"] not in UNJUDGED})
    counts, (low, high) = {"passed": whole.passed, "judged": whole.judged}, whole.interval
    text = (
        "Found {passed} of {judged} keys at {lengths} tokens (95% interval {low:.0%} to "
        "{high:.0%})."
    )
    lines = [say(text, lengths=lengths_label(lengths), low=low, high=high, **counts)]
    for miss in [trial for trial in whole.trials if trial["outcome"] == "wrong"][:3]:
        text = "A miss at {length}, depth {depth:.0%}: the key was {key}, and it answered {answer}."
        answer = miss["near_miss"] or quoted(miss["answer"])
        length = tokens_label(miss["target_tokens"])
        lines.append(say(text, length=length, depth=miss["depth"], key=miss["key"], answer=answer))
    if any(trial.get("wording") for trial in rows):
        warnings.append(say("The needle's wording, key or judge was not the one that ships."))
    found = Conclusion(lines, warnings, not Cell(rows).unanswered()) + whole.against_mark(pass_mark)
    text = "The model gave back {passed} of {judged} keys hidden in prompts of {lengths} tokens."
    found.headlines.append(("Needles", say(text, lengths=lengths_label(lengths), **counts)))
    found += _each_length(whole, pass_mark) + _from_the_cache(rows, pass_mark)
    found += Cell(rows).in_form()
    return replace(found, badges=[whole.badge("needles", found.passed)])


def _each_length(whole: Cell, pass_mark: float) -> Conclusion:
    """Name the lengths that the overall rate hides. Trials with no verdict cannot meet a mark."""
    cells, found = stats.cells(whole.trials, "target_tokens"), Conclusion([])
    if lost := [n for (n,), cell in cells.items() if cell.judged and not cell.passed]:
        line = say("No key was found at {lengths} tokens.", lengths=lengths_label(lost))
        found.headlines += [("Failures", line)] if whole.passed else []
    if unjudged := [n for (n,), cell in cells.items() if not cell.judged]:
        text = "No answer at {lengths} tokens could be judged."
        found += Conclusion([say(text, lengths=lengths_label(unjudged))], passed=not pass_mark)
    rambled = sum(t["outcome"] == "cut_off" and not t.get("reasoning") for t in whole.trials)
    if whole.passed / (whole.judged + rambled) < pass_mark <= (whole.rate or 0):
        text = "Answers that ran to the limit with no key and no thinking: {count}."
        unproven = say("{line} So the pass mark is not met.", line=say(text, count=rambled))
        found += Conclusion([unproven], passed=False, facts={"below_mark": True})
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
        text = "Prompts with one outcome when cold and another when cached: {count}."
        found.warnings.append(say(text, count=differing))
    again = [pair["cached"] == "pass" for pair in pairs if pair["cold"] == "pass"]
    if not all(again):
        text = "Of {count} keys that were found cold, {passed} were found from the cache."
        cell = Cell([{"outcome": "pass" if passed else "wrong"} for passed in again])
        found.lines.append(say(text, count=len(again), passed=sum(again)))
        found += cell.against_mark(pass_mark)
    return found


def matrix(
    axes: Any, rows: dict[Any, str], lengths: list[int], cells: Cells, no_server: Iterable[Any] = ()
) -> None:
    """Draw pass rates by row and length. A cell with no verdict stays white."""
    import seaborn as sns
    from matplotlib.colors import LinearSegmentedColormap

    shades = [[math.nan] * len(lengths) for _ in rows]
    for (y, row), (x, length) in itertools.product(enumerate(rows), enumerate(lengths)):
        cell = cells.get((row, length), Cell([]))
        text = cell.label or ("no server" if row in no_server else "not tested")
        if cell.rate is not None:
            shades[y][x] = cell.rate * (0.98 if cell.missed else 1)
            low, high = map(percent, cell.interval)
            text = f"{'✗' if cell.missed else '✓'} {text}\n{low}–{high}"
        font: Json = {"color": "black" if cell.trials else display.GREY, "family": "DejaVu Sans"}
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=8.5, **font)
    ticks = {"xticklabels": [tokens_label(n) for n in lengths], "yticklabels": list(rows.values())}
    colours = {"cmap": LinearSegmentedColormap.from_list("rates", SHADES), "linecolor": "#dddddd"}
    sns.heatmap(shades, vmin=0, vmax=1, cbar=False, linewidths=1, ax=axes, **colours, **ticks)
    axes.grid(False)
    axes.tick_params(rotation=0)
    axes.set_xlabel("prompt tokens")
    axes.set_title("Keys found, with 95% intervals", fontsize=10)


def matrix_size(rows: int, columns: int) -> tuple[float, float]:
    return max(1.0 * columns + 1.2, 4.2), 0.55 * rows + 1.2


@display.drawing
def heatmap(trials: Rows) -> Figure | None:
    """Draw the pass rates by depth and length."""
    if not (cells := stats.cells(trials, "depth", "target_tokens")):
        return None
    depths, lengths = (sorted({place[index] for place in cells}) for index in (0, 1))
    figure, (axes,) = display.panels(1, *matrix_size(len(depths), len(lengths)))
    matrix(axes, {depth: f"{depth:.0%}" for depth in depths}, lengths, cells)
    axes.set(ylabel="depth of the needle")
    return figure


def show(lab: Lab, trials: Rows) -> None:
    """Show the heatmap and the tables, and keep them for the report."""
    lab.figure("heatmap", "Needles by length and depth", heatmap(trials))
    lab.table("rates", "Pass rates", stats.rates(trials, by="target_tokens"))
    lab.trials("trials", "Every trial", listing(stats.cold(trials)), by="depth")
    lab.table("cached", "Cold against cached", to_frame(cached_pairs(trials)))


def workload(records: list[Any]) -> Sentence | None:
    if not (trials := stats.cold([r for r in records if r["kind"] == "needle"])):
        return None
    lengths = lengths_label(sorted({trial["target_tokens"] for trial in trials}))
    return say("prompts of {lengths} tokens, {count} in all", lengths=lengths, count=len(trials))


def place_of(record: Any) -> str:
    """The stage, and in a sweep the arm and the value."""
    return " ".join(record[name] for name in ("stage", "arm", "value") if record.get(name))


def verdicts(records: list[Any]) -> Iterator[Verdict]:
    for r in (r for r in records if r["kind"] == "needle"):
        state = "all" if r.get("cache") in (None, "cold") else r["cache"]
        part = f"{place_of(r)} at {tokens_label(r['target_tokens'])}"
        part += "" if state == "all" else f", {state}"
        varied = None if "value" in r else str(r.get("settings"))
        cell = (part, varied, *map(r.get, ("depth", "task", "language", "wording")))
        yield Verdict(f"{r['stage']}, {state}", part, cell, stats.is_right(r))
