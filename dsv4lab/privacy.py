"""Keeps keys out of all that is stored or shown, and the user's name out of what is published."""

import contextlib
import getpass
import os
import re
from pathlib import Path
from typing import Any, TypeVar, cast

from dsv4lab import files, workspace

T = TypeVar("T")
MASK = "***"
SECRET_NAME = re.compile(
    r"(^|[_-])(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|COOKIE|AUTH)([_-]ID)?$"
    r"|SECRET|PASSWORD|API[_-]?KEY|ACCESS[_-]?KEY",
    re.IGNORECASE,
)
SECRET_SHAPES = re.compile(
    r"(?<=://)[^/\s@'\"]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<='api_key': \[')[^\]]+(?='\])"
    r"|(?<=--api-key[ =])[^\s'\"]+"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ms-[0-9a-f-]{36})"
)
SHORTEST_SECRET = 6  # masking "1" or "true" wherever it stands would shred the text


def is_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(name))


def secrets() -> list[str]:
    """The values of this environment's secret variables, longest first."""
    given = (value.strip() for name, value in os.environ.items() if is_secret(name))
    found = {value for value in given if len(value) >= SHORTEST_SECRET}
    return sorted(found - {"disabled", "enabled"}, key=len, reverse=True)


def mask(value: T, known: list[str] | None = None) -> T:
    """Text, or JSON-like data, without this environment's secrets or anything shaped like one."""
    values = secrets() if known is None else known

    def masked(text: str) -> str:
        for secret in values:
            text = text.replace(secret, MASK)
        return SECRET_SHAPES.sub(MASK, text)

    return cast(T, files.map_text(value, masked))


def mask_variables(variables: dict[str, str]) -> dict[str, str]:
    return {name: MASK if is_secret(name) else mask(value) for name, value in variables.items()}


HOMES = re.compile(r"(?<![\w.~-])/(?:(?:home|Users)/([\w.@-]+)|root(?![\w.-]))")
# Nobody is identified by these, and each is also an ordinary word.
COMMON_NAMES = {
    *("root", "admin", "user", "ubuntu", "jovyan", "runner", "test", "dev", "lab", "mini", "cpu")
}
GLUED_FRAME = "application/scrapbook.scrap.pandas+json"  # binary, so it cannot be scrubbed


class Scrubber:
    """Removes keys, home paths and the user's name, also from a run of another machine."""

    def __init__(self, run: Path | None = None, model: str | None = None) -> None:
        self.secrets = secrets()
        names = {Path.home().name}
        with contextlib.suppress(OSError, KeyError):
            names.add(getpass.getuser())
        for name in ("run.json", "env_report.json"):
            if run and (run / name).exists():
                names.update(HOMES.findall((run / name).read_text(encoding="utf-8")))
        # A name that is also part of what was run, such as vllm or deepseek, identifies nobody.
        ran = f"{model} vllm transformers" if run else ""
        names -= set(re.split(r"[^a-z0-9]+", ran.lower()))
        personal = sorted((n for n in names - COMMON_NAMES if len(n) > 2), key=len, reverse=True)
        named = "|".join(map(re.escape, personal))
        self.names = re.compile(rf"(?<![A-Za-z0-9])(?:{named})(?![A-Za-z0-9])") if named else None
        places = {workspace.outputs(): "outputs", workspace.root(): ".", Path.home(): "~"}
        self.places = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(path))}(?![\w-])"), short)
            for path, short in places.items()
            if path.name
        ]

    def __call__(self, text: str) -> str:
        if "/" in text:
            for place, short in self.places:
                text = place.sub(short, text)
            text = HOMES.sub("~", text)
        return mask(self.names.sub("user", text) if self.names else text, self.secrets)

    def data(self, value: Any) -> Any:
        """Scrub JSON-like data. Only its text changes, so that its structure cannot be harmed."""
        return files.map_text(value, self, keep=("image/png", "template"), drop=(GLUED_FRAME,))
