"""Hyper-connections, FP8 scales and the choice of experts, in an imported vLLM 0.20.1."""

import contextlib
import importlib
import os
import runpy
import typing
from unittest import mock

import torch
from torch.testing import assert_close
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform

STREAMS, HIDDEN, TOKENS = 4, 64, 2051  # more tokens than one chunk holds


@contextlib.contextmanager
def platform(**answers):
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(current_platform, name, return_value=answer))
        yield


def load_mhc():
    with (
        platform(is_cuda_alike=True),
        mock.patch("vllm.utils.import_utils.has_tilelang", return_value=False),
        mock.patch.object(current_platform, "dispatch_key", "CPU"),
    ):
        importlib.import_module("vllm.model_executor.layers.mhc")
    torch.manual_seed(0)
    return torch.ops.vllm, torch.randn(TOKENS, STREAMS, HIDDEN).bfloat16()


def reference(name):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

    module = getattr(model, name)(model.DeepseekV4Config(hidden_size=HIDDEN, hc_mult=STREAMS))
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(std=0.1 if weight.ndim == 2 else 1)
    return module


def scenario_mhc_pre_matches_transformers():
    ops, streams = load_mhc()
    layer = reference("DeepseekV4HyperConnection")
    settings = (layer.input_norm.eps, layer.hc_eps, layer.hc_eps, 2.0, layer.hc_sinkhorn_iters)
    gates, mixing, collapsed = ops.mhc_pre(streams, layer.fn, layer.scale, layer.base, *settings)
    wanted = [part[0] for part in layer(streams[None])]
    assert_close([gates[..., 0], mixing], wanted[:2])
    assert_close(collapsed, wanted[2])
    none = ops.mhc_pre(streams[:0], layer.fn, layer.scale, layer.base, *settings)
    assert [part.shape for part in none] == [(0, STREAMS, 1), (0, STREAMS, STREAMS), (0, HIDDEN)]


def scenario_mhc_post_matches_a_later_vllm():
    ops, streams = load_mhc()
    later = runpy.run_path(f"{os.environ['LATER']}/vllm/model_executor/kernels/mhc/torch.py")
    output = torch.randn(TOKENS, HIDDEN).bfloat16()
    given = (output, streams, torch.rand(TOKENS, STREAMS, 1), torch.rand(TOKENS, STREAMS, STREAMS))
    assert_close(ops.mhc_post(*given), later["mhc_post_torch"](*given))


def scenario_mhc_head_matches_transformers():
    ops, streams = load_mhc()
    head, out = reference("DeepseekV4HyperHead"), streams.new_empty(TOKENS, HIDDEN)
    weights = (head.hc_fn, head.hc_scale, head.hc_base)
    ops.hc_head_fused_kernel(streams, *weights, out, HIDDEN, head.input_norm.eps, head.eps, STREAMS)
    assert_close(out, head(streams[None])[0])


def prepared_weights(fnuz):
    """A checkpoint's block-quantised matrix as loading leaves it, and its true values."""
    torch.manual_seed(0)
    weight, powers = torch.randn(128, 256).to(torch.float8_e4m3fn), torch.tensor([[2.0**-9, 8.0]])
    true = weight.float() * powers.repeat_interleave(128, dim=1)
    with platform(is_fp8_fnuz=fnuz):
        scales = powers.to(torch.float8_e8m0fnu)
        return *fp8_utils.process_fp8_weight_block_strategy(weight, scales), true


def scenario_e8m0_scales_survive_the_conversion_to_fnuz():
    weight, scales, true = prepared_weights(fnuz=True)
    assert (weight.dtype, scales.dtype) == (torch.float8_e4m3fnuz, torch.float32)
    assert torch.equal(weight.float() * scales.repeat_interleave(128, dim=1), true)


def scenario_e8m0_scales_reach_triton():
    weight, scales, true = prepared_weights(fnuz=False)
    x = torch.randn(3, 256).to(torch.float8_e4m3fn)
    with mock.patch.object(fp8_utils, "get_w8a8_block_fp8_configs", return_value=None):
        found = fp8_utils.w8a8_triton_block_scaled_mm(
            x, weight, torch.ones(3, 2), scales, [128, 128], torch.float32
        )
    assert_close(found, x.float() @ true.T, rtol=0.01, atol=0.5)


def chosen_experts(backend):
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as experts

    config = moe.FusedMoEConfig(
        *(256, 6, 4096, 2048, 256, 256, MoEActivation.SILU, "cpu"),
        routing_method=moe.RoutingMethodType.DeepseekV4,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=backend,
    )
    with mock.patch.object(experts.BaseOAITritonExperts, "_supports_current_device", lambda: True):
        return mxfp4.select_mxfp4_moe_backend(config)[1].__name__


def scenario_triton_experts_accept_silu():
    assert chosen_experts("triton") == "UnfusedOAITritonExperts"


def scenario_auto_finds_experts():
    assert chosen_experts("auto") == "UnfusedOAITritonExperts"


def scenario_unfused_is_a_choice():
    from vllm.config.kernel import KernelConfig, MoEBackend

    assert KernelConfig(moe_backend="triton_unfused") and "triton" in typing.get_args(MoEBackend)
