"""Tries the workbench's Triton kernels on this GPU. Those that win are on once the canary passes.

The work on the GPU is patches/runtime/fast/trial.py, which runs in the engine's interpreter.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from dsv4lab import profile as profiles
from dsv4lab import verdicts, workspace
from dsv4lab.base import children, files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.conclusion import Conclusion, as_sentence, bytes_label, clip, from_json, say
from dsv4lab.errors import Failed
from dsv4lab.experiments import canary, not_ours
from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab, for_command
from dsv4lab.patches import RUNTIME, catalogue, fast
from dsv4lab.patches.fast import Row, Trial
from dsv4lab.profile import Profile
from dsv4lab.server import engines, launch, patching
from dsv4lab.tools.diagnosis import logs
from dsv4lab.verdicts import Check

COMMAND = "fast-kernels"
MARK = "dsv4lab trial: "  # begins each line that the trial writes for us
SILENCE_S = 1800  # for one kernel at one size. AITER may first compile its own
MODULE = "dsv4lab_runtime"
COLUMNS = ("kernel", "tokens", "status", "current_ms", "ms", "speedup", "distance", "tile")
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
    "failed": "{kernel} could not be tried at {tokens} tokens, and is off there: {reason}",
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
        | hook._asdict()
        for name, hook in fast.Site(survey.install, survey.files).hooks().items()
        for tokens in fast.KERNELS[name]["sizes"]
    ]


@contextlib.contextmanager
def _logged(log: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The log's end, to write and to read. However the block ends, the log is then masked."""
    try:
        with log.open("ab") as output, log.open("rb") as said:
            said.seek(0, os.SEEK_END)
            yield output, said
    finally:
        files.write(log, privacy.redact(logs.decoded(log.read_bytes())))


def _attempt(profile: Profile, jobs: list[Json], trial: Trial) -> None:
    """Run the jobs in one process, and store each row. A job that ends the process gets one too."""
    python, log = engines.require(profile.engine), fast.folder() / f"{trial.name}.log"
    env = workspace.NO_TELEMETRY | profile.engine.env
    env |= patching.variables(patching.plan(profile), env)
    left, begun, heard = iter(jobs), None, time.monotonic()

    def keep(job: Json, found: Json) -> None:
        row = Row(kernel=job["kernel"], tokens=job["tokens"], **privacy.redact(found))
        trial.rows.append(row)
        trial.save()
        times = f", {row.ms:.3f} ms against {row.current_ms:.3f}" if row.ms else ""
        print(f"  {row.kernel}, {row.tokens} tokens: {STATUSES[row.status]}{times}")

    with tempfile.TemporaryDirectory() as scratch, _logged(log) as (output, said):
        shutil.copytree(RUNTIME, Path(scratch, MODULE))
        files.write_json(Path(scratch, "jobs.json"), jobs)
        argv = [python, "-m", f"{MODULE}.fast.trial", "jobs.json"]
        options: Json = {"env": launch.Command(argv, env).full_env(), "cwd": scratch}
        with children.tied(argv, stdout=output, stderr=subprocess.STDOUT, **options) as process:
            pending, running = b"", True
            while running and time.monotonic() - heard < SILENCE_S:
                time.sleep(0.2)
                running = process.poll() is None
                *lines, pending = (pending + said.read()).split(b"\n")
                for found in filter(None, (logs.decoded(x).partition(MARK)[2] for x in lines)):
                    if begun:
                        keep(begun, json.loads(found))
                    begun, heard = None if begun else next(left), time.monotonic()
    last = "\n".join(logs.excerpt(log, 6))
    if begun:
        reason = "it hung" if running else last.rpartition(f"{MARK}null")[2].strip()
        keep(begun, {"status": "crashed", "reason": clip(reason, 300)})
    elif next(left, None) == jobs[0]:
        raise Failed(f"The trial of the kernels did not start:\n{last}\nThe whole log: {log}")


def _require_idle_gpu(profile: Profile) -> None:
    """Other work would take its memory, and spoil its times."""
    for used, total in engines.gpu_memory(profile.engine):
        if used > total / 4:
            cure = "Stop what holds it, such as a server: dsv4lab server down"
            raise Failed(
                f"The trial needs the GPU to itself, and {bytes_label(used)} are in use. {cure}"
            )


def _ask_the_canary(profile: Profile, trial: Trial) -> None:
    """Ask it in a run of its own, since it is another model on other patches."""
    trial.canary = None  # or a trial that has failed it would not be built
    trial.save()
    switched = profiles.change(profile, {"patches.kernels": trial.name, "canary.enabled": True})
    with for_command(switched, "canary", [COMMAND, profile.name], only=["canary"]) as lab:
        if fast.ID not in patching.require(canary.serving(lab).profile).built:
            raise Failed("The patches or the software changed during the trial. Run it again.")
        print(f"Asking the canary with the kernels on: {lab.run.path}")
        canary.show(lab, result := canary.examine(lab))
        lab.results.conclude(found := canary.conclude(result))
    said = [*found.warnings, *found.facts["not_covered"]]
    if found.verdict == verdicts.FAILED:
        trial.canary, said = False, found.lines
    elif found.verdict == verdicts.PASSED:
        trial.canary = True
    trial.canary_said = [as_sentence(line).to_json() for line in said]
    trial.save()


