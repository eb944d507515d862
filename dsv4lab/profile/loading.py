"""From a name or a file to a checked profile: what it extends, itself, variables, then --set."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from dsv4lab import files, workspace
from dsv4lab.errors import BadInput, suggest
from dsv4lab.files import Json, expand
from dsv4lab.profile import document
from dsv4lab.profile.schema import Profile

Settings = Mapping[str, Any] | Iterable[str] | str | None
MAX_EXTENDS = 8
VARIABLES = {
    "MODEL_ID": "model.id",
    "MODEL_DIR": "model.dir",
    "RUN_MODEL_DIR": "model.run_dir",
    "SERVED_MODEL_NAME": "model.served_name",
    "MAX_MODEL_LEN": "engine.flags.max-model-len",
    "TOPKS": "topk_sweep.values",
}
FLAGS = (("engine", "flags"), ("releases", "flags"))
HUBS = {"huggingface", "modelscope"}
PATH_KEYS = (
    ("model", "dir"),
    ("model", "run_dir"),
    ("needle", "text"),
    ("patches", "pack"),
    ("patches", "vllm_dir"),
)


def names() -> list[str]:
    folders = (workspace.root() / "params", workspace.shipped("params"))
    return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})


def shipped(name: str) -> Profile:
    """A profile as it ships, whatever this workspace and its variables say."""
    path = workspace.shipped("params") / f"{name}.yaml"
    return _checked(_read(path, ()), path.name)


def written(value: object) -> str:
    """A value as `--set` takes it."""
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z/~][\w./:@+-]*", value)
    return str(value) if plain else json.dumps(value)


def load(profile: str | Path, settings: Settings = None) -> Profile:
    """The profile with this name or path, with `settings` (KEY=VALUE, or a mapping) on top."""
    path = _find(str(profile), Path.cwd())
    data = _read(path, ())
    changes = _pairs(settings)
    changed = _apply(data, changes)
    if _honours_variables(changed):
        changed = _apply(_with_variables(data), changes)
    return _checked(changed, path.name)


def change(profile: Profile, settings: Settings) -> Profile:
    """A copy of `profile` with `settings` applied, checked like any other."""
    return _checked(
        _apply(profile.model_dump(mode="json"), _pairs(settings)), f"profile {profile.name}"
    )


def differences(first: Profile, second: Profile) -> dict[str, tuple[Any, Any]]:
    """Both values of every dotted key in which two profiles differ."""
    return dict(_unlike(first.model_dump(), second.model_dump(), ""))


def _unlike(old: Json, new: Json, prefix: str) -> Iterable[tuple[str, tuple[Any, Any]]]:
    """A mapping that was removed is named whole, as `--set` would remove it."""
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(after, dict) and isinstance(before, dict | None):
            yield from _unlike(before or {}, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}", (before, after)


def from_json(data: Json, origin: str) -> Profile:
    return _checked(data, origin)


def _find(name: str, beside: Path, but: Path | None = None) -> Path:
    folders = (beside, workspace.root() / "params", workspace.shipped("params"))
    spellings = (name, name.replace("_", "-"))
    given = [f / f"{s}{end}" for f in folders for s in spellings for end in (".yaml", ".yml")]
    for path in (beside / expand(name), folders[1] / name, *given):
        if path.is_file() and path.resolve() != but:
            return path.resolve()
    known = ", ".join(names()) or "none here"
    raise BadInput(f"No profile '{name}'.{suggest(name, names())} Profiles: {known}.")


def _read(path: Path, children: tuple[Path, ...]) -> Json:
    if path in children or len(children) > MAX_EXTENDS:
        chain = " -> ".join(file.name for file in (*children, path))
        raise BadInput(f"'extends' goes in a circle or past {MAX_EXTENDS} levels: {chain}.")
    raw = document.parse(files.read_text(path, document.MAX_BYTES), path.name)
    if not isinstance(raw, dict):
        raise BadInput(f"{path.name} must hold settings as 'key: value' lines.")
    data: Json = _canonical(raw, ())
    for section, key in PATH_KEYS:
        if isinstance(data.get(section), dict) and isinstance(data[section].get(key), str):
            data[section][key] = str(path.parent / expand(_expand(data[section][key])))
    data.setdefault("name", re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")[:64])
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if not isinstance(parent, str):
        raise BadInput(f"{path.name}: 'extends' takes one profile's name or path.")
    return _layered(_read(_find(parent, path.parent, path), (*children, path)), [data])


def _expand(path: str) -> str:
    expanded = os.path.expandvars(path)
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise BadInput(f"The path {path} needs the variable {unset[1]}, which is not set.")
    return expanded


def _spell(key: str, under: tuple[str, ...]) -> str:
    """The one spelling of a key. Names that the user or another program chose stay as they are."""
    key = key.strip()
    match under:
        case ("engine" | "releases", "flags"):
            return key.lstrip("-").replace("_", "-").lower()
        case ("model", "overrides"):
            return key.replace("-", "_")
        case ("tool_calls", "speculation_toggle", *_):
            return key
        case ("engine" | "releases", "flags" | "env", *_) | ("model", "overrides", *_):
            return key
        case ("topk_sweep", "arms", *_) | ("negative_cases",) | ("negative_cases", _, "set", *_):
            return key
    return key.replace("-", "_").lower()


def _canonical(value: Any, under: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_canonical(item, under) for item in value]
    if not isinstance(value, Mapping):
        return value
    result: Json = {}
    for key, item in value.items():
        name = _spell(str(key), under)
        if under in FLAGS and name.startswith("no-") and item is not None:
            # Stored as the flag set to false, so that another profile or a sweep can turn it on.
            name, item = name[3:], str(item).lower() in ("false", "no")
        if name in result:
            raise BadInput(f"'{'.'.join((*under, name))}' is given twice, in two spellings.")
        result[name] = _canonical(item, (*under, name))
    return result


def _merge(base: Json, top: Json) -> Json:
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both and value else value
    return merged


def _pairs(settings: Settings) -> list[tuple[str, Any]]:
    if isinstance(settings, Mapping):
        return list(settings.items())
    if isinstance(settings, str):
        settings = re.split(r"\s+(?=[\w.-]+=)", settings.strip())
    pairs = []
    for setting in filter(None, settings or ()):
        key, equals, text = str(setting).partition("=")
        if not equals or not key.strip():
            raise BadInput(f"'{setting}' is not KEY=VALUE, such as needle.lengths=2K,8K.")
        pairs.append((key, document.parse(text, f"The value of {key}")))
    return pairs


def _apply(data: Json, changes: Iterable[tuple[str, Any]]) -> Json:
    layers = []
    for key, value in changes:
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(_canonical(value, ()))
    return _layered(data, layers)


def _layered(base: Json, layers: list[Json]) -> Json:
    """Later wins, also over what `base` says of the same thing in another place."""
    top, merged = (functools.reduce(_merge, layers, first) for first in (Json(), base))
    sources = {str(_under(data, "model").get("source")).lower() for data in (base, merged)}
    if sources == HUBS and "revision" not in _under(top, "model"):
        merged = _merge(merged, {"model": {"revision": None}})  # it was the other hub's commit
    given = _under(top, "engine", "flags")
    if given and "releases" not in top and isinstance(base.get("releases"), list):
        merged = merged | {"releases": [_without(given, entry) for entry in base["releases"]]}
    return merged


def _without(flags: Json, release: Any) -> Any:
    own = _under(release, "flags")
    return release | {"flags": {k: v for k, v in own.items() if k not in flags}} if own else release


def _under(data: Any, *keys: str) -> Json:
    """The mapping at these keys. What is something else is left for the schema to refuse."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _with_variables(data: Json) -> Json:
    given = {name: value for name in VARIABLES if (value := os.environ.get(name, "").strip())}
    if (data.get("topk_sweep") or {}).get("key", "index_topk") != "index_topk":
        given.pop("TOPKS", None)
    changes: list[tuple[str, Any]] = [(VARIABLES[name], value) for name, value in given.items()]
    if "MODEL_ID" in given and given["MODEL_ID"] != (data.get("model") or {}).get("id"):
        changes.append(("model.revision", None))  # the pin was the other model's
    return _apply(data, changes)


