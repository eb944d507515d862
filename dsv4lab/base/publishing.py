"""What is published is first scrubbed, and then scanned for anything that is left.

Scrubber()("/home/wu/models --api-key abc12345")    # "~/models --api-key ***"
require_clean(folder, "The site")                   # raises if a file has a credential
"""

import contextlib
import getpass
import html
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from dsv4lab import workspace
from dsv4lab.base import files, privacy
from dsv4lab.base.credentials import Span
from dsv4lab.base.encodings import UTF_8, encoding_of
from dsv4lab.base.privacy import MASK, PICTURES
from dsv4lab.errors import Failed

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
SHORTEST_RARE_NAME = 4
SHORTEST_RANDOM_WORD = 24
LONG_WORD = re.compile(r"(?<![\w+/=-])(?!_Z)[\w-]{24,512}(?![\w+/])", re.ASCII)
NOT_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".whl")


class Scrubber:
    """Removes secrets, home paths and the user's name, also from a run of another machine.

    A name always goes from a path. Elsewhere it goes if it has four letters and is not in WORDS.
    """

    def __init__(self, run: Path | None = None, model: str | None = None) -> None:
        self.secrets = privacy.secrets()
        self.names = _user_names(run, model)
        unusual = [name for name in self.names if name.lower() not in WORDS]
        any_name = _one_of(self.names)
        rare_name = _one_of([name for name in unusual if len(name) >= SHORTEST_RARE_NAME])
        self.in_path = re.compile(rf"(?<![A-Za-z0-9]){_one_of(unusual)}(?![A-Za-z0-9])")
        self.as_folder = re.compile(rf"(?<=[/_-]){any_name}(?![\w-]|\.\w)")
        self.elsewhere = re.compile(
            rf"(?<![A-Za-z0-9]){rare_name}(?![A-Za-z0-9])"
            rf"|(?<![\w.-]){any_name}(?=@\w)"
            rf"|(?:(?<=USER=)|(?<=LOGNAME=)){any_name}\b"
        )
        short_names = {
            workspace.outputs(): "outputs",
            workspace.cache(): "~/.cache/dsv4lab",
            workspace.root(): ".",
            Path.home(): "~",
        }
        self.places = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(path))}(?![\w-])", re.ASCII), short)
            for path, short in short_names.items()
            if path.name
        ]

    def __call__(self, text: str) -> str:
        return str(self.data(text))

    def learn(self, rows: Any) -> None:
        """Note what a column's name shows to be a credential, to hide it without that name too."""
        learned = set[str]()

        def note(text: str, name: str) -> None:
            if len(text) >= privacy.SHORTEST_SECRET and privacy.is_credential(name, text):
                learned.update((text, html.escape(text, quote=False)))

        files.map_named_text(rows, note)
        self.secrets = [*self.secrets, *sorted(learned.difference(self.secrets))]

    def data(self, value: Any) -> Any:
        """Scrub JSON-like data. Only its text changes, so that its structure cannot be harmed."""
        redacted = privacy.redact(value, self.secrets)
        return files.map_text(
            redacted, self._text, keep=(*PICTURES, "template"), drop=[GLUED_FRAME]
        )

    def _path(self, match: re.Match[str]) -> str:
        """A path without the user's name. A user called max leaves the words "min/max" alone."""
        path = self.in_path.sub("user", match[0])
        is_surely_a_path = re.match(r"(-[IL]|\.*)/", path)
        return self.as_folder.sub("user", path) if is_surely_a_path else path

    def _text(self, text: str) -> str:
        if len(text) >= SHORTEST_RANDOM_WORD:
            text = privacy.covered(text, random_words(text))
        if "/" in text:
            for place, short in self.places:
                text = place.sub(short, text)
            text = HOMES.sub("~", text)
        if any(name in text for name in self.names):
            text = PATHS.sub(self._path, text)
            text = self.elsewhere.sub("user", text)
        return text


def _user_names(run: Path | None, model: str | None) -> list[str]:
    """The user's names on this machine and on the run's, the longest first."""
    names = {Path.home().name}
    with contextlib.suppress(OSError, KeyError):
        names.add(getpass.getuser())
    for name in ("run.json", "env_report.json"):
        if run and (run / name).exists():
            names.update(HOMES.findall(files.as_text((run / name).read_bytes())))
    # A name that is also part of what was run, such as vllm or deepseek, identifies nobody.
    names -= {"", *re.split(r"[^a-z0-9]+", f"{model} vllm transformers".lower())}
    return sorted(names - COMMON_NAMES, key=len, reverse=True)


