"""Pages as one HTML file that asks for nothing else.

JupyterLab refuses every request that a page makes, for an image or for another page. So images are
put inline, and each page becomes a block that shows while it holds the link's target.
"""

import base64
import html
import mimetypes
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

from markupsafe import Markup

from dsv4lab.report import pages

NAME = "report.html"
LIMIT_BYTES = 32 << 20
TAG = re.compile(r"<[a-z][a-z0-9]* [^<>]+>")  # in these pages, text never holds a bare <
ATTRIBUTE = re.compile(r' (id|src|href)="([^"]*)"')
PICTURE_LINK = re.compile(r'<a href="[^"]*\.(?:svg|png)" download[^<>]*>\w+</a>')


def data_url(name: str, content: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def rewritten(text: str, change: Callable[[str, str], str | None]) -> str:
    """HTML with each id, src and href changed. None takes the attribute away."""

    def attribute(found: re.Match[str]) -> str:
        new = change(found[1], html.unescape(found[2]))
        return "" if new is None else f' {found[1]}="{html.escape(new)}"'

    return TAG.sub(lambda tag: ATTRIBUTE.sub(attribute, tag[0]), text)


def _block(site: Path, page: str, within: set[str]) -> str:
    def change(name: str, value: str) -> str | None:
        if name == "id":
            return f"{page}:{value}"
        if re.match(r"\w+:", value):
            return value
        path, _, anchor = map(unquote, value.partition("#"))
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page
        if path.endswith(".html"):
            target = f"{path}:{anchor}" if anchor else path
            return f"#{quote(target, '/:')}" if path in within else None
        is_ours = not path.startswith(("..", "/")) and (site / path).is_file()
        return data_url(path, (site / path).read_bytes()) if is_ours else None

    text = (site / page).read_text(encoding="utf-8")
    language = text.partition('lang="')[2].partition('"')[0]
    body = PICTURE_LINK.sub("", text.partition("<body>")[2].rpartition("</body>")[0])
    opening = f'<div class="page" id="{html.escape(page)}" lang="{language}">'
    return f"{opening}{rewritten(body, change)}</div>"


def of(site: Path, runs: list[str]) -> str:
    """The site's front pages, and as many of these runs as the limit allows, in their order."""
    held = [list(pages.PAGES.values())]
    for run in runs:
        held.append(sorted(f"runs/{run}/{p.name}" for p in (site / "runs" / run).glob("*.html")))
    within, blocks = {page for group in held for page in group}, dict[str, str]()
    for group in held:
        more = {page: _block(site, page, within) for page in group}
        if blocks and sum(map(len, (blocks | more).values())) > LIMIT_BYTES:
            break
        blocks |= more
    if is_cut := len(blocks) < len(within):
        blocks |= {page: _block(site, page, set(blocks)) for page in held[0]}
    body = Markup("\n".join(blocks.values()))
    return pages.render("en", "onefile.html", blocks=body, is_cut=is_cut)
