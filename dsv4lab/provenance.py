"""What a run's figures were measured on."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from dsv4lab import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches import pack
from dsv4lab.prepare import download, environment, verify
from dsv4lab.profile import Profile, change
from dsv4lab.runs.folder import Run, latest_run
from dsv4lab.serving import engines, fitting, patching

SAMPLE_BYTES = 64 << 10
PACKAGES = ("python", "torch", "vllm", "aiter", "triton", "transformers")


def machine(profile: Profile) -> Json | None:
    """The hardware and the engine's versions. None until there is an engine of ours to ask."""
    python = engines.find(profile.engine)
    if python is None and profile.engine.launcher != "compose":
        return None
    packages = (
        engines.describe(python)
        if python
        else {"vllm": pack.image_version(str(profile.stack.image))}
    )
    cards = [asdict(card) for card in engines.gpus(python)]
    hardware = environment.hardware({"gpus": cards, "engine": packages, **environment.host()})
    emulated = {"emulated": packages["emulated"]} if packages.get("emulated") else {}
    return {"hardware": hardware, **{name: packages.get(name) for name in PACKAGES}, **emulated}


def moved(run: Run) -> str | None:
    """How this machine differs from the one that the run's results came from."""
    then, now = run.read().get("machine"), machine(run.profile)
    if not then or not now:
        return None
    changed = [
        f"{name} was {then[name]} and is {now[name]}"
        for name in then
        if then[name] != now.get(name)
    ]
    return "; ".join(changed) or None


def continuable(profile: Profile) -> Run | None:
    """The profile's latest run, if it has these settings and this machine, and is idle."""
    run = latest_run(profile.name)
    return run if run and not (run.differences(profile) or run.runner() or moved(run)) else None


def pin(run: Run) -> None:
    """Tie the run to this machine, so that its results are never mixed with another's."""
    if how := moved(run):
        raise BadInput(
            f"The run {run.name} was measured in another environment: {how}. Start a new run."
        )
    if not run.read().get("machine") and (now := machine(run.profile)):
        with run.editing() as head:
            head["machine"] = now


def content(run: Run, profile: Profile, settings: Json) -> tuple[str | Json, str]:
    """The names under which this run knows the weights and the patches.

    Within a run, the same settings always mean the same weights and patches.
    """
    planned = patching.plan(profile)
    patched = [patching.content(planned)]
    if planned and planned.install.unseen:  # some stored runs left a container's pack out
        patched.append(patching.content(None))
    models: Sequence[str | Json] = weights(profile) if profile.launches else [settings]
    pinned = run.read().get("content", {}).get(files.digest(settings))
    for names in itertools.product(models, patched):
        if pinned in (None, files.digest(*names)):
            return names
    raise BadInput(
        f"The weights or patches have changed since the run {run.name} began. Start a new run."
    )


def pin_content(run: Run, settings: str, content: str) -> None:
    """Only once a server has answered, so that damaged weights can be mended within the run."""
    with run.editing() as head:
        head.setdefault("content", {})[settings] = content


def weights(profile: Profile) -> list[str]:
    """Names for the model's files that survive downloading them again."""
    folder, config = download.require(profile.model), download.config(profile.model)
    samples = [_sample(folder / name) for name in sorted(verify.expected_shards(folder))]
    return [files.digest(name, config, samples) for name in download.names(profile.model)]


def _sample(shard: Path) -> tuple[str, int, str]:
    """Its last bytes tell another checkpoint of the same shape, at the cost of one read."""
    if not shard.is_file():
        return shard.name, 0, ""
    with shard.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0))
        return shard.name, size, hashlib.sha256(file.read()).hexdigest()


def source(run: Run, stage: str | None = None) -> Sentence:
    """The line under a stage's figures, or under the whole run's."""
    head, profile = run.read(), run.profile
    if published := head.get("published"):
        return say("Published by {credit}. Not measured here.", credit=published["credit"])
    if not profile.launches:
        return say(
            "Measured: {model} at {url}, on hardware that the workbench cannot see.",
            model=head.get("served_model") or download.title(profile.model),
            url=str(profile.engine.url),
        )
    known = head.get("machine") or {}
    engine = profile.engine.kind
    arms = profile.topk_sweep.arms.values() if stage in (None, "topk_sweep") else ()
    models = [change(profile, arm).model for arm in arms] or [profile.model]
    ran = {name for name, state in head["stages"].items() if state["status"] != "skipped"}
    if stage == "canary" or (not stage and ran - {"environment", "report"} == {"canary"}):
        asked = head["stages"].get("canary", {}).get("parameters")
        models = [fitting.canary_model(change(profile, asked))]
    facts = {
        "model": " / ".join(dict.fromkeys(map(download.title, models))),
        "engine": f"{environment.LABELS[engine]} {known.get(engine) or ''}".strip(),
        "hardware": known.get("hardware") or say("an unrecorded machine"),
    }
    if known.get("emulated"):
        text = "Emulated: {model}, a stand-in for DeepSeek-V4-Flash, with {engine} on {hardware}."
        return say(text, **facts)
    if any(model.stand_in for model in models):
        return say(
            "Measured: {model}, a stand-in for DeepSeek-V4-Flash, with {engine} on {hardware}.",
            **facts,
        )
    return say("Measured: {model}, with {engine} on {hardware}.", **facts)
