"""How long the commands that start nothing take, and what a 200 MB log costs.

    .venv/bin/python scripts/bench_commands.py VLLM_DIR

VLLM_DIR is an unpacked vLLM 0.20.1 wheel, which needs the most patches.
"""

from __future__ import annotations

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("dsv4lab")
LOG_BYTES = 200_000_000
LINE = (
    "\x1b[0;36m(APIServer pid=1)\x1b[0m INFO 01-02 03:04:05 [logger.py:1] Received request {}\n"
    "(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:1] The maximum context length is 8 tokens\n"
)


def measured(*arguments: object) -> tuple[float, float]:
    began = time.perf_counter()
    process = subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status):
        raise SystemExit(f"dsv4lab {arguments} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.log"), Path(folder, "large.log")
        small.write_text("RuntimeError: No HIP GPUs are available\n")
        with large.open("w") as file:
            while file.tell() < LOG_BYTES:
                file.write("".join(LINE.format(secrets.token_hex(16)) for _ in range(1000)))
            file.write(small.read_text())
        print("| Command | Seconds, median of 5 | Peak MiB |\n|---|---|---|")
        for name, arguments in {
            "`plan cpu`": ("plan", "cpu"),
            "`check cpu`": ("check", "cpu"),
            "`patch status` on 0.20.1": (
                "patch",
                "status",
                "--vllm",
                sys.argv[1],
                "--gpu",
                "gfx942",
            ),
            "`diagnose`, a short log": ("diagnose", small),
            "`diagnose`, 200 MB": ("diagnose", large),
        }.items():
            seconds, memory = zip(*(measured(*arguments) for _ in range(5)), strict=True)
            print(f"| {name} | {statistics.median(seconds):.2f} | {max(memory):.0f} |")


if __name__ == "__main__":
    main()
