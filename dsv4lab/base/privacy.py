"""Keeps secrets out of all that is stored or shown. publishing.py does more for what is published.

mask    the user's data: prompts, answers, tables    hides their known secrets, and no more
redact  what a program printed, and launch files     also what looks like a credential
"""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import quote, unquote

from dsv4lab.base import credentials, files
from dsv4lab.base.credentials import Span
from dsv4lab.base.credentials import is_secret as is_secret
from dsv4lab.base.files import Json

T = TypeVar("T")
MASK = "***"
SHORTEST_SECRET = 6  # masking "1" or "true" wherever it stands would shred the text
PICTURES = ("image/png", "image/jpeg")
BLOCK_BYTES = 4 << 20
SHORTEST_INSIDE_A_WORD = 12  # so the secret "deepseek" leaves the name deepseek-v4-flash whole
WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # or after an escape
WORD_END = r"(?![-_]?[A-Za-z0-9])"
PLAIN_WORD = re.compile(r"[A-Za-z_ ]{1,15}")
LABELS = ("kind", "stage", "status", "verdict", "outcome", "cell_type", "output_type")
# vLLM can log each prompt and answer. They are the user's data, to the end of their line.
LOGGED_REQUEST = re.compile(r"(?:Received request|Generated response|Request \S+ details:) .*")
ASSIGNED = re.compile(
    r"""(?:environ(?:\[|\.setdefault\()["'](?P<variable>\w+)["'](?:\][ ]*=|,)[ ]*
         | %(?:set_)?env[ ]+(?P<magic>\w+)[= ]
         | \b(?P<keyword>\w++)[ ]*=[ ]*(?=["']))
        (?:(?P<quote>["'])(?P<quoted>[^\n]{1,4096}?)(?P=quote) | (?(magic)(?P<bare>\S+)|(?!)))""",
    re.VERBOSE,
)


def secrets(variables: Mapping[str, str] | None = None) -> list[str]:
    """The user's secrets, longest first, in each of their spellings.

    They are those of these variables. By default they are this process's: those of its
    environment and its command line, and the token that `hf auth login` has saved.
    """
    if variables is None:
        variables = {**os.environ, "command line": " ".join(sys.argv), "hub_token": _saved_token()}
    return list(_secrets(tuple(variables.items())))


def _saved_token() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    try:
        return files.expand(os.environ.get("HF_TOKEN_PATH") or f"{folder}/token").read_text()
    except (OSError, ValueError):
        return ""


def _proxy_login(name: str, value: str) -> str:
    """The "user:password" of a variable such as https_proxy. Empty for any other."""
    if not name.lower().endswith("proxy"):
        return ""
    return re.sub(r"^\w+://", "", value).rpartition("@")[0]


def _secrets_of(name: str, value: str) -> Iterator[str]:
    """One variable's secrets: its whole value, and what it holds, such as a URL's password."""
    is_a_setting = not credentials.SURE_VARIABLE.search(name) and PLAIN_WORD.fullmatch(value)
    if credentials.variable_holds_one(name, value) and not is_a_setting:
        yield value
    parts = [value[start:end] for start, end in credentials.find_all(value)]
    login = _proxy_login(name, value)
    if ":" in login:  # its password may have any shape
        parts = [login]
    for part in parts:
        yield part.partition(":")[2] or part


@functools.lru_cache(maxsize=4)
def _secrets(variables: tuple[tuple[str, str], ...]) -> list[str]:
    spellings = set[str]()
    for name, value in variables:
        for secret in _secrets_of(name, value.strip()):
            if len(secret) >= SHORTEST_SECRET:
                spellings |= {secret, unquote(secret), quote(secret, ""), json.dumps(secret)[1:-1]}
    long_enough = (each for each in spellings if len(each) >= SHORTEST_SECRET)
    return sorted(long_enough, key=lambda each: (-len(each), each))


def _occurrences(text: str, known: Iterable[str]) -> list[Span]:
    """Where the text holds a known secret. A short one counts only as a word of its own."""
    spans: list[Span] = []
    for secret in known:
        if secret in text:
            pattern = re.escape(secret)
            if len(secret) < SHORTEST_INSIDE_A_WORD:
                pattern = f"{WORD_START}{pattern}{WORD_END}"
            spans += (match.span() for match in re.finditer(pattern, text))
    return spans


