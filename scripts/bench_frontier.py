"""Does the frontier search find the full grid's frontier, and for what share of its requests?

    .venv/bin/python scripts/bench_frontier.py

It serves the miniature's weak indexer. The grid is asked first, with each restart shared by all the
seeds. The search then draws the same seeded trials from the grid's records, or with --live asks the
server again. Either way it is charged for every trial and every value that it asks for.
"""

from __future__ import annotations

import argparse
import sys

from dsv4lab import profile
from dsv4lab.experiments.sweep import design
from dsv4lab.experiments.sweep.questions import Questions
from dsv4lab.experiments.sweep.running import run_arms
from dsv4lab.experiments.sweep.series import Series
from dsv4lab.lab import Lab
from dsv4lab.runs import Run, find_run
from dsv4lab.server import engines

SETTINGS = {
    "name": "frontier-benchmark",
    "model.id": "mini-weak",
    "topk_sweep.arms": {},
    "topk_sweep.values": [8, 16, 32, 64, 128, 256, 512, 1024],
    "topk_sweep.lengths": [512, 1024, 2048, 4096],
    "topk_sweep.depths": [0, 0.5, 1],
    "topk_sweep.repeats": 4,
    "topk_sweep.timing_lengths": [],
}


def swept(run: Run, seed: int, search: str) -> Series:
    lab = Lab(run, run.profile, "topk_sweep").at({"needle.seed": seed, "topk_sweep.search": search})
    return run_arms(lab, design.arms(lab))[0]


def fill_grid(run: Run, seeds: range) -> None:
    (arm,) = design.arms(Lab(run, run.profile, "topk_sweep"))
    cells = [design.whole_cell(arm.settings, length) for length in arm.settings.lengths]
    for value, point in arm.points.items():
        for seed in seeds:
            print(f"grid: index_topk {value}, seed {seed}", flush=True)
            lab = point.lab.at({"needle.seed": seed})
            list(Questions(cells).ask(lab.target(arm.labels(value), observe=lambda *_: None)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--live", action="store_true", help="the search asks the server itself")
    parser.add_argument("--run", help="continue this run of the benchmark")
    args = parser.parse_args()
    run = find_run(args.run) if args.run else Run.create(profile.load("mini", SETTINGS))
    engines.ensure(run.profile.engine)
    seeds, rows, met = range(1, args.seeds + 1), [], True
    fill_grid(run, seeds)
    for seed in seeds:
        grid = swept(run, seed, "grid")
        Lab(run, run.profile).release()
        own = Run.create(run.profile) if args.live else run
        search = swept(own, seed, "frontier")
        Lab(own, own.profile).release()
        same = search.frontier() == grid.frontier()
        requests = [len(series.trials) for series in (search, grid)]
        restarts = [len({trial["value"] for trial in series.trials}) for series in (search, grid)]
        met = met and same and 4 * requests[0] <= requests[1] and restarts[0] <= restarts[1]
        rows.append(
            f"| {seed} | {', '.join(map(str, grid.frontier().values()))} | "
            f"{'yes' if same else 'NO'} "
            f"| {requests[0]} of {requests[1]} ({requests[0] / requests[1]:.0%}) "
            f"| {restarts[0]} of {restarts[1]} |"
        )
    print("\n| Seed | Frontier at 512, 1K, 2K, 4K | Search agrees | Requests | Restarts |")
    print("|---|---|---|---|---|", *rows, sep="\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
