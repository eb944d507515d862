"""Hyper-connections, FP8 scales and the choice of experts: stock vLLM 0.20.1, then patched."""

import pytest
import wheels
from harness import outcomes, patched

STOCK_ERRORS = {
    "mhc_pre_matches_transformers": "ImportError: tilelang is required",
    "mhc_post_matches_a_later_vllm": "ImportError: tilelang is required",
    "mhc_head_matches_transformers": "ImportError: tilelang is required",
    "e8m0_scales_survive_the_conversion_to_fnuz": "not implemented for 'Float8_e8m0fnu'",
    "e8m0_scales_reach_triton": "float8_e8m0fnu",
    "triton_experts_accept_silu": "does not support MoEActivation.SILU activation",
    "auto_finds_experts": "No MXFP4 MoE backend supports",
    "unfused_is_a_choice": "validation error for KernelConfig",
}


def run(tree):
    return outcomes(
        "model_layers",
        *(tree, wheels.unpacked("gguf==0.17.1"), wheels.unpacked("triton==3.6.0")),
        LATER=str(wheels.vllm("0.26.0")),
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # vLLM then keeps Triton, though it has no driver
    )


@pytest.mark.parametrize("scenario", STOCK_ERRORS)
@pytest.mark.slow
def test_stock_fails_and_patched_passes(scenario):
    assert STOCK_ERRORS[scenario] in (run(wheels.vllm("0.20.1"))[scenario] or "passed")
    assert run(patched("0.20.1"))[scenario] is None
