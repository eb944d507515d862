"""Keeps keys out of all that is stored or shown, and the user's name out of what is published.

mask      the user's data: prompts, answers, tables    hides their known secrets, and no more
redact    what a program printed, and launch files     also what looks like a credential
Scrubber  what is published                            also random words, names and homes
"""

import contextlib
import functools
import getpass
import html
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from dsv4lab import workspace
from dsv4lab.base import credentials, files
from dsv4lab.base.credentials import Span
from dsv4lab.base.credentials import is_secret as is_secret
from dsv4lab.base.files import Json
from dsv4lab.errors import Failed

T = TypeVar("T")
MASK = "***"
SHORTEST_SECRET = 6  # masking "1" or "true" wherever it stands would shred the text
PICTURES = ("image/png", "image/jpeg")
BLOCK_BYTES = 4 << 20
SHORTEST_INSIDE_A_WORD = 12  # so the key "deepseek" leaves the name deepseek-v4-flash whole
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
    return re.sub(r"^\w+://", "", value).rpartition("@")[0] if name.lower()[-5:] == "proxy" else ""


def _secrets_of(name: str, value: str) -> Iterator[str]:
    """One variable's secrets: its whole value, and what it holds, such as a URL's password."""
    is_a_setting = not credentials.SURE_VARIABLE.search(name) and PLAIN_WORD.fullmatch(value)
    if credentials.variable_holds_one(name, value) and not is_a_setting:
        yield value
    parts = [value[start:end] for start, end in credentials.find_all(value)]
    if ":" in (login := _proxy_login(name, value)):  # its password may have any shape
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
            spans += (found.span() for found in re.finditer(pattern, text))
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
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined


def _covered(text: str, spans: Iterable[Span], cover: Callable[[str], str] = lambda _: MASK) -> str:
    edges = [0, *(edge for span in merged(spans) for edge in span), len(text)]
    pieces = enumerate(text[start:end] for start, end in itertools.pairwise(edges))
    return "".join(cover(piece) if index % 2 else piece for index, piece in pieces)


def mask(value: T, known: list[str] | None = None) -> T:
    """The user's text, or JSON-like data, without their secrets. All else stays as it is."""
    values = secrets() if known is None else known

    def masked(text: str, name: str) -> str:
        spans = _occurrences(text, values)
        return _covered(text, spans) if spans and not _is_label(name, text) else text

    return cast(T, files.map_named_text(value, masked, keep=PICTURES))


def redact(value: T, known: list[str] | None = None) -> T:
    """Like `mask`, and also without what its name, its place in a URL or its shape shows as a key.

    This is for what a program printed and for launch files, which may hold keys that we lack.
    """
    values = secrets() if known is None else known

    @functools.cache  # most of a table's texts come again and again
    def masked(text: str, name: str) -> str:
        if _is_credential(name, text):
            return MASK
        if len(text) < SHORTEST_SECRET or _is_label(name, text):
            return text
        spans = places(text, values)
        return _covered(text, spans) if spans else text

    return cast(T, files.map_named_text(value, masked, keep=PICTURES))


def _is_label(name: str, text: str) -> bool:
    """Whether this is a word that a run is read by. A password "failed" must not hide a failure."""
    return name in LABELS and bool(PLAIN_WORD.fullmatch(text))


def _is_credential(name: str, value: str) -> bool:
    return is_secret(name) and credentials.names_one(name, value)


def mask_notebook(book: Json) -> Json:
    """A notebook without the user's secrets, also those that its own code sets."""
    known = secrets()
    for cell in book.get("cells", ()):
        if cell.get("cell_type") == "code":
            known += _secrets_in_code("".join(cell.get("source", "")))
    return mask(book, known)


def _secrets_in_code(source: str) -> Iterator[str]:
    """Those that are given to a variable, or to a keyword such as `api_key`."""
    for found in ASSIGNED.finditer(source):
        name = found["variable"] or found["magic"] or found["keyword"]
        value = found["quoted"] or found["bare"]
        if found["keyword"] and not credentials.names_one(name, value):
            continue
        yield from secrets({name: value})


def mask_variables(variables: dict[str, str]) -> dict[str, str]:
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
            engines_own = LOGGED_REQUEST.sub(lambda found: " " * len(found[0]), text)
            if spans := [*_occurrences(text, known), *credentials.find_all(engines_own)]:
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
# These names are also words of the field. Such a name goes only as a folder's name or a login.
WORDS = {"max", "min", "long", "mark", "will", "ray", "page", "chat", "top", "run", "app", "main"}
WORDS |= {"model", "engine", "server", "worker", "service", "default", "docker", "notebook"}
WORDS |= {"jupyter", "build", "train", "batch", "bench", "cache", "token", "work", "demo", "gpu"}
WORDS |= {"amd", "rocm", "cuda", "torch", "triton", "deepseek", "flash", "local", "code", "node"}
GLUED_FRAME = "application/scrapbook.scrap.pandas+json"  # binary, so it cannot be scrubbed


class Scrubber:
    """Removes keys, home paths and the user's name, also from a run of another machine.

    A name always goes from a path. Elsewhere it goes if it has four letters and is not in WORDS.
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
        unusual = [name for name in self.names if name.lower() not in WORDS]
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

    def learn(self, rows: Any) -> None:
        """Note what a column's name shows to be a credential, to hide it without that name too."""
        found = set[str]()

        def note(text: str, name: str) -> None:
            if len(text) >= SHORTEST_SECRET and _is_credential(name, text):
                found.update((text, html.escape(text, quote=False)))

        files.map_named_text(rows, note)
        self.secrets = [*self.secrets, *sorted(found.difference(self.secrets))]

    def data(self, value: Any) -> Any:
        """Scrub JSON-like data. Only its text changes, so that its structure cannot be harmed."""
        keep = (*PICTURES, "template")
        return files.map_text(redact(value, self.secrets), self._text, keep, drop=(GLUED_FRAME,))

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
    if path.suffix == ".md":
        return re.sub(r"\\([^\w\s]|_)", r"\1", text)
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
