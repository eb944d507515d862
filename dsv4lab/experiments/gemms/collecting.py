"""Gathers the logs and traces in which a server shows the shapes that it has no row for."""

from pathlib import Path

from dsv4lab.errors import Failed, NotJudged
from dsv4lab.experiments.gemms import installed, shapes, verifying
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.points import under_load
from dsv4lab.experiments.points.tour import Tour
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.patches import tables
from dsv4lab.runs import Run
from dsv4lab.server import patching


def collect(lab: Lab) -> Frame:
    """Put the server under load, and rank the shapes that its logs and traces show no row for."""
    from dsv4lab.tools import traces

    settings = GemmSettings.of(lab.profile)
    known = {preshuffled: installed.rows(lab, preshuffled) for preshuffled in tables.NAMES}
    named = _named_tables(lab)
    # What can be wrong with the tuner or with the user's files shows before a launch.
    installed.aiter(lab).script(preshuffled=False)
    traced = [traces.read(path) for path in [*_traces_of(lab.run), *map(Path, settings.traces)]]
    in_given_logs, _ = shapes.in_logs(map(Path, settings.logs), named)

    logs = {_log_under_load(lab), *_logs_of(lab.run)}
    in_own_logs, num_others = shapes.in_logs(filter(Path.exists, logs), named)
    if num_others:
        print(
            "Shapes in the logs that belong to other tuners of AITER's, and are left: "
            f"{num_others}."
        )
    return to_frame(shapes.ranked(lab.profile, in_given_logs | in_own_logs, traced, known))


def _named_tables(lab: Lab) -> dict[str, bool]:
    """The tables that the server's variables name, each with whether it is the preshuffled kind."""
    variables = {**installed.aiter(lab).env, **patching.require(lab.profile).variables}
    return {
        Path(variables[name]).name: preshuffled
        for preshuffled, name in tables.VARIABLES.items()
        if variables.get(name)
    }


def _traces_of(run: Run) -> list[Path]:
    """The latest trace of each phase, if the run was profiled."""
    latest = {}
    for record in run.records.of("profiled"):
        if "trace" in record and (run.path / record["trace"]).is_dir():
            latest[record["phase"]] = run.path / record["trace"]
    return list(latest.values())


def _logs_of(run: Run) -> list[Path]:
    """The logs of the run's servers that had its own settings, or those and a profiler."""
    return [
        run.path / "logs" / launch["log"]
        for launch in run.records.of("launch")
        if not launch["settings"] or launch["stage"] == "profiling"
    ]


def _log_under_load(lab: Lab) -> Path:
    """Make the first visit of the comparison, and return its server's log."""
    demands = verifying.rules(lab.profile).demands
    with Tour("putting the server under load") as tour:
        measured = under_load.measure(tour, verifying.without_new_rows(lab), demands, turn=0)
    if measured.fault and not measured.judged:
        raise NotJudged(f"The server is not known to be sound, so none is tuned: {measured.fault}")
    if measured.fault:
        raise Failed(
            f"The server is not sound without new rows, so none is tuned: {measured.fault}"
        )
    return Path(str(measured.log))
