"""From a name or a file to a checked profile: what it extends, itself, variables, then --set."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from dsv4lab import files, workspace
from dsv4lab.errors import BadInput, suggest
from dsv4lab.files import Json, expand, section
from dsv4lab.profile import flags, launch_paths, secret_flags, values
from dsv4lab.profile.schema import Profile as Profile
from dsv4lab.profile.schema import Section
from dsv4lab.profile.values import KEYS

Settings = Mapping[str, Any] | Iterable[str] | str | None
MAX_EXTENDS = 8
VARIABLES: dict[str, str] = KEYS["variables"]
FLAGS = (("engine", "flags"), ("releases", "flags"))
ENDINGS = (".yaml", ".yml")
HUBS = {"huggingface", "modelscope"}


def names() -> list[str]:
    folders = (*_own_folders(), workspace.shipped("params"))
    return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})


def find(name: str | Path, child: Path | None = None) -> Path:
    """The file of the profile with this name or path. The user's own comes before a shipped one.

    `child` is a profile that extends it. The search then starts in that folder, and skips `child`.
    """
    name, beside = str(name), child.parent if child else Path.cwd()
    spellings = [stem + end for stem in (name, name.replace("_", "-")) for end in ENDINGS]
    for folder in (beside, *_own_folders(), workspace.shipped("params")):
        for path in (folder / expand(name), *(folder / spelling for spelling in spellings)):
            if path.is_file() and path.resolve() != child:
                if folder != beside and folder == workspace.shipped("params"):
                    _note_shipped(path)
                return path.resolve()
    known = ", ".join(names()) or "none here"
    raise BadInput(f"No profile '{name}'.{suggest(name, names())} Profiles: {known}.")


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
    path = find(profile)
    data, changes = _read(path, ()), _pairs(settings)
    changed = _apply(data, changes)
    # Variables would hide a malformed section from the schema.
    well_formed = all(isinstance(changed.get(key) or {}, dict) for key in ("model", "topk_sweep"))
    switch = str(section(changed, "model").get("from_variables")).lower()
    if well_formed and switch not in ("false", "no", "off", "0"):
        changed = _apply(_with_variables(data), changes)
    return _checked(changed, path.name)


def change(profile: Profile, settings: Settings) -> Profile:
    """A copy of `profile` with `settings` applied, checked like any other."""
    changed = _apply(profile.model_dump(mode="json"), _pairs(settings))
    return _checked(changed, f"profile {profile.name}")


def save(profile: Profile, path: Path) -> None:
    """Write a profile that stands alone. Its paths within that folder become relative."""
    data = profile.model_dump(mode="json", exclude_defaults=True)
    data = files.map_text(data, lambda text: text.removeprefix(f"{path.parent}/"))
    files.write(path, yaml.safe_dump(data, sort_keys=False, allow_unicode=True))


def can_change_a_result(dotted_key: str) -> bool:
    """Whether a setting can change a result. One inside a section that cannot, cannot either."""
    name, _, rest = dotted_key.replace("-", "_").lower().partition(".")
    if name in Profile.neutral_keys():
        return False
    default = Profile.model_fields[name].default if name in Profile.model_fields else None
    return not (isinstance(default, Section) and rest.partition(".")[0] in default.neutral_keys())


def value(profile: Profile, dotted_key: str) -> Any:
    """The setting with this key, or None."""
    return flags.at(profile.model_dump(mode="json"), dotted_key)


def holders(data: Json, dotted_key: str) -> Iterable[tuple[Json, str]]:
    """Each mapping that gives this setting, with its key there: the profile, an arm or a case."""
    name, last = dotted_key.split(".")
    cases = [section(case, "set") for case in section(data, "negative_cases").values()]
    for changes in (data, *section(data, "topk_sweep", "arms").values(), *cases):
        for holder, key in ((section(changes), dotted_key), (section(changes, name), last)):
            if holder.get(key) is not None:
                yield holder, key


def differences(first: Profile, second: Profile) -> dict[str, tuple[Any, Any]]:
    """Both values of every dotted key in which two profiles differ."""
    return dict(_unlike(first.model_dump(), second.model_dump(), ""))


def _unlike(old: Json, new: Json, prefix: str) -> Iterable[tuple[str, tuple[Any, Any]]]:
    """Each key that differs. A removed mapping is named whole, as `--set` would remove it."""
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(after, dict) and isinstance(before, dict | None):
            yield from _unlike(before or {}, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}", (before, after)


def _own_folders() -> list[Path]:
    folders = (workspace.root() / "params", Path.cwd() / "params")
    return [f for f in folders if f.resolve() != workspace.shipped("params").resolve()]


@functools.cache
def _note_shipped(path: Path) -> None:
    """Say once that a shipped profile is used, since the user may have an edited copy elsewhere."""
    checkout = workspace.shipped("params").parent
    if workspace.root() != checkout or not Path.cwd().is_relative_to(checkout.resolve()):
        print(f"Using the shipped profile {path}. No copy of yours was found.", file=sys.stderr)


def _read(path: Path, children: tuple[Path, ...]) -> Json:
    if path in children or len(children) > MAX_EXTENDS:
        chain = " -> ".join(file.name for file in (*children, path))
        raise BadInput(f"'extends' goes in a circle or past {MAX_EXTENDS} levels: {chain}.")
    raw = values.parse(files.read_text(path, values.MAX_BYTES), path.name)
    if not isinstance(raw, dict):
        raise BadInput(f"{path.name} must hold settings as 'key: value' lines.")
    data: Json = secret_flags.lifted(launch_paths.resolved(_canonical(raw, ()), path.parent))
    for name, key in (dotted.split(".") for dotted in KEYS["paths"]):
        if isinstance(given := section(data, name).get(key), str):
            data[name][key] = _beside(path, given)
    for dotted in KEYS["path_lists"]:
        for holder, key in holders(data, dotted):
            if isinstance(named := values.paths(holder[key]), list):
                holder[key] = [_beside(path, str(each)) for each in named]
    data.setdefault("name", re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")[:64])
    parent = data.pop("extends", None)
    if not isinstance(parent, str | None):
        raise BadInput(f"{path.name}: 'extends' takes one profile's name or path.")
    return _layered({} if parent is None else _read(find(parent, path), (*children, path)), [data])


def _beside(profile: Path, given: str) -> str:
    """A path that a profile's file gives, with its variables, from that file's folder."""
    expanded = os.path.expandvars(given)
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise BadInput(f"The path {given} needs the variable {unset[1]}, which is not set.")
    return str(profile.parent / expand(expanded))


def _spell(key: str, under: tuple[str, ...]) -> str:
    """The one spelling of a key. Names that the user or another program chose stay as they are."""
    key = key.strip()
    match under:
        case ("model", "overrides") | ("experiments", _):
            return key.replace("-", "_")
        case ("tool_calls", "speculation_toggle", *_) | ("experiments",):
            return key
        case ("engine" | "releases", "flags" | "env", *_) | ("model", "overrides", *_):
            return key
        case ("tuning", "keys", *_):
            return key
        case ("topk_sweep", "arms", *_) | ("negative_cases",) | ("negative_cases", _, "set", *_):
            return key
    return key.replace("-", "_").lower()


def _canonical(value: Any, under: tuple[str, ...]) -> Any:
    """A value with each key in its one spelling. `under` is the path to the value."""
    if under[:1] == ("experiments",) and len(under) > 2:
        return value  # the user's own data
    if isinstance(value, list):
        return [_canonical(item, under) for item in value]
    if not isinstance(value, Mapping):
        return value
    result: Json = {}
    for key, item in value.items():
        name = _spell(str(key), under)
        if under in FLAGS:
            name, item = flags.setting(name, item)
        if name in result:
            raise BadInput(f"'{'.'.join((*under, name))}' is given twice, in two spellings.")
        result[name] = _canonical(item, (*under, name))
    return result


def _merge(base: Json, top: Json) -> Json:
    merged = values.merged(base, top)
    if given := section(top, "engine", "flags"):
        own = flags.merged(section(base, "engine", "flags"), given)
        merged["engine"] = merged["engine"] | {"flags": own}
    return merged


def _pairs(settings: Settings) -> list[tuple[str, Any]]:
    if isinstance(settings, Mapping):
        return list(settings.items())
    if isinstance(settings, str):
        settings = re.split(r"\s+(?=[\w.+-]+=)", settings.strip())
    pairs = []
    for setting in filter(None, settings or ()):
        key, equals, text = str(setting).partition("=")
        if not equals or not key.strip():
            raise BadInput(f"'{str(setting)[:60]}' is not KEY=VALUE, such as needle.lengths=2K,8K.")
        pairs.append((key, values.parse(text, f"The value of {key[:80]}")))
    return pairs


def _apply(data: Json, changes: Iterable[tuple[str, Any]]) -> Json:
    layers = []
    for key, value in changes:
        parts = values.check_key(f"engine.flags.{key}" if key.startswith("-") else key).split(".")
        if tuple(_spell(part, ()) for part in parts[:2]) in FLAGS and parts[2:]:
            parts[2:] = [".".join(parts[2:])]  # a dotted flag is one key
        for part in reversed(parts):
            value = {part: value}
        values.check(value, f"The value of {key[:80]}")
        layers.append(secret_flags.lifted(launch_paths.resolved(_canonical(value, ()), Path())))
    return _layered(data, layers)


def _layered(base: Json, layers: list[Json]) -> Json:
    """Merge layers onto `base`. A new hub drops its revision, and a flag beats its `releases`."""
    top = functools.reduce(values.merged, layers, Json())
    merged = functools.reduce(_merge, layers, base)
    sources = {str(section(data, "model").get("source")).lower() for data in (base, merged)}
    if sources == HUBS and "revision" not in section(top, "model"):
        merged = _merge(merged, {"model": {"revision": None}})  # it was the other hub's commit
    given = section(top, "engine", "flags")
    if given and "releases" not in top and isinstance(base.get("releases"), list):
        merged = merged | {"releases": [_without(given, entry) for entry in base["releases"]]}
    return merged


def _without(given: Json, release: Any) -> Any:
    own = section(release, "flags")
    return release | {"flags": flags.yielding(own, given)} if own else release


def _with_variables(data: Json) -> Json:
    given = {name: value for name in VARIABLES if (value := os.environ.get(name, "").strip())}
    if section(data, "topk_sweep").get("key", "index_topk") != "index_topk":
        given.pop("TOPKS", None)
    changes: list[tuple[str, Any]] = [(VARIABLES[name], value) for name, value in given.items()]
    if "MODEL_ID" in given and given["MODEL_ID"] != section(data, "model").get("id"):
        changes.append(("model.revision", None))  # the pin was the other model's
    return _apply(data, changes)


def from_json(data: Json, origin: str) -> Profile:
    """A stored profile. `origin` names the data in an error.

    A timeout over the limit becomes the limit, so that a run that was stored with one opens.
    """
    for name in ("engine", "requests"):
        for key, given in section(data, name).items():
            if key.endswith("timeout_s") and isinstance(given, float):
                data = values.merged(data, {name: {key: min(given, values.MAX_SECONDS)}})
    return _checked(data, origin)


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
        as_deep = [k for k in every if len(k) == len(path)]
        siblings = [k[-1] for k in as_deep if all(map(fnmatchcase, path, k[:-1]))]
        if len(path) == 1:
            siblings.append("extends")
        elsewhere = [".".join(k) for k in every if k[-1] == path[-1] and "*" not in k]
        if path[-1] == "index_topk":
            elsewhere = ["model.overrides.index_topk"]
        hint = f" Did you mean '{elsewhere[0]}'?" if len(elsewhere) == 1 else ""
        hint = hint or suggest(path[-1], siblings) or f" Known here: {', '.join(siblings)}."
        return f"unknown key '{key[:100]}'.{hint}"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "is missing"
    elif problem["type"] in ("model_type", "dict_type"):
        message = "must hold 'key: value' lines, with a space after each colon"
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {str(problem['input'])[:60]!r}"
    variable = next((n for n, k in VARIABLES.items() if k.startswith(key) and key), None)
    if variable and os.environ.get(variable, "\0") in message:
        message += f" (from {variable})"
    return f"{key}: {message}." if key else f"{message}."


def _keys(model: type[Section], under: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
    """Every key of the schema, as a path. A * stands for a name that the user chooses."""
    for name, field in model.model_fields.items():
        yield (*under, name)
        inner = get_args(field.annotation)
        path = (*under, name, "*") if inner[:1] == (str,) else (*under, name)
        for kind in (field.annotation, *inner):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, path)
