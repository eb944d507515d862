"""The command `needle`."""

import functools
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dsv4lab.cli import stage
from dsv4lab.cli.common import AsJson, Outputs, answering, use_outputs
from dsv4lab.cli.stage import ModelName, Style, Timeout, Url, Weak
from dsv4lab.conclusion import Conclusion

app = typer.Typer()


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
    weak: Weak = False,
    compare_cached: Annotated[bool, Option(help="Ask one prompt a cell twice.")] = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Hide keys in long prompts and ask for them back. Exits 0 only if every trial passes."""
    from dsv4lab.experiments import needle as needles
    from dsv4lab.experiments.needle.asking import ask_planned
    from dsv4lab.experiments.needle.exhibits import pass_rates
    from dsv4lab.experiments.needle.stage import NeedleSettings
    from dsv4lab.lab import Lab

    with answering(as_json) as answer:
        use_outputs(out)
        section = {
            "lengths": lengths,
            "depths": depths,
            "repeats": repeats,
            "seed": seed,
            "style": style,
            "task": task,
            "language": language,
            "text": text,
            "max_tokens": max_tokens,
            "compare_cached": compare_cached,
        }
        loaded = stage.external("needle", url, model, timeout, thinking, weak, {"needle": section})
        settings = NeedleSettings.of(loaded)
        needles.filler_of(settings, 0)  # a mistake is reported before a run is made

        def work(lab: Lab) -> Conclusion:
            trials = ask_planned(lab)
            needles.show(lab, trials)
            print(f"Heatmap: {lab.results.folder / 'figure-heatmap.png'}")
            answer["trials"] = trials
            answer["cells"] = pass_rates(trials, "target_tokens", "depth")
            return needles.conclude(trials)

        check_limit = functools.partial(needles.check_lengths, settings.lengths)
        answer |= stage.run(loaded, "needle", work, check_limit)
