"""A published study as a run, put through the same analysis and figures as a measured one."""

from __future__ import annotations

import shutil

from filelock import FileLock

from dsv4lab import files, provenance, workspace
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.files import Json
from dsv4lab.profile import from_json
from dsv4lab.runs import Run
from dsv4lab.runs.folder import FORMAT
from dsv4lab.studies import advice, load, negative, published
from dsv4lab.views import sweep_tables
from dsv4lab.views.exhibits import Exhibits

FACTS = ("credit", "title", "hardware", "model", "engine", "workload")


def run(name: str) -> Run:
    """Made once for each version of the workbench, and kept in the cache."""
    study = published.load(name)
    made = Run(workspace.cache() / "published" / workspace.code_digest() / f"published-{name}")
    made.path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(made.path.with_suffix(".lock")):
        if not (made.path / ".done").exists():
            shutil.rmtree(made.path, ignore_errors=True)
            _fill(made, name, study)
            (made.path / ".done").touch()
    return made


def _fill(made: Run, name: str, study: Json) -> None:
    settings = {"name": name, "study": name, "engine": {"kind": "external"}}
    head = {
        "format": FORMAT,
        "created": f"{study['date']}T00:00:00+00:00",
        "seed": 0,
        "profile": from_json(settings, name).model_dump(),
        "published": {fact: study[fact] for fact in FACTS},
        "stages": {},
    }
    files.write_json(made.path / "run.json", head)
    for stage, show in (
        ("launch", _gates),
        ("tool_calls", _bfcl),
        ("load", _load),
        ("topk_sweep", _sweep),
        ("negative_cases", _cases),
    ):
        exhibits = Exhibits(made, stage)
        if conclusion := show(study, exhibits):
            exhibits.conclude(conclusion)
            made.update_stage(stage, status="passed")


def _gates(study: Json, exhibits: Exhibits) -> Conclusion | None:
    exhibits.table("startup", "Start-up figures", study.get("startup", []))
    if not (gates := study.get("gates")):
        return Conclusion([say("The study reports a healthy start with these figures.")])
    exhibits.table("gates", "Gates", gates)
    passed = sum(gate["outcome"] == "pass" for gate in gates)
    return Conclusion([say("{passed} of {total} checks passed.", passed=passed, total=len(gates))])


def _bfcl(study: Json, exhibits: Exhibits) -> Conclusion | None:
    text = "Exact calls on the study's own BFCL subset: {low} to {high} of {total}."
    return Conclusion([say(text, **study["bfcl"])]) if "bfcl" in study else None


def _load(study: Json, exhibits: Exhibits) -> Conclusion | None:
    from dsv4lab.views import load_figures

    levels = published.levels(study)
    if not (figure := load_figures.load_curves(levels)):
        return None
    exhibits.run.records.add(*({"kind": "load", "stage": "load"} | level for level in levels))
    exhibits.figure("curves", "Load curves", figure, provenance.source(exhibits.run))
    exhibits.table("levels", "Levels", load.table(levels))
    others = [{"what": what, "value": value} for what, value in study["other_results"].items()]
    exhibits.table("others", "Other results", others)
    return Conclusion(load.headlines(levels))


def _sweep(study: Json, exhibits: Exhibits) -> Conclusion | None:
    from dsv4lab.views import figures

    if not (results := published.sweep(study)):
        return None
    for series in results:
        exhibits.run.records.add(
            *(
                {"kind": "needle", "stage": "topk_sweep", "arm": series.name} | t
                for t in series.trials
            ),
            *(
                {"kind": "prefill", "stage": "topk_sweep", "arm": series.name} | t
                for t in series.timings
            ),
        )
    for name, title, draw in (
        ("matrix", "Correctness matrix", figures.correctness_matrix),
        ("coverage", "Recall against coverage", figures.recall_by_coverage),
        ("timing", "Time to first token", figures.sweep_timing),
    ):
        if figure := draw(results):
            exhibits.figure(name, title, figure, provenance.source(exhibits.run))
    exhibits.trials("trials", "Every trial", sweep_tables.trials(results), "value")
    exhibits.table("cells", "Recall by coverage", sweep_tables.coverage(results))
    exhibits.table("timings", "Cold timings", sweep_tables.timings(results))
    exhibits.table("recommendation", "What to use", sweep_tables.recommendations(results))
    return advice.conclude(results)


def _cases(study: Json, exhibits: Exhibits) -> Conclusion:
    cases = published.cases(study)
    exhibits.table("cases", "Cases", negative.table(cases))
    return negative.conclude(cases)