def _honours_variables(data: Json) -> bool:
    sections = [data.get(name) or {} for name in ("model", "topk_sweep")]
    if not all(isinstance(section, dict) for section in sections):
        return False
    return str(sections[0].get("from_variables")).lower() not in ("false", "no", "off", "0")


def _checked(data: Json, origin: str) -> Profile:
    try:
        return Profile.model_validate(data)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()[:20]]
    separator = " " if len(problems) == 1 else "\n  "
    raise BadInput(f"{origin}:{separator}{separator.join(problems)}")


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"] if not isinstance(part, int)]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        every = list(_keys(Profile, ()))
        siblings = [k[-1] for k in every if _matches(k[:-1], path[:-1])] + ["extends"] * (
            len(path) == 1
        )
        elsewhere = [".".join(k) for k in every if k[-1] == path[-1] and "*" not in k]
        if path[-1] == "index_topk":
            elsewhere = ["model.overrides.index_topk"]
        hint = f" Did you mean '{elsewhere[0]}'?" if len(elsewhere) == 1 else ""
        hint = hint or suggest(path[-1], siblings) or f" Known here: {', '.join(siblings)}."
        return f"unknown key '{key}'.{hint}"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "is missing"
    elif problem["type"] in ("model_type", "dict_type"):
        message = "must hold 'key: value' lines, with a space after each colon"
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {str(problem['input'])[:60]!r}"
    variable = next((n for n, k in VARIABLES.items() if k.startswith(key) and key), None)
    from_variable = variable and os.environ.get(variable, "\0") in message
    return f"{key}: " * bool(key) + message + f" (from {variable})" * bool(from_variable) + "."


def _keys(section: type[BaseModel], under: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (*under, name)
        inner = get_args(field.annotation)
        for kind in (field.annotation, *inner):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, (*under, name, *"*" * (inner[:1] == (str,))))


def _matches(pattern: tuple[str, ...], path: list[str]) -> bool:
    return len(pattern) == len(path) and all(
        a in (b, "*") for a, b in zip(pattern, path, strict=True)
    )
