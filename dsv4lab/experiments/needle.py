"""Needle trials: hide a key in a long prompt, ask for it back, and judge the answer."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, cast

from dsv4lab import display, files
from dsv4lab.client import form, prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import MAX_STORED_CHARS, Reply, hit_cache
from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.experiments import BadInput, Experiment, Figure, Json, Lab, Verdict, stats
from dsv4lab.experiments.stats import Cell, Cells
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.profile.schema import Needle
from dsv4lab.records import UNJUDGED, NeedleRecord

WORD = re.compile(r"[A-Za-z0-9]+(?:(?:[_-]+|(?<=\d)\.(?=\d))[A-Za-z0-9]+)*")
KEY_LIKE = re.compile(r".*\d.*[_-].*|.*[_-].*\d.*|[A-Z]+_[A-Z]+")
NEAR = 0.55  # the least likeness, from 0 to 1, of a near miss to its key
TRIAL_COLUMNS = (
    *("target_tokens", "prompt_tokens", "depth", "repeat", "outcome", "key", "near_miss"),
    *("answer", "seconds", "cached_tokens", "attempt", "error", "flaw"),
)
# One miss makes a setting unsafe, so every rate short of 100% is a shade of orange.
SHADES = [(0, "#f0a04b"), (0.99, "#fdeedc"), (0.995, "#9ecae1"), (1, "#9ecae1")]


# The prompt


@dataclass(frozen=True)
class Trial:
    tokens: int
    depth: float  # from 0, the start of the prompt, to 1
    repeat: int = 0


@dataclass(frozen=True)
class Wording:
    """A needle of one's own. What is left out stays as it ships."""

    sentence: str | None = None  # with {key} in it
    question: str | None = None
    key: str | Callable[[Trial], str] | None = None
    judge: Callable[[str, str], object] | None = None  # is this answer right for this key?

    def __post_init__(self) -> None:
        if self.sentence is not None and "{key}" not in self.sentence:
            raise BadInput("The needle's sentence must hold {key}, where the key goes.")

    def applied(self, task: prompts.Task, trial: Trial) -> prompts.Task:
        """Rewrite the shipped task in this wording."""
        if (self.sentence, self.question, self.key) == (None, None, None):
            return task
        if len(task.needles) > 1:
            raise BadInput("A sentence, question or key of one's own needs needle.task=single.")
        given = self.key(trial) if callable(self.key) else self.key
        if not (key := task.keys[0] if given is None else str(given).strip()):
            raise BadInput("The needle's key is empty.")
        sentence = self.sentence or task.needles[0].replace(task.keys[0], "{key}")
        needle = " " + sentence.strip().replace("{key}", key)
        question = self.question or task.question
        return replace(task, needles=(needle,), question=question, keys=(key,))

    def accepts(self, answer: str, key: str) -> bool:
        """Whether the user's judge calls this answer right. Text such as "wrong" is refused."""
        if (right := self.judge and self.judge(answer, key)) and isinstance(right, str):
            raise BadInput(f"A judge returns True or False, and this one gave {right[:80]!r}.")
        return bool(right)

    def agrees(self, record: NeedleRecord) -> bool:
        """Whether the judge would still give a stored answer its outcome."""
        if not self.judge or record["error"] or record.get("flaw"):
            return True
        return self.accepts(record["answer"], record["key"]) == (record["outcome"] == "pass")


SHIPPED = Wording()


def _code(function: Any) -> Any:
    """A function's code, in a form that gives the same hash in every process."""
    code = getattr(function, "__code__", function)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_code(constant) for constant in code.co_consts]
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return re.sub(r" at 0x\w+", "", repr(code))


def _seed(lab: Lab) -> int:
    return lab.run.seed if lab.profile.needle.seed is None else lab.profile.needle.seed


def filler_of(settings: Needle, seed: int) -> tuple[prompts.Filler, str]:
    """The filler, and a name that changes when its text does."""
    if settings.text is None:
        return prompts.generated_filler(settings.language, seed), "generated"
    path = Path(settings.text)
    return prompts.own_filler(path, path.stat().st_mtime_ns if path.exists() else 0)


def task_of(lab: Lab, trial: Trial, wording: Wording = SHIPPED) -> prompts.Task:
    """What the trial hides and asks."""
    settings = lab.profile.needle
    kind = settings.task, settings.language, settings.style
    return wording.applied(prompts.draw_task(*kind, seed=_seed(lab), **vars(trial)), trial)


def check_lengths(lengths: list[int], limit: int | None) -> None:
    if not lengths:
        raise BadInput("No needle lengths are set. Give some, such as 2K,8K.")
    if limit and max(lengths) > limit:
        fault = f"A prompt of {tokens_label(max(lengths))} tokens is over this server's limit"
        raise BadInput(f"{fault} of {limit:,}. Shorten the lengths, or raise max-model-len.")


