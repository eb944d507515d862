"""The hashes that name a server. A record's id holds one, so what they hash is frozen.

A stored answer is reused only if its id is the same. So two rules hold here:

- Two servers that may answer differently must have different hashes.
- No change to the workbench may change the hashes of a stored run.

To keep both, a setting that is not listed below counts only when it is not at its default. A new
setting therefore needs no edit here, as long as its default does what was done without it.
"""

import itertools
from dataclasses import dataclass

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile, differences
from dsv4lab.profile.sections import Mark, Section
from dsv4lab.runs import Run
from dsv4lab.server import launcher, patching, pinning

# These are hashed at any value. Never add to them, and never take from them.
MODEL_SETTINGS = {"source", "id", "revision", "served_name", "overrides"}
ENGINE_SETTINGS = {"kind", "install", "launcher", "entry", "url", "flags", "env"}
REQUESTS_SETTINGS = {"thinking"}
# The facts in which an arm's own interpreter may differ from the run's. Likewise frozen.
VERSIONS = {"hardware", "emulated", "python", "torch", "vllm", "aiter", "triton", "transformers"}
# These say where the weights and the patched source come from.
WITH_A_CONTENT = ("patches.", "model.dir", "engine.python")


@dataclass(frozen=True)
class Identity:
    settings: str  # under this name, run.json keeps `content`
    content: str  # of its weights and patches
    answers: str  # the same for servers that answer alike
    tokenizer: str  # the same for servers that count tokens alike


def server_settings(profile: Profile) -> Json:
    """The settings of the model and the engine that can change what the server answers."""
    model = profile.model.model_dump(include=MODEL_SETTINGS)
    engine = profile.engine.model_dump(include=ENGINE_SETTINGS)
    settings = {
        "model": model | _newer_settings(profile.model, MODEL_SETTINGS),
        "engine": engine | _newer_settings(profile.engine, ENGINE_SETTINGS),
    }
    if requests := _newer_settings(profile.requests, REQUESTS_SETTINGS):
        settings["requests"] = requests
    return settings


def _newer_settings(section: Section, frozen: set[str]) -> Json:
    """The settings beyond the frozen ones that are set, and can change a result."""
    return section.model_dump(exclude=frozen | section.marked(Mark.NEUTRAL), exclude_defaults=True)


def of(run: Run, profile: Profile) -> Identity:
    """The identity of a profile's server. Raises if the run's weights or patches have changed."""
    its_launcher = launcher.load(profile)
    pinning.pin(run)
    its_launcher.require_unchanged(run)
    settings = server_settings(profile)
    if versions := _other_versions(run, profile):
        settings["versions"] = versions
    if profile.stack.image != run.profile.stack.image:  # a run's own image can never change
        settings["image"] = profile.stack.image
    name = _name(run, profile, settings)
    pinned = run.read().get("content", {}).get(name)
    thinking = profile.requests.thinking
    patch_names = _patch_names(profile)
    # A model or a set of patches may go by several names. The run keeps the one that it began with.
    for model, patches in itertools.product(its_launcher.model_names(settings), patch_names):
        content = files.digest(model, patches)
        if pinned in (None, content):
            return Identity(
                settings=name,
                content=content,
                answers=files.digest(settings, model, thinking, patches),
                tokenizer=files.digest(model, thinking, _tokenizer_flags(profile)),
            )
    raise BadInput(
        f"The weights or patches have changed since the run {run.name} began. Start a new run: "
        'set run to "new", or leave out --resume.'
    )


def _other_versions(run: Run, profile: Profile) -> Json:
    """How this profile's engine differs from the run's own. A new kind of engine counts too."""
    counted = VERSIONS | {profile.engine.kind}
    versions = pinning.other_engine(run, profile)
    return {name: version for name, version in versions.items() if name in counted}


def _name(run: Run, profile: Profile, settings: Json) -> str:
    """One run may have several patches, weights or engines on the same settings. Each has a pin."""
    changed = differences(run.profile, profile)
    varied = {key: new for key, (_, new) in changed.items() if key.startswith(WITH_A_CONTENT)}
    return files.digest(settings, varied) if varied else files.digest(settings)


def _patch_names(profile: Profile) -> list[str]:
    survey = patching.plan(profile)
    names = [patching.content(survey)]
    if survey and survey.install.unseen:  # some stored runs left a container's pack out
        names.append(patching.content(None))
    return names


def _tokenizer_flags(profile: Profile) -> Json:
    flags = profile.engine.flags
    return {name: flags[name] for name in flags if "tokenizer" in name or "template" in name}
