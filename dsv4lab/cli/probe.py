"""Commands that put questions to any server."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dsv4lab.cli.common import AsJson, ModelName, Outputs, Url, answering, tell, use_outputs

app = typer.Typer()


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
    from dsv4lab.lab import Lab
    from dsv4lab.probes import endpoint
    from dsv4lab.probes import needle as probe
    from dsv4lab.runs import Run
    from dsv4lab.studies import recall
    from dsv4lab.views import inline
    from dsv4lab.views.exhibits import Exhibits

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

        run = Run.create(loaded)
        with run.staging("needle") as state:
            target = Lab(run, loaded, "needle").target(
                observe=lambda r, _: print(inline.trial_line(r))
            )
            trials = probe.grid(target, loaded.needle)
            exhibits, conclusion = Exhibits(run, "needle"), recall.conclude(trials, 1)
            exhibits.trials("trials", "Every trial", recall.listing(recall.cold(trials)), "depth")
            exhibits.table("cached", "Cold against cached", recall.cached_pairs(trials))
            tell(as_json, inline.conclusion_lines(exhibits.conclude(conclusion)))
            state |= {"status": "passed" if conclusion.passed else "failed"}
        print(f"Stored in {run.path}")
        answer |= {
            "ok": all(trial["outcome"] == "pass" for trial in trials),
            "run": str(run.path),
            "trials": trials,
            "cells": recall.rates(trials, "target_tokens", "depth"),
        }
