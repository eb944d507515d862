"""What lm-eval's cases show: each task's score with its interval, and whether that is enough."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.accuracy import case_by_case
from dsv4lab.experiments.accuracy.case_by_case import WIDEST_CHANGE, Outcomes, Turns
from dsv4lab.experiments.accuracy.records import EvalCase, Evaluation
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.lab import Lab
from dsv4lab.verdicts import Check

# vLLM's recipe for DeepSeek-V4-Flash: lm-eval's GSM8K, 8-shot, at 128 streams.
PUBLISHED_TASK = "gsm8k"
PUBLISHED_SHOTS = 8
PUBLISHED_SCORE = 0.944
SHORTFALL = 0.02  # the published score has an interval too
LOWEST_SHOWN = 0.8  # an interval that reaches lower does not show the published score
MOST_LINES = 8  # of scores, in a conclusion


class Score(TypedDict):
    """One of lm-eval's own figures."""

    task: str
    metric: str
    score: float
    low: float | None  # of its 95% interval
    high: float | None
    cases: int | None  # None for a group, which sums its tasks up
    shots: int | None
    published: float | None


def table(evaluation: Evaluation, cases: list[EvalCase]) -> Iterator[Score]:
    """A row for each figure. A rate has Wilson's interval, and any other has lm-eval's own."""
    for task, results in evaluation["results"].items():
        task_cases = [case for case in cases if case["task"] == task]
        for name, score in results.items():
            # lm-eval names a figure "metric,filter", and its error "metric_stderr,filter".
            metric, comma, filter_name = name.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(score, int | float):
                continue
            values = [case["scores"].get(name) for case in task_cases]
            error = results.get(f"{metric}_stderr,{filter_name}")
            low = high = None
            if values and all(value in (0, 1) for value in values):
                low, high = stats.wilson(values.count(1), len(values))
            elif isinstance(error, float):
                low = score - stats.Z95 * error
                high = score + stats.Z95 * error
            yield Score(
                task=task,
                metric=name,
                score=score,
                low=low,
                high=high,
                cases=len(task_cases) or None,
                shots=evaluation["shots"].get(task),
                published=PUBLISHED_SCORE if task == PUBLISHED_TASK else None,
            )


def conclude(
    lab: Lab, evaluation: Evaluation, cases: list[EvalCase], baseline: Outcomes | None = None
) -> Conclusion:
    """Give each task's score, and judge it. `baseline` has the other run's cases."""
    conclusion = Conclusion([])
    for score in _main_scores(evaluation, cases):
        conclusion += _in_words(score, len(cases))
    outcomes = case_by_case.outcomes(cases)
    turns = case_by_case.turns(baseline or {}, outcomes)
    for (task,), task_cases in stats.grouped(cases, "task").items():
        is_compared = turns is not None and task in turns.tasks
        conclusion += _judge_task(lab, evaluation, task, stats.Cell(task_cases), is_compared)
    if not cases:
        conclusion.checks.append(Check.not_made(say("the score"), say("lm-eval scored no case.")))
    if turns:
        conclusion += _against_baseline(turns)
    if flaws := stats.Cell(cases).flaws():
        garbled = Check.fact(say("the form of lm-eval's replies"), False)
        conclusion += Conclusion(flaws, checks=[garbled], facts={"faulty": True})
    return conclusion


def _main_scores(evaluation: Evaluation, cases: list[EvalCase]) -> list[Score]:
    """The figures of the groups. With no group, the one figure that judges each task's cases."""
    judged_by = {case["task"]: case["metric"] for case in cases}
    scores = [
        score
        for score in table(evaluation, cases)
        if score["task"] not in judged_by or score["metric"] == judged_by[score["task"]]
    ]
    of_groups = [score for score in scores if not score["cases"]]
    return (of_groups or scores)[:MOST_LINES]


