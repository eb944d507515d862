"""Commands that put questions to a server, and store the answers as a run."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsv4lab.cli.common import (
    AsJson,
    ModelName,
    Outputs,
    ProfileName,
    Set,
    Url,
    answering,
    tell,
    use_outputs,
)
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from dsv4lab.lab import Lab
    from dsv4lab.profile import Profile
    from dsv4lab.views.exhibits import Exhibits

app = typer.Typer()
MAX_REQUESTS = 100_000


@contextlib.contextmanager
def _stage(loaded: Profile, name: str, **facts: object) -> Iterator[tuple[Lab, Exhibits]]:
    """A run of one stage, stored like any other so that the report shows it."""
    from dsv4lab.lab import Lab
    from dsv4lab.runs import Run
    from dsv4lab.views.exhibits import Exhibits

    run = Run.create(loaded, command=shlex.join(["dsv4lab", *sys.argv[1:]]), **facts)
    with run.staging(name) as state:
        yield Lab(run, loaded, name), Exhibits(run, name)
        conclusion = Exhibits(run, name).read()["conclusion"]
        reason = " ".join(line["text"] for line in conclusion["lines"])
        state |= (
            {"status": "passed"} if conclusion["passed"] else {"status": "failed", "reason": reason}
        )
    print(f"Stored in {run.path}")


@app.command()
def canary(
    name: ProfileName, settings: Set = None, out: Outputs = None, as_json: AsJson = False
) -> None:
    """Check that the profile's stack computes DeepSeek-V4 correctly. It needs no download."""
    from dsv4lab import pipeline, provenance
    from dsv4lab.serving import engines, fitting
    from dsv4lab.stages import STAGES
    from dsv4lab.studies import canary as study
    from dsv4lab.views import canary_figure, inline

    with answering(as_json) as answer:
        use_outputs(out)
        loaded = fitting.load(name, [*(settings or ()), "canary.enabled=true"])
        if reason := STAGES["canary"].skip_reason(loaded):
            raise BadInput(f"{reason} To try it without an AMD GPU, use scripts/rehearse.sh.")
        pipeline.validate([loaded])
        if loaded.engine.launcher == "native":
            engines.require(loaded.engine)
        with _stage(loaded, "canary", only=["canary"]) as (lab, exhibits):
            result = study.examine(lab)
            if figure := canary_figure.errors(result.records):
                source = provenance.source(lab.run, "canary")
                exhibits.figure("errors", "Distance from the reference", figure, source)
            exhibits.table("checks", "Checks", study.table(result))
            exhibits.table("needles", "Every needle", study.listing(result), folded=True)
            tell(as_json, inline.conclusion_lines(exhibits.conclude(study.conclude(result))))
        answer |= study.summary(result) | {"run": str(lab.run.path)}


