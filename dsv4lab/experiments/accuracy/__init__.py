"""Did this patch, flag or image change the model? A fingerprint and lm-eval answer that."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.display import Figure
from dsv4lab.errors import BadInput
from dsv4lab.experiments import row_of
from dsv4lab.experiments.accuracy import fingerprint, harness, reading, scores
from dsv4lab.experiments.accuracy.fingerprint import Fingerprint, Part
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.runs import Run, run_folder
from dsv4lab.verdicts import Check

CASE_COLUMNS = ("task", "case", "outcome", "flaw", "answer", "target")


@dataclass
class Result:
    """What the notebook has found so far. `plan` makes it, and the other steps fill it in."""

    lab: Lab
    other: Fingerprint | None  # to compare with
    other_run: Run | None
    task: harness.Task | None
    fingerprint: Fingerprint | None = None
    records: list[Any] = field(default_factory=list)  # of the fingerprint's requests
    parts: list[Part] = field(default_factory=list)  # of the fingerprint, against the other
    evaluation: Any = None
    cases: list[Any] = field(default_factory=list)


def plan(lab: Lab) -> Result:
    """Read the fingerprint to compare with, and find the task and its data. No server is asked."""
    settings = AccuracySettings.of(lab.profile)
    folder = settings.against and run_folder(settings.against)
    other_run = Run(folder) if folder else None
    if other_run and other_run.key == lab.run.key and not lab.backend.differences:
        raise BadInput('accuracy.against names this very run. To ask again, set run to "new".')
    has_cases = other_run and other_run.records.of("eval_case")
    has_cases_only = folder and has_cases and not (folder / fingerprint.FILE).exists()
    other = fingerprint.load(settings.against) if settings.against and not has_cases_only else None
    return Result(lab, other, other_run, harness.Task(settings) if settings.task else None)


def take_fingerprint(result: Result) -> Frame:
    """Take the fingerprint. The frame has each part's noise, and its distance from the other."""
    result.records = fingerprint.ask(result.lab, result.other)
    is_whole = all(map(fingerprint.is_usable, result.records))
    result.fingerprint = taken = fingerprint.keep(result.lab, result.records) if is_whole else None
    result.parts = fingerprint.compare(result.other, taken) if result.other and taken else []
    if result.parts or not taken:
        return to_frame(part._asdict() for part in result.parts)
    return to_frame(
        {"part": part, "steps": len(gaps), "noise": fingerprint.noise(taken, part)}
        for part, gaps in fingerprint.distances(taken).items()
    )


def evaluate(result: Result) -> Frame:
    """Run lm-eval's task, if the settings name one. The frame has a row for each case."""
    if result.task:
        result.evaluation = harness.run(result.lab, result.task)
        result.cases = scores.cases_of(result.lab.run.records.of("eval_case"), result.evaluation)
    return to_frame(result.cases, *CASE_COLUMNS)


@display.drawing
def figure(result: Result) -> Figure | None:
    """Draw each step's distance: from the same run when busy, and from the other run."""
    if not (taken := result.fingerprint):
        return None
    own = fingerprint.distances(taken)
    sets = {"from itself, among other streams": own}
    if result.other:
        sets["from the other run"] = fingerprint.distances(taken, result.other)
    drawn, (axes,) = display.panels(1, 7, 0.5 * len(own) + 1.3)
    rows = {part: index for index, part in enumerate(own)}
    for index, (label, parts) in enumerate(sets.items()):
        points = [(max(gap, 1e-5), rows[p] + 0.3 * index - 0.15) for p in parts for gap in parts[p]]
        look: Json = {"ls": "", "alpha": 0.35, "markersize": 4, **display.line_style(index)}
        axes.plot([x for x, _ in points], [y for _, y in points], label=label, **look)
    if result.parts:
        limits, places = [p.limit for p in result.parts], [rows[p.part] for p in result.parts]
        axes.plot(limits, places, "|", color=display.RED, ms=26, mew=2, label="limit of the mean")
    axes.set_yticks(list(rows.values()), list(rows))
    axes.set(xscale="log", xlim=(6e-6, 15), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("top-5 logprob distance of each step (0 is drawn at the left edge)")
    drawn.legend(fontsize=8, loc="outside upper center", ncols=3, markerscale=0.7)
    return drawn


def show_scores(result: Result) -> None:
    """Show lm-eval's command, scores and cases, and keep them for the report."""
    if evaluation := result.evaluation:
        lab, cases = result.lab, result.cases
        lab.text("command", "The lm-eval command", evaluation["command"], folded=True)
        lab.table("scores", "Scores", to_frame(scores.table(evaluation, cases)))
        lab.table("cases", "Every case", to_frame(cases, *CASE_COLUMNS), folded=True)


def _baseline_cases(result: Result) -> scores.Outcomes:
    """The other run's cases. A copy of this run holds the same answers, which are no baseline."""
    if not (result.other_run and result.evaluation):
        return {}
    theirs = result.other_run.records.last_attempts(stage="accuracy")
    return scores.latest([r for r in theirs if r.get("batch") != result.evaluation["batch"]])


def conclude(result: Result) -> Conclusion:
    """Judge the fingerprint and the score, each by itself and against the other run."""
    lab, evaluation = result.lab, result.evaluation
    baseline = _baseline_cases(result)
    has_shared_cases = bool(baseline.keys() & scores.by_prompt(result.cases).keys())
    found = reading.by_itself(lab, result.records, result.fingerprint)
    if result.fingerprint and result.other:
        found += reading.against(result.fingerprint, result.other, result.parts, has_shared_cases)
    elif result.fingerprint and not result.other_run:
        found += reading.with_no_baseline(lab)
    if evaluation:
        found += scores.conclude(lab, evaluation, result.cases, baseline)
    elif result.task:
        why = say("lm-eval was not run. Run the whole notebook.")
        found.checks.append(Check.not_made(say("the score"), why))
    if result.other_run and not (result.other or has_shared_cases):
        why = say("It has no fingerprint, and no case in common with this run.")
        found.checks.append(Check.not_made(say("the comparison with the other run"), why))
    return found


def _own_fingerprint(records: list[Any]) -> Fingerprint:
    own = [r for r in records if r["kind"] == "fingerprint" and not r.get("settings")]
    return fingerprint.of_records(own)


def paired(first: list[Any], second: list[Any]) -> Iterator[Json]:
    for part in fingerprint.compare(_own_fingerprint(first), _own_fingerprint(second)):
        sides = [f"noise {part.noise:.2g}", f"distance {part.distance or 0:.2g}"]
        yield row_of(f"fingerprint, {part.part}", sides, part.verdict)
    yield from scores.paired(scores.latest(first), scores.latest(second))
