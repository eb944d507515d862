"""The stand-ins for AITER refuse what it refuses, and their mHC agrees with vLLM's own."""

import os
import runpy
from unittest import TestCase, mock

import aiter
import torch
from aiter.ops import flydsl, mhc, shuffle

FNUZ = torch.float8_e4m3fnuz
SETTINGS = 1e-6, 1e-3, 1e-4, 2.0, 4  # three epsilons, the gain of the gates, and the rounds


def refused(message):
    return TestCase().assertRaisesRegex(RuntimeError, f"AITER would refuse.*{message}")


def layer(hidden, device="cpu"):
    """The arguments of mhc_post after `out`, and those of mhc_pre after the residual."""
    torch.manual_seed(0)
    with torch.device(device):
        x, residual = torch.randn(3, hidden).bfloat16(), torch.randn(3, 4, hidden).bfloat16()
        post = x, residual, torch.rand(3, 4, 1), torch.rand(3, 4, 4)
        pre = torch.randn(24, 4 * hidden) / 50, torch.rand(3) + 0.5, torch.randn(24), *SETTINGS
    return post, pre


def scenario_mhc_agrees_with_vllm():
    theirs = runpy.run_path(f"{os.environ['TREE']}/vllm/model_executor/kernels/mhc/torch.py")
    post, pre = layer(1280)
    streams = theirs["mhc_post_torch"](*post)
    gates, mixing, layer_input = theirs["mhc_pre_torch"](streams, *pre)
    weight = torch.rand(1280).bfloat16()
    normed = torch.nn.functional.rms_norm(layer_input, (1280,), weight, 0.5)
    for norm, wanted in (((), layer_input), ((weight, 0.5), normed)):
        ours = mhc.mhc_fused_post_pre(*post, *pre, *norm)
        torch.testing.assert_close(ours[:2], (gates, mixing), atol=1e-3, rtol=0)
        torch.testing.assert_close(ours[2:], (wanted, streams), atol=0.02, rtol=0.02)


def scenario_mhc_takes_the_sizes_that_aiter_takes():
    for hidden in (768, 1024, 1280, 4096):
        post, pre = layer(hidden, "meta")  # which has no values, so nothing can wait for them
        mhc.mhc_fused_post_pre(*post, *pre)
    for hidden in (256, 512, 640):
        post, pre = layer(hidden)
        with refused(f"mhc_post .* {hidden}"):
            mhc.mhc_fused_post_pre(*post, *pre)
    post, pre = layer(256)
    with refused("mhc_pre .* 256"):
        mhc.mhc_pre(post[1], *pre)
    post, pre = layer(1024)
    with refused("fuses the norm .* not at 1024"):
        mhc.mhc_pre(post[1], *pre, torch.ones(1024))


def scenario_the_quantiser_takes_whole_groups_even_of_zeros():
    quantise = aiter.get_hip_quant(aiter.QuantType.per_1x128)
    values, scales = quantise(torch.zeros(2, 256), FNUZ)
    assert not values.float().any() and scales.isfinite().all()
    with refused("a row has 64"):
        quantise(torch.zeros(2, 64), FNUZ)
    with refused("contiguous"):
        quantise(torch.zeros(2, 256)[:, :128], FNUZ)


def scenario_the_products_take_whole_tiles():
    def operands(rows, width, dtype=FNUZ):
        a, b = torch.zeros(2, width, dtype=dtype), torch.zeros(rows, width, dtype=dtype)
        return a, b, torch.ones(2, 1), torch.ones(1, 1), torch.bfloat16

    assert aiter.gemm_a8w8_blockscale(*operands(24, 128)).shape == (2, 24)
    with refused("24 by 128"):
        aiter.gemm_a8w8_blockscale_bpreshuffle(*operands(24, 128))
    with refused("a row has 64"):
        aiter.gemm_a8w8_blockscale(*operands(32, 64))
    with refused("takes FNUZ"):
        aiter.gemm_a8w8_blockscale(*operands(32, 128, torch.float8_e4m3fn))
    with refused("32 by 48"):
        shuffle.shuffle_weight(torch.zeros(32, 48), (16, 16))


def scenario_only_a_cpu_may_have_four_index_heads():
    def scores(heads, device):
        q, keys = torch.zeros(1, heads, 128, dtype=FNUZ), torch.zeros(4, 128, dtype=FNUZ)
        span = torch.tensor([0]), torch.tensor([4])
        with mock.patch.dict(os.environ, REHEARSAL_DEVICE=device):
            flydsl.flydsl_fp8_mqa_logits(q, keys, torch.ones(4), torch.ones(1, heads), *span)

    scores(4, "cpu")
    scores(16, "cuda")
    with refused("16 heads or more, not 4"):
        scores(4, "cuda")
    with refused("not 48 heads"):
        scores(48, "cpu")
