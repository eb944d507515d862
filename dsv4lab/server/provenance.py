"""What a run's figures were measured on, so that those of two servers are never mixed."""

import contextlib
import hashlib
import itertools
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsv4lab import experiments
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.patches import pack, status
from dsv4lab.profile import Profile, arms, can_change_a_result, change, differences
from dsv4lab.profile.schema import Model
from dsv4lab.runs import Run, study_runs
from dsv4lab.server import engines, environment, external, patching, surroundings, weights
from dsv4lab.server.weights import shards

SAMPLE_BYTES = 64 << 10
PLACES = ("model.dir", "engine.python", "patches.pack", "patches.vllm_dir", "patches.files")
MODEL_KEYS = ("model.source", "model.id")
OVERLAY_FILES = ".files.json"  # beside the stored copy of a user's patches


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
    """The latest idle run that has these settings and this machine, and may have this server.

    A folder may differ only if the run's own is gone, as it is when a workspace has been moved.
    """
    other_server = None
    for run in study_runs(profile.name):
        changed = run.differences(profile)
        places = [changed[key][0] or "." for key in PLACES if key in changed]
        paths = [path for was in places for path in (was if isinstance(was, list) else [was])]
        unlike = any(map(can_change_a_result, changed)) or any(map(os.path.exists, paths))
        if unlike or run.runner() or moved(run, profile) or _edited(run, profile):
            continue
        if how := server_changed(run, profile):
            other_server = other_server or f"The run {run.name} measured another server: {how}."
            if profile.launches:
                continue
            break  # an older run saw an older process
        return run.adopt(profile)
    if other_server:
        print(other_server)
    return None


def server_changed(run: Run, profile: Profile) -> str | None:
    """How the server is known to differ from the one that gave the run's answers."""
    return surroundings.changed(run, profile) if profile.launches else external.changed(run)


def _variants(profile: Profile) -> list[Profile]:
    """The profile, and the arms of its sweep that can be made."""
    found = [profile]
    for changes in arms(profile).values():
        with contextlib.suppress(BadInput):  # the preflight reports it
            found.append(change(profile, changes))
    return found


def _own_patches(profile: Profile) -> status.Survey | None:
    with contextlib.suppress(BadInput):  # likewise
        return patching.plan(profile) if profile.patches.files else None
    return None


def kept_patches(run: Run, profile: Profile) -> Path | None:
    """The run's copy of this profile's patches.files, as one folder."""
    name = run.read().get("own_patches", {}).get(files.digest(profile.patches.files))
    return run.path / "patches" / name if name else None


def _edited(run: Run, profile: Profile) -> bool:
    """Whether the user's own patches have changed since the run first used them."""
    pairs = [(kept_patches(run, each), _own_patches(each)) for each in _variants(profile)]
    return any(kept and now and kept.name != files.digest(now.own.portable) for kept, now in pairs)


def keep_patches(run: Run, profile: Profile) -> None:
    """Copy the user's own patches into the run, which is then tied to them."""
    if _edited(run, profile):
        raise BadInput(
            f"patches.files has been edited since the run {run.name} began. Start a new run."
        )
    for each in _variants(profile):
        if not kept_patches(run, each) and (survey := _own_patches(each)):
            folder = run.path / "patches" / files.digest(survey.own.portable)
            for name, text in survey.own.portable.items():
                files.write(folder / name, text)
            if each.patches == run.profile.patches:
                files.write_json(folder / OVERLAY_FILES, {"files": status.stored_files(survey)})
            with run.editing() as info:
                info.setdefault("own_patches", {})[files.digest(each.patches.files)] = folder.name


def kept_overlay(run: Run) -> list[Json]:
    """The files of the overlay with the user's patches. A launch may build it with no stage."""
    kept = kept_patches(run, run.profile)
    if not (kept and (kept / OVERLAY_FILES).exists()):
        return []
    return list(files.read_json(kept / OVERLAY_FILES).get("files", ()))


