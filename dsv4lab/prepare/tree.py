"""The runtime tree: the model as the engine sees it, with linked weights and its own config."""

from __future__ import annotations

import json
from difflib import get_close_matches
from pathlib import Path

from dsv4lab import files, workspace
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json
from dsv4lab.prepare import download, overlay, verify
from dsv4lab.profile.schema import Model

NO_INDEXER = "{model} has no indexer, so index_topk would be accepted and change nothing."


def location(model: Model) -> Path:
    """`run_dir`, unless that would put the tree among the weights."""
    weights = download.location(model)
    if model.run_dir and not overlay.overlaps(Path(model.run_dir), weights):
        return Path(model.run_dir)
    name = f"{weights.name}-{files.digest(weights, model.overrides)[:8]}"
    return workspace.cache() / "trees" / name


def overridden(model: Model, config: Json) -> Json:
    """`config` with the model's overrides, refusing those that would silently do nothing."""
    for key in model.overrides.keys() - config.keys():
        if key == "index_topk":
            raise BadInput(NO_INDEXER.format(model=download.title(model)))
        if near := get_close_matches(key, list(config), n=1, cutoff=0.85):
            raise BadInput(f"config.json has no key '{key}'. Did you mean '{near[0]}'?")
    return config | model.overrides


def build(model: Model) -> overlay.Built:
    weights, tree = download.require(model), location(model)
    if problems := verify.verify(weights):
        raise Failed(
            f"The weights in {weights} are not whole: {verify.summary(problems)}. "
            "Run notebooks/02_download.ipynb, which fetches what is missing or damaged."
        )
    if any(not path.is_symlink() for path in tree.glob("*.safetensors")):
        raise BadInput(
            f"{tree} holds weights of its own, so it cannot be the runtime tree of {weights}. "
            "Point RUN_MODEL_DIR (model.run_dir) at another folder."
        )
    config = overridden(model, files.read_json(weights / "config.json"))
    real = {"config.json": files.json_text(config).encode()}
    return overlay.build(tree, overlay.listing(weights), real)


def changes(model: Model) -> list[Json]:
    shipped = download.config(model)
    return [
        {"key": key, "shipped": json.dumps(shipped.get(key)), "runtime": json.dumps(value)}
        for key, value in model.overrides.items()
    ]


def conclude(model: Model, built: overlay.Built) -> Conclusion:
    changed = ", ".join(f"{key} = {value}" for key, value in model.overrides.items())
    lines = [
        say(
            "The runtime tree links {count} files and has its own config.json.",
            count=len(built.linked),
        ),
        say("Overridden: {changed}.", changed=changed)
        if changed
        else say("Nothing is overridden."),
    ]
    warnings = [
        say("A file that was already in the tree is kept as {name}.", name=name)
        for name in built.set_aside
    ]
    if model.run_dir and built.path != Path(model.run_dir):
        warnings.append(
            say(
                "RUN_MODEL_DIR overlaps the weights, so the tree is in {path}.",
                path=str(built.path),
            )
        )
    return Conclusion(lines, warnings)
