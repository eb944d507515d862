"""The experts that `dsw` asks for, put to the code that chooses them in real releases."""

import harness
import pytest
import wheels
from helpers import ROOT
from packaging.version import Version

from dsv4lab import patches, profile
from dsv4lab.patches import sources
from dsv4lab.server import fitting

EMULATION = ROOT / "scripts" / "rehearsal" / "site"
AITERS = "aiter_triton_mxfp4_bf16"


def backend_of_dsw(version):
    fitted = fitting.to_release(profile.shipped("dsw"), Version(version))
    return fitted.engine.flags["moe-backend"]


def outcomes(tree, backend):
    packages = wheels.unpacked("gguf==0.17.1"), wheels.unpacked("triton==3.8.0")
    return harness.outcomes(
        "expert_choice",
        tree,
        EMULATION,
        *packages,
        BACKEND=backend,
        DSV4LAB_EMULATED="gfx942",
        REHEARSAL_DEVICE="cpu",
        TRITON_INTERPRET="1",
        VLLM_ROCM_USE_AITER="1",
    )


@pytest.mark.slow
def test_dsw_names_aiters_experts_since_auto_would_not_take_them():
    found = outcomes(wheels.vllm("0.36.0"), backend_of_dsw("0.36.0"))
    assert len(found) == 3
    assert found == dict.fromkeys(found)


@pytest.mark.slow
def test_dsw_keeps_the_unfused_experts_while_aiters_cannot_route_by_a_table():
    found = outcomes(wheels.vllm("0.30.0"), AITERS)
    assert "_supports_hash_routing" in found["the_profile_gets_aiters_experts"]
    assert backend_of_dsw("0.30.0") == "triton_unfused"


def test_a_profile_with_aiters_experts_is_not_told_to_change_the_flag():
    install = patches.install_at(wheels.vllm("0.36.0"))
    survey = sources.survey(install, "gfx942", {"moe-backend": AITERS})
    assert survey.findings["mxfp4_unfused"].status == "not_applicable"
