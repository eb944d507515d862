"""An end of a bisection: a profile, a stored run or a launch file, as a server to start here."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from dsv4lab import profile as profiles
from dsv4lab.base import files, privacy
from dsv4lab.base.typed import values
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.profile import Profile, Settings
from dsv4lab.report import reproduction
from dsv4lab.runs import Run, run_folder
from dsv4lab.server import engines, fitting, launcher, own_patches, pinning, snapshot, surroundings
from dsv4lab.server.machine.variables import OF_ONE_MACHINE, STEERING

Source = str | Path | Run | Profile


@dataclass(frozen=True)
class End:
    name: str  # as the user knows it
    profile: Profile
    run: Run | None = None
    warnings: list[Sentence] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)  # exported, and kept from its engine


def load(source: Source, settings: Settings = None) -> End:
    """The end that a name or a path stands for, with `settings` on top."""
    if isinstance(source, Profile):
        end = End(source.name, profiles.change(source, settings))
    elif isinstance(source, Run):
        end = _of_a_run(source, settings)
    elif folder := run_folder(source):
        end = _of_a_run(Run(folder), settings)
    elif _is_a_launch_file(files.expand(source)):
        end = _of_a_launch_file(files.expand(source).absolute(), settings)
    else:
        _require_a_profile(source)
        loaded = fitting.load(source, settings)
        end = End(loaded.name, loaded)
    if not launcher.of(end.profile).starts_server:
        raise BadInput(
            f"The server of {end.name} is someone else's, so it cannot be started with other "
            "settings. Give the file that launches it."
        )
    return end


def _require_a_profile(name: str | Path) -> None:
    try:
        profiles.find(name)
    except BadInput as error:
        raise BadInput(f"There is no run or launch file '{name}'. {error}") from None


def _is_a_launch_file(path: Path) -> bool:
    """Any file is one, but for YAML that has a profile's sections."""
    if not path.is_file():
        return False
    if path.suffix not in profiles.ENDINGS:
        return True
    text = files.read_text(path, values.MAX_BYTES)
    try:
        data = values.parse(text, path.name)
    except BadInput:  # a manifest may hold several documents, and a profile may have a mistake
        return "apiVersion:" in text or "services:" in text
    is_a_profile = files.section(data, "model") or files.section(data).keys() & {
        "extends",
        "engine",
    }
    return not is_a_profile


def _of_a_launch_file(path: Path, settings: Settings) -> End:
    from dsv4lab.tools import importing

    imported = importing.convert(files.read_text(path, importing.MAX_NOTEBOOK_BYTES), path, {})
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, f"{path.stem}.yaml")
        files.write(draft, imported.text)
        loaded = fitting.load(draft, settings)
    warnings = [
        say("A part of {file} is not searched. {what}", file=path.name, what=what)
        for what in imported.left_out
        if not what.startswith("--host")  # the address changes no answer
    ]
    return End(path.name, loaded, warnings=warnings)


def _of_a_run(run: Run, settings: Settings) -> End:
    """The run's server as it was, as far as that can be made again."""
    as_it_was = reproduction.parameters(run)
    if NeedleSettings.of(run.profile).seed is None:
        as_it_was.setdefault("needle.seed", run.seed)
    kept = own_patches.kept_folder(run, run.profile)
    if kept and not _has_its_patches(run, kept):
        as_it_was["patches.files"] = [str(kept)]
    loaded = profiles.change(profiles.change(run.profile, as_it_was), settings)
    warnings = []
    if launcher.of(loaded).starts_server and (how := _what_is_gone(run)):
        warnings.append(
            say(
                "The run {run} cannot be made again as it was, and this is not searched: {how}. "
                "For another release, keep its interpreter, and name it in engine.python.",
                run=run.name,
                how=how,
            )
        )
    return End(run.name, loaded, run, warnings)


def _has_its_patches(run: Run, kept: Path) -> bool:
    """Whether the files that the run's profile names are still what the run had."""
    survey = own_patches.survey_of(run.profile)
    return survey is not None and files.digest(survey.own.portable) == kept.name


def _what_is_gone(run: Run) -> str | None:
    """How this machine and the engine's source have changed since the run."""
    if how := pinning.moved(run, run.profile):
        return how
    then = run.read().get("surroundings", {})
    now = surroundings.of_the_source(run.profile, run.profile)
    edited = [name for name in now if then.get(name, now[name]) != now[name]]
    return say("{name} has been edited", name=edited[0]) if edited else None


@contextlib.contextmanager
def opened(sources: list[Source], settings: Settings, install: bool = True) -> Iterator[list[End]]:
    """The ends. A run's exported variables become settings, so that they can be searched too.

    An engine inherits this process's variables, so those are taken out of it meanwhile.
    """
    ends = [load(source, settings) for source in sources]
    if install:
        for end in ends:
            engines.ensure(end.profile.engine)
    names = _variables_to_move(ends)
    hidden = {name: os.environ[name] for name in sorted(names) if name in os.environ}
    ends = [replace(end, profile=_with_variables(end, names), hidden=[*hidden]) for end in ends]
    for name in hidden:
        del os.environ[name]
    try:
        yield ends
    finally:
        os.environ.update(hidden)


def to_unset(end: End, written: Profile) -> list[Sentence]:
    """A warning of the shell's variables that a written profile was judged without."""
    names = [name for name in end.hidden if name not in written.engine.env]
    line = say(
        "This shell exports {names}, and the profile was judged without that. Unset it.",
        names=", ".join(names),
    )
    return [line] if names else []


def _variables_to_move(ends: list[End]) -> set[str]:
    """The variables that a run among the ends had exported otherwise than this shell has."""
    names = set()
    with_a_secret = set()
    for end in ends:
        then = _exported(end)
        reaching = then | surroundings.variables(end.profile)
        names |= {name for name in reaching if then.get(name) != os.environ.get(name)}
        masked = privacy.mask_variables(then)
        with_a_secret |= {name for name in masked if privacy.MASK in masked[name]}
    return names - with_a_secret


def _with_variables(end: End, names: set[str]) -> Profile:
    """The end's profile with these exported variables in engine.env, at the values that it had."""
    exported = _exported(end)
    env = {name: exported[name] for name in sorted(names) if name in exported}
    return profiles.change(end.profile, {"engine.env": env | end.profile.engine.env})


def _exported(end: End) -> dict[str, str]:
    """The shell's variables that reached the end's engine, or would reach it now."""
    now = surroundings.variables(end.profile)
    if not end.run:
        return now
    stored = end.run.read().get("surroundings")
    if stored is not None:
        mark = surroundings.VARIABLE
        return {key.removeprefix(mark): stored[key] for key in stored if key.startswith(mark)}
    if not snapshot.read(end.run):
        return now
    # Its server never came up, so it has stored only the variables that steer the engine.
    others = {name: now[name] for name in now if not _steers(name)}
    return others | surroundings.variables(end.profile, snapshot.variables(end.run))


def _steers(name: str) -> bool:
    return bool(STEERING.fullmatch(name)) and not OF_ONE_MACHINE.search(name)
