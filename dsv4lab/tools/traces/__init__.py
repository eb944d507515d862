"""Where the time goes in a trace of torch's profiler: by path, and between the GPU and the CPU.

    trace = traces.read(Path("trace.json.gz"))
    trace.paths()       # a row for each path of the model, such as sparse_mla or moe
    trace.limit         # "gpu", "cpu", or None if the trace does not show it

A file passes through reading.py (its events), collecting.py (their numbers), timeline.py (what ran
when, and what launched it) and summing.py, and becomes the `Trace` of figures.py.
"""

from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.tools.traces import summing, timeline
from dsv4lab.tools.traces.figures import Trace as Trace
from dsv4lab.tools.traces.rules import Rules as Rules
from dsv4lab.tools.traces.timeline import NoKernels

ENDINGS = (".json", ".json.gz")
MAX_FILES = 64


def read(path: Path, rules: Path | None = None) -> Trace:
    """Read a trace, or a folder with one for each rank. `rules` is a file of the user's own."""
    all_rules = Rules(rules and files.expand(rules))
    paths = _trace_files(files.expand(path))
    ranks = []
    errors = []
    for each in paths:
        try:
            ranks.append(summing.of_file(each, timeline.read(each, all_rules), all_rules))
        except NoKernels as error:
            errors.append(error)
    if not ranks:
        raise errors[0]
    ranks = [rank for rank in ranks if rank.on_gpu] or ranks
    whole = summing.mean(ranks)
    whole.advice = all_rules.advice
    left_out = {each.name for each in paths} - {rank["file"] for rank in whole.ranks}
    if left_out:
        whole.warnings.append(
            say("Left out, since they have no kernels: {files}.", files=", ".join(sorted(left_out)))
        )
    if len({rank["rank"] for rank in whole.ranks}) < len(ranks):
        whole.warnings.append(
            say(
                "Several files have the same rank. If they are different captures, read them "
                "one by one."
            )
        )
    return whole


def _trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    paths = sorted(each for each in path.glob("[!.]*") if each.name.endswith(ENDINGS))
    if not 0 < len(paths) <= MAX_FILES:
        wanted = f"1 to {MAX_FILES} files that end in {' or '.join(ENDINGS)}"
        raise BadInput(f"{path} must hold {wanted}, and it has {len(paths)}.")
    return paths


def side_by_side(first: Trace, second: Trace) -> list[Json]:
    """A row for each path, and for the busy and idle time. Two decodes are compared per step."""
    per_step = first.only_decodes and second.only_decodes
    per = say("step") if per_step else say("trace")
    first_times = _times(first, per_step)
    second_times = _times(second, per_step)
    totals = ["(busy)", "(idle)"]
    paths = [path for path in first_times | second_times if path not in totals]
    rows = []
    for path in [*paths, *totals]:
        first_ms = first_times.get(path, 0.0)
        second_ms = second_times.get(path, 0.0)
        times = {"first_ms": first_ms, "second_ms": second_ms, "change_ms": second_ms - first_ms}
        rows.append({"path": path, **times, "per": per})
    return rows


def _times(trace: Trace, per_step: bool) -> dict[str, float]:
    times = {row["path"]: row["ms"] for row in trace.paths()}
    times |= {"(busy)": trace.busy_ms, "(idle)": trace.idle_ms}
    steps = trace.steps if per_step else 1
    return {path: ms / steps for path, ms in times.items()}
