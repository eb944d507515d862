"""Runs scenarios that lift their code out of several wheels, in one process for all of them."""

import json

import wheels
from harness import outcomes, patched

VERSIONS = ("0.20.1", "0.26.0", "0.35.0")


def lifted_outcomes(module, *, fixed, interpret=True):
    trees = {version: str((patched if fixed else wheels.vllm)(version)) for version in VERSIONS}
    return outcomes(
        module,
        wheels.unpacked("triton==3.6.0"),
        TREES=json.dumps(trees),
        TRITON_INTERPRET=str(int(interpret)),
    )
