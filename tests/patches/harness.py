"""Runs a module of scenarios in the engine's interpreter, on a stock or a patched wheel.

A scenario is a function named scenario_* in tests/patches/scenarios/<module>.py. It asserts the
right behaviour, and takes no arguments. One process runs a whole module, since importing torch and
vLLM takes longer than the scenarios do.
"""

import atexit
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import wheels

from dsv4lab import patches, workspace
from dsv4lab.patches import building, sources

SCENARIOS = Path(__file__).parent / "scenarios"
RUNNER = """
import importlib, json, sys, traceback
module, results = importlib.import_module(sys.argv[1]), {}
for name in [name for name in vars(module) if name.startswith("scenario_")]:
    try:
        getattr(module, name)()
        results[name[9:]] = None
    except Exception:
        results[name[9:]] = traceback.format_exc()
json.dump(results, open(sys.argv[2], "w"))
"""


@functools.cache
def scratch():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def surveyed(version, gpu="gfx942"):
    return sources.survey(patches.install_at(wheels.vllm(version)), gpu)


@functools.cache
def patched(version, gpu="gfx942"):
    """The overlay with every needed patch."""
    return building.build(surveyed(version, gpu), scratch() / f"{version}-{gpu}").path


@functools.cache
def outcomes(module, tree, *more_paths, **variables):
    """For each scenario None, or its traceback. `tree` is wheels.vllm(...) or patched(...)."""
    # Python imports from its working directory, so each process gets an empty one.
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    result, cache = folder / "result.json", scratch() / "kernel-cache"
    path = os.pathsep.join(map(str, (tree, SCENARIOS, *more_paths)))
    env = {"PYTHONPATH": path, "TREE": str(tree), "TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [wheels.engine_python(), "-B", "-c", RUNNER, module, result],
        env=os.environ | workspace.NO_TELEMETRY | env | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(result.read_text())
