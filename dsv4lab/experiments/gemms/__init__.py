"""Tunes the GEMM shapes that AITER has no row for, and keeps the table only if the server gains."""

import time
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.conclusion import Conclusion, clip, joined, say
from dsv4lab.errors import Failed, NotJudged
from dsv4lab.experiments import profiling, tuning
from dsv4lab.experiments.gemms import shapes as missing
from dsv4lab.experiments.gemms.clock import Clock
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.gemms.tuner import Aiter
from dsv4lab.experiments.tuning import Point, Result, visits
from dsv4lab.experiments.tuning.stage import TuningSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row, Shape
from dsv4lab.server import engines, launch, patching
from dsv4lab.verdicts import PASSED, Check

TEXT = files.data_beside(__file__, "sentences.yaml")
WITHOUT, WITH = "without the new rows", "with the new rows"


def _aiter(lab: Lab) -> Aiter:
    engine = lab.profile.engine
    python, package = engines.require(engine), patching.require(lab.profile).install.root("aiter")
    if not package:
        raise Failed(f"{python} has no AITER, so there is nothing to tune.")
    return Aiter(package, python, launch.Command([python], dict(engine.env)).full_env())


def _gpu(lab: Lab) -> tuple[str, int]:
    engine = lab.profile.engine
    gpu, units = patching.target(lab.profile.patches, engines.find(engine), engine)
    if not (gpu and units):
        raise Failed(
            "No AMD GPU was found. If there is one, set patches.gpu and patches.compute_units."
        )
    return gpu, units


def _rows_in_force(lab: Lab, preshuffled: bool) -> list[Row]:
    """The rows that this server has for this GPU: its profile's, its pack's, or else AITER's."""
    survey = patching.require(lab.profile)
    if place := survey.variables.get(tables.VARIABLES[preshuffled]):
        texts = {place: survey.files[place].decode("utf-8-sig", "replace")}
    else:
        paths = _aiter(lab).own_tables(preshuffled)
        texts = {str(path): files.read_text(path, tables.MAX_BYTES) for path in paths}
    rows = [row for name, text in texts.items() for row in tables.parse(text, name)]
    return tables.for_gpu(filter(tables.is_whole, rows), *_gpu(lab))


def _under_load(lab: Lab) -> Lab:
    """The lab that measures the gain: throughput, with enough rounds to confirm it."""
    settings = {
        "streams": GemmSettings.of(lab.profile).streams,
        "rate": None,
        "rank_by": "output_throughput",
    }
    return lab.at({"tuning": settings | {"rounds": max(TuningSettings.of(lab.profile).rounds, 3)}})


def collect(lab: Lab) -> Frame:
    """Put the server under load, and rank the shapes that its logs and traces show no row for."""
    from dsv4lab.tools import traces

    settings, survey = GemmSettings.of(lab.profile), patching.require(lab.profile)
    known = {kind: _rows_in_force(lab, kind) for kind in tables.NAMES}
    _aiter(lab).script(preshuffled=False)  # a missing tuner is reported before a launch
    paths = [lab.run.path / record["trace"] for record in profiling.captured(lab.run).values()]
    traced = [traces.read(path) for path in (*paths, *map(Path, settings.traces))]
    given = {**_aiter(lab).env, **survey.variables}
    named = {Path(given[v]).name: kind for kind, v in tables.VARIABLES.items() if given.get(v)}
    logged, _ = missing.in_logs(map(Path, settings.logs), named)
    if (first := visits.visit(_under_load(lab), WITHOUT, 0)).fault:
        if not first.judged:
            raise NotJudged(f"The server is not known to be sound, so none is tuned: {first.fault}")
        raise Failed(f"The server is not sound without new rows, so none is tuned: {first.fault}")
    own = {Path(str(first.log))}
    for record in lab.run.records.of("launch"):
        if not record["settings"] or record["stage"] == "profiling":
            own.add(lab.run.path / "logs" / record["log"])
    seen, others = missing.in_logs(filter(Path.exists, own), named)
    if others:
        print(f"Shapes in the logs that belong to other tuners of AITER's, and are left: {others}.")
    return to_frame(missing.ranked(lab.profile, logged | seen, traced, known))


