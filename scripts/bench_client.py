"""`dsv4lab bench` beside `vllm bench serve`: against a clock, and against real vLLM.

    .venv/bin/python scripts/bench_client.py clock
    .venv/bin/python scripts/bench_client.py vllm

Both need `dsv4lab setup cpu`. The two clients take turns.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from dsv4lab import profile, workspace
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import engines, weights

CPU = profile.load("cpu")
PEER = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ours(url: str, streams: int, tokens: int, words: int, folder: Path) -> list[object]:
    shape = ["--streams", streams, "--requests", 2 * streams, "--output-tokens", tokens]
    command = [Path(sys.executable).with_name("dsv4lab"), "bench", "--url", url, *shape]
    return [*command, "--prompt-words", words, "--out", folder, "--json"]


def peer(url: str, streams: int, tokens: int, length: int, folder: Path) -> list[object]:
    return [
        *(engines.require(CPU.engine), "-c", PEER, "--backend", "openai-chat", "--base-url", url),
        *("--endpoint", "/v1/chat/completions", "--tokenizer", weights.require(CPU.model)),
        *("--model", json.load(LOCAL.open(f"{url}/v1/models"))["data"][0]["id"]),
        *("--dataset-name", "random", "--random-input-len", length, "--random-output-len", tokens),
        *(
            "--num-prompts",
            2 * streams,
            "--max-concurrency",
            streams,
            "--seed",
            time.time_ns() % 10**9,
        ),
        *("--temperature", 1, "--top-p", 0.95, "--ignore-eos", "--disable-tqdm"),
        *("--save-result", "--result-filename", folder / "result.json"),
    ]


def truth(url: str, method: str = "GET") -> Json:
    return json.load(LOCAL.open(urllib.request.Request(f"{url}/truth", method=method)))


def cpu_s(pid: int) -> float:
    return (
        sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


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
    if status:
        raise SystemExit(f"{argv[0]} failed")
    if clock:
        more["cpu_s"] += usage.ru_utime + usage.ru_stime
    return json.loads((folder / "result.json").read_text()) | more | {"mib": usage.ru_maxrss / 1024}


def against_the_clock(rounds: int, folder: Path) -> None:
    argv = [sys.executable, Path(__file__).with_name("clock_server.py"), "--port", "0"]
    print(
        "| Streams | Client | TTFT error ms | TPOT error % | CPU µs a chunk | Streams reached | "
        "First request s | Peak MiB |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as clock:
        try:
            url = clock.stdout.readline().split()[-1]
            for streams in (64, 256):
                rows: dict[str, list[list[float]]] = {
                    "`dsv4lab bench`": [],
                    "`vllm bench serve`": [],
                }
                for _ in range(rounds):
                    for found, client in zip(rows.values(), (ours, peer), strict=True):
                        got = measured(client(url, streams, 256, 32, folder), folder, url)
                        real = truth(url, "DELETE")
                        errors = [
                            abs(got[key] - real[key]) for key in ("mean_ttft_ms", "mean_tpot_ms")
                        ]
                        errors[1] *= 100 / real["mean_tpot_ms"]
                        cost = 1e6 * got["cpu_s"] / real["chunks"]
                        found.append(
                            [*errors, cost, real["peak_streams"], got["start_s"], got["mib"]]
                        )
                for name, found in rows.items():
                    cells = (
                        f"{statistics.median(column):.{digits}f}"
                        for column, digits in zip(
                            zip(*found, strict=True), (1, 2, 0, 0, 2, 0), strict=True
                        )
                    )
                    print(f"| {streams} | {name} | {' | '.join(cells)} |", flush=True)
        finally:
            clock.terminate()


def against_vllm(rounds: int, folder: Path) -> None:
    os.environ["DSV4LAB_OUT"] = str(folder)
    lab = Lab(Run.create(CPU), CPU)
    try:
        url = lab.server().url
        warm = measured(ours(url, 4, 32, 40, folder), folder)
        template = lab.count(".", "chat") - 1
        length = warm["total_input_tokens"] // warm["completed"] - template
        results: dict[str, list[Json]] = {"`dsv4lab bench`": [], "`vllm bench serve`": []}
        for _ in range(rounds):
            for found, (client, size) in zip(
                results.values(), ((ours, 40), (peer, length)), strict=True
            ):
                found.append(measured(client(url, 4, 32, size, folder), folder))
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
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (against_the_clock if args.server == "clock" else against_vllm)(args.rounds, Path(scratch))
