"""`dsv4lab bench` beside `vllm bench serve` and guidellm: against a clock, and against real vLLM.

    .venv/bin/python scripts/bench_client.py clock --guidellm /its/own/env/bin/guidellm
    .venv/bin/python scripts/bench_client.py vllm

Both need `dsv4lab setup cpu`. The clients take turns.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil

from dsv4lab import profile, workspace
from dsv4lab.base.files import Json
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import engines, weights

CPU = profile.load("cpu")
CHAT = "/v1/chat/completions"
PEER = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""
COLUMNS = {  # and their digits
    **{"Arrivals within 5 ms, %": 1, "TTFT error ms": 1, "TPOT error %": 2, "CPU µs a chunk": 0},
    **{"Streams reached": 0, "First request s": 1, "Peak MiB": 0},
}
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Load(NamedTuple):
    """So many streams, or a constant rate."""

    requests: int
    output_tokens: int
    streams: int = 0
    rate: int = 0
    prompt: int = 32  # words for us, and tokens for the others


LOADS = {
    "64 streams": Load(128, 256, streams=64),
    "256 streams": Load(512, 256, streams=256),
    "200 a second, 32 tokens": Load(2000, 32, rate=200),
    "200 a second, 256 tokens": Load(2000, 256, rate=200),
}


def ours(url: str, load: Load, folder: Path) -> list[object]:
    pace = (
        ["--rate", load.rate, "--arrivals", "constant"]
        if load.rate
        else ["--streams", load.streams]
    )
    return [
        *(Path(sys.executable).with_name("dsv4lab"), "bench", "--url", url, *pace),
        *("--requests", load.requests, "--output-tokens", load.output_tokens),
        *("--prompt-words", load.prompt, "--ignore-eos", "--out", folder, "--json"),
    ]


def model_at(url: str) -> str:
    return json.load(LOCAL.open(f"{url}/v1/models"))["data"][0]["id"]


def peer(url: str, load: Load, folder: Path) -> list[object]:
    at_a_rate = ["--request-rate", load.rate, "--burstiness", "inf"]
    return [
        *(engines.require(CPU.engine), "-c", PEER, "--backend", "openai-chat", "--base-url", url),
        *("--endpoint", CHAT, "--tokenizer", weights.require(CPU.model)),
        *("--model", model_at(url), "--dataset-name", "random", "--num-prompts", load.requests),
        *("--random-input-len", load.prompt, "--random-output-len", load.output_tokens),
        *(at_a_rate if load.rate else ["--max-concurrency", load.streams]),
        *("--seed", time.time_ns() % 10**9, "--temperature", 1, "--top-p", 0.95, "--ignore-eos"),
        *("--disable-tqdm", "--save-result", "--result-filename", folder / "result.json"),
    ]


def guidellm(program: str, url: str, load: Load, folder: Path) -> list[object]:
    pace = f"constant,rate={load.rate}" if load.rate else f"concurrent,streams={load.streams}"
    options = {
        "backend": f"openai_http,target={url},model={model_at(url)},request_format={CHAT}",
        "profile": pace,
        "constraint": f"max_requests,count={load.requests}",
        "data": f"synthetic_text,prompt_tokens={load.prompt},output_tokens={load.output_tokens}",
        "tokenizer": f"huggingface_auto,model={weights.require(CPU.model)}",
        "output": f"json,path={folder / 'result.json'}",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", f"kind={value}")]
    return [program, "run", *words, "--disable-console-interactive"]


def result(folder: Path) -> Json:
    """A client's figures. guidellm's own TPOT includes the TTFT, so its ITL is taken."""
    found = json.loads((folder / "result.json").read_text())
    if "benchmarks" not in found:
        return found
    metrics = found["benchmarks"][0]["metrics"]
    names = {"mean_ttft_ms": "time_to_first_token_ms", "mean_tpot_ms": "inter_token_latency_ms"}
    return {key: metrics[name]["successful"]["mean"] for key, name in names.items()}


def on_time(arrivals_s: list[float], rate: int) -> float:
    """The share of requests that reached the server within 5 ms of a constant plan, in percent."""
    offsets = [arrival - index / rate for index, arrival in enumerate(arrivals_s)]
    start = statistics.median(offsets)
    return 100 * statistics.fmean(abs(offset - start) <= 0.005 for offset in offsets)


def truth(url: str, method: str = "GET") -> Json:
    return json.load(LOCAL.open(urllib.request.Request(f"{url}/truth", method=method)))


def cpu_s(pid: int) -> float:
    """Of a process and its children."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def measured(argv: list[object], folder: Path, clock: str | None = None) -> Json:
    """The client's result. With a clock, also its start-up, and its CPU from then to its end."""
    began, more = time.perf_counter(), {}
    with (folder / "result.json").open("w") as out:
        process = subprocess.Popen(
            list(map(str, argv)),
            stdout=out if "--json" in argv else subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | workspace.NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"},
        )
        if clock:
            while not truth(clock)["requests"] and process.poll() is None:
                time.sleep(0.02)
            more = {"start_s": time.perf_counter() - began, "cpu_s": -cpu_s(process.pid)}
        _, status, usage = os.wait4(process.pid, 0)
    # Ours exits 3 where ignore_eos or the load leaves a level not judged. Its figures are wanted.
    if os.waitstatus_to_exitcode(status) not in ((0, 3) if "--json" in argv else (0,)):
        raise SystemExit(f"{argv[0]} failed")
    if clock:
        more["cpu_s"] += usage.ru_utime + usage.ru_stime
    return result(folder) | more | {"mib": usage.ru_maxrss / 1024}


