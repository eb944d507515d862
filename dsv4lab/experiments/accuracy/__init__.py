"""Did this patch, flag or image change the model? A fingerprint and lm-eval answer that.

    result = accuracy.plan(lab)
    accuracy.take_fingerprint(result)
    accuracy.evaluate(result)  # lm-eval, if accuracy.task is set
    lab.conclude(accuracy.conclude(result))

A fingerprint is the model's five likeliest tokens, with their logprobs, at each step of some fixed
texts. Say that each of two runs differs from itself by 0.02 when the server is busy. That is its
noise, and the limit is three times as much, 0.06. If the two runs lie 0.03 apart, no change is
found. If they lie a steady 0.3 apart, the model has changed.

fingerprint.py takes a fingerprint, comparing.py measures distances, and reading.py judges them.
harness.py runs lm-eval, and scores.py judges its cases.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.display import Figure
from dsv4lab.errors import BadInput
from dsv4lab.experiments import row_of
from dsv4lab.experiments.accuracy import (
    case_by_case,
    comparing,
    fingerprint,
    harness,
    reading,
    scores,
)
from dsv4lab.experiments.accuracy.comparing import Fingerprint, Part
from dsv4lab.experiments.accuracy.records import EvalCase, Evaluation, FingerprintRecord
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.experiments.accuracy.task import Task
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.runs import Run, run_folder
from dsv4lab.verdicts import Check

CASE_COLUMNS = ("task", "case", "outcome", "flaw", "answer", "target")
LEAST_DRAWN = 1e-5  # a distance of 0 has no place on a log scale


@dataclass
class AccuracyResult:
    """What the notebook has found so far. `plan` makes it, and the other steps fill it in."""

    lab: Lab
    baseline: Fingerprint | None
    baseline_run: Run | None
    task: Task | None
    fingerprint: Fingerprint | None = None
    records: list[FingerprintRecord] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # of the fingerprint, against the baseline
    evaluation: Evaluation | None = None
    cases: list[EvalCase] = field(default_factory=list)


def plan(lab: Lab) -> AccuracyResult:
    """Read the fingerprint to compare with, and find the task and its data. No server is asked."""
    settings = AccuracySettings.of(lab.profile)
    baseline = baseline_run = None
    if settings.against:
        folder = run_folder(settings.against)
        baseline_run = Run(folder) if folder else None
        if baseline_run and baseline_run.key == lab.run.key and not lab.backend.differences:
            raise BadInput('accuracy.against names this very run. To ask again, set run to "new".')
        if not (baseline_run and _has_only_cases(baseline_run)):
            baseline = fingerprint.load(settings.against)
    task = Task(settings) if settings.task else None
    return AccuracyResult(lab, baseline, baseline_run, task)


def _has_only_cases(run: Run) -> bool:
    return bool(run.records.of("eval_case")) and not (run.path / fingerprint.FILE).exists()


def take_fingerprint(result: AccuracyResult) -> Frame:
    """Take the fingerprint. The frame has each part's noise, and its distance from the baseline."""
    result.records = fingerprint.ask(result.lab, result.baseline)
    result.fingerprint = None
    result.parts = []
    if not all(map(fingerprint.is_usable, result.records)):
        return to_frame([])
    taken = fingerprint.keep(result.lab, result.records)
    result.fingerprint = taken
    if result.baseline:
        result.parts = comparing.compare(result.baseline, taken)
    if result.parts:
        return to_frame(part._asdict() for part in result.parts)
    return to_frame(
        {"part": part, "steps": len(gaps), "noise": comparing.noise(taken, part)}
        for part, gaps in comparing.distances(taken).items()
    )


def evaluate(result: AccuracyResult) -> Frame:
    """Run lm-eval's task, if the settings name one. The frame has a row for each case."""
    if result.task:
        result.evaluation = harness.run(result.lab, result.task)
        stored = result.lab.run.records.of("eval_case")
        result.cases = case_by_case.cases_of(stored, result.evaluation)
    return to_frame(result.cases, *CASE_COLUMNS)


