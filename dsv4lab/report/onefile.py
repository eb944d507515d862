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
HAS_A_SCHEME = re.compile(r"\w+:")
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


def _block(site: Path, page: str, included: set[str]) -> str:
    """One page as a block. A link to a page that is not `included` is taken away."""

    def change(attribute: str, value: str) -> str | None:
        if attribute == "id":
            return f"{page}:{value}"
        if HAS_A_SCHEME.match(value):
            return value
        relative, _, anchor = map(unquote, value.partition("#"))
        path = page
        if relative:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(page), relative))
        if path.endswith(".html"):
            target = f"{path}:{anchor}" if anchor else path
            return f"#{quote(target, '/:')}" if path in included else None
        is_ours = not path.startswith(("..", "/")) and (site / path).is_file()
        return data_url(path, (site / path).read_bytes()) if is_ours else None

    text = (site / page).read_text(encoding="utf-8")
    language = text.partition('lang="')[2].partition('"')[0]
    body = text.partition("<body>")[2].rpartition("</body>")[0]
    body = rewritten(PICTURE_LINK.sub("", body), change)
    return f'<div class="page" id="{html.escape(page)}" lang="{language}">{body}</div>'


def of(site: Path, runs: list[str]) -> str:
    """The site's front pages, and as many of these runs as the limit allows, in their order."""
    front_pages = list(pages.PAGES.values())
    pages_by_run = [
        sorted(f"runs/{run}/{path.name}" for path in (site / "runs" / run).glob("*.html"))
        for run in runs
    ]
    every_page = set(front_pages).union(*pages_by_run)
    blocks = {page: _block(site, page, every_page) for page in front_pages}
    for run_pages in pages_by_run:
        more = {page: _block(site, page, every_page) for page in run_pages}
        if sum(map(len, (blocks | more).values())) > LIMIT_BYTES:
            break
        blocks |= more
    is_cut = len(blocks) < len(every_page)
    if is_cut:  # the front pages must not link to what did not fit
        blocks |= {page: _block(site, page, set(blocks)) for page in front_pages}
    body = Markup("\n".join(blocks.values()))
    return pages.render("en", "onefile.html", blocks=body, is_cut=is_cut)
