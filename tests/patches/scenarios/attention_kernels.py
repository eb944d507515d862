"""Launches of vLLM 0.20.1's attention kernels, compiled for gfx942 and not run."""

from attention_rig import Rig  # isort: skip
import attention_rocm
import torch
from vllm.v1.attention.ops.deepseek_v4_ops import fused_inv_rope_fp8_quant


def scenario_inverse_rope():
    heads = torch.zeros(3, 2, 512).bfloat16()
    fused_inv_rope_fp8_quant(heads, torch.arange(3), torch.zeros(3, 64), 2, 1)


def scenario_norms():
    """At the real model's sizes. Given no metadata, the layer stops soon after these norms."""
    rig = Rig(0)
    layer = rig.wrapper
    layer.q_lora_rank, layer.q_norm.weight.data = 1024, torch.ones(1024).bfloat16()
    layer.wq_b.weight.data = torch.zeros(1024, 1024).bfloat16()
    layer.attn_gemm_parallel_execute = lambda _: (torch.zeros(3, 1536).bfloat16(), *[None] * 3)
    with rig.context(None):
        layer.attention_impl(torch.zeros(3, 64), torch.arange(3), torch.zeros(3, 64, 512))


def scenario_compressor():
    rig = Rig(4)
    compressor = rig.wrapper.compressor
    names = [compressor.state_cache.prefix, compressor.k_cache_prefix]
    positions, metadata = rig.metadata([(0, 0, 9)], names)
    with rig.context(metadata):
        compressor(torch.zeros(9, 2048), positions, rig.layer.rotary_emb)


def scenario_every_layer():
    for ratio in (0, 4, 128):
        Rig(ratio).step([torch.zeros(200, 64)] * 2, [(1, 3, 4), (0, 0, 9)])
    assert "_fused_kv_compress_norm_rope_insert_indexer_attn" in attention_rocm.compiled
    assert "_dequantize_and_gather_k_kernel" in attention_rocm.compiled
