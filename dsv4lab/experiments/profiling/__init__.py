"""Captures a prefill and a decode through vLLM's own profiler, and shows where their time goes.

The server is started again with the profiler's flag. Its requests are never used as timings.
"""

import asyncio
import contextlib
import functools
import itertools
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, cast

import aiohttp

from dsv4lab import display
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply, hit_cache
from dsv4lab.conclusion import Conclusion, percent, say
from dsv4lab.display import Figure
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import fast_kernels, needle, prefill
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.lab import Lab
from dsv4lab.patches.fast import Trial
from dsv4lab.runs import Run, run_folder
from dsv4lab.runs.records import Request
from dsv4lab.server import engines, patching
from dsv4lab.tools import deploy
from dsv4lab.verdicts import Check

if TYPE_CHECKING:  # it needs numpy, which most stages do not
    from dsv4lab.tools.traces import Trace

Traces = dict[str, "Trace"]  # by phase
PHASES = ("prefill", "decode")
MOST_TOKENS_A_STEP = 8  # with speculation
SPARE_TOKENS = 256  # that a decode may write while the profiler starts and stops
CONFIG = {
    "profiler": "torch",
    "torch_profiler_with_stack": True,
    "torch_profiler_record_shapes": True,
    "torch_profiler_dump_cuda_time_total": False,
    "ignore_frontend": True,
}


def profiled(lab: Lab) -> Lab:
    """This lab with a server that can be profiled. It writes beside where it runs."""
    in_container = engines.in_container(lab.profile.engine)
    folder = f"{deploy.CRASH_DUMPS}/traces" if in_container else "traces"
    return lab.at({"engine.flags.profiler-config": CONFIG | {"torch_profiler_dir": folder}})


def _written(lab: Lab) -> set[Path]:
    if engines.in_container(lab.profile.engine):
        home = deploy.launch_folder(lab.profile) / "crash-dumps"
    else:
        home = lab.server().folder
    return {path for path in (home / "traces").rglob("*") if ".trace.json" in path.name}


def _switch(endpoint: Endpoint, route: str) -> None:
    """Start or stop the profiler. Stopping returns when the trace is written."""
    import httpx2

    try:
        endpoint.http.post(f"{endpoint.url}/{route}", timeout=endpoint.timeout_s).raise_for_status()
    except httpx2.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise Failed(f"The server's /{route} failed: {cause}. Its log may say why.") from None


def _prefill(lab: Lab, prompt: str) -> Json:
    endpoint, tokens = lab.endpoint, _tokens(lab)
    question = {"target_tokens": tokens, "unprofiled": endpoint.start}
    unprofiled_s = prefill.cold(lab, question, kind="warmup")["ttft_s"]
    _switch(endpoint, "start_profile")
    (reply,) = stream.ask(endpoint, [prompt], NeedleSettings.of(lab.profile).style, max_tokens=1)
    if not reply.failure:
        _switch(endpoint, "stop_profile")
    return reply.record("done") | {"unprofiled_s": unprofiled_s}


