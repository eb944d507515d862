"""The command `audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dsv4lab.base.files import expand
from dsv4lab.cli import stage
from dsv4lab.cli.common import AsJson, Outputs, answering, use_outputs
from dsv4lab.cli.stage import ModelName, Style, Timeout, Url, Weak
from dsv4lab.conclusion import Conclusion

app = typer.Typer()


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
    weak: Weak = False,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Look for a condition under which the server gives wrong answers.

    Exits 1 on a finding, and 3 if a check could not be judged.
    """
    from dsv4lab.experiments import audit as audits
    from dsv4lab.lab import Lab

    with answering(as_json) as answer:
        use_outputs(out)
        audit = {
            "enabled": True,
            "lengths": lengths,
            "streams": streams,
            "samples": samples,
            "output_tokens": output_tokens,
        }
        sections = {"audit": audit, "needle": {"style": style, "max_tokens": max_tokens}}
        loaded = stage.external("audit", url, model, timeout, thinking, weak, sections)
        stored = audits.replay.load(expand(replay)) if replay else None

        def work(lab: Lab) -> Conclusion:
            if stored:
                conclusion = audits.replay.run(lab, stored)
            else:
                print(*audits.cost(lab), sep="\n")
                result = audits.examine(lab)
                audits.show(lab, result)
                conclusion = audits.conclude(result)
            answer.update(conclusion.facts)
            return conclusion

        answer |= stage.run(loaded, "audit", work)
