"""The ROCm indexer, given top-k kernels that find the right keys in an order of their own."""

import functools
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import torch
from lifting import lift

LENGTHS, K, WIDTH = torch.tensor([40, 5, 3, 39]), 8, 40  # two rows of decode, two of prefill
INDEXER = "rocm_aiter_sparse_attn_indexer"
UNUSED = (
    *("current_platform", "FP8_DTYPE", "CUDAGraphMode", "dcp_decode_logits_width"),
    *("cp_gather_indexer_k_quant_cache_triton", "_indexer_k_is_c4a_block_flat"),
    *("_merge_dcp_topk_global", "exchange_shardq_topk"),
)


def shuffled_topk(logits, lengths, out):
    for row, length in enumerate(lengths.tolist()):
        best = logits[row, :length].topk(min(K, length)).indices
        out[row, : len(best)] = best[torch.randperm(len(best))]


def select(version, logits):
    chunk = MagicMock(token_start=2, token_end=4, total_seq_lens=WIDTH, cu_seqlen_ke=LENGTHS[2:])
    metadata = SimpleNamespace(
        slot_mapping=LENGTHS,
        num_decodes=2,
        num_prefills=1,
        num_decode_tokens=2,
        max_seq_len=WIDTH,
        prefill=SimpleNamespace(chunks=[chunk], shardq_gather_indices=None),
        decode=Mock(decode_lens=torch.ones(2), seq_lens=LENGTHS[:2], requires_padding=False),
    )
    kernels = SimpleNamespace(
        top_k_per_row_prefill=lambda x, _, ends, out, *rest: shuffled_topk(x, ends, out),
        top_k_per_row_decode=lambda x, _, ends, out, *rest: shuffled_topk(x, ends, out),
    )
    module = lift(
        *(version, "v1/attention/ops/rocm_aiter_mla_sparse.py", INDEXER),
        **dict.fromkeys(UNUSED, Mock()),
        torch=Mock(ops=SimpleNamespace(_C=kernels)),
        eager_break_during_capture=lambda function: function,
        _resolve_layer_name=str,
        DeepseekV32IndexerMetadata=SimpleNamespace,
        get_forward_context=lambda: Mock(attn_metadata={"layer": metadata}),
        current_workspace_manager=lambda: Mock(get_simultaneous=lambda *_: [MagicMock()] * 2),
        rocm_aiter_ops=Mock(is_indexer_top_k_supported=lambda **_: False),
        rocm_fp8_mqa_logits=lambda *_: logits[2:],
        rocm_fp8_paged_mqa_logits=lambda *_, **__: logits[:2],
    )
    rows, buffer = torch.zeros(4, 1, 1), torch.arange(6 * K, dtype=torch.int32).view(6, K)
    beyond = buffer[4:].clone()
    getattr(module, INDEXER)(
        rows, "layer", rows, rows, None, rows, 128, "ue8m0", K, 128, WIDTH, WIDTH, buffer, True
    )
    assert torch.equal(buffer[4:], beyond)
    return buffer[:4]


def repeatable(version):
    torch.manual_seed(0)
    logits = torch.randn(4, WIDTH)
    first, second = select(version, logits), select(version, logits)
    for row, length in enumerate(LENGTHS.tolist()):
        count = min(K, length)
        best = logits[row, :length].topk(count).indices
        assert set(first[row, :count].tolist()) == set(best.tolist())
        assert (first[row, count:] == -1).all()
    assert torch.equal(first, second), "the order differs between runs"


scenario_one_order_in_0_26_0 = functools.partial(repeatable, "0.26.0")
scenario_one_order_in_0_35_0 = functools.partial(repeatable, "0.35.0")
