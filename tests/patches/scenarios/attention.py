"""vLLM 0.20.1's attention on a pretended gfx942, with Triton's interpreter for its kernels."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from attention_rig import SIZES, Rig, block_fp8, error, hf  # isort: skip
import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.v1.attention.ops import deepseek_v4_ops as kernels
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm_ops

with contextlib.suppress(ImportError):  # so that these small inputs take several chunks
    from vllm._dsv4lab import chunks

    chunks.ELEMENTS = 12_000

FP8_ERROR = 0.09  # the keys and the attention's output are each rounded to three bits


def scenario_quantization_method():
    current_platform.verify_quantization("deepseek_v4_fp8")


def scenario_compressor_gemm():
    x, weight = torch.randn(5, 64).bfloat16(), torch.randn(7, 64).bfloat16()
    result = utils.cublas_gemm_bf16_bf16_fp32(x, weight)
    torch.testing.assert_close(result, (x.double() @ weight.double().T).float())


def scenario_one_stream():
    assert not any(Rig(0).wrapper.aux_stream_list), "extra streams"


def _assert_best(selected, scores, count):
    """The first `count` scores are the candidates. Unused places have to come last."""
    used = min(count, len(selected))
    chosen = selected[:used].long()
    assert (selected[used:] == -1).all()
    assert len(set(chosen.tolist()) & set(range(count))) == used
    torch.testing.assert_close(scores[chosen].sort().values.flip(0), scores[:count].topk(used)[0])


def _tokens(spans):
    return [(request, at) for request, start, end in spans for at in range(start, end)]


def scenario_any_topk():
    """With keys to insert, as for DeepSeek-V3.2, and stand-ins for the kernels around the top-k."""
    rig, spans = Rig(4), [(0, 900, 901), (1, 0, 9), (2, 700, 703)]
    name = rig.layer.indexer.k_cache.prefix
    _, metadata = rig.metadata(spans, [name])
    decode, prefill = torch.randn(1, 256), torch.randn(12, 2 + 175)
    scores = [*decode, *prefill[:9], *prefill[9:, 2:]]
    stand_ins = {
        "ops": mock.Mock(),
        "rocm_fp8_mqa_logits": lambda *_: prefill,
        "rocm_fp8_paged_mqa_logits": lambda *_, **__: decode,
    }
    for k in (1, 100, 512, 2048, 4096):
        out, x = torch.zeros(13, k, dtype=torch.int32), torch.zeros(13, 4, 128)
        with rig.context(metadata), mock.patch.multiple(rocm_ops, **stand_ins):
            rocm_ops.rocm_aiter_sparse_attn_indexer(
                x, name, x, x, x, x, 128, "ue8m0", k, 128, 256, 1024, out
            )
        for row, (_, position) in enumerate(_tokens(spans)):
            _assert_best(out[row], scores[row], (position + 1) // 4)
    assert stand_ins["ops"].indexer_k_quant_and_cache.call_count == 5


def _index(drafts, spans):
    """Over several pages, and with the bytes of 448 and -0, which FNUZ reads otherwise."""
    rig = Rig(4, drafts)
    indexer, scorer = rig.layer.indexer, rig.reference.compressor.indexer.scorer
    name, pages = indexer.k_cache.prefix, indexer.k_cache.kv_cache.flatten(1)
    assert pages.stride(0) > pages.shape[1]
    keys = (torch.randn(3, 256, 128) * 90).clamp(-448, 448)
    keys[..., :2] = torch.tensor([448, -0.0])
    keys, scales = keys.to(torch.float8_e4m3fn), 2.0 ** torch.randint(-9, -6, (3, 256, 1))
    for request, _, end in spans:
        for entry in range(end // 4):
            page, at = pages[rig.caches[name].tables[request, entry // 64]], entry % 64
            page[:8192].view(64, 128)[at] = keys[request, entry].view(torch.uint8)
            page[8192:].view(torch.float32)[at] = scales[request, entry, 0]
    tokens = _tokens(spans)
    hidden, q = torch.randn(len(tokens), 64), torch.randn(len(tokens), 4, 128).to(keys.dtype)
    weights = scorer.weights_proj(hidden) * scorer.weights_scaling * scorer.softmax_scale
    with rig.context(rig.metadata(spans, [name])[1]):
        indexer.indexer_op.forward_hip(hidden, q, None, weights)
    expected = scorer(q.expand(3, -1, -1, -1), keys.float() * scales, hidden.expand(3, -1, -1))
    for row, (request, position) in enumerate(tokens):
        _assert_best(rig.selected[row], expected[request, row], (position + 1) // 4)


def scenario_indexer():
    _index(0, [(2, 1023, 1024), (0, 500, 530), (1, 250, 270)])
    _index(0, [(2, 1, 2), (0, 0, 3), (1, 0, 30)])
    _index(0, [(0, 0, 3)])


def scenario_indexer_with_drafts():
    _index(1, [(0, 514, 516), (1, 2, 4), (2, 250, 270)])
    _index(2, [(0, 513, 516), (1, 259, 260), (2, 250, 270)])


def scenario_memory_profile():
    rig = Rig(4)
    with rig.context(None):
        q = torch.zeros(2, 4, 128, dtype=torch.float8_e4m3fn)
        rig.layer.indexer.indexer_op.forward_hip(torch.zeros(2, 64), q, None, torch.zeros(2, 4))
        out = rig.layer(torch.arange(2), torch.randn(2, 64).bfloat16(), None)
    assert not out.any()


def scenario_einsum():
    torch.manual_seed(0)
    reference = hf.DeepseekV4GroupedLinear(512, 512, 2)
    sizes = 2.0 ** torch.randint(-4, 4, (4, 4)).repeat_interleave(128, 0).repeat_interleave(128, 1)
    values, scales, reference.weight.data = block_fp8(reference.weight * sizes)
    x = torch.randn(2, 30, 512).to(torch.float8_e4m3fn).transpose(0, 1)
    x_scales = 2.0 ** torch.randint(-4, 4, (2, 4, 30)).permute(2, 0, 1)
    expected = reference(x.float() * x_scales.repeat_interleave(128, -1))
    fnuz = fp8_utils.process_fp8_weight_block_strategy(values.clone(), scales)
    assert fnuz[0].dtype == torch.float8_e4m3fnuz and not fnuz[0].is_contiguous()
    for weight, scale in ((values, scales), fnuz):
        for kind in (torch.float32, torch.float8_e8m0fnu):
            out = torch.empty(30, 2, 256, dtype=torch.bfloat16)
            torch.ops.vllm.deepseek_v4_fp8_einsum(
                x, x_scales, weight, scale.to(kind), out, "bhr,hdr->bhd", [1, 128, 128]
            )
            assert error(out, expected).max() < 0.005


def _gather(rig, request, start, end):
    """The sliding-window cache, as vLLM's own kernel reads it."""
    owner, keys = rig.wrapper.swa_cache_layer, torch.zeros(1, end - start, 512).bfloat16()
    lengths, table = torch.tensor([[end], [end - start]]), rig.caches[owner.prefix].tables
    kernels.dequantize_and_gather_k_cache(keys, owner.kv_cache, *lengths, table[[request]], 64, 0)
    return keys[0].float()


