"""An article: the author's Markdown or notebook, with the runs' results placed in it by name.

`read` takes a file through these steps:

    notebook.py   a notebook becomes Markdown
    comments.py   the author's comments are taken out
    markup.py     each {{ name }} is found
    placing.py    it becomes Markdown, going by the names in names.py

draft.py writes a first draft, and output.py writes a finished article in its three forms.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from pydantic import Field

from dsv4lab.base import files, publishing
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.report import index_pages, onefile, views
from dsv4lab.report.article import comments, markup, notebook
from dsv4lab.report.article.escaping import escaped
from dsv4lab.report.article.names import Source
from dsv4lab.report.article.placing import Placer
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
    runs: list[tuple[Run, views.Title | None]]  # each with the title that the article gives it

    def html(self, folder: str | None = None) -> str:
        """The text as harmless HTML. Its pictures are in `folder`, or else inline."""

        def change(attribute: str, value: str) -> str | None:
            if attribute != "src":
                return value
            name = unquote(value).removeprefix("images/")
            if name not in self.images:
                raise BadInput(f"{self.name}: Write the picture {value[:200]} as ![text](file).")
            svg = name.removesuffix("png") + "svg"
            if svg in self.images:  # a figure of ours, which is sharper so
                name = svg
            return folder + name if folder else onefile.data_url(name, self.images[name])

        return onefile.rewritten(markup.as_html(self.markdown), change)

    def as_front_page(self) -> index_pages.FrontPage:
        html = self.html(index_pages.images_folder(self.language))
        return index_pages.FrontPage(
            self.name, self.title, self.language, html, self.images, self.runs
        )


def read(path: Path) -> Article:
    """An article's file, with every name in it replaced."""
    images: dict[str, bytes] = {}
    is_notebook = path.suffix.lower() == ".ipynb"
    text = notebook.as_markdown(path, images) if is_notebook else files.read_text(path, MAX_BYTES)
    if len(text) > MAX_BYTES:
        raise BadInput(f"The text of {path} is over the limit of {MAX_BYTES:,} characters.")
    choice = Choice.stored()
    head, text = _split_head(text, path)

    private = comments.find(text, str(path))
    prose = comments.blanked(text, private)
    publishing.refuse(publishing.suspects(prose, str(path), choice.allow, wary=True), "The article")

    sources = {}
    for alias, name in head.runs.items():
        run = choice.find(name, path.parent)
        sources[alias] = Source(run, head.titles.get(alias) or choice.title(run))
    placer = Placer(sources, head.language or _language_of(prose), images)
    public, line_numbers = comments.removed(text, private)
    body = markup.filled_in(public, line_numbers, path, placer)

    if heading := re.match(r"# +(.+)", body):
        title = head.title or re.sub(r"\\(.)|[*`]", r"\1", heading[1])
    elif head.title:
        title = head.title
        body = f"# {escaped(title)}\n\n{body}"
    else:
        raise BadInput(f"{path} has no title. Start its text with a line such as '# My title'.")
    runs = [(source.run, source.title) for source in sources.values()]
    return Article(str(path), title, placer.language, f"{body}{_credits(placer)}\n", images, runs)


def _split_head(text: str, path: Path) -> tuple[Head, str]:
    """The YAML at the top, and the text with empty lines in its place. Lines keep their numbers."""
    top = HEAD.match(text)
    if not top:
        return Head(), text
    head = parse_form(Head, "\n" + (top[1] or ""), str(path))
    for alias in head.titles:
        if alias not in head.runs:
            raise BadInput(f"{path}: `titles` has '{alias}', and `runs` has not.")
    return head, "\n" * top[0].count("\n") + text[top.end() :]


def _language_of(text: str) -> str:
    prose = re.sub(r"(?s)```.*?```|\{\{[^{}]*\}\}", "", text)
    chinese_characters = len(re.findall("[\u4e00-\u9fff]", prose))
    english_words = len(re.findall("[A-Za-z]+", prose))
    return "zh" if chinese_characters > english_words / 2 else "en"


def _credits(placer: Placer) -> str:
    """The closing list of the runs, so that no number stands without its origin."""
    if not placer.sources:
        return ""
    heading = placer.text(say("Where the data comes from"))
    lines = [_credit(source, placer) for source in placer.sources.values()]
    return "\n".join(["", "", f"## {heading}", "", *lines])


def _credit(source: Source, placer: Placer) -> str:
    """One run's line: where it was measured, its status, and what is in doubt."""
    run = source.summary
    sentences = source.origin
    if not run["published"]:
        status = placer.text(run["status"])
        sentences.append(say("Run {run}, {status}.", run=run["name"], status=status))
    for stage in run["stages"]:
        if stage["name"] in run["unjudged"]:
            sentences += stage["finding"]
    for title in map(placer.text, sorted(source.stale_stages)):
        sentences.append(say("Its results for “{stage}” are from an earlier attempt.", stage=title))
    words = " ".join(map(placer.text, sentences))
    return f"- **{escaped(placer.text(run['title']))}** · {escaped(words)}"