def prompt(lab: Lab, trial: Trial, wording: Wording = SHIPPED, heading: str | None = None) -> str:
    """The text that the model gets in this trial. It leaves room for the answer."""
    settings, limit = lab.profile.needle, lab.backend.max_model_len
    if not 0 <= trial.depth <= 1:
        raise BadInput(f"A needle's depth lies between 0 and 1, and {trial.depth} does not.")
    check_lengths([trial.tokens], limit)
    if limit and limit - settings.max_tokens < trial.tokens // 2:
        raise BadInput(f"needle.max_tokens leaves no room for a prompt within {limit:,} tokens.")
    task = task_of(lab, trial, wording)
    task = replace(task, heading=heading or task.heading)
    filler, count = filler_of(settings, _seed(lab))[0], partial(lab.count, style=settings.style)
    like = task_of(lab, Trial(0, 0, trial.repeat)) if wording == SHIPPED else task
    ceiling = fitting(lab, trial.tokens, settings.max_tokens)
    return prompts.build(task, filler, count, trial.tokens, trial.depth, ceiling, like)


def fitting(lab: Lab, tokens: int, max_tokens: int) -> int:
    """A prompt's length, shortened if the server's limit would leave no room for the answer."""
    limit = lab.backend.max_model_len
    return min(tokens, limit - max_tokens) if limit else tokens


# The judge


def _words(text: str) -> list[re.Match[str]]:
    return list(WORD.finditer(text.replace("\\_", "_")))  # Markdown escapes its underscores


def inspected(lab: Lab, reply: Reply, text: str, key: str, style: str, own: bool = False) -> Reply:
    """The reply to the prompt `text`, with any flaw. An `own` question may ask for a copy.

    A completion has no natural end, so after the key it may go on with the text around the needle.
    """
    continues = style == "completion"
    copies = own or (continues and reply.text.startswith(key))
    return reply.inspected(text, "weak" if continues else lab.strength, copies=copies)


def names_a_key(answer: str) -> bool:
    """Whether an answer gives anything that looks like a key, right or wrong."""
    return any(KEY_LIKE.fullmatch(word[0]) for word in _words(answer))


def judge(reply: Reply, keys: Sequence[str], decoys: Sequence[str] = ()) -> str:
    """Judge a reply. To pass, it must hold every key as a word of its own, and no decoy."""
    if reply.failure or reply.garbled:
        return reply.failure or "wrong"
    words = _words(reply.text)
    said = {word[0] for word in words}
    for key in keys:  # one of the user's may be several words, or Chinese
        alone = rf"(?<![\w-]){re.escape(key)}(?![\w-])"
        if not WORD.fullmatch(key) and re.search(alone, reply.text, re.ASCII):
            said.add(key)
    if said & set(decoys):
        return "wrong"
    if said >= set(keys):
        return "pass"
    if reply.finish_reason != "length":
        return "wrong"
    # Out of tokens. It is wrong only if it went in circles, or gave something else as a key.
    if form.first_loop(reply.text, "strong"):
        return "wrong"
    for word in words:
        unfinished = not word.string[word.end() :].strip("_-\\")
        may_be_right = (
            any(key.startswith(word[0]) for key in keys) if unfinished else word[0] in keys
        )
        if KEY_LIKE.fullmatch(word[0]) and not may_be_right:
            return "wrong"
    return "cut_off"


def near_miss(answer: str, keys: Sequence[str]) -> str | None:
    """The word in the answer that is most like a key without being one."""
    words = {word[0] for word in _words(answer[:4000]) if len(word[0]) < 60} - set(keys)
    pairs = itertools.product(words, map(str.upper, keys))
    likeness = [(SequenceMatcher(None, word.upper(), key).ratio(), word) for word, key in pairs]
    best, word = max(likeness, default=(0, None))
    return word if best >= NEAR else None


# Measuring


def _question(lab: Lab, trial: Trial, wording: Wording, cache: str) -> Json:
    """All that decides a trial's answer, the server aside. The same question is asked only once."""
    settings, seed = lab.profile.needle, _seed(lab)
    question: Json = {"target_tokens": trial.tokens, "depth": trial.depth, "repeat": trial.repeat}
    question.update(cache=cache, key=" ".join(task_of(lab, trial, wording).keys))
    question.update(filler=filler_of(settings, seed)[1], seed=seed)
    if wording != SHIPPED:
        question["wording"] = files.digest(wording.sentence, wording.question, _code(wording.judge))
    return question | settings.model_dump(include={"task", "style", "language", "max_tokens"})


