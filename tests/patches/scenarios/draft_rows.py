"""The entries that AITER's MLA backend gives each draft token, with under 16 heads."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch
from lifting import lift

DRAFTS, HEADS, RANK, ROPE = 3, 8, 4, 2
ENTRIES = [[5, 9, 2, 7, 4], [1, 8, 3], []]  # the drafts' are the last; one request is padding


def scenario_a_draft_sees_no_later_one():
    kernel = Mock()
    helper = Mock(_AITER_MIN_MLA_HEADS=16, use_gluon_decode=lambda *_: False)
    module = lift(
        *("nightly", "v1/attention/backends/mla/rocm_aiter_mla.py", "forward_mqa"),
        AiterMLAHelper=helper,
        _get_mla_gluon=lambda: kernel,
    )
    decode = Mock(max_qo_len=DRAFTS, attn_out_dtype=torch.float32, use_gluon_decode=False)
    decode.paged_kv_indptr = torch.tensor([0, *map(len, ENTRIES)]).cumsum(0).int()
    decode.paged_kv_indices = torch.tensor([entry for each in ENTRIES for entry in each])
    layer = SimpleNamespace(num_heads=HEADS, kv_lora_rank=RANK, qk_rope_head_dim=ROPE, scale=1.0)
    q, cache = torch.zeros(len(ENTRIES) * DRAFTS, HEADS, RANK + ROPE), torch.zeros(10, RANK + ROPE)
    module.forward_mqa(layer, q, cache, Mock(decode=decode), None)
    given = kernel.call_args.kwargs
    seen = [row.tolist() for row in given["page_table"].split(given["seq_info"].diff().tolist())]
    assert seen == [[5, 9, 2], [5, 9, 2, 7], ENTRIES[0], [1], [1, 8], ENTRIES[1], [], [], []], seen
    assert given["min_kv_seq_len"] == 0
