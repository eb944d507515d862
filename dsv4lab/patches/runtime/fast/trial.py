"""Checks and times the kernels on this GPU. The workbench runs it in the engine's interpreter.

Its argument is a JSON file of the kernels to try. It prints a line of JSON for each of their sizes.
"""

import contextlib
import functools
import importlib
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import Function, Tile, cases, launcher
from .cases import Case, Shape

TOLERANCE = 0.02  # of a row's length. Rounding to bfloat16 alone gives about 0.003
GAIN = 1.05  # a smaller one may be noise
REPEATS = 15
CACHE_BYTES = 512 << 20  # more than any GPU's last level of cache
HEAD_START_CYCLES = 4_000_000


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error of any row, relative to that row. Whole numbers must be equal."""
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            return math.inf
        if theirs.is_floating_point():
            size = theirs.float().norm(dim=-1)
            errors = (ours.float() - theirs).norm(dim=-1) / (size + 1e-6 * size.mean() + 1e-30)
            worst = max(worst, float(errors.nan_to_num(torch.inf, torch.inf).max()))
        elif not torch.equal(ours, theirs):
            return math.inf
    return worst


def build(name: str, shape: Shape) -> Case:
    """The same shape gives the same values, in new memory."""
    torch.manual_seed(shape.tokens)
    case: Case = getattr(cases, name)(shape)
    return case


@contextlib.contextmanager
def _poisoned() -> Iterator[None]:
    """New memory holds NaN, so what a kernel leaves unwritten cannot be an earlier right result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def error_of(function: Function, name: str, shape: Shape) -> float:
    """How far a function's results lie from the reference's."""
    case = build(name, shape)
    with _poisoned():
        result = case.call(function)
    if result is NotImplemented:
        raise NotImplementedError("it does not serve what this vLLM passes on this GPU")
    return distance(case.read(result), _expected(name, replace(shape, adapted=False)))


@functools.lru_cache(maxsize=2)
def _expected(name: str, shape: Shape) -> Sequence[Tensor]:
    case = build(name, shape)
    return case.read(case.call(case.reference))


def milliseconds(function: Function, case: Case) -> tuple[float, float]:
    """A call's median time on the GPU with cold caches, and the time that the CPU takes for it."""
    gpu_ms, cpu_ms, spare = [], [], torch.empty(CACHE_BYTES, dtype=torch.uint8)
    torch.set_default_device(None)  # having one slows every call of torch
    try:
        for _ in range(REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            spare.zero_()
            torch.cuda._sleep(HEAD_START_CYCLES)  # so that the GPU does not wait for the launches
            start.record()
            began = time.perf_counter()
            case.call(function)
            cpu_ms.append(1000 * (time.perf_counter() - began))
            end.record()
            end.synchronize()
            gpu_ms.append(start.elapsed_time(end))
    finally:
        torch.set_default_device(spare.device)
    return statistics.median(gpu_ms), statistics.median(cpu_ms)


def judge(
    name: str, ours: Function, current: Function, tiles: list[Tile], shape: Shape
) -> dict[str, Any]:
    """The fastest tile, and whether it is right and faster, with graphs and without."""
    if not (error := error_of(current, name, shape)) <= TOLERANCE:
        return {"status": "unlike", "error": error}  # so this vLLM means something else by it
    row: dict[str, Any] = {}
    row["current_ms"], current_cpu_ms = milliseconds(current, build(name, shape))
    timed, problem = [], None
    for tile in tiles:
        try:
            error = error_of(functools.partial(ours, tile), name, shape)
        except Exception as refusal:  # such as a tile that does not fit this GPU
            problem = refusal
            continue
        if not error <= TOLERANCE:
            return row | {"status": "wrong", "tile": tile, "error": error}
        timed.append(
            (*milliseconds(functools.partial(ours, tile), build(name, shape)), error, tile)
        )
    if not timed:
        raise problem or ValueError("it has no tiles")
    gpu_ms, cpu_ms, error, tile = min(timed, key=lambda each: each[0])
    rough = replace(shape, rough=True, tokens=min(shape.tokens, 256) + 5)
    error = max(error, error_of(functools.partial(ours, tile), name, rough))
    faster = GAIN * gpu_ms < row["current_ms"] and cpu_ms < max(row["current_ms"], current_cpu_ms)
    status = "wrong" if error > TOLERANCE else "on" if faster else "slower"
    return row | {"status": status, "tile": tile, "error": error, "ms": gpu_ms}


def find(file: str, target: str) -> Function:
    """The function that vLLM would use. The file's path starts inside vllm/."""
    module = importlib.import_module("vllm." + file.removesuffix(".py").replace("/", "."))
    found: Any = functools.reduce(getattr, target.split("."), module)
    return found  # type: ignore[no-any-return]


@contextlib.contextmanager
def as_in_a_worker() -> Iterator[bool]:
    """Set up what vLLM's functions expect. Gives whether the GPU's own FP8 type is FNUZ."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.worker.workspace import init_workspace_manager

    device = torch.device(current_platform.device_type)
    init_workspace_manager(device)
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        torch.set_default_device(device)
        yield current_platform.is_fp8_fnuz()


def main() -> None:
    with as_in_a_worker() as fnuz:
        for job in json.loads(Path(sys.argv[1]).read_text()):
            adapted = job["launcher"].startswith("adapters.")
            shape = Shape(job["tokens"], False, adapted, fnuz, job["ranks"], padded=not adapted)
            print(f"{job['mark']}null", flush=True)  # if the process now dies, this job did it
            try:
                current = find(job["file"], job["target"])
                row = judge(job["kernel"], launcher(job["launcher"]), current, job["tiles"], shape)
            except Exception as error:
                row = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
            torch.cuda.synchronize()
            row = {name: value for name, value in row.items() if value != math.inf}
            print(job["mark"] + json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
