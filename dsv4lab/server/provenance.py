"""What a run's figures were measured on, so that those of two servers are never mixed."""

import hashlib
import itertools
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from dsv4lab import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches import pack
from dsv4lab.profile import Profile, can_change_a_result, change
from dsv4lab.runs import Run, study_runs
from dsv4lab.server import engines, environment, fitting, patching, weights

SAMPLE_BYTES = 64 << 10
PLACES = ("model.dir", "engine.python", "patches.pack", "patches.vllm_dir")


@dataclass(frozen=True)
class Identity:
    """Hashes that name a server. They are part of stored ids, and so must never change."""

    settings: str
    content: str  # of its weights and patches
    answers: str  # the same for servers that answer alike
    tokenizer: str  # the same for servers that count tokens alike


def machine(profile: Profile) -> Json | None:
    """The hardware and the engine's versions. None until there is an engine of ours to ask."""
    python = engines.find(profile.engine)
    if python is None and not engines.in_container(profile.engine):
        return None
    in_image = {"vllm": pack.image_version(str(profile.stack.image))}
    packages = engines.describe(python) if python else in_image
    cards = [asdict(card) for card in engines.gpus(python)]
    hardware = environment.hardware({"gpus": cards, "engine": packages, **environment.host()})
    names = ("python", *environment.DISTRIBUTIONS)
    emulated = {"emulated": packages["emulated"]} if packages.get("emulated") else {}
    return {"hardware": hardware, **{name: packages.get(name) for name in names}, **emulated}


def moved(run: Run, profile: Profile) -> str | None:
    """How this machine differs from the one that the run's results came from."""
    then = run.read().get("machine")
    if not (then and (now := machine(profile))):
        return None
    changed = [name for name in then if then[name] != now.get(name)]
    return "; ".join(f"{n} was {then[n]} and is {now.get(n)}" for n in changed) or None


def continuable(profile: Profile) -> Run | None:
    """The latest idle run that has these settings and this machine.

    A folder may differ only if the run's own is gone, as it is when a workspace has been moved.
    """
    for run in study_runs(profile.name):
        changed = run.differences(profile)
        other_files = any(Path(changed[key][0] or ".").exists() for key in PLACES if key in changed)
        unlike = other_files or any(map(can_change_a_result, changed))
        if not (unlike or run.runner() or moved(run, profile)):
            return run.adopt(profile)
    return None


def pin(run: Run) -> None:
    """Tie the run to this machine, so that its results are never mixed with another's."""
    if how := moved(run, run.profile):
        raise BadInput(
            f"The run {run.name} was measured in another environment: {how}. Start a new run."
        )
    if not run.read().get("machine") and (now := machine(run.profile)):
        with run.editing() as info:
            info["machine"] = now


def identity(run: Run, profile: Profile) -> Identity:
    """The hashes that name a server. Raises if the run's weights or patches have changed."""
    pin(run)
    settings, survey = profile.server_settings(), patching.plan(profile)
    patch_names = [patching.content(survey)]
    if survey and survey.install.unseen:  # some stored runs left a container's pack out
        patch_names.append(patching.content(None))
    models: list[str | Json] = [settings]
    if profile.launches:  # names for the model's files that survive downloading them again
        folder, config = weights.require(profile.model), weights.config(profile.model)
        samples = [_sample(folder / name) for name in sorted(weights.expected_shards(folder))]
        models = [files.digest(name, config, samples) for name in weights.names(profile.model)]
    pinned = run.read().get("content", {}).get(files.digest(settings))
    flags = {k: v for k, v in profile.engine.flags.items() if "tokenizer" in k or "template" in k}
    for model, patched in itertools.product(models, patch_names):
        if pinned in (None, content := files.digest(model, patched)):
            answers = files.digest(settings, model, profile.requests.thinking, patched)
            tokenizer = files.digest(model, profile.requests.thinking, flags)
            return Identity(files.digest(settings), content, answers, tokenizer)
    raise BadInput(
        f"The weights or patches have changed since the run {run.name} began. Start a new run."
    )


def _sample(shard: Path) -> tuple[str, int, str]:
    """A shard's size and last bytes. They tell another checkpoint of the same shape."""
    if not shard.is_file():
        return shard.name, 0, ""
    with shard.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0))
        return shard.name, size, hashlib.sha256(file.read()).hexdigest()


def source(run: Run, stage: str | None = None, profile: Profile | None = None) -> Sentence:
    """The sentence that says where a stage's figures, or the whole run's, were measured."""
    info, profile = run.read(), profile or run.profile
    if published := info.get("published"):
        return say("Published by {credit}. Not measured here.", credit=published["credit"])
    if not profile.launches:
        text = "Measured: {model} at {url}, on hardware that the workbench cannot see."
        served = info.get("served_model") or weights.title(profile.model)
        return say(text, model=served, url=str(profile.engine.url))
    known = info.get("machine") or {}
    engine = profile.engine.kind
    arms = profile.topk_sweep.arms.values() if stage in (None, "topk_sweep") else ()
    models = [change(profile, arm).model for arm in arms] or [profile.model]
    ran = {name for name, state in info["stages"].items() if state["status"] != "skipped"}
    if stage == "canary" or (not stage and ran - {"environment", "report"} == {"canary"}):
        asked = None if stage else info["stages"].get("canary", {}).get("parameters")
        models = [fitting.canary_model(change(profile, asked))]
    facts = {
        "model": " / ".join(dict.fromkeys(map(weights.title, models))),
        "engine": f"{engines.label(profile)} {known.get(engine) or ''}".strip(),
        "hardware": known.get("hardware") or say("an unrecorded machine"),
    }
    if known.get("emulated"):
        text = "Emulated: {model}, a stand-in for DeepSeek-V4-Flash, with {engine} on {hardware}."
    elif any(model.stand_in for model in models):
        text = "Measured: {model}, a stand-in for DeepSeek-V4-Flash, with {engine} on {hardware}."
    else:
        text = "Measured: {model}, with {engine} on {hardware}."
    return say(text, **facts)