def engine_label(profile: Profile) -> str:
    """The engine that a profile runs, with its patches: vLLM 0.28.0 + 3 patches + fix.patch."""
    survey, version = patching.plan(profile), (machine(profile) or {}).get(profile.engine.kind)
    name = f"{engines.label(profile)} {version or ''}".strip()
    if not survey:
        return name
    ours = [id for id, by in survey.built.items() if by == "ours"]
    parts = ours if len(ours) < 2 else [f"{len(ours)} patches"]
    parts += [*(["a pack"] if survey.pack.files else []), *survey.own.names]
    parts += ["GEMM tables"] if survey.tables.files else []
    return " + ".join([name, *parts]) if parts else f"stock {name}"


def other_engine(run: Run, profile: Profile) -> Json:
    """The versions in which this profile's engine differs from the run's own."""
    if profile.engine.python == run.profile.engine.python:
        return {}
    ours, theirs = machine(run.profile) or {}, machine(profile) or {}
    return {name: version for name, version in theirs.items() if ours.get(name) != version}


def pin(run: Run) -> None:
    """Tie the run to this machine, so that its results are never mixed with another's."""
    if how := moved(run, run.profile):
        raise BadInput(
            f"The run {run.name} was measured in another environment: {how}. Start a new run."
        )
    if not run.read().get("machine") and (now := machine(run.profile)):
        with run.editing() as info:
            info["machine"] = now
    keep_patches(run, run.profile)


def identity(run: Run, profile: Profile) -> Identity:
    """The hashes that name a server. Raises if the run's weights or patches have changed."""
    pin(run)
    if profile.launches:
        surroundings.require_unchanged(run, profile)
    settings, survey = profile.server_settings(), patching.plan(profile)
    if versions := other_engine(run, profile):
        settings = settings | {"versions": versions}
    # One run may have several sets of patches on the same settings, and each is pinned by itself.
    varied = {
        k: v for k, (_, v) in differences(run.profile, profile).items() if k.startswith("patches.")
    }
    name = files.digest(settings, varied) if varied else files.digest(settings)
    patch_names = [patching.content(survey)]
    if survey and survey.install.unseen:  # some stored runs left a container's pack out
        patch_names.append(patching.content(None))
    models: list[str | Json] = [settings]
    if profile.launches:  # names for the model's files that survive downloading them again
        folder, config = weights.require(profile.model), weights.config(profile.model)
        samples = [_sample(folder / name) for name in sorted(shards.expected_shards(folder))]
        models = [files.digest(each, config, samples) for each in weights.names(profile.model)]
    pinned = run.read().get("content", {}).get(name)
    flags = {k: v for k, v in profile.engine.flags.items() if "tokenizer" in k or "template" in k}
    for model, patched in itertools.product(models, patch_names):
        if pinned in (None, content := files.digest(model, patched)):
            answers = files.digest(settings, model, profile.requests.thinking, patched)
            tokenizer = files.digest(model, profile.requests.thinking, flags)
            return Identity(name, content, answers, tokenizer)
    raise BadInput(
        f"The weights or patches have changed since the run {run.name} began. Start a new run: "
        'set run to "new", or leave out --resume.'
    )


def _sample(shard: Path) -> tuple[str, int, str]:
    """A shard's size and last bytes. They tell another checkpoint of the same shape."""
    if not shard.is_file():
        return shard.name, 0, ""
    with shard.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0))
        return shard.name, size, hashlib.sha256(file.read()).hexdigest()


def settings_of(run: Run, records: list[Any]) -> list[Json]:
    """How each request's server differed from the run's profile. Older runs say so at a launch."""
    launched = {launch["start"]: launch["settings"] for launch in run.records.of("launch")}
    return [record.get("settings") or launched.get(record.get("start"), {}) for record in records]


