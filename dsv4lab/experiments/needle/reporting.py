"""How the report presents this experiment, and the trials of any stage that asks needles."""

from pathlib import Path
from typing import Any, Literal

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.client import prompts
from dsv4lab.client.reply import MAX_STORED_CHARS
from dsv4lab.conclusion import say
from dsv4lab.display import Figure
from dsv4lab.experiments import deferred, stats
from dsv4lab.report import failures, outline, presentation, redrawn
from dsv4lab.report.presentation import Presentation, RequestKind, Script
from dsv4lab.report.views import Exhibit, Matrix, MatrixCell, MatrixRow
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results, stored_rows
from dsv4lab.server import provenance

MAX_LISTED = 12  # of a cell's trials
BRIEF_CHARS = 60
PLACE = ("arm", "value", "target_tokens", "depth", "repeat", "key")  # ties a row to its record
ASKED_WITH = ("task", "style", "language", "max_tokens", "seed")
CELL_MARKS = {"pass": "✓", "miss": "✗", "open": "?"}


def _heatmap(results: Results) -> Figure | None:
    from dsv4lab.experiments import needle

    return needle.heatmap(redrawn.table(results, "trials-trials"))


def _stored_trials(records: list[Any]) -> Exhibit:
    from dsv4lab.experiments.needle.exhibits import TRIAL_COLUMNS

    trials = stats.cold(records)
    varied = [name for name in ("arm", "value") if any(trial.get(name) for trial in trials)]
    rows = [{name: trial.get(name) for name in (*varied, *TRIAL_COLUMNS)} for trial in trials]
    return Exhibit(
        kind="trials",
        file="trials-stored",
        title=say("Trials that were stored").to_json(),
        by="value" if "value" in varied else "depth",
        rows=stored_rows(rows),
    )


def _matrices(run: Run, stage: str, exhibit: Exhibit) -> list[Matrix]:
    """A matrix for each arm, with a column for each length and a row for each depth or value."""
    records = run.records.last_attempts("needle", stage)
    misses = stats.grouped((record for record in records if record["outcome"] != "pass"), *PLACE)
    matrices = []
    for (arm,), of_arm in stats.grouped(exhibit["rows"], "arm").items():
        lengths = sorted({trial["target_tokens"] for trial in of_arm})
        rows = []
        for (name,), of_row in stats.grouped(of_arm, exhibit["by"]).items():
            by_length = stats.grouped(of_row, "target_tokens")
            cells = [_cell(run, by_length.get((length,), []), misses) for length in lengths]
            rows.append(MatrixRow(name=name, cells=cells))
        matrices.append(Matrix(arm=arm, lengths=lengths, rows=rows))
    return matrices


def _cell(run: Run, trials: list[Any], misses: dict[Any, list[Any]]) -> MatrixCell | None:
    """One cell, which lists its misses first. `misses` are the records of those, by PLACE."""
    if not trials:
        return None
    listed = []
    for trial in sorted(trials, key=lambda trial: trial["outcome"] == "pass")[:MAX_LISTED]:
        shown = trial | _answer(trial)
        records = misses.get(tuple(trial.get(name) for name in PLACE))
        if records and trial["outcome"] != "pass":
            shown |= _how_it_was_asked(run, records[-1])
        listed.append(shown)

    counts = stats.Cell(trials)
    look: Literal["pass", "miss", "open"] = "open"
    if counts.missed or any(trial.get("flaw") for trial in trials):
        look = "miss"
    elif counts.clean():
        look = "pass"
    label = [CELL_MARKS[look], *counts.label.split("\n")]
    return MatrixCell(look=look, label=label, trials=listed, more=len(trials) > MAX_LISTED)


def _answer(trial: Json) -> Json:
    """A trial's answer in `brief`, and `whole` too if that says more."""
    from dsv4lab.experiments import needle

    answer = trial.get("error") or trial.get("answer") or ""
    brief = trial.get("near_miss") or needle.quoted(answer, BRIEF_CHARS)[1:-1]
    return {
        "brief": brief,
        "whole": "" if answer.strip() == brief else answer,
        "stored_in_part": len(answer) == MAX_STORED_CHARS,
    }


def _how_it_was_asked(run: Run, record: Any) -> Json:
    """A missed trial's settings, its needle and question, and the names of its prompt and log."""
    if not set(ASKED_WITH) <= record.keys():  # a published study does not say
        return {}
    task = prompts.draw_task(
        record["task"],
        record["language"],
        record["style"],
        seed=record["seed"],
        depth=record["depth"],
        repeat=record["repeat"],
        tokens=record["target_tokens"],
    )
    folder = run.path / "prompts"
    prompt = folder / (record.get("prompt_file") or "")
    is_kept = prompt.parent == folder and prompt.is_file() and not prompt.is_symlink()
    settings = _settings(run, record)
    return {
        "settings": [f"{key}={profile.written(value)}" for key, value in settings.items()],
        "sentence": record.get("sentence") or "".join(task.needles).strip(),
        "question": record.get("question") or task.question,
        "prompt": record["prompt_file"] if is_kept else None,
        "log": failures.log_of(run, record),
    }


def _settings(run: Run, record: Any) -> Json:
    """The settings that matter for one trial: its server's, and then its own."""
    overrides = run.profile.model.overrides
    settings = {f"model.overrides.{key}": value for key, value in overrides.items()}
    swept = presentation.swept_key(run.profile) if "value" in record else None
    if swept:
        settings[swept] = values.infer(values.Bare(record["value"]))
    settings |= provenance.settings_of(run, [record])[0]
    if swept:  # it is listed once
        settings.pop(f"model.overrides.{swept}", None)
    return settings | {f"needle.{name}": record[name] for name in ASKED_WITH}


Presentation(
    "needle",
    place=20,
    about=say(
        "In a needle test, a made-up key is hidden in a long prompt, and the model is asked for it."
    ),
    leads=("figure-heatmap",),
    section=outline.CORRECTNESS,
    workload=deferred("dsv4lab.experiments.needle:workload"),
    redrawn={"figure-heatmap": _heatmap},
    script=Script(
        Path(__file__).with_name("run_needles.sh"), "the needles, against that server or `URL`"
    ),
).register()
RequestKind("needle", _stored_trials, seed_key="needle.seed", matrices=_matrices).register()
