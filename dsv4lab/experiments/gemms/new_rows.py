"""Gets a row for each shape from the tuner, stores it, and writes the tables."""

import time
from typing import Literal, TypedDict

from dsv4lab.base import files
from dsv4lab.experiments.gemms import installed
from dsv4lab.experiments.gemms.clock import Clock
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.gemms.watching import Keep
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row
from dsv4lab.server import patching

# What became of a shape. A run's tables hold these codes.
ShapeResult = Literal["tuned", "no kernel", "timed out", "out of time"]
TUNED: ShapeResult = "tuned"
NO_KERNEL: ShapeResult = "no kernel"
TIMED_OUT: ShapeResult = "timed out"  # the tuner hung on it
OUT_OF_TIME: ShapeResult = "out of time"  # the budget was spent before its turn
NO_TIME_US = 1e9  # the tuner gives a kernel that failed a time of zero, or at least this


class TunedShape(TypedDict):
    """A row of the frame that `tune` gives."""

    preshuffled: bool
    m: int
    n: int
    k: int
    result: ShapeResult
    row: Row | None


def tune(lab: Lab, shapes: Rows) -> Frame:
    """Tune the first `gemms.shapes` within `gemms.budget_s`. Each row is stored as it comes."""
    settings = GemmSettings.of(lab.profile)
    gpu, units = installed.gpu(lab)
    chosen = [_shape_of(row) for row in to_rows(shapes)[: settings.shapes]]
    ids = {shape: files.digest("gemm", shape, gpu, units, settings.err_ratio) for shape in chosen}

    def keep(shape: GemmShape, row: Row | None) -> None:
        if row:
            tables.check([row], "The tuner's table", gpu, units)
        lab.backend.store({"kind": "gemm", "id": ids[shape], **shape._asdict(), "row": row})
        time_taken = f"{row['us']} us" if row else "no kernel"
        print(f"  M={shape.m} N={shape.n} K={shape.k}: {time_taken}")

    untuned = [shape for shape in chosen if not lab.run.records.with_id(ids[shape])]
    timed_out = _run_tuner(lab, untuned, keep)

    tuned = []
    for shape in chosen:
        stored = lab.run.records.with_id(ids[shape])
        row = None
        if not stored:
            result = TIMED_OUT if shape in timed_out else OUT_OF_TIME
        elif _is_fit(stored[-1]["row"], settings.err_ratio):
            result = TUNED
            row = stored[-1]["row"]
        else:
            result = NO_KERNEL
        preshuffled, m, n, k = shape
        tuned.append(TunedShape(preshuffled=preshuffled, m=m, n=n, k=k, result=result, row=row))
    return to_frame(tuned)


def _shape_of(row: dict[str, int]) -> GemmShape:
    return GemmShape(bool(row["preshuffled"]), row["m"], row["n"], row["k"])


def _is_fit(row: Row | None, err_ratio: float) -> bool:
    if not row:
        return False
    return 0 < float(row["us"]) < NO_TIME_US and float(row["errRatio"]) <= err_ratio


def _run_tuner(lab: Lab, shapes: list[GemmShape], keep: Keep) -> list[GemmShape]:
    """Tune one kind and then the other, with a share of the budget. Returns those that hung."""
    settings = GemmSettings.of(lab.profile)
    aiter = installed.aiter(lab)
    budget_left_s = settings.budget_s
    timed_out = []
    while shapes:
        lab.release()  # the tuner needs the GPU to itself
        preshuffled = shapes[0].preshuffled
        of_one_kind = [shape for shape in shapes if shape.preshuffled == preshuffled]
        clock = Clock(budget_left_s * len(of_one_kind) / len(shapes), settings.build_timeout_s)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-tuner-{tables.NAMES[preshuffled]}.log"
        log = lab.run.path / "logs" / name
        print(
            f"Shapes to tune: {len(of_one_kind)}. The tuner builds for some minutes first. "
            f"Its log: {log}"
        )
        timed_out += aiter.tune(of_one_kind, settings.err_ratio, clock, log, keep)
        budget_left_s -= min(clock.spent_s, clock.budget_s)
        shapes = [shape for shape in shapes if shape.preshuffled != preshuffled]
    return timed_out


def listing(tuned: Rows) -> Frame:
    """A row for each shape, with the kernel that won."""
    rows = [shape | (shape["row"] or {}) for shape in to_rows(tuned)]
    return to_frame(rows, *GemmShape._fields, "result", "us", "errRatio", "kernelName")


def write(lab: Lab, tuned: Rows) -> list[str]:
    """Write the tables, and return their paths.

    A named table replaces AITER's own, so each has the old rows too.
    """
    gpu, _ = installed.gpu(lab)
    shapes: list[TunedShape] = to_rows(tuned)
    already_named = patching.require(lab.profile).tables.variables
    texts = {}
    for preshuffled, name in tables.NAMES.items():
        new = [s["row"] for s in shapes if s["row"] and s["preshuffled"] == preshuffled]
        if new or tables.VARIABLES[preshuffled] in already_named:
            texts[f"{name}.csv"] = tables.as_csv(
                _merged(installed.rows(lab, preshuffled), new, gpu)
            )
    folder = lab.run.path / "gemms" / files.digest(texts)[:8]
    for name, text in texts.items():
        files.write(folder / name, text)
    return [str(folder / name) for name in texts]


def _merged(old: list[Row], new: list[Row], gpu: str) -> list[Row]:
    """One row for each shape. An old row gets the columns that only a newer tuner writes."""
    defaults = {"gfx": gpu, "libtype": "ck"}
    implied = {column: text for column, text in defaults.items() if new and column in new[0]}
    by_shape = {tables.shape_of(row): implied | row for row in [*old, *new]}
    return list(by_shape.values())
