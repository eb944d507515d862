"""An author's Markdown: filling in its names, taking in its pictures, and making HTML of it."""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nh3

from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.report.article.placing import Placer

MAX_PICTURE_BYTES = 16 << 20
MAX_MISTAKES = 20
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")
# What is looked for in prose: a span of code, a {{ name }}, a picture, and an HTML tag.
PIECES = re.compile(
    r"""(?P<code>(?<![\\`])(?P<ticks>`++)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`))
      | (?<!\\)\{\{(?P<name>[^{}\n]{0,2000})(?P<closed>\}\})?
      | (?P<lead>!\[[^\]\n]{0,500}\]\( | <img\s[^<>]{0,500}?src=["']
               | ^\[[^\]\n]{1,100}\]:[ ]*(?=\S{1,500}\.(?i:png|jpe?g|gif|webp|svg)\b)(?!\w+:))
        (?P<picture><[^<>\n]{1,500}>|[^\s"'()<>]{1,500})
      | (?<!\\)</?(?P<tag>[A-Za-z][\w-]{0,60})(?=[\s/>])""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
IN_CODE = re.compile(r"\{\{\s*(?P<name>(?P<alias>\w[\w-]*)\.[^{}\n]{1,2000})\}\}")
# CommonMark does not end bold text after a Chinese mark, unless a space follows.
BOLD = re.compile(
    r"`[^`\n]*`|\*\*[^*\n]{1,500}?(?P<mark>[：。，；！？）”、])?\*\*(?P<tight>(?=\w))?"
)
REST_OF_LINE_IS_EMPTY = re.compile(r"[^\S\n]*(\n|\Z)")
Replace = Callable[[re.Match[str]], str]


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


def _placed(match: re.Match[str], placer: Placer) -> str:
    """The Markdown for one {{ name }} in prose."""
    if not match["closed"]:
        raise BadInput("It is not closed on its line. For the marks themselves, write \\{{.")
    text = match.string
    start, end = match.span()
    before = text[text.rfind("\n", 0, start) + 1 : start]
    is_alone = not before.strip(" \t>") and REST_OF_LINE_IS_EMPTY.match(text, end) is not None
    placed = placer.place(match["name"], is_alone)
    if "\n" in placed:  # a block needs an empty line on each side, and keeps its indentation
        if not text.endswith("\n\n", 0, start):
            placed = "\n" + placed
        if not text.startswith("\n\n", end):
            placed += "\n"
    return placed.replace("\n", f"\n{before}")


def _picture(match: re.Match[str], beside: Path, images: dict[str, bytes]) -> str:
    """Take one of the author's own pictures into the article."""
    given = unquote(match["picture"].strip("<>"))
    if given.startswith("images/notebook-") and given.removeprefix("images/") in images:
        return match[0]
    if re.match(r"\w+:|//", given):
        raise BadInput("An article asks no other host. Save the picture, and name its file.")
    path = beside / files.expand(given)
    if not path.is_file() or path.suffix.lower() not in PICTURES:
        raise BadInput(f"{path} is no picture. These are: {', '.join(PICTURES)}.")
    if path.stat().st_size > MAX_PICTURE_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_PICTURE_BYTES:,} bytes.")
    content = path.read_bytes()
    stem = re.sub(r"[^\w-]", "-", path.stem)
    name = f"{stem}-{files.digest(content)[:6]}{path.suffix.lower()}"
    images[name] = content
    return f"{match['lead']}images/{name}"


def _spaced(bold: re.Match[str]) -> str:
    """Bold text, with a space after it if it ends in a Chinese mark and a word follows at once."""
    return f"{bold[0]} " if bold["mark"] and bold["tight"] == "" else bold[0]


def filled_in(text: str, line_numbers: list[int], path: Path, placer: Placer) -> str:
    """The text with its names replaced. Its mistakes are reported together.

    `line_numbers` has the number that each line of the text has in the author's file.
    """
    mistakes: list[str] = []

    def in_code(match: re.Match[str]) -> str:
        if match["alias"] not in placer.sources:
            return match[0]
        return placer.place(match["name"], alone=False, raw=True)

    def in_prose(match: re.Match[str]) -> str:
        if match["code"]:
            return IN_CODE.sub(in_code, match["code"])
        if match["picture"]:
            return _picture(match, path.parent, placer.images)
        if match["tag"]:  # such as <think>, which a browser would swallow
            is_html = match["tag"].lower() in nh3.ALLOWED_TAGS
            return match[0] if is_html else html.escape(match[0])
        return _placed(match, placer)

    def noting_mistakes(replace: Replace, lines_before: int, match: re.Match[str]) -> str:
        if len(mistakes) >= MAX_MISTAKES:
            return ""
        try:
            return replace(match)
        except BadInput as error:
            line = line_numbers[lines_before + match.string.count("\n", 0, match.start())]
            where = path if path.suffix == ".ipynb" else f"{path}, line {line}"
            mistakes.append(f"{where}: {match[0][:120]}: {error}")
            return ""

    parts = []
    for lines_before, stretch, is_code in _stretches(text):
        if is_code:
            parts.append(IN_CODE.sub(partial(noting_mistakes, in_code, lines_before), stretch))
        else:
            prose = BOLD.sub(_spaced, stretch)
            parts.append(PIECES.sub(partial(noting_mistakes, in_prose, lines_before), prose))
    if mistakes:
        raise BadInput("\n".join(mistakes))
    return "".join(parts).strip()


def as_html(markdown: str) -> str:
    """Harmless HTML. A heading gets the id that GitHub gives it, so that links to it work."""

    def heading(match: re.Match[str]) -> str:
        words = html.unescape(re.sub("<[^>]*>", "", match[2])).lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        return f'<h{match[1]} id="{name}">{match[2]}'

    allowed = nh3.ALLOWED_ATTRIBUTES | {"a": {"href", "id", "title"}, "details": {"open"}}
    text = nh3.clean(_parser().render(markdown), attributes=allowed, link_rel=None)
    text = re.sub(r"<h([1-6])>(.*?)(?=</h\1>)", heading, text)
    text = re.sub("<table[^>]*>", r'<div class="scroll">\g<0>', text)
    text = text.replace("</table>", "</table></div>")
    return re.sub(r"<p>(<img [^<>]*>)</p>", r'<div class="picture" tabindex="0">\1</div>', text)
