"""What differs between two launches, one change at a time, and the profile of any mixture.

    changes = Changes(good, bad)
    [change.key for change in changes]  # ["mine.patch", "engine.flags.block-size", ...]
    changes.mixed({1})                  # GOOD with BAD's block-size

What cannot reach the engine, such as a port or the needles' lengths, is BAD's in every mixture.
"""

import copy
import functools
import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv4lab import profile as profiles
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, flags
from dsv4lab.server import engines, patching, weights

KeyPath = tuple[str, ...]
# Each of these groups of settings is one change, since its members mean nothing apart.
ENGINE = (
    *("engine.python", "stack.image", "engine.install", "engine.kind", "engine.launcher"),
    *("stack.packages", "patches.vllm_dir"),
)
MODEL = ("model.id", "model.revision", "model.dir", "model.source", "model.size", "model.stand_in")
PACK = ("patches.pack", "patches.pack_version")
SINGLE = (
    *("engine.entry", "requests.thinking"),
    *("patches.gpu", "patches.compute_units", "patches.gemm_tables"),
)
MAPPINGS = ("model.overrides", "engine.flags", "engine.env")
PATCH_LISTS = ("skip", "enable")
TIMEOUTS = ("engine.start_timeout_s", "engine.health_timeout_s", "requests.timeout_s")


@dataclass(frozen=True)
class Change:
    """One difference. `good` and `bad` are its values as they are shown, and None is not set."""

    key: str  # a dotted key, or the name of a file
    good: Any
    bad: Any

    def undo(self, data: Json) -> None:
        """Give the raw data of BAD's profile GOOD's side of this change."""
        raise NotImplementedError

    def shown(self) -> Json:
        name = self.key.rpartition(".")[2]  # by which a secret is known
        good, bad = (privacy.redact({name: value})[name] for value in (self.good, self.bad))
        return {"key": self.key, "good": good, "bad": bad}


@dataclass(frozen=True)
class Setting(Change):
    of_good: dict[KeyPath, Any]

    def undo(self, data: Json) -> None:
        for path, value in self.of_good.items():
            holder = files.section(data, *path[:-1])
            if value is None:
                holder.pop(path[-1], None)
            else:
                holder[path[-1]] = copy.deepcopy(value)


@dataclass(frozen=True)
class Key(Change):
    """A flag, a variable, an override, or a key in their JSON, where null is a value too."""

    path: KeyPath
    of_good: Json  # the key with its value, or nothing

    def undo(self, data: Json) -> None:
        holder = files.section(data, *self.path[:-1])
        if self.of_good:
            holder.update(copy.deepcopy(self.of_good))
        else:
            del holder[self.path[-1]]


@dataclass(frozen=True)
class Listed(Change):
    """One of our patches, which only one end has in patches.skip or in patches.enable."""

    def undo(self, data: Json) -> None:
        _, name, id = self.key.split(".")
        others = [each for each in data["patches"][name] if each != id]
        data["patches"][name] = [*others, id] if self.good else others


@dataclass(frozen=True)
class OwnFile(Change):
    """A diff or an edited copy of the user's. Its values are paths."""

    follows: tuple[str, ...]  # the names of the files before it in GOOD. Diffs apply in order

    def undo(self, data: Json) -> None:
        paths = data["patches"]["files"]
        if self.bad:
            place = paths.index(self.bad)
            del paths[place]
        else:
            earlier = [n for n, path in enumerate(paths) if Path(path).name in self.follows]
            place = max(earlier, default=-1) + 1
        if self.good:
            paths.insert(place, self.good)


@dataclass(frozen=True)
class Kernels(Change):
    def undo(self, data: Json) -> None:
        _set_kernels(data, self.good)


class Changes(list[Change]):
    """The changes from GOOD to BAD. Those that others may need come first."""

    def __init__(self, good: Profile, bad: Profile) -> None:
        longest = {key: max(profiles.value(end, key) for end in (good, bad)) for key in TIMEOUTS}
        self.good = good
        self.bad = profiles.change(bad, longest)  # a mixture may be as slow as either end
        old = _raw(good)
        self._raw_bad = new = _raw(self.bad)
        self.extend(_engine(good, bad))
        if weights.location(good.model) != weights.location(bad.model):
            self.extend(_together(MODEL, good, bad))
        self.extend(_together(PACK, good, bad))
        for key in SINGLE:
            self.extend(_together((key,), good, bad))
        self.extend(_our_patches(good, bad))
        self.extend(_own_files(old["patches"]["files"], new["patches"]["files"]))
        if _kernels(good) != _kernels(bad):
            self.append(Kernels("patches.kernels", _kernels(good), _kernels(bad)))
        for key in MAPPINGS:
            path = tuple(key.split("."))
            self.extend(_within(path, files.section(old, *path), files.section(new, *path)))

    def mixed(self, kept: Collection[int]) -> Profile:
        """BAD with only these of its changes. Raises BadInput if they do not fit together."""
        if len(kept) == len(self):
            return self.bad
        data = copy.deepcopy(self._raw_bad)
        for number, change in enumerate(self):
            if number not in kept:
                change.undo(data)
        mixed = profiles.from_json(data, "A mixture")
        if mixed.model != self.bad.model:  # it needs a runtime tree of its own
            mixed = profiles.change(mixed, {"model.run_dir": None})
        patching.plan(mixed)  # a diff may need another, or another release
        if _kernels(mixed) != mixed.patches.kernels:
            raise BadInput("The fast kernels were not tried with these patches and this software.")
        return mixed

    def keys(self, numbers: Collection[int]) -> list[str]:
        return [self[number].key for number in sorted(numbers)]