def choose(profile: Profile, again: bool = False) -> Trial:
    """Try each kernel, and then the canary. It goes on with the stored trial, unless `again`."""
    profile = profiles.change(profile, {"patches.kernels": None})
    stack = patching.stack(patching.require(profile), profile.engine)
    jobs = _jobs(profile, stack["ranks"])
    with files.writing(fast.folder()), FileLock(fast.folder() / ".lock"):
        if trial := None if again else fast.latest(stack):
            print(f"Using the trial of {trial.created[:10]}. For a new one: {COMMAND} --again")
        trial = trial or Trial(stack=stack, created=datetime.now(UTC).isoformat(), rows=[])
        while left := [job for job in jobs if (job["kernel"], job["tokens"]) not in trial.tried()]:
            if not trial.rows:  # after a crash, its memory may take a moment to come back
                _require_idle_gpu(profile)
            patching.build(profile)
            with Progress("trying the kernels"):
                _attempt(profile, left, trial)
        if trial.tiles() and not trial.canary:
            _ask_the_canary(profile, trial)
    return trial


def examine(lab: Lab) -> Trial | None:
    """Like `choose`, for a notebook. It stops the lab's server, to have the GPU to itself."""
    reason = (
        obstacle(lab.profile)
        if ProfilingSettings.of(lab.profile).kernels
        else "That is switched off."
    )
    if reason:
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
    return to_frame(rows, *COLUMNS)


def _checks(trial: Trial) -> Iterator[Check]:
    """A kernel of ours that is wrong or slow has been judged, and is off. That is no fault."""
    if not trial.rows:
        yield Check.not_offered(say("the fast kernels"), say("This vLLM has no place for any."))
    for name in dict.fromkeys(row.kernel for row in trial.rows):
        statuses = [row.status for row in trial.rows if row.kernel == name]
        planned, missing = len(fast.KERNELS[name]["sizes"]), ""
        if "failed" in statuses:
            missing = say("To try it anew, run `dsv4lab fast-kernels PROFILE --again`.")
        elif "unlike" in statuses and not trial.canary:  # the canary has run vLLM's code there
            missing = say("vLLM's own code may be wrong. Run `dsv4lab canary PROFILE`.")
        yield Check(name, planned, len(statuses) - statuses.count("failed"), missing=missing)
    name = say("the canary with the kernels on")
    if trial.tiles() and trial.canary is None:
        yield Check.not_made(name, say("Run this again, which asks only the canary."))
    elif trial.tiles():
        yield Check.fact(name, bool(trial.canary))


def conclude(trial: Trial) -> Conclusion:
    """Say which kernels are on from now. It fails only if the canary did."""
    on, tried = trial.tiles(), {row.kernel for row in trial.rows}
    counts: Json = {"count": len(on), "tried": len(tried), "gpu": trial.stack["gpu"]}
    of_canary = list(map(from_json, trial.canary_said))
    found = Conclusion([], checks=list(_checks(trial)))
    if not on:
        found.lines.append(say("None of {tried} kernels was right and faster on {gpu}.", **counts))
    elif trial.canary:
        found.lines.append(
            say(
                "{count} of {tried} kernels are right and faster on {gpu}, and the canary passes.",
                **counts,
            )
        )
        found.lines.append(say("New runs use them, unless patches.skip has fast_kernels."))
    elif trial.canary is None:
        found.lines.append(say("The canary has no verdict with the kernels, so all stay off."))
    else:
        found.lines += [
            say(
                "The canary fails with the kernels, so all stay off. See if it passes without them."
            ),
            *of_canary[1:],
        ]
    if trial.canary is not False:
        found.warnings += [say("{arm}: {line}", arm=say("Canary"), line=gap) for gap in of_canary]
    for row in {(r.kernel, r.status): r for r in trial.rows if r.status in WARNINGS}.values():
        text, reason = WARNINGS[row.status], clip(row.reason or "", 300)
        found.warnings.append(say(text, kernel=row.kernel, tokens=row.tokens, reason=reason))
    if trial.stack["emulated"]:
        found.warnings.append(
            say("The GPU was emulated, so these times say nothing of an AMD GPU.")
        )
    found.headlines.append(("Kernels", found.lines[0]))
    found.facts = {
        "trial": trial.name,
        "on": list(on) if trial.canary else [],
        "canary": trial.canary,
    }
    return found
