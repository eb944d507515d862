"""What lm-eval's cases show: a score with its interval, and two runs case by case."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import Json, Lab, row_of, stats
from dsv4lab.server import weights

# vLLM's recipe for DeepSeek-V4-Flash: lm-eval's GSM8K, 8-shot, at 128 streams.
PUBLISHED_TASK, PUBLISHED_SHOTS, PUBLISHED_SCORE = "gsm8k", 8, 0.944
PUBLISHED_MODEL = re.compile(r"v4.?flash", re.IGNORECASE)
SHORTFALL = 0.02  # the published score has an interval too
CHANCE = 0.025  # in each direction


def cases_of(records: list[Any], evaluation: Any) -> list[Any]:
    return [r for r in records if r["kind"] == "eval_case" and r["batch"] == evaluation["batch"]]


def table(evaluation: Any, cases: list[Any]) -> Iterator[Json]:
    """A row for each of lm-eval's own figures. A rate has Wilson's interval, and others its own."""
    for task, results in evaluation["results"].items():
        own = [case for case in cases if case["task"] == task]
        for metric, score in results.items():
            if "," not in metric or "_stderr," in metric or not isinstance(score, int | float):
                continue
            values = [case["scores"].get(metric) for case in own]
            error = results.get(metric.replace(",", "_stderr,"))
            low = high = None
            if own and all(value in (0, 1) for value in values):
                low, high = stats.wilson(round(sum(values)), len(values))
            elif isinstance(error, float):
                low, high = score - stats.Z95 * error, score + stats.Z95 * error
            row = {"task": task, "metric": metric, "score": score, "low": low, "high": high}
            row |= {"cases": len(own) or None, "shots": evaluation["shots"].get(task)}
            yield row | {"published": PUBLISHED_SCORE if task == PUBLISHED_TASK else None}


def conclude(lab: Lab, evaluation: Any, cases: list[Any]) -> Conclusion:
    """Give each task's score. It fails below the pass mark, or clearly below the published one."""
    found, model = Conclusion([]), lab.profile.model
    judged_by = {case["task"]: case["metric"] for case in cases}
    every = table(evaluation, cases)
    rows = [row for row in every if judged_by.get(row["task"], row["metric"]) == row["metric"]]
    for row in ([row for row in rows if not row["cases"]] or rows)[:8]:  # a group sums its tasks up
        facts = {name: row[name] for name in ("task", "metric", "score")}
        line = say("{task} scores {score:.3f} ({metric}).", **facts)
        if row["low"] is not None:
            text = "{line} Its 95% interval is {low:.3f} to {high:.3f}, over {cases} cases."
            count = row["cases"] or len(cases)
            line = say(text, line=line, low=row["low"], high=row["high"], cases=count)
        found += Conclusion([line], headlines=[("Accuracy", line)])
        if row["published"]:
            found += _beside_published(lab, row)
    whole, mark = stats.Cell(cases), lab.profile.accuracy.pass_mark
    if all(case["outcome"] != "done" for case in cases) and (mark or not model.stand_in):
        found += whole.against_mark(mark or 0)
    return found + Conclusion([], whole.in_form().lines)


def _beside_published(lab: Lab, row: Json) -> Conclusion:
    name = lab.run.read().get("served_model") or weights.title(lab.profile.model)
    is_that_model = PUBLISHED_MODEL.search(name) and not lab.profile.model.stand_in
    text = (
        "vLLM's recipe reports {score} for DeepSeek-V4-Flash, with {shots} shots and 128 streams."
    )
    found = Conclusion([say(text, score=PUBLISHED_SCORE, shots=PUBLISHED_SHOTS)])
    if not (is_that_model and row["shots"] == PUBLISHED_SHOTS):
        found.lines.append(say("This model, or its number of shots, is not known to be that one."))
    elif row["high"] < PUBLISHED_SCORE - SHORTFALL:
        found += Conclusion([say("This server scores clearly less.")], passed=False)
    return found


def latest(records: list[Any]) -> dict[tuple[str, str], bool]:
    """Whether each case was right, by its task and prompt. The last evaluation of a task counts."""
    found: dict[str, list[Any]] = {}
    for record in (r for r in records if r["kind"] == "lm_eval" and r["outcome"] == "done"):
        if not record.get("settings"):
            found |= {t: c for (t,), c in stats.grouped(cases_of(records, record), "task").items()}
    return by_prompt(case for cases in found.values() for case in cases)


def by_prompt(cases: Iterable[Any]) -> dict[tuple[str, str], bool]:
    judged = (case for case in cases if case["outcome"] != "done")
    return {(case["task"], case["prompt"]): case["outcome"] == "pass" for case in judged}


def paired(old: dict[tuple[str, str], bool], new: dict[tuple[str, str], bool]) -> Iterator[Json]:
    """McNemar's exact test over the cases that both runs have: only those that turned count."""
    if shared := [case for case in old if case in new]:
        lost, won = (sum(a[c] and not b[c] for c in shared) for a, b in ((old, new), (new, old)))
        verdict = stats.SAME if lost == won else stats.TOO_FEW
        if stats.chance(max(lost, won), lost + won, 0.5) <= CHANCE:
            verdict = stats.WORSE if lost > won else stats.BETTER
        tasks = sorted({task for task, _ in shared})
        name = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks"
        scores = [f"{sum(side[case] for case in shared)}/{len(shared)}" for side in (old, new)]
        row = row_of(f"{name}, case by case ({lost} lost, {won} won)", scores, verdict)
        yield row | {"lost": lost, "won": won}
