"""What lm-eval's cases show: a score with its interval, and two runs case by case."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import row_of, stats
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.lab import Lab
from dsv4lab.verdicts import Check

# vLLM's recipe for DeepSeek-V4-Flash: lm-eval's GSM8K, 8-shot, at 128 streams.
PUBLISHED_TASK, PUBLISHED_SHOTS, PUBLISHED_SCORE = "gsm8k", 8, 0.944
SHORTFALL = 0.02  # the published score has an interval too
LOWEST_SHOWN = 0.8  # an interval that reaches lower does not show the published score
CHANCE = 0.025  # in each direction
WIDEST_CHANGE = 0.05  # "no difference" needs an interval that rules a larger one out
Outcomes = dict[tuple[str, str], bool]  # whether each case was right, by its task and prompt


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


def conclude(
    lab: Lab, evaluation: Any, cases: list[Any], baseline: Outcomes | None = None
) -> Conclusion:
    """Give each task's score, and judge it. `baseline` has the other run's cases."""
    found = Conclusion([])
    judged_by = {case["task"]: case["metric"] for case in cases}
    every = table(evaluation, cases)
    rows = [row for row in every if judged_by.get(row["task"], row["metric"]) == row["metric"]]
    for row in ([row for row in rows if not row["cases"]] or rows)[:8]:  # a group sums its tasks up
        facts = {name: row[name] for name in ("task", "metric", "score")}
        line = say("{task} scores {score:.3f} ({metric}).", **facts)
        if row["low"] is not None:
            count = row["cases"] or len(cases)
            line = say(
                "{line} Its 95% interval is {low:.3f} to {high:.3f}, over {cases} cases.",
                line=line,
                low=row["low"],
                high=row["high"],
                cases=count,
            )
        found += Conclusion([line], headlines=[("Accuracy", line)])
        if row["published"]:
            found.lines.append(
                say(
                    "vLLM's recipe reports {score} for DeepSeek-V4-Flash, with {shots} shots "
                    "and 128 streams.",
                    score=PUBLISHED_SCORE,
                    shots=PUBLISHED_SHOTS,
                )
            )
    ours, baseline = by_prompt(cases), baseline or {}
    compared = {task for task, _ in baseline.keys() & ours.keys()}
    for (task,), group in stats.grouped(cases, "task").items():
        found += _of_task(lab, evaluation, task, stats.Cell(group), task in compared)
    if not cases:
        found.checks.append(Check.not_made(say("the score"), say("lm-eval scored no case.")))
    for row in paired(baseline, ours):
        found += _against_baseline(row)
    if flaws := stats.Cell(cases).flaws():
        garbled = Check.fact(say("the form of lm-eval's replies"), False)
        found += Conclusion(flaws, checks=[garbled], facts={"faulty": True})
    return found


def _of_task(
    lab: Lab, evaluation: Any, task: str, cell: stats.Cell, is_compared: bool
) -> Conclusion:
    """Judge a score by the pass mark, or else by the published score, or else by the other run."""
    name, mark = say("the score of {task}", task=task), AccuracySettings.of(lab.profile).pass_mark
    check = Check.on(name, [evaluation], planned=len(cell.trials), judged=cell.judged)
    if not mark and lab.strength == "weak":
        why = say("A stand-in has no score to reach, unless accuracy.pass_mark sets one.")
        return Conclusion([], checks=[replace(check, not_applying=why)])
    if cell.count("done"):
        why = say("Its cases are not scored as right or wrong, so read its figures yourself.")
        return Conclusion([], checks=[replace(check, missing=why)])
    if cell.is_below(mark or 0):
        line = say(
            "{what}: {score} right, which is below the pass mark of {mark:.0%}.",
            what=task,
            score=cell.score,
            mark=mark or 0,
        )
        if not mark:
            line = say("With no right answer, nothing shows that the server works.")
        return Conclusion([line], checks=[replace(check, fault=True)], facts={"below_mark": True})
    if not mark and task == PUBLISHED_TASK:
        return _against_published(check, cell, evaluation["shots"].get(task))
    if not (mark or is_compared):
        why = say("Nothing says what it should be. Set accuracy.pass_mark or accuracy.against.")
        check = replace(check, missing=why)
    return Conclusion([], checks=[check])


def _against_published(check: Check, cell: stats.Cell, shots: int) -> Conclusion:
    """Hold any model to DeepSeek-V4-Flash's score, since a name does not say which model it is."""
    low, high = cell.interval
    is_less = high < PUBLISHED_SCORE - SHORTFALL
    if is_less and shots == PUBLISHED_SHOTS:
        return Conclusion(
            [say("This server scores clearly less. For another model, set accuracy.pass_mark.")],
            checks=[replace(check, fault=True)],
        )
    if is_less:
        check = replace(
            check,
            missing=say(
                "It is clearly less, but with other shots. Ask with 8, or set accuracy.pass_mark."
            ),
        )
    elif low < LOWEST_SHOWN:
        check = replace(
            check,
            missing=say(
                "The cases are too few to rule out a score under {score}. Raise accuracy.cases.",
                score=LOWEST_SHOWN,
            ),
        )
    return Conclusion([], checks=[check])


