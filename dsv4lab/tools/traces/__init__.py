"""Where the time goes in a trace of torch's profiler: by path, and between the GPU and the CPU."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.tools.traces import timeline
from dsv4lab.tools.traces.rules import OTHER, Rules
from dsv4lab.tools.traces.timeline import Array, Launches, NoKernels, Timeline
from dsv4lab.verdicts import Check

TEXT = files.data_beside(__file__, "sentences.yaml")
ENDINGS = (".json", ".json.gz")
MAX_FILES = 64
TOP_KERNELS = 5
GPU_BOUND, CPU_BOUND = 0.8, 0.2  # the share of the time that the GPU is busy; that it is starved
MOST_EMPTY_GRAPHS = 0.1  # of their launches. A graph may be captured with no kernel in it
NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


@dataclass
class Trace:
    """The figures of one trace. For a folder of ranks they are the means over its files."""

    on_gpu: bool
    busy_ms: float = 0.0
    idle_ms: float = 0.0
    starved_ms: float = 0.0  # idle, because the next kernel had not been launched
    pause_ms: float = 0.0  # one gap so long that it says nothing of the pace. Not in starved_ms
    replayed_share: float = 0.0  # of the kernels' time
    steps: float = 0.0
    prefill_steps: float = 0.0  # those of the steps that have a prefill in them
    has_stacks: bool = False
    lacks_graphs: bool = False  # it has their launches, and not their kernels
    kernel_ms: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    launches: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    shape_ms: dict[Any, float] = field(default_factory=lambda: defaultdict(float))
    ranks: list[Json] = field(default_factory=list)
    advice: dict[str, str] = field(default_factory=dict)
    warnings: list[Sentence] = field(default_factory=list)
    unprofiled_ms: float | None = None  # what the same work took with the profiler off

    @property
    def only_decodes(self) -> bool:
        return bool(self.steps) and not self.prefill_steps

    def check(self, name: str) -> Check:
        """Whether the trace holds all the work that was done while it was recorded."""
        if self.lacks_graphs:
            return Check.not_made(
                name,
                say(
                    "The trace has launches of graphs and not their kernels, which some "
                    "releases of ROCm do not record. Capture it with enforce-eager, or on a "
                    "newer image."
                ),
            )
        return Check.fact(name, True)

    def paths(self) -> list[Json]:
        """A row for each path, the largest first, with its top kernels."""
        total, found = sum(self.kernel_ms.values()) or 1, defaultdict[str, list[Json]](list)
        for (path, name), ms in sorted(self.kernel_ms.items(), key=lambda item: -item[1]):
            found[path].append({"name": name, "ms": ms, "launches": self.launches[path, name]})
        rows: list[Json] = []
        for path, kernels in found.items():
            ms, launches = (sum(each[key] for each in kernels) for key in ("ms", "launches"))
            top = [each | {"launches": round(each["launches"])} for each in kernels[:TOP_KERNELS]]
            figures = {"ms": ms, "share": ms / total, "launches": round(launches)}
            rows.append({"path": path, **figures, "kernels": top})
        return sorted(rows, key=lambda row: -row["ms"])

    @property
    def limit(self) -> str | None:
        """What sets the pace: "gpu", "cpu", or None where the trace does not show it."""
        if self.lacks_graphs:
            return None
        span_ms = self.busy_ms + self.idle_ms - self.pause_ms
        if self.on_gpu and self.busy_ms >= GPU_BOUND * min(self.unprofiled_ms or span_ms, span_ms):
            return "gpu"
        return "cpu" if self.starved_ms > CPU_BOUND * span_ms or not self.on_gpu else None

    def to_json(self) -> Json:
        figures = ("on_gpu", "busy_ms", "idle_ms", "starved_ms", "limit", "steps", "ranks")
        found = {name: getattr(self, name) for name in figures} | {"paths": self.paths()}
        return found | {"launches": round(sum(self.launches.values()))}

    def lines(self) -> Iterator[Sentence]:
        """What limits the speed, the largest path, and what addresses it."""
        if self.lacks_graphs:
            yield say(
                "The kernels outside its graphs took {busy_ms:,.1f} ms. That is only a part "
                "of the work.",
                busy_ms=self.busy_ms,
            )
            return
        facts: Json = self.to_json() | {"share": self.busy_ms / (self.busy_ms + self.idle_ms or 1)}
        figures = {name: facts[name] for name in ("busy_ms", "idle_ms", "share", "launches")}
        yield say(TEXT["gpu_time" if self.on_gpu else "cpu_time"], **figures)
        if self.on_gpu and self.unprofiled_ms:
            share = min(self.busy_ms / self.unprofiled_ms, 1)
            yield say(
                "With the profiler off the same work took {ms:,.1f} ms, of which these "
                "kernels are {share:.0%}.",
                ms=self.unprofiled_ms,
                share=share,
            )
        if self.on_gpu and self.limit == "cpu":
            cure = say(TEXT["with_graphs" if self.replayed_share > 0.5 else "without_graphs"])
            yield say(
                "The launching CPU is the limit: the GPU waited {starved_ms:,.1f} ms for its "
                "launches. {cure}",
                starved_ms=self.starved_ms,
                cure=cure,
            )
        elif self.on_gpu and self.limit:
            yield say("The GPU is the limit.")
        elif self.on_gpu:
            yield say(
                "The trace does not show what the limit is. Only {starved_ms:,.1f} ms of the "
                "idle time is a wait for launches. Look at the gaps in Perfetto.",
                starved_ms=self.starved_ms,
            )
        largest = facts["paths"][0]
        advice = (
            self.advice.get(largest["path"], "")
            if self.on_gpu
            else say(
                "On a CPU, try another dtype, and more cores. The patches and tables are for ROCm."
            )
        )
        advice = (
            say("No rule places these kernels. Add your own, in a file of rules.")
            if largest["path"] == OTHER
            else advice
        )
        yield say(
            "The largest path is {path}, with {share:.0%} of the time. {advice}",
            path=largest["path"],
            share=largest["share"],
            advice=advice,
        )

    def caveats(self) -> Iterator[Sentence]:
        yield from self.warnings
        if self.pause_ms and not self.lacks_graphs:
            yield say(
                "One gap of {pause_ms:,.1f} ms is left out of that verdict. There may have "
                "been no request, or work that is not in this trace, or a kernel being "
                "compiled.",
                pause_ms=self.pause_ms,
            )
        if self.on_gpu and self.limit == "cpu" and self.has_stacks and not self.unprofiled_ms:
            yield say(
                "Recording Python stacks slows the CPU, so this trace overstates the GPU's "
                "idle time. Notebook 09b also times the work with the profiler off."
            )
        if self.replayed_share > 0.1:
            yield say(
                "Graphs replayed {share:.0%} of the time. Their kernels are placed by name "
                "alone, so a generic one counts as gemm or other. With enforce-eager, all are "
                "placed by their stacks.",
                share=self.replayed_share,
            )
        elif not self.has_stacks:
            yield say(
                "The trace has no Python stacks, so generic kernels are placed by operator "
                "and name alone."
            )


def read(path: Path, rules: Path | None = None) -> Trace:
    """Read a trace, or a folder with one for each rank. `rules` is a file of the user's own."""
    known, path = Rules(rules and files.expand(rules)), files.expand(path)
    found = [path]
    if path.is_dir():
        found = sorted(each for each in path.glob("[!.]*") if each.name.endswith(ENDINGS))
        if not 0 < len(found) <= MAX_FILES:
            wanted = f"1 to {MAX_FILES} files that end in {' or '.join(ENDINGS)}"
            raise BadInput(f"{path} must hold {wanted}, and it has {len(found)}.")
    ranks, empty = [], []
    for each in found:
        try:
            ranks.append(_summed(each, timeline.read(each, known), known))
        except NoKernels as error:
            empty.append(error)
    if not ranks:
        raise empty[0]
    on_gpu = any(rank.on_gpu for rank in ranks)
    ranks = [rank for rank in ranks if rank.on_gpu == on_gpu]
    whole = _mean(ranks)
    whole.advice = known.advice
    if left_out := {each.name for each in found} - {rank["file"] for rank in whole.ranks}:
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