def scenario_insert():
    rig = Rig(0)
    owner = rig.wrapper.swa_cache_layer
    positions, metadata = rig.metadata([(0, 56, 70)])
    slots = metadata[owner.prefix].slot_mapping[:13]  # the last two tokens are kinds of padding
    slots[12], metadata[owner.prefix].slot_mapping = -1, slots
    q, kv = (3 * torch.randn(14, 2, 512)).bfloat16(), torch.randn(14, 512)
    kv = (kv * 4.0 ** torch.randint(-5, 5, (14, 8)).repeat_interleave(64, 1)).bfloat16()
    angles = rig.rotary(q.float(), positions[None], "main")
    queries = hf.apply_rotary_pos_emb(rig.reference.q_b_norm(q.float())[None], *angles, 2)[0]
    keys = hf.apply_rotary_pos_emb(kv.float()[None, None], *angles)[0, 0, :12]
    rig.wrapper._fused_qnorm_rope_kv_insert(q, kv, positions, metadata)
    assert error(q, queries).max() < 0.004
    stored = _gather(rig, 0, 56, 68)
    assert error(stored.view(-1, 64), keys.reshape(-1, 64)).max() < 0.05
    assert error(stored[:, 448:], keys[:, 448:]).max() < 0.004
    assert (owner.kv_cache != 255).sum() <= 12 * 584 and (owner.kv_cache[0] == 255).all()


