"""Time and memory against the number of records, and the report over many runs.

    .venv/bin/python scripts/bench_scale.py RUN

RUN is a whole run, whose executed notebooks and figures are copied to make 50 of them.
"""

from __future__ import annotations

import functools
import os
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from dsv4lab import profile
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.experiments import needle
from dsv4lab.lab import Lab
from dsv4lab.report import compare, site
from dsv4lab.runs import Run, find_run


class Instant(Endpoint):
    """Takes no time, so that only the workbench's own is measured."""

    def count(self, prompt: str, style: str) -> int:
        return len(prompt.split())

    def ask(self, prompt: object, *arguments: object, **more: object) -> Reply:
        return Reply(str(prompt)[:80], finish_reason="stop", seconds=1.0)


def fill(run: Run, count: int) -> None:
    grid = {"lengths": [128, 160], "depths": [n / 49 for n in range(50)], "repeats": count // 100}
    lab = Lab(run, run.profile, "needle").at({"needle": grid}).target(observe=lambda *_: None)
    lab.backend.endpoint = functools.cache(lambda: Instant(""))
    trials = needle.asking.ask_planned(lab)
    lab.trials("trials", "Every trial", needle.listing(trials), "depth")
    lab.results.conclude(needle.conclude(trials))


def one_size(count: int) -> str:
    run = Run.create(profile.load("mini"))
    steps = (
        lambda: fill(run, count),
        lambda: fill(Run(run.path), count),
        lambda: compare.results(run, run),
        lambda: site.build(run.path / "site", [run]),
    )
    seconds = [timed(step) for step in steps]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    shutil.rmtree(run.path)
    return f"| {count:,} | " + " | ".join(f"{s:.1f}" for s in seconds) + f" | {peak:.0f} |"


def timed(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    model = find_run(sys.argv[1])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["DSV4LAB_OUT"] = folder
        site.build()  # the published studies are drawn once, outside the timings
        print(
            "| Records | Ask and store s | Resume s | Compare s | Report s | Peak MiB "
            "|\n|---|---|---|---|---|---|"
        )
        for count in (10_000, 100_000):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(pool.submit(one_size, count).result(), flush=True)
        first = Run(shutil.copytree(model.path, Path(folder, "runs", "copy-0")))
        fill(first, 2000)
        for number in range(1, 50):
            shutil.copytree(first.path, Path(folder, "runs", f"copy-{number}"))
        print(
            f"\n50 runs and 100,000 needles: {timed(site.build):.1f} s, "
            f"and {timed(site.build):.1f} s when unchanged."
        )


if __name__ == "__main__":
    main()