def _summed(path: Path, line: Timeline, rules: Rules) -> Trace:
    starts, ends = timeline.merged(line.start, line.end)
    gaps = starts[1:] - ends[:-1]
    trace = Trace(bool(line.gpu), float((ends - starts).sum()) / 1e3, float(gaps.sum()) / 1e3)
    trace.steps, trace.has_stacks, names = line.seen.steps, line.seen.has_stacks, [*line.seen.names]
    trace.prefill_steps = line.seen.prefill_steps
    if gpu := line.gpu:
        trace.lacks_graphs = gpu.empty_graphs > MOST_EMPTY_GRAPHS * gpu.graphs
        usual = gaps <= max(gaps.sum() / 2, CPU_BOUND * (ends[-1] - starts[0]))
        trace.pause_ms = float(gaps[~usual].sum()) / 1e3
        trace.starved_ms = _starved_us(line.start, gpu, ends[:-1][usual], starts[1:][usual]) / 1e3
        trace.replayed_share = float(line.time[gpu.replayed].sum() / (line.time.sum() or 1))
        trace.shape_ms |= {shape: float(us) / 1e3 for shape, us in gpu.shapes.items() if us}
        if gpu.devices > 1:
            trace.warnings.append(
                say(
                    "{file} has {count} GPUs, and the busiest is shown.",
                    file=path.name,
                    count=gpu.devices,
                )
            )
    for rule in np.unique(line.rule):
        name, time = line.name[line.rule == rule], line.time[line.rule == rule]
        counts, us = np.bincount(name), np.bincount(name, time)
        for index in np.flatnonzero(counts):
            key = rules.paths[rule], _short(names[index])
            trace.kernel_ms[key] += float(us[index]) / 1e3
            trace.launches[key] += int(counts[index])
    rank = str(files.section(line.header, "distributedInfo").get("rank", path.name))[:200]
    largest = {row["path"]: row["ms"] for row in trace.paths()}
    figures = {"busy_ms": trace.busy_ms, "idle_ms": trace.idle_ms}
    figures["communication_ms"] = largest.get("communication", 0.0)
    trace.ranks = [{"file": path.name, "rank": rank, **figures}]
    return trace


