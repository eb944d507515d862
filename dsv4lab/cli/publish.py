"""Commands that turn stored runs into a site, an article or a bundle."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import expand
from dsv4lab.cli.common import use_outputs
from dsv4lab.conclusion import clip
from dsv4lab.errors import BadInput
from dsv4lab.frames import columns

if TYPE_CHECKING:
    from dsv4lab.report.choice import Choice

app = typer.Typer()
RUN_HELP = "A run's folder or name, a profile for its latest run, or a published study."
RunName = Annotated[str, Argument(metavar="RUN", help=RUN_HELP)]
RunNames = Annotated[list[str] | None, Argument(metavar="[RUN]...", help=RUN_HELP)]
Outputs = Annotated[Path | None, Option("--from", help="The folder that holds runs/.")]
Language = StrEnum("Language", ["en", "zh"])


def _choice(outputs: Path | None = None) -> Choice:
    from dsv4lab.report.choice import Choice

    if outputs is not None and not (expand(outputs) / "runs").is_dir():
        raise BadInput(f"{outputs} holds no runs/ folder.")
    use_outputs(outputs)
    return Choice.stored()


@app.command()
def report(
    runs: RunNames = None,
    hide: Annotated[list[str] | None, Option(metavar="RUN", help="Leave this run out.")] = None,
    out: Annotated[Path | None, Option(help="The site's folder. By default outputs/site.")] = None,
    outputs: Outputs = None,
) -> None:
    """Build the static site, by default from every run. outputs/report.yaml keeps a choice."""
    from dsv4lab.report import site

    choice, only = _choice(outputs), None
    if runs:  # a run that is named here is shown, whatever the file hides
        choice = choice.model_copy(update={"hide": [], "runs": []})
        only = choice.chosen(hide or (), [choice.find(name) for name in runs])
    print(f"Report: {site.build(out, only, hide=hide or ())}")


@app.command()
def draft(
    runs: RunNames = None,
    language: Language = Language.en,
    out: Annotated[Path | None, Option(help="By default article.md, or article.zh.md.")] = None,
    outputs: Outputs = None,
) -> None:
    """Write a first draft of an article, by default from the runs of the latest batch."""
    from dsv4lab.report import summary
    from dsv4lab.report.article import draft as drafting
    from dsv4lab.runs import every_run

    choice = _choice(outputs)
    path = expand(out or ("article.zh.md" if language == "zh" else "article.md"))
    if path.exists():
        raise BadInput(f"{path} exists, and may hold your writing. Name another file with --out.")
    stored = [run for run in every_run() if not summary.is_empty(run)]
    batch = stored[-1].read().get("batch") if stored else None
    latest = [run for run in stored if batch and run.read().get("batch") == batch] or stored[-1:]
    if not (chosen := list(dict.fromkeys(map(choice.find, runs or ()))) or latest):
        raise BadInput("There is no run yet. To try it: dsv4lab draft published-dsw")
    files.write(path, drafting.write(chosen, language.value, path))
    print(f"Draft of {', '.join(run.name for run in chosen)}: {path}")
    print(f"Write your own words into it, and then run: dsv4lab article {path}")


@app.command()
def names(run: RunName, outputs: Outputs = None) -> None:
    """List what an article can place from a run."""
    from dsv4lab.report.article import draft as drafting
    from dsv4lab.report.article.names import Placer, Source

    source = Source(_choice(outputs).find(run))
    placer = Placer({(alias := drafting.alias_of(source.run)): source}, "en")
    for name, item in sorted(source.items.items()):
        said = placer.words(item) if item.kind in ("value", "sentences") else ""
        said = ", ".join(columns(item.content["rows"])) if item.kind == "table" else said
        said += f"  ({item.note})" if item.kind == "value" and item.note else ""
        print(f"{alias + '.' + name:44} {item.kind:10} {clip(said, 160)}".rstrip())


@app.command()
def article(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="One for each language.")],
    out: Annotated[Path | None, Option(help="By default outputs/article.")] = None,
    outputs: Outputs = None,
) -> None:
    """Build Markdown or a notebook into a site, one HTML file, and Markdown with images."""
    from dsv4lab.report.article import output

    _choice(outputs)
    for form, written in output.write(paths, out or workspace.outputs() / "article").items():
        print(f"{form}: {', '.join(map(str, written))}")


@app.command()
def bundle(
    run: RunName,
    out: Annotated[Path | None, Option(help="By default in outputs/bundles.")] = None,
) -> None:
    """Pack a run as a reproduction folder, with checksums and no weights."""
    from dsv4lab.report import bundle as packing

    if "published" in (found := _choice().find(run)).read():
        raise BadInput(f"{found.name} was not measured here, so there is nothing to repeat.")
    print(f"Bundle: {packing.write(found, out or workspace.outputs() / 'bundles' / found.name)}")
