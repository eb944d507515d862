"""The types of a profile's settings, each with its reading and its limits."""

import json
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from dsv4lab.base import privacy
from dsv4lab.base.files import Json, digest, expand
from dsv4lab.base.typed import values
from dsv4lab.profile import flags
from dsv4lab.profile.sections import Mark

MAX_PROMPT_TOKENS = 2 << 20
PINNED_IMAGE = r"[\w./:-]+@sha256:[0-9a-f]{64}"


def distinct(items: list[Any]) -> list[Any]:
    firsts: dict[object, Any] = {}
    for item in items:
        firsts.setdefault(digest(item) if isinstance(item, dict | list) else item, item)
    return list(firsts.values())


def _pinned(image: str) -> str:
    if not re.fullmatch(PINNED_IMAGE, image):
        raise ValueError(f"{image!r} is not pinned by digest, as in name@sha256:...")
    return image


def base_url(url: str) -> str:
    """A server's address without /v1, from any way of writing it."""
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if parts.username or parts.password or parts.query:
        raise ValueError("a URL may carry no key or query. Export the key as VLLM_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not an address such as http://127.0.0.1:8000")
    path = re.sub(r"(/v1(/models|/chat/completions|/completions)?)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc}{path}"


def _experiments(given: Any) -> Any:
    """The user's own settings: any JSON but a secret, within the limits of a profile's file."""
    if not given or not isinstance(given, dict):
        return given
    try:
        typed: Json = {k: {} if v is None else values.infer(v) for k, v in given.items()}
        size = len(json.dumps(typed, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"takes only what JSON can hold: {error}") from None
    if size > values.MAX_BYTES:
        raise ValueError(f"is over the limit of {values.MAX_BYTES:,} bytes")
    values.check({"experiments": typed}, "experiments")
    for name, settings in typed.items():
        if not re.fullmatch(r"(?!\d+[a-z]?_)\w[\w-]{0,63}", name):
            raise ValueError(f"{name[:70]!r} is not a notebook's name without its number")
        keys_of_text = re.findall(r'"([\w-]+)": \[*"', json.dumps(settings))
        if secret := next(filter(privacy.is_secret, keys_of_text), None):
            raise ValueError(f"'{secret}' of {name} would be stored. Export it, or rename it")
        if privacy.redact(settings, []) != settings:
            raise ValueError(f"{name} holds a secret, which would be stored. Export it instead")
    return typed


Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, str | int | Path) else v)]
Folder = Annotated[Text, AfterValidator(lambda path: str(expand(path).absolute())), Mark.PATH]
Count = Annotated[int, BeforeValidator(values.count)]
Positive = Annotated[Count, Field(ge=1)]
Tokens = Annotated[Count, Field(ge=128, le=MAX_PROMPT_TOKENS)]
Seconds = Annotated[float, BeforeValidator(values.seconds), Field(gt=0)]
Share = Annotated[float, BeforeValidator(values.share)]
Depth = Annotated[float, BeforeValidator(values.depth)]
Loose = Annotated[Any, BeforeValidator(values.infer)]
Listed = BeforeValidator(values.many)
Sorted = AfterValidator(lambda items: sorted(set(items)))
Lengths = Annotated[list[Tokens], Listed, Sorted]
Depths = Annotated[list[Depth], Listed, Sorted, Field(min_length=1)]
Streams = Annotated[Positive, Field(le=4096)]
Rate = Annotated[float, Field(ge=0.001, le=10_000)]  # requests a second
Files = Annotated[list[Folder], BeforeValidator(values.paths), Field(max_length=64), Mark.PATHS]
Image = Annotated[Text, AfterValidator(_pinned)]
Changes = Annotated[dict[Annotated[str, AfterValidator(values.check_key)], Loose], Mark.CHANGES]
Flags = Annotated[
    Json,
    AfterValidator(lambda given: {k: flags.checked(k, v) for k, v in given.items()}),
    Mark.NULL_REMOVES,
]
Experiments = Annotated[dict[str, Json], BeforeValidator(_experiments)]
