"""Tries the workbench's Triton kernels on this GPU. Those that win are on once the canary passes.

The work on the GPU is patches/runtime/fast/trial.py, which runs in the engine's interpreter.
"""

import json
import shutil
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from dsv4lab import files, privacy, processes, workspace
from dsv4lab import profile as profiles
from dsv4lab.conclusion import Conclusion, clip, say
from dsv4lab.errors import Failed
from dsv4lab.experiments import Json, Lab, Profile, canary, not_ours
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import for_command
from dsv4lab.patches import RUNTIME, catalogue, fast
from dsv4lab.patches.fast import Row, Trial
from dsv4lab.server import engines, launch, logs, patching

COMMAND = "fast-kernels"
MARK = "dsv4lab trial: "  # begins each line that the trial writes for us
SILENCE_S = 1800  # for one kernel at one size. AITER may first compile its own
MODULE = "dsv4lab_runtime"
STATUSES = {
    "on": "switched on",
    "slower": "not faster",
    "wrong": "not right",
    "crashed": "crashed",
    "unlike": "vLLM differs",
    "failed": "not tried",
}
WARNINGS = {
    "wrong": "{kernel} differs from its reference on this GPU, and is off.",
    "crashed": "{kernel} ended the trial's process, and is off: {reason}",
    "unlike": "vLLM's own code for {kernel} differs from the reference, so the kernel is off.",
    "failed": "{kernel} could not be tried, and is off: {reason}",
}


def obstacle(profile: Profile) -> str | None:
    """The reason why the kernels cannot be tried with this profile, if there is one."""
    if engines.in_container(profile.engine):
        return "The kernels are tried in the engine's interpreter. Run the workbench in the image."
    if not engines.is_vllm(profile):
        return not_ours(profile) or "The kernels are for vLLM, and this engine is not."
    python = engines.require(profile.engine)
    if not (patching.require(profile).gpu and engines.gpus(python)):
        return "The kernels are for vLLM on an AMD GPU, and none was found."
    if fast.ID in catalogue.skipped(profile.patches.skip):
        return "patches.skip leaves the kernels out."
    return None


def _jobs(profile: Profile, ranks: int) -> list[Json]:
    survey, common = patching.require(profile), {"ranks": ranks, "mark": MARK}
    return [
        {"kernel": name, "tokens": tokens, "tiles": fast.KERNELS[name]["tiles"], **common}
        | {"module": hook.path.removesuffix(".py").replace("/", "."), **hook._asdict()}
        for name, hook in fast.Site(survey.install, survey.files).hooks().items()
        for tokens in fast.KERNELS[name]["sizes"]
    ]


def _attempt(profile: Profile, jobs: list[Json], trial: Trial) -> None:
    """Run the jobs in one process, and store each row. A job that ends the process gets one too."""
    python, log = engines.require(profile.engine), fast.folder() / f"{trial.name}.log"
    env = workspace.NO_TELEMETRY | profile.engine.env
    env |= patching.variables(patching.plan(profile), env)
    left, begun, heard = iter(jobs), None, time.monotonic()

    def keep(job: Json, found: Json) -> None:
        trial.rows.append(
            row := Row(kernel=job["kernel"], tokens=job["tokens"], **privacy.mask(found))
        )
        trial.save()
        times = f", {row.ms:.3f} ms against {row.current_ms:.3f}" if row.ms else ""
        print(f"  {row.kernel}, {row.tokens} tokens: {STATUSES[row.status]}{times}")

    with tempfile.TemporaryDirectory() as scratch, log.open("ab") as output, log.open("rb") as said:
        shutil.copytree(RUNTIME, Path(scratch, MODULE))
        files.write_json(Path(scratch, "jobs.json"), jobs)
        argv = [python, "-m", f"{MODULE}.fast.trial", "jobs.json"]
        options: Json = {"env": launch.Command(argv, env).full_env(), "cwd": scratch}
        said.seek(0, 2)
        with processes.tied(argv, stdout=output, stderr=subprocess.STDOUT, **options) as process:
            pending, running = b"", True
            while running and time.monotonic() - heard < SILENCE_S:
                time.sleep(0.2)
                running = process.poll() is None
                *lines, pending = (pending + said.read()).split(b"\n")
                for found in (logs.decoded(line).partition(MARK)[2] for line in lines):
                    if found and begun:
                        keep(begun, json.loads(found))
                    if found:
                        begun, heard = None if begun else next(left), time.monotonic()
    files.write(log, privacy.mask(logs.decoded(log.read_bytes())))
    last = "\n".join(logs.excerpt(log, 6))
    if begun:
        keep(
            begun, {"status": "crashed", "reason": "it hung" if running else clip(last[-300:], 300)}
        )
    elif next(left, None) == jobs[0]:
        raise Failed(f"The trial of the kernels did not start:\n{last}\nThe whole log: {log}")


