"""A first draft of an article. It holds names and no numbers, so it cannot drift from the data."""

import os
import re
from pathlib import Path

import yaml

from dsv4lab import experiments
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.report import exhibits, outline, presentation, published
from dsv4lab.report.article.names import Source
from dsv4lab.report.article.placing import Placer
from dsv4lab.report.outline import Section
from dsv4lab.runs import Run, run_folder


def alias_of(run: Run) -> str:
    """A short name for the run. A published one is told from a profile of the same name."""
    name = re.sub(r"[^\w-]", "_", run.profile.name)
    return f"{name}_study" if published.is_study(run) else name


def write(runs: list[Run], language: str, path: Path) -> str:
    """The text of a draft that is to lie at `path`."""
    sources: dict[str, Source] = {}
    for run in runs:
        alias = alias_of(run)
        if alias in sources:
            alias += str(len(sources) + 1)
        sources[alias] = Source(run)
    placer = Placer(sources, language)

    references = {alias: _reference(source.run, path.parent) for alias, source in sources.items()}
    head = {"language": language, "runs": references}
    title = placer.text(say("Notes on serving DeepSeek-V4-Flash with vLLM"))
    hint = placer.text(say("Give your own title, and say why you did this."))
    more = placer.text(say("`dsv4lab names RUN` lists what you can place."))
    paragraphs = [
        f"---\n{yaml.safe_dump(head, sort_keys=False, allow_unicode=True)}---",
        f"# {title}",
        f"<!-- {hint} {more} -->",
    ]
    for alias, source in sources.items():
        about = f" {_braces(alias, 'about')}" if "about" in source.items else ""
        paragraphs.append(f"**{_braces(alias, 'title')}** ·{about} {_braces(alias, 'source')}")
        paragraphs.append(_braces(alias, "finding"))
    for section in outline.SECTIONS:
        paragraphs.append(f"## {placer.text(section.title)}")
        paragraphs.append(f"<!-- {placer.text(section.hint)} -->")
        paragraphs += _body(section, placer) or [
            placer.text(say("These runs have no data on this."))
        ]
    return "\n\n".join(paragraphs) + "\n"


def _braces(alias: str, name: str) -> str:
    return "{{ " + f"{alias}.{name}" + " }}"


def _reference(run: Run, beside: Path) -> str:
    """How an article in this folder names the run: by its name if that is enough, or by a path."""
    if published.is_study(run):
        file = published.file_of(run)
        return os.path.relpath(file, beside) if file else run.name
    is_found_by_name = run_folder(run.name) == run.path.resolve()
    return run.name if is_found_by_name else os.path.relpath(run.path, beside)


def _body(section: Section, placer: Placer) -> list[str]:
    """A section's paragraphs, run by run. A stage is explained where it first appears."""
    paragraphs = []
    explained = set()
    for alias, source in placer.sources.items():
        of_run = []
        for entry in _entries(section, source):
            names = [entry, *_main_exhibits(source, entry)]
            placed = [_braces(alias, name) for name in names if _exists(source, name)]
            about = presentation.of(entry).about
            if placed and about and entry not in explained:
                explained.add(entry)
                of_run.append(placer.text(about))
            of_run += placed
        if of_run and len(placer.sources) > 1:
            paragraphs.append(f"### {_braces(alias, 'title')}")
        paragraphs += of_run
    return paragraphs


def _entries(section: Section, source: Source) -> list[str]:
    """The stages and other names that belong in a section, whether the run has them or not."""
    stages = [each.stage for each in presentation.every() if each.section == section]
    if section == outline.OF_OWN_STAGES:
        shipped = experiments.every()
        stages += [each["name"] for each in source.summary["stages"] if each["name"] not in shipped]
    return [*section.before, *stages, *section.after]


def _main_exhibits(source: Source, stage: str) -> list[str]:
    """The names of a stage's leading exhibits, and of the stored requests of an unfinished one."""
    names = []
    for name, item in source.items.items():
        if not item.stage or item.stage["name"] != stage:
            continue
        if item.kind not in ("figure", "table", "text") or item.content["file"] == exhibits.CHECKS:
            continue
        leads = item.stage["leads"]
        if leads is None or item.content["file"] in leads or item.content.get("from_records"):
            names.append(name)
    return names


def _exists(source: Source, name: str) -> bool:
    """Whether the name places anything. It is tried in English, for which no figure is drawn."""
    try:
        return bool(Placer({"run": source}, "en").place(f"run.{name}", alone=True))
    except BadInput:
        return False