@display.drawing
def figure(result: AccuracyResult) -> Figure | None:
    """Draw each step's distance: from the same run when busy, and from the other run."""
    if not result.fingerprint:
        return None
    from_itself = comparing.distances(result.fingerprint)
    series = {"from itself, among other streams": from_itself}
    if result.baseline:
        series["from the other run"] = comparing.distances(result.fingerprint, result.baseline)
    drawn, (axes,) = display.panels(1, 7, 0.5 * len(from_itself) + 1.3)
    rows = {part: index for index, part in enumerate(from_itself)}
    for index, (label, by_part) in enumerate(series.items()):
        steps = [(part, gap) for part, gaps in by_part.items() for gap in gaps]
        distances = [max(gap, LEAST_DRAWN) for _, gap in steps]
        heights = [rows[part] + 0.3 * index - 0.15 for part, _ in steps]
        look: Json = {"ls": "", "alpha": 0.35, "markersize": 4, **display.line_style(index)}
        axes.plot(distances, heights, label=label, **look)
    if result.parts:
        limits = [part.limit for part in result.parts]
        heights = [rows[part.part] for part in result.parts]
        axes.plot(limits, heights, "|", color=display.RED, ms=26, mew=2, label="limit of the mean")
    axes.set_yticks(list(rows.values()), list(rows))
    axes.set(xscale="log", xlim=(6e-6, 15), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("top-5 logprob distance of each step (0 is drawn at the left edge)")
    drawn.legend(fontsize=8, loc="outside upper center", ncols=3, markerscale=0.7)
    return drawn


def show_scores(result: AccuracyResult) -> None:
    """Show lm-eval's command, scores and cases, and keep them for the report."""
    if not result.evaluation:
        return
    lab = result.lab
    lab.text("command", "The lm-eval command", result.evaluation["command"], folded=True)
    lab.table("scores", "Scores", to_frame(scores.table(result.evaluation, result.cases)))
    lab.table("cases", "Every case", to_frame(result.cases, *CASE_COLUMNS), folded=True)


def conclude(result: AccuracyResult) -> Conclusion:
    """Judge the fingerprint and the score, each by itself and against the other run."""
    lab = result.lab
    taken = result.fingerprint
    baseline_cases = _baseline_cases(result)
    shares_cases = bool(baseline_cases.keys() & case_by_case.outcomes(result.cases).keys())
    conclusion = reading.by_itself(lab, result.records, taken)
    if taken and result.baseline:
        conclusion += reading.against(taken, result.baseline, result.parts, shares_cases)
    elif taken and not result.baseline_run:
        conclusion += reading.with_no_baseline(lab)
    if result.evaluation:
        conclusion += scores.conclude(lab, result.evaluation, result.cases, baseline_cases)
    elif result.task:
        why = say("lm-eval was not run. Run the whole notebook.")
        conclusion.checks.append(Check.not_made(say("the score"), why))
    if result.baseline_run and not (result.baseline or shares_cases):
        why = say("It has no fingerprint, and no case in common with this run.")
        conclusion.checks.append(Check.not_made(say("the comparison with the other run"), why))
    return conclusion


def _baseline_cases(result: AccuracyResult) -> case_by_case.Outcomes:
    """The other run's cases. A copy of this run holds the same answers, which are no baseline."""
    if not (result.baseline_run and result.evaluation):
        return {}
    records = result.baseline_run.records.last_attempts(stage="accuracy")
    others = [record for record in records if record.get("batch") != result.evaluation["batch"]]
    return case_by_case.latest_outcomes(others)


def paired(first: list[Any], second: list[Any]) -> Iterator[Json]:
    """The rows of `compare`, from the records of two runs."""
    for part in comparing.compare(_own_fingerprint(first), _own_fingerprint(second)):
        sides = [f"noise {part.noise:.2g}", f"distance {part.distance or 0:.2g}"]
        yield row_of(f"fingerprint, {part.part}", sides, part.verdict)
    old = case_by_case.latest_outcomes(first)
    new = case_by_case.latest_outcomes(second)
    if turns := case_by_case.turns(old, new):
        yield turns.row()


def _own_fingerprint(records: list[Any]) -> Fingerprint:
    """The fingerprint that a run took under its own settings."""
    taken = [r for r in records if r["kind"] == "fingerprint" and not r.get("settings")]
    return fingerprint.of_records(taken)