def places(text: str, known: Iterable[str], by_name: bool = True) -> list[Span]:
    """Where the text holds one of the known secrets, or anything like a credential."""
    shaped = credentials.find_all(text) if by_name else credentials.find(text)
    return [*_occurrences(text, known), *shaped]


def merged(spans: Iterable[Span]) -> list[Span]:
    """The places in order, with those that overlap made one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined


def covered(text: str, spans: Iterable[Span], cover: Callable[[str], str] = lambda _: MASK) -> str:
    """The text with a cover in place of each span."""
    pieces = []
    done = 0
    for start, end in merged(spans):
        pieces += [text[done:start], cover(text[start:end])]
        done = end
    return "".join(pieces) + text[done:]


def mask(value: T, known: list[str] | None = None) -> T:
    """The user's text, or JSON-like data, without their secrets. All else stays as it is."""
    values = secrets() if known is None else known

    def masked(text: str, name: str) -> str:
        spans = _occurrences(text, values)
        return covered(text, spans) if spans and not _is_label(name, text) else text

    return cast(T, files.map_named_text(value, masked, keep=PICTURES))


def redact(value: T, known: list[str] | None = None) -> T:
    """Like `mask`, and also without what its name, its place in a URL or its shape shows as one.

    This is for what a program printed and for launch files, which may hold unknown secrets.
    """
    values = secrets() if known is None else known

    @functools.cache  # most of a table's texts come again and again
    def masked(text: str, name: str) -> str:
        if is_credential(name, text):
            return MASK
        if len(text) < SHORTEST_SECRET or _is_label(name, text):
            return text
        spans = places(text, values)
        return covered(text, spans) if spans else text

    return cast(T, files.map_named_text(value, masked, keep=PICTURES))


def _is_label(name: str, text: str) -> bool:
    """Whether this is a word that a run is read by. A password "failed" must not hide a failure."""
    return name in LABELS and bool(PLAIN_WORD.fullmatch(text))


def is_credential(name: str, value: str) -> bool:
    """Whether a mapping's key shows its value to be a credential."""
    return is_secret(name) and credentials.names_one(name, value)


def mask_notebook(book: Json) -> Json:
    """A notebook without the user's secrets, also those that its own code sets."""
    known = secrets()
    for cell in book.get("cells", ()):
        if cell.get("cell_type") == "code":
            known += _secrets_in_code("".join(cell.get("source", "")))
    return mask(book, known)


def _secrets_in_code(source: str) -> Iterator[str]:
    """The secrets that code gives to a variable, or to a keyword such as `api_key`."""
    for match in ASSIGNED.finditer(source):
        name = match["variable"] or match["magic"] or match["keyword"]
        value = match["quoted"] or match["bare"]
        if match["keyword"] and not credentials.names_one(name, value):
            continue
        yield from secrets({name: value})


def mask_variables(variables: dict[str, str]) -> dict[str, str]:
    """Environment variables without their secrets."""

    def masked(name: str, value: str) -> str:
        if credentials.variable_holds_one(name, value):
            return MASK
        login = _proxy_login(name, value)
        return redact(value.replace(login, MASK, 1) if login else value)

    return {name: masked(name, value) for name, value in variables.items()}


def mask_file(path: Path, known: list[str]) -> None:
    """Write stars over the secrets in a log. Its length stays, so a server can go on adding."""

    def stars(secret: str) -> str:
        return re.sub(rb"[^\n]", b"*", secret.encode(errors="surrogateescape")).decode()

    with contextlib.suppress(OSError), path.open("rb") as log:
        while block := log.read(BLOCK_BYTES) + log.readline(BLOCK_BYTES):
            text = block.decode(errors="surrogateescape")
            without_requests = LOGGED_REQUEST.sub(lambda match: " " * len(match[0]), text)
            spans = [*_occurrences(text, known), *credentials.find_all(without_requests)]
            if spans:
                with path.open("r+b") as writer:
                    writer.seek(log.tell() - len(block))
                    writer.write(covered(text, spans, stars).encode(errors="surrogateescape"))
