"""The types of a profile's settings, each with its reading and its limits."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from dsv4lab import privacy
from dsv4lab.errors import suggest
from dsv4lab.files import Json, digest, expand
from dsv4lab.profile import flags, values

MAX_PROMPT_TOKENS = 2 << 20
PINNED_IMAGE = r"[\w./:-]+@sha256:[0-9a-f]{64}"
LOAD_FIGURES = (
    *("output_throughput", "request_throughput", "total_token_throughput"),
    *("request_goodput", "good_share"),
    *(
        f"{statistic}_{name}"
        for statistic in ("mean", "median", "p10", "p90", "p99")
        for name in ("ttft_ms", "tpot_ms", "itl_ms", "e2el_ms", "decode_tok_s")
    ),
)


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


def _targets(given: Any) -> Any:
    """Latency targets in milliseconds, from a mapping or from text such as ttft:500,tpot:50."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = values.parse(given, "goodput")
    if isinstance(given, str | list):
        text = re.sub(
            r"\s*[:=：]\s*", ":", given if isinstance(given, str) else " ".join(map(str, given))
        )
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)  # a name follows any other comma
        given = dict(word.partition(":")[::2] for word in re.findall(r"[^\s,;，]+", text))
    if not isinstance(given, dict):
        return given
    targets = {str(name).lower().removesuffix("_ms"): ms for name, ms in given.items()}
    for name in targets.keys() - {"ttft", "tpot", "e2el"}:
        raise ValueError(f"{name[:40]!r} is not ttft, tpot or e2el, as in ttft:500,tpot:50")
    return {name: values.milliseconds(ms) for name, ms in targets.items() if ms is not None}


def _swept(given: Any, prefix: str = "") -> Any:
    """Each key with its list of values. `--set` makes a mapping of a key with dots."""
    if isinstance(given, str):  # from papermill: a mapping in braces, or a=1,2 b=3,4
        pairs = dict(re.findall(r"([\w.-]+)=(\S+)", given))
        given = values.parse(given, "tuning.keys") if "{" in given or not pairs else pairs
    if not isinstance(given, dict):
        return given
    found: Json = {}
    for name, item in given.items():
        if isinstance(item, dict):
            found |= _swept(item, f"{prefix}{name}.")
        elif item is not None:
            found[prefix + name] = distinct(values.infer(values.many(item)))
    return found


def _load_figure(name: str) -> str:
    if (name := name.strip().lower().replace("-", "_")) not in LOAD_FIGURES:
        hint = suggest(name, LOAD_FIGURES) or " Try output_throughput or p99_ttft_ms."
        raise ValueError(f"a level of load has no figure {name[:60]!r}.{hint}".rstrip("."))
    return name


Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, str | int | Path) else v)]
Folder = Annotated[Text, AfterValidator(lambda path: str(expand(path).absolute()))]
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
Files = Annotated[list[Folder], BeforeValidator(values.paths), Field(max_length=64)]
Image = Annotated[Text, AfterValidator(_pinned)]
Changes = dict[Annotated[str, AfterValidator(values.check_key)], Loose]  # as `--set` takes them
Flags = Annotated[
    Json, AfterValidator(lambda given: {k: flags.checked(k, v) for k, v in given.items()})
]
Experiments = Annotated[dict[str, Json], BeforeValidator(_experiments)]
Targets = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_targets)]
Swept = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_swept)]
LoadFigure = Annotated[Text, AfterValidator(_load_figure)]
# Marks a setting that cannot change a result, such as a place or a timeout. Those of `model` and
# `engine` are left out of record ids, so to mark or unmark one makes stored runs ask again.
T = TypeVar("T")
NEUTRAL = "cannot change a result"
Neutral = Annotated[T, NEUTRAL]
