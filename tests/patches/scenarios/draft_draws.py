"""DSpark's drafts, against the draw that the target makes for the same position."""

from types import SimpleNamespace

import torch
from lifting import DEVICE, lift

REQUESTS, VOCABULARY, POSITION = 32, 64, 1000


def scenario_drafts_have_their_own_noise():
    kernels = ("tl_rand64", "gumbel_block_argmax", "_gumbel_sample_kernel", "gumbel_sample")
    draw = lift("0.26.0", "v1/worker/gpu/sample/gumbel.py", *kernels).gumbel_sample
    file = "v1/worker/gpu/spec_decode/dspark/speculator.py"
    draft = lift("0.26.0", file, "_sample_sequential", gumbel_sample=draw)._sample_sequential
    each = torch.arange(REQUESTS, device=DEVICE)
    logits = torch.zeros(REQUESTS, VOCABULARY, device=DEVICE)
    state = SimpleNamespace(
        num_speculative_steps=1,
        model=SimpleNamespace(
            compute_draft_logits=lambda x: x, markov_embed=lambda x: x, markov_bias=lambda x: 0
        ),
        sample_indices=each,
        sample_idx_mapping=each,
        sample_pos=torch.full_like(each, POSITION + 1),
        input_buffers=SimpleNamespace(input_ids=each),
        _anchor_idx=each,
        _d2t_scatter_index=None,
        _step_cols=each[:1],
        draft_logits=torch.ones_like(logits)[:, None],
        draft_tokens=torch.zeros_like(each)[:, None],
        temperature=torch.ones(REQUESTS, device=DEVICE),
        seeds=each + 7,
        use_fp64_gumbel=True,  # the float32 path needs libdevice, which the interpreter lacks
    )
    draft(state, REQUESTS, logits)
    drafts, positions = state.draft_tokens[:, 0], state.sample_pos - 1
    targets = draw(logits, each, state.temperature, state.seeds, positions, True, use_fp64=True)
    assert len(drafts.unique()) > REQUESTS // 2 and not state.draft_logits.any()
    same = int((drafts == targets).sum())  # chance gives one in 64
    assert same <= 3, f"{same} of {REQUESTS} drafts repeat the target's draw"