def against_the_clock(rounds: int, folder: Path, program: str | None) -> None:
    # vLLM's client stops its clock at the role, so that is sent with the first token.
    argv = [
        sys.executable,
        Path(__file__).with_name("clock_server.py"),
        "--port=0",
        "--early-role=0",
    ]
    clients = {"`dsv4lab bench`": ours, "`vllm bench serve`": peer}
    clients |= {"guidellm": functools.partial(guidellm, program)} if program else {}
    print("| Load | Client |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 2) + "|")
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as clock:
        try:
            url = clock.stdout.readline().split()[-1]
            for label, load in LOADS.items():
                rows: dict[str, list[list[float]]] = {name: [] for name in clients}
                for _, (name, client) in itertools.product(range(rounds), clients.items()):
                    got = measured(client(url, load, folder), folder, url)
                    rows[name].append(figures(got, truth(url, "DELETE"), load))
                for name, found in rows.items():
                    medians = map(statistics.median, zip(*found, strict=True))
                    cells = [f"{m:.{d}f}" for m, d in zip(medians, COLUMNS.values(), strict=True)]
                    print(
                        f"| {label} | {name} | {' | '.join(cells)} |".replace("nan", ""), flush=True
                    )
        finally:
            clock.terminate()


def figures(got: Json, real: Json, load: Load) -> list[float]:
    return [
        on_time(real["arrivals_s"], load.rate) if load.rate else math.nan,
        abs(got["mean_ttft_ms"] - real["mean_ttft_ms"]),
        100 * abs(got["mean_tpot_ms"] / real["mean_tpot_ms"] - 1),
        1e6 * got["cpu_s"] / real["chunks"],
        *(real["peak_streams"], got["start_s"], got["mib"]),
    ]


def against_vllm(rounds: int, folder: Path) -> None:
    os.environ["DSV4LAB_OUT"] = str(folder)
    lab = Lab(Run.create(CPU), CPU)
    try:
        url = lab.server().url
        warm = measured(ours(url, Load(8, 32, streams=4, prompt=40), folder), folder)
        template = lab.count(".", "chat") - 1
        length = warm["total_input_tokens"] // warm["completed"] - template
        results: dict[str, list[Json]] = {"`dsv4lab bench`": [], "`vllm bench serve`": []}
        for _ in range(rounds):
            for found, (client, size) in zip(
                results.values(), ((ours, 40), (peer, length)), strict=True
            ):
                found.append(
                    measured(client(url, Load(8, 32, streams=4, prompt=size), folder), folder)
                )
    finally:
        lab.release()
    print("| Client | Output tok/s | Mean TPOT ms |\n|---|---|---|")
    for name, found in results.items():
        columns = ([run[key] for run in found] for key in ("output_throughput", "mean_tpot_ms"))
        print(
            f"| {name} | "
            + " | ".join(f"{statistics.fmean(c):.1f} ± {statistics.stdev(c):.1f}" for c in columns)
            + " |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["clock", "vllm"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--guidellm", help="Its program, from an environment of its own.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.server == "clock":
            against_the_clock(args.rounds, Path(scratch), args.guidellm)
        else:
            against_vllm(args.rounds, Path(scratch))
