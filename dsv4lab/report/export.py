"""A profile's server without the workbench: one patch, a start script and a Dockerfile.

    export.write("dsw", "my-stack")       # by a profile's name
    export.write(lab.profile, "my-stack")

server/standalone.py gathers and judges the stack. The templates are in export_files/.
"""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from pathlib import Path

import jinja2

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, Settings, change, launch_paths, secret_flags
from dsv4lab.report import bundle_shell
from dsv4lab.report.bundle_settings import Portable
from dsv4lab.report.handed_on import Written, drafting
from dsv4lab.server import engines, offload, patching, standalone, weights
from dsv4lab.server.standalone import Standalone

TEMPLATES = Path(__file__).parent / "export_files"
PATCH = "stack.patch"
MODEL = '"$model"'
HOST = '"$host"'
NOT_CARRIED = "{0} is not in the export, and must be there at the start. {1} names it."


def write(
    profile: Profile | str | Path, out: str | Path, settings: Settings = None, force: bool = False
) -> Written:
    """Write the stack. Without `force`, one whose answers are wrong or may be is refused."""
    if isinstance(profile, Profile):
        profile = change(profile, settings or {})
    else:
        profile = standalone.load(profile, settings)
    out = files.expand(out).absolute()
    stack = standalone.gather(profile, force)
    with drafting(out, "export") as draft:
        values = _fill(profile, stack, draft)
        carried = [path for path in sorted(draft.glob("files/**/*")) if path.is_file()]
        names = ["README.md", PATCH, "start.sh", "Dockerfile"]
        names += [str(path.relative_to(draft)) for path in carried]
    return Written(out, names, values["warnings"])


def _fill(profile: Profile, stack: Standalone, out: Path) -> Json:
    """Write every file, and return what the templates were told."""
    patch = _header(stack.survey) + patching.as_one_patch(stack.survey)
    files.write(out / PATCH, patch)
    values = _of_the_patches(stack) | _of_the_launch(profile, stack, out)
    values["patch_checksum"] = hashlib.sha256(patch).hexdigest()
    if values["clears_offload"]:
        files.write(out / "files" / "clear_offload.py", Path(offload.__file__).read_bytes())
    values["has_files"] = (out / "files").is_dir()

    templates = bundle_shell.templates_with(jinja2.FileSystemLoader(TEMPLATES))
    templates.filters["one_line"] = _one_line
    templates.filters["plain_quote"] = shlex.quote
    for name in ("README.md", "start.sh", "Dockerfile"):
        files.write(out / name, templates.get_template(name).render(values))
    (out / "start.sh").chmod(0o755)
    return values


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _header(survey: patching.Survey) -> bytes:
    """The comment above the diffs. It says where each change comes from."""
    lines = [f"For vLLM {survey.install.version}. Paths start in the folder that holds vllm/."]
    lines += [f"{path}: {', '.join(survey.changed_by[path])}" for path in sorted(survey.files)]
    return "".join(f"# {_one_line(line)}\n" for line in lines).encode()


def _of_the_patches(stack: Standalone) -> Json:
    survey = stack.survey
    return {
        "version": str(survey.install.version),
        "versions": stack.versions,
        "sources": patching.source_checksums(survey),
        "packages": sorted({"vllm", *survey.install.roots, *stack.changed_packages}),
        "gpu": survey.gpu,
        "is_patched": bool(survey.files),
        "patches": sorted({name for names in survey.changed_by.values() for name in names}),
        "tables": survey.variables,
        "own_tables": bool(survey.tables.files),
        "alarms": stack.alarms,
    }


def _of_the_launch(profile: Profile, stack: Standalone, out: Path) -> Json:
    """The flags and variables for another machine. A file that a flag names is copied to `out`."""
    launch = {"engine": {"flags": profile.engine.flags, "env": stack.variables}}
    supplied = {}
    if engines.find(profile.engine):  # or its paths are those of another machine
        supplied = _not_carried(launch)
    launch = _with_files_copied(launch, out)
    engine = profile.engine.model_copy(update={"flags": launch["engine"]["flags"]})
    model = profile.model
    return {
        "name": profile.name,
        "workbench": workspace.version().partition("+")[0],
        "model": weights.title(model) + (f" at {model.revision}" if model.revision else ""),
        "overrides": json.dumps(model.overrides),
        "image": stack.image,
        "host": engine.host,
        "port": stack.port,
        "allow_open_server": engine.allow_open_server,
        "env": launch["engine"]["env"],
        "command": _command(profile.model_copy(update={"engine": engine}), stack.port),
        "clears_offload": bool(engine.flags.get("kv-offloading-size")),
        "secrets": sorted(set(secret_flags.VARIABLE.findall(json.dumps(engine.flags)))),
        "supplied": supplied,
        "warnings": stack.warnings + [NOT_CARRIED.format(*each) for each in supplied.items()],
    }


def _not_carried(launch: Json) -> dict[str, str]:
    """Each other path that the engine reads, such as a folder of libraries, with its setting."""
    return {
        _from_home(path): setting
        for setting, path in launch_paths.needed(launch)
        if not launch_paths.names_a_file(setting, path) and os.path.exists(path)  # noqa: PTH110
    }


def _with_files_copied(launch: Json, out: Path) -> Json:
    portable = Portable(out, Scrubber(), launch)

    def moved(setting: str, text: str) -> str:
        if launch_paths.names_a_file(setting, text) and os.path.isfile(text):  # noqa: PTH113
            return portable.copy(setting, Path(text))
        return ":".join(map(_from_home, text.split(":")))

    copied: Json = launch_paths.mapped(launch, moved)
    if portable.missing:
        raise BadInput("\n".join(portable.missing))
    return copied


def _from_home(text: str) -> str:
    """A path in the user's home becomes the same path in the home of whoever starts the stack."""
    home = f"{Path.home()}/"
    return f"~/{text.removeprefix(home)}" if text.startswith(home) else text


def _command(profile: Profile, port: int) -> str:
    """The engine's command line for start.sh, with one flag a line."""
    of_the_script = (bundle_shell.PYTHON, MODEL, HOST, f'"${{PORT:-{port}}}"')
    text = ""
    for word in engines.argv(profile, *of_the_script):
        gap = " \\\n  " if word.startswith("--") else " "
        text += gap + (word if word in of_the_script else bundle_shell.quote(word))
    return text.lstrip()
