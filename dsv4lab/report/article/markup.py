"""An author's Markdown: filling in its names, taking in its pictures, and making HTML of it."""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nh3

from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.report.article.names import Placer

MAX_PICTURE_BYTES = 16 << 20
MAX_MISTAKES = 20
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")
PIECES = re.compile(
    r"""(?P<code>(?<![\\`])(?P<ticks>`++)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`))
      | (?<!\\)\{\{(?P<name>[^{}\n]{0,2000})(?P<closed>\}\})?
      | (?P<lead>!\[[^\]\n]{0,500}\]\( | <img\s[^<>]{0,500}?src=["']
               | ^\[[^\]\n]{1,100}\]:[ ]*(?=\S{1,500}\.(?i:png|jpe?g|gif|webp|svg)\b)(?!\w+:))
        (?P<picture><[^<>\n]{1,500}>|[^\s"'()<>]{1,500})
      | (?<!\\)</?(?P<tag>[A-Za-z][\w-]{0,60})(?=[\s/>])""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
IN_CODE = re.compile(r"\{\{\s*((\w[\w-]*)\.[^{}\n]{1,2000})\}\}")
# CommonMark does not end bold text after a Chinese mark, unless a space follows.
BOLD = re.compile(
    r"`[^`\n]*`|\*\*[^*\n]{1,500}?(?P<mark>[：。，；！？）”、])?\*\*(?P<tight>(?=\w))?"
)
Piece = Callable[[re.Match[str]], str]


def _parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").enable(["table", "strikethrough"])


def _stretches(text: str) -> Iterator[tuple[int, str, bool]]:
    """Each stretch of the text, with the count of lines before it, and whether it is code."""
    tokens = _parser().disable("inline").parse(text)
    blocks = [token.map for token in tokens if token.type in ("fence", "code_block")]
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    edges = itertools.pairwise([0, *itertools.chain(*blocks), len(lines)])
    for index, (first, last) in enumerate(edges):
        yield first, "".join(lines[first:last]), index % 2 == 1


def _placed(found: re.Match[str], placer: Placer) -> str:
    if not found["closed"]:
        raise BadInput("It is not closed on its line. For the marks themselves, write \\{{.")
    text, start, end = found.string, *found.span()
    before = text[text.rfind("\n", 0, start) + 1 : start]
    alone = not before.strip(" \t>") and re.compile(r"[^\S\n]*(\n|\Z)").match(text, end)
    placed = placer.place(found["name"], bool(alone))
    if "\n" in placed:  # a block needs an empty line on each side, and keeps its indentation
        placed = ("" if text.endswith("\n\n", 0, start) else "\n") + placed
        placed += "" if text.startswith("\n\n", end) else "\n"
    return placed.replace("\n", f"\n{before}")


def _picture(found: re.Match[str], beside: Path, images: dict[str, bytes]) -> str:
    """Take one of the author's own pictures into the article."""
    given = unquote(found["picture"].strip("<>"))
    if given.startswith("images/notebook-") and given.removeprefix("images/") in images:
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


def filled_in(text: str, numbers: list[int], path: Path, placer: Placer) -> str:
    """The text with its names replaced. All mistakes are reported, by these `numbers` of lines."""
    mistakes: list[str] = []

    def in_code(found: re.Match[str]) -> str:
        return placer.place(found[1], False, raw=True) if found[2] in placer.sources else found[0]

    def in_prose(found: re.Match[str]) -> str:
        if found["code"]:
            return IN_CODE.sub(in_code, found["code"])
        if found["picture"]:
            return _picture(found, path.parent, placer.images)
        if found["tag"]:  # such as <think>, which a browser would swallow
            is_html = found["tag"].lower() in nh3.ALLOWED_TAGS
            return found[0] if is_html else html.escape(found[0])
        return _placed(found, placer)

    def spaced(bold: re.Match[str]) -> str:
        return f"{bold[0]} " if bold["mark"] and bold["tight"] == "" else bold[0]

    def tried(piece: Piece, lines_before: int) -> Piece:
        def attempt(found: re.Match[str]) -> str:
            try:
                return piece(found) if len(mistakes) < MAX_MISTAKES else ""
            except BadInput as error:
                line = numbers[lines_before + found.string.count("\n", 0, found.start())]
                where = path if path.suffix == ".ipynb" else f"{path}, line {line}"
                mistakes.append(f"{where}: {found[0][:120]}: {error}")
                return ""

        return attempt

    parts = []
    for first, stretch, is_code in _stretches(text):
        if is_code:
            parts.append(IN_CODE.sub(tried(in_code, first), stretch))
        else:
            parts.append(PIECES.sub(tried(in_prose, first), BOLD.sub(spaced, stretch)))
    if mistakes:
        raise BadInput("\n".join(mistakes))
    return "".join(parts).strip()


def as_html(markdown: str) -> str:
    """Harmless HTML. A heading gets the id that GitHub gives it, so that links to it work."""

    def heading(found: re.Match[str]) -> str:
        words = html.unescape(re.sub("<[^>]*>", "", found[2])).lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        return f'<h{found[1]} id="{name}">{found[2]}'

    allowed = nh3.ALLOWED_ATTRIBUTES | {"a": {"href", "id", "title"}, "details": {"open"}}
    text = nh3.clean(_parser().render(markdown), attributes=allowed, link_rel=None)
    text = re.sub(r"<h([1-6])>(.*?)(?=</h\1>)", heading, text)
    text = re.sub("<table[^>]*>", r'<div class="scroll">\g<0>', text)
    text = text.replace("</table>", "</table></div>")
    return re.sub(r"<p>(<img [^<>]*>)</p>", r'<div class="picture" tabindex="0">\1</div>', text)
