"""The Triton kernels as the workbench ships them, and small shapes for Triton's interpreter."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import yaml

PATCHES = Path(os.environ["PATCHES"])
spec = importlib.util.spec_from_file_location("runtime", PATCHES / "runtime" / "__init__.py")
sys.modules["runtime"] = importlib.util.module_from_spec(spec)

from runtime.fast import cases, launcher  # noqa: E402

KERNELS = yaml.safe_load((PATCHES / "kernels.yaml").read_text())
small = functools.partial(
    cases.Shape, 5, context=400, topk=40, heads=16, hidden=512, experts=8, inner=256
)


def ours(name, tile):
    """The launcher that takes the reference's arguments."""
    named = "experts.products" if name == "experts" else KERNELS[name]["replaces"][0][2]
    return functools.partial(launcher(named), tile)


def for_each_kernel(scope, check):
    scope.update({f"scenario_{name}": functools.partial(check, name) for name in KERNELS})
