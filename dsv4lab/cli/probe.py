"""Commands that run one experiment without its notebook, and store it as a run."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dsv4lab import display, pipeline, profile
from dsv4lab.cli.common import AsJson, Outputs, ProfileName, Set, answering, tell, use_outputs
from dsv4lab.client.endpoint import connect
from dsv4lab.conclusion import Conclusion
from dsv4lab.display import cell_text
from dsv4lab.errors import BadInput
from dsv4lab.experiments import audit as audits
from dsv4lab.experiments import canary as canaries
from dsv4lab.experiments import load, rates, stats
from dsv4lab.experiments import needle as needles
from dsv4lab.files import Json, expand
from dsv4lab.frames import to_rows
from dsv4lab.lab import Lab, for_command
from dsv4lab.profile import Profile
from dsv4lab.profile.schema import MAX_REQUESTS
from dsv4lab.server import engines, fitting

app = typer.Typer()
REQUESTS_HELP = "Default: 2 a stream, or the rate times the duration."
Url = Annotated[str, Option(help="The server, with or without /v1.")]
ModelName = Annotated[str | None, Option(help="By default, the first that /v1/models lists.")]
Timeout = Annotated[str, Option(help="For one request, such as 90 or 10min.")]
Style = Annotated[str, Option(help="chat or completion.")]


@contextlib.contextmanager
def _lab(loaded: Profile, stage: str, **facts: object) -> Iterator[Lab]:
    with for_command(loaded, stage, sys.argv[1:], **facts) as lab:
        yield lab
    print(f"Stored in {lab.run.path}")


def _conclude(lab: Lab, conclusion: Conclusion) -> Json:
    print(*display.conclusion_lines(lab.results.conclude(conclusion)), sep="\n")
    served = {"model": model} if (model := lab.run.read().get("served_model")) else {}
    return {"ok": conclusion.passed, "run": str(lab.run.path), **served}


def _external(name: str, url: str, model: str | None, timeout: str, thinking: bool) -> Profile:
    """The profile of a command that asks someone else's server."""
    server = {"model": {"served_name": model}, "engine": {"kind": "external", "url": url}}
    requests = {"timeout_s": timeout, "thinking": thinking}
    return profile.from_json({"name": name, "requests": requests, **server}, f"dsv4lab {name}")


@app.command()
def canary(
    name: ProfileName, settings: Set = None, out: Outputs = None, as_json: AsJson = False
) -> None:
    """Check that the profile's stack computes DeepSeek-V4 correctly. It needs no download."""
    with answering(as_json) as answer:
        use_outputs(out)
        loaded = fitting.load(name, [*(settings or ()), "canary.enabled=true"])
        if reason := canaries.skip_reason(loaded):
            raise BadInput(f"{reason} To try it without an AMD GPU, use scripts/rehearse.sh.")
        pipeline.validate([loaded])
        if not engines.in_container(loaded.engine):
            engines.require(loaded.engine)
        with _lab(loaded, "canary", only=["canary"]) as lab:
            result = canaries.examine(lab)
            canaries.show(lab, result)
            conclusion = canaries.conclude(result)
            answer |= _conclude(lab, conclusion) | conclusion.facts


