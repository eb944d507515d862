"""How the report presents this experiment."""

from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.conclusion import say
from dsv4lab.display import Figure
from dsv4lab.experiments import deferred
from dsv4lab.experiments.sweep.stage import SweepSettings
from dsv4lab.report import outline, redrawn
from dsv4lab.report.presentation import Beside, Presentation, Script
from dsv4lab.runs.results import Results

if TYPE_CHECKING:
    from dsv4lab.experiments.sweep.series import Series


def _stored_arms(results: Results) -> list["Series"]:
    """Each arm of a finished sweep, from its stored tables and records."""
    from dsv4lab.experiments import stats
    from dsv4lab.experiments.sweep.series import Series

    key = SweepSettings.of(results.run.profile).key
    plan = redrawn.table(results, "table-plan")
    own_values = {row.get("arm") or "": row["own_value"] for row in plan}
    timings = [r for r in results.run.records.last_attempts(stage=results.stage) if "phase" in r]
    arms = []
    for (arm,), trials in stats.grouped(redrawn.table(results, "trials-trials"), "arm").items():
        values = list(dict.fromkeys(trial["value"] for trial in trials))
        lengths = sorted({trial["target_tokens"] for trial in trials})
        series = Series(arm or "", key, values, lengths)
        series.default = str(own_values[series.name])
        series.trials = list(trials)
        series.timings = [record for record in timings if record.get("arm", "") == series.name]
        arms.append(series)
    return arms


def _matrix(results: Results) -> Figure | None:
    from dsv4lab.experiments.sweep import exhibits

    return exhibits.correctness_matrix(_stored_arms(results))


def _timing(results: Results) -> Figure | None:
    from dsv4lab.experiments.sweep import exhibits

    return exhibits.timing_figure(_stored_arms(results))


Presentation(
    "topk_sweep",
    place=10,
    about=say(
        "Keys are hidden in long prompts, and asked for at each value of one setting. "
        "That is usually index_topk, which limits how much of a prompt the model's "
        "indexer keeps for attention."
    ),
    leads=("figure-matrix", "figure-coverage", "figure-timing", "table-recommendation"),
    section=outline.SWEEP,
    workload=deferred("dsv4lab.experiments.needle:workload"),
    swept_key=lambda profile: SweepSettings.of(profile).key,
    # The coverage figure is not drawn again. It holds a verdict, and today's may differ.
    redrawn={"figure-matrix": _matrix, "figure-timing": _timing},
    script=Script(
        Path(__file__).with_name("run_sweep.sh"), "the sweep, which starts servers of its own"
    ),
    published=deferred("dsv4lab.experiments.sweep:published"),
    caveat=say(
        "The verdicts and intervals are the workbench's reading of the study's figures, and not"
        " its author's."
    ),
    beside=Beside("dsw", "coverage"),
).register()