def _models_asked(run: Run, stage: str | None) -> list[tuple[Model, str | None]]:
    """Each model that a stage's stored requests went to, with its arm's engine."""
    asked = [r for r in run.records.of() if "outcome" in r and stage in (None, r.get("stage"))]
    asked = list({(r.get("arm"), r.get("start")): r for r in asked}.values())
    engines_of, found = run.read().get("arms", {}), []
    for record, settings in zip(asked, settings_of(run, asked), strict=True):
        arm, own = record.get("arm", ""), {k: settings[k] for k in MODEL_KEYS if k in settings}
        with contextlib.suppress(BadInput):
            variant = change(run.profile, arms(run.profile).get(arm, {}) | own)
            found.append((variant.model, record.get("engine") or engines_of.get(arm)))
    return found


def facts(run: Run, stage: str | None = None, profile: Profile | None = None) -> Json:
    """The `model`, `engine` and `hardware` behind a stage or a run, going by its records.

    Where nothing was asked, they are those of `profile`, and `asked` is false.
    """
    info, profile = run.read(), profile or run.profile
    if published := info.get("published"):
        return {name: published[name] for name in ("model", "engine", "hardware")}
    known, asked = info.get("machine") or {}, _models_asked(run, stage)
    planned = experiments.every(stage)[stage].model(profile) if stage else profile.model
    models = [model for model, _ in asked] or [planned]
    found: Json = {"model": " / ".join(dict.fromkeys(map(weights.title, models)))}
    found |= {"asked": bool(asked), "stand_in": any(model.stand_in for model in models)}
    if not profile.launches:
        served = info.get("served_model") or found["model"]
        # Asked through a stand-in's profile, the real model is still the real model.
        is_real = "deepseek-v4" in served.lower() and profile.model.source != "canary"
        elsewhere = (r.get("served_model") for r in run.records.last_attempts(stage=stage))
        names = [info.get("served_model"), *elsewhere]
        served = " / ".join(dict.fromkeys(filter(None, names))) or served
        found |= {"model": served, "stand_in": found["stand_in"] and not is_real}
        found |= dict.fromkeys(("engine", "hardware"), say("unknown"))
        return found | info.get("served_by", {})
    own = f"{engines.label(profile)} {known.get(profile.engine.kind) or ''}".strip()
    labels = dict.fromkeys(label for _, label in asked if label) or [own]
    hardware = known.get("hardware") or say("an unrecorded machine")
    return found | {"engine": " / ".join(labels), "hardware": hardware}


def is_recast(run: Run) -> bool:
    """Whether the run had another server or model than its profile was written for."""
    probed = not run.profile.launches and run.profile.name != "endpoint"
    return probed or run.profile.model.source == "canary"


def model_named(found: Json) -> Any:
    """The model of some `facts`, with its label if it is a stand-in."""
    return (
        say("{model}, a stand-in for DeepSeek-V4-Flash", model=found["model"])
        if found.get("stand_in")
        else found["model"]
    )


def source(run: Run, stage: str | None = None, profile: Profile | None = None) -> Sentence:
    """The sentence that says where a stage's figures, or the whole run's, were measured."""
    info, profile, found = run.read(), profile or run.profile, facts(run, stage, profile)
    model = model_named(found)
    values = {"model": model, "engine": found["engine"], "hardware": found["hardware"]}
    if published := info.get("published"):
        return say(
            "Published by {credit}. Not measured here. Its model is {model}, on {hardware}.",
            credit=published["credit"],
            model=model,
            hardware=found["hardware"],
        )
    if not found["asked"] and not stage:
        return say("This run holds no request. Its profile names {model}.", model=model)
    if not profile.launches:
        asked = run.requests(stage=stage)
        urls = [r.get("settings", {}).get("engine.url", run.profile.engine.url) for r in asked]
        where = " / ".join(map(str, dict.fromkeys(urls or [profile.engine.url])))
        return say(
            "Measured: {model}, at {url}, on hardware that the workbench cannot see.",
            model=model,
            url=where,
        )
    if (info.get("machine") or {}).get("emulated"):
        return say("Emulated: {model}, with {engine} on {hardware}.", **values)
    return say("Measured: {model}, with {engine} on {hardware}.", **values)
