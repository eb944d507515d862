"""One real attention layer of vLLM 0.20.1, small, beside transformers' with the same weights."""

import functools
import math
from types import SimpleNamespace

import attention_rocm  # noqa: F401
import torch
from transformers.models.deepseek_v4 import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as hf
from vllm import config as vllm_config
from vllm import distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.models import deepseek_v4
from vllm.transformers_utils.configs import DeepseekV4Config as VllmDeepseekV4Config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

LONGEST, RATIOS = 1024, [0, 4, 128]
SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 256,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 5,
    "sliding_window": 8,
    "rms_norm_eps": 1e-6,
    "compress_rope_theta": 160000,
    "compress_ratios": RATIOS,
    "max_position_embeddings": LONGEST,
}


def error(actual, expected):
    """Each token's distance from the reference, relative to the reference's length."""
    return (actual.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def block_fp8(weight):
    """A matrix as the checkpoint holds it: OCP FP8, and a power of two for each 128 x 128."""
    blocks = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    scales = (blocks.abs().amax((1, 3)) / 448).log2().ceil().exp2()
    values = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    exact = values.float() * scales[:, None, :, None]
    return values.reshape(weight.shape), scales, exact.reshape(weight.shape)


@functools.cache
def _start():
    group = SimpleNamespace(world_size=1, rank_in_group=0)
    distributed.parallel_state._TP = group
    init_workspace_manager(torch.device("cpu"))


def _engine_config(drafts):
    rope = {"rope_type": "yarn", "factor": 1, "original_max_position_embeddings": LONGEST}
    model = VllmDeepseekV4Config(rope_parameters=rope, **SIZES)
    model.quantization_config = {"scale_fmt": "ue8m0"}
    config = vllm_config.VllmConfig(device_config=vllm_config.DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(
        hf_config=model,
        hf_text_config=model,
        max_model_len=LONGEST,
        dtype=torch.bfloat16,
        get_num_attention_heads=lambda _: SIZES["num_attention_heads"],
    )
    if drafts:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=drafts, parallel_drafting=False
        )
    config.cache_config.cache_dtype, config.cache_config.block_size = "fp8", 256
    config.scheduler_config.max_num_batched_tokens = LONGEST
    return config


class Rig:
    def __init__(self, ratio, drafts=0):
        _start()
        torch.manual_seed(ratio)
        index = RATIOS.index(ratio)
        self.config = _engine_config(drafts)
        self.selected = torch.zeros(LONGEST, SIZES["index_topk"], dtype=torch.int32)
        with (
            vllm_config.set_current_vllm_config(self.config),
            set_default_torch_dtype(torch.bfloat16),
        ):
            self.layer = deepseek_v4.DeepseekV4Attention(
                self.config, f"layers.{index}.attn", self.selected, ["no such stream"] * 3
            )
        self.wrapper = self.layer.mla_attn
        settings = DeepseekV4Config(**SIZES, attn_implementation="eager")
        self.reference = hf.DeepseekV4Attention(settings, index)
        self.rotary = hf.DeepseekV4RotaryEmbedding(settings)
        self._share_weights()
        self._allocate()

    def _share_weights(self):
        ours, theirs = self.layer, self.reference
        for weight in theirs.parameters():
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3
            weight.copy_((torch.randn_like(weight) * spread + (weight.dim() == 1)).bfloat16())
        values, scales, theirs.o_a_proj.weight.data = block_fp8(theirs.o_a_proj.weight)
        loaded = fp8_utils.process_fp8_weight_block_strategy(values, scales)
        ours.wo_a.weight.data, ours.wo_a.weight_scale_inv = loaded
        ours.attn_sink[: len(theirs.sinks)] = theirs.sinks
        pairs = [
            (ours.fused_wqa_wkv, theirs.q_a_proj, theirs.kv_proj),
            (ours.q_norm, theirs.q_a_norm),
            (ours.wq_b, theirs.q_b_proj),
            (ours.kv_norm, theirs.kv_norm),
            (ours.wo_b, theirs.o_b_proj),
        ]
        compressors = [(self.wrapper.compressor, theirs.compressor)] if theirs.compressor else []
        if ours.indexer:
            indexer = theirs.compressor.indexer
            compressors.append((ours.indexer.compressor, indexer))
            pairs.append((ours.indexer.wq_b, indexer.q_b_proj))
            pairs.append((ours.indexer.weights_proj, indexer.scorer.weights_proj))
        for target, origin in compressors:
            target.ape.copy_(origin.position_bias)
            pairs.append((target.fused_wkv_wgate, origin.kv_proj, origin.gate_proj))
            pairs.append((target.norm, origin.kv_norm))
        for target, *origins in pairs:
            target.weight.copy_(torch.cat([origin.weight for origin in origins]))

    def _allocate(self):
        """Padded pages in a shuffled order, full of bytes that read as NaN in every type."""
        self.caches = {}
        for name, owner in self.config.compilation_config.static_forward_context.items():
            spec = hasattr(owner, "get_kv_cache_spec") and owner.get_kv_cache_spec(self.config)
            if not spec:
                continue
            backend, each = owner.get_attn_backend(), LONGEST // spec.block_size
            pages = 1 + 3 * each
            shape = backend.get_kv_cache_shape(
                pages, spec.storage_block_size, 1, spec.head_size, "fp8_ds_mla"
            )
            raw = torch.full((pages, spec.page_size_bytes), 255, dtype=torch.uint8)
            owner.kv_cache = raw.view(spec.dtype)[:, : math.prod(shape[1:])].view(shape)
            builder = backend.get_builder_cls()(spec, [name], self.config, torch.device("cpu"))
            tables = (1 + torch.randperm(pages - 1)).view(3, each).int()
            self.caches[name] = SimpleNamespace(spec=spec, builder=builder, tables=tables)

    def metadata(self, spans, names=None):
        """What the real builders make of a step. A span is (request, first position, end)."""
        requests = [request for request, _, _ in spans]
        counts = torch.tensor([end - start for _, start, end in spans])
        bounds = torch.cat([torch.zeros(1), counts.cumsum(0)]).int()
        lengths = torch.tensor([end for _, _, end in spans]).int()
        positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
        owners = torch.tensor(requests).repeat_interleave(counts)
        built = {}
        for name in names or self.caches:
            cache = self.caches[name]
            size = cache.spec.block_size
            common = CommonAttentionMetadata(
                query_start_loc=bounds,
                query_start_loc_cpu=bounds,
                seq_lens=lengths,
                seq_lens_cpu_upper_bound=lengths,
                num_reqs=len(spans),
                num_actual_tokens=len(positions),
                max_query_len=int(counts.max()),
                max_seq_len=int(lengths.max()),
                block_table_tensor=cache.tables[requests],
                slot_mapping=cache.tables[owners, positions // size].long() * size
                + positions % size,
                positions=positions,
            )
            built[name] = cache.builder.build(0, common)
        return positions, built

    def context(self, metadata):
        return set_forward_context(metadata, self.config)

    def step(self, prompts, spans):
        positions, metadata = self.metadata(spans)
        hidden = torch.cat([prompts[request][start:end] for request, start, end in spans])
        with self.context(metadata):
            return self.layer(positions, hidden.bfloat16(), None)

    def expected(self, prompt):
        positions = torch.arange(len(prompt))[None]
        behind = positions.T - positions
        hidden = (behind < 0) | (behind >= SIZES["sliding_window"])
        mask = torch.zeros(1, 1, *hidden.shape).masked_fill(hidden, -torch.inf)
        angles = {kind: self.rotary(prompt, positions, kind) for kind in ("main", "compress")}
        return self.reference(prompt[None], angles, positions, mask)[0][0]
