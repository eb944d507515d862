"""Asks the vLLM on the path to size DeepSeek-V4's caches, and compares with the planner."""

import json
import os
from types import SimpleNamespace as Some

import torch
from vllm.v1.core import kv_cache_utils as sizing
from vllm.v1.kv_cache_interface import MLAAttentionSpec, SlidingWindowMLASpec


def specs(ratios):
    packed = {"num_kv_heads": 1, "dtype": torch.uint8, "alignment": 576}
    fp8 = packed | {
        "head_size": 512,
        "cache_dtype_str": "fp8_ds_mla",
        "model_version": "deepseek_v4",
    }
    if hasattr(MLAAttentionSpec, "state_content_bytes"):  # from 0.28, the model states its entry
        fp8["state_content_bytes"] = 584

    def state(ratio, head):
        overlap = 1 + (ratio == 4)
        shape = {
            "head_size": 2 * overlap * head,
            "sliding_window": overlap * ratio,
            "dtype": torch.float32,
        }
        return SlidingWindowMLASpec(block_size=4 if ratio == 4 else 8, **packed | shape)

    for layer, ratio in enumerate(ratios):
        yield f"{layer}.window", SlidingWindowMLASpec(block_size=64, sliding_window=128, **fp8)
        if ratio:
            yield f"{layer}.kv", MLAAttentionSpec(block_size=256, compress_ratio=ratio, **fp8)
            yield f"{layer}.state", state(ratio, 512)
        if ratio == 4:
            yield (
                f"{layer}.index",
                MLAAttentionSpec(block_size=256, compress_ratio=4, head_size=132, **packed),
            )
            yield f"{layer}.index_state", state(4, 128)


def scenario_the_planner_agrees():
    for case in json.loads(os.environ["CASES"]):
        config = Some(
            model_config=Some(max_model_len=case["length"]),
            scheduler_config=Some(
                max_num_batched_tokens=case["batched"], disable_hybrid_kv_cache_manager=False
            ),
            max_in_flight_tokens=2 * case["batched"],
            parallel_config=Some(decode_context_parallel_size=1, prefill_context_parallel_size=1),
            cache_config=Some(num_gpu_blocks_override=None),
            speculative_config=None,
            kv_transfer_config=None,
        )
        groups = sizing.get_kv_cache_groups(config, dict(specs(case["ratios"])))
        allocated = sizing.get_kv_cache_config_from_groups(config, groups, case["bytes"])
        theirs = [
            sizing._max_memory_usage_bytes_from_groups(config, groups),
            sizing._estimate_max_model_len_from_groups(config, groups, case["bytes"]),
            sizing.get_max_concurrency_for_kv_cache_config(config, allocated),
        ]
        assert theirs == case["ours"], (theirs, case)