def _in_words(score: Score, num_cases: int) -> Conclusion:
    line = say(
        "{task} scores {score:.3f} ({metric}).",
        task=score["task"],
        metric=score["metric"],
        score=score["score"],
    )
    if score["low"] is not None and score["high"] is not None:
        line = say(
            "{line} Its 95% interval is {low:.3f} to {high:.3f}, over {cases} cases.",
            line=line,
            low=score["low"],
            high=score["high"],
            cases=score["cases"] or num_cases,
        )
    lines = [line]
    if score["published"]:
        recipe = say(
            "vLLM's recipe reports {score} for DeepSeek-V4-Flash, with {shots} shots and 128 "
            "streams.",
            score=PUBLISHED_SCORE,
            shots=PUBLISHED_SHOTS,
        )
        lines.append(recipe)
    return Conclusion(lines, headlines=[("Accuracy", line)])


def _judge_task(
    lab: Lab, evaluation: Evaluation, task: str, cell: stats.Cell, is_compared: bool
) -> Conclusion:
    """Judge a score by the pass mark, or else by the published score, or else by the other run."""
    name = say("the score of {task}", task=task)
    mark = AccuracySettings.of(lab.profile).pass_mark or 0
    check = Check.on(name, [evaluation], planned=len(cell.trials), judged=cell.judged)
    if not mark and lab.strength == "weak":
        why = say("A stand-in has no score to reach, unless accuracy.pass_mark sets one.")
        return Conclusion([], checks=[replace(check, not_applying=why)])
    if cell.count("done"):
        why = say("Its cases are not scored as right or wrong, so read its figures yourself.")
        return Conclusion([], checks=[replace(check, missing=why)])
    if cell.is_below(mark):
        if mark:
            line = say(
                "{what}: {score} right, which is below the pass mark of {mark:.0%}.",
                what=task,
                score=cell.score,
                mark=mark,
            )
        else:
            line = say("With no right answer, nothing shows that the server works.")
        return Conclusion([line], checks=[replace(check, fault=True)], facts={"below_mark": True})
    if not mark and task == PUBLISHED_TASK:
        return _against_published(check, cell, evaluation["shots"].get(task))
    if not (mark or is_compared):
        why = say("Nothing says what it should be. Set accuracy.pass_mark or accuracy.against.")
        check = replace(check, missing=why)
    return Conclusion([], checks=[check])


def _against_published(check: Check, cell: stats.Cell, shots: int | None) -> Conclusion:
    """Hold any model to DeepSeek-V4-Flash's score, since a name does not say which model it is."""
    low, high = cell.interval
    is_clearly_less = high < PUBLISHED_SCORE - SHORTFALL
    if is_clearly_less and shots == PUBLISHED_SHOTS:
        line = say("This server scores clearly less. For another model, set accuracy.pass_mark.")
        return Conclusion([line], checks=[replace(check, fault=True)])
    if is_clearly_less:
        why = say(
            "It is clearly less, but with other shots. Ask with 8, or set accuracy.pass_mark."
        )
        check = replace(check, missing=why)
    elif low < LOWEST_SHOWN:
        why = say(
            "The cases are too few to rule out a score under {score}. Raise accuracy.cases.",
            score=LOWEST_SHOWN,
        )
        check = replace(check, missing=why)
    return Conclusion([], checks=[check])


def _against_baseline(turns: Turns) -> Conclusion:
    line = say(
        "Case by case against the other run: {lost} lost and {won} won. Verdict: {verdict}.",
        lost=turns.lost,
        won=turns.won,
        verdict=say(turns.verdict),
    )
    name = say("the comparison with the other run")
    if turns.verdict != stats.TOO_FEW:
        return Conclusion([line], checks=[Check.fact(name, turns.verdict != stats.WORSE)])
    why = say(
        "The cases are too few to rule out a change of {share:.0%}. Raise accuracy.cases.",
        share=WIDEST_CHANGE,
    )
    return Conclusion([line], checks=[Check.not_made(name, why)])