def _starved_us(start: Array, gpu: Launches, opens: Array, closes: Array) -> float:
    """How long the GPU's gaps lasted before the next kernel was launched, less the CPU's waits."""
    order = np.argsort(start, kind="stable")
    launched = gpu.launched[order[np.searchsorted(start[order], closes)]]
    until = np.clip(np.where(np.isnan(launched), opens, launched), opens, closes)
    began, ended = gpu.waits
    waited = np.zeros(1)
    if len(began):  # the time waited so far is a line that rises within each wait
        totals = np.cumsum(ended - began)
        edges = np.column_stack([began, ended]).ravel()
        so_far = np.column_stack([totals - (ended - began), totals]).ravel()
        waited = np.interp(until, edges, so_far) - np.interp(opens, edges, so_far)
    return float((until - opens - waited).sum())


def _short(name: str) -> str:
    """A kernel's name without its templates and arguments, and with nothing a terminal obeys."""
    plain = "".join(filter(str.isprintable, NOISE.sub("", name)[:300]))
    return (re.split(r"(?<=\w)[<(]", plain)[0] or plain)[:100]


def _mean(ranks: list[Trace]) -> Trace:
    whole = Trace(ranks[0].on_gpu, has_stacks=all(rank.has_stacks for rank in ranks))
    whole.lacks_graphs = any(rank.lacks_graphs for rank in ranks)
    times = ("busy_ms", "idle_ms", "starved_ms", "pause_ms")
    for name in (*times, "replayed_share", "steps", "prefill_steps"):
        setattr(whole, name, sum(getattr(rank, name) for rank in ranks) / len(ranks))
    for rank in ranks:
        whole.ranks += rank.ranks
        whole.warnings += rank.warnings
        for name in ("kernel_ms", "launches", "shape_ms"):
            for key, value in getattr(rank, name).items():
                getattr(whole, name)[key] += value / len(ranks)
    return whole


def side_by_side(first: Trace, second: Trace) -> list[Json]:
    """A row for each path, and for the busy and idle time. Two decodes are compared per step."""
    per_step = first.only_decodes and second.only_decodes
    sides = []
    for trace in (first, second):
        times = {row["path"]: row["ms"] for row in trace.paths()}
        times |= {"(busy)": trace.busy_ms, "(idle)": trace.idle_ms}
        sides.append({path: ms / (trace.steps if per_step else 1) for path, ms in times.items()})
    rows = []
    for path in sorted(sides[0] | sides[1], key=lambda path: path.startswith("(")):
        old, new = (side.get(path, 0.0) for side in sides)
        times = {"first_ms": old, "second_ms": new, "change_ms": new - old}
        rows.append({"path": path, **times, "per": say("step" if per_step else "trace")})
    return rows
