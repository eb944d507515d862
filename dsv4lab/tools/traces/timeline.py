"""One file's events as arrays: what ran when, and which code launched it.

Times are in microseconds, as in the file.
"""

import functools
import math
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.tools.traces import reading
from dsv4lab.tools.traces.rules import MAX_NAME_CHARS, Rules

Array = NDArray[Any]
ON_THE_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
RUNTIME = {"cuda_runtime", "cuda_driver", "Runtime"}
OPERATOR = {"cpu_op", "Operator"}
WAITS = re.compile(r"Synchronize|Memcpy")  # calls in which the CPU may wait for the GPU
# vLLM's mark of a step. That of an empty step does not match.
STEP = re.compile(r"execute_(?:\d+_)?context_(?:([1-9])|.*generation_[1-9])")
TUNABLE = re.compile(r"(?:vllm::rocm_aiter_|aiter::)gemm_a8w8_blockscale(_bpreshuffle)?")
MAX_KEPT, MAX_NAMES = 30_000_000, 100_000


class GemmShape(NamedTuple):
    """One of AITER's block-scaled FP8 products: M rows, times a weight of N by K."""

    preshuffled: bool
    m: int
    n: int
    k: int


class _Rows:
    """Rows of numbers that are appended one by one, at 8 bytes a number."""

    def __init__(self, width: int) -> None:
        self.width, self.numbers = width, array("d")
        self.add = self.numbers.extend

    def columns(self) -> Array:
        return np.frombuffer(self.numbers).reshape(-1, self.width).T


def merged(starts: Array, ends: Array) -> tuple[Array, Array]:
    """The union of some spans, as spans that are in order and apart."""
    starts, ends = np.sort(starts), np.sort(ends)
    apart = starts[1:] > ends[:-1]  # there, as many spans have ended as have begun
    edge = np.ones(min(len(starts), 1), bool)
    return starts[np.concatenate([edge, apart])], ends[np.concatenate([apart, edge])]


def _inside(times: Array, starts: Array, ends: Array) -> Array:
    """Whether each time lies within one of the spans."""
    starts, ends = merged(starts, ends)
    last = np.searchsorted(starts, times, "right") - 1
    return np.asarray((last >= 0) & (times < ends[last]))


@dataclass
class Timeline:
    """The kernels of one device, or on a CPU the operators. Each array has an entry for each."""

    header: Json
    seen: "_Collector"
    name: Array  # an index into `seen.names`
    rule: Array  # the index of the rule that places it
    start: Array
    end: Array
    time: Array  # of an operator, without those inside it
    gpu: "Launches | None" = None


@dataclass
class Launches:
    """How a GPU's kernels were launched."""

    launched: Array  # when the CPU's call for each ended. NaN where that is not in the trace
    replayed: Array  # whether a graph launched it
    waits: tuple[Array, Array]  # the spans in which the launching thread waited for the GPU
    shapes: dict[GemmShape, float]  # the time of each product's kernels
    devices: int  # in the file
    graphs: int  # launches of a graph
    empty_graphs: int  # those of them that have no kernel in the file


