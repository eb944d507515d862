"""The rehearsal is like the ROCm images, lists how it is not, and says which patches ran."""

import functools
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import harness
import pytest
import wheels
from helpers import ROOT
from packaging.version import Version

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.patches import (
    Finding,
    building,
    catalogue,
    install_at,
    sources,
)
from dsv4lab.runs import Run
from dsv4lab.server import patching

sys.path.append(str(ROOT / "scripts" / "rehearsal"))

import differences
import engine
import images
import reach

SITE = engine.HERE / "site"
TRITONS = [image.triton_wheel for image in images.IMAGES]
ASK_VERSIONS = """
import importlib.util as u, triton
print(triton.__version__, u.find_spec("triton_kernels").submodule_search_locations[0])
"""


def all_hold(outcomes):
    assert outcomes
    assert {name: problem for name, problem in outcomes.items() if problem} == {}


@pytest.mark.engine
@pytest.mark.parametrize(("vllm", "triton"), [("0.26.0", "3.6.0"), ("0.28.0", "3.7.1")])
def test_a_release_gets_the_triton_and_triton_kernels_of_its_image(vllm, triton):
    stack = engine.prepare("cpu", None, vllm)
    version, kernels = subprocess.check_output([stack.python, "-c", ASK_VERSIONS]).split()
    assert version.decode() == triton
    assert "class SparseMatrix" in Path(kernels.decode(), "tensor.py").read_text()
    assert differences.unlike_the_image(stack) == []


@pytest.mark.engine
def test_a_given_interpreter_says_how_it_is_unlike_the_image():
    python, triton = str(wheels.engine_python()), wheels.unpacked("triton==3.6.0")
    vllm = str(wheels.vllm("0.28.0"))
    said = differences.announcement(engine.prepare("cuda", python, vllm, triton))
    assert "Triton is 3.6.0, and the image has 3.7" in said
    assert "`triton_kernels` is 3.5, and the image has 3.6" in said
    assert "FNUZ casts" in said and "interpreter" not in said and "sparse prefill" not in said
    triton = wheels.unpacked("triton==3.7.1")
    stack = engine.prepare("cuda", python, vllm, triton, wheels.vllm("0.20.1"))
    assert differences.unlike_the_image(stack) == []
    (unlike,) = differences.unlike_the_image(
        replace(stack, vllm=Version("0.31.0"), triton=Version("3.8.0"))
    )
    assert "`triton_kernels` is 3.6, and the image has 3.8" in unlike


@pytest.mark.engine
def test_a_wrong_folder_is_named(tmp_path):
    python = str(wheels.engine_python())
    with pytest.raises(BadInput, match="holds no triton_kernels/"):
        engine.prepare("cpu", python, None, triton_kernels=tmp_path)
    with pytest.raises(BadInput, match="holds no triton/"):
        engine.prepare("cpu", python, None, tmp_path)
    files.write(tmp_path / "triton/__init__.py", "raise ImportError('Python version mismatch')")
    with pytest.raises(BadInput, match="no dist-info for triton"):
        engine.prepare("cpu", python, None, tmp_path)
    files.write(tmp_path / "triton-3.7.1.dist-info/METADATA", "Name: triton\nVersion: 3.7.1\n")
    with pytest.raises(BadInput, match=r"another version of Python.*mismatch"):
        engine.prepare("cpu", python, None, tmp_path)


def test_every_triton_is_pinned_by_hash():
    pins = (engine.HERE / "wheels.txt").read_text()
    for version in TRITONS:
        assert f"triton=={version} \\\n    --hash=sha256:" in pins


def test_the_manual_has_the_list_of_differences():
    assert f"\n\n{differences.table()}\n\n" in (ROOT / "docs" / "rehearsal.md").read_text()


def test_each_switch_of_vllm_that_is_set_is_listed():
    switches = [name for name in engine.VARIABLES if "_USE_" in name]
    assert switches and all(name in differences.table() for name in switches)


def test_the_experts_are_chosen_only_where_vllm_would_choose():
    unfused = {"moe-backend": "triton_unfused"}
    assert engine.experts_flag({}) == engine.experts_flag({"moe-backend": "auto"}) == unfused
    assert engine.experts_flag({"moe-backend": "triton"}) == {}


@pytest.mark.engine
def test_the_stand_ins():
    all_hold(harness.outcomes("stand_ins", wheels.vllm("0.26.0"), SITE))


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("version", TRITONS)
def test_both_emulations_work_with_each_triton(version, tmp_path):
    triton = wheels.unpacked(f"triton=={version}")
    vendored = wheels.vllm(images.KERNELS_FROM_VLLM) / "vllm" / engine.VENDORED_KERNELS
    (tmp_path / "triton_kernels").symlink_to(vendored)
    all_hold(harness.outcomes("emulated_triton", triton, SITE, TRITON_INTERPRET="1"))
    all_hold(harness.outcomes("emulated_builds", triton, SITE, tmp_path))


