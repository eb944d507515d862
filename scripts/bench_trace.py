"""The time and memory that `dsv4lab trace` takes on a large trace, and to refuse a gzip bomb.

    .venv/bin/python scripts/bench_trace.py TRACE [--gigabytes 1]

The large trace is TRACE's events again and again, each copy after the last.
"""

from __future__ import annotations

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dsv4lab.tools.traces import reading

# A child's peak memory starts at its parent's, so the command is started by this small one.
PEAK = """
import os, sys
print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)
"""


def repeat(trace: Path, out: Path, size: float, kinds: set[str] | None) -> None:
    events = [e for e in reading.events(trace, {}) if e.get("ph") == "X"]
    events = [event for event in events if not kinds or event["cat"] in kinds]
    span = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)
    with out.open("w") as file:
        file.write('{"traceEvents": [{}')
        while file.tell() < size:
            for event in events:
                event["ts"] += span
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += 10**7
            file.write(",\n" + json.dumps(events)[1:-1])
        file.write("]}")


def bomb(out: Path, piece: bytes) -> None:
    """Members of one gzip file, 10 GB in all."""
    member = gzip.compress(piece * (10**7 // len(piece)))
    out.write_bytes(gzip.compress(b'{"traceEvents": [') + member * 1000)


def measure(what: str, path: Path) -> None:
    command = [Path(sys.executable).with_name("dsv4lab"), "trace", path, "--json"]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK, *command], capture_output=True, text=True)
    seconds = time.perf_counter() - began
    answer, _, peak_kib = done.stdout.strip().rpartition("\n")
    result = "read" if json.loads(answer)["ok"] else "refused"
    size = f"{path.stat().st_size / 1e6:,.0f}"
    print(
        f"| {what} | {size} | {result} | {seconds:.1f} | {int(peak_kib) / 1024:.0f} |", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    args = parser.parse_args()
    print("| File | MB | Result | Seconds | Peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        for what, kinds in {
            "every event": None,
            "kernels and launches alone": {"kernel", "cuda_runtime"},
            "operators alone, as on a CPU": {"cpu_op"},
        }.items():
            repeat(args.trace, path, args.gigabytes * 1e9, kinds)
            measure(what, path)
        for what, piece in {"spaces": b" ", "empty events": b"{},"}.items():
            bomb(path, piece)
            measure(f"10 GB of {what}, as gzip", path)
