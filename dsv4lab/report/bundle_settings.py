"""A run's settings for another machine: what they name is copied, or is listed as missing."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, expand, section
from dsv4lab.base.privacy import Scrubber
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput
from dsv4lab.patches import pack
from dsv4lab.profile import change, holders, launch_paths, placed_arms, schema, value
from dsv4lab.profile.sections import Mark
from dsv4lab.report import summary
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, provenance, snapshot

MAX_COPIED_BYTES = 256 << 20  # of one of them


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

    def copy(self, dotted: str, path: Path) -> str:
        """Copy a file or folder that a setting names, and return its place in the bundle."""
        if path not in self._places:
            name = dotted.partition(".")[0]
            self._places[path] = place = f"files/{name}-{len(self._places) + 1}/{path.name}"
            try:
                _copy(expand(path), self.out / self.scrub(place), dotted == "patches.pack")
            except (OSError, BadInput) as error:
                lack = f"`{dotted}` could not be copied, and belongs in `{place}`. {error}"
                self.missing.append(self.scrub(lack))
        return self._places[path]

    def moved(self, setting: str, text: str) -> str:
        """A flag's or a variable's text, with its paths as they are on the reader's machine."""
        if launch_paths.names_a_file(setting, text) and text.startswith(("/", "~/")):
            return self.copy(setting, Path(text))
        return ":".join(self._moved_path(setting, part) for part in text.split(":"))

    def _moved_path(self, setting: str, text: str) -> str:
        if not text.startswith(("/", "~/")):
            return text
        path = expand(text)
        is_at_home = path.is_relative_to(Path.home()) and Path.home().name
        moved = self.scrub(f"~/{path.relative_to(Path.home())}" if is_at_home else text)
        if not moved.startswith(("/", "~")):  # it lay in the workspace
            moved = f"~/{moved.removeprefix('./')}"
        is_personal = moved != text or text.startswith("~")
        is_read = not launch_paths.IS_WRITTEN_TO.search(setting)
        if is_read and is_personal:
            lack = f"`{setting}` names `{moved}`, which is not in the bundle. Put it there."
            self.missing += [] if lack in self.missing else [lack]
            if os.path.exists(path):  # noqa: PTH110 (or the run itself did without it)
                self.supplied[moved] = setting
        return moved


def portable(run: Run, out: Path) -> Portable:
    """Copy the files that the run's settings name into `out`, and point the settings at them."""
    made = Portable(out, run.scrubber(), _settings(run))
    for dotted in schema.keys(Mark.BUNDLED):
        is_list = dotted in schema.keys(Mark.PATHS)
        for holder, key in holders(made.settings, dotted):
            given: Any = values.paths(holder[key]) if is_list else [holder[key]]
            if copies := [made.copy(dotted, Path(each)) for each in given if each]:
                holder[key] = copies if is_list else copies[0]
    env = snapshot.variables(run) | section(made.settings, "engine", "env")
    masked = privacy.mask_variables(env)  # an older run may have stored a secret there
    made.secrets = [name for name in env if masked[name] != env[name]]
    if env:
        kept = {name: value for name, value in env.items() if name not in made.secrets}
        made.settings.setdefault("engine", {})["env"] = kept
    if not engines.in_container(run.profile.engine):  # its paths are those of its image
        made.settings = launch_paths.mapped(made.settings, made.moved)
    if trial := run.profile.patches.kernels:
        made.missing.append(
            f"The trial `{trial}` of the fast kernels holds only for the machine that made it. "
            "Run `dsv4lab fast-kernels profile.yaml`, and take `patches.kernels` out of that file."
        )
    made.settings = made.scrub.data(made.settings)
    return made


def _settings(run: Run) -> Json:
    """The run's settings, with the seed and revision that give the same trials and weights."""
    profile = run.profile
    changes: dict[str, object] = dict.fromkeys(schema.keys(Mark.LOCAL))
    if profile.model.source != "local":
        changes["model.dir"] = None
    if (given := summary.parameters(run)).get("needle.seed", value(profile, "needle.seed")) is None:
        changes["needle.seed"] = run.seed
    if profile.model.source == "huggingface" and (pin := Results(run, "download").fact("revision")):
        changes["model.revision"] = pin
    settings = change(profile, given | changes).model_dump(mode="json", exclude_defaults=True)
    # The user's own patches are named by the run's copy of them, which lies in the bundle.
    for key, arm, changes in [("", "", {}), *placed_arms(profile)]:
        variant = change(profile, changes)
        kept = provenance.kept_patches(run, variant)
        if kept and (not arm or variant.patches.files != profile.patches.files):
            own = [f"runs/{run.name}/patches/{kept.name}"]
            if arm:
                section(settings, *key.split("."), arm)["patches.files"] = own
            else:
                settings["patches"]["files"] = own
    return settings


def _copy(path: Path, target: Path, is_pack: bool) -> None:
    """Copy what a setting names as it is, since a change would change the results."""
    if is_pack and path.is_dir():
        for name, content in pack.contents(path).items():
            files.write(target / name, content)
        return
    held = [each for each in path.rglob("[!.]*") if each.is_file()] if path.is_dir() else [path]
    if sum(each.stat().st_size for each in held) > MAX_COPIED_BYTES:
        raise BadInput(f"It is over the limit of {MAX_COPIED_BYTES:,} bytes.")
    for each in held:
        files.write(target / each.relative_to(path), each.read_bytes())
