"""What it takes to make a run again: its settings, its stages, its patched files, its command."""

import contextlib
import functools
import shlex

from dsv4lab import experiments, workspace
from dsv4lab import profile as profiles
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, schema
from dsv4lab.profile.sections import ANY_NAME, Mark
from dsv4lab.report import presentation
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.server import own_patches, snapshot
from dsv4lab.verdicts import SKIPPED

# The stages that prepare a server. Their conclusions say what it was made of.
DOWNLOAD_STAGE = "download"
PATCHES_STAGE = "patches"


def parameters(run: Run) -> Json:
    """The settings that the run's notebooks were given."""
    given: Json = {}
    for state in run.read()["stages"].values():
        given |= state.get("parameters", {})
    return given


def revision(run: Run) -> str | None:
    """The revision of the weights that the run downloaded."""
    pinned: str | None = Results(run, DOWNLOAD_STAGE).fact("revision")
    return pinned


def overlay(run: Run) -> list[Json] | None:
    """The files that the run's patches changed, each with its diff and checksum.

    It is None if the run did not store them, and they cannot be made again.
    """
    if launched := snapshot.read(run):
        return list(launched["files"])
    built = Results(run, PATCHES_STAGE).fact("files")
    if built is not None:
        return list(built)
    return own_patches.kept_overlay(run) or snapshot.rebuilt(run)


def unskipped_stages(run: Run) -> list[str]:
    return [name for name, state in run.read()["stages"].items() if state["status"] != SKIPPED]


def only(run: Run) -> list[str]:
    """The stages that the run was limited to. Empty for a whole batch."""
    info = run.read()
    if "batch" in info and not info.get("only"):
        return []
    chosen = {*info.get("only", ()), *unskipped_stages(run)}
    return [name for name in experiments.every(*chosen) if name in chosen]


def command(run: Run) -> str:
    """The command that makes the run again. It starts from a profile that every reader has."""
    info = run.read()
    if "command" in info:
        return info["command"]
    nearest = _nearest_shipped(run.profile)
    if not nearest:
        return f"dsv4lab bundle {run.name} --out repro && repro/scripts/run.sh"
    name, changes = nearest
    settings = changes | parameters(run)
    for requests in presentation.request_kinds():
        key = requests.seed_key
        if key and profiles.value(run.profile, key) is None and run.records.of(requests.kind):
            settings.setdefault(key, run.seed)

    words = ["dsv4lab", "run", name]
    machine = info.get("machine", {})
    if machine.get("emulated"):
        release = str(machine.get("vllm")).partition("+")[0]
        words = ["scripts/rehearse.sh", name, "--vllm", release]
        settings.pop("engine.python", None)  # the script makes its own interpreter
    if stages := only(run):
        words += ["--only", ",".join(stages)]
    for key, value in settings.items():
        words += ["--set", f"{key}={profiles.written(value)}"]
    return shlex.join(words)


def _nearest_shipped(profile: Profile) -> tuple[str, Json] | None:
    """The name of the shipped profile that is nearest to this one, and the changes to it."""
    names = [profile.name] if profile.name in workspace.PROFILES else workspace.PROFILES
    files = workspace.shipped("params").glob("*.yaml")
    edited_at = tuple(path.stat().st_mtime_ns for path in files)
    candidates = []
    for name in names:
        if not workspace.shipped(f"params/{name}.yaml").is_file():
            continue
        with contextlib.suppress(BadInput):  # the changes may not fit, or its experiments be gone
            shipped = _shipped(name, edited_at)
            changes = _changes(shipped, profile)
            if name == profile.name or profiles.change(shipped, changes) == profile:
                candidates.append((name, changes))
    return min(candidates, key=lambda candidate: len(candidate[1]), default=None)


@functools.cache
def _shipped(name: str, edited_at: tuple[int, ...]) -> Profile:
    """A shipped profile. All the runs of a report share one reading, until a file is edited."""
    return profiles.shipped(name)


def _changes(old: Profile, new: Profile) -> Json:
    """The settings, as --set takes them, that turn one profile into another.

    A mapping whose own keys have dots is set in braces: `arms.low={model.id: x}`. Written as
    `arms.low.model.id=x`, it would be read as one mapping inside another.
    """
    changes: Json = {}
    for key, (_, value) in profiles.differences(old, new).items():
        if holder := _holder_of_dotted_keys(key, old, new):
            changes.setdefault(holder, {})[key.removeprefix(f"{holder}.")] = value
        else:
            changes[key] = value
    return changes


def _holder_of_dotted_keys(key: str, *either: Profile) -> str | None:
    """The mapping with dotted keys of which this key names an entry, if there is one."""
    parts = key.split(".")
    for path in schema.paths(dict):
        pairs = zip(parts, path, strict=False)
        if len(parts) <= len(path) or any(name not in (part, ANY_NAME) for part, name in pairs):
            continue
        holder = ".".join(parts[: len(path)])
        names = [name for profile in either for name in profiles.value(profile, holder) or ()]
        if path in schema.paths(Mark.CHANGES) or any("." in name for name in names):
            return holder
    return None
