"""A run's settings for another machine: what they name is copied, or is listed as missing."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, expand, section
from dsv4lab.base.publishing import Scrubber
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, change, holders, launch_paths, placed_arms, schema, value
from dsv4lab.profile.sections import Mark
from dsv4lab.report import presentation, reproduction
from dsv4lab.runs import Run
from dsv4lab.server import launcher, own_patches, patching, snapshot

MAX_COPIED_BYTES = 256 << 20  # of what one setting names
ABSOLUTE = ("/", "~/")  # how such a path starts


@dataclass
class Portable:
    """The settings of a bundle in `out`. Their paths start from that folder, or from ~."""

    out: Path
    scrub: Scrubber
    settings: Json
    missing: list[str] = field(default_factory=list)  # sentences for the README
    supplied: dict[str, str] = field(default_factory=dict)  # a path to supply, and its setting
    secrets: list[str] = field(default_factory=list)  # variables that the reader must export
    _places: dict[Path, str] = field(default_factory=dict)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)

    def copy(self, key: str, path: Path) -> str:
        """Copy a file or folder that a setting names, and return its place in the bundle."""
        if path in self._places:
            return self._places[path]
        section_name = key.partition(".")[0]
        place = self.scrub(f"files/{section_name}-{len(self._places) + 1}/{path.name}")
        self._places[path] = place
        try:
            _copy(expand(path), self.out / place, is_pack=key == "patches.pack")
        except (OSError, BadInput) as error:
            sentence = f"`{key}` could not be copied, and belongs in `{place}`. {error}"
            self.missing.append(self.scrub(sentence))
        return place

    def moved(self, key: str, text: str) -> str:
        """A flag's or a variable's text, with its paths as they are on the reader's machine."""
        if launch_paths.names_a_file(key, text) and text.startswith(ABSOLUTE):
            return self.copy(key, Path(text))
        return ":".join(self._moved_path(key, part) for part in text.split(":"))

    def _moved_path(self, key: str, text: str) -> str:
        """A path in the user's home or workspace becomes the same path in the reader's home."""
        if not text.startswith(ABSOLUTE):
            return text
        path = expand(text)
        is_at_home = path.is_relative_to(Path.home()) and Path.home().name
        moved = self.scrub(f"~/{path.relative_to(Path.home())}" if is_at_home else text)
        if not moved.startswith(("/", "~")):  # it lay in the workspace
            moved = f"~/{moved.removeprefix('./')}"
        is_personal = moved != text or text.startswith("~")
        is_read = not launch_paths.IS_WRITTEN_TO.search(key)
        if is_read and is_personal:
            sentence = f"`{key}` names `{moved}`, which is not in the bundle. Put it there."
            if sentence not in self.missing:
                self.missing.append(sentence)
            if os.path.exists(path):  # noqa: PTH110 (or the run itself did without it)
                self.supplied[moved] = key
        return moved


def portable(run: Run, out: Path) -> Portable:
    """Copy the files that the run's settings name into `out`, and point the settings at them."""
    bundle = Portable(out, run.scrubber(), _settings(run))
    _copy_named_files(bundle)
    _add_variables(run, bundle)
    where = launcher.of(run.profile)
    is_in_a_container = where.starts_server and not where.is_on_this_machine
    if not is_in_a_container:  # or its paths are those of its image
        bundle.settings = launch_paths.mapped(bundle.settings, bundle.moved)
    if tryout := run.profile.patches.kernels:
        bundle.missing.append(
            f"The trial `{tryout}` of the fast kernels holds only for the machine that made it. "
            "Run `dsv4lab fast-kernels profile.yaml`, and take `patches.kernels` out of that file."
        )
    bundle.settings = bundle.scrub.data(bundle.settings)
    return bundle


def _copy_named_files(bundle: Portable) -> None:
    """Copy what the settings marked as BUNDLED name, also in an arm or a negative case."""
    lists = schema.keys(Mark.PATHS)
    for key in schema.keys(Mark.BUNDLED):
        for holder, name in holders(bundle.settings, key):
            paths: Any = values.paths(holder[name]) if key in lists else [holder[name]]
            copies = [bundle.copy(key, Path(path)) for path in paths if path]
            if copies:
                holder[name] = copies if key in lists else copies[0]


def _add_variables(run: Run, bundle: Portable) -> None:
    """Put the exported variables that steered the engine into engine.env, less the secrets."""
    env = snapshot.variables(run) | section(bundle.settings, "engine", "env")
    masked = privacy.mask_variables(env)  # an older run may have stored a secret there
    bundle.secrets = [name for name in env if masked[name] != env[name]]
    if env:
        kept = {name: text for name, text in env.items() if name not in bundle.secrets}
        bundle.settings.setdefault("engine", {})["env"] = kept


def _settings(run: Run) -> Json:
    """The run's settings, with the seed and revision that give the same trials and weights."""
    profile = run.profile
    changes = reproduction.parameters(run)
    changes |= dict.fromkeys(schema.keys(Mark.LOCAL))
    if profile.model.source != "local":
        changes["model.dir"] = None
    for requests in presentation.request_kinds():
        key = requests.seed_key
        if key and changes.get(key, value(profile, key)) is None:
            changes[key] = run.seed
    if profile.model.source == "huggingface" and (revision := reproduction.revision(run)):
        changes["model.revision"] = revision
    settings = change(profile, changes).model_dump(mode="json", exclude_defaults=True)

    # The user's own patches are named by the run's copy of them, which lies in the bundle.
    if copy := _copied_patches(run, profile):
        settings["patches"]["files"] = copy
    for key, arm, arm_changes in placed_arms(profile):
        variant = change(profile, arm_changes)
        copy = _copied_patches(run, variant)
        if copy and variant.patches.files != profile.patches.files:
            section(settings, *key.split("."), arm)["patches.files"] = copy
    return settings


def _copied_patches(run: Run, profile: Profile) -> list[str]:
    """What stands for a profile's patches.files in the bundle. Empty if the run kept no copy."""
    kept = own_patches.kept_folder(run, profile)
    return [f"runs/{run.name}/patches/{kept.name}"] if kept else []


def _copy(path: Path, target: Path, is_pack: bool) -> None:
    """Copy what a setting names as it is, since a change would change the results."""
    if is_pack and path.is_dir():
        for name, content in patching.pack_contents(path).items():
            files.write(target / name, content)
        return
    sources = [each for each in path.rglob("[!.]*") if each.is_file()] if path.is_dir() else [path]
    if sum(source.stat().st_size for source in sources) > MAX_COPIED_BYTES:
        raise BadInput(f"It is over the limit of {MAX_COPIED_BYTES:,} bytes.")
    for source in sources:
        files.write(target / source.relative_to(path), source.read_bytes())
