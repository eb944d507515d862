"""Checks and times each kernel at each size, in the engine's interpreter.

The work on the GPU is patches/runtime/fast/trial.py. It gets a list of jobs, and prints two lines
for each: one as it begins, and one with the result.

    dsv4lab trial: null
    dsv4lab trial: {"status": "on", "current_ms": 2.0, "ms": 0.5, ...}

So if a kernel crashes or hangs, we know which it was. A new process then does the other jobs.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import TypedDict

from dsv4lab import workspace
from dsv4lab.base import children, files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.conclusion import bytes_label, clip
from dsv4lab.errors import Failed
from dsv4lab.experiments.fast_kernels.summary import STATUS_LABELS
from dsv4lab.patches import RUNTIME, fast, tryouts
from dsv4lab.patches.tryouts import Row, Tile, Tryout
from dsv4lab.profile import Profile
from dsv4lab.server import engines, patching
from dsv4lab.server.command import Command
from dsv4lab.tools.diagnosis import logs

MARK = "dsv4lab trial: "  # comes before each message that the process writes for us
SILENCE_S = 1800  # for one kernel at one size. AITER may first compile its own
PACKAGE = "dsv4lab_runtime"  # the name under which the process imports patches/runtime/


class Job(TypedDict):
    """One kernel at one size, as the process reads it."""

    kernel: str
    tokens: int
    tiles: list[Tile]
    file: str
    target: str
    launcher: str
    ranks: int
    mark: str


def try_the_rest(profile: Profile, tryout: Tryout) -> None:
    """Try each kernel and size that the tryout has no row for, and store each row as it comes."""
    jobs = _untried(_jobs(profile, tryout.stack["ranks"]), tryout)
    if not jobs:
        return
    if not tryout.rows:  # after a crash, the GPU's memory may take a moment to come back
        _require_idle_gpu(profile)
    patching.build(profile)
    with Progress("trying the kernels", total=len(jobs)) as progress:
        while jobs:
            _Attempt(jobs, tryout, progress).run(profile)
            jobs = _untried(jobs, tryout)


def _jobs(profile: Profile, ranks: int) -> list[Job]:
    site = fast.Site(patching.require(profile).patched_source())
    return [
        Job(
            kernel=name,
            tokens=tokens,
            tiles=fast.KERNELS[name]["tiles"],
            file=hook.file,
            target=hook.target,
            launcher=hook.launcher,
            ranks=ranks,
            mark=MARK,
        )
        for name, hook in site.hooks().items()
        for tokens in fast.KERNELS[name]["sizes"]
    ]


def _untried(jobs: list[Job], tryout: Tryout) -> list[Job]:
    return [job for job in jobs if not tryout.has_tried(job["kernel"], job["tokens"])]


def _require_idle_gpu(profile: Profile) -> None:
    """Other work would take the GPU's memory, and spoil the times."""
    for used, total in engines.gpu_memory(profile.engine):
        if used > total / 4:
            cure = "Stop what holds it, such as a server: dsv4lab server down"
            raise Failed(
                f"The trial needs the GPU to itself, and {bytes_label(used)} are in use. {cure}"
            )


class _Attempt:
    """One process, which works through the jobs until they are done or one of them ends it."""

    def __init__(self, jobs: list[Job], tryout: Tryout, progress: Progress) -> None:
        self.jobs = jobs
        self.tryout = tryout
        self.progress = progress
        self.num_begun = 0
        self.current: Job | None = None  # it has begun, and has no result yet
        self.last_heard = time.monotonic()

    def run(self, profile: Profile) -> None:
        log = tryouts.folder() / f"{self.tryout.name}.log"
        argv = [engines.require(profile.engine), "-m", f"{PACKAGE}.fast.trial", "jobs.json"]
        env = workspace.NO_TELEMETRY | profile.engine.env
        env |= patching.variables(patching.plan(profile), env)
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(RUNTIME, Path(scratch, PACKAGE))
            files.write_json(Path(scratch, "jobs.json"), self.jobs)
            exit_status = children.run_logged(
                argv,
                log,
                env=Command(argv, env).full_env(),
                cwd=scratch,
                on_line=self._read,
                should_stop=lambda: time.monotonic() - self.last_heard > SILENCE_S,
            )
        last_lines = "\n".join(logs.excerpt(log, 6))
        if not self.num_begun:
            raise Failed(
                f"The trial of the kernels did not start:\n{last_lines}\nThe whole log: {log}"
            )
        if self.current:
            last_words = last_lines.rpartition(f"{MARK}null")[2].strip()
            reason = "it hung" if exit_status is None else clip(last_words, 300)
            self._keep(self.current, {"status": "crashed", "reason": reason})

    def _read(self, line: str) -> None:
        message = line.partition(MARK)[2]
        if not message:
            return
        self.last_heard = time.monotonic()
        if self.current:
            self._keep(self.current, json.loads(message))
            self.current = None
        else:
            self.current = self.jobs[self.num_begun]
            self.num_begun += 1

    def _keep(self, job: Job, result: Json) -> None:
        row = Row(kernel=job["kernel"], tokens=job["tokens"], **privacy.redact(result))
        self.tryout.rows.append(row)
        self.tryout.save()
        line = f"  {row.kernel}, {row.tokens} tokens: {STATUS_LABELS[row.status]}"
        if row.ms:
            line += f", {row.ms:.3f} ms against {row.current_ms:.3f}"
        self.progress.write(line)
        self.progress.advance()
