"""Keeps keys out of all that is stored or shown, and the user's name out of what is published."""

import contextlib
import functools
import getpass
import html
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from dsv4lab import credentials, files, workspace
from dsv4lab.credentials import Span
from dsv4lab.credentials import is_secret as is_secret
from dsv4lab.errors import Failed

T = TypeVar("T")
MASK = "***"
SHORTEST_SECRET = 6  # masking "1" or "true" wherever it stands would shred the text
PICTURES = ("image/png", "image/jpeg")
BLOCK_BYTES = 4 << 20


@functools.cache
def _our_text() -> str:
    """The text of the workbench's own pages and settings. No part of it can be hidden."""
    paths = [workspace.PACKAGE / "zh.yaml", *workspace.PACKAGE.glob("profile/*.py")]
    return " ".join(["disabled enabled", *(path.read_text("utf-8") for path in paths)]).lower()


def _is_ours(word: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(word.lower())}(?![a-z0-9])", _our_text()))


def secrets(variables: Mapping[str, str] = os.environ) -> list[str]:
    """The secrets in an environment, longest first: whole values, and the passwords in URLs."""
    return list(_secrets(tuple(variables.items())))


def _proxy_login(name: str, value: str) -> str:
    return re.sub(r"^\w+://", "", value).rpartition("@")[0] if name.lower()[-5:] == "proxy" else ""


@functools.lru_cache(maxsize=4)
def _secrets(variables: tuple[tuple[str, str], ...]) -> list[str]:
    found = set[str]()
    for name, value in variables:
        parts = [value[start:end] for start, end in credentials.find_all(value)]
        parts = [login] if (login := _proxy_login(name, value)) else parts
        found.update(part.partition(":")[2] or part for part in parts)
        found.update([value.strip()] if is_secret(name) else [])
    found = {value for value in found if len(value) >= SHORTEST_SECRET}
    found = {value for value in found if not _is_ours(value)}
    spelt = {form for v in found for form in (v, unquote(v), quote(v, ""), json.dumps(v)[1:-1])}
    return sorted((form for form in spelt if len(form) >= SHORTEST_SECRET), key=len, reverse=True)


def places(text: str, known: Iterable[str], by_name: bool = True) -> list[Span]:
    """Where the text holds one of the known secrets, or anything like a credential."""
    there = (re.finditer(re.escape(secret), text) for secret in known if secret in text)
    shaped = credentials.find_all(text) if by_name else credentials.find(text)
    return [*(found.span() for each in there for found in each), *shaped]


def merged(spans: Iterable[Span]) -> list[Span]:
    """The places in order, with those that overlap made one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined


def _covered(text: str, spans: Iterable[Span], cover: Callable[[str], str] = lambda _: MASK) -> str:
    edges = [0, *(edge for span in merged(spans) for edge in span), len(text)]
    pieces = enumerate(text[start:end] for start, end in itertools.pairwise(edges))
    return "".join(cover(piece) if index % 2 else piece for index, piece in pieces)


def mask(value: T, known: list[str] | None = None, said: Collection[str] = ()) -> T:
    """Text, or JSON-like data, without this environment's secrets or anything shaped like one.

    Under the keys in `said` is code or a model's text, where a name alone shows no secret.
    """
    values = secrets() if known is None else known

    @functools.cache  # most of a table's texts come again and again
    def masked(text: str, name: str) -> str:
        if _is_credential(name, text):
            return MASK
        spans = places(text, values, name not in said) if len(text) >= SHORTEST_SECRET else []
        return _covered(text, spans) if spans else text

    return cast(T, files.map_named_text(value, masked, keep=PICTURES))


def redact(value: T, known: list[str] | None = None) -> T:
    """Like `mask`, for a program's output or a launch file, which may hold keys that we lack."""
    return mask(value, known)


def _is_credential(name: str, value: str) -> bool:
    return is_secret(name) and credentials.names_one(name, value)


def mask_variables(variables: dict[str, str]) -> dict[str, str]:
    def masked(name: str, value: str) -> str:
        login = _proxy_login(name, value)
        return MASK if is_secret(name) else mask(value.replace(login, MASK, 1) if login else value)

    return {name: masked(name, value) for name, value in variables.items()}


def mask_file(path: Path, known: list[str]) -> None:
    """Write stars over the secrets in a log. Its length stays, so a server can go on adding."""

    def stars(secret: str) -> str:
        return re.sub(rb"[^\n]", b"*", secret.encode(errors="surrogateescape")).decode()

    with contextlib.suppress(OSError), path.open("rb") as log:
        while block := log.read(BLOCK_BYTES) + log.readline(BLOCK_BYTES):
            text = block.decode(errors="surrogateescape")
            if spans := places(text, known):
                with path.open("r+b") as writer:
                    writer.seek(log.tell() - len(block))
                    writer.write(_covered(text, spans, stars).encode(errors="surrogateescape"))


HOMES = re.compile(
    r"(?:(?<![\w.~-])|(?<=-[IL]))/(?:(?:home|Users)/([\w.@-]*\w)|root(?![\w.-]))", re.ASCII
)
PATHS = re.compile(r"(?<![\w.@+-])[\w.@+-]*+(?:/[\w.@+-]+)+", re.ASCII)
# Nobody is identified by these, and each is also an ordinary word or folder.
COMMON_NAMES = {"root", "admin", "user", "ubuntu", "jovyan", "runner", "test", "dev", "lab"}
COMMON_NAMES |= {"mini", "cpu", "bin", "lib", "data", "python", "workspace", "models"}
GLUED_FRAME = "application/scrapbook.scrap.pandas+json"  # binary, so it cannot be scrubbed


