"""The command that tries the Triton kernels."""

from typing import Annotated

import typer

from dsv4lab import display
from dsv4lab.cli.common import (
    AsJson,
    Outputs,
    ProfileName,
    Set,
    answering,
    judged,
    tell,
    use_outputs,
)
from dsv4lab.errors import BadInput

app = typer.Typer()


@app.command("fast-kernels")
def kernels(
    name: ProfileName,
    again: Annotated[bool, typer.Option("--again", help="Though a trial is stored.")] = False,
    settings: Set = None,
    out: Outputs = None,
    as_json: AsJson = False,
) -> None:
    """Check and time our Triton kernels on this GPU, and switch on those that are faster."""
    from dsv4lab import pipeline
    from dsv4lab.experiments import fast_kernels
    from dsv4lab.patches import tryouts
    from dsv4lab.server import fitting

    with answering(as_json) as answer:
        use_outputs(out)
        loaded = fitting.load(name, settings)
        if reason := fast_kernels.obstacle(loaded):
            raise BadInput(reason)
        pipeline.validate([loaded])
        tryout = fast_kernels.choose(loaded, again)
        found = fast_kernels.conclude(tryout)
        shown = fast_kernels.table(tryout).to_string(
            index=False, na_rep="", float_format="{:.3f}".format
        )
        tell(as_json, "", shown, "", *display.conclusion_lines(found.to_json()))
        tell(as_json, f"Stored in {tryouts.path_of(tryout.name)}")
        answer |= judged(found.checks) | found.facts | {"warnings": found.warnings}
        answer["rows"] = tryout.model_dump(mode="json")["rows"]
