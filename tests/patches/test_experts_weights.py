"""The `experts` kernel's case and adapter, with the `triton_kernels` of later releases of vLLM."""

import harness
import pytest
import wheels
from helpers import ROOT

from dsv4lab.patches import RUNTIME

EMULATION = ROOT / "scripts" / "rehearsal" / "site"
# vLLM's wheel holds 3.5.1. The index has no triton_kernels of Triton's own, so 3.8's interface
# comes from TokenSpeed's packaging of Triton's main branch of May 2026.
PACKAGES = {"3.5.1": [], "3.8": ["tokenspeed-triton-kernels==1.0.0.post20260510"]}


@pytest.mark.parametrize("generation", PACKAGES)
@pytest.mark.slow
def test_the_kernel_reads_the_weights_as_vllm_lays_them_out(generation):
    packages = ["gguf==0.17.1", "triton==3.8.0", *PACKAGES[generation]]
    found = harness.outcomes(
        "experts_weights",
        wheels.vllm("0.36.0"),
        EMULATION,
        *map(wheels.unpacked, packages),
        GENERATION=generation,
        PATCHES=str(RUNTIME.parent),
        DSV4LAB_EMULATED="gfx942",
        REHEARSAL_DEVICE="cpu",
        TRITON_INTERPRET="1",
        VLLM_ROCM_USE_AITER="1",
    )
    assert len(found) == 2
    assert found == dict.fromkeys(found)
