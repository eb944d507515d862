"""Traces as torch's profiler writes them, with known figures. Times are in microseconds."""

import gzip
import itertools
import json
import time

IDS = itertools.count(1)
GENERIC = "void at::native::vectorized_elementwise_kernel<4, at::native::Add<float> >(int, float*)"


def span(kind, name, start, length, pid=100, tid=100, **arguments):
    where = {"pid": pid, "tid": tid, "ts": start, "dur": length}
    return {"ph": "X", "cat": kind, "name": name, **where, "args": arguments}


def launched(name, at, start, length, frames=(), call="hipLaunchKernel", tid=100, dims=None):
    """A kernel, its launch of 2 us, and the frames around that. One with :: is an operator."""
    id = next(IDS)
    around = [
        span("cpu_op" if "::" in frame else "python_function", frame, at - 1, 4, tid=tid)
        | ({"args": {"Input Dims": dims}} if dims else {})
        for frame in frames
    ]
    launch = span("cuda_runtime", call, at, 2, tid=tid, correlation=id)
    return [*around, launch, span("kernel", name, start, length, pid=0, tid=7, correlation=id)]


def write(path, events, rank=0, **options):
    header = {"schemaVersion": 1, "distributedInfo": {"rank": rank}}
    text = json.dumps(header | {"traceEvents": events, "traceName": "t"}, **options).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def a_step():
    """Busy for 10 ms: 6 in sparse MLA, 3 in a product of 8 x 768 x 7168, and 1 in no path."""
    product = ["vllm::rocm_aiter_gemm_a8w8_blockscale"]
    return [
        span("user_annotation", "execute_context_0(0)_generation_8(8)", 0, 50),
        span("user_annotation", "execute_context_0(0)_generation_0(0)", 60, 5),
        *launched(GENERIC, 10, 100, 6000, ["vllm/attention.py(9): _forward_prefill"]),
        *launched("ck_kernel", 20, 6100, 3000, product, dims=[[8, 7168], [768, 7168], [], []]),
        *launched("mystery", 30, 9200, 1000),
    ]


def as_vllm_writes(folder):
    """It does for either phase, since it has the marks of a prefill and of eight decoding steps."""
    marks = [
        "execute_context_1(512)_generation_0(0)",
        *["execute_context_0(0)_generation_8(8)"] * 7,
    ]
    events = [*a_step(), *(span("user_annotation", mark, 70, 5) for mark in marks)]
    return write(folder / f"rank0.{time.time_ns()}.pt.trace.json.gz", events)
