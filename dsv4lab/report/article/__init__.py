"""An article: the author's Markdown or notebook, with the runs' results placed in it by name."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import nh3
from pydantic import Field

from dsv4lab import files, privacy
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.language import translate
from dsv4lab.report import onefile
from dsv4lab.report.article.names import Placer, Source, escaped, fenced
from dsv4lab.report.choice import Choice, Title
from dsv4lab.report.forms import Form, parse_form
from dsv4lab.runs import Run
from dsv4lab.server.logs import uncoloured

MAX_BYTES = 1 << 20
MAX_PICTURE_BYTES = 16 << 20
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")
HEAD = re.compile(r"\A\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
PIECES = re.compile(
    r"""(?P<code>^[ \t]*(?P<fence>`{3,}+|~{3,}+)(?![^\n]*`).*?(?:^[ \t]*(?P=fence)|\Z)
               | (?<![\\`])(?P<ticks>`++)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`))
      | (?P<comment>^<!--(?:(?!-->).)*+-->\n\n? | <!--.*?(?:-->|\Z))
      | (?<!\\)\{\{(?P<name>[^{}\n]{0,2000})(?P<closed>\}\})?
      | (?P<lead>!\[[^\]\n]{0,500}\]\(|<img\s[^<>]{0,500}?src=["'])
        (?P<picture><[^<>\n]{1,500}>|[^\s"'()<>]{1,500})""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
IN_CODE = re.compile(r"\{\{\s*((\w[\w-]*)\.[^{}\n]{1,2000})\}\}")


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
        from markdown_it import MarkdownIt

        def change(attribute: str, value: str) -> str | None:
            if attribute != "src":
                return value
            if (name := unquote(value).removeprefix("images/")) not in self.images:
                raise BadInput(f"Write the picture {value[:200]} as ![text](file).")
            name = drawn if (drawn := name.removesuffix("png") + "svg") in self.images else name
            return folder + name if folder else onefile.data_url(name, self.images[name])

        text = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(self.markdown)
        text = onefile.rewritten(nh3.clean(text, link_rel=None), change)
        text = text.replace("<table>", '<div class="scroll"><table>').replace(
            "</table>", "</table></div>"
        )
        return re.sub(r"<p>(<img [^<>]*>)</p>", r'<div class="picture" tabindex="0">\1</div>', text)


def _from_notebook(path: Path, images: dict[str, bytes]) -> str:
    """A notebook's prose, code and stored outputs. Tags hide a cell, its input or its output."""
    parts, scrub = [], privacy.Scrubber()

    def picture(data: Json) -> str | None:
        for kind in data.keys() & {"image/png", "image/jpeg"}:
            name = f"notebook-{len(images) + 1}.{kind[6:]}"
            images[name] = base64.b64decode("".join(data[kind]))
            return f"images/{name}"
        return None

    for cell in files.read_json(path)["cells"]:
        text, tags = "".join(cell["source"]), cell.get("metadata", {}).get("tags", ())
        if "remove-cell" in tags or not text.strip():
            continue
        for name, data in cell.get("attachments", {}).items():
            text = text.replace(f"attachment:{name}", picture(data) or name)
        if cell["cell_type"] != "code":
            parts.append(text)
        elif "remove-input" not in tags:
            parts.append(fenced(text).replace("`text", "`python", 1))
        for output in () if "remove-output" in tags else cell.get("outputs", ()):
            said = output.get("text") or output.get("data", {}).get("text/plain", "")
            if drawn := picture(output.get("data", {})):
                parts.append(f"![]({drawn})")
            elif said := scrub(uncoloured("".join(said))).strip():
                parts.append(fenced(said))
    return "\n\n".join(parts)


def _expanded(text: str, start: int, path: Path, placer: Placer) -> str:
    """The text from `start` on, with its names filled in. Every mistake is reported at once."""
    mistakes = []

    def in_code(found: re.Match[str]) -> str:
        return placer.place(found[1], False, raw=True) if found[2] in placer.sources else found[0]

    def piece(found: re.Match[str]) -> str:
        if found["code"] or found["comment"]:
            return IN_CODE.sub(in_code, found["code"] or "")
        if found["picture"]:
            return _picture(found, path.parent, placer.images)
        if not found["closed"]:
            raise BadInput("It is not closed on its line. For the marks themselves, write \\{{.")
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        alone = not before.strip() and re.compile(r"[ \t]*(\n|\Z)").match(text, found.end())
        placed = placer.place(found["name"], bool(alone))
        if "\n" in placed:  # a block needs an empty line on each side, and keeps its indentation
            placed = ("" if text.endswith("\n\n", 0, found.start()) else "\n") + placed
            placed += "" if text.startswith("\n\n", found.end()) else "\n"
        return placed.replace("\n", f"\n{before}")

    def tried(found: re.Match[str]) -> str:
        try:
            return piece(found) if found.start() >= start else found[0]
        except BadInput as error:
            line = (
                f", line {text.count(chr(10), 0, found.start()) + 1}"
                if path.suffix != ".ipynb"
                else ""
            )
            mistakes.append(f"{path}{line}: {found[0].splitlines()[0][:120]}: {error}")
            if len(mistakes) == 20:
                raise BadInput("\n".join(mistakes)) from None
            return ""

    filled = PIECES.sub(tried, text)[start:]
    if mistakes:
        raise BadInput("\n".join(mistakes))
    return filled.strip()


def _picture(found: re.Match[str], beside: Path, images: dict[str, bytes]) -> str:
    """Take one of the author's own pictures into the article."""
    given = unquote(found["picture"].strip("<>"))
    if given.startswith("images/notebook-") and given[7:] in images:
        return found[0]
    if re.match(r"\w+:|//", given):
        raise BadInput("An article asks no other host. Save the picture, and name its file.")
    if not (path := beside / files.expand(given)).is_file() or path.suffix.lower() not in PICTURES:
        raise BadInput(f"{path} is no picture. These are: {', '.join(PICTURES)}.")
    if path.stat().st_size > MAX_PICTURE_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_PICTURE_BYTES:,} bytes.")
    stem = re.sub(r"[^\w-]", "-", path.stem)
    name = f"{stem}-{files.digest(content := path.read_bytes())[:6]}{path.suffix.lower()}"
    images[name] = content
    return f"{found['lead']}images/{name}"


def _credits(placer: Placer) -> str:
    """The closing list of the runs, so that no number stands without its origin."""
    lines = []
    for source in placer.sources.values():
        told = source.told
        said = [told["source"], *filter(None, [told["caveat"]])]
        if not told["published"]:
            said.append(say("Run {run}, {status}.", run=told["name"], status=say(told["status"])))
        text = "Its results for “{stage}” are from an earlier attempt."
        said += [say(text, stage=say(stage)) for stage in sorted(source.earlier)]
        words = " ".join(translate(placer.code, each) for each in said)
        lines.append(f"- **{escaped(translate(placer.code, told['title']))}** · {escaped(words)}")
    heading = translate(placer.code, say("Where the data comes from"))
    return "\n".join(["", "", f"## {heading}", "", *lines]) if lines else ""


def read(path: Path) -> Article:
    images: dict[str, bytes] = {}
    try:
        is_book = path.suffix == ".ipynb"
        text = _from_notebook(path, images) if is_book else files.read_text(path, MAX_BYTES)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadInput(f"{path} is not a notebook.") from None
    if len(text) > MAX_BYTES:
        raise BadInput(f"The text of {path} is over the limit of {MAX_BYTES:,} characters.")
    top = HEAD.match(text)
    head, start = parse_form(Head, (top and top[1]) or "", str(path)), top.end() if top else 0
    for alias in head.titles.keys() - head.runs.keys():
        raise BadInput(f"{path}: `titles` has '{alias}', and `runs` has not.")
    choice, prose = (
        Choice.stored(),
        re.sub(r"(?s)<!--.*?(-->|\Z)", lambda c: "\n" * c[0].count("\n"), text),
    )
    privacy.refuse(list(privacy.suspects(prose, str(path), wary=True)), "The article")
    runs = {alias: choice.find(name, path.parent) for alias, name in head.runs.items()}
    sources = {a: Source(run, head.titles.get(a) or choice.title(run)) for a, run in runs.items()}
    is_chinese = len(re.findall("[\u4e00-\u9fff]", prose)) > len(re.findall("[A-Za-z]+", prose)) / 2
    placer = Placer(sources, head.language or ("zh" if is_chinese else "en"), images)
    body = _expanded(text, start, path, placer)
    if not (heading := re.match(r"# +(.+)", body)):
        if not head.title:
            raise BadInput(f"{path} has no title. Start its text with a line such as '# My title'.")
        body = f"# {escaped(head.title)}\n\n{body}"
    title = head.title or re.sub(r"\\(.)|[*`]", r"\1", heading[1] if heading else "")
    titles = [(source.run, source.title) for source in sources.values()]
    return Article(path.stem, title, placer.code, f"{body}{_credits(placer)}\n", images, titles)
