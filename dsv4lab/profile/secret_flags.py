"""Keeps secrets out of a profile, which is stored with every run.

One in an engine's flag moves to a variable of this process, and the flag names that variable.
"""

import itertools
import os
import re
import shlex
from typing import Any

from dsv4lab.base import credentials, files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile.flags import SECRET_FLAGS

PREFIX = "DSV4LAB_SECRET_"
VARIABLE = re.compile(rf"\$\{{({PREFIX}\w+)\}}")


def lifted(data: Any, key: str = "") -> Any:
    """Settings with each secret of a flag put aside. One in engine.env is refused."""
    if isinstance(data, dict):
        return {name: lifted(item, f"{key}.{name}".lstrip(".")) for name, item in data.items()}
    if isinstance(data, list):
        return [lifted(item, key) for item in data]
    name = key.rpartition(".")[2]
    if f".{key}".endswith(f".engine.env.{name}") and data is not None:
        if privacy.mask_variables({name: str(data)})[name] != str(data):
            raise BadInput(f"{key} would be stored. Export it instead; the engine gets it.")
    elif ".flags." in key and name not in SECRET_FLAGS and type(data) is not bool and data:
        text = str(data)
        whole = credentials.names_one(name, text) and (isinstance(data, str) or "passw" in name)
        spans = [(0, len(text))] if whole else _found(text)
        for start, end in reversed(privacy.merged(spans)):
            variable = _put_aside(name, text[start:end])
            text = f"{text[:start]}${{{variable}}}{text[end:]}"
            data = text
    return data


def _found(text: str) -> list[credentials.Span]:
    long = [secret for secret in privacy.secrets() if len(secret) >= 12]  # no part of a name
    return privacy.places(text, long)


def _put_aside(name: str, secret: str) -> str:
    stem = PREFIX + re.sub(r"\W+", "_", name, flags=re.ASCII).upper()
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(each for each in names if os.environ.setdefault(each, secret) == secret)


def filled_in(flags: Json) -> Json:
    """The flags as the engine gets them."""

    def value(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise BadInput(f"A flag holds a secret, which is not stored. Export {variable[1]}.")
        return os.environ[variable[1]]

    return dict(files.map_text(flags, lambda text: VARIABLE.sub(value, text)))


def quoted(word: str) -> str:
    """A word of a command for the shell, which fills in its secrets."""
    return VARIABLE.sub(r"""'"${\1:?}"'""", shlex.quote(word))