def ask(lab: Lab, trial: Trial, wording: Wording = SHIPPED, cache: str = "cold") -> NeedleRecord:
    """Ask one trial, and return its record. Another `cache` label asks the same prompt again."""
    settings, task = lab.profile.needle, task_of(lab, trial, wording)
    question = _question(lab, trial, wording, cache)

    def request(endpoint: Endpoint) -> Json:
        text = prompt(lab, trial, wording)
        reply = endpoint.ask(text, settings.max_tokens, settings.style)
        reply = reply.unless_truncated(fitting(lab, trial.tokens, settings.max_tokens))
        reply = inspected(lab, reply, text, task.keys[0], settings.style, bool(wording.question))
        outcome = judge(reply, task.keys, task.decoys)
        if wording.judge and not (reply.failure or reply.flaw):
            try:
                right = wording.accepts(reply.text[:MAX_STORED_CHARS], question["key"])
            except Exception:  # the answer may have taken minutes
                lab.backend.store({"kind": "unjudged", **question, **reply.record("done")})
                raise
            outcome = "pass" if right else "cut_off" if outcome == "cut_off" else "wrong"
        near = near_miss(reply.text, task.keys) if outcome == "wrong" else None
        own = {"sentence": task.needles[0].strip(), "question": task.question}
        return reply.record(outcome) | {"near_miss": near} | (own if wording != SHIPPED else {})

    record = lab.measure("needle", question, request, line=_line, valid=wording.agrees)
    return cast(NeedleRecord, record)


def _line(record: NeedleRecord) -> str:
    line = f"{tokens_label(record['target_tokens']):>6} at {record['depth']:4.0%}"
    line += f"  {record['outcome']:7} {record['seconds']:7.1f} s"
    if record["cache"] == "cached":
        line += "  (asked again)"
    if record["outcome"] != "pass":
        said = record["error"] or record["near_miss"] or record["answer"].strip()
        line += f"  {record['key']} -> {said[:120]!r}"
    return f"{line}  ({record['flaw']})" if "flaw" in record else line


def grid(lab: Lab, wording: Wording = SHIPPED) -> list[NeedleRecord]:
    """Ask the profile's lengths x depths x repeats, shortest first."""
    settings = lab.profile.needle
    places = itertools.product(settings.lengths, settings.depths, range(settings.repeats))
    planned = [Trial(*place) for place in places]
    stored = all(lab.stored("needle", _question(lab, t, wording, "cold")) for t in planned)
    check_lengths(settings.lengths, None if stored else lab.endpoint.max_model_len)
    trials = []
    for trial in planned:
        trials.append(ask(lab, trial, wording))
        if settings.compare_cached and trial.repeat == 0 and not trials[-1]["error"]:
            trials.append(ask(lab, trial, wording, "cached"))
    return trials


def answered(lab: Lab, wording: Wording = SHIPPED) -> list[NeedleRecord]:
    """Every trial of this stage with this server and wording, also from an earlier grid."""

    def question(record: NeedleRecord) -> Json:
        trial = Trial(record["target_tokens"], record["depth"], record["repeat"])
        return _question(lab, trial, wording, record["cache"])

    trials = filter(wording.agrees, lab.answers("needle", question))
    return sorted(trials, key=lambda t: (t["target_tokens"], t["depth"], t["repeat"]))


def measure(lab: Lab, wording: Wording = SHIPPED) -> Frame:
    """Ask the profile's grid. The frame has a row a trial, those of earlier grids included."""
    grid(lab, wording)
    return to_frame({**trial, **trial.get("settings", {})} for trial in answered(lab, wording))


# Reading the trials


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
        answer = miss["near_miss"] or repr(miss["answer"][:80])
        length = tokens_label(miss["target_tokens"])
        lines.append(say(text, length=length, depth=miss["depth"], key=miss["key"], answer=answer))
    if any(trial.get("wording") for trial in rows):
        warnings.append(say("The needle's wording, key or judge was not the one that ships."))
    found = Conclusion(lines, warnings, not Cell(rows).unanswered()) + whole.against_mark(pass_mark)
    found += (
        _each_length(whole, pass_mark) + _from_the_cache(rows, pass_mark) + Cell(rows).in_form()
    )
    return replace(found, badges=[whole.badge("needles", found.passed)])


def _each_length(whole: Cell, pass_mark: float) -> Conclusion:
    """Name the lengths that the overall rate hides. Trials with no verdict cannot meet a mark."""
    cells, found = stats.cells(whole.trials, "target_tokens"), Conclusion([])
    if lost := [n for (n,), cell in cells.items() if cell.judged and not cell.passed]:
        line = say("No key was found at {lengths} tokens.", lengths=lengths_label(lost))
        found.headlines += [("Failures", line)] if whole.passed else []
    if unjudged := [n for (n,), cell in cells.items() if not cell.judged]:
        line = say(
            "No answer at {lengths} tokens could be judged.", lengths=lengths_label(unjudged)
        )
        found += Conclusion([line], passed=not pass_mark)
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
            text = "{} {}\n{:.0%}–{:.0%}".format("✗" if cell.missed else "✓", text, *cell.interval)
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


Experiment(
    "06",
    "needle",
    "Needles",
    needs=("needle.lengths",),
    place=20,
    asks=("needle",),
    verdicts=verdicts,
).register()