# A small vLLM, in which each comment names the patch that changes its line.
MODEL = """
import torch
import triton
import triton.language as tl

LIMIT = 0  # constant

def load():
    return 0  # loading

def never_called():
    return 0  # uncalled

def forward(x, rare=False):
    if rare:
        x += 0  # guarded
    return x + 0  # served

@torch.compile(backend="eager", fullgraph=True)
def compiled(x):
    return x + 0  # traced

@triton.jit
def helper():
    return 0  # inner_kernel

@triton.jit
def kernel(x_ptr):
    tl.store(x_ptr, helper() + 0)  # launched

def make_kernel():
    @triton.jit
    def kernel(x_ptr):
        tl.store(x_ptr, 0)  # unlaunched
    return kernel
"""
STOCK = {
    "vllm/__init__.py": "",
    "vllm/model.py": MODEL,
    "vllm/v1/worker/gpu_worker.py": (
        "kernel_warmup = None\nclass Worker:\n    def compile_or_warm_up_model(self): pass\n"
    ),
    "vllm-0.28.0.dist-info/METADATA": "Name: vllm\nVersion: 0.28.0\n",
    "aiter/__init__.py": "def scores():\n    return 0  # in_aiter\n",
}
SERVER = """
import os, signal, torch, aiter
from vllm import model
from vllm.v1.worker.gpu_worker import Worker
x = torch.zeros(1, dtype=torch.int32)
model.load(), model.forward(0), model.make_kernel().run(x, grid=(1,), warmup=True)
Worker().compile_or_warm_up_model()
model.kernel[(1,)](x)
print(model.forward(0), aiter.scores(), int(model.compiled(x)), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
OUTCOMES = {
    "constant": "import",
    "loading": "start",
    "uncalled": "idle",
    "guarded": "idle",
    "served": "request",
    "traced": "request",
    "inner_kernel": "request",
    "launched": "request",
    "unlaunched": "idle",
    "in_aiter": "request",
}


def zero_to_one(id, source):
    path = "aiter/__init__.py" if id == "in_aiter" else "vllm/model.py"
    text = source.text(path).replace(f"0  # {id}\n", f"1  # {id}\n")
    text = text.replace(f"0)  # {id}\n", f"1)  # {id}\n")
    if id == "guarded":  # its guard is changed too, and runs
        text = text.replace("if rare:", "if rare is True:")
    source.write(path, text)


@pytest.fixture
def toy_survey(tmp_path, monkeypatch):
    """A survey of the small vLLM, with a catalogue of its own."""
    for path, text in STOCK.items():
        files.write(tmp_path / "stock" / path, text)
    template = replace(
        catalogue.patches()["bitmatrix_mask"], check=lambda *arguments: Finding("needed", "")
    )
    toys = {
        id: replace(template, id=id, edit=functools.partial(zero_to_one, id)) for id in OUTCOMES
    }
    monkeypatch.setattr(catalogue, "modules", lambda: toys)
    survey = sources.survey(install_at(tmp_path / "stock"), "gfx942")
    monkeypatch.setattr(patching, "require", lambda profile: survey)
    return survey


def serve_and_die(overlay, log):
    path = os.pathsep.join(map(str, (overlay, SITE, wheels.unpacked("triton==3.6.0"))))
    env = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "REHEARSAL_ID": "mine"}
    del env["TORCH_COMPILE_DISABLE"]
    log.parent.mkdir(exist_ok=True)
    with log.open("w") as output:
        argv = [wheels.engine_python(), "-c", SERVER]
        done = subprocess.run(argv, env=env, cwd=log.parent, stdout=output, stderr=output)
    assert done.returncode == -signal.SIGKILL, log.read_text()


@pytest.mark.engine
@pytest.mark.slow
def test_a_killed_server_leaves_which_patches_it_ran(toy_survey, tmp_path):
    overlay = building.build(toy_survey, tmp_path / "overlay").path
    run = Run.create(profile.load("dsw"))
    with pytest.raises(BadInput, match="No rehearsal has started a patched server"):
        reach.report(run)
    log = run.path / "logs" / "server.log"
    serve_and_die(overlay, log)
    assert log.read_text().splitlines()[-1] == "1 1 3"  # the probes change no result
    assert reach.runs_of("mine") == [run] and reach.runs_of("another") == []
    said = reach.report(run)
    patches = json.loads((run.path / "reach.json").read_text())["patches"]
    assert {id: patch["outcome"] for id, patch in patches.items()} == OUTCOMES
    line = MODEL.splitlines().index("    return 0  # uncalled") + 1
    assert patches["uncalled"]["not_run"] == [f"vllm/model.py:{line}"]
    assert said.count("NEVER RAN") == 3
