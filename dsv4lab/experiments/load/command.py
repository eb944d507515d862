"""The command `bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dsv4lab.base.files import Json
from dsv4lab.cli import stage
from dsv4lab.cli.common import AsJson, Outputs, answering, tell, use_outputs
from dsv4lab.cli.stage import ModelName, Style, Timeout, Url, Weak
from dsv4lab.conclusion import Conclusion
from dsv4lab.display import cell_text
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from dsv4lab.experiments.load import Level
    from dsv4lab.lab import Lab

app = typer.Typer()
REQUESTS_HELP = "Default: 2 a stream, or the rate times the duration."
IGNORE_EOS_HELP = "Force replies to the full length. A flaw in forced text cannot be judged."


@app.command()
def bench(
    url: Url,
    streams: Annotated[int | None, Option(help="Default: 8.")] = None,
    requests: Annotated[int | None, Option(min=1, help=REQUESTS_HELP)] = None,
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
    ignore_eos: Annotated[bool, Option(help=IGNORE_EOS_HELP)] = False,
    thinking: bool = False,
    weak: Weak = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Measure one level of load, as `vllm bench serve` does.

    Exits 1 on a lost request or a garbled reply, and 3 if the level cannot be judged.
    """
    from dsv4lab.experiments import load, rates
    from dsv4lab.experiments.load.stage import MAX_REQUESTS

    with answering(as_json) as answer:
        use_outputs(out)
        if requests and requests > MAX_REQUESTS:
            raise BadInput(f"--requests is over the limit of {MAX_REQUESTS:,}.")
        is_at_a_rate = search or rate is not None
        if is_at_a_rate and streams:
            print("Warning: requests at a rate are never held back, so --streams does nothing.")
        if search and requests and rate is None:
            print("Warning: a search goes by --duration, so --requests does nothing.")
        section: Json = {
            "style": style,
            "ignore_eos": ignore_eos,
            "goodput": goodput,
            "prompt_words": prompt_words,
            "output_tokens": output_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "good_share": good_share,
            "rates": rate,
            "arrivals": arrivals,
            "search_rate": search,
            "duration_s": duration,
        }
        if requests and rate and rate > 0:
            section["duration_s"] = requests / rate
        if not is_at_a_rate:
            section["streams"] = 8 if streams is None else streams
        loaded = stage.external("bench", url, model, timeout, thinking, weak, {"load": section})

        def work(lab: Lab) -> Conclusion:
            if search:
                levels = rates.search(lab)
                rates.show(lab, levels)
                level = rates.highest(levels, loaded) or levels[-1]
            else:
                level = _one_level(lab, rate, requests, as_json)
                levels = [level]
            conclusion = rates.conclude(levels, loaded) if is_at_a_rate else load.conclude(levels)
            answer.update({**level, **conclusion.facts}, warnings=conclusion.warnings)
            return conclusion

        answer |= stage.run(loaded, "load", work)


def _one_level(lab: Lab, rate: float | None, requests: int | None, as_json: bool) -> Level:
    """Measure and show a level. No DataFrame is made: pandas would double the client's memory."""
    from dsv4lab.experiments import load, rates
    from dsv4lab.experiments.load.stage import LoadSettings

    quiet = lab.target(observe=lambda *_: None)
    if rate:
        level = rates.level(quiet, rate, requests=requests)
    else:
        level = load.level(quiet, LoadSettings.of(lab.profile).streams[0], requests=requests)
    (row,) = load.reading.table_rows([level], rates.COLUMNS if rate else load.COLUMNS)
    lab.table("levels", "Levels", [row])
    lab.table("server", "From the server", load.reading.table_rows([level], load.SERVER))
    tell(as_json, *(f"{name:22}{cell_text(name, value)}" for name, value in row.items()))
    return level
