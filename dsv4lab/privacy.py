"""Keeps keys out of everything that is stored or shown."""

import os
import re
from typing import Any, TypeVar, cast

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
    return cast(T, _masked(value, secrets() if known is None else known))


def _masked(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, known) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _masked(item, known) for item in value]
    if not isinstance(value, str):
        return value
    for secret in known:
        value = value.replace(secret, MASK)
    return SECRET_SHAPES.sub(MASK, value)


def mask_variables(variables: dict[str, str]) -> dict[str, str]:
    return {name: MASK if is_secret(name) else mask(value) for name, value in variables.items()}
