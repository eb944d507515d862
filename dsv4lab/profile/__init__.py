"""From a name or a file to a checked profile: what it extends, itself, variables, then --set."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dsv4lab import experiments, workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json, expand, section
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput, suggest
from dsv4lab.profile import flags, launch_paths, schema, secret_flags
from dsv4lab.profile.schema import Profile as Profile
from dsv4lab.profile.sections import ANY_NAME, KeyPath, Mark

Settings = Mapping[str, Any] | Iterable[str] | str | None
MAX_EXTENDS = 8
# The environment variables that set a key, unless model.from_variables is false.
VARIABLES = {
    "MODEL_ID": "model.id",
    "MODEL_DIR": "model.dir",
    "RUN_MODEL_DIR": "model.run_dir",
    "SERVED_MODEL_NAME": "model.served_name",
    "MAX_MODEL_LEN": "engine.flags.max-model-len",
}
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
    their_sections = {key.partition(".")[0] for key in variables({}).values()} - {"engine"}
    well_formed = all(isinstance(changed.get(key) or {}, dict) for key in their_sections)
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
    path = tuple(dotted_key.replace("-", "_").lower().split("."))
    return not {path[:1], path[:2]} & set(schema.paths(Mark.NEUTRAL))


def variables(data: Json) -> dict[str, str]:
    """The environment variables that set a key of the profile with this raw data."""
    found = dict(VARIABLES)
    for each in experiments.sections():
        found |= each.variables(data)
    return found


def arms(profile: Profile) -> dict[str, Json]:
    """The changes of each arm that the profile compares, by the arm's name."""
    return {name: changes for _, name, changes in placed_arms(profile)}


def placed_arms(profile: Profile) -> Iterable[tuple[str, str, Json]]:
    """Each arm: the dotted key of the setting that lists it, its name and its changes."""
    for key in schema.keys(Mark.ARMS):
        for name, changes in attrgetter(key)(profile).items():
            yield key, name, changes


def value(profile: Profile, dotted_key: str) -> Any:
    """The setting with this key, or None."""
    return flags.at(profile.model_dump(mode="json"), dotted_key)


def holders(data: Json, dotted_key: str) -> Iterable[tuple[Json, str]]:
    """Each mapping that gives this setting, with its key there: the profile, an arm or a case."""
    name, last = dotted_key.split(".")
    nested = [found for path in schema.paths(Mark.CHANGES) for found in _at(data, path)]
    for changes in (data, *nested):
        for holder, key in ((section(changes), dotted_key), (section(changes, name), last)):
            if holder.get(key) is not None:
                yield holder, key


def _at(data: Any, path: KeyPath) -> list[Any]:
    """What raw data holds at a key's path."""
    found = [data]
    for name in path:
        mappings = [section(each) for each in found]
        found = [v for each in mappings for k, v in each.items() if name in (k, ANY_NAME)]
    return found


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
    if path.parent == workspace.shipped("params").resolve():
        data = _installed(data, "extends")
    for name, key in schema.paths(Mark.PATH):
        if isinstance(given := section(data, name).get(key), str):
            data[name][key] = _beside(path, given)
    for dotted in schema.keys(Mark.PATHS):
        for holder, key in holders(data, dotted):
            if isinstance(named := values.paths(holder[key]), list):
                holder[key] = [_beside(path, str(each)) for each in named]
    data.setdefault("name", re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")[:64])
    parent = data.pop("extends", None)
    if not isinstance(parent, str | None):
        raise BadInput(f"{path.name}: 'extends' takes one profile's name or path.")
    return _layered({} if parent is None else _read(find(parent, path), (*children, path)), [data])


def _installed(data: Json, *kept: str) -> Json:
    """Our own data, less the sections of experiments that have been removed."""
    known = {*schema.whole().model_fields, *kept}
    return {name: settings for name, settings in data.items() if name in known}


def _beside(profile: Path, given: str) -> str:
    """A path that a profile's file gives, with its variables, from that file's folder."""
    expanded = os.path.expandvars(given)
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise BadInput(f"The path {given} needs the variable {unset[1]}, which is not set.")
    return str(profile.parent / expand(expanded))


def _spell(key: str, under: tuple[str, ...]) -> str:
    """The one spelling of a key. Names that the user or another program chose stay as they are."""
    key = key.strip()
    if under == ("model", "overrides") or (under[:1] == ("experiments",) and len(under) == 2):
        return key.replace("-", "_")
    if _holds_names(under):
        return key
    return key.replace("-", "_").lower()


def _holds_names(path: KeyPath) -> bool:
    """Whether the keys at this path are names that someone chose, and not settings of ours."""

    def starts_with(pattern: KeyPath) -> bool:
        return len(path) >= len(pattern) and all(map(fnmatchcase, path, pattern))

    is_in_a_mapping = any(map(starts_with, schema.paths(dict)))
    is_a_section = any(
        len(known) == len(path) and starts_with(known) for known in schema.sections()
    )
    return is_in_a_mapping and not is_a_section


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
    keys = variables(data)
    given = {name: value for name in keys if (value := os.environ.get(name, "").strip())}
    changes: list[tuple[str, Any]] = [(keys[name], value) for name, value in given.items()]
    if "MODEL_ID" in given and given["MODEL_ID"] != section(data, "model").get("id"):
        changes.append(("model.revision", None))  # the pin was the other model's
    return _apply(data, changes)


def from_a_run(data: Json, origin: str) -> Profile:
    """A run's profile. It has a section for each experiment that was installed at the time."""
    return from_json(_installed(data), origin)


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
        return schema.whole().model_validate(data)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()[:20]]
    separator = " " if len(problems) == 1 else "\n  "
    raise BadInput(f"{origin}:{separator}{separator.join(problems)}")


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"] if not isinstance(part, int)]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        every = schema.every_path()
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
    variable = next((n for n, k in variables({}).items() if k.startswith(key) and key), None)
    if variable and os.environ.get(variable, "\0") in message:
        message += f" (from {variable})"
    return f"{key}: {message}." if key else f"{message}."
