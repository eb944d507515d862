"""From a name or a file to a checked profile: what it extends, itself, variables, then --set."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable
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
from dsv4lab.profile import flags, layers, schema
from dsv4lab.profile.layers import Settings as Settings
from dsv4lab.profile.schema import Profile as Profile
from dsv4lab.profile.sections import ANY_NAME, KeyPath, Mark

MAX_EXTENDS = 8
# The environment variables that set a key, unless model.from_variables is false.
VARIABLES = {
    "MODEL_ID": "model.id",
    "MODEL_DIR": "model.dir",
    "RUN_MODEL_DIR": "model.run_dir",
    "SERVED_MODEL_NAME": "model.served_name",
    "MAX_MODEL_LEN": "engine.flags.max-model-len",
}
ENDINGS = (".yaml", ".yml")


def names() -> list[str]:
    folders = (*_own_folders(), workspace.shipped("params"))
    return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})


def find(name: str | Path, child: Path | None = None) -> Path:
    """The file of the profile with this name or path. The user's own comes before a shipped one.

    `child` is a profile that extends it. The search then starts in that folder, and skips `child`.
    """
    name = str(name)
    beside = child.parent if child else Path.cwd()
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
    data = _read(path, ())
    changes = layers.pairs(settings)
    changed = layers.apply(data, changes)
    # Variables would hide a malformed section from the schema.
    their_sections = {key.partition(".")[0] for key in variables({}).values()} - {"engine"}
    well_formed = all(isinstance(changed.get(key) or {}, dict) for key in their_sections)
    switch = str(section(changed, "model").get("from_variables")).lower()
    if well_formed and switch not in ("false", "no", "off", "0"):
        changed = layers.apply(_with_variables(data), changes)
    return _checked(changed, path.name)


def change(profile: Profile, settings: Settings) -> Profile:
    """A copy of `profile` with `settings` applied, checked like any other."""
    changed = layers.apply(profile.model_dump(mode="json"), layers.pairs(settings))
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
    its_section = profile.model_dump(mode="json", include={dotted_key.partition(".")[0]})
    return flags.at(its_section, dotted_key)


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
        before = old.get(key)
        after = new.get(key)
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
    data = layers.normalised(raw, path.parent)
    if path.parent == workspace.shipped("params").resolve():
        data = {name: data[name] for name in data if name not in experiments.removed()}
    _resolve_paths(data, path)
    data.setdefault("name", re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")[:64])
    parent = data.pop("extends", None)
    if not isinstance(parent, str | None):
        raise BadInput(f"{path.name}: 'extends' takes one profile's name or path.")
    inherited = {} if parent is None else _read(find(parent, path), (*children, path))
    return layers.layered(inherited, [data])


def _resolve_paths(data: Json, file: Path) -> None:
    """Let each path in a profile's raw data start from the folder of its file."""
    for name, key in schema.paths(Mark.PATH):
        given = section(data, name).get(key)
        if isinstance(given, str):
            data[name][key] = _beside(file, given)
    for dotted in schema.keys(Mark.PATHS):
        for holder, key in holders(data, dotted):
            listed = values.paths(holder[key])
            if isinstance(listed, list):
                holder[key] = [_beside(file, str(each)) for each in listed]


def _beside(profile: Path, given: str) -> str:
    """A path that a profile's file gives, with its variables, from that file's folder."""
    expanded = os.path.expandvars(given)
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise BadInput(f"The path {given} needs the variable {unset[1]}, which is not set.")
    return str(profile.parent / expand(expanded))


def _with_variables(data: Json) -> Json:
    keys = variables(data)
    given = {name: value for name in keys if (value := os.environ.get(name, "").strip())}
    changes: list[tuple[str, Any]] = [(keys[name], value) for name, value in given.items()]
    if "MODEL_ID" in given and given["MODEL_ID"] != section(data, "model").get("id"):
        changes.append(("model.revision", None))  # the pin was the other model's
    return layers.apply(data, changes)


def from_a_run(data: Json, origin: str) -> Profile:
    """A run's profile. It has a section for each experiment that was installed at the time."""
    installed = schema.whole().model_fields
    return from_json({name: data[name] for name in data if name in installed}, origin)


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
        from dsv4lab.profile.mistakes import explain

        problems = [explain(problem, variables({})) for problem in error.errors()[:20]]
    separator = " " if len(problems) == 1 else "\n  "
    raise BadInput(f"{origin}:{separator}{separator.join(problems)}")