@app.command()
def needle(
    url: Url,
    lengths: Annotated[str, typer.Option(help="Prompt tokens, such as 2K,8K.")] = "2K,8K",
    depths: Annotated[str, typer.Option(help="From 0, the start, to 1.")] = "0,0.5,1",
    repeats: int = 1,
    timeout: Annotated[str, typer.Option(help="For one request, such as 90 or 10min.")] = "1h",
    model: ModelName = None,
    style: Annotated[str, typer.Option(help="chat or completion.")] = "chat",
    task: Annotated[str, typer.Option(help="single, multi_key or multi_value.")] = "single",
    language: Annotated[str, typer.Option(help="en or zh.")] = "en",
    text: Annotated[Path | None, typer.Option(help="A file of your own to use as filler.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default, a fresh one.")] = None,
    max_tokens: Annotated[str, typer.Option(help="Room for the answer.")] = "64",
    thinking: bool = False,
    compare_cached: Annotated[bool, typer.Option(help="Ask one prompt a cell twice.")] = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Hide keys in long prompts and ask for them back. Exits 1 unless every trial passes."""
    from dsv4lab import profile
    from dsv4lab.probes import endpoint
    from dsv4lab.probes import needle as probe
    from dsv4lab.studies import recall
    from dsv4lab.views import inline

    with answering(as_json) as answer:
        use_outputs(out)
        grid = {"lengths": lengths, "depths": depths, "repeats": repeats, "seed": seed}
        wording = {"style": style, "task": task, "language": language, "text": text}
        options = {"max_tokens": max_tokens, "compare_cached": compare_cached, "pass_mark": 1}
        settings = {
            "name": "needle",
            "model": {"served_name": model},
            "engine": {"kind": "external", "url": url},
            "requests": {"timeout_s": timeout, "thinking": thinking},
            "needle": grid | wording | options,
        }
        loaded = profile.from_json(settings, "dsv4lab needle")
        probe.filler_of(loaded.needle, 0)
        server = endpoint.connect(url, model, timeout_s=loaded.requests.timeout_s)
        probe.check_lengths(server, loaded.needle.lengths)

        with _stage(loaded, "needle") as (lab, exhibits):
            target = lab.target(observe=lambda record, _: print(inline.trial_line(record)))
            trials = probe.grid(target, loaded.needle)
            exhibits.trials("trials", "Every trial", recall.listing(recall.cold(trials)), "depth")
            exhibits.table("cached", "Cold against cached", recall.cached_pairs(trials))
            tell(as_json, inline.conclusion_lines(exhibits.conclude(recall.conclude(trials, 1))))
        answer |= {
            "ok": all(trial["outcome"] == "pass" for trial in trials),
            "run": str(lab.run.path),
            "trials": trials,
            "cells": recall.rates(trials, "target_tokens", "depth"),
        }


@app.command()
def bench(
    url: Url,
    streams: int = 8,
    requests: Annotated[
        int | None, typer.Option(min=1, max=MAX_REQUESTS, help="By default, two a stream.")
    ] = None,
    output_tokens: str = "256",
    prompt_words: int = 400,
    timeout: Annotated[str, typer.Option(help="For one request, such as 90 or 10min.")] = "1h",
    model: ModelName = None,
    style: Annotated[str, typer.Option(help="chat or completion.")] = "chat",
    temperature: float = 1.0,
    top_p: float = 0.95,
    ignore_eos: Annotated[bool, typer.Option(help="Make every answer the full length.")] = True,
    thinking: bool = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Measure one level of load, as `vllm bench serve` does. Exits 1 if any request fails."""
    from dsv4lab import profile
    from dsv4lab.probes import endpoint, throughput
    from dsv4lab.studies import load
    from dsv4lab.views import inline

    with answering(as_json) as answer:
        use_outputs(out)
        shape = {"streams": streams, "output_tokens": output_tokens, "prompt_words": prompt_words}
        sampling = {
            "temperature": temperature,
            "top_p": top_p,
            "ignore_eos": ignore_eos,
            "style": style,
        }
        settings = {
            "name": "bench",
            "model": {"served_name": model},
            "engine": {"kind": "external", "url": url},
            "requests": {"timeout_s": timeout, "thinking": thinking},
            "load": shape | sampling,
        }
        loaded = profile.from_json(settings, "dsv4lab bench")
        endpoint.connect(url, model, timeout_s=loaded.requests.timeout_s)
        with _stage(loaded, "load") as (lab, exhibits):
            level = throughput.level(lab.target(), loaded.load, streams, requests or 2 * streams)
            (row,) = exhibits.table("levels", "Levels", load.table([level]))
            exhibits.table("server", "From the server", load.server_table([level]))
            conclusion = load.conclude([level])
            tell(
                as_json,
                [f"{name:22}{inline.cell_text(name, value)}" for name, value in row.items()],
            )
            print(*inline.conclusion_lines(exhibits.conclude(conclusion)), sep="\n")
        answer |= level | {
            "ok": conclusion.passed,
            "warnings": conclusion.warnings,
            "run": str(lab.run.path),
        }
