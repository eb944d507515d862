"""An article: the author's Markdown or notebook, with the runs' results placed in it by name."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from pydantic import Field

from dsv4lab.base import files, privacy
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.report import onefile
from dsv4lab.report.article import comments, markup, notebook
from dsv4lab.report.article.names import Placer, Source, escaped
from dsv4lab.report.choice import Choice, Title
from dsv4lab.report.forms import Form, parse_form
from dsv4lab.runs import Run

MAX_BYTES = 1 << 20
HEAD = re.compile(r"\A\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)


class Head(Form):
    """The YAML at the top of an article."""

    title: str | None = None
    language: Literal["en", "zh"] | None = None
    runs: dict[str, str] = Field(default_factory=dict)
    titles: dict[str, Title] = Field(default_factory=dict)


@dataclass(frozen=True)
class Article:
    name: str
    title: str
    language: str
    markdown: str  # its pictures are in images/
    images: dict[str, bytes]
    titles: list[tuple[Run, Title | None]]

    def html(self, folder: str | None = None) -> str:
        """The text as harmless HTML. Its pictures are in `folder`, or else inline."""

        def change(attribute: str, value: str) -> str | None:
            if attribute != "src":
                return value
            if (name := unquote(value).removeprefix("images/")) not in self.images:
                raise BadInput(f"{self.name}: Write the picture {value[:200]} as ![text](file).")
            name = drawn if (drawn := name.removesuffix("png") + "svg") in self.images else name
            return folder + name if folder else onefile.data_url(name, self.images[name])

        return onefile.rewritten(markup.as_html(self.markdown), change)


def _credits(placer: Placer) -> str:
    """The closing list of the runs, so that no number stands without its origin."""
    lines = []
    for source in placer.sources.values():
        told, said = source.told, source.origin
        if not told["published"]:
            said.append(say("Run {run}, {status}.", run=told["name"], status=say(told["status"])))
        for stage in told["stages"]:
            if stage["name"] in told["unjudged"]:
                said += stage["finding"]
        said += [
            say("Its results for “{stage}” are from an earlier attempt.", stage=say(stage))
            for stage in sorted(source.earlier)
        ]
        words = " ".join(map(placer.text, said))
        lines.append(f"- **{escaped(placer.text(told['title']))}** · {escaped(words)}")
    heading = placer.text(say("Where the data comes from"))
    return "\n".join(["", "", f"## {heading}", "", *lines]) if lines else ""


def read(path: Path) -> Article:
    images: dict[str, bytes] = {}
    is_notebook = path.suffix.lower() == ".ipynb"
    text = notebook.as_markdown(path, images) if is_notebook else files.read_text(path, MAX_BYTES)
    if len(text) > MAX_BYTES:
        raise BadInput(f"The text of {path} is over the limit of {MAX_BYTES:,} characters.")
    top, choice = HEAD.match(text), Choice.stored()
    head = parse_form(Head, f"\n{top[1] or ''}" if top else "", str(path))
    for alias in head.titles.keys() - head.runs.keys():
        raise BadInput(f"{path}: `titles` has '{alias}', and `runs` has not.")
    text = HEAD.sub(lambda top: "\n" * top[0].count("\n"), text)  # each line keeps its number
    private = comments.find(text, str(path))
    prose = comments.blanked(text, private)
    privacy.refuse(privacy.suspects(prose, str(path), choice.allow, wary=True), "The article")
    runs = {alias: choice.find(name, path.parent) for alias, name in head.runs.items()}
    sources = {a: Source(run, head.titles.get(a) or choice.title(run)) for a, run in runs.items()}
    placer = Placer(sources, head.language or _language_of(prose), images)
    body = markup.filled_in(*comments.removed(text, private), path, placer)
    if not (heading := re.match(r"# +(.+)", body)):
        if not head.title:
            raise BadInput(f"{path} has no title. Start its text with a line such as '# My title'.")
        body = f"# {escaped(head.title)}\n\n{body}"
    title = head.title or re.sub(r"\\(.)|[*`]", r"\1", heading[1] if heading else "")
    titles = [(source.run, source.title) for source in sources.values()]
    return Article(str(path), title, placer.code, f"{body}{_credits(placer)}\n", images, titles)


def _language_of(text: str) -> str:
    prose = re.sub(r"(?s)```.*?```|\{\{[^{}]*\}\}", "", text)
    characters, words = (len(re.findall(kind, prose)) for kind in ("[\u4e00-\u9fff]", "[A-Za-z]+"))
    return "zh" if characters > words / 2 else "en"