def _raw(profile: Profile) -> Json:
    """A profile's data, with its lists of patches spelt out and the JSON in its flags read."""
    data = profile.model_dump(mode="json")
    data["patches"]["skip"] = patching.skipped(profile)
    data["patches"]["files"] = listed_files(profile)
    if profile.patches.kernels:
        _set_kernels(data, _kernels(profile))
    for name, value in data["engine"]["flags"].items():
        if isinstance(value, str) and value.lstrip().startswith("{"):
            data["engine"]["flags"][name] = flags.decoded(value)
    return data


def _together(keys: tuple[str, ...], good: Profile, bad: Profile) -> Iterator[Setting]:
    """One change for these settings, named after the first that differs."""
    old = {key: profiles.value(good, key) for key in keys}
    new = {key: profiles.value(bad, key) for key in keys}
    if differing := [key for key in keys if old[key] != new[key]]:
        of_good = {tuple(key.split(".")): value for key, value in old.items()}
        yield Setting(differing[0], old[differing[0]], new[differing[0]], of_good)


def _engine(good: Profile, bad: Profile) -> Iterator[Setting]:
    """The engine's release. Its values say which version each interpreter has."""

    def with_version(value: Any, profile: Profile) -> Any:
        python = engines.find(profile.engine)
        version = engines.describe(python).get(profile.engine.kind) if python else None
        return f"{value or python} ({engines.label(profile)} {version})" if version else value

    for change in _together(ENGINE, good, bad):
        shown = with_version(change.good, good), with_version(change.bad, bad)
        yield Setting(change.key, *shown, change.of_good)


def _within(path: KeyPath, old: Json, new: Json) -> Iterator[Key]:
    """Each key that differs. Where both ends have a mapping, each key within it."""
    for name in old | new:
        inner = (*path, name)
        before, after = ({name: end[name]} if name in end else {} for end in (old, new))
        if isinstance(old.get(name), dict) and isinstance(new.get(name), dict):
            yield from _within(inner, old[name], new[name])
        elif json.dumps(before, sort_keys=True) != json.dumps(after, sort_keys=True):  # True == 1
            good, bad = ("null" if at == {name: None} else at.get(name) for at in (before, after))
            yield Key(".".join(inner), good, bad, inner, before)


def _our_patches(good: Profile, bad: Profile) -> Iterator[Listed]:
    """Each patch that one end skips or enables. One that neither would get is left out."""
    enabled = {*good.patches.enable, *bad.patches.enable}
    for name in PATCH_LISTS:
        old = patching.skipped(good) if name == "skip" else good.patches.enable
        new = patching.skipped(bad) if name == "skip" else bad.patches.enable
        for id in sorted({*old} ^ {*new}):
            is_wanted = id in enabled or any(_may_need(end, id) for end in (good, bad))
            if is_wanted and id != patching.FAST_KERNELS:
                yield Listed(f"patches.{name}.{id}", id in old, id in new)


def _may_need(profile: Profile, id: str) -> bool:
    survey = patching.plan(profile)
    return survey is None or survey.findings[id].status == "needed"


def _kernels(profile: Profile) -> str | None:
    """The trial whose fast kernels really run. It holds only for the stack that it was made on."""
    survey = patching.plan(profile) if profile.patches.kernels else None
    return profile.patches.kernels if survey and patching.FAST_KERNELS in survey.built else None


def _set_kernels(data: Json, trial: str | None) -> None:
    settings = data["patches"]
    settings["kernels"] = trial
    settings["skip"] = [id for id in settings["skip"] if id != patching.FAST_KERNELS]
    if not trial:  # or the profile would get the latest trial when it is loaded
        settings["skip"].append(patching.FAST_KERNELS)


def listed_files(profile: Profile) -> list[str]:
    """The files of patches.files in their order, with those of a folder one by one."""
    survey = patching.plan(profile) if profile.patches.files else None
    if not survey:
        return list(profile.patches.files)
    listed = []
    for path in map(Path, profile.patches.files):
        if not path.is_dir():
            listed.append(str(path))
            continue
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.name in survey.own.names and file.is_file() and not is_hidden:
                listed.append(str(file))
    return listed


def _own_files(old: list[str], new: list[str]) -> Iterator[OwnFile]:
    """Each file that one end lacks. Two versions of a file with one name are one change."""

    @functools.cache
    def content(path: str) -> tuple[str, str]:
        data = Path(path).read_bytes() if Path(path).is_file() else path.encode()
        is_a_diff = Path(path).suffix in (".patch", ".diff")  # a copy's name says where it goes
        return "" if is_a_diff else Path(path).name, hashlib.sha256(data).hexdigest()

    as_in_bad = {content(path): path for path in new}
    in_order = [as_in_bad.get(content(path), path) for path in old]
    only_old = [path for path in old if content(path) not in as_in_bad]
    only_new = [path for path in new if content(path) not in set(map(content, old))]
    name_counts = Counter(Path(path).name for path in only_old)
    name_counts |= Counter(Path(path).name for path in only_new)
    by_key: dict[str, dict[str, str]] = {}
    for side, paths in (("bad", only_new), ("good", only_old)):
        for path in paths:
            key = Path(path).name if name_counts[Path(path).name] == 1 else path
            by_key.setdefault(key, {})[side] = path
    for key, sides in by_key.items():
        place = in_order.index(sides["good"]) if "good" in sides else 0
        follows = tuple(Path(path).name for path in in_order[:place])
        yield OwnFile(key, sides.get("good"), sides.get("bad"), follows)