class Scrubber:
    """Removes keys, home paths and the user's name, also from a run of another machine.

    A name always goes from a path. Elsewhere it goes only if it is no ordinary word.
    """

    def __init__(self, run: Path | None = None, model: str | None = None) -> None:
        self.secrets = secrets()
        names = {Path.home().name}
        with contextlib.suppress(OSError, KeyError):
            names.add(getpass.getuser())
        for name in ("run.json", "env_report.json"):
            if run and (run / name).exists():
                names.update(HOMES.findall((run / name).read_text("utf-8", "replace")))
        # A name that is also part of what was run, such as vllm or deepseek, identifies nobody.
        names -= {"", *re.split(r"[^a-z0-9]+", f"{model} vllm transformers".lower())}
        self.names = sorted(names - COMMON_NAMES, key=len, reverse=True)
        unusual = [name for name in self.names if not _is_ours(name)]
        groups = (self.names, unusual, [name for name in unusual if len(name) > 3])
        every, no_words, rare_ones = ("|".join(map(re.escape, n)) or "(?!)" for n in groups)
        self.in_path = re.compile(rf"(?<![A-Za-z0-9])(?:{no_words})(?![A-Za-z0-9])")
        self.as_folder = re.compile(rf"(?<=[/_-])(?:{every})(?![\w-]|\.\w)")
        self.elsewhere = re.compile(
            rf"(?<![A-Za-z0-9])(?:{rare_ones})(?![A-Za-z0-9])|(?<![\w.-])(?:{every})(?=@\w)"
            rf"|(?:(?<=USER=)|(?<=LOGNAME=))(?:{every})\b"
        )
        folders = {workspace.outputs(): "outputs", workspace.cache(): "~/.cache/dsv4lab"}
        folders |= {workspace.root(): ".", Path.home(): "~"}
        self.places = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(path))}(?![\w-])", re.ASCII), short)
            for path, short in folders.items()
            if path.name
        ]

    def __call__(self, text: str) -> str:
        return str(self.data(text))

    def data(self, value: Any) -> Any:
        """Scrub JSON-like data. Only its text changes, so that its structure cannot be harmed."""
        keep = (*PICTURES, "template")
        return files.map_text(mask(value, self.secrets), self._text, keep, drop=(GLUED_FRAME,))

    def _path(self, found: re.Match[str]) -> str:
        """In a word such as min/max, a name that is a word stays."""
        path = self.in_path.sub("user", found[0])
        return self.as_folder.sub("user", path) if re.match(r"(-[IL]|\.*)/", path) else path

    def _text(self, text: str) -> str:
        if len(text) >= 24:
            text = _covered(text, credentials.random_words(text))
        if "/" in text:
            for place, short in self.places:
                text = place.sub(short, text)
            text = HOMES.sub("~", text)
        if any(name in text for name in self.names):
            text = PATHS.sub(self._path, text)
            text = self.elsewhere.sub("user", text)
        return text


def suspects(
    text: str, name: str, allowed: Collection[str] = (), wary: bool = False
) -> Iterator[str]:
    """A line on each thing in the text that looks like a credential. `wary` adds random words."""
    known = [secret for secret in secrets() if not secret.isdigit()]  # any figure could match
    spans = merged([*places(text, known), *(credentials.random_words(text) if wary else ())])
    spans = [(start, end) for start, end in spans if text[start:end].strip(".)}]") not in allowed]
    for start, _ in spans[:5]:
        lead = _covered(text[:start], (span for span in spans if span[1] <= start))
        line = text.count("\n", 0, start) + 1
        yield f"{name}, line {line}: {lead.rpartition(chr(10))[2][-40:]}{MASK}"


def _readable(path: Path) -> str:
    """What a reader could find in a file, without the encoding that its format adds."""
    data = path.read_bytes()
    text = data.decode(files.encoding_of(data), "replace")
    if path.suffix == ".svg":  # Matplotlib draws each text, and repeats it in a comment
        text = re.sub(r"<(?:path|use|g) [^>]*>", "", text)
    if path.suffix in (".html", ".svg"):
        return html.unescape(re.sub(r';base64,[^"]+', "", text))
    if path.suffix not in (".json", ".jsonl", ".ipynb"):
        return text
    texts: list[str] = []

    def take(value: str, name: str) -> None:
        texts.append(f'"{name}": "{value}"' if _is_credential(name, value) else value)

    for document in text.split("\n") if path.suffix == ".jsonl" else [text]:
        try:
            files.map_named_text(json.loads(document), take, keep=PICTURES)
        except ValueError:
            texts.append(document)
    return "\n\0".join(dict.fromkeys(texts))


def require_clean(folder: Path, what: str, allowed: Collection[str] = ()) -> None:
    """Refuse to publish this folder as `what`, such as "The site", if it holds a credential."""
    paths = [p for p in sorted(folder.rglob("*")) if p.is_file()]
    texts = (p for p in paths if p.suffix not in (".png", ".jpg", ".jpeg", ".gif", ".webp", ".whl"))
    each = (suspects(_readable(path), str(path.relative_to(folder)), allowed) for path in texts)
    refuse(itertools.chain.from_iterable(each), what)


def refuse(found: Iterable[str], what: str) -> None:
    if lines := "\n  ".join(itertools.islice(found, 10)):
        choices = workspace.outputs() / "report.yaml"
        raise Failed(
            f"{what} was not written, since something in it looks like a credential, or is the "
            f"value of a secret variable:\n  {lines}\nRemove it, or write {MASK} or $NAME in its "
            f"place. If it is no secret, list it under `allow` in {choices}."
        )