def _against_baseline(row: Json) -> Conclusion:
    line = say(
        "Case by case against the other run: {lost} lost and {won} won. Verdict: {verdict}.",
        lost=row["lost"],
        won=row["won"],
        verdict=say(row["verdict"]),
    )
    name = say("the comparison with the other run")
    if row["verdict"] != stats.TOO_FEW:
        return Conclusion([line], checks=[Check.fact(name, row["verdict"] != stats.WORSE)])
    return Conclusion(
        [line],
        checks=[
            Check.not_made(
                name,
                say(
                    "The cases are too few to rule out a change of {share:.0%}. Raise "
                    "accuracy.cases.",
                    share=WIDEST_CHANGE,
                ),
            )
        ],
    )


def latest(records: list[Any]) -> Outcomes:
    """Whether each case was right, by its task and prompt. The last evaluation of a task counts."""
    found: dict[str, list[Any]] = {}
    for record in (r for r in records if r["kind"] == "lm_eval" and r["outcome"] == "done"):
        if not record.get("settings"):
            found |= {t: c for (t,), c in stats.grouped(cases_of(records, record), "task").items()}
    return by_prompt(case for cases in found.values() for case in cases)


def by_prompt(cases: Iterable[Any]) -> Outcomes:
    judged = (case for case in cases if case["outcome"] != "done")
    return {(case["task"], case["prompt"]): case["outcome"] == "pass" for case in judged}


def paired(old: Outcomes, new: Outcomes) -> Iterator[Json]:
    """McNemar's exact test over the cases that both runs have: only those that turned count."""
    if shared := [case for case in old if case in new]:
        lost, won = (sum(a[c] and not b[c] for c in shared) for a, b in ((old, new), (new, old)))
        # One more turned case is assumed, so that a few identical cases prove nothing.
        change = (won - lost) / len(shared)
        margin = stats.Z95 * math.sqrt(lost + won + 1) / len(shared)
        verdict = stats.SAME if abs(change) + margin <= WIDEST_CHANGE else stats.TOO_FEW
        if stats.chance(max(lost, won), lost + won, 0.5) <= CHANCE:
            verdict = stats.WORSE if lost > won else stats.BETTER
        tasks = sorted({task for task, _ in shared})
        name = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks"
        scores = [f"{sum(side[case] for case in shared)}/{len(shared)}" for side in (old, new)]
        row = row_of(f"{name}, case by case ({lost} lost, {won} won)", scores, verdict)
        low, high = max(change - margin, -1), min(change + margin, 1)
        row["size"] = f"{100 * change:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
        if verdict == stats.TOO_FEW:
            row["needs"] = "more cases in both runs"
        yield row | {"lost": lost, "won": won, "change": change, "interval": [low, high]}
