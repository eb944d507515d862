"""Starts a server with the profiler, and moves each phase's trace into the run."""

import contextlib
import functools
import shutil
import uuid
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import prefill
from dsv4lab.experiments.profiling import phases
from dsv4lab.experiments.profiling.records import DECODE, PREFILL, ByPhase, has_its_trace
from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.lab import Lab
from dsv4lab.server import launcher

CONFIG = {
    "profiler": "torch",
    "torch_profiler_with_stack": True,
    "torch_profiler_record_shapes": True,
    "torch_profiler_dump_cuda_time_total": False,
    "ignore_frontend": True,
}
WORK = {PREFILL: phases.profile_prefill, DECODE: phases.profile_decode}


def capture(lab: Lab) -> ByPhase:
    """Profile both phases after a warm-up, and return their records. The run keeps the traces."""
    lab = _with_profiler(lab)
    settings = ProfilingSettings.of(lab.profile)
    most = lab.profile.engine.flags.get("max-num-seqs", settings.streams)
    if settings.streams > most:
        raise BadInput(f"profiling.streams is over max-num-seqs, so only {most} could decode.")

    @functools.cache  # the decode gets the same prompt, so its prefill is a cache hit
    def prompt() -> str:
        return prefill.fresh_prompt(lab, phases.prompt_tokens(lab))

    def request(phase: str, endpoint: Endpoint) -> Json:
        prefill.warm_up(lab, phases.prompt_tokens(lab))
        print(f"Profiling the {phase}. Writing its trace can take a minute.")
        before = _trace_files(lab)
        record = WORK[phase](lab, prompt())
        if record["error"]:
            return record
        return record | {"trace": _keep(lab, phase, _trace_files(lab) - before)}

    records = {}
    for phase in WORK:
        question: Json = {"phase": phase, "target_tokens": settings.tokens}
        if phase == DECODE:
            question |= settings.model_dump(include={"decode_steps", "streams"})
        records[phase] = lab.measure(
            "profiled",
            question,
            functools.partial(request, phase),
            valid=functools.partial(has_its_trace, lab.run),
        )
        if error := records[phase]["error"]:
            raise Failed(f"The {phase} to be profiled got no answer: {error}")
    return records


def _with_profiler(lab: Lab) -> Lab:
    """This lab with a server that can be profiled."""
    folder = launcher.load_ours(lab.profile).traces_flag()
    return lab.at({"engine.flags.profiler-config": CONFIG | {"torch_profiler_dir": folder}})


def _trace_files(lab: Lab) -> set[Path]:
    """The traces that lie where the server writes them."""
    folder = launcher.load_ours(lab.profile).traces_folder(lab.server())
    return set(folder.rglob("*.trace.json*"))


def _keep(lab: Lab, phase: str, paths: set[Path]) -> str:
    """Move the files of a trace into a new folder of the run, and return that folder's name."""
    if not paths:
        raise Failed("The profiler wrote no trace. The server's log may say why.")
    name = f"traces/{phase}-{uuid.uuid4().hex[:6]}"
    folder = lab.run.path / name
    with files.writing(folder):
        folder.mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, folder / path.name)
            with contextlib.suppress(OSError):  # a container's file is not ours
                path.unlink()
    return name
