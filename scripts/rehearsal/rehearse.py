"""Runs a GPU profile with the canary, on vLLM's own gfx942 code and the workbench's patches.

Arguments that are not listed here go to `dsv4lab run`.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import secrets
import sys
from pathlib import Path

import differences
import engine
import reach

from dsv4lab import cli, experiments
from dsv4lab.base import processes
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, LabError
from dsv4lab.profile import Profile
from dsv4lab.server import fitting, kv_budget
from dsv4lab.server.machine import gpus as machine_gpus
from dsv4lab.tools.kv_plan import NoRule

# The canary has 4 layers for the real model's 43, so any GPU would hold any KV cache for it. This
# pool is as tight as the real one: a full-length request fits, and twice that does not.
POOL_TO_NEED = 1.5
SPARE_POOL_BYTES = 1 << 30
CAN_PLANT = "import sys; from emulation import faults; faults.require(sys.argv[1])"
PASSED_ON = ("only", "out", "replay", "needle")
SHORT = [320]  # beyond the window of 128 tokens, and beyond one block of the prefix cache
# Triton's interpreter takes seconds for ten tokens, so a CPU gets the least of everything.
ON_A_CPU: Json = {
    "engine.flags": {"max-model-len": 4352, "max-num-batched-tokens": 512, "enforce-eager": True},
    "engine": {"start_timeout_s": "1h", "health_timeout_s": "20min", "milestones": []},
    "canary": {"size": "tiny", "longest": SHORT[0], "needles": 2, "distances": []},
    "gates": {"repeats": 1, "warmup_tokens": 128},
    "needle": {"lengths": SHORT, "depths": [0], "max_tokens": 16},
    "audit": {"enabled": False},
    "tool_calls": {"suites": [], "bfcl_cases": 0, "long_prompt_tokens": None},
    "tool_calls.speculation_lengths": [],
    "load": {"streams": [], "prefill_tokens": None, "isolation_tokens": None, "evict_tokens": 0},
    "topk_sweep": {"key": "index_topk", "values": [16], "timing_lengths": []},
    "topk_sweep.lengths": SHORT,
    "topk_sweep.depths": [0],
    "negative_cases": {},
    "negative_cases.small_pool": {
        "provoke": "launch",
        "set": {"engine.flags.kv-cache-memory-bytes": "1MB"},
        "expect": "kv_budget",
    },
}


def words(settings: Json) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def fitted(name: str, settings: list[str]) -> Profile:
    with contextlib.redirect_stdout(io.StringIO()):  # the run itself says what was changed
        return fitting.load(name, settings)


def scaled(profile: Profile) -> Json:
    """Memory in proportion to the canary, which also lets several rehearsals share a GPU."""
    try:
        pool = int(POOL_TO_NEED * kv_budget.budget_of(profile).plan.needed_bytes())
    except NoRule:
        pool = SPARE_POOL_BYTES
    flags = {"kv-cache-memory-bytes": pool, "gpu-memory-utilization": 0.02}
    if profile.engine.flags.get("kv-offloading-size"):
        flags["kv-offloading-size"] = 1
    # An image's milestones are lines of its own vLLM's log, and that is not the one rehearsed.
    return {"engine.flags": flags} | ({"engine.milestones": []} if profile.stack.image else {})


def experts_setting(profile: Profile) -> Json:
    flags = engine.experts_flag(profile.engine.flags)
    return {f"engine.flags.{name}": value for name, value in flags.items()}


def settings_for(args: argparse.Namespace) -> list[str]:
    """The rehearsal's settings, and then the user's, which win."""
    given = fitted(args.profile, args.set)
    if given.engine.kind != "vllm" or given.engine.install:
        raise BadInput(f"{given.name} is no GPU profile. Rehearse dsw, mi300x or one of your own.")
    nvidia = any((card.architecture or "").startswith("sm") for card in machine_gpus.find()[0])
    device = args.device or ("cuda" if nvidia else "cpu")
    theirs = [setting for setting in args.set if not setting.startswith("engine.python=")]
    python = args.python or (given.engine.python if theirs != args.set else None)
    stack = engine.prepare(device, python, args.vllm, args.triton, args.triton_kernels)
    print(differences.announcement(stack), file=sys.stderr)
    ours = words(ON_A_CPU if device == "cpu" else {})
    ours += words(
        {
            "engine": {"python": str(stack.python), "launcher": "native", "port": None},
            "patches.gpu": "gfx942",
            "canary.enabled": True,
        }
    )
    emulated = fitted(args.profile, ours + theirs)
    fault = emulated.engine.env.get("REHEARSAL_FAULT")
    if fault:
        problem = processes.run([str(stack.python), "-c", CAN_PLANT, fault], 600).problem
        if problem:
            raise BadInput(problem)
    model = experiments.find("canary").model(emulated)
    ours += words({"model": {"source": model.source, "id": model.id}})
    theirs += words(experts_setting(emulated))  # after theirs, which may say "auto"
    return ours + words(scaled(fitted(args.profile, ours + theirs))) + theirs


def run_workbench(arguments: list[str]) -> None:
    """Runs a command of dsv4lab. However it ends, says which patches its servers reached."""
    rehearsal = secrets.token_hex(8)
    os.environ["REHEARSAL_ID"] = rehearsal  # several rehearsals may share a folder of outputs
    sys.argv = ["dsv4lab", *arguments]
    try:
        cli.main()
    finally:
        for run in reach.runs_of(rehearsal):
            try:
                print(reach.report(run), file=sys.stderr)
            except LabError as error:
                print(f"It is not known which patches ran in {run.name}: {error}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/rehearse.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("profile", metavar="PROFILE", nargs="?", help="It comes first.")
    parser.add_argument("--vllm", help=f"A release, or a folder. Default: {engine.DEFAULT_RELEASE}")
    parser.add_argument("--python", help="An interpreter with torch, Triton and what vLLM needs.")
    parser.add_argument("--triton", type=Path, help="A folder with Triton's wheel, unpacked.")
    parser.add_argument(
        "--triton-kernels",
        type=Path,
        help="A folder that holds triton_kernels/, or a vLLM with it.",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="By default, cuda if there is one."
    )
    parser.set_defaults(command="run")
    for option, command in (("--kernels", "fast-kernels"), ("--locate", "locate")):
        about = f"Run `dsv4lab {command}`."
        parser.add_argument(option, dest="command", action="store_const", const=command, help=about)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    for option in PASSED_ON:  # named here so that their values are not taken for PROFILE
        parser.add_argument(f"--{option}", action="append", default=[], help=argparse.SUPPRESS)
    args, rest = parser.parse_known_args()
    rest += [f"--{name}={value}" for name in PASSED_ON for value in getattr(args, name)]
    stored = "--resume" in rest and (not args.profile or args.profile[:1].isdigit())
    if not args.profile and not stored:
        parser.error("name a profile, such as dsw")
    try:
        settings = args.set if stored else settings_for(args)
    except LabError as error:
        parser.exit(error.exit_status, f"{error}\n")
    arguments = [args.command, *filter(None, [args.profile]), *rest]
    run_workbench(arguments + [f"--set={setting}" for setting in settings])


if __name__ == "__main__":
    main()