class _Collector:
    """Keeps the few numbers that are needed of each event."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.has_stacks = rules, False
        self.steps = self.prefill_steps = 0
        self.names: dict[str, int] = {}
        self.threads: dict[object, int] = {}
        self.kernels = _Rows(5)  # start, end, name, device, correlation
        self.operators = _Rows(4)  # start, end, name, thread
        self.calls = _Rows(5)  # start, end, name, thread, correlation
        self.frames: dict[Any, _Rows] = defaultdict(functools.partial(_Rows, 2))  # by thread, rule
        self.products: dict[Any, _Rows] = defaultdict(functools.partial(_Rows, 2))  # thread, shape

    @property
    def distinct(self) -> int:
        return len(self.names) + len(self.threads) + len(self.frames) + len(self.products)

    def add(self, event: Json) -> bool:
        """Take note of a complete event. True if it now takes memory."""
        kind, name, rule = event.get("cat"), event["name"], self.rules.none
        if kind == "python_function":
            self.has_stacks = True
            if (rule := self.rules.of_frame(name)) == self.rules.none:
                return False
        elif kind not in OPERATOR and kind not in RUNTIME and kind not in ON_THE_GPU:
            if kind == "user_annotation" and (step := STEP.match(name)):
                self.steps += 1
                self.prefill_steps += bool(step[1])
            return False
        start, arguments = float(event["ts"]), event.get("args") or {}
        if not start <= (end := start + float(event["dur"])) < math.inf:
            raise ValueError
        place = event["pid"] if kind in ON_THE_GPU else (event["pid"], event["tid"])
        thread = self.threads.setdefault(place, len(self.threads))
        if kind != "python_function":
            index = self.names.setdefault(name[:MAX_NAME_CHARS], len(self.names))
            if kind in OPERATOR:
                self.operators.add((start, end, index, thread))
                rule = self.rules.of_frame(name)
                if "blockscale" in name and (shape := _shape(name, arguments)):
                    self.products[thread, shape].add((start, end))
            else:
                rows = self.calls if kind in RUNTIME else self.kernels
                rows.add((start, end, index, thread, float(arguments.get("correlation", "nan"))))
        if rule != self.rules.none:
            self.frames[thread, rule].add((start, end))
        return True

    def placed(self, name: Array, thread: Array, at: Array) -> Array:
        """The first rule that matches each name, or a frame of its thread at that time."""
        rule = np.array([self.rules.of_kernel(each) for each in self.names], np.int16)[name]
        for (own, index), spans in self.frames.items():
            open_ = np.flatnonzero((thread == own) & (rule > index))
            rule[open_[_inside(at[open_], *spans.columns())]] = index
        return rule

    def named(self, pattern: str | re.Pattern[str]) -> Array:
        return np.array([bool(re.search(pattern, name)) for name in self.names])


def _shape(name: str, arguments: Json) -> GemmShape | None:
    match TUNABLE.match(name), arguments.get("Input Dims"):
        case re.Match() as found, [[int(m), int(k)], [int(n), int(same)], *_] if k == same:
            return GemmShape(bool(found[1]), m, n, k)
    return None


@files.without_collection()
def read(path: Path, rules: Rules) -> Timeline:
    header, seen, kept = Json(), _Collector(rules), 0
    for number, event in enumerate(reading.events(path, header), 1):
        try:
            kept += event.get("ph") == "X" and seen.add(event)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise BadInput(f"{path}: event {number:,} lacks a name, place or time.") from None
        if number % 1024 == 0 and (kept > MAX_KEPT or seen.distinct > MAX_NAMES):
            limits = f"{MAX_KEPT:,} kernels, operators and frames, or of {MAX_NAMES:,} names"
            raise BadInput(f"{path} is over the limit of {limits}. Profile fewer steps.")
    if seen.kernels.numbers:
        return _of_the_gpu(header, seen)
    if seen.calls.numbers or header.get("deviceProperties") or not seen.operators.numbers:
        raise NoKernels(
            f"{path} has no kernels. No request ran while it was recorded, or it is the front "
            "end's trace and not a worker's, or this torch cannot trace the GPU."
        )
    return _of_the_cpu(header, seen)


class NoKernels(BadInput):
    """A trace in which nothing ran."""


def _graph_launches(seen: _Collector, last_kernel_end: float) -> Array:
    """The correlation of each launch of a graph. The recording may end before the last one runs."""
    began, _, name, _, correlation = seen.calls.columns()
    graphs = np.flatnonzero(seen.named("GraphLaunch")[name.astype(int)])
    if len(graphs) > 1 and began[last := graphs[began[graphs].argmax()]] > last_kernel_end:
        graphs = graphs[graphs != last]
    return np.asarray(correlation[graphs])


def _of_the_gpu(header: Json, seen: _Collector) -> Timeline:
    kernels = seen.kernels.columns()
    graphs = _graph_launches(seen, kernels[1].max())
    empty_graphs = int(np.count_nonzero(~np.isin(graphs, kernels[4])))
    per_device = np.bincount(kernels[3].astype(int), kernels[1] - kernels[0] + 1e-9)
    if (devices := int(np.count_nonzero(per_device))) > 1:
        kernels = kernels[:, kernels[3] == per_device.argmax()]
    start, end, name, correlation = kernels[0], kernels[1], kernels[2].astype(int), kernels[4]
    seen.calls.add((np.nan, np.nan, 0, -1, np.inf))  # for the kernels whose call is not found
    began, ended, called, thread, id = seen.calls.columns()
    order = np.argsort(id, kind="stable")
    call = order[np.searchsorted(id, np.nan_to_num(correlation, nan=np.inf), sorter=order)]
    call[id[call] != correlation] = -1
    replayed = seen.named("GraphLaunch")[called[call].astype(int)] & (call >= 0)
    launcher, at = np.where(replayed, -1, thread[call]), began[call]
    shapes: dict[GemmShape, float] = defaultdict(float)
    for (own, shape), spans in seen.products.items():
        shapes[shape] += (end - start)[(launcher == own) & _inside(at, *spans.columns())].sum()
    main = np.bincount(thread[call].astype(int) + 1).argmax() - 1
    waiting = seen.named(WAITS)[called.astype(int)] & (thread == main) & (main >= 0)
    waits = merged(began[waiting], ended[waiting])
    launches = Launches(ended[call], replayed, waits, shapes, devices, len(graphs), empty_graphs)
    rule = seen.placed(name, launcher, at)
    return Timeline(header, seen, name, rule, start, end, end - start, launches)


def _of_the_cpu(header: Json, seen: _Collector) -> Timeline:
    start, end, name, thread = seen.operators.columns()
    time, open_ = end - start, list[int]()
    starts, ends, threads, own = start.data, end.data, thread.data, time.data  # faster one by one
    for index in np.lexsort((-end, start, thread)).data:
        while open_ and (threads[open_[-1]] != threads[index] or ends[open_[-1]] <= starts[index]):
            open_.pop()
        if open_:
            own[open_[-1]] -= min(ends[index], ends[open_[-1]]) - starts[index]
        open_.append(index)
    name = name.astype(np.int32)
    rule = seen.placed(name, thread, start)
    return Timeline(header, seen, name, rule, start, end, time.clip(0, out=time))