def _decode(lab: Lab, prompt: str) -> Json:
    """Keep the streams writing: some steps to warm up, as many to time, and as many to profile."""
    endpoint, settings, style = (
        lab.endpoint,
        ProfilingSettings.of(lab.profile),
        NeedleSettings.of(lab.profile).style,
    )
    options = {"max_tokens": _room(lab), "ignore_eos": True, "temperature": 1}
    payload = stream.encode(endpoint, prompt, style, **options)
    chunks: list[list[float]] = [[] for _ in range(settings.streams)]  # when each one came

    async def read(client: aiohttp.ClientSession, index: int) -> None:
        url, headers = endpoint.url + stream.PATHS[style], {"Content-Type": "application/json"}
        async with client.post(url, data=payload, headers=headers, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data:"):
                    chunks[index].append(time.perf_counter())

    async def steps(readers: list[asyncio.Task[None]]) -> float:
        """Wait until every stream has made the steps, and return the median seconds of one."""
        wanted = [len(times) + settings.decode_steps for times in chunks]
        while any(len(times) < count for times, count in zip(chunks, wanted, strict=True)):
            for ended in (reader for reader in readers if reader.done()):
                raise ended.exception() or aiohttp.ClientError("a stream ended too early")
            await asyncio.sleep(0.001)
        return median(b - a for a, b in itertools.pairwise(chunks[0][-settings.decode_steps :]))

    async def work() -> float:
        async with stream.session(endpoint) as client:
            readers = [asyncio.create_task(read(client, n)) for n in range(settings.streams)]
            try:
                await steps(readers)
                step_s = await steps(readers)
                await asyncio.to_thread(_switch, endpoint, "start_profile")
                try:
                    await steps(readers)
                finally:
                    await asyncio.to_thread(_switch, endpoint, "stop_profile")
                return step_s
            finally:
                for reader in readers:
                    reader.cancel()
                await asyncio.gather(*readers, return_exceptions=True)

    try:
        return Reply(status=200).record("done") | {"unprofiled_step_s": stream.run(work)}
    except (aiohttp.ClientError, OSError) as error:
        return Reply(failure="error", error=str(error) or type(error).__name__).record()


def _room(lab: Lab) -> int:
    wanted = 3 * ProfilingSettings.of(lab.profile).decode_steps * MOST_TOKENS_A_STEP + SPARE_TOKENS
    return min(wanted, (lab.backend.max_model_len or 2 * wanted) // 2)


def _tokens(lab: Lab) -> int:
    return needle.fitting(lab, ProfilingSettings.of(lab.profile).tokens, _room(lab))


def capture(lab: Lab) -> dict[str, Json]:
    """Profile both phases after a warm-up, and return their records. The run keeps the traces."""
    lab, settings = profiled(lab), ProfilingSettings.of(lab.profile)
    if settings.streams > (most := lab.profile.engine.flags.get("max-num-seqs", settings.streams)):
        raise BadInput(f"profiling.streams is over max-num-seqs, so only {most} could decode.")
    prompt = functools.cache(lambda: prefill.fresh_prompt(lab, _tokens(lab)))  # cached for decode

    def request(work: Callable[[Lab, str], Json], phase: str, endpoint: Endpoint) -> Json:
        prefill.warm_up(lab, _tokens(lab))
        print(f"Profiling the {phase}. Writing its trace can take a minute.")
        before, kept = _written(lab), f"traces/{phase}-{uuid.uuid4().hex[:6]}"
        if (record := work(lab, prompt()))["error"]:
            return record
        if not (new := _written(lab) - before):
            raise Failed("The profiler wrote no trace. The server's log may say why.")
        with files.writing(lab.run.path / kept):
            (lab.run.path / kept).mkdir(parents=True)
            for path in new:
                shutil.copyfile(path, lab.run.path / kept / path.name)
                with contextlib.suppress(OSError):  # a container's file is not ours
                    path.unlink()
        return record | {"trace": kept}

    def is_kept(record: Json) -> bool:
        return "trace" in record and (lab.run.path / record["trace"]).is_dir()

    records = {}
    for phase, work in zip(PHASES, (_prefill, _decode), strict=True):
        question: Json = {"phase": phase, "target_tokens": settings.tokens}
        if phase == "decode":
            question |= settings.model_dump(include={"decode_steps", "streams"})
        asking = functools.partial(request, work, phase)
        records[phase] = lab.measure("profiled", question, asking, valid=is_kept)
        if error := records[phase]["error"]:
            raise Failed(f"The {phase} to be profiled got no answer: {error}")
    return records


def captured(run: Run) -> dict[str, Json]:
    """The run's latest record of each phase whose trace is still there."""
    kept = [r for r in run.records.of("profiled") if (run.path / r.get("trace", "?")).is_dir()]
    return {record["phase"]: record for record in kept}


def read(lab: Lab, records: dict[str, Json], run: Run | None = None) -> Traces:
    """Read each phase's trace, with the profile's own rules."""
    found = {}
    for phase, record in records.items():
        found[phase] = trace = _read(lab, (run or lab.run).path / record["trace"])
        seconds = record.get("unprofiled_s") or record.get("unprofiled_step_s", 0) * trace.steps
        trace.unprofiled_ms = 1000 * seconds or None
    return found


def _read(lab: Lab, path: Path) -> "Trace":
    from dsv4lab.tools import traces

    rules = ProfilingSettings.of(lab.profile).rules
    return traces.read(path, Path(rules) if rules else None)


def beside(lab: Lab, found: Traces) -> list[Json]:
    """Set these traces beside those of `profiling.against`, which is a run or a prefill's trace."""
    from dsv4lab.tools import traces

    if not (against := ProfilingSettings.of(lab.profile).against):
        return []
    records: dict[str, Json] = {}
    if folder := run_folder(against) or run_folder(Path(against).name):
        if not (records := captured(Run(folder))):
            raise BadInput(f"The run {folder.name} holds no trace. Run this notebook in it.")
        others = read(lab, records, Run(folder))
    else:
        others = {"prefill": _read(lab, Path(against))}
    rows, settings = [], ProfilingSettings.of(lab.profile)
    ours = {"target_tokens": settings.tokens, "streams": settings.streams}
    for phase, other in others.items():
        theirs = records.get(phase, {})
        unlike = [f"{k} {theirs[k]} \u2192 {v}" for k, v in ours.items() if theirs.get(k, v) != v]
        note = {"differs_in": ", ".join(unlike)} if unlike else {}
        rows += [{"phase": phase, **r, **note} for r in traces.side_by_side(other, found[phase])]
    return rows


@display.drawing
def figure(found: Traces) -> Figure | None:
    """Draw each phase's time by path, and its idle time."""
    drawn, panels = display.panels(len(found), 5, 3.2)
    for axes, (phase, trace) in zip(panels, found.items(), strict=True):
        paths = trace.paths()
        bars = axes.barh([r["path"] for r in paths], [r["ms"] for r in paths], color=display.BLUE)
        axes.bar_label(bars, [percent(row["share"]) for row in paths], padding=3, fontsize=8)
        axes.barh("(idle)", trace.idle_ms, color=display.GREY)
        axes.set(xlabel="ms on the GPU" if trace.on_gpu else "ms in operators")
        axes.set_title(f"{phase}, steps: {trace.steps:g}" if trace.steps else phase, fontsize=10)
        axes.margins(x=0.12)
        axes.grid(axis="y", visible=False)
        axes.invert_yaxis()
    return drawn


def show(lab: Lab, found: Traces) -> None:
    """Show the time by path and the top kernels, and keep them for the report."""
    paths = [{"phase": phase, **row} for phase, trace in found.items() for row in trace.paths()]
    tops = [{"phase": r["phase"], "path": r["path"], **k} for r in paths for k in r.pop("kernels")]
    ranks = [{"phase": p, **row} for p, trace in found.items() for row in trace.ranks]
    lab.figure("shares", "Time by path", figure(found))
    lab.table("paths", "Paths", paths)
    lab.table("kernels", "Top kernels of each path", tops, folded=True)
    lab.table("ranks", "Ranks", ranks if len(ranks) > len(found) else [])


def _lacking(lab: Lab, phase: str, record: Json, trace: "Trace") -> str:
    """What a trace lacks of the work that was asked for. Steps count only if vLLM marked any."""
    engine, wanted = lab.profile.engine, ProfilingSettings.of(lab.profile).decode_steps
    ranks = engine.flags.get("tensor-parallel-size", 1)
    is_real = not engine.install and not lab.run.read().get("machine", {}).get("emulated")
    if not trace.on_gpu and is_real and patching.amd_gpu(engines.find(engine), engine):
        return say("The trace has no kernel of the GPU. This torch may not be able to trace it.")
    if len(trace.ranks) < ranks:
        return say(
            "Only {count} of {ranks} ranks wrote a trace with kernels.",
            count=len(trace.ranks),
            ranks=ranks,
        )
    if phase == "prefill" and (trace.only_decodes or hit_cache(cast(Request, record))):
        return say("The trace holds no cold prefill. Start a new run, with no other client.")
    if phase == "decode" and trace.steps and trace.steps - trace.prefill_steps < wanted / 2:
        return say(
            "The trace holds {count:g} of {wanted} steps of decoding. Start a new run.",
            count=trace.steps - trace.prefill_steps,
            wanted=wanted,
        )
    return trace.check(phase).missing


def _check(lab: Lab, phase: str, records: dict[str, Json], found: Traces) -> Check:
    name = say("the trace of the {phase}", phase=say(phase))
    if phase not in found:
        return Check.not_made(name, say("It was not captured, or not read."))
    missing = _lacking(lab, phase, records[phase], found[phase])
    return Check.on(name, [records[phase]], judged=0 if missing else 1, missing=missing)


def conclude(
    lab: Lab, records: dict[str, Json], found: Traces, trial: Trial | None = None
) -> Conclusion:
    """Say what limits each phase, what addresses its largest path, and which kernels won."""
    checks = {phase: _check(lab, phase, records, found) for phase in PHASES}
    result, survey = Conclusion([], checks=list(checks.values())), patching.plan(lab.profile)
    for phase, trace in found.items():
        result.facts[phase] = trace.to_json()
        if checks[phase].missing:
            continue
        largest, text = trace.paths()[0], "{phase}: {line}"
        lines = list(trace.lines())
        advice = trace.advice.get(largest["path"], "") if trace.on_gpu else ""
        if built := [id for id in (survey.built if survey else ()) if id in advice]:
            lines.append(say("This server runs with: {ids}.", ids=", ".join(built)))
        lines.append(say("To open in Perfetto, in the run: {path}", path=records[phase]["trace"]))
        result.lines += [say(text, phase=say(phase), line=line) for line in lines]
        result.warnings += [say(text, phase=say(phase), line=line) for line in trace.caveats()]
        headline = say(
            "In the {phase}, the largest share of the time goes to {path}: {share:.0%}.",
            phase=say(phase),
            path=largest["path"],
            share=largest["share"],
        )
        result.headlines.append(("Time", headline))
    if lab.run.read().get("machine", {}).get("emulated"):
        result.warnings.append(
            say("AITER was emulated, so these shares say nothing of an AMD GPU.")
        )
    if trial:
        kernels = fast_kernels.conclude(trial)
        result.lines += kernels.lines
        result.checks += kernels.checks
        result.warnings += kernels.warnings
        result.headlines += kernels.headlines
        result.facts["kernels"] = kernels.facts
    return result