def _attend(start, end, padding=0):
    """Both sides get the keys after quantization, so that the tolerance can be tight."""
    rig, first = Rig(0), start - SIZES["sliding_window"] + 1
    owner = rig.wrapper.swa_cache_layer
    slots = rig.metadata([(0, first, end)])[1][owner.prefix].slot_mapping
    keys = torch.randn(end - first, 512).bfloat16()
    kernels.quantize_and_insert_k_cache(keys, owner.kv_cache, slots)
    keys = _gather(rig, 0, first, end)[None, None]
    positions, metadata = rig.metadata([(0, start, end), *[(1, 5, 6)] * padding])
    count, q = end - start, torch.randn(len(positions), 64, 512).bfloat16()
    if padding:
        metadata[owner.prefix].decode_swa_lens[count:] = 0
    out = torch.full_like(q, torch.nan)
    with rig.context(metadata):
        rig.wrapper.mla_attn(q, None, positions, out)
    behind = positions[:count, None] - torch.arange(first, end)
    mask = torch.where((behind >= 0) & (behind < SIZES["sliding_window"]), 0, -torch.inf)
    heads = SimpleNamespace(num_key_value_groups=64, sinks=rig.layer.attn_sink, training=False)
    queries = q[None, :count].float().transpose(1, 2)
    expected = hf.eager_attention_forward(heads, queries, keys, keys, mask, 512**-0.5)[0][0]
    assert error(out[:count], expected).max() < 0.004
    assert not out[count:].any()


def scenario_prefill():
    _attend(60, 67)


def scenario_decode():
    _attend(66, 67, padding=1)


def scenario_decode_reads_no_values():
    """A graph cannot capture code that looks at a tensor's values, and meta tensors have none."""
    from vllm._dsv4lab import indexer_logits, qnorm_rope, row_topk, sparse_attention

    with torch.device("meta"):
        ones, lists = torch.ones(2).long(), torch.ones(2, 4).int()
        q, cache = torch.ones(2, 1, 64, 512), torch.ones(4, 64, 584).byte()
        qnorm_rope.insert(q[:, 0], q[:, 0, 0], cache, ones, ones, torch.ones(9, 64), 1e-6, 64)
        pages = torch.ones(4, 64, 132).byte()
        logits = indexer_logits.decode(q[..., :128], pages, torch.ones(2, 64), lists, 256, ones)
        row_topk.decode(logits, 1, ones, lists, 2, 256, 1, 4)
        sparse_attention.decode(
            q=q,
            k_cache=cache,
            indices=lists,
            topk_length=ones,
            softmax_scale=1.0,
            attn_sink=torch.ones(64),
            extra_k_cache=cache,
            extra_indices_in_kvcache=lists,
            extra_topk_length=ones,
            out=q,
        )


def _whole_layer(ratio, length):
    """Two requests through a chunked prefill, a mixed step and decode, against float32."""
    rig = Rig(ratio)
    prompts = [torch.randn(count, 64).bfloat16().float() for count in (length + 1, 5)]
    expected, errors = [rig.expected(prompt) for prompt in prompts], []
    for spans in (
        [(1, 0, 3), (0, 0, length - 9)],
        [(1, 3, 4), (0, length - 9, length)],
        [(0, length, length + 1), (1, 4, 5)],
    ):
        wanted = torch.cat([expected[request][start:end] for request, start, end in spans])
        errors.append(error(rig.step(prompts, spans), wanted))
    return errors


def scenario_window_layer():
    assert torch.cat(_whole_layer(0, 20)).max() < FP8_ERROR


def scenario_sparse_layer():
    errors = _whole_layer(4, 40)
    # FP8 can swap two entries that almost tie for the last place.
    assert (torch.cat(errors) > FP8_ERROR).sum() <= 3 and errors[-1].max() < FP8_ERROR


def scenario_heavily_compressed_layer():
    assert torch.cat(_whole_layer(128, 130)).max() < FP8_ERROR
