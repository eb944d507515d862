"""Which experts vLLM's own code picks for this model on an emulated gfx942."""

import os

import torch
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import mxfp4

AITERS = "AiterW4A16ExpertsMonolithic"
UNFUSED = "UnfusedOAITritonExperts"


def chosen(backend):
    """The backend and the class of experts for one of the first layers, which route by a table."""
    config = moe.FusedMoEConfig(
        num_experts=256,
        experts_per_token=6,
        hidden_dim=4096,
        intermediate_size=2048,
        num_local_experts=256,
        num_logical_experts=256,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=moe.RoutingMethodType.DeepseekV4,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=backend,
    )
    config.has_hash_routing = True
    return mxfp4.select_deepseek_v4_mxfp4_moe_backend(config)


def scenario_auto_takes_the_unfused_experts():
    _, experts = chosen("auto")
    assert experts.__name__ == UNFUSED


def scenario_the_profile_gets_aiters_experts():
    _, experts = chosen(os.environ["BACKEND"])
    assert experts.__name__ == AITERS
    assert experts._supports_hash_routing()


def scenario_the_clamp_reaches_the_profiles_experts():
    backend, _ = chosen(os.environ["BACKEND"])
    scales = torch.ones(1)
    config = mxfp4.make_mxfp4_moe_quant_config(backend, scales, scales, swiglu_limit=10.0)
    assert config.gemm1_clamp_limit == 10.0
