"""The command `bench`."""

from typing import Annotated

import typer
from typer import Option

from dsv4lab import profile
from dsv4lab.base.files import Json
from dsv4lab.cli import stage
from dsv4lab.cli.common import AsJson, Outputs, answering, tell, use_outputs
from dsv4lab.cli.stage import ModelName, Style, Timeout, Url, Weak
from dsv4lab.client.endpoint import connect
from dsv4lab.display import cell_text
from dsv4lab.experiments import load, rates
from dsv4lab.experiments.load.stage import MAX_REQUESTS

app = typer.Typer()
REQUESTS_HELP = "Default: 2 a stream, or the rate times the duration."
IGNORE_EOS_HELP = "Force replies to the full length. A flaw in forced text cannot be judged."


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
    ignore_eos: Annotated[bool, Option(help=IGNORE_EOS_HELP)] = False,
    thinking: bool = False,
    weak: Weak = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Measure one level of load, as `vllm bench serve` does.

    Exits 1 on a lost request or a garbled reply, and 3 if the level cannot be judged.
    """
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
        loaded = profile.change(
            stage.external("bench", url, model, timeout, thinking, weak), {"load": own}
        )
        connect(url, model, timeout_s=loaded.requests.timeout_s)
        with stage.lab_for(loaded, "load") as lab:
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
            answer |= level | stage.conclude(lab, conclusion) | conclusion.facts
            answer["warnings"] = conclusion.warnings
