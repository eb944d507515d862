"""The fixture `gpu`: a profile on a fake MI300X, for trying the fast kernels."""

import os
import shutil
import sys

import pytest
import yaml
from helpers import FAKES

from dsv4lab import experiments
from dsv4lab.base import files
from dsv4lab.patches import fast

GEMM, ROUTER = (fast.Hook(*fast.KERNELS[k]["replaces"][0]) for k in ("compressor_gemm", "router"))
ANYTHING = "import sys, unittest.mock as m\nsys.modules[__name__] = m.MagicMock()\n"
AGENT = "*******\nAgent 1\n*******\n  Name: gfx942\n  Marketing Name: {}\n  Device Type: GPU\n"


@pytest.fixture
def gpu(toy, tmp_path, monkeypatch):
    """The path of a profile on a fake MI300X, whose vLLM has places for two kernels."""
    site, programs = shutil.copytree(FAKES, tmp_path / "site"), tmp_path / "engine"
    files.write(site / GEMM.path, f"def {GEMM.target}(x, weight): ...\n")
    files.write(site / ROUTER.path, f"def {ROUTER.target}(hidden_states, gating_output): ...\n")
    files.write(site / "torch.py", ANYTHING)
    files.write(site / "triton.py", f"{ANYTHING}sys.modules['triton.language'] = m.MagicMock()\n")
    trial = f'case "$2" in *.trial) set -- "{site}/fake_trial.py" "$3";; esac'
    python = f'PYTHONPATH="$PYTHONPATH:{site}" exec "{sys.executable}" "$@"'
    files.write(tmp_path / "agent", AGENT.format("MI300X"))
    for name, text in {"python": f"{trial}\n{python}", "rocminfo": f"cat {tmp_path}/agent"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_TRIED", str(tmp_path / "tried"))
    if "canary" in experiments.every():
        canary = {"size": "small", "needles": 1, "low_topk": False, "distances": []}
        toy.write_text(yaml.safe_dump(yaml.safe_load(toy.read_text()) | {"canary": canary}))
    return toy