@app.command()
def needle(
    url: Url,
    lengths: Annotated[str, Option(help="Prompt tokens, such as 2K,8K.")] = "2K,8K",
    depths: Annotated[str, Option(help="From 0, the start, to 1.")] = "0,0.5,1",
    repeats: int = 1,
    timeout: Timeout = "1h",
    model: ModelName = None,
    style: Style = "chat",
    task: Annotated[str, Option(help="single, multi_key or multi_value.")] = "single",
    language: Annotated[str, Option(help="en or zh.")] = "en",
    text: Annotated[Path | None, Option(help="A file of your own to use as filler.")] = None,
    seed: Annotated[int | None, Option(help="By default, a fresh one.")] = None,
    max_tokens: Annotated[str, Option(help="Room for the answer.")] = "64",
    thinking: bool = False,
    compare_cached: Annotated[bool, Option(help="Ask one prompt a cell twice.")] = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Hide keys in long prompts and ask for them back. Exits 1 unless every trial passes."""
    with answering(as_json) as answer:
        use_outputs(out)
        own: Json = {"lengths": lengths, "depths": depths, "repeats": repeats, "seed": seed}
        own |= {"style": style, "task": task, "language": language, "text": text}
        own |= {"max_tokens": max_tokens, "compare_cached": compare_cached, "pass_mark": 1}
        loaded = profile.change(_external("needle", url, model, timeout, thinking), {"needle": own})
        needles.filler_of(loaded.needle, 0)  # a mistake is reported before a run is made
        server = connect(url, model, timeout_s=loaded.requests.timeout_s)
        needles.check_lengths(loaded.needle.lengths, server.max_model_len)
        with _lab(loaded, "needle") as lab:
            trials = needles.grid(lab)
            needles.show(lab, trials)
            answer |= _conclude(lab, needles.conclude(trials, 1))
            print(f"Heatmap: {lab.results.folder / 'figure-heatmap.png'}")
        cells = to_rows(stats.rates(trials, by=["target_tokens", "depth"]))
        answer |= {"ok": stats.Cell(trials).clean(), "trials": trials, "cells": cells}


@app.command()
def audit(
    url: Url,
    lengths: Annotated[str, Option(help="Prompt tokens, such as 2K,8K.")] = "2K,8K",
    streams: int = 32,
    output_tokens: Annotated[str, Option(help="Of the long answer.")] = "6000",
    samples: Annotated[int, Option(help="Short sampled answers.")] = 240,
    replay: Annotated[Path | None, Option(help="Send only a finding's stored request.")] = None,
    timeout: Timeout = "1h",
    model: ModelName = None,
    style: Style = "chat",
    max_tokens: Annotated[str, Option(help="Room for a needle's answer.")] = "64",
    thinking: bool = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Look for a condition under which the server gives wrong answers. Exits 1 on a finding."""
    with answering(as_json) as answer:
        use_outputs(out)
        own: Json = {"lengths": lengths, "streams": streams, "samples": samples}
        own |= {"output_tokens": output_tokens, "enabled": True}
        changes = {"audit": own, "needle": {"style": style, "max_tokens": max_tokens}}
        loaded = profile.change(_external("audit", url, model, timeout, thinking), changes)
        stored = replay and audits.replay.load(expand(replay))
        connect(url, model, timeout_s=loaded.requests.timeout_s)
        with _lab(loaded, "audit") as lab:
            if stored:
                conclusion = audits.replay.run(lab, stored)
            else:
                print(*audits.cost(lab), sep="\n")
                audits.show(lab, result := audits.examine(lab))
                conclusion = audits.conclude(result)
            answer |= _conclude(lab, conclusion) | conclusion.facts


@app.command()
def bench(
    url: Url,
    streams: Annotated[int | None, Option(help="Default: 8.")] = None,
    requests: Annotated[int | None, Option(min=1, max=MAX_REQUESTS, help=REQUESTS_HELP)] = None,
    rate: Annotated[float | None, Option(help="Requests a second, in place of streams.")] = None,
    arrivals: Annotated[str, Option(help="poisson or constant.")] = "poisson",
    duration: Annotated[str, Option(help="Of the arrivals at a rate.")] = "30s",
    goodput: Annotated[list[str] | None, Option(help="Targets in ms: ttft:500,tpot:50.")] = None,
    search: Annotated[bool, Option("--search", help="For the highest rate within them.")] = False,
    good_share: Annotated[str, Option(help="Of requests that must be within them.")] = "90%",
    output_tokens: str = "256",
    prompt_words: int = 400,
    timeout: Timeout = "1h",
    model: ModelName = None,
    style: Style = "chat",
    temperature: float = 1.0,
    top_p: float = 0.95,
    ignore_eos: Annotated[bool, Option(help="Make every answer the full length.")] = True,
    thinking: bool = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Measure one level of load, as `vllm bench serve` does. Exits 1 on a failed or bad reply."""
    with answering(as_json) as answer:
        use_outputs(out)
        own: Json = {"style": style, "ignore_eos": ignore_eos, "goodput": goodput}
        own |= {"prompt_words": prompt_words, "output_tokens": output_tokens}
        own |= {"temperature": temperature, "top_p": top_p, "good_share": good_share}
        own |= {"rates": rate, "arrivals": arrivals, "search_rate": search}
        own["duration_s"] = requests / rate if requests and rate and rate > 0 else duration
        if not (at_a_rate := search or rate is not None):
            own["streams"] = 8 if streams is None else streams
        elif streams:
            print("Warning: requests at a rate are never held back, so --streams does nothing.")
        if search and requests and rate is None:
            print("Warning: a search goes by --duration, so --requests does nothing.")
        loaded = profile.change(_external("bench", url, model, timeout, thinking), {"load": own})
        connect(url, model, timeout_s=loaded.requests.timeout_s)
        with _lab(loaded, "load") as lab:
            quiet = lab.target(observe=lambda *_: None)
            if search:
                levels = rates.search(lab)
                rates.show(lab, levels)
            elif rate:
                levels = [rates.level(quiet, rate, requests=requests)]
            else:
                levels = [load.level(quiet, own["streams"], requests=requests)]
            conclusion = rates.conclude(levels, loaded) if at_a_rate else load.conclude(levels)
            level = rates.highest(levels, loaded) or levels[-1] if search else levels[0]
            if not search:  # no DataFrame is made: pandas would double the client's memory
                (row,) = load.figures(levels, rates.COLUMNS if rate else load.COLUMNS)
                lab.table("levels", "Levels", [row])
                lab.table("server", "From the server", load.figures(levels, load.SERVER))
                tell(as_json, *(f"{name:22}{cell_text(name, v)}" for name, v in row.items()))
            answer |= level | _conclude(lab, conclusion) | conclusion.facts
            answer["warnings"] = conclusion.warnings