def tune(lab: Lab, shapes: Rows) -> Frame:
    """Tune the first `gemms.shapes` within `gemms.budget_s`. Each row is stored as it comes."""
    settings, aiter, (gpu, units) = GemmSettings.of(lab.profile), _aiter(lab), _gpu(lab)
    chosen = [Shape(*(row[n] for n in Shape._fields)) for row in to_rows(shapes)[: settings.shapes]]
    ids = {shape: files.digest("gemm", shape, gpu, units, settings.err_ratio) for shape in chosen}
    left = [shape for shape in chosen if not lab.run.records.with_id(ids[shape])]

    def keep(shape: Shape, row: Row | None) -> None:
        if row:
            tables.check([row], "The tuner's table", gpu, units)
        lab.backend.store({"kind": "gemm", "id": ids[shape], **shape._asdict(), "row": row})
        said = f"{row['us']} us" if row else "no kernel"
        print(f"  M={shape.m} N={shape.n} K={shape.k}: {said}")

    budget_left_s = settings.budget_s
    timed_out: list[Shape] = []
    while left:
        lab.release()  # the tuner needs the GPU to itself
        alike = [shape for shape in left if shape.preshuffled == left[0].preshuffled]
        clock = Clock(budget_left_s * len(alike) / len(left), settings.build_timeout_s)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-tuner-{tables.NAMES[left[0].preshuffled]}.log"
        log = lab.run.path / "logs" / name
        print(
            f"Shapes to tune: {len(alike)}. The tuner builds for some minutes first. Its log: {log}"
        )
        timed_out += aiter.tune(alike, settings.err_ratio, clock, log, keep)
        budget_left_s -= min(clock.spent_s, clock.budget_s)
        left = [shape for shape in left if shape not in alike]
    rows = []
    for shape in chosen:
        stored = lab.run.records.with_id(ids[shape])
        row = stored[-1]["row"] if stored else None
        fit = row and 0 < float(row["us"]) < 1e9 and float(row["errRatio"]) <= settings.err_ratio
        if stored:
            result = "tuned" if fit else "no kernel"
        else:
            result = "timed out" if shape in timed_out else "out of time"
        rows.append(shape._asdict() | {"result": result, "row": row if fit else None})
    return to_frame(rows)


def listing(tuned: Rows) -> Frame:
    """A row for each shape, with the kernel that won."""
    rows = [row | (row["row"] or {}) for row in to_rows(tuned)]
    return to_frame(rows, *Shape._fields, "result", "us", "errRatio", "kernelName")


def write(lab: Lab, tuned: Rows) -> list[str]:
    """Write the tables. A named table replaces AITER's own, so each has the old rows too."""
    (gpu, _), texts = _gpu(lab), {}
    theirs = patching.require(lab.profile).tables.variables
    for kind, name in tables.NAMES.items():
        new = [r["row"] for r in to_rows(tuned) if r["row"] and r["preshuffled"] == kind]
        if new or tables.VARIABLES[kind] in theirs:
            implied = {k: v for k, v in (("gfx", gpu), ("libtype", "ck")) if new and k in new[0]}
            rows = {tables.shape_of(r): implied | r for r in (*_rows_in_force(lab, kind), *new)}
            texts[f"{name}.csv"] = tables.as_csv(list(rows.values()))
    folder = lab.run.path / "gemms" / files.digest(texts)[:8]
    for name, text in texts.items():
        files.write(folder / name, text)
    return [str(folder / name) for name in texts]


def verify(lab: Lab, tuned: Rows) -> Result | None:
    """Start the server with and without the new rows in turn, and audit it with them."""
    if not any(row["row"] for row in to_rows(tuned)):
        return None
    base, changes = _under_load(lab), {"patches.gemm_tables": write(lab, tuned)}
    points = [Point({}, base, name=WITHOUT), Point({}, base.at(changes), name=WITH)]
    result = tuning.measure(points, audit=False)
    if result.winner is points[1] and result.confirmed:
        print("Auditing the server with the new rows.")
        points[1].submit_to_audit()
    return result


