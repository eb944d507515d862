"""The command `locate`."""

from pathlib import Path
from typing import Annotated

import typer

from dsv4lab.cli import stage
from dsv4lab.cli.common import AsJson, Outputs, ProfileName, Set, answering, use_outputs
from dsv4lab.conclusion import Conclusion

app = typer.Typer()
REPLAY_HELP = "Observe these requests on the profile's own model."
NEEDLE_HELP = "Observe a needle of this length on the profile's own model, such as 32K."


@app.command()
def locate(
    name: ProfileName,
    replay: Annotated[Path | None, typer.Option(metavar="FILE", help=REPLAY_HELP)] = None,
    needle: Annotated[str | None, typer.Option(metavar="LENGTH", help=NEEDLE_HELP)] = None,
    settings: Set = None,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Name the first operator that is off. By default it asks the canary, with no download."""
    from dsv4lab.experiments import locate as locating
    from dsv4lab.lab import Lab
    from dsv4lab.server import fitting

    with answering(as_json) as answer:
        use_outputs(out)
        loaded = fitting.load(name, settings)
        planned = locating.planner(loaded, replay, needle)

        def work(lab: Lab) -> Conclusion:
            result = locating.examining.examine(lab, planned(lab))
            locating.show(lab, result)
            conclusion = locating.conclude(result)
            answer["findings"] = conclusion.facts["findings"]
            return conclusion

        answer |= stage.run(loaded, "locate", work)