def _one_of(names: list[str]) -> str:
    """A regular expression for any of the names. With no names it matches nothing."""
    choices = "|".join(map(re.escape, names))
    return f"(?:{choices})" if names else "(?!)"


def random_words(text: str) -> Iterator[Span]:
    """Long words that mix capitals, small letters and digits by chance, as generated secrets do."""
    for word in LONG_WORD.finditer(text):
        if any(map(_looks_random, re.findall(r"[A-Za-z0-9]{24,}", word[0]))):
            yield word.span()


def _looks_random(word: str) -> bool:
    """A hash has no capitals. A name in code changes between cases and digits far less often."""
    capital_runs = re.findall("[A-Z]+", word)
    small_runs = re.findall("[a-z]+", word)
    digit_runs = re.findall(r"\d+", word)
    is_varied = all(len(set("".join(runs))) >= 4 for runs in (capital_runs, small_runs))
    changes_often = len(capital_runs + small_runs + digit_runs) >= len(word) / 2
    return is_varied and changes_often and bool(digit_runs) and len(capital_runs) >= 4


def suspects(
    text: str, name: str, allowed: Collection[str] = (), wary: bool = False
) -> Iterator[str]:
    """A line on each thing in the text that looks like a credential. `wary` adds random words."""
    known = [each for each in privacy.secrets() if not each.isdigit()]  # any figure could match
    spans = privacy.places(text, known)
    if wary:
        spans += random_words(text)
    spans = [
        (start, end)
        for start, end in privacy.merged(spans)
        if text[start:end].strip(".)}]") not in allowed
    ]
    for index, (start, _) in enumerate(spans[:5]):
        before = privacy.covered(text[:start], spans[:index])
        start_of_line = before.rpartition("\n")[2]
        number = text.count("\n", 0, start) + 1
        yield f"{name}, line {number}: {start_of_line[-40:]}{MASK}"


def _readable(text: str, suffix: str) -> str:
    """What a reader could find in a file's text, without the escapes that its format adds."""
    if suffix == ".svg":  # Matplotlib draws each text, and repeats it in a comment
        text = re.sub(r"<(?:path|use|g) [^>]*>", "", text)
    if suffix in (".html", ".svg"):
        return html.unescape(re.sub(r';base64,[^"]+', "", text))
    if suffix == ".md":
        return re.sub(r"\\([^\w\s]|_)", r"\1", text)
    if suffix == ".jsonl":
        return _texts_in_json(text.split("\n"))
    if suffix in (".json", ".ipynb"):
        return _texts_in_json([text])
    return text


def _texts_in_json(documents: list[str]) -> str:
    """Each text once. One whose key shows it to be a credential keeps that key before it."""
    texts: list[str] = []

    def take(value: str, name: str) -> None:
        texts.append(f'"{name}": "{value}"' if privacy.is_credential(name, value) else value)

    for document in documents:
        try:
            files.map_named_text(json.loads(document), take, keep=PICTURES)
        except ValueError:
            texts.append(document)
    return "\n\0".join(dict.fromkeys(texts))


def _suspects_in_folder(folder: Path, allowed: Collection[str]) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or path.suffix in NOT_TEXT:
            continue
        data = path.read_bytes()
        # It is also read with no zeros, so that a wrong guess at the encoding can hide nothing.
        guessed = data.decode(encoding_of(data) or UTF_8, errors="replace")
        plain = data.replace(b"\0", b"").decode(UTF_8, errors="replace")
        for reading in dict.fromkeys([guessed, plain]):
            text = _readable(reading, path.suffix)
            yield from suspects(text, str(path.relative_to(folder)), allowed)


def require_clean(folder: Path, what: str, allowed: Collection[str] = ()) -> None:
    """Refuse to publish this folder as `what`, such as "The site", if it holds a credential."""
    refuse(_suspects_in_folder(folder, allowed), what)


def refuse(findings: Iterable[str], what: str) -> None:
    """Raise Failed if there are any `findings`, which are lines from `suspects`."""
    if lines := "\n  ".join(itertools.islice(findings, 10)):
        choices = workspace.outputs() / "report.yaml"
        raise Failed(
            f"{what} was not written, since something in it looks like a credential, or is the "
            f"value of a secret variable:\n  {lines}\nRemove it, or write {MASK} or $NAME in its "
            f"place. If it is no secret, list it under `allow` in {choices}."
        )
