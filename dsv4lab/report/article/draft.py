"""A first draft of an article. It holds names and no numbers, so it cannot drift from the data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from dsv4lab import experiments
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.report import exhibits, presentation
from dsv4lab.report.article.names import Placer, Source
from dsv4lab.report.summary import OUTLINE
from dsv4lab.runs import Run, run_folder


def alias_of(run: Run) -> str:
    """A short name for the run. A published one is told from a profile of the same name."""
    name = re.sub(r"[^\w-]", "_", run.profile.name)
    return f"{name}_study" if "published" in run.read() else name


def _reference(run: Run, beside: Path) -> str:
    """How an article in this folder names the run."""
    is_known = "published" in (info := run.read()) or run_folder(run.name) == run.path.resolve()
    place = info.get("file") or (None if is_known else run.path)
    return os.path.relpath(place, beside) if place else run.name


def _names(source: Source, held: str) -> Iterator[str]:
    """The names that stand for one entry of a section. A stage comes with its main exhibits."""
    stages = {stage["name"]: stage for stage in source.told["stages"]}
    if held == "own":
        for name in (name for name in stages if name not in experiments.every()):
            yield from _names(source, name)
        return
    yield held
    leads = stages[held]["leads"] if held in stages else []
    for name, item in source.items.items():
        is_exhibit = item.kind in ("figure", "table", "text") and name.startswith(f"{held}.")
        if not is_exhibit or item.content["file"] == exhibits.CHECKS:
            continue
        if leads is None or item.content["file"] in leads or "stored" in name:
            yield name


def _exists(placer: Placer, name: str) -> bool:
    try:
        return bool(placer.place(name, alone=True))
    except BadInput:
        return False


def write(runs: list[Run], code: str, path: Path) -> str:
    """The text of a draft that is to lie at `path`."""
    sources: dict[str, Source] = {}
    for run in runs:
        alias = alias_of(run)
        sources[f"{alias}{len(sources) + 1}" if alias in sources else alias] = Source(run)
    named = {alias: _reference(source.run, path.parent) for alias, source in sources.items()}
    head = yaml.safe_dump({"language": code, "runs": named}, sort_keys=False, allow_unicode=True)
    placer = Placer(sources, code)
    t, hint = placer.text, say("Give your own title, and say why you did this.")
    parts = [f"---\n{head}---", f"# {t(say('Notes on serving DeepSeek-V4-Flash with vLLM'))}"]
    parts.append(f"<!-- {t(hint)} {t(say('`dsv4lab names RUN` lists what you can place.'))} -->")
    for alias, source in sources.items():
        about = f" {{{{ {alias}.about }}}}" if "about" in source.items else ""
        parts.append(f"**{{{{ {alias}.title }}}}** ·{about} {{{{ {alias}.source }}}}")
        parts.append(f"{{{{ {alias}.finding }}}}")
    for section in OUTLINE["sections"]:
        parts += [f"## {t(section['title'])}", f"<!-- {t(section['hint'])} -->"]
        before, explained = len(parts), set()
        for alias, source in sources.items():
            body = []
            for held in section["holds"]:
                names = [f"{alias}.{name}" for name in _names(source, held)]
                placed = [f"{{{{ {name} }}}}" for name in names if _exists(placer, name)]
                meaning = presentation.of(held).about
                if placed and meaning and held not in explained:
                    explained.add(held)
                    body.append(t(meaning))
                body += placed
            parts += [f"### {{{{ {alias}.title }}}}", *body] if body and len(runs) > 1 else body
        if len(parts) == before:
            parts.append(t(say("These runs have no data on this.")))
    return "\n\n".join(parts) + "\n"