def restarts(result: Result | None) -> Frame:
    """A row for each fresh start of the comparison."""
    rows = [
        level | {"rows": say(point.name), "round": number}
        for point in (result.points if result else ())
        for number, level in enumerate(point.levels, 1)
    ]
    return to_frame(rows, "rows", "round", "output_throughput", "median_ttft_ms", "median_tpot_ms")


def _of_shapes(missing: int, results: list[str]) -> Conclusion:
    """Whether the tuner got through the shapes that it was given."""
    name = say("the tuning of shapes")
    if not missing:
        return Conclusion(
            [],
            checks=[
                Check.not_offered(
                    name,
                    say(
                        "No log or trace shows a block-scaled FP8 GEMM that lacks a row. If "
                        "AITER's log is silenced, run notebook 09b with enforce-eager first."
                    ),
                )
            ],
        )
    found = Conclusion(
        [
            say(
                "Shapes with no row: {missing}. Tuned: {tuned}.",
                tuned=results.count("tuned"),
                missing=missing,
            )
        ]
    )
    if count := results.count("no kernel"):
        found.warnings.append(
            say("Shapes with no kernel within gemms.err_ratio: {count}.", count=count)
        )
    unfinished = {
        "out_of_time": results.count("out of time"),
        "timed_out": results.count("timed out"),
    }
    reasons = [say(TEXT[key], count=count) for key, count in unfinished.items() if count]
    judged = len(results) - sum(unfinished.values())
    why = joined(reasons) if reasons else ""
    found.checks.append(Check(name, planned=len(results), judged=judged, missing=why))
    return found


def _of_table(lab: Lab, result: Result) -> Conclusion:
    """Whether the table is kept. A server that is wrong, with it or without it, is a fault."""
    old, new = result.points
    found = Conclusion([], checks=[old.check(), new.check()])
    if new.audit:
        found.checks.append(new.audit.check)
        found.warnings += new.audit.notes
    figures = {k: p.figure(result.rank_by) or 0.0 for k, p in (("old", old), ("new", new))}
    figures["streams"] = GemmSettings.of(lab.profile).streams
    if wrong := next((point for point in (new, old) if point.fault and point.judged), None):
        line = say(
            "The table is not kept. The server failed {rows}: {fault}",
            rows=say(wrong.name),
            fault=clip(str(wrong.fault), 500),
        )
    elif found.verdict != PASSED:
        line = say("The table is not kept, since the server is not known to be right with it.")
    elif result.winner is new and result.confirmed:
        line, found.facts["kept"] = (
            say(
                "The table is kept: {old:.4g} became {new:.4g} tok/s at streams = {streams}. "
                "Fresh restarts confirmed it, and the audit found no fault.",
                **figures,
            ),
            True,
        )
        kept = lab.at({"patches.gemm_tables": new.lab.profile.patches.gemm_tables})
        found.lines.append(tuning.save(kept, "tuned GEMM tables", "gemms"))
    else:
        line = say(
            "The table is not kept: {new:.4g} against {old:.4g} tok/s at streams = {streams}. "
            "Fresh restarts did not confirm a gain of 5% or more.",
            **figures,
        )
    found.lines.insert(0, line)
    found.headlines.append(("GEMM tables", line))
    return found


def conclude(lab: Lab, shapes: Rows, tuned: Rows, result: Result | None) -> Conclusion:
    """Say whether the table is kept. If it is, write a profile that names it."""
    results = [row["result"] for row in to_rows(tuned)]
    (lab.run.path / "gemms.yaml").unlink(missing_ok=True)
    found = Conclusion([], facts={"kept": False})
    if result:
        found += _of_table(lab, result)
    elif "tuned" in results:
        why = say("It was not tried on the server. Run the whole notebook.")
        found.checks.append(Check.not_made(say("the table"), why))
    return found + _of_shapes(len(to_rows(shapes)), results)
