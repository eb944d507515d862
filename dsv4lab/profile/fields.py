"""The types of a profile's values."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dsv4lab.files import expand
from dsv4lab.profile import values

MAX_PROMPT_TOKENS = 2 << 20


def distinct(items: list[Any]) -> list[Any]:
    return [item for index, item in enumerate(items) if item not in items[:index]]


def _absolute(path: str) -> str:
    return str(expand(path).absolute())


def _pinned(image: str) -> str:
    if not re.fullmatch(r"[\w./:-]+@sha256:[0-9a-f]{64}", image):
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


Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, str | int | Path) else v)]
Folder = Annotated[Text, AfterValidator(_absolute)]
Count = Annotated[int, BeforeValidator(values.count)]
Positive = Annotated[Count, Field(ge=1)]
Tokens = Annotated[Count, Field(ge=128, le=MAX_PROMPT_TOKENS)]
Seconds = Annotated[float, BeforeValidator(values.seconds), Field(gt=0)]
Share = Annotated[float, BeforeValidator(values.share)]
Depth = Annotated[float, BeforeValidator(values.depth)]
Loose = Annotated[Any, BeforeValidator(values.infer)]
Listed = BeforeValidator(values.many)
Lengths = Annotated[list[Tokens], Listed, AfterValidator(lambda items: sorted(set(items)))]
Depths = Annotated[
    list[Depth], Listed, AfterValidator(lambda items: sorted(set(items))), Field(min_length=1)
]
Streams = Annotated[Positive, Field(le=4096)]
Image = Annotated[Text, AfterValidator(_pinned)]
Changes = dict[str, Loose]  # dotted keys, as `--set` takes them


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _choices_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        choice = get_origin(cls.model_fields[info.field_name or ""].annotation) is Literal
        return value.lower().replace("-", "_") if choice and isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: {k: v for k, v in value.items() if v is not None}
            if isinstance(value, dict) and key in ("flags", "env", "arms", "negative_cases")
            else value
            for key, value in data.items()
            if value is not None or key not in cls.model_fields
        }
