"""Keeps the few numbers that are needed of each event of a trace. Times are in microseconds."""

import functools
import math
import re
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.model import GemmShape
from dsv4lab.tools.traces import reading
from dsv4lab.tools.traces.rules import MAX_NAME_CHARS, Rules

# The categories of events that are read.
ON_THE_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
RUNTIME = {"cuda_runtime", "cuda_driver", "Runtime"}
OPERATOR = {"cpu_op", "Operator"}
FRAME = "python_function"
# vLLM's mark of a step. That of an empty step does not match.
STEP = re.compile(r"execute_(?:\d+_)?context_(?:([1-9])|.*generation_[1-9])")
TUNABLE = re.compile(r"(?:vllm::rocm_aiter_|aiter::)gemm_a8w8_blockscale(_bpreshuffle)?")
MAX_KEPT = 30_000_000
MAX_NAMES = 100_000


class Rows:
    """Rows of numbers that are appended one by one, at 8 bytes a number."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.numbers = array("d")
        self.add = self.numbers.extend

    def columns(self) -> NDArray[Any]:
        return np.frombuffer(self.numbers).reshape(-1, self.width).T


class Events:
    """The events of one file. A name or a thread is kept as its index in `names` or `threads`.

    A kernel and the call that launched it have the same correlation.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.has_stacks = False
        self.steps = self.prefill_steps = 0
        self.names: dict[str, int] = {}
        self.threads: dict[object, int] = {}
        self.kernels = Rows(5)  # start, end, name, device, correlation
        self.operators = Rows(4)  # start, end, name, thread
        self.calls = Rows(5)  # start, end, name, thread, correlation
        spans = functools.partial(Rows, 2)  # start, end
        self.frames: dict[tuple[int, int], Rows] = defaultdict(spans)  # by thread and rule
        self.gemms: dict[tuple[int, GemmShape], Rows] = defaultdict(spans)  # by thread and shape

    @property
    def distinct(self) -> int:
        return len(self.names) + len(self.threads) + len(self.frames) + len(self.gemms)

    def add(self, event: Json) -> bool:
        """Take note of a complete event. True if it now takes memory."""
        category = event.get("cat")
        name = event["name"]
        rule = self.rules.none
        if category == FRAME:
            self.has_stacks = True
            rule = self.rules.of_frame(name)
            if rule == self.rules.none:
                return False
        elif category not in OPERATOR and category not in RUNTIME and category not in ON_THE_GPU:
            if category == "user_annotation":
                self._count_step(name)
            return False
        start = float(event["ts"])
        end = start + float(event["dur"])
        if not start <= end < math.inf:
            raise ValueError
        place = event["pid"] if category in ON_THE_GPU else (event["pid"], event["tid"])
        thread = self.threads.setdefault(place, len(self.threads))
        if category != FRAME:
            arguments = event.get("args") or {}
            index = self.names.setdefault(name[:MAX_NAME_CHARS], len(self.names))
            if category in OPERATOR:
                self.operators.add((start, end, index, thread))
                rule = self.rules.of_frame(name)
                if "blockscale" in name and (shape := _gemm_shape(name, arguments)):
                    self.gemms[thread, shape].add((start, end))
            else:
                rows = self.calls if category in RUNTIME else self.kernels
                rows.add((start, end, index, thread, float(arguments.get("correlation", "nan"))))
        if rule != self.rules.none:
            self.frames[thread, rule].add((start, end))
        return True

    def _count_step(self, annotation: str) -> None:
        if step := STEP.match(annotation):
            self.steps += 1
            if step[1]:
                self.prefill_steps += 1

    def named(self, pattern: str) -> NDArray[Any]:
        """For each name's index, whether the name has this pattern in it."""
        return np.array([bool(re.search(pattern, name)) for name in self.names])


def _gemm_shape(name: str, arguments: Json) -> GemmShape | None:
    tunable = TUNABLE.match(name)
    match arguments.get("Input Dims"):
        case [[int(m), int(k)], [int(n), int(weight_k)], *_] if tunable and k == weight_k:
            return GemmShape(bool(tunable[1]), m, n, k)
    return None


def collect(path: Path, rules: Rules, header: Json) -> Events:
    """Read a file's events, and put what it says of its GPU and rank into `header`."""
    events = Events(rules)
    kept = 0
    for number, event in enumerate(reading.events(path, header), 1):
        try:
            if event.get("ph") == "X" and events.add(event):
                kept += 1
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise BadInput(f"{path}: event {number:,} lacks a name, place or time.") from None
        if number % 1024 == 0 and (kept > MAX_KEPT or events.distinct > MAX_NAMES):
            limits = f"{MAX_KEPT:,} kernels, operators and frames, or of {MAX_NAMES:,} names"
            raise BadInput(f"{path} is over the limit of {limits}. Profile fewer steps.")
    return events
