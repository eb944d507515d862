"""Measures the Triton kernels on one NVIDIA GPU, and exits 1 if a target is missed.

    .venv/bin/python scripts/bench_kernels.py

`layers` times each kernel beside torch and vLLM 0.26.0. `canary` rehearses dsw: it tries the
kernels on 0.20.1, asks the canary eagerly and with graphs, and profiles an 8K prefill on both.
Leave the GPU to it. It takes about 20 minutes, and 15 GB of disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE / "rehearsal")]

import engine  # noqa: E402

from dsv4lab import runs, workspace  # noqa: E402
from dsv4lab.base import processes  # noqa: E402
from dsv4lab.patches import RUNTIME, fast  # noqa: E402
from dsv4lab.runs.results import Results  # noqa: E402

OLD, NEW = "0.20.1", "0.26.0"
STAGES = "download,runtime_tree,patches,profiling"
PROFILED = ("model.source=canary", "model.overrides.index_topk=512", "profiling.kernels=false")
# How many times as fast each kernel must be, and as what.
TARGETS = {
    "sparse_prefill": (2, "vllm_ms"),
    "sparse_decode": (1 / 1.1, "vllm_ms"),
    "indexer_prefill": (1 / 1.1, "vllm_ms"),
    "mhc_pre": (5, "torch_ms"),
    "mhc_post": (5, "torch_ms"),
}


def release(args: argparse.Namespace, version: str) -> str:
    return str(args.wheels / f"vllm-{version}") if args.wheels else version


def layers(args: argparse.Namespace) -> dict[str, bool]:
    kernels = Path(release(args, OLD)) if args.wheels else None
    python = engine.prepare("cuda", args.python, release(args, NEW), triton_kernels=kernels).python
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(RUNTIME, Path(scratch, "runtime"))
        script = shutil.copy(HERE / "rehearsal" / "time_kernels.py", scratch)
        done = processes.run(
            [str(python), script, json.dumps(fast.KERNELS)], 3600, {"VLLM_ROCM_USE_AITER": "1"}
        )
    if done.problem:
        sys.exit(f"Timing the kernels failed: {done.problem}")
    found, met = done.json(), {}
    flops, moved = found["peak"]["flops"] / 1e9, found["peak"]["bytes"] / 1e9
    print(f"{found['gpu']}: {flops:.0f} TFLOP/s in bfloat16, and {moved:.2f} TB/s\n")
    print(f"| Kernel | Tokens | Ours, ms | Torch | {NEW} | Share of the peak | Error |")
    print("|---" * 7 + "|")
    for row in found["rows"]:
        name = row["kernel"] + (f", top-k {row['topk']}" if "sparse" in row["kernel"] else "")
        times = [f"{row[key]:.3g}" if key in row else "" for key in ("ms", "torch_ms", "vllm_ms")]
        share = f"{row['share']:.0%} of {'FLOPs' if row['bound'] == 'flops' else 'bandwidth'}"
        print(
            "|", " | ".join([name, str(row["tokens"]), *times, share, f"{row['error']:.4f}"]), "|"
        )
        if row["kernel"] in TARGETS:
            wanted, other = TARGETS[row["kernel"]]
            ratio, whose = row[other] / row["ms"], "torch" if other == "torch_ms" else NEW
            said = f"{name}: {ratio:.2f} times as fast as {whose}, for a target of {wanted:.2f}"
            met[said] = ratio >= wanted and row["error"] <= 0.02
    return met


def canary(args: argparse.Namespace) -> dict[str, bool]:
    def rehearse(version: str, what: str, *settings: str) -> bool:
        argv = [HERE / "rehearse.sh", "dsw", what, "--device=cuda"]
        argv += ["--vllm", release(args, version)]
        argv += ["--python", args.python] if args.python else []
        if args.wheels:  # the wheel of OLD has the triton_kernels of both releases' images
            argv += ["--triton-kernels", release(args, OLD)]
        argv += [f"--set={setting}" for setting in settings]
        env = os.environ | {"WORKBENCH_PYTHON": sys.executable}
        return subprocess.run(argv, env=env, stdout=sys.stderr).returncode == 0

    def prefill_ms(version: str, label: str, *settings: str) -> float:
        if not rehearse(version, f"--only={STAGES}", *PROFILED, *settings):
            sys.exit(f"Profiling {label} failed.")
        trace = Results(runs.every_run()[-1], "profiling").fact("prefill")
        paths = ", ".join(f"{path['path']} {path['ms']:.1f}" for path in trace["paths"])
        print(f"{label}: {trace['busy_ms']:.1f} ms ({paths})", flush=True)
        return float(trace["busy_ms"])

    def passes(*arguments: str) -> bool:
        """Whether the canary was asked with the kernels on, and passed."""
        before, ended_well = runs.every_run(), rehearse(OLD, *arguments)
        new = [run for run in runs.every_run() if run not in before]
        return ended_well and bool(new and new[-1].profile.patches.kernels)

    met = {f"The canary passes with the kernels on {OLD}, eager": passes("--kernels")}
    ours = prefill_ms(OLD, f"{OLD} with the kernels")
    theirs = prefill_ms(NEW, f"{NEW} without", f"patches.skip={fast.ID}")
    met[f"An 8K prefill takes {ours:.0f} ms, against {theirs:.0f} on {NEW}"] = ours < theirs
    graphs = passes("--only=canary", "engine.flags.enforce-eager=null")
    return met | {f"The canary passes with the kernels on {OLD}, with graphs": graphs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=("layers", "canary"))
    parser.add_argument("--python", help="An interpreter with torch, Triton and what vLLM needs.")
    parser.add_argument("--wheels", type=Path, help=f"A folder with vllm-{OLD}/ and vllm-{NEW}/.")
    parser.add_argument("--out", type=Path, help="For the runs. By default, a temporary folder.")
    args, met = parser.parse_args(), {}
    os.environ.update(workspace.NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DSV4LAB_OUT"] = str(args.out.absolute() if args.out else scratch)
        for part in (layers, canary):
            met |= part(args) if args.only in (None, part.__name__) else {}
    print("", *(f"{'met   ' if ok else 'MISSED'} {what}" for what, ok in met.items()), sep="\n")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
