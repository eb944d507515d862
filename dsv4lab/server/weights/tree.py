"""The runtime tree: the folder that the engine loads.

It has a link to each of the model's files, and a config.json of its own with the profile's
overrides. So the weights' own folder is never edited.
"""

import json
from pathlib import Path
from typing import TypedDict

from dsv4lab.base import files, overlay
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput, suggest
from dsv4lab.model import TOPK
from dsv4lab.profile.schema import Model
from dsv4lab.server import weights
from dsv4lab.server.weights import shards

NO_INDEXER = "{model} has no indexer, so index_topk would be accepted and change nothing."


class Override(TypedDict):
    """One key of config.json, with both of its values as JSON."""

    key: str
    shipped: str
    runtime: str


def overridden(model: Model, config: Json) -> Json:
    """`config` with the model's overrides, refusing those that would silently do nothing."""
    for key in model.overrides.keys() - config.keys():
        if key == TOPK:
            raise BadInput(NO_INDEXER.format(model=weights.title(model)))
        if hint := suggest(key, config, cutoff=0.85):
            raise BadInput(f"config.json has no key '{key}'.{hint}")
    return config | model.overrides


def runtime_config(model: Model) -> bytes:
    """The config.json that the engine reads."""
    return files.json_text(overridden(model, weights.config(model))).encode()


def build_tree(model: Model) -> overlay.Built:
    """Link the weights into the runtime tree, and write its config.json with the overrides."""
    folder = weights.require(model)
    cure = " Run notebooks/02_download.ipynb, which fetches what is missing or damaged."
    shards.require_whole(folder, cure)
    tree = weights.tree_location(model)
    if any(not path.is_symlink() for path in tree.glob("*.safetensors")):
        raise BadInput(
            f"{tree} holds weights of its own, so it cannot be the runtime tree of {folder}. "
            "Point RUN_MODEL_DIR (model.run_dir) at another folder."
        )
    return overlay.build(tree, overlay.listing(folder), {"config.json": runtime_config(model)})


def tree_changes(model: Model) -> list[Override]:
    """One row for each override, beside the value that the model ships."""
    shipped = weights.config(model)
    return [
        Override(key=key, shipped=json.dumps(shipped.get(key)), runtime=json.dumps(value))
        for key, value in model.overrides.items()
    ]


def conclude_tree(model: Model, built: overlay.Built) -> Conclusion:
    """Check the tree as the engine will read it: through its links, and with its own config."""
    problems = shards.verify(built.path)
    if not problems and (built.path / "config.json").read_bytes() != runtime_config(model):
        problems.append(shards.FileProblem("config.json", "lacks the profile's overrides"))
    if problems:
        return shards.not_whole(problems)
    lines = [
        say(
            "The runtime tree links {count} files and has its own config.json.",
            count=len(built.linked),
        )
    ]
    if model.overrides:
        changed = ", ".join(f"{key} = {value}" for key, value in model.overrides.items())
        lines.append(say("Overridden: {changed}.", changed=changed))
    else:
        lines.append(say("Nothing is overridden."))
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
    return Conclusion(lines, warnings, checks=[shards.as_check([])])