def _ask_the_canary(profile: Profile, trial: Trial) -> Conclusion:
    """Ask it in a run of its own, since it is another model on other patches."""
    switched = profiles.change(profile, {"patches.kernels": trial.name, "canary.enabled": True})
    with for_command(switched, "canary", [COMMAND, profile.name], only=["canary"]) as lab:
        print(f"Asking the canary with the kernels on: {lab.run.path}")
        canary.show(lab, result := canary.examine(lab))
        lab.results.conclude(verdict := canary.conclude(result))
    return verdict


def choose(profile: Profile, again: bool = False) -> Trial:
    """Try each kernel, and then the canary. It goes on with the stored trial, unless `again`."""
    profile = profiles.change(profile, {"patches.kernels": None})
    stack = patching.stack(patching.require(profile), profile.engine)
    jobs = _jobs(profile, stack["ranks"])
    trial = None if again else fast.latest(stack)
    if trial:
        print(f"Using the trial of {trial.created[:10]}. To repeat it: dsv4lab {COMMAND} --again")
    trial = trial or Trial(stack=stack, created=datetime.now(UTC).isoformat(), rows=[])
    fast.folder().mkdir(parents=True, exist_ok=True)
    while left := [job for job in jobs if (job["kernel"], job["tokens"]) not in trial.tried()]:
        patching.build(profile)
        with processes.ticking("trying the kernels"):
            _attempt(profile, left, trial)
    if trial.tiles() and not trial.canary:
        trial.canary = None
        trial.save()
        verdict = _ask_the_canary(profile, trial)
        trial.canary, trial.canary_said = verdict.passed, " ".join(verdict.lines[:4])
        trial.save()
    return trial


def examine(lab: Lab) -> Trial | None:
    """Like `choose`, for a notebook. It stops the lab's server, to have the GPU to itself."""
    if (
        reason := obstacle(lab.profile)
        if lab.profile.profiling.kernels
        else "profiling.kernels is off."
    ):
        print(f"The kernels are not tried. {reason}")
        return None
    lab.release()
    return choose(lab.profile)


def table(trial: Trial | None) -> Frame:
    """A row for each kernel and size."""
    rows = [row.model_dump() for row in (trial.rows if trial else ())]
    for row in rows:
        row["status"], row["distance"] = say(STATUSES[row["status"]]), row["error"]
        row["speedup"] = row["ms"] and row["current_ms"] / row["ms"]
        row["tile"] = ", ".join(f"{name} {size}" for name, size in (row["tile"] or {}).items())
    return to_frame(
        rows, "kernel", "tokens", "status", "current_ms", "ms", "speedup", "distance", "tile"
    )


def conclude(trial: Trial) -> Conclusion:
    """Say which kernels are on from now. It fails only if the canary did."""
    on, tried = trial.tiles(), {row.kernel for row in trial.rows}
    counts: Json = {"count": len(on), "tried": len(tried), "gpu": trial.stack["gpu"]}
    if not on:
        lines = [say("None of {tried} kernels was right and faster on {gpu}.", **counts)]
    elif trial.canary:
        text = "{count} of {tried} kernels are right and faster on {gpu}, and the canary passes."
        lines = [
            say(text, **counts),
            say("New runs use them, unless patches.skip has fast_kernels."),
        ]
    else:
        text = "The canary fails with the kernels, so all stay off. See if it passes without them."
        lines = [say(text), say("{text}", text=trial.canary_said)]
    troubled = {(row.kernel, row.status): row for row in trial.rows if row.status in WARNINGS}
    warnings = [
        say(WARNINGS[status], kernel=kernel, reason=clip(row.reason or "", 300))
        for (kernel, status), row in troubled.items()
    ]
    if trial.stack["emulated"]:
        warnings.append(say("The GPU was emulated, so these times say nothing of an AMD GPU."))
    facts = {"trial": trial.name, "on": list(on) if trial.canary else [], "canary": trial.canary}
    return Conclusion(
        lines, warnings, trial.canary is not False, [], [("Kernels", lines[0])], facts=facts
    )
